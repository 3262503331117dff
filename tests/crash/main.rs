//! The evidence that nothing acknowledged is lost, on the simulated disk.
//!
//! `CRASH_STATES=1000000 cargo test --test crash -- --nocapture every_operation` is the long run.
//! `MODEL_RUNS` and `DAMAGE_TRIALS` lengthen the other tests. `CRASH_SEED` sets the first seed,
//! which replays a failure.

mod damage;
mod rare;
mod workload;

use std::panic::{catch_unwind, resume_unwind};

use workload::{Dice, Plan, Tally};

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect("a number"))
}

/// Runs `trial` on one seed after another until it returns false, and names a seed that fails.
fn for_seeds(mut trial: impl FnMut(u64) -> bool) {
    for seed in setting("CRASH_SEED", 0).. {
        match catch_unwind(std::panic::AssertUnwindSafe(|| trial(seed))) {
            Ok(true) => {}
            Ok(false) => return,
            Err(panic) => {
                eprintln!("replay this with CRASH_SEED={seed}");
                resume_unwind(panic);
            }
        }
    }
}

/// A replay may be of one seed, which need not reach every kind of operation.
fn is_replay() -> bool {
    setting("CRASH_SEED", 0) > 0
}

fn assert_reached_everything(tally: Tally) {
    println!("{tally:?}");
    let Tally { bytes_moved, installs, resumes, fetches, .. } = tally;
    assert!(
        is_replay() || [bytes_moved, installs, resumes, fetches].iter().all(|&count| count > 0)
    );
}

#[test]
fn all_operations_and_reopenings_agree_with_the_model() {
    let (mut tally, mut runs) = (Tally::default(), 0);
    for_seeds(|seed| {
        tally += workload::run(Dice::seeded(seed), Plan { steps: 400, ..Plan::CALM }).tally;
        runs += 1;
        runs < setting("MODEL_RUNS", 60)
    });
    assert_reached_everything(tally);
}

#[test]
fn a_crash_at_every_operation_loses_nothing() {
    let mut tally = Tally::default();
    for_seeds(|seed| {
        let plan = if seed % 3 == 0 { Plan::CRASHES } else { Plan::FAULTS };
        tally += workload::run(Dice::seeded(seed), plan).tally;
        tally.crash_states < setting("CRASH_STATES", 15_000)
    });
    println!("checked {} crash states", tally.crash_states);
    assert_reached_everything(tally);
    assert!(is_replay() || (tally.faults > 0 && tally.unreadable > 0));
}

/// Without forks a run is cheap, so these reach rarer sequences of faults and recoveries.
#[test]
fn work_goes_on_through_faults_and_crashes() {
    let (mut tally, mut runs) = (Tally::default(), 0);
    for_seeds(|seed| {
        let plan = Plan { steps: 400, depth: 0, ..Plan::FAULTS };
        tally += workload::run(Dice::seeded(seed), plan).tally;
        runs += 1;
        runs < setting("MODEL_RUNS", 60)
    });
    assert_reached_everything(tally);
}

#[test]
fn any_bytes_make_a_workload() {
    for_seeds(|seed| {
        workload::run_bytes(&Dice::seeded(seed).bytes(seed % 20 * 200));
        seed % 20 < 19
    });
}
