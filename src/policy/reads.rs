//! The read-only grants whose files a policy judges. Landlock must give them no right to read, so
//! that only the supervisor can open them. A rule reaches all that lies below its folder, through
//! any mount, so such a grant is kept apart from every rule, or refused.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
    sync::{PoisonError, RwLock, RwLockReadGuard},
};

use launch::{
    Error, Result,
    plan::{Granted, Layout, Plan, system},
    quoted,
    spec::{Layer, Spec},
};

use super::{Authorizer, denied_files};
use crate::{files::cow::Cow, listener, shown::SHELF, view::View};

/// The folder without a rule. The grants of the launch go in `0`, each under its whole path.
pub(crate) fn judged_shelf() -> PathBuf {
    Path::new(SHELF).join("judged")
}

pub(crate) struct Judged {
    /// Why this sandbox can judge no reads, to follow "because".
    missing: Option<String>,
    in_image: bool,
    /// The host's trees that can be read as the system or as a toolchain.
    public: Vec<PathBuf>,
    /// The host's trees that got a rule of their own at launch, which outlasts a revoke.
    ruled: Vec<PathBuf>,
    mounts: RwLock<Mounts>,
}

/// The grants, each after those that it covers.
#[derive(Default)]
pub(crate) struct Mounts(Vec<Mounted>);

struct Mounted {
    place: PathBuf,
    dest: PathBuf,
    is_judged: bool,
}

impl Mounts {
    /// What the policy calls the file at `real`, if it is asked about that one. The workload can
    /// move nothing on the way to such a file.
    pub(crate) fn name_of(&self, real: &Path) -> Option<PathBuf> {
        let mount = self.0.iter().rfind(|it| real.starts_with(&it.place))?;
        let below = real.strip_prefix(&mount.place).ok()?;
        (mount.is_judged).then(|| mount.dest.iter().chain(below).collect())
    }

    pub(crate) fn has_judged(&self) -> bool {
        self.0.iter().any(|it| it.is_judged)
    }
}

fn cannot_judge(source: &Path, why: impl std::fmt::Display) -> Error {
    Error::invalid(format!(
        "--ro {}: the policy could not be enforced there, because {why}",
        quoted(source)
    ))
}

pub(crate) fn unasked_reads(writable: &Path) -> String {
    format!(
        "the policy is not asked about reads below the writable {}; only its deny holds, for the \
         files that are there now",
        quoted(writable)
    )
}

/// The files that the policy denies in the unjudged `grants`, as the sandbox spells them. At
/// `most` so many paths can be hidden.
pub(crate) fn denied_paths(
    spec: &Spec,
    plan: &mut Plan,
    authorizer: Option<&Authorizer>,
    most: usize,
) -> Result<Vec<PathBuf>> {
    let grants = &plan.grants;
    let Some(authorizer) = authorizer.filter(|it| it.has_policy()) else {
        return Ok(Vec::new());
    };
    let mut covered: HashSet<_> = grants.iter().map(|it| it.dest.clone()).collect();
    let view = View::of(grants);
    let on_host = |path: &PathBuf| view.on_host(path).unwrap_or_else(|| path.clone());
    for real in spec.hide.iter().flat_map(|it| on_host(it).canonicalize()) {
        let inside = |it: &Granted| Some(it.dest.join(real.strip_prefix(&it.source).ok()?));
        covered.extend(grants.iter().filter_map(inside));
    }
    let mut denied = Vec::new();
    for grant in grants.iter().filter(|it| !it.is_judged) {
        let room = most.saturating_sub(spec.hide.len() + denied.len());
        let tree = (&*grant.source, &*grant.dest);
        let found = denied_files(authorizer, tree, |it| covered.contains(it), room)?;
        let why = match found.first() {
            None => continue,
            Some(first) if *first == grant.dest => "drop the grant".into(),
            Some(_) if found.len() > room => format!(
                "at most {most} paths can be hidden; --hide the folders of such files, or use --ro"
            ),
            Some(_) if !spec.uses(Layer::Namespaces) => {
                "hiding it takes a mount; drop --without namespaces".into()
            }
            Some(_) => {
                denied.extend(found);
                continue;
            }
        };
        return Err(Error::refused(format!(
            "cannot grant {}: the policy denies reading {}; {why}",
            quoted(&grant.source),
            quoted(&found[0])
        )));
    }
    let Some(first) = denied.first().map(|it| quoted(it)) else {
        return Ok(denied);
    };
    plan.warnings.push(match denied.len() - 1 {
        0 => format!("the policy's deny hides {first}"),
        more => format!("the policy's deny hides {first} and {more} more"),
    });
    Ok(denied)
}

