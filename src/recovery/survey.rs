//! Reading what a directory holds, without changing or judging it.

use crate::disk::{Dir, Found, Name, Scanner};
use crate::error::{Damage, Error, Result};
use crate::format::header::{FIRST_FRAME, Kind};
use crate::format::index::{Lists, Run};
use crate::fs::{Mode, PAGE};
use crate::segment::{self, Scan};
use crate::state::{self, Reading, SegmentState, State};

#[derive(Debug)]
pub struct Survey {
    pub names: Vec<Name>,
    pub copies: [Reading; 2],
    /// The copy that `state` is from.
    pub chosen: usize,
    pub state: State,
    /// One for each segment in `state`, in order.
    pub segments: Vec<Result<SegmentSurvey, Damage>>,
    /// Segment files that `state` does not name.
    pub strays: Vec<(u64, Stray)>,
}

#[derive(Debug)]
pub struct SegmentSurvey {
    /// The file's length, in whole pages.
    pub len: u64,
    pub content: Content,
}

#[derive(Debug)]
pub enum Content {
    Indexed(Vec<Run>, Lists),
    /// `later_frame`: a frame was begun somewhere after the place where the scan stopped.
    Scanned {
        scan: Scan,
        later_frame: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stray {
    /// Not this store's to touch.
    Foreign,
    Unused,
    Written,
}

/// Fails only if there is no state to go by, or the file system fails. The caller holds the lock.
pub fn survey(dir: &Dir) -> Result<Survey> {
    let (names, _) = dir.list()?;
    if names.iter().all(|&name| name == Name::NewState) {
        let reason = "the directory has no state file";
        return Err(Error::NoStore { path: dir.path().into(), reason });
    }
    let mut copies = [Reading::of(dir, 0)?, Reading::of(dir, 1)?];
    let chosen = state::choose(dir, &copies)?;
    let state = copies[chosen].take_state();
    let state =
        state.map_err(|why| Damage::at(dir.path_of(Name::State(chosen)), FIRST_FRAME, why.0))?;
    copies[1 - chosen].records = None;

    let first_unsealed = state.segments.iter().find(|(_, segment)| segment.end.is_none());
    let mut segments = Vec::new();
    for (&number, segment) in &state.segments {
        let closed_at =
            state.closed.filter(|_| first_unsealed.is_some_and(|(&first, _)| first == number));
        segments.push(match survey_segment(dir, &state, number, segment, closed_at) {
            Err(Error::Damaged(damage)) => Err(*damage),
            surveyed => Ok(surveyed?),
        });
    }
    let mut strays = Vec::new();
    for &name in &names {
        if let Name::Segment(number) = name
            && !state.segments.contains_key(&number)
        {
            strays.push((number, survey_stray(dir, &state, number)?));
        }
    }
    Ok(Survey { names, copies, chosen, state, segments, strays })
}

fn survey_segment(
    dir: &Dir,
    state: &State,
    number: u64,
    &SegmentState { salt, end }: &SegmentState,
    closed_at: Option<u32>,
) -> Result<SegmentSurvey> {
    let file = segment::open_checked(dir, state.store, number, salt)?;
    let len = file.size()?.next_multiple_of(PAGE as u64);
    if let Some(end) = end
        && let Some((runs, lists)) = segment::load_summary(&file, salt, end.into())?
    {
        return Ok(SegmentSurvey { len, content: Content::Indexed(runs, lists) });
    }
    if let Some(end @ 1..) = closed_at.map(u64::from)
        && let Some(index) = segment::load_index(&file, salt, end)?
    {
        let frames = Some(state.sealed_frame + 1..=state.durable_frame);
        let scan = Scan { index, frames, last_frame: end..end, stop: Found::EndMark };
        return Ok(SegmentSurvey { len, content: Content::Scanned { scan, later_frame: false } });
    }
    let mut scanner = Scanner::new(file, salt);
    let scan = Scan::of(&mut scanner)?;
    let later_frame = scan.stop != Found::EndMark && scanner.skip_to_later_frame()?.is_some();
    Ok(SegmentSurvey { len, content: Content::Scanned { scan, later_frame } })
}

fn survey_stray(dir: &Dir, state: &State, number: u64) -> Result<Stray> {
    let file = dir.open(Name::Segment(number), Mode::ReadDirect)?;
    let header = match file.header(Kind::Segment)? {
        Ok(header) if header.store != state.store => return Ok(Stray::Foreign),
        Ok(header) if header.number == number => header,
        _ => return Ok(Stray::Unused),
    };
    let found = Scanner::new(file, header.salt).next(|_, _| ())?;
    Ok(if matches!(found, Found::Frame { .. }) { Stray::Written } else { Stray::Unused })
}
