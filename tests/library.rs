//! `hutchbox::Command`, as a threaded program uses it.

use std::{
    env, fs,
    io::{BufRead, BufReader, Read, Write},
    process, thread,
    time::Duration,
};

use hutchbox::{Answer, Command, ErrorKind, Layer, Status, Stdio};

fn shell(script: &str) -> Command {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", script]);
    command
}

#[test]
fn eight_threads_each_launch_a_hundred_sandboxes() {
    thread::scope(|scope| {
        for thread in 0..8 {
            scope.spawn(move || {
                for launch in 0..100 {
                    let mark = format!("{thread}-{launch}");
                    let output = shell("echo $MARK").env("MARK", &mark).output().unwrap();
                    assert!(output.status.success(), "{output:?}");
                    assert_eq!(output.stdout, format!("{mark}\n").as_bytes());
                }
            });
        }
    });
}

#[test]
fn a_sandbox_outlives_the_thread_that_started_it() {
    let start = || {
        Command::new("/bin/cat")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
    };
    let mut child = thread::spawn(start).join().unwrap().unwrap();
    assert_eq!(child.try_wait().unwrap(), None);
    child
        .stdin
        .as_mut()
        .unwrap()
        .write_all(b"still here")
        .unwrap();
    assert_eq!(child.wait_with_output().unwrap().stdout, b"still here");
}

#[test]
fn dropping_the_handle_ends_every_process() {
    let mut child = shell("sleep 1000 & echo ready; wait")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut stdout = BufReader::new(child.stdout.take().unwrap());
    stdout.read_line(&mut String::new()).unwrap();
    drop(child);
    // The pipe only ends when its last writer is gone.
    assert_eq!(stdout.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_home_keeps_its_files_under_its_name_and_within_its_quota() {
    // The store's place comes from the environment, which all the tests here share.
    if env::var_os("HAS_OWN_STORE").is_none() {
        let store = tempfile::tempdir_in("/var/tmp").unwrap();
        let mut again = process::Command::new(env::current_exe().unwrap());
        again.arg("a_home_keeps").env("HAS_OWN_STORE", "1");
        let done = again.env("XDG_STATE_HOME", store.path()).output().unwrap();
        assert!(store.path().join("hutch/homes/first/files/note").exists());
        return assert!(done.status.success(), "{done:?}");
    }
    let run = |name, script| shell(script).home(name).output().unwrap().stdout;
    run("first", "echo kept > note; head -c 2M /dev/zero > big");
    assert_eq!(run("first", "cat note"), b"kept\n");
    assert_eq!(run("second", "ls"), b"");
    let refused = shell("true").home("first").disk(1 << 20).output();
    assert!(refused.unwrap_err().to_string().contains("--disk 1M"));
}

#[test]
fn kill_is_reported_as_a_signal() {
    let mut child = shell("sleep 1000").spawn().unwrap();
    child.kill().unwrap();
    let outcome = child.wait().unwrap();
    assert_eq!(
        (outcome.status, outcome.signal),
        (Status::Signaled, Some(9))
    );
    assert_eq!(outcome.id, child.id());
    assert_eq!(child.try_wait().unwrap(), Some(outcome));
}

#[test]
fn limits_hold_while_nobody_waits() {
    let mut sleeper = shell("sleep 1000");
    let sleeper = sleeper
        .timeout(Duration::from_millis(100))
        .stdout(Stdio::piped());
    let mut child = sleeper.spawn().unwrap();
    assert_eq!(child.stdout.take().unwrap().read(&mut [0]).unwrap(), 0);
    assert_eq!(child.wait().unwrap().status, Status::Timeout);
}

#[test]
fn collected_output_is_bounded_by_default() {
    let output = Command::new("/usr/bin/yes").output().unwrap();
    assert_eq!(
        (output.status.status, output.stdout.len()),
        (Status::Output, 64 << 20)
    );
}

#[test]
fn the_callers_memory_and_command_line_are_out_of_sight() {
    let own_name = std::env::args().next().unwrap();
    // Inside, the parent is init, whose memory is a copy of ours. The kernel reads a command line
    // and an environment from that memory.
    let script = "cd /proc; cat $$/cmdline $PPID/cmdline $PPID/environ $PPID/maps; test -e $PPID";
    let shown = |stdout: &[u8]| {
        let text = String::from_utf8_lossy(stdout);
        assert!(text.contains("$PPID"), "{text}");
        [own_name.as_str(), "PATH=", "[stack]"].map(|part| text.contains(part))
    };
    let mut control = std::process::Command::new("/bin/sh");
    let outside = control.args(["-c", script]).output().unwrap();
    assert_eq!(outside.status.code(), Some(0));
    assert_eq!(shown(&outside.stdout), [true; 3]);
    let inside = shell(script).without(Layer::Landlock).output().unwrap();
    assert_eq!(inside.status.exit_code, Some(1));
    assert_eq!(shown(&inside.stdout), [false; 3]);
}

#[test]
fn a_config_file_fills_the_same_options() {
    let folder = tempfile::tempdir_in("/var/tmp").unwrap();
    let config = folder.path().join("sandbox.toml");
    fs::write(
        &config,
        "ro = ['.:/data']\nenv = { A = 'file', B = 'file' }",
    )
    .unwrap();
    let mut command = shell("ls /data; echo $A $B");
    let output = command
        .env("B", "code")
        .config(&config)
        .unwrap()
        .output()
        .unwrap();
    assert_eq!(output.stdout, b"sandbox.toml\nfile code\n");
}

#[test]
fn a_failed_sandbox_is_an_error_and_a_failed_command_is_not() {
    assert_eq!(shell("exit 125").status().unwrap().exit_code, Some(125));
    let kind = |command: &mut Command| command.status().unwrap_err().kind();
    assert_eq!(
        kind(shell("true").ro("/no/such/path")),
        ErrorKind::InvalidInput
    );
    assert_eq!(
        kind(shell("true").arg("zero\0byte")),
        ErrorKind::InvalidInput
    );
    assert_eq!(kind(shell("true").cpus(f64::NAN)), ErrorKind::InvalidInput);
    assert_eq!(
        kind(&mut Command::new("no-such-program")),
        ErrorKind::NotFound
    );
    assert_eq!(
        kind(&mut Command::new("/etc/passwd")),
        ErrorKind::NotExecutable
    );
}

#[test]
fn an_allowed_port_is_reached_and_a_refusal_is_a_warning() {
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for client in server.incoming() {
            std::io::Write::write_all(&mut client.unwrap(), b"hello").unwrap();
        }
    });
    let fetch = format!("cat </dev/tcp/127.0.0.1/{port}");
    let output = Command::new("/bin/bash")
        .args(["-c", &format!("{fetch}; {fetch}")])
        .allow_net(format!("localhost:{port}"))
        .max_connections(1)
        .services(env!("CARGO_BIN_EXE_hutch-services"))
        .output()
        .unwrap();
    assert_eq!(output.stdout, b"hello");
    let warnings = output.status.warnings.concat();
    assert!(warnings.contains("--max-connections 1"), "{warnings}");
}

