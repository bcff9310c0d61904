//! Decides what of `/etc` and `/var` holds no secret of this host: what every user may read, and
//! a package shipped. The bytes that were judged are the ones that are shown. The root may be an
//! untrusted tree, so no link is followed out of it.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
};

use glob::Pattern;
use launch::{Result, plan::system::PUBLIC_SETTINGS, resolver::PathResolver};

use super::{
    TOPS,
    packages::{Packages, names_in},
    trouble::Trouble,
};
use crate::{
    etc::certificates::only_certificates,
    plain_file::{self, Stamp},
    view::is_system,
};

const MOST_ENTRIES: usize = 200_000;
const MOST_DEPTH: usize = 32;
const MOST_BYTES: u64 = 512 << 20;
const MOST_IN_A_FILE: u64 = 64 << 20;

/// Indexes that package scripts build from shipped files, and of which no digest is kept.
const GENERATED: &str = "etc/ld.so.cache etc/localtime etc/timezone etc/papersize etc/shells \
    etc/mailcap etc/xml/catalog etc/xml/*.xml etc/sgml/*.cat etc/ssl/certs/java/cacerts \
    etc/texmf/ls-R etc/texmf/web2c/texmf.cnf var/cache/fontconfig/*.cache-? \
    var/cache/man/index.db var/lib/ca-certificates/java-cacerts var/lib/dpkg/status \
    var/lib/dpkg/arch var/lib/dpkg/info/format var/lib/ghostscript/*map \
    var/lib/sgml-base/supercatalog var/lib/texmf/*ls-R* var/lib/texmf/*.fmt var/lib/texmf/*.base \
    var/lib/texmf/*.map var/lib/texmf/*/language.* var/lib/texmf/fmtutil.cnf-* \
    var/lib/texmf/updmap.cfg-* var/lib/texmf/tex/*config.tex var/lib/texmf/*-paper.* \
    etc/python3/debian_config";
/// Of a file in these, the certificates are shown.
const AUTHORITIES: [&str; 2] = ["etc/ssl/certs", "var/lib/ca-certificates"];
/// Hosts edit these, and programs fail without them.
const NEEDED: &str = "etc/ssl/openssl.cnf etc/java*/security/java.security etc/services \
    etc/protocols etc/mime.types etc/manpath.config";
const LOGIN_WORDS: &str = "pass secret token credential _pin api_key apikey";
/// Login scripts would replace the `PATH` that hutch made, and ssh refuses included files that
/// belong to nobody, as root's do inside.
const HARMFUL: [&str; 3] = ["etc/profile", "etc/bash.bashrc", "etc/ssh/ssh_config.d"];

#[derive(Clone)]
pub(crate) enum SystemFile {
    Folder,
    Link(PathBuf),
    File {
        bytes: Vec<u8>,
        runs: bool,
        /// The host's file, if it may stand in where there can be no copy.
        original: Option<Stamp>,
    },
}

/// By paths relative to the root. A folder comes before its entries.
pub(super) type SystemFiles = BTreeMap<PathBuf, SystemFile>;

struct Survey<'a> {
    root: &'a Path,
    trouble: &'a Trouble,
    packages: Packages,
    generated: Vec<Pattern>,
    needed: Vec<Pattern>,
    /// Where in `var` the packages' own links lead.
    data: Vec<PathBuf>,
    shown: SystemFiles,
    links: SystemFiles,
    visits: usize,
    room: u64,
}

pub(super) fn of(root: &Path) -> Result<SystemFiles> {
    let trouble = Trouble::default();
    let patterns = |list: &str| list.split_whitespace().flat_map(Pattern::new).collect();
    let mut survey = Survey {
        root,
        trouble: &trouble,
        packages: Packages::of(root, &trouble),
        generated: patterns(GENERATED),
        needed: patterns(NEEDED),
        data: Vec::new(),
        shown: TOPS.map(|top| (top.into(), SystemFile::Folder)).into(),
        links: SystemFiles::new(),
        visits: 0,
        room: MOST_BYTES,
    };
    survey.start("etc".as_ref(), MOST_DEPTH);
    survey.search_var();
    survey.keep_links();
    let mut shown = survey.shown;
    let above = shown.keys().flat_map(|path| path.ancestors().skip(1));
    let folders = above.filter(|it| *it != Path::new(""));
    let folders = Vec::from_iter(folders.map(|it| (it.to_owned(), SystemFile::Folder)));
    shown.extend(folders);
    trouble.unless_met(shown)
}

