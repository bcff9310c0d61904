//! Searches a grant to a running sandbox before it is mounted, and guards it from then on.

use std::{
    path::PathBuf,
    sync::{Arc, MutexGuard, atomic::Ordering::SeqCst},
};

use isolate::Step;
use launch::{Result, lock, plan::Granted, supervisor::Init};

use super::{MaskWatcher, ScanState, Trigger, covers::MountedGrant};
use crate::{
    git::portable::{self, Portable},
    masks::{Guards, announce},
};

/// A later grant that has been searched, and is about to be mounted.
pub(crate) struct PendingGrant<'a> {
    mask_watcher: &'a Arc<MaskWatcher>,
    state: MutexGuard<'a, ScanState>,
    guards: Guards,
    git: Option<Portable>,
    pub(crate) warnings: Vec<String>,
}

impl MaskWatcher {
    pub(crate) fn admit(
        self: &Arc<Self>,
        init: &Init,
        new: &Granted,
        log: Option<PathBuf>,
        secret_files: Vec<PathBuf>,
    ) -> Result<PendingGrant<'_>> {
        let mut state = lock(&self.state);
        if self.is_needed() {
            // What the sandbox has planted so far must not pass for a part of the new grant.
            self.end_on_error(init, self.scan_with(&mut state, init, Trigger::AfterWork))?;
        }
        Guards::prepare_for(new)?;
        (state.finder.log, state.finder.secret_files) = (log, secret_files);
        let new = std::slice::from_ref(new);
        let grants = [&lock(&self.mounts).grants(), new].concat();
        let git = (!state.has_git_settings).then(|| state.finder.carry_git(new, &init.plan.home));
        state.finder.is_stale();
        let guards = state.finder.find(&grants, new);
        // The grant may yet be refused.
        state.finder.invalidate();
        let mut guards = guards?;
        state.drafts.adopt(&mut guards, &grants, new);
        let warnings = state.finder.cut_short().into_iter();
        Ok(PendingGrant {
            warnings: (warnings.chain(announce(guards.secrets(new), new))).collect(),
            mask_watcher: self,
            state,
            guards,
            git: git.flatten(),
        })
    }
}

impl PendingGrant<'_> {
    /// The covers of `new` beside the `others`, with paths relative to it.
    pub(crate) fn steps(&self, new: &Granted, others: &[Granted]) -> Result<Vec<Step>> {
        self.guards.steps_for(new, others)
    }

    /// `new` has been mounted at `place`, with its steps.
    pub(crate) fn commit(
        mut self,
        init: &Init,
        new: &Granted,
        place: PathBuf,
        id: u64,
    ) -> Result<()> {
        let (mask_watcher, state) = (self.mask_watcher, &mut *self.state);
        let mut mounts = lock(&mask_watcher.mounts);
        let grants = [mounts.grants(), vec![new.clone()]].concat();
        let new = &grants[grants.len() - 1..];
        let hosts = (state.authors).add_grants(&self.guards, &grants, new, &state.finder);
        state.checkouts.add_grants(&hosts, &grants, new);
        state.has_git_settings |= self.git.is_some();
        let mut is_carried = true;
        for (name, text) in self.git.iter().flat_map(|it| &it.files) {
            is_carried &= mask_watcher.end_on_error(init, mounts.add_git_file(init, name, text))?;
        }
        if !is_carried && state.finder.has_ignore_file {
            lock(&mask_watcher.notes).push(format!(
                "git inside lacks your settings, as ~/{} in the sandbox can't be written",
                portable::FOLDER
            ));
        }
        mask_watcher.is_needed.store(true, SeqCst);
        let mounted = MountedGrant::new(&new[0], Some(place), Some(id));
        let added = mounts.add(init, mounted, hosts);
        drop(mounts);
        mask_watcher.end_on_error(init, added.and_then(|()| mask_watcher.start_thread()))
    }
}
