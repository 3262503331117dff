//! Keeping from raft the messages that would make it panic, or make the store refuse a Ready.
//!
//! Other nodes are trusted not to lie about their logs. They are not trusted to be well-formed.

use raft::eraftpb::{Entry, Message, MessageType};
use raft::{RawNode, StateRole};

use crate::error::{Error, Result};
use crate::format::entry;
use crate::limits;
use crate::store::DiskStorage;

pub fn require(holds: bool, message: &Message, reason: &'static str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::BadMessage { from: message.from, reason }) }
}

/// What must hold of a message whatever the node's state.
pub fn check(raw: &RawNode<DiskStorage>, message: &Message) -> Result<()> {
    use MessageType::*;
    let require = |holds, reason| require(holds, message, reason);
    // Under prost a type is any integer, and asking for an unknown one panics.
    #[allow(clippy::unnecessary_cast)]
    let code = message.msg_type as i32;
    require((0..=MsgRequestPreVoteResponse as i32).contains(&code), "its type is unknown")?;
    let (id, kind) = (raw.raft.id, message.get_msg_type());
    require(message.to == id, "it is for another node")?;
    // In a request to hand over, the sender's place is taken by the node that is to lead.
    let is_own = message.from == id && kind != MsgTransferLeader;
    require(message.from != 0 && !is_own, "it has no sender, or this node as its sender")?;

    let Message { term, log_term, index, commit, .. } = *message;
    let is_in_range = [term, log_term, index, commit].iter().all(|&it| it < limits::INDEX);
    require(is_in_range, "a term or an index is out of range")?;
    require(message.entries.iter().all(fits_the_log), "an entry is too large or of no known type")?;
    match kind {
        MsgHup | MsgBeat | MsgUnreachable | MsgCheckQuorum => require(false, "its type is local"),
        MsgPropose | MsgReadIndex => {
            require(term == 0 && !message.entries.is_empty(), "it has a term, or no entry")
        }
        MsgReadIndexResp | MsgSnapStatus if message.entries.is_empty() => Ok(()),
        _ if term == 0 => require(false, "it has no term"),
        MsgAppend => require(is_a_log(message), "its entries do not follow each other"),
        MsgSnapshot => {
            require(message.get_snapshot().get_metadata().term <= term, "it is from a later term")
        }
        MsgAppendResponse => require(message.reject_hint < limits::INDEX, "its hint is too large"),
        _ => Ok(()),
    }
}

fn fits_the_log(entry: &Entry) -> bool {
    (entry.data.len() + entry.context.len()) as u64 <= limits::ENTRY_BYTES
        && entry::flags(entry).is_some()
}

/// Raft takes term 0 for a match with any entry that it lacks.
fn is_a_log(append: &Message) -> bool {
    let terms = [append.log_term].into_iter().chain(append.entries.iter().map(|it| it.term));
    (append.log_term == 0) == (append.index == 0)
        && terms.chain([append.term]).is_sorted()
        && append
            .entries
            .iter()
            .zip(append.index + 1..)
            .all(|(entry, index)| entry.index == index && entry.term > 0 && index < limits::INDEX)
}

/// Whether the leader takes this node to have entries that it lacks.
pub fn shows_lost_entries(raw: &RawNode<DiskStorage>, message: &Message) -> bool {
    message.get_msg_type() == MessageType::MsgHeartbeat
        && message.term >= raw.raft.term
        && message.commit > raw.raft.raft_log.last_index()
}

/// Raft panics if it wins an election before this holds.
pub fn is_log_durable(raw: &RawNode<DiskStorage>) -> bool {
    let log = &raw.raft.raft_log;
    log.persisted >= log.last_index() && raw.raft.snap().is_none()
}

/// Whether a well-formed message must be dropped in the node's present state, as if it were lost.
pub fn is_untimely(raw: &RawNode<DiskStorage>, message: &Message) -> Result<bool> {
    use MessageType::*;
    let (raft, last) = (&raw.raft, raw.raft.raft_log.last_index());
    let lost = "it commits entries that this node lacks: has its store been replaced?";
    require(!shows_lost_entries(raw, message), message, lost)?;
    let leads = raft.state == StateRole::Leader && message.term <= raft.term;
    Ok(match message.get_msg_type() {
        MsgSnapshot => {
            // Raft would install it, and so drop entries that it has acknowledged.
            let is_too_old =
                message.get_snapshot().get_metadata().index < raft.pending_request_snapshot;
            is_too_old || !raw.store().has_snapshot(message.get_snapshot())
        }
        MsgAppendResponse if leads && message.term == raft.term => {
            let named = if message.reject { message.request_snapshot } else { message.index };
            require(named <= last, message, "it names an entry that was never sent")?;
            false
        }
        MsgRequestVoteResponse | MsgRequestPreVoteResponse => {
            !message.reject && !is_log_durable(raw)
        }
        MsgTimeoutNow => !is_log_durable(raw),
        MsgTransferLeader => !leads,
        MsgReadIndexResp => message.entries.len() != 1,
        _ => false,
    })
}
