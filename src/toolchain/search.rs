//! Follows a program's name through `PATH`, shims, links and `#!` lines, and notes what must be
//! shown for it to run. Where that can't be done safely it stops with an error.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use launch::{
    Error, ErrorKind, Result, has_slash,
    plan::{Plan, SYSTEM_PATH},
    quoted,
    resolver::{Link, PathResolver, is_real, real_path},
    spec::{HostRule, Spec},
};

use super::{
    Toolchains, callers_home,
    installation::{Installation, Prefixes, RUST, VENV, is_python},
    names, read, rustup,
    shims::{self, ShimTarget},
};
use crate::{
    plain_file::text_through_links,
    view::{View, is_system},
};

/// Bounds the programs that `#!` lines and venvs can chain.
const MAX_PROGRAMS: usize = 64;
/// The kernel reads no more of a `#!` line.
const FIRST_LINE: u64 = 256;

/// Who named a program.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    /// The caller, as a toolchain or through `PATH`. It needs no proof.
    Caller,
    /// A file, or the path of a command, which may be any script of a project.
    Unproven,
    /// A venv, as its base, which stays off `PATH`.
    Venv,
}

/// Why a name is being followed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ToolScope {
    /// It is the command, or a `--toolchain`.
    Asked,
    /// The caller's `PATH` leads to it.
    Shell,
    /// It lies in a grant, where a sandbox may have put it. It can bring a base Python at most.
    Project,
}

pub(super) struct ToolSearch<'a> {
    pub(super) found: Toolchains,
    /// Why each toolchain that nobody asked for could not come.
    pub(super) left_out: Vec<String>,
    pub(super) granted: View,
    hosts: &'a [HostRule],
    /// `--env PATH`, which replaces the caller's as it would in a shell.
    pub(super) own_path: Option<OsString>,
    pub(super) plan: &'a Plan,
    /// The system's programs among those that `--toolchain` names.
    pub(super) named_in_system: Vec<PathBuf>,
    /// The name that is being followed, for messages.
    subject: String,
    pub(super) scope: ToolScope,
    /// Whether that name has led through a venv, which ignores the user's own packages.
    pub(super) is_in_venv: bool,
    seen: Vec<PathBuf>,
    pub(super) prefixes: Prefixes,
}

pub(super) fn is_executable(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0)
}

pub(super) fn identity(path: &Path) -> Option<(u64, u64)> {
    fs::metadata(path).ok().map(|file| (file.dev(), file.ino()))
}

pub(super) fn is_listed(folder: &Path) -> bool {
    env::split_paths(SYSTEM_PATH).any(|listed| listed == folder)
}

fn here() -> PathBuf {
    env::current_dir().unwrap_or("/".into())
}

/// Whether a link lies where only the system's owner puts one, as `/home` or `/opt/x` do.
fn is_administrators(link: &Link) -> bool {
    let folder = link.place.parent().unwrap_or(&link.place);
    is_system(&link.place)
        || ["/", "/opt", "/etc/alternatives"]
            .map(Path::new)
            .contains(&folder)
        || launch::host::callers_home().is_some_and(|home| home.starts_with(&link.place))
}

impl<'a> ToolSearch<'a> {
    pub(super) fn new(spec: &'a Spec, plan: &'a Plan) -> Self {
        let sets_path = spec.env.iter().any(|variable| variable.name == "PATH");
        let own_path = plan.environment.get("PATH").filter(|_| sets_path);
        Self {
            found: Toolchains::default(),
            left_out: Vec::new(),
            granted: View::of(&plan.grants),
            hosts: &spec.allow_net,
            own_path: own_path.map(Into::into),
            plan,
            named_in_system: Vec::new(),
            subject: String::new(),
            scope: ToolScope::Asked,
            is_in_venv: false,
            seen: Vec::new(),
            prefixes: Prefixes::default(),
        }
    }

    /// The host's folder that decides what a version manager picks.
    pub(super) fn project(&self) -> PathBuf {
        self.granted.on_host(&self.plan.cwd).unwrap_or_else(here)
    }

    pub(super) fn begin(&mut self, subject: String, scope: ToolScope) {
        (self.subject, self.scope, self.is_in_venv) = (subject, scope, false);
        self.seen.clear();
    }

