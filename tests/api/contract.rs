//! The methods of `raft::Storage`, point by point.

use std::thread;

use raft::eraftpb::{ConfState, Entry, EntryType};
use raft::util::limit_size;
use raft::{GetEntriesContext, Storage, StorageError};
use raft_disk::testing::{Failure, Fault, Op, SimFileSystem};
use raft_disk::{DiskStorage, Error};

use crate::kit::*;

#[test]
fn an_empty_store_spans_nothing_and_knows_term_zero() {
    let storage = SimFileSystem::new(0).options().create(DIR).unwrap();
    assert_eq!((storage.first_index(), storage.last_index()), (Ok(1), Ok(0)));
    assert_eq!(storage.term(0), Ok(0));
    assert_eq!(storage.term(1), Err(StorageError::Unavailable.into()));
    assert_eq!(log(&storage), []);
    assert!(!storage.initial_state().unwrap().initialized());
    assert_eq!(storage.snapshot(0, 0), Err(StorageError::SnapshotTemporarilyUnavailable.into()));
    assert_eq!(start(4, &storage).raft.term, 0);
}

#[test]
fn term_answers_from_before_the_first_entry_to_the_last_without_io() {
    let sim = SimFileSystem::new(0);
    let storage = sim.found();
    (2..=40).for_each(|index| append(&storage, index..=index, index / 2));
    drop(storage);
    // The last of these compacts the whole log, which must not rewind it.
    for compacted in [1, 2, 17, 39, 40] {
        compact_through(&sim.open().unwrap(), compacted);
        let storage = sim.open().unwrap();
        let calls = sim.stats().calls;
        assert_eq!((storage.first_index(), storage.last_index()), (Ok(compacted + 1), Ok(40)));
        for index in (0..=41).chain([u64::MAX]) {
            let expected = match index {
                41.. => Err(StorageError::Unavailable.into()),
                _ if index < compacted => Err(StorageError::Compacted.into()),
                _ => Ok((index / 2).max(1)),
            };
            assert_eq!(storage.term(index), expected, "entry {index} after {compacted}");
        }
        assert_eq!(sim.stats().calls, calls);
    }
}

/// Every combination of an entry's fields, with numbers on both sides of a varint's bounds.
fn varied_entries(first: u64) -> Vec<Entry> {
    let kinds = [EntryType::EntryNormal, EntryType::EntryConfChange, EntryType::EntryConfChangeV2];
    let entry = |n: usize| {
        let term = [1, 127, 128, 1 << 40][n / 18];
        let data = vec![n as u8; [0, 1, 127, 128, 5000, 16_384, 20][n % 7]];
        let mut entry = entry_of(first + n as u64, term, data);
        entry.set_entry_type(kinds[n % 3]);
        entry.context = noise(n as u64, [0, 5, 130][n / 3 % 3]).into_iter().collect();
        entry.sync_log = n / 9 % 2 == 1;
        entry
    };
    (0..72).map(entry).collect()
}

/// The varied entries in the cache, in files, in both, and compressed.
fn for_each_placement(check: impl Fn(&DiskStorage, &[Entry])) {
    for (cache_bytes, compress) in [(1 << 20, false), (0, false), (60_000, false), (0, true)] {
        let _note = Note(format!("a cache of {cache_bytes}, compression {compress}"));
        let sim = SimFileSystem::new(0);
        let options = sim.options().cache_bytes(cache_bytes).compress_log(compress);
        let (storage, all) = (options.create(DIR).unwrap(), varied_entries(100));
        storage.save(&entries(1..=99, 1, 0), None).unwrap();
        all.chunks(5).for_each(|entries| storage.save(entries, None).unwrap());
        check(&storage, &all);
        drop(storage);
        assert!(read(&options.open(DIR).unwrap(), 100..=171).unwrap() == all);
    }
}

#[test]
fn every_field_of_an_entry_round_trips() {
    for_each_placement(|storage, all| assert!(read(storage, 100..=171).unwrap() == all));
}

#[test]
fn entries_are_limited_exactly_as_raft_limits_them() {
    let limited = |entries: &[Entry], max_size| {
        let mut entries = entries.to_vec();
        limit_size(&mut entries, max_size);
        entries
    };
    for_each_placement(|storage, all| {
        for wanted in all.windows(8) {
            // Raft itself says at which size each further entry fits.
            let sizes: Vec<u64> = (0..1 << 15).collect();
            let fits_at = |count: usize| {
                sizes.partition_point(|&max| limited(wanted, Some(max)).len() < count) as u64
            };
            let edges = [2, 3, 8].map(fits_at).into_iter().flat_map(|max| [max - 1, max]);
            for max_size in edges.chain([0, u64::MAX]).map(Some).chain([None]) {
                let (low, context) = (wanted[0].index, GetEntriesContext::empty(false));
                let found = storage.entries(low, low + 8, max_size, context).unwrap();
                assert!(found == limited(wanted, max_size), "from {low} within {max_size:?}");
            }
        }
    });
}

