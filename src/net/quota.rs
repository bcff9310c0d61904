//! A cap on how many of something exist at once.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub(super) struct Quota(AtomicUsize);

/// Is given back when it is dropped.
pub(super) struct QuotaShare(&'static Quota);

impl Quota {
    pub(super) const fn new(count: usize) -> Self {
        Self(AtomicUsize::new(count))
    }

    pub(super) fn take(&'static self) -> Option<QuotaShare> {
        let taken = self
            .0
            .try_update(Relaxed, Relaxed, |free| free.checked_sub(1));
        taken.ok().map(|_| QuotaShare(self))
    }
}

impl Drop for QuotaShare {
    fn drop(&mut self) {
        self.0.0.fetch_add(1, Relaxed);
    }
}
