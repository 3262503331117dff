//! Accepting a write: it is checked, given its place, and readable, all under one lock.

use std::sync::Arc;

use raft::eraftpb::Entry;

use super::maintain::Trash;
use super::{Core, Engine};
use crate::error::{Error, Result};
use crate::format::block::Block;
use crate::format::index::Run;
use crate::format::record::{Change, Record};
use crate::limits;
use crate::log::rules::{self, Decision, Rules};
use crate::log::{Group, GroupLog, Need, Spans, Ticket};
use crate::state::GroupState;
use crate::sync::MutexGuard;

/// What entries do to the log that they are written to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// They become its end.
    Append,
    /// They are in it already, in an older segment.
    Move,
}

impl Engine {
    /// Queues what `decide` allows, then `entries`. All that the group has submitted so far is
    /// durable with the batch whose ticket is returned.
    pub fn submit(
        &self,
        group: &Arc<Group>,
        entries: &[Entry],
        decide: impl Fn(Rules) -> Result<Decision>,
    ) -> Result<Ticket> {
        rules::check_entries(entries)?;
        // Before the lock, so that threads pack and compress side by side.
        let blocks = Block::pack(entries, self.options.compress_log).collect();
        self.submit_as(Purpose::Append, group, blocks, decide)
    }

    pub fn change(
        &self,
        group: &Arc<Group>,
        decide: impl Fn(Rules) -> Result<Decision>,
    ) -> Result<Ticket> {
        self.submit(group, &[], decide)
    }

    pub(super) fn submit_as(
        &self,
        purpose: Purpose,
        group: &Arc<Group>,
        blocks: Vec<Block>,
        decide: impl Fn(Rules) -> Result<Decision>,
    ) -> Result<Ticket> {
        let need = Need::of(&blocks);
        let mut refusals = 0;
        loop {
            let mut guard = self.admit()?;
            let core = &mut *guard;
            let mut log = group.lock_existing()?;
            let (next_epoch, metadata_bytes) = (core.next_epoch, core.metadata_bytes);
            let decision =
                decide(Rules { log: &log, options: &self.options, next_epoch, metadata_bytes })?;
            let segments_full = core.tail.full.len();
            let lacking = match blocks[..] {
                [] => None,
                _ => core.tail.make_room(need, core.queue.newest, &self.options),
            };
            let rolled = core.tail.full.len() > segments_full;
            if lacking.is_some() {
                drop((log, guard));
                self.provide_room(need, &mut refusals)?;
                self.keeper.wake(self);
                continue;
            }

            let empties_segment = core.record(group.id, &mut log, decision.changes);
            log.state.commit = log.state.commit.max(decision.commit);
            core.write_blocks(group, &mut log, blocks, need, purpose);
            group.ends.publish(&log);
            let commit = log.state.commit;
            let stale = log.snapshots.discard_before(group.id, commit);
            let ticket = log.ticket;
            if log.removed {
                core.groups.remove(&group.id);
            }
            drop(log);

            core.cache.evict(core.queue.durable);
            core.waste_tackled.take_if(|_| purpose == Purpose::Append);
            let freed = if empties_segment { core.free_dead_segments() } else { None };
            let asks_room = !core.room_requested && core.tail.room_wanted(&self.options).is_some();
            core.room_requested |= asks_room;
            drop(guard);
            if rolled || asks_room {
                self.keeper.wake(self);
            }
            stale.into_iter().for_each(|name| self.discard(name));
            return Ok(ticket.max(freed.unwrap_or(0)));
        }
    }

    /// Takes the lock once the queue has room.
    fn admit(&self) -> Result<MutexGuard<'_, Core>> {
        loop {
            let core = self.core.lock();
            core.queue.check()?;
            if core.queue.bytes <= self.options.queue_bytes {
                return Ok(core);
            }
            let oldest = core.queue.durable + 1;
            drop(core);
            self.wait(oldest)?;
        }
    }

    /// Queues a new, empty group.
    pub fn create_group(&self, id: u64, provisional: bool) -> Result<(Arc<Group>, Ticket)> {
        let mut core = self.admit()?;
        if core.groups.contains_key(&id) {
            return Err(Error::GroupExists { group: id });
        }
        limits::check("the number of groups", core.groups.len() as u64 + 1, limits::GROUPS)?;
        let group = Group::new(id, GroupState::default(), 0, Spans::default());
        let mut changes = vec![Change::Create, Change::Epoch(core.next_epoch)];
        changes.extend(provisional.then_some(Change::Provisional(true)));
        core.record(id, &mut group.lock(), changes);
        core.groups.insert(id, group.clone());
        Ok((group, core.queue.newest))
    }
}

impl Core {
    /// Applies and queues `changes`, and tells whether they dropped some segment's last entries.
    fn record(&mut self, id: u64, log: &mut GroupLog, changes: Vec<Change>) -> bool {
        let mut left = Vec::new();
        self.metadata_bytes -= log.state.metadata.len() as u64;
        for change in changes {
            if let Change::Epoch(epoch) = change {
                self.next_epoch = epoch + 1;
            }
            let dropped_through = match change {
                Change::Compact { index, .. } => index,
                Change::Epoch(_) | Change::Remove => log.last,
                _ => 0,
            };
            let dropped =
                log.spans.iter().take_while(|span| span.indexes.end <= dropped_through + 1);
            left.extend(dropped.map(|span| span.segment.clone()));
            // A record never overtakes its own group's entries, whose positions it may name.
            let after =
                self.queue.add_record(log.entries_ticket, Record::Group(id, change.clone()));
            log.ticket = after;
            log.apply(id, &change, |name| self.trash.push(Trash { name, after }));
        }
        self.metadata_bytes += log.state.metadata.len() as u64;
        left.iter().any(|segment| segment.live() == 0)
    }

    /// Copies `blocks` into the open frame, in the room that was made for them.
    fn write_blocks(
        &mut self,
        group: &Arc<Group>,
        log: &mut GroupLog,
        blocks: Vec<Block>,
        need: Need,
        purpose: Purpose,
    ) {
        let (Some(first), Some(last)) = (blocks.first(), blocks.last()) else { return };
        let segment = self.tail.active.as_ref().expect("room was made").segment.number;
        let (ticket, frame) =
            self.queue.frame(segment, need.bytes, |buf| self.tail.begin_frame(buf));
        frame.buf.reserve(need.bytes as usize);
        if purpose == Purpose::Append {
            log.generation += u64::from(first.indexes.start <= log.last);
            log.last = last.indexes.end - 1;
        }
        for block in blocks {
            let stretch = block.stretch(group.id, log.state.epoch, log.last, log.state.commit);
            let (start, segment) = (frame.buf.len(), &frame.to.segment);
            block.put(&mut frame.buf, &stretch);
            let len = frame.buf.len() - start;
            let (run, fill) = segment.add_block(stretch, frame.offset + start as u64, len);
            self.tail.fill = fill;
            log.spans.put(segment, run, Run { stretch, bytes: len as u64 });
            if purpose == Purpose::Append {
                self.cache.add(group, &mut log.cache, ticket, block);
            }
        }
        if purpose == Purpose::Move {
            // Compaction may have taken some of them while they were on their way.
            log.spans.remove(0..log.state.compacted + 1);
            log.moved_ticket = ticket;
        }
        self.tail.end = frame.offset + frame.buf.len() as u64;
        (log.ticket, log.entries_ticket, log.queued_commit) = (ticket, ticket, log.state.commit);
    }
}
