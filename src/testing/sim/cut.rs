//! What a power cut does to each unsynced change.

use std::cmp::Ordering;
use std::sync::Arc;

use fastrand::Rng;

use super::PAGE;
use super::image::Page;

/// How a power cut treats the sectors, lengths and names that were not synced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CutStyle {
    /// None of them reached the disk.
    LoseAll,
    /// All of them reached the disk.
    KeepAll,
    /// All but one reached the disk, and that one is lost or torn.
    LoseOne,
    /// They reached the disk in order, up to one that is lost or torn.
    Prefix,
    /// Each is kept, lost or torn, whatever happens to the others.
    Random,
}

impl CutStyle {
    pub(super) fn pick(rng: &mut Rng) -> Self {
        match rng.u8(..10) {
            0 => Self::LoseAll,
            1 => Self::KeepAll,
            2..5 => Self::LoseOne,
            5..7 => Self::Prefix,
            _ => Self::Random,
        }
    }
}

/// A change's place in the order of all changes to the disk.
pub type Stamp = u64;

#[derive(Default, Clone)]
pub struct Clock(Stamp);

impl Clock {
    pub fn tick(&mut self) -> Stamp {
        self.0 += 1;
        self.0
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Kept,
    Lost,
    Torn,
}

/// The decisions of one power cut.
pub struct Cut {
    style: CutStyle,
    /// The change that `LoseOne` loses, and at which `Prefix` ends.
    victim: Stamp,
    /// How much `Random` keeps.
    kept_percent: u8,
    /// What shows in the unwritten parts of an extension, if not zeros.
    garbage: Page,
    rng: Rng,
}

impl Cut {
    /// `unsynced` has one list for each file and one for the names. The victim's list is drawn
    /// first, so that one large write does not draw every cut away from the small ones.
    pub fn new(style: CutStyle, mut unsynced: Vec<Vec<Stamp>>, mut rng: Rng) -> Self {
        unsynced.retain(|stamps| !stamps.is_empty());
        let victim = rng.choice(unsynced).and_then(|stamps| rng.choice(stamps)).unwrap_or(0);
        let garbage = (style != CutStyle::KeepAll && rng.bool()).then(|| noise(&mut rng));
        Self { style, victim, kept_percent: rng.u8(10..=90), garbage, rng }
    }

    pub fn fate(&mut self, stamp: Stamp) -> Fate {
        match (self.style, stamp.cmp(&self.victim)) {
            (CutStyle::LoseAll, _) | (CutStyle::Prefix, Ordering::Greater) => Fate::Lost,
            (CutStyle::LoseOne | CutStyle::Prefix, Ordering::Equal) => self.mishap(),
            (CutStyle::Random, _) if self.rng.u8(..100) >= self.kept_percent => self.mishap(),
            _ => Fate::Kept,
        }
    }

    fn mishap(&mut self) -> Fate {
        if self.rng.u8(..3) == 0 { Fate::Torn } else { Fate::Lost }
    }

    /// Whether later changes to the same place go with this one, which they would else hide.
    pub fn loses_successors(&self, stamp: Stamp) -> bool {
        self.style == CutStyle::LoseOne && stamp == self.victim
    }

    pub fn garbage(&self) -> Page {
        self.garbage.clone()
    }

    /// What a physical sector holds that was being written when the power failed, and whether it
    /// can be read at all.
    pub fn spoil(&mut self) -> (Page, bool) {
        (self.rng.bool().then(|| noise(&mut self.rng)), self.rng.u8(..3) > 0)
    }

    pub fn length_between(&mut self, old: u64, new: u64) -> u64 {
        self.rng.u64(old.min(new)..=old.max(new))
    }

    /// Takes the start, the end or scattered bytes from `new`, and the rest from `old`.
    pub fn tear(&mut self, old: &[u8], new: &[u8]) -> Vec<u8> {
        let edge = self.rng.usize(..=old.len());
        match self.rng.u8(..3) {
            0 => [&new[..edge], &old[edge..]].concat(),
            1 => [&old[..edge], &new[edge..]].concat(),
            _ => old.iter().zip(new).map(|(&a, &b)| if self.rng.bool() { a } else { b }).collect(),
        }
    }
}

fn noise(rng: &mut Rng) -> Arc<[u8; PAGE]> {
    let mut page = [0; PAGE];
    rng.fill(&mut page);
    Arc::new(page)
}
