//! Finds a notebook's Python, and sets up the private layer in the home folder that pip installs
//! to and Python imports from.

use std::{collections::BTreeMap, ffi::OsStr, fs, path::Path};

use launch::{Error, ErrorKind, Result, plan::SYSTEM_PATH, resolver::real_path};

use super::{modules::PIP_HOOK, process::Process};
use crate::control::Server;

const PROBE: &str = "\
import os,sys
os.write(1,os.fsencode('%d.%d'%sys.version_info[:2]+sys.abiflags.strip('dm')+' '+sys.executable))";

/// For cells. The root is disposable, so pip need not guard the system's packages, nor warn root.
const PIP_IN_AN_IMAGE: [(&str, &str); 3] = [
    ("PIP_BREAK_SYSTEM_PACKAGES", "1"),
    ("PIP_DISABLE_PIP_VERSION_CHECK", "1"),
    ("PIP_ROOT_USER_ACTION", "ignore"),
];

pub(super) struct Python {
    pub(super) path: String,
    /// The variables that cells and commands need to share the layer.
    pub(super) env: BTreeMap<String, String>,
    /// The layer's part of `PYTHONPATH`.
    modules: String,
}

impl Python {
    /// The inner error says why there is none of this name or path.
    pub(super) fn find(server: &Server, name: &str) -> Result<Result<Self, String>> {
        let is_toolchain = (server.notebooks.toolchains.iter()).any(|it| it == Path::new(name));
        let real = is_toolchain.then(|| in_real_folder(name)).flatten();
        let name = real.as_deref().unwrap_or(name);
        // To ask it would double the time to a first result.
        let is_hosts = name.starts_with('/') && server.notebooks.has_hosts_system;
        if is_hosts && let Some(version) = version_in_name(name) {
            return Ok(Ok(Self::new(server, name, &version)));
        }
        let argv = [name, "-ISc", PROBE];
        let probe = Process::start(server, &argv, BTreeMap::new(), Some("/".as_ref()))?;
        let (is_success, [facts, errors]) = match probe.complete() {
            Err(it) if it.kind() == ErrorKind::NotFound => {
                return Ok(Err(format!("{name} is not in the sandbox")));
            }
            Err(it) if it.kind() == ErrorKind::NotExecutable => return Ok(Err(it.to_string())),
            said => said?,
        };
        Ok(match facts.split_once(' ') {
            Some((version, path))
                if is_success
                    && is_version(version)
                    && path.starts_with('/')
                    && !path.contains(char::is_control) =>
            {
                Ok(Self::new(
                    server,
                    if is_hosts { name } else { path },
                    version,
                ))
            }
            // Its first start says how it fails.
            _ if is_hosts => Ok(Self::new(server, name, "3")),
            _ => Err(format!("{name} fails with {:?}", errors.trim())),
        })
    }

