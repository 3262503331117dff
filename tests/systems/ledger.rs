//! What the child was told is durable, kept outside the store to check the store against.

use std::collections::VecDeque;
use std::fmt;
use std::path::Path;

use raft::eraftpb::{Entry, HardState};
use raft_disk::{DiskStorage, Options};

use crate::kit::*;

const GROUPS: u64 = 3;

#[derive(Clone, Copy, Debug)]
pub struct Save {
    pub first: u64,
    pub last: u64,
    pub term: u64,
    pub commit: u64,
}

impl Save {
    pub fn entries(&self, group: u64) -> Vec<Entry> {
        (self.first..=self.last).map(|index| entry_at(group, index, self.term)).collect()
    }

    pub fn hard_state(&self) -> HardState {
        hard(self.term, vote_in(self.term), self.commit)
    }
}

fn vote_in(term: u64) -> u64 {
    if term == 1 { 0 } else { 1 + term % 3 }
}

fn entry_at(group: u64, index: u64, term: u64) -> Entry {
    let seed = group << 56 ^ index << 24 ^ term;
    let mut rng = fastrand::Rng::with_seed(seed);
    let longest = if rng.u8(..100) == 0 { 300_000 } else { 2000 };
    entry_of(index, term, noise(seed, rng.usize(..longest)))
}

pub fn state_at(index: u64) -> Vec<u8> {
    noise(index, (index % 8) as usize * 100_000)
}

/// What the child says of one group.
#[derive(Debug)]
pub enum Event {
    /// It is about to save.
    Saving(Save),
    /// All its saves so far were acknowledged.
    Durable,
    Snapshot(u64),
    Compacted(u64),
    Failed(String),
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Event::Saving(Save { first, last, term, commit }) => {
                write!(f, "saving {first} {last} {term} {commit}")
            }
            Event::Durable => write!(f, "durable "),
            Event::Snapshot(index) => write!(f, "snapshot {index}"),
            Event::Compacted(first) => write!(f, "compacted {first}"),
            Event::Failed(error) => write!(f, "failed {error}"),
        }
    }
}

impl Event {
    pub fn parse(text: &str) -> Self {
        let (word, rest) = text.split_once(' ').unwrap();
        let numbers: Vec<u64> = rest.split(' ').map_while(|number| number.parse().ok()).collect();
        match (word, &numbers[..]) {
            ("saving", &[first, last, term, commit]) => {
                Event::Saving(Save { first, last, term, commit })
            }
            ("durable", []) => Event::Durable,
            ("snapshot", &[index]) => Event::Snapshot(index),
            ("compacted", &[first]) => Event::Compacted(first),
            _ => Event::Failed(rest.into()),
        }
    }
}

#[derive(Debug, Default)]
struct Account {
    /// The term of each entry, by index.
    terms: Vec<u64>,
    term: u64,
    commit: u64,
    first: u64,
    snapshot: u64,
    /// Saves that may or may not have happened, though only in this order.
    open: VecDeque<Save>,
}

impl Account {
    fn close_oldest(&mut self) -> Option<()> {
        let save = self.open.pop_front()?;
        self.terms.truncate(save.first as usize);
        self.terms.resize(save.last as usize + 1, save.term);
        (self.term, self.commit) = (save.term, save.commit);
        Some(())
    }

    /// Checks the group, and from then on holds it to what it has shown.
    fn check(&mut self, id: u64, storage: &DiskStorage) {
        let found = view(storage);
        let (first, state) = (*found.span.start(), &found.hard_state);
        let newest_term = self.open.back().map_or(self.term, |save| save.term);
        let terms = found.entries.iter().map(|entry| entry.term);
        let terms = Vec::from_iter([found.term_before].into_iter().chain(terms));
        while self.terms.get(first as usize - 1..) != Some(&terms) || self.commit < state.commit {
            let (span, last) = (&found.span, self.terms.len() - 1);
            assert!(
                self.close_oldest().is_some(),
                "group {id} has {span:?} and {state:?}, which fits no save up to {last}"
            );
        }
        assert!(found.entries.iter().all(|entry| *entry == entry_at(id, entry.index, entry.term)));
        assert!((self.term..=newest_term).contains(&state.term), "{state:?}");
        assert_eq!((state.vote, state.commit), (vote_in(state.term), self.commit));

        let (snapshot, bytes) = found.snapshot.unwrap();
        assert!(snapshot >= self.snapshot && bytes == state_at(snapshot), "snapshot {snapshot}");
        assert!((self.first..=snapshot + 1).contains(&first), "the log begins at {first}");
        assert_eq!(start(1, storage).raft.raft_log.applied, snapshot);
        (self.term, self.first, self.snapshot) = (state.term, first, snapshot);
        self.open.clear();
    }
}

#[derive(Debug)]
pub struct Ledger {
    accounts: Vec<Account>,
    pub acknowledged_saves: usize,
    pub torn_tails: usize,
}

impl Ledger {
    /// Creates the store.
    pub fn begin(options: &Options, dir: &Path) -> Self {
        let store = options.create_store(dir).unwrap();
        let accounts = (0..GROUPS).map(|id| {
            let storage = store.create_group(id).unwrap();
            storage.bootstrap(voters(&[1, 2, 3])).unwrap();
            write_snapshot(&storage, 1, &state_at(1)).unwrap();
            Account { terms: vec![0, 1], term: 1, commit: 1, ..Account::default() }
        });
        Ledger { accounts: accounts.collect(), acknowledged_saves: 0, torn_tails: 0 }
    }

    pub fn note(&mut self, group: u64, event: Event) {
        let account = &mut self.accounts[group as usize];
        match event {
            Event::Saving(save) => account.open.push_back(save),
            Event::Durable => {
                self.acknowledged_saves += std::iter::from_fn(|| account.close_oldest()).count();
            }
            Event::Snapshot(index) => account.snapshot = index,
            Event::Compacted(first) => account.first = account.first.max(first),
            Event::Failed(error) => panic!("group {group} failed: {error}"),
        }
    }

    /// Opens the store: all that was acknowledged is there, and nothing that was never written.
    pub fn check(&mut self, options: &Options, dir: &Path) {
        let store = options.open_store(dir).unwrap();
        self.torn_tails += usize::from(store.recovery().torn_tail.is_some());
        for (id, account) in (0..).zip(&mut self.accounts) {
            account.check(id, &store.group(id).unwrap());
        }
    }
}
