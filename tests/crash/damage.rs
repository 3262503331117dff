//! One spot of a cleanly closed store is damaged. It must read back whole, or say that it cannot.

use std::path::PathBuf;

use raft_disk::Error;
use raft_disk::testing::SimFileSystem;

use crate::workload::world::{DIR, root_cause};
use crate::workload::{self, Dice, Plan};
use crate::{for_seeds, setting};

const SECTOR: usize = 512;
const PHYSICAL: usize = raft_disk::fs::SECTOR;
const TRIALS_PER_STORE: u64 = 150;

/// Damages some file where it holds anything, and returns its path and what was done.
fn damage(sim: &SimFileSystem, dice: &mut Dice) -> (PathBuf, String) {
    let mut files = sim.files();
    files.retain(|path| path.starts_with(DIR));
    let path = files.swap_remove(dice.within(0..=files.len() as u64 - 1) as usize);
    let bytes = sim.read(&path).unwrap();
    let sectors = (0..).step_by(SECTOR).zip(bytes.chunks(SECTOR));
    let used: Vec<_> = sectors.filter(|(_, sector)| sector.iter().any(|&byte| byte != 0)).collect();
    let (start, sector) = dice.pick(&used);
    // Headers stand at the start of a sector, and deserve more than their share.
    let reach = dice.pick(&[64, SECTOR]).min(sector.len());
    let offset = start + dice.within(0..=reach as u64 - 1);
    let (kind, done) = match dice.within(0..=5) {
        0 => ("sector zeroed", sim.overwrite(&path, start, &vec![0; sector.len()])),
        1 => ("file cut", sim.set_len(&path, dice.pick(&[start, offset]))),
        2 => ("4 KiB unreadable", sim.make_unreadable(&path, offset)),
        3 => {
            let start = start as usize / PHYSICAL * PHYSICAL;
            let garbage = dice.noise(PHYSICAL.min(bytes.len() - start));
            ("4 KiB spoiled", sim.overwrite(&path, start as u64, &garbage))
        }
        _ => {
            let flipped = bytes[offset as usize] ^ 1 << dice.within(0..=7);
            ("bit flipped", sim.overwrite(&path, offset, &[flipped]))
        }
    };
    done.unwrap();
    let deed = format!("{kind} near {offset} of {path:?}");
    (path, deed)
}

#[test]
fn damage_to_one_spot_is_never_a_silent_loss() {
    let (mut whole, mut refused) = (0, 0);
    for_seeds(|seed| {
        let mut world = workload::run(Dice::seeded(seed), Plan::CALM);
        assert!(world.close());
        for trial in 0..TRIALS_PER_STORE {
            let mut damaged = world.continued_on(world.sim.fork(trial), 0);
            let (path, deed) = damage(&damaged.sim, &mut damaged.dice);
            damaged.diary.push(deed);
            // Anything but the model's state is a panic in here.
            match damaged.try_open().as_ref().map_err(root_cause) {
                Ok(()) => whole += 1,
                Err(Error::Damaged(damage)) => {
                    assert_eq!(damage.path, path, "{damage}");
                    assert!(!path.to_string_lossy().contains("state"), "not healed: {damage}");
                    refused += 1;
                }
                Err(error) => panic!("not reported as damage: {error}"),
            }
        }
        whole + refused < setting("DAMAGE_TRIALS", 4500)
    });
    println!("{} trials: {whole} read back whole, {refused} refused", whole + refused);
    assert!(whole > 0 && refused > 0);
}
