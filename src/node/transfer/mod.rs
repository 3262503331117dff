//! Snapshot transfer as ordinary raft messages.
//!
//! The sender holds raft's `MsgSnapshot` back and offers the body. The receiver names the offset to
//! go on from, and acknowledges parts as it verifies them. Any silence is met by offering again,
//! which is also how a transfer resumes after a broken link or a restart. Raft's own message goes
//! last, when the body is durable at the receiver.

mod receiver;
mod sender;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Waker;

use raft::eraftpb::{Message, MessageType};
use raft::{ProgressState, RawNode, SnapshotStatus, StateRole};
use slog::warn;

use self::receiver::Receiver;
use self::sender::{Outcome, Sender};
use crate::error::{Error, Result};
use crate::format::packet::{Kind, Packet};
use crate::store::{DiskStorage, OutgoingSnapshot};

/// Packets have a type that `RawNode::step` refuses, should one ever get there.
const PACKET: MessageType = MessageType::MsgSnapStatus;

/// The most that is sent and not yet acknowledged.
const WINDOW_BYTES: u64 = 2 << 20;
const WINDOW_PARTS: usize = 64;

/// A transfer has stalled after this many election timeouts without progress.
const PATIENCE: usize = 10;

/// Sends and receives a node's snapshots through the transport that it already has.
///
/// No message is much larger than one chunk, 256 KiB by default, and they may be lost, repeated or
/// reordered. [`Node`](crate::Node) uses this; a hand-written loop passes every message through
/// [`step`](Self::step) or [`send`](Self::send), and calls [`tick`](Self::tick) and
/// [`poll`](Self::poll).
#[derive(Debug, Default)]
pub struct Transfers {
    senders: BTreeMap<u64, Sender>,
    receiver: Receiver,
    /// Live snapshots that raft has not asked for yet, with their age in ticks.
    offers: Vec<(OutgoingSnapshot, usize)>,
    catching_up: BTreeMap<u64, CatchUp>,
    replies: Vec<Message>,
    /// Recipients whose failure raft has yet to hear of. It tries again after a heartbeat.
    failed: Vec<u64>,
}

/// A follower that has its snapshot, and still needs the log after it.
#[derive(Debug)]
struct CatchUp {
    pin: Arc<u64>,
    /// The commit index at the last tick.
    goal: u64,
    idle_ticks: usize,
}

/// How far a transfer to or from another node has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TransferProgress {
    /// The other node.
    pub peer: u64,
    /// Whether this node is the sender.
    pub outgoing: bool,
    /// The snapshot's index.
    pub index: u64,
    /// The bytes that the receiver has verified.
    pub bytes: u64,
    /// All the bytes, unless the snapshot is still being written.
    pub total: Option<u64>,
}

fn message(from: u64, to: u64, term: u64, id: u64, kind: Kind) -> Message {
    let mut message = Message::default();
    message.set_msg_type(PACKET);
    (message.from, message.to, message.term) = (from, to, term);
    message.set_context(Packet { id, kind }.encode().into());
    message
}

impl Transfers {
    /// No transfer is under way.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes the place of `RawNode::step`. A packet is handled here, and a `MsgSnapshot` whose body
    /// is not here is dropped.
    pub fn step(&mut self, raw: &mut RawNode<DiskStorage>, message: Message) -> Result<()> {
        if message.get_msg_type() == PACKET
            && let Ok(packet) = Packet::decode(&message.context)
        {
            if !matches!(packet.kind, Kind::Offer | Kind::Data { .. }) {
                self.senders
                    .get_mut(&message.from)
                    .into_iter()
                    .for_each(|sender| sender.hear(packet));
            } else if let Some(reply) = self.receiver.hear(raw, &message, packet) {
                self.replies.push(self::message(
                    raw.raft.id,
                    message.from,
                    raw.raft.term,
                    packet.id,
                    reply,
                ));
            }
            return Ok(());
        }
        if message.get_msg_type() == MessageType::MsgSnapshot
            && !raw.store().has_snapshot(message.get_snapshot())
        {
            return Ok(());
        }
        // Other nodes are trusted to follow the protocol. These few would make raft panic outright.
        let reason = match message.get_msg_type() {
            MessageType::MsgPropose | MessageType::MsgReadIndex if message.entries.is_empty() => {
                "it has no entry"
            }
            MessageType::MsgHeartbeat
                if message.term >= raw.raft.term
                    && message.commit > raw.raft.raft_log.last_index() =>
            {
                "it commits entries that this node lacks: has its store been replaced?"
            }
            _ => return Ok(raw.step(message)?),
        };
        Err(Error::Invalid { what: "message", reason })
    }

