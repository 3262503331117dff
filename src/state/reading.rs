//! Reading the two copies of the state file, and choosing between them.

use std::ops::Range;

use super::State;
use crate::disk::{Dir, Found, Name, Scanner};
use crate::error::{Damage, Error, Result};
use crate::format::header::{Header, Kind};
use crate::format::record::Record;
use crate::format::wire::Reader;
use crate::format::{Decoded, Malformed};
use crate::fs::Mode;

/// What one copy holds.
#[derive(Debug, Default)]
pub struct Reading {
    pub header: Option<Header>,
    /// The records of the whole updates, if even the first is whole. Only one copy's are decoded.
    pub records: Option<Vec<u8>>,
    /// The number of the last of them, and where it is.
    pub number: u64,
    pub last_update: Range<u64>,
    /// The highest number of any update that was begun in this copy.
    pub begun: u64,
    /// An update was begun after the last whole one, and is not whole.
    pub torn: bool,
    pub damage: Option<Damage>,
}

impl Reading {
    pub fn of(dir: &Dir, copy: usize) -> Result<Self> {
        let mut reading = Reading::default();
        match reading.read(dir, copy) {
            Err(Error::Damaged(damage)) => reading.damage = Some(*damage),
            result => result?,
        }
        Ok(reading)
    }

    fn read(&mut self, dir: &Dir, copy: usize) -> Result<()> {
        let file = dir.open_required(Name::State(copy), Mode::ReadDirect)?;
        let header = file.header(Kind::State)?.map_err(|why| file.damage(0, why))?;
        (self.header, self.begun) = (Some(header), header.number);
        let mut scanner = Scanner::new(file, header.salt);
        let stop = self.gather(&mut scanner, &header)?;
        let end = scanner.offset;
        let mut damage = self.records.is_none().then_some("the first update is not whole");
        while let Some(number) = scanner.skip_to_later_frame()? {
            self.begun = self.begun.max(number);
            damage = Some("an update is not whole, and later ones are there");
        }
        self.torn = matches!(stop, Found::Broken(_));
        let (file, size) = (scanner.file(), scanner.file().size()?);
        match damage {
            Some(why) => Err(file.damage(end, Malformed(why)).into()),
            None if size < header.len => {
                Err(file.damage(size, Malformed("the file is cut")).into())
            }
            None => Ok(()),
        }
    }

    fn gather(&mut self, scanner: &mut Scanner, header: &Header) -> Result<Found> {
        loop {
            let (start, mut blocks) = (scanner.offset, Vec::new());
            let number = match scanner.next(|block, _| blocks.push(block))? {
                Found::Frame { number } => number,
                stop => return Ok(stop),
            };
            if number != if self.records.is_some() { self.number + 1 } else { header.number } {
                return Err(scanner
                    .file()
                    .damage(start, Malformed("an update is out of order"))
                    .into());
            }
            let records = self.records.get_or_insert_default();
            for block in blocks {
                records.extend_from_slice(scanner.body(block)?);
            }
            (self.number, self.begun) = (number, number);
            self.last_update = start..scanner.offset;
        }
    }

    /// What the records add up to. They are let go.
    pub fn take_state(&mut self) -> Decoded<State> {
        let (header, records) =
            self.header.zip(self.records.take()).ok_or(Malformed("it holds no state"))?;
        let (mut state, mut records) = (State::new(header.store, None), Reader(&records));
        while !records.is_empty() {
            state.apply(&Record::decode(&mut records)?)?;
        }
        Ok(state)
    }

    fn is_sound(&self) -> bool {
        self.damage.is_none()
    }
}

/// The copy that holds every acknowledged update, if one surely does.
///
/// An update counts once it is in both copies, and one copy is written at a time. So a sound copy
/// is enough by itself, and at most one update after its last can have been begun anywhere.
pub fn choose(dir: &Dir, copies: &[Reading; 2]) -> Result<usize, Damage> {
    let rank = |copy: &Reading| (copy.records.is_some(), copy.number, copy.is_sound());
    let chosen = usize::from(rank(&copies[1]) > rank(&copies[0]));
    let (best, other) = (&copies[chosen], &copies[1 - chosen]);
    let fault = |reason| Damage::at(dir.path_of(Name::State(chosen)), best.last_update.end, reason);
    if best.header.zip(other.header).is_some_and(|(a, b)| a.store != b.store) {
        return Err(fault("the two copies of the state file are from different stores"));
    }
    let misses_updates = best.begun.max(other.begun) > best.number + 1;
    // With no second opinion, a broken last update may as well be an acknowledged one.
    let is_doubtful = !other.is_sound() && (!best.is_sound() || best.torn);
    if best.records.is_none() || misses_updates || is_doubtful {
        let mut damage = best.damage.clone().unwrap_or_else(|| fault(""));
        damage.reason = "neither copy of the state file is whole, so a vote may be lost";
        return Err(damage);
    }
    Ok(chosen)
}
