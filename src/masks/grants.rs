//! The guards of the grants that a sandbox starts with, and of those that it gets later.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use isolate::{Action, Cover, Step};
use launch::{
    Error, Result,
    plan::{
        Granted, Layout, Plan,
        grants::{self, flag},
        system::PROGRAM_FOLDERS,
    },
    quoted, ruleset,
    spec::{Layer, Spec},
};

use super::{
    Covers, Drafts, Finder, Guard, Guards, HIDDEN, Role,
    drafts::DRAFTED,
    hide::Hidden,
    is_granted,
    secrets::SOCKET,
    state::{self, LOG, SECRET_FILE, STATE},
};
use crate::{
    git::portable::{self, Portable},
    toolchain::Toolchains,
    view::{is_system, overlap},
};

type KeptBack = Vec<(PathBuf, Cover)>;

/// How many masks a warning names.
const MAX_NAMED: usize = 5;

/// The first scan of a sandbox's grants, which the supervisor goes on from.
#[derive(Default)]
pub(crate) struct Guarded {
    pub(crate) finder: Finder,
    pub(crate) grants: Vec<Granted>,
    /// Where each of those is mounted, if it is.
    pub(crate) places: Vec<Option<PathBuf>>,
    pub(crate) guards: Guards,
    pub(crate) covers: Covers,
    pub(crate) drafts: Drafts,
    /// The caller's git settings. `None` until a folder is granted.
    pub(crate) git: Option<Portable>,
}

impl Guarded {
    pub(crate) fn at_launch(
        spec: &Spec,
        plan: &mut Plan,
        denied: &[PathBuf],
        toolchains: &Toolchains,
    ) -> Result<Self> {
        let (grants, home, warnings) = (plan.grants.clone(), &*plan.home, &mut plan.warnings);
        let has_mounts = spec.uses(Layer::Namespaces);
        let is_writable_file = |it: &Granted| it.writable && it.metadata.is_file();
        let mut finder = Finder {
            log: (spec.audit.as_ref()).and_then(|it| std::path::absolute(it).ok()),
            secret_files: spec.secret_files(),
            masks_pipes: spec.image.is_some() || grants.iter().any(is_writable_file),
            overrides_modes: spec.image.is_some(),
            masks_sockets: has_mounts
                && !(spec.uses(Layer::Landlock) && ruleset::governs_sockets()),
            stranded: toolchains.stranded.clone(),
            ..Finder::default()
        };
        let is_elsewhere = |(name, value): (&std::ffi::OsStr, _)| {
            name == "XDG_CONFIG_HOME"
                || name == "GIT_CONFIG_GLOBAL"
                || (name == "HOME" && value != home)
        };
        let is_in_the_way = |it: &Granted| {
            overlap(&it.dest, &home.join(portable::FOLDER)) || it.dest == home.join(".gitconfig")
        };
        finder.has_ignore_file =
            !plan.environment.iter().any(is_elsewhere) && !grants.iter().any(is_in_the_way);
        if !(spec.hide.is_empty() && denied.is_empty()) {
            if !plan.is_image {
                finder.system = system_views(plan.rootfs.as_deref());
            }
            let views = finder.views(&grants);
            finder.hidden = Hidden::new([&spec.hide, denied], &views, &grants, warnings)?;
        }
        let git = finder.carry_git(&grants, home);
        let state = state::missing_state(&grants).filter(|_| has_mounts);
        if let Some(state) = state.as_ref().filter(|_| !spec.dry_run) {
            state::make_state(state)?;
        }
        let mut guards = finder.find(&grants, &grants)?;
        let unmade = state.filter(|_| spec.dry_run);
        (guards.found).extend(unmade.map(|it| Guard::new(&it, Cover::Mask, Role::Fixed, STATE)));
        let mut drafts = Drafts::default();
        if has_mounts && !spec.dry_run {
            drafts.adopt(&mut guards, &grants, &grants);
        }
        if let Some(git) = &git {
            warnings.extend(missing_hooks(git, &guards, &grants));
        }
        let covers = match has_mounts {
            true => guards.covers(&grants, &finder.views(&grants))?,
            false => {
                guards.refuse_unmounted(&grants)?;
                warnings.extend(guards.unguarded(&grants));
                Covers::default()
            }
        };
        warnings.extend(finder.cut_short());
        warnings.extend(guards.unignored(&grants));
        warnings.extend(announce(guards.secrets(&grants), &grants));
        Ok(Self {
            finder,
            grants,
            places: Vec::new(),
            guards,
            covers,
            drafts,
            git,
        })
    }

    /// It must follow the grants.
    pub(crate) fn cover(&self, layout: &mut Layout) -> Result<()> {
        let mut covers = self.covers.0.iter();
        covers.try_for_each(|(place, it)| layout.then(place, Action::Guard(it.clone())))
    }

