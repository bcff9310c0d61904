//! Runs real processes in real cgroups. Every workload is bounded by itself.

use std::{
    fs,
    io::{self, Write},
    path::Path,
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicU32, Ordering},
    time::{Instant, SystemTime},
};

use nix::poll::{PollFd, PollTimeout, poll};

use super::*;
use crate::error::ErrorKind;

const MIB: u64 = 1 << 20;
const USUAL: Limits = Limits {
    memory: Some(32 * MIB),
    pids: Some(15),
    disk: None,
    cpus: None,
    cpu_time: None,
    timeout: None,
    max_output: None,
};

fn fresh_id() -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos();
    format!("test{now:x}-{}", COUNT.fetch_add(1, Ordering::Relaxed))
}

/// `None` means that the test can't run on this host.
fn create(limits: Limits) -> Option<Cgroup> {
    match Cgroup::create(&fresh_id(), &limits) {
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            let in_ci = std::env::var("CI").is_ok_and(|value| value == "true");
            assert!(!in_ci, "this test needs a cgroup: {error}");
            // Not `eprintln!`, whose output the harness hides.
            writeln!(io::stderr(), "skipped, as it needs a cgroup: {error}").unwrap();
            None
        }
        made => Some(made.unwrap()),
    }
}

/// Starts a shell that enters the cgroup and then runs `script`.
fn start(cgroup: &Cgroup, script: &str) -> Child {
    let mut command = Command::new("/bin/sh");
    command.args([
        "-c",
        &format!("for f; do echo 0 >$f || exit 99; done; {script}"),
        "sh",
    ]);
    let files = cgroup.files();
    let v2 = files
        .folder
        .map(|it| format!("{}/cgroup.procs", path_of(it)));
    let entrances = Vec::from_iter(files.entrances.into_iter().map(path_of).chain(v2));
    command
        .args(entrances)
        .stderr(Stdio::null())
        .spawn()
        .unwrap()
}

fn path_of(handle: BorrowedFd) -> String {
    use std::os::fd::AsRawFd;
    format!("/proc/{}/fd/{}", std::process::id(), handle.as_raw_fd())
}

fn succeeds(cgroup: &Cgroup, script: &str) -> bool {
    start(cgroup, script).wait().unwrap().success()
}

fn fill(mebibytes: u32) -> String {
    format!("exec dd if=/dev/zero of=/dev/null count=1 bs={mebibytes}M")
}

fn watch_is_ready(cgroup: &Cgroup, millis: u16) -> bool {
    let (handle, flags) = cgroup.oom_watch().unwrap();
    poll(&mut [PollFd::new(handle, flags)], PollTimeout::from(millis)).unwrap() > 0
}

fn paths(cgroup: &Cgroup) -> Vec<PathBuf> {
    let mut paths: Vec<_> = cgroup.folders().into_iter().map(|(_, path)| path).collect();
    paths.dedup();
    assert!(!paths.is_empty());
    paths
}

#[test]
fn memory_within_the_limit_is_granted_and_measured() {
    let Some(cgroup) = create(USUAL) else { return };
    assert!(!watch_is_ready(&cgroup, 0));
    assert!(succeeds(&cgroup, &fill(8)));
    assert_eq!(cgroup.oom_kills(), Ok(0));
    assert!((8 * MIB..=32 * MIB).contains(&cgroup.peak_memory().unwrap()));
}

#[test]
fn a_memory_hog_is_killed_and_the_watch_tells() {
    let Some(cgroup) = create(USUAL) else { return };
    let mut hog = start(&cgroup, &fill(96));
    loop {
        assert!(watch_is_ready(&cgroup, 60_000), "the kill was missed");
        if cgroup.oom_kills().unwrap() > 0 {
            break;
        }
    }
    assert!(!hog.wait().unwrap().success());
    let began = Instant::now();
    while watch_is_ready(&cgroup, 100) {
        assert!(cgroup.oom_kills().unwrap() > 0);
        assert!(began.elapsed().as_secs() < 60, "the watch never re-arms");
    }
}

#[test]
fn forks_beyond_the_limit_are_refused_and_counted() {
    for (pids, allowed) in [(0, false), (1, true), (u64::MAX, true)] {
        let pids = Some(pids);
        let Some(cgroup) = create(Limits {
            pids,
            ..Limits::default()
        }) else {
            return;
        };
        assert_eq!(succeeds(&cgroup, "/bin/true && exit 0"), allowed);
        assert_eq!(cgroup.refused_forks() == 0, allowed);
        assert!(cgroup.oom_watch().is_none());
    }
}

#[test]
fn a_busy_loop_is_throttled_and_its_time_counted() {
    let limits = Limits {
        cpus: Some(0.05),
        cpu_time: Some(Duration::MAX),
        ..USUAL
    };
    let Some(cgroup) = create(limits) else { return };
    let script = "i=0; while [ $i -lt 10000000 ]; do i=$((i+1)); done";
    let mut busy = start(&cgroup, script);
    let stat = cgroup.folder("cpu").unwrap().path().join("cpu.stat");
    let throttled = || counter(&read_text(&stat).unwrap(), "nr_throttled").unwrap();
    while throttled() < 3 && busy.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_millis(20));
    }
    busy.kill().unwrap();
    busy.wait().unwrap();
    assert!(throttled() >= 3);
    assert!(cgroup.cpu_time().unwrap() >= Duration::from_millis(5));
}

