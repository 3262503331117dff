//! A seeded simulation of a disk that loses power. This file has the test's controls.

mod content;
mod cut;
mod directory;
mod disk;
mod errno;
mod fault;
mod file;
mod image;
mod machine;
mod names;
mod process;
mod tamper;
#[cfg(test)]
mod tests;

use std::io;
use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;

pub use cut::CutStyle;
pub use fault::{Failure, Fault, Op};
pub use machine::SimStats;
pub use process::SimProcess;

use disk::Disk;
use machine::{Hook, SharedMachine};

/// A page of the cache, and a physical sector of the device.
const PAGE: usize = crate::fs::SECTOR;
/// The smallest sector that a device may pretend to have.
const LEAST_SECTOR: usize = 512;

/// A disk in memory that can lose power, fail and fill up, as a seed decides.
///
/// This is the test's side of the disk, and clones control the same one. The code under test gets
/// [`process`](Self::process). The same seed and the same calls in the same order always give the
/// same result.
///
/// Here a way to replace a file is shown to survive a power cut at any of its steps:
///
/// ```
/// use std::{io, path::Path};
/// use raft_disk::fs::{FileSystem, Mode};
/// use raft_disk::testing::SimFileSystem;
///
/// fn replace(fs: &dyn FileSystem, bytes: &[u8]) -> io::Result<()> {
///     let dir = fs.open_dir(Path::new("/"))?;
///     dir.create("vote.new", None)?;
///     dir.open("vote.new", Mode::WriteDurable)?.write_at(bytes, 0)?;
///     dir.rename("vote.new", &*dir, "vote")?;
///     dir.sync()
/// }
///
/// let disk = SimFileSystem::new(0);
/// disk.set_direct_io(false); // so that buffers need no alignment
/// disk.put("/vote", b"old")?;
///
/// for seed in 0..100 {
///     for step in 0.. {
///         let sim = disk.fork(seed);
///         sim.crash_at(step);
///         let acknowledged = replace(&sim.process(), b"new").is_ok();
///         sim.power_cut();
///
///         let vote = sim.read("/vote")?;
///         assert!(vote == b"new" || (vote == b"old" && !acknowledged), "seed {seed}, step {step}");
///         if acknowledged {
///             break;
///         }
///     }
/// }
/// # io::Result::Ok(())
/// ```
///
/// # What a power cut does
///
/// | not yet synced | afterwards |
/// |---|---|
/// | a sector | its durable content, any version written since, or a mix of their bytes |
/// | the 4 KiB around that sector | the same, or all of them zeros, garbage or unreadable |
/// | a length | the old, a new one, or any between |
/// | what an extension added | as a sector, with zeros or garbage for its durable content |
/// | a creation, rename or removal | done or undone, whole; if done, so are the earlier changes to the same names |
/// | a new directory | there, or gone with all that is in it |
///
/// Syncing a file does nothing for its name, and syncing a directory nothing for its files' data.
/// A rename across directories is durable once either is synced. A write in `Mode::WriteDurable` is
/// two operations: the write, then a sync of just its sectors and the file's length.
///
/// # What is not simulated
///
/// There are no symbolic links, owners or holes: a file takes its length in whole sectors. Relative
/// paths start at `/`.
#[derive(Clone, Debug)]
pub struct SimFileSystem {
    machine: SharedMachine,
}

/// Processes, crashes and faults.
impl SimFileSystem {
    /// A disk with only `/` on it, no limits, 512-byte sectors, and direct I/O and `allocate`
    /// granted.
    pub fn new(seed: u64) -> Self {
        Self { machine: SharedMachine::new(Disk::new(), seed) }
    }

    /// An independent copy of the disk, its cache and its settings, as [`kill`](Self::kill) would
    /// leave them. It has no hook and counts from zero. No file's data is copied.
    ///
    /// Forking from a [hook](Self::set_hook) visits every crash point of a workload in one run.
    pub fn fork(&self, seed: u64) -> Self {
        let machine = self.machine.lock();
        let mut disk = machine.disk.clone();
        disk.close_all();
        // A fork that is given its parent's seed must not repeat the salts that the parent drew.
        let seed = Rng::with_seed(seed).u64(..) ^ machine.rng.get_seed();
        Self { machine: SharedMachine::new(disk, seed) }
    }

    /// The file system of the current process. Ask again after a [`kill`](Self::kill) or a
    /// [`power_cut`](Self::power_cut).
    pub fn process(&self) -> SimProcess {
        SimProcess::current(&self.machine)
    }

    /// Ends the current process and starts the next. Its handles die, its locks are released, and
    /// crashes and faults that were waiting are forgotten. What it did not sync stays in the cache,
    /// where a later power cut can still lose it.
    pub fn kill(&self) {
        self.machine.lock().kill();
    }

    /// Does what [`kill`](Self::kill) does, and loses the cache in a style that the seed picks.
    pub fn power_cut(&self) -> CutStyle {
        let style = CutStyle::pick(&mut self.machine.lock().rng);
        self.power_cut_with(style);
        style
    }

    /// Cuts the power in the given style.
    pub fn power_cut_with(&self, style: CutStyle) {
        let mut machine = self.machine.lock();
        machine.kill();
        let rng = machine.rng.fork();
        machine.disk.power_cut(style, rng);
    }