    /// Looks at a message that raft wants sent. It comes back, unless it begins a transfer.
    pub fn send(&mut self, storage: &DiskStorage, message: Message) -> Option<Message> {
        if message.get_msg_type() != MessageType::MsgSnapshot {
            return Some(message);
        }
        let snapshot = message.get_snapshot();
        let (engine, to) = (storage.engine(), message.to);
        let sender = match self.offers.iter().position(|(body, _)| body.is_body_of(snapshot)) {
            Some(at) => Some(Sender::new(message, self.offers.remove(at).0, None)),
            None => engine.sending().take().and_then(|slot| {
                let body = storage.send_snapshot(snapshot).inspect_err(|error| {
                    warn!(engine.options().logger, "a snapshot was not sent"; "to" => to, "reason" => %error);
                });
                Some((body.ok()?, slot))
            }).map(|(body, slot)| Sender::new(message, body, Some(slot))),
        };
        match sender {
            Some(sender) => _ = self.senders.insert(to, sender),
            None => self.failed.push(to),
        }
        None
    }

    /// Gives up all sending, so that no log is held back from compaction. For a full disk.
    pub fn abandon(&mut self) {
        self.failed.extend(std::mem::take(&mut self.senders).into_keys());
        self.offers.clear();
        self.catching_up.clear();
    }

    /// Keeps a snapshot from [`stream_snapshot`](DiskStorage::stream_snapshot) until raft sends it.
    pub fn offer(&mut self, body: OutgoingSnapshot) {
        self.offers.push((body, 0));
    }

    /// Sends the packets that are due, and reports finished and failed transfers to raft. `waker`
    /// is woken when a live snapshot has more to send.
    pub fn poll(
        &mut self,
        raw: &mut RawNode<DiskStorage>,
        waker: &Waker,
        mut send: impl FnMut(Message),
    ) {
        self.replies.drain(..).for_each(&mut send);
        for (to, mut sender) in std::mem::take(&mut self.senders) {
            let awaits = |peer: &raft::Progress| {
                peer.state == ProgressState::Snapshot && peer.pending_snapshot == sender.index()
            };
            if raw.raft.state != StateRole::Leader || !raw.raft.prs().get(to).is_some_and(awaits) {
                continue;
            }
            match sender.poll(PATIENCE * raw.raft.election_timeout(), waker, &mut send) {
                Outcome::Running => _ = self.senders.insert(to, sender),
                Outcome::Delivered => {
                    let (held, body) = sender.into_parts();
                    let pin = body.pin.clone();
                    self.catching_up.insert(to, CatchUp { pin, goal: u64::MAX, idle_ticks: 0 });
                    // If raft's message is lost, raft must find the same snapshot again.
                    self.offers.extend(body.recipient().map(|_| (body, 0)));
                    send(held);
                    raw.report_snapshot(to, SnapshotStatus::Finish);
                }
                Outcome::Failed(why) => {
                    warn!(raw.store().engine().options().logger, "a snapshot was not sent"; "to" => to, "reason" => why);
                    self.failed.push(to);
                }
            }
        }
        self.failed.drain(..).for_each(|to| raw.report_snapshot(to, SnapshotStatus::Failure));
    }

    /// Call it with `RawNode::tick`. It times repeats and stalls.
    pub fn tick(&mut self, raw: &RawNode<DiskStorage>) {
        let patience = PATIENCE * raw.raft.election_timeout();
        self.senders.values_mut().for_each(Sender::tick);
        self.receiver.tick(patience);
        let is_leader = raw.raft.state == StateRole::Leader;
        let has_arrived = |body: &OutgoingSnapshot| {
            let peer = body.recipient().and_then(|to| raw.raft.prs().get(to));
            peer.is_none_or(|peer| peer.matched >= *body.pin && peer.pending_request_snapshot == 0)
        };
        self.offers.retain_mut(|(body, age)| {
            *age += 1;
            is_leader && *age < patience && !has_arrived(body)
        });
        self.catching_up.retain(|&to, catch_up| {
            let Some(peer) = raw.raft.prs().get(to).filter(|_| is_leader) else { return false };
            catch_up.idle_ticks += 1;
            if peer.matched > *catch_up.pin {
                (catch_up.pin, catch_up.idle_ticks) = (raw.store().group.pin(peer.matched), 0);
            }
            let goal = std::mem::replace(&mut catch_up.goal, raw.raft.raft_log.committed);
            peer.matched < goal && catch_up.idle_ticks < patience
        });
    }

    /// The transfers under way.
    pub fn progress(&self) -> Vec<TransferProgress> {
        self.senders.values().map(Sender::progress).chain(self.receiver.progress()).collect()
    }
}
