//! Groups ranks that are alike, with the odd ones first.
//!
//! Measurements never agree exactly, so each rank is compared with the median of its role. Ranks
//! that differ from that in the same ways are alike.

use std::collections::BTreeMap;

use launch_supervisor::jobs::RankStatus;

/// Up to this many ranks each get a row, if there is room.
const FEW: usize = 8;
const MEBIBYTE: f64 = 1024.0 * 1024.0;
/// Hosts do not report at the same instant, so their steps differ by up to this many seconds' worth.
const REPORT_SKEW: f64 = 3.0;

/// A way in which a rank differs from its peers. The most telling comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Oddity {
    Failed(u8),
    Stopped,
    Slow,
    Behind,
    Quiet,
    Idle,
    Busy,
    Growing,
    Large,
    IdleGpu,
    Waiting,
    Restarted(u32),
    Finished,
}

#[derive(Debug)]
pub struct Group<'a> {
    pub ranks: Vec<&'a RankStatus>,
    /// `None` for the ranks of all the groups that there was no room for.
    pub oddities: Option<Vec<Oddity>>,
}

/// The middle one of each measurement that some ranks have.
#[derive(Default)]
pub struct Median {
    pub step: Option<f64>,
    pub rate: Option<f64>,
    pub cpu: Option<f64>,
    pub memory: Option<f64>,
    pub growth: Option<f64>,
    pub gpu: Option<f64>,
    pub gpu_memory: Option<f64>,
    pub silence: Option<f64>,
}

impl Median {
    pub fn of(ranks: &[&RankStatus]) -> Self {
        // Of two in the middle, it takes the one that a healthy rank is more likely to have.
        let middle = |is_more_healthy: bool, value: fn(&RankStatus) -> Option<f64>| {
            let mut values = Vec::from_iter(ranks.iter().filter_map(|rank| value(rank)));
            let last = values.len().checked_sub(1)?;
            let at = (last + usize::from(is_more_healthy)) / 2;
            Some(*values.select_nth_unstable_by(at, f64::total_cmp).1)
        };
        Self {
            step: middle(true, |rank| rank.step.map(|step| step as f64)),
            rate: middle(true, |rank| rank.steps_per_second),
            cpu: middle(true, |rank| rank.cpu_percent),
            memory: middle(false, |rank| rank.rss_bytes.map(|bytes| bytes as f64)),
            growth: middle(false, |rank| rank.rss_bytes_per_minute.map(|bytes| bytes as f64)),
            gpu: middle(true, |rank| rank.gpu_percent),
            gpu_memory: middle(false, |rank| rank.gpu_memory_bytes.map(|bytes| bytes as f64)),
            silence: middle(false, |rank| rank.seconds_since_output),
        }
    }
}

/// At most `rows` groups, though at least one, with every rank in exactly one of them.
pub fn fold(ranks: &[RankStatus], rows: usize) -> Vec<Group<'_>> {
    let mut roles = BTreeMap::<_, Vec<_>>::new();
    for rank in ranks.iter().filter(|rank| rank.exit_code.is_none()) {
        roles.entry(&rank.role).or_default().push(rank);
    }
    let medians = BTreeMap::from_iter(roles.iter().map(|(role, all)| (*role, Median::of(all))));
    let nothing = Median::default();
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for rank in ranks {
        let oddities = oddities(rank, medians.get(&rank.role).unwrap_or(&nothing));
        // In many programs only rank 0 prints its step.
        let key = (oddities.is_empty(), oddities, &rank.role, rank.step.is_none());
        alike.entry(key).or_default().push(rank);
    }

    let mut spare_rows = rows.saturating_sub(alike.len());
    let is_small_job = ranks.len() <= FEW.min(rows);
    let mut groups = Vec::new();
    for ((is_ordinary, oddities, ..), ranks) in alike {
        let is_few_and_odd = !is_ordinary && ranks.len() <= FEW.min(spare_rows + 1);
        let size = if is_small_job || is_few_and_odd { 1 } else { ranks.len() };
        spare_rows = spare_rows.saturating_sub(ranks.len() / size - 1);
        let group = |ranks: &[_]| Group { ranks: ranks.to_vec(), oddities: Some(oddities.clone()) };
        groups.extend(ranks.chunks(size).map(group));
    }
    if is_small_job {
        let is_ordinary = |group: &Group| group.oddities.as_ref().is_some_and(Vec::is_empty);
        groups.sort_by_key(|it| it.ranks.first().filter(|_| is_ordinary(it)).map(|it| it.rank));
    }
    if groups.len() > rows.max(1) {
        let left_over = groups.split_off(rows.saturating_sub(1));
        let mut ranks = Vec::from_iter(left_over.into_iter().flat_map(|group| group.ranks));
        ranks.sort_by_key(|rank| rank.rank);
        groups.push(Group { ranks, oddities: None });
    }
    groups
}

fn oddities(rank: &RankStatus, usual: &Median) -> Vec<Oddity> {
    let mut oddities = match rank.exit_code {
        Some(0) => vec![Oddity::Finished],
        Some(code) => vec![Oddity::Failed(code)],
        None if rank.waiting => vec![Oddity::Waiting],
        None => measured_oddities(rank, usual),
    };
    oddities
        .extend((rank.replica_restarts > 0).then_some(Oddity::Restarted(rank.replica_restarts)));
    oddities
}

