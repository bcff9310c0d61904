use std::{fs, os::unix::ffi::OsStrExt};

use super::*;
use crate::fuzz::dice::Dice;

fn ask(share: &mut Share, kind: u8, fields: &Reply) -> Result<Vec<u8>> {
    share.answer(kind, &mut Fields(&fields.0)).map(|it| it.0)
}

fn on(fids: &[u32]) -> Reply {
    Reply::default().u32s(fids)
}

fn walk(from: u32, to: u32, name: &[u8]) -> Reply {
    on(&[from, to]).bytes(&[1, 0]).text(name)
}

/// Whatever is asked, and through whichever links, only the shared folder is read or changed.
#[test]
fn no_request_panics_or_leads_out_of_the_root() {
    let top = tempfile::tempdir().unwrap();
    let (root, outside) = (top.path().join("root"), top.path().join("b"));
    fs::write(&outside, "outside").unwrap();
    let before = fs::metadata(&outside).unwrap();
    let (mut dice, mut answered) = (Dice::new(), HashMap::<u8, usize>::new());
    let names: [&[u8]; 6] = [b"a", b"b", b"c", b"..", b"../b", b"a/b"];
    for round in 0..40 {
        let root = root.with_extension(round.to_string());
        fs::create_dir(&root).unwrap();
        let mut share = Share::new(root.as_os_str().as_bytes());
        for _ in 0..500 {
            let attach = on(&[0, 0]).text(b"").text(b"").u32s(&[u32::MAX]);
            ask(&mut share, kind::ATTACH, &attach).unwrap();
            let [one, two] = [(); 2].map(|()| dice.below(4) as u32);
            let [name, other] = [(); 2].map(|()| dice.pick(&names));
            let named = on(&[one]).text(name);
            let (kind, mut fields) = match dice.below(12) {
                0 => (kind::SYMLINK, named.text(other).u32s(&[u32::MAX])),
                1 => (kind::MKDIR, named.u32s(&[0o700, u32::MAX])),
                2 => (kind::CREATE, named.u32s(&[2, 0o600, u32::MAX])),
                3 => (kind::RENAMEAT, named.u32s(&[two]).text(other)),
                4 => (kind::UNLINKAT, named.u32s(&[0])),
                5 => (kind::LINK, on(&[one, two]).text(name)),
                6 => (kind::OPEN, on(&[one, dice.pick(&[0, 2])])),
                7 => (kind::WRITE, on(&[one, 0, 0, 1]).bytes(b"x")),
                8 => (
                    dice.pick(&[kind::READ, kind::READDIR]),
                    on(&[one, 0, 0, 99]),
                ),
                9 => (kind::SETATTR, on(&[one, 0x1b9, 0o700, 0, 0]).u64s(&[0; 5])),
                _ => (kind::WALK, walk(one, two, name)),
            };
            if dice.below(8) == 0 && kind != kind::SETATTR {
                fields.0 = dice.corrupt(&fields.0);
            }
            if let Ok(reply) = ask(&mut share, kind, &fields) {
                assert!(!launch::holds(&reply, "outside"));
                *answered.entry(kind).or_default() += 1;
            }
        }
    }
    assert_eq!(answered.len(), 12, "{answered:?}");
    let after = fs::metadata(&outside).unwrap();
    assert_eq!(fs::read(&outside).unwrap(), b"outside");
    assert_eq!(after.permissions(), before.permissions());
    assert_eq!(after.modified().unwrap(), before.modified().unwrap());
    assert_eq!(fs::read_dir(&top).unwrap().count(), 41);
}

/// The kernel is the model: each process's locks also go on an open file of its own, of a twin.
#[test]
fn the_host_sees_the_locks_that_the_guests_processes_hold() {
    use nix::fcntl::{FcntlArg, fcntl};

    let record = |kind: u8, start, length| libc::flock {
        l_type: kind.into(),
        l_whence: 0,
        l_start: start,
        l_len: length,
        l_pid: 0,
    };
    let top = tempfile::tempdir().unwrap();
    let open = |name| {
        let mut options = fs::File::options();
        let options = options.read(true).append(true).create(true);
        options.open(top.path().join(name)).unwrap()
    };
    let (probes, processes) = (["file", "twin"].map(open), ["twin"; 3].map(open));
    let (mut share, mut dice) = (Share::new(top.path().as_os_str().as_bytes()), Dice::new());
    let attach = on(&[9, 0]).text(b"").text(b"").u32s(&[u32::MAX]);
    ask(&mut share, kind::ATTACH, &attach).unwrap();
    // Each process has the file open to read, and to read and write.
    for fid in 0..6 {
        ask(&mut share, kind::WALK, &walk(9, fid, b"file")).unwrap();
        ask(&mut share, kind::OPEN, &on(&[fid, fid % 2 * 2])).unwrap();
    }
    let mut kinds_seen = [0; 3];
    for _ in 0..5000 {
        let (pid, kind) = (dice.below(3), dice.pick(&[0, 1, 2, 2, 2]));
        let (start, length) = (dice.below(8) as i64 + 1, dice.below(5) as i64);
        let wanted = record(kind, start, length);
        if fcntl(&processes[pid], FcntlArg::F_OFD_SETLK(&wanted)).is_err() {
            continue;
        }
        let fid = pid * 2 + if kind == 1 { 1 } else { dice.below(2) };
        let fields = on(&[fid as u32]).bytes(&[kind]).u32s(&[0]);
        let fields = fields.u64s(&[start as _, length as _]).u32s(&[pid as _]);
        assert_eq!(ask(&mut share, kind::LOCK, &fields), Ok(vec![0]));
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
