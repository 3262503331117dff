//! What a backup holds, and what it does not.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use raft::Storage;
use raft_disk::testing::{Op, SimFileSystem};
use raft_disk::{Error, Quarantine};

use crate::fixture::*;

fn found(sim: &SimFileSystem, dir: &str) -> Groups {
    inspector(sim, dir).force_membership((vec![1], vec![]), None, None).unwrap().apply().unwrap();
    contents(sim, dir).unwrap()
}

#[test]
fn a_restored_backup_is_refused_until_it_founds_a_cluster_with_all_the_data() {
    for seed in 0..20 {
        let sim = history(seed);
        let truth = contents(&sim, DIR).unwrap();
        let source = raft_disk::inspect::Inspector::new(DIR);
        source.options(options(&sim).compress_log(seed % 2 == 0)).backup("/backup").unwrap();
        inspector(&sim, "/backup").backup("/new").unwrap();
        sim.power_cut();
        for dir in ["/backup", "/new"] {
            assert_eq!(inspector(&sim, dir).verify().unwrap().findings, []);
            let opened = options(&sim).open_store(dir);
            assert!(matches!(opened, Err(Error::Quarantined { reason: Quarantine::Backup, .. })));
        }
        let expected = truth.into_iter().map(|(id, old)| {
            let hard_state = hard_state(old.hard_state.term + 1, 0, old.last);
            (id, Contents { hard_state, voters: vec![1], ..old })
        });
        assert_eq!(found(&sim, "/new"), expected.collect());
    }
}

#[test]
fn an_embedded_snapshot_is_verified_backed_up_and_forced_like_any_other() {
    let sim = SimFileSystem::new(1);
    let storage = plain_log(&options(&sim).as_if_many_groups(), DIR);
    let mut writer = storage.create_snapshot(90).unwrap();
    std::io::Write::write_all(&mut writer, b"tiny").unwrap();
    writer.finish().unwrap();
    storage.compact(91).unwrap();
    storage.store().backup("/backup").unwrap();
    drop(storage);
    inspector(&sim, "/backup")
        .force_membership((vec![7], vec![]), None, None)
        .unwrap()
        .apply()
        .unwrap();

    assert!(sim.files().iter().all(|path| path.extension().is_none_or(|it| it != "snap")));
    for (dir, voters) in [(DIR, &[1, 2, 3][..]), ("/backup", &[7])] {
        assert_eq!(inspector(&sim, dir).verify().unwrap().findings, []);
        let mut snapshot = options(&sim).open(dir).unwrap().open_snapshot().unwrap().unwrap();
        assert_eq!(snapshot.membership().voters, voters);
        assert_eq!(std::io::read_to_string(&mut snapshot).unwrap(), "tiny");
    }
}

#[test]
fn a_backup_holds_no_compacted_replaced_or_stale_bytes() {
    let sim = SimFileSystem::new(1);
    let storage = plain_log(&options(&sim), DIR);
    snapshot(&storage, 90);
    storage.compact(91).unwrap();
    for index in 99..=120 {
        save(&storage, index..=index, 3, 97);
        settle(storage.store());
    }
    storage.store().backup("/backup").unwrap();
    let dead: Vec<_> = (2..=90).chain(99..=100).map(|index| payload(index, 2)).collect();
    assert!(dead.iter().filter(|bytes| find(&sim, DIR, bytes).is_some()).count() > 10);
    assert!(dead.iter().all(|bytes| find(&sim, "/backup", bytes).is_none()));
    assert!(find(&sim, "/backup", &payload(91, 2)).is_some());
}

#[test]
fn a_running_store_may_overwrite_compact_and_drop_all_that_is_being_copied() {
    let sim = SimFileSystem::new(1);
    let storage = plain_log(&options(&sim).snapshots_kept(1), DIR);
    snapshot(&storage, 30);
    let (writer, has_written) = (storage.clone(), AtomicBool::new(false));
    sim.set_hook(move |op, path| {
        if op == Op::CreateDir && path.ends_with("backup") && !has_written.swap(true, SeqCst) {
            for index in 99..=300 {
                save(&writer, index..=index, 3, index);
                snapshot(&writer, index);
                writer.compact(index + 1).unwrap();
                settle(writer.store());
            }
        }
    });
    storage.store().backup("/backup").unwrap();
    sim.clear_hook();
    assert_eq!(storage.first_index().unwrap(), 301);
    let copy = found(&sim, "/backup").remove(&0).unwrap();
    assert_eq!(copy.entries, Vec::from_iter((2..=100).map(|index| entry(index, 2))));
    assert_eq!(copy.snapshot, Some(state_at(30)));

    settle(storage.store());
    assert_eq!(find(&sim, DIR, b"<state at 30>"), None);
}

#[test]
fn a_damaged_store_and_a_directory_in_use_are_refused() {
    let sim = SimFileSystem::new(1);
    let storage = plain_log(&options(&sim), DIR);
    assert!(matches!(storage.store().backup(DIR), Err(Error::StoreExists { .. })));
    assert!(matches!(inspector(&sim, DIR).backup("/backup"), Err(Error::Locked { .. })));
    drop(storage);
    assert!(matches!(inspector(&sim, DIR).backup("/"), Err(Error::NotEmpty { .. })));
    spoil(&sim, &payload(90, 2));
    assert!(matches!(inspector(&sim, DIR).backup("/backup"), Err(Error::Damaged(_))));
    assert!(sim.list("/backup").unwrap().is_empty());
}
