//! The job and the faults that a seed stands for.

use std::time::Duration;

use fastrand::Rng;

pub const HOST_TIMEOUT: Duration = Duration::from_secs(6);
/// No fault comes before the first attempt has started, since a failed start is not tried again.
const FIRST_FAULT: Duration = Duration::from_secs(2);
const MAX_FAULTS: usize = 5;

/// What starts the agents. Each stands for the backends that behave as it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    /// A command for each host.
    Ssh,
    /// One command, whose hosts do not depend on one another.
    Pdsh,
    /// One command, which fails if a node is down, and kills every task when a node reboots.
    Slurm,
    /// One command with an agent for each rank, which ends all agents when one has exited.
    Mpi,
    /// A platform starts an instance on each host, and again after a reboot.
    Joined,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    RankCrashes,
    /// Nothing gets through in these directions for a time. It arrives afterwards, as with TCP.
    Outage {
        to_head: bool,
        to_host: bool,
        length: Duration,
    },
    Delay {
        by: Duration,
        length: Duration,
    },
    /// These ends see their connections reset. Any other end sees nothing more.
    Reset {
        at_head: bool,
        at_host: bool,
    },
    WorkerStalls(Duration),
    Kill {
        worker: bool,
        guardian: bool,
    },
    /// The host loses power, and may be back after this long.
    Crash(Option<Duration>),
    /// The backend's command is killed. In a joined job, the host's instance stalls for this long.
    LauncherFails(Duration),
    HeadStalls(Duration),
    HeadCutOff(Duration),
}

#[derive(Clone, Copy, Debug)]
pub struct Injection {
    pub at: Duration,
    pub host: usize,
    pub fault: Fault,
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub backend: Backend,
    pub min_hosts: usize,
    pub max_hosts: usize,
    /// With the spare, if there is one.
    pub hosts: usize,
    pub has_node_ranks: bool,
    /// It may be shorter or longer than the lease.
    pub grace: Duration,
    pub faults: Vec<Injection>,
    /// When the user asks for a restart, and of which instance of a joined job.
    pub requests: Vec<(Duration, usize)>,
    /// Without restarts, a fault may end the job, and the lease of a fixed size is not strict.
    pub has_restarts: bool,
    /// In a job of replicas that restart alone, how many hosts each has.
    pub replica_hosts: Option<usize>,
}

pub fn up_to(seconds: f64, rng: &mut Rng) -> Duration {
    Duration::from_millis((rng.f64() * seconds * 1000.0) as u64)
}

impl Fault {
    pub fn length(self) -> Duration {
        match self {
            Self::Outage { length, .. }
            | Self::WorkerStalls(length)
            | Self::Crash(Some(length))
            | Self::LauncherFails(length)
            | Self::HeadStalls(length)
            | Self::HeadCutOff(length) => length,
            Self::Delay { by, length } => by + length,
            _ => Duration::ZERO,
        }
    }

    fn random(rng: &mut Rng) -> Self {
        // Faults that end just before or after a lease does are the hardest, so they are frequent.
        let length = match rng.bool() {
            true => HOST_TIMEOUT + up_to(4.0, rng),
            false => up_to(16.0, rng),
        };
        let (one, other) = [(true, true), (true, false), (false, true)][rng.usize(..3)];
        match rng.u8(..17) {
            0 | 1 => Self::RankCrashes,
            2..=4 => Self::Outage { to_head: one, to_host: other, length },
            5 => Self::Delay { by: up_to(7.0, rng), length },
            6 | 7 => Self::Reset { at_head: one, at_host: other },
            8 => Self::WorkerStalls(length),
            9..=11 => Self::Kill { worker: one, guardian: other },
            12 | 13 => Self::Crash((rng.u8(..3) > 0).then_some(length)),
            14 => Self::LauncherFails(length),
            15 => Self::HeadStalls(length),
            _ => Self::HeadCutOff(length),
        }
    }
}

impl Scenario {
    /// A job that can always go on if it has restarts: every fault passes, or leaves enough hosts.
    pub fn random(rng: &mut Rng) -> Self {
        use Backend::{Joined, Mpi, Pdsh, Slurm, Ssh};
        let backend = [Ssh, Pdsh, Slurm, Mpi, Joined][rng.usize(..5)];
        let min_hosts = rng.usize(1..=3);
        let max_hosts = min_hosts + usize::from(rng.u8(..3) == 0);
        let hosts = max_hosts + usize::from(rng.bool());
        let has_node_ranks = backend == Joined && hosts == min_hosts && rng.bool();
        let (mut faults, mut at, mut dead) = (Vec::new(), FIRST_FAULT, 0);
        for _ in 0..rng.usize(1..=MAX_FAULTS) {
            at += up_to([0.2, 3.0, 10.0][rng.usize(..3)], rng);
            let (host, fault) = (rng.usize(..hosts), Fault::random(rng));
            let fault = match fault {
                // The head of a joined job runs on its first host, and no job outlives its head.
                Fault::Crash(_) if backend == Joined && host == 0 => Fault::RankCrashes,
                Fault::Crash(None) if hosts - dead == min_hosts => Fault::Crash(Some(HOST_TIMEOUT)),
                // A reboot takes longer than a few heartbeats.
                Fault::Crash(Some(length)) if has_node_ranks => {
                    Fault::Crash(Some(length.max(HOST_TIMEOUT)))
                }
                other => other,
            };
            dead += usize::from(fault == Fault::Crash(None));
            faults.push(Injection { at, host, fault });
        }
        let grace = Duration::from_secs([1, 4, 12][rng.usize(..3)]);
        // A request is hardest to carry out just before a fault, or just after one.
        let request = |it: &Injection| {
            let at = (it.at + up_to(3.0, rng) - FIRST_FAULT).max(FIRST_FAULT);
            (rng.u8(..4) == 0).then_some((at, rng.usize(..hosts)))
        };
        let requests: Vec<_> = faults.iter().filter_map(request).collect();
        let has_restarts = requests.is_empty() || rng.u8(..3) > 0;
        Self {
            backend,
            min_hosts,
            max_hosts,
            hosts,
            has_node_ranks,
            grace,
            faults,
            requests,
            has_restarts,
            replica_hosts: None,
        }
    }

    /// The same, for a job of replicas. Those are never one MPI world.
    pub fn random_with_replicas(rng: &mut Rng) -> Self {
        let this = Self::random(rng);
        let backend = if this.backend == Backend::Mpi { Backend::Ssh } else { this.backend };
        Self { backend, replica_hosts: Some(rng.usize(1..=2)), ..this }
    }

    /// When the ranks have done their work. Until then they run on, whatever happens around them.
    pub fn work_ends(&self) -> Duration {
        let last = self.faults.iter().map(|it| it.at).max().unwrap_or_default();
        last + 2 * HOST_TIMEOUT
    }
}
