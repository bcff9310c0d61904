//! The system call filter: profiles in, classic BPF out. The shipped profiles are compiled by
//! `build.rs`, which includes the modules below, so those use nothing else of this crate.

pub mod assembler;
pub mod compiler;
pub mod profile;
pub mod syscall;

use std::{borrow::Cow, env, path::Path};

use seccompiler::sock_filter;

pub use self::profile::SHIPPED;
use self::syscall::Arch;
use crate::{
    error::{Error, Result},
    text_file,
};

/// The programs of [`SHIPPED`], in the same order.
static SHIPPED_PROGRAMS: [&[sock_filter]; SHIPPED.len()] =
    include!(concat!(env!("OUT_DIR"), "/shipped_filters.rs"));

/// A compiled profile for this architecture. It always allows `execve` and `exit_group`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Filter(pub Cow<'static, [sock_filter]>);

impl Filter {
    /// The shipped profile of this name, without parsing or allocating.
    pub fn shipped(name: &str) -> Option<Self> {
        let index = SHIPPED.iter().position(|shipped| *shipped == name)?;
        Some(Self(Cow::Borrowed(SHIPPED_PROGRAMS[index])))
    }

    /// Reads, checks and compiles a user's profile.
    pub fn from_file(path: &Path) -> Result<Self> {
        let arch = Arch::named(env::consts::ARCH).map_err(Error::unsupported)?;
        let text = text_file::read("seccomp profile", path)?;
        let program = profile::compile(arch, &text)
            .map_err(|why| Error::invalid(format!("seccomp profile {}: {why}", path.display())))?;
        Ok(Self(Cow::Owned(program)))
    }

    /// The instructions for `seccomp(2)`: at least one, and at most 4096.
    pub fn program(&self) -> &[sock_filter] {
        &self.0
    }
}
