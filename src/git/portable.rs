//! The caller's system and global settings, as files for a sandbox's home. Only settings of known
//! kinds come in, as any other may be a login.

use std::{
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use launch::{holds, is_among, resolver::real_path};

use super::{
    config::{self, MAX_BYTES, Setting},
    settings::{self, is_risky, path_from, without_user},
};
use crate::plain_file;

/// Where git looks, below the home folder.
pub(crate) const FOLDER: &str = ".config/git";
/// If this is in the home folder, `git config --global` writes to it and not to [`FOLDER`].
pub(crate) const OWN_CONFIG: &str = ".gitconfig";
pub(crate) const CONFIG: &str = "config";
pub(crate) const IGNORE: &str = "ignore";
const ATTRIBUTES: &str = "attributes";

const SECTIONS: &str = "add advice alias am apply author blame branch checkout clean clone color \
    column commit committer core diff extensions feature fetch filter format gc grep i18n index \
    init log mailinfo merge notes pack pull push rebase receive repack rerere revert safe sparse \
    stash status submodule tag trailer transfer url user versionsort worktree";
/// These sign, reach the network or a desktop, or name files that are not there.
const LEFT_OUT: &str = "askpass editor external forcesignannotated fsmonitor gitproxy gpgsign \
    guitool headers pager pushoption signingkey sshcommand templatedir tool";
const MAX_FILES: usize = 64;

/// Names in `FOLDER`, with their contents.
#[derive(Default)]
pub(crate) struct Portable {
    pub(crate) files: Vec<(String, Vec<u8>)>,
    /// Whether some repositories get another ignore file than `IGNORE`.
    pub(crate) has_other_ignore_file: bool,
    /// The folders of hooks that the settings name by an absolute path.
    pub(crate) hooks: Vec<PathBuf>,
}

struct Packer<'a> {
    home: Option<&'a Path>,
    /// `FOLDER` inside.
    folder: PathBuf,
    /// The grants that are shown at another path than their own.
    moved: &'a [(&'a Path, &'a Path)],
    read: usize,
    packed: Portable,
}

impl Portable {
    pub(crate) fn of(home: Option<&Path>, inside: &Path, moved: &[(&Path, &Path)]) -> Self {
        let mut packer = Packer {
            home,
            folder: inside.join(FOLDER),
            moved,
            read: 0,
            packed: Self::default(),
        };
        let files = settings::users_files(home).into_iter();
        let mut all: Vec<_> = files.flat_map(|it| packer.read(&it)).collect();
        let defaults = settings::users_folder(home).unwrap_or_default();
        for (name, key, system) in [
            (IGNORE, "excludesfile", None),
            (ATTRIBUTES, "attributesfile", Some("/etc/gitattributes")),
        ] {
            let named = config::last(&all, "core", key).map(|it| path_from("".as_ref(), it, home));
            let own = named.unwrap_or_else(|| defaults.join(name));
            // A relative one is found in each checkout.
            if own.is_absolute() {
                all.retain(|it| it.section != "core" || it.key != key);
            }
            let files = system.map(Path::new).into_iter().chain([&*own]);
            let text: Vec<_> = files.flat_map(list).flatten().collect();
            (packer.packed.files).extend((!text.is_empty()).then(|| (name.into(), text)));
        }
        let text = packer.pack(all);
        (packer.packed.files).extend((!text.is_empty()).then(|| (CONFIG.into(), text)));
        packer.packed
    }
}

/// A file of patterns or a template. A sandbox may have left a link to a secret among the caller's
/// dotfiles, so a link must lead to a name of that kind.
fn list(path: &Path) -> Option<Vec<u8>> {
    let real = real_path(path).ok().filter(|_| path.is_absolute())?;
    let name = real.file_name()?.as_bytes().to_ascii_lowercase();
    let mut words = "ignore exclude attributes template message commit order".split(' ');
    (real.file_name() == path.file_name() || words.any(|it| holds(&name, it))).then_some(())?;
    let mut text = plain_file::read(&real, MAX_BYTES).ok()?;
    text.extend((!text.is_empty() && !text.ends_with(b"\n")).then_some(b'\n'));
    Some(text)
}

