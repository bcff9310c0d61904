//! Nothing allocates between clone and exec: another thread may hold the allocator's lock there.
//! This program's allocator aborts in any process but the first, which fails that launch.
#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    os::unix::process::{CommandExt, ExitStatusExt},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use hutchbox::{Command, ErrorKind, Status};

struct Trap;

static OWN_PID: AtomicU32 = AtomicU32::new(0);

fn spring_in_a_child() {
    let pid = std::process::id();
    if OWN_PID
        .compare_exchange(0, pid, Relaxed, Relaxed)
        .is_err_and(|own| own != pid)
    {
        std::process::abort();
    }
}

// SAFETY: every request goes to the system allocator unchanged.
unsafe impl GlobalAlloc for Trap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        spring_in_a_child();
        // SAFETY: the caller keeps the trait's contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        spring_in_a_child();
        // SAFETY: the caller keeps the trait's contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Trap = Trap;

#[test]
fn the_trap_springs_on_an_allocation_after_fork() {
    let mut command = std::process::Command::new("/bin/true");
    let allocate = || {
        std::hint::black_box(Box::new(1));
        Ok(())
    };
    // SAFETY: the trap aborts before the allocator's lock is touched.
    unsafe { command.pre_exec(allocate) };
    assert_eq!(command.status().unwrap().signal(), Some(libc::SIGABRT));
}

#[test]
fn a_launch_with_every_kind_of_step_does_not_allocate() {
    let folder = tempfile::tempdir_in("/var/tmp").unwrap();
    let output = Command::new("/bin/sh")
        .args(["-c", "touch /data/out left-behind; exit 7"])
        .rw_at(folder.path(), "/data")
        .ro_at("/etc/passwd", "/tmp/deep/file")
        .output()
        .unwrap();
    // Only an init that lived to its end knows the exit code.
    assert_eq!(output.status.exit_code, Some(7), "{output:?}");
    assert!(folder.path().join("out").exists());
}

#[test]
fn failures_and_kills_do_not_allocate() {
    let missing = Command::new("/no/such/program").status().unwrap_err();
    assert_eq!(missing.kind(), ErrorKind::NotFound);

    let bad_step = Command::new("/bin/true")
        .ro_at("/etc/passwd", "/usr/no-such-file")
        .status();
    assert!(
        bad_step
            .unwrap_err()
            .to_string()
            .contains("/usr/no-such-file")
    );

    let mut sleeper = Command::new("/bin/sleep");
    let ended = sleeper
        .arg("100")
        .timeout(Duration::from_millis(50))
        .status()
        .unwrap();
    assert_eq!(ended.status, Status::Timeout);
}
