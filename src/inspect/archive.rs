//! A folder of compacted segments. It has no state file: each file describes itself.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::progress::Meter;
use crate::damage::Damage;
use crate::disk::{Dir, Name, Trace};
use crate::error::Result;
use crate::format::frame::{ALIGNMENT, HEADER_LEN};
use crate::format::header::Kind;
use crate::format::index::Run;
use crate::fs::Mode;
use crate::segment::{Contents, Scan, Segment};

#[derive(Debug)]
pub struct Archive {
    pub dir: Dir,
    /// The number and length of each file.
    pub segments: Vec<(u64, u64)>,
}

/// What can be read of one file, and all that is wrong with it.
pub struct Archived {
    pub readable: Option<(Arc<Segment>, Vec<Run>)>,
    pub damage: Vec<Damage>,
}

impl Archive {
    /// `None` for anything else, a store that has lost its state files above all. An archived file
    /// ends with its end mark, and a store's file with a whole sector.
    pub fn recognise(dir: &Dir, sizes: &BTreeMap<Name, Option<u64>>) -> Option<Self> {
        let mut segments = Vec::new();
        for (&name, &len) in sizes {
            match name {
                Name::Segment(number) => segments.extend(len.map(|len| (number, len))),
                Name::NewSegment(_) => {}
                _ => return None,
            }
        }
        let is_archive =
            segments.iter().any(|(_, len)| len % ALIGNMENT as u64 == HEADER_LEN as u64);
        is_archive.then(|| Archive { dir: dir.clone(), segments })
    }

    pub fn bytes(&self) -> u64 {
        self.segments.iter().map(|(_, len)| len).sum()
    }

    pub fn scan(&self, number: u64, meter: &Meter) -> Result<Archived> {
        let file = self.dir.open(Name::Segment(number), Mode::Read)?;
        let unusable = |damage| Ok(Archived { readable: None, damage: vec![damage] });
        let salt = match file.header(Kind::Segment)? {
            Ok(header) if header.number == number => header.salt,
            Ok(_) => {
                return unusable(Damage::misplaced(file.path(), "the file is another segment"));
            }
            Err(why) => return unusable(file.damage(0, why)),
        };
        let scan = Scan::thorough(file, salt, None, &|bytes| meter.add(bytes))?;
        let cut = (scan.stop.trace != Trace::EndMark).then_some(&scan.stop.damage);
        let damage = scan
            .breaks()
            .map(|it| &it.damage)
            .chain(cut)
            .chain(&scan.bad_entries)
            .cloned()
            .collect();
        let (runs, end) = (scan.index.runs.clone(), scan.end());
        let segment = Segment::new(number, salt, end, end, Contents::Held(scan.index));
        Ok(Archived { readable: Some((segment, runs)), damage })
    }
}
