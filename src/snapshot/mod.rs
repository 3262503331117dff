//! Snapshot files, and what a group keeps in memory about them.

mod catalog;
mod file_reader;
mod parts;
mod read_ahead;
mod reader;
mod sink;
mod throttle;

pub use catalog::{Catalog, Offer, Partial, Pin, SnapshotRequest, file_name, file_of};
pub use file_reader::FileReader;
pub use parts::Parts;
pub use reader::{Restores, SnapshotReader};
pub use sink::Sink;
pub use throttle::{Slot, Slots, Throttle, Traffic};
