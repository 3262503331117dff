//! What the system allows a process, and what it takes back when the process dies.

use raft_disk::{Error, Store};

use crate::Io;
use crate::child::Child;
use crate::kit::*;
use crate::ledger::{Event, Ledger};

#[test]
fn a_store_is_refused_to_a_second_process_until_the_first_is_killed() {
    let dir = tempfile::tempdir().unwrap();
    Ledger::begin(&Io::Direct.options(), dir.path());
    let mut child = Child::spawn(dir.path(), Io::Direct, 0);
    child.next().expect("the child has the store open");
    assert_err!(Store::open(dir.path()), Error::Locked { .. });
    child.kill();
    assert!(!Store::open(dir.path()).unwrap().recovery().clean);
}

#[test]
fn a_process_with_64_descriptors_reads_and_extends_5000_segments() {
    let dir = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
    let options = Io::Direct.options().segment_bytes(8 << 10).segment_entries(1);
    let storage = options.create(dir.path()).unwrap();
    storage.bootstrap(voters(&[1])).unwrap();
    append(&storage, 2..=5001, 1);
    assert!(storage.stats().segments >= 5000);
    drop(storage);
    // The child reads its whole log before it writes.
    let mut child = Child::spawn(dir.path(), Io::Direct, 0);
    let outcome = child.find(|(_, event)| matches!(event, Event::Compacted(_) | Event::Failed(_)));
    assert!(matches!(outcome, Some((0, Event::Compacted(5000..)))), "{outcome:?}");
}
