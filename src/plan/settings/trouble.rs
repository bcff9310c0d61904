//! Tells a file that can't be had from a passing failure, such as a want of descriptors. A survey
//! that met one is thrown away, or the cache would lack files for a day.

use std::{cell::OnceCell, io};

use crate::{
    error::{Cannot, Result},
    plan::system::is_out_of_reach,
};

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
        (self.0.into_inner().map_or(Ok(value), Err)).cannot("read the system's /etc and /var")
    }
}
