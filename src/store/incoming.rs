//! A snapshot arriving from another node.
//!
//! Nothing that is sent is trusted. The file's name is made here, a part's length is bounded before
//! it is buffered, and only verified parts are written. Their checksums are chained from the
//! header's, so parts of two snapshots can never be joined.

use std::io::{self, Write};

use bytes::{Bytes, BytesMut};
use raft::eraftpb::Snapshot;

use super::DiskStorage;
use crate::disk::{Appender, Name, SnapshotName, Stage};
use crate::engine::EMBEDDED_BYTES;
use crate::error::{Error, Result};
use crate::format::record::SnapshotInfo;
use crate::format::snapshot::{Header, Part, Stream, part_len};
use crate::format::{Decoded, Malformed, ensure};
use crate::fs::Mode;
use crate::limits;
use crate::snapshot::{Partial, Parts, Sink, file_of};

/// Takes the stream of an [`OutgoingSnapshot`](crate::OutgoingSnapshot), in pieces of any size.
///
/// Once [`finish`](Self::finish) returns, give the `MsgSnapshot` to raft, and `persist` installs it.
/// If this is dropped before, the verified chunks stay for
/// [`resume_snapshot`](DiskStorage::resume_snapshot), across a restart too.
#[derive(Debug)]
pub struct IncomingSnapshot {
    storage: DiskStorage,
    expected: Expected,
    name: SnapshotName,
    stream: Stream,
    /// The beginning of a part.
    pending: BytesMut,
    phase: Phase,
}

#[derive(Debug)]
struct Expected {
    header: Header,
    len: Option<u64>,
}

#[derive(Debug)]
enum Phase {
    /// Finding out how much of the file from before a restart is good.
    Checking(Parts),
    Writing(Sink),
    /// The file is of no use, and goes.
    Failed,
    /// The file is the group's now.
    Staged,
}

impl DiskStorage {
    /// Begins to receive the body of the snapshot in a `MsgSnapshot`, from its first byte. A group
    /// receives one snapshot at a time. If the disk has no room for all of it, that is known now.
    pub fn receive_snapshot(&self, snapshot: &Snapshot) -> Result<IncomingSnapshot> {
        self.begin_receiving(snapshot, false)
    }

    /// The same, but keeps what has arrived of this very snapshot before. The sender must go on
    /// from [`IncomingSnapshot::offset`]. After a restart, this reads the kept part to verify it.
    pub fn resume_snapshot(&self, snapshot: &Snapshot) -> Result<IncomingSnapshot> {
        let mut incoming = self.begin_receiving(snapshot, true)?;
        incoming.check(u64::MAX)?;
        Ok(incoming)
    }

    pub(crate) fn begin_receiving(
        &self,
        snapshot: &Snapshot,
        resume: bool,
    ) -> Result<IncomingSnapshot> {
        let (header, len) = Header::described_by(snapshot)
            .map_err(|Malformed(reason)| Error::Invalid { what: "snapshot", reason })?;
        let (engine, dir) = (self.engine(), self.engine().snapshot_dir());
        limits::check(
            "a snapshot's size",
            len.unwrap_or(0),
            engine.options().max_incoming_snapshot_bytes,
        )?;
        let earlier = self.group.begin_arrival()?;
        let mut incoming = IncomingSnapshot {
            storage: self.clone(),
            name: SnapshotName { group: self.group.id(), index: header.index, file: 0 },
            expected: Expected { header, len },
            stream: Stream::default(),
            pending: BytesMut::new(),
            phase: Phase::Failed,
        };
        if let Some(Partial { name, verified }) = earlier {
            let is_wanted = resume && name.index == incoming.name.index;
            incoming.name = name;
            match verified.map(|verified| *verified) {
                Some((header, stream)) if is_wanted && header == incoming.expected.header => {
                    incoming.stream = stream;
                    let file = dir.open(incoming.file(), Mode::Write)?;
                    incoming.phase =
                        Phase::Writing(Sink::File(Appender::new(file, stream.offset)?));
                    return Ok(incoming);
                }
                None if is_wanted => {
                    let file = dir.open(incoming.file(), Mode::Write)?;
                    incoming.phase = Phase::Checking(Parts::new(file, name.group, name.index));
                    return Ok(incoming);
                }
                _ => engine.discard(incoming.file()),
            }
        }
        (incoming.name.index, incoming.name.file) = (incoming.expected.header.index, dir.random());
        if len.is_some_and(|len| len <= EMBEDDED_BYTES) && engine.embeds_snapshots() {
            incoming.phase = Phase::Writing(Sink::Memory(Vec::new()));
            return Ok(incoming);
        }
        let file = dir.create(incoming.file(), Mode::Write)?;
        len.map_or(Ok(()), |len| file.reserve(len))?;
        incoming.phase = Phase::Writing(Sink::File(Appender::new(file, 0)?));
        Ok(incoming)
    }
}

impl Expected {
    /// Advances `stream` by one part, if that is the next part of the announced snapshot.
    fn accept(&self, stream: &mut Stream, part: &Bytes) -> Decoded<()> {
        let mut next = *stream;
        if let Part::Header(header) = next.accept(part)? {
            ensure(header == self.header, "it is not the announced snapshot")?;
        }
        let fits = |len| if next.ended { next.offset == len } else { next.offset < len };
        ensure(self.len.is_none_or(fits), "it does not have the announced length")?;
        *stream = next;
        Ok(())
    }
}

impl IncomingSnapshot {
    /// How much of the stream has been verified. After an error, writing goes on from here.
    pub fn offset(&self) -> u64 {
        self.stream.offset
    }

