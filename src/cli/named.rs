//! `hutch run --name`: a run that `hutch exec`, `ps` and `stop` can reach while it lasts.

use std::ffi::OsString;

use super::{run, signals::Signals, start::bid_farewell};
use crate::{
    Outcome,
    control::{Listeners, Server},
    error::Result,
    plan::Plan,
    spec::Spec,
};

pub(super) fn launch(plan: Plan, spec: &Spec, argv: &[OsString]) -> Result<Outcome> {
    let listeners = Listeners::bind(&plan.id, spec.name.as_deref())?;
    let signals = Signals::catch()?;
    let mut run = run::start(plan, argv)?;
    let server = Server::new(run.live()?, spec)?;
    let mut outcome =
        server.serve_during(listeners, None, None, || run::attend(&mut run, &signals))?;
    let stoppers = server.close(&mut outcome);
    drop(run);
    bid_farewell(&stoppers, &outcome);
    Ok(outcome)
}
