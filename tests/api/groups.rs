//! Many groups in one store.

use std::io::Write;
use std::thread;

use raft::Storage;
use raft_disk::testing::{CutStyle, SimFileSystem};
use raft_disk::{DiskStorage, Error, Options, Store};

use crate::kit::*;

/// Founds groups 0 to `count` in one batch.
fn founded(store: &Store, count: u64) -> Vec<DiskStorage> {
    let mut batch = store.batch();
    let groups = Vec::from_iter((0..count).map(|id| {
        let group = batch.create_group(id).unwrap();
        batch.bootstrap(&group, voters(&[1, 2, 3])).unwrap();
        group
    }));
    batch.finish().unwrap();
    groups
}

fn views(store: &Store) -> Vec<(u64, View)> {
    store.groups().into_iter().map(|id| (id, view(&store.group(id).unwrap()))).collect()
}

#[test]
fn each_group_has_its_own_log_vote_snapshot_and_metadata() {
    let sim = SimFileSystem::new(0);
    let store = sim.options().create_store(DIR).unwrap();
    let ids = [0, 5, u64::MAX];
    for (n, id) in (2..).zip(ids) {
        let group = store.create_group(id).unwrap();
        group.bootstrap(voters(&[n])).unwrap();
        group.save(&entries(2..=10 * n, n, 500), Some(&hard(n, n, n))).unwrap();
        group.set_metadata(&[n as u8]).unwrap();
        write_snapshot(&group, n, &[n as u8]).unwrap();
        group.compact(n + 1).unwrap();
    }
    assert_err!(store.create_group(5), Error::GroupExists { group: 5 });
    assert_err!(store.group(6), Error::NoSuchGroup { group: 6 });
    assert_err!(store.remove_group(6), Error::NoSuchGroup { group: 6 });
    sim.power_cut();
    let expected = |n| View {
        span: n + 1..=10 * n,
        term_before: n,
        hard_state: hard(n, n, n),
        membership: voters(&[n]),
        entries: entries(n + 1..=10 * n, n, 500),
        snapshot: Some((n, vec![n as u8])),
        metadata: vec![n as u8],
    };
    let reopened = sim.options().open_store(DIR).unwrap();
    assert_eq!(views(&reopened), Vec::from_iter(ids.into_iter().zip((2..).map(expected))));
}

#[test]
fn a_group_created_again_sees_nothing_of_the_old_one_whose_handles_fail() {
    let sim = SimFileSystem::new(0);
    let store = sim.options().create_store(DIR).unwrap();
    let [neighbour, old] = founded(&store, 2).try_into().unwrap();
    append(&neighbour, 2..=2, 1);
    append(&old, 2..=9, 5);
    write_snapshot(&old, 5, b"old").unwrap();
    let (snapshot, body) = offer_of(20, 5, b"arriving");
    let (writer, mut incoming) =
        (old.create_snapshot(9).unwrap(), old.receive_snapshot(&snapshot).unwrap());
    incoming.write_all(&body).unwrap();

    store.remove_group(1).unwrap();
    let new = store.create_group(1).unwrap();
    assert_err!(old.save(&entries(10..=10, 5, 1), None), Error::NoSuchGroup { group: 1 });
    assert_err!(old.restart(), Error::NoSuchGroup { .. });
    assert_err!(writer.finish(), Error::NoSuchGroup { .. });
    assert_err!(incoming.finish(), Error::NoSuchGroup { .. });
    settle(&new);
    assert!(["snap", "part", "tmp"].iter().all(|kind| sim.files_ending(kind).is_empty()));

    let empty = view(&store.create_group(2).unwrap());
    assert_eq!(view(&new), empty);
    sim.power_cut();
    assert_eq!(view(&sim.options().open_store(DIR).unwrap().group(1).unwrap()), empty);
}

#[test]
fn a_removal_is_all_or_nothing_at_every_crash() {
    let base = SimFileSystem::new(0);
    let store = base.options().create_store(DIR).unwrap();
    for group in founded(&store, 2) {
        append(&group, 2..=20, 1);
        write_snapshot(&group, 5, b"state").unwrap();
    }
    let before = views(&store);
    drop(store);
    base.crash_everywhere(
        |sim| sim.options().open_store(DIR)?.remove_group(1),
        |sim, removed| {
            let found = views(&sim.options().open_store(DIR).unwrap());
            assert!(found == before[..1] || (found == before && removed.is_err()));
            assert_eq!(sim.files_ending("snap").len(), found.len());
        },
    );
}

#[test]
fn a_batch_stores_the_votes_and_entries_of_many_groups_in_one_flush() {
    let sim = SimFileSystem::new(0);
    let store = sim.options().segment_bytes(1 << 20).create_store(DIR).unwrap();
    let groups = founded(&store, 100);
    let (mut batch, syncs) = (store.batch(), sim.stats().syncs);
    for group in &groups {
        let mut node = start(1, group);
        node.raft.become_candidate();
        node.raft.become_leader();
        batch.persist(group, &node.ready()).unwrap();
    }
    assert_err!(batch.save(&groups[7], &entries(9..=9, 2, 1), None), Error::Gap { .. });
    let stranger = SimFileSystem::new(1).found();
    assert_err!(
        batch.save(&stranger, &entries(2..=2, 1, 1), None),
        Error::Invalid { what: "batch", .. }
    );
    batch.finish().unwrap();
    assert_eq!(sim.stats().syncs - syncs, 3, "two copies of the state, and one frame");

    let mut batch = store.batch();
    batch.mark_applied(&groups[0], 2).unwrap();
    batch.compact(&groups[0], 3).unwrap();
    batch.submit().wait().unwrap();
    sim.power_cut_with(CutStyle::LoseAll);
    let found = views(&sim.options().open_store(DIR).unwrap());
    assert_eq!((found.len(), *found[0].1.span.start()), (100, 3));
    assert!(
        found[1..].iter().all(|(_, view)| view.hard_state == hard(2, 1, 1) && view.span == (2..=2))
    );
}

