//! Telling torn writes from damage, over all segments in the order of writing.
//!
//! A write is begun only when the one before it is durable, and is recorded only after that. So
//! anything that comes later proves that a missing frame had been whole.
//!
//! | at a place where no whole frame stands | verdict |
//! |---|---|
//! | the segment's seal, or a clean close, says that its frames go further | a hole |
//! | a later frame was begun in the segment | a hole |
//! | the next segment's first frame, or the durable position, counts one more frame | a hole |
//! | the file is missing or another one, and no clean close says that it was empty | a hole |
//! | none of these, and a frame was begun there | torn: it is dropped |
//! | none of these, and nothing was begun | the end |
//!
//! The scanner applies the first two rows, and reports a break. The others are applied here.

use std::sync::Arc;

use super::survey::{Content, SegmentSurvey};
use crate::damage::Damage;
use crate::disk::Trace;
use crate::format::header::FIRST_FRAME;
use crate::format::index::Run;
use crate::segment::{Contents, Scan, Section, Segment};
use crate::state::{SegmentState, State};

/// A place where acknowledged writes may be missing.
#[derive(Debug)]
pub struct Hole {
    /// The number of a segment and of a run in it. The hole comes just before that run.
    pub before: (u64, u32),
    pub damage: Damage,
}

/// A segment whose file is there and is the right one.
#[derive(Debug)]
pub struct Judged {
    pub segment: Arc<Segment>,
    pub is_sealed: bool,
    /// It is sealed, and its index was of no use.
    pub is_rescanned: bool,
    pub has_hole: bool,
    /// The number of the log's last frame as of this segment's end.
    pub last_frame: u64,
    /// The frame that was begun at its end, and never acknowledged.
    pub torn: Option<Damage>,
    /// Its header is damaged, and the salt in the state has shown that the file is the right one.
    pub bad_header: Option<Damage>,
}

#[derive(Debug, Default)]
pub struct Verdict {
    pub segments: Vec<(Judged, Vec<Run>)>,
    /// In the order of writing.
    pub holes: Vec<Hole>,
    /// The segments that are missing, or are other files, whether or not they held anything.
    pub lost_files: Vec<Damage>,
}

/// The place to blame if the frames' numbers come to say that one is missing.
enum Suspect {
    /// Nothing more is needed to explain a gap in the numbers.
    Convicted,
    LostFile(Hole),
    Stop(Hole),
}

struct Judge {
    verdict: Verdict,
    next_frame: u64,
    suspect: Option<Suspect>,
}

pub fn judge(state: &State, surveys: Vec<Result<SegmentSurvey, Damage>>) -> Verdict {
    let next_frame = state.sealed_frame + 1;
    let mut judge = Judge { verdict: Verdict::default(), next_frame, suspect: None };
    for ((&number, &known), survey) in state.segments.iter().zip(surveys) {
        match survey.and_then(identify) {
            Ok(survey) => judge.hear(number, known, survey),
            Err(damage) => judge.miss(number, known, damage),
        }
    }
    let is_unaccounted =
        matches!(judge.suspect, Some(Suspect::LostFile(_))) && state.closed.is_none();
    if state.durable_frame >= judge.next_frame || is_unaccounted {
        judge.convict(None);
    }
    let mut verdict = judge.verdict;
    for Hole { before: (number, _), damage } in &verdict.holes {
        if let Ok(at) = verdict.segments.binary_search_by_key(number, |(it, _)| it.segment.number) {
            let (judged, _) = &mut verdict.segments[at];
            judged.has_hole = true;
            judged.torn.take_if(|torn| torn == damage);
        }
    }
    verdict
}

/// Without a sound header, only something that passes under the segment's salt says whose file it is.
fn identify(survey: SegmentSurvey) -> Result<SegmentSurvey, Damage> {
    match (&survey.bad_header, &survey.content) {
        (Some(damage), Content::Scanned(scan))
            if scan.index.runs.is_empty() && scan.stop.trace != Trace::EndMark =>
        {
            Err(damage.clone())
        }
        _ => Ok(survey),
    }
}

impl Judge {
    fn miss(&mut self, number: u64, known: SegmentState, damage: Damage) {
        self.verdict.lost_files.push(damage.clone());
        let hole = Hole { before: (number, 0), damage };
        match (known.end, &self.suspect) {
            (Some(_), _) => self.verdict.holes.push(hole),
            (None, Some(Suspect::LostFile(_))) => {}
            (None, _) => self.suspect = Some(Suspect::LostFile(hole)),
        }
    }

    fn hear(&mut self, number: u64, known: SegmentState, survey: SegmentSurvey) {
        let (SegmentSurvey { len, bad_header, content }, is_sealed) = (survey, known.end.is_some());
        let is_rescanned = is_sealed && matches!(content, Content::Scanned(_));
        let (runs, end, contents, torn) = match content {
            Content::Indexed(runs, lists) => {
                (runs, known.end.unwrap_or(0).into(), Contents::Sealed(lists), None)
            }
            Content::Scanned(scan) => {
                self.follow(number, &scan, is_sealed);
                let torn = !is_sealed && scan.stop.trace == Trace::Begun;
                let (runs, end) = (scan.index.runs.clone(), scan.end());
                let contents = if is_sealed { Contents::Held } else { Contents::Open }(scan.index);
                (runs, end, contents, torn.then_some(scan.stop.damage))
            }
        };
        let segment = Segment::new(number, known.salt, len, end, contents);
        segment.count_runs(&runs);
        let last_frame = self.next_frame - 1;
        let judged = Judged {
            segment,
            is_sealed,
            is_rescanned,
            has_hole: false,
            last_frame,
            torn,
            bad_header,
        };
        self.verdict.segments.push((judged, runs));
    }

    fn follow(&mut self, number: u64, scan: &Scan, is_sealed: bool) {
        let mut next_run = 0;
        for section in &scan.sections {
            match section {
                Section::Break(broken) => {
                    let damage = broken.damage.clone();
                    self.verdict.holes.push(Hole { before: (number, next_run), damage });
                    self.suspect = (!is_sealed).then_some(Suspect::Convicted);
                }
                Section::Frames { numbers, runs } => {
                    if !is_sealed {
                        if *numbers.start() != self.next_frame {
                            let (path, reason) =
                                (&scan.stop.damage.path, "earlier frames are missing");
                            let damage = Damage::at(path, FIRST_FRAME, reason);
                            self.convict(Some(Hole { before: (number, next_run), damage }));
                        }
                        (self.next_frame, self.suspect) = (numbers.end() + 1, None);
                    }
                    next_run = runs.end as u32;
                }
            }
        }
        let is_unused = scan.sections.is_empty() && scan.stop.trace == Trace::EndMark;
        let is_likelier = |earlier: &Suspect| is_unused || !matches!(earlier, Suspect::Stop(_));
        if !is_sealed && !self.suspect.as_ref().is_some_and(is_likelier) {
            let damage = scan.stop.damage.clone();
            self.suspect = Some(Suspect::Stop(Hole { before: (number, next_run), damage }));
        }
    }

    /// A frame is missing. With no suspect, `otherwise` takes the blame.
    fn convict(&mut self, otherwise: Option<Hole>) {
        let hole = match self.suspect.take() {
            Some(Suspect::Convicted) => None,
            Some(Suspect::LostFile(hole) | Suspect::Stop(hole)) => Some(hole),
            None => otherwise,
        };
        self.verdict.holes.extend(hole);
    }
}