#[test]
fn a_secret_is_replaced_while_its_program_runs() {
    use std::io::{BufRead, BufReader, Write};
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    let secret = format!("KEY@localhost:{port}");
    let ask = format!("printf 'GET /?%s HTTP/1.0\\r\\n\\r\\n' $KEY >/dev/tcp/127.0.0.1/{port}");
    let mut child = Command::new("/bin/bash")
        .args(["-c", &format!("while read; do {ask}; done")])
        .secret_value(&secret, "the-first-key")
        .services(env!("CARGO_BIN_EXE_hutch-services"))
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    for key in ["the-first-key", "another-key"] {
        writeln!(child.stdin.as_ref().unwrap()).unwrap();
        let line = BufReader::new(server.accept().unwrap().0).lines().next();
        assert_eq!(line.unwrap().unwrap(), format!("GET /?{key} HTTP/1.1"));
        child.grant_secret(&secret, "another-key", None).unwrap();
    }
    let published = ("127.0.0.1", child.publish("0:8000", None).unwrap());
    assert!(std::net::TcpListener::bind(published).is_err());
    child.revoke_port(8000).unwrap();
    child.revoke_secret("KEY").unwrap();
    assert!(child.revoke_secret("KEY").is_err() && child.revoke_port(8000).is_err());
    assert!(child.wait().unwrap().success());
}

#[test]
fn flags_reach_any_option_and_a_wrong_one_is_named() {
    let mut command = shell("echo $A$B");
    command.env("A", "1").pids(9);
    command.flags(["--env", "B=2", "--pids=20"]).unwrap();
    let output = command.output().unwrap();
    assert_eq!(output.stdout, b"12\n");
    assert_eq!(output.status.enforced.limits.pids, Some(20));
    let error = command.flags(["--memroy", "1G"]).unwrap_err();
    assert!(error.to_string().contains("--memroy"), "{error}");
}

