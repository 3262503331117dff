//! A state machine that remembers every command, and checks it against all other nodes'.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use raft::eraftpb::Entry;
use raft_disk::{SnapshotReader, StateMachine, View};

pub type Commands = Vec<Vec<u8>>;

/// The commands applied, and the index of the last.
#[derive(Clone, Default)]
pub struct State {
    pub commands: Commands,
    index: u64,
}

pub struct Machine {
    pub state: State,
    /// The longest history that any node has applied. Every state is a prefix of it.
    history: Rc<RefCell<Commands>>,
    /// What survives a crash, for a machine that is durable by itself.
    disk: Option<Rc<RefCell<State>>>,
}

impl Machine {
    pub fn new(history: Rc<RefCell<Commands>>, disk: Option<Rc<RefCell<State>>>) -> Self {
        let state = disk.as_ref().map_or_else(State::default, |disk| disk.borrow().clone());
        Machine { state, history, disk }
    }

    pub fn flush(&self) {
        if let Some(disk) = &self.disk {
            disk.replace(self.state.clone());
        }
    }
}

impl StateMachine for Machine {
    fn apply(&mut self, entry: &Entry) -> io::Result<()> {
        let mut history = self.history.borrow_mut();
        match history.get(self.state.commands.len()) {
            Some(command) => {
                assert_eq!(command[..], entry.data[..], "states diverge at {}", entry.index)
            }
            None => history.push(entry.data.to_vec()),
        }
        self.state.commands.push(entry.data.to_vec());
        self.state.index = entry.index;
        Ok(())
    }

    fn freeze(&mut self) -> io::Result<View> {
        let commands = self.state.commands.clone();
        Ok(Box::new(move |writer| {
            Ok(commands.iter().try_for_each(|command| writer.write_record(command))?)
        }))
    }

    fn restore(&mut self, snapshot: &mut SnapshotReader) -> io::Result<()> {
        let commands: Commands =
            std::iter::from_fn(|| snapshot.read_record().transpose()).collect::<Result<_, _>>()?;
        assert!(self.history.borrow().starts_with(&commands), "a snapshot is not of the history");
        self.state = State { commands, index: snapshot.index() };
        Ok(())
    }

    fn durable_index(&mut self) -> Option<u64> {
        self.disk.as_ref().map(|disk| disk.borrow().index)
    }
}
