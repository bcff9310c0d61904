//! Where a sandboxed command's standard streams come from.

use std::{
    fs::{File, OpenOptions},
    io,
    os::fd::{AsFd, OwnedFd},
};

/// One standard stream of a [`Command`](crate::Command), like [`std::process::Stdio`].
#[derive(Debug)]
pub struct Stdio(Source);

#[derive(Debug)]
enum Source {
    Inherit,
    Null,
    Piped,
    Descriptor(OwnedFd),
}

impl Stdio {
    /// The caller's own stream.
    pub fn inherit() -> Self {
        Self(Source::Inherit)
    }

    /// No input, or discarded output.
    pub fn null() -> Self {
        Self(Source::Null)
    }

    /// A pipe, whose other end is a field of the [`Child`](crate::Child).
    pub fn piped() -> Self {
        Self(Source::Piped)
    }

    /// Opens this as stream `number`: the command's end, and the caller's if it is a pipe.
    pub(crate) fn open(&self, number: usize) -> io::Result<(OwnedFd, Option<OwnedFd>)> {
        let commands_end = match (&self.0, number) {
            (Source::Inherit, 0) => io::stdin().as_fd().try_clone_to_owned(),
            (Source::Inherit, 1) => io::stdout().as_fd().try_clone_to_owned(),
            (Source::Inherit, _) => io::stderr().as_fd().try_clone_to_owned(),
            (Source::Null, _) => OpenOptions::new()
                .read(true)
                .write(true)
                .open("/dev/null")
                .map(File::into),
            (Source::Descriptor(fd), _) => fd.try_clone(),
            (Source::Piped, 0) => {
                return io::pipe().map(|(read, write)| (read.into(), Some(write.into())));
            }
            (Source::Piped, _) => {
                return io::pipe().map(|(read, write)| (write.into(), Some(read.into())));
            }
        };
        Ok((commands_end?, None))
    }
}

/// A file, pipe or socket of the caller's choice.
impl<T: Into<OwnedFd>> From<T> for Stdio {
    fn from(fd: T) -> Self {
        Self(Source::Descriptor(fd.into()))
    }
}
