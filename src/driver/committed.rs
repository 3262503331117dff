//! Handing the application what is committed: snapshots, entries and membership changes, in order.
//!
//! Nothing is handed out before it is durable here, so a state machine is never ahead of the store.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::task::Waker;

use raft::eraftpb::{ConfChangeV2, ConfState, Entry, EntryType};
use raft::{RawNode, Storage};
use slog::warn;

use super::{Driver, Pace, Task};
use crate::error::{Error, Result};
use crate::format::bookmark::Bookmark;
use crate::format::conf_change;
use crate::format::envelope::Envelope;
use crate::log::Ticket;
use crate::snapshot::SnapshotReader;
use crate::store::{DiskStorage, checked};

/// A committed change of the membership. Every replica is told of the same ones, in the same order.
///
/// So a replica that has been added again may hear of its earlier removal. Stop it only when its
/// [`Standing`](super::Standing) is `Removed`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MembershipChange {
    /// The index of its entry.
    pub index: u64,
    /// What this entry has changed, which may be only a step of what was proposed: a new voter is
    /// first added as a learner. Its `context` is the one that it was proposed with.
    pub change: ConfChangeV2,
    /// The membership from here on.
    pub membership: ConfState,
}

#[derive(Debug, Default)]
pub struct Committed {
    /// The last entry that has been handed out, or passed over as raft's own, and its term.
    index: u64,
    term: u64,
    /// What a bookmark says of the last snapshot that was handed out.
    restored: u32,
    /// What comes before the entries, once its batch is durable.
    next: Option<Next>,
    entries: VecDeque<Entry>,
    /// How many snapshots and membership changes have been handed out.
    memberships: u64,
    has_applied: bool,
    /// The application has asked for a rest; a shortage has forced one.
    is_held: bool,
    is_paused: bool,
}

#[derive(Debug)]
enum Next {
    Restore(Ticket),
    /// The application has the snapshot. Once it is done, this says whether that was damaged.
    Restoring(Arc<OnceLock<bool>>),
    /// Raft has made the change. It has no ticket until the store has taken it.
    Membership(Box<MembershipChange>, u64, Option<Ticket>),
}

impl Committed {
    pub fn new(
        raw: &RawNode<DiskStorage>,
        index: u64,
        restores: bool,
        bookmark: Option<Bookmark>,
    ) -> Self {
        let term = raw.raft.raft_log.term(index).unwrap_or(0);
        let next = restores.then_some(Next::Restore(0));
        let restored = bookmark.map_or(0, |bookmark| bookmark.restored);
        Committed { index, term, restored, next, ..Committed::default() }
    }

    pub fn restored(&self) -> u32 {
        self.restored
    }

    /// Whether the state machine will be at `index` once it has done its tasks.
    pub fn is_settled(&self) -> bool {
        match &self.next {
            Some(Next::Restore(_)) => false,
            Some(Next::Restoring(is_damaged)) => is_damaged.get() == Some(&false),
            _ => true,
        }
    }

    /// Whether a snapshot is to be restored that the application has not been given.
    pub fn awaits_snapshot(&self) -> bool {
        matches!(self.next, Some(Next::Restore(_)))
    }

    /// Whether the state machine has never been given anything.
    pub fn is_untouched(&self) -> bool {
        self.awaits_snapshot() && self.memberships == 0 && !self.has_applied
    }

    /// Has the state machine go on from another index, by the newest snapshot or as it is.
    pub fn start_over(&mut self, (index, term): (u64, u64), restore: Option<Ticket>) {
        (self.index, self.term, self.next) = (index, term, restore.map(Next::Restore));
    }

    pub fn end_restore(&mut self) {
        if let Some(Next::Restoring(is_damaged)) = &self.next
            && let Some(&is_damaged) = is_damaged.get()
        {
            self.next = is_damaged.then_some(Next::Restore(0));
        }
    }

    pub fn memberships(&self) -> u64 {
        self.memberships
    }

    /// How many entries have yet to be handed out.
    pub fn waiting(&self) -> usize {
        self.entries.len()
    }

