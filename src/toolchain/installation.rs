//! Tells an installation from any other folder, and lists the parts of it that programs need.
//! The proof always lies in the folder itself, so only someone who could write there can forge it.

use std::{
    collections::HashMap,
    ffi::OsString,
    path::{Path, PathBuf},
};

use launch::resolver::is_real;

use super::{callers_home, names};

/// Settings and state, where credentials live, are in none of these lists.
const CODE: &[&str] = &["bin", "lib", "lib64", "libexec", "include"];
const CONDA_PARTS: &[&str] = &[
    "sbin",
    "share",
    "ssl",
    "compiler_compat",
    "go",
    "nvvm",
    "opt",
    "plugins",
    "targets",
    "x86_64-conda-linux-gnu",
    "aarch64-conda-linux-gnu",
];

/// A runtime's name, a file that only it installs, and its parts besides `CODE`.
const RUNTIMES: &[(&str, &str, &[&str])] = &[
    ("Node", "include/node/node_api.h", &[]),
    ("Node", "lib/node_modules/npm/package.json", &[]),
    ("Rust", "lib/rustlib/components", &[]),
    ("Java", "lib/jvm.cfg", &["conf", "jmods", "release"]),
    (
        "Go",
        "src/runtime/runtime.go",
        &["pkg", "src", "go.env", "VERSION"],
    ),
    ("Ruby", "lib/ruby/gems", &[]),
];

pub(super) const VENV: &str = "Python venv";
pub(super) const PYTHON: &str = "Python";
pub(super) const CONDA: &str = "conda environment";
pub(super) const RUST: &str = "Rust";

#[derive(Clone)]
pub(super) struct Installation {
    pub(super) kind: &'static str,
    pub(super) prefix: PathBuf,
    /// Some may be missing, or be links.
    pub(super) parts: Vec<PathBuf>,
}

/// What each prefix has proved to be. One search comes to the same ones many times.
#[derive(Default)]
pub(super) struct Prefixes(HashMap<OsString, Option<Installation>>);

impl Prefixes {
    /// The installation that `file` is part of. Its folders must be real.
    pub(super) fn around(&mut self, file: &Path) -> Option<Installation> {
        let at = |prefix: &Path| {
            let known = self.0.entry(prefix.into());
            known.or_insert_with(|| Installation::at(prefix)).clone()
        };
        let mut found = file.ancestors().skip(2).filter_map(at);
        let proven = found.find(|found| found.parts.iter().any(|part| file.starts_with(part)));
        proven.or_else(|| file.ancestors().skip(1).find_map(Installation::managed))
    }
}

impl Installation {
    fn whole(kind: &'static str, prefix: &Path, extras: &[&str]) -> Self {
        let parts = CODE.iter().chain(extras).map(|part| prefix.join(part));
        Self {
            kind,
            prefix: prefix.into(),
            parts: parts.collect(),
        }
    }

    /// A release of any tool, at `TOOL/VERSION` in a manager's store, or where the installers of
    /// Claude Code and Codex keep only programs. Its place is its proof.
    fn managed(prefix: &Path) -> Option<Self> {
        let store = prefix.parent()?.parent()?;
        let stores = ["mise/installs", ".asdf/installs", ".volta/tools/image"];
        let own = ["share/claude/versions", "packages/standalone/releases"];
        let is_own = own.iter().any(|it| prefix.ends_with(it));
        (is_own || stores.iter().any(|it| store.ends_with(it))).then(|| Self {
            kind: "managed tool",
            prefix: prefix.into(),
            parts: vec![prefix.into()],
        })
    }

    fn at(prefix: &Path) -> Option<Self> {
        let has = |proof: &str| is_real(&prefix.join(proof));
        if !has("bin") {
            return None;
        }
        if has("pyvenv.cfg") && !is_shared(prefix) {
            return Some(Self::whole(VENV, prefix, &["pyvenv.cfg", "share"]));
        }
        if has("conda-meta/history") && !is_shared(prefix) {
            return Some(Self::whole(CONDA, prefix, CONDA_PARTS));
        }
        let mut pythons = names(&prefix.join("lib"));
        pythons.retain(|name| is_python(name) && has(&format!("lib/{name}/os.py")));
        let (kind, _, extras) = match pythons.is_empty() {
            false => (PYTHON, "", &[][..]),
            true => *RUNTIMES.iter().find(|(_, proof, _)| has(proof))?,
        };
        // These two are never installed among other things.
        let stands_alone = ["Go", "Java"].contains(&kind) && !is_shared(prefix);
        if stands_alone || is_dedicated(prefix) {
            return Some(Self::whole(kind, prefix, extras));
        }
        // Other things may live here too, so only the runtime's own files count.
        let mut parts = Vec::new();
        let mut take = |folder: &str, wanted: &dyn Fn(&str) -> bool| {
            let folder = prefix.join(folder);
            let names = names(&folder).into_iter().filter(|name| wanted(name));
            parts.extend(names.map(|name| folder.join(name)));
        };
        match kind {
            PYTHON => {
                take("bin", &is_python);
                take("include", &is_python);
                take("lib", &|name| {
                    is_python(name) || name.starts_with("libpython")
                });
            }
            "Node" => {
                take("bin", &|name| ["node", "npm", "npx"].contains(&name));
                take("include", &|name| name == "node");
                take("lib", &|name| name == "node_modules");
            }
            _ => return None,
        }
        Some(Self {
            kind,
            prefix: prefix.into(),
            parts,
        })
    }

    /// The prefix around a `bin` folder that the caller chose, and that so needs no proof.
    pub(super) fn chosen(bin: &Path) -> Option<Self> {
        let is_bin = bin.ends_with("bin") || bin.ends_with("sbin");
        let prefix = bin.parent().filter(|_| is_bin)?;
        let mut extras = vec!["sbin", "share"];
        for (_, proof, parts) in RUNTIMES {
            if prefix.join(proof).exists() {
                extras.extend(*parts);
            }
        }
        // rustup's proxies would shadow the toolchain that they stand for.
        (!is_shared(prefix) && !bin.join("rustup").exists())
            .then(|| Self::whole("prefix", prefix, &extras))
    }
}

/// `python`, `python3.13t` or `pypy3`, but not `python-deploy`.
pub(super) fn is_python(name: &str) -> bool {
    let version = name.strip_prefix("python").or(name.strip_prefix("pypy"));
    version.is_some_and(|version| {
        let mut letters = version.trim_end_matches(['t', 'd', 'm']).chars();
        letters.all(|letter| letter.is_ascii_digit() || letter == '.')
    })
}

/// Whether a prefix is a place for a person's own files.
fn is_shared(prefix: &Path) -> bool {
    prefix.ends_with(".local")
        || prefix == Path::new("/root")
        || prefix.parent().is_none_or(|it| it.ends_with("home"))
        || callers_home().is_some_and(|home| home.starts_with(prefix))
}

/// Whether a prefix holds one release and nothing else, as those of version managers do.
fn is_dedicated(prefix: &Path) -> bool {
    // fnm adds one level.
    let above = prefix.parent().filter(|_| prefix.ends_with("installation"));
    let name = above.unwrap_or(prefix).file_name().unwrap_or_default();
    let is_version = |part: &[u8]| matches!(part, [b'0'..=b'9', b'.', b'0'..=b'9']);
    let has_version = name.as_encoded_bytes().windows(3).any(is_version);
    let is_rustups = prefix.parent().is_some_and(|it| it.ends_with("toolchains"));
    (has_version || is_rustups) && !is_shared(prefix)
}
