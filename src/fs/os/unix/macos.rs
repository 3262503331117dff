//! What macOS does in its own way: durability takes a full flush, and the cache is only avoided.

use std::fs::File;
use std::io;
use std::ops::Range;

use rustix::fs::{OFlags, StatVfs};

use crate::fs::Mode;

pub const UNREADABLE: &[i32] = &[libc::EIO];

/// Only `F_FULLFSYNC` empties the drive's cache, so each durable write is followed by one.
pub const DURABLE_WRITES: OFlags = OFlags::empty();

/// Keeps new pages out of the cache. Those that are there already can still be read, and no safe
/// call drops them. But the kernel never marks a page clean after failing to write it: the page is
/// dropped or stays dirty, and recovery syncs what it has read before it relies on it.
pub fn bypass_cache(file: &File, _: Mode, buffered: bool) -> io::Result<()> {
    Ok(rustix::fs::fcntl_nocache(file, !buffered)?)
}

/// rustix asks `F_PREALLOCATE` for the file's whole new length beyond its present end, so each
/// extension would reserve far more than it uses.
pub fn allocate(_: &File, _: Range<u64>) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// APFS may put any write in new blocks, so this would not help.
pub fn unshare(_: &File, _: Range<u64>) -> io::Result<()> {
    Ok(())
}

/// `statvfs` counts blocks in 32 bits here, which is too few from 16 TiB on.
pub fn volume(dir: &File) -> rustix::io::Result<StatVfs> {
    let libc::statfs { f_bsize, f_blocks, f_bfree, f_bavail, .. } = rustix::fs::fstatfs(dir)?;
    let f_frsize = f_bsize.into();
    Ok(StatVfs { f_frsize, f_blocks, f_bfree, f_bavail, ..rustix::fs::fstatvfs(dir)? })
}