impl Judged {
    /// Marks those of the caller's own `grants` that are judged. `None` without a policy.
    pub(crate) fn choose(spec: &Spec, plan: &mut Plan) -> Result<Option<Self>> {
        if spec.policy.is_none() {
            return Ok(None);
        }
        plan.execute_advice = ", and under --policy not in a read-only grant, so run a script \
                               through its interpreter, or use --cow";
        let grants = &mut plan.grants;
        let writable = grants.iter().filter(|it| it.writable);
        let writable: Vec<_> = writable.map(|it| it.source.clone()).collect();
        let unasked = writable.iter().map(|it| unasked_reads(it));
        plan.warnings.extend(unasked);
        for grant in &mut *grants {
            if grant.dest.starts_with(SHELF) {
                return Err(Error::invalid(format!(
                    "--policy needs {SHELF} for itself; give {} another DEST",
                    quoted(&grant.source)
                )));
            }
            grant.is_judged = !writable.iter().any(|it| grant.source.starts_with(it));
        }
        if plan.closes_top() {
            let warning = "so that the policy can judge --ro, nothing can be created or removed \
                           directly in the image's /";
            plan.warnings.push(warning.into());
        }
        let layers = [
            (Layer::Namespaces, "namespaces"),
            (Layer::Landlock, "landlock"),
            (Layer::Seccomp, "seccomp"),
        ];
        let programs = system::PROGRAM_FOLDERS.map(|name| Path::new("/").join(name));
        let missing = match layers.iter().find(|it| !spec.uses(it.0)) {
            Some((_, layer)) => Some(format!(
                "of --without {layer}; drop that, the grant or the policy"
            )),
            None if plan.is_image && !plan.closes_top() => Some(
                "in an image that takes a --ro grant at launch, which keeps new entries out of /; \
                 start a new sandbox with one"
                    .into(),
            ),
            None => listener::obstacle().map(|it| format!("{it}, or grant it with --cow")),
        };
        Ok(Some(Self {
            missing,
            in_image: plan.is_image,
            public: plan.rootfs.clone().map_or(
                programs.into_iter().filter(|_| !plan.is_image).collect(),
                |root| vec![root],
            ),
            ruled: (plan.grants.iter().filter(|it| !it.is_judged && !it.is_cow))
                .map(|it| it.source.clone())
                .collect(),
            mounts: RwLock::default(),
        }))
    }

    /// Checks the grants of the launch, to which the toolchains have been added.
    pub(crate) fn check(&mut self, grants: &[Granted]) -> Result<()> {
        let unjudged = grants.iter().filter(|it| !it.is_judged && !it.writable);
        let toolchains = unjudged.filter(|it| !self.ruled.contains(&it.source));
        self.public.extend(toolchains.map(|it| it.source.clone()));
        for grant in grants.iter().filter(|it| it.is_judged) {
            self.check_source(&grant.source)?;
            // At its own path, a grant takes the copy's place.
            if !self.in_image && grant.dest != grant.source && crate::etc::has_copy(&grant.source) {
                let why = "it can be read as part of the system; drop DEST";
                return Err(cannot_judge(&grant.source, why));
            }
            if grant.is_special() {
                let why = "only plain files can be judged; grant a device or socket with --rw";
                return Err(cannot_judge(&grant.source, why));
            }
        }
        Ok(())
    }

    fn check_source(&self, source: &Path) -> Result<()> {
        if let Some(why) = &self.missing {
            return Err(cannot_judge(source, why));
        }
        let holder = self.public.iter().find(|it| source.starts_with(it));
        match holder.or_else(|| self.public.iter().find(|it| it.starts_with(source))) {
            None => Ok(()),
            Some(public) => Err(cannot_judge(
                source,
                format_args!(
                    "all of {} can be read as the system or a toolchain; grant a folder apart \
                     from that",
                    quoted(public)
                ),
            )),
        }
    }

