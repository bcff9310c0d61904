//! Finds the programs that the caller's shell would run, and shows their installations read-only.
//! The caller's `PATH` and command line are trusted. Links, `#!` lines and version files may be an
//! earlier sandbox's work, so what they lead to must prove to be an installation.

mod installation;
mod rustup;
mod search;
mod shims;
mod surroundings;

use std::{
    borrow::Cow,
    collections::BTreeSet,
    env,
    ffi::{OsStr, OsString},
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use launch::{
    Cannot, Error, Result, has_slash,
    plan::{Environment, Granted, Layout, Plan},
    quoted,
    resolver::{self, Link},
    spec::{Grant, Spec},
};
use rustix::fs::CWD;

use self::search::ToolSearch;
use crate::{plain_file, tree};

/// How many of the toolchains that were left out get a line.
const MAX_WARNINGS: usize = 3;
/// How much of a file and of a folder is read.
const MAX_BYTES: u64 = 64 << 10;
const MAX_NAMES: usize = 20_000;

/// What the search has found.
#[derive(Clone, Default)]
pub(crate) struct Toolchains {
    /// Real paths to show, each with the reason.
    trees: Vec<(PathBuf, String)>,
    links: Vec<Link>,
    /// Venvs that work outside and not inside, where uv would take them for broken and replace
    /// them.
    pub(crate) stranded: Vec<PathBuf>,
    /// The folders that go first on `PATH`.
    bins: Vec<PathBuf>,
    /// Those that the caller's `PATH` has after the system's.
    last_bins: Vec<PathBuf>,
    /// Variables that name a folder which is shown.
    variables: Vec<(&'static str, PathBuf)>,
    /// The path to execute, and how many words of the command it replaces.
    program: Option<(PathBuf, usize)>,
}

fn callers_home() -> Option<PathBuf> {
    resolver::real_path(&launch::host::callers_home()?).ok()
}

pub(crate) fn read(path: &Path) -> Option<String> {
    plain_file::text_through_links(path, MAX_BYTES)
}

/// The names in a folder, in order. A huge one gives only some.
fn names(folder: &Path) -> Vec<String> {
    let mut names = Vec::<OsString>::new();
    let note = |name: &OsStr, _, _| {
        names.push(name.into());
        names.len() < MAX_NAMES
    };
    let _ = tree::open_folder(CWD, folder.join(".")).and_then(|it| tree::list(it, note));
    names.sort_unstable();
    names.into_iter().flat_map(OsString::into_string).collect()
}

impl Toolchains {
    /// Adds the installations of `--toolchain`, of the command and of its surroundings to the
    /// grants and the environment. `argv` is empty for a sandbox with no first command.
    pub(crate) fn expose(spec: &Spec, argv: &[OsString], plan: &mut Plan) -> Result<Self> {
        if spec.rootfs.is_some() || plan.is_image {
            return match spec.toolchain.is_empty() {
                true => Ok(Self::default()),
                false => Err(Error::invalid(
                    "--toolchain shows the host's programs, and --rootfs replaces them; drop one",
                )),
            };
        }
        static KEPT: OnceLock<Result<(Toolchains, Vec<String>)>> = OnceLock::new();
        let search = || Self::search(spec, argv, plan);
        let (mut found, left_out) = match spec.is_forked {
            true => KEPT.get_or_init(search).clone()?,
            false => search()?,
        };
        let left_out = left_out.iter().take(MAX_WARNINGS);
        (plan.warnings).extend(left_out.map(|why| format!("left out a toolchain: {why}")));
        found.drop_nested();
        for (tree, _) in &found.trees {
            add_installed(&mut plan.grants, tree)?;
        }
        let environment = &mut plan.environment;
        extend_path(environment, &found.bins, &found.last_bins)?;
        for (name, folder) in &found.variables {
            if environment.get(name).is_none() {
                environment.set(name, folder);
            }
        }
        Ok(found)
    }

    /// Also says why any was left out.
    fn search(spec: &Spec, argv: &[OsString], plan: &Plan) -> Result<(Self, Vec<String>)> {
        let mut search = ToolSearch::new(spec, plan);
        for program in &spec.toolchain {
            search.toolchain(program)?;
        }
        let mut asked = search.found.bins.len();
        search.command(argv)?;
        let command = argv.first().map(OsString::as_os_str);
        if command.is_some_and(|name| has_slash(name.as_ref())) {
            asked = search.found.bins.len();
        }
        search.surroundings(command, asked);
        search.left_out.dedup();
        Ok((search.found, search.left_out))
    }

    /// A tree that was found later may hold earlier finds.
    fn drop_nested(&mut self) {
        let trees: Vec<_> = self.trees.iter().map(|(tree, _)| tree.clone()).collect();
        let is_nested = |path: &Path| trees.iter().any(|it| path != it && path.starts_with(it));
        self.trees.retain(|(tree, _)| !is_nested(tree));
        self.links.retain(|link| !is_nested(&link.place));
    }

    /// Repeats the links on the way to the programs. It must follow the grants.
    pub(crate) fn link(&self, layout: &mut Layout) -> Result<()> {
        let mut links = self.links.iter();
        links.try_for_each(|link| layout.alias(Some(&link.place), &link.target))
    }

    /// Makes the links that belong in `home`, where that is a new folder of the host.
    pub(crate) fn link_in(&self, home: &Path) -> Result<()> {
        for Link { place, target } in &self.links {
            if let Some(folder) = place.parent().filter(|folder| folder.starts_with(home)) {
                (fs::create_dir_all(folder).and_then(|()| symlink(target, place)))
                    .cannot(format_args!("make the link {}", place.display()))?;
            }
        }
        Ok(())
    }

    /// The first command, with the program that was found in place of its name.
    pub(crate) fn command<'a>(&self, argv: &'a [OsString]) -> Cow<'a, [OsString]> {
        match &self.program {
            Some((path, words)) => [&[path.into()], &argv[*words..]].concat().into(),
            None => argv.into(),
        }
    }

    pub(crate) fn describe(&self) -> String {
        let trees = (self.trees.iter()).map(|(tree, why)| format!("  {}: {why}\n", quoted(tree)));
        let bins = (self.bins.iter()).map(|bin| format!("  {} goes first on PATH\n", quoted(bin)));
        let last = self.last_bins.iter();
        let last = last.map(|bin| format!("  {} goes last on PATH\n", quoted(bin)));
        let lines: String = trees.chain(bins).chain(last).collect();
        match lines.is_empty() {
            true => lines,
            false => format!("\nToolchains, read-only:\n{lines}"),
        }
    }
}

