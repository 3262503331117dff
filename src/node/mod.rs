//! The Ready loop, written once.

mod compactor;
mod machine;
mod transfer;

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Waker};

use raft::eraftpb::{ConfChangeV2, Entry, Message};
use raft::{Config, NO_LIMIT, RawNode, ReadState, Ready, StateRole};
use slog::{Logger, warn};

use self::compactor::Compactor;
pub use self::compactor::NodeOptions;
pub use self::machine::{StateMachine, View};
pub use self::transfer::{TransferProgress, Transfers};
use crate::error::{Error, Identity, Result};
use crate::format::conf_change;
use crate::store::{DiskStorage, Pending};

/// Raft's default is no limit, which after a restart would read the whole log at once.
const APPLIED_AT_ONCE: u64 = 16 << 20;

/// A Raft node that does the order of writes, restarts, membership changes, snapshots, their
/// transfer and compaction. The application brings a [`StateMachine`], messages and ticks.
///
/// After any input, call [`drive`](Self::drive), which blocks on the disk, or [`poll`](Self::poll),
/// which mostly does not. If either fails with [`Error::NoSpace`], the node takes no input until a later
/// call finds room. After any other error of theirs, drop the node and open the store again.
///
/// Dropping it waits for a local snapshot that is being written.
pub struct Node<M> {
    raw: RawNode<DiskStorage>,
    storage: DiskStorage,
    machine: M,
    logger: Logger,
    applied: u64,
    unfinished: VecDeque<Unfinished>,
    /// The term and vote that are known to be durable.
    durable_vote: (u64, u64),
    reads: Vec<ReadState>,
    condition: Condition,
    waker: Option<Waker>,
    // Dropped before the compactor, whose threads may be waiting for a transfer to read.
    transfers: Transfers,
    compactor: Compactor,
}

/// A Ready that is not yet durable.
struct Unfinished {
    number: u64,
    pending: Pending,
    vote: (u64, u64),
    messages: Vec<Message>,
}

enum Condition {
    Running,
    /// Raft has given out this Ready, and must not be touched until it is stored.
    OutOfSpace(Box<Ready>),
    Failed,
}

impl<M: StateMachine> Node<M> {
    /// Starts or restarts a node, and brings `machine` to where the store says that it must be.
    /// `config.applied` is set here. `config.id` must be that of the store's identity, if it has one.
    pub fn new(storage: DiskStorage, config: &Config, machine: M, logger: &Logger) -> Result<Self> {
        Self::with_options(storage, config, machine, logger, NodeOptions::default())
    }

    /// [`new`](Self::new) with other than the default options.
    pub fn with_options(
        storage: DiskStorage,
        config: &Config,
        mut machine: M,
        logger: &Logger,
        options: NodeOptions,
    ) -> Result<Self> {
        config.validate()?;
        if let Some(found) = storage.store().identity().filter(|found| found.node != config.id) {
            let expected = Identity { node: config.id, ..found };
            return Err(Error::WrongIdentity { expected, found: Some(found) });
        }
        let restart = storage.restart_at(machine.durable_index().unwrap_or(0))?;
        if let Some(mut snapshot) = restart.snapshot {
            machine.restore(&mut snapshot)?;
        }
        let mut config = Config { applied: restart.applied, ..config.clone() };
        if config.max_committed_size_per_ready == NO_LIMIT {
            config.max_committed_size_per_ready = APPLIED_AT_ONCE;
        }
        let raw = RawNode::new(&config, storage.clone(), logger)?;
        Ok(Node {
            compactor: Compactor::new(storage.clone(), options, logger.clone(), restart.applied),
            durable_vote: (raw.raft.term, raw.raft.vote),
            raw,
            storage,
            machine,
            logger: logger.clone(),
            applied: restart.applied,
            unfinished: VecDeque::new(),
            reads: Vec::new(),
            condition: Condition::Running,
            waker: None,
            transfers: Transfers::new(),
        })
    }

    /// Takes a message from another node. An error concerns this message alone.
    pub fn step(&mut self, message: Message) -> Result<()> {
        self.raw_mut()?;
        self.transfers.step(&mut self.raw, message)
    }

    /// Advances raft's clock by one tick.
    pub fn tick(&mut self) -> Result<()> {
        if let Condition::Running = self.condition {
            // Raft panics if a lone voter wins an election with entries that are not durable.
            let log = &self.raw.raft.raft_log;
            if self.is_leader() || log.persisted >= log.last_index() {
                self.raw.tick();
            }
            self.transfers.tick(&self.raw);
        }
        self.compactor.tick()
    }