    /// Finds `grant` a place that no rule reaches. It must come just before the grant's own steps.
    #[inline(never)]
    pub(crate) fn make_room(&self, layout: &mut Layout, grant: &Granted) -> Result<()> {
        let dest = &grant.dest;
        // Each entry of an image's `/` is yet to get its rule, unless it is a grant.
        let in_top =
            (self.in_image && layout.is_scratch(dest)).then(|| dest.iter().take(2).collect());
        let in_top = in_top.filter(|it: &PathBuf| it != dest);
        if grant.is_judged
            && let Some(ruled) = layout.rule_above(&layout.place_of(dest)).or(in_top)
            && !(layout.is_own(dest)
                && ruled != *dest
                && layout.shelve(dest, &mirrored(dest), grant.metadata.is_dir())?)
        {
            let why = format!(
                "all in {} can be read inside; give it a DEST elsewhere",
                quoted(&ruled)
            );
            return Err(cannot_judge(&grant.source, why));
        }
        self.add(&layout.place_of(dest), dest, grant.is_judged);
        Ok(())
    }

    /// It must follow the grants.
    pub(crate) fn settle(&self, layout: &mut Layout, cows: &mut [Cow]) -> Result<()> {
        let mounts = self.mounts();
        if !(mounts.0.iter()).any(|it| it.place.starts_with(judged_shelf())) {
            return Ok(());
        }
        for Mounted { place, dest, .. } in &mounts.0 {
            if !place.starts_with(judged_shelf()) {
                // So that `..` still leads from a grant on the shelf to the one beside it.
                layout.alias(Some(&mirrored(dest)), dest)?;
            } else if let Some(cow) = cows.iter_mut().find(|it| it.dest == *dest) {
                cow.place.clone_from(place);
                cow.is_swappable = false;
            }
        }
        Ok(())
    }

    /// Whether a later read-only grant is judged. `others` are the grants of the moment.
    pub(crate) fn admit<'a>(
        &self,
        new: &Granted,
        mut others: impl Iterator<Item = &'a Granted>,
    ) -> Result<bool> {
        if others.any(|it| it.writable && new.source.starts_with(&it.source)) {
            return Ok(false);
        }
        self.check_source(&new.source)?;
        match self.ruled.iter().find(|it| it.starts_with(&new.source)) {
            None => Ok(true),
            Some(ruled) => Err(cannot_judge(
                &new.source,
                format_args!(
                    "{} was granted at launch, and Landlock keeps that rule; start a new sandbox",
                    quoted(ruled)
                ),
            )),
        }
    }

    /// Whether the host's `source` has a rule that stays when its grant goes.
    pub(crate) fn keeps_rule(&self, source: &Path) -> bool {
        self.ruled.iter().any(|it| it == source)
    }

    /// No grant goes while this is held.
    pub(crate) fn mounts(&self) -> RwLockReadGuard<'_, Mounts> {
        self.mounts.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Where the grant at `dest` is mounted.
    pub(crate) fn place_of(&self, dest: &Path) -> Option<PathBuf> {
        let mounts = self.mounts();
        let mount = mounts.0.iter().rfind(|it| it.dest == dest)?;
        Some(mount.place.clone())
    }

    pub(crate) fn add(&self, place: &Path, dest: &Path, is_judged: bool) {
        let mut mounts = self.mounts.write().unwrap_or_else(PoisonError::into_inner);
        mounts.0.push(Mounted {
            place: place.into(),
            dest: dest.into(),
            is_judged,
        });
    }

    /// Once this returns, no more files are handed in from `place`.
    pub(crate) fn remove(&self, place: &Path) {
        let mut mounts = self.mounts.write().unwrap_or_else(PoisonError::into_inner);
        mounts.0.retain(|it| !it.place.starts_with(place));
    }
}

fn mirrored(dest: &Path) -> PathBuf {
    let top = judged_shelf().join("0");
    top.iter().chain(dest.iter().skip(1)).collect()
}