fn is_in_var(path: &Path) -> bool {
    (TOPS[1..].iter()).any(|top| path.starts_with(top) && path != Path::new(top))
}

impl Survey<'_> {
    /// Where a link ends, if it does.
    fn end_of(&self, link: &Path) -> Option<PathBuf> {
        let mut resolver = PathResolver::new(self.root);
        self.trouble.note(resolver.follow(link))?;
        Some(resolver.end.strip_prefix(self.root).ok()?.into())
    }

    /// `/var` is too large to walk, so only the places that a rule can apply to are visited.
    fn search_var(&mut self) {
        let links = self.links.keys();
        let alternatives = links.filter(|it| it.starts_with("etc/alternatives"));
        let ends = (self.packages.links.iter().chain(alternatives)).flat_map(|it| self.end_of(it));
        self.data = ends.filter(|end| is_in_var(end)).collect();
        let is_fixed = |name: &&str| !name.contains('*');
        let patterns = GENERATED.split_whitespace().chain(AUTHORITIES);
        let fixed_parts = patterns.map(|it| PathBuf::from_iter(it.split('/').take_while(is_fixed)));
        let mut trees: Vec<_> = fixed_parts.chain(self.data.iter().cloned()).collect();
        trees.sort();
        trees.dedup_by(|later, earlier| later.starts_with(earlier));
        let shipped = Vec::from_iter(self.packages.paths.iter().map(|it| (it.clone(), 0)));
        for (path, depth) in trees.into_iter().map(|it| (it, MOST_DEPTH)).chain(shipped) {
            if is_in_var(&path) {
                self.start(&path, depth);
            }
        }
    }

    fn start(&mut self, path: &Path, depth: usize) {
        let stamp = |way: &Path| self.trouble.note(Stamp::of(&self.root.join(way)));
        let is_open = |way: &Path| stamp(way).is_some_and(|it| is_public_folder(&it));
        let mut above: Vec<_> = path.ancestors().skip(1).collect();
        above.pop();
        let is_name = |part| matches!(part, Component::Normal(_));
        if path.components().all(is_name) && above.into_iter().rev().all(is_open) {
            self.visit(path, depth);
        }
    }

    fn visit(&mut self, path: &Path, depth: usize) {
        self.visits += 1;
        if self.visits > MOST_ENTRIES || HARMFUL.iter().any(|it| path.as_os_str() == *it) {
            return;
        }
        let real = self.root.join(path);
        let Some(stamp) = self.trouble.note(Stamp::of(&real)) else {
            return;
        };
        if stamp.is(libc::S_IFLNK) {
            let link = fs::read_link(&real).map(|target| (path.into(), SystemFile::Link(target)));
            self.links.extend(self.trouble.note(link));
        } else if stamp.is(libc::S_IFREG) && !self.shown.contains_key(path) {
            let file = self.judge(path);
            self.shown.extend(file.map(|it| (path.into(), it)));
        } else if is_public_folder(&stamp) && depth > 0 {
            if self.packages.paths.contains(path) {
                self.shown.insert(path.into(), SystemFile::Folder);
            }
            for name in names_in(&real, self.trouble) {
                self.visit(&path.join(name), depth - 1);
            }
        }
    }

    fn judge(&mut self, path: &Path) -> Option<SystemFile> {
        let (file, size) = self.trouble.note(plain_file::open(&self.root.join(path)))?;
        let metadata = self.trouble.note(file.metadata())?;
        if metadata.mode() & 0o004 == 0 || size > MOST_IN_A_FILE {
            return None;
        }
        self.room = self.room.checked_sub(size)?;
        let mut bytes = self.trouble.note(plain_file::read_from(&file, size))?;

        let matches = |patterns: &[Pattern]| patterns.iter().any(|it| it.matches_path(path));
        let is_needed = matches(&self.needed);
        if matches(&self.generated)
            || self.is_listed(path)
            || self.is_compiled(path, &bytes, metadata.uid())
        {
            // All of it is shown.
        } else if let Some(length) = self.packages.shipped_length(path, &bytes) {
            bytes.truncate(length);
        } else if is_needed {
            bytes = without_logins(&String::from_utf8_lossy(&bytes)).into();
        } else if AUTHORITIES.iter().any(|it| path.starts_with(it)) {
            bytes = Some(only_certificates(&bytes)).filter(|it| !it.is_empty())?;
        } else {
            return None;
        }
        Some(SystemFile::File {
            runs: metadata.mode() & 0o001 != 0,
            original: (is_needed || bytes.len() as u64 == size).then(|| metadata.into()),
            bytes,
        })
    }

    /// Without dpkg's records, well-known names are taken on trust.
    fn is_listed(&self, path: &Path) -> bool {
        let is_known = |name: &Path| {
            let top = name.iter().next().unwrap_or_default().to_string_lossy();
            PUBLIC_SETTINGS.iter().any(|it| name.starts_with(it)) || top.ends_with("-openjdk")
        };
        !self.packages.is_dpkg && path.strip_prefix("etc").is_ok_and(is_known)
    }

    /// A dictionary or an index that a package builds at install, and links to from `/usr`.
    fn is_compiled(&self, path: &Path, bytes: &[u8], owner: u32) -> bool {
        self.data.iter().any(|it| path.starts_with(it))
            && bytes.iter().take(4096).any(|&byte| byte == 0)
            && !bytes.starts_with(b"SQLite format")
            && fs::symlink_metadata(self.root.join("etc")).is_ok_and(|etc| etc.uid() == owner)
    }

    /// A link is shown if what it leads to is. Some may lead to what a grant adds.
    fn keep_links(&mut self) {
        let links = std::mem::take(&mut self.links);
        let holds = |entries: &SystemFiles, end: &PathBuf| {
            let next = entries.range(end.clone()..).next();
            next.is_some_and(|(path, _)| path.starts_with(end))
        };
        let always = [["etc/alternatives", "etc/localtime"], AUTHORITIES].concat();
        let is_kept = |path: &PathBuf| {
            always.iter().any(|it| path.starts_with(it))
                || self.is_listed(path)
                || self.end_of(path).is_some_and(|end| {
                    is_system(&Path::new("/").join(&end))
                        || holds(&self.shown, &end)
                        || holds(&links, &end)
                })
        };
        let mut kept = links.clone();
        kept.retain(|path, _| is_kept(path) && path.iter().count() > 1);
        self.shown.extend(kept);
    }
}

