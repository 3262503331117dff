//! The key-value state machine that the examples share.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use raft::eraftpb::Entry;
use raft_disk::{SnapshotReader, StateMachine, View};

/// A command is `key=value`. So is each record of a snapshot.
#[derive(Debug, Default)]
pub struct KeyValues {
    pub map: BTreeMap<Arc<str>, Arc<str>>,
    /// The contexts of the entries applied since somebody last took them.
    pub contexts: Vec<Vec<u8>>,
}

impl KeyValues {
    fn put(&mut self, command: &[u8]) {
        if let Some((key, value)) = String::from_utf8_lossy(command).split_once('=') {
            self.map.insert(key.into(), value.into());
        }
    }
}

impl StateMachine for KeyValues {
    fn apply(&mut self, entry: &Entry) -> io::Result<()> {
        self.put(&entry.data);
        self.contexts.extend((!entry.context.is_empty()).then(|| entry.context.to_vec()));
        Ok(())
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
