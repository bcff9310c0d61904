//! Tells the files that make git run a program, or look for its data somewhere else.

use std::{
    ffi::OsStr,
    os::fd::BorrowedFd,
    path::{Path, PathBuf},
};

use crate::tree;

/// In a git folder. `remotes` and `branches` are old ways to give a remote's address.
const AT_TOP: [&str; 10] = [
    "branches",
    "commondir",
    "config",
    "config.worktree",
    "gitdir",
    "hooks",
    "rebase-apply",
    "rebase-merge",
    "remotes",
    "sequencer",
];
/// In a folder named `info`.
const IN_INFO: [&str; 3] = ["alternates", "attributes", "http-alternates"];

/// Whether a file, or a link if `is_link`, at `path` would control git. `trees` are the host's
/// folder and the upper layer.
pub(super) fn is_control(trees: [BorrowedFd; 2], path: &Path, is_link: bool) -> bool {
    let names: Vec<_> = path.iter().map(fold).collect();
    let controls = |start: usize| controls(&names[start..]);
    if let Some(git) = names.iter().position(|name| name == ".git") {
        let is_pointer = is_link || names.last().is_some_and(|name| name == ".git");
        // The folder of a submodule or of a worktree lies at any depth below these.
        let nests = |name: &String| [".git", "modules", "worktrees"].contains(&name.as_str());
        let nested = names[git + 1..].iter().position(nests);
        let nested = nested.map_or(names.len(), |index| git + 2 + index);
        if is_pointer || controls(git + 1) || (nested..names.len()).any(controls) {
            return true;
        }
    }
    // git also takes a folder of any name for a bare repository, by what it holds.
    let mut folders = (0..names.len()).rev().zip(path.ancestors().skip(1));
    folders.any(|(start, folder)| controls(start) && is_repository(trees, folder))
}

/// Whether a new entry at `path` would turn files that the host has into git's control files. An
/// earlier apply may have brought those, when they were still plain ones.
pub(super) fn completes_repository(trees: [BorrowedFd; 2], path: &Path) -> bool {
    let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else {
        return false;
    };
    let is_on_host = |name: &&str| exists(trees[0], &folder.join(name));
    matches!(fold(name).as_str(), "head" | "objects")
        && !is_git_folder(folder)
        && is_repository(trees, folder)
        && AT_TOP.iter().any(is_on_host)
}

fn is_repository(trees: [BorrowedFd; 2], folder: &Path) -> bool {
    let holds = |name: &str| trees.iter().any(|top| exists(*top, &folder.join(name)));
    holds("HEAD") && (holds("objects") || holds("commondir"))
}

/// `names` lead from a git folder to a file.
fn controls(names: &[String]) -> bool {
    let names: Vec<_> = names.iter().take(4).map(String::as_str).collect();
    match names[..] {
        ["hooks", hook] if hook.ends_with(".sample") => false,
        ["info", name, ..] | ["objects", "info", name, ..] => IN_INFO.contains(&name),
        [name, ..] => AT_TOP.contains(&name),
        [] => false,
    }
}

/// The long way round also folds such letters as "ſ" and "ﬁ", as some file systems do.
fn fold(name: &OsStr) -> String {
    name.to_string_lossy().to_uppercase().to_lowercase()
}

pub(super) fn fold_path(path: &Path) -> PathBuf {
    fold(path.as_os_str()).into()
}

pub(super) fn is_git_folder(path: &Path) -> bool {
    path.file_name().is_some_and(|name| fold(name) == ".git")
}

pub(super) fn exists(top: BorrowedFd, path: &Path) -> bool {
    tree::status(top, path).is_ok()
}
