//! Saying hello: how a cluster is founded, and how rosters spread.
//!
//! A cluster is founded only once *all* its voters have answered that they belong to none. A majority
//! would not do: a founder that has lost its disk and one that has never heard a word look just like
//! a new cluster whose third node is slow.

use raft::eraftpb::Message;

use super::Driver;
use crate::format::membership::Membership;
use crate::format::notice::{Notice, carrier};
use crate::format::replica::{Roster, Seat, UNKNOWN, UNNAMED_CLUSTER};
use crate::format::wire::checksum;

impl Driver {
    pub(super) fn membership(&self) -> Membership {
        (&self.raw.raft.prs().conf().to_conf_state()).into()
    }

    pub(super) fn is_founding(&self) -> bool {
        self.admission.replica().cluster == UNKNOWN && !self.is_blank()
    }

    fn origin(&self) -> u32 {
        let log = &self.raw.raft.raft_log;
        match () {
            () if self.is_blank() => 0,
            () if !self.is_founding() => 1,
            () => {
                let end = [log.last_index(), log.last_term()].map(u64::to_le_bytes);
                checksum(self.membership().digest(), end.as_flattened()).max(2)
            }
        }
    }

    pub(super) fn hello(&self, asks: bool) -> Notice {
        Notice::Hello { asks, origin: self.origin(), roster: self.admission.roster().clone() }
    }

    pub(crate) fn say_hello(&mut self, to: u64, asks: bool) {
        self.tell(to, &self.hello(asks));
    }

    /// Sends a notice behind all that has been written so far. It has no term, so that it moves no
    /// node to another.
    pub(crate) fn tell(&mut self, to: u64, notice: &Notice) {
        self.send(carrier(to, notice.encode()));
    }

    pub(crate) fn send(&mut self, message: Message) {
        self.raw.raft.msgs.push(Message { from: self.config.id, ..message });
    }

    pub(super) fn hear_hello(&mut self, from: u64, asks: bool, origin: u32, roster: &Roster) {
        self.peers.get_mut(from).into_iter().for_each(|peer| peer.origin = Some(origin));
        if asks || origin == 1 && roster.index < self.admission.roster().index {
            self.say_hello(from, false);
        }
        self.try_to_found();
        self.dismiss_if_removed(from);
    }

    pub(super) fn pursue_founding(&mut self) {
        self.try_to_found();
        if self.is_founding() && self.now.is_multiple_of(self.heartbeat_ticks()) {
            Vec::from_iter(self.fellows()).into_iter().for_each(|to| self.say_hello(to, true));
        }
    }

    /// What keeps a voter from counting as a founder, if anything does.
    pub(super) fn objection_to(&self, id: u64) -> Option<&'static str> {
        let peer = self.peers.get(id).and_then(|peer| peer.stamp.zip(peer.origin));
        // An answer that names this incarnation cannot be from before it was made.
        let is_answer = |to| to == self.admission.replica().incarnation;
        match peer.filter(|(stamp, _)| is_answer(stamp.to)) {
            None => Some("it has not answered"),
            Some((_, 0)) => None,
            Some((_, origin)) if origin == self.origin() => None,
            Some(_) => Some("it has begun with another membership or another log"),
        }
    }

    /// Of the voters that have the membership, the one with the lowest id founds the cluster.
    fn try_to_found(&mut self) {
        if !self.is_founding() || !self.is_voter(self.id()) {
            return;
        }
        let others = Vec::from_iter(self.fellows().filter(|&id| self.is_voter(id)));
        let defers_to =
            |&id: &u64| id < self.id() && self.peers.get(id).is_some_and(|it| it.origin != Some(0));
        if others.iter().any(|id| self.objection_to(*id).is_some() || defers_to(id)) {
            return;
        }
        let mut roster = self.admission.roster().clone();
        roster.index = self.raw.raft.raft_log.last_index();
        for node in self.fellows().chain([self.id()]) {
            let incarnation = match node {
                _ if node == self.id() => self.admission.replica().incarnation,
                _ if self.is_voter(node) => self.peers.counted(node),
                _ => UNKNOWN,
            };
            let address = self.options.addresses.get(&node).cloned();
            roster.update(Seat { node, incarnation, address });
        }
        let cluster = self.random.u32(UNNAMED_CLUSTER + 1..);
        self.join(cluster, roster);
        Vec::from_iter(self.fellows()).into_iter().for_each(|to| self.say_hello(to, false));
    }

    /// A member that does not answer may lack this leader's address, or its incarnation. A replica
    /// that hears no leader, and cannot campaign, may have been removed.
    pub(super) fn tick_hellos(&mut self) {
        let period = (self.election_ticks() / 2).max(self.heartbeat_ticks() + 1);
        let leads = self.is_leader();
        let is_adrift =
            self.leader().is_none() && !self.is_elector() && !self.admission.is_removed();
        if self.now.is_multiple_of(period) && (leads || is_adrift) && !self.is_founding() {
            let silent = self.fellows().filter(|&id| !leads || !self.is_heard(id, period));
            Vec::from_iter(silent).into_iter().for_each(|to| self.say_hello(to, false));
        }
    }
}
