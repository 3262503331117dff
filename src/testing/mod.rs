//! Tools for testing an application, or this crate, against real failures.

mod sim;

pub use sim::{CutStyle, Failure, Fault, Op, SimFileSystem, SimProcess, SimStats};
