//! Reopening a store in a fresh process.

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};

use super::{Scratch, players};
use crate::contenders;
use crate::process::{self, Job, Outcome, mib};
use crate::report::Table;
use crate::turns::Turns;

pub const TIME: &str = "reopen ms";
pub const PEAK: &str = "peak MiB";

pub const JOB: Job = Job { name: "reopen", run };

/// A store counts as open once it has given its last entry.
fn run(dir: &Path, name: &str) -> Result<Outcome> {
    let (before, started) = (process::resident_bytes()?, Instant::now());
    let store = contenders::open(name, dir, 0)?;
    let end = store.next_index(0);
    ensure!(store.entries(0, end - 1..end, None)?.len() == 1, "{name} lost its last entry");
    let took = started.elapsed();
    let held_bytes = process::resident_bytes()?.saturating_sub(before);
    Ok(Outcome { took, held_bytes, ..Outcome::default() })
}

/// Adds the median time and the highest peak of three reopenings, each after `prepare`. Returns
/// each contender's last.
pub fn measure(
    table: &mut Table,
    scratch: &Scratch,
    names: &[&'static str],
    prepare: impl Fn(&Path, &str) -> Result<()>,
) -> Result<Vec<(&'static str, Outcome)>> {
    let mut stores = players(names, |name| Ok((name, Outcome::default())))?;
    let samples = Turns::single_steps(3).take(&mut stores, |(name, last), sample| {
        let dir = scratch.dir(name)?;
        prepare(&dir, name)?;
        *last = JOB.in_child(&dir, name)?;
        sample.add_child(1, last);
        Ok(())
    })?;
    table.column(TIME, &samples, |sample| sample.percentile_micros(50) / 1e3);
    table.column(PEAK, &samples, |sample| mib(sample.peak_bytes));
    Ok(stores.into_iter().map(|(_, store)| store).collect())
}
