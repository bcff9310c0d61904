//! What the system's package manager says that it installed.

use std::{
    collections::{HashMap, HashSet},
    ffi::OsString,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use md5::{Digest, Md5};
use nix::fcntl::OFlag;
use rustix::fs::{CWD, FileType};
use sha2::Sha256;

use super::trouble::Trouble;
use crate::{plain_file, tree};

pub(super) const DPKG_STATUS: &str = "var/lib/dpkg/status";
const MOST_BYTES: u64 = 64 << 20;

/// A digest is its first 128 bits. Paths are relative to the root.
#[derive(Default)]
pub(super) struct Packages {
    /// Only dpkg's records are whole. Of the others, only the config files are read.
    pub(super) is_dpkg: bool,
    /// Of every shipped file, since packages fill `/etc` by copying from `/usr` too.
    digests: HashSet<u128>,
    config_files: HashMap<PathBuf, u128>,
    /// The files, links and folders in `etc` and `var`.
    pub(super) paths: HashSet<PathBuf>,
    /// The links in `usr` of the packages that have a folder in `var`.
    pub(super) links: Vec<PathBuf>,
}

fn text_of(path: &Path, trouble: &Trouble) -> String {
    let bytes = trouble.note(plain_file::read(path, MOST_BYTES));
    String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
}

/// The names in a folder, if no link is on the way to it.
pub(super) fn names_in(folder: &Path, trouble: &Trouble) -> Vec<OsString> {
    let names = plain_file::open_with(folder, OFlag::O_DIRECTORY).and_then(tree::read_names);
    trouble.note(names).unwrap_or_default()
}

fn parse(hex: &str) -> Option<u128> {
    u128::from_str_radix(hex.get(..32)?, 16).ok()
}

fn number(digest: &[u8]) -> u128 {
    u128::from_be_bytes(*digest.first_chunk().unwrap_or(&[0; 16]))
}

impl Packages {
    pub(super) fn of(root: &Path, trouble: &Trouble) -> Self {
        let mut packages = Self::default();
        let status = text_of(&root.join(DPKG_STATUS), trouble);
        if !status.is_empty() {
            packages.read_dpkg(root, &status, trouble);
            return packages;
        }
        let local = root.join("var/lib/pacman/local");
        for package in names_in(&local, trouble) {
            packages.read_pacman(&text_of(&local.join(package).join("files"), trouble));
        }
        // Its database has had three formats, and no program from another root may run.
        if root == Path::new("/") {
            let mut rpm = Command::new("/usr/bin/rpm");
            rpm.args(["--query", "--all", "--configfiles", "--dump"]);
            // Without a home it would look the user up, and with the real one read their macros.
            rpm.env_clear().env("HOME", "/").current_dir("/");
            if let Some(done) = trouble.note(rpm.stdin(Stdio::null()).output()) {
                packages.read_rpm(&String::from_utf8_lossy(&done.stdout));
            }
        }
        packages
    }

    fn add_config_file(&mut self, path: &str, hex: &str) {
        if let Some(digest) = parse(hex) {
            let path = PathBuf::from(path.trim_start_matches('/'));
            self.paths.insert(path.clone());
            self.config_files.insert(path, digest);
        }
    }

    fn read_dpkg(&mut self, root: &Path, status: &str, trouble: &Trouble) {
        self.is_dpkg = true;
        self.read_conffiles(status);
        // ucf records what a package's script made.
        for line in text_of(&root.join("var/lib/ucf/hashfile"), trouble).lines() {
            if let Some((hex, path)) = line.split_once("  ") {
                self.add_config_file(path, hex);
            }
        }
        let info = root.join("var/lib/dpkg/info");
        for record in names_in(&info, trouble).iter().map(|it| info.join(it)) {
            match record.extension().and_then(|it| it.to_str()) {
                Some("md5sums") => {
                    (self.digests).extend(text_of(&record, trouble).lines().flat_map(parse))
                }
                Some("list") => self.read_list(root, &text_of(&record, trouble), trouble),
                _ => {}
            }
        }
    }

    /// Each line is " PATH MD5", and may end with flags.
    fn read_conffiles(&mut self, status: &str) {
        for field in status.split("\nConffiles:\n").skip(1) {
            for line in field.lines().map_while(|line| line.strip_prefix(' ')) {
                let line = line.trim_end_matches(" remove-on-upgrade");
                if let Some((path, hex)) = line.trim_end_matches(" obsolete").rsplit_once(' ') {
                    self.add_config_file(path, hex);
                }
            }
        }
    }

    fn read_list(&mut self, root: &Path, list: &str, trouble: &Trouble) {
        let has_data = list.contains("\n/var/lib/") || list.contains("\n/var/cache/");
        if !has_data && !list.contains("\n/etc/") {
            return;
        }
        let is_link = |path: &str| {
            let status = trouble.note(tree::status(CWD, &root.join(path)));
            status.is_some_and(|it| tree::file_type(&it) == FileType::Symlink)
        };
        for path in list.lines().map(|line| line.trim_start_matches('/')) {
            if path.starts_with("etc/") || path.starts_with("var/") {
                self.paths.insert(path.into());
            } else if has_data && path.starts_with("usr/") && is_link(path) {
                self.links.push(path.into());
            }
        }
    }

    /// Each line of the last section is "PATH\tMD5".
    fn read_pacman(&mut self, files: &str) {
        let section = files.split_once("%BACKUP%\n").unwrap_or_default().1;
        for (path, hex) in section.lines().flat_map(|line| line.split_once('\t')) {
            self.add_config_file(path, hex);
        }
    }

    /// Each line is "PATH SIZE TIME DIGEST" and seven more words.
    fn read_rpm(&mut self, dump: &str) {
        for line in dump.lines() {
            let mut words = line.rsplitn(11, ' ');
            if let (Some(hex), Some(path)) = (words.nth(7), words.nth(2)) {
                self.add_config_file(path, hex);
            }
        }
    }

    /// How much of `bytes` is as a package shipped it: all, or what comes before added lines.
    pub(super) fn shipped_length(&self, path: &Path, bytes: &[u8]) -> Option<usize> {
        let own = self.config_files.get(path).copied();
        let whole = number(&Md5::digest(bytes));
        // Some package ships an empty file, which says nothing for this one's name.
        let is_copy =
            self.digests.contains(&whole) && (!bytes.is_empty() || self.paths.contains(path));
        if is_copy || own == Some(whole) {
            return Some(bytes.len());
        }
        let own = own?;
        length_with::<Md5>(own, bytes).or_else(|| length_with::<Sha256>(own, bytes))
    }
}

fn length_with<D: Digest + Clone>(digest: u128, bytes: &[u8]) -> Option<usize> {
    let (mut state, mut length) = (D::new(), 0);
    let mut lines = bytes.split_inclusive(|&byte| byte == b'\n');
    while number(&state.clone().finalize()) != digest {
        let line = lines.next()?;
        state.update(line);
        length += line.len();
    }
    Some(length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_vouch_for_the_shipped_bytes_and_no_others() {
        let mut dice = crate::fuzz::dice::Dice::new();
        let mut words = |choices: &[&str]| -> String {
            (0..dice.below(9)).map(|_| dice.pick(choices)).collect()
        };
        let hex =
            |digest: &[u8]| -> String { digest.iter().map(|it| format!("{it:02x}")).collect() };
        for round in 0..600 {
            let path = format!("etc/a{}z", words(&["b", " ", "é", "/c", " obsolete"]));
            let text = words(&["key", "=", "\n", " "]) + "\n";
            let noise = words(&["\n", " ", "\t", "é", "%BACKUP%\n", "\nConffiles:\n", "0"]);
            let (md5, sha256) = (hex(&Md5::digest(&text)), hex(&Sha256::digest(&text)));
            let mut packages = Packages::default();
            match round % 3 {
                0 => packages
                    .read_conffiles(&format!("{noise}\nConffiles:\n /{path} {md5} obsolete\n")),
                1 => packages.read_pacman(&format!("{noise}\n%BACKUP%\n{path}\t{md5}\n")),
                _ => packages.read_rpm(&format!(
                    "{noise}\n/{path} 1 2 {sha256} 0100644 a b 1 0 0 X\n"
                )),
            }
            let length = |text: String| packages.shipped_length(path.as_ref(), text.as_bytes());
            assert_eq!(length(text.clone()), Some(text.len()), "{path:?}");
            assert_eq!(length(format!("{text}secret\n")), Some(text.len()));
            assert_eq!(length(format!("secret{text}")), None);
        }
    }
}
