//! The public API as a user meets it, and what raft-rs demands of a storage.

#[macro_use]
#[path = "../kit/mod.rs"]
mod kit;

mod attachments;
mod background;
mod closing;
mod contract;
mod groups;
mod import;
mod observing;
mod opening;
mod reading;
mod readys;
mod refusals;
mod restart;
mod restoring;
mod snapshots;
mod transfer;
