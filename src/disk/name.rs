//! The names of a store's files. They hold nothing but numbers.

use std::ffi::OsStr;
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Name {
    /// Copy 0 or 1 of the state file.
    State(usize),
    /// The first copy of a store that is being created.
    NewState,
    Segment(u64),
    /// A copy of a segment that is not yet whole.
    NewSegment(u64),
    Snapshot(SnapshotName, Stage),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SnapshotName {
    pub group: u64,
    pub index: u64,
    /// Random, so that no name is ever used twice.
    pub file: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Stage {
    /// A state machine is writing it.
    Writing,
    /// It is arriving from another node, and can be resumed.
    Arriving,
    Whole,
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Name::State(copy) => write!(f, "state.{copy}"),
            Name::NewState => write!(f, "state.tmp"),
            Name::Segment(number) => write!(f, "{number:012}.log"),
            Name::NewSegment(number) => write!(f, "{number:012}.tmp"),
            Name::Snapshot(SnapshotName { group, index, file }, stage) => {
                let extension = match stage {
                    Stage::Writing => "tmp",
                    Stage::Arriving => "part",
                    Stage::Whole => "snap",
                };
                write!(f, "{group}-{index}-{file:016x}.{extension}")
            }
        }
    }
}

impl Name {
    /// `None` for any name that the store would not have written exactly so.
    pub fn parse(text: &OsStr) -> Option<Self> {
        let text = text.to_str()?;
        let (stem, extension) = text.split_once('.')?;
        let number = |stem: &str| stem.parse().ok().filter(|&number| number < 1 << 63);
        let name = match (&stem.split('-').collect::<Vec<_>>()[..], extension) {
            (["state"], "0") => Name::State(0),
            (["state"], "1") => Name::State(1),
            (["state"], "tmp") => Name::NewState,
            ([stem], "log") => Name::Segment(number(stem)?),
            ([stem], "tmp") => Name::NewSegment(number(stem)?),
            ([group, index, file], _) => {
                let stage = match extension {
                    "tmp" => Stage::Writing,
                    "part" => Stage::Arriving,
                    _ => Stage::Whole,
                };
                let (group, index) = (group.parse().ok()?, index.parse().ok()?);
                let file = u64::from_str_radix(file, 16).ok()?;
                Name::Snapshot(SnapshotName { group, index, file }, stage)
            }
            _ => return None,
        };
        (name.to_string() == text).then_some(name)
    }
}
