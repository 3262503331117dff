//! A thousand Raft groups in one directory, driven by one thread, sharing their flushes.

mod kv;

use std::error::Error;
use std::task::Waker;

use kv::KeyValues;
use raft_disk::{Node, Store};

const SHARDS: u64 = 1000;
const WRITES: usize = 20;

fn main() -> Result<(), Box<dyn Error>> {
    let dir = tempfile::tempdir()?;
    let store = Store::create(dir.path())?;
    let mut batch = store.batch();
    for shard in 0..SHARDS {
        let storage = batch.create_group(shard)?;
        batch.bootstrap(&storage, (vec![1], vec![]))?;
    }
    batch.finish()?;

    let mut nodes = start(&store)?;
    for node in &mut nodes {
        node.raw_mut()?.campaign()?;
    }
    for key in 0..WRITES {
        for node in &mut nodes {
            node.propose(format!("key{key}=value").into_bytes())?;
            // No message to send: each group here has one voter.
            node.poll(Waker::noop(), drop)?;
        }
    }
    nodes.iter_mut().try_for_each(|node| node.drive(drop))?;
    let saves = store.stats().saves_per_flush;
    println!("{} saves of {SHARDS} groups shared {} flushes", saves.sum, saves.count);

    drop((nodes, store));
    let mut nodes = start(&Store::open(dir.path())?)?;
    nodes.iter_mut().try_for_each(|node| node.drive(drop))?;
    let keys: usize = nodes.iter().map(|node| node.machine().map.len()).sum();
    println!("reopened, they hold {keys} keys");
    assert_eq!(keys, SHARDS as usize * WRITES);
    Ok(())
}

fn start(store: &Store) -> raft_disk::Result<Vec<Node<KeyValues>>> {
    let logger = slog::Logger::root(slog::Discard, slog::o!());
    let start = |shard| {
        Node::new(store.group(shard)?, &raft::Config::new(1), KeyValues::default(), &logger)
    };
    store.groups().into_iter().map(start).collect()
}
