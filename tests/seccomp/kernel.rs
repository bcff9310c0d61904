//! The running kernel accepts the filters and acts on them. A filter binds only the thread that
//! installs it, so the same action in another thread is the control.

use std::{
    fs::{self, Permissions},
    io,
    net::UdpSocket,
    os::unix::{
        fs::PermissionsExt,
        net::{UnixDatagram, UnixStream},
    },
    process::Command,
    thread,
};

use launch::seccomp::{Filter, SHIPPED};

/// The errno that `action` fails with under `filter`, if it fails.
fn errno_under<T>(filter: &Filter, action: impl FnOnce() -> io::Result<T> + Send) -> Option<i32> {
    thread::scope(|scope| {
        let confined = scope.spawn(|| {
            seccompiler::apply_filter(filter.program()).unwrap();
            action().err().map(|error| error.raw_os_error().unwrap())
        });
        confined.join().unwrap()
    })
}

#[test]
fn the_kernel_refuses_a_setuid_bit() {
    let file = tempfile::tempfile().unwrap();
    let chmod = |mode| file.set_permissions(Permissions::from_mode(mode));
    for filter in SHIPPED.map(|name| Filter::shipped(name).unwrap()) {
        assert_eq!(errno_under(&filter, || chmod(0o600)), None);
        assert_eq!(errno_under(&filter, || chmod(0o4600)), Some(libc::EPERM));
    }
    chmod(0o4600).unwrap();
}

#[test]
fn strict_starts_threads_but_no_processes_or_sockets() {
    let [default, strict] = ["default", "strict"].map(|name| Filter::shipped(name).unwrap());
    let process = || {
        Command::new("true")
            .status()
            .map(|status| assert!(status.success()))
    };
    assert_eq!(errno_under(&default, process), None);
    assert_eq!(errno_under(&strict, process), Some(libc::EPERM));
    assert_eq!(errno_under(&default, UnixDatagram::unbound), None);
    assert_eq!(
        errno_under(&strict, UnixDatagram::unbound),
        Some(libc::EACCES)
    );
    assert_eq!(errno_under(&strict, UnixStream::pair), None);
    let thread = || {
        thread::Builder::new()
            .spawn(|| ())
            .map(|thread| thread.join().unwrap())
    };
    assert_eq!(errno_under(&strict, thread), None);
}

#[test]
fn the_kernel_runs_a_long_profile_from_a_file() {
    let rules = Vec::from_iter((0o1000..0o2000).map(|mode| {
        serde_json::json!({"syscall": "fchmod", "args": [{"index": 1, "type": "dword", "op": "eq", "val": mode}]})
    }));
    let group = serde_json::json!({"reason": "No sticky bit.", "action": {"errno": "EROFS"}, "rules": rules});
    let profile = serde_json::json!({"version": 1, "extends": "default", "groups": [group]});
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, profile.to_string()).unwrap();
    let filter = Filter::from_file(file.path()).unwrap();
    for (mode, errno) in [
        (0o1000, Some(libc::EROFS)),
        (0o1777, Some(libc::EROFS)),
        (0o600, None),
        (0o2600, Some(libc::EPERM)),
    ] {
        let chmod = || file.as_file().set_permissions(Permissions::from_mode(mode));
        assert_eq!(errno_under(&filter, chmod), errno, "mode {mode:o}");
    }
}

#[test]
fn the_example_in_the_manual_installs() {
    let manual = include_str!("../../docs/reference/seccomp.md");
    let (_, example) = manual.split_once("```json").unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, example.split_once("```").unwrap().0).unwrap();
    let filter = Filter::from_file(file.path()).unwrap();
    let bind = |address| errno_under(&filter, move || UdpSocket::bind(address));
    assert_eq!(bind("127.0.0.1:0"), None);
    assert_eq!(bind("[::1]:0"), Some(libc::EAFNOSUPPORT));
}
