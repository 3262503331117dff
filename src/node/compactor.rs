//! When a node takes snapshots and compacts.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::task::Waker;
use std::thread::{self, JoinHandle};

use raft::Storage;
use slog::{Logger, warn};

use super::{StateMachine, Transfers, View};
use crate::error::{Error, Result};
use crate::snapshot::SnapshotRequest;
use crate::store::{DiskStorage, SnapshotWriter};

/// No node begins a snapshot while its store has so many under way, which bounds the threads.
const SNAPSHOTS_AT_ONCE: u64 = 4;
/// The pause after a snapshot has failed.
const RETRY_TICKS: usize = 20;

type Job = Box<dyn FnOnce() + Send>;

/// When a [`Node`](crate::Node) shortens its log.
#[derive(Clone)]
#[must_use]
pub struct NodeOptions {
    compact_after_entries: u64,
    compact_after_bytes: u64,
    keep_entries: u64,
    spawn: Option<Arc<dyn Fn(Job) + Send + Sync>>,
}

impl Default for NodeOptions {
    fn default() -> Self {
        NodeOptions {
            compact_after_entries: 1 << 20,
            compact_after_bytes: 256 << 20,
            keep_entries: 1024,
            spawn: None,
        }
    }
}

impl std::fmt::Debug for NodeOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("NodeOptions").finish_non_exhaustive()
    }
}

impl NodeOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes a snapshot, if the state needs one, and compacts whenever this many entries or this
    /// many bytes have been applied. Default: 1,048,576 entries or 256 MiB.
    pub fn compact_after(self, entries: u64, bytes: u64) -> Self {
        Self { compact_after_entries: entries, compact_after_bytes: bytes, ..self }
    }

    /// Leaves this many entries more, for followers that are a little behind. Default: 1,024.
    pub fn keep_entries(self, keep_entries: u64) -> Self {
        Self { keep_entries, ..self }
    }

    /// Runs the writing of snapshots, which blocks, on something other than a new thread: tokio's
    /// `spawn_blocking`, say. The store stays open until each job has run or been dropped.
    pub fn spawn_with(
        self,
        spawn: impl Fn(Box<dyn FnOnce() + Send>) + Send + Sync + 'static,
    ) -> Self {
        Self { spawn: Some(Arc::new(spawn)), ..self }
    }
}

#[derive(Debug)]
pub struct Compactor {
    storage: DiskStorage,
    options: NodeOptions,
    logger: Logger,
    /// The index and the bytes applied since, as of the last snapshot or applied mark.
    base: u64,
    bytes: u64,
    /// Compact now, and keep nothing.
    forced: bool,
    /// The first index that the log is to have. A transfer may hold it back for a while.
    first_index: u64,
    /// The index of a snapshot that is known to be published.
    covered: u64,
    request: Option<SnapshotRequest>,
    /// The local snapshot under way, and what will be the first index after it.
    writing: Option<(Receiver<Result<()>>, u64)>,
    pause_ticks: usize,
    threads: Vec<JoinHandle<()>>,
}

impl Compactor {
    pub fn new(storage: DiskStorage, options: NodeOptions, logger: Logger, applied: u64) -> Self {
        Compactor {
            storage,
            options,
            logger,
            base: applied,
            bytes: 0,
            forced: false,
            first_index: 0,
            covered: applied,
            request: None,
            writing: None,
            pause_ticks: 0,
            threads: Vec::new(),
        }
    }

    pub fn count(&mut self, bytes: usize) {
        self.bytes += bytes as u64;
    }

    /// The state is recoverable at `index` without the log.
    pub fn rebase(&mut self, index: u64) {
        (self.base, self.bytes) = (index, 0);
    }

    pub fn force(&mut self) {
        self.forced = true;
    }

    pub fn tick(&mut self) -> Result<()> {
        self.pause_ticks = self.pause_ticks.saturating_sub(1);
        self.threads.retain(|thread| !thread.is_finished());
        self.compact(0)
    }

