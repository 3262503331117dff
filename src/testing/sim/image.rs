//! One view of a file's bytes, in pages that are shared until written.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::PAGE;

/// `None` is a page of zeros.
pub type Page = Option<Arc<[u8; PAGE]>>;

const PAGE_BYTES: u64 = PAGE as u64;
static ZEROS: [u8; PAGE] = [0; PAGE];

/// What a range of a file, within one page, held at some moment.
#[derive(Clone)]
pub struct Span {
    pub range: Range<u64>,
    pub page: Page,
}

impl Span {
    pub fn bytes(&self) -> &[u8] {
        let start = (self.range.start % PAGE_BYTES) as usize;
        let page = self.page.as_deref().unwrap_or(&ZEROS);
        &page[start..][..(self.range.end - self.range.start) as usize]
    }

    pub fn overlaps(&self, range: &Range<u64>) -> bool {
        self.range.start < range.end && range.start < self.range.end
    }

    /// Forgets what lies past `len`, and tells whether anything is left.
    pub fn cut(&mut self, len: u64) -> bool {
        self.range.end = self.range.end.min(len);
        !self.range.is_empty()
    }

    /// Copies the part that falls into `buf`, which stands at `offset` in the file.
    pub fn copy_into(&self, buf: &mut [u8], offset: u64) {
        let start = self.range.start.max(offset);
        let end = self.range.end.min(offset + buf.len() as u64);
        if start < end {
            let bytes = &self.bytes()[(start - self.range.start) as usize..];
            let len = (end - start) as usize;
            buf[(start - offset) as usize..][..len].copy_from_slice(&bytes[..len]);
        }
    }
}

/// Splits a range at the multiples of `unit`.
pub fn split(range: Range<u64>, unit: usize) -> impl Iterator<Item = Range<u64>> {
    let mut start = range.start;
    std::iter::from_fn(move || {
        let piece = start..range.end.min((start + 1).next_multiple_of(unit as u64));
        start = piece.end;
        (!piece.is_empty()).then_some(piece)
    })
}

/// Bytes and a length. As on a disk, writing the one does not change the other.
#[derive(Clone, Default)]
pub struct Image {
    len: u64,
    pages: BTreeMap<u64, Arc<[u8; PAGE]>>,
}

impl Image {
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Sets the length and zeroes everything past it.
    pub fn set_len(&mut self, len: u64) {
        self.len = len;
        self.pages.split_off(&len.div_ceil(PAGE_BYTES));
        self.put(&Span { range: len..len.next_multiple_of(PAGE_BYTES), page: None });
    }

    /// `range` lies within one page.
    pub fn span(&self, range: Range<u64>) -> Span {
        Span { page: self.pages.get(&(range.start / PAGE_BYTES)).cloned(), range }
    }

    pub fn spans(&self, range: Range<u64>) -> impl Iterator<Item = Span> {
        split(range, PAGE).map(|piece| self.span(piece))
    }

    pub fn put(&mut self, span: &Span) {
        let index = span.range.start / PAGE_BYTES;
        match &span.page {
            _ if span.bytes().len() < PAGE => self.write(span.range.start, span.bytes()),
            Some(page) => drop(self.pages.insert(index, page.clone())),
            None => drop(self.pages.remove(&index)),
        }
    }

    /// Writes `bytes`, which lie within one page.
    pub fn write(&mut self, offset: u64, bytes: &[u8]) {
        if self.span(offset..offset + bytes.len() as u64).bytes() == bytes {
            return;
        }
        let index = offset / PAGE_BYTES;
        let page = Arc::make_mut(self.pages.entry(index).or_insert_with(|| Arc::new(ZEROS)));
        page[(offset % PAGE_BYTES) as usize..][..bytes.len()].copy_from_slice(bytes);
        if *page == ZEROS {
            self.pages.remove(&index);
        }
    }
}