    pub fn wants_more(&self) -> bool {
        self.entries.is_empty() && self.next.is_none() && !self.is_held && !self.is_paused
    }

    pub fn extend(&mut self, entries: Vec<Entry>) {
        match self.entries.is_empty() {
            true => self.entries = entries.into(),
            false => self.entries.extend(entries),
        }
    }

    /// A snapshot takes the place of all that has not been handed out.
    pub fn expect_restore(&mut self, ticket: Ticket) {
        (self.next, self.entries) = (Some(Next::Restore(ticket)), VecDeque::new());
    }

    /// Forgets what raft will give out again after a restart, and returns the index to restart at.
    pub fn rewind(&mut self, storage: &DiskStorage) -> u64 {
        self.entries.clear();
        self.next.take_if(|next| matches!(next, Next::Membership(..)));
        self.index.max(storage.first_index().map_or(0, |first| first - 1))
    }

    fn pass_membership(&mut self, index: u64, term: u64) {
        (self.index, self.term, self.next) = (index, term, None);
        self.memberships += 1;
    }

    pub fn pause_for_a_tick(&mut self) {
        self.is_paused = true;
    }

    pub fn tick(&mut self) {
        self.is_paused = false;
    }
}

impl Driver {
    /// The index that the state machine has reached once it has done the tasks so far.
    pub fn applied(&self) -> u64 {
        self.committed.index
    }

    pub(crate) fn applied_term(&self) -> u64 {
        self.committed.term
    }

    /// Stops or resumes the handing out of entries and snapshots, for an application that applies
    /// them on another thread and has fallen behind. They wait on disk, and a leader soon refuses
    /// proposals.
    pub fn hold_entries(&mut self, is_held: bool) {
        self.committed.is_held = is_held;
    }

    /// Whether the next task is to restore a snapshot.
    pub(crate) fn must_restore(&self) -> bool {
        !self.committed.is_settled()
    }

    /// The snapshot that the first task would be to restore.
    pub(crate) fn take_restart(&mut self) -> Result<Option<SnapshotReader>> {
        if self.must_restore() { self.take_restore() } else { Ok(None) }
    }

    /// `None` while the snapshot is damaged.
    fn take_restore(&mut self) -> Result<Option<SnapshotReader>> {
        if self.storage.group.trouble().is_some_and(|trouble| trouble.snapshot.is_some()) {
            return Ok(None);
        }
        let missing = Error::SnapshotMissing { index: self.storage.first_index()? - 1 };
        let mut snapshot = match self.storage.open_to_restore() {
            Err(Error::Damaged(_)) => return Ok(None),
            opened => opened?.ok_or(missing)?,
        };
        self.committed.pass_membership(snapshot.index(), snapshot.term());
        self.committed.restored = Bookmark::tag(snapshot.id());
        let (outcome, waker) = (Arc::new(OnceLock::new()), self.waker.clone());
        self.committed.next = Some(Next::Restoring(outcome.clone()));
        snapshot.on_end(move |is_damaged| {
            _ = outcome.set(is_damaged);
            waker.into_iter().for_each(Waker::wake);
        });
        Ok(Some(snapshot))
    }

    pub(super) fn next_committed(&mut self, pace: Pace) -> Result<Option<Task>> {
        let task = match self.hand_out(pace) {
            Err(error) if error.is_shortage() => {
                self.committed.pause_for_a_tick();
                None
            }
            task => task?,
        };
        let (log, index) = (&self.raw.raft.raft_log, self.committed.index);
        // Raft counts a snapshot as durable only once it has been told of its Ready.
        if log.applied < index && index <= log.persisted {
            self.raw.advance_apply_to(index);
            // It may have appended the exit from a joint membership.
            if *self.raw.raft.prs().conf().auto_leave() {
                self.send_new_entries();
            }
        }
        Ok(task.or_else(|| self.take_reads().map(Task::Read)))
    }

