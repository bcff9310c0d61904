//! Which of a repository's settings hold a login, and which make git run a program.

use std::{
    env,
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use launch::{holds, is_among};

use super::config::{self, Setting};

/// Every setting in these names a program, a file of further settings, or where a login goes.
const RISKY_SECTIONS: &str = "alias browser credential difftool filter gpg guitool hook imap \
    include includeif instaweb interactive man mergetool pager protocol sendemail sequence ssh \
    tar trailer uploadpack url web";

/// These do so in any section.
const RISKY_KEYS: &str = "alternaterefscommand args askpass browser cmd command driver editor \
    external fsmonitor gitproxy guitool hookspath pager program proxy receivepack \
    recentobjectshook sshcommand standalonetransferagent templatedir textconv tool uploadpack vcs";

/// `is_submodule` says that the repository lies in another's `modules`, as git itself makes one.
pub(crate) fn is_risky(setting: &Setting, is_submodule: bool) -> bool {
    let value = setting.text();
    match (&*setting.section, &*setting.key) {
        ("core", "fsmonitor") => !is_among("true false", value),
        ("core", "worktree") => !is_submodule,
        ("submodule", "update") => value.starts_with(b"!"),
        ("lfs", "path" | "clean" | "smudge" | "args" | "standalonetransferagent") => true,
        ("lfs", _) => false,
        // That is how a URL names a program that is to fetch it.
        (_, "url" | "pushurl") => holds(value, "::") && !holds(value, "["),
        (section, key) => {
            is_among(RISKY_SECTIONS, section.as_bytes()) || is_among(RISKY_KEYS, key.as_bytes())
        }
    }
}

fn named(variable: &str) -> Option<PathBuf> {
    let value = env::var_os(variable)?;
    (!value.is_empty()).then(|| value.into())
}

pub(super) fn users_folder(home: Option<&Path>) -> Option<PathBuf> {
    let settings = named("XDG_CONFIG_HOME").or(home.map(|it| it.join(".config")))?;
    Some(settings.join("git"))
}

/// The files that hold for every repository, the weakest first.
pub(crate) fn users_files(home: Option<&Path>) -> Vec<PathBuf> {
    let system = named("GIT_CONFIG_SYSTEM").unwrap_or("/etc/gitconfig".into());
    let is_off = named("GIT_CONFIG_NOSYSTEM")
        .is_some_and(|it| !is_among("0 false no off", it.as_os_str().as_bytes()));
    let mut files = Vec::from_iter((!is_off).then_some(system));
    match named("GIT_CONFIG_GLOBAL") {
        Some(global) => files.push(global),
        None => {
            files.extend(users_folder(home).map(|it| it.join("config")));
            files.extend(home.map(|it| it.join(".gitconfig")));
        }
    }
    files
}

/// The path that a value stands for, if relative ones start at `folder`.
pub(crate) fn path_from(folder: &Path, value: &[u8], home: Option<&Path>) -> PathBuf {
    let name = Path::new(OsStr::from_bytes(value));
    let in_home = name.strip_prefix("~").ok().zip(home);
    in_home.map_or_else(|| folder.join(name), |(below, home)| home.join(below))
}

/// The words of the command line that git runs unasked for a setting. Any of them may be a script.
pub(crate) fn command_words(setting: &Setting) -> impl Iterator<Item = &[u8]> {
    // An alias only runs when it is asked for.
    let is_run = setting.section != "alias" && is_risky(setting, false);
    let line = if is_run { setting.text() } else { b"" };
    (line.split(|byte| b" \t\n\"'!;&|<>()".contains(byte))).filter(|word| !word.is_empty())
}

/// The file without its logins, if it has any. Comments go too, as they may hold old ones.
pub(crate) fn without_logins(text: &[u8]) -> Option<Vec<u8>> {
    let mut lines = text.split(|&byte| byte == b'\n');
    let has_url = lines.any(|line| without_user(line) != line);
    let Some(settings) = config::parse(text) else {
        return (has_url || is_telling(text)).then(Vec::new);
    };
    let clean = |it: &Setting| Setting {
        subsection: it.subsection.as_deref().map(without_user),
        value: it.value.as_deref().map(without_user),
        ..it.clone()
    };
    let kept = settings.iter().filter(|it| !is_login(it));
    let kept: Vec<_> = kept.map(clean).collect();
    (has_url || kept != settings).then(|| config::write(&kept))
}

fn is_telling(text: &[u8]) -> bool {
    let text = text.to_ascii_lowercase();
    let mut words = "extraheader password smtppass token secret apikey".split(' ');
    words.any(|word| holds(&text, word))
}

pub(super) fn is_login(setting: &Setting) -> bool {
    let value = setting.text();
    is_telling(setting.key.as_bytes())
        || setting.key == "pass"
        || (setting.key == "helper" && is_telling(value))
        || (setting.key == "proxy" && !holds(value, "://") && value.contains(&b'@'))
}

/// A token often stands in the place of the user's name, so only ssh's plain names stay.
pub(super) fn without_user(text: &[u8]) -> Vec<u8> {
    let (mut clean, mut rest) = (Vec::new(), text);
    while let Some(at) = rest.windows(3).position(|it| it == b"://") {
        let (scheme, address) = rest.split_at(at + 3);
        let end = address.iter().position(|it| b"/ \t\"".contains(it));
        let host = &address[..end.unwrap_or(address.len())];
        let at_sign = host.iter().rposition(|&it| it == b'@');
        let user = &host[..at_sign.map_or(0, |at| at + 1)];
        let is_plain = scheme.ends_with(b"ssh://") && !user.contains(&b':');
        clean.extend(scheme);
        rest = &address[if is_plain { 0 } else { user.len() }..];
    }
    [&clean, rest].concat()
}
