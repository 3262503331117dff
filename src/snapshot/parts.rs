//! Cutting a snapshot file into its parts.

use crate::disk::{Dir, Handle, Name, Window};
use crate::error::Result;
use crate::format::record::SnapshotInfo;
use crate::format::snapshot::part_len;
use crate::format::{Decoded, Malformed};
use crate::fs::Mode;

const CUT: Malformed = Malformed("the snapshot is cut short");

#[derive(Debug)]
pub struct Parts(Window);

impl Parts {
    pub fn new(file: Handle) -> Self {
        Parts(Window::new(file))
    }

    /// Opens a published snapshot, which must have the length that it was published with.
    pub fn open(dir: &Dir, name: Name, info: &SnapshotInfo) -> Result<Self> {
        let file = dir.open_required(name, Mode::ReadDirect)?;
        let size = file.size()?;
        if size < info.len {
            return Err(file.damage(size, CUT).into());
        }
        Ok(Parts::new(file))
    }

    pub fn file(&self) -> &Handle {
        &self.0.file
    }

    /// Passes the whole part at `offset`, not yet verified, to `accept`. If either finds a fault,
    /// the file is damaged there.
    pub fn read<T>(&mut self, offset: u64, accept: impl FnOnce(&[u8]) -> Decoded<T>) -> Result<T> {
        let accepted = match part_len(self.0.get(offset, 4)?) {
            Ok(Some(len)) => self.0.get(offset, len)?.get(..len).ok_or(CUT).and_then(accept),
            Ok(None) => Err(CUT),
            Err(why) => Err(why),
        };
        Ok(accepted.map_err(|why| self.file().damage(offset, why))?)
    }

    /// The checksum of the part that ends at `offset`, which the next part continues.
    pub fn checksum_before(&mut self, offset: u64) -> Result<u32> {
        let Some(start) = offset.checked_sub(4) else { return Ok(0) };
        let bytes = self.0.get(start, 4)?.first_chunk().copied();
        Ok(u32::from_le_bytes(bytes.ok_or_else(|| self.file().damage(start, CUT))?))
    }
}
