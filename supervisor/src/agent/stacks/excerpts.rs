//! Choosing the small part of a rank's record that the head needs.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use launch_runner_core::escape;

use super::recorder::{Entry, RankFiles};
use crate::model::{ProcessName, text};
use crate::protocol::{Arrival, Collective, Record, Sample, Series, Timeline};

/// How many collectives of a series are sent from before the first pending one, and from it on.
const BEFORE_PENDING: usize = 6;
const FROM_PENDING: usize = 4;
const MAX_TEXT: usize = 60;
/// A sample has at most so many collectives of a rank, and of a whole job. The head looks at each.
const MAX_ARRIVALS: usize = 128;
const MAX_ARRIVALS_OF_JOB: usize = 1 << 18;
const MIN_ARRIVALS: usize = 8;
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(2);
/// A rank takes about 70 ns to write a byte of its record, and the agent about 12 ns to read it.
/// These rests for each byte keep the rank near 0.4 % of a core, and the agent near 0.15 %.
const RANK_REST: Duration = Duration::from_micros(18);
const AGENT_REST: Duration = Duration::from_micros(8);

/// A moment, by the clock that PyTorch's record uses.
pub fn now_ns() -> i64 {
    let since = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    i64::try_from(since.as_nanos()).unwrap_or(i64::MAX)
}

/// What `entries` showed at the time `now_ns`.
pub fn record(entries: &[Entry], now_ns: i64) -> Record {
    let age = |entry: &Entry| {
        Duration::from_nanos(now_ns.saturating_sub(entry.time_created_ns).try_into().unwrap_or(0))
    };
    let mut all = BTreeMap::<Series, Vec<&Entry>>::new();
    for (series, entry) in entries.iter().filter_map(|entry| Some((entry.series?, entry))) {
        let own = all.entry(series).or_default();
        // The parts of a coalesced collective share its number, and the whole comes last.
        own.pop_if(|last| last.collective_seq_id == entry.collective_seq_id);
        own.push(entry);
    }
    let mut all = Vec::from_iter(all);
    all.sort_by_key(|(_, own)| own.last().map(|entry| entry.time_created_ns));
    let mut collectives = Vec::new();
    for (series, own) in all {
        let pending = own.iter().position(|entry| entry.is_pending()).unwrap_or(own.len());
        let around = pending.saturating_sub(BEFORE_PENDING)..own.len().min(pending + FROM_PENDING);
        let last = own.last().filter(|_| around.end < own.len());
        collectives.extend(own[around].iter().chain(last).map(|entry| Collective {
            pending_for: entry.is_pending().then(|| age(entry)),
            ..describe(series, entry)
        }));
    }
    let has_other_wait = entries.iter().any(|entry| entry.series.is_none() && entry.is_pending());
    Record { collectives, has_other_wait, idle: entries.last().map(age) }
}

fn describe(series: Series, entry: &Entry) -> Collective {
    let plain = |words: &str| escape::line(&text::cut(words, MAX_TEXT));
    let name = &entry.profiling_name;
    let shapes: Vec<_> = entry.input_sizes.iter().map(|sizes| format!("{sizes:?}")).collect();
    let count = |sizes: &Vec<u64>| sizes.iter().copied().fold(1, u64::saturating_mul);
    Collective {
        series,
        number: entry.collective_seq_id,
        kind: plain(name.split_once(':').map_or(name, |(_library, kind)| kind)),
        shape: plain(&shapes.join(", ")),
        elements: entry.input_sizes.iter().map(count).fold(0, u64::saturating_add),
        dtype: plain(entry.input_dtypes.first().map_or("", String::as_str)),
        pending_for: None,
    }
}

/// When `ranks` entered their latest collectives. The request arrived at `asked`, by both clocks.
pub fn sample(
    round: u32,
    ranks: &[ProcessName],
    folder: Option<&Path>,
    asked: (Instant, i64),
) -> Sample {
    let mut sample = Sample { round, ..Sample::default() };
    let rest = |each: Duration, bytes: usize| each * u32::try_from(bytes).unwrap_or(u32::MAX);
    let mut all_bytes = 0;
    for (rank, files) in ranks.iter().filter_map(|it| Some((it.rank?, RankFiles::of(folder?, it)?)))
    {
        let trace = files.read(asked.0 + SAMPLE_TIMEOUT);
        all_bytes += trace.bytes;
        sample.rest =
            sample.rest.max(rest(RANK_REST, trace.bytes)).max(rest(AGENT_REST, all_bytes));
        let Some(entries) = trace.entries else { continue };
        let arrival = |entry: &Entry| {
            let age_us = asked.1.saturating_sub(entry.time_created_ns) / 1000;
            Some(Arrival { series: entry.series?, number: entry.collective_seq_id, age_us })
        };
        let world_size = trace.groups.iter().map(|it| it.size as usize).fold(1, usize::max);
        let count = (MAX_ARRIVALS_OF_JOB / world_size).clamp(MIN_ARRIVALS, MAX_ARRIVALS);
        let latest = &entries[entries.len().saturating_sub(count)..];
        let arrivals = latest.iter().map(arrival).collect();
        sample.ranks.push(Timeline { rank, groups: trace.groups, arrivals });
    }
    Sample { took: asked.0.elapsed(), ..sample }
}
