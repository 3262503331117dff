//! What opening would find, with nothing written; and where it would fail, what is left.

use std::collections::BTreeMap;

use super::Inspector;
use super::archive::Archive;
use super::finding::{Finding, Kind};
use super::guess::guess;
use super::progress::Meter;
use super::salvage::Remains;
use super::view::StoreView;
use crate::disk::{Dir, Name};
use crate::error::{Damage, Error, Result};
use crate::fs::{Access, Lock, Mode};
use crate::recovery::{self, Plan, Stray};
use crate::state::{Reading, State};

#[derive(Debug)]
pub enum Subject {
    Store(Box<Examined>),
    Archive(Archive),
}

#[derive(Debug)]
pub struct Examined {
    pub dir: Dir,
    /// The length of each file that has one of a store's names.
    pub sizes: BTreeMap<Name, u64>,
    pub state: State,
    /// Both copies and the one that `state` is from. `None` if it is only a guess.
    pub copies: Option<([Reading; 2], usize)>,
    pub view: StoreView,
    /// Where the frames end, in the segments that recovery found in order.
    pub ends: BTreeMap<u64, u64>,
    pub findings: Vec<Finding>,
    _lock: Lock,
}

impl Inspector {
    pub(super) fn meter(&self, stage: &'static str, total: u64) -> Meter {
        Meter::new(&self.on_progress, stage, total)
    }

    pub(super) fn examine_store(&self, access: Access) -> Result<Examined> {
        match self.examine(access)? {
            Subject::Store(store) => Ok(*store),
            Subject::Archive(Archive { dir, .. }) => Err(Error::NoStore {
                path: dir.path().into(),
                reason: "this is an archive of compacted segments",
            }),
        }
    }

    pub(super) fn examine(&self, access: Access) -> Result<Subject> {
        let dir = self.options.dir(&self.path)?;
        let lock = dir.lock(access)?;
        if let Some(archive) = Archive::recognise(&dir)? {
            return Ok(Subject::Archive(archive));
        }
        let size = |name| Ok((name, dir.open(name, Mode::Read)?.size()?));
        let mut store = Examined {
            sizes: dir.list()?.0.into_iter().map(size).collect::<Result<_>>()?,
            state: State::default(),
            copies: None,
            view: StoreView::new(&dir, []),
            ends: BTreeMap::new(),
            findings: Vec::new(),
            dir,
            _lock: lock,
        };
        let log = store.sizes.iter().filter(|(name, _)| matches!(name, Name::Segment(_)));
        let meter = self.meter("salvaging", log.map(|(_, size)| size).sum());
        match recovery::survey(&store.dir) {
            Ok(survey) => {
                let strays = survey.strays.clone();
                store.follow(recovery::plan(&store.dir, survey), &strays, &meter)?;
            }
            Err(Error::Damaged(damage)) => store.do_without_state(*damage, &meter)?,
            Err(error) => return Err(error),
        }
        Ok(Subject::Store(Box::new(store)))
    }
}

impl Examined {
    fn follow(&mut self, plan: Plan, strays: &[(u64, Stray)], meter: &Meter) -> Result<()> {
        let path = |number| self.dir.path_of(Name::Segment(number));
        let is_stray = |fault: &&Damage| strays.iter().any(|(it, _)| path(*it) == fault.path);
        if let Some(fault) = plan.faults.iter().find(is_stray) {
            return self.do_without_state(unattributed(fault), meter);
        }
        // A lone copy that fits none of the segments here may be another store's.
        let is_lone = plan.copies.iter().any(|copy| copy.header.is_none());
        let has_log = self.sizes.keys().any(|name| matches!(name, Name::Segment(_)));
        let fits_none = plan.sealed.is_empty() && plan.unsealed.is_empty();
        if is_lone && has_log && fits_none && !plan.faults.is_empty() {
            let reason = "the only copy of the state file fits none of the segments";
            let damage = Damage::at(self.dir.path_of(Name::State(plan.chosen)), 0, reason);
            return self.do_without_state(damage, meter);
        }
        let foreign = strays.iter().filter(|(_, stray)| *stray == Stray::Foreign);
        self.findings.extend(foreign.map(|(number, _)| {
            Kind::Foreign.at(Damage::at(path(*number), 0, "the file is from another store"))
        }));
        // A copy that is merely behind is what a crash between the two writes leaves.
        let copies = plan.copies.iter().filter_map(|copy| copy.damage.clone());
        self.findings.extend(copies.map(|damage| Kind::StateCopy.at(damage)));
        self.findings.extend(plan.report.torn_tail.clone().map(|(path, offset)| {
            Kind::TornTail.at(Damage::at(path, offset, "the last write is not whole"))
        }));

        let unsealed = plan.unsealed.iter().map(|unsealed| &unsealed.segment);
        let sound =
            plan.sealed.iter().chain(unsealed).filter(|segment| {
                plan.faults.iter().all(|fault| fault.path != path(segment.number))
            });
        self.ends = sound.map(|segment| (segment.number, segment.written())).collect();

        let is_snapshot = |fault: &&Damage| {
            matches!(fault.path.file_name().and_then(Name::parse), Some(Name::Snapshot(..)))
        };
        let (snapshots, log): (Vec<_>, Vec<_>) = plan.faults.iter().partition(is_snapshot);
        self.findings.extend(snapshots.into_iter().map(|fault| Kind::Snapshot.at(fault.clone())));
        let mut faults: Vec<_> = log.into_iter().map(unattributed).collect();
        faults.dedup();
        self.view = StoreView::new(&self.dir, &plan.groups);
        (self.state, self.copies) = (plan.state, Some((plan.copies, plan.chosen)));
        if let Some(first) = faults.first() {
            let remains = Remains::gather(&self.dir, &self.state, &faults, meter)?;
            self.view = remains.replay(&self.dir, &self.state, first);
            self.add_losses(faults.into_iter().chain(remains.holes));
        }
        Ok(())
    }

    fn do_without_state(&mut self, damage: Damage, meter: &Meter) -> Result<()> {
        let names: Vec<_> = self.sizes.keys().copied().collect();
        let remains;
        (self.state, remains) = guess(&self.dir, &names, meter)?;
        self.view = remains.replay(&self.dir, &self.state, &damage);
        self.findings.push(Kind::State.at(damage));
        self.add_losses([]);
        Ok(())
    }

    /// Reports what each group has lost, and those of `faults` that no loss names.
    fn add_losses(&mut self, faults: impl IntoIterator<Item = Damage>) {
        let losses = self.view.groups.values().flat_map(|group| group.lost.iter().cloned());
        self.findings.extend(losses.map(|damage| Kind::Log.at(damage)));
        for fault in faults {
            if !self.findings.iter().any(|known| unattributed(&known.damage) == fault) {
                self.findings.push(Kind::Log.at(fault));
            }
        }
    }
}

fn unattributed(fault: &Damage) -> Damage {
    Damage::at(&fault.path, fault.offset, fault.reason)
}
