//! The steps that change the log and the state, and how their outcome enters the model.

use std::rc::Rc;

use raft::eraftpb::{ConfState, Entry, EntryType, HardState};
use raft_disk::{DiskStorage, Error, Result};

use super::model::{Group, History, State, hard_state};
use super::observe::NODE;
use super::world::{Marks, World};

/// The first ids are busy, and the others mostly idle.
const GROUPS: [u64; 16] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 7, 7, 7, 2, 300, 4, u64::MAX];

const ENDLESS: usize = 1000;

/// A group as the model and the store have it.
pub struct Target {
    pub id: u64,
    pub group: Group,
    pub storage: DiskStorage,
}

/// The arguments of a save, and the states that it passes through.
struct Save {
    entries: Vec<Entry>,
    hard_state: Option<HardState>,
    states: [Group; 2],
}

/// Bookkeeping.
impl World {
    pub fn newest(&self, id: u64) -> State {
        self.histories.get(&id).and_then(History::newest)
    }

    pub fn target_of(&mut self, id: u64) -> Option<Target> {
        let group = Group::clone(&*self.newest(id)?);
        let storage = self.store().group(id).expect("the model has the group");
        self.diary.push(format!("  group {id}, log {}..={}", group.compacted + 1, group.last()));
        Some(Target { id, group, storage })
    }

    pub fn any_id(&mut self) -> u64 {
        self.dice.pick(&GROUPS)
    }

    /// Some group, which is created first if need be.
    pub fn target(&mut self) -> Result<Target> {
        let id = self.any_id();
        if self.newest(id).is_none() {
            self.create_group(id)?;
        }
        Ok(self.target_of(id).expect("it was just created"))
    }

    /// Makes a call that takes group `id` through `states`. Only a store that stops leaves the
    /// outcome open: any other error must have changed nothing.
    pub fn submit<T>(
        &mut self,
        id: u64,
        states: impl IntoIterator<Item = impl Into<Option<Group>>>,
        call: impl FnOnce() -> Result<T>,
    ) -> Result<(T, (u64, usize))> {
        self.examine_forks();
        let history = self.histories.entry(id).or_insert_with(|| History::of(None));
        let before = history.version();
        states.into_iter().for_each(|state| history.submit(state.into().map(Rc::new)));
        let outcome = call();
        if outcome.as_ref().is_err_and(|error| !matches!(error, Error::Stopped { .. })) {
            history.withdraw_after(before);
        }
        Ok((outcome?, (id, history.version())))
    }

    /// The same for a call that is durable when it returns.
    pub fn write<T>(
        &mut self,
        id: u64,
        states: impl IntoIterator<Item = impl Into<Option<Group>>>,
        call: impl FnOnce() -> Result<T>,
    ) -> Result<()> {
        let (_, mark) = self.submit(id, states, call)?;
        self.acknowledge(&[mark]);
        Ok(())
    }

    pub fn acknowledge(&mut self, marks: &[(u64, usize)]) {
        self.examine_forks();
        for (id, version) in marks {
            self.histories.get_mut(id).expect("it was submitted to").acknowledge(*version);
        }
    }

    /// Notes that every group's commit is on its way to the disk.
    pub fn submit_commits(&mut self) -> Marks {
        let submit = |(&id, history): (&u64, &mut History)| {
            let mut state = history.newest();
            state.iter_mut().for_each(|group| Rc::make_mut(group).write_commit(0));
            history.submit(state);
            (id, history.version())
        };
        self.histories.iter_mut().map(submit).collect()
    }

    pub fn notice_completions(&mut self) -> Result<()> {
        for (pending, marks) in std::mem::take(&mut self.pending) {
            match pending.is_durable()? {
                true => self.acknowledge(&marks),
                false => self.pending.push((pending, marks)),
            }
        }
        Ok(())
    }
}

/// Arguments.
impl World {
    pub fn entries(&mut self, first: u64, mut term: u64, count: u64) -> Vec<Entry> {
        use EntryType::*;
        let dice = &mut self.dice;
        let most = match dice.within(0..=255) {
            255 => 40 << 10,
            230.. => 4 << 10,
            150.. => 600,
            _ => 40,
        };
        let entry = |index| {
            let mut entry = Entry::default();
            term += u64::from(index > first && dice.one_in(24));
            (entry.index, entry.term, entry.data) = (index, term, dice.bytes(most).into());
            if dice.one_in(5) {
                (entry.context, entry.sync_log) = (dice.bytes(6).into(), dice.one_in(2));
                entry.set_entry_type(dice.pick(&[EntryNormal, EntryConfChange, EntryConfChangeV2]));
            }
            entry
        };
        (first..first + count).map(entry).collect()
    }

