//! The key-value state machine that the examples share.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use raft::eraftpb::Entry;
use raft_disk::{SnapshotReader, StateMachine, View};

pub type Value = Option<Arc<str>>;

/// A command is `key=value`, and returns the value before. A record of a snapshot has the same form.
#[derive(Debug, Default)]
pub struct KeyValues {
    pub map: BTreeMap<Arc<str>, Arc<str>>,
}

impl KeyValues {
    fn put(&mut self, command: &[u8]) -> Value {
        let command = String::from_utf8_lossy(command);
        let (key, value) = command.split_once('=')?;
        self.map.insert(key.into(), value.into())
    }
}

impl StateMachine<Value> for KeyValues {
    fn apply(&mut self, entry: &Entry) -> io::Result<Value> {
        Ok(self.put(&entry.data))
    }

    fn freeze(&mut self) -> io::Result<View> {
        let map = self.map.clone();
        Ok(Box::new(move |snapshot| {
            for (key, value) in map {
                snapshot.write_record(format!("{key}={value}").as_bytes())?;
            }
            Ok(())
        }))
    }

    fn restore(&mut self, snapshot: &mut SnapshotReader) -> io::Result<()> {
        self.map.clear();
        while let Some(record) = snapshot.read_record()? {
            self.put(&record);
        }
        Ok(())
    }
}
