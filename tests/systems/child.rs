//! A second process, which writes to a store until it is stopped and reports all that it does.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{self, ChildStdout, Command, Stdio};
use std::{env, thread};

use raft::Storage;
use raft_disk::{DiskStorage, Result};

use crate::Io;
use crate::kit::*;
use crate::ledger::{Event, Save, state_at};

/// Sets the reports apart from what the test harness prints.
const MARK: &str = "@";
/// The child may open no more files than this.
const DESCRIPTORS: u32 = 64;

pub struct Child {
    process: process::Child,
    output: BufReader<ChildStdout>,
}

impl Child {
    /// Runs this binary again, as [`write_until_stopped`].
    pub fn spawn(dir: &Path, io: Io, seed: u64) -> Self {
        let mut process = Command::new("sh")
            .args(["-c", &format!("ulimit -n {DESCRIPTORS} && exec \"$@\""), "sh"])
            .arg(env::current_exe().unwrap())
            .args(["--exact", "child::write_until_stopped", "--ignored", "--nocapture"])
            .env("CHILD_DIR", dir)
            .envs([("CHILD_IO", format!("{io:?}")), ("CHILD_SEED", seed.to_string())])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        Child { output: BufReader::new(process.stdout.take().unwrap()), process }
    }

    /// Sends SIGKILL, and waits until the process is gone. Its last reports can still be read.
    pub fn kill(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

impl Iterator for Child {
    type Item = (u64, Event);

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let mut line = String::new();
            self.output.read_line(&mut line).unwrap();
            if let Some((_, report)) = line.strip_suffix('\n')?.split_once(MARK) {
                let (group, event) = report.split_once(' ').unwrap();
                return Some((group.parse().unwrap(), Event::parse(event)));
            }
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}

fn report(group: u64, event: Event) {
    // In one write, so that a kill cannot cut it. With the parent gone there is nothing to do.
    if io::stdout().write_all(format!("{MARK}{group} {event}\n").as_bytes()).is_err() {
        process::exit(1);
    }
}

#[test]
#[ignore = "not a test: the other tests run it as their child process"]
fn write_until_stopped() {
    let Some(dir) = env::var_os("CHILD_DIR") else { return };
    let is_named = |io: &Io| env::var("CHILD_IO").unwrap() == format!("{io:?}");
    let options = Io::BOTH.into_iter().find(is_named).unwrap().options();
    let mut rng = fastrand::Rng::with_seed(env::var("CHILD_SEED").unwrap().parse().unwrap());
    let store = options.open_store(&dir).unwrap();
    let pulse = Path::new(&dir).join("pulse");
    let pulse = &File::options().read(true).append(true).create(true).open(pulse).unwrap();
    thread::scope(|scope| {
        for id in store.groups() {
            let (storage, rng) = (store.group(id).unwrap(), rng.fork());
            scope.spawn(move || {
                let error = write(id, &storage, pulse, rng).unwrap_err();
                report(id, Event::Failed(format!("{error:?}")));
            });
        }
    });
}

/// Appends, overwrites, votes, takes snapshots and compacts, until a call fails.
fn write(id: u64, storage: &DiskStorage, pulse: &File, mut rng: fastrand::Rng) -> Result<()> {
    // A process outlives a shutdown of its file system, as it would no power cut, and ext4 may then
    // report success for a sync that it gave up. A read that still works shows that it was in time.
    let acknowledge = |event| pulse.read_at(&mut [0], 0).map(|_| report(id, event));
    let state = try_view(storage)?.hard_state;
    let (mut term, mut commit, mut last) = (state.term + 1, state.commit, storage.last_index()?);
    loop {
        let mut first = last + 1;
        if rng.u8(..15) == 0 {
            (term, first) = (term + 1, rng.u64(commit + 1..=last + 1));
        }
        last = first + rng.u64(..6);
        commit = rng.u64(commit..=last);
        let save = Save { first, last, term, commit };
        report(id, Event::Saving(save));
        if rng.u8(..3) == 0 {
            storage.submit_save(&save.entries(id), Some(&save.hard_state()))?;
            continue;
        }
        storage.save(&save.entries(id), Some(&save.hard_state()))?;
        acknowledge(Event::Durable)?;
        if rng.u8(..25) == 0 {
            write_snapshot(storage, commit, &state_at(commit))?;
            acknowledge(Event::Snapshot(commit))?;
            let first = commit.saturating_sub(rng.u64(..10));
            storage.compact(first)?;
            acknowledge(Event::Compacted(first))?;
        }
    }
}
