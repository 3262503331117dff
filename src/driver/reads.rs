//! Linearizable reads.
//!
//! Raft confirms a read by a round of heartbeats, and matches the answers by a context. If a context
//! comes twice, a late answer to the first confirms the second, though the leader may have been
//! deposed in between. So no context from outside reaches a leader's raft: all reads, its followers'
//! too, wait for a round that it names itself.

use std::collections::VecDeque;

use raft::ReadState;
use raft::eraftpb::{Message, MessageType};

use super::Driver;
use crate::error::Result;

/// The rounds that a leader has open, and the followers' reads that wait for them.
const MOST_ROUNDS: usize = 64;
const MOST_WAITING: usize = 4096;

#[derive(Debug, Default)]
pub struct Reads {
    /// Tells this replica's contexts from those of other nodes and of its earlier runs.
    session: u64,
    rounds: u64,
    /// This replica's own reads are numbered. A round confirms all that came before it.
    begun: u64,
    asked: u64,
    confirmed: u64,
    /// The term, the leader and the tick of the last round.
    last_round: (u64, u64, u64),
    /// The reads up to a number, each with the index that the state machine must reach first.
    ready: VecDeque<(u64, u64)>,
    /// Followers' requests, each with the first round that will do.
    waiting: VecDeque<(u64, Message)>,
}

impl Reads {
    pub fn new(session: u64) -> Self {
        Reads { session, ..Reads::default() }
    }

    pub fn is_idle(&self) -> bool {
        self.confirmed == self.begun && self.ready.is_empty() && self.waiting.is_empty()
    }
}

impl Driver {
    /// Begins a linearizable read, on any replica, and returns its number. It may be served once a
    /// [`Task::Read`](super::Task::Read) has that number or a higher one, which takes as long as
    /// there is no leader.
    pub fn read(&mut self) -> Result<u64> {
        self.check()?;
        Ok(self.begin_read())
    }

    pub(crate) fn begin_read(&mut self) -> u64 {
        self.reads.begun += 1;
        self.reads.begun
    }

    pub(crate) fn has_unconfirmed_reads(&self) -> bool {
        self.reads.confirmed < self.reads.begun
    }

    pub(super) fn hear_read(&mut self, request: Message) {
        if self.is_leader() && self.reads.waiting.len() < MOST_WAITING {
            self.reads.waiting.push_back((self.reads.rounds + 1, request));
        }
    }

    pub(super) fn pursue_reads(&mut self) {
        let (leads, repeats_after) = (self.is_leader(), 2 * self.heartbeat_ticks());
        let (reads, raft) = (&mut self.reads, &self.raw.raft);
        if !leads {
            reads.waiting.clear();
        }
        // A leader's heartbeats repeat its last round by themselves.
        let (term, leader, at) = reads.last_round;
        let is_lost = (term, leader) != (raft.term, raft.leader_id)
            || !leads && self.now >= at + repeats_after;
        let is_wanted = reads.asked < reads.begun
            || reads.confirmed < reads.begun && is_lost
            || reads.waiting.back().is_some_and(|(round, _)| *round > reads.rounds);
        // Until a new leader has committed an entry, it does not know what is committed.
        let can_answer =
            || raft.commit_to_current_term() && raft.pending_read_count() < MOST_ROUNDS;
        if !is_wanted || raft.leader_id == raft::INVALID_ID || leads && !can_answer() {
            return;
        }
        (reads.rounds, reads.asked) = (reads.rounds + 1, reads.begun);
        reads.last_round = (raft.term, raft.leader_id, self.now);
        let context = [reads.session, reads.rounds, reads.asked].map(u64::to_le_bytes);
        self.raw.read_index(context.concat());
    }

    pub(super) fn confirm_reads(&mut self, ReadState { index, request_ctx }: ReadState) {
        let (&[session, round, through], []) = request_ctx.as_chunks() else { return };
        let [session, round, through] = [session, round, through].map(u64::from_le_bytes);
        let (reads, raft) = (&mut self.reads, &mut self.raw.raft);
        if session != reads.session || through > reads.asked {
            return;
        }
        if through > reads.confirmed {
            reads.confirmed = through;
            reads.ready.push_back((through, index));
        }
        let answered = reads.waiting.partition_point(|(first, _)| *first <= round);
        for (_, Message { from: to, entries, .. }) in reads.waiting.drain(..answered) {
            let (from, term) = (raft.id, reads.last_round.0);
            let mut answer = Message { from, to, term, index, entries, ..Default::default() };
            answer.set_msg_type(MessageType::MsgReadIndexResp);
            raft.msgs.push(answer);
        }
    }

    /// The last read that the state machine has caught up with, if there is a new one.
    pub(super) fn take_reads(&mut self) -> Option<u64> {
        let applied = self.committed.is_settled().then(|| self.applied())?;
        let due = self.reads.ready.iter().take_while(|(_, index)| *index <= applied).count();
        self.reads.ready.drain(..due).next_back().map(|(through, _)| through)
    }
}
