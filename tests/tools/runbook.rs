//! The procedures of docs/operations.md, walked by real nodes on real directories.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::path::PathBuf;

use raft::eraftpb::{ConfChange, ConfChangeType, Entry};
use raft_disk::inspect::Inspector;
use raft_disk::{DiskStorage, Error, Identity, Node, Options, SnapshotReader, StateMachine, View};

/// All that was applied, one after the other.
#[derive(Default)]
struct Tape(Vec<u8>);

impl StateMachine for Tape {
    fn apply(&mut self, entry: &Entry) -> io::Result<()> {
        self.0.write_all(&entry.data)
    }

    fn freeze(&mut self) -> io::Result<View> {
        let tape = self.0.clone();
        Ok(Box::new(move |writer| writer.write_all(&tape)))
    }

    fn restore(&mut self, snapshot: &mut SnapshotReader) -> io::Result<()> {
        self.0.clear();
        snapshot.read_to_end(&mut self.0).map(drop)
    }
}

struct Cluster {
    root: tempfile::TempDir,
    nodes: BTreeMap<u64, Node<Tape>>,
    acknowledged: Vec<u8>,
}

impl Cluster {
    /// Nodes 1 to 3 of cluster 7, with a snapshot and then membership changes in their logs.
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let mut cluster = Cluster { root, nodes: BTreeMap::new(), acknowledged: Vec::new() };
        for id in 1..=3 {
            let storage = Options::new().identity(7, id).create(cluster.dir(id)).unwrap();
            storage.bootstrap((vec![1, 2, 3], vec![])).unwrap();
            cluster.start(id, storage);
        }
        cluster.write(5);
        cluster.nodes.values_mut().for_each(Node::compact);
        cluster.until(|nodes| {
            nodes.values().all(|it| it.storage().open_snapshot().unwrap().is_some())
        });
        cluster.change(ConfChangeType::AddLearnerNode, 8);
        cluster.write(5);
        cluster.change(ConfChangeType::RemoveNode, 8);
        cluster.change(ConfChangeType::AddLearnerNode, 9);
        cluster.write(5);
        cluster
    }

    fn dir(&self, name: impl ToString) -> PathBuf {
        self.root.path().join(name.to_string())
    }

    fn start(&mut self, id: u64, storage: DiskStorage) {
        let config = raft::Config { id, pre_vote: true, ..Default::default() };
        let logger = slog::Logger::root(slog::Discard, slog::o!());
        self.nodes.insert(id, Node::new(storage, &config, Tape::default(), &logger).unwrap());
    }

    fn until(&mut self, mut holds: impl FnMut(&BTreeMap<u64, Node<Tape>>) -> bool) {
        for round in 0..100_000 {
            if holds(&self.nodes) {
                return;
            }
            let mut messages = Vec::new();
            for node in self.nodes.values_mut() {
                if round % 4 == 3 {
                    node.tick().unwrap();
                    std::thread::sleep(std::time::Duration::from_micros(100));
                }
                node.drive(|message| messages.push(message)).unwrap();
            }
            for message in messages {
                self.nodes
                    .get_mut(&message.to)
                    .into_iter()
                    .for_each(|it| it.step(message.clone()).unwrap());
            }
        }
        panic!("the cluster never got there");
    }

    fn leader(&mut self) -> &mut Node<Tape> {
        let is_ready = |node: &Node<Tape>| {
            node.is_leader() && node.applied() == node.raw().raft.raft_log.last_index()
        };
        self.until(|nodes| nodes.values().any(is_ready));
        self.nodes.values_mut().find(|node| node.is_leader()).unwrap()
    }

    /// Returns once every running node has all the writes so far, and nothing else.
    fn write(&mut self, count: usize) {
        for _ in 0..count {
            let data = format!("<write at {}>", self.acknowledged.len()).into_bytes();
            self.acknowledged.extend(&data);
            self.leader().propose(data).unwrap();
        }
        let expected = self.acknowledged.clone();
        self.until(|nodes| nodes.values().all(|node| node.machine().0 == expected));
    }

    fn change(&mut self, kind: ConfChangeType, node_id: u64) {
        let mut change = ConfChange { node_id, ..Default::default() };
        change.set_change_type(kind);
        let mut request = self.leader().handle().propose_conf_change(Vec::new(), change);
        self.until(|_| request.try_take().map(Result::unwrap).is_some());
        self.write(1);
    }

    fn assert_members(&mut self, expected: &[u64]) {
        self.write(2);
        for node in self.nodes.values() {
            let mut conf = node.raw().raft.prs().conf().to_conf_state();
            conf.voters.extend(&conf.learners);
            conf.voters.sort();
            assert_eq!(conf.voters, expected);
        }
    }
}

