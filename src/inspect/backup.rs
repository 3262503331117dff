//! Copying a store, stopped or running.

use std::path::Path;

use super::finding::ensure_sound;
use super::rebuild::{self, Blueprint, Draft, Source};
use super::view::StoreView;
use super::{Info, Inspector};
use crate::engine::Capture;
use crate::error::{Quarantine, Result};
use crate::fs::Access;
use crate::state::State;
use crate::store::Store;

impl Store {
    /// Copies the store to a directory that is missing or empty, while writes go on.
    ///
    /// The copy is of one moment in all groups, and has all that was acknowledged before the call.
    /// Until it is done, compaction gives back no space. See [`Inspector::backup`].
    pub fn backup(&self, to: impl AsRef<Path>) -> Result<Info> {
        let engine = self.engine();
        let Capture { groups, identity, next_segment, next_epoch } = engine.capture()?;
        let view = StoreView::new(engine.snapshot_dir(), groups);
        let state = State { identity, next_segment, next_epoch, ..State::default() };
        let inspector = Inspector::new(self.path()).options(engine.options().clone());
        inspector.copy_store(&view, &state, to.as_ref())
    }
}

impl Inspector {
    /// Copies the store to a directory that is missing or empty, and describes the copy.
    ///
    /// The copy holds each group's state, live entries and newest snapshot, and no other bytes. It
    /// is verified as it is read and again once it is written. It is marked as a backup, so it opens
    /// only after [`force_membership`](Self::force_membership) or [`rejoin`](Self::rejoin). A
    /// damaged store is refused, and one that has lost data passes that mark on.
    ///
    /// A backup is itself a store, so the same call restores one.
    pub fn backup(&self, to: impl AsRef<Path>) -> Result<Info> {
        let store = self.examine_store(Access::Shared)?;
        ensure_sound(&store.findings)?;
        self.copy_store(&store.view, &store.state, to.as_ref())
    }

    fn copy_store(&self, view: &StoreView, state: &State, to: &Path) -> Result<Info> {
        let drafts = view.groups.iter().map(|(&id, group)| {
            let mut state = group.state.clone();
            state.snapshots = state.snapshot().cloned().into_iter().collect();
            (id, Draft::new(state, group.last))
        });
        let mark = state.quarantine.or(Some(Quarantine::Backup));
        let blueprint = Blueprint { identity: state.identity, mark, groups: drafts.collect() };
        let (next_segment, next_epoch) = (state.next_segment, state.next_epoch);

        let dir = view.dir().establish_other(to)?;
        // Before the lock too, so that a store in the way is named as such even if it is in use.
        dir.check_empty()?;
        let lock = dir.lock(Access::Exclusive)?;
        dir.check_empty()?;
        let source = Source { view, next_segment, next_epoch };
        rebuild::publish(&dir, &self.write_files(source, &blueprint, &dir)?)?;
        drop(lock);
        Inspector::new(dir.path())
            .options(crate::Options { archive: None, ..self.options.clone() })
            .info()
    }
}
