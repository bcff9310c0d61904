//! Records held calls in the audit log. A path is read from memory that the caller's other threads
//! can change before the kernel reads it, so only a denial is more than advisory.

mod files;
mod named;
mod programs;

use std::collections::HashMap;

use nix::{Result, errno::Errno};

pub(super) use self::programs::Launch;
use super::{
    Held,
    denials::{Denials, call_name},
    filter::Hold,
};
use crate::events::{Event, bus::EventBus};

/// With this many counts of denials, all start again.
const MAX_COUNTS: usize = 4096;

pub(super) struct Recorder {
    denials: Denials,
    records_files: bool,
    log: Log,
}

pub(super) struct Log {
    bus: EventBus,
    /// How often a thread was denied a call with an errno.
    counts: HashMap<(u32, i32, i32), u64>,
}

impl Recorder {
    pub(super) fn new(bus: EventBus, denials: Denials, holds: &[Hold]) -> Self {
        Self {
            denials,
            records_files: holds.contains(&Hold::Changes),
            log: Log::new(bus),
        }
    }

    /// The errno that the call must fail with, if any.
    pub(super) fn see(&mut self, held: &Held, launch: Option<&Launch>) -> Option<i32> {
        if let Some(errno) = self.denials.errno(&held.call.data) {
            self.log.count_denial(held, errno);
            return Some(errno);
        }
        Some(self.record_allowed(held, launch).err()? as i32)
    }

    fn record_allowed(&self, held: &Held, launch: Option<&Launch>) -> Result<()> {
        let events = match held.name {
            "execve" | "execveat" => vec![programs::event(held, launch)?],
            _ if self.records_files => files::events(held),
            _ => Vec::new(),
        };
        events
            .into_iter()
            .try_for_each(|it| self.log.record(held, it))
    }
}

impl Log {
    pub(super) fn new(bus: EventBus) -> Self {
        let counts = HashMap::new();
        Self { bus, counts }
    }

    pub(super) fn count_denial(&mut self, held: &Held, errno: i32) {
        let number = held.call.data.nr;
        if self.counts.len() >= MAX_COUNTS {
            self.counts.clear();
        }
        let count = self.counts.entry((held.call.pid, number, errno));
        let count = *count.and_modify(|count| *count += 1).or_insert(1);
        if count == 10u64.pow(count.ilog10()) {
            let event = Event::DeniedSyscall {
                pid: pid(held),
                syscall: call_name(number),
                errno: match Errno::from_raw(errno) {
                    Errno::UnknownErrno => errno.to_string(),
                    known => format!("{known:?}"),
                },
                count,
            };
            // The call is refused either way.
            let _ = self.record(held, event);
        }
    }

    fn record(&self, held: &Held, event: Event) -> Result<()> {
        held.confirm()?;
        self.bus.record(|| event).map_err(|_| Errno::EIO)
    }
}

/// 0 where `/proc` hides the caller.
fn pid(held: &Held) -> u32 {
    held.caller().inner_pid().unwrap_or(0)
}
