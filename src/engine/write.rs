//! Accepting a write: it is checked, given its place, and readable, all under one lock.

use std::sync::Arc;

use raft::eraftpb::Entry;

use super::maintain::Trash;
use super::{Core, Engine};
use crate::error::{Error, Result};
use crate::format::block::{self, Stretch};
use crate::format::index::Run;
use crate::format::record::{Change, Record};
use crate::format::{entry, frame, wire};
use crate::log::rules::{Decision, Rules};
use crate::log::{Group, GroupLog, Need, Spans, Ticket};
use crate::state::GroupState;
use crate::sync::MutexGuard;

/// Shorter blocks are not compressed.
const WORTH_COMPRESSING: u64 = 4 << 10;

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
        self.submit_as(Purpose::Append, group, entries, decide)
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
        entries: &[Entry],
        decide: impl Fn(Rules) -> Result<Decision>,
    ) -> Result<Ticket> {
        let need = Need::of(entries)?;
        let mut refusals = 0;
        loop {
            let mut guard = self.admit()?;
            let core = &mut *guard;
            let mut log = group.lock_existing()?;
            let decision =
                decide(Rules { log: &log, options: &self.options, next_epoch: core.next_epoch })?;
            let segments_full = core.tail.full.len();
            let lacking = match entries {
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

            let shortens = core.record(group.id, &mut log, decision.changes);
            log.state.commit = log.state.commit.max(decision.commit);
            if !entries.is_empty() {
                core.write_entries(
                    group,
                    &mut log,
                    entries,
                    need,
                    purpose,
                    self.options.compress_log,
                );
            }
            let commit = log.state.commit;
            let stale = log.snapshots.discard_before(group.id, commit);
            let ticket = log.ticket;
            if log.removed {
                core.groups.remove(&group.id);
            }
            drop(log);

            core.cache.evict(core.queue.durable);
            core.waste_tackled.take_if(|_| purpose == Purpose::Append);
            let freed = if shortens { core.free_dead_segments() } else { None };
            let asks_room =
                !core.room_requested && core.tail.room_wanted(true, &self.options).is_some();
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
        let group = Group::new(id, GroupState::default(), 0, Spans::default());
        let mut changes = vec![Change::Create, Change::Epoch(core.next_epoch)];
        changes.extend(provisional.then_some(Change::Provisional(true)));
        core.record(id, &mut group.lock(), changes);
        core.groups.insert(id, group.clone());
        Ok((group, core.queue.newest))
    }
}

impl Core {
    /// Applies and queues `changes`, and tells whether they may have dropped entries.
    fn record(&mut self, id: u64, log: &mut GroupLog, changes: Vec<Change>) -> bool {
        let mut shortens = false;
        for change in changes {
            if let Change::Epoch(epoch) = change {
                self.next_epoch = epoch + 1;
            }
            shortens |=
                matches!(change, Change::Epoch(_) | Change::Compact { .. } | Change::Remove);
            // A record never overtakes its own group's entries, whose positions it may name.
            let after =
                self.queue.add_record(log.entries_ticket, Record::Group(id, change.clone()));
            log.ticket = after;
            log.apply(id, &change, |name| self.trash.push(Trash { name, after }));
        }
        shortens
    }

    /// Encodes `entries` into the open frame, in the room that was made for them.
    fn write_entries(
        &mut self,
        group: &Arc<Group>,
        log: &mut GroupLog,
        entries: &[Entry],
        need: Need,
        purpose: Purpose,
        compress: bool,
    ) {
        let segment = self.tail.active.as_ref().expect("room was made").segment.number;
        let (ticket, frame) =
            self.queue.frame(segment, need.bytes, |buf| self.tail.begin_frame(buf));
        frame.buf.append(need.bytes as usize, |_| ());
        if purpose == Purpose::Append {
            log.generation += u64::from(entries[0].index <= log.last);
            log.last = entries[entries.len() - 1].index;
        } else {
            log.moved_ticket = ticket;
        }
        for (entries, packed_len) in block::split(entries) {
            let stretch = Stretch {
                group: group.id,
                epoch: log.state.epoch,
                term: entries[0].term,
                first: entries[0].index,
                count: entries.len() as u64,
                last: log.last,
                commit: log.state.commit,
            };
            let start = frame.buf.len();
            frame.buf.append(packed_len as usize + block::MAX_OVERHEAD, |out| {
                frame::put_block(out, |body| {
                    let head = body.len();
                    block::put_head(body, &stretch, None);
                    let packed = body.len()..body.len() + packed_len as usize;
                    entries.iter().for_each(|entry| entry::pack(body, entry));
                    if purpose == Purpose::Append {
                        let packed = &body[packed.clone()];
                        self.cache.add(group, &mut log.cache, ticket, &stretch, packed);
                    }
                    if compress
                        && packed_len >= WORTH_COMPRESSING
                        && let Some(lz4) = wire::compress(&body[packed])
                    {
                        body.truncate(head);
                        block::put_head(body, &stretch, Some(packed_len));
                        body.extend(lz4);
                    }
                });
            });
            let (len, run);
            len = frame.buf.len() - start;
            (run, self.tail.fill) =
                frame.to.segment.add_block(stretch, frame.offset + start as u64, len);
            log.spans.put(&frame.to.segment, run, Run { stretch, bytes: len as u64 });
        }
        self.tail.end = frame.offset + frame.buf.len() as u64;
        (log.ticket, log.entries_ticket, log.queued_commit) = (ticket, ticket, log.state.commit);
    }
}