    /// Proposes a command. It has taken effect once the state machine is given it.
    pub fn propose(&mut self, data: Vec<u8>) -> Result<()> {
        crate::limits::check("an entry's size", data.len() as u64, crate::limits::ENTRY_BYTES)?;
        if data.is_empty() {
            return Err(Error::Invalid {
                what: "proposal",
                reason: "an empty entry is raft's own",
            });
        }
        Ok(self.raw_mut()?.propose(Vec::new(), data)?)
    }

    /// Does all that is due, waiting for the disk, and gives `send` the messages for other nodes.
    pub fn drive(&mut self, mut send: impl FnMut(Message)) -> Result<()> {
        self.run(None, &mut send)
    }

    /// Does what is due without waiting for the log to be flushed or read, and has `waker` woken
    /// when there is more. It still waits to record a membership change, to move or install a
    /// snapshot, to read old entries for applying, and while other groups have filled the store's queue.
    pub fn poll(&mut self, waker: &Waker, mut send: impl FnMut(Message)) -> Result<()> {
        if self.waker.as_ref().is_none_or(|known| !known.will_wake(waker)) {
            self.storage.fetch_in_background(self.waker.insert(waker.clone()).clone());
        }
        self.run(Some(waker), &mut send)
    }

    /// The answers to `RawNode::read_index` that the state machine has now caught up with.
    pub fn take_reads(&mut self) -> Vec<ReadState> {
        self.reads.extract_if(.., |read| read.index <= self.applied).collect()
    }

    /// Has the log compacted as far as it can be, with a snapshot first if the state needs one.
    pub fn compact(&mut self) {
        self.compactor.force();
    }

    /// Whether this node believes that it leads.
    pub fn is_leader(&self) -> bool {
        self.raw.raft.state == StateRole::Leader
    }

    /// The index that the state machine has reached.
    pub fn applied(&self) -> u64 {
        self.applied
    }

    /// The snapshot transfers under way.
    pub fn transfers(&self) -> Vec<TransferProgress> {
        self.transfers.progress()
    }

    /// The state machine.
    pub fn machine(&self) -> &M {
        &self.machine
    }

    /// The state machine, for whatever is not replicated: handing out results, say.
    pub fn machine_mut(&mut self) -> &mut M {
        &mut self.machine
    }

    /// The node's storage.
    pub fn storage(&self) -> &DiskStorage {
        &self.storage
    }

    /// Raft itself, to look at.
    pub fn raw(&self) -> &RawNode<DiskStorage> {
        &self.raw
    }

    /// Raft itself, to campaign, change the membership, read or transfer leadership. Leave Readys
    /// to the node. It fails while the node takes no input.
    pub fn raw_mut(&mut self) -> Result<&mut RawNode<DiskStorage>> {
        match self.condition {
            Condition::Running => Ok(&mut self.raw),
            Condition::OutOfSpace(_) => {
                Err(Error::NoSpace { path: self.storage.store().path().into() })
            }
            Condition::Failed => Err(FAILED),
        }
    }

    /// Without a waker it blocks.
    fn run(&mut self, waker: Option<&Waker>, send: &mut impl FnMut(Message)) -> Result<()> {
        let result = self.work(waker, send);
        if result.is_err() && !matches!(self.condition, Condition::OutOfSpace(_)) {
            self.condition = Condition::Failed;
        }
        result
    }

    fn work(&mut self, waker: Option<&Waker>, send: &mut impl FnMut(Message)) -> Result<()> {
        let background = waker.or(self.waker.as_ref()).unwrap_or(Waker::noop()).clone();
        match std::mem::replace(&mut self.condition, Condition::Running) {
            Condition::Running => {}
            Condition::Failed => return Err(FAILED),
            Condition::OutOfSpace(ready) => {
                self.compactor.poll(
                    &mut self.machine,
                    self.applied,
                    &mut self.transfers,
                    &background,
                )?;
                self.handle(*ready, waker, send)?;
            }
        }
        for context in self.storage.take_fetched() {
            self.raw.on_entries_fetched(context);
        }
        loop {
            self.finish_durable(waker, send)?;
            let is_held_up = !self.unfinished.is_empty() && self.storage.is_backlogged();
            if is_held_up || !self.raw.has_ready() {
                break;
            }
            let ready = self.raw.ready();
            self.handle(ready, waker, send)?;
        }
        self.compactor.poll(&mut self.machine, self.applied, &mut self.transfers, &background)?;
        self.transfers.poll(&mut self.raw, &background, send);
        Ok(())
    }

