//! Bounds the records that the workload can cause, and counts those that are left out. Each kind
//! has an allowance of its own, so a flood of one can't hide another.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use crate::events::Event;

/// A record uses up at least this much, which makes an allowance a bound on both rate and size.
const UNIT: usize = 1024;
/// After this many units of one kind, its allowance only comes back at a trickle.
const PLENTY: f64 = 500_000.0;
const TRICKLE: f64 = 10.0;
/// How often a flood's count is written down. SIGKILL can lose no more of it than that.
const COUNT_EVERY: Duration = Duration::from_secs(1);

/// A kind of record that comes from inside.
#[derive(Clone, Copy)]
pub(super) struct FloodKind {
    name: &'static str,
    burst: u32,
    per_second: u32,
}

impl FloodKind {
    pub(super) fn of(event: &Event) -> Option<Self> {
        let is_from_inside = |input: &serde_json::Value| {
            matches!(
                input["action"].as_str(),
                Some("read_file" | "connect" | "http_request")
            )
        };
        let (name, burst, per_second) = match event {
            Event::Open { .. } => ("open", 100_000, 5000),
            Event::FileChange { .. } => ("file_change", 100_000, 5000),
            Event::Exec { .. } => ("exec", 20_000, 1000),
            // A connection that goes ahead is always recorded. The supervisor slows a flood of
            // those.
            Event::Connection(it) if it.number.is_none() => ("connection", 10_000, 500),
            Event::HttpRequest(it) if it.refused.is_some() => ("http_request", 10_000, 500),
            Event::DeniedSyscall { .. } => ("denied_syscall", 1000, 100),
            Event::Decision(it) if is_from_inside(&it.input) => ("decision", 50_000, 2000),
            Event::Approval(it)
                if it.by.is_none() || (it.repeated && is_from_inside(&it.input)) =>
            {
                ("approval", 1000, 100)
            }
            _ => return None,
        };
        Some(Self {
            name,
            burst,
            per_second,
        })
    }
}

struct Allowance {
    left: f64,
    used: f64,
    filled_at: Instant,
    dropped: u64,
    counted_at: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Floods(BTreeMap<&'static str, Allowance>);

impl Floods {
    /// Whether a record may be written. If not, it is counted.
    pub(super) fn admit(&mut self, kind: FloodKind, bytes: usize, now: Instant) -> bool {
        let it = self.0.entry(kind.name).or_insert(Allowance {
            left: kind.burst.into(),
            used: 0.0,
            filled_at: now,
            dropped: 0,
            counted_at: None,
        });
        let rate = match it.used < PLENTY {
            true => kind.per_second.into(),
            false => TRICKLE,
        };
        let earned = rate * now.duration_since(it.filled_at).as_secs_f64();
        (it.left, it.filled_at) = ((it.left + earned).min(kind.burst.into()), now);
        let cost = bytes.div_ceil(UNIT) as f64;
        if it.left < cost {
            it.dropped += 1;
            return false;
        }
        it.left -= cost;
        it.used += cost;
        true
    }

    /// The counts that are due, or `all` of them.
    pub(super) fn take_counts(&mut self, all: bool, now: Instant) -> Vec<Event> {
        let is_due = |it: &Allowance| it.counted_at.is_none_or(|at| now - at >= COUNT_EVERY);
        (self.0.iter_mut())
            .filter(|(_, it)| it.dropped > 0 && (all || is_due(it)))
            .map(|(&name, it)| {
                it.counted_at = Some(now);
                Event::Dropped {
                    kind: name.into(),
                    count: std::mem::take(&mut it.dropped),
                }
            })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KIND: FloodKind = FloodKind {
        name: "open",
        burst: 100_000,
        per_second: 5000,
    };

    fn admitted(floods: &mut Floods, bytes: usize, now: Instant) -> usize {
        (0..).take_while(|_| floods.admit(KIND, bytes, now)).count()
    }

    #[test]
    fn large_records_use_up_more() {
        let now = Instant::now();
        assert_eq!(admitted(&mut Floods::default(), 300, now), 100_000);
        assert_eq!(admitted(&mut Floods::default(), 4096, now), 25_000);
    }

    #[test]
    fn an_endless_flood_slows_to_a_trickle() {
        let (mut floods, start) = (Floods::default(), Instant::now());
        let each_second: Vec<_> = (0..100)
            .map(|second| admitted(&mut floods, 300, start + Duration::from_secs(second)))
            .collect();
        assert_eq!([each_second[1], each_second[99]], [5000, 10]);
    }
}