#[test]
fn a_batch_that_is_dropped_is_still_written() {
    let sim = SimFileSystem::new(0);
    let storage = sim.found();
    storage.store().batch().save(&storage, &entries(2..=3, 1, 1), None).unwrap();
    settle(&storage);
    sim.power_cut_with(CutStyle::LoseAll);
    assert_eq!(span(&sim.open().unwrap()), 2..=3);
}

#[test]
fn threads_with_a_group_each_share_flushes() {
    let dir = tempfile::tempdir().unwrap();
    let store = Options::new().segment_bytes(256 << 10).create_store(dir.path()).unwrap();
    thread::scope(|scope| {
        for group in founded(&store, 16) {
            scope.spawn(move || append(&group, 2..=100, 1));
        }
    });
    let flushes = store.stats().saves_per_flush;
    assert!(flushes.sum == 16 * 99 && flushes.max > 1, "{flushes:?}");
    drop(store);
    let found = views(&Store::open(dir.path()).unwrap());
    assert!(
        found.len() == 16
            && found.iter().all(|(_, view)| view.entries == entries(2..=100, 1, 1000))
    );
}

#[test]
fn the_groups_that_hold_old_segments_are_named_largest_first() {
    let store = SimFileSystem::new(0).options().create_store(DIR).unwrap();
    let groups = founded(&store, 4);
    append(&groups[0], 2..=3, 1);
    append(&groups[1], 2..=40, 1);
    append(&groups[2], 2..=2, 1);
    settle(&groups[0]);
    let usage = store.groups_to_compact();
    assert_eq!(
        Vec::from_iter(usage.iter().map(|held| (held.group, held.entries))),
        [(1, 39), (0, 2)]
    );
    assert!((39_000..45_000).contains(&usage[0].bytes), "{usage:?}");
    compact_through(&groups[0], 3);
    compact_through(&groups[1], 40);
    assert_eq!(store.groups_to_compact(), []);
}

#[test]
fn idle_groups_do_not_pin_the_segments_of_a_busy_one() {
    let sim = SimFileSystem::new(0);
    let store = sim.options().create_store(DIR).unwrap();
    let groups = founded(&store, 51);
    for (n, idle) in (0..).zip(&groups[1..]) {
        idle.save(&entries(2..=2, 1, 100), None).unwrap();
        append(&groups[0], 2 + 12 * n..=13 + 12 * n, 1);
        compact_through(&groups[0], 13 + 12 * n);
        settle(idle);
    }
    let stats = store.stats();
    assert!(stats.segments <= 8 && stats.bytes_moved > 0, "{stats:?}");
    sim.power_cut();
    let found = views(&sim.options().open_store(DIR).unwrap());
    assert!(
        found.len() == 51
            && found[1..].iter().all(|(_, view)| view.entries == entries(2..=2, 1, 100))
    );
}

#[test]
fn a_hundred_thousand_groups_work_in_under_two_kib_each() {
    const GROUPS: u64 = 100_000;
    let dir = tempfile::tempdir().unwrap();
    let store = Store::create(dir.path()).unwrap();
    let mut batch = store.batch();
    for (id, group) in (0..).zip(founded(&store, GROUPS)) {
        batch.save(&group, &[entry_of(2, 2, noise(id, 16))], Some(&hard(2, 1, 2))).unwrap();
    }
    batch.finish().unwrap();
    drop(store);

    let mut store = None;
    let used = allocation_counter::measure(|| store = Store::open(dir.path()).ok());
    assert!((used.bytes_current as u64) < GROUPS * 2048, "{} bytes", used.bytes_current);
    let store = store.unwrap();
    assert_eq!(store.groups(), Vec::from_iter(0..GROUPS));
    assert!((0..GROUPS).all(|id| store.group(id).unwrap().term(2) == Ok(2)));
    for id in (0..GROUPS).step_by(997) {
        assert_eq!(log(&store.group(id).unwrap()), [entry_of(2, 2, noise(id, 16))]);
    }
}

#[test]
fn one_damaged_entry_does_not_stop_space_from_coming_back() {
    let sim = SimFileSystem::new(0);
    let store = sim
        .options()
        .segment_bytes(SEGMENT)
        .cache_bytes(0)
        .without_threads()
        .create_store(DIR)
        .unwrap();
    let groups = founded(&store, 3);
    groups[0].save(&[entry_of(2, 1, b"doomed".to_vec())], None).unwrap();
    let path = format!("{DIR}/000000000001.log");
    let at = sim.read(&path).unwrap().windows(6).position(|bytes| bytes == b"doomed").unwrap();
    sim.overwrite(&path, at as u64, b"D").unwrap();
    for index in 2..300 {
        groups[1].save(&entries(index..=index, 1, 30), None).unwrap();
        groups[2].save(&entries(index..=index, 1, 4000), None).unwrap();
        compact_through(&groups[2], index);
        settle(&groups[2]);
    }
    assert!(store.stats().segments < 12, "{:?}", store.stats());
    assert!(groups[0].entries(2, 3, None, raft::GetEntriesContext::empty(false)).is_err());
}
