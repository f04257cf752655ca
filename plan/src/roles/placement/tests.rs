use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::roles::Size;

fn role(size: Size) -> Role {
    Role { name: "r".into(), location: "f:1".into(), size, ..Role::default() }
}

fn sized(hosts: Option<u32>, ranks: Option<u32>) -> Size {
    Size { hosts, ranks, ..Size::default() }
}

/// Each replica in the order of the file, as `HOST:SLOTS*RANKS`.
fn placed(sizes: &[Size], slots: &[u32]) -> Result<Vec<String>, String> {
    let roles: Vec<_> = sizes.iter().cloned().map(role).collect();
    let placement = Placement::new(&roles, slots).map_err(|error| error.message)?;
    let share = |it: &Share| format!("{}:{:?}*{}", it.host, it.slots, it.ranks);
    let replica = |it: &Placed| it.shares.iter().map(share).collect::<Vec<_>>().join(" ");
    Ok((0..roles.len()).flat_map(|role| placement.replicas_of(role)).map(replica).collect())
}

#[test]
fn roles_take_the_first_free_slots_and_the_last_takes_the_rest() {
    let sizes = [sized(Some(1), Some(3)), sized(Some(1), Some(2)), sized(None, None)];
    assert_eq!(
        placed(&sizes, &[4, 4, 1]).unwrap(),
        ["0:0..3*3", "1:0..2*2", "0:3..4*1 1:2..4*2 2:0..1*1"]
    );
}

#[test]
fn one_process_can_take_many_slots() {
    let server = Size { slots: SlotsTaken::Exactly(4), ..sized(Some(1), Some(1)) };
    let worker = Size { slots: SlotsTaken::All, ..sized(None, Some(1)) };
    assert_eq!(placed(&[server, worker], &[8, 8]).unwrap(), ["0:0..4*1", "0:4..8*1 1:0..8*1"]);
}

#[test]
fn replicas_with_no_size_share_what_is_left_evenly() {
    let replicas = |count| [Size { replicas: Some(count), ..Size::default() }];
    assert_eq!(placed(&replicas(2), &[2; 4]).unwrap(), ["0:0..2*2 1:0..2*2", "2:0..2*2 3:0..2*2"]);
    assert_eq!(placed(&replicas(3), &[4; 2]).unwrap(), ["0:0..2*2", "0:2..4*2", "1:0..2*2"]);
}

#[test]
fn a_role_beside_another_has_its_hosts_or_those_of_the_same_replica() {
    let trainer = Size { replicas: Some(3), ..sized(Some(1), Some(2)) };
    let beside = |replicas, hosts| Size { beside: Some(1), replicas, ..sized(hosts, None) };
    let first =
        |size, count| placed(&[size, trainer.clone()], &[4, 4]).map(|it| it[..count].to_vec());
    assert_eq!(first(beside(None, None), 1).unwrap(), ["0:0..4*1 1:0..2*1"]);
    assert_eq!(first(beside(Some(3), None), 3).unwrap(), ["0:0..2*1", "0:2..4*1", "1:0..2*1"]);
    assert_eq!(
        first(beside(None, Some(3)), 1).unwrap_err(),
        "f:1: role r needs 3 hosts beside r, which has 2"
    );
}

#[test]
fn a_role_that_does_not_fit_says_what_it_lacks() {
    let error = placed(&[sized(Some(1), Some(1)), sized(Some(2), Some(2))], &[2, 2]);
    assert_eq!(
        error.unwrap_err(),
        "f:1: role r needs 2 hosts with 2 free slots, and only 1 is left"
    );
}

fn any_role() -> impl Strategy<Value = Role> {
    let count = || prop::option::of(1..4u32);
    let slots = prop_oneof![3 => Just(SlotsTaken::OneForEachRank), 1 => Just(SlotsTaken::All), 1 => (1..4u32).prop_map(SlotsTaken::Exactly)];
    (count(), count(), count(), slots, prop::collection::vec(0..4usize, 0..2)).prop_map(
        |(replicas, hosts, ranks, slots, after)| Role {
            after,
            ..role(Size { replicas, hosts, ranks, slots, beside: None })
        },
    )
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Config::default() })]

    #[test]
    fn no_slot_is_taken_twice_and_every_role_comes_after_those_it_waits_for(
        mut roles in prop::collection::vec(any_role(), 1..4),
        slots in prop::collection::vec(1..9u32, 1..12),
    ) {
        let count = roles.len();
        roles.iter_mut().for_each(|role| role.after.retain(|other| *other < count));
        if let Err(cycle) = depths(&roles) {
            prop_assert!(cycle.len() > 1 && cycle.first() == cycle.last());
            prop_assert!(cycle.windows(2).all(|pair| roles[pair[0]].after.contains(&pair[1])));
            return Ok(());
        }
        let Ok(placement) = Placement::new(&roles, &slots) else { return Ok(()) };
        let (mut taken, mut ranks) = (std::collections::HashSet::new(), 0);
        for (stage, replica) in placement.replicas.iter().enumerate() {
            let role = &roles[replica.role];
            prop_assert_eq!(replica.first_rank, ranks);
            prop_assert!(role.after.iter().all(|&other| placement.stages[other].end <= stage));
            prop_assert!(role.size.hosts.is_none_or(|hosts| hosts as usize == replica.shares.len()));
            for (index, share) in replica.shares.iter().enumerate() {
                prop_assert!(share.ranks > 0 && share.slots.end <= slots[share.host]);
                prop_assert!(share.slots.clone().all(|slot| taken.insert((share.host, slot))));
                prop_assert!(placement.by_host[share.host].contains(&(stage, index)));
                ranks += share.ranks;
            }
        }
    }
}
