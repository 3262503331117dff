//! Handing out entries and snapshot chunks.

use std::io;
use std::ops::{Range, RangeInclusive};

use raft::eraftpb::Entry;

use super::archive::Archive;
use super::examine::{Examined, Subject};
use super::view::{self, Place};
use super::{Chunk, Finding, Inspector, snapshot};
use crate::error::{Damage, Error, Result};
use crate::fs::Access;
use crate::segment::Descriptors;

impl Inspector {
    /// Passes each entry within `range` to `visit`, with its group: of one group, or of all.
    ///
    /// A store gives each group's log in order. An archive gives all that was ever written, file
    /// by file, so an index comes again if its entry was replaced or moved.
    ///
    /// Damage does not stop it: the first that cost an entry is the error once the rest is done.
    pub fn entries(
        &self,
        group: Option<u64>,
        range: RangeInclusive<u64>,
        mut visit: impl FnMut(u64, &Entry) -> io::Result<()>,
    ) -> Result<()> {
        let range = *range.start()..range.end().saturating_add(1);
        let mut visit = |group, entries: &[Entry]| {
            entries.iter().try_for_each(|entry| visit(group, entry)).map_err(Error::Application)
        };
        let damage = match self.examine(Access::Shared)? {
            Subject::Store(store) => self.stored_entries(&store, group, range, &mut visit)?,
            Subject::Archive(archive) => {
                self.archived_entries(&archive, group, range, &mut visit)?
            }
        };
        damage.map_or(Ok(()), |damage| Err(damage.into()))
    }

    fn stored_entries(
        &self,
        store: &Examined,
        only: Option<u64>,
        range: Range<u64>,
        visit: &mut dyn FnMut(u64, &[Entry]) -> Result<()>,
    ) -> Result<Option<Damage>> {
        let view = &store.view;
        only.map(|id| view.group(id)).transpose()?;
        let groups = || view.groups.iter().filter(|(id, _)| only.is_none_or(|only| only == **id));
        let meter = self.meter("reading", groups().map(|(_, group)| group.bytes).sum());
        // Without a state file, what the log is can only be guessed.
        let unsure = Finding::first_fatal(&store.findings);
        let mut first = unsure.filter(|_| store.copies.is_none()).map(|it| it.damage.clone());
        for (&id, group) in groups() {
            let is_wanted = |lost: &&Damage| !within(view::entries(lost), &range).is_empty();
            first = first.or(group.lost.iter().find(is_wanted).cloned());
            for place in &group.places {
                let mut wanted = within(place.indexes.clone(), &range);
                while let Err(error) =
                    view.read(id, wanted.clone(), &meter, |entries| visit(id, entries))
                {
                    let Error::Damaged(damage) = error else { return Err(error) };
                    let damage = store.narrow(place, *damage, &mut None)?;
                    wanted.start = view::entries(&damage).end;
                    first.get_or_insert(damage);
                }
            }
        }
        Ok(first)
    }

    fn archived_entries(
        &self,
        archive: &Archive,
        only: Option<u64>,
        range: Range<u64>,
        visit: &mut dyn FnMut(u64, &[Entry]) -> Result<()>,
    ) -> Result<Option<Damage>> {
        let files = Descriptors::new(archive.dir.clone());
        let (meter, mut first) = (self.meter("reading", archive.bytes()), None);
        for &(number, _) in &archive.segments {
            let (salt, frames) = archive.scan(number, &meter)?;
            first = first.or(frames.breaks.into_iter().next().map(|it| it.damage));
            for piece in frames.pieces {
                let (segment, runs) = piece.into_segment(number, salt);
                for (run, stretch) in (0..).zip(runs.iter().map(|run| run.stretch)) {
                    let (id, indexes) =
                        (stretch.group, within(stretch.first..stretch.end(), &range));
                    if only.is_none_or(|only| only == id) {
                        let (term, segment) = (stretch.term, segment.clone());
                        let place = Place { indexes: indexes.clone(), term, segment, run };
                        place.read(&files, id, indexes, |entries| visit(id, entries))?;
                    }
                }
            }
        }
        Ok(first)
    }

    /// Passes each chunk of a snapshot to `visit`: the one at `index`, or the newest. `group` may be
    /// `None` in a store of one group. Only an `Ok` says that the content was complete.
    pub fn snapshot_chunks(
        &self,
        group: Option<u64>,
        index: Option<u64>,
        mut visit: impl FnMut(Chunk) -> io::Result<()>,
    ) -> Result<()> {
        let Examined { dir, view, .. } = &self.examine_store(Access::Shared)?;
        let only = view.groups.keys().next().filter(|_| view.groups.len() == 1);
        let Some(id) = group.or(only.copied()) else {
            return Err(Error::Invalid {
                what: "group",
                reason: "the store has many, so name one",
            });
        };
        let mut snapshots = view.group(id)?.state.snapshots.iter();
        let Some(info) = snapshots.rfind(|info| index.is_none_or(|index| index == info.index))
        else {
            return Err(Error::Invalid {
                what: "snapshot",
                reason: "the group has no such snapshot",
            });
        };
        let meter = self.meter("reading", info.len);
        snapshot::walk(dir, id, info, &meter, |chunk| visit(chunk).map_err(Error::Application))
    }
}

fn within(indexes: Range<u64>, range: &Range<u64>) -> Range<u64> {
    indexes.start.max(range.start)..indexes.end.min(range.end)
}
