//! Deciding, from a survey alone, what is torn, what is damaged, and what the log is.

use std::ops::Range;
use std::sync::Arc;

use super::RecoveryReport;
use super::replay::{Loss, Replay};
use super::survey::{Content, SegmentSurvey, Stray, Survey};
use crate::disk::{Dir, Found, Name, Stage};
use crate::error::Damage;
use crate::format::header::FIRST_FRAME;
use crate::log::Group;
use crate::segment::{Contents, Scan, Segment};
use crate::snapshot::{Arrival, file_name};
use crate::state::{Reading, SegmentState, State};

#[derive(Debug)]
pub struct Plan {
    pub copies: [Reading; 2],
    pub chosen: usize,
    pub state: State,
    /// Damage to acknowledged data. With any, the rest describes only what is left.
    pub faults: Vec<Damage>,
    pub groups: Vec<Arc<Group>>,
    pub sealed: Vec<Arc<Segment>>,
    pub unsealed: Vec<Unsealed>,
    /// The store's own files that nothing needs.
    pub discard: Vec<Name>,
    /// Above every segment file's number, whether it is the store's or not.
    pub next_segment: u64,
    pub report: RecoveryReport,
}

#[derive(Debug)]
pub struct Unsealed {
    pub segment: Arc<Segment>,
    /// The number of the log's last frame as of this segment's end.
    pub last_frame: u64,
    /// Its last frame, if nothing says that the write of it was ever completed.
    pub unconfirmed: Option<Range<u64>>,
    /// A frame was begun at its end, and is to be erased.
    pub torn: bool,
}

/// What is known of the place where a segment's whole frames stop.
#[derive(Clone, Copy, Debug)]
struct Evidence {
    /// A frame was begun there.
    begun: bool,
    /// The segment's seal says that its frames go further.
    sealed_further: bool,
    /// A frame was begun further on in this segment.
    later_frame: bool,
    /// The next frame in a later segment, or the state file's durable position, has a number
    /// that counts one more frame here.
    counted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verdict {
    End,
    Torn,
    Damaged,
}

/// A write is begun only when the one before it is durable, and is recorded only after that. So
/// anything that comes later proves that the missing frame had been whole.
fn judge(evidence: Evidence) -> Verdict {
    match evidence {
        Evidence { sealed_further: true, .. }
        | Evidence { later_frame: true, .. }
        | Evidence { counted: true, .. } => Verdict::Damaged,
        Evidence { begun: true, .. } => Verdict::Torn,
        Evidence { begun: false, .. } => Verdict::End,
    }
}

pub fn plan(dir: &Dir, survey: Survey) -> Plan {
    let Survey { names, copies, chosen, state, segments, strays } = survey;
    let is_behind = |copy: &usize| {
        copies[*copy].damage.is_some() || copies[*copy].number < copies[chosen].number
    };
    let healed = (0..2).filter(is_behind).map(|copy| dir.path_of(Name::State(copy))).collect();
    let report = RecoveryReport { clean: state.closed.is_some(), healed, ..Default::default() };
    let mut plan = Plan {
        next_segment: strays
            .iter()
            .map(|(number, _)| number + 1)
            .fold(state.next_segment, u64::max),
        copies,
        chosen,
        state,
        faults: Vec::new(),
        groups: Vec::new(),
        sealed: Vec::new(),
        unsealed: Vec::new(),
        discard: Vec::new(),
        report,
    };
    let losses = plan.replay(dir, segments);
    plan.attribute(dir, losses);
    plan.sort_files(dir, &names, &strays);
    plan
}

impl Plan {
    fn replay(&mut self, dir: &Dir, surveys: Vec<Result<SegmentSurvey, Damage>>) -> Vec<Loss> {
        let mut replay = Replay::new(&self.state);
        let short_segments = self.short_segments(&surveys);
        let mut last_frame = self.state.sealed_frame;
        let registered = self.state.segments.clone();
        for ((number, SegmentState { salt, end }), survey) in registered.into_iter().zip(surveys) {
            let path = || dir.path_of(Name::Segment(number));
            let (len, scan, later_frame) = match survey {
                Ok(SegmentSurvey { len, content: Content::Scanned { scan, later_frame } }) => {
                    (len, scan, later_frame)
                }
                Ok(SegmentSurvey { len, content: Content::Indexed(runs, lists) }) => {
                    let end = end.expect("only a sealed segment is indexed").into();
                    let segment = Segment::new(number, salt, len, end, Contents::Sealed(lists));
                    replay.add(&segment, &runs);
                    self.sealed.push(segment);
                    continue;
                }
                Err(damage) => {
                    self.faults.push(damage);
                    continue;
                }
            };
            let stopped_at = scan.last_frame.end;
            let verdict = judge(Evidence {
                begun: matches!(scan.stop, Found::Broken(_)),
                sealed_further: end.is_some_and(|end| stopped_at != u64::from(end)),
                later_frame,
                counted: short_segments.contains(&number),
            });
            if verdict == Verdict::Damaged {
                self.faults.push(Damage::at(path(), stopped_at, scan.fault().0));
            }
            let runs = scan.index.runs.clone();
            let contents = if end.is_some() { Contents::Held } else { Contents::Open }(scan.index);
            let segment = Segment::new(number, salt, len, stopped_at, contents);
            replay.add(&segment, &runs);
            if end.is_some() {
                self.report.rescanned.push(path());
                self.sealed.push(segment);
                continue;
            }
            let torn = verdict == Verdict::Torn;
            if torn {
                self.report.torn_tail = Some((path(), stopped_at));
            }
            let frames = scan.frames.inspect(|frames| last_frame = *frames.end());
            let is_unconfirmed = frames.is_some() && last_frame > self.state.durable_frame;
            let unconfirmed = is_unconfirmed.then_some(scan.last_frame);
            self.unsealed.push(Unsealed { segment, last_frame, unconfirmed, torn });
        }
        let losses;
        (self.groups, losses) = replay.finish();
        losses
    }

