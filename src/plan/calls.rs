//! Which system calls are held for the supervisor. Most sandboxes hold none, and have neither the
//! filter nor the thread.

use std::os::fd::OwnedFd;

use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};

use super::Fence;
use crate::{
    error::{Cannot, Error, Result},
    extras, host,
    seccomp::{Denials, Filter, Hold},
    spec::{Layer, Spec},
};

pub(crate) struct HeldCalls {
    pub(crate) holds: Vec<Hold>,
    pub(crate) filter: Filter,
    /// The profile's verdicts, where the audit log records its denials.
    pub(crate) denials: Option<Denials>,
    /// Each command sends its filter's listener through here.
    pub(crate) to_dispatcher: OwnedFd,
    /// The other end, until the dispatcher takes it.
    pub(crate) dispatchers_end: Option<OwnedFd>,
}

pub(super) enum Holding {
    Needless,
    /// The host allows no listener, and the sandbox is safe without one.
    Impossible,
    Ready(HeldCalls),
}

impl HeldCalls {
    /// Its filter may take over all or most of `profile`, and the fence's ceiling.
    pub(super) fn plan(
        spec: &Spec,
        profile: &mut Option<Filter>,
        fence: Option<&mut Fence>,
        warnings: &mut Vec<String>,
    ) -> Result<Holding> {
        let is_audited = records_calls(spec, warnings)?;
        let layers = [Layer::Namespaces, Layer::Landlock, Layer::Seccomp];
        let judges_reads = spec.policy.is_some() && layers.iter().all(|&it| spec.uses(it));
        let needs = [
            (Hold::Fence, !spec.uses(Layer::Namespaces)),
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
            return Ok(Holding::Needless);
        }
        extras::require()?;
        if let Some(obstacle) = host::listener_obstacle() {
            return go_without(&holds, &obstacle, warnings).map(|()| Holding::Impossible);
        }
        let (to_dispatcher, dispatchers_end) = socketpair(
            AddressFamily::Unix,
            SockType::SeqPacket,
            None,
            SockFlag::SOCK_CLOEXEC,
        )
        .cannot("make the channel for held system calls")?;
        let mut filter = Filter::holding(&holds).map_err(Error::setup)?;
        let ceiling = fence.and_then(|fence| fence.ceiling.take_if(|_| is_audited));
        let denials = (profile.as_ref().filter(|_| is_audited))
            .map(|profile| Denials::new(profile, ceiling.as_ref(), &filter));
        match (profile.take_if(|it| it.lets_commands_start()), &denials) {
            (Some(_), Some(denials)) => filter = denials.whole().map_err(Error::setup)?,
            (Some(profile), None) => filter = profile.joined(&filter),
            (None, Some(denials)) => {
                let (first, last) = denials.split().map_err(Error::invalid)?;
                (filter, *profile) = (first, Some(last));
            }
            (None, None) => {}
        }
        Ok(Holding::Ready(Self {
            filter,
            denials,
            holds,
            to_dispatcher,
            dispatchers_end: Some(dispatchers_end),
        }))
    }
}

/// Says what is lost without a listener, or refuses. A policy refuses each grant that it can't judge.
fn go_without(holds: &[Hold], obstacle: &str, warnings: &mut Vec<String>) -> Result<()> {
    let refuse = |option| {
        Err(Error::unsupported(format!(
            "{option} must hold system calls, but {obstacle}"
        )))
    };
    let mut losses = Vec::new();
    for hold in holds {
        match hold {
            Hold::Fence => return refuse("--without namespaces"),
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
