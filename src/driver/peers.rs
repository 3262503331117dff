//! What this replica has lately heard from each other node.

use raft::{Progress, ProgressState};

use super::{Driver, ProblemKind};
use crate::format::replica::UNKNOWN;
use crate::format::stamp::Stamp;

/// How many nodes that are no members are remembered, such as a leader that a joiner does not know yet.
const MOST_STRANGERS: usize = 16;
/// A follower is made to wait for a snapshot at this index, so that raft sends it nothing.
const HELD: u64 = u64::MAX;

/// By id.
#[derive(Debug, Default)]
pub struct Peers(Vec<Peer>);

#[derive(Debug, Default)]
pub struct Peer {
    pub id: u64,
    /// The stamp on its last message. `None` if that had none.
    pub stamp: Option<Stamp>,
    /// The incarnation that raft's record of its progress is about, and when that was last heard.
    counted: u32,
    heard_at: Option<u64>,
    /// What its last hello said that it would found a cluster on.
    pub origin: Option<u32>,
}

impl Peers {
    pub fn get(&self, id: u64) -> Option<&Peer> {
        self.0.binary_search_by_key(&id, |peer| peer.id).ok().map(|at| &self.0[at])
    }

    pub fn get_mut(&mut self, id: u64) -> Option<&mut Peer> {
        self.0.binary_search_by_key(&id, |peer| peer.id).ok().map(|at| &mut self.0[at])
    }

    pub fn counted(&self, id: u64) -> u32 {
        self.get(id).map_or(UNKNOWN, |peer| peer.counted)
    }

    /// Whether it has been heard from, and has no driver.
    pub fn is_bare(&self, id: u64) -> bool {
        self.get(id).is_some_and(|peer| peer.stamp.is_none())
    }

    pub fn is_full(&self, id: u64) -> bool {
        self.get(id).and_then(|peer| peer.stamp).is_some_and(|stamp| stamp.is_full)
    }
}

impl Driver {
    /// Notes a message from `id`, and tells whether its sender is the one that the id stands for.
    pub(super) fn note_sender(&mut self, id: u64, stamp: Option<Stamp>) -> bool {
        let members = self.raw.raft.prs().iter().len();
        match self.peers.0.binary_search_by_key(&id, |peer| peer.id) {
            Ok(at) => self.peers.0[at].stamp = stamp,
            Err(at) if self.is_member(id) || self.peers.0.len() < members + MOST_STRANGERS => {
                self.peers.0.reserve_exact(1);
                self.peers.0.insert(at, Peer { id, stamp, ..Peer::default() });
            }
            Err(_) => return stamp.is_none_or(|stamp| self.stands_for(id, stamp)),
        }
        if self.is_lost(id) {
            return false;
        }
        self.count_only(id, stamp.map_or(UNKNOWN, |stamp| stamp.from));
        self.peers.get_mut(id).expect("just noted").heard_at = Some(self.now);
        if self.is_leader() {
            self.hold_while_full(id, stamp.is_some_and(|stamp| stamp.is_full));
        }
        true
    }

    fn stands_for(&self, id: u64, stamp: Stamp) -> bool {
        let is_unfounded = self.admission.replica().cluster == UNKNOWN;
        match self.admission.roster().binding(id) {
            Some(incarnation) => incarnation == stamp.from,
            None => stamp.is_trusted || is_unfounded || !self.is_voter(id),
        }
    }

    /// Whether the disk that answers for a voter is not the one that has voted under its id.
    pub(super) fn is_lost(&self, id: u64) -> bool {
        let stamp = self.peers.get(id).and_then(|peer| peer.stamp);
        stamp.is_some_and(|stamp| !self.stands_for(id, stamp))
    }

    /// Has raft forget what any other incarnation has acknowledged under this id.
    pub(super) fn count_only(&mut self, id: u64, incarnation: u32) {
        let Some(peer) = self.peers.get_mut(id) else { return };
        if [UNKNOWN, incarnation].contains(&std::mem::replace(&mut peer.counted, incarnation)) {
            return;
        }
        let raft = &mut self.raw.raft;
        let mut blank = Progress::new(raft.raft_log.last_index().max(1), raft.max_inflight);
        blank.recent_active = true;
        raft.mut_prs().get_mut(id).into_iter().for_each(|progress| progress.clone_from(&blank));
        raft.msgs.retain(|message| message.to != id || message.term == 0);
        self.transfers.forget(id);
    }

    fn hold_while_full(&mut self, id: u64, is_full: bool) {
        let Some(progress) = self.raw.raft.mut_prs().get_mut(id) else { return };
        let is_held =
            progress.state == ProgressState::Snapshot && progress.pending_snapshot == HELD;
        if is_full && !is_held {
            progress.become_snapshot(HELD);
        } else if is_held && !is_full {
            progress.snapshot_failure();
            progress.become_probe();
            self.transfers.forget(id);
        }
    }

    pub(super) fn is_member(&self, id: u64) -> bool {
        self.raw.raft.prs().get(id).is_some()
    }

    pub(crate) fn is_voter(&self, id: u64) -> bool {
        self.raw.raft.prs().conf().voters().contains(id)
    }

    /// The other members.
    pub(crate) fn fellows(&self) -> impl Iterator<Item = u64> {
        self.raw.raft.prs().iter().map(|(&id, _)| id).filter(|&id| id != self.id())
    }

    /// Whether it has answered within the last so many ticks.
    pub(super) fn is_heard(&self, id: u64, ticks: u64) -> bool {
        let heard_at = self.peers.get(id).and_then(|peer| peer.heard_at);
        id == self.id() || heard_at.is_some_and(|at| self.now <= at + ticks) && !self.is_lost(id)
    }

    /// For a replica whose clock has stood still while a node fell silent.
    pub(crate) fn note_silence(&mut self, id: u64) {
        self.peers.get_mut(id).into_iter().for_each(|peer| peer.heard_at = None);
    }

    /// Whether a node is known to have a driver, which answers forwarded requests.
    pub(crate) fn has_driver(&self, id: u64) -> bool {
        self.peers.get(id).is_some_and(|peer| peer.stamp.is_some())
    }

    pub(super) fn tick_peers(&mut self) {
        let (raft, long_ago) = (&self.raw.raft, self.now.saturating_sub(2 * self.election_ticks()));
        let is_known =
            |peer: &Peer| raft.prs().get(peer.id).is_some() || peer.heard_at > Some(long_ago);
        self.peers.0.retain(is_known);
        self.problems.expire(ProblemKind::ForeignMessage, long_ago);
        self.pursue_founding();
        self.tick_hellos();
        self.review_problems();
    }
}
