//! Moving a freed segment to the archive.

use std::io::ErrorKind;

use crate::disk::{Appender, Dir, Found, Name, Scanner};
use crate::error::{Error, Result};
use crate::format::frame::HEADER_LEN;
use crate::format::header::{FIRST_FRAME, Header, Kind};
use crate::fs::Mode;

/// The archived file is the header, the frames and the end mark. Without the index and what an
/// earlier life left after it, it describes itself and holds nothing stale.
pub fn put(dir: &Dir, archive: &Dir, number: u64) -> Result<()> {
    let name = Name::Segment(number);
    let Some(header) = header(dir, number)? else { return dir.remove(name) };
    let mut scanner = Scanner::new(dir.open(name, Mode::Write)?, header.salt);
    let stop = loop {
        match scanner.next(|_, _| ())? {
            Found::Frame { .. } => {}
            stop => break stop,
        }
    };
    // A damaged file is kept whole, for whatever can still be read from it.
    if stop == Found::EndMark {
        if scanner.offset == FIRST_FRAME {
            return dir.remove(name);
        }
        scanner.file().truncate(scanner.offset + HEADER_LEN as u64)?;
        scanner.file().sync()?;
    }
    archive.establish()?;
    if self::header(archive, number)?.is_some_and(|other| other != header) {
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
fn header(dir: &Dir, number: u64) -> Result<Option<Header>> {
    match dir.open(Name::Segment(number), Mode::ReadDirect) {
        Err(error) if error.is_io(ErrorKind::NotFound) => Ok(None),
        file => Ok(file?.header(Kind::Segment)?.ok().filter(|header| header.number == number)),
    }
}
