//! The steps that must change nothing: reads, and misuse.

use std::task::Waker;

use raft::StorageError::{Compacted, LogTemporarilyUnavailable, Unavailable};
use raft::eraftpb::Entry;
use raft::{GetEntriesContext, Storage};
use raft_disk::{Error, Result};

use super::model::{History, hard_state};
use super::observe::observe;
use super::world::World;
use super::writes::Target;

impl World {
    /// Asks what raft would, and expects its exact answers.
    pub fn read(&mut self) -> Result<()> {
        let fetch = self.fetch.take();
        let Target { id, group, storage } = match fetch.and_then(|(id, _)| self.target_of(id)) {
            Some(target) => target,
            None => self.target()?,
        };
        let (first, last) = (group.compacted + 1, group.last());
        assert_eq!((storage.first_index()?, storage.last_index()?), (first, last));
        for index in first.saturating_sub(2)..=last + 1 {
            let outside = if index < first { Compacted } else { Unavailable };
            assert_eq!(storage.term(index), group.term_at(index).ok_or(outside.into()));
        }
        let entries = |low, high, max_size: Option<u64>, can_async| {
            storage.entries(low, high, max_size, GetEntriesContext::empty(can_async))
        };
        assert_eq!(entries(first - 1, last + 1, None, false), Err(Compacted.into()));
        assert_eq!(entries(first, last + 2, None, false), Err(Unavailable.into()));

        let repeated = fetch.map(|(_, low)| low).filter(|low| (first..=last).contains(low));
        let low = repeated.unwrap_or_else(|| self.dice.within(first..=last + 1));
        let high = self.dice.within(low..=last + 1);
        let mut expected = group.slice(low, high).to_vec();
        let edge = size(&expected[..self.dice.within(0..=high - low) as usize]);
        let limits = [None, Some(u64::MAX), Some(edge), Some(edge.saturating_sub(1)), Some(0)];
        let max_size = self.dice.pick(&limits);
        raft::util::limit_size(&mut expected, max_size);

        let can_async = repeated.is_some() || self.dice.one_in(3);
        storage.fetch_in_background(Waker::noop().clone());
        storage.take_fetched();
        match entries(low, high, max_size, can_async) {
            Err(raft::Error::Store(LogTemporarilyUnavailable)) if can_async => {
                self.fetch = Some((id, low));
            }
            found => {
                assert!(found? == expected, "entries {low}..{high} within {max_size:?} differ");
                self.tally.fetches += u64::from(repeated.is_some());
            }
        }
        Ok(())
    }

    /// Compares a whole group with the model.
    pub fn compare(&mut self) -> Result<()> {
        let Target { id, group, storage } = self.target()?;
        // Unlike a failed read, this tells a stopped store from a working one.
        self.write(id, [group.clone()], || storage.save(&[], None))?;
        let found = observe(&storage)?;
        assert_eq!(found.commit, group.commit);
        History::of(Some(group.into())).admits(Some(&found)).unwrap_or_else(|why| panic!("{why}"));
        Ok(())
    }

    pub fn misuse(&mut self) -> Result<()> {
        let Target { id, group, storage } = self.target()?;
        let (term, last, commit) = (group.term, group.last(), group.commit);
        let next = self.entries(last + 1, term + 1, 1);
        let save = |entries: &[_], term, vote, commit| {
            storage.save(entries, Some(&hard_state(term, vote, commit)))
        };
        macro_rules! refused {
            ($call:expr, $error:ident) => {
                match $call.map(drop) {
                    Err(Error::$error { .. }) => Ok(()),
                    outcome => Err(outcome.expect_err(stringify!($call))),
                }
            };
        }
        match self.dice.within(0..=8) {
            0 if commit > 0 => {
                let entries = self.entries(commit, term, 1);
                refused!(save(&entries, term + 1, 2, commit), OverwritesCommitted)
            }
            1 if term > 0 => refused!(save(&[], term - 1, 0, commit), TermWentBack),
            2 if group.vote > 0 => refused!(save(&[], term, group.vote + 1, commit), VoteChanged),
            3 => refused!(save(&next, term + 1, 2, last + 2), OutsideLog),
            4 => refused!(storage.compact(group.recovery_point + 2), PastRecoveryPoint),
            5 => refused!(storage.mark_applied(last + 1), OutsideLog),
            6 => refused!(storage.set_commit(last + 1), OutsideLog),
            7 => refused!(storage.store().create_group(id), GroupExists),
            _ => refused!(save(&self.entries(last + 2, term + 1, 1), term + 1, 2, commit), Gap),
        }
    }
}

/// The least `max_size` that admits all of `entries`, by raft's own measure under either codec.
fn size(entries: &[Entry]) -> u64 {
    let (mut low, mut high) = (0, 1 << 24);
    while low < high {
        let (middle, mut kept) = ((low + high) / 2, entries.to_vec());
        raft::util::limit_size(&mut kept, Some(middle));
        (low, high) = if kept.len() == entries.len() { (low, middle) } else { (middle + 1, high) };
    }
    low
}
