//! `hutch run` with `--name`, `--policy` or `--ask`: a run that `hutch exec`, `ps`, `approve` and
//! `stop` can reach while it lasts.

use std::ffi::OsString;

use super::{
    admission::{ApprovalNotices, await_approval},
    run,
    signals::Signals,
    start::bid_farewell,
};
use crate::{
    control::{Listeners, Server},
    error::Result,
    outcome::Outcome,
    plan::Plan,
    spec::Spec,
};

pub(super) fn launch(plan: Plan, spec: &Spec, argv: &[OsString]) -> Result<Outcome> {
    let mut listeners = Listeners::bind(&plan.id, spec.name.as_deref())?;
    let signals = Signals::catch()?;
    let _notices = ApprovalNotices::start(&plan, spec)?;
    if let Some((outcome, stoppers)) =
        await_approval((&plan, spec), &mut listeners, &signals, None)?
    {
        drop(plan);
        bid_farewell(&stoppers, &outcome);
        return Ok(outcome);
    }
    let mut run = run::start(plan, argv)?;
    let server = Server::new(run.live()?, spec, None)?;
    let mut outcome = server.serve_during(listeners, None, || run::attend(&mut run, &signals))?;
    let stoppers = server.close(&mut outcome);
    drop(run);
    bid_farewell(&stoppers, &outcome);
    Ok(outcome)
}
