//! The simulated hosts and their processes, and what each fault does to them.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::ready;
use std::time::Duration;

use fastrand::Rng;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use super::backend::Launch;
use super::network::{Connection, Path, TO_HEAD, TO_HOST};
use super::scenario::{Backend, Fault, Scenario, up_to};

const BOOT_TIME: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Shared(Arc<Mutex<Cluster>>);

pub struct Cluster {
    pub scenario: Scenario,
    pub rng: Rng,
    pub began: Instant,
    pub hosts: Vec<Host>,
    pub agents: Vec<Processes>,
    pub connections: Vec<Connection>,
    pub launches: Vec<Launch>,
    pub head_stalled_until: Instant,
    /// When the first rank of each attempt started.
    pub attempt_starts: BTreeMap<u32, Duration>,
    /// By attempt and stage, the latest restart of each replica that a rank has started in.
    replica_restarts: BTreeMap<(u32, u32), u32>,
    pub overlaps: Vec<Overlap>,
    /// All that has happened, for a person to read and for comparing two runs.
    pub trace: Vec<String>,
}

pub struct Host {
    pub path: Path,
    /// When it has power again. `None` if it never has.
    pub up_at: Option<Instant>,
    pub boots: u64,
    /// The speed of its clock, and that clock's reading when the simulation began.
    pub clock: (f64, Duration),
    /// Its ranks use the whole grace period.
    pub is_slow_to_stop: bool,
    pub instance_stalled_until: Instant,
}

/// The processes of one agent. Its place in [`Cluster::agents`] is its mark.
pub struct Processes {
    pub host: usize,
    pub launch: usize,
    pub connection: usize,
    pub has_worker: bool,
    pub has_guardian: bool,
    pub stalled_until: Instant,
    /// The attempt whose ranks are alive.
    pub ranks: Option<u32>,
    /// Their stage, and how often that had restarted alone when they started.
    pub replica: (u32, u32),
    pub has_rank_crashed: bool,
    /// Tells the agent's task that one of these has changed.
    pub changed: Arc<Notify>,
}

/// A process was alive when a rank of a later attempt, or of a later start of its replica, had started.
#[derive(Debug)]
pub struct Overlap {
    pub attempt: u32,
    pub host: usize,
    /// Both of its agent's processes were dead or stalled, so nothing there enforced the lease.
    pub was_unguarded: bool,
}

impl Shared {
    pub fn new(scenario: Scenario, mut rng: Rng) -> Self {
        let now = Instant::now();
        let host = |_| Host {
            path: Path { blocked_until: [now; 2], delay: Duration::ZERO, delayed_until: now },
            up_at: Some(now),
            boots: 0,
            clock: ([0.991, 1.0, 1.01][rng.usize(..3)], up_to(1000.0, &mut rng)),
            is_slow_to_stop: rng.u8(..3) == 0,
            instance_stalled_until: now,
        };
        Self(Arc::new(Mutex::new(Cluster {
            hosts: (0..scenario.hosts).map(host).collect(),
            scenario,
            rng,
            began: now,
            agents: Vec::new(),
            connections: Vec::new(),
            launches: Vec::new(),
            head_stalled_until: now,
            attempt_starts: BTreeMap::new(),
            replica_restarts: BTreeMap::new(),
            overlaps: Vec::new(),
            trace: Vec::new(),
        })))
    }

    pub fn lock(&self) -> MutexGuard<'_, Cluster> {
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    /// Runs `process`, but never while the time that `stalled_until` gives is still to come.
    pub async fn stalling<T>(
        self,
        stalled_until: impl Fn(&Cluster) -> Instant,
        process: impl Future<Output = T>,
    ) -> T {
        let (mut process, mut timer) = (pin!(process), pin!(sleep_until(Instant::now())));
        std::future::poll_fn(|context| {
            let until = stalled_until(&self.lock());
            if Instant::now() < until {
                timer.as_mut().reset(until);
                ready!(timer.as_mut().poll(context));
            }
            process.as_mut().poll(context)
        })
        .await
    }
}

impl Host {
    pub fn is_up(&self) -> bool {
        self.up_at.is_some_and(|at| at <= Instant::now())
    }

    /// A booting host takes logins before it can run the job.
    pub fn is_booting(&self) -> bool {
        self.boots > 0 && self.up_at.is_some_and(|at| Instant::now() < at + BOOT_TIME)
    }

