//! What a driver adds to each message: which disk sends it, to which disk, in which cluster.
//!
//! It travels in two numbers of a `raft::Message` that raft does not read in a message of that type,
//! so it costs no allocation, and a node that knows nothing of it passes over it.

use raft::eraftpb::{Message, MessageType};

use super::replica::UNKNOWN;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    /// The sender's incarnation, and the receiver's as far as the sender knows it.
    pub from: u32,
    pub to: u32,
    pub cluster: u32,
    /// 24 bits that stand for the cluster in the store's identity, or 0 without one.
    pub identity: u32,
    /// The sender may vote.
    pub is_trusted: bool,
    /// The cluster has bound the receiver's id to `to`.
    pub is_bound: bool,
    /// The sender has no room for entries or for a snapshot.
    pub is_full: bool,
}

fn asks_for_vote(message: &Message) -> bool {
    matches!(message.get_msg_type(), MessageType::MsgRequestVote | MessageType::MsgRequestPreVote)
}

impl Stamp {
    pub fn put(self, message: &mut Message) {
        let flags = [self.is_trusted, self.is_bound, self.is_full];
        let flags = flags.into_iter().rev().fold(0, |bits, flag| bits << 1 | u64::from(flag));
        let who = u64::from(self.from) | u64::from(self.to) << 32;
        let rest = flags | u64::from(self.cluster) << 8 | u64::from(self.identity) << 40;
        if asks_for_vote(message) {
            (message.reject_hint, message.request_snapshot) = (who, rest);
        } else {
            (message.priority, message.deprecated_priority) = (who as i64, rest);
        }
    }

    /// `None` if no driver has sent the message.
    pub fn of(message: &Message) -> Option<Self> {
        let (who, rest) = match asks_for_vote(message) {
            true => (message.reject_hint, message.request_snapshot),
            false => (message.priority as u64, message.deprecated_priority),
        };
        let flag = |bit: u32| rest >> bit & 1 == 1;
        (who as u32 != UNKNOWN).then_some(Stamp {
            from: who as u32,
            to: (who >> 32) as u32,
            cluster: (rest >> 8) as u32,
            identity: (rest >> 40) as u32,
            is_trusted: flag(0),
            is_bound: flag(1),
            is_full: flag(2),
        })
    }
}