    pub(super) fn toolchain(&mut self, name: &Path) -> Result<()> {
        self.begin(format!("--toolchain {}", quoted(name)), ToolScope::Asked);
        let program = match has_slash(name) {
            true => Some(here().join(name)).filter(|path| is_executable(path)),
            false => self.look_up(name.as_os_str(), None),
        };
        let missing = format!(
            "{}: no such program; name one on your PATH, or give its path",
            self.subject
        );
        let program = program.ok_or_else(|| Error::invalid(missing))?;
        let real = self.start(&program, Origin::Caller, None)?;
        self.named_in_system
            .extend(is_system(&real).then_some(real));
        Ok(())
    }

    pub(super) fn command(&mut self, argv: &[OsString]) -> Result<()> {
        let Some(name) = argv.first().map(Path::new).filter(|name| !is_system(name)) else {
            return Ok(());
        };
        self.begin(quoted(name), ToolScope::Asked);
        let inside = has_slash(name).then(|| self.plan.cwd.join(name));
        let granted = inside.and_then(|it| self.granted.on_host(&it));
        let (program, origin) = match &granted {
            Some(path) => (path.clone(), Origin::Unproven),
            None if name.starts_with("/opt") => (name.into(), Origin::Caller),
            None if has_slash(name) => (here().join(name), Origin::Unproven),
            None => match self.look_up(name.as_os_str(), None) {
                Some(path) if is_system(&path) && !may_lead_elsewhere(&path) => {
                    self.keep_ahead(&path);
                    return Ok(());
                }
                Some(path) => (path, Origin::Caller),
                None => return Ok(()),
            },
        };
        if !is_executable(&program) {
            return Ok(());
        }
        let plus = argv.get(1).and_then(|it| it.to_str()?.strip_prefix('+'));
        let plus = plus.filter(|_| rustup::is_proxy(&program));
        let real = self.start(&program, origin, plus)?;
        // An exact path can't fall through to a namesake. One in a grant is exact already.
        let is_there =
            self.is_shown(&real) || self.found.links.iter().any(|link| link.place == real);
        if is_there && (granted.is_none() || real != program) {
            self.found.program = Some((real, 1 + usize::from(plus.is_some())));
        }
        Ok(())
    }

    /// The first program of this name on `PATH`, apart from those in `skipped`.
    pub(super) fn look_up(&self, name: &OsStr, skipped: Option<&Path>) -> Option<PathBuf> {
        let path = self.own_path.clone().or_else(|| env::var_os("PATH"))?;
        let bins = self.found.bins.iter().cloned();
        let folders = bins.chain(env::split_paths(&path));
        for folder in folders.filter(|folder| Some(&**folder) != skipped) {
            let program = std::path::absolute(folder.join(name)).ok()?;
            match self.own_path.as_ref().and(self.granted.on_host(&program)) {
                // The caller has laid this folder out for the sandbox, which will find it.
                Some(host) if host != program && is_executable(&host) => return None,
                _ if is_executable(&program) => return Some(program),
                _ => {}
            }
        }
        None
    }

    /// Keeps a system program from losing to a namesake that the caller's `PATH` puts later.
    fn keep_ahead(&mut self, program: &Path) {
        let (Some(folder), Some(name), None) =
            (program.parent(), program.file_name(), &self.own_path)
        else {
            return;
        };
        let callers = env::var_os("PATH").unwrap_or_default();
        let tried: Vec<_> = env::split_paths(&callers)
            .take_while(|tried| tried != folder)
            .collect();
        let ahead = env::split_paths(SYSTEM_PATH).take_while(|ahead| ahead != folder);
        let rival = ahead
            .filter(|ahead| !tried.contains(ahead))
            .find_map(|ahead| identity(&ahead.join(name)));
        if !is_listed(folder) || rival.is_some_and(|rival| Some(rival) != identity(program)) {
            self.put_on_path(folder);
        }
    }

    pub(super) fn put_on_path(&mut self, folder: &Path) {
        let mut bins = self.found.bins.iter().chain(&self.found.last_bins);
        if !bins.any(|bin| bin == folder) {
            self.found.bins.push(folder.into());
        }
    }

