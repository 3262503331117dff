//! A folder of compacted segments. It has no state file: each file describes itself.

use super::frames::{Break, Frames};
use super::progress::Meter;
use crate::disk::{Dir, Found, Name};
use crate::error::{Damage, Result};
use crate::format::frame::{HEADER_LEN, Salt};
use crate::format::header::Kind;
use crate::format::{Malformed, ensure};
use crate::fs::{Mode, SECTOR};

#[derive(Debug)]
pub struct Archive {
    pub dir: Dir,
    /// The number and length of each file.
    pub segments: Vec<(u64, u64)>,
}

impl Archive {
    /// `None` for anything else, a store that has lost its state files above all. An archived file
    /// ends with its end mark, and a store's file with a whole sector.
    pub fn recognise(dir: &Dir) -> Result<Option<Self>> {
        let mut segments = Vec::new();
        for name in dir.list()?.0 {
            match name {
                Name::Segment(number) => {
                    segments.push((number, dir.open(name, Mode::Read)?.size()?));
                }
                Name::NewSegment(_) => {}
                _ => return Ok(None),
            }
        }
        let is_archive = segments.iter().any(|(_, len)| len % SECTOR as u64 == HEADER_LEN as u64);
        Ok(is_archive.then(|| Archive { dir: dir.clone(), segments }))
    }

    pub fn bytes(&self) -> u64 {
        self.segments.iter().map(|(_, len)| len).sum()
    }

    /// One file's salt and frames. All that is wrong with it is among the breaks.
    pub fn scan(&self, number: u64, meter: &Meter) -> Result<(Salt, Frames)> {
        let name = Name::Segment(number);
        let file = self.dir.open(name, Mode::Read)?;
        let broken = |offset, Malformed(why)| Break {
            damage: Damage::at(self.dir.path_of(name), offset, why),
            end: u64::MAX,
        };
        let salt = file.header(Kind::Segment)?.and_then(|header| {
            ensure(header.number == number, "the file is another segment").map(|()| header.salt)
        });
        let salt = match salt {
            Ok(salt) => salt,
            Err(why) => {
                let (breaks, stop) = (vec![broken(0, why)], (Found::Nothing, 0));
                return Ok((Salt(0), Frames { pieces: Vec::new(), breaks, stop }));
            }
        };
        let mut frames = Frames::scan(file, salt, None, meter)?;
        frames.breaks.extend(match frames.stop {
            (Found::EndMark, _) => None,
            (Found::Broken(why), offset) => Some(broken(offset, why)),
            (_, offset) => Some(broken(offset, Malformed("a frame or the end mark is missing"))),
        });
        Ok((salt, frames))
    }
}
