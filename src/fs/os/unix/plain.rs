//! Any other Unix system: buffered writes, each followed by a sync if it must be durable.

use std::fs::File;
use std::io;
use std::ops::Range;

use rustix::fs::OFlags;
pub use rustix::fs::fstatvfs as volume;

use crate::fs::Mode;

pub const UNREADABLE: &[i32] = &[libc::EIO];

/// Not every system has `O_DSYNC`.
pub const DURABLE_WRITES: OFlags = OFlags::empty();

/// There is no portable way. A page that could not be written is assumed to be dropped or to stay
/// dirty, which is enough because recovery syncs what it has read before it relies on it.
pub fn bypass_cache(_: &File, _: Mode, _buffered: bool) -> io::Result<()> {
    Ok(())
}

pub fn allocate(_: &File, _: Range<u64>) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn unshare(_: &File, _: Range<u64>) -> io::Result<()> {
    Ok(())
}
