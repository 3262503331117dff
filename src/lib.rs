//! Durable storage for raft-rs.

pub mod fs;
#[cfg(feature = "testing")]
pub mod testing;
