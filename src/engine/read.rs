//! Reading entries: from the cache, from segments, or from segments on another thread.

use std::ops::Range;
use std::sync::Arc;

use raft::GetEntriesContext;
use raft::eraftpb::Entry;

use super::Engine;
use crate::error::{Error, Result};
use crate::log::{Fetched, Group, GroupLog};
use crate::segment::Collector;

/// A background read that is still to be done.
#[derive(Debug)]
pub struct Fetch {
    group: Arc<Group>,
    range: Range<u64>,
    max_size: Option<u64>,
}

impl GroupLog {
    fn check_range(&self, range: &Range<u64>) -> Result<()> {
        match *range {
            Range { start, .. } if start <= self.state.compacted => {
                Err(self.outside("entry", start))
            }
            Range { start, end } if start.max(end) > self.last + 1 => {
                Err(self.outside("entry", start.max(end) - 1))
            }
            _ => Ok(()),
        }
    }
}

impl Engine {
    /// The entries of `range` that fit `max_size`, all from one version of the log.
    pub fn read(
        &self,
        group: &Group,
        range: Range<u64>,
        max_size: Option<u64>,
    ) -> Result<Vec<Entry>> {
        self.read_on(group, range, max_size, None)
    }

    /// `begun` has the first of the entries, as they were in some generation.
    fn read_on(
        &self,
        group: &Group,
        range: Range<u64>,
        max_size: Option<u64>,
        mut begun: Option<(u64, Collector)>,
    ) -> Result<Vec<Entry>> {
        loop {
            let log = group.lock_existing()?;
            log.check_range(&range)?;
            let mut wants = match begun.take() {
                Some((generation, wants)) if generation == log.generation => wants,
                _ => Collector::new(range.clone(), max_size),
            };
            if wants.is_done() || wants.wanted.start >= log.cache.start() {
                let meters = &self.dir.meters;
                if wants.entries.is_empty() { &meters.cache_hits } else { &meters.cache_misses }
                    .add(1);
                log.cache.read(&mut wants);
                return Ok(wants.entries);
            }
            let span = log.spans.find(wants.wanted.start).expect("spans cover the log");
            let (segment, run, until) =
                (span.segment.clone(), span.run, span.indexes.end.min(log.cache.start()));
            let (generation, moved) = (log.generation, log.moved_ticket);
            drop(log);
            // Appended entries are cached until they are written. Moved ones are not.
            self.wait(moved)?;

            let read = segment.locate(&self.descriptors, run, until, &wants).and_then(|reads| {
                segment.read(&self.descriptors, &reads, group.id, until, &mut wants)
            });
            if let Err(Error::Damaged(damage)) = read {
                let entries = wants.wanted.start..=until.min(range.end) - 1;
                return Err(damage.affecting(group.id, entries).into());
            }
            read?;
            begun = Some((generation, wants));
        }
    }

    /// As [`read`](Self::read), but if the group has asked for background reads and this one needs
    /// the disk, it is started and the answer is `None`.
    pub fn read_or_fetch(
        &self,
        group: &Arc<Group>,
        range: Range<u64>,
        max_size: Option<u64>,
        context: GetEntriesContext,
    ) -> Result<Option<Vec<Entry>>> {
        let mut begun = None;
        if context.can_async() && !range.is_empty() {
            let mut guard = group.lock_existing()?;
            let log = &mut *guard;
            log.check_range(&range)?;
            if let Some(fetches) = log.fetches.as_mut().filter(|_| range.start < log.cache.start())
            {
                let Some(entries) = fetches.take(range.start, log.generation) else {
                    let is_first = fetches.wait(range.start, context);
                    drop(guard);
                    if is_first {
                        self.fetches.lock().push_back(Fetch {
                            group: group.clone(),
                            range,
                            max_size,
                        });
                        self.fetcher.wake(self);
                    }
                    return Ok(None);
                };
                let mut wants = Collector::new(range.clone(), max_size);
                wants.adopt(entries);
                begun = Some((log.generation, wants));
            }
        }
        self.read_on(group, range, max_size, begun).map(Some)
    }

    pub(super) fn fetch_one(&self) -> bool {
        let Some(Fetch { group, range, max_size }) = self.fetches.lock().pop_front() else {
            return false;
        };
        let generation = group.lock().generation;
        let mut entries = self.read(&group, range.clone(), max_size).unwrap_or_default();
        // The entry that did not fit, so that the repeated call need not read it to learn that.
        let next = range.start + entries.len() as u64;
        if !entries.is_empty() && next < range.end {
            entries.extend(self.read(&group, next..next + 1, None).unwrap_or_default());
        }
        let mut log = group.lock();
        let fetches = log.fetches.as_mut().expect("it asked for this read");
        fetches.deliver(Fetched { low: range.start, generation, entries, announced: false });
        let waker = fetches.waker.clone();
        drop(log);
        waker.wake();
        true
    }
}
