//! Guesses, after a command has failed, what it lacked. A hint never grants anything, and never
//! repeats a path that only the command's output or a file in the project vouches for.

mod refused;
mod words;

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf, absolute},
};

use launch::{
    holds, is_among,
    plan::SYSTEM_PATH,
    quoted,
    spec::{Layer, Spec},
};

use crate::{plain_file, toolchain, view::View};

const NOT_FOUND: u8 = 127;
const GIT_FATAL: u8 = 128;

/// Programs that work on the project around them, and a file that marks such a project.
const PROJECTS: [(&str, &str); 7] = [
    ("git", ".git"),
    ("make", "Makefile"),
    ("cargo", "Cargo.toml"),
    ("go", "go.mod"),
    ("mvn", "pom.xml"),
    ("npm npx pnpm yarn", "package.json"),
    ("uv poetry pytest tox", "pyproject.toml"),
];

/// A command that ended with a status other than 0.
pub(crate) struct Failure<'a> {
    pub(crate) argv: &'a [OsString],
    pub(crate) exit_status: u8,
    /// The end of its output, if that went through hutch, as it does to a terminal or a file.
    pub(crate) last_output: &'a [u8],
    pub(crate) spec: &'a Spec,
    pub(crate) view: &'a View,
    /// The working folder inside.
    pub(crate) cwd: &'a Path,
}

