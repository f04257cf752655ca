use std::collections::BTreeSet;

use proptest::collection::vec;
use proptest::prelude::*;

use super::super::Backend;
use super::super::advice::ring_cables;
use super::super::design::Design;
use super::super::ring::{Search, search, search_within};
use super::{PORTS, cycle, seeded, wired};

type Hops = Vec<(usize, usize)>;

/// The distinct pairs, as far as every host has `ports` for them.
fn hops(ports: usize, pairs: impl IntoIterator<Item = (usize, usize)>) -> Hops {
    let (mut hops, mut used) = (BTreeSet::new(), [0; 64]);
    for (a, b) in pairs {
        if a != b && used[a] < ports && used[b] < ports && hops.insert((a.min(b), a.max(b))) {
            used[a] += 1;
            used[b] += 1;
        }
    }
    hops.into_iter().collect()
}

fn is_ring(order: &[usize], hosts: usize, hops: &Hops) -> bool {
    let joined = |&(a, b): &(usize, usize)| hops.contains(&(a.min(b), a.max(b)));
    let distinct: BTreeSet<_> = order.iter().collect();
    (order.len(), distinct.len()) == (hosts, hosts) && cycle(order).iter().all(joined)
}

/// Tries every walk from host 0, the lowest neighbour first.
fn by_brute_force(walk: &mut Vec<usize>, hosts: usize, hops: &Hops) -> Search {
    if is_ring(walk, hosts, hops) {
        return Search::Found(walk.clone());
    }
    let last = walk[walk.len() - 1];
    for next in 0..hosts {
        if !walk.contains(&next) && hops.contains(&(last.min(next), last.max(next))) {
            walk.push(next);
            if let found @ Search::Found(_) = by_brute_force(walk, hosts, hops) {
                return found;
            }
            walk.pop();
        }
    }
    Search::RuledOut
}

/// Two rings of `half` hosts, joined by spokes. The inner one goes in steps of two.
fn petersen(half: usize) -> Hops {
    let around = |i| [(i, (i + 1) % half), (i, half + i), (half + i, half + (i + 2) % half)];
    hops(3, (0..half).flat_map(around))
}

fn small_wiring() -> impl Strategy<Value = (usize, Hops)> {
    (2..=8_usize).prop_flat_map(|hosts| (Just(hosts), vec((0..hosts, 0..hosts), 0..hosts * 4)))
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn the_search_agrees_with_brute_force((hosts, pairs) in small_wiring()) {
        let hops = hops(PORTS, pairs);
        prop_assert_eq!(search(hosts, &hops), by_brute_force(&mut vec![0], hosts, &hops));
    }

    #[test]
    fn the_advised_cables_are_new_and_make_a_ring((hosts, mut pairs) in small_wiring()) {
        pairs.truncate(hosts * 3 / 2);
        let present = hops(PORTS, pairs);
        if search(hosts, &present) == Search::RuledOut {
            let advised = ring_cables(&wired(hosts, &present));
            prop_assert!(advised.iter().all(|cable| !present.contains(cable)));
            let with = |more: &[_]| search(hosts, &hops(64, [&present, more].concat()));
            prop_assert_ne!(with(&advised), Search::RuledOut);
            if advised.len() > 1 {
                for pair in (0..hosts).flat_map(|a| (0..a).map(move |b| (b, a))) {
                    prop_assert_eq!(with(&[pair]), Search::RuledOut);
                }
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn a_ring_hidden_among_64_macs_is_found(
        order in Just((0..64).collect::<Vec<_>>()).prop_shuffle(),
        others in vec((0..64_usize, 0..64_usize), 0..600),
        ports in 3..=PORTS,
    ) {
        let hops = hops(ports, cycle(&order).into_iter().chain(others));
        let found = search(64, &hops);
        prop_assert!(matches!(&found, Search::Found(ring) if is_ring(ring, 64, &hops)), "{found:?}");
    }

    #[test]
    fn random_wirings_of_64_macs_are_decided(
        pairs in vec((0..64_usize, 0..64_usize), 150..600),
        ports in 3..=PORTS,
    ) {
        let hops = hops(ports, pairs);
        match search(64, &hops) {
            Search::Found(ring) => prop_assert!(is_ring(&ring, 64, &hops)),
            other => prop_assert_eq!(other, Search::RuledOut),
        }
    }
}

#[test]
fn wirings_that_only_look_as_if_they_had_a_ring_are_ruled_out() {
    // These have a ring unless half their size leaves 5 when divided by 6.
    assert_eq!(search(10, &petersen(5)), Search::RuledOut);
    assert_eq!(search(34, &petersen(17)), Search::RuledOut);
    assert!(matches!(search(64, &petersen(32)), Search::Found(_)));
    // A grid of 7 by 9 has more squares of one colour than of the other.
    let steps = |at: usize| [(at, at + 9), (at, if at % 9 == 8 { at } else { at + 1 })];
    let grid = hops(PORTS, (0..63).flat_map(steps).filter(|(_, to)| *to < 63));
    assert_eq!(search_within(63, &grid, 0), Search::RuledOut);
}

#[test]
fn a_search_that_runs_out_of_work_says_so() {
    // Thirty-three hosts are joined only to the other 31, so there is no ring. A cable among
    // the 31 hides that from the quick test.
    let across = (0..33).flat_map(|a| [0, 1, 3, 7, 12].map(|step| (a, 33 + (a + step) % 31)));
    let hops = hops(PORTS, [(50, 51)].into_iter().chain(across));
    let error = Design::new(&wired(64, &hops), Some(Backend::Ring)).unwrap_err();
    assert!(error.message.contains("gave up"), "{error}");
}

#[test]
fn the_widest_ring_wins_over_the_first() {
    let doubled = [cycle(&[0, 2, 1, 3]), cycle(&[0, 2, 1, 3]), vec![(0, 1), (2, 3)]].concat();
    let design = Design::new(&wired(4, &doubled), Some(Backend::Ring)).unwrap();
    assert_eq!((design.order, design.width), (vec![0, 2, 1, 3], 2));
}

#[test]
fn a_very_long_ring_needs_no_search() {
    let order: Vec<_> = (0..20_000).collect();
    assert_eq!(search_within(order.len(), &cycle(&order), 0), Search::Found(order));
}
