//! `hutch run` with `--name`, `--policy` or `--ask`: a run that `hutch exec`, `ps`, `approve` and
//! `stop` can reach while it lasts.

use std::ffi::OsString;

use launch::{Outcome, Result, spec::Spec};

use super::{
    admission::{ApprovalNotices, await_approval},
    run,
    start::bid_farewell,
};
use crate::{
    control::{Listeners, Server},
    live::Live,
    sandbox::Prepared,
    signals::Signals,
};

pub(super) fn launch(prepared: Box<Prepared>, spec: &Spec, argv: &[OsString]) -> Result<Outcome> {
    let mut listeners = Listeners::bind(&prepared.plan.id, spec.name.as_deref())?;
    let signals = Signals::catch()?;
    let _notices = ApprovalNotices::start(&prepared, spec)?;
    if let Some((outcome, stoppers)) =
        await_approval(&prepared, spec, &mut listeners, &signals, None)?
    {
        drop(prepared);
        bid_farewell(&stoppers, &outcome);
        return Ok(outcome);
    }
    let mut run = run::start(prepared, argv)?;
    let server = Server::new(Live::of(&run)?, spec, None)?;
    let mut outcome = server.serve_during(listeners, None, || run::attend(&mut run, &signals))?;
    let stoppers = server.close(&mut outcome);
    drop(run);
    bid_farewell(&stoppers, &outcome);
    Ok(outcome)
}