    fn handle(
        &mut self,
        mut ready: Ready,
        waker: Option<&Waker>,
        send: &mut impl FnMut(Message),
    ) -> Result<()> {
        // A leader sends while it writes. A lone voter leads before its term is durable, though,
        // and after a crash would lead in that term again with other entries.
        let vote = (self.raw.raft.term, self.raw.raft.vote);
        if vote == self.durable_vote {
            self.send_all(ready.take_messages(), send);
        }
        let stored = match waker {
            Some(_) if ready.snapshot().is_empty() => self.storage.submit(&ready).map(Some),
            _ => self.storage.persist(&ready).map(|()| None),
        };
        let pending = match stored {
            Err(error @ Error::NoSpace { .. }) => {
                self.condition = Condition::OutOfSpace(Box::new(ready));
                self.transfers.abandon();
                self.compactor.force();
                return Err(error);
            }
            stored => stored?,
        };
        if !ready.snapshot().is_empty() {
            let index = ready.snapshot().get_metadata().index;
            self.machine.restore(
                &mut self.storage.open_snapshot()?.ok_or(Error::SnapshotMissing { index })?,
            )?;
            self.applied = index;
            self.compactor.rebase(index);
        }
        ready.take_committed_entries().iter().try_for_each(|entry| self.apply(entry))?;
        self.reads.append(&mut ready.take_read_states());

        let mut messages = ready.take_messages();
        messages.append(&mut ready.take_persisted_messages());
        let pending = pending.unwrap_or_else(|| self.storage.store().batch().submit());
        self.unfinished.push_back(Unfinished { number: ready.number(), pending, vote, messages });
        self.raw.advance_append_async(ready);
        Ok(())
    }

    fn apply(&mut self, entry: &Entry) -> Result<()> {
        match conf_change::decode(entry) {
            None if entry.data.is_empty() && entry.context.is_empty() => {}
            None => self.machine.apply(entry)?,
            Some(change) => self.change_membership(entry.index, change.ok())?,
        }
        self.applied = entry.index;
        self.compactor.count(entry.data.len() + entry.context.len());
        Ok(())
    }

    fn change_membership(&mut self, index: u64, change: Option<ConfChangeV2>) -> Result<()> {
        let made =
            change.and_then(|change| Some((self.raw.apply_conf_change(&change).ok()?, change)));
        let Some((membership, change)) = made else {
            // Every node passes over it alike.
            warn!(self.logger, "passed over a bad membership change"; "index" => index);
            return Ok(());
        };
        // Raft lets a leader that is no longer a voter stay on, and then panics at its next commit.
        let raft = &mut self.raw.raft;
        if raft.state != StateRole::Follower && !raft.promotable() {
            raft.become_follower(raft.term, raft::INVALID_ID);
        }
        self.storage.set_membership(index, &membership)?;
        Ok(self.machine.membership_changed(index, &change, &membership)?)
    }

    /// Tells raft of the Readys that have become durable, and lets their messages go.
    fn finish_durable(
        &mut self,
        waker: Option<&Waker>,
        send: &mut impl FnMut(Message),
    ) -> Result<()> {
        while let Some(Unfinished { pending, .. }) = self.unfinished.front_mut() {
            match waker.map(Context::from_waker) {
                None => pending.wait()?,
                Some(mut context) => {
                    if Pin::new(pending).poll(&mut context)?.is_pending() {
                        break;
                    }
                }
            }
            let Unfinished { number, vote, messages, .. } =
                self.unfinished.pop_front().expect("just seen");
            self.durable_vote = vote;
            self.raw.on_persist_ready(number);
            self.send_all(messages, send);
        }
        // A restored snapshot is ahead of what raft counts as durable, until its Ready is reported.
        self.raw.advance_apply_to(self.applied.min(self.raw.raft.raft_log.persisted));
        Ok(())
    }

    fn send_all(&mut self, messages: Vec<Message>, send: &mut impl FnMut(Message)) {
        messages
            .into_iter()
            .filter_map(|message| self.transfers.send(&self.storage, message))
            .for_each(send);
    }
}

const FAILED: Error =
    Error::Invalid { what: "node", reason: "it has failed, and must be started anew" };

impl<M> std::fmt::Debug for Node<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Node")
            .field("id", &self.raw.raft.id)
            .field("applied", &self.applied)
            .finish_non_exhaustive()
    }
}
