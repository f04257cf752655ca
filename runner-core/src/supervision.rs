//! How a job is watched, stopped, restarted and shown.

use std::ffi::OsString;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use crate::role::Replica;
use crate::setters::setters;

/// The settings of a supervised job.
///
/// ```
/// # use std::time::Duration;
/// # use launch_runner_core::supervision::Supervision;
/// let settings = Supervision::default().max_restarts(3).timeout(Duration::from_secs(3600));
/// assert_eq!(settings.timeout, Some(Duration::from_secs(3600)));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Supervision {
    /// The time between SIGTERM and SIGKILL.
    pub grace: Duration,
    /// When a scheduler's signal stops the job, `grace` does not apply, and SIGKILL
    /// is left to the scheduler.
    pub leave_kill_to_scheduler: bool,
    /// How long hosts have to check in, not counting time in a queue. The default is a minute, or
    /// 15 minutes under a scheduler and for a joined job.
    pub start_timeout: Option<Duration>,
    /// How long a host, or the head, may be silent before it is given up.
    pub host_timeout: Duration,
    /// How long the whole job may write nothing.
    pub hang_timeout: Option<Duration>,
    /// Learn the limit for a hang from the gaps so far, in place of `hang_timeout`.
    pub learn_hang_timeout: bool,
    /// A regular expression. A line of output that matches is progress, and its first group, if it
    /// has one, is the step. With it, only progress keeps a job from counting as hung.
    pub progress: Option<String>,
    /// How long the job may run, over all its attempts.
    pub timeout: Option<Duration>,
    /// How many failed attempts are followed by another.
    pub max_restarts: u32,
    /// The longest wait between attempts that keep failing soon after they start. Zero is no wait.
    pub restart_backoff: Duration,
    /// Exit codes that end the job, whatever `max_restarts` says.
    pub no_restart_on: Vec<u8>,
    /// How many hosts an attempt uses. Hosts beyond the upper end are spares. The default is all.
    pub nodes: Option<RangeInclusive<u32>>,
    /// How long an elastic job that has enough hosts waits for more.
    pub last_call: Duration,
    /// The processes never call `MPI_Init`, so one agent on each host will do on any backend.
    pub without_mpi: bool,
    /// This process is inside a scheduler's job, so the scheduler may signal its ranks too.
    pub under_scheduler: bool,
    /// The scheduler started this very process, so a SIGTERM that it gets is the scheduler's.
    pub is_scheduler_task: bool,
    /// The head's addresses for agents to dial, best first. The default is all that it has.
    pub head_addresses: Vec<IpAddr>,
    /// A command that the agent is started through, such as a container runtime.
    pub wrap: Vec<OsString>,
    /// A folder to copy to each host, where the copy becomes the working directory.
    pub sync: Option<PathBuf>,
    /// Form one job with other instances that something else has started.
    pub join: Option<Join>,
    /// Let Python processes be asked for their stacks where py-spy cannot be used. A hang time-out
    /// implies it.
    pub stack_hook: bool,
    /// Plan each spare's processes ahead, so that it can import the libraries of those that are warm.
    pub warm_spares: bool,
    /// The label of each output line, with `{host}`, `{rank}`, `{local_rank}` and `{attempt}`. The
    /// default is `[{host}:{rank}] `, or nothing for a job of one process.
    pub prefix: Option<String>,
    /// The ranks whose output is shown. The default is all. In a job of roles, they count within
    /// each replica.
    pub show: Option<Vec<RangeInclusive<u32>>>,
    /// The roles or replicas whose output is shown beside `show`, each with some ranks or with all.
    pub show_roles: Vec<(Replica, Option<RangeInclusive<u32>>)>,
    /// Colour the labels.
    pub color: bool,
    /// Who gets the head's stdin.
    pub stdin: Stdin,
    /// Where each job gets a folder of logs and its report.
    pub log_dir: Option<PathBuf>,
    /// The job's program is sent with it, and its ranks give results.
    #[doc(hidden)] // For the `launch` command alone.
    pub call: Option<Call>,
}

/// A job that calls a Python function. Its files' contents are the Python module's business.
#[doc(hidden)] // For the `launch` command alone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Call {
    /// The modules that each host gets, the function and its arguments.
    pub input: PathBuf,
    /// The size of that file.
    pub input_size: u64,
    /// Where the head stores the results.
    pub results: PathBuf,
}

