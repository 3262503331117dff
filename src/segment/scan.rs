//! Learning what a segment holds: from its index if that is sound, else from its frames.

use std::ops::{Range, RangeInclusive};

use crate::disk::{Dir, Found, Handle, Name, Scanner};
use crate::error::Result;
use crate::format::block::Stretch;
use crate::format::frame::{self, HEADER_LEN, PREFIX_LEN, Prefix, Salt};
use crate::format::header::{FIRST_FRAME, Header, Kind};
use crate::format::index::{self, Index, Lists, Run};
use crate::format::wire::Reader;
use crate::format::{Decoded, Malformed, ensure};
use crate::fs::Mode;

/// Opens a segment and checks that it is the very file that the state file names.
pub fn open_checked(dir: &Dir, store: u64, number: u64, salt: Salt) -> Result<Handle> {
    let file = dir.open_required(Name::Segment(number), Mode::ReadDirect)?;
    let checked = file.header(Kind::Segment)?.and_then(|header| {
        ensure(header.store == store, "the file is from another store")?;
        ensure(header == Header::new(store, number, salt, 0), "the file is another segment")
    });
    checked.map_err(|why| file.damage(0, why))?;
    Ok(file)
}

/// The whole frames that a segment begins with.
#[derive(Debug)]
pub struct Scan {
    pub index: Index,
    /// Their numbers, if there are any.
    pub frames: Option<RangeInclusive<u64>>,
    /// Where the last of them is. Its end is where the scan stopped.
    pub last_frame: Range<u64>,
    /// What stands there.
    pub stop: Found,
}

impl Scan {
    pub fn of(scanner: &mut Scanner) -> Result<Self> {
        let (mut index, mut frames) = (Index::default(), None::<RangeInclusive<u64>>);
        let mut last_frame = FIRST_FRAME..FIRST_FRAME;
        let mut blocks = Vec::new();
        let stop = loop {
            let mut decoded: Decoded<()> = Ok(());
            let found = scanner.next(|block, head| match Stretch::decode(&mut Reader(head)) {
                Ok(stretch) => blocks.push((stretch, block)),
                Err(why) => decoded = Err(why),
            })?;
            let Found::Frame { number } = found else { break found };
            let follows = frames.as_ref().is_none_or(|frames| number == frames.end() + 1);
            if let Err(why) = decoded.and(ensure(follows, "a frame is out of order")) {
                scanner.offset = last_frame.end;
                break Found::Broken(why);
            }
            for (stretch, block) in blocks.drain(..) {
                index.add_block(stretch, block.start as u32, (block.end - block.start) as u32);
            }
            frames = Some(frames.map_or(number, |frames| *frames.start())..=number);
            last_frame = last_frame.end..scanner.offset;
        };
        Ok(Scan { index, frames, last_frame, stop })
    }

    /// What is wrong, if there should have been a further frame.
    pub fn fault(&self) -> Malformed {
        match self.stop {
            Found::Broken(why) => why,
            _ => Malformed("a frame is missing"),
        }
    }
}

/// The summary of the index of a segment whose frames end at `end`, if it is sound.
pub fn load_summary(file: &Handle, salt: Salt, end: u64) -> Result<Option<(Vec<Run>, Lists)>> {
    let start = end + HEADER_LEN as u64;
    let mut bytes = file.read(start..start + 1024 + PREFIX_LEN as u64)?;
    let Ok(prefix) = Prefix::decode(&bytes) else { return Ok(None) };
    let summary_end = start + prefix.block_len();
    if prefix.block_len() > bytes.len() as u64 {
        bytes = file.read(start..summary_end)?;
    }
    let summary = frame::open_block(&bytes, salt, start)
        .and_then(|(_, body)| index::decode_summary(body, summary_end));
    let size = file.size()?;
    Ok(summary.ok().filter(|(_, lists)| lists.end() <= size))
}

/// The whole index, if it is sound.
pub fn load_index(file: &Handle, salt: Salt, end: u64) -> Result<Option<Index>> {
    let Some((runs, lists)) = load_summary(file, salt, end)? else { return Ok(None) };
    let bytes = file.read(end..lists.end())?;
    let mut index = Index::default();
    for (number, run) in runs.into_iter().enumerate() {
        let (start, _) = lists.of(number);
        let list = bytes.get((start - end) as usize..).unwrap_or_default();
        match frame::open_block(list, salt, start).and_then(|(_, body)| index::decode_extents(body))
        {
            Ok((_, extents)) if extents.iter().all(|extent| extent.end() <= end) => {
                index.add_run(run, extents);
            }
            _ => return Ok(None),
        }
    }
    Ok(Some(index))
}
