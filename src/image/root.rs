//! A stored image as a sandbox's root: what it changes in the plan, and the steps that it adds.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io::ErrorKind,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::{ffi::OsStrExt, fs::MetadataExt},
    },
    path::{Path, PathBuf},
};

use isolate::{Action, HOSTNAME, ImageLayers, Step};
use launch::{
    Cannot, Error, Result, cause, escaped,
    plan::{
        Environment, Granted, Layout, OWN_FOLDERS, Plan, Resources, SYSTEM_PATH, c_path, grants,
        runtimes, system,
    },
    quoted,
    spec::Spec,
    supervisor::Init,
};

pub(crate) use super::user::User;
use super::{
    changes::Changes,
    ids::IdMap,
    store::{LAYERS, ROOTS, Stored},
    view::View,
};
use crate::git::portable;

/// The files that are the sandbox's own, whatever the image has.
const OWN_FILES: [&str; 3] = ["/etc/hosts", "/etc/resolv.conf", "/etc/hostname"];
/// Takes git's settings if the user's home can't.
const SPARE_HOME: &str = "/.hutch/home";
/// For `/etc/passwd` and `/etc/group`.
const MAX_TABLE: u64 = 8 << 20;

pub(crate) struct ImageRoot {
    pub(crate) changes: Changes,
    pub(crate) stored: Stored,
    pub(crate) ids: IdMap,
    /// What the launch made that the image lacks. A commit leaves out these files, and these
    /// folders if nothing else is in them.
    pub(crate) made: Vec<PathBuf>,
    layers: OwnedFd,
    /// As `--user` or the image spells it.
    default_user: String,
    /// Whether the image or the caller has set HOME, and USER.
    has_set: [bool; 2],
}

/// The image that `spec` names. A missing one is stored first.
fn stored(spec: &Spec, name: &str) -> Result<(Stored, IdMap)> {
    let ids = IdMap::of_caller(spec.single_user)?;
    let stored = match spec.dry_run {
        false => Stored::fetch(name, &ids, spec)?,
        true => Stored::find(name, &ids)?.ok_or_else(|| {
            Error::invalid(format!(
                "--dry-run stores nothing, and the image {name} is not stored yet; run \"hutch \
                 image pull {name}\" first"
            ))
        })?,
    };
    Ok((stored, ids))
}

/// Stores the image ahead of the launch, if `spec` names one.
pub(crate) fn fetch(spec: &Spec) -> Result<()> {
    (spec.image.iter())
        .try_for_each(|name| spec.check().and_then(|()| stored(spec, name).map(drop)))
}

/// What runs when the caller names no command.
#[inline(never)]
pub(crate) fn default_command(spec: &Spec) -> Result<Vec<OsString>> {
    let Some(name) = &spec.image else {
        return Err(Error::invalid(
            "the command is empty; name a program to run",
        ));
    };
    spec.check()?;
    let (image, _) = stored(spec, name)?;
    let argv = Vec::from_iter(
        image
            .entrypoint
            .iter()
            .chain(&image.cmd)
            .map(OsString::from),
    );
    match argv.is_empty() {
        false => Ok(argv),
        true => Err(Error::invalid(format!(
            "the image {name} has no ENTRYPOINT or CMD; name a program to run"
        ))),
    }
}

fn is_own(path: &Path) -> bool {
    OWN_FOLDERS.iter().any(|it| path.starts_with(it))
}

/// Where `path` leads in the image, under hutch's own entries and the `grants`.
fn resolve(view: &View, path: &Path, grants: &[Granted]) -> Result<PathBuf> {
    let is_covered = |entry: &Path| {
        is_own(entry)
            || OWN_FILES.iter().any(|it| entry == Path::new(it))
            || grants.iter().any(|it| entry.starts_with(&it.dest))
    };
    view.resolve(path, &is_covered).map_err(|error| {
        let (path, why) = (quoted(path), cause(error));
        Error::invalid(format!(
            "cannot follow {path} in the image: {why}; choose another path"
        ))
    })
}