impl Default for Supervision {
    fn default() -> Self {
        Self {
            grace: Duration::from_secs(30),
            leave_kill_to_scheduler: false,
            start_timeout: None,
            host_timeout: Duration::from_secs(60),
            hang_timeout: None,
            learn_hang_timeout: false,
            progress: None,
            timeout: None,
            max_restarts: 0,
            restart_backoff: Duration::from_secs(60),
            no_restart_on: Vec::new(),
            nodes: None,
            last_call: Duration::from_secs(10),
            without_mpi: false,
            under_scheduler: false,
            is_scheduler_task: false,
            head_addresses: Vec::new(),
            wrap: Vec::new(),
            sync: None,
            join: None,
            stack_hook: false,
            warm_spares: false,
            prefix: None,
            show: None,
            show_roles: Vec::new(),
            color: false,
            stdin: Stdin::Auto,
            log_dir: None,
            call: None,
        }
    }
}

impl Supervision {
    /// Whether the output of a process is shown. `rank` counts within `replica`, if there is one.
    pub fn shows(&self, replica: Option<&Replica>, rank: Option<u32>) -> bool {
        let has_rank = |ranks: &RangeInclusive<u32>| rank.is_some_and(|it| ranks.contains(&it));
        let is_named = |(named, ranks): &(Replica, Option<RangeInclusive<u32>>)| {
            replica.is_some_and(|it| named.includes(it)) && ranks.as_ref().is_none_or(has_rank)
        };
        self.show.as_ref().is_none_or(|shown| shown.iter().any(has_rank))
            || self.show_roles.iter().any(is_named)
    }
}

setters!(Supervision {
    grace: Duration,
    leave_kill_to_scheduler: bool,
    start_timeout: Duration,
    host_timeout: Duration,
    hang_timeout: Duration,
    learn_hang_timeout: bool,
    progress: String,
    timeout: Duration,
    max_restarts: u32,
    restart_backoff: Duration,
    no_restart_on: Vec<u8>,
    nodes: RangeInclusive<u32>,
    last_call: Duration,
    without_mpi: bool,
    under_scheduler: bool,
    is_scheduler_task: bool,
    head_addresses: Vec<IpAddr>,
    wrap: Vec<OsString>,
    sync: PathBuf,
    join: Join,
    stack_hook: bool,
    warm_spares: bool,
    prefix: String,
    show: Vec<RangeInclusive<u32>>,
    color: bool,
    stdin: Stdin,
    log_dir: PathBuf,
});

/// Who gets the head's stdin. Every other process reads an empty one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stdin {
    /// The only rank of a job that has one, else nobody.
    #[default]
    Auto,
    /// Nobody.
    Nobody,
    /// This rank.
    Rank(u32),
    /// Every rank gets a copy.
    All,
    /// The ranks of the first host, or of this instance's in a joined job, share it as a shell's
    /// children would. Where they cannot inherit it, only the first of them gets it.
    Shared,
}

/// How instances that were started separately find each other.
#[derive(Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Join {
    /// The name or address of the head's host.
    pub host: String,
    /// The head's port.
    pub port: u16,
    /// This instance's place. Without one, the head is first and the rest follow by name.
    pub node_rank: Option<u32>,
    /// Whether this instance is the head. The default is yes for the first to start on `host`.
    pub lead: Option<bool>,
    /// The ranks use `port` too, so the head stops listening on it when they start.
    pub lend_port: bool,
    /// The job's size in ranks, for a job whose count of hosts is not known.
    pub world_size: Option<u32>,
    /// A name that all instances of one job share, so that two jobs cannot mix.
    pub name: String,
    /// This instance's role. The ranks of the instances that share one are also numbered apart.
    pub role: String,
    /// The platform starts a new instance in place of one that it stops. So in a job that can restart,
    /// SIGTERM to any instance but the head is the loss of one host, and not the job's end.
    pub replaces_instances: bool,
    /// A secret that all instances must hold.
    pub token: Option<OsString>,
}

impl std::fmt::Debug for Join {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        // The token is a secret.
        f.debug_struct("Join")
            .field("host", &self.host)
            .field("port", &self.port)
            .field("node_rank", &self.node_rank)
            .finish_non_exhaustive()
    }
}
