//! Finding the ranks that keep their peers waiting at collectives.
//!
//! A rank's work for a collective runs from the moment at which the last rank entered its previous
//! one. So a rank that is late only because it had to wait for another is not slow itself.
//!
//! Each collective counts for as much as the typical rank has worked for it. So a long checkpoint
//! counts as one step, and collectives that follow one another at once count for next to nothing.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use crate::protocol::{GroupId, Timeline};

/// A rank is late if it has worked longer than the typical rank by this share, and by this many
/// microseconds.
const LATE_SHARE: f64 = 0.3;
const LATE_US: f64 = 2000.0;
/// A rank is judged each time that its collectives count for this many equal steps.
const STEPS_JUDGED: f64 = 10.0;
/// It is then slow if it was late for this share of them.
const SLOW_SHARE: f64 = 0.7;
/// How often in a row it must be slow to be marked, and to get a warning.
const TIMES_TO_MARK: u32 = 2;
const TIMES_TO_WARN: u32 = 4;

/// One rank's timeline, placed on the head's clock.
pub struct Placed {
    pub timeline: Timeline,
    /// The request reached its host at most this many microseconds after it was sent.
    pub delay_us: f64,
}

#[derive(Default)]
pub struct Lateness {
    ranks: BTreeMap<u32, Tally>,
    /// The last collective that has been counted, for each group and library.
    counted: BTreeMap<(GroupId, bool), u64>,
}

/// Sums over a rank's collectives since it was last judged.
#[derive(Default)]
struct Tally {
    typical_work: f64,
    squares: f64,
    /// The typical work for those that it was late for, and by how much it was late.
    late_for: f64,
    late_by: f64,
    times_slow: u32,
}

/// A rank that has just proved to be persistently slow.
#[derive(Debug, PartialEq)]
pub struct Straggler {
    pub rank: u32,
    /// How many times as long as its peers it takes.
    pub factor: f64,
}

/// A group, whether the library is NCCL, and a number.
type Key<'a> = (&'a GroupId, bool, u64);

/// A rank's entry into a collective. Times are in microseconds after the request was sent.
struct Entry<'a> {
    rank: u32,
    earliest: f64,
    latest: f64,
    previous: Option<Key<'a>>,
}

impl Lateness {
    /// The ranks to mark, in order.
    pub fn slow(&self) -> Vec<u32> {
        let slow = self.ranks.iter().filter(|(_, tally)| tally.times_slow >= TIMES_TO_MARK);
        slow.map(|(rank, _)| *rank).collect()
    }

    /// Counts the answers to one request.
    pub fn add(&mut self, round: &[Placed]) -> Vec<Straggler> {
        let collectives = whole_collectives(round);
        let last_entry = |all: &Vec<Entry<'_>>| all.iter().map(|it| it.earliest).reduce(f64::max);
        let released: BTreeMap<_, _> =
            collectives.iter().filter_map(|(key, all)| Some((*key, last_entry(all)?))).collect();
        for (&(group, is_nccl, number), entries) in &collectives {
            let counted = self.counted.entry((group.clone(), is_nccl)).or_default();
            let work = |it: &Entry<'_>| Some((it.earliest - released.get(&it.previous?)?).max(0.0));
            let work: Option<Vec<_>> = entries.iter().map(work).collect();
            if let Some(work) = work.filter(|_| number > *counted && entries.len() > 1) {
                *counted = number;
                self.count(entries, &work);
            }
        }
        self.ranks.iter_mut().filter_map(|(&rank, tally)| tally.judge(rank)).collect()
    }

    fn count(&mut self, entries: &[Entry<'_>], work: &[f64]) {
        let typical_work = median(work.to_vec());
        // What the network's delays leave in doubt is counted in a rank's favour.
        let typical_entry = median(entries.iter().map(|it| it.latest).collect());
        let doubt = median(entries.iter().map(|it| it.latest - it.earliest).collect());
        for (entry, work) in entries.iter().zip(work) {
            let late_by = (entry.earliest - typical_entry).min(work - typical_work - doubt);
            let tally = self.ranks.entry(entry.rank).or_default();
            tally.typical_work += typical_work;
            tally.squares += typical_work * typical_work;
            if late_by >= LATE_US.max(LATE_SHARE * typical_work) {
                tally.late_for += typical_work;
                tally.late_by += late_by;
            }
        }
    }
}

impl Tally {
    fn judge(&mut self, rank: u32) -> Option<Straggler> {
        // For parts of equal length, the square of the sum over the sum of squares is their number.
        if self.squares == 0.0 || self.typical_work.powi(2) < STEPS_JUDGED * self.squares {
            return None;
        }
        let is_slow = self.late_for >= SLOW_SHARE * self.typical_work;
        let factor = 1.0 + self.late_by / self.typical_work;
        let times_slow = if is_slow { self.times_slow.saturating_add(1) } else { 0 };
        *self = Self { times_slow, ..Self::default() };
        (times_slow == TIMES_TO_WARN).then_some(Straggler { rank, factor })
    }
}

/// The collectives that every member of their group has reported.
fn whole_collectives(round: &[Placed]) -> BTreeMap<Key<'_>, Vec<Entry<'_>>> {
    let mut collectives = BTreeMap::<Key<'_>, Vec<Entry<'_>>>::new();
    for Placed { timeline: Timeline { rank, groups, arrivals }, delay_us } in round {
        let mut previous = None;
        for arrival in arrivals {
            let key = arrival.and_then(|it| {
                Some((groups.get(it.series.group as usize)?, it.series.is_nccl, it.number))
            });
            // The parts of a coalesced collective share its number.
            if let Some((key, arrival)) = key.zip(*arrival).filter(|_| key != previous) {
                let earliest = -(arrival.age_us as f64);
                let entry = Entry { rank: *rank, earliest, latest: earliest + delay_us, previous };
                collectives.entry(key).or_default().push(entry);
            }
            previous = key;
        }
    }
    collectives.retain(|(group, ..), entries| entries.len() == group.size as usize);
    collectives
}

/// Of two, it is the lower, so that one rank of two can be slow.
fn median(mut values: Vec<f64>) -> f64 {
    let Some(last) = values.len().checked_sub(1) else { return 0.0 };
    *values.select_nth_unstable_by(last / 2, f64::total_cmp).1
}
