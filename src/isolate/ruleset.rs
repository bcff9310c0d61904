//! A Landlock ruleset, and its rules. Those on the sandbox's own mounts are added after clone.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use landlock::{Access as _, AccessFs, BitFlags, make_bitflags};

use crate::sys;

/// What a rule allows at and below a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rights {
    List,
    Read,
    ReadAndRun,
    /// Read and write existing files, as in `/proc`.
    Update,
    /// All that a program does in a folder of its own.
    Own,
    /// Use devices, and connect to sockets that were made outside the sandbox.
    Operate,
}

impl Rights {
    /// To follow "allow", before a path.
    pub fn wording(self) -> &'static str {
        match self {
            Self::List => "listing",
            Self::Read => "reading",
            Self::ReadAndRun => "reading and running",
            Self::Update => "reading and updating",
            Self::Own => "full use of",
            Self::Operate => "operating",
        }
    }

    fn flags(self) -> BitFlags<AccessFs> {
        let read = make_bitflags!(AccessFs::{ReadFile | ReadDir});
        let update = read | AccessFs::WriteFile | AccessFs::Truncate;
        let manage = make_bitflags!(AccessFs::{
            Execute | RemoveDir | RemoveFile | MakeDir | MakeReg | MakeSock | MakeFifo | MakeSym | Refer
        });
        match self {
            Self::List => AccessFs::ReadDir.into(),
            Self::Read => read,
            Self::ReadAndRun => read | AccessFs::Execute,
            Self::Update => update,
            Self::Own => update | manage,
            Self::Operate => update | AccessFs::IoctlDev | AccessFs::ResolveUnix,
        }
    }
}

pub struct Ruleset {
    pub fd: OwnedFd,
    pub abi: i32,
}

impl Ruleset {
    /// Adds a rule. It does not allocate.
    pub fn allow(&self, at: BorrowedFd, is_folder: bool, rights: Rights) -> nix::Result<()> {
        let possible = match is_folder {
            true => AccessFs::from_all(self.abi.into()),
            false => AccessFs::from_file(self.abi.into()),
        };
        sys::landlock::allow(self.fd.as_fd(), at, (rights.flags() & possible).bits())
    }
}
