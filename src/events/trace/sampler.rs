//! The choice of whether a trace is recorded.

use crate::events::Context;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Sampler {
    pub(super) follows_parent: bool,
    /// The share of traces that is kept, from 0 to 1.
    pub(super) ratio: f64,
}

impl Sampler {
    pub(super) fn keeps(self, trace: [u8; 16], parent: Option<Context>) -> bool {
        match parent {
            Some(parent) if self.follows_parent => parent.is_sampled,
            // Only the low half of an id is sure to be random.
            _ => {
                let draw = u128::from_be_bytes(trace) as u64;
                self.ratio >= 1.0 || (draw as f64) < self.ratio * u64::MAX as f64
            }
        }
    }
}
