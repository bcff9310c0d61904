//! Limits and measures one job: what it adds to a sandbox that may have prepared for it and waited.

use std::{
    fs::File,
    io::Write,
    os::unix::fs::FileExt,
    time::{Duration, Instant},
};

use launch::{
    Error, Result, kernel_file, lock, milliseconds,
    spec::{ByteSize, Limit, Span, Spec},
};
use serde::{Deserialize, Serialize};

use super::Live;

const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
/// A pause lasts at least this many times as long as the look before it.
const REST: u32 = 30;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct JobLimits {
    memory: Option<Limit<ByteSize>>,
    cpu_time: Option<Limit<Span>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Usage {
    cpu_ms: f64,
    /// `None` in a microVM, as the host sees only what the guest has ever touched.
    peak_memory_bytes: Option<u64>,
    /// How many processes were killed for lack of memory. They need not be the job's.
    memory_kills: u64,
}

/// The kernel's figures for single processes, which catch what falls between two looks.
pub(super) struct ProcessPeaks {
    since: Instant,
    /// The peak of the largest process that was running then.
    before: u64,
    added: u64,
}

/// Dropping it gives the sandbox its own limits back.
pub(crate) struct Meter<'a> {
    live: &'a Live,
    /// The use at the job's start.
    cpu_time: Duration,
    memory: u64,
    memory_kills: u64,
    /// The cgroup's peak, which is the job's once it is at least this figure.
    counter: Option<(File, u64)>,
    most_seen: u64,
    look_at: Instant,
    /// The sandbox's own limits, where the job's have replaced them.
    own_memory: Option<Option<u64>>,
    own_cpu_end: Option<Option<Duration>>,
}

fn too_much(name: &str, asked: impl ToString, most: impl ToString) -> Error {
    let (asked, most) = (asked.to_string(), most.to_string());
    Error::invalid(format!(
        "the job's {name} of {asked} is more than its sandbox's {most}; lower it, or raise that"
    ))
}

impl<'a> Meter<'a> {
    pub(crate) fn start(live: &'a Live, asked: JobLimits) -> Result<Self> {
        let own = *live.init().limits();
        let memory = asked.memory.and_then(|it| it.0);
        let cpu_time = asked.cpu_time.and_then(|it| it.0);
        if let Some((asked, most)) = memory.zip(own.memory).filter(|(it, most)| it.0 > *most) {
            return Err(too_much("memory", asked, ByteSize(most)));
        }
        if let Some((asked, most)) = cpu_time.zip(own.cpu_time).filter(|(it, most)| it.0 > *most) {
            return Err(too_much("cpu_time", asked, Span(most)));
        }
        let mut peaks = lock(&live.process_peaks);
        if peaks.is_some() {
            return Err(Error::invalid("another job is being measured; wait for it"));
        }
        let counter = open_counter(live);
        let is_exact = matches!(counter, Some((_, 0)));
        *peaks = Some(ProcessPeaks {
            since: Instant::now(),
            before: if is_exact { 0 } else { reset_peaks(live) },
            added: 0,
        });
        drop(peaks);
        let (mut spec, own_cpu_end) = (Spec::default(), live.clocks.ends().cpu_time);
        let meter = Self {
            live,
            memory: live.memory(),
            memory_kills: live.oom_kills(),
            cpu_time: live.cpu_time(),
            counter,
            most_seen: 0,
            look_at: Instant::now() + SHORTEST_PAUSE,
            own_memory: memory.map(|_| own.memory),
            own_cpu_end: cpu_time.map(|_| own_cpu_end),
        };
        let most = own.memory.unwrap_or(u64::MAX);
        let whole = |job: ByteSize| meter.memory.saturating_add(job.0).min(most);
        spec.memory = memory.map(|job| Limit(Some(ByteSize(whole(job)))));
        spec.cpu_time = cpu_time.map(|time| Limit(Some(time)));
        meter.change_limits(&spec).map(|()| meter)
    }

    fn change_limits(&self, spec: &Spec) -> Result<()> {
        match spec.memory.is_some() || spec.cpu_time.is_some() {
            true => self.live.change_limits(spec),
            false => Ok(()),
        }
    }

