//! The files that programs on the host run or obey without asking: those of editors, agents and
//! shells. git's own depend on what a folder holds, so their users tell them apart themselves.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::Path};

/// In any folder, by reason. A folder stands for all that it holds.
pub(crate) const ANYWHERE: [(&str, &str); 3] = [
    (
        "an editor runs what it names",
        ".vscode/tasks.json .vscode/settings.json .vscode/mcp.json .zed/settings.json \
         .zed/tasks.json .idea/workspace.xml .idea/watcherTasks.xml .idea/startup.xml .exrc \
         .nvimrc .nvim.lua",
    ),
    (
        "an agent runs what it names",
        ".mcp.json .claude/settings.json .claude/settings.local.json .claude/hooks \
         .claude/agents .claude/commands .claude/skills .codex/config.toml .codex/hooks.json \
         .codex/rules .cursor/mcp.json .cursor/hooks.json .cursor/cli.json .gemini/settings.json \
         opencode.json opencode.jsonc .opencode/plugin .opencode/plugins .aider.conf.yml",
    ),
    (
        "a shell runs it on entering the folder",
        ".envrc mise.toml mise.local.toml .mise.toml .mise.local.toml",
    ),
];

/// Below a home folder, by reason.
pub(crate) const IN_HOME: [(&str, &str); 3] = [
    (
        "a shell runs it",
        ".profile .bashrc .bashrc.d .bash_profile .bash_login .bash_logout .bash_aliases .zshenv \
         .zprofile .zshrc .zlogin .zlogout .config/fish .config/direnv .direnvrc .local/bin",
    ),
    (
        "a login obeys it",
        ".ssh/authorized_keys .ssh/authorized_keys2 .ssh/config .ssh/environment .ssh/rc \
         .pam_environment .xinitrc .xprofile .xsession .xsessionrc .config/autostart \
         .config/environment.d .config/systemd .local/share/systemd",
    ),
    (
        "a program runs what it names",
        ".gitconfig .config/git/config .vimrc .vim .config/nvim .emacs .emacs.d .tmux.conf \
         .config/tmux .claude.json .config/opencode .config/Code/User",
    ),
];

/// Each listed path with its reason.
pub(crate) fn each(
    lists: &'static [(&str, &str)],
) -> impl Iterator<Item = (&'static str, &'static str)> {
    (lists.iter()).flat_map(|&(why, paths)| paths.split(' ').map(move |path| (path, why)))
}

/// The names that the paths of `ANYWHERE` start with.
pub(crate) fn first_names() -> Vec<&'static str> {
    let paths = each(&ANYWHERE);
    let mut names: Vec<_> = paths.flat_map(|it| it.0.split('/').next()).collect();
    names.dedup();
    names
}

/// Whether `folder` is the caller's `home`, or that of another user.
pub(crate) fn is_home(folder: &Path, home: Option<&Path>) -> bool {
    Some(folder) == home
        || folder == Path::new("/root")
        || folder.parent() == Some(Path::new("/home"))
}

/// Why the host would run or obey an entry at the real, absolute `path`, if it would. A link also
/// counts where it stands in for a folder on the way to such a file. `home` is the caller's.
pub(crate) fn why(path: &Path, is_link: bool, home: Option<&Path>) -> Option<&'static str> {
    let names: Vec<_> = path.iter().collect();
    let among = |lists, start: usize| {
        let mut listed = each(lists);
        listed.find_map(|(it, why)| leads(&names[start..], it, is_link).then_some(why))
    };
    let folders = (1..names.len()).rev().zip(path.ancestors().skip(1));
    let mut homes = folders.filter(|(_, folder)| is_home(folder, home));
    (homes.find_map(|(start, _)| among(&IN_HOME, start)))
        .or_else(|| (1..names.len()).find_map(|start| among(&ANYWHERE, start)))
}

/// Some file systems ignore letter case.
fn leads(names: &[&OsStr], listed: &str, is_link: bool) -> bool {
    let mut names = names.iter();
    listed.split('/').all(|part| match names.next() {
        Some(name) => name.as_bytes().eq_ignore_ascii_case(part.as_bytes()),
        None => is_link,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_counts_by_its_names_and_by_whether_it_lies_in_a_home() {
        let counts =
            |path, is_link| why(Path::new(path), is_link, Some(Path::new("/me"))).is_some();
        for path in [
            "/p/.vscode/tasks.json",
            "/p/a/b/.VSCode/Tasks.json",
            "/p/.claude/hooks/a/b",
            "/me/.bashrc",
            "/home/ada/.ssh/authorized_keys",
        ] {
            assert!(counts(path, false), "{path}");
        }
        for path in ["/p/.vscode", "/p/.vscode/x", "/p/.bashrc", "/me/p/.bashrc"] {
            assert!(!counts(path, false), "{path}");
        }
        assert!(counts("/p/.vscode", true));
        assert!(!counts("/p/src", true));
    }
}
