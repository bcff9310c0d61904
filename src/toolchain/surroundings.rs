//! Finds the toolchains that no word of the command names: those of the caller's shell, and the
//! Pythons that a project's venvs stand on. Nobody asked for them, so only what proves to be an
//! installation comes, and one that can't come costs a warning and not the launch.

use std::{
    env,
    ffi::OsStr,
    mem,
    os::fd::{AsFd, BorrowedFd},
    path::{Path, PathBuf},
};

use launch::{
    Result, quoted,
    resolver::{PathResolver, is_real, real_path},
};
use rustix::fs::{AtFlags, CWD, FileType, statat};

use super::{
    callers_home,
    installation::{CONDA, Installation, PYTHON, RUST, VENV, is_python},
    names, rustup,
    search::{Origin, ToolScope, ToolSearch, is_executable, is_listed},
    shims::Manager,
};
use crate::{plain_file::text_through_links, tree, view::is_system};

/// What is taken from a folder such as `~/.local/bin`, with `python*` and `cargo-*`. The rest of
/// such a folder is the user's own business.
const BUILD_TOOLS: &str = "bun bunx cargo deno go hatch java node npm npx pdm pipenv pipx pnpm \
    poetry ruby rustc uv uvx yarn";

/// What activating an environment sets to its folder.
const ACTIVE: [&str; 2] = ["VIRTUAL_ENV", "CONDA_PREFIX"];

/// The search for venvs reads this many folders, and takes this many names from them in all.
const MAX_FOLDERS: usize = 64;
const MAX_ENTRIES: usize = 2048;
const MAX_VENVS: usize = 32;

fn is_build_tool(name: &str) -> bool {
    is_python(name) || name.starts_with("cargo-") || BUILD_TOOLS.split(' ').any(|it| it == name)
}

fn bin_of(variable: &str) -> Option<PathBuf> {
    Some(Path::new(&env::var_os(variable)?).join("bin"))
}

/// The venvs near the top of each project: at `venv`, `api/venv` or `packages/api/.venv`.
fn venvs(mut folders: Vec<PathBuf>) -> Vec<PathBuf> {
    let is_venv = |at: BorrowedFd, folder: &Path| {
        statat(at, folder.join("pyvenv.cfg"), AtFlags::empty()).is_ok()
    };
    let mut found: Vec<_> = folders.iter().map(|folder| folder.join(".venv")).collect();
    found.retain(|it| is_venv(CWD, it));
    let mut count = 0;
    for _ in 0..2 {
        for folder in mem::take(&mut folders).into_iter().take(MAX_FOLDERS) {
            let Ok(opened) = tree::open_folder(CWD, folder.join(".")) else {
                continue;
            };
            let _ = tree::list(&opened, |name, kind, _| {
                count += 1;
                let is_skipped = name.as_encoded_bytes()[0] == b'.' || name == "node_modules";
                if kind == FileType::Directory && !is_skipped && count <= MAX_ENTRIES {
                    let places = [PathBuf::from(name), Path::new(name).join(".venv")];
                    let venvs = places.iter().filter(|it| is_venv(opened.as_fd(), it));
                    found.extend(venvs.map(|it| folder.join(it)));
                    folders.push(folder.join(name));
                }
                count < MAX_ENTRIES
            });
        }
    }
    let mut venvs = Vec::new();
    for venv in found {
        if !venvs.contains(&venv) && venvs.len() < MAX_VENVS {
            venvs.push(venv);
        }
    }
    venvs
}

