//! Real `RawNode`s, driven by `Node`: on simulated disks and a hostile network, and as processes.
//!
//! `CLUSTER_SEEDS=1000` runs more seeds, and `CLUSTER_SEED=7` replays one.

mod chaos;
mod machine;
mod processes;
mod scenarios;
mod world;

#[path = "../../examples/kv/mod.rs"]
mod kv;
#[path = "../../examples/kv_server/net.rs"]
mod net;
#[path = "../../examples/kv_server/server.rs"]
mod server;
