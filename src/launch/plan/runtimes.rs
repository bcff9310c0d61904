//! Helps language runtimes to size their heaps and thread pools from the sandbox's limits.
//! It only advises: the limits hold, whatever a runtime makes of this.

use std::ffi::OsString;

use isolate::sys::cores::Cores;

use super::{
    Environment,
    limits::{MAX_PIDS, VM_OVERHEAD},
};
use crate::spec::Spec;

/// A pool leaves room for the runtime's other threads, and for a second pool.
const TASKS_PER_WORKER: u64 = 4;

/// Words that give away a command line that starts Java.
const JAVA_WORDS: [&str; 7] = ["java", "jshell", "mvn", "gradle", "kotlin", "scala", "sbt"];

/// Go before 1.25 reads no cgroup, and neither do OpenMP, OpenBLAS and MKL.
pub fn advise(environment: &mut Environment, spec: &Spec) {
    // Codex can't resume without its index, whose shared map a guest's home does not allow.
    if spec.vm && spec.home.is_some() && environment.get("CODEX_SQLITE_HOME").is_none() {
        environment.set("CODEX_SQLITE_HOME", "/tmp");
    }
    let mut suggest = |name, value: u64| {
        if environment.get(name).is_none() {
            environment.set(name, value.to_string());
        }
    };
    if let Some(bytes) = spec.memory.and_then(|limit| limit.0) {
        let bytes = bytes.0.saturating_sub(VM_OVERHEAD * u64::from(spec.vm));
        // The collector's target leaves out the program's code and the kernel's share.
        suggest("GOMEMLIMIT", bytes / 10 * 9);
    }
    let by_quota = (spec.cpus.and_then(|limit| limit.0)).map(|cores| cores.0.ceil() as u64);
    let tasks = (spec.pids.and_then(|limit| limit.0)).filter(|tasks| tasks.0 < MAX_PIDS);
    let by_tasks = tasks.map(|tasks| tasks.0 / TASKS_PER_WORKER);
    if let Some(workers) = by_quota.into_iter().chain(by_tasks).min() {
        let cores = Cores::allowed().map_or(usize::MAX, |it| it.count().max(1));
        for name in ["GOMAXPROCS", "OMP_NUM_THREADS"] {
            suggest(name, workers.clamp(1, cores as u64));
        }
    }
}

/// Whether to pay for the extra mounts without which Java ignores cgroup v1.
pub(crate) fn caters_for_java(spec: &Spec, argv: &[OsString]) -> bool {
    let names_java = |text: &str| JAVA_WORDS.iter().any(|word| text.contains(word));
    spec.memory.is_some()
        || spec.cpus.is_some()
        || argv.iter().filter_map(|text| text.to_str()).any(names_java)
}
