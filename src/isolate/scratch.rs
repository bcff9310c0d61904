//! The scratch space of a sandbox without namespaces: a folder of the host, which whoever outlives
//! the others removes.

use std::{
    ffi::CString,
    os::fd::{AsFd, OwnedFd},
};

use nix::{
    fcntl::AT_FDCWD,
    unistd::{UnlinkatFlags, unlinkat},
};

use crate::sys;

pub struct Scratch {
    pub path: CString,
    pub folder: OwnedFd,
}

impl Scratch {
    /// It may be repeated.
    pub(crate) fn remove(&self) {
        let _ = sys::folder::empty(self.folder.as_fd());
        let _ = unlinkat(AT_FDCWD, &*self.path, UnlinkatFlags::RemoveDir);
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.remove();
    }
}
