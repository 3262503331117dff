//! Durable storage for raft-rs.

#[cfg(not(any(feature = "protobuf-codec", feature = "prost-codec")))]
compile_error!("enable the feature `protobuf-codec` or `prost-codec`, the same as for `raft`");

// Each paragraph of modules uses only those above it.
mod error;
pub mod limits;
mod stats;
mod sync;

mod format;
pub mod fs;

mod disk;
mod options;

mod segment;
mod snapshot;
mod state;

mod log;

mod recovery;

mod engine;

mod store;

mod node;

#[cfg(feature = "testing")]
pub mod testing;

pub use error::{Damage, Error, Identity, Quarantine, Result};
pub use node::{Node, NodeOptions, StateMachine, TransferProgress, Transfers, View};
pub use options::Options;
pub use recovery::RecoveryReport;
pub use snapshot::{SnapshotReader, SnapshotRequest};
pub use stats::{Distribution, Stats};
pub use store::{
    Batch, DiskStorage, GroupUsage, Import, IncomingSnapshot, OutgoingSnapshot, Pending, Restart,
    SnapshotWriter, Store,
};
