//! Folding a large state file in the background, while it is updated.

use std::collections::BTreeMap;

use raft_disk::Store;
use raft_disk::testing::{Failure, Fault, Op, SimFileSystem};

use crate::kit::*;

/// Enough for the image to be made in three pieces.
const GROUPS: u64 = 1200;

/// A store, and the term that each of its groups has acknowledged.
struct Voting {
    sim: SimFileSystem,
    store: Store,
    terms: BTreeMap<u64, u64>,
    round: u64,
}

impl Voting {
    /// Its fold has just begun.
    fn new() -> Self {
        let sim = SimFileSystem::new(0);
        let store = sim.options().as_if_many_groups().create_store(DIR).unwrap();
        let mut batch = store.batch();
        (0..GROUPS).for_each(|id| _ = batch.create_group(2 * id).unwrap());
        batch.finish().unwrap();
        let terms = (0..GROUPS).map(|id| (2 * id, 0)).collect();
        let mut voting = Voting { sim, store, terms, round: 0 };
        while !voting.is_folding() {
            voting.step();
        }
        voting
    }

    fn is_folding(&self) -> bool {
        !self.sim.files_ending("tmp").is_empty()
    }

    /// One update on both sides of wherever the image has got to, and a piece of background work.
    fn step(&mut self) {
        self.round += 1;
        assert!(self.round < 1000, "the fold neither begins nor ends");
        let mut batch = self.store.batch();
        for id in [0, GROUPS / 2, GROUPS - 1000].map(|it| 2 * (it + self.round)) {
            batch.create_group(id + 1).ok().inspect(|_| _ = self.terms.insert(id + 1, 0));
        }
        for id in (self.round % 100..GROUPS).step_by(100).map(|it| 2 * it) {
            let vote = hard(self.round, 1, 0);
            batch.save(&self.store.group(id).unwrap(), &[], Some(&vote)).unwrap();
            self.terms.insert(id, self.round);
        }
        batch.finish().unwrap();
        self.store.remove_group(2 * self.round + 1).unwrap();
        self.terms.remove(&(2 * self.round + 1));
        self.store.run_background();
    }

    /// Each copy alone has every update, after a power cut.
    fn check(&self) {
        for lost in ["state.0", "state.1"] {
            let cut = self.sim.fork(self.round);
            cut.power_cut();
            cut.remove(format!("{DIR}/{lost}")).unwrap();
            let store = cut.options().open_store(DIR).unwrap();
            let term = |id| (id, hard_state(&store.group(id).unwrap()).term);
            let found = BTreeMap::from_iter(store.groups().into_iter().map(term));
            assert!(found == self.terms, "in round {}, without {lost}", self.round);
            assert!(cut.files_ending("tmp").is_empty());
        }
    }
}

#[test]
fn updates_during_a_fold_are_in_both_new_copies() {
    let mut voting = Voting::new();
    let (renamed, renames) = std::sync::mpsc::channel();
    voting.sim.set_hook(move |op, _| _ = (op == Op::Rename).then(|| renamed.send(())));
    let mut replaced = 0;
    while replaced < 2 {
        voting.step();
        replaced += renames.try_iter().count();
        voting.check();
    }
    assert_eq!(voting.store.stats().background_failures, 0);
}

#[test]
fn a_fold_that_fails_is_done_in_place_and_stops_nothing() {
    for (failure, op) in
        [(Failure::Io, Op::Write), (Failure::NoSpace, Op::Write), (Failure::Io, Op::Rename)]
    {
        let mut voting = Voting::new();
        voting.sim.inject(Fault::new(failure).on(op).path("state.tmp"));
        (0..100).for_each(|_| voting.step());
        assert_eq!(voting.sim.pending_faults(), 0);
        voting.check();
    }
}

#[test]
fn a_rename_that_fails_stops_nothing_even_amid_other_trouble() {
    let troubles: [fn(&SimFileSystem); 2] = [
        |sim| sim.remove(format!("{DIR}/state.0")).unwrap(),
        |sim| sim.inject(Fault::new(Failure::OutOfMemory).on(Op::Metadata).path("state.")),
    ];
    for trouble in troubles {
        let mut voting = Voting::new();
        let sim = voting.sim.clone();
        voting.sim.inject(Fault::new(Failure::NoSpace).on(Op::Rename).path("state.tmp"));
        voting.sim.set_hook(move |op, path| {
            (op == Op::Rename && path.ends_with("state.tmp")).then(|| trouble(&sim));
        });
        while voting.is_folding() {
            voting.step();
        }
        voting.sim.clear_hook();
        voting.step();
        assert_eq!(voting.sim.pending_faults(), 0);
    }
}

#[test]
fn a_shortage_of_memory_in_a_fold_stops_nothing() {
    for op in [Op::SyncDir, Op::Sync, Op::Write, Op::Rename, Op::Open, Op::Size, Op::Truncate] {
        for call in 0..2 {
            let _note = Note(format!("{op:?} number {call}"));
            let mut voting = Voting::new();
            voting.sim.inject(Fault::new(Failure::OutOfMemory).on(op).skip(call));
            (0..60).for_each(|_| voting.step());
            assert!(op != Op::SyncDir || voting.sim.pending_faults() == 0);
            voting.check();
        }
    }
}