    pub fn is_reachable(&self) -> bool {
        self.is_up() && self.path.blocked_until.iter().all(|&until| until <= Instant::now())
    }
}

impl Processes {
    pub fn kill_all(&mut self) {
        (self.has_worker, self.has_guardian, self.ranks) = (false, false, None);
        self.changed.notify_one();
    }
}

impl Cluster {
    pub fn note(&mut self, what: impl Display) {
        self.trace.push(format!("{:?} {what}", self.began.elapsed()));
    }

    pub fn start_ranks(&mut self, agent: usize, attempt: u32, (stage, restarts): (u32, u32)) {
        let host = self.agents[agent].host;
        self.note(format!(
            "attempt {attempt}, stage {stage}, restart {restarts} starts on n{host}"
        ));
        self.agents[agent].replica = (stage, restarts);
        let known = self.replica_restarts.entry((attempt, stage)).or_default();
        *known = restarts.max(*known);
        self.attempt_starts.entry(attempt).or_insert(self.began.elapsed());
        self.agents[agent].ranks = Some(attempt);
        let latest = self.attempt_starts.keys().last().copied().unwrap_or(attempt);
        for it in &self.agents {
            let is_replaced =
                |attempt| it.replica.1 < self.replica_restarts[&(attempt, it.replica.0)];
            if let Some(attempt) = it.ranks.filter(|&old| old < latest || is_replaced(old)) {
                let was_unguarded =
                    !it.has_guardian && (!it.has_worker || Instant::now() <= it.stalled_until);
                self.overlaps.push(Overlap { attempt, host: it.host, was_unguarded });
            }
        }
    }

    pub fn inject(&mut self, host: usize, fault: Fault) {
        self.note(format_args!("n{host}: {fault:?}"));
        let (now, backend) = (Instant::now(), self.scenario.backend);
        let until = now + fault.length();
        let extend = |time: &mut Instant| *time = until.max(*time);
        let agent = self.agents.iter_mut().rfind(|it| it.host == host && it.has_worker);
        let connections = self.connections.iter_mut().filter(|it| it.host == host);
        match (fault, agent) {
            (Fault::Outage { to_head, to_host, .. }, _) => {
                let blocked =
                    self.hosts[host].path.blocked_until.iter_mut().zip([to_head, to_host]);
                blocked.filter(|(_, is_hit)| *is_hit).for_each(|(time, _)| extend(time));
            }
            (Fault::Delay { by, length }, _) => {
                (self.hosts[host].path.delay, self.hosts[host].path.delayed_until) =
                    (by, now + length);
            }
            (Fault::Reset { at_head, at_host }, _) => {
                for connection in connections.filter(|it| !it.is_local) {
                    let ends = [(TO_HEAD, at_head), (TO_HOST, at_host)];
                    ends.iter().filter(|end| end.1).for_each(|end| connection.reset(end.0));
                }
            }
            (Fault::Crash(length), _) => {
                connections.for_each(Connection::break_silently);
                self.agents.iter_mut().filter(|it| it.host == host).for_each(Processes::kill_all);
                let it = &mut self.hosts[host];
                it.up_at = it.up_at.zip(length).map(|(at, _)| at.max(until));
                it.boots += 1;
            }
            (Fault::LauncherFails(_), _) if backend == Backend::Joined && host > 0 => {
                extend(&mut self.hosts[host].instance_stalled_until);
            }
            (Fault::LauncherFails(_), _) if backend != Backend::Joined => self.kill_launcher(host),
            (Fault::HeadStalls(_) | Fault::LauncherFails(_), _) => {
                extend(&mut self.head_stalled_until)
            }
            (Fault::HeadCutOff(_), _) => {
                self.hosts.iter_mut().flat_map(|it| &mut it.path.blocked_until).for_each(extend);
            }
            (_, None) => {}
            (_, Some(agent)) => {
                match fault {
                    Fault::WorkerStalls(_) => extend(&mut agent.stalled_until),
                    // Slurm kills all that is left of a task, and the guardian is the task.
                    Fault::Kill { guardian: true, .. } if backend == Backend::Slurm => {
                        agent.kill_all()
                    }
                    Fault::Kill { worker, guardian } => {
                        agent.has_worker &= !worker;
                        agent.has_guardian &= !guardian;
                    }
                    _ => agent.has_rank_crashed = agent.ranks.is_some(),
                }
                agent.changed.notify_one();
            }
        }
    }
}
