//! Nodes on simulated disks, with no thread and no clock, and the invariants that they must keep.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use fastrand::Rng;
use protobuf::Message as _;
use raft::eraftpb::{ConfChangeType, ConfChangeV2, ConfState, Message, MessageType};
use raft::{GetEntriesContext, Storage};
use raft_disk::testing::SimFileSystem;
use raft_disk::{Error, Node, NodeOptions, Options};

use crate::machine::{Commands, Machine, State};

pub const FOUNDERS: [u64; 3] = [1, 2, 3];
const ELECTION_TICKS: usize = 10;

type Jobs = Arc<Mutex<VecDeque<Box<dyn FnOnce() + Send>>>>;

pub struct Host {
    pub disk: SimFileSystem,
    pub node: Option<Node<Machine>>,
    machine_disk: Option<Rc<RefCell<State>>>,
    jobs: Jobs,
}

pub struct World {
    pub rng: Rng,
    pub hosts: BTreeMap<u64, Host>,
    pub network: VecDeque<Message>,
    pub options: Options,
    pub node_options: NodeOptions,
    pub history: Rc<RefCell<Commands>>,
    /// Whether disks have been set to fail, so that errors are expected.
    pub faulty: bool,
    pub snapshots_delivered: u64,
    proposals: u64,
    leaders: BTreeMap<u64, u64>,
    votes: BTreeMap<(u64, u64), u64>,
    committed_terms: BTreeMap<u64, u64>,
}

impl World {
    /// Nodes 1 to `hosts`, none started. With `durable`, their machines are durable by themselves.
    pub fn new(seed: u64, hosts: u64, durable: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let host = |id| {
            let machine_disk = durable.then(Rc::default);
            (
                id,
                Host {
                    disk: SimFileSystem::new(rng.u64(..)),
                    node: None,
                    machine_disk,
                    jobs: Jobs::default(),
                },
            )
        };
        World {
            hosts: (1..=hosts).map(host).collect(),
            rng,
            network: VecDeque::new(),
            options: Options::new()
                .segment_bytes(16 << 10)
                .cache_bytes(2 << 10)
                .snapshot_chunk_bytes(200),
            node_options: NodeOptions::new().compact_after(30, u64::MAX).keep_entries(3),
            history: Rc::default(),
            faulty: false,
            snapshots_delivered: 0,
            proposals: 0,
            leaders: BTreeMap::new(),
            votes: BTreeMap::new(),
            committed_terms: BTreeMap::new(),
        }
    }

    pub fn host(&mut self, id: u64) -> &mut Host {
        self.hosts.get_mut(&id).unwrap()
    }

    pub fn node(&mut self, id: u64) -> &mut Node<Machine> {
        self.host(id).node.as_mut().unwrap()
    }

    pub fn ids(&self) -> Vec<u64> {
        self.hosts.keys().copied().collect()
    }

    pub fn start(&mut self, id: u64) {
        let host = &self.hosts[&id];
        if host.node.is_some() {
            return;
        }
        let options =
            self.options.clone().file_system(host.disk.process()).without_threads().identity(1, id);
        let jobs = host.jobs.clone();
        let node_options =
            self.node_options.clone().spawn_with(move |job| jobs.lock().unwrap().push_back(job));
        let machine = Machine::new(self.history.clone(), host.machine_disk.clone());
        let config = raft::Config {
            id,
            election_tick: ELECTION_TICKS,
            heartbeat_tick: 1,
            pre_vote: true,
            check_quorum: true,
            max_size_per_msg: 500,
            ..Default::default()
        };
        let started = options.open_or_create("/node").and_then(|storage| {
            if FOUNDERS.contains(&id) && storage.last_index()? == 0 {
                storage.bootstrap((FOUNDERS, []))?;
            }
            Node::with_options(
                storage,
                &config,
                machine,
                &slog::Logger::root(slog::Discard, slog::o!()),
                node_options,
            )
        });
        match started {
            Ok(node) => self.host(id).node = Some(node),
            Err(error) => self.fail(id, error),
        }
    }

    /// Stops a node by a power cut, or else by killing its process.
    pub fn crash(&mut self, id: u64, power_cut: bool) {
        let host = self.host(id);
        if power_cut {
            host.disk.power_cut();
        } else {
            host.disk.kill()
        }
        host.node = None;
        host.jobs.lock().unwrap().clear();
    }

    fn fail(&mut self, id: u64, error: Error) {
        let is_disk_fault =
            matches!(error, Error::Io { .. } | Error::Stopped { .. } | Error::NoSpace { .. });
        assert!(self.faulty && is_disk_fault, "node {id}: {error}");
        if !matches!(error, Error::NoSpace { .. }) {
            let power_cut = self.rng.bool();
            self.crash(id, power_cut);
        }
    }

    /// Runs a node's loop once, if it is up. Blocking leaves nothing in flight.
    pub fn poll(&mut self, id: u64, blocking: bool) {
        let Some(node) = &mut self.host(id).node else { return };
        let mut sent = Vec::new();
        let send = |message| sent.push(message);
        let result = if blocking { node.drive(send) } else { node.poll(Waker::noop(), send) };
        sent.into_iter().for_each(|message| self.send(message));
        match result {
            Ok(()) => self.check_node(id),
            Err(error) => self.fail(id, error),
        }
    }

    /// Runs a little of what would be a node's other threads.
    pub fn background(&mut self, id: u64) {
        let host = self.host(id);
        let job = host.jobs.lock().unwrap().pop_front();
        job.into_iter().for_each(|job| job());
        if let Some(node) = &host.node {
            node.storage().store().run_background();
        }
    }

