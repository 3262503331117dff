//! Moving a freed segment to the archive.

use std::io::ErrorKind;
use std::path::Path;

use crate::disk::{Appender, Dir, Found, Name, Scanner, Trace};
use crate::error::{Error, Result};
use crate::format::frame::{FrameHeader, HEADER_LEN, Salt};
use crate::format::header::{FIRST_FRAME, Kind};
use crate::fs::Mode;

/// The archived file is the header, the frames and the end mark. Without the index and what an
/// earlier life left after it, it describes itself and holds nothing stale.
pub fn put(dir: &Dir, archive: &Path, number: u64) -> Result<()> {
    let name = Name::Segment(number);
    let Some(salt) = salt_of(dir, number)? else { return dir.remove(name) };
    let mut scanner = Scanner::new(dir.open(name, Mode::Write)?, salt, None);
    let end = loop {
        match scanner.next(|_, _| Ok(()))? {
            Found::Frame { .. } => {}
            Found::Stop(stop) if stop.trace == Trace::EndMark => break Some(stop.damage.offset),
            // A damaged file is kept whole, for whatever can still be read from it.
            Found::Stop(_) | Found::Break(_) => break None,
        }
    };
    match end {
        Some(FIRST_FRAME) => return dir.remove(name),
        Some(end) => {
            scanner.file().truncate(end + HEADER_LEN as u64)?;
            scanner.file().sync()?;
        }
        None => {}
    }
    // By its path, each time: the operator may move it away or delete it.
    let archive = &dir.establish_other(archive)?;
    if salt_of(archive, number)?.is_some_and(|other| other != salt) {
        return Err(Error::NotEmpty { path: archive.path_of(name) });
    }
    match dir.rename(name, archive, name) {
        Err(error) if error.is_io(ErrorKind::CrossesDevices) => {
            let temporary = Name::NewSegment(number);
            archive.remove(temporary)?;
            let mut copy = Appender::new(archive.create(temporary, Mode::Write)?, 0)?;
            copy.copy_from(scanner.file(), scanner.file().size()?)?;
            copy.finish()?;
            archive.rename(temporary, archive, name)?;
            archive.sync()?;
            dir.remove(name)
        }
        renamed => renamed.and_then(|()| archive.sync()),
    }
}

/// `None` if there is no such file, or it never became that segment.
fn salt_of(dir: &Dir, number: u64) -> Result<Option<Salt>> {
    let file = match dir.open_required(Name::Segment(number), Mode::ReadDirect) {
        Err(Error::Damaged(_)) => return Ok(None),
        file => file?,
    };
    if let Ok(header) = file.header(Kind::Segment)? {
        return Ok((header.number == number).then_some(header.salt));
    }
    // A frame begins with the salt too, so a damaged header does not cost the file.
    let first = file.read(FIRST_FRAME..FIRST_FRAME + HEADER_LEN as u64)?;
    let salt = first.first_chunk().map(|salt| Salt(u64::from_le_bytes(*salt)));
    Ok(salt.filter(|&salt| FrameHeader::find(salt, FIRST_FRAME, &first).is_some()))
}