    /// What git finds in the sandbox's `home`.
    pub(crate) fn git_files(&self, home: &Path) -> Vec<(PathBuf, Vec<u8>)> {
        let mut files = BTreeMap::<_, Vec<u8>>::new();
        files.extend(self.git.iter().flat_map(|it| it.files.clone()));
        for line in self.guards.ignore_lines(&self.grants) {
            let ignored = files.entry(portable::IGNORE.into()).or_default();
            ignored.extend(line);
        }
        let place = |(name, text)| (home.join(portable::FOLDER).join(name), text);
        files.into_iter().map(place).collect()
    }

    /// A writable file needs no mount of its own in a folder that shows it writable. As a mount
    /// point it could not be replaced, which is how git and most editors write.
    pub(crate) fn needs_mount(&self, index: usize) -> bool {
        let (own, mut earlier) = (&self.grants[index], self.grants[..index].iter());
        let shows_it = |outer: &Granted| {
            let mut above = own.dest.ancestors().flat_map(|it| self.covers.0.get(it));
            (own.writes_host() && outer.writes_host())
                && own.source.strip_prefix(&outer.source).ok()
                    == own.dest.strip_prefix(&outer.dest).ok()
                && above.all(|it| it.cover == Cover::Pin)
                && own.source.is_file()
        };
        let outer = earlier.rfind(|it| own.dest.starts_with(&it.dest));
        !outer.is_some_and(shows_it)
    }

    /// The real paths behind `--hide` and the policy's `deny`.
    pub(crate) fn hidden(&self) -> Vec<PathBuf> {
        let paths = self.finder.hidden.paths.iter();
        paths.flat_map(|it| it.canonicalize()).collect()
    }

    /// The host paths that are masked wherever they are not granted by name.
    pub(crate) fn secrets(&self) -> Vec<PathBuf> {
        let is_secret = |it: &&Guard| it.cover == Cover::Mask && it.why != DRAFTED;
        let secrets = self.guards.found.iter().filter(is_secret);
        secrets.map(|it| it.entry.clone()).collect()
    }
}

impl Finder {
    /// A sandbox without a folder has no use for the caller's name.
    #[inline(never)]
    pub(crate) fn carry_git(&mut self, grants: &[Granted], home: &Path) -> Option<Portable> {
        grants.iter().find(|it| it.is_named && it.source.is_dir())?;
        self.find_home();
        let moved = grants.iter().filter(|it| it.source != it.dest);
        let moved: Vec<_> = moved.map(|it| (&*it.source, &*it.dest)).collect();
        let git = Portable::of(self.home.as_deref(), home, &moved);
        self.has_ignore_file &= !git.has_other_ignore_file;
        Some(git)
    }
}

/// git skips hooks that are not there without a word.
fn missing_hooks(git: &Portable, guards: &Guards, grants: &[Granted]) -> Option<String> {
    (guards.found.iter()).find(|it| matches!(it.role, Role::GitConfig { .. }))?;
    let is_shown =
        |path: &Path| is_system(path) || grants.iter().any(|it| path.starts_with(&it.dest));
    let folder = git.hooks.iter().find(|it| it.is_dir() && !is_shown(it))?;
    Some(format!(
        "git inside runs none of your hooks in {0}; to have it run them, add --ro {0}",
        quoted(folder)
    ))
}

fn system_views(root: Option<&Path>) -> Vec<Granted> {
    let view = |name: &&str| {
        let source = root.unwrap_or(Path::new("/")).join(name);
        let dest = Path::new("/").join(name);
        let metadata = source.symlink_metadata().ok().filter(|it| it.is_dir())?;
        Some(Granted::part_of_system(source, dest, metadata))
    };
    PROGRAM_FOLDERS.iter().filter_map(view).collect()
}

/// The grants of `spec`, and the host's paths that they mask or keep read-only.
pub(crate) fn kept_back(spec: &Spec) -> Result<(Vec<Granted>, KeptBack)> {
    let grants = grants::resolve(spec)?;
    let guards = Finder::default().find(&grants, &grants)?.found.into_iter();
    let in_force = guards.filter(|it| it.cover != Cover::Pin && !it.is_lifted(&grants));
    let kept_back = in_force.map(|guard| (guard.entry, guard.cover)).collect();
    Ok((grants, kept_back))
}

pub(super) fn outermost_first<'a>(guards: impl Iterator<Item = &'a Guard>) -> Vec<PathBuf> {
    let mut entries = Vec::from_iter(guards.map(|it| (it.entry.iter().count(), it.entry.clone())));
    entries.sort_unstable();
    entries.into_iter().map(|(_, entry)| entry).collect()
}