    /// The layer's variables give way to the caller's. A search path has the entries of both.
    fn new(server: &Server, path: &str, version: &str) -> Self {
        let plan = &server.live().init().plan;
        if !server.notebooks.has_pip_layer {
            let names = PIP_IN_AN_IMAGE
                .into_iter()
                .filter(|it| plan.environment.get(it.0).is_none());
            return Self {
                path: path.into(),
                env: names
                    .map(|(name, value)| (name.into(), value.into()))
                    .collect(),
                modules: String::new(),
            };
        }
        let chosen = |name| {
            server
                .notebooks
                .chosen
                .get(name)
                .map(OsStr::to_string_lossy)
        };
        let layer = format!("{}/.local", plan.home.display());
        let usual = plan
            .environment
            .get("PATH")
            .map(OsStr::to_string_lossy)
            .unwrap_or_default();
        let mut folders: Vec<_> = usual.split(':').collect();
        // In front, a folder of the system would shadow every toolchain.
        let is_system = |folder: &&str| SYSTEM_PATH.split(':').any(|it| it == *folder);
        let own = path.rsplit_once('/').map_or("/", |(folder, _)| folder);
        let place = (folders.iter().position(is_system)).filter(|_| is_system(&own));
        folders.insert(place.unwrap_or(0), own);
        // The layer's `pip` stays first: the system's would install for another interpreter.
        let (first, theirs) = (format!("{layer}/bin:{layer}/local/bin"), chosen("PATH"));
        let programs = joined(
            [&*first]
                .into_iter()
                .chain(theirs.as_deref())
                .chain(folders),
        );
        let library = format!("lib/python{version}");
        let modules =
            format!("{layer}/{library}/site-packages:{layer}/local/{library}/dist-packages");
        let search = joined(
            chosen("PYTHONPATH")
                .as_deref()
                .into_iter()
                .chain([&*modules]),
        );
        let defaults = [
            ("PIP_PREFIX", &*layer),
            ("HUTCH_PYTHON", path),
            ("PIP_DISABLE_PIP_VERSION_CHECK", "1"),
        ];
        let env = (defaults.into_iter())
            .filter(|(name, _)| chosen(name).is_none())
            .chain([("PATH", &*programs), ("PYTHONPATH", &*search)])
            .map(|(name, value)| (name.into(), value.into()));
        Self {
            path: path.into(),
            env: env.collect(),
            modules,
        }
    }

    /// A command's variables. As in any Python, its `PYTHONPATH` hides nothing that pip installed.
    pub(super) fn with(&self, mut own: BTreeMap<String, String>) -> BTreeMap<String, String> {
        if let Some(search) = own.get_mut("PYTHONPATH") {
            *search = joined([&**search, &self.modules]);
        }
        self.env.clone().into_iter().chain(own).collect()
    }

    /// Completes the layer, if what is about to run mentions pip.
    ///
    /// The variables alone let pip add packages. To replace a read-only one, or to run where pip is
    /// not installed, takes a few files, which a sandbox that never uses pip is spared.
    pub(super) fn prepare_pip(&self, server: &Server, upcoming: &str) {
        let mentions_pip = upcoming.match_indices("pip").any(|(at, _)| {
            let rest = &upcoming[at + 3..];
            let rest = rest.strip_prefix('3').unwrap_or(rest);
            !rest.starts_with(|it: char| it.is_alphanumeric() || it == '_')
        });
        if mentions_pip && server.notebooks.has_pip_layer {
            let mut env = self.env.clone();
            let layer = format!("{}/.local", server.live().init().plan.home.display());
            env.insert("PIP_PREFIX".into(), layer);
            let argv = [&self.path, "-ISc", PIP_HOOK, PIP_HOOK];
            // If it fails, as on a full disk, so will pip, which says why.
            let _ = Process::start(server, &argv, env, Some("/".as_ref())).map(Process::complete);
        }
    }
}

pub(super) fn missing(why: &str) -> Error {
    Error::unsupported(format!(
        "cells need Python, and {why}; install it there, or name another interpreter"
    ))
}

fn joined<'a>(folders: impl IntoIterator<Item = &'a str>) -> String {
    Vec::from_iter(folders.into_iter().filter(|it| !it.is_empty())).join(":")
}

/// A toolchain shows at its real path, and the folders on another way to it may not. The last link
/// stays, as that makes it a venv's.
fn in_real_folder(path: &str) -> Option<String> {
    let path = Some(Path::new(path)).filter(|it| it.is_absolute())?;
    let folder = real_path(path.parent()?).ok()?;
    Some(folder.join(path.file_name()?).to_str()?.into())
}

fn version_in_name(path: &str) -> Option<String> {
    let real = fs::canonicalize(Path::new(path)).ok()?;
    let version = real.file_name()?.to_str()?.strip_prefix("python")?;
    is_version(version).then(|| version.into())
}

/// As in `3.12`, or `3.14t` without the global lock.
fn is_version(text: &str) -> bool {
    let numbers = text.strip_suffix('t').unwrap_or(text).split_once('.');
    numbers.is_some_and(|(major, minor)| major.parse::<u8>().and(minor.parse::<u8>()).is_ok())
}