/// Adds a part of a toolchain, read-only. `path` was real when it was found, and must still be.
fn add_installed(grants: &mut Vec<Granted>, path: &Path) -> Result<()> {
    let grant = Grant {
        path: path.into(),
        dest: None,
    };
    let mut new = Granted::new(&grant, false)?;
    new.is_named = false;
    if new.source != path || new.is_special() {
        return Err(Error::setup(format!(
            "{path:?} is no longer a plain part of a toolchain; try again"
        )));
    }
    grants.insert(grants.partition_point(|old| old.dest < new.dest), new);
    Ok(())
}

fn extend_path(environment: &mut Environment, first: &[PathBuf], last: &[PathBuf]) -> Result<()> {
    if first.is_empty() && last.is_empty() {
        return Ok(());
    }
    let rest = env::split_paths(environment.get("PATH").unwrap_or_default());
    let mut folders = [first, &rest.collect::<Vec<_>>(), last].concat();
    let mut seen = BTreeSet::new();
    folders.retain(|folder| seen.insert(folder.clone()));
    let path = env::join_paths(&folders).map_err(|_| {
        Error::invalid(format!(
            "PATH can't hold a folder with a colon; rename it: {folders:?}"
        ))
    })?;
    environment.set("PATH", path);
    Ok(())
}
