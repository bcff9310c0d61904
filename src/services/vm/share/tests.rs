use std::{collections::HashMap, fs, os::unix::ffi::OsStrExt, path::Path};

use nix::fcntl::{FcntlArg, fcntl};

use super::*;
use crate::fuzz::dice::Dice;

const ROOT: u64 = 1;

fn server_of(root: &Path, is_cached: bool) -> Server {
    let nodes = Nodes::new(root.as_os_str().as_bytes(), is_cached, Vec::new());
    Server::new(nodes.unwrap(), 100)
}

/// The reply's fields, unless it is an error or there is none.
fn ask(server: &mut Server, kind: u32, node: u64, fields: &Reply) -> Option<Vec<u8>> {
    let head = Reply::default().u32s(&[kind]).u64s(&[7, node]);
    let request = head.u32s(&[u32::MAX; 4]).bytes(&fields.0);
    server.take(&mut Fields(&request.0)).ok()?;
    let reply = take(&mut server.replies);
    (reply.get(4..8)? == [0; 4]).then(|| reply[REPLY_HEAD..].into())
}

fn words(numbers: &[u32]) -> Reply {
    Reply::default().u32s(numbers)
}

fn longs(numbers: &[u64]) -> Reply {
    Reply::default().u64s(numbers)
}

fn named(start: Reply, names: &[&[u8]]) -> Reply {
    (names.iter()).fold(start, |fields, it| fields.bytes(it).bytes(&[0]))
}

fn first_number(reply: &[u8]) -> u64 {
    Fields(reply).u64().unwrap()
}

/// Whatever is asked, and through whichever links, only the shared folder is read or changed.
#[test]
fn no_request_panics_or_leads_out_of_the_root() {
    let top = tempfile::tempdir().unwrap();
    let (root, outside) = (top.path().join("root"), top.path().join("b"));
    fs::write(&outside, "outside").unwrap();
    let before = fs::metadata(&outside).unwrap();
    let (mut dice, mut answered) = (Dice::new(), HashMap::<u32, usize>::new());
    let names: [&[u8]; 6] = [b"a", b"b", b"c", b"..", b"../b", b"a/b"];
    for round in 0..40 {
        let root = root.with_extension(round.to_string());
        fs::create_dir(&root).unwrap();
        let mut server = server_of(&root, round % 2 == 0);
        let (mut nodes, mut handles) = ([ROOT; 4], [0; 3]);
        for _ in 0..500 {
            let ([one, two], handle) = ([(); 2].map(|()| dice.pick(&nodes)), dice.pick(&handles));
            let [name, other] = [(); 2].map(|()| dice.pick(&names));
            let transfer = |count| longs(&[handle, 0]).u32s(&[count, 0, 0, 0, 0, 0]);
            let (kind, mut fields) = match dice.below(15) {
                0 => (kind::SYMLINK, named(words(&[]), &[name, other])),
                1 => (kind::MKDIR, named(words(&[0o700, 0]), &[name])),
                2 => (kind::CREATE, named(words(&[2, 0o600, 0, 0]), &[name])),
                3 => (kind::RENAME, named(longs(&[two]), &[name, other])),
                4 => (kind::UNLINK, named(words(&[]), &[name])),
                5 => (kind::LINK, named(longs(&[two]), &[name])),
                6 => (kind::OPEN, words(&[dice.pick(&[0, 2]), 0])),
                7 => (kind::WRITE, transfer(1).bytes(b"x")),
                8 => (dice.pick(&[kind::READ, kind::READDIR]), transfer(99)),
                9 => {
                    let start = words(&[dice.pick(&[0x9, 0x1b1]), 0]).u64s(&[0; 6]);
                    (kind::SETATTR, start.u32s(&[0, 0, 0, 0o700, 0, 0, 0]))
                }
                10 => {
                    let lock = longs(&[handle, two, 0, 9]);
                    let flags = [dice.below(3) as u32, 0, dice.below(2) as u32];
                    let kinds = [kind::GETLK, kind::SETLK, kind::SETLKW];
                    (dice.pick(&kinds), lock.u32s(&flags))
                }
                11 if one != ROOT => (kind::FORGET, longs(&[1])),
                _ => (kind::LOOKUP, named(words(&[]), &[name])),
            };
            if dice.below(8) == 0 && kind != kind::SETATTR {
                fields.0 = dice.corrupt(&fields.0);
            }
            let Some(reply) = ask(&mut server, kind, one, &fields) else {
                continue;
            };
            assert!(!launch::holds(&reply, "outside"));
            *answered.entry(kind).or_default() += 1;
            match kind {
                kind::LOOKUP => nodes[dice.below(3)] = first_number(&reply).max(ROOT),
                kind::OPEN => handles[dice.below(3)] = first_number(&reply),
                _ => {}
            }
        }
    }
    assert_eq!(answered.len(), 15, "{answered:?}");
    let after = fs::metadata(&outside).unwrap();
    assert_eq!(fs::read(&outside).unwrap(), b"outside");
    assert_eq!(after.permissions(), before.permissions());
    assert_eq!(after.modified().unwrap(), before.modified().unwrap());
    assert_eq!(fs::read_dir(&top).unwrap().count(), 41);
}

/// The kernel is the model: each process's locks also go on an open file of its own, of a twin.
#[test]
fn locks_are_granted_as_the_kernel_would_and_the_host_sees_them() {
    let record = |kind: u32, start: usize, length: usize| libc::flock {
        l_type: kind as _,
        l_whence: 0,
        l_start: start as _,
        l_len: length as _,
        l_pid: 0,
    };
    let top = tempfile::tempdir().unwrap();
    let open = |name| {
        let mut options = fs::File::options();
        let options = options.read(true).append(true).create(true);
        options.open(top.path().join(name)).unwrap()
    };
    let (probes, processes) = (["file", "twin"].map(open), ["twin"; 3].map(open));
    let (mut server, mut dice) = (server_of(top.path(), false), Dice::new());
    let found = ask(
        &mut server,
        kind::LOOKUP,
        ROOT,
        &named(words(&[]), &[b"file"]),
    );
    let node = first_number(&found.unwrap());
    // The processes share a file that is open to read, and one to read and write.
    let handles = [0, 2].map(|flags| ask(&mut server, kind::OPEN, node, &words(&[flags, 0])));
    let (handles, mut kinds_seen) = (handles.map(|it| first_number(&it.unwrap())), [0; 3]);
    for _ in 0..5000 {
        let (owner, kind) = (dice.below(3), dice.pick(&[0, 1, 2, 2, 2]));
        let (start, length) = (dice.below(8), dice.below(5));
        let last = if length == 0 {
            usize::MAX
        } else {
            start + length - 1
        };
        let handle = handles[dice.below(2) | usize::from(kind == 1)];
        let fields = longs(&[handle, owner as _, start as _, last as _]).u32s(&[kind, 0, 0]);
        let wanted = record(kind, start, length);
        assert_eq!(
            ask(&mut server, kind::SETLK, node, &fields).is_some(),
            fcntl(&processes[owner], FcntlArg::F_OFD_SETLK(&wanted)).is_ok()
        );
        for byte in 0..14 {
            let [ours, model] = probes.each_ref().map(|probe| {
                let mut found = record(1, byte, 1);
                fcntl(probe, FcntlArg::F_OFD_GETLK(&mut found)).unwrap();
                found.l_type
            });
            assert_eq!(ours, model);
            kinds_seen[model as usize] += 1;
        }
    }
    assert!(kinds_seen.iter().all(|&it| it > 1000), "{kinds_seen:?}");
}
