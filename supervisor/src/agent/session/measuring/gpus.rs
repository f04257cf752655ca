//! What the ranks use of the GPUs. The gatherer knows the vendors, and is asked about [`DEVICE_USE`].

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use launch_runner_core::env::Environment;
use launch_runner_core::facts::{DEVICE_USE, FactRequest, HostFacts};

use crate::agent::prepare::Gatherer;
use crate::os::OrLog;

/// The driver is asked no more often than this, since each question starts programs.
const QUERY_INTERVAL: Duration = Duration::from_secs(10);
/// How long after a question its answer is waited for. A later one serves the next request.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(350);
const OLDEST_ANSWER: Duration = Duration::from_secs(120);

/// One process on one GPU.
#[derive(Clone, Debug)]
pub struct GpuUse {
    pid: i32,
    gpu: String,
    /// That of the whole GPU.
    percent: Option<f64>,
    bytes: Option<u64>,
}

#[derive(Clone, Default)]
pub struct GpuQuery(Arc<(Mutex<State>, Condvar)>);

#[derive(Default)]
struct State {
    asked_at: Option<Instant>,
    is_asking: bool,
    answer: Option<(Instant, Vec<GpuUse>)>,
}

impl GpuQuery {
    /// Says whether a question is due. If so, the caller is to [`ask`](Self::ask) it.
    pub fn claim(&self, now: Instant) -> bool {
        let mut state = self.lock();
        let is_due = !state.is_asking && state.asked_at.is_none_or(|at| now - at >= QUERY_INTERVAL);
        if is_due {
            (state.asked_at, state.is_asking) = (Some(now), true);
        }
        is_due
    }

    /// Waits for as long as the driver does.
    pub fn ask(&self, gather: Gatherer, env: &Environment) {
        let (mut request, mut facts) = (FactRequest::default(), HostFacts::default());
        request.topics.push(DEVICE_USE.to_owned());
        gather(&request, env, &mut facts).or_log("ask what uses the devices");
        let note = facts.notes.remove(DEVICE_USE).unwrap_or_default();
        let mut state = self.lock();
        state.answer = Some((Instant::now(), note.lines().filter_map(parse).collect()));
        state.is_asking = false;
        self.0.1.notify_all();
    }

    /// The last answer, after a short wait for one that is on its way.
    pub fn latest(&self) -> Vec<GpuUse> {
        let state = self.lock();
        let wait = state.asked_at.map(|at| ANSWER_TIMEOUT.saturating_sub(at.elapsed()));
        let waited =
            self.0.1.wait_timeout_while(state, wait.unwrap_or_default(), |it| it.is_asking);
        let answer = waited.unwrap_or_else(PoisonError::into_inner).0.answer.clone();
        answer.filter(|(at, _)| at.elapsed() < OLDEST_ANSWER).map(|it| it.1).unwrap_or_default()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The mean use of the GPUs that these processes have opened, and the memory that they hold there.
pub fn use_of(pids: &[i32], all: &[GpuUse]) -> (Option<f64>, Option<u64>) {
    let own = all.iter().filter(|it| pids.contains(&it.pid));
    let gpus: BTreeMap<_, _> = own.clone().filter_map(|it| Some((&it.gpu, it.percent?))).collect();
    let mean = (!gpus.is_empty()).then(|| gpus.values().sum::<f64>() / gpus.len() as f64);
    (mean, own.filter_map(|it| it.bytes).reduce(u64::saturating_add))
}

fn parse(line: &str) -> Option<GpuUse> {
    let mut cells = line.split(',');
    Some(GpuUse {
        pid: cells.next()?.parse().ok()?,
        gpu: cells.next()?.to_owned(),
        percent: cells.next()?.parse::<u8>().ok().map(f64::from),
        bytes: cells.next()?.parse().ok(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_counts_once_for_a_rank_and_what_is_not_known_stays_unknown() {
        let note = "1,a,90,5\n2,a,90,6\n2,b,30,7\n3,c,,\njunk";
        let all: Vec<_> = note.lines().filter_map(parse).collect();
        assert_eq!(use_of(&[1, 2], &all), (Some(60.0), Some(18)));
        assert_eq!(use_of(&[3], &all), (None, None));
    }
}
