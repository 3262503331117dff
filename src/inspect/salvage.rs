//! Finding what is left of the log in a store that does not open.
//!
//! A hole is a place where writes may be missing. Besides the entries that it held, it may hide an
//! overwrite, so entries from before it count only if something shows that they still stand.

use std::collections::HashMap;
use std::sync::Arc;

use super::frames::{Frames, Piece};
use super::progress::Meter;
use super::view::{GroupView, Place, StoreView};
use crate::disk::{Dir, Found, Name};
use crate::error::{Damage, Error, Result};
use crate::format::header::FIRST_FRAME;
use crate::format::index::Run;
use crate::fs::Mode;
use crate::recovery::Replay;
use crate::segment::{self, Segment};
use crate::state::{SegmentState, State};

/// What can be read of all segments, in the order of writing.
#[derive(Debug, Default)]
pub struct Remains {
    /// Each with its era: the number of holes before it.
    pub pieces: Vec<(Arc<Segment>, Vec<Run>, usize)>,
    pub holes: Vec<Damage>,
}

impl Remains {
    /// `faults` are those that recovery found.
    pub fn gather(dir: &Dir, state: &State, faults: &[Damage], meter: &Meter) -> Result<Self> {
        let mut remains = Remains::default();
        let (mut next_frame, mut closed_at) = (state.sealed_frame + 1, state.closed);
        // Damage to an unsealed segment that is a hole unless frame numbers show otherwise.
        let (mut suspect, mut last_stop) = (None::<Damage>, None);
        for (&number, &SegmentState { salt, end: sealed }) in &state.segments {
            let path = dir.path_of(Name::Segment(number));
            let fault = faults.iter().find(|fault| fault.path == path);
            let end = sealed.or_else(|| closed_at.take()).filter(|&end| end > 0).map(u64::from);
            let mut frames = match dir.open_required(Name::Segment(number), Mode::ReadDirect) {
                Err(Error::Damaged(damage)) if sealed.is_some() => {
                    remains.holes.push(*damage);
                    continue;
                }
                Err(Error::Damaged(damage)) => {
                    suspect.get_or_insert(*damage);
                    continue;
                }
                file => {
                    let file = file?;
                    match end.map(|end| segment::load_index(&file, salt, end)).transpose()? {
                        Some(Some(index)) => {
                            let bytes = FIRST_FRAME..end.expect("the index is there");
                            let (stop, numbers) =
                                ((Found::EndMark, bytes.end), next_frame..=state.durable_frame);
                            let pieces = vec![Piece { index, numbers, bytes }];
                            Frames { pieces, breaks: Vec::new(), stop }
                        }
                        _ => Frames::scan(file, salt, end, meter)?,
                    }
                }
            };
            // A file that is not the right one has no frames, and its header says why.
            if let Some((fault, first)) = fault.zip(frames.breaks.first_mut())
                && frames.pieces.is_empty()
            {
                first.damage = fault.clone();
            }
            let (stop, stopped_at) = frames.stop;
            // A fault that whole frames follow says nothing about where they end.
            let is_unused = frames.pieces.is_empty() && stop == Found::EndMark;
            let is_followed =
                |fault: &&Damage| !frames.pieces.is_empty() && fault.offset < stopped_at;
            let final_fault = fault.filter(|fault| !is_unused && !is_followed(fault)).cloned();
            if sealed.is_none() && (!is_unused || last_stop.is_none()) {
                last_stop = Some(Damage::at(&path, stopped_at, "a frame is missing"));
            }
            let mut breaks = frames.breaks.into_iter().map(|at| at.damage).peekable();
            for piece in frames.pieces {
                let broken = breaks.next_if(|damage| damage.offset < piece.bytes.start);
                let skips = sealed.is_none() && *piece.numbers.start() != next_frame;
                let missing = || Damage::at(&path, piece.bytes.start, "earlier frames are missing");
                let suspect = suspect.take();
                remains.holes.extend(broken.or(skips.then(|| suspect.unwrap_or_else(missing))));
                if sealed.is_none() {
                    next_frame = piece.numbers.end() + 1;
                }
                let (segment, runs) = piece.into_segment(number, salt);
                remains.pieces.push((segment, runs, remains.holes.len()));
            }
            match (breaks.next(), sealed) {
                (broken, Some(_)) => remains.holes.extend(broken),
                (broken, None) => suspect = suspect.or(broken).or(final_fault),
            }
        }
        if next_frame <= state.durable_frame {
            remains.holes.extend(suspect.or(last_stop));
        } else if state.closed.is_none() {
            // Only a clean close says which frame was the last.
            remains.holes.extend(suspect);
        }
        Ok(remains)
    }