impl ToolSearch<'_> {
    /// A sandbox with a folder to work in gets them all. Without one, only a shell is expected to
    /// start other programs, and it gets the active environment. `asked` folders stay first on
    /// `PATH`.
    pub(super) fn surroundings(&mut self, command: Option<&OsStr>, asked: usize) {
        let folders = self.plan.grants.iter().filter(|it| it.metadata.is_dir());
        let mut projects: Vec<_> = folders.map(|it| it.source.clone()).collect();
        let has_project = !projects.is_empty();
        let is_shell = command.is_some_and(|name| name.as_encoded_bytes().ends_with(b"sh"));
        if !has_project && !is_shell {
            return;
        }
        let mut later = self.found.bins.split_off(asked);
        // In front, a folder of the system would shadow every toolchain.
        later.splice(..0, self.found.bins.extract_if(.., |bin| is_listed(bin)));
        let asked = self.found.bins.len();
        let path = env::var_os("PATH").unwrap_or_default();
        if self.own_path.as_ref().is_none_or(|own| *own == path) {
            let active = ACTIVE.map(bin_of);
            let is_wanted =
                |it: &PathBuf| has_project || active.iter().flatten().any(|bin| bin == it);
            self.follow_path(env::split_paths(&path).filter(is_wanted).collect());
        }
        for program in self.named_in_system.iter().rev() {
            let name = program.file_name().unwrap_or_default();
            let bins = &mut self.found.bins;
            if bins[asked..].iter().any(|bin| bin.join(name).exists()) {
                bins.splice(asked..asked, program.parent().map(Into::into));
            }
        }
        later.iter().for_each(|bin| self.put_on_path(bin));
        if has_project {
            let above = self.plan.cwd.ancestors();
            projects.splice(..0, above.filter_map(|it| self.granted.on_host(it)));
            projects.dedup();
            self.follow_venvs(projects);
            self.show_uvs_pythons();
        }
    }

    pub(super) fn check_scope(&self, installation: &Installation) -> Result<()> {
        let Installation { kind, prefix, .. } = installation;
        let is_base = [PYTHON, CONDA].contains(kind) && self.is_in_venv;
        let is_there = self.granted.holds(prefix) || self.is_shown(&prefix.join("bin"));
        if self.scope != ToolScope::Project || is_base || is_there {
            return Ok(());
        }
        Err(self.stop(&format!(
            "it leads to the {kind} at {}; if you trust that, name one of its programs with \
             --toolchain",
            quoted(prefix)
        )))
    }

    /// Takes one step, or none of it.
    fn attempt(
        &mut self,
        scope: ToolScope,
        subject: String,
        step: impl Fn(&mut Self) -> Result<()>,
    ) {
        self.begin(subject, scope);
        let found = &self.found;
        let before = (found.trees.len(), found.links.len(), found.bins.len());
        if let Err(error) = step(self) {
            self.found.trees.truncate(before.0);
            self.found.links.truncate(before.1);
            self.found.bins.truncate(before.2);
            self.left_out.push(error.to_string());
        }
    }

    fn follow_path(&mut self, folders: Vec<PathBuf>) {
        let mut ahead_of_system = None;
        for (index, folder) in folders.iter().enumerate() {
            if folder.is_absolute() && !folders[..index].contains(folder) {
                self.follow_folder(folder);
            }
            if folder == Path::new("/usr/bin") || folder == Path::new("/bin") {
                ahead_of_system.get_or_insert(self.found.bins.len());
            }
        }
        let count = ahead_of_system.unwrap_or(self.found.bins.len());
        self.found.last_bins = self.found.bins.split_off(count);
    }

    #[inline(never)]
    fn follow_folder(&mut self, folder: &Path) {
        let cargo = folder.join("cargo");
        let is_rustups = rustup::is_proxy(&cargo);
        let is_listed = is_listed(folder);
        if is_listed && !is_rustups && !folder.starts_with("/usr/local/bin") {
            return;
        }
        let Some(route) = PathResolver::of(folder) else {
            return;
        };
        let mut places = route.links.iter().map(|it| &it.place).chain([&route.end]);
        let scope = match places.any(|place| self.granted.inside(place).is_some()) {
            true => ToolScope::Project,
            false => ToolScope::Shell,
        };
        let subject = format!("{} on your PATH", quoted(folder));
        if let Some(manager) = Manager::of_folder(folder) {
            for bin in manager.selected(&self.project()) {
                match bin {
                    Ok(bin) => self.attempt(scope, subject.clone(), |it| it.show_bin(&bin)),
                    Err(error) => self.left_out.push(error.to_string()),
                }
            }
            return;
        }
        if is_rustups {
            self.attempt(ToolScope::Shell, subject.clone(), |it| it.show_rust(&cargo));
        }
        if !is_listed {
            self.attempt(scope, subject, |search| search.show_bin(folder));
        }
        if is_listed || !(self.is_shown(&route.end) || self.granted.holds(&route.end)) {
            let mut tools = names(&route.end);
            tools.retain(|name| is_build_tool(name));
            for name in tools {
                self.follow_tool(&route.end.join(name), scope);
            }
        }
    }

    /// A toolchain file may name any folder, so no link or `#!` line in it is followed.
    fn show_rust(&mut self, proxy: &Path) -> Result<()> {
        let cargo = PathResolver::of(&rustup::resolve(proxy, None, &self.project())?);
        let rust = cargo.and_then(|cargo| self.prefixes.around(&cargo.end));
        let rust = rust.filter(|it| it.kind == RUST).ok_or_else(|| {
            self.stop("what rustup selects here is no Rust toolchain; see \"rustup show\"")
        })?;
        self.show_installation(&rust);
        self.put_on_path(&rust.prefix.join("bin"));
        self.show_crates();
        Ok(())
    }

    /// Shows a folder of programs, if it is an installation's or in view already.
    fn show_bin(&mut self, bin: &Path) -> Result<()> {
        let Some(PathResolver { links, end, .. }) = PathResolver::of(bin) else {
            return Ok(());
        };
        let installation = self.prefixes.around(&end.join("program"));
        let installation = installation.filter(|_| !is_system(&end));
        if let Some(installation) = &installation {
            self.check_scope(installation)?;
            self.show_installation(installation);
            match installation.kind {
                VENV => {
                    self.scope = ToolScope::Project;
                    self.follow_venv(&installation.prefix)?;
                }
                _ => drop(self.follow(&end.join("python3"), Origin::Venv)?),
            }
        }
        let is_in_view = installation.is_some() || is_system(&end);
        if let Some(inside) = (self.granted.inside(&end)).or(is_in_view.then_some(end)) {
            self.put_on_path(&inside);
            links.into_iter().for_each(|link| self.link(link));
            for name in ACTIVE.into_iter().chain(["JAVA_HOME"]) {
                if let Some(prefix) = inside.parent()
                    && bin_of(name).is_some_and(|named| named == bin)
                {
                    self.found.variables.push((name, prefix.into()));
                }
            }
        }
        Ok(())
    }

    fn follow_tool(&mut self, tool: &Path, scope: ToolScope) {
        if rustup::is_proxy(tool) || !is_executable(tool) {
            return;
        }
        let is_link = tool.is_symlink();
        // A script of the user's own may hold a token.
        let is_script = || text_through_links(tool, 4).is_none_or(|start| start != "\x7fELF");
        if (is_system(tool) && real_path(tool).is_ok_and(|real| is_system(&real)))
            || (!is_link && (scope == ToolScope::Project || is_script()))
        {
            return;
        }
        self.attempt(scope, quoted(tool), |search| {
            if !is_link {
                search.show(tool, "the program itself");
            }
            // The venv of a tool such as Poetry must not lend its Python to the shell.
            let count = search.found.bins.len();
            search.follow(tool, Origin::Unproven)?;
            search.found.bins.truncate(count);
            let folder = tool.parent().filter(|_| !is_system(tool));
            folder.into_iter().for_each(|it| search.put_on_path(it));
            Ok(())
        });
    }

    fn follow_venvs(&mut self, projects: Vec<PathBuf>) {
        for venv in venvs(projects) {
            let count = self.left_out.len();
            self.attempt(ToolScope::Project, quoted(&venv), |it| {
                it.follow_venv(&venv)
            });
            if self.left_out.len() > count && venv.join("bin/python").exists() {
                self.found.stranded.push(venv);
            }
        }
    }

    /// With these at their own path, a venv that uv makes inside works outside too.
    fn show_uvs_pythons(&mut self) {
        const VARIABLE: &str = "UV_PYTHON_INSTALL_DIR";
        let data = env::var_os("XDG_DATA_HOME").map(PathBuf::from);
        let data = data.or_else(|| Some(callers_home()?.join(".local/share")));
        let store =
            (env::var_os(VARIABLE).map(PathBuf::from)).or(data.map(|it| it.join("uv/python")));
        let Some(store) =
            store.filter(|it| is_real(it) && self.look_up("uv".as_ref(), None).is_some())
        else {
            return;
        };
        // Only uv's mark tells that a variable has not named a folder with other things in it.
        if store.join(".lock").is_file() && store.join(".gitignore").is_file() {
            self.begin("uv".into(), ToolScope::Shell);
            self.show(&store, "the Pythons that uv has installed");
            self.found.variables.push((VARIABLE, store));
        }
    }
}
