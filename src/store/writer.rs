//! Streaming a state machine into a snapshot.

use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Waker;

use bytes::BytesMut;

use super::outgoing::{self, Pipe};
use super::{DiskStorage, OutgoingSnapshot};
use crate::disk::{Appender, Name, SnapshotName, Stage};
use crate::engine::EMBEDDED_BYTES;
use crate::error::{Error, Result};
use crate::format::record::SnapshotInfo;
use crate::format::snapshot::{Header, Output, Stream};
use crate::format::wire::put_varint;
use crate::fs::Mode;
use crate::limits;
use crate::snapshot::{Sink, Traffic};
use crate::sync::Mutex;

/// Takes a state machine's bytes or records, in a few chunks of memory however many there are.
///
/// It can move to another thread, and appends go on meanwhile. [`finish`](Self::finish) publishes
/// the snapshot atomically; dropping it, or any failed write, leaves no trace.
#[derive(Debug)]
pub struct SnapshotWriter {
    storage: DiskStorage,
    header: Header,
    stream: Stream,
    chunk: BytesMut,
    target: Target,
    /// The file to remove, unless it comes to be published.
    unfinished: Option<Name>,
    watch: Option<(Watch, Waker)>,
    /// What the watch will be told.
    outcome: Option<Outcome>,
}

/// A failure is given as its message, because the caller gets the error itself.
type Outcome = Result<(), String>;

/// Tells a driver how a writer that it gave out has ended.
#[derive(Clone, Debug, Default)]
pub struct Watch(Arc<Mutex<Option<Outcome>>>);

impl Watch {
    pub fn take(&self) -> Option<Outcome> {
        self.0.lock().take()
    }
}

#[derive(Debug)]
enum Target {
    Store(Sink, SnapshotName),
    Follower(Pipe),
    Failed,
}

impl DiskStorage {
    /// Begins a snapshot of the state as of `index`, which has been applied.
    ///
    /// ```
    /// # use std::io::{Read, Write};
    /// # let dir = tempfile::tempdir()?;
    /// # let storage = raft_disk::DiskStorage::create(dir.path())?;
    /// # storage.bootstrap((vec![1], vec![]))?;
    /// # let applied = 1;
    /// let mut writer = storage.create_snapshot(applied)?;
    /// writer.write_all(b"the state")?;
    /// writer.finish()?;
    /// storage.compact(applied + 1)?;
    ///
    /// let mut state = String::new();
    /// storage.open_snapshot()?.expect("just made").read_to_string(&mut state)?;
    /// assert_eq!(state, "the state");
    /// # Ok::<(), raft_disk::Error>(())
    /// ```
    pub fn create_snapshot(&self, index: u64) -> Result<SnapshotWriter> {
        let mut writer = self.begin_snapshot(index)?;
        let dir = self.engine().snapshot_dir();
        let name = SnapshotName { group: self.group.id(), index, file: dir.random() };
        let sink = match self.engine().embeds_snapshots() {
            true => Sink::Memory(Vec::new()),
            false => writer.create_file(name)?,
        };
        writer.start(Target::Store(sink, name))?;
        Ok(writer)
    }

    /// Begins a snapshot that goes straight to node `to`, with no file here: for a state machine
    /// that is durable by itself and has a view of its state as of `index`.
    ///
    /// Raft is given this snapshot for `to` while the [`OutgoingSnapshot`] exists. Use the writer on
    /// another thread: it blocks until its bytes are read, and fails once nobody will read them.
    pub fn stream_snapshot(
        &self,
        index: u64,
        to: u64,
    ) -> Result<(SnapshotWriter, OutgoingSnapshot)> {
        let mut writer = self.begin_snapshot(index)?;
        let pin = self.group.pin(index);
        let offer = self.group.offer_snapshot(writer.header.clone(), to);
        let (pipe, outgoing) = outgoing::live(self, offer, pin);
        writer.start(Target::Follower(pipe))?;
        Ok((writer, outgoing))
    }