/// Moves each grant to where the image's links lead, such as from `/bin` to `/usr/bin`.
fn place_grants(view: &View, asked: &[Granted]) -> Result<Vec<Granted>> {
    let mut grants: Vec<Granted> = Vec::new();
    for grant in asked {
        let dest = resolve(view, &grant.dest, &grants)?;
        let is_astray = dest != grant.dest && (is_own(&dest) || dest.parent().is_none());
        match grants.binary_search_by(|it| it.dest.cmp(&dest)) {
            Err(place) if !is_astray => grants.insert(
                place,
                Granted {
                    dest,
                    ..grant.clone()
                },
            ),
            _ => {
                return Err(Error::invalid(format!(
                    "{} {}: in the image, {} leads to {}, which is taken; give it another DEST",
                    grant.flag(),
                    quoted(&grant.source),
                    quoted(&grant.dest),
                    quoted(&dest)
                )));
            }
        }
    }
    for index in 0..grants.len() {
        let alias = grants[index].alias.as_ref();
        let alias = alias.and_then(|it| resolve(view, it, &grants).ok());
        grants[index].alias = alias.filter(|it| view.lacks(it) && *it != grants[index].dest);
    }
    Ok(grants)
}

impl ImageRoot {
    /// Finds the image that `spec` names, if it names one, and fits the `plan` to it.
    pub(crate) fn of(spec: &Spec, plan: &mut Plan) -> Result<Option<Self>> {
        let Some(name) = &spec.image else {
            return Ok(None);
        };
        let (stored, ids) = stored(spec, name)?;
        let layers = File::open(stored.folder.join(LAYERS)).cannot("open the image's layers")?;
        let is_set = |name: &str| {
            spec.env.iter().any(|it| it.name == name)
                || stored
                    .env
                    .iter()
                    .any(|it| it.split('=').next() == Some(name))
        };
        let mut root = Self {
            changes: Changes::new(&stored.folder.join(ROOTS), plan)?,
            made: Vec::new(),
            layers: layers.into(),
            default_user: spec.user.as_ref().unwrap_or(&stored.user).clone(),
            has_set: ["HOME", "USER"].map(is_set),
            stored,
            ids,
        };
        root.fit(spec, plan)?;
        Ok(Some(root))
    }

    fn view<'a>(&'a self, changes: Option<BorrowedFd<'a>>) -> View<'a> {
        let layers = self.stored.layers.iter().rev();
        let layers = layers.map(|id| (self.layers.as_fd(), id.as_str()));
        View::new(
            changes
                .map(|it| (it, "upper"))
                .into_iter()
                .chain(layers)
                .collect(),
        )
    }

    /// Whether the image is known to have nothing at `path`.
    pub(crate) fn lacks(&self, path: &Path) -> bool {
        self.view(None).lacks(path)
    }

    #[inline(never)]
    fn fit(&mut self, spec: &Spec, plan: &mut Plan) -> Result<()> {
        let view = self.view(None);
        let user = self.find_user(&view, &self.default_user)?;
        let written = plan
            .grants
            .iter()
            .find(|it| it.writable && !it.is_special());
        let flag = written
            .map(Granted::flag)
            .or(spec.home.as_ref().map(|_| "--home"));
        if let Some(flag) = flag.filter(|_| !user.is_root()) {
            return Err(Error::invalid(format!(
                "in an image only root can write what {flag} gives, and the command would run as \
                 {}; add --user root",
                escaped(&self.default_user)
            )));
        }
        // Neither the mount nor Landlock, with its rule on the root, would refuse a write.
        if let Some(grant) = (plan.grants.iter()).find(|it| !it.writable && it.is_special()) {
            return Err(Error::invalid(format!(
                "--ro {}: in an image a device, socket or pipe can't be kept read-only; grant it \
                 with --rw",
                quoted(&grant.source)
            )));
        }
        plan.ids = self.ids_of(&user);
        plan.grants = place_grants(&view, &plan.grants)?;

        plan.environment = Environment::default();
        plan.environment.set("PATH", SYSTEM_PATH);
        plan.environment.set("HOME", &user.home);
        self.set_user_variables(&user, &mut plan.environment);
        let settings = self.stored.env.iter().filter_map(|it| it.split_once('='));
        let settings = settings.map(|(name, value)| (name.into(), value.into()));
        plan.environment.extend(settings.collect());
        plan.environment.apply(&spec.env)?;
        runtimes::advise(&mut plan.environment, spec);

        let folder = Path::new("/").join(&self.stored.working_dir);
        plan.cwd = match spec.cwd.as_deref() {
            None if folder.parent().is_some() => folder,
            asked => grants::working_folder(asked, &plan.grants, &folder)?,
        };
        plan.cwd = resolve(&view, &plan.cwd, &plan.grants)?;

        plan.home = SPARE_HOME.into();
        if spec.home.is_some() || spec.is_changeable() || !plan.grants.is_empty() {
            let home = Path::new(plan.environment.get("HOME").unwrap_or_default());
            let home = resolve(&view, home, &plan.grants).ok();
            let is_open = |path: &Path| {
                let found = view.look(path).map(|it| it.1.is_dir());
                found.unwrap_or_else(|error| error.kind() == ErrorKind::NotFound)
            };
            let is_usable = |home: &PathBuf| {
                let settings = home.join(portable::FOLDER);
                !is_own(home)
                    && match spec.home {
                        Some(_) => home.parent().is_some(),
                        None => view.lacks(&settings) && settings.ancestors().all(is_open),
                    }
            };
            match home.filter(is_usable) {
                Some(home) => plan.home = home,
                None if spec.home.is_none() => {}
                None => {
                    return Err(Error::invalid(
                        "--home needs a home folder, and the image gives none; add --env HOME=/root",
                    ));
                }
            }
        }
        if spec.home.is_none() {
            plan.scratch_home.clone_from(&plan.home);
        }
        Ok(())
    }

