//! One file's data: what is durable, what is cached, and the changes between the two.
//!
//! `current` is always `durable` with all of `changes` applied in order.

use std::collections::BTreeSet;
use std::ops::Range;

use super::PAGE;
use super::cut::{Clock, Cut, Fate, Stamp};
use super::image::{Image, Span, split};

/// Garbage shows in no more of an extension than this, which keeps huge ones cheap.
const MAX_GARBAGE_BYTES: u64 = 16 << 20;

#[derive(Clone)]
enum Change {
    Sector(Span),
    Length {
        from: u64,
        to: u64,
    },
    /// The device writes the physical sector at this offset, whether or not its bytes change.
    Physical(u64),
}

impl Change {
    /// The sector's offset, or `None` for the length.
    fn place(&self) -> Option<u64> {
        match self {
            Self::Sector(span) => Some(span.range.start),
            Self::Physical(start) => Some(*start),
            Self::Length { .. } => None,
        }
    }

    fn apply(&self, image: &mut Image) {
        match self {
            Self::Sector(span) => image.put(span),
            Self::Length { to, .. } => image.set_len(*to),
            Self::Physical(_) => {}
        }
    }

    fn apply_torn(&self, image: &mut Image, unreadable: &mut BTreeSet<u64>, cut: &mut Cut) {
        match self {
            &Self::Physical(start) => {
                let (page, is_readable) = cut.spoil();
                image.put(&Span { range: start..start + PAGE as u64, page });
                unreadable.extend((!is_readable).then_some(start));
            }
            Self::Sector(span) => {
                let torn = cut.tear(image.span(span.range.clone()).bytes(), span.bytes());
                image.write(span.range.start, &torn);
            }
            Self::Length { to, .. } => image.set_len(cut.length_between(image.len(), *to)),
        }
    }
}

#[derive(Clone, Default)]
pub struct Content {
    durable: Image,
    current: Image,
    changes: Vec<(Stamp, Change)>,
    /// Sectors that a failed sync left in the cache as clean, oldest first.
    stale: Vec<Span>,
    /// The offsets of the physical sectors that fail to be read, until they are written whole.
    pub unreadable: BTreeSet<u64>,
    /// The offsets of the pages whose blocks belong to a copy as well.
    pub shared: BTreeSet<u64>,
}

/// The offsets of the pages that `range` touches lie within this.
pub fn pages(range: Range<u64>) -> Range<u64> {
    range.start - range.start % PAGE as u64..range.end.max(range.start)
}

impl Content {
    pub fn len(&self) -> u64 {
        self.current.len()
    }

    pub fn unsynced(&self) -> Vec<Stamp> {
        self.changes.iter().map(|(stamp, _)| *stamp).collect()
    }

    /// Whether the cache holds nothing that the disk does not.
    pub fn is_settled(&self) -> bool {
        self.changes.is_empty() && self.stale.is_empty()
    }

    pub fn has_stale_pages(&self) -> bool {
        !self.stale.is_empty()
    }

    pub fn drop_stale_pages(&mut self) {
        self.stale.clear();
    }

    pub fn read(&self, buf: &mut [u8], offset: u64, direct: bool) -> usize {
        let len = self.len().saturating_sub(offset).min(buf.len() as u64);
        if len == 0 {
            return 0;
        }
        let buf = &mut buf[..len as usize];
        self.current.spans(offset..offset + len).for_each(|span| span.copy_into(buf, offset));
        if !direct {
            self.stale.iter().for_each(|span| span.copy_into(buf, offset));
        }
        buf.len()
    }

