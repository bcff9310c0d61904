//! What the features do at each point of the supervisor's loop.

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use launch::{
    Outcome, Result, Status, has_passed, readable,
    supervisor::{Hooks, Waits},
};

use super::Sandbox;
use crate::{
    calls::Dispatcher,
    events::Event,
    files::disk,
    masks::watcher::Standby,
    net::network::Uploads,
    terminal::Borrowed,
    vm::{End, Line},
};

pub(crate) struct FeatureHooks {
    pub(crate) sandbox: Arc<Sandbox>,
    pub(crate) terminal: Option<Borrowed>,
    /// To the stand-in that keeps the monitor.
    pub(super) line: Option<Line>,
    disk: Option<disk::DiskLimit>,
    is_running: bool,
    /// Whether a failure of the audit log would still change anything.
    heeds_log: bool,
    /// What the sandbox sent, while it is on its way.
    uploads: Option<Uploads>,
    /// The watch over the masks, until it needs a thread.
    standby: Option<Standby>,
    fault: Option<String>,
}

impl FeatureHooks {
    pub(super) fn new(sandbox: Arc<Sandbox>, disk: Option<disk::DiskLimit>) -> Self {
        Self {
            sandbox,
            terminal: None,
            line: None,
            disk,
            is_running: false,
            heeds_log: true,
            uploads: None,
            standby: None,
            fault: None,
        }
    }

    /// Whether the command has stopped because the user typed Ctrl-Z.
    pub(crate) fn is_suspended(&self) -> bool {
        self.terminal
            .as_ref()
            .is_some_and(|it| it.take_suspend_wish())
    }

    /// Refuses a kept home that is over `--disk`. False if the set-up has failed.
    pub(super) fn admit_home(&mut self) -> Result<bool> {
        let Sandbox { init, features, .. } = &*self.sandbox;
        match self.disk.as_mut().zip(features.home.as_ref()) {
            Some((disk, home)) => disk.admit(init, &features.cows, &home.name),
            None => Ok(true),
        }
    }

    fn hear_of_uploads(&mut self) {
        let loss = self.uploads.take().and_then(Uploads::loss);
        self.fault = self.fault.take().or(loss);
    }

    /// Starts the thread that keeps the masks up, once it has work.
    fn fails_to_watch(&mut self, is_unmounted: bool) -> bool {
        let is_due = |it: &mut Standby| is_unmounted || has_passed(Some(it.until));
        let failure = (self.standby.take_if(is_due))
            .and_then(|_| self.sandbox.mask_watcher.start_thread().err());
        failure
            .map(|it| self.fault = Some(it.to_string()))
            .is_some()
    }

    fn is_over_disk(&mut self, is_measured: bool) -> bool {
        let Sandbox { init, features, .. } = &*self.sandbox;
        let Some(watch) = self.disk.as_mut().filter(|_| self.is_running) else {
            return false;
        };
        match watch.is_passed(init, &features.cows, is_measured) {
            Ok(false) => return false,
            Ok(true) => {}
            Err(error) => {
                self.fault = Some(format!("cannot hold the files on disk to --disk: {error}"))
            }
        }
        self.disk = None;
        self.sandbox.is_over_disk.store(true, Relaxed);
        true
    }
}

impl Hooks for FeatureHooks {
    fn started(&mut self, layer_homes: Option<OwnedFd>, has_command: bool) -> Result<()> {
        self.is_running = true;
        layer_homes.map(|it| self.sandbox.features.cows.homes.set(it));
        self.standby = (self.sandbox.mask_watcher).start(&self.sandbox.init, has_command)?;
        Ok(())
    }