#[test]
fn a_node_that_lost_entries_rejoins_under_a_new_id() {
    let mut cluster = Cluster::new();
    cluster.nodes.remove(&3);
    let files = std::fs::read_dir(cluster.dir(3)).unwrap().map(|file| file.unwrap().path());
    let segment = files.filter(|path| path.extension().unwrap() == "log").min().unwrap();
    std::fs::remove_file(segment).unwrap();

    let inspector = Inspector::new(cluster.dir(3));
    inspector.repair().unwrap().apply().unwrap();
    assert!(matches!(DiskStorage::open(cluster.dir(3)), Err(Error::Quarantined { .. })));
    for used in [0, 2, 3] {
        assert!(matches!(inspector.rejoin(used, None), Err(Error::Invalid { .. })));
    }
    inspector.rejoin(4, None).unwrap().apply().unwrap();
    let as_before = Options::new().identity(7, 3).open(cluster.dir(3));
    assert!(matches!(as_before, Err(Error::WrongIdentity { .. })));

    cluster.change(ConfChangeType::RemoveNode, 3);
    cluster.start(4, Options::new().identity(7, 4).open(cluster.dir(3)).unwrap());
    cluster.change(ConfChangeType::AddNode, 4);
    cluster.assert_members(&[1, 2, 4, 9]);
}

#[test]
fn after_a_lost_quorum_no_restart_or_joiner_sees_the_old_membership() {
    let mut cluster = Cluster::new();
    cluster.nodes.clear();
    let inspector = Inspector::new(cluster.dir(1));
    let without_itself = inspector.force_membership((vec![2], vec![]), None, None);
    assert!(matches!(without_itself, Err(Error::Invalid { .. })));
    let operation = inspector.force_membership((vec![1, 5], vec![]), None, None).unwrap();
    assert_eq!(operation.apply().unwrap().groups[0].emptied.len(), 3);

    cluster.start(1, DiskStorage::open(cluster.dir(1)).unwrap());
    cluster.start(5, DiskStorage::create(cluster.dir(5)).unwrap());
    cluster.assert_members(&[1, 5]);
    cluster.nodes.clear();
    for id in [1, 5] {
        cluster.start(id, DiskStorage::open(cluster.dir(id)).unwrap());
    }
    cluster.assert_members(&[1, 5]);
}

#[test]
fn a_backup_taken_under_load_founds_a_cluster_with_every_earlier_write() {
    let mut cluster = Cluster::new();
    let follower = cluster.nodes.values().find(|node| !node.is_leader()).unwrap();
    let (store, to) = (follower.storage().store().clone(), cluster.dir("backup"));
    let before = cluster.acknowledged.clone();
    let backup = std::thread::spawn(move || store.backup(to));
    while !backup.is_finished() {
        cluster.nodes.values_mut().for_each(Node::compact);
        cluster.write(3);
    }
    backup.join().unwrap().unwrap();
    cluster.nodes.clear();

    Inspector::new(cluster.dir("backup")).backup(cluster.dir(11)).unwrap();
    let (inspector, identity) =
        (Inspector::new(cluster.dir(11)), Identity { cluster: 8, node: 11 });
    inspector.force_membership((vec![11], vec![]), None, Some(identity)).unwrap().apply().unwrap();
    cluster.start(11, Options::new().identity(8, 11).open(cluster.dir(11)).unwrap());
    let restored = cluster.leader().machine().0.clone();
    assert!(restored.starts_with(&before) && cluster.acknowledged.starts_with(&restored));

    cluster.acknowledged = restored;
    cluster.change(ConfChangeType::AddLearnerNode, 12);
    cluster.start(12, DiskStorage::create(cluster.dir(12)).unwrap());
    cluster.assert_members(&[11, 12]);
}

#[test]
fn a_log_that_begins_at_one_is_compacted_so_that_joiners_get_a_snapshot() {
    use raft::Storage;
    for first_is_empty in [true, false] {
        let dir = tempfile::tempdir().unwrap();
        let mut entries = [1, 2].map(|index| crate::fixture::entry(index, 1));
        if first_is_empty {
            entries[0].data.clear();
        }
        DiskStorage::create(&dir).unwrap().save(&entries, None).unwrap();
        let inspector = Inspector::new(dir.path());
        let forced = inspector.force_membership((vec![1], vec![]), None, None);
        assert_eq!(forced.and_then(|operation| operation.apply()).is_ok(), first_is_empty);
        let first = DiskStorage::open(&dir).unwrap().first_index().unwrap();
        assert_eq!(first, if first_is_empty { 2 } else { 1 });
    }
}