/// The line that keeps a mask from changing a result in silence.
pub(crate) fn announce<'a>(
    secrets: impl Iterator<Item = &'a Guard>,
    grants: &[Granted],
) -> Option<String> {
    let mut entries = outermost_first(secrets);
    entries.dedup();
    let here = std::env::current_dir().ok();
    let here = here.filter(|here| is_granted(here, grants));
    let short = |entry: &PathBuf| {
        let below = here.as_ref().and_then(|it| entry.strip_prefix(it).ok());
        quoted(below.unwrap_or(entry))
    };
    let names: Vec<_> = entries.iter().take(MAX_NAMED).map(short).collect();
    // A sandbox may have planted a link, and a grant would follow it.
    let example = entries.iter().find(|it| !it.is_symlink());
    Some(format!(
        "masked {}{}, which may hold secrets; to show one, add --ro {}",
        names.join(", "),
        match entries.len().checked_sub(1)? {
            0..MAX_NAMED => String::new(),
            last => format!(" and {} more", last + 1 - MAX_NAMED),
        },
        example.map_or("PATH".into(), short)
    ))
}

impl Guard {
    /// Whether the user may not know of this mask, and can lift it.
    pub(crate) fn is_announced(&self) -> bool {
        self.role == Role::Secret && ![HIDDEN, SOCKET].contains(&self.why)
    }
}

impl Guards {
    pub(crate) fn secrets<'a>(&'a self, grants: &'a [Granted]) -> impl Iterator<Item = &'a Guard> {
        (self.in_force(grants)).filter(|it| it.is_announced() && is_granted(&it.entry, grants))
    }

    /// Makes what the first scan of a later grant needs.
    pub(crate) fn prepare_for(new: &Granted) -> Result<()> {
        state::missing_state(std::slice::from_ref(new)).map_or(Ok(()), |it| state::make_state(&it))
    }

    /// The steps for a grant to a running sandbox, relative to it. The `others` count too, since
    /// the new one may show them a second time.
    pub(crate) fn steps_for(&self, new: &Granted, others: &[Granted]) -> Result<Vec<Step>> {
        let keeps_back = |guard: &&Guard| {
            new.source.starts_with(&guard.entry)
                && (new.writes_host() && guard.cover == Cover::ReadOnly
                    || guard.cover == Cover::Mask)
                && !guard.is_lifted(others)
                && !(others.iter()).any(|it| {
                    it.source.starts_with(&guard.entry) && new.source.starts_with(&it.source)
                })
        };
        if let Some(outer) = others.iter().rfind(|it| new.dest.starts_with(&it.dest))
            && let Some(guard) = self.found.iter().find(keeps_back)
        {
            return Err(Error::invalid(format!(
                "cannot grant {}: the grant of {} keeps it back ({}); revoke that, then grant this \
                 path first",
                quoted(&new.source),
                quoted(&outer.source),
                guard.why
            )));
        }
        let at_top = Granted {
            dest: "/".into(),
            ..new.clone()
        };
        let grants = [others, std::slice::from_ref(new)].concat();
        self.covers(&grants, &[at_top])?.into_steps()
    }

    /// Landlock can't take a file out of a folder's rule, so without mounts a secret is refused.
    pub(crate) fn refuse_unmounted(&self, grants: &[Granted]) -> Result<()> {
        let masks = self.in_force(grants).filter(|it| it.cover == Cover::Mask);
        // A link that is masked itself leads out of the grants, where Landlock stops it.
        let mut masks = masks.filter(|it| !it.entry.is_symlink());
        let exposed = masks.find_map(|guard| {
            let holds_it = |it: &&Granted| guard.entry.starts_with(&it.source);
            Some((guard, grants.iter().rfind(holds_it)?))
        });
        let Some((Guard { entry, why, .. }, holder)) = exposed else {
            return Ok(());
        };
        let (flag, entry) = (flag(holder.writes_host()), quoted(entry));
        let by_name = match *why {
            STATE => String::new(),
            SECRET_FILE => ", or put that file elsewhere".into(),
            LOG => ", or put the log elsewhere".into(),
            _ => format!(", or add {flag} {entry} to show it"),
        };
        Err(Error::invalid(format!(
            "{flag} {}: masking {entry} ({why}) needs a mount, which --without namespaces rules \
             out; grant only the parts that are needed{by_name}",
            quoted(&holder.source)
        )))
    }

    fn unguarded(&self, grants: &[Granted]) -> Option<String> {
        let Guard { entry, .. } = (self.in_force(grants)).find(|it| it.cover == Cover::ReadOnly)?;
        Some(format!(
            "with --without namespaces git's hooks and config stay writable, as do other files \
             that the host runs, such as {}; check them before you next use that folder",
            quoted(entry)
        ))
    }
}
