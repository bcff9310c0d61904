//! Helps language runtimes to size their heaps and thread pools from the sandbox's limits.
//! It only advises: the limits hold, whatever a runtime makes of this.

use std::{ffi::OsString, num::NonZero, path::Path, thread};

use super::{Environment, View};
use crate::{
    plain_file,
    spec::{Layer, Spec},
    words::holds,
};

/// A pool leaves room for the runtime's other threads, and for a second pool.
const TASKS_PER_WORKER: u64 = 4;

/// Words that give away a command line that starts Java.
const JAVA_WORDS: [&str; 7] = ["java", "jshell", "mvn", "gradle", "kotlin", "scala", "sbt"];

/// Go before 1.25 reads no cgroup, and neither do OpenMP, OpenBLAS and MKL.
pub(super) fn advise(environment: &mut Environment, spec: &Spec) {
    let mut suggest = |name, value: u64| {
        if environment.get(name).is_none() {
            environment.set(name, value.to_string());
        }
    };
    if let Some(bytes) = spec.memory.and_then(|limit| limit.0) {
        // The collector's target leaves out the program's code and the kernel's share.
        suggest("GOMEMLIMIT", bytes.0 / 10 * 9);
    }
    let by_quota = (spec.cpus.and_then(|limit| limit.0)).map(|cores| cores.0.ceil() as u64);
    let by_tasks = (spec.pids.and_then(|limit| limit.0)).map(|tasks| tasks.0 / TASKS_PER_WORKER);
    if let Some(workers) = by_quota.into_iter().chain(by_tasks).min() {
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        for name in ["GOMAXPROCS", "OMP_NUM_THREADS"] {
            suggest(name, workers.clamp(1, cores as u64));
        }
    }
}

/// Whether to pay for the extra mounts without which Java ignores cgroup v1.
pub(super) fn caters_for_java(spec: &Spec, argv: &[OsString]) -> bool {
    let names_java = |text: &str| JAVA_WORDS.iter().any(|word| text.contains(word));
    spec.memory.is_some()
        || spec.cpus.is_some()
        || argv.iter().filter_map(|text| text.to_str()).any(names_java)
}

/// After a failure. LeakSanitizer traces its own threads at exit, and blames a debugger if it can't.
pub(crate) fn sanitizer_hint(
    spec: &Spec,
    argv: &[OsString],
    view: &View,
    cwd: &Path,
) -> Option<String> {
    /// A program's imports come near its start.
    const START: u64 = 256 << 10;
    const MOST_WORDS: usize = 64;
    let is_denied = |profile: &Path| profile == "default" || profile == "strict";
    if !spec.uses(Layer::Seccomp) || !spec.seccomp.as_deref().is_none_or(is_denied) {
        return None;
    }
    let is_sanitized = |word: &str| {
        let program = view
            .on_host(&cwd.join(word))
            .filter(|_| !word.contains(".."));
        let start = program.and_then(|it| plain_file::read_start(&it, START).ok());
        start.is_some_and(|it| {
            it.starts_with(b"\x7fELF") && (holds(&it, "__asan_init") || holds(&it, "__lsan_init"))
        })
    };
    let asks = |word: &str| {
        word.contains("sanitize") && (word.contains("=address") || word.contains("=leak"))
    };
    let words = argv.iter().flat_map(|it| it.to_str());
    let mut words = words
        .flat_map(|it| it.split([' ', '\n', ';', '&', '|']))
        .take(MOST_WORDS);
    words.any(|word| asks(word) || is_sanitized(word)).then(|| {
        "a sanitizer's leak check needs ptrace, which is denied; add --seccomp debug".into()
    })
}
