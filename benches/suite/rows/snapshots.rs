//! Large snapshots. Each piece of work has a process of its own, and the same file as its state.

use std::fs::{self, File};
use std::hint::black_box;
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use protobuf::Message;
use raft::Storage;
use raft::eraftpb::Snapshot;
use raft_disk::{DiskStorage, Options};

use super::{Bench, Row, beside, players, row};
use crate::contenders::{Disk, FIRST_INDEX, OURS};
use crate::load::{Payload, Shape, Writer};
use crate::process::{self, Job, MIB, Outcome, mib};
use crate::report::Target::{AtMost, Higher, Lower, Within};
use crate::report::{MEAN, P99, Table};
use crate::turns::Turns;

const COPY: &str = "file copy";
const MESSAGE: &str = "one message";
const WRITE: &str = "write";
const TRANSFER: &str = "transfer, link broken";
const RESTART: &str = "transfer, receiver restarted";
const RESTORE: &str = "restore";

const SPEED: &str = "MiB/s";
const PEAK: &str = "peak MiB";

pub const JOB: Job = Job { name: "snapshot", run };

pub fn rows() -> Vec<Row> {
    vec![
        row("snapshot/stream", stream),
        row("snapshot/message", message),
        row("snapshot/saves-meanwhile", saves_meanwhile),
    ]
}

fn stream(bench: &Bench) -> Result<Table> {
    let lines = [COPY, WRITE, TRANSFER, RESTART, RESTORE];
    let how = "beside a synced copy of a cached file. Transfers break off halfway and resume";
    let mut table = compare(bench, 4096, &lines, how)?;
    for line in &lines[1..] {
        table.check_line(line, SPEED, Higher(0.8, COPY));
        table.check_line(line, PEAK, AtMost(32.0));
    }
    Ok(table)
}

fn message(bench: &Bench) -> Result<Table> {
    let how = "streamed, and as one `Snapshot` message that is encoded, written and synced";
    let mut table = compare(bench, 1024, &[WRITE, MESSAGE], how)?;
    table.check_line(WRITE, SPEED, Higher(5.0, MESSAGE));
    table.check_line(WRITE, PEAK, Lower(50.0, MESSAGE));
    Ok(table)
}