#[test]
fn a_bad_host_or_a_missing_relay_is_an_error() {
    let start = |host, services: &str| {
        let mut command = Command::new("/bin/true");
        let result = command.allow_net(host).services(services).status();
        result.unwrap_err().to_string()
    };
    assert!(start("https://a.test/", "/bin/true").contains("it is a URL"));
    assert!(start("a.test", "/nowhere").contains("cannot start the network relay"));
    let folder = tempfile::tempdir().unwrap();
    let relay = folder.path().join("hutch-relay");
    std::os::unix::fs::symlink("/bin/true", &relay).unwrap();
    assert!(start("a.test", relay.to_str().unwrap()).contains("did not start as a network relay"));
}

#[test]
fn a_path_can_be_granted_and_revoked_while_the_command_runs() {
    let folder = tempfile::tempdir_in("/var/tmp").unwrap();
    let file = folder.path().join("note");
    fs::write(&file, "seen\n").unwrap();
    let mut reader = shell("while read -r _; do cat $0 2>/dev/null || echo hidden; done");
    let reader = reader
        .arg(&file)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut child = reader.spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let mut look = || {
        stdin.write_all(b"\n").unwrap();
        lines.next().unwrap().unwrap()
    };
    assert_eq!(look(), "hidden");
    child.grant_ro(folder.path(), None).unwrap();
    assert_eq!(look(), "seen");
    child.revoke_path(folder.path()).unwrap();
    assert_eq!(look(), "hidden");
    assert_eq!(
        child.revoke_path(folder.path()).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
}

#[test]
fn a_cow_folder_takes_changes_that_never_reach_the_host() {
    let folder = tempfile::tempdir_in("/var/tmp").unwrap();
    let file = folder.path().join("file");
    fs::write(&file, "old\n").unwrap();
    let mut command = shell("echo new >> /work/file; cat /work/file");
    let output = command.cow_at(&folder, "/work").output().unwrap();
    assert_eq!(output.stdout, b"old\nnew\n");
    assert_eq!(fs::read(file).unwrap(), b"old\n");
}

/// `echo` under a policy that holds it.
fn held_echo(folder: &tempfile::TempDir) -> Command {
    let policy = folder.path().join("agent.rego");
    fs::write(&policy, "package agent.sandbox\nask := true\n").unwrap();
    let mut command = Command::new("echo");
    (command.arg("hi").policy(policy)).services(env!("CARGO_BIN_EXE_hutch-services"));
    command
}

#[test]
fn a_callback_answers_a_held_command() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = held_echo(&folder);
    command.on_request(|request| match request.input["argv"].get(2) {
        None => Answer::Approve,
        Some(_) => Answer::Deny,
    });
    assert_eq!(command.output().unwrap().stdout, b"hi\n");
    let error = command.arg("more").output().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Refused);
}

#[test]
fn a_callback_that_is_missing_panics_or_hangs_is_a_refusal() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = held_echo(&folder);
    let refusal = |command: &mut Command| command.status().unwrap_err().to_string();
    assert!(refusal(&mut command).contains("on_request"));
    command.on_request(|_| panic!("as the test intends"));
    assert!(refusal(&mut command).contains("was denied"));
    command.on_request(|_| {
        thread::sleep(Duration::from_secs(600));
        Answer::Approve
    });
    command.ask_timeout(Duration::from_millis(50));
    assert!(refusal(&mut command).contains("in time"));
    command.ask_timeout(None).timeout(Duration::from_millis(50));
    assert!(refusal(&mut command).contains("the timeout passed"));
}

#[test]
fn the_outcome_has_the_last_hash_of_the_audit_log() {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("log.jsonl");
    let mut command = shell("cat /etc/passwd");
    command.audit(&log).audit_files(true).label("user", "ada");
    let outcome = command.output().unwrap().status;
    let failure = command.ro("/absent").status().unwrap_err();

    let text = fs::read_to_string(&log).unwrap();
    let parse = |line| serde_json::from_str::<serde_json::Value>(line).unwrap();
    let records: Vec<_> = text.lines().map(parse).collect();
    let [.., exit, _, failed] = &records[..] else {
        panic!("too few records: {text}");
    };
    assert_eq!(exit["hash"], outcome.audit_head.unwrap());
    assert_eq!(exit["labels"]["user"], "ada");
    assert!(records.iter().any(|it| it["path"] == "/etc/passwd"));
    assert_eq!(failed["error"], failure.to_string());
}

