//! Three hosts run a thousand groups of three voters, lose a host, and carry on.

mod kv;

use std::collections::BTreeMap;
use std::error::Error;
use std::sync::{Arc, RwLock};
use std::time::{Duration, Instant};

use kv::{KeyValues, Value};
use raft_disk::{Host, HostHandle, NodeOptions, Store};
use tokio::task::JoinHandle;

const GROUPS: u64 = 1000;
const HOSTS: [u64; 3] = [1, 2, 3];

type Result<T> = std::result::Result<T, Box<dyn Error>>;
type Shards = HostHandle<KeyValues, Value>;
/// It stands in for a network. A real one would carry `Bundle::encode`.
type Network = Arc<RwLock<BTreeMap<u64, Shards>>>;

fn start(
    id: u64,
    store: Store,
    network: &Network,
) -> Result<(Shards, JoinHandle<raft_disk::Result<()>>)> {
    let logger = slog::Logger::root(slog::Discard, slog::o!());
    let machines = |_group| Ok(KeyValues::default());
    let host = Host::new(store, &raft::Config::new(id), machines, &logger, NodeOptions::new())?;
    let (shards, network) = (host.handle().clone(), network.clone());
    network.write().unwrap().insert(id, shards.clone());
    let running = host.run(move |bundle, _address| {
        if let Some(peer) = network.read().unwrap().get(&bundle.to()) {
            peer.step(bundle);
        }
    });
    Ok((shards, tokio::spawn(running)))
}

/// Puts a value in every group, whoever leads it, and checks what that replaces.
async fn put_everywhere(shards: &Shards, value: &str, before: Option<&str>) -> Result<Duration> {
    let began = Instant::now();
    let requests = (0..GROUPS).map(|group| shards.group(group).propose(format!("key={value}")));
    for request in Vec::from_iter(requests) {
        assert_eq!(request.await?.as_deref(), before);
    }
    Ok(began.elapsed())
}

#[tokio::main]
async fn main() -> Result<()> {
    let (root, network) = (tempfile::tempdir()?, Network::default());
    let dir = |id: u64| root.path().join(id.to_string());
    let clocks = network.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_millis(20)).await;
            clocks.read().unwrap().values().for_each(Shards::tick);
        }
    });

    let mut hosts = Vec::new();
    for id in HOSTS {
        let (shards, task) = start(id, Store::create(dir(id))?, &network)?;
        for request in Vec::from_iter((0..GROUPS).map(|it| shards.found_group(it, (HOSTS, [])))) {
            request.await?;
        }
        hosts.push((shards, task));
    }
    put_everywhere(&hosts[0].0, "one", None).await?;
    let took = put_everywhere(&hosts[1].0, "two", Some("one")).await?;
    println!("{GROUPS} groups have leaders; a write to each takes {took:.0?} in all");

    tokio::time::sleep(Duration::from_secs(1)).await;
    let (_, task) = hosts.pop().expect("there are three");
    task.abort();
    _ = task.await;
    let took = put_everywhere(&hosts[0].0, "three", Some("two")).await?;
    println!("host 3 is lost while they sleep; the next write to each takes {took:.0?}");

    hosts.push(start(3, Store::open(dir(3))?, &network)?);
    let reads = (0..GROUPS).map(|it| hosts[2].0.group(it).read(|kv| kv.map["key"].clone()));
    for read in Vec::from_iter(reads) {
        assert_eq!(&*read.await?, "three");
    }
    println!("host 3 is back, and reads that write in every group");

    for (shards, task) in hosts {
        shards.shutdown().await?;
        task.await??;
    }
    Ok(())
}