fn measured_oddities(rank: &RankStatus, usual: &Median) -> Vec<Oddity> {
    let own = Median::of(&[rank]);
    let exceeds = |one: Option<f64>, other: Option<f64>, factor: f64, margin: f64| {
        one.zip(other).is_some_and(|(one, other)| one > other * factor && one > other + margin)
    };
    let step_margin = 1.0 + REPORT_SKEW * usual.rate.unwrap_or(0.0);
    let growth_margin = (own.memory.unwrap_or(0.0) / 100.0).max(8.0 * MEBIBYTE);
    let tests = [
        (rank.stopped, Oddity::Stopped),
        (rank.slow, Oddity::Slow),
        (exceeds(usual.step, own.step, 1.0, step_margin), Oddity::Behind),
        (exceeds(own.silence, usual.silence, 3.0, 10.0), Oddity::Quiet),
        (exceeds(usual.cpu, own.cpu, 2.0, 25.0), Oddity::Idle),
        (exceeds(own.cpu, usual.cpu, 2.0, 25.0), Oddity::Busy),
        (
            exceeds(own.growth, usual.growth.map(|it| it.max(0.0)), 2.0, growth_margin),
            Oddity::Growing,
        ),
        (exceeds(own.memory, usual.memory, 1.5, 64.0 * MEBIBYTE), Oddity::Large),
        (exceeds(usual.gpu, own.gpu, 2.0, 25.0), Oddity::IdleGpu),
    ];
    tests.into_iter().filter_map(|(is_so, oddity)| is_so.then_some(oddity)).collect()
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    /// Healthy ranks, eight to a host, whose measurements differ a little.
    pub fn healthy(count: u32) -> Vec<RankStatus> {
        let rank = |number: u32| {
            let (mut rank, noise) = (RankStatus::default(), number * 7 % 5);
            (rank.rank, rank.host) = (number, format!("node{}", number / 8));
            rank.step = Some(1840 + u64::from(noise));
            rank.steps_per_second = Some(2.0 + f64::from(noise) / 50.0);
            rank.cpu_percent = Some(90.0 + f64::from(noise) * 4.0);
            rank.rss_bytes = Some((6000 + u64::from(noise) * 100) << 20);
            rank.rss_bytes_per_minute = Some((i64::from(noise) - 2) << 20);
            rank.gpu_percent = Some(88.0 + f64::from(noise) * 3.0);
            rank.gpu_memory_bytes = Some(61 << 30);
            rank.seconds_since_output = Some(f64::from(noise) / 4.0);
            rank
        };
        (0..count).map(rank).collect()
    }

    /// Changes `rank` in one of ten ways, each of which makes it odd.
    pub fn spoil(rank: &mut RankStatus, way: usize) {
        match way {
            0 => rank.exit_code = Some(3),
            1 => rank.slow = true,
            2 => rank.step = Some(1700),
            3 => rank.seconds_since_output = Some(95.0),
            4 => rank.cpu_percent = Some(1.0),
            5 => rank.cpu_percent = Some(400.0),
            6 => rank.rss_bytes_per_minute = Some(200 << 20),
            7 => rank.rss_bytes = Some(20 << 30),
            8 => rank.gpu_percent = Some(0.0),
            _ => rank.exit_code = Some(0),
        }
    }

    fn summary(groups: &[Group]) -> Vec<(u32, usize, Option<Vec<Oddity>>)> {
        groups.iter().map(|it| (it.ranks[0].rank, it.ranks.len(), it.oddities.clone())).collect()
    }

    #[test]
    fn of_4096_ranks_each_odd_one_comes_first_and_the_rest_share_a_row() {
        use Oddity::*;
        let mut ranks = healthy(4096);
        assert_eq!(summary(&fold(&ranks, 12)), [(0, 4096, Some(vec![]))]);
        (0..10).for_each(|way| spoil(&mut ranks[4000 - way * 100], way));
        let all = [Failed(3), Slow, Behind, Quiet, Idle, Busy, Growing, Large, IdleGpu, Finished];
        let odd = (0..).zip(all).map(|(way, it)| (4000 - way * 100, 1, Some(vec![it])));
        let expected = Vec::from_iter(odd.chain([(0, 4086, Some(vec![]))]));
        assert_eq!(summary(&fold(&ranks, 12)), expected);
        assert_eq!(summary(&fold(&ranks, 3))[2], (0, 4094, None));
    }

    #[test]
    fn a_few_ranks_each_get_a_row_and_of_two_the_worse_is_the_odd_one() {
        let mut ranks = healthy(2);
        for way in [2, 3, 4, 7, 8] {
            spoil(&mut ranks[1], way);
        }
        let groups = summary(&fold(&ranks, 12));
        assert_eq!((groups[0].0, groups[0].2.as_ref().unwrap().len()), (1, 5));
        assert_eq!(groups[1], (0, 1, Some(vec![])));
    }

    #[test]
    fn a_role_is_compared_only_with_itself() {
        let mut ranks = healthy(20);
        for rank in &mut ranks[..2] {
            rank.role = Some("server".into());
            spoil(rank, 4);
        }
        assert_eq!(summary(&fold(&ranks, 12)), [(2, 18, Some(vec![])), (0, 2, Some(vec![]))]);
    }

    proptest! {
        #![proptest_config(Config {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default()
        })]
        #[test]
        fn every_rank_is_in_one_group_and_the_groups_fit(
            count in 1..40u32,
            faults in prop::collection::vec((0..40usize, 0..10usize), 0..30),
            rows in 0..14usize,
        ) {
            let mut ranks = healthy(count);
            faults.into_iter().for_each(|(at, way)| spoil(&mut ranks[at % count as usize], way));
            let groups = fold(&ranks, rows);
            prop_assert!(groups.len() <= rows.max(1));
            let mut seen = Vec::from_iter(groups.iter().flat_map(|it| &it.ranks).map(|it| it.rank));
            seen.sort_unstable();
            prop_assert_eq!(seen, Vec::from_iter(0..count));
            let known = groups.iter().filter_map(|group| group.oddities.as_ref());
            prop_assert!(known.map(Vec::is_empty).is_sorted());
        }
    }
}
