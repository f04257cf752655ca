//! The table of a running job's ranks.

use std::collections::BTreeSet;

use launch_runner_core::role::Replica;
use launch_runner_core::{escape, hostlist};
use launch_supervisor::jobs::RankStatus;

use super::fold::{self, Group, Median, Oddity};
use super::table::{self, Column};
use super::units;

/// A longer list of ranks is cut, and says how many it has.
const LONGEST_LIST: usize = 14;

/// The heading, and at most `rows` more lines.
pub fn lines(ranks: &[RankStatus], rows: usize, width: usize) -> Vec<String> {
    let groups = fold::fold(ranks, rows);
    let medians = Vec::from_iter(groups.iter().map(|group| Median::of(&group.ranks)));
    let numbers = |heading, value: fn(&Median) -> Option<f64>, show: fn(f64) -> String| {
        Column::numbers(heading, medians.iter().map(|it| value(it).map(show).unwrap_or_default()))
    };
    let columns = vec![
        Column::text("RANKS", groups.iter().map(list), LONGEST_LIST),
        Column::text("ROLE", groups.iter().map(role), 6),
        Column::text("HOSTS", groups.iter().map(hosts), 8),
        numbers("STEP", |it| it.step, |step| format!("{step:.0}")),
        numbers("STEP/S", |it| it.rate, units::rate),
        numbers("CPU", |it| it.cpu, units::percent),
        numbers("MEM", |it| it.memory, units::bytes),
        numbers("MEM/MIN", |it| it.growth, units::growth),
        numbers("GPU", |it| it.gpu, units::percent),
        numbers("VRAM", |it| it.gpu_memory, units::bytes),
        numbers("QUIET", |it| it.silence, units::time),
        Column::text("NOTE", groups.iter().map(note), 8),
    ];
    table::lines(columns, width)
}

/// `0-4,6`, or `0-4,… (4090)`.
fn list(group: &Group) -> String {
    // In a job of roles they count within each replica.
    let list = units::ranges(group.ranks.iter().map(|it| it.replica_rank.unwrap_or(it.rank)));
    if list.len() <= LONGEST_LIST {
        return list;
    }
    let count = format!("… ({})", group.ranks.len());
    let room = list.get(..LONGEST_LIST.saturating_sub(count.chars().count())).unwrap_or_default();
    format!("{}{count}", room.trim_end_matches(|it| it != ','))
}

fn role(group: &Group) -> String {
    let roles = BTreeSet::from_iter(group.ranks.iter().filter_map(|rank| rank.role.as_deref()));
    let replicas = BTreeSet::from_iter(group.ranks.iter().map(|rank| rank.replica));
    let replica =
        replicas.first().copied().flatten().filter(|_| replicas.len() == 1 && roles.len() == 1);
    escape::line(&Replica::new(Vec::from_iter(roles).join(","), replica).to_string())
}

fn hosts(group: &Group) -> String {
    let mut seen = BTreeSet::new();
    let hosts = group.ranks.iter().map(|rank| &rank.host).filter(|host| seen.insert(*host));
    escape::line(&hostlist::fold(hosts))
}

fn note(group: &Group) -> String {
    let Some(oddities) = &group.oddities else { return "the rest".to_owned() };
    let word = |oddity: &Oddity| match oddity {
        Oddity::Failed(code) => format!("exit {code}"),
        Oddity::Stopped => "stopped".into(),
        Oddity::Slow => "slow".into(),
        Oddity::Behind => "behind".into(),
        Oddity::Quiet => "quiet".into(),
        Oddity::Idle => "idle".into(),
        Oddity::Busy => "busy".into(),
        Oddity::Growing => "growing".into(),
        Oddity::Large => "large".into(),
        Oddity::IdleGpu => "idle GPU".into(),
        Oddity::Waiting => match group.ranks.first().map(|rank| rank.waiting_for.join(", ")) {
            Some(roles) if !roles.is_empty() => format!("waiting for {}", escape::line(&roles)),
            _ => "waiting".into(),
        },
        Oddity::Restarted(count) => format!("restarted {count}×"),
        Oddity::Finished => "exit 0".into(),
    };
    oddities.iter().map(word).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::status::fold::tests::{healthy, spoil};

    #[test]
    fn every_column_of_4096_ranks_fits_80_columns() {
        let mut ranks = healthy(4096);
        for (rank, way) in [(17, 6), (2049, 1), (3000, 3), (3001, 3)] {
            spoil(&mut ranks[rank], way);
        }
        insta::assert_snapshot!(lines(&ranks, 10, 80).join("\n"), @"
        RANKS         HOSTS       STEP STEP/S  CPU  MEM MEM/MIN  GPU VRAM QUIET NOTE
        2049          node256     1843   2.06 102% 6.2G   +1.0M  97%  61G  0.8s slow
        3000          node375     1840   2.00  90% 5.9G   -2.0M  88%  61G 1m35s quiet
        3001          node375     1842   2.04  98% 6.1G       0  94%  61G 1m35s quiet
        17            node2       1844   2.08 106% 6.2G   +200M 100%  61G  1.0s growing
        0-16,… (4092) node[0-511] 1842   2.04  98% 6.1G       0  94%  61G  0.5s
        ");
        assert_eq!(lines(&ranks, 10, 42)[1], "2049          node256  1843   2.06 slow");
        for width in 0..130 {
            assert!(lines(&ranks, 10, width).iter().all(|line| line.chars().count() <= width));
        }
    }

    #[test]
    fn a_replica_shows_its_restarts_and_the_roles_that_it_waits_for() {
        let mut ranks = healthy(3);
        (ranks[0].waiting, ranks[0].waiting_for) = (true, vec!["server".into(), "data".into()]);
        (ranks[1].waiting, ranks[1].replica_restarts) = (true, 1);
        (ranks[2].slow, ranks[2].replica_restarts) = (true, 2);
        let notes = Vec::from_iter(fold::fold(&ranks, 10).iter().map(note));
        assert_eq!(
            notes,
            ["slow, restarted 2×", "waiting for server, data", "waiting, restarted 1×"]
        );
    }

    #[test]
    fn a_hosts_name_cannot_act_on_the_terminal() {
        let mut ranks = healthy(1);
        ranks[0].host = "a\x1b[2J\nb".into();
        assert!(!lines(&ranks, 10, 200).concat().contains(char::is_control));
    }
}
