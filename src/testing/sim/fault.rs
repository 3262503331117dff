//! The calls that a process makes, and the ways to make them fail.

use std::io;
use std::path::Path;

use super::errno;

/// A kind of call, named for its method of `Directory` or `File`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Op {
    /// Creating a file.
    Create,
    /// Opening a file or a directory.
    Open,
    /// Renaming a file.
    Rename,
    /// Removing a file.
    Remove,
    /// Creating a directory.
    CreateDir,
    /// Listing a directory.
    List,
    /// Syncing a directory.
    SyncDir,
    /// Locking a directory.
    Lock,
    /// Reading from a file.
    Read,
    /// Writing to a file.
    Write,
    /// Syncing a file. It is also the second half of each write in `Mode::WriteDurable`.
    Sync,
    /// Asking for a file's length.
    Size,
    /// Cutting a file.
    Truncate,
    /// Reserving a file's blocks.
    Allocate,
    /// Describing a name, or asking for the free space.
    Metadata,
    /// Giving a file a second name.
    Link,
    /// Giving a file blocks of its own.
    Unshare,
}

impl Op {
    /// Whether the call can change what is on the disk or in its cache.
    pub fn mutates(self) -> bool {
        use Op::*;
        !matches!(self, Open | List | Lock | Read | Size | Metadata)
    }

    pub(super) fn needs_descriptor(self) -> bool {
        matches!(self, Op::Create | Op::CreateDir | Op::Open | Op::List | Op::Lock)
    }
}

/// How a call fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Failure {
    /// `EIO`, and the call has no effect. Strikes any call.
    Io,
    /// `ENOSPC`, and the call has no effect. Strikes any call that [mutates](Op::mutates).
    NoSpace,
    /// A part of the buffer, from its start, is written before `EIO`. Strikes writes.
    ShortWrite,
    /// `EIO`, and the unsynced sectors go back to what the disk holds. Strikes file syncs.
    SyncLosesPages,
    /// `EIO`, and the unsynced sectors stay in the cache as if clean, as on Linux. Reads through
    /// the cache see them until the file is opened in a mode that drops them, but no sync writes
    /// them unless they are written again. Strikes file syncs.
    SyncKeepsPagesClean,
    /// `ENOMEM`. Strikes any call. A sync also loses its sectors, and any other call has no effect.
    OutOfMemory,
    /// `EMFILE`, and the call has no effect. Strikes the calls that need a descriptor.
    NoDescriptors,
}

impl Failure {
    fn strikes(self, op: Op) -> bool {
        match self {
            Self::Io | Self::OutOfMemory => true,
            Self::NoDescriptors => op.needs_descriptor(),
            Self::NoSpace => op.mutates(),
            Self::ShortWrite => op == Op::Write,
            Self::SyncLosesPages | Self::SyncKeepsPagesClean => op == Op::Sync,
        }
    }

    pub(super) fn error(self) -> io::Error {
        match self {
            Self::NoSpace => errno::StorageFull.into(),
            Self::OutOfMemory => errno::OutOfMemory.into(),
            Self::NoDescriptors => errno::no_descriptors(),
            _ => errno::device_failed(),
        }
    }
}

/// One failure, and the call that it waits for. Give it to
/// [`SimFileSystem::inject`](super::SimFileSystem::inject).
///
/// ```
/// use raft_disk::testing::{Failure, Fault, Op};
///
/// // The third write to a file with "snap" in its path finds the disk full.
/// let fault = Fault::new(Failure::NoSpace).on(Op::Write).path("snap").skip(2);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Fault {
    failure: Failure,
    op: Option<Op>,
    fragment: String,
    skip: u64,
}

impl Fault {
    /// Fails the next call that `failure` can strike.
    pub fn new(failure: Failure) -> Self {
        Self { failure, op: None, fragment: String::new(), skip: 0 }
    }

    /// Matches only calls of this kind.
    pub fn on(self, op: Op) -> Self {
        Self { op: Some(op), ..self }
    }

    /// Matches only calls whose path contains `fragment`. Either path of a rename will do, and an
    /// open file goes by its latest name.
    pub fn path(self, fragment: impl Into<String>) -> Self {
        Self { fragment: fragment.into(), ..self }
    }

    /// Lets this many matching calls succeed first.
    pub fn skip(self, calls: u64) -> Self {
        Self { skip: calls, ..self }
    }

    fn matches(&self, op: Op, paths: &[&Path]) -> bool {
        self.failure.strikes(op)
            && self.op.is_none_or(|wanted| wanted == op)
            && paths.iter().any(|path| path.to_string_lossy().contains(&self.fragment))
    }
}

/// Shows a call to every fault, and takes out the first that is due.
pub(super) fn strike(faults: &mut Vec<Fault>, op: Op, paths: &[&Path]) -> Option<Failure> {
    let mut struck = None;
    faults.retain_mut(|fault| {
        if fault.matches(op, paths) {
            if fault.skip == 0 && struck.is_none() {
                struck = Some(fault.failure);
                return false;
            }
            fault.skip = fault.skip.saturating_sub(1);
        }
        true
    });
    struck
}
