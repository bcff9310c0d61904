//! Turns a `Spec` into all that a launch needs. Every check and allocation happens here, so the
//! code after clone only executes.

mod describe;
mod environment;
pub mod grants;
pub(crate) mod identity;
pub(crate) mod layout;
pub mod limits;
mod program;
mod resources;
mod root;
pub mod rootfs;
pub mod runtimes;
pub mod system;

use std::{
    ffi::OsString,
    io::IsTerminal,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use isolate::sys;

pub use self::{
    describe::{HIDDEN, describe},
    environment::{Environment, SYSTEM_PATH},
    grants::{Granted, MAX_GRANTS},
    identity::{Identity, OwnerMaps},
    layout::{Layout, OWN_FOLDERS, c_path, step_at},
    program::Program,
    resources::{Listener, Resources},
    root::Root,
};
use crate::{
    error::{Cannot, Error, Result},
    outcome::Limits,
    seccomp::{self, Filter},
    spec::{Layer, Spec},
};

/// What the sandbox is to be. Making it only reads the host, and features may then amend it.
#[derive(Clone)]
pub struct Plan {
    pub id: String,
    pub identity: Identity,
    pub has_namespaces: bool,
    /// Each comes after those that contain it.
    pub grants: Vec<Granted>,
    /// `None` if the system is the host's.
    pub rootfs: Option<PathBuf>,
    /// Whether the root is a container image, for which a feature must give the layers.
    pub is_image: bool,
    /// Those of the sandbox's own command, as [`Program::new`] takes them.
    pub ids: Vec<u32>,
    /// The seccomp profile's name, and its filter.
    profile: Option<(String, Filter)>,
    /// The limits that were asked for, and the defaults.
    limits: Limits,
    pub(crate) scratch_limit: Option<u64>,
    pub home: PathBuf,
    /// The home's share of the scratch space. It lies at `home`, unless that is kept on disk.
    pub scratch_home: PathBuf,
    pub cwd: PathBuf,
    pub environment: Environment,
    /// What else to say when the kernel will not execute the command.
    pub execute_advice: &'static str,
    pub warnings: Vec<String>,
}

pub fn new_id() -> Result<String> {
    let random = u64::from_ne_bytes(sys::random().cannot("choose a sandbox id")?);
    Ok(format!("{:012x}", random >> 16))
}

impl Plan {
    /// Whether an image's `/` takes no new entry. A Landlock rule there would reach the judged
    /// grants, so each of its entries gets one instead.
    pub fn closes_top(&self) -> bool {
        self.is_image && self.grants.iter().any(|it| it.is_judged)
    }

    pub fn new(id: String, spec: &Spec) -> Result<Self> {
        spec.check()?;
        let has_namespaces = spec.uses(Layer::Namespaces);
        let mut plan = Self {
            id,
            limits: limits::wanted(spec)?,
            scratch_limit: spec.scratch_limit,
            profile: choose_filter(spec)?,
            rootfs: rootfs::resolve(spec)?,
            grants: grants::resolve(spec)?,
            identity: match has_namespaces {
                true => Identity::of_caller()?,
                false => Identity::unchanged(),
            },
            has_namespaces,
            is_image: spec.image.is_some(),
            ids: Vec::new(),
            home: PathBuf::new(),
            scratch_home: PathBuf::new(),
            cwd: PathBuf::new(),
            environment: Environment::default(),
            execute_advice: "",
            warnings: Vec::new(),
        };
        if plan.is_image {
            plan.identity.inner_id = 0;
        }
        plan.set_home(spec, system::home(&plan.grants), None)?;
        Ok(plan)
    }

    /// Sets all that depends on where the home folder and, unless it is `/tmp`, the scratch are.
    pub fn set_home(&mut self, spec: &Spec, home: &Path, tmp: Option<&Path>) -> Result<()> {
        self.cwd = grants::working_folder(spec.cwd.as_deref(), &self.grants, home)?;
        self.environment = Environment::new(spec, home, tmp)?;
        runtimes::advise(&mut self.environment, spec);
        self.home = home.into();
        self.scratch_home = (spec.home.as_ref()).map_or(home.into(), |_| "/.hutch/home".into());
        Ok(())
    }

    /// The sandbox's own command, which will get these standard `streams`.
    pub fn program(&self, argv: &[OsString], streams: &[OwnedFd; 3]) -> Result<Program> {
        let has_terminal = streams.iter().any(OwnedFd::is_terminal);
        let environment = self.environment.for_command(has_terminal);
        Program::new(argv, &environment, &self.cwd, &self.ids)
    }
}

fn choose_filter(spec: &Spec) -> Result<Option<(String, Filter)>> {
    let choice = match (&spec.seccomp, spec.uses(Layer::Seccomp)) {
        (None, false) => return Ok(None),
        (Some(_), false) => {
            return Err(Error::invalid(
                "--seccomp contradicts --without seccomp; drop one of them",
            ));
        }
        (choice, true) => choice.as_deref().unwrap_or(Path::new("default")),
    };
    let name = choice.to_string_lossy().into_owned();
    let filter = match Filter::shipped(&name) {
        Some(filter) => filter,
        None if !name.contains(['/', '.']) && !choice.exists() => {
            let shipped = seccomp::SHIPPED.join(", ");
            return Err(Error::invalid(format!(
                "--seccomp {name}: no such profile; use {shipped} or the path of a profile file"
            )));
        }
        None => Filter::from_file(choice)?,
    };
    Ok(Some((name, filter)))
}
