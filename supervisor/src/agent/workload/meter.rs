//! Sampling the CPU time and the memory of each rank with its descendants. A sample may block,
//! so none is taken on the agent's loop.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::os::{self, usage};

/// The use of the CPU is the difference of two samples that are at least this far apart, and no
/// further than the longest.
const SHORTEST_SPAN: Duration = Duration::from_millis(200);
const LONGEST_SPAN: Duration = Duration::from_secs(60);
/// Work is repeated only after this many times its cost, so that it takes 0.05 % of a core.
const REST_FACTOR: u32 = 2000;
/// A trend is that of about this long, from sizes that are noted at least so far apart.
const TREND_SPAN: Duration = Duration::from_secs(10 * 60);
const TREND_STEP: Duration = Duration::from_secs(2);
const SHORTEST_TREND: Duration = Duration::from_secs(5);
/// How long to wait for another thread's sample, which a process that is stuck may hold up.
const LOCK_TRIES: u32 = 15;
const LOCK_PAUSE: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, Default)]
pub struct Reading {
    /// The rank's own process, and its descendants.
    pub pids: Vec<i32>,
    pub cpu_percent: Option<f64>,
    pub resident_bytes: u64,
    pub bytes_per_minute: Option<i64>,
    /// Any of them is stopped, since the rank may be only a wrapper shell that waits for it.
    pub is_stopped: bool,
}

#[derive(Clone, Default)]
pub struct Meter(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    began: Option<Instant>,
    ranks: HashMap<i32, Rank>,
    /// When the last sample was taken, and each process's CPU time in it.
    sampled_at: Option<Instant>,
    cpu_times: HashMap<i32, Duration>,
    search: Pace,
    sampling: Pace,
}

#[derive(Default)]
struct Rank {
    reading: Reading,
    /// Its memory at some ages of the attempt.
    sizes: VecDeque<(Duration, u64)>,
}

/// When a piece of work may be repeated.
#[derive(Default)]
struct Pace(Option<Instant>);

impl Pace {
    fn is_due(&self) -> bool {
        self.0.is_none_or(|at| Instant::now() >= at)
    }

    /// The pace after work that began when this thread had used `cpu_time`.
    fn after(cpu_time: Duration) -> Self {
        let rest = usage::of_this_thread().saturating_sub(cpu_time) * REST_FACTOR;
        Self(Some(Instant::now() + rest.clamp(SHORTEST_SPAN, LONGEST_SPAN / 2)))
    }
}

impl Meter {
    /// The meter of an attempt that begins now.
    pub fn begin() -> Self {
        Self(Arc::new(Mutex::new(State { began: Some(Instant::now()), ..State::default() })))
    }

    /// The readings of the ranks with these ids, or none if an earlier call is still blocked.
    pub fn read(&self, ranks: &[i32]) -> HashMap<i32, Reading> {
        for _ in 0..LOCK_TRIES {
            if let Ok(mut state) = self.0.try_lock() {
                state.update(ranks);
                return state.ranks.iter().map(|(pid, it)| (*pid, it.reading.clone())).collect();
            }
            std::thread::sleep(LOCK_PAUSE);
        }
        HashMap::new()
    }

    /// A rank's memory in the last sample. It never waits.
    pub fn last_size(&self, rank: i32) -> Option<u64> {
        Some(self.0.try_lock().ok()?.ranks.get(&rank)?.reading.resident_bytes)
    }
}

impl State {
    fn update(&mut self, ranks: &[i32]) {
        self.ranks.retain(|pid, _| ranks.contains(pid));
        let has_new_rank = self.ranks.len() < ranks.len();
        if ranks.is_empty() || !has_new_rank && !self.sampling.is_due() {
            return;
        }
        if has_new_rank || self.search.is_due() {
            self.find_descendants(ranks);
        }
        if has_new_rank || self.sampled_at.is_none_or(|at| at.elapsed() > LONGEST_SPAN) {
            self.sample();
            std::thread::sleep(SHORTEST_SPAN);
        }
        self.sample();
    }

    fn find_descendants(&mut self, ranks: &[i32]) {
        let began = usage::of_this_thread();
        let mut owners: HashMap<_, _> = ranks.iter().map(|&pid| (pid, pid)).collect();
        for &pid in ranks {
            self.ranks.entry(pid).or_default().reading.pids = vec![pid];
        }
        for process in os::descendants(os::own_pid(), ranks) {
            if let Some(&owner) = owners.get(&process.parent) {
                owners.insert(process.pid, owner);
                self.ranks.entry(owner).or_default().reading.pids.push(process.pid);
            }
        }
        self.search = Pace::after(began);
    }

    fn sample(&mut self) {
        let (began, now) = (usage::of_this_thread(), Instant::now());
        let pids: Vec<_> = self.ranks.values().flat_map(|it| &it.reading.pids).copied().collect();
        let found: HashMap<_, _> = usage::of(&pids).into_iter().map(|it| (it.pid, it)).collect();
        let span = self.sampled_at.replace(now).map(|at| (now - at).as_secs_f64());
        for rank in self.ranks.values_mut() {
            let own = rank.reading.pids.iter().filter_map(|pid| found.get(pid));
            let since = |it: &usage::Usage| it.cpu_time.checked_sub(*self.cpu_times.get(&it.pid)?);
            let used: Duration = own.clone().filter_map(since).sum();
            rank.reading.is_stopped = own.clone().any(|it| it.is_stopped);
            let bytes = own.map(|it| it.resident_bytes).sum();
            rank.reading.cpu_percent = span.map(|span| 100.0 * used.as_secs_f64() / span);
            rank.note_size(bytes, now - self.began.unwrap_or(now));
        }
        self.cpu_times = found.into_values().map(|it| (it.pid, it.cpu_time)).collect();
        self.sampling = Pace::after(began);
    }
}

impl Rank {
    /// `age` is the time since the attempt began.
    fn note_size(&mut self, bytes: u64, age: Duration) {
        // Imports and loading are no leak, so the first half of a young rank's life is left out.
        // A rank that is seldom asked about keeps one size that is older than the span.
        let settled_at = TREND_SPAN.min(age / 2);
        while self.sizes.front().is_some_and(|(at, _)| *at < settled_at)
            || self.sizes.get(1).is_some_and(|(at, _)| age - *at >= TREND_SPAN)
        {
            self.sizes.pop_front();
        }
        let oldest = self.sizes.front().filter(|(at, _)| age - *at >= SHORTEST_TREND);
        self.reading.bytes_per_minute = oldest.map(|&(at, then)| {
            ((bytes as f64 - then as f64) * 60.0 / (age - at).as_secs_f64()) as i64
        });
        self.reading.resident_bytes = bytes;
        if self.sizes.back().is_none_or(|(at, _)| age - *at >= TREND_STEP) {
            self.sizes.push_back((age, bytes));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_trend_leaves_out_the_growth_of_the_start_and_keeps_few_sizes() {
        let mut rank = Rank::default();
        for second in 0..=3600 {
            rank.note_size((second.min(20) << 25) + 100 * second, Duration::from_secs(second));
            match second {
                ..10 => assert_eq!(rank.reading.bytes_per_minute, None),
                40.. => assert_eq!(rank.reading.bytes_per_minute, Some(6000)),
                _ => {}
            }
        }
        assert!(rank.sizes.len() <= 302);
        rank.note_size(0, Duration::from_secs(9000));
        assert!(rank.reading.bytes_per_minute.is_some_and(|it| it < 0));
    }
}
