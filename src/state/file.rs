//! Writing the state file.
//!
//! Each copy is a header, an image of the whole state, and the updates since, in room that was
//! written ahead. Only one copy is touched at a time, so the other is always whole. That lets an
//! outgrown copy be folded in place, which needs no free block and no directory change.

use std::io::ErrorKind;

use super::{Reading, State};
use crate::disk::{AlignedBuf, Dir, Handle, Name};
use crate::error::{Error, Result};
use crate::format::frame::{self, HEADER_LEN, Salt};
use crate::format::header::{FIRST_FRAME, Header, Kind};
use crate::format::record::Record;
use crate::format::wire::Sink;
use crate::fs::{Mode, PAGE};
use crate::limits;

const LEAST_LEN: u64 = 32 << 10;
/// Offsets in a file of frames have 32 bits.
const MOST_LEN: u64 = 3 << 30;

#[derive(Debug)]
pub struct StateFile {
    dir: Dir,
    copies: [Copy; 2],
    /// As of the last update. A fold is made from this, never from what is merely queued.
    state: State,
    number: u64,
}

#[derive(Debug)]
struct Copy {
    file: Handle,
    salt: Salt,
    end: u64,
    len: u64,
}

impl StateFile {
    /// Makes `dir` a store, atomically. Opening it makes that durable, and adds the second copy.
    pub fn create(dir: &Dir, state: &State) -> Result<()> {
        dir.remove(Name::NewState)?;
        Copy::blank(dir.create(Name::NewState, Mode::WriteDurable)?).rebuild(dir, state, 1)?;
        dir.rename(Name::NewState, dir, Name::State(0))
    }

    /// Makes both copies durably hold `state`, which the `chosen` one was read to hold.
    pub fn open(dir: &Dir, state: State, readings: &[Reading; 2], chosen: usize) -> Result<Self> {
        let number = readings[chosen].number;
        let is_current =
            |copy: usize| readings[copy].damage.is_none() && readings[copy].number == number;
        let open = |copy: usize| -> Result<Copy> {
            let file = match dir.open(Name::State(copy), Mode::WriteDurable) {
                Err(error) if error.is_io(ErrorKind::NotFound) => {
                    // The other copy's name first, or a crash could leave this empty one alone.
                    dir.sync()?;
                    dir.create(Name::State(copy), Mode::WriteDurable)?
                }
                opened => opened?,
            };
            let Reading { header: Some(header), last_update, .. } = &readings[copy] else {
                return Ok(Copy::blank(file));
            };
            if readings[copy].number == number {
                file.rewrite(last_update.clone())?;
            }
            Ok(Copy { file, salt: header.salt, end: last_update.end, len: header.len })
        };
        let mut copies = [open(0)?, open(1)?];
        dir.sync()?;
        for copy in [1 - chosen, chosen].into_iter().filter(|&copy| !is_current(copy)) {
            copies[copy].rebuild(dir, &state, number)?;
        }
        Ok(StateFile { dir: dir.clone(), copies, state, number })
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// Makes `records` durable, all or none. After an error the file must be opened again.
    pub fn update(&mut self, records: &[Record]) -> Result<()> {
        for record in records {
            self.state.apply(record).expect("the engine records only what can be");
        }
        self.number += 1;
        let mut update = encode(records);
        if self.copies.iter().all(|copy| copy.has_room(&update)) {
            return self
                .copies
                .iter_mut()
                .try_for_each(|copy| copy.append(&mut update, self.number));
        }
        // Room in both comes first. A state that only one has room for could not be healed into
        // the other, and the store would not open on a full disk.
        let mut image = encode(self.state.records());
        self.copies.iter_mut().try_for_each(|copy| copy.make_room(&image))?;
        let mut copies = self.copies.iter_mut();
        copies.try_for_each(|copy| copy.fold(&self.dir, self.state.store, &mut image, self.number))
    }
}

/// An unfinished frame of one block.
fn encode(records: impl IntoIterator<Item = impl std::borrow::Borrow<Record>>) -> AlignedBuf {
    let mut bytes = vec![0; HEADER_LEN];
    frame::put_block(&mut bytes, |body| {
        records.into_iter().for_each(|record| record.borrow().encode(body));
    });
    let mut frame = AlignedBuf::default();
    frame.put(&bytes);
    frame
}

impl Copy {
    fn blank(file: Handle) -> Self {
        Copy { file, salt: Salt(0), end: 0, len: 0 }
    }

    fn has_room(&self, frame: &[u8]) -> bool {
        // The end is out of line if the store has moved to a disk with larger sectors.
        self.end.is_multiple_of(self.file.sector() as u64)
            && self.end + frame.len() as u64 <= self.len
    }

    fn append(&mut self, frame: &mut AlignedBuf, number: u64) -> Result<()> {
        let used = frame.len();
        frame.pad(self.file.sector());
        frame::finish(frame, used, self.salt, self.end, number);
        self.file.write_at(frame, self.end)?;
        self.end += frame.len() as u64;
        frame.resize(used);
        Ok(())
    }

    fn rebuild(&mut self, dir: &Dir, state: &State, number: u64) -> Result<()> {
        let mut image = encode(state.records());
        self.make_room(&image)?;
        self.fold(dir, state.store, &mut image, number)
    }

    fn make_room(&mut self, image: &[u8]) -> Result<()> {
        let needed = FIRST_FRAME + image.len().next_multiple_of(PAGE) as u64;
        limits::check("the state file's image", needed, MOST_LEN / 3)?;
        // Room for updates in proportion to the image keeps folding a constant share of the work.
        let wanted = LEAST_LEN.max(3 * needed);
        self.len = self.file.size()?.min(MOST_LEN) / PAGE as u64 * PAGE as u64;
        if self.len < wanted {
            match self.file.grow(self.len..wanted, true) {
                Ok(()) => self.len = wanted,
                Err(Error::NoSpace { .. }) if self.len >= needed => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn fold(&mut self, dir: &Dir, store: u64, image: &mut AlignedBuf, number: u64) -> Result<()> {
        // The header goes first and alone. Under the old one, half an image could leave what
        // looks like a sound copy from before the last updates.
        (self.salt, self.end) = (Salt(dir.random()), FIRST_FRAME);
        let header = Header::new(store, number, self.salt, self.len);
        self.file.write(&header.encode(Kind::State), 0)?;
        self.append(image, number)
    }
}
