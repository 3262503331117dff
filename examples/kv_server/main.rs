//! A replicated key-value server: one process a node, over TCP.
//!
//! ```text
//! kv_server 1 data/1 127.0.0.1:7001 127.0.0.1:7002 127.0.0.1:7003
//! kv_server 2 data/2 127.0.0.1:7001 127.0.0.1:7002 127.0.0.1:7003
//! kv_server 3 data/3 127.0.0.1:7001 127.0.0.1:7002 127.0.0.1:7003
//! ```
//!
//! Connect with `nc` and type `put key=value`, `get key` or `status`. There is no authentication,
//! so keep it on loopback.

#[path = "../kv/mod.rs"]
mod kv;
mod net;
mod server;

use std::error::Error;

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [id, dir, addresses @ ..] = &args[..] else {
        return Err("usage: kv_server ID DIR ADDRESS_OF_NODE_1 ADDRESS_OF_NODE_2 ...".into());
    };
    let addresses =
        addresses.iter().map(|address| address.parse()).collect::<Result<Vec<_>, _>>()?;
    let storage = raft_disk::DiskStorage::open_or_create(dir)?;
    server::run(id.parse()?, storage, &addresses, raft_disk::NodeOptions::new())
}