    /// Shows what `program` needs, and returns the path to run in its place.
    fn start(&mut self, program: &Path, origin: Origin, plus: Option<&str>) -> Result<PathBuf> {
        let (mut program, mut origin) = (program.to_owned(), origin);
        for _ in 0..MAX_PROGRAMS {
            if rustup::is_proxy(&program) {
                program = rustup::resolve(&program, plus, &self.project())?;
                origin = Origin::Unproven;
                continue;
            }
            match shims::resolve(&program, &self.project())? {
                None => return self.follow(&program, origin),
                Some(ShimTarget::Program(real)) => (program, origin) = (real, Origin::Unproven),
                Some(ShimTarget::Next) => {
                    let name = program.file_name().unwrap_or_default();
                    program = self.look_up(name, program.parent()).ok_or_else(|| {
                        self.stop("the selected version has no such program; select one that has")
                    })?;
                }
            }
        }
        Err(self.stop("its shims lead in a circle; name the real program"))
    }

    pub(super) fn follow(&mut self, program: &Path, origin: Origin) -> Result<PathBuf> {
        let folder = program.parent().and_then(PathResolver::of);
        let (Some(folder), Some(route)) = (folder, PathResolver::of(program)) else {
            return Ok(program.into());
        };
        let entry = folder.end.join(program.file_name().unwrap_or_default());
        if self.seen.contains(&entry) {
            return Ok(entry);
        }
        if self.seen.len() == MAX_PROGRAMS {
            return Err(self.stop("it leads through too many programs; name the real one"));
        }
        self.seen.push(entry.clone());

        let stops = route.links.iter().map(|it| &it.place).chain([&route.end]);
        let stops = stops.filter(|stop| !is_system(stop) && !stop.is_dir());
        let installations = Vec::from_iter(stops.filter_map(|it| self.prefixes.around(it)));
        let is_installed = installations.iter().any(|it| entry.starts_with(&it.prefix));
        if is_system(&entry) {
            self.keep_ahead(program);
        } else if origin == Origin::Caller || (origin == Origin::Unproven && is_installed) {
            self.put_on_path(&folder.end);
        }
        for installation in &installations {
            self.check_scope(installation)?;
            self.show_installation(installation);
        }
        // The caller's word reaches as far as the first link that someone else may have made.
        let doubtful = route.links.iter().find(|link| !is_administrators(link));
        let chosen = doubtful.map_or(&route.end, |link| &link.place);
        let is_venv = installations.iter().any(|found| found.kind == VENV);
        if origin == Origin::Caller && !is_system(chosen) && !is_venv {
            let bin = chosen.parent().filter(|_| !chosen.is_dir());
            match bin.and_then(Installation::chosen) {
                Some(prefix) => self.show_installation(&prefix),
                None => self.show(chosen, "the program itself"),
            }
        }
        if !self.is_shown(&route.end) && !self.granted.holds(&route.end) {
            return Err(self.stop(&format!(
                "not found in the sandbox: {0} is no part of an installation; if you trust it, \
                 grant it with --ro {0}",
                quoted(&route.end)
            )));
        }
        route.links.into_iter().for_each(|link| self.link(link));

        self.is_in_venv |= is_venv;
        for installation in &installations {
            match installation.kind {
                VENV => self.follow_venv(&installation.prefix)?,
                RUST => self.show_crates(),
                _ => {}
            }
        }
        self.show_user_packages(&route.end);
        self.follow_interpreter(&route.end)?;
        Ok(entry)
    }

    pub(super) fn follow_venv(&mut self, venv: &Path) -> Result<()> {
        self.is_in_venv = true;
        self.follow(&venv.join("bin/python"), Origin::Venv)?;
        // A venv made with --copies has no link to its base.
        let settings = read(&venv.join("pyvenv.cfg")).unwrap_or_default();
        let mut pairs = settings.lines().filter_map(|line| line.split_once('='));
        if let Some((_, home)) = pairs.find(|(key, _)| key.trim() == "home") {
            let home = venv.join(home.trim());
            let listed = (!is_system(&home)).then(|| names(&home));
            if let Some(name) = listed.iter().flatten().find(|name| is_python(name)) {
                self.follow(&home.join(name), Origin::Venv)?;
            }
        }
        Ok(())
    }

