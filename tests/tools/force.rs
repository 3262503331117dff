//! What forcing a membership and rejoining accept, and what they refuse.

use raft_disk::inspect::Plan;
use raft_disk::testing::SimFileSystem;
use raft_disk::{Error, Identity, Result};

use crate::fixture::*;

/// Node 1 of cluster 7. Each group has entries up to 20, compacted to a snapshot at its id.
fn store(ids: &[u64]) -> SimFileSystem {
    let sim = SimFileSystem::new(1);
    let store = options(&sim).identity(7, 1).create_store(DIR).unwrap();
    for &id in ids {
        let group = store.create_group(id).unwrap();
        group.bootstrap((vec![1, 2, 3], vec![])).unwrap();
        save(&group, 2..=20, 2, 20);
        snapshot(&group, id);
        group.compact(id + 1).unwrap();
    }
    sim
}

fn force(sim: &SimFileSystem, group: Option<u64>, identity: Option<Identity>) -> Result<Plan> {
    inspector(sim, DIR).force_membership((vec![1], vec![]), group, identity)?.apply()
}

fn lose_snapshot(sim: &SimFileSystem, index: u64) {
    spoil(sim, &state_at(index)[..50]);
    inspector(sim, DIR).repair().unwrap().apply().unwrap();
}

#[test]
fn a_group_that_lost_its_snapshot_is_emptied_and_the_others_are_forced() {
    let sim = store(&[5, 6]);
    let truth = contents(&sim, DIR).unwrap();
    lose_snapshot(&sim, 5);
    let plan = force(&sim, None, None).unwrap();
    let lost = Vec::from_iter(plan.groups.into_iter().map(|it| (it.group, it.lost)));
    assert_eq!(lost, [(5, Some(1..=20)), (6, None)]);
    let now = contents(&sim, DIR).unwrap();
    assert_eq!((now[&5].last, &now[&5].hard_state), (0, &hard_state(2, 2, 0)));
    assert_eq!((&now[&6].entries, &now[&6].voters), (&truth[&6].entries, &vec![1]));

    let store = options(&sim).open_store(DIR).unwrap();
    store.remove_group(5).unwrap();
    store.create_group(5).unwrap().bootstrap((vec![1], vec![])).unwrap();
}

#[test]
fn a_store_whose_every_group_is_lost_founds_nothing() {
    let sim = store(&[5, 6]);
    lose_snapshot(&sim, 5);
    lose_snapshot(&sim, 6);
    assert!(matches!(force(&sim, None, None), Err(Error::Invalid { what: "store", .. })));
}

#[test]
fn one_group_of_many_cannot_change_the_identity_of_all() {
    let (many, identity) = (store(&[5, 6]), Some(Identity { cluster: 8, node: 1 }));
    assert!(matches!(force(&many, Some(5), identity), Err(Error::Invalid { what: "group", .. })));
    assert_eq!(force(&many, Some(5), None).unwrap().groups.len(), 1);
    assert_eq!(force(&store(&[5]), Some(5), identity).unwrap().identity, identity);
}

#[test]
fn a_store_rejoins_under_its_own_id_only_until_it_has_received_something() {
    let sim = store(&[5]);
    let rejoin = |node| inspector(&sim, DIR).rejoin(node, None)?.apply();
    let is_refused = |node| matches!(rejoin(node), Err(Error::Invalid { what: "node id", .. }));
    rejoin(4).unwrap();
    rejoin(4).unwrap();
    assert!(is_refused(2), "it has voted for that node");

    save(&options(&sim).open_store(DIR).unwrap().group(5).unwrap(), 1..=3, 2, 0);
    assert!(is_refused(4));
    sim.remove(find(&sim, DIR, &payload(1, 2)).unwrap().0).unwrap();
    assert!(is_refused(4), "damage has emptied it");
    inspector(&sim, DIR).repair().unwrap().apply().unwrap();
    assert!(is_refused(4), "a repair has emptied it");
}