impl Failure<'_> {
    /// One line on the option that may help.
    #[inline(never)]
    pub(crate) fn hint(&self) -> Option<String> {
        let commands = words::commands(self.argv);
        let in_scripts = commands[1..].iter().flatten();
        let mut in_scripts = in_scripts.filter(|it| it.contains(char::is_alphanumeric));
        let mut written = commands.iter().flat_map(|command| words::written(command));
        (self.in_image(&commands))
            .or_else(|| refused::call(self, &commands))
            .or_else(|| self.hidden_program(&commands))
            .or_else(|| written.find_map(|path| self.unwritable(path.as_ref())))
            .or_else(|| self.missing_grant())
            .or_else(|| in_scripts.find_map(|it| self.hidden_path(it.as_ref())))
            .or_else(|| self.hidden_project(&commands))
            .or_else(|| self.read_only())
            .or_else(|| refused::network(self, &commands))
    }

    fn in_image(&self, commands: &[Vec<&str>]) -> Option<String> {
        self.spec.image.as_ref()?;
        let runs = |names| {
            let mut programs = commands.iter().filter_map(|it| words::program(it));
            programs.any(|it| is_among(names, it.0.as_bytes()))
        };
        let hint = if self.spec.single_user
            && (runs("su runuser chown useradd adduser") || self.said(&["setgroups", "seteuid"]))
        {
            "under --single-user, a change of user or of owner fails; \"hutch doctor\" says what \
             it takes to run without that"
        } else if self.said(&[
            "\"no new privileges\"",
            "must be suid",
            "effective uid is not 0",
        ]) {
            "no program gains rights in a sandbox, so sudo and su only work for root; add --user root"
        } else {
            return None;
        };
        Some(hint.into())
    }

    fn said(&self, phrases: &[&str]) -> bool {
        phrases.iter().any(|it| holds(self.last_output, it))
    }

    fn unwritable(&self, path: &Path) -> Option<String> {
        let inside = self.cwd.join(path);
        if path.iter().any(|part| part == "..") {
            return None;
        }
        if self.view.on_host(&inside).is_some() {
            return self.view.is_read_only(&inside).then(|| {
                format!("{} is in a read-only grant; to write there, use --rw or --cow in place of --ro", quoted(path))
            });
        }
        let folder = path.parent().filter(|it| it.is_absolute() && it.is_dir())?;
        let is_hidden = self.may_mean_host(folder)
            && !self.view.holds(folder)
            && !crate::etc::has_own(folder)
            && !folder.starts_with("/home/user");
        is_hidden.then(|| {
            format!("{0} is on the host but not in the sandbox; to let the command write there, add --rw {0}", quoted(folder))
        })
    }

    /// An image may have any path of its own, but hardly one below the caller's folder.
    fn may_mean_host(&self, path: &Path) -> bool {
        let is_below = |here: PathBuf| here.parent().is_some() && path.starts_with(here);
        self.spec.image.is_none() || env::current_dir().is_ok_and(is_below)
    }

    fn read_only(&self) -> Option<String> {
        let is_said = self.said(&["ead-only file system"]) && self.spec.uses(Layer::Namespaces);
        // In a writable folder it is a guard that refuses, and that has its own line.
        let is_writable =
            self.view.on_host(self.cwd).is_some() && !self.view.is_read_only(self.cwd);
        (is_said && !is_writable && self.spec.image.is_none()).then(|| {
            "only /tmp, the home folder and the --rw and --cow grants are writable; grant the \
             folder that the command writes with one of those"
                .into()
        })
    }

    /// A program of a script that the caller's shell would find, and the sandbox's did not.
    fn hidden_program(&self, commands: &[Vec<&str>]) -> Option<String> {
        let Spec { rootfs, image, .. } = self.spec;
        let can_help = self.exit_status == NOT_FOUND && rootfs.is_none() && image.is_none();
        let callers = env::var_os("PATH").filter(|_| can_help)?;
        let mut programs = commands[1..].iter().filter_map(|it| words::program(it));
        let (name, _) = programs.find(|(name, _)| {
            let has_it = |folder: PathBuf| folder.join(name).is_file();
            env::split_paths(&callers).any(has_it)
                && !env::split_paths(SYSTEM_PATH).any(has_it)
                && !self.view.has_program(name)
        })?;
        Some(format!(
            "{0} is on your PATH but not in the sandbox; to run it, add --toolchain {0}",
            quoted(name.as_ref())
        ))
    }

    fn hidden_project(&self, commands: &[Vec<&str>]) -> Option<String> {
        let here = env::current_dir().ok()?;
        let mut programs = commands.iter().filter_map(|it| words::program(it));
        let is_wanted = programs.any(|(name, _)| {
            let mut projects = PROJECTS.iter();
            projects
                .any(|(names, mark)| is_among(names, name.as_bytes()) && here.join(mark).exists())
        });
        // An image with a working folder has its own project.
        let is_lost = self.spec.cwd.is_none() && (self.spec.image.is_none() || self.cwd == "/");
        (is_wanted && is_lost && !self.view.holds(&here)).then(|| {
            format!(
                "your folder is not in the sandbox, so the command started in {}; to work on it, \
                 add --rw . or --cow .",
                quoted(self.cwd)
            )
        })
    }

    fn missing_grant(&self) -> Option<String> {
        let uses_git = |word: &OsString| holds(word.as_bytes(), "git");
        if (self.exit_status == GIT_FATAL || self.argv.iter().any(uses_git))
            && let Some(repository) = self.hidden_repository()
        {
            return Some(format!(
                "this is a git worktree, and its repository is not granted; add --ro {0} to read \
                 it, or --rw {0} to commit",
                quoted(&repository)
            ));
        }
        let mut arguments = self.argv.iter().skip(1).take(words::MAX_WORDS);
        arguments.find_map(|argument| self.hidden_path(value_of(argument)))
    }

    fn hidden_path(&self, path: &Path) -> Option<String> {
        let Self { view, cwd, .. } = *self;
        let (real, spelled) = (fs::canonicalize(path).ok()?, absolute(path).ok()?);
        // What lies in a grant is either there, or a link out of it that a sandbox may have
        // planted.
        let inside = cwd.join(path);
        let is_in_grant = view.on_host(&inside).is_some() && !path.iter().any(|part| part == "..");
        if is_in_grant || crate::etc::has_own(&spelled) || !self.may_mean_host(&spelled) {
            return None;
        }
        let (shown, here) = (quoted(path), env::current_dir().ok()?);
        let is_elsewhere = path.is_relative() && cwd != here && real != here;
        let options = match (view.holds(&real), is_elsewhere) {
            (false, false) => format!("--ro {shown}"),
            (false, true) => format!("--ro {shown} --cwd {}", quoted(&here)),
            (true, true) if view.on_host(&spelled).is_some() => {
                return Some(format!(
                    "{shown} is granted, but the command started in {}; to start in your \
                     folder, add --cwd {}",
                    quoted(cwd),
                    quoted(&here)
                ));
            }
            (true, _) => return None,
        };
        Some(format!(
            "{shown} is on the host but not in the sandbox; to let the command read it, add {options}"
        ))
    }

    /// The main repository of the worktree around `cwd`, if the repository itself confirms that.
    fn hidden_repository(&self) -> Option<PathBuf> {
        let folders = self.cwd.ancestors().map_while(|it| self.view.on_host(it));
        let pointer = folders.map(|it| it.join(".git")).find(|it| it.exists())?;
        let text = toolchain::read(&pointer)?;
        let named = text.strip_prefix("gitdir:")?.trim();
        let entry = fs::canonicalize(pointer.parent()?.join(named)).ok()?;
        let back = entry.join(toolchain::read(&entry.join("gitdir"))?.trim());
        let list = entry.parent().filter(|list| list.ends_with("worktrees"))?;
        let repository = list.parent()?;
        let is_confirmed =
            fs::canonicalize(back).ok()? == pointer && repository.join("HEAD").is_file();
        (is_confirmed && !self.view.holds(repository)).then(|| repository.into())
    }

    /// LeakSanitizer traces its own threads at exit, and blames a debugger if it can't.
    #[inline(never)]
    pub(crate) fn sanitizer_hint(&self) -> Option<String> {
        /// A program's imports come near its start.
        const START: u64 = 256 << 10;
        const MOST_WORDS: usize = 64;
        let is_denied = |profile: &Path| profile == "default" || profile == "strict";
        let profile = self.spec.seccomp.as_deref();
        if !self.spec.uses(Layer::Seccomp) || !profile.is_none_or(is_denied) {
            return None;
        }
        let is_sanitized = |word: &str| {
            let program = self.view.on_host(&self.cwd.join(word));
            let program = program.filter(|_| !word.contains(".."));
            let start = program.and_then(|it| plain_file::read_start(&it, START).ok());
            start.is_some_and(|it| {
                it.starts_with(b"\x7fELF")
                    && (holds(&it, "__asan_init") || holds(&it, "__lsan_init"))
            })
        };
        let asks = |word: &str| {
            word.contains("sanitize") && (word.contains("=address") || word.contains("=leak"))
        };
        let words = self.argv.iter().flat_map(|it| it.to_str());
        let words = words.flat_map(|it| it.split([' ', '\n', ';', '&', '|']));
        let mut words = words.take(MOST_WORDS);
        words.any(|word| asks(word) || is_sanitized(word)).then(|| {
            "a sanitizer's leak check needs ptrace, which is denied; add --seccomp debug".into()
        })
    }
}

/// The argument, or what follows the sign in `--option=value`.
fn value_of(argument: &OsStr) -> &Path {
    let bytes = argument.as_bytes();
    let sign = bytes.iter().position(|&byte| byte == b'=');
    let start = sign.filter(|_| bytes[0] == b'-').map_or(0, |sign| sign + 1);
    OsStr::from_bytes(&bytes[start..]).as_ref()
}
