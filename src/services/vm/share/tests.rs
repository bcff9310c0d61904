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