    pub fn tick(&mut self, id: u64) {
        // Raft would draw this from the system's randomness.
        let timeout = self.rng.usize(ELECTION_TICKS..2 * ELECTION_TICKS);
        let Some(node) = &mut self.host(id).node else { return };
        if let Ok(raw) = node.raw_mut() {
            raw.raft.set_randomized_election_timeout(timeout);
        }
        if let Err(error) = node.tick() {
            self.fail(id, error);
        }
    }

    fn send(&mut self, message: Message) {
        assert!(message.compute_size() < 2000, "a message is not bounded by its chunk or limit");
        let vote = match message.get_msg_type() {
            MessageType::MsgRequestVote => Some(message.from),
            MessageType::MsgRequestVoteResponse if !message.reject => Some(message.to),
            _ => None,
        };
        if let Some(vote) = vote {
            let earlier = *self.votes.entry((message.from, message.term)).or_insert(vote);
            assert_eq!(earlier, vote, "node {} voted twice in term {}", message.from, message.term);
        }
        self.network.push_back(message);
    }

    pub fn deliver(&mut self, message: Message) {
        self.snapshots_delivered += u64::from(message.get_msg_type() == MessageType::MsgSnapshot);
        if let Some(node) = &mut self.host(message.to).node {
            let stepped = node.step(message);
            assert!(
                matches!(stepped, Ok(()) | Err(Error::Raft(_) | Error::NoSpace { .. })),
                "{stepped:?}"
            );
        }
    }

    /// One tick of a healthy world, in which only the messages that `passes` arrive.
    pub fn round(&mut self, mut passes: impl FnMut(&Message) -> bool) {
        for id in self.ids() {
            self.tick(id);
            self.background(id);
            self.poll(id, true);
            self.host(id).node.iter().for_each(|node| node.machine().flush());
        }
        for message in std::mem::take(&mut self.network) {
            if passes(&message) {
                self.deliver(message);
            }
        }
    }

    pub fn run_until(&mut self, what: &str, mut is_done: impl FnMut(&mut Self) -> bool) {
        for _ in 0..3000 {
            if is_done(self) {
                return;
            }
            self.round(|_| true);
        }
        let nodes: Vec<_> = self.hosts.values().filter_map(|host| host.node.as_ref()).collect();
        panic!(
            "never: {what}: {:#?}",
            nodes
                .iter()
                .map(|node| node.raw().status())
                .map(|s| (s.id, s.hs, s.ss, s.applied))
                .collect::<Vec<_>>()
        );
    }

    /// The leader of the highest term.
    pub fn leader(&self) -> Option<u64> {
        let leaders = self
            .hosts
            .values()
            .filter_map(|host| host.node.as_ref())
            .filter(|node| node.is_leader());
        leaders.map(|node| &node.raw().raft).max_by_key(|raft| raft.term).map(|raft| raft.id)
    }

    pub fn membership(&mut self, id: u64) -> ConfState {
        self.node(id).raw().raft.prs().conf().to_conf_state()
    }

    pub fn propose(&mut self) {
        let Some(leader) = self.leader() else { return };
        self.proposals += 1;
        let command = format!("{:0width$}", self.proposals, width = self.rng.usize(1..120));
        let _ = self.node(leader).propose(command.into_bytes());
    }

    pub fn change_membership(
        &mut self,
        changes: &[(ConfChangeType, u64)],
        adjust: impl FnOnce(&mut ConfChangeV2),
    ) {
        let Some(leader) = self.leader() else { return };
        let mut change = ConfChangeV2::default();
        for &(kind, id) in changes {
            change.mut_changes().push(raft_proto::new_conf_change_single(id, kind));
        }
        adjust(&mut change);
        let _ = self.node(leader).raw_mut().map(|raw| raw.propose_conf_change(Vec::new(), change));
    }

    /// One leader a term; one entry for each committed index; and a leader has all of those.
    fn check_node(&mut self, id: u64) {
        let node = self.hosts[&id].node.as_ref().unwrap();
        let (raft, log) = (&node.raw().raft, &node.raw().raft.raft_log);
        if node.is_leader() {
            assert_eq!(
                *self.leaders.entry(raft.term).or_insert(id),
                id,
                "two leaders in term {}",
                raft.term
            );
        }
        for index in log.first_index() - 1..=log.committed {
            let term = log.term(index).unwrap();
            assert_eq!(
                *self.committed_terms.entry(index).or_insert(term),
                term,
                "committed entry {index} changed"
            );
        }
        if node.is_leader()
            && self.leaders.last_key_value().is_some_and(|(&newest, _)| newest == raft.term)
        {
            let (&index, &term) = self.committed_terms.last_key_value().unwrap();
            assert_eq!(log.term(index).unwrap(), term, "leader {id} lacks committed entry {index}");
        }
    }

    /// Where two stored logs have an entry of the same index and term, they agree up to it.
    pub fn check_logs_match(&self) {
        let logs = self.hosts.values().filter_map(|host| host.node.as_ref()).map(|node| {
            let (storage, context) = (node.storage(), GetEntriesContext::empty(false));
            let (first, last) = (storage.first_index().unwrap(), storage.last_index().unwrap());
            let entries = storage.entries(first, last + 1, None, context).unwrap();
            entries.into_iter().map(|entry| (entry.index, entry)).collect::<BTreeMap<_, _>>()
        });
        let logs: Vec<_> = logs.collect();
        for (a, b) in logs.iter().flat_map(|a| logs.iter().map(move |b| (a, b))) {
            let shared = a.iter().rev().filter_map(|(index, entry)| Some((entry, b.get(index)?)));
            shared.skip_while(|(a, b)| a.term != b.term).for_each(|(a, b)| assert_eq!(a, b));
        }
    }
}