/// The first round is in the order of `lines`, so the snapshot is there for those after `WRITE`.
fn compare(bench: &Bench, size_mib: u64, lines: &[&'static str], how: &str) -> Result<Table> {
    let (size_mib, scratch) = (bench.scaled(size_mib), bench.scratch()?);
    let dir = scratch.0.path();
    write_state(&mut File::create(dir.join("state"))?, size_mib)?;
    let samples = Turns::single_steps(2).take(&mut players(lines, Ok)?, |line, sample| {
        if *line == WRITE {
            fs::remove_dir_all(scratch.dir("leader")?)?;
        }
        fs::remove_dir_all(scratch.dir("output")?)?;
        scratch.dir("output")?;
        bench.settle()?;
        sample.add_child(size_mib, &JOB.in_child(dir, line)?);
        Ok(())
    })?;
    let mut table = Table::new(format!("A snapshot of {size_mib} MiB, {how}"));
    table.column(SPEED, &samples, |sample| sample.per_second());
    table.column(PEAK, &samples, |sample| mib(sample.peak_bytes));
    Ok(table)
}

fn write_state(out: &mut impl Write, size_mib: u64) -> io::Result<()> {
    let pieces = Payload::Random.pool().chunks_exact(MIB as usize).cycle();
    pieces.take(size_mib as usize).try_for_each(|piece| out.write_all(piece))
}

fn run(dir: &Path, line: &str) -> Result<Outcome> {
    let mut state = BufReader::with_capacity(MIB as usize, File::open(dir.join("state"))?);
    let size = state.get_ref().metadata()?.len();
    let (leader, output) = (dir.join("leader"), dir.join("output"));
    let started = Instant::now();
    let moved = match line {
        COPY => {
            let mut file = File::create(output.join("copy"))?;
            let moved = pour(&mut state, u64::MAX, |piece| file.write_all(piece))?;
            file.sync_all()?;
            moved
        }
        MESSAGE => {
            let data = fs::read(dir.join("state"))?.into();
            let snapshot = Snapshot { data, ..Snapshot::default() };
            let mut file = File::create(output.join("message"))?;
            file.write_all(&snapshot.write_to_bytes()?)?;
            file.sync_all()?;
            snapshot.data.len() as u64
        }
        WRITE => {
            let storage = DiskStorage::create(leader)?;
            storage.bootstrap((vec![1, 2], vec![]))?;
            let mut writer = storage.create_snapshot(FIRST_INDEX - 1)?;
            let moved = pour(&mut state, u64::MAX, |piece| writer.write_all(piece))?;
            writer.finish()?;
            moved
        }
        TRANSFER | RESTART => transfer(&DiskStorage::open(leader)?, &output, line == RESTART)?,
        RESTORE => {
            let storage = DiskStorage::open(leader)?;
            let mut reader = storage.open_snapshot()?.context("there is no snapshot")?;
            pour(&mut reader, u64::MAX, |piece| {
                black_box(piece);
                Ok(())
            })?
        }
        _ => bail!("no work is called {line:?}"),
    };
    ensure!(moved >= size, "{line} moved only {moved} of {size} bytes");
    Ok(Outcome { took: started.elapsed(), ..Outcome::default() })
}

/// Returns the length of the stream that arrived.
fn transfer(leader: &DiskStorage, to: &Path, restart: bool) -> Result<u64> {
    let snapshot = leader.snapshot(0, 2)?;
    let mut follower = DiskStorage::create(to)?;
    let mut outgoing = leader.send_snapshot(&snapshot)?;
    let mut incoming = follower.receive_snapshot(&snapshot)?;
    let half = outgoing.size().context("a stored snapshot has a size")? / 2;
    pour(&mut outgoing, half, |piece| incoming.write_all(piece))?;
    drop((outgoing, incoming));
    if restart {
        drop(follower);
        follower = DiskStorage::open(to)?;
    }

    let mut outgoing = leader.send_snapshot(&snapshot)?;
    let mut incoming = follower.resume_snapshot(&snapshot)?;
    ensure!(incoming.offset() + 32 * MIB > half, "the transfer lost what had arrived");
    outgoing.resume_at(incoming.offset())?;
    pour(&mut outgoing, u64::MAX, |piece| incoming.write_all(piece))?;
    let arrived = incoming.offset();
    incoming.finish()?;
    Ok(arrived)
}

/// Hands on pieces until the end, or until there have been `enough` bytes. `io::copy` would let the
/// kernel share two files' blocks in place of writing them.
fn pour(
    from: &mut impl BufRead,
    enough: u64,
    mut to: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<u64> {
    let mut moved = 0;
    while moved < enough {
        let piece = from.fill_buf()?;
        let len = piece.len();
        if len == 0 {
            break;
        }
        to(piece)?;
        from.consume(len);
        moved += len as u64;
    }
    Ok(moved)
}

fn saves_meanwhile(bench: &Bench) -> Result<Table> {
    const IDLE: &str = "idle";
    let (size_mib, scratch) = (bench.scaled(512), bench.scratch()?);
    let mut stores = players(&[OURS, IDLE], |name| {
        let disk = Disk::open(Options::new(), &scratch.dir(name)?, 1)?;
        let snapshots = (name == OURS).then(|| disk.groups[0].clone());
        let disk = Arc::new(disk);
        bench.age(disk.clone())?;
        Ok((Writer::new(disk, 0..1, Shape::SMALL).compacting(1), snapshots))
    })?;
    let samples = Turns::single_steps(4).take(&mut stores, |(writer, snapshots), sample| {
        writer.step(sample)?;
        // The snapshot is at the newest committed entry.
        let index = writer.logs[0].end - 2;
        let work = || match snapshots {
            Some(storage) => {
                let mut snapshot = storage.create_snapshot(index)?;
                write_state(&mut snapshot, size_mib)?;
                Ok(snapshot.finish()?)
            }
            None => {
                std::thread::sleep(Duration::from_millis(size_mib));
                Ok(())
            }
        };
        beside(work, || writer.step(sample))?;
        // The snapshot before is being removed, which must not slow the idle store.
        sample.aside(process::wait_until_quiet)
    })?;
    let mut table = Table::new(format!(
        "Saves of 1 × 256 B while snapshots of {size_mib} MiB are written, and with none"
    ));
    table.timings(MEAN, &samples);
    table.check(P99, Within(3.0, IDLE));
    Ok(table)
}
