//! Goes through a tree of any depth, with no recursion and few descriptors.

use std::{
    ffi::{OsStr, OsString},
    io::{self, Result},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::PathBuf,
};

use rustix::{
    fs::{Stat, fstat},
    io::Errno,
};

use super::{identity, look, names, open_folder, read_names};

/// How many levels from its top a cursor keeps open. Climbing to one of those opens nothing.
const HELD_LEVELS: usize = 4;

/// Visits each folder before what it holds, and only the folders that it is told to enter.
pub(crate) struct Walk {
    /// The entry or the folder that the last step named, relative to the top.
    pub(crate) path: PathBuf,
    /// The folder that holds that entry.
    pub(crate) folder: Cursor,
    pending: Vec<std::vec::IntoIter<OsString>>,
}

pub(crate) enum WalkStep {
    Entry(OsString),
    /// The folder that was last entered is done, and the caller must leave it.
    Done,
}

impl Walk {
    pub(crate) fn of(top: impl AsFd) -> Result<Self> {
        Self::over(&top, names(&top)?)
    }

    /// Starts with these entries of `top` alone.
    pub(crate) fn over(top: impl AsFd, names: Vec<OsString>) -> Result<Self> {
        Ok(Self {
            path: PathBuf::new(),
            folder: Cursor::at(top)?,
            pending: vec![names.into_iter()],
        })
    }

    /// Visits what the current entry holds before its siblings. It has been opened for listing.
    pub(crate) fn enter(&mut self, entry: OwnedFd) -> Result<()> {
        self.descend(read_names(&entry)?);
        self.folder.enter_opened(entry)
    }

    /// As [`enter`](Self::enter), for a caller that picks the names and moves the cursor itself.
    pub(crate) fn descend(&mut self, names: Vec<OsString>) {
        self.pending.push(names.into_iter());
        // The next step takes one name off, as it does after an entry.
        self.path.push("_");
    }

    /// How many folders lie between the top and the current entry.
    pub(crate) fn depth(&self) -> usize {
        self.pending.len().saturating_sub(1)
    }

    pub(crate) fn next_name(&mut self) -> Result<Option<OsString>> {
        while let Some(step) = self.step() {
            match step {
                WalkStep::Entry(name) => return Ok(Some(name)),
                WalkStep::Done => self.folder.climb_to(self.depth())?,
            }
        }
        Ok(None)
    }

    /// The next entry that is still there, with its status.
    pub(crate) fn next_entry(&mut self) -> Result<Option<(OsString, Stat)>> {
        while let Some(name) = self.next_name()? {
            if let Some(status) = look(&self.folder, &name)? {
                return Ok(Some((name, status)));
            }
        }
        Ok(None)
    }

    /// For a caller with work to do after a folder's entries.
    pub(crate) fn step(&mut self) -> Option<WalkStep> {
        self.path.pop();
        if let Some(name) = self.pending.last_mut()?.next() {
            self.path.push(&name);
            return Some(WalkStep::Entry(name));
        }
        self.pending.pop();
        (!self.pending.is_empty()).then_some(WalkStep::Done)
    }
}

/// A place in a tree. It only climbs back to a folder that it came from.
pub(crate) struct Cursor {
    folder: OwnedFd,
    above: Vec<Above>,
}

enum Above {
    Held(OwnedFd),
    /// The identity that ".." must have.
    Closed((u64, u64)),
}

impl Cursor {
    pub(crate) fn at(top: impl AsFd) -> Result<Self> {
        let (folder, above) = (open_folder(top, ".")?, Vec::new());
        Ok(Self { folder, above })
    }

    /// How many folders it has entered and not left.
    pub(crate) fn depth(&self) -> usize {
        self.above.len()
    }

    pub(crate) fn enter(&mut self, name: &OsStr) -> Result<()> {
        self.enter_opened(open_folder(&self.folder, name)?)
    }

    /// `below` is an entry of the current folder, opened through no link.
    pub(crate) fn enter_opened(&mut self, below: OwnedFd) -> Result<()> {
        if self.depth() < HELD_LEVELS {
            let above = std::mem::replace(&mut self.folder, below);
            self.above.push(Above::Held(above));
        } else {
            let above = identity(&fstat(&self.folder)?);
            self.above.push(Above::Closed(above));
            self.folder = below;
        }
        Ok(())
    }

    pub(crate) fn climb_to(&mut self, depth: usize) -> Result<()> {
        (depth..self.depth()).try_for_each(|_| self.leave().map(drop))
    }

    /// Returns the folder that it left.
    pub(crate) fn leave(&mut self) -> Result<OwnedFd> {
        let above = match self.above.pop().ok_or(Errno::XDEV)? {
            Above::Held(above) => above,
            Above::Closed(expected) => {
                let above = open_folder(&self.folder, "..")?;
                if identity(&fstat(&above)?) != expected {
                    return Err(io::Error::other("a folder was moved meanwhile"));
                }
                above
            }
        };
        Ok(std::mem::replace(&mut self.folder, above))
    }
}

/// Starts at a folder that need not be open for listing.
impl From<OwnedFd> for Cursor {
    fn from(folder: OwnedFd) -> Self {
        let above = Vec::new();
        Self { folder, above }
    }
}

impl AsFd for Cursor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;

    /// Goes `depth` folders down, and tells whether one step back leads where it came from.
    fn returns(depth: usize, is_moved: bool) -> Result<bool> {
        let scratch = tempfile::tempdir()?;
        let top = scratch.path().join("top");
        let deepest = top.join("d/".repeat(depth));
        std::fs::create_dir_all(&deepest)?;
        let came_from = identity(&rustix::fs::stat(deepest.join(".."))?);
        let mut cursor = Cursor::at(File::open(&top)?)?;
        (0..depth).try_for_each(|_| cursor.enter("d".as_ref()))?;
        if is_moved {
            std::fs::rename(deepest, scratch.path().join("outside"))?;
        }
        cursor.leave()?;
        Ok(identity(&fstat(&cursor)?) == came_from)
    }

    #[test]
    fn a_cursor_never_climbs_out_through_a_folder_that_was_moved() {
        assert!((1..HELD_LEVELS + 3).all(|depth| returns(depth, false).unwrap()));
        assert!(returns(HELD_LEVELS, true).unwrap());
        let refusal = returns(HELD_LEVELS + 1, true).unwrap_err();
        assert_eq!(refusal.to_string(), "a folder was moved meanwhile");
        assert!(returns(0, false).is_err());
    }
}