    fn hand_out(&mut self, pace: Pace) -> Result<Option<Task>> {
        // Raft has the membership of a snapshot that the store has yet to take.
        while !self.committed.is_paused && !self.committed.is_held && self.raw.raft.snap().is_none()
        {
            if self.committed.next.is_some() {
                return self.hand_out_next(pace);
            }
            // Raft's master can give out entries that are not durable yet.
            let (durable, entries) =
                (self.raw.raft.raft_log.persisted, &mut self.committed.entries);
            let is_normal = |entry: &Entry| entry.get_entry_type() == EntryType::EntryNormal;
            let run = entries.iter().take_while(|it| it.index <= durable && is_normal(it)).count();
            if run == 0 {
                let Some(entry) = entries.pop_front_if(|it| it.index <= durable) else { break };
                self.change_membership(&entry);
                continue;
            }
            let rest = entries.split_off(run);
            let mut run = Vec::from(std::mem::replace(entries, rest));
            let last = run.last().expect("it is not empty");
            (self.committed.index, self.committed.term) = (last.index, last.term);
            run.retain(|entry| !(entry.data.is_empty() && entry.context.is_empty()));
            if !run.is_empty() {
                self.committed.has_applied = true;
                self.compactor.count(&run);
                return Ok(Some(Task::Apply(run)));
            }
        }
        Ok(None)
    }

    fn hand_out_next(&mut self, pace: Pace) -> Result<Option<Task>> {
        let ticket = match self.committed.next.as_ref() {
            Some(Next::Restore(ticket) | Next::Membership(.., Some(ticket))) => *ticket,
            Some(Next::Membership(change, ..)) => {
                let (index, membership) = (change.index, checked(&change.membership)?);
                self.save_replica()?;
                let ticket =
                    self.storage.queue(|rules| rules.set_membership(index, &membership))?;
                if let Some(Next::Membership(.., slot)) = self.committed.next.as_mut() {
                    *slot = Some(ticket);
                }
                self.writes.note(ticket)
            }
            Some(Next::Restoring(_)) | None => return Ok(None),
        };
        if !self.is_durable(ticket, pace)? {
            return Ok(None);
        }
        let Some(Next::Membership(change, term, _)) = self.committed.next.as_ref() else {
            return self.take_restore().map(|snapshot| snapshot.map(Task::Restore));
        };
        let change = change.clone();
        self.committed.pass_membership(change.index, *term);
        Ok(Some(Task::Membership(*change)))
    }

    fn change_membership(&mut self, entry: &Entry) {
        let Envelope { seats, context, .. } = Envelope::of(&entry.context);
        let change = conf_change::decode(entry).and_then(Result::ok);
        let made = change.and_then(|it| Some((self.make_change(entry.index, &it, &seats)?, it)));
        let Some((membership, mut change)) = made else {
            // Every node passes over it alike.
            warn!(self.logger(), "passed over a bad membership change"; "index" => entry.index);
            (self.committed.index, self.committed.term) = (entry.index, entry.term);
            return;
        };
        if change.context.is_empty() {
            change.context = context.to_vec().into();
        }
        let change = MembershipChange { index: entry.index, change, membership };
        self.committed.next = Some(Next::Membership(change.into(), entry.term, None));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Options;
    use crate::testing::SimFileSystem;

    /// Raft 0.7 never does this, so the entry is put where raft's master would have it.
    #[test]
    fn a_committed_entry_that_is_not_durable_here_is_held_back() {
        let options = Options::new().file_system(SimFileSystem::new(0).process());
        let storage = options.without_threads().create("/store").unwrap();
        storage.bootstrap(([1], [])).unwrap();
        let logger = slog::Logger::root(slog::Discard, slog::o!());
        let mut driver = Driver::new(storage, &raft::Config::new(1), &logger).unwrap();
        while driver.drive(drop).unwrap().is_some() {}

        driver.propose(Vec::new(), vec![1]).unwrap();
        driver.committed.extend(driver.raw.raft.raft_log.unstable_entries().to_vec());
        assert_eq!(driver.committed.waiting(), 1);
        assert!(driver.hand_out(Pace::Wake(Waker::noop())).unwrap().is_none());
    }
}
