//! Reading a snapshot file part by part, and copying one.

use bytes::Bytes;

use super::progress::Meter;
use super::read_ahead;
use crate::disk::{Appender, Dir, Name, SnapshotName, Stage};
use crate::error::{Damage, Error, Result};
use crate::format::record::SnapshotInfo;
use crate::format::snapshot::{Header, Part, Stream};
use crate::format::{Decoded, Malformed};
use crate::fs::Mode;
use crate::snapshot::{Parts, file_name};

const WORTH_A_THREAD: u64 = 8 << 20;

/// One verified chunk of a snapshot.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Chunk<'a> {
    /// Counted from 0.
    pub number: u64,
    /// Where it is in the file.
    pub offset: u64,
    /// The bytes that it takes there.
    pub stored_len: u64,
    /// What the state machine wrote.
    pub content: &'a [u8],
}

/// Verifies a whole snapshot, and shows each chunk once it has passed.
pub fn walk(
    dir: &Dir,
    group: u64,
    info: &SnapshotInfo,
    meter: &Meter,
    mut visit: impl FnMut(Chunk) -> Result<()>,
) -> Result<()> {
    walk_shared(dir, group, info, meter, |chunk, _| visit(chunk))
}

/// The same, and gives each chunk's content as the `Bytes` that the encoder takes.
fn walk_shared(
    dir: &Dir,
    group: u64,
    info: &SnapshotInfo,
    meter: &Meter,
    mut visit: impl FnMut(Chunk, &Bytes) -> Result<()>,
) -> Result<()> {
    let ((mut parts, len), mut stream) = (open(dir, name(group, info))?, Stream::default());
    let mut accept = |stream: &mut Stream, bytes: &Bytes| -> Decoded<Result<()>> {
        let (number, offset, stored_len) = (stream.chunks, stream.offset, bytes.len() as u64);
        let part = stream.accept(bytes)?;
        meter.add(stored_len);
        Ok(match part {
            Part::Chunk(content) => {
                visit(Chunk { number, offset, stored_len, content: &content }, &content)
            }
            Part::Header(_) | Part::Trailer => Ok(()),
        })
    };
    let (Header { id, index, term, .. }, _) = header(dir, name(group, info))?;
    if (id, index, term) != (info.id, info.index, info.term) {
        return Err(damage(dir, name(group, info), 0, "the file is another snapshot"));
    }
    if len >= WORTH_A_THREAD {
        let file = dir.open(file_name(group, info), Mode::Read)?;
        read_ahead::for_each_part(&file, |bytes| {
            accept(&mut stream, bytes).map_or(Ok(false), |visited| visited.map(|()| true))
        })?;
    }
    while !stream.ended {
        parts.read(stream.offset, |bytes| accept(&mut stream, bytes))??;
    }
    if len < info.len {
        return Err(damage(dir, name(group, info), len, "the snapshot is cut short"));
    }
    Ok(())
}

pub fn name(group: u64, info: &SnapshotInfo) -> SnapshotName {
    SnapshotName { group, index: info.index, file: info.file }
}

fn damage(dir: &Dir, name: SnapshotName, offset: u64, reason: &'static str) -> Error {
    let path = dir.path_of(Name::Snapshot(name, Stage::Whole));
    Damage::at(path, offset, reason).affecting(name.group, 1..=name.index).into()
}

/// A file's parts and length.
fn open(dir: &Dir, name: SnapshotName) -> Result<(Parts, u64)> {
    let file = match dir.open_required(Name::Snapshot(name, Stage::Whole), Mode::Read) {
        Err(Error::Damaged(missing)) => return Err(damage(dir, name, 0, missing.reason)),
        file => file?,
    };
    let len = file.size()?;
    Ok((Parts::new(file, name.group, name.index), len))
}

/// A file's header and length.
pub fn header(dir: &Dir, name: SnapshotName) -> Result<(Header, u64)> {
    let (mut parts, len) = open(dir, name)?;
    let header = parts.read(0, |bytes| match Stream::default().accept(bytes)? {
        Part::Header(header) => Ok(header),
        _ => Err(Malformed("a part is out of place")),
    })?;
    Ok((header, len))
}

/// Writes the content of a snapshot in `from` under `header`, and gives the new file's length.
pub fn copy(
    (from, group, info): (&Dir, u64, &SnapshotInfo),
    mut file: Appender,
    header: &Header,
    compress: bool,
    meter: &Meter,
) -> Result<u64> {
    let mut stream = Stream::default();
    file.append(|out| stream.put_header(out, header))?;
    walk_shared(from, group, info, meter, |Chunk { stored_len, .. }, content| {
        let compress = compress || stored_len < content.len() as u64;
        file.append(|out| stream.put_chunk(out, content, compress))
    })?;
    file.append(|out| stream.put_trailer(out))?;
    file.finish()?;
    Ok(stream.offset)
}
