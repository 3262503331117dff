//! Building each group's log from the runs of all segments.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::format::index::Run;
use crate::log::{Group, Spans};
use crate::segment::Segment;
use crate::state::{GroupState, State};

#[derive(Debug)]
pub struct Replay(HashMap<u64, Replayed>);

#[derive(Debug)]
struct Replayed {
    state: GroupState,
    last: u64,
    spans: Spans,
}

/// Entries that a group should have and does not.
#[derive(Debug)]
pub struct Loss {
    pub group: u64,
    pub entries: RangeInclusive<u64>,
}

impl Replay {
    pub fn new(state: &State) -> Self {
        let groups = state.groups.iter().filter(|(_, group)| !group.provisional);
        let begin = |state: &GroupState| Replayed {
            last: state.compacted,
            state: state.clone(),
            spans: Spans::default(),
        };
        Replay(groups.map(|(&id, state)| (id, begin(state))).collect())
    }

    /// Segments come in order.
    pub fn add(&mut self, segment: &Arc<Segment>, runs: &[Run]) {
        for (number, run) in (0..).zip(runs) {
            let stretch = run.stretch;
            let Some(group) = self.0.get_mut(&stretch.group) else { continue };
            if stretch.epoch == group.state.epoch {
                if stretch.end() > group.state.compacted + 1 {
                    group.spans.put(segment, number, *run);
                } else {
                    group.spans.remove(stretch.last + 1..u64::MAX);
                }
                group.spans.remove(0..group.state.compacted + 1);
                group.last = stretch.last.max(group.state.compacted);
                group.state.commit = group.state.commit.max(stretch.commit);
            }
        }
    }

    /// The groups by id, and what they lack of the entries that something vouches for.
    pub fn finish(self) -> (Vec<Arc<Group>>, Vec<Loss>) {
        let mut replayed: Vec<_> = self.0.into_iter().collect();
        replayed.sort_unstable_by_key(|(id, _)| *id);
        let mut losses = Vec::new();
        let groups = replayed.into_iter().map(|(id, Replayed { mut state, last, spans })| {
            state.commit = state.commit.max(state.compacted).max(state.recovery_point());
            let gap = spans.first_gap(state.compacted + 1..last.max(state.commit) + 1);
            losses.extend(gap.map(|gap| Loss { group: id, entries: gap.start..=gap.end - 1 }));
            Group::new(id, state, last, spans)
        });
        (groups.collect(), losses)
    }
}