    /// Makes the process die in operation `n`, counted from zero as [`SimStats::operations`]
    /// counts, or in its next one if that is past. A write may get part of the way, and any other
    /// operation has no effect.
    ///
    /// The process stays dead until the test calls [`kill`](Self::kill) or
    /// [`power_cut`](Self::power_cut).
    pub fn crash_at(&self, n: u64) {
        self.machine.lock().crash_at = Some(n);
    }

    /// Like [`crash_at`](Self::crash_at), but lets `n` more operations complete from now.
    pub fn crash_after(&self, n: u64) {
        let mut machine = self.machine.lock();
        machine.crash_at = Some(machine.stats.operations.saturating_add(n));
    }

    /// Whether the current process has reached its crash.
    pub fn has_crashed(&self) -> bool {
        self.machine.lock().crashed
    }

    /// Makes one call of the current process fail. Several faults can wait at once.
    pub fn inject(&self, fault: Fault) {
        self.machine.lock().faults.push(fault);
    }

    /// How many injected faults have not struck yet.
    pub fn pending_faults(&self) -> usize {
        self.machine.lock().faults.len()
    }

    /// Forgets the faults that have not struck yet.
    pub fn clear_faults(&self) {
        self.machine.lock().faults.clear();
    }

    /// Runs `hook` before each call of a living process, on the caller's thread, with the call's
    /// kind and path (for a rename, the old one). It may block, and may use the simulator.
    ///
    /// A hook that holds a clone of the simulator keeps it in memory until
    /// [`clear_hook`](Self::clear_hook).
    pub fn set_hook(&self, hook: impl Fn(Op, &Path) + Send + Sync + 'static) {
        self.swap_hook(Some(Arc::new(hook)));
    }

    /// Removes the hook.
    pub fn clear_hook(&self) {
        self.swap_hook(None);
    }

    /// The old hook is dropped outside the mutex, because it may own handles.
    fn swap_hook(&self, hook: Option<Hook>) -> Option<Hook> {
        std::mem::replace(&mut self.machine.lock().hook, hook)
    }
}

/// Settings and counts.
impl SimFileSystem {
    /// Limits the bytes that files take, or lifts the limit. However low it is, overwriting works.
    /// A write that does not fit writes what does, then fails with `ENOSPC`.
    pub fn set_capacity(&self, bytes: Option<u64>) {
        self.machine.lock().disk.capacity = bytes;
    }

    /// Limits the number of files and directories, or lifts the limit.
    pub fn set_inode_limit(&self, inodes: Option<usize>) {
        self.machine.lock().disk.inode_limit = inodes;
    }

    /// Sets the unit that is written, lost or torn: a power of two from 512 to 4096. As if the
    /// files had been copied to another disk, their data becomes durable.
    pub fn set_sector_size(&self, bytes: usize) -> io::Result<()> {
        if !bytes.is_power_of_two() || !(LEAST_SECTOR..=PAGE).contains(&bytes) {
            let message =
                format!("a sector is a power of two from {LEAST_SECTOR} to {PAGE}, not {bytes}");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let mut machine = self.machine.lock();
        let rng = machine.rng.fork();
        machine.disk.set_sector(bytes, rng);
        Ok(())
    }

    /// Grants or refuses direct I/O to files opened from now on, in every mode but `Mode::Read`.
    ///
    /// Direct calls fail with `InvalidInput` unless offset, length and buffer address are multiples
    /// of the sector, and they do not see what [`Failure::SyncKeepsPagesClean`] left in the cache.
    pub fn set_direct_io(&self, granted: bool) {
        self.machine.lock().disk.grants_direct_io = granted;
    }

    /// Grants `File::allocate`, or refuses it as `Unsupported`.
    pub fn set_allocate(&self, granted: bool) {
        self.machine.lock().disk.grants_allocate = granted;
    }

    /// Says whether a power cut may spoil the whole 4 KiB around a sector that is being written. At
    /// first it may.
    pub fn set_spoiling(&self, spoils: bool) {
        self.machine.lock().disk.spoils_sectors = spoils;
    }

    /// Makes renames and links from one directory to another fail, as they do between devices.
    pub fn separate_directories(&self) {
        self.machine.lock().disk.separates_directories = true;
    }

    /// Limits the files that the current process may have open, or lifts the limit. At the limit,
    /// a call that needs a descriptor fails with `EMFILE`.
    pub fn set_descriptor_limit(&self, files: Option<usize>) {
        self.machine.lock().descriptor_limit = files;
    }

    /// Grants or refuses new threads to the current process.
    pub fn set_threads(&self, granted: bool) {
        self.machine.lock().refuses_threads = !granted;
    }

    /// The bytes that files take. A removed file counts until its last handle closes.
    pub fn used_bytes(&self) -> u64 {
        self.machine.lock().disk.used_bytes()
    }

    /// The files and directories other than `/`, counted in the same way.
    pub fn used_inodes(&self) -> usize {
        self.machine.lock().disk.used_inodes()
    }

    /// The counts so far.
    pub fn stats(&self) -> SimStats {
        self.machine.lock().stats
    }
}