    /// When to `look` next. `None` if the cgroup counts all.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        (!matches!(self.counter, Some((_, 0)))).then_some(self.look_at)
    }

    pub(crate) fn look(&mut self) {
        let began = Instant::now();
        self.most_seen = self.most_seen.max(self.live.memory());
        // Without a cgroup, the sandbox's end takes with it the time that was not read before.
        self.live.cpu_time();
        self.look_at = Instant::now() + SHORTEST_PAUSE.max(began.elapsed() * REST);
    }

    pub(crate) fn finish(mut self) -> Usage {
        let counter = self.counter.as_ref();
        let counted = counter.and_then(|(file, least)| number_in(file).filter(|it| it >= least));
        let peak_memory_bytes = match counted {
            Some(peak) => peak.saturating_sub(self.memory),
            None => {
                self.look();
                let peaks = lock(&self.live.process_peaks);
                let added = peaks.as_ref().map_or(0, |it| it.added);
                added.max(self.most_seen.saturating_sub(self.memory))
            }
        };
        Usage {
            cpu_ms: milliseconds(self.live.cpu_time().saturating_sub(self.cpu_time)),
            peak_memory_bytes: (!self.live.has_vm()).then_some(peak_memory_bytes),
            memory_kills: self.live.oom_kills().saturating_sub(self.memory_kills),
        }
    }
}

impl Drop for Meter<'_> {
    fn drop(&mut self) {
        if self.live.clocks.verdict.get().is_none() {
            let left = |end: Duration| end.saturating_sub(self.live.cpu_time());
            let left = |end| Span(left(end).max(Duration::from_millis(1)));
            let spec = Spec {
                memory: self.own_memory.map(|own| Limit(own.map(ByteSize))),
                cpu_time: self.own_cpu_end.map(|end| Limit(end.map(left))),
                ..Spec::default()
            };
            // The job's then stay, and they are the lower ones.
            let _ = self.change_limits(&spec);
        }
        *lock(&self.live.process_peaks) = None;
    }
}

impl Live {
    /// Notes the peak of the largest process of a command that has ended.
    pub(super) fn note_peak(&self, started: Instant, bytes: u64) {
        if let Some(peaks) = &mut *lock(&self.process_peaks) {
            let before = if started < peaks.since {
                peaks.before
            } else {
                0
            };
            peaks.added = peaks.added.max(bytes.saturating_sub(before));
        }
    }
}

/// cgroup v2 can only reset its peak since Linux 6.12, and only for the descriptor that asks.
fn open_counter(live: &Live) -> Option<(File, u64)> {
    let folders = live.init().cgroup()?.folders();
    let path = folders
        .into_iter()
        .find_map(|(controller, folder)| match controller {
            "memory" => Some(folder.join("memory.max_usage_in_bytes")),
            "" => Some(folder.join("memory.peak")),
            _ => None,
        })?;
    if let Ok(mut file) = File::options().read(true).write(true).open(&path)
        && file.write_all(b"0").is_ok()
    {
        return Some((file, 0));
    }
    let file = File::open(path).ok()?;
    let earlier = number_in(&file)?;
    Some((file, earlier + 1))
}

fn number_in(file: &File) -> Option<u64> {
    let mut text = [0; 32];
    let length = file.read_at(&mut text, 0).ok()?;
    str::from_utf8(&text[..length]).ok()?.trim().parse().ok()
}

/// Lowers each process's peak to what it holds now, and returns the largest.
fn reset_peaks(live: &Live) -> u64 {
    let mut largest = 0;
    live.process.each_of_workload(|process| {
        // If this fails, the earlier peak is what gets subtracted.
        let _ = live.adjust(process, c"clear_refs", "5");
        let peak = kernel_file::field(process.folder().join("status"), "VmHWM:");
        let kilobytes = peak.and_then(|it| it.split_whitespace().next()?.parse::<u64>().ok());
        largest = largest.max(kilobytes.unwrap_or(0) << 10);
    });
    largest
}
