use super::*;
use crate::protocol::{Arrival, Series};

const STEPS_IN_A_ROUND: u64 = 20;

/// Runs `rounds` of a job whose step is `work` in milliseconds, given the rank and the step, then a
/// collective in pairs, and then two in the world. Each request reaches odd ranks `delay_ms` late.
fn run(
    size: u32,
    rounds: u64,
    delay_ms: f64,
    mut work: impl FnMut(u32, u64) -> f64,
) -> (Vec<u32>, Vec<Straggler>) {
    let (mut lateness, mut marked, mut warned) = (Lateness::default(), Vec::new(), Vec::new());
    for round in 0..rounds {
        let delay = |rank: u32| f64::from(rank % 2) * delay_ms;
        let group = |first, size| GroupId { first, size, ..GroupId::default() };
        let empty = |rank| Placed {
            timeline: Timeline {
                rank,
                groups: vec![group(0, size), GroupId { name: "1".into(), ..group(rank & !1, 2) }],
                arrivals: Vec::new(),
            },
            delay_us: delay(rank) * 1000.0,
        };
        let mut answers: Vec<_> = (0..size).map(empty).collect();
        let mut now = -1e6;
        for step in round * STEPS_IN_A_ROUND..(round + 1) * STEPS_IN_A_ROUND {
            let done: Vec<_> = (0..size).map(|rank| now + work(rank, step)).collect();
            now = done.iter().copied().fold(now, f64::max) + 2.0;
            for (rank, answer) in (0..size).zip(&mut answers) {
                let (own, other) = (done[rank as usize], done[rank as usize ^ 1]);
                let entries =
                    [(1, step, own), (0, 2 * step, own.max(other) + 1.0), (0, 2 * step + 1, now)];
                answer.timeline.arrivals.extend(entries.map(|(group, number, at)| {
                    let age_us = ((delay(rank) - at) * 1000.0) as i64;
                    Some(Arrival { series: Series { group, is_nccl: false }, number, age_us })
                }));
            }
        }
        warned.extend(lateness.add(&answers));
        marked.extend(lateness.slow());
    }
    marked.dedup();
    (marked, warned)
}

#[test]
fn a_rank_twice_as_slow_gets_one_warning_and_its_partner_none() {
    for size in [2, 4, 16] {
        let (marked, warned) = run(size, 12, 0.0, |rank, _| if rank == 1 { 200.0 } else { 100.0 });
        assert_eq!(marked, [1]);
        assert!(matches!(warned[..], [Straggler { rank: 1, factor: 1.9..2.1 }]), "{warned:?}");
    }
}

#[test]
fn a_short_slow_spell_is_marked_but_gets_no_warning() {
    let work = |rank, step| if rank == 2 && step < 2 * STEPS_IN_A_ROUND { 300.0 } else { 100.0 };
    assert_eq!(run(4, 12, 0.0, work), (vec![2], Vec::new()));
}

#[test]
fn a_delay_in_the_network_makes_no_rank_slow() {
    assert_eq!(run(4, 12, 80.0, |_, _| 100.0), (Vec::new(), Vec::new()));
}

#[test]
fn uneven_steps_and_long_checkpoints_make_no_rank_slow() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (size, every) = (2 * random.u32(1..5), random.u64(5..50));
        let work = |rank, step| {
            let checkpoint = if rank == 0 && step % every == 0 { 10_000.0 } else { 0.0 };
            20.0 + 160.0 * random.f64() + checkpoint
        };
        assert_eq!(run(size, 20, 0.0, work).1, [], "seed {seed}");
    }
}
