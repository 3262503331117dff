//! Files as the three kinds use them: named, aligned, and with errors that say where.

mod aligned;
mod appender;
mod dir;
mod failure;
mod handle;
mod memory;
mod name;
mod pieces;
mod pool;
mod scanner;
mod sharing;
mod usage;
mod window;
mod write_behind;

pub use aligned::AlignedBuf;
pub use appender::{Appender, SYNC_INTERVAL};
pub use dir::{Dir, Reclaim, absolute};
pub use failure::outlast_shortage;
pub use handle::{Handle, WORTH_A_THREAD};
pub use name::{FileName, Name, SnapshotName, Stage};
pub use pieces::PIECE;
pub use pool::BufferPool;
pub use scanner::{Break, Found, Scanner, Stop, Trace};
pub use sharing::LEAST_LINKED;
pub use usage::Usage;
pub use window::Window;

pub const SECTOR_LEN: u64 = crate::fs::SECTOR as u64;

/// Where the sector begins that holds `offset`.
pub fn sector_start(offset: u64) -> u64 {
    offset - offset % SECTOR_LEN
}

/// The length of the sectors that `len` bytes fill.
pub fn whole_sectors(len: u64) -> u64 {
    len.next_multiple_of(SECTOR_LEN)
}
