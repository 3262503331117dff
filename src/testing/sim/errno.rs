//! The errors of the simulated system. Those that have no `ErrorKind` are the host's own codes.

use std::io;

pub use std::io::ErrorKind::*;

use crate::fs::{NO_DESCRIPTORS, UNREADABLE};

/// `EIO`.
pub fn device_failed() -> io::Error {
    io::Error::from_raw_os_error(UNREADABLE[0])
}

/// `EMFILE`.
pub fn no_descriptors() -> io::Error {
    io::Error::from_raw_os_error(NO_DESCRIPTORS[0])
}
