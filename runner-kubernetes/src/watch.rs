//! Waiting for new pods to run, and saying why they do not.

use std::collections::{BTreeMap, HashSet};
use std::process::Stdio;
use std::time::Duration;

use launch_runner_core::Error;
use launch_runner_core::acquire::{HostUpdate, Updates};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::mpsc;
use tokio::time::sleep;

use crate::kubectl::{self, AS_LINES, Kubectl};
use crate::manifest::{self, JOB_LABEL};
use crate::pod::{self, State};

/// A pod that starts within this time needs no explanation. The time between looks at the cluster's
/// events then doubles, up to the longest.
const FIRST_EXPLANATION: Duration = Duration::from_secs(3);
const LONGEST_INTERVAL: Duration = Duration::from_secs(30);
/// How long after a watch has ended the next one starts.
const WATCH_PAUSE: Duration = Duration::from_secs(1);
const NO_POD: &str = "the Job has no pod yet: see `kubectl describe jobs`";

/// The hosts of one job that are not running yet.
pub(crate) struct Waiting<'a> {
    kubectl: &'a Kubectl,
    id: &'a str,
    /// The pods that the new ones replace.
    old_pods: HashSet<String>,
    hosts: BTreeMap<usize, Progress>,
    updates: &'a Updates<'a>,
}

struct Progress {
    pod: Option<String>,
    state: State,
}

impl<'a> Waiting<'a> {
    pub fn new(
        kubectl: &'a Kubectl,
        id: &'a str,
        numbers: impl IntoIterator<Item = usize>,
        old_pods: HashSet<String>,
        updates: &'a Updates<'a>,
    ) -> Self {
        let start =
            |number| (number, Progress { pod: None, state: State::Starting(NO_POD.into()) });
        Self { kubectl, id, old_pods, hosts: numbers.into_iter().map(start).collect(), updates }
    }

    /// Returns once every host has been reported as ready or as failed.
    pub async fn finish(mut self) -> Result<(), Error> {
        let (sender, mut events) = mpsc::unbounded_channel();
        let mut watching = std::pin::pin!(watch(self.kubectl, self.id, sender));
        let mut interval = FIRST_EXPLANATION;
        let mut looking = Box::pin(warnings_after(self.kubectl, interval));
        while !self.hosts.is_empty() {
            tokio::select! {
                biased;
                Some(event) = events.recv() => self.on_event(&event),
                error = &mut watching => return Err(error),
                warnings = &mut looking => {
                    self.explain(&warnings);
                    interval = LONGEST_INTERVAL.min(2 * interval);
                    looking = Box::pin(warnings_after(self.kubectl, interval));
                }
            }
        }
        Ok(())
    }

    fn on_event(&mut self, event: &Value) {
        let (pod, name) = (&event["object"], pod::name(&event["object"]));
        let Some(number) = pod::number(pod).filter(|_| !self.old_pods.contains(name)) else {
            return;
        };
        let Some(progress) = self.hosts.get_mut(&number) else { return };
        let state = pod::state(pod);
        let was =
            std::mem::replace(progress, Progress { pod: Some(name.into()), state: state.clone() });
        match state {
            State::Running => {
                let (name, address) = (name.to_owned(), pod::address(pod));
                self.conclude(number, HostUpdate::Ready { name, address });
            }
            State::Unusable(error) => self.conclude(number, HostUpdate::Failed { error }),
            State::Unschedulable(reason) if was.state != state => {
                (self.updates)(number, HostUpdate::Queued { reason });
            }
            _ => {}
        }
    }

    /// A pod that is refused, or that lacks a volume, shows that in events alone.
    fn explain(&mut self, warnings: &[Value]) {
        let mut failed = Vec::new();
        for (&number, progress) in &self.hosts {
            if !matches!(progress.state, State::Starting(_)) {
                continue;
            }
            let subject = progress.pod.clone().unwrap_or_else(|| manifest::name(self.id, number));
            let own = warnings.iter().filter(|it| {
                it["involvedObject"]["name"] == *subject && it["reason"] != "FailedScheduling"
            });
            let last = own.max_by_key(|it| pod::text(&it["lastTimestamp"]));
            // An earlier Job of this name has left its own warnings, which say that its pod failed.
            let last = last.filter(|it| progress.pod.is_some() || it["reason"] == "FailedCreate");
            match last.map_or_else(|| progress.state.clone(), pod::state_after) {
                State::Starting(reason) => (self.updates)(number, HostUpdate::Queued { reason }),
                State::Unusable(error) => failed.push((number, error)),
                _ => {}
            }
        }
        for (number, error) in failed {
            self.conclude(number, HostUpdate::Failed { error });
        }
    }

    fn conclude(&mut self, number: usize, update: HostUpdate) {
        self.hosts.remove(&number);
        (self.updates)(number, update);
    }
}

async fn warnings_after(kubectl: &Kubectl, delay: Duration) -> Vec<Value> {
    sleep(delay).await;
    // The right to list events is optional. Without it, the reasons are only less exact.
    kubectl.list(&["events", "--field-selector=type=Warning"]).await.unwrap_or_default()
}

/// Sends every change to the pods of the job `id`, and returns only if that cannot be done.
///
/// A wait in a queue can outlast a watch, which the server ends after some time, and the caller's
/// network. So a watch is begun again unless it was refused.
async fn watch(kubectl: &Kubectl, id: &str, events: mpsc::UnboundedSender<Value>) -> Error {
    loop {
        match watch_once(kubectl, id, &events).await {
            Err(error) if error.message.contains("(Forbidden)") => return error,
            _ => sleep(WATCH_PAUSE).await,
        }
    }
}

async fn watch_once(
    kubectl: &Kubectl,
    id: &str,
    events: &mpsc::UnboundedSender<Value>,
) -> Result<String, Error> {
    let selector = format!("--selector={JOB_LABEL}={id}");
    let words = ["get", "pods", &selector, "--watch", "--output-watch-events", AS_LINES];
    let mut command = kubectl.command(&words).to_tokio();
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let run = async {
        let mut child = command.spawn()?;
        let stdout = child.stdout.take().ok_or(std::io::ErrorKind::BrokenPipe)?;
        let mut lines = BufReader::new(stdout).lines();
        let forward = async {
            while let Ok(Some(line)) = lines.next_line().await {
                if let Ok(event) = kubectl::parse(&line) {
                    events.send(event).ok();
                }
            }
        };
        tokio::join!(forward, child.wait_with_output()).1
    };
    kubectl::stdout_of(run.await)
}