    /// `blame` takes the losses that no hole explains.
    pub fn replay(&self, dir: &Dir, state: &State, blame: &Damage) -> StoreView {
        let (mut replay, mut history) = (Replay::new(state), History::default());
        for (segment, runs, era) in &self.pieces {
            replay.add(segment, runs);
            history.eras.insert((segment.number, segment.written()), *era);
            for Run { stretch, .. } in runs {
                if state.groups.get(&stretch.group).is_some_and(|it| it.epoch == stretch.epoch) {
                    history.commits.insert((stretch.group, *era), stretch.commit);
                    history.last_written.insert(stretch.group, *era);
                }
            }
        }
        let mut view = StoreView::new(dir, &replay.finish().0);
        for (&id, group) in &mut view.groups {
            history.drop_doubtful(id, group, self.holes.len());
            group.lost = history.losses(id, group, &self.holes, blame);
        }
        view
    }
}

#[derive(Debug, Default)]
struct History {
    /// By segment number and the piece's end.
    eras: HashMap<(u64, u64), usize>,
    /// Each group's commit at the end of each era in which it wrote.
    commits: HashMap<(u64, usize), u64>,
    last_written: HashMap<u64, usize>,
}

impl History {
    fn era(&self, place: &Place) -> usize {
        self.eras[&(place.segment.number, place.segment.written())]
    }

    /// An entry from before a hole stands if it was committed by then; if it is of the node's last
    /// term, since only a later leader replaces entries; or if a later entry that stands comes from
    /// the same leader, or was in the log together with it.
    fn drop_doubtful(&self, id: u64, group: &mut GroupView, present: usize) {
        let mut standing: Vec<Place> = Vec::new();
        for mut place in std::mem::take(&mut group.places).into_iter().rev() {
            let era = self.era(&place);
            let vouches = |later: &Place| later.term == place.term || self.era(later) == era;
            if era < present
                && place.term != group.state.term
                && !standing.last().is_some_and(vouches)
            {
                place.indexes.end = place.indexes.end.min(self.commits[&(id, era)] + 1);
            }
            standing.extend((!place.indexes.is_empty()).then_some(place));
        }
        standing.reverse();
        group.places = standing;
    }

    fn losses(&self, id: u64, group: &GroupView, holes: &[Damage], blame: &Damage) -> Vec<Damage> {
        let (mut lost, mut next, mut era) = (Vec::new(), group.state.compacted + 1, 0);
        let hole = |era: usize| holes.get(era).or(holes.last()).unwrap_or(blame).clone();
        for place in &group.places {
            if place.indexes.start > next {
                lost.push(hole(era).affecting(id, next..=place.indexes.start - 1));
            }
            (next, era) = (place.indexes.end, self.era(place));
        }
        // Every write says where the log ends, so one after the last hole settles it.
        if self.last_written.get(&id).map_or(0, |era| *era) < holes.len() {
            lost.push(hole(era).affecting(id, next..=u64::MAX));
        } else if next <= group.last {
            lost.push(hole(era).affecting(id, next..=group.last));
        }
        lost
    }
}
