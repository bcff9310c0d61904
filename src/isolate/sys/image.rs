//! A command line in the form that execve takes, passed between processes as a file.
//!
//! The file starts with a table of words: its own length, then the offset of the working
//! folder, then the offsets of the paths to try, of the arguments and of the variables, each
//! list closed by a zero. The ids to run with follow, as 32-bit numbers, and then the strings.

use std::{
    ffi::{CStr, c_char},
    num::NonZeroUsize,
    os::fd::BorrowedFd,
    ptr::NonNull,
};

use nix::{
    Result,
    errno::Errno,
    sys::{
        mman::{MapFlags, ProtFlags, mmap, munmap},
        stat::fstat,
    },
};

pub const WORD: usize = size_of::<usize>();

/// A mapped command file whose offsets have become pointers.
pub(crate) struct Image {
    start: NonNull<usize>,
    bytes: usize,
    words: usize,
}

impl Image {
    pub(crate) fn map(file: BorrowedFd) -> Result<Self> {
        let bytes = fstat(file)?.st_size as usize;
        let length = NonZeroUsize::new(bytes).ok_or(Errno::EINVAL)?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_POPULATE;
        // SAFETY: a new private mapping at an address of the kernel's choice aliases nothing.
        let start = unsafe { mmap(None, length, access, flags, file, 0) }?.cast::<usize>();
        // SAFETY: the mapping is page-aligned and at least one page long.
        let (words, last) = unsafe { (start.read(), start.cast::<u8>().add(bytes - 1).read()) };
        let image = Self {
            start,
            bytes,
            words,
        };
        if !(5..=bytes / WORD).contains(&words) || last != 0 {
            return Err(Errno::EINVAL);
        }
        // SAFETY: the table lies inside the mapping, which nothing else refers to.
        let table = unsafe { std::slice::from_raw_parts_mut(start.as_ptr().add(1), words - 1) };
        let is_string = |offset: &usize| (words * WORD..bytes).contains(offset);
        let ends = table.iter().filter(|offset| !is_string(offset));
        if !ends.eq(&[0, 0, 0]) || table[0] == 0 || table[words - 2] != 0 {
            return Err(Errno::EINVAL);
        }
        for offset in table.iter_mut().filter(|offset| **offset != 0) {
            *offset += start.as_ptr().expose_provenance();
        }
        Ok(image)
    }

    fn table(&self) -> &[*const c_char] {
        // SAFETY: `map` checked that the table lies inside the mapping.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().add(1).cast(), self.words - 1) }
    }

    fn list(&self, index: usize) -> &[*const c_char] {
        let mut lists = self.table()[1..].split_inclusive(|entry| entry.is_null());
        lists.nth(index).unwrap_or(const { &[std::ptr::null()] })
    }

    pub(crate) fn working_folder(&self) -> &CStr {
        // SAFETY: `map` checked that this points into the mapping, which ends with a zero byte.
        unsafe { CStr::from_ptr(self.table()[0]) }
    }

    /// The uid, the gid and the groups, or nothing for those of init.
    pub(crate) fn ids(&self) -> &[u32] {
        // SAFETY: `map` checked that the first string lies in the mapping, and after the table.
        unsafe {
            let first = self.start.as_ptr().add(self.words).cast::<u32>();
            std::slice::from_raw_parts(first, (self.table()[0].addr() - first.addr()) / 4)
        }
    }

    fn paths(&self) -> impl Iterator<Item = *const c_char> {
        self.list(0).iter().copied().filter(|path| !path.is_null())
    }

    /// How many of the paths to try come before the first one that exists.
    pub(crate) fn misses(&self) -> usize {
        let is_missing = |&path: &*const c_char| {
            // SAFETY: `map` checked that this is a string.
            let result = unsafe { libc::syscall(libc::SYS_faccessat, libc::AT_FDCWD, path, 0) };
            matches!(Errno::result(result), Err(Errno::ENOENT | Errno::ENOTDIR))
        };
        self.paths().take_while(is_missing).count()
    }

    /// Executes the first path that works. Like a shell, it reports the most telling failure.
    pub(crate) fn execute(&self, skipped: usize) -> Errno {
        let (arguments, variables) = (self.list(1).as_ptr(), self.list(2).as_ptr());
        let mut failure = Errno::ENOENT;
        for path in self.paths().skip(skipped) {
            // SAFETY: `map` checked that both lists hold strings and end with a null pointer.
            unsafe { libc::execve(path, arguments, variables) };
            match Errno::last() {
                Errno::ENOENT | Errno::ENOTDIR => {}
                Errno::EACCES => failure = Errno::EACCES,
                other => return other,
            }
        }
        failure
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and no borrow of it outlives `self`.
        let _ = unsafe { munmap(self.start.cast(), self.bytes) };
    }
}
