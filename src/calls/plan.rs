//! Which system calls are held for the supervisor. Most sandboxes hold none, and have neither the
//! filter nor the thread.

use std::os::fd::OwnedFd;

use launch::{
    Cannot, Error, Result,
    plan::{Listener, Resources},
    seccomp::{self, Filter},
    spec::{Layer, Spec},
};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};

use super::{
    denials::{Denials, joined, lets_commands_start},
    filter::{Hold, holding},
};
use crate::listener;

pub(crate) struct HeldCalls {
    pub(crate) holds: Vec<Hold>,

    /// The profile's verdicts, where the audit log records its denials.
    pub(crate) denials: Option<Denials>,
    /// Each command's listener arrives here.
    pub(crate) arrivals: OwnedFd,
}

impl HeldCalls {
    /// Gives `resources` a listener, whose filter may take over all or most of the others.
    pub(crate) fn plan(
        spec: &Spec,
        resources: &mut Resources,
        warnings: &mut Vec<String>,
    ) -> Result<Option<Self>> {
        let is_audited = records_calls(spec, warnings)?;
        let layers = [Layer::Namespaces, Layer::Landlock, Layer::Seccomp];
        let judges_reads = spec.policy.is_some() && layers.iter().all(|&it| spec.uses(it));
        let needs = [
            (Hold::NoNamespaces, !spec.uses(Layer::Namespaces)),
            (
                Hold::Renames,
                !spec.cow.is_empty() && spec.uses(Layer::Seccomp),
            ),
            (Hold::Opens, spec.audit_files || judges_reads),
            (Hold::Execs, is_audited),
            (Hold::Changes, spec.audit_files),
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
        let denials = (profile.as_ref().filter(|_| is_audited))
            .map(|profile| Denials::new(profile, ceiling.as_ref(), &filter));
        match (profile.take_if(|it| lets_commands_start(it)), &denials) {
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
        (has_log, _) => Ok(has_log),
    }
}
