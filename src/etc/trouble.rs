//! Tells a file that can't be had from a passing failure, such as a want of descriptors. A survey
//! that met one is thrown away, or the cache would lack files for a day.

use std::{cell::OnceCell, io};

use launch::{Cannot, Error, Result, host::gvisor_lacks, plan::system::is_out_of_reach};

#[derive(Default)]
pub(super) struct Trouble(OnceCell<io::Error>);

impl Trouble {
    pub(super) fn note<T>(&self, result: io::Result<T>) -> Option<T> {
        use io::ErrorKind::{FileTooLarge, InvalidData, InvalidFilename};
        let error = match result {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        let is_lasting = is_out_of_reach(&error)
            || matches!(error.kind(), FileTooLarge | InvalidData | InvalidFilename)
            || matches!(error.raw_os_error(), Some(libc::ELOOP | libc::ENXIO));
        if !is_lasting {
            let _ = self.0.set(error);
        }
        None
    }

    pub(super) fn unless_met<T>(self, value: T) -> Result<T> {
        const ACTION: &str = "read the system's /etc and /var";
        match self.0.into_inner() {
            None => Ok(value),
            // This is a launch's first use of a call that old kernels lack.
            Some(error) if error.raw_os_error() == Some(libc::ENOSYS) => {
                let why = gvisor_lacks("openat2 in this version")
                    .unwrap_or_else(|| "this host has no openat2; use Linux 5.19 or later".into());
                Err(Error::unsupported(format!("cannot {ACTION}: {why}")))
            }
            Some(error) => Err(error).cannot(ACTION),
        }
    }
}
