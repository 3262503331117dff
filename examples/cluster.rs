//! Three nodes on real directories commit writes, lose their leader, compact, and take in a fourth
//! node by a streamed snapshot.

mod kv;

use std::collections::{BTreeMap, VecDeque};
use std::error::Error;
use std::time::{Duration, Instant};

use kv::{KeyValues, Value};
use raft::Storage;
use raft::eraftpb::Message;
use raft_disk::{DiskStorage, Node};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[derive(Default)]
struct Cluster {
    nodes: BTreeMap<u64, Node<KeyValues, Value>>,
    network: VecDeque<Message>,
    keys: usize,
}

impl Cluster {
    fn start(&mut self, id: u64, storage: DiskStorage) -> Result<()> {
        let config = raft::Config::new(id);
        let logger = slog::Logger::root(slog::Discard, slog::o!());
        self.nodes.insert(id, Node::new(storage, &config, KeyValues::default(), &logger)?);
        Ok(())
    }

    /// Delivers messages, and lets time pass whenever there are none.
    fn run_until(&mut self, mut is_done: impl FnMut(&Self) -> bool) -> Result<()> {
        let deadline = Instant::now() + Duration::from_secs(20);
        while !is_done(self) {
            if Instant::now() > deadline {
                return Err("the cluster is stuck".into());
            }
            if self.network.is_empty() {
                std::thread::sleep(Duration::from_millis(2));
                self.nodes.values_mut().try_for_each(Node::tick)?;
            }
            for message in self.network.drain(..) {
                if let Some(node) = self.nodes.get_mut(&message.to) {
                    node.step(message)?;
                }
            }
            for node in self.nodes.values_mut() {
                node.drive(|message| self.network.push_back(message))?;
            }
        }
        Ok(())
    }

    fn leader(&mut self) -> Result<&mut Node<KeyValues, Value>> {
        self.run_until(|cluster| cluster.nodes.values().any(Node::is_leader))?;
        Ok(self.nodes.values_mut().find(|node| node.is_leader()).ok_or("no leader")?)
    }

    fn put(&mut self, count: usize) -> Result<()> {
        for key in self.keys..self.keys + count {
            self.leader()?.propose(format!("key{key}={key:01000}").into_bytes())?;
        }
        self.keys += count;
        self.catch_up()
    }

    fn catch_up(&mut self) -> Result<()> {
        self.run_until(|cluster| {
            cluster.nodes.values().all(|node| node.machine().map.len() == cluster.keys)
        })
    }
}

fn main() -> Result<()> {
    let root = tempfile::tempdir()?;
    let dir = |id: u64| root.path().join(format!("node{id}"));
    let mut cluster = Cluster::default();

    for id in 1..=3 {
        let storage = DiskStorage::create(dir(id))?;
        storage.bootstrap((vec![1, 2, 3], vec![]))?;
        cluster.start(id, storage)?;
    }
    cluster.put(5000)?;
    let first = cluster.leader()?.status().id;
    println!("node {first} leads, and {} writes are on three disks", cluster.keys);

    cluster.nodes.remove(&first);
    cluster.put(5000)?;
    let second = cluster.leader()?.status().id;
    println!("node {first} is dropped; node {second} leads, and the writes reach {}", cluster.keys);

    let storage = DiskStorage::open(dir(first))?;
    println!("node {first} reopens with its log up to {}, and catches up", storage.last_index()?);
    cluster.start(first, storage)?;
    cluster.catch_up()?;

    cluster.nodes.values_mut().for_each(Node::compact);
    let is_compacted =
        |node: &Node<_, _>| node.storage().first_index().is_ok_and(|first| first > 10_000);
    cluster.run_until(|cluster| cluster.nodes.values().all(is_compacted))?;
    println!(
        "all take a snapshot and compact: the log begins at {}",
        cluster.leader()?.storage().first_index()?
    );

    cluster.start(4, DiskStorage::create(dir(4))?)?;
    let mut adding = cluster.leader()?.handle().add_voter(4, "");
    cluster.run_until(|_| adding.try_take().is_some_and(|outcome| outcome.is_ok()))?;
    cluster.put(100)?;
    let received = cluster.nodes[&4].storage().stats().snapshot_bytes_received;
    println!(
        "node 4 joins by a snapshot of {} MiB, in {} chunks",
        received >> 20,
        received.div_ceil(256 << 10)
    );

    if cluster.nodes.values().any(|node| node.machine().map != cluster.nodes[&1].machine().map) {
        return Err("the states differ".into());
    }
    println!("all four states are equal, with {} keys", cluster.keys);
    Ok(())
}