    /// The unsealed segments at whose end the frames' numbers say that one is missing.
    fn short_segments(&mut self, surveys: &[Result<SegmentSurvey, Damage>]) -> Vec<u64> {
        let (mut short, mut next_frame) = (Vec::new(), self.state.sealed_frame + 1);
        // The last segment so far that may have had another frame.
        let mut suspect = None;
        for ((&number, state), survey) in self.state.segments.iter().zip(surveys) {
            match survey {
                _ if state.end.is_some() => {}
                Ok(SegmentSurvey { content: Content::Scanned { scan, .. }, .. }) => {
                    let Scan { frames, stop, last_frame, .. } = scan;
                    if let Some(frames) = frames {
                        if *frames.start() != next_frame {
                            short.push(suspect.unwrap_or(number));
                        }
                        next_frame = frames.end() + 1;
                    }
                    let is_unused = *stop == Found::EndMark && last_frame.end == FIRST_FRAME;
                    suspect = suspect.filter(|_| is_unused).or(Some(number));
                }
                _ => suspect = Some(number),
            }
        }
        if self.state.durable_frame >= next_frame {
            short.extend(suspect);
        }
        short
    }

    /// Adds to the faults which entries they cost. A loss with no fault to blame is one itself.
    fn attribute(&mut self, dir: &Dir, losses: Vec<Loss>) {
        let mut losses = losses.into_iter();
        let state_file = || dir.path_of(Name::State(self.chosen));
        if let Some(Loss { group, entries }) = losses.next() {
            if self.faults.is_empty() {
                self.faults.push(Damage::at(
                    state_file(),
                    0,
                    "it counts entries that no segment holds",
                ));
            }
            self.faults[0] = self.faults[0].clone().affecting(group, entries);
        } else if let (Some(fault), [group]) = (self.faults.first_mut(), &self.groups[..]) {
            *fault = fault.clone().affecting(group.id, group.lock().last + 1..=u64::MAX);
        }
        if let Some(first) = self.faults.first().cloned() {
            self.faults.extend(
                losses.map(|Loss { group, entries }| first.clone().affecting(group, entries)),
            );
        }
    }

    /// Finds the files that are missing, and those that are left over.
    fn sort_files(&mut self, dir: &Dir, names: &[Name], strays: &[(u64, Stray)]) {
        for group in &self.groups {
            let newest =
                group.lock().state.snapshot().map(|info| (file_name(group.id, info), info.index));
            if let Some((name, index)) =
                newest.filter(|(name, _)| names.binary_search(name).is_err())
            {
                let damage = Damage::at(dir.path_of(name), 0, "the file is missing");
                self.faults.push(damage.affecting(group.id, 1..=index));
            }
        }
        for &(number, stray) in strays {
            let name = Name::Segment(number);
            match stray {
                Stray::Foreign => {}
                Stray::Written if number >= self.state.next_segment => {
                    let reason = "the state file is older than this segment";
                    self.faults.push(Damage::at(dir.path_of(name), 0, reason));
                }
                _ => self.discard.push(name),
            }
        }
        for &name in names.iter().rev() {
            let is_needed = match name {
                Name::State(_) | Name::Segment(_) | Name::NewSegment(_) => true,
                Name::NewState => false,
                Name::Snapshot(snapshot, stage) => {
                    let found = self.groups.binary_search_by_key(&snapshot.group, |group| group.id);
                    found.is_ok_and(|at| {
                        let set = &mut self.groups[at].lock().snapshots;
                        let resumes =
                            stage == Stage::Arriving && matches!(set.arrival, Arrival::None);
                        if resumes {
                            set.arrival = Arrival::Paused { name: snapshot, verified: None };
                        }
                        resumes || set.published.iter().any(|published| **published == name)
                    })
                }
            };
            self.discard.extend((!is_needed).then_some(name));
        }
        self.report.discarded = self.discard.iter().map(|&name| dir.path_of(name)).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_is_dropped_only_if_nothing_vouches_for_it() {
        for bits in 0..16 {
            let [begun, sealed_further, later_frame, counted] =
                [1, 2, 4, 8].map(|bit| bits & bit != 0);
            let expected = match bits {
                0 => Verdict::End,
                1 => Verdict::Torn,
                _ => Verdict::Damaged,
            };
            assert_eq!(judge(Evidence { begun, sealed_further, later_frame, counted }), expected);
        }
    }
}