    /// Adds the sandbox's own files. It must come before all else that is made.
    #[inline(never)]
    pub(crate) fn furnish(&mut self, layout: &mut Layout) -> Result<()> {
        let view = self.view(None);
        // A folder of the top layer gives its mode and owner to the image's.
        let mode = match view.look("/etc".as_ref()) {
            Ok((_, it)) => {
                (it.is_dir() && (it.uid(), it.gid()) == self.ids.root()).then(|| it.mode() & 0o7777)
            }
            Err(_) => Some(0o755),
        };
        let etc = match mode {
            Some(mode) => layout
                .overlie("/etc", Action::Folder(mode))
                .map(|()| "/etc".into()),
            None => resolve(&view, "/etc".as_ref(), &[]),
        }?;
        let [_, _, (_, hosts), _, (_, resolver)] = system::own_files();
        for (path, text) in OWN_FILES
            .iter()
            .zip([hosts, resolver, format!("{HOSTNAME}\n")])
        {
            let (place, file) = (etc.join(&path["/etc/".len()..]), Action::File(text.into()));
            match mode {
                Some(_) => layout.overlie(path, file)?,
                None => layout.make(&place, file)?,
            }
            self.made.push(place);
        }
        Ok(())
    }

    /// As in Docker, a missing working folder is made. It must follow the grants.
    #[inline(never)]
    pub(crate) fn make_working_folder(&self, layout: &mut Layout, plan: &Plan) -> Result<()> {
        let cwd = &plan.cwd;
        match cwd.parent().is_some() && !is_own(cwd) && self.view(None).lacks(cwd) {
            true => layout.make(cwd, Action::Folder(0o755)),
            false => Ok(()),
        }
    }

    /// So that the sandbox's own git settings are apart from the caller's, which no commit has.
    #[inline(never)]
    pub(crate) fn make_git_config(&self, layout: &mut Layout, plan: &Plan) -> Result<()> {
        let path = plan.scratch_home.join(portable::OWN_CONFIG);
        match !is_own(&path) && self.lacks(&path) {
            true => layout.make(path, Action::File(Vec::new())),
            false => Ok(()),
        }
    }

    /// Whether the running sandbox is known to have something other than an empty file at `path`.
    pub(crate) fn has_written(&self, path: &Path) -> bool {
        let view = self.view(Some(self.changes.folder.as_fd()));
        view.look(path).is_ok_and(|it| it.1.len() > 0)
    }