    /// Returns the whole sectors that the write touched.
    pub fn write(
        &mut self,
        buf: &[u8],
        offset: u64,
        (sector, may_spoil): (usize, bool),
        clock: &mut Clock,
    ) -> Range<u64> {
        if buf.is_empty() {
            return 0..0;
        }
        let end = offset + buf.len() as u64;
        let sectors = offset - offset % sector as u64..end.next_multiple_of(sector as u64);
        self.set_len(self.len().max(end), clock);
        // A replaced stale sector is gone. Writing to a part of one makes all of it dirty again.
        self.stale.retain(|span| span.range.start < offset || end < span.range.end);
        for span in self.stale.extract_if(.., |span| span.overlaps(&sectors)) {
            self.current.put(&span);
            self.changes.push((clock.tick(), Change::Sector(span)));
        }
        for piece in split(sectors.clone(), PAGE) {
            let old = self.current.span(piece.clone()).page;
            let (from, to) = (piece.start.max(offset), piece.end.min(end));
            self.current.write(from, &buf[(from - offset) as usize..(to - offset) as usize]);
            let new = self.current.span(piece.clone()).page;
            let page = pages(piece.clone()).start;
            self.shared.remove(&page);
            if to - from == PAGE as u64 {
                self.unreadable.remove(&page);
            }
            for range in split(piece, sector) {
                let old = Span { range: range.clone(), page: old.clone() };
                let new = Span { range, page: new.clone() };
                // In an extension even zeros are a change: they replace what may be garbage.
                if new.range.end > self.durable.len() || new.bytes() != old.bytes() {
                    self.changes.push((clock.tick(), Change::Sector(new)));
                }
            }
            self.changes.extend(may_spoil.then(|| (clock.tick(), Change::Physical(page))));
        }
        sectors
    }

    pub fn set_len(&mut self, len: u64, clock: &mut Clock) {
        if len != self.len() {
            self.changes.push((clock.tick(), Change::Length { from: self.len(), to: len }));
            self.current.set_len(len);
            self.stale.retain_mut(|span| span.cut(len));
            self.unreadable.split_off(&len);
            self.shared.split_off(&len);
        }
    }

    /// Makes the length durable, and the whole sectors in `range`.
    pub fn sync(&mut self, range: &Range<u64>) {
        for (stamp, change) in std::mem::take(&mut self.changes) {
            match &change {
                Change::Sector(span) if !span.overlaps(range) => self.changes.push((stamp, change)),
                Change::Sector(span) => self.durable.put(span),
                Change::Physical(start) if pages(range.clone()).contains(start) => {}
                Change::Physical(_) => self.changes.push((stamp, change)),
                Change::Length { from, to } => {
                    self.durable.set_len(*to);
                    if to < from {
                        self.changes.retain_mut(|(_, earlier)| match earlier {
                            Change::Sector(span) => span.cut(*to),
                            Change::Physical(start) => *start < *to,
                            Change::Length { .. } => true,
                        });
                    }
                }
            }
        }
    }

    /// Gives up on the unsynced sectors in `range`, as a failed sync does.
    pub fn abandon(&mut self, range: &Range<u64>, stay_cached: bool) {
        let mut image = self.durable.clone();
        for (stamp, change) in std::mem::take(&mut self.changes) {
            match change {
                Change::Sector(span) if span.overlaps(range) => {
                    let mut cached = self.current.span(span.range);
                    if stay_cached && cached.cut(self.len()) {
                        self.stale.push(cached);
                    }
                }
                Change::Physical(start) if pages(range.clone()).contains(&start) => {}
                change => {
                    change.apply(&mut image);
                    self.changes.push((stamp, change));
                }
            }
        }
        self.current = image;
    }

    /// What the file holds when the power is back.
    pub fn after(&self, cut: &mut Cut) -> Self {
        let (mut image, mut unreadable) = (self.durable.clone(), self.unreadable.clone());
        let mut lost_place = None;
        for (stamp, change) in &self.changes {
            if let (Change::Length { from, to }, page @ Some(_)) = (change, cut.garbage()) {
                let start = image.len().max(*from);
                for range in split(start..(start + MAX_GARBAGE_BYTES).min(*to), PAGE) {
                    image.put(&Span { range, page: page.clone() });
                }
            }
            match cut.fate(*stamp) {
                _ if lost_place == Some(change.place()) => {}
                Fate::Kept => change.apply(&mut image),
                Fate::Torn => change.apply_torn(&mut image, &mut unreadable, cut),
                Fate::Lost => {}
            }
            if cut.loses_successors(*stamp) {
                lost_place = Some(change.place());
            }
        }
        // Sectors may have reached the disk past a length that did not.
        image.set_len(image.len());
        unreadable.split_off(&image.len());
        let shared = self.shared.range(..image.len()).copied().collect();
        Self { durable: image.clone(), current: image, unreadable, shared, ..Self::default() }
    }
}
