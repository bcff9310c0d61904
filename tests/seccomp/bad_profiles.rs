//! A faulty profile is refused with its file, the place and the fix.

use std::fs;

use launch::{Error, seccomp::Filter};

fn load(text: &str) -> Result<Filter, Error> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("mine.json");
    fs::write(&path, text).unwrap();
    Filter::from_file(&path)
}

#[track_caller]
fn assert_refused(text: &str, parts: &[&str]) {
    let error = load(text).unwrap_err();
    assert_eq!(error.exit_status(), 125);
    let message = error.to_string();
    for part in parts.iter().chain(&["mine.json: "]) {
        assert!(message.contains(part), "{part:?} is not in: {message}");
    }
    assert!(!message.contains(char::is_control), "{message:?}");
}

/// A profile with one group, whose `fields` are on line 2.
fn with_group(fields: &str) -> String {
    format!(
        "{{\"version\": 1, \"extends\": \"default\", \"groups\": [{{\"reason\": \"-\",\n{fields}\n}}]}}"
    )
}

fn with_args(args: &str) -> String {
    with_group(&format!(
        r#""action": "allow", "rules": [{{"syscall": "ioctl", "args": [{args}]}}]"#
    ))
}

#[test]
fn an_unknown_syscall_gets_its_place_and_a_close_match() {
    for (name, fix) in [
        ("opneat", "\"openat\"?"),
        ("SYS_ptrace", "\"ptrace\"?"),
        ("zzzzzzzz", "syscalls(2)"),
    ] {
        let text = with_group(&format!(
            "\"action\": \"allow\", \"syscalls\": [\"{name}\",\n\"read\"]"
        ));
        assert_refused(&text, &["line 2, column", name, fix]);
    }
}

#[test]
fn other_formats_and_versions_are_named() {
    assert_refused("", &["line 1", "plain JSON"]);
    assert_refused("{\n\"version\": 0x1}", &["line 2", "decimal"]);
    assert_refused(
        r#"{"defaultAction": "SCMP_ACT_ERRNO"}"#,
        &["no \"version\"", "\"extends\""],
    );
    assert_refused(r#"{"version": 2, "new": 1}"#, &["version 2", "upgrade"]);
    assert_refused(
        r#"{"version": 1, "extends": "x", "groups": []}"#,
        &["\"x\"", "default, strict, debug"],
    );
}

#[test]
fn a_faulty_group_is_refused() {
    for (fields, parts) in [
        (
            r#""action": "allow", "sycalls\u001b": []"#,
            ["line 2", "`syscalls`"],
        ),
        (r#""action": "deny""#, ["line 2", "`errno`"]),
        (r#""action": {"errno": "EPREM"}"#, ["line 2", "EPERM"]),
        (r#""action": {"errno": 0}"#, ["line 2", "1 to 4095"]),
        (
            r#""action": "allow", "action": "allow""#,
            ["line 2", "duplicate"],
        ),
        (r#""action": "allow""#, ["group 1", "no system call"]),
    ] {
        assert_refused(&with_group(fields), &parts);
    }
    let text = with_group(r#""action": "allow", "syscalls": ["read"]"#);
    assert_refused(
        &text.replace("\"-\"", "\" \""),
        &["group 1", "\"reason\" is empty"],
    );
}

#[test]
fn a_condition_that_would_mislead_is_refused() {
    let fine = r#"{"index": 1, "type": "dword", "op": "eq", "val": 1}"#;
    load(&with_args(fine)).unwrap();
    for (args, fix) in [
        ("", "leave it out"),
        (&[fine; 33].join(","), "1 to 32"),
        (
            r#"{"index": 6, "type": "dword", "op": "eq", "val": 1}"#,
            "0 to 5",
        ),
        (
            r#"{"index": 1, "type": "dword", "op": "eq", "val": 4294967296}"#,
            "qword",
        ),
        (
            r#"{"index": 1, "type": "dword", "op": {"masked_eq": 4294967296}, "val": 0}"#,
            "qword",
        ),
        (
            r#"{"index": 1, "type": "dword", "op": {"masked_eq": 1}, "val": 2}"#,
            "outside the mask",
        ),
    ] {
        assert_refused(&with_args(args), &["group 1: rule 1 (ioctl)", fix]);
    }
}

#[test]
fn a_denial_that_comes_too_late_is_refused() {
    let text = r#"{"version": 1, "extends": "default", "groups": [
        {"reason": "-", "action": "allow", "syscalls": ["bpf"]},
        {"reason": "-", "action": "kill_process", "syscalls": ["bpf"]}]}"#;
    assert_refused(text, &["group 2", "bpf never applies", "group 1"]);
}

#[test]
fn a_profile_must_let_the_command_start() {
    assert_refused(r#"{"version": 1, "groups": []}"#, &["allow execve"]);
    for name in ["execve", "exit_group"] {
        let text = with_group(&format!(
            r#""action": {{"errno": 1}}, "syscalls": ["{name}"]"#
        ));
        assert_refused(&text, &[&format!("allow {name}")]);
    }
}

#[test]
fn a_profile_too_long_for_the_kernel_is_refused() {
    let rules = Vec::from_iter((0..4096).map(|value| {
        format!(r#"{{"syscall": "read", "args": [{{"index": 0, "type": "dword", "op": "eq", "val": {value}}}]}}"#)
    }));
    let text = with_group(&format!(
        r#""action": {{"errno": 1}}, "rules": [{}]"#,
        rules.join(",")
    ));
    assert_refused(&text, &["the kernel takes 4096"]);
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let text = "\u{feff}{\"version\": 1,\r\n\"extends\": \"strict\", \"groups\": []}\r\n";
    assert_eq!(load(text).ok(), Filter::shipped("strict"));
    assert_eq!(Filter::shipped("Strict"), None);
}