    /// Gives init the layers, once the steps are complete.
    #[inline(never)]
    pub(crate) fn finish(&mut self, plan: &Plan, resources: &mut Resources) -> Result<()> {
        let view = self.view(None);
        let is_link = |step: &&Step| match &step.action {
            Action::Ensure(entry) => matches!(**entry, Action::Link(_)),
            _ => false,
        };
        for link in resources.steps.iter().filter(is_link) {
            let dest = Path::new("/").join(OsStr::from_bytes(link.path.to_bytes()));
            let grant = plan
                .grants
                .iter()
                .find(|it| it.is_judged && it.dest == dest);
            if let Some(grant) = grant.filter(|_| !view.lacks(&dest)) {
                return Err(Error::invalid(format!(
                    "--ro {}: the policy could not be enforced at {}, which the image has; \
                     give it a DEST that is new, or directly in /",
                    quoted(&grant.source),
                    quoted(&dest)
                )));
            }
        }
        let steps = resources.steps.iter();
        let ensured = steps.filter(|it| matches!(it.action, Action::Ensure(_)));
        let ensured = ensured.map(|it| Path::new("/").join(OsStr::from_bytes(it.path.to_bytes())));
        let is_for_grant = |path: &Path| plan.grants.iter().any(|it| it.dest.starts_with(path));
        let is_ours = |path: &PathBuf| is_for_grant(path) || !plan.cwd.starts_with(path);
        let made = Vec::from_iter(ensured.filter(|it| is_ours(it) && view.look(it).is_err()));
        self.made.extend(made);

        let folder = c_path(self.stored.folder.join(LAYERS))?;
        let layers = self.stored.layers.iter().rev().map(String::as_str);
        let layers = ImageLayers::new(folder, layers, &format!("../{ROOTS}/{}", plan.id));
        resources.image = Some(layers.ok_or_else(|| {
            Error::unsupported("the image has more layers than can be mounted; merge some")
        })?);
        resources.enforced.image = Some(self.stored.digest.clone());
        resources.enforced.limited_by = resources.means(&resources.enforced.limits);
        Ok(())
    }

    /// Clones init, and gives it the image's ids.
    #[inline(never)]
    pub(crate) fn launch(&self, plan: Plan, resources: Resources) -> Result<Init> {
        Init::launch_with(plan, resources, &|init| {
            self.changes.note_namespace(init)?;
            self.ids.write(init.pid())
        })
    }

    /// As the caller or the image spells it.
    pub(crate) fn default_user(&self) -> &str {
        match &*self.default_user {
            "" => "root",
            named => named,
        }
    }

    /// For a policy. Root has many spellings, and a rule against it must catch them all.
    pub(crate) fn user_to_judge<'a>(&'a self, asked: Option<&'a str>) -> &'a str {
        match self.resolve_user(asked) {
            Ok(User { uid: 0, .. }) => "root",
            _ => asked.unwrap_or(self.default_user()),
        }
    }

    /// Who `NAME_OR_UID[:GROUP]` is in the running sandbox now. `None` is the sandbox's own user.
    pub(crate) fn resolve_user(&self, asked: Option<&str>) -> Result<User> {
        let view = self.view(Some(self.changes.folder.as_fd()));
        self.find_user(&view, asked.unwrap_or(&self.default_user))
    }

    fn find_user(&self, view: &View, asked: &str) -> Result<User> {
        let refuse = |why: &str| {
            Error::invalid(format!(
                "cannot run as {} in the image: {why}",
                escaped(asked)
            ))
        };
        // Whatever has become of these files, root can still come in and mend them.
        let is_root = matches!(asked, "" | "0" | "root");
        let read = |path: &str| match view.read(path.as_ref(), MAX_TABLE) {
            Ok(bytes) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
            Err(error) if is_root || error.kind() == ErrorKind::NotFound => Ok(String::new()),
            Err(error) => Err(refuse(&format!(
                "its {path} can't be read: {}",
                cause(error)
            ))),
        };
        let user = User::find(asked, &read("/etc/passwd")?, &read("/etc/group")?);
        let user = match user {
            Err(_) if is_root => User::find(asked, "", ""),
            user => user,
        };
        match user.map_err(|why| refuse(&why))? {
            user if user.is_root() || !self.ids.is_single() => Ok(user),
            _ => Err(refuse(
                "--single-user has only root; drop it, or add --user root",
            )),
        }
    }

    /// For [`Program::new`](launch::plan::Program::new).
    pub(crate) fn ids_of(&self, user: &User) -> Vec<u32> {
        match self.ids.is_single() {
            true => Vec::new(),
            false => [&[user.uid, user.gid], &user.groups[..]].concat(),
        }
    }

    /// Sets HOME and USER, unless the image or the caller has.
    pub(crate) fn set_user_variables(&self, user: &User, environment: &mut Environment) {
        let name = user.name.clone().unwrap_or_else(|| user.uid.to_string());
        let variables = [("HOME", &user.home), ("USER", &name)];
        for ((name, value), _) in variables.into_iter().zip(self.has_set).filter(|it| !it.1) {
            environment.set(name, value);
        }
    }
}