    /// Does what is due. The machine has applied exactly the entries up to `applied`.
    pub fn poll(
        &mut self,
        machine: &mut impl StateMachine,
        applied: u64,
        transfers: &mut Transfers,
        waker: &Waker,
    ) -> Result<()> {
        if let Some((done, first_index)) = &self.writing {
            match done.try_recv() {
                Err(TryRecvError::Empty) => return Ok(()),
                Ok(Ok(())) => {
                    (self.covered, self.first_index) = (self.base.max(self.covered), *first_index)
                }
                Ok(Err(Error::SnapshotOutOfDate { .. })) => {}
                Ok(Err(_)) | Err(TryRecvError::Disconnected) => self.retry_later(),
            }
            self.writing = None;
            self.compact(0)?;
        }
        if self.forced && machine.durable_index().is_none() {
            // What the last snapshot covers goes now, in case there is no room for a new one.
            self.first_index = self.first_index.max(self.covered + 1);
            self.compact(0)?;
        }
        if self.pause_ticks > 0 {
            return Ok(());
        }
        self.request = self.request.or_else(|| self.storage.take_snapshot_request());
        let request = self.request.filter(|request| request.min_index <= applied);
        let is_due = self.forced
            || applied - self.base >= self.options.compact_after_entries.max(1)
            || self.bytes >= self.options.compact_after_bytes.max(1);
        if applied == 0 || !(is_due || request.is_some()) {
            return Ok(());
        }
        let durable = machine.durable_index().map(|durable| durable.min(applied));
        if let Some(durable) =
            durable.filter(|&durable| is_due && (durable > self.base || self.forced))
        {
            self.first_index = self.plan_compaction(durable);
            self.compact(durable)?;
        }
        let is_wanted = durable.is_none() || request.is_some();
        if is_wanted && self.storage.store().snapshots_in_progress() < SNAPSHOTS_AT_ONCE {
            self.request = None;
            let streams_to = request.filter(|_| durable.is_some()).map(|request| request.to);
            if let Err(error) = self.begin_snapshot(machine, applied, streams_to, transfers, waker)
            {
                warn!(self.logger, "a snapshot was not begun"; "error" => %error);
                self.retry_later();
            }
        }
        Ok(())
    }

    fn retry_later(&mut self) {
        (self.pause_ticks, self.bytes) =
            (RETRY_TICKS, self.options.compact_after_bytes.min(u64::MAX / 2));
    }

    fn plan_compaction(&mut self, recoverable: u64) -> u64 {
        self.rebase(recoverable);
        let kept = if std::mem::take(&mut self.forced) { 0 } else { self.options.keep_entries };
        recoverable.saturating_sub(kept) + 1
    }

    /// Neither write is waited for: losing them to a crash only leaves a longer log.
    fn compact(&self, durable: u64) -> Result<()> {
        if durable == 0 && self.storage.first_index()? >= self.first_index {
            return Ok(());
        }
        let mut batch = self.storage.store().batch();
        batch.mark_applied(&self.storage, durable)?;
        batch.compact(&self.storage, self.first_index)?;
        batch.submit();
        Ok(())
    }

    fn begin_snapshot(
        &mut self,
        machine: &mut impl StateMachine,
        applied: u64,
        streams_to: Option<u64>,
        transfers: &mut Transfers,
        waker: &Waker,
    ) -> Result<()> {
        if let Some(to) = streams_to {
            let (writer, body) = self.storage.stream_snapshot(applied, to)?;
            self.spawn(machine.freeze()?, writer, waker)?;
            transfers.offer(body);
        } else {
            let writer = self.storage.create_snapshot(applied)?;
            let done = self.spawn(machine.freeze()?, writer, waker)?;
            self.writing = Some((done, self.plan_compaction(applied)));
        }
        Ok(())
    }

    fn spawn(
        &mut self,
        view: View,
        mut writer: SnapshotWriter,
        waker: &Waker,
    ) -> Result<Receiver<Result<()>>> {
        let (report, done) = mpsc::channel();
        let (waker, logger) = (waker.clone(), self.logger.clone());
        let job = move || {
            let index = writer.index();
            let result = view(&mut writer).map_err(Error::from).and_then(|()| writer.finish());
            if let Err(error) = &result {
                warn!(logger, "a snapshot was not finished"; "index" => index, "error" => %error);
            }
            let _ = report.send(result);
            waker.wake();
        };
        match &self.options.spawn {
            Some(spawn) => spawn(Box::new(job)),
            None => {
                self.threads.push(thread::Builder::new().name("raft-disk-view".into()).spawn(job)?)
            }
        }
        Ok(done)
    }
}

impl Drop for Compactor {
    /// The threads keep the store open, and the application may want to open it again at once.
    fn drop(&mut self) {
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}