    /// A membership that differs from any that was made for another `index`.
    pub fn membership(&mut self, index: u64) -> ConfState {
        let mut membership = ConfState::from((vec![NODE, 2, 3], vec![100 + index]));
        if self.dice.one_in(3) {
            (membership.voters_outgoing, membership.learners_next) = (vec![NODE, 4, 5], vec![5]);
            membership.auto_leave = self.dice.one_in(2);
        }
        membership
    }

    fn draw_save(&mut self, mut group: Group) -> Save {
        let overwrites = group.commit < group.last() && self.dice.one_in(4);
        let first = match overwrites {
            true => self.dice.within(group.commit + 1..=group.last()),
            false => group.last() + 1,
        };
        let term = group.term.max(1) + u64::from(self.dice.one_in(if overwrites { 2 } else { 10 }));
        let count = self.dice.pick(&[1, 1, 1, 2, 3, 5, 0, 0]);
        let entries = self.entries(first, term, count);
        let (last, term) = entries.last().map_or((group.last(), term), |e| (e.index, e.term));
        let has_hard_state = entries.is_empty() || !self.dice.one_in(4);
        if term > group.term {
            (group.term, group.vote) = (term, 0);
        }
        if has_hard_state && group.vote == 0 {
            group.vote = self.dice.pick(&[0, 0, NODE, 2]);
        }
        let commit = if has_hard_state { self.dice.within(group.commit..=last) } else { 0 };
        let voted = group.clone();
        group.append(&entries, commit);
        let hard_state = has_hard_state.then(|| hard_state(group.term, group.vote, commit));
        Save { entries, hard_state, states: [voted, group] }
    }

    fn draw_first_index(&mut self, group: &Group) -> u64 {
        let any = self.dice.within(group.compacted..=group.recovery_point);
        self.dice.pick(&[group.recovery_point, any]) + 1
    }
}

/// Steps.
impl World {
    fn create_group(&mut self, id: u64) -> Result<()> {
        if self.dice.one_in(5) {
            return self.import(id);
        }
        let (store, mut group) = (self.store(), Group::default());
        self.write(id, [group.clone()], || store.create_group(id))?;
        if self.dice.one_in(4) {
            return Ok(());
        }
        let membership = self.membership(1);
        group.term = 1;
        group.restart_log(1, 1, membership.clone());
        self.write(id, [group], || store.group(id)?.bootstrap(membership))
    }

    pub fn remove_group(&mut self) -> Result<()> {
        let (id, store) = (self.target()?.id, self.store());
        self.draft = None;
        self.write(id, [None], || store.remove_group(id))
    }

    pub fn save(&mut self) -> Result<()> {
        let Target { id, group, storage } = self.target()?;
        let Save { entries, hard_state, states } = self.draw_save(group);
        self.write(id, states, || storage.save(&entries, hard_state.as_ref()))
    }

    pub fn submit_save(&mut self) -> Result<()> {
        let Target { id, group, storage } = self.target()?;
        let Save { entries, hard_state, states } = self.draw_save(group);
        let (pending, mark) =
            self.submit(id, states, || storage.submit_save(&entries, hard_state.as_ref()))?;
        self.pending.push((pending, vec![mark]));
        Ok(())
    }

    pub fn wait(&mut self) -> Result<()> {
        let Some((pending, marks)) = self.pending.pop() else { return Ok(()) };
        pending.wait()?;
        self.acknowledge(&marks);
        Ok(())
    }

