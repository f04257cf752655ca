//! The hosts of a backend that creates them.
//!
//! The machine may give up a launch and begin another while a host is still being created. So the
//! calls to the runner belong to the job, and each launch only waits for their results.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use launch_runner_core::acquire::{self, HostUpdate};
use launch_runner_core::{Error, Job, Runner};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::model::HostId;

pub struct Acquisition {
    hosts: Arc<Hosts>,
    /// The calls that are under way. `None` before the first.
    calls: Mutex<Option<JoinSet<()>>>,
}

struct Hosts {
    runner: Arc<dyn Runner>,
    job: Job,
    states: Vec<watch::Sender<State>>,
}

#[derive(Default)]
struct State {
    /// The name under which it was last ready.
    name: Option<String>,
    /// Counts the calls that have been about it, so that one which ends late changes nothing.
    call: u32,
    stage: Stage,
    /// The updates that no launch has passed on yet.
    unread: Vec<HostUpdate>,
}

#[derive(Default)]
enum Stage {
    #[default]
    Pending,
    Done(Result<(), Error>),
    /// A launch has had the result, so the next one needs a new call.
    Used,
}

impl Acquisition {
    pub fn new(runner: Arc<dyn Runner>, job: Job) -> Arc<Self> {
        let states = (0..job.host_count()).map(|_| watch::Sender::default()).collect();
        Arc::new(Self { hosts: Arc::new(Hosts { runner, job, states }), calls: Mutex::default() })
    }

    pub fn name(&self, host: HostId) -> Option<String> {
        self.hosts.states[host.0].borrow().name.clone()
    }

    /// Waits until `host` can run a command, and passes its updates to `report`. The first call
    /// creates all the hosts. A later call for the same host has the runner replace it.
    pub async fn provide(&self, host: HostId, report: impl Fn(HostUpdate)) -> Result<(), Error> {
        self.call_runner(host.0);
        let state = &self.hosts.states[host.0];
        let mut changes = state.subscribe();
        loop {
            let (mut updates, mut result) = (Vec::new(), None);
            state.send_if_modified(|state| {
                updates = std::mem::take(&mut state.unread);
                if let Stage::Done(done) = &state.stage {
                    result = Some(done.clone());
                    state.stage = Stage::Used;
                }
                false
            });
            updates.into_iter().for_each(&report);
            if let Some(result) = result {
                return result;
            }
            // This cannot fail, since `state` is the sender.
            changes.changed().await.ok();
        }
    }

    /// Ends the calls that are under way.
    pub async fn cancel(&self) {
        let calls = self.calls().replace(JoinSet::new());
        if let Some(mut calls) = calls {
            calls.shutdown().await;
        }
    }

    fn call_runner(&self, number: usize) {
        let hosts = Arc::clone(&self.hosts);
        let mut calls = self.calls();
        let Some(calls) = calls.as_mut() else {
            calls.insert(JoinSet::new()).spawn(async move {
                let updates = |number, update| hosts.update(number, 0, update);
                let result = hosts.runner.acquire(&hosts.job, &updates).await;
                hosts.fail_unreported(0..hosts.states.len(), 0, result);
            });
            return;
        };
        while calls.try_join_next().is_some() {}
        let mut next = None;
        hosts.states[number].send_if_modified(|state| {
            if matches!(state.stage, Stage::Used) {
                state.stage = Stage::Pending;
                state.call += 1;
                next = Some((state.call, state.name.clone()));
            }
            false
        });
        let Some((call, previous)) = next else { return };
        calls.spawn(async move {
            let updates = |_, update| hosts.update(number, call, update);
            let result =
                hosts.runner.replace(&hosts.job, number, previous.as_deref(), &updates).await;
            hosts.fail_unreported(number..number + 1, call, result);
        });
    }

    fn calls(&self) -> MutexGuard<'_, Option<JoinSet<()>>> {
        self.calls.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Hosts {
    fn update(&self, number: usize, call: u32, update: HostUpdate) {
        // The number may come from a plug-in.
        let Some(state) = self.states.get(number) else { return };
        state.send_if_modified(|state| {
            if state.call != call || !matches!(state.stage, Stage::Pending) {
                return false;
            }
            tracing::debug!(number, ?update, "the backend has reported on a host");
            match &update {
                HostUpdate::Ready { name, .. } => {
                    state.name = Some(name.clone());
                    state.stage = Stage::Done(Ok(()));
                }
                HostUpdate::Failed { error } => state.stage = Stage::Done(Err(error.clone())),
                _ => {}
            }
            state.unread.push(update);
            true
        });
    }

    /// Ends the wait for those of `numbers` on which a call has not reported.
    fn fail_unreported(&self, numbers: Range<usize>, call: u32, result: Result<(), Error>) {
        let error = result.err().unwrap_or_else(|| acquire::unreported(&*self.runner));
        for number in numbers {
            self.update(number, call, HostUpdate::Failed { error: error.clone() });
        }
    }
}
