//! `--max-connections`, `--max-requests` and `--max-net-bytes`. An error is the line that the user
//! reads.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use launch::spec::{ByteSize, Rate};

#[derive(Default)]
pub(super) struct Budget {
    pub(super) connections: Allowance,
    pub(super) requests: Allowance,
    pub(super) bytes: Option<ByteSize>,
    carried: u64,
}

#[derive(Default)]
pub(super) struct Allowance {
    pub(super) rate: Option<Rate>,
    taken: u64,
    /// When each one of the last period was taken.
    recent: VecDeque<Instant>,
}

/// An allowance that has none left, and when it will have again.
pub(super) struct Spent(pub(super) Rate, pub(super) Option<Duration>);

impl Allowance {
    pub(super) fn check(&mut self, now: Instant) -> Result<(), Spent> {
        let Some(rate) = self.rate else {
            return Ok(());
        };
        if let Some(period) = rate.period {
            let old = self.recent.partition_point(|&at| now - at >= period.0);
            self.recent.drain(..old);
            self.taken = self.recent.len() as u64;
        }
        let oldest = rate.period.zip(self.recent.front());
        match self.taken < rate.count {
            true => Ok(()),
            false => Err(Spent(rate, oldest.map(|(it, at)| it.0 - (now - *at)))),
        }
    }

    pub(super) fn take(&mut self, now: Instant) -> Result<(), Spent> {
        self.check(now)?;
        self.taken += 1;
        let period = self.rate.and_then(|rate| rate.period);
        self.recent.extend(period.map(|_| now));
        Ok(())
    }
}

fn no_connection(Spent(rate, _): Spent) -> String {
    format!("the connection limit refused a new connection (--max-connections {rate})")
}

impl Budget {
    pub(super) fn open_connection(&mut self, now: Instant) -> Result<(), String> {
        self.check_connection(now)?;
        self.connections.take(now).map_err(no_connection)
    }

    pub(super) fn check_connection(&mut self, now: Instant) -> Result<(), String> {
        // There must be room for at least a byte.
        self.check_bytes(self.carried.saturating_add(1))?;
        self.connections.check(now).map_err(no_connection)
    }

    /// Is asked before the bytes are passed on, so that none goes beyond the budget.
    pub(super) fn carry(&mut self, bytes: usize) -> Result<(), String> {
        self.carried = self.carried.saturating_add(bytes as u64);
        self.check_bytes(self.carried)
    }

    fn check_bytes(&self, total: u64) -> Result<(), String> {
        match self.bytes {
            Some(limit) if total > limit.0 => Err(format!(
                "the traffic limit cut the network off (--max-net-bytes {limit})"
            )),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn opened(rate: &str, seconds: [u64; 5]) -> [bool; 5] {
        let mut budget = Budget::default();
        budget.connections.rate = rate.parse().ok();
        let start = Instant::now();
        seconds.map(|at| (budget.open_connection(start + Duration::from_secs(at))).is_ok())
    }

    #[test]
    fn a_rate_recovers_and_a_total_does_not() {
        let times = [0, 5, 9, 10, 11];
        assert_eq!(opened("2/10s", times), [true, true, false, true, false]);
        assert_eq!(opened("2", times), [true, true, false, false, false]);
    }

    #[test]
    fn spent_traffic_refuses_bytes_and_connections() {
        let mut budget = Budget {
            bytes: Some(ByteSize(10)),
            ..Budget::default()
        };
        assert!(budget.open_connection(Instant::now()).is_ok());
        assert!(budget.carry(10).is_ok());
        assert!(budget.open_connection(Instant::now()).is_err());
        assert!(budget.carry(1).is_err());
    }
}