#[test]
fn entries_outside_the_log_are_compacted_or_unavailable() {
    let storage = SimFileSystem::new(0).found();
    append(&storage, 2..=9, 1);
    compact_through(&storage, 4);
    let get = |low, high| storage.entries(low, high, None, GetEntriesContext::empty(true));
    for (low, high) in [(0, 1), (4, 6), (1, 10)] {
        assert_eq!(get(low, high), Err(StorageError::Compacted.into()));
    }
    for (low, high) in [(5, 11), (10, 11), (5, u64::MAX), (u64::MAX, u64::MAX)] {
        assert_eq!(get(low, high), Err(StorageError::Unavailable.into()));
    }
    assert_eq!((get(5, 5), get(10, 10), get(8, 6)), (Ok(vec![]), Ok(vec![]), Ok(vec![])));
}

#[test]
fn a_failed_read_is_neither_compacted_nor_unavailable_and_names_file_and_offset() {
    let sim = SimFileSystem::new(0);
    let storage = found(sim.options().cache_bytes(0));
    append(&storage, 2..=3, 1);
    sim.inject(Fault::new(Failure::Io).on(Op::Read));
    assert!(log(&storage) == entries(2..=3, 1, 1000), "one failure is read again");
    sim.make_unreadable(sim.files_ending("log").remove(0), 4096).unwrap();
    let error = read(&storage, 2..=3).unwrap_err();
    assert!(matches!(error, raft::Error::Store(StorageError::Other(_))));
    let (printed, path) = (format!("{error:?}"), sim.files_ending("log").remove(0));
    assert!(printed.contains(path.file_name().unwrap().to_str().unwrap()), "{printed}");
    assert!(printed.contains("offset 4128: a sector is unreadable; entries 2 to 2"), "{printed}");
    assert!(read(&storage, 3..=3).unwrap() == entries(3..=3, 1, 1000));
}

#[test]
fn a_snapshot_is_given_only_if_it_will_do_and_is_otherwise_asked_for_once() {
    let sim = SimFileSystem::new(0);
    let storage = sim.found();
    append(&storage, 2..=30, 1);
    let asks = |request_index, to, min_index| {
        let calls = sim.stats().calls;
        for is_first in [true, false, false] {
            let unavailable = Err(StorageError::SnapshotTemporarilyUnavailable.into());
            assert_eq!(storage.snapshot(request_index, to), unavailable);
            let request = storage.take_snapshot_request().map(|made| (made.to, made.min_index));
            assert_eq!(request, is_first.then_some((to, min_index)));
        }
        assert_eq!(sim.stats().calls, calls, "it could have blocked");
    };
    let answer = |index, to| {
        write_snapshot(&storage, index, &noise(0, 10_000)).unwrap();
        let snapshot = storage.snapshot(index, to).unwrap();
        assert_eq!((snapshot.get_metadata().index, snapshot.get_metadata().term), (index, 1));
        assert!(snapshot.get_metadata().get_conf_state().voters.contains(&to));
        assert!(snapshot.data.len() < 64);
        assert_eq!(storage.take_snapshot_request(), None);
    };
    // There is none, and the first attempt is given up.
    asks(0, 2, 1);
    drop(storage.create_snapshot(5).unwrap());
    asks(0, 2, 1);
    answer(5, 2);
    // It is older than the follower asked for.
    asks(8, 2, 8);
    answer(8, 2);
    // The log no longer goes on from it.
    compact_through(&storage, 12);
    asks(0, 3, 12);
    answer(12, 3);
    // It lacks the recipient.
    storage.set_membership(20, &voters(&[1, 2, 3, 4])).unwrap();
    asks(0, 4, 20);
    answer(20, 4);
}

#[test]
fn a_joint_membership_comes_back_whole() {
    let sim = SimFileSystem::new(0);
    let storage = sim.found();
    append(&storage, 2..=5, 1);
    let mut joint = ConfState::from((vec![1, 4, 5], vec![6]));
    (joint.voters_outgoing, joint.learners_next, joint.auto_leave) = (vec![1, 2, 3], vec![3], true);
    storage.set_membership(3, &joint).unwrap();
    write_snapshot(&storage, 4, b"").unwrap();
    sim.power_cut();

    let storage = sim.open().unwrap();
    assert_eq!(storage.initial_state().unwrap().conf_state, joint);
    assert_eq!(*storage.snapshot(0, 3).unwrap().get_metadata().get_conf_state(), joint);
    assert_eq!(storage.open_snapshot().unwrap().unwrap().membership(), joint);
    assert!(start(1, &storage).raft.prs().conf().learners_next().contains(&3));
}

/// protobuf 2.28 carries an advisory on unbounded recursion into groups.
#[test]
fn deeply_nested_protobuf_groups_overflow_no_stack() {
    let try_all = || {
        let nested = vec![15 << 3 | 3; 500_000];
        let sim = SimFileSystem::new(0);
        let mut change = entry_of(2, 1, nested.clone());
        change.set_entry_type(EntryType::EntryConfChangeV2);
        sim.found().save(&[change.clone()], None).unwrap();
        let storage = sim.open().unwrap();
        assert!(log(&storage) == [change]);

        let (mut snapshot, _) = offer_of(5, 1, b"");
        snapshot.data = nested.iter().copied().collect();
        assert_err!(storage.receive_snapshot(&snapshot), Error::Invalid { .. });

        #[cfg(feature = "protobuf-codec")]
        assert!(<raft::eraftpb::Message as protobuf::Message>::parse_from_bytes(&nested).is_err());
    };
    thread::Builder::new().stack_size(256 << 10).spawn(try_all).unwrap().join().unwrap();
}
