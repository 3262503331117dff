//! A state machine of a few registers, which checks each command against all other replicas'.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex, MutexGuard};

use raft::eraftpb::{ConfChangeV2, ConfState, Entry};
use raft_disk::fs::FileSystem;
use raft_disk::testing::{SimFileSystem, SimProcess};
use raft_disk::{Bookmark, Database, MembershipChange, SnapshotReader, StateMachine, View};

pub const KEYS: usize = 3;

/// Swaps `value` into a register. No value is ever proposed twice.
pub fn command(key: usize, value: u64, len: usize) -> Vec<u8> {
    let mut command = [key as u64, value].map(u64::to_le_bytes).concat();
    command.resize(len.max(16), 7);
    command
}

fn numbers<const N: usize>(bytes: &[u8]) -> [u64; N] {
    std::array::from_fn(|at| u64::from_le_bytes(bytes.as_chunks().0[at]))
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct State {
    pub registers: [u64; KEYS],
    pub commands: u64,
    pub index: u64,
}

/// The one history of a group, as far as any replica has applied it.
#[derive(Debug, Default)]
pub struct History {
    /// The state after each command.
    pub states: Vec<State>,
    /// What each value has replaced.
    pub replaced: BTreeMap<u64, u64>,
    /// The newest membership, with its index.
    pub membership: (u64, ConfState),
}

/// What outlives a machine, and what a test sets or looks at.
#[derive(Debug, Default)]
pub struct Probe {
    pub state: State,
    pub bookmark: Option<Bookmark>,
    /// What survives a crash, if it is a database.
    pub flushed: (State, Option<Bookmark>),
    /// Its snapshots have files too.
    pub has_files: bool,
    /// The size of its snapshots.
    pub ballast: usize,
    pub freezes: u64,
    pub restores: u64,
    pub changes: Vec<ConfChangeV2>,
    pub spoil_view: Option<fn() -> io::Result<()>>,
    pub refuses_entries: bool,
}

#[derive(Debug, Default)]
pub struct Shared<T>(Arc<Mutex<T>>);

impl<T> Shared<T> {
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }
}

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Shared(self.0.clone())
    }
}

pub struct Machine {
    probe: Shared<Probe>,
    history: Shared<History>,
    disk: SimFileSystem,
    process: SimProcess,
}

