//! Snapshot files, and what a group keeps in memory about them.

mod file_reader;
mod output;
mod parts;
mod read_ahead;
mod reader;
mod set;
mod throttle;

pub use file_reader::FileReader;
pub use parts::Parts;
pub use reader::SnapshotReader;
pub use set::{Arrival, Offer, Request, SnapshotRequest, SnapshotSet, Staged, file_name};
pub use throttle::{Slot, Slots, Throttle};