    fn follow_interpreter(&mut self, script: &Path) -> Result<()> {
        let text = text_through_links(script, FIRST_LINE).unwrap_or_default();
        let line = text.strip_prefix("#!").and_then(|rest| rest.lines().next());
        let mut words = line.unwrap_or_default().split_whitespace();
        let mut name = words.next().map(Path::new);
        if name.is_some_and(|name| is_system(name) && name.ends_with("env")) {
            name = words
                .find(|word| !word.starts_with('-') && !word.contains('='))
                .map(Path::new);
        }
        let interpreter = match name {
            Some(name) if name.is_absolute() => {
                Some(self.granted.on_host(name).unwrap_or(name.into()))
            }
            Some(name) if !has_slash(name) => self.look_up(name.as_os_str(), None),
            _ => None,
        };
        match interpreter.filter(|path| is_executable(path)) {
            Some(path) => self.start(&path, Origin::Unproven, None).map(drop),
            None => Ok(()),
        }
    }

    /// Cargo's downloads. It unpacks them in the sandbox's own home. They are read-only, so a
    /// registry that the sandbox can reach is left out, for Cargo to download afresh.
    pub(super) fn show_crates(&mut self) {
        let Ok(home) = real_path(&rustup::home("CARGO_HOME", ".cargo")) else {
            return;
        };
        for registry in names(&home.join("registry/cache")) {
            let (host, _hash) = registry.rsplit_once('-').unwrap_or_default();
            if self.hosts.iter().any(|rule| rule.knows_name(host))
                || (self.scope != ToolScope::Asked && host != "index.crates.io")
            {
                continue;
            }
            for part in ["registry/index", "registry/cache"] {
                let part = Path::new(part).join(&registry);
                let below_home = Path::new(".cargo").join(&part);
                self.show_at_home(&home.join(part), &below_home, "downloaded crates");
            }
        }
    }

    /// What `pip install --user` has installed for this interpreter.
    fn show_user_packages(&mut self, program: &Path) {
        let name = program.file_name().and_then(OsStr::to_str);
        let name = name.filter(|name| is_python(name));
        let is_wanted = !self.is_in_venv
            && self.scope != ToolScope::Project
            && env::var_os("PYTHONNOUSERSITE").is_none();
        if let Some((name, home)) = name.filter(|_| is_wanted).zip(callers_home()) {
            let packages = PathBuf::from(format!(".local/lib/{name}/site-packages"));
            self.show_at_home(&home.join(&packages), &packages, "your own Python packages");
        }
    }

    fn show_at_home(&mut self, tree: &Path, below_home: &Path, what: &str) {
        let place = self.plan.home.join(below_home);
        if is_real(tree) {
            self.show(tree, what);
            let target = tree.into();
            self.link(Link { place, target });
        }
    }

    pub(super) fn show_installation(&mut self, installation: &Installation) {
        let (kind, prefix) = (installation.kind, quoted(&installation.prefix));
        let what = format!("part of the {kind} at {prefix}");
        for part in &installation.parts {
            self.show(part, &what);
        }
    }

    /// Shows a real file or folder. A link is only repeated, so it exposes nothing.
    pub(super) fn show(&mut self, path: &Path, what: &str) {
        if self.is_shown(path) {
            return;
        }
        let found = path.symlink_metadata().ok();
        let Some(found) = found.filter(|_| path.parent().is_some_and(is_real)) else {
            return;
        };
        let place = path.to_owned();
        if found.is_dir() || found.is_file() {
            let why = format!("{what}, for {}", self.subject);
            self.found.trees.push((place, why));
        } else if let Ok(target) = fs::read_link(path) {
            self.link(Link { place, target });
        }
    }

    pub(super) fn link(&mut self, link: Link) {
        if !self.is_shown(&link.place) && !self.found.links.contains(&link) {
            self.found.links.push(link);
        }
    }

    /// Whether the place of `path` is filled already. The caller's grants always win.
    pub(super) fn is_shown(&self, path: &Path) -> bool {
        is_system(path)
            || self.granted.on_host(path).is_some()
            || self.found.trees.iter().any(|it| path.starts_with(&it.0))
    }

    pub(super) fn stop(&self, why: &str) -> Error {
        Error::new(ErrorKind::NotFound, format!("{}: {why}", self.subject))
    }
}

/// Whether a program in the system's folders is worth a closer look: a link that was added by
/// hand, or what may be a proxy of the distribution's rustup.
fn may_lead_elsewhere(program: &Path) -> bool {
    let is_rusts = ["cargo", "rustc", "rustdoc", "rustfmt"]
        .iter()
        .any(|name| program.ends_with(name));
    is_rusts || (program.starts_with("/usr/local") && program.is_symlink())
}
