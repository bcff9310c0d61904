//! The records of `--audit-files`. Programs look for many files that are not there, and those
//! attempts are left out.

use libc::{O_ACCMODE, O_CREAT, O_NOFOLLOW, O_PATH, O_RDONLY, O_TRUNC, O_WRONLY};

use super::named::Named;
use crate::{
    calls::{Held, caller::HERE},
    events::Event,
};

const LINK: &[&str] = &["link_from", "link_to"];
const RENAME: &[&str] = &["rename_from", "rename_to"];

/// What a call's path must lead to, for the call to have any effect.
#[derive(Clone, Copy, PartialEq)]
enum Needs {
    /// A file, through a link in the last place too.
    File,
    /// A name, which may be a link.
    Name,
    FreeName,
    Nothing,
}

pub(super) fn events(held: &Held) -> Vec<Event> {
    use Needs::{File, FreeName, Name, Nothing};
    let [a, b, c, d, ..] = held.arguments();
    let (changes, paths): (&[_], &[_]) = match held.name {
        "open" => return open(held, HERE, a, b as i32),
        "creat" => return open(held, HERE, a, O_CREAT | O_WRONLY),
        "openat" => return open(held, a, b, c as i32),
        "openat2" => {
            let mut flags = [0; 4];
            let _ = held.caller().read(c, &mut flags);
            return open(held, a, b, i32::from_le_bytes(flags));
        }
        "mkdir" | "mknod" => (&["create"], &[(HERE, a, FreeName)]),
        "mkdirat" | "mknodat" => (&["create"], &[(a, b, FreeName)]),
        "symlink" => (&["create"], &[(HERE, b, FreeName)]),
        "symlinkat" => (&["create"], &[(b, c, FreeName)]),
        "link" => (LINK, &[(HERE, a, Name), (HERE, b, Nothing)]),
        "linkat" => (LINK, &[(a, b, Name), (c, d, Nothing)]),
        "rename" => (RENAME, &[(HERE, a, Name), (HERE, b, Nothing)]),
        "renameat" | "renameat2" => (RENAME, &[(a, b, Name), (c, d, Nothing)]),
        "unlink" | "rmdir" => (&["remove"], &[(HERE, a, Name)]),
        "unlinkat" => (&["remove"], &[(a, b, Name)]),
        "truncate" | "chmod" => (&["modify"], &[(HERE, a, File)]),
        "fchmodat" | "fchmodat2" => (&["modify"], &[(a, b, File)]),
        _ => return Vec::new(),
    };
    let event = |(&(folder, address, needs), &change): (&(u64, u64, Needs), &&str)| {
        let named = Named::read(held.caller(), folder, address, needs == File).ok()?;
        let has_effect = match needs {
            File | Name => named.missing.is_none(),
            FreeName => !named.exists,
            Nothing => true,
        };
        has_effect.then(|| changed(held, &named, change))
    };
    (paths.iter().zip(changes).map(event).collect::<Option<_>>()).unwrap_or_default()
}

fn changed(held: &Held, named: &Named, change: &str) -> Event {
    let (file, change) = (named.used_by(held), change.into());
    Event::FileChange { file, change }
}

fn open(held: &Held, folder: u64, address: u64, flags: i32) -> Vec<Event> {
    // It only names a file. An open through it is recorded with the file as its target.
    if flags & O_PATH != 0 {
        return Vec::new();
    }
    let Ok(named) = Named::read(held.caller(), folder, address, flags & O_NOFOLLOW == 0) else {
        return Vec::new();
    };
    let mut events = match named.missing {
        Some(_) if flags & O_CREAT == 0 => return Vec::new(),
        Some(_) => vec![changed(held, &named, "create")],
        None => Vec::new(),
    };
    events.push(Event::Open {
        file: named.used_by(held),
        write: flags & O_ACCMODE != O_RDONLY || flags & O_TRUNC != 0,
    });
    events
}