    fn begin_snapshot(&self, index: u64) -> Result<SnapshotWriter> {
        self.engine().snapshot_dir().meters().snapshots_in_progress.add(1);
        // From here on, its drop ends the request however the attempt ends.
        let mut writer = SnapshotWriter {
            storage: self.clone(),
            header: Header::default(),
            stream: Stream::default(),
            chunk: BytesMut::new(),
            target: Target::Failed,
            unfinished: None,
            watch: None,
            outcome: None,
        };
        let id = self.engine().snapshot_dir().random();
        writer.header = self.group.snapshot_header(id, index)?;
        self.set_commit(index)?;
        Ok(writer)
    }
}

impl SnapshotWriter {
    /// The index that the snapshot is of.
    pub fn index(&self) -> u64 {
        self.header.index
    }

    /// Writes a record that [`read_record`](crate::SnapshotReader::read_record) gives back whole.
    pub fn write_record(&mut self, record: &[u8]) -> Result<()> {
        let len = record.len() as u64;
        limits::check("a snapshot record's size", len, limits::SNAPSHOT_RECORD_BYTES)?;
        let mut prefix = Vec::new();
        put_varint(&mut prefix, len);
        self.write_all(&prefix)?;
        Ok(self.write_all(record)?)
    }

    /// Ends the snapshot and makes it the group's newest, durably. It drops no entry:
    /// [`compact`](DiskStorage::compact) does.
    ///
    /// If an installed or a later snapshot has overtaken it, it is discarded with
    /// [`Error::SnapshotOutOfDate`].
    pub fn finish(self) -> Result<()> {
        self.write_with(|_| Ok(()))
    }

    /// Has `write` put the state into the snapshot, and then [finishes](Self::finish) it. An error
    /// or a panic of `write` is returned, and a [`Driver`](crate::Driver) learns of it too.
    pub fn write_with(mut self, write: impl FnOnce(&mut Self) -> io::Result<()>) -> Result<()> {
        let is_streamed = matches!(self.target, Target::Follower(_));
        let written = catch_unwind(AssertUnwindSafe(|| write(&mut self)));
        let written = written.map_err(|panic| Error::panicked(&*panic));
        let result = written.and_then(|written| Ok(written?)).and_then(|()| self.publish());
        self.outcome = Some(match &result {
            Ok(()) | Err(Error::SnapshotOutOfDate { .. }) => Ok(()),
            // Its transfer has ended, and has told why.
            Err(Error::SnapshotAbandoned { .. }) if is_streamed => Ok(()),
            Err(error) => Err(error.to_string()),
        });
        result
    }

    /// Has `waker` woken when this writer has ended.
    pub(crate) fn watch(&mut self, waker: Waker) -> Watch {
        self.watch.insert((Watch::default(), waker)).0.clone()
    }

    fn publish(&mut self) -> Result<()> {
        self.put_buffered()?;
        self.put(|stream, out| stream.put_trailer(out))?;
        let (sink, name) = match std::mem::replace(&mut self.target, Target::Failed) {
            Target::Store(sink, name) => (sink, name),
            Target::Follower(pipe) => return pipe.finish(),
            Target::Failed => return Err(Error::SnapshotAbandoned { index: self.header.index }),
        };
        let (engine, embedded) = (self.storage.engine(), sink.finish()?);
        if embedded.is_none() {
            let (dir, whole) = (engine.snapshot_dir(), Name::Snapshot(name, Stage::Whole));
            dir.rename(Name::Snapshot(name, Stage::Writing), dir, whole)?;
            self.unfinished = Some(whole);
            dir.sync()?;
        }
        let (Header { id, index, term, .. }, len) = (&self.header, self.stream.offset);
        let info =
            SnapshotInfo { id: *id, file: name.file, index: *index, term: *term, len, embedded };
        let ticket = self.storage.queue(|rules| rules.publish(&self.header, &info))?;
        // Even if the wait fails, the record may have reached the disk.
        self.unfinished = None;
        // A driver's compaction is queued behind it, so nothing need wait for it.
        if self.watch.is_some() && info.embedded.is_some() {
            engine.leave(ticket);
            return Ok(());
        }
        engine.wait(ticket)
    }