#[test]
fn a_share_too_small_to_enforce_is_refused() {
    for cpus in [0.001, 0.0, -1.0, f64::NAN].map(Some) {
        let refusal = Cgroup::create(&fresh_id(), &Limits { cpus, ..USUAL }).err();
        assert_eq!(refusal.unwrap().kind(), ErrorKind::InvalidInput);
    }
}

#[test]
fn nothing_remains_after_a_drop() {
    let Some(cgroup) = create(USUAL) else { return };
    assert!(succeeds(&cgroup, "true"));
    let paths = paths(&cgroup);
    assert!(paths.iter().all(|path| path.exists()));
    drop(cgroup);
    assert!(!paths.iter().any(|path| path.exists()));
}

#[test]
fn the_next_launch_clears_stale_cgroups_and_no_others() {
    let Some(live) = create(USUAL) else { return };
    let beside = |name: String| -> Vec<_> {
        let made = paths(&live)
            .into_iter()
            .map(|path| path.with_file_name(&name));
        made.inspect(|path| fs::create_dir(path).unwrap()).collect()
    };
    let foreign = beside(format!("hutch-{}", fresh_id()));
    let stale: Vec<_> = (0..100)
        .flat_map(|_| beside(format!("hutch-{}.sandbox", fresh_id())))
        .collect();
    drop(create(USUAL));
    for path in foreign {
        fs::remove_dir(path).unwrap();
    }
    assert!(!stale.iter().any(|path| path.exists()));
    assert!(paths(&live).iter().all(|path| path.exists()));
}

#[test]
fn concurrent_launches_leave_each_other_alone() {
    let Some(_first) = create(USUAL) else { return };
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                for _ in 0..25 {
                    let cgroup = Cgroup::create(&fresh_id(), &USUAL).unwrap();
                    std::thread::yield_now();
                    assert!(paths(&cgroup).iter().all(|path| path.exists()));
                }
            });
        }
    });
}

#[test]
#[ignore = "tests/guest/cgroups runs it, and says where the cgroup belongs"]
fn the_cgroup_goes_where_the_manual_says() {
    let expected = std::env::var("EXPECTED_PARENT").unwrap();
    let made = Cgroup::create(&fresh_id(), &USUAL);
    match expected.strip_prefix("refused: ") {
        Some(reason) => {
            let refusal = made.err().unwrap();
            assert_eq!(refusal.kind(), ErrorKind::Unsupported);
            assert!(refusal.to_string().contains(reason), "{refusal}");
        }
        None => {
            let cgroup = made.unwrap();
            assert_eq!(cgroup.version(), "v2");
            assert_eq!(paths(&cgroup)[0].parent(), Some(Path::new(&expected)));
        }
    }
}

#[test]
#[ignore = "reloads systemd, so only tests/guest/cgroups runs it"]
fn limits_outlast_a_reload_of_systemd() {
    let cgroup = create(Limits {
        cpus: Some(0.5),
        ..USUAL
    })
    .unwrap();
    let mut waiting = start(&cgroup, "exec sleep 200");
    let manager = if nix::unistd::geteuid().is_root() {
        "--system"
    } else {
        "--user"
    };
    // Starting a unit afterwards makes systemd look over its controllers again.
    let script =
        format!("systemctl {manager} daemon-reload && systemd-run {manager} -q --scope true");
    let reloaded = Command::new("sh").args(["-c", &script]).status();
    let limit = |file| read_text(paths(&cgroup)[0].join(file)).unwrap_or_default();
    let limits = ["cpu.max", "memory.max", "pids.max"].map(limit);
    waiting.kill().unwrap();
    waiting.wait().unwrap();
    assert!(reloaded.unwrap().success());
    assert_eq!(limits, ["50000 100000\n", "33554432\n", "16\n"]);
}

#[test]
fn an_ancestors_shortage_is_not_taken_for_a_kill() {
    let Some(above) = create(USUAL) else { return };
    if above.version == Version::V2 {
        // v2 has no alarm that an ancestor could raise.
        return assert!(!watch_is_ready(&above, 0));
    }
    let parent = hierarchy::Node::open(above.folder("memory").unwrap().path().into()).unwrap();
    let idle = Folder::create(parent, &fresh_id()).unwrap();
    let watch = OomWatch::new(&idle, Version::V1).unwrap();
    let ready = || {
        let (handle, flags) = watch.readiness();
        poll(&mut [PollFd::new(handle, flags)], PollTimeout::ZERO).unwrap() > 0
    };
    assert!(!succeeds(&above, &fill(96)));
    assert!(ready());
    while ready() {
        assert_eq!(watch.kills(), Ok(0));
    }
}
