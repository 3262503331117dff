//! A replicated key-value server: one process a node, on tokio over TCP.
//!
//! ```text
//! kv_server found 1 data/1 1=127.0.0.1:7001 2=127.0.0.1:7002 3=127.0.0.1:7003   # and so for 2 and 3
//! kv_server start 1 data/1 1=127.0.0.1:7001                                     # at each later start
//! kv_server join 4 data/4 4=127.0.0.1:7004                                      # then: add 4=127.0.0.1:7004
//! ```
//!
//! Connect to any node with `nc`, and type `put KEY=VALUE`, `get KEY`, `add ID=ADDRESS`, `remove ID`,
//! `status` or `stop`. There is no authentication, so keep it on loopback.

#[path = "../kv/mod.rs"]
mod kv;
mod net;
mod server;

use std::collections::BTreeMap;
use std::error::Error;

use raft_disk::{DiskStorage, NodeOptions};

const USAGE: &str = "usage: kv_server found|start|join ID DIR ID=ADDRESS...";

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [mode, id, dir, members @ ..] = &args[..] else { return Err(USAGE.into()) };
    let members: Option<BTreeMap<_, _>> = members.iter().map(|it| server::member(it)).collect();
    let (id, members) = id.parse().ok().zip(members).ok_or(USAGE)?;
    let address = *members.get(&id).ok_or("this node's own ID=ADDRESS is missing")?;
    // Only a first start may create: a volume that did not mount must not look like a new node.
    let storage = match &mode[..] {
        "start" => DiskStorage::open(dir)?,
        "found" | "join" => DiskStorage::create(dir)?,
        _ => return Err(USAGE.into()),
    };
    if mode == "found" {
        storage.bootstrap((members.keys().copied(), []))?;
    }
    server::run(id, address, storage, NodeOptions::new().addresses(members)).await
}