impl Packer<'_> {
    /// With the plain includes in their places, and the others' paths made absolute.
    fn read(&mut self, file: &Path) -> Vec<Setting> {
        self.read += 1;
        let real = real_path(file).ok().filter(|_| self.read <= MAX_FILES);
        let (mut all, folder) = (Vec::new(), file.parent().unwrap_or(file));
        let settings = real.and_then(|it| config::read(&it).ok());
        for mut it in settings.unwrap_or_default() {
            let path = path_from(folder, it.text(), self.home);
            match (&*it.section, &*it.key) {
                ("include", "path") => all.append(&mut self.read(&path)),
                ("includeif", "path") => {
                    it.value = Some(path.as_os_str().as_bytes().into());
                    let conditions =
                        self.conditions(it.subsection.as_deref().unwrap_or_default(), folder);
                    all.extend(conditions.into_iter().map(|condition| Setting {
                        subsection: Some(condition),
                        ..it.clone()
                    }));
                }
                _ => all.push(it),
            }
        }
        all
    }

    /// git inside judges a condition itself, but has another home and may see other paths.
    fn conditions(&self, condition: &[u8], folder: &Path) -> Vec<Vec<u8>> {
        let colon = condition.iter().position(|&it| it == b':');
        let (kind, pattern) = condition.split_at(colon.map_or(0, |at| at + 1));
        let pattern = match pattern {
            _ if !kind.starts_with(b"gitdir") => return vec![without_user(condition)],
            [b'.', b'/', rest @ ..] => path_from(folder, rest, None),
            _ => path_from("".as_ref(), pattern, self.home),
        };
        let slash: &[u8] = if condition.ends_with(b"/") { b"/" } else { b"" };
        let spell = |path: &Path, end: &[u8]| {
            let path = path.components().collect::<PathBuf>();
            [kind, path.as_os_str().as_bytes(), end].concat()
        };
        let moved = self.moved.iter().filter_map(|(source, dest)| {
            let below = pattern.strip_prefix(source).ok();
            (below.map(|it| spell(&dest.join(it), slash))).or_else(|| {
                (slash == b"/" && source.starts_with(&pattern)).then(|| spell(dest, slash))
            })
        });
        [spell(&pattern, slash)].into_iter().chain(moved).collect()
    }

    fn pack(&mut self, settings: Vec<Setting>) -> Vec<u8> {
        let packed = settings.into_iter().filter_map(|it| self.adapt(it));
        config::write(&Vec::from_iter(packed))
    }

    fn adapt(&mut self, mut it: Setting) -> Option<Setting> {
        let value = it.value.clone().unwrap_or_default();
        let path = path_from("".as_ref(), &value, self.home);
        let copy = match (&*it.section, &*it.key) {
            ("includeif", "path") => {
                let settings = self.read(&path);
                self.pack(settings)
            }
            ("core", "excludesfile" | "attributesfile")
            | ("commit", "template")
            | ("diff", "orderfile") => {
                self.packed.has_other_ignore_file |= it.key == "excludesfile";
                match path.is_absolute() {
                    true => list(&path).unwrap_or_default(),
                    false => return Some(it),
                }
            }
            ("core", "hookspath") => {
                it.value = Some(path.as_os_str().as_bytes().into());
                self.packed.hooks.extend(path.is_absolute().then_some(path));
                return Some(it);
            }
            ("user", key) if !is_among("name email useconfigonly", key.as_bytes()) => return None,
            (section, key) => {
                let name = it.subsection.as_deref().unwrap_or_default();
                let is_known =
                    is_among(SECTIONS, section.as_bytes()) && !is_among(LEFT_OUT, key.as_bytes());
                let is_private = settings::is_login(&it)
                    || [name, &value].iter().any(|it| without_user(it) != *it)
                    || (is_risky(&it, false) && may_hold_secret(&value));
                return match section {
                    // Without its filter, a file that should be encrypted would be stored as it is.
                    "filter" if is_private => Some(Setting {
                        key: "required".into(),
                        value: None,
                        ..it
                    }),
                    _ => (is_known && !is_private).then_some(it),
                };
            }
        };
        let name = format!("{}-{}", it.key, self.packed.files.len());
        it.value = Some(self.folder.join(&name).as_os_str().as_bytes().into());
        self.packed.files.push((name, copy));
        Some(it)
    }
}

/// For a command line.
fn may_hold_secret(line: &[u8]) -> bool {
    let line = line.to_ascii_lowercase();
    let is_random = |word: &[u8]| word.len() >= 12 && word.iter().any(u8::is_ascii_digit);
    let signs = [
        "pass", "token", "secret", "key", "bearer", "auth ", "authoriz", " -k ", " -u ",
    ];
    signs.iter().any(|sign| holds(&line, sign))
        || (line.split(|it| !it.is_ascii_alphanumeric() && !b"_-+".contains(it))).any(is_random)
}
