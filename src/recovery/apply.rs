//! Carrying out a plan. Each step may be cut short and done again.

use std::sync::Arc;

use super::RecoveryReport;
use super::plan::{Plan, Unsealed};
use crate::disk::{Dir, Name};
use crate::error::Result;
use crate::format::frame::FrameHeader;
use crate::format::header::FIRST_FRAME;
use crate::format::record::{Change, Record};
use crate::fs::Mode;
use crate::log::{Group, Tail, Writable};
use crate::state::StateFile;

/// A store that is durable just as it is in memory.
#[derive(Debug)]
pub struct Recovered {
    pub state_file: StateFile,
    pub groups: Vec<Arc<Group>>,
    pub tail: Tail,
    /// Segment files to be reused, archived or deleted in the background.
    pub freed: Vec<Name>,
    pub next_segment: u64,
    pub report: RecoveryReport,
}

/// Fails with the plan's first fault, if it has any, before it writes anything.
pub fn apply(dir: &Dir, plan: Plan) -> Result<Recovered> {
    let Plan {
        copies,
        chosen,
        state,
        faults,
        groups,
        sealed,
        unsealed,
        discard,
        next_segment,
        report,
    } = plan;
    if let Some(fault) = faults.into_iter().next() {
        return Err(fault.into());
    }
    let provisional = state.groups.iter().filter(|(_, group)| group.provisional);
    let mut records: Vec<_> =
        provisional.map(|(&id, _)| Record::Group(id, Change::Remove)).collect();
    let mut tail = Tail { last_frame: state.sealed_frame, ..Tail::default() };
    let mut state_file = StateFile::open(dir, state, &copies, chosen)?;

    tail.sealed = sealed.into_iter().map(|segment| (segment.number, segment)).collect();
    for Unsealed { segment, last_frame, unconfirmed, torn } in unsealed {
        let (file, end) = (dir.open(*segment.name, Mode::WriteDurable)?, segment.written());
        if let Some(frame) = unconfirmed {
            file.rewrite(frame)?;
        }
        if torn {
            // Or a later torn write could complete it, after the node has acted on its absence.
            file.write(&FrameHeader::END.encode(segment.salt, end), end)?;
        }
        let is_aligned = end.is_multiple_of(file.sector() as u64);
        let open = Writable { segment, file: Arc::new(file) };
        if end == FIRST_FRAME {
            tail.spares.push_back(open);
            continue;
        }
        tail.retire(0);
        tail.activate(open);
        tail.last_frame = last_frame;
        // The store has moved to a disk with larger sectors.
        if !is_aligned {
            tail.retire(0);
        }
    }
    records.extend([Record::Opened, Record::Durable { frame: tail.last_frame }]);
    state_file.update(&records)?;

    let (freed, temporary): (Vec<_>, _) =
        discard.into_iter().partition(|name| matches!(name, Name::Segment(_)));
    temporary.into_iter().try_for_each(|name| dir.remove(name))?;
    Ok(Recovered { state_file, groups, tail, freed, next_segment, report })
}
