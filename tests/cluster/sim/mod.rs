//! A cluster with no thread and no clock, which a seed replays.

mod clients;
mod machine;
mod network;
mod server;
mod story;
mod world;

pub use clients::{Clients, Register};
pub use machine::command;
pub use network::{Link, TICK};
pub use server::Running;
pub use world::{ELECTION_TICKS, Setup, World};
