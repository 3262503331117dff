//! The ways in which log stores have failed in the field, each as a test of the right outcome.
//!
//! The cases that need a running cluster are in `tests/cluster`, and those that need a second
//! process or a real full disk are in `tests/systems`.

#[macro_use]
#[path = "../kit/mod.rs"]
mod kit;

mod closing;
mod damaged;
mod directories;
mod driver;
mod folding;
mod full_disks;
mod hard_state;
mod rolling;
mod scrubbing;
mod sectors;
mod shortages;
mod snapshot_files;
mod snapshots;
mod space;
mod surroundings;
mod syncs;
mod torn;
