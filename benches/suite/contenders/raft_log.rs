//! raft-log, which holds one group.

use std::io;
use std::path::Path;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use raft_log::api::raft_log_writer::RaftLogWriter;
use raft_log::codeq::{Decode, Encode};
use raft_log::{Config, RaftLog, Types};

use super::{Contender, FIRST_INDEX, Save};
use crate::load::TERM;

pub struct Log(Mutex<RaftLog<Raft>>);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Raft;

impl Types for Raft {
    /// Term and index.
    type LogId = (u64, u64);
    type LogPayload = Data;
    /// Term and node.
    type Vote = (u64, u64);
    type UserData = ();
    type Callback = SyncSender<io::Result<()>>;

    fn log_index(id: &(u64, u64)) -> u64 {
        id.1
    }

    fn payload_size(data: &Data) -> u64 {
        data.0.len() as u64
    }
}

/// Spares raft-log the copy that a `Vec` would cost it.
#[derive(Clone, Debug)]
struct Data(Bytes);

impl Encode for Data {
    fn encode<W: io::Write>(&self, mut out: W) -> io::Result<usize> {
        let prefix = (self.0.len() as u32).encode(&mut out)?;
        out.write_all(&self.0)?;
        Ok(prefix + self.0.len())
    }
}

impl Decode for Data {
    fn decode<R: io::Read>(input: R) -> io::Result<Self> {
        Ok(Data(Vec::decode(input)?.into()))
    }
}

impl Log {
    pub fn open(dir: &Path) -> Result<Self> {
        let mut config = Config::new(dir.display());
        config.wal.flush_batch_wait = Some(Duration::ZERO);
        Ok(Log(Mutex::new(RaftLog::open(Arc::new(config))?)))
    }
}

impl Contender for Log {
    fn save(&self, saves: &[Save]) -> Result<()> {
        let mut log = self.0.lock().unwrap();
        for Save { entries, state, .. } in saves {
            if log.log_state().vote() != Some(&(state.term, state.vote)) {
                log.save_vote((state.term, state.vote))?;
            }
            if !entries.is_empty() {
                log.append(
                    entries.iter().map(|e| ((e.term, e.index), Data(e.data.clone().into()))),
                )?;
            }
            if state.commit >= FIRST_INDEX {
                log.commit((TERM, state.commit))?;
            }
        }
        let (done, flushed) = sync_channel(1);
        log.flush(true, Some(done))?;
        Ok(flushed.recv()??)
    }

    fn compact(&self, cuts: &[(usize, u64)]) -> Result<()> {
        for (_, index) in cuts {
            self.0.lock().unwrap().purge((TERM, index - 1))?;
        }
        Ok(())
    }

    fn next_index(&self, _group: usize) -> u64 {
        self.0.lock().unwrap().log_state().last().map_or(FIRST_INDEX, |id| id.1 + 1)
    }
}