fn is_public_folder(stamp: &Stamp) -> bool {
    stamp.is(libc::S_IFDIR) && stamp.mode & 0o005 == 0o005
}

/// The settings of a file, without its comments, stray words and whatever names a login.
fn without_logins(text: &str) -> String {
    let mut kept = String::new();
    let mut setting = String::new();
    for line in text.lines() {
        let line = line.split('#').next().unwrap_or_default().trim();
        if let Some(start) = line.strip_suffix('\\') {
            setting += start;
            continue;
        }
        setting += line;
        let lower = setting.to_lowercase();
        let is_login = LOGIN_WORDS.split(' ').any(|it| lower.contains(it));
        if lower.contains(['=', '[', ' ', '\t']) && !is_login {
            kept = kept + &setting + "\n";
        }
        setting.clear();
    }
    kept
}

#[cfg(test)]
mod tests {
    #[test]
    fn settings_stay_and_logins_go_in_any_order() {
        let lines = [
            ("a = b, \\\n  c\n", "a = b, c\n"),
            ("[ section ] # KEY\n", "[ section ]\n"),
            ("https\t443/tcp\n", "https\t443/tcp\n"),
            ("Input_Password = \\\n KEY KEY\n", ""),
            ("# KEY \\\n", ""),
            ("KEY\n", ""),
        ];
        for seed in 0..lines.len().pow(4) {
            let line = |place| lines[seed / lines.len().pow(place) % lines.len()];
            let (text, kept): (String, String) = (0..4).map(line).unzip();
            assert_eq!(super::without_logins(&text), kept);
        }
    }
}
