//! The Landlock ruleset: every right that the kernel can govern is denied unless a rule gives it.
//! The ruleset is made here; rules on the sandbox's own mounts are added after clone.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use landlock::{
    ABI, Access as _, AccessFs, AccessNet, BitFlags, CompatLevel, Compatible, CreateRulesetError,
    RulesetAttr, RulesetError, Scope, make_bitflags,
};
use nix::errno::Errno;

use crate::{
    error::{Cannot, Error, Result, cause},
    host, sys,
};

/// The first ABI that keeps signals and abstract sockets inside.
const SCOPES: i32 = 6;

/// What a rule allows at and below a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rights {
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
    pub(crate) fn wording(self) -> &'static str {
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

pub(crate) struct Ruleset {
    fd: OwnedFd,
    abi: i32,
}

impl Ruleset {
    pub(crate) fn new() -> Result<Self> {
        Self::handling(kernel_abi()?, false)
    }

    /// For a sandbox without namespaces. It denies TCP too, and needs the scope on signals.
    pub(crate) fn standing_alone() -> Result<Self> {
        let found = match sys::landlock::abi() {
            Ok(abi @ SCOPES..) => match Self::handling(abi, true)? {
                ruleset if ruleset.abi >= SCOPES => return Ok(ruleset),
                ruleset => format!("ABI {}", ruleset.abi),
            },
            found => found.map_or("none".into(), |abi| format!("ABI {abi}")),
        };
        Err(Error::unsupported(format!(
            "--without namespaces needs Landlock ABI 6 to keep signals from your other processes, \
             and this host has {found}; use Linux 6.12 or later with Landlock, or allow user \
             namespaces"
        )))
    }

    fn handling(abi: i32, network: bool) -> Result<Self> {
        let made = match create(ABI::from(abi), network) {
            // Some kernels of RHEL 9 claim the scopes and reject one. The namespaces do the same job.
            Err(RulesetError::CreateRuleset(CreateRulesetError::CreateRulesetCall {
                source,
                ..
            })) if abi == SCOPES && source.raw_os_error() == Some(libc::EINVAL) => {
                return Self::handling(SCOPES - 1, network);
            }
            made => made,
        };
        let fd = (made.map_err(std::io::Error::other))
            .and_then(|fd| fd.ok_or(Errno::ENOSYS.into()))
            .cannot("make the Landlock ruleset")?;
        Ok(Self { fd, abi })
    }

    pub(crate) fn abi(&self) -> u32 {
        self.abi as u32
    }

    /// Whether it keeps a command from connecting to a socket in a granted folder.
    pub(crate) fn governs_sockets(&self) -> bool {
        AccessFs::from_all(self.abi.into()).contains(AccessFs::ResolveUnix)
    }

    /// Adds a rule. It does not allocate.
    pub(crate) fn allow(&self, at: BorrowedFd, is_folder: bool, rights: Rights) -> nix::Result<()> {
        let possible = match is_folder {
            true => AccessFs::from_all(self.abi.into()),
            false => AccessFs::from_file(self.abi.into()),
        };
        sys::landlock::allow(self.as_fd(), at, (rights.flags() & possible).bits())
    }
}

impl AsFd for Ruleset {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

fn create(abi: ABI, network: bool) -> Result<Option<OwnedFd>, RulesetError> {
    // The crate's default is best effort, which succeeds even when nothing is enforced.
    let mut ruleset = landlock::Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_all(abi))?;
    if network {
        ruleset = ruleset.handle_access(AccessNet::from_all(abi))?;
    }
    if !Scope::from_all(abi).is_empty() {
        ruleset = ruleset.scope(Scope::from_all(abi))?;
    }
    Ok(ruleset.create()?.into())
}

fn kernel_abi() -> Result<i32> {
    let problem = match sys::landlock::abi() {
        Ok(abi @ 2..) => return Ok(abi),
        // ABI 1 forbids every rename between folders, which breaks ordinary programs.
        Ok(_) => "this kernel's Landlock is too old; use Linux 5.19 or later".into(),
        Err(Errno::EOPNOTSUPP) => {
            "Landlock is switched off on this host; add \"landlock\" to the kernel's lsm= argument"
                .into()
        }
        Err(errno) => host::gvisor_lacks("Landlock").unwrap_or_else(|| {
            format!(
                "Landlock is missing from this kernel or hidden by a container ({}); use a kernel \
             with CONFIG_SECURITY_LANDLOCK",
                cause(errno)
            )
        }),
    };
    Err(Error::unsupported(format!(
        "{problem}, or pass --without landlock"
    )))
}