    pub fn batch(&mut self) -> Result<()> {
        let (store, mut marks) = (self.store(), Marks::new());
        let mut batch = store.batch();
        for _ in 0..self.dice.within(1..=6) {
            let id = self.any_id();
            let Some(Target { mut group, storage, .. }) = self.target_of(id) else {
                marks.push(self.submit(id, [Group::default()], || batch.create_group(id))?.1);
                continue;
            };
            let (_, mark) = match self.dice.within(0..=4) {
                0 => {
                    let index = self.dice.within(group.recovery_point..=group.last());
                    group.mark_applied(index);
                    self.submit(id, [group], || batch.mark_applied(&storage, index))?
                }
                1 => {
                    let first = self.draw_first_index(&group);
                    group.compact(first);
                    self.submit(id, [group], || batch.compact(&storage, first))?
                }
                _ => {
                    let Save { entries, hard_state, states } = self.draw_save(group);
                    self.submit(id, states, || batch.save(&storage, &entries, hard_state.as_ref()))?
                }
            };
            marks.push(mark);
        }
        if self.dice.one_in(2) {
            self.pending.push((batch.submit(), marks));
        } else {
            batch.finish()?;
            self.acknowledge(&marks);
        }
        Ok(())
    }

    pub fn set_commit(&mut self) -> Result<()> {
        let Target { id, mut group, storage } = self.target()?;
        let commit = self.dice.within(0..=group.last());
        group.append(&[], commit);
        self.submit(id, [group], || storage.set_commit(commit)).map(drop)
    }

    pub fn sync(&mut self) -> Result<()> {
        let Target { id, mut group, storage } = self.target()?;
        if self.dice.one_in(2) {
            group.write_commit(0);
            return self.write(id, [group], || storage.sync());
        }
        storage.store().sync()?;
        let marks = self.submit_commits();
        self.acknowledge(&marks);
        Ok(())
    }

    pub fn set_membership(&mut self) -> Result<()> {
        let Target { id, mut group, storage } = self.target()?;
        let Some(&(newest, _)) = group.memberships.last().filter(|(at, _)| *at < group.last())
        else {
            return Ok(());
        };
        let index = self.dice.within(newest + 1..=group.last());
        let membership = self.membership(index);
        group.memberships.push((index, membership.clone()));
        group.write_commit(index);
        self.draft.take_if(|draft| draft.image.index >= index);
        self.write(id, [group], || storage.set_membership(index, &membership))
    }

    pub fn set_metadata(&mut self) -> Result<()> {
        let Target { id, mut group, storage } = self.target()?;
        let most = self.dice.pick(&[20, 20, 2 << 10, 24 << 10]);
        let metadata = self.dice.bytes(most);
        group.metadata.clone_from(&metadata);
        self.write(id, [group], || storage.set_metadata(&metadata))
    }

    pub fn compact(&mut self) -> Result<()> {
        let Target { id, mut group, storage } = self.target()?;
        if !self.dice.one_in(4) {
            let any = self.dice.within(group.recovery_point..=group.last());
            let applied = self.dice.pick(&[group.commit, any, group.last()]);
            group.mark_applied(applied);
            self.write(id, [group.clone()], || storage.mark_applied(applied))?;
        }
        let first = self.draw_first_index(&group);
        group.compact(first);
        self.write(id, [group], || storage.compact(first))
    }

    /// Buries a few entries of some groups among many dead ones, so that they come to be moved.
    pub fn leave_stragglers(&mut self) -> Result<()> {
        let busy = self.target()?.id;
        for _ in 0..self.dice.within(3..=8) {
            let any = self.any_id();
            for (id, len) in [(any, 10), (busy, 3 << 10)] {
                let Some(Target { mut group, storage, .. }) = self.target_of(id) else { continue };
                group.term = group.term.max(1);
                let mut entries = self.entries(group.last() + 1, group.term, 1);
                entries[0].data = self.dice.noise(len).into();
                let voted = group.clone();
                group.append(&entries, 0);
                let (pending, mark) =
                    self.submit(id, [voted, group], || storage.submit_save(&entries, None))?;
                self.pending.push((pending, vec![mark]));
            }
        }
        let Target { id, mut group, storage } = self.target_of(busy).expect("it was there");
        let applied = group.last() - 1;
        group.mark_applied(applied);
        self.write(id, [group.clone()], || storage.mark_applied(applied))?;
        group.compact(applied + 1);
        self.write(id, [group], || storage.compact(applied + 1))
    }

    pub fn run_background(&mut self) -> Result<()> {
        let store = self.store();
        let most = self.dice.pick(&[1, 2, 4, ENDLESS]);
        let done = (0..most).take_while(|_| store.run_background()).count();
        assert!(done < ENDLESS, "the background work of an idle store does not end");
        Ok(())
    }
}