    fn create_file(&mut self, name: SnapshotName) -> Result<Sink> {
        let temporary = *self.unfinished.insert(Name::Snapshot(name, Stage::Writing));
        let file = self.storage.engine().snapshot_dir().create(temporary, Mode::Write)?;
        Appender::new(file, 0).map(Sink::File)
    }

    /// Gives a snapshot a file once it has outgrown the state file.
    fn spill(&mut self) -> Result<()> {
        if let Target::Store(Sink::Memory(bytes), name) = &mut self.target
            && bytes.len() as u64 > EMBEDDED_BYTES
        {
            let (bytes, name) = (std::mem::take(bytes), *name);
            let mut file = self.create_file(name)?;
            file.write(&bytes)?;
            self.target = Target::Store(file, name);
        }
        Ok(())
    }

    fn start(&mut self, target: Target) -> Result<()> {
        self.target = target;
        let header = self.header.clone();
        self.put(|stream, out| stream.put_header(out, &header))
    }

    fn put_buffered(&mut self) -> Result<()> {
        if self.chunk.is_empty() {
            return Ok(());
        }
        let state = self.chunk.split().freeze();
        let compress = self.storage.engine().options().compress_snapshots;
        self.put(|stream, out| stream.put_chunk(out, &state, compress))?;
        self.storage
            .engine()
            .snapshot_dir()
            .meters()
            .snapshot_bytes_written
            .add(state.len() as u64);
        Ok(())
    }

    fn put(&mut self, encode: impl FnOnce(&mut Stream, &mut dyn Output)) -> Result<()> {
        let written = match &mut self.target {
            Target::Store(sink, _) => {
                let (throttle, before) = (self.storage.engine().throttle(), self.stream.offset);
                throttle.wait(Traffic::Writing);
                let appended = sink.append(|out| encode(&mut self.stream, out));
                throttle.charge(Traffic::Writing, (self.stream.offset - before) as usize);
                appended
            }
            Target::Follower(pipe) => {
                let mut part = Vec::new();
                encode(&mut self.stream, &mut part);
                pipe.send(part.into())
            }
            Target::Failed => Err(Error::SnapshotAbandoned { index: self.header.index }),
        };
        written.and_then(|()| self.spill()).inspect_err(|_| self.target = Target::Failed)
    }
}

impl Write for SnapshotWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk_len = self.storage.engine().options().snapshot_chunk_bytes as usize;
        let taken = &bytes[..bytes.len().min(chunk_len - self.chunk.len())];
        self.chunk.extend_from_slice(taken);
        if self.chunk.len() == chunk_len {
            self.put_buffered()?;
            // This takes the same memory back, while there is nothing in it to move.
            self.chunk.reserve(chunk_len);
        }
        Ok(taken.len())
    }

    /// Does nothing: only [`finish`](Self::finish) makes anything durable.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for SnapshotWriter {
    fn drop(&mut self) {
        let engine = self.storage.engine();
        engine.snapshot_dir().meters().snapshots_in_progress.add(-1);
        self.target = Target::Failed;
        if let Some(name) =
            self.unfinished.filter(|&name| engine.snapshot_dir().remove(name).is_err())
        {
            engine.discard(name);
        }
        self.storage.group.reopen_snapshot_request();
        if let Some((watch, waker)) = self.watch.take() {
            let dropped = || Err("its writer was dropped before it had finished".into());
            *watch.0.lock() = Some(self.outcome.take().unwrap_or_else(dropped));
            waker.wake();
        }
    }
}