fn without_features(spec: &launch::spec::Spec, script: &str) -> Result<String, hutchbox::Error> {
    let (mut output, writer) = std::io::pipe().unwrap();
    let input = fs::File::open("/dev/null").unwrap().into();
    let streams = [input, writer.try_clone().unwrap().into(), writer.into()];
    let outcome = launch::run(spec, &["sh", "-c", script].map(Into::into), streams)?;
    let mut text = String::new();
    output.read_to_string(&mut text).unwrap();
    assert!(outcome.enforced.landlock_abi.is_some() && outcome.enforced.seccomp.is_some());
    Ok(text)
}

#[test]
fn the_core_alone_isolates_and_shows_only_its_grants() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("file");
    fs::write(&file, "granted\n").unwrap();
    let script = format!("id -un; cat {} 2>/dev/null", file.display());
    let mut spec = launch::spec::Spec::default();
    assert_eq!(without_features(&spec, &script).unwrap(), "user\n");
    spec.ro.push(file.into_os_string().into());
    assert_eq!(without_features(&spec, &script).unwrap(), "user\ngranted\n");
}

#[test]
fn the_core_alone_refuses_an_option_that_needs_a_feature() {
    let mut spec = launch::spec::Spec::default();
    spec.hide.push("secret".into());
    let error = without_features(&spec, "true").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().starts_with("--hide needs a feature"));
}

/// An OCI layout of an image with no layers.
fn empty_image(folder: &std::path::Path, settings: serde_json::Value) -> String {
    use serde_json::{Value, json};
    use sha2::{Digest, Sha256};

    fs::create_dir_all(folder.join("blobs/sha256")).unwrap();
    let blob = |kind: &str, content: Value| {
        let text = content.to_string();
        let hex = String::from_iter(Sha256::digest(&text).iter().map(|it| format!("{it:02x}")));
        fs::write(folder.join("blobs/sha256").join(&hex), &text).unwrap();
        let kind = format!("application/vnd.oci.image.{kind}.v1+json");
        json!({"mediaType": kind, "digest": format!("sha256:{hex}"), "size": text.len()})
    };
    let architecture = if cfg!(target_arch = "x86_64") {
        "amd64"
    } else {
        "arm64"
    };
    let rootfs = json!({"type": "layers", "diff_ids": []});
    let config =
        json!({"architecture": architecture, "os": "linux", "config": settings, "rootfs": rootfs});
    let manifest = json!({"schemaVersion": 2, "config": blob("config", config), "layers": []});
    let index = json!({"schemaVersion": 2, "manifests": [blob("manifest", manifest)]});
    fs::write(folder.join("index.json"), index.to_string()).unwrap();
    fs::write(
        folder.join("oci-layout"),
        r#"{"imageLayoutVersion": "1.0.0"}"#,
    )
    .unwrap();
    format!("oci:{}", folder.display())
}

#[test]
fn an_image_runs_its_own_command_and_leaves_no_root() {
    // The store's place comes from the environment, which all the tests here share.
    let Some(store) = env::var_os("HAS_OWN_STORE").map(std::path::PathBuf::from) else {
        let store = tempfile::tempdir_in("/var/tmp").unwrap();
        let mut again = process::Command::new(env::current_exe().unwrap());
        again
            .arg("an_image_runs")
            .env("HAS_OWN_STORE", store.path());
        let done = again.env("XDG_STATE_HOME", store.path()).output().unwrap();
        assert!(done.status.success(), "{done:?}");
        let mut trees = fs::read_dir(store.path().join("hutch/images/trees")).unwrap();
        let roots = trees.next().unwrap().unwrap().path().join("roots");
        return assert_eq!(fs::read_dir(roots).unwrap().count(), 0);
    };
    let script = "echo $USER > /file; /busybox cat /file";
    let settings = serde_json::json!({"Cmd": ["/busybox", "sh", "-c", script], "User": "7"});
    let mut command = Command::from_image(empty_image(&store.join("layout"), settings));
    command
        .single_user(true)
        .user("root")
        .ro_at("/bin/busybox", "/busybox");
    command.services(env!("CARGO_BIN_EXE_hutch-services"));
    assert_eq!(command.output().unwrap().stdout, b"root\n");
    let other = command
        .args(["/busybox", "echo", "other"])
        .output()
        .unwrap();
    assert_eq!(other.stdout, b"other\n");
}