/// The files of the state after so many commands. They change at different paces.
fn files(commands: u64) -> [(&'static str, Vec<u8>); 4] {
    let content = |pace: u64, len| (commands / pace).to_le_bytes().repeat(len);
    [
        ("slow", content(100, 9000)),
        ("quick", content(7, 8500)),
        ("small", content(1, 3)),
        ("empty", vec![]),
    ]
}

impl Machine {
    pub fn start(probe: Shared<Probe>, history: Shared<History>, disk: &SimFileSystem) -> Self {
        let mut own = probe.lock();
        (own.state, own.bookmark) = own.flushed;
        drop(own);
        Machine { probe, history, disk: disk.clone(), process: disk.process() }
    }

    pub fn get(&self, key: usize) -> u64 {
        self.probe.lock().state.registers[key]
    }
}

impl Probe {
    pub fn flush(&mut self) {
        self.flushed = self.bookmark.map_or(self.flushed, |_| (self.state, self.bookmark));
    }
}

impl StateMachine<u64> for Machine {
    fn apply(&mut self, entry: &Entry) -> io::Result<u64> {
        let (mut probe, mut history) = (self.probe.lock(), self.history.lock());
        if probe.refuses_entries {
            return Err(io::Error::other("it refuses"));
        }
        assert!(entry.context.is_empty(), "a request's id has reached the machine");
        let ([key, value], state) = (numbers(&entry.data), &mut probe.state);
        let replaced = std::mem::replace(&mut state.registers[key as usize], value);
        (state.commands, state.index) = (state.commands + 1, entry.index);
        match history.states.get(state.commands as usize - 1) {
            Some(known) => assert_eq!(known, state, "the replicas diverge"),
            None => {
                assert_eq!(
                    history.replaced.insert(value, replaced),
                    None,
                    "{value} is applied twice"
                );
                history.states.push(*state);
            }
        }
        Ok(replaced)
    }

    fn freeze(&mut self) -> io::Result<View> {
        let mut probe = self.probe.lock();
        probe.freezes += 1;
        let (Probe { state, ballast, spoil_view, has_files, .. }, disk) =
            (&*probe, self.disk.clone());
        let (state, ballast, spoil_view, has_files) = (*state, *ballast, *spoil_view, *has_files);
        Ok(Box::new(move |snapshot| {
            for (name, content) in files(state.commands).into_iter().filter(|_| has_files) {
                disk.put("/checkpoint", &content)?;
                let added = snapshot.add_file(name, "/checkpoint");
                disk.remove("/checkpoint").and(added.map_err(io::Error::from))?;
            }
            spoil_view.map_or(Ok(()), |spoil| spoil())?;
            snapshot.write_all(&state.commands.to_le_bytes())?;
            io::copy(&mut io::repeat(state.commands as u8).take(ballast as u64), snapshot).map(drop)
        }))
    }

    fn restore(&mut self, snapshot: &mut SnapshotReader) -> io::Result<()> {
        let mut commands = [0; 8];
        snapshot.read_exact(&mut commands)?;
        io::copy(snapshot, &mut io::sink())?;
        let (commands, index) = (u64::from_le_bytes(commands) as usize, snapshot.index());
        if self.probe.lock().has_files {
            let expected =
                files(commands as u64).map(|(name, it)| (name, blake3::hash(&it).into()));
            assert!(snapshot.files().iter().map(|it| (&*it.name, it.hash)).eq(expected));
        }
        let (mut probe, history) = (self.probe.lock(), self.history.lock());
        let covered = history.states.partition_point(|state| state.index <= index);
        assert_eq!(commands, covered, "the snapshot at {index} is not of the history");
        let state = commands.checked_sub(1).map_or(State::default(), |at| history.states[at]);
        (probe.state, probe.restores) = (State { index, ..state }, probe.restores + 1);
        Ok(())
    }

    fn membership_changed(
        &mut self,
        index: u64,
        change: &ConfChangeV2,
        now: &ConfState,
    ) -> io::Result<()> {
        self.probe.lock().changes.push(change.clone());
        let newest = &mut self.history.lock().membership;
        if index > newest.0 {
            *newest = (index, now.clone());
        }
        Ok(())
    }
}

impl Database<u64> for Machine {
    fn bookmark(&mut self) -> io::Result<Option<Bookmark>> {
        Ok(self.probe.lock().bookmark)
    }

    fn apply(&mut self, entries: &[Entry], bookmark: Bookmark) -> io::Result<Vec<u64>> {
        let outputs = entries.iter().map(|entry| StateMachine::apply(self, entry)).collect();
        self.probe.lock().bookmark = Some(bookmark);
        outputs
    }

    fn flush(&mut self, bookmark: Bookmark) -> io::Result<()> {
        // A process that is dead writes nothing, although the test drops its node.
        if let Err(cause) = self.process.open_dir("/".as_ref()) {
            return Err(raft_disk::Error::Io { action: "flush", path: "/".into(), cause }.into());
        }
        let mut probe = self.probe.lock();
        probe.bookmark = Some(bookmark);
        probe.flush();
        Ok(())
    }

    fn freeze(&mut self) -> io::Result<View> {
        StateMachine::freeze(self)
    }

    fn restore(&mut self, snapshot: &mut SnapshotReader, bookmark: Bookmark) -> io::Result<()> {
        StateMachine::restore(self, snapshot).map(|()| self.probe.lock().bookmark = Some(bookmark))
    }

    fn membership_changed(&mut self, made: &MembershipChange, _: Bookmark) -> io::Result<()> {
        StateMachine::membership_changed(self, made.index, &made.change, &made.membership)
    }
}
