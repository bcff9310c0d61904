//! Guesses, after a command has failed, which grant it lacked. A hint never grants anything, and
//! never repeats a path that only a file in the project vouches for.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use super::{View, system, toolchain::read_untrusted};
use crate::error::quoted;

/// Enough for any command that a person wrote, and a bound for one that a glob wrote.
const MAX_ARGUMENTS: usize = 256;
const GIT_FATAL: u8 = 128;

/// One line on what to grant. `cwd` is the working folder inside.
pub(crate) fn missing_grant(
    argv: &[OsString],
    exit_status: u8,
    view: &View,
    cwd: &Path,
) -> Option<String> {
    let uses_git = |word: &OsString| word.as_bytes().windows(3).any(|part| part == b"git");
    let repository = (exit_status == GIT_FATAL || argv.iter().any(uses_git))
        .then(|| hidden_repository(view, cwd));
    if let Some(repository) = repository.flatten() {
        return Some(format!(
            "this is a git worktree, and its repository is not granted; add --ro {0} to read it, \
             or --rw {0} to commit",
            quoted(&repository)
        ));
    }
    let mut arguments = argv.iter().skip(1).take(MAX_ARGUMENTS);
    arguments.find_map(|argument| hidden_path(value_of(argument), view, cwd))
}

/// The argument, or what follows the sign in `--option=value`.
fn value_of(argument: &OsStr) -> &Path {
    let bytes = argument.as_bytes();
    let sign = bytes.iter().position(|&byte| byte == b'=');
    let start = sign.filter(|_| bytes[0] == b'-').map_or(0, |sign| sign + 1);
    OsStr::from_bytes(&bytes[start..]).as_ref()
}

fn hidden_path(path: &Path, view: &View, cwd: &Path) -> Option<String> {
    let (real, spelled) = (
        fs::canonicalize(path).ok()?,
        std::path::absolute(path).ok()?,
    );
    // What lies in a grant is either there, or a link out of it that a sandbox may have planted.
    let inside = cwd.join(path);
    let is_in_grant = view.on_host(&inside).is_some() && !path.iter().any(|part| part == "..");
    if is_in_grant || system::has_own(&spelled) {
        return None;
    }
    let (shown, here) = (quoted(path), env::current_dir().ok()?);
    let is_elsewhere = path.is_relative() && cwd != here && real != here;
    let options = match (view.holds(&real), is_elsewhere) {
        (false, false) => format!("--ro {shown}"),
        (false, true) => format!("--ro {shown} --cwd {}", quoted(&here)),
        (true, true) if view.on_host(&spelled).is_some() => {
            return Some(format!(
                "{shown} is granted, but the command started in {}; to start in your folder, add \
                 --cwd {}",
                quoted(cwd),
                quoted(&here)
            ));
        }
        (true, _) => return None,
    };
    Some(format!(
        "{shown} is on the host but not in the sandbox; to let the command read it, add {options}"
    ))
}

/// The main repository of the worktree around `cwd`, if the repository itself confirms that.
fn hidden_repository(view: &View, cwd: &Path) -> Option<PathBuf> {
    let folders = cwd.ancestors().map_while(|folder| view.on_host(folder));
    let pointer = folders
        .map(|folder| folder.join(".git"))
        .find(|git| git.exists())?;
    let text = read_untrusted(&pointer)?;
    let named = text.strip_prefix("gitdir:")?.trim();
    let entry = fs::canonicalize(pointer.parent()?.join(named)).ok()?;
    let back = entry.join(read_untrusted(&entry.join("gitdir"))?.trim());
    let list = entry.parent().filter(|list| list.ends_with("worktrees"))?;
    let repository = list.parent()?;
    let is_confirmed = fs::canonicalize(back).ok()? == pointer && repository.join("HEAD").is_file();
    (is_confirmed && !view.holds(repository)).then(|| repository.into())
}
