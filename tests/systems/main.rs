//! Real processes and real file systems.
//!
//! The tests that mount anything need root, `xfs_io`, and `mkfs` for ext4, XFS and btrfs. Without
//! those they say that they are skipped, or fail if the variable `CI` is set. For a long run, set how
//! many kills or cuts each test makes:
//!
//! ```text
//! RAFT_DISK_ROUNDS=50 cargo test --test systems -- --nocapture
//! ```

#![cfg(target_os = "linux")]

#[macro_use]
#[path = "../kit/mod.rs"]
mod kit;

mod child;
mod crashes;
mod full;
mod ledger;
mod owner;
mod process;
mod volume;

use raft_disk::Options;
use raft_disk::fs::OsFileSystem;

/// The two write paths.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Io {
    Direct,
    Buffered,
}

impl Io {
    const BOTH: [Io; 2] = [Io::Direct, Io::Buffered];

    /// With small segments, so that files roll and are reused all the time.
    fn options(self) -> Options {
        let system = OsFileSystem::default();
        let system = if self == Io::Buffered { system.buffered() } else { system };
        Options::new().file_system(system).segment_bytes(256 << 10)
    }
}
