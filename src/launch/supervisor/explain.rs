//! Turns a failure after clone into a sentence that names the cause and the fix.

use std::{ffi::OsStr, path::Path};

use isolate::{Action, Failure, Stage, Step};
use nix::errno::Errno;

use super::init::Init;
use crate::{
    error::{Error, ErrorKind, cause, quoted},
    host,
    plan::describe,
    words::is_among,
};

/// `program` is the name and the working folder of the command that was being started.
pub fn failure(failure: Failure, init: &Init, program: Option<(&OsStr, &Path)>) -> Error {
    let (stage, errno) = (failure.stage, failure.errno);
    let (name, cwd) = program.unwrap_or((OsStr::new("the command"), &init.plan.cwd));
    let why = cause(errno);
    match (stage, init.resources.steps.get(failure.index)) {
        (Stage::Step, Some(step)) => step_failure(step, errno, init),
        (Stage::Seccomp, _) if errno != Errno::ENOMEM => Error::unsupported(format!(
            "this host refuses seccomp filters ({why}); use a kernel with CONFIG_SECCOMP_FILTER, \
             or pass --without seccomp"
        )),
        (Stage::Execute, _) => execute_failure(name, errno, init),
        (Stage::Process, _) if errno == Errno::EAGAIN => Error::setup(
            "cannot start a process: the task limit is reached; end some, or raise --pids",
        ),
        (Stage::WorkingFolder, _) if init.plan.is_image => Error::invalid(format!(
            "cannot start in {}: {why}; choose another --cwd",
            quoted(cwd)
        )),
        (Stage::WorkingFolder, _) => Error::invalid(format!(
            "cannot start in {}: {why}; grant it with --ro or --rw, or choose another --cwd",
            cwd.display()
        )),
        (Stage::Namespaces, _) if errno == Errno::ENOSPC => host::namespaces_refused(errno),
        (Stage::Identity | Stage::Namespaces | Stage::Network | Stage::Root | Stage::Pivot, _) => {
            host::set_up_refused(stage.action(), errno)
        }
        _ => Error::setup(format!("cannot {}: {why}", stage.action())),
    }
}

fn step_failure(step: &Step, errno: Errno, init: &Init) -> Error {
    let advice = match (&step.action, errno) {
        (Action::Mount { kind, .. }, Errno::EPERM) if *kind == c"proc" => {
            return host::proc_refused(errno);
        }
        (Action::Overlay(_) | Action::Image, Errno::ENODEV) => {
            "; this kernel has no overlay module loaded"
        }
        (Action::Image, Errno::EINVAL | Errno::EROFS | Errno::ENOSPC) => {
            "; that takes free space on ext4, XFS or Btrfs, so set XDG_STATE_HOME to such a folder"
        }
        (Action::Ensure(_), Errno::ELOOP | Errno::ENOTDIR) => {
            "; the image has a link or a file on the way, so name the real path or choose another"
        }
        (Action::Overlay(_), Errno::EROFS) => {
            "; the place for its changes is full or read-only, so free space in the state folder, \
             or raise --disk"
        }
        (Action::Overlay(_), Errno::EINVAL)
            if init.plan.identity.is_stand_in && host::kernel_is_before(5, 19) =>
        {
            "; root's --cow needs an overlay on an idmapped mount, so use Linux 5.19 or later, or \
             run hutch as an ordinary user"
        }
        (Action::Overlay(_), Errno::EINVAL) => {
            "; an overlay can't keep changes on NFS, FUSE or another overlay, nor show a folder \
             that ignores case, so set XDG_STATE_HOME to a folder on ext4, XFS or Btrfs, or copy \
             the folder there"
        }
        (Action::Grant(_) | Action::Overlay(_), Errno::ENOENT) => {
            "; hutch creates nothing in a host folder, so create DEST there or choose another"
        }
        (Action::Grant(_) | Action::Overlay(_), Errno::ELOOP) => {
            "; links are not followed here, so name the real path"
        }
        (Action::Grant(_), Errno::EINVAL | Errno::ENOTDIR) => {
            "; a file can only cover a file, and a folder a folder"
        }
        _ => "",
    };
    Error::setup(format!(
        "cannot {}: {}{advice}",
        describe(step),
        cause(errno)
    ))
}

fn execute_failure(name: &OsStr, errno: Errno, init: &Init) -> Error {
    let name = name.display();
    let advice = match errno {
        Errno::ENOENT => {
            let advice = not_found(&name.to_string(), init.plan.is_image);
            let message = format!("{name}: not found in the sandbox; {advice}");
            return Error::new(ErrorKind::NotFound, message);
        }
        Errno::EACCES => format!(
            "; it must be a file with the execute permission{}",
            init.plan.execute_advice
        ),
        Errno::ENOEXEC => "; a script needs a #! line".into(),
        _ => String::new(),
    };
    Error::new(
        ErrorKind::NotExecutable,
        format!("cannot execute {name}: {}{advice}", cause(errno)),
    )
}

/// What to do about a program that the sandbox does not have.
fn not_found(name: &str, is_image: bool) -> &'static str {
    let first = name.split(' ').next().unwrap_or(name);
    if first.contains('=') && !first.contains('/') {
        "set a variable with --env NAME=VALUE"
    } else if name.contains([' ', '\n', '|', ';', '&', '>']) && !Path::new(name).exists() {
        "that is taken for one program's name, so leave out the quotes, or run a script with \
         sh -c 'SCRIPT'"
    } else if is_among("cd source export exit set ulimit umask", name.as_bytes()) {
        "it is built into the shell, so run it with sh -c 'SCRIPT'"
    } else if is_image {
        "the image lacks it or its interpreter, so install it there, or grant it with --ro"
    } else if name.contains(':') && !Path::new(name).exists() {
        "if that names an image, put --image before it"
    } else {
        "if it is on the host, grant it and its interpreter with --ro"
    }
}
