//! The rows, and what they share: a directory, a scale, and stores in their steady state.

mod saves;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::contenders::{self, BUFFERED, Contender, LZ4, OURS, TUNED};
use crate::load::{Shape, Writer};
use crate::process::{Job, MIB};
use crate::report::Table;
use crate::turns::Turns;

pub const JOBS: &[Job] = &[];

/// After this much, each file that tuned raft-engine writes to is a reused one.
const AGE_BYTES: u64 = 700 * MIB;

type Run = dyn Fn(&Bench) -> Result<Table>;

pub struct Row {
    pub name: String,
    pub run: Box<Run>,
}

fn row(name: impl Into<String>, run: impl Fn(&Bench) -> Result<Table> + 'static) -> Row {
    Row { name: name.into(), run: Box::new(run) }
}

pub fn all() -> Vec<Row> {
    [saves::rows].iter().flat_map(|rows| rows()).collect()
}

pub struct Bench {
    scale: f64,
    root: TempDir,
}

/// A directory that is removed with this, and holds one for each contender.
struct Scratch(TempDir);

impl Scratch {
    fn dir(&self, name: &str) -> Result<std::path::PathBuf> {
        let dir = self.0.path().join(name);
        std::fs::create_dir_all(&dir)?;
        Ok(dir)
    }

    fn open(&self, name: &str, groups: usize) -> Result<Arc<dyn Contender>> {
        contenders::open(name, &self.dir(name)?, groups)
    }
}

impl Bench {
    pub fn new(dir: &Path, scale: f64) -> Result<Self> {
        ensure!(scale > 0.0 && scale <= 1000.0, "the scale must be above 0 and at most 1,000");
        let root = TempDir::with_prefix_in("raft-disk-bench-", dir);
        Ok(Bench { scale, root: root.with_context(|| format!("cannot write in {dir:?}"))? })
    }

    fn scaled(&self, size: u64) -> u64 {
        (size as f64 * self.scale).ceil() as u64
    }

    /// About a second for each contender, in slices of so many milliseconds.
    fn turns(&self, slice_millis: u64) -> Turns {
        Turns {
            rounds: self.scaled(1000 / slice_millis),
            slice: Duration::from_millis(slice_millis),
        }
    }

    /// Declare it before the stores in it, so that it outlives them.
    fn scratch(&self) -> Result<Scratch> {
        // What earlier rows left for the kernel to write must not fall in this one's time.
        rustix::fs::syncfs(std::fs::File::open(&self.root)?)?;
        Ok(Scratch(TempDir::new_in(&self.root)?))
    }

    /// Opens a store, and brings one that reuses its files to that state.
    fn aged(&self, scratch: &Scratch, name: &str, groups: usize) -> Result<Arc<dyn Contender>> {
        let store = scratch.open(name, groups)?;
        if [OURS, BUFFERED, LZ4, TUNED].contains(&name) {
            let mut writer = Writer::new(store.clone(), 0..1, Shape::LARGE).compacting(1);
            writer.fill(self.scaled(AGE_BYTES).min(AGE_BYTES))?;
            // Only the last save is not committed. One more flushes all that came before.
            writer.compact(|_, _| Some(Shape::LARGE.count))?;
            store.save(&[writer.next(0)])?;
        }
        Ok(store)
    }

    /// A compacting writer to all the groups of each contender, in its steady state.
    fn writers(
        &self,
        scratch: &Scratch,
        names: &[&'static str],
        groups: usize,
        shape: Shape,
    ) -> Result<Vec<(&'static str, Writer)>> {
        players(names, |name| {
            Ok(Writer::new(self.aged(scratch, name, groups)?, 0..groups, shape).compacting(groups))
        })
    }
}

/// Sets up each of the named contenders that this build has.
fn players<P>(
    names: &[&'static str],
    mut set_up: impl FnMut(&'static str) -> Result<P>,
) -> Result<Vec<(&'static str, P)>> {
    contenders::available(names).into_iter().map(|name| Ok((name, set_up(name)?))).collect()
}