    /// Whether the trailer has arrived. A link that carries more than the snapshot can stop here.
    pub fn is_complete(&self) -> bool {
        self.stream.ended
    }

    /// Makes the snapshot ready for raft to install. It fails if the stream was cut short.
    pub fn finish(mut self) -> Result<()> {
        if !self.stream.ended {
            return Err(self.refusal(Malformed("it ends before its trailer")));
        }
        let Phase::Writing(file) = std::mem::replace(&mut self.phase, Phase::Failed) else {
            return Err(Error::SnapshotAbandoned { index: self.name.index });
        };
        let (engine, header) = (self.storage.engine(), self.expected.header.clone());
        let (Header { id, index, term, .. }, len) = (header.clone(), self.stream.offset);
        let info =
            SnapshotInfo { id, file: self.name.file, index, term, len, embedded: file.finish()? };
        let (dir, whole) = (engine.snapshot_dir(), file_of(self.name.group, &info));
        whole.map_or(Ok(()), |whole| dir.rename(self.file(), dir, whole))?;
        let staged = whole
            .map_or(Ok(()), |_| dir.sync())
            .and_then(|()| engine.stage_snapshot(&self.storage.group, header, info));
        staged.inspect_err(|_| whole.into_iter().for_each(|whole| engine.discard(whole)))?;
        self.phase = Phase::Staged;
        Ok(())
    }

    /// How much of the stream has been written, verified or not.
    pub(crate) fn received(&self) -> u64 {
        self.stream.offset + self.pending.len() as u64
    }

    pub(crate) fn expects(&self, header: &Header, len: Option<u64>) -> bool {
        self.expected.header == *header && self.expected.len == len
    }

    fn file(&self) -> Name {
        Name::Snapshot(self.name, Stage::Arriving)
    }

    fn refusal(&self, Malformed(reason): Malformed) -> Error {
        Error::BadSnapshotStream { offset: self.stream.offset, reason }
    }

    /// Verifies about `bytes` more of a file from before a restart, and tells whether writing can
    /// begin.
    pub(crate) fn check(&mut self, bytes: u64) -> Result<bool> {
        let Phase::Checking(parts) = &mut self.phase else { return Ok(true) };
        let pause_at = self.stream.offset.saturating_add(bytes);
        while !self.stream.ended {
            if self.stream.offset >= pause_at {
                return Ok(false);
            }
            match parts
                .read(self.stream.offset, |part| self.expected.accept(&mut self.stream, part))
            {
                Err(Error::Damaged(_)) => break,
                checked => checked?,
            }
        }
        self.phase = Phase::Failed;
        let end = self.stream.offset;
        let file = self.storage.engine().snapshot_dir().open(self.file(), Mode::Write)?;
        file.sync()?;
        self.phase = Phase::Writing(Sink::File(Appender::new(file, end)?));
        Ok(true)
    }

    /// Verifies and writes one whole part.
    fn put(&mut self, part: &Bytes) -> Result<()> {
        let engine = self.storage.engine();
        let most = engine.options().max_incoming_snapshot_bytes;
        limits::check("a snapshot's size", self.stream.offset + part.len() as u64, most)?;
        let Phase::Writing(file) = &mut self.phase else {
            return Err(Error::SnapshotAbandoned { index: self.name.index });
        };
        let accepted = part_len(part)
            .and_then(|len| ensure(len == Some(part.len()), "a part does not have its own length"))
            .and_then(|()| self.expected.accept(&mut self.stream, part));
        if let Err(why) = accepted {
            return Err(self.refusal(why));
        }
        engine.snapshot_dir().meters().snapshot_bytes_received.add(part.len() as u64);
        file.write(part).inspect_err(|_| self.phase = Phase::Failed)
    }

    /// Takes some of `bytes`, never past the end of a part, and returns how many.
    fn take(&mut self, pending: &mut BytesMut, bytes: &[u8]) -> Result<usize> {
        let begun = if pending.is_empty() { bytes } else { &pending[..] };
        let len = part_len(begun).map_err(|why| self.refusal(why))?;
        let taken = &bytes[..len.map_or(1, |len| len - pending.len()).min(bytes.len())];
        pending.reserve(len.map_or(0, |len| len - pending.len()));
        pending.extend_from_slice(taken);
        if len == Some(pending.len()) {
            self.put(&pending.split().freeze())?;
        }
        Ok(taken.len())
    }
}

impl Write for IncomingSnapshot {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.stream.ended && !bytes.is_empty() {
            return Err(self.refusal(Malformed("there are bytes after the trailer")).into());
        }
        let mut pending = std::mem::take(&mut self.pending);
        let taken = self.take(&mut pending, bytes)?;
        self.pending = pending;
        Ok(taken)
    }

    /// Does nothing: only [`finish`](Self::finish) makes the snapshot durable.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for IncomingSnapshot {
    fn drop(&mut self) {
        let name = self.name;
        let left = match std::mem::replace(&mut self.phase, Phase::Failed) {
            Phase::Checking(_) => Some(Partial { name, verified: None }),
            Phase::Writing(Sink::File(file)) if self.stream.offset > 0 => {
                file.finish().ok().map(|()| {
                    let verified = Box::new((self.expected.header.clone(), self.stream));
                    Partial { name, verified: Some(verified) }
                })
            }
            Phase::Staged => {
                self.storage.group.end_arrival(None);
                return;
            }
            Phase::Writing(_) | Phase::Failed => None,
        };
        let engine = self.storage.engine();
        if !self.storage.group.end_arrival(left)
            && engine.snapshot_dir().remove(self.file()).is_err()
        {
            engine.discard(self.file());
        }
    }
}
