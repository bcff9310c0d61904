//! A sandbox could close a folder on what it has planted there, for its owner to open later. So
//! the last scan opens such folders, and closes them again.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use launch::{Cannot, Error, Result, plan::Granted, quoted};
use nix::fcntl::OFlag;

use super::planted::path_of;
use crate::{
    masks::{Finder, Guards},
    plain_file::{self, Stamp},
};

/// Each closed folder within another takes one more search.
const MAX_DEPTH: usize = 64;

/// With the modes that they get back when this is dropped.
#[derive(Default)]
pub(super) struct Reopened(Vec<(PathBuf, u32)>);

fn set_mode(folder: &Path, mode: u32) -> io::Result<()> {
    let held = plain_file::open_with(folder, OFlag::O_PATH | OFlag::O_DIRECTORY)?;
    fs::set_permissions(path_of(&held), Permissions::from_mode(mode))
}

impl Reopened {
    /// Searches the folders that have been closed since their grant too. `None` if there were none.
    #[inline(never)]
    pub(super) fn search(
        &mut self,
        finder: &mut Finder,
        grants: &[Granted],
    ) -> Result<Option<Guards>> {
        let mut guards = None;
        for _ in 0..MAX_DEPTH {
            let count = self.0.len();
            for folder in std::mem::take(&mut finder.closed) {
                let Ok(stamp) = Stamp::of(&folder) else {
                    continue;
                };
                if stamp.mode & 0o500 != 0o500 {
                    set_mode(&folder, stamp.mode | 0o500)
                        .cannot(format_args!("open {}", quoted(&folder)))?;
                    self.0.push((folder, stamp.mode));
                }
            }
            if self.0.len() == count {
                return Ok(guards);
            }
            finder.is_stale();
            guards = Some(finder.find(grants, &[])?);
        }
        Err(Error::setup(format!(
            "{} holds closed folders over {MAX_DEPTH} deep; delete it",
            quoted(&self.0[0].0)
        )))
    }
}

impl Drop for Reopened {
    fn drop(&mut self) {
        for (folder, mode) in self.0.iter().rev() {
            let _ = set_mode(folder, *mode);
        }
    }
}
