//! Tries Landlock and seccomp by themselves, so that the answer holds on a host without namespaces.
//! Each binds only a thread made for the purpose, and must be seen to deny something.

use std::{fs::File, os::fd::AsFd, thread};

use isolate::sys;
use launch::{Cannot, Error, Result, cause, seccomp::Filter};
use nix::{
    errno::Errno,
    sched::{CloneFlags, setns},
    sys::prctl,
};

pub(super) fn landlock() -> Result<String> {
    let ruleset = launch::ruleset::with_namespaces()?;
    on_own_thread("Landlock", || {
        File::open("/").cannot("open /")?;
        sys::landlock::enforce(ruleset.fd.as_fd()).cannot("enforce a Landlock ruleset")?;
        Ok(File::open("/").is_err())
    })?;
    Ok(format!("ABI {}", ruleset.abi as u32))
}

pub(super) fn seccomp() -> Result<String> {
    let filter = Filter::shipped("default")
        .ok_or(Errno::ENOENT)
        .cannot("find the filter")?;
    let no_namespace = File::open("/dev/null").cannot("open /dev/null")?;
    on_own_thread("seccomp", || {
        sys::privileges::install_filter(filter.program()).map_err(|errno| {
            Error::unsupported(format!(
                "this host refuses seccomp filters ({}); use a kernel with CONFIG_SECCOMP_FILTER, \
                 or pass --without seccomp",
                cause(errno)
            ))
        })?;
        // The kernel itself would answer EINVAL.
        Ok(setns(&no_namespace, CloneFlags::empty()) != Err(Errno::EINVAL))
    })?;
    Ok("the default profile".into())
}

fn on_own_thread(layer: &str, denies: impl FnOnce() -> Result<bool> + Send) -> Result<()> {
    let attempt = || {
        prctl::set_no_new_privs()
            .cannot("set no_new_privs")
            .and_then(|()| denies())
    };
    let denied = thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, attempt);
        let ended = thread.cannot("start a thread")?.join();
        ended.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })?;
    denied.then_some(()).ok_or_else(|| {
        Error::unsupported(format!(
            "this kernel accepts {layer} rules and does not enforce them; use a stock kernel"
        ))
    })
}