    fn waits(&self) -> Waits<'_> {
        let disk = self.disk.as_ref().filter(|_| self.is_running);
        let uploads = self.uploads.as_ref();
        let alarm = self.sandbox.features.bus.alarm();
        let deadlines = [
            disk.and_then(disk::DiskLimit::deadline),
            uploads.map(|it| it.deadline),
            self.standby.as_ref().map(|it| it.until),
        ];
        Waits {
            sources: [
                alarm.filter(|_| self.heeds_log).map(readable),
                disk.and_then(disk::DiskLimit::news).map(readable),
                uploads.map(|it| readable(it.channel.as_fd())),
                self.standby.as_ref().and_then(Standby::changes),
            ],
            deadline: deadlines.into_iter().flatten().min(),
            holds_outcome: uploads.is_some(),
        }
    }

    fn woken(&mut self, ready: [bool; 4]) -> Option<Status> {
        let [is_unlogged, is_measured, is_sent, is_unmounted] = ready;
        if is_sent || has_passed(self.uploads.as_ref().map(|it| it.deadline)) {
            self.hear_of_uploads();
        }
        self.heeds_log &= !is_unlogged;
        let disk = self.is_over_disk(is_measured).then_some(Status::Disk);
        let unwatched = self
            .fails_to_watch(is_unmounted)
            .then_some(Status::Signaled);
        is_unlogged
            .then_some(Status::AuditFailed)
            .or(disk)
            .or(unwatched)
    }

    fn hurry(&mut self) {
        self.uploads.iter().for_each(Uploads::hurry);
    }

    fn ended(&mut self, is_reaped: bool, is_orderly: bool) -> Result<()> {
        let Sandbox { init, features, .. } = &*self.sandbox;
        (self.disk, self.standby, self.heeds_log) = (None, None, false);
        features.authorizer.as_ref().inspect(|it| it.close());
        self.sandbox.mask_watcher.close(init, is_reaped);
        if is_orderly {
            self.uploads = features.network.deliver()?;
        }
        Ok(())
    }

    fn report(&mut self, outcome: &mut Outcome, strikes: &[(&str, String)]) {
        self.hear_of_uploads();
        if let Some(line) = &mut self.line {
            line.amend(End {
                status: &mut outcome.status,
                exit_code: &mut outcome.exit_code,
                signal: &mut outcome.signal,
                error: &mut outcome.error,
            });
        }
        let Sandbox {
            mask_watcher,
            features,
            calls,
            ..
        } = &*self.sandbox;
        outcome.error = (mask_watcher.fault().or(self.fault.take()))
            .or(features.network.failure())
            .or(outcome.error.take());
        let (refusals, echoed) = features.network.close();
        let (echoed_notes, notes) = (features.authorizer.as_ref())
            .map_or_else(Default::default, |it| it.approvals.finish_notes());
        outcome.echoed = echoed_notes.len() + echoed;
        let earlier = [echoed_notes, refusals, notes, mask_watcher.take_notes()];
        outcome.warnings.splice(..0, earlier.concat());
        (outcome.warnings).extend(calls.as_ref().and_then(Dispatcher::trouble));
        (outcome.warnings).extend(calls.as_ref().and_then(Dispatcher::hand_back));
        outcome.warnings.extend(features.cows.dropped_changes());
        for (limit, value) in strikes {
            // A failure shows when the exit is recorded.
            let _ = features.bus.record(|| Event::Limit {
                limit: (*limit).into(),
                value: value.clone().into(),
                struck: true,
            });
        }
    }

    fn release(&mut self) -> bool {
        let Some(sandbox) = Arc::get_mut(&mut self.sandbox) else {
            return false;
        };
        // A temporary workspace can't be removed under its overlays. Whoever next opens a kept one
        // waits for init's end.
        let cows = &mut sandbox.features.cows;
        if cows.workspace.is_some() && !cows.keeps_changes {
            return false;
        }
        drop(sandbox.calls.as_ref().map(Dispatcher::pause));
        cows.workspace = None;
        sandbox.features.home = None;
        sandbox
            .features
            .image
            .as_ref()
            .inspect(|it| it.changes.release());
        // Dropping it would wait for init.
        std::mem::forget(Arc::clone(&self.sandbox));
        true
    }
}

impl Drop for FeatureHooks {
    fn drop(&mut self) {
        self.sandbox.mask_watcher.stop();
    }
}
