//! The file-system trait that every operation of a store goes through.
//!
//! [`OsFileSystem`] is the default. Implement [`FileSystem`] to put something else underneath,
//! such as encryption, and pass it to `Options::file_system`.

mod os;

use std::ffi::OsString;
use std::fmt::Debug;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::Path;

pub use os::OsFileSystem;
pub(crate) use os::huge_pages;

/// The smallest sector. Every sector size is a power of two from this to [`PAGE`].
pub const SECTOR: usize = 512;

/// The largest sector, and the most that a buffer's address needs to be aligned to.
pub const PAGE: usize = 4096;

/// How a file is opened.
///
/// In every mode but `Read` the implementation may bypass the cache, so the store keeps offsets,
/// lengths and buffer addresses at multiples of [`File::sector`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Reading through the cache, of a file that nobody writes any more.
    Read,
    /// Reading of a file that may still be written, or that is read only once.
    ReadDirect,
    /// Reading and writing. A write is durable after the next [`File::sync`].
    Write,
    /// Reading and writing. A write is durable when it returns, with the file's length.
    WriteDurable,
}

/// Whether a directory's lock admits other holders.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Other shared holders are admitted. For tools that only look.
    Shared,
    /// Nobody else is admitted.
    Exclusive,
}

/// Holds a directory's lock until dropped.
pub type Lock = Box<dyn Debug + Send + Sync>;

/// Directories and the names in them.
///
/// A creation, rename or removal is durable only after [`sync_dir`](Self::sync_dir) on the
/// directory that holds the name. A full disk is [`io::ErrorKind::StorageFull`] or
/// [`io::ErrorKind::QuotaExceeded`].
pub trait FileSystem: Debug + Send + Sync + 'static {
    /// Creates an empty file that only its owner can use. Fails if the name is taken.
    fn create(&self, path: &Path) -> io::Result<()>;

    /// Opens a file that exists.
    fn open(&self, path: &Path, mode: Mode) -> io::Result<Box<dyn File>>;

    /// Renames a file atomically, over any file at `to`.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;

    /// Removes a file. Handles that are open on it keep working.
    fn remove(&self, path: &Path) -> io::Result<()>;

    /// Creates one directory that only its owner can use. Fails if the name is taken.
    fn create_dir(&self, path: &Path) -> io::Result<()>;

    /// The names in a directory, in any order.
    fn list(&self, dir: &Path) -> io::Result<Vec<OsString>>;

    /// Makes the names in a directory durable.
    fn sync_dir(&self, dir: &Path) -> io::Result<()>;

    /// Locks a directory without writing to it, or fails with [`io::ErrorKind::WouldBlock`].
    /// The lock ends with its holder's process.
    fn lock(&self, dir: &Path, access: Access) -> io::Result<Lock>;

    /// An unpredictable number, for salts and ids. It is here so that a simulation can be replayed.
    fn random(&self) -> u64 {
        RandomState::new().hash_one(())
    }
}

/// An open file.
pub trait File: Debug + Send + Sync {
    /// Fills `buf` from `offset` and returns the bytes read: fewer only at the end of the file.
    fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<usize>;

    /// Writes all of `buf` at `offset`. After a failure any part of it may have been written.
    fn write_at(&self, buf: &[u8], offset: u64) -> io::Result<()>;

    /// Makes the file's bytes and length durable.
    fn sync(&self) -> io::Result<()>;

    /// The file's length in bytes.
    fn size(&self) -> io::Result<u64>;

    /// Cuts the file to `len` bytes.
    fn truncate(&self, len: u64) -> io::Result<()>;

    /// Extends the file to `len` bytes and reserves their blocks without writing them, or fails
    /// with [`io::ErrorKind::Unsupported`].
    fn allocate(&self, len: u64) -> io::Result<()>;

    /// The unit in which this file is written: a power of two from [`SECTOR`] to [`PAGE`].
    fn sector(&self) -> usize;
}
