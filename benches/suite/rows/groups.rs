//! Many small saves that share flushes.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Bench, Row, players, row};
use crate::contenders::{DEVICE, ENGINE, OURS, TUNED};
use crate::load::{Shape, Writer};
use crate::report::Table;
use crate::report::Target::Higher;
use crate::turns::{Sample, Turns};

const NAMES: &[&str] = &[OURS, TUNED, ENGINE];
const GROUPS: usize = 64;
const RATE: &str = "saves/s";

pub fn rows() -> Vec<Row> {
    vec![
        row("nonblocking/1-group", |bench| nonblocking(bench, 1, 1)),
        row("nonblocking/64-groups", |bench| nonblocking(bench, GROUPS, 1)),
        row("groups/batch-submit", |bench| nonblocking(bench, GROUPS, GROUPS)),
        row("groups/batch-finish", batch),
        row("groups/threads", threads),
    ]
}

fn nonblocking(bench: &Bench, groups: usize, per_call: usize) -> Result<Table> {
    const BURST: usize = 8192;
    let scratch = bench.scratch()?;
    let mut writers = bench.writers(&scratch, NAMES, groups, Shape::SMALL)?;
    let samples = bench.turns(50).take(&mut writers, |writer, sample| {
        let saves = sample.aside(|| Ok(writer.next_many(BURST)))?;
        sample.time(BURST as u64, || writer.to.pipeline(&saves, per_call))?;
        writer.compact_if_due(sample)
    })?;
    let mut table = Table::new(format!(
        "One thread submits saves of 1 × 256 B to {groups} of a store's groups, {per_call} a call, \
         and waits after {BURST}, which the latencies are of. raft-engine has them batched by hand, \
         64 a flush"
    ));
    table.timings(RATE, &samples);
    table.check(RATE, Higher(3.0, TUNED));
    if (groups, per_call) == (GROUPS, 1) {
        table.headline("Non-blocking saves, 64 groups", RATE);
    }
    Ok(table)
}

/// Everybody flushes once a call here, so the device is the limit.
fn batch(bench: &Bench) -> Result<Table> {
    let scratch = bench.scratch()?;
    let mut writers =
        bench.writers(&scratch, &[OURS, DEVICE, TUNED, ENGINE], GROUPS, Shape::SMALL)?;
    let mut table = Table::new(
        "One thread saves 1 × 256 B for each of 64 groups in one batch, and waits for it",
    );
    table.timings(RATE, &bench.turns(25).take(&mut writers, Writer::step)?);
    table.check(RATE, Higher(1.0 / 1.10, DEVICE));
    table.check(RATE, Higher(1.0, TUNED));
    Ok(table)
}

fn threads(bench: &Bench) -> Result<Table> {
    let scratch = bench.scratch()?;
    let mut teams = players(NAMES, |name| {
        let store = bench.aged(&scratch, name, GROUPS)?;
        let writer = |group| Writer::new(store.clone(), group..group + 1, Shape::SMALL);
        Ok((0..GROUPS).map(|group| writer(group).compacting(GROUPS)).collect::<Vec<_>>())
    })?;
    let Turns { rounds, slice } = bench.turns(100);
    let samples = Turns::single_steps(2 * rounds)
        .take(&mut teams, |writers, sample| all_at_once(writers, slice, sample))?;
    let mut table = Table::new("64 threads with a group each, blocking saves of 1 × 256 B");
    table.timings(RATE, &samples);
    table.check(RATE, Higher(2.0, TUNED));
    table.headline("64 threads, a group each", RATE);
    Ok(table)
}

fn all_at_once(writers: &mut [Writer], length: Duration, total: &mut Sample) -> Result<()> {
    let started = Instant::now();
    let write = |writer: &mut Writer| {
        let mut sample = Sample::default();
        while started.elapsed() < length {
            writer.step(&mut sample)?;
        }
        anyhow::Ok(sample)
    };
    let samples = thread::scope(|scope| {
        let threads: Vec<_> = writers.iter_mut().map(|each| scope.spawn(|| write(each))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Result<Vec<_>>>()
    })?;
    total.busy += started.elapsed();
    for sample in samples {
        total.work += sample.work;
        total.latencies.extend(sample.latencies);
    }
    Ok(())
}
