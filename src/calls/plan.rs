//! Which system calls are held for the supervisor. Most sandboxes hold none, and have neither the
//! filter nor the thread.

use std::{
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use launch::{
    Cannot, Error, Result,
    plan::{Listener, Plan, Resources},
    seccomp::{self, Filter},
    spec::{Layer, Spec},
};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};

use super::{
    denials::{Denials, for_image, joined, lets_commands_start},
    filter::{Hold, holding},
};
use crate::listener;

pub(crate) struct HeldCalls {
    pub(crate) holds: Vec<Hold>,

    /// The profile's verdicts, where the audit log records its denials.
    pub(crate) denials: Option<Denials>,
    /// Each command's listener arrives here.
    pub(crate) arrivals: OwnedFd,
    pub(super) image: Option<InImage>,
}

pub(super) struct InImage {
    /// As the caller chose it.
    pub(super) profile: Filter,
    pub(super) services: Option<PathBuf>,
    pub(super) writes_host: bool,
    /// The mounts of the sandbox's own that no grant covers. Nothing inside can move them.
    pub(super) own_mounts: Vec<&'static str>,
    /// Whether other users must be kept out of a folder from the start.
    pub(super) judges_creations: bool,
}

impl HeldCalls {
    /// Gives `resources` a listener, whose filter may take over all or most of the others.
    pub(crate) fn plan(
        spec: &Spec,
        resources: &mut Resources,
        plan: &mut Plan,
    ) -> Result<Option<Self>> {
        let warnings = &mut plan.warnings;
        let is_audited = records_calls(spec, warnings)?;
        let layers = [Layer::Namespaces, Layer::Landlock, Layer::Seccomp];
        let judges_reads = spec.policy.is_some() && layers.iter().all(|&it| spec.uses(it));
        let has_image = spec.image.is_some() && spec.uses(Layer::Seccomp);
        let has_users = has_image && !spec.single_user;
        // The mounts of root's folders map one id, so there the kernel refuses all others.
        let is_unmapped = !plan.identity.is_stand_in;
        let judges_creations =
            !spec.cow.is_empty() || is_unmapped && (!spec.rw.is_empty() || spec.home.is_some());
        let may_judge_later = is_unmapped && spec.is_changeable();
        let needs = [
            (Hold::NoNamespaces, !spec.uses(Layer::Namespaces)),
            (
                Hold::Renames,
                has_image || !spec.cow.is_empty() && spec.uses(Layer::Seccomp),
            ),
            (Hold::Opens, spec.audit_files || judges_reads),
            (Hold::Execs, is_audited),
            (Hold::Changes, spec.audit_files),
            (Hold::SetIds, has_image),
            (Hold::Owners, has_users),
            (
                Hold::Creations,
                has_users && (judges_creations || may_judge_later),
            ),
        ];
        let holds: Vec<_> = (needs.into_iter())
            .filter_map(|(hold, is_needed)| is_needed.then_some(hold))
            .collect();
        if holds.is_empty() {
            return Ok(None);
        }
        if let Some(obstacle) = listener::obstacle() {
            resources.enforced.held_calls = Some(false);
            return go_without(&holds, &obstacle, warnings).map(|()| None);
        }
        let (channel, arrivals) = socketpair(
            AddressFamily::Unix,
            SockType::SeqPacket,
            None,
            SockFlag::SOCK_CLOEXEC,
        )
        .cannot("make the channel for held system calls")?;
        if !spec.uses(Layer::Namespaces) {
            // Their rules count on the widest shipped profile, so it goes under any other.
            let profile = resources.enforced.seccomp.as_deref().unwrap_or_default();
            resources.ceiling =
                Filter::shipped("debug").filter(|_| !seccomp::SHIPPED.contains(&profile));
        }
        let mut filter = holding(&holds).map_err(Error::setup)?;
        let ceiling = resources.ceiling.take_if(|_| is_audited);
        let profile = &mut resources.filter;
        let is_joinable = profile.as_ref().is_some_and(lets_commands_start);
        let mut image = None;
        if let Some(profile) = profile.as_mut().filter(|_| has_image) {
            let is_covered =
                |it| (plan.grants.iter()).any(|grant| Path::new(it).starts_with(&grant.dest));
            let for_image = for_image(profile).map_err(Error::invalid)?;
            image = Some(InImage {
                profile: std::mem::replace(profile, for_image),
                services: spec.services.clone(),
                writes_host: spec.may_write_host(),
                own_mounts: Vec::from_iter(
                    ["/dev/shm", "/dev/pts"]
                        .into_iter()
                        .filter(|&it| !is_covered(it)),
                ),
                judges_creations: has_users && judges_creations,
            });
        }
        let denials = (profile.as_ref().filter(|_| is_audited))
            .map(|profile| Denials::new(profile, ceiling.as_ref(), &filter));
        match (profile.take_if(|_| is_joinable), &denials) {
            (Some(_), Some(denials)) => filter = denials.whole().map_err(Error::setup)?,
            (Some(profile), None) => filter = joined(&profile, &filter),
            (None, Some(denials)) => {
                let (first, last) = denials.split().map_err(Error::invalid)?;
                (filter, *profile) = (first, Some(last));
            }
            (None, None) => {}
        }
        resources.listener = Some(Listener {
            filter,
            channel,
            sees_execs: denials.is_some(),
        });
        Ok(Some(Self {
            holds,
            denials,
            arrivals,
            image,
        }))
    }
}

/// Says what is lost without a listener, or refuses. A policy refuses each grant that it can't
/// judge.
fn go_without(holds: &[Hold], obstacle: &str, warnings: &mut Vec<String>) -> Result<()> {
    let refuse = |option| {
        Err(Error::unsupported(format!(
            "{option} must hold system calls, but {obstacle}"
        )))
    };
    let mut losses = Vec::new();
    for hold in holds {
        match hold {
            Hold::NoNamespaces => return refuse("--without namespaces"),
            Hold::Changes => return refuse("--audit-files"),
            Hold::Owners | Hold::Creations => return refuse("--image without --single-user"),
            Hold::SetIds => {
                losses.push("no setuid or setgid bit can be set, which some packages need")
            }
            Hold::Renames if holds.contains(&Hold::SetIds) => losses.push(
                "renaming a folder of the image or under --cow fails with EXDEV (mv copies it \
                 instead)",
            ),
            Hold::Renames => losses.push(
                "renaming a folder of the host under --cow fails with EXDEV (mv copies it instead)",
            ),
            Hold::Execs => losses.push("the audit log has no record of execs or denied calls"),
            Hold::Opens => {}
        }
    }
    warnings.extend(losses.iter().map(|loss| format!("{loss}: {obstacle}")));
    Ok(())
}

fn records_calls(spec: &Spec, warnings: &mut Vec<String>) -> Result<bool> {
    match (spec.audit.is_some(), spec.uses(Layer::Seccomp)) {
        (false, _) if spec.audit_files => Err(Error::invalid(
            "--audit-files has no log to write to; add --audit FILE",
        )),
        (true, false) if spec.audit_files => Err(Error::invalid(
            "--audit-files sees opens through seccomp, which --without seccomp rules out; drop one \
             of them",
        )),
        (true, false) => {
            warnings.push(
                "with --without seccomp the audit log has no record of the programs that are \
                 executed inside"
                    .into(),
            );
            Ok(false)
        }
        // The guest's calls never reach this kernel.
        (has_log, _) => Ok(has_log && !spec.vm),
    }
}
