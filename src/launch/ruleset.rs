//! Makes the Landlock ruleset. Every right that the kernel can govern is denied unless a rule
//! gives it.

use std::os::fd::OwnedFd;

use isolate::{Ruleset, sys};
use landlock::{
    ABI, Access as _, AccessFs, AccessNet, CompatLevel, Compatible, CreateRulesetError,
    RulesetAttr, RulesetError, Scope,
};
use nix::errno::Errno;

use crate::{
    error::{Cannot, Error, Result, cause},
    host,
};

/// The first ABI that keeps signals and abstract sockets inside.
const SCOPES: i32 = 6;

pub fn with_namespaces() -> Result<Ruleset> {
    handling(kernel_abi()?, false)
}

/// Like `with_namespaces`, for a sandbox whose processes enforce it apart from each other. The scopes
/// would part them too, and the namespaces do their job.
pub fn without_scopes(abi: i32) -> Result<Ruleset> {
    let made = landlock::Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    let made = made.handle_access(AccessFs::from_all(abi.into()));
    finish(made.and_then(|it| Ok(it.create()?.into())), abi)
}

/// For a sandbox without namespaces. It denies TCP too, and needs the scope on signals.
pub(crate) fn standing_alone() -> Result<Ruleset> {
    let found = match sys::landlock::abi() {
        Ok(abi @ SCOPES..) => match handling(abi, true)? {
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

fn handling(abi: i32, network: bool) -> Result<Ruleset> {
    match create(ABI::from(abi), network) {
        // Some kernels of RHEL 9 claim the scopes and reject one. The namespaces do the same job.
        Err(RulesetError::CreateRuleset(CreateRulesetError::CreateRulesetCall {
            source, ..
        })) if abi == SCOPES && source.raw_os_error() == Some(libc::EINVAL) => {
            handling(SCOPES - 1, network)
        }
        made => finish(made, abi),
    }
}

fn finish(made: Result<Option<OwnedFd>, RulesetError>, abi: i32) -> Result<Ruleset> {
    let fd = (made.map_err(std::io::Error::other))
        .and_then(|fd| fd.ok_or(Errno::ENOSYS.into()))
        .cannot("make the Landlock ruleset")?;
    Ok(Ruleset { fd, abi })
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

/// Whether this kernel's ruleset keeps a command from connecting to a socket in a granted folder.
pub fn governs_sockets() -> bool {
    sys::landlock::abi()
        .is_ok_and(|abi| AccessFs::from_all(abi.into()).contains(AccessFs::ResolveUnix))
}
