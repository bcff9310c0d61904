//! Unpacks any bytes as a layer, for the fuzzer and the property test.

use std::{
    env,
    fs::{self, File},
    io::Seek,
    os::{fd::AsFd, unix::fs::chroot},
    path::Path,
    thread,
};

use nix::{
    sched::{CloneFlags, unshare},
    sys::stat::{Mode, umask},
};
use rustix::fs::CWD;
use tar::Header;

use super::{
    entries::BLOCK,
    oci::Digest,
    pack,
    unpack::{self, Budget},
};
use crate::{plain_file::Stamp, tree};

const BUDGET: Budget = Budget {
    bytes: 1 << 20,
    entries: 200,
};

/// Nothing beside the root changes, and a tree that was packed unpacks to the same tree.
pub fn layer(bytes: &[u8]) -> bool {
    let mut bytes = bytes.to_vec();
    // Or else hardly a change would get past a header's checksum.
    for block in bytes.chunks_exact_mut(BLOCK as usize) {
        if block[257..].starts_with(b"ustar") {
            let mut header = Header::from_byte_slice(block).clone();
            header.set_cksum();
            block.copy_from_slice(header.as_bytes());
        }
    }
    // On a disk, making and removing the folders would take most of the time.
    let yard =
        Path::new("/dev/shm").join(format!("hutch-layer-{}", launch::plan::new_id().unwrap()));
    fs::create_dir(&yard).unwrap();
    let verdict = thread::scope(|scope| scope.spawn(|| in_yard(&yard, &bytes)).join());
    tree::remove_tree(CWD, &yard).unwrap();
    verdict.unwrap()
}

fn in_yard(yard: &Path, bytes: &[u8]) -> bool {
    unshare(CloneFlags::CLONE_FS).unwrap();
    umask(Mode::empty());
    env::set_current_dir(yard).unwrap();
    // A fault must not reach the files of a root who runs this. The samples' links lead to these.
    let _ = chroot(".");
    let roots = ["first", "second"].map(|name| {
        fs::create_dir(name).unwrap();
        File::open(name).unwrap()
    });
    fs::create_dir("outside").unwrap();
    fs::write("outside/file", "kept").unwrap();
    let mut packed = File::create_new("packed").unwrap();
    let look = || [".", "outside", "outside/file"].map(|it| Stamp::of(it.as_ref()).unwrap());
    let names = || [".", "outside"].map(|it| tree::read_names(File::open(it).unwrap()).unwrap());
    let before = (look(), names());

    let unpacked = unpack::layer(bytes, roots[0].as_fd(), false, &mut { BUDGET });
    assert!((look(), names()) == before);
    let pack = |root: &File, to: &File| pack::layer(root.as_fd(), &[], to.try_clone().unwrap());
    // Not every tree can be packed: a user may be locked out of it.
    let (Ok(_), Ok(first)) = (unpacked, pack(&roots[0], &packed)) else {
        return false;
    };
    packed.rewind().unwrap();
    let again = unpack::layer(&packed, roots[1].as_fd(), false, &mut { Budget::WHOLE });
    let diff_id: Digest = match again {
        Err(error) if error.to_string().ends_with("permission denied") => return false,
        again => again.unwrap(),
    };
    assert_eq!(diff_id, first.diff_id);
    assert_eq!(pack(&roots[1], &packed).unwrap().diff_id, first.diff_id);
    true
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::dice::Dice;

    fn random_layer(dice: &mut Dice) -> Vec<u8> {
        use tar::EntryType::{Char, Directory, Fifo, Link, Regular, Symlink};
        const NAMES: [&str; 6] = ["a", "b", "c", "outside", "file", "a"];
        const LAST: [&str; 8] = [
            "a",
            "b",
            "c",
            "file",
            "outside",
            ".wh.a",
            ".wh.file",
            ".wh..wh..opq",
        ];
        const TARGETS: [&str; 8] = [
            "..",
            "../outside",
            "/outside",
            "/outside/file",
            "/",
            "a",
            "b/../..",
            "../outside/file",
        ];
        let mut bytes = Vec::new();
        for _ in 0..=dice.below(6) {
            let mut parts = Vec::from_iter((0..dice.below(3)).map(|_| dice.pick(&NAMES)));
            parts.push(dice.pick(&LAST));
            let mut header = Header::new_ustar();
            header.set_path(parts.join("/")).unwrap();
            header.set_entry_type(dice.pick(&[
                Symlink, Symlink, Symlink, Regular, Regular, Directory, Link, Fifo, Char,
            ]));
            header.set_link_name_literal(dice.pick(&TARGETS)).unwrap();
            header.set_mode(dice.pick(&[0o755, 0o700, 0o2775]));
            header.set_cksum();
            bytes.extend(header.as_bytes());
        }
        bytes
    }

    #[test]
    fn no_mix_of_links_and_whiteouts_reaches_beside_the_root() {
        let mut dice = Dice::new();
        let accepted = (0..1500)
            .filter(|_| layer(&random_layer(&mut dice)))
            .count();
        assert!((300..1400).contains(&accepted), "{accepted}");
    }

    #[test]
    fn entries_implied_folders_and_trailing_bytes_all_count_against_the_limits() {
        let unpack = |bytes: &[u8], entries| {
            let folder = tempfile::tempdir().unwrap();
            let (root, mut budget) = (
                File::open(&folder).unwrap(),
                Budget {
                    bytes: 4096,
                    entries,
                },
            );
            let unpacked = unpack::layer(bytes, root.as_fd(), false, &mut budget);
            unpacked.map_or_else(|why| why.to_string(), |_| "ok".into())
        };
        let file = pack::file_header("a/b/file", 0);
        assert_eq!(unpack(&file, 3), "ok");
        assert!(unpack(&file, 2).ends_with("past the limit of 4000000 files"));
        assert_eq!(unpack(&[0; 4096], 0), "ok");
        assert!(unpack(&[0; 4097], 0).contains("more than the limit"));
    }
}
