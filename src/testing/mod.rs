//! Tools for testing an application, or this crate, against real failures.

#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzzing;
mod mem_storage;
mod sim;

pub use mem_storage::{MemStorage, MemStorageCore, MemStorageView};
pub use sim::{CutStyle, Failure, Fault, Op, SimFileSystem, SimProcess, SimStats};
