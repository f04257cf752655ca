//! Setting a job up, and running it.

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use launch_runner_core::acquire::{self, Release};
use launch_runner_core::facts::HostFacts;
use launch_runner_core::roster::Planner;
use launch_runner_core::supervision::Supervision;
use launch_runner_core::{Availability, Error, Host, Invocation, Job, Placement, Runner, Start};

use crate::head::{
    self, Console, Control, Inbox, JobConfig, LaunchedAgents, Subscriber, Subscribers, SyncFolder,
    WithScheduler, signals, unless_stopped,
};
use crate::jobs::{Entry, Store};
use crate::machine::{FOREVER, Machine, Pool};
use crate::model::{Event, Outcome, Report};
use crate::os::blocking::BlockingThread;
use crate::output::logs::Logs;
use crate::planner::DefaultPlanner;
use crate::transport::Acquisition;
use crate::{agent, join, transport};

/// Each host of a job in order, with what it knows about itself or why it could not say.
pub type Survey = Vec<(Host, Result<HostFacts, Error>)>;

/// One job, ready to run.
pub struct Supervisor {
    config: JobConfig,
    inbox: Inbox,
    /// The mutex is never locked. It keeps this type `Sync`.
    subscribers: Mutex<Vec<Subscriber>>,
    captures_output: bool,
    handles_signals: bool,
}

impl fmt::Debug for Supervisor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The job's arguments and variables are left out, since they may be secret.
        f.debug_struct("Supervisor")
            .field("id", &self.config.id)
            .field("runner", &self.config.runner.name())
            .field("placement", &self.config.job.placement)
            .finish_non_exhaustive()
    }
}

impl Supervisor {
    /// A job that runs the program of `job` once in each of its slots, through `runner`.
    pub fn new(runner: Arc<dyn Runner>, job: Job) -> Self {
        let config = JobConfig {
            runner,
            id: job.id.clone().unwrap_or_else(Store::new_id),
            planner: Arc::new(DefaultPlanner(job.clone())),
            job,
            settings: Supervision::default(),
            agent_program: None,
            exit_code_file: None,
            allocation: None,
            log_folder: None,
            is_survey: false,
            acquisition: None,
        };
        let subscribers = Mutex::default();
        Self {
            config,
            inbox: Inbox::new(),
            subscribers,
            captures_output: false,
            handles_signals: false,
        }
    }

    /// Lets `planner` say what each host runs. Of the job, only where and how it starts is kept.
    #[must_use]
    pub fn planner(mut self, planner: Arc<dyn Planner>) -> Self {
        self.config.planner = planner;
        self
    }

    /// Replaces the default settings.
    #[must_use]
    pub fn settings(mut self, mut settings: Supervision) -> Self {
        let Supervision {
            grace,
            host_timeout,
            last_call,
            start_timeout,
            hang_timeout,
            timeout,
            ..
        } = &mut settings;
        let optional = [start_timeout, hang_timeout, timeout].into_iter().flatten();
        for time in optional.chain([grace, host_timeout, last_call]) {
            *time = FOREVER.min(*time);
        }
        self.config.settings = settings;
        self
    }

    /// Runs the executable at `path` as the agent, in place of this process's own.
    ///
    /// That is for a test, whose `main` cannot call [`agent::serve_if_asked`]. The executable must
    /// call it, as `launch` does, and must be built with the same version of this crate.
    #[must_use]
    pub fn agent_program(mut self, path: impl Into<PathBuf>) -> Self {
        self.config.agent_program = Some(path.into());
        self
    }

    /// Calls `subscriber` with each event but [`Event::Output`], on a thread of its own.
    ///
    /// Unlike the observer of [`run`](Self::run), it never waits for the job's output to be written,
    /// and it delays nothing while it blocks. The job returns once it has handled [`Event::Ended`].
    /// If it panics, the job ends.
    #[must_use]
    pub fn subscribe(mut self, subscriber: impl FnMut(Event) + Send + 'static) -> Self {
        self.subscribers
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner)
            .push(Box::new(subscriber));
        self
    }

    /// Has the agents write the exit code to `path` if the scheduler kills the head.
    #[doc(hidden)] // For the `launch` command alone.
    #[must_use]
    pub fn exit_code_file(mut self, path: PathBuf) -> Self {
        self.config.exit_code_file = Some(path);
        self
    }

    /// Goes on from the earlier allocations of the job that has `entry`, if it is in an allocation.
    #[doc(hidden)] // For the `launch` command alone.
    #[must_use]
    pub fn resume(mut self, entry: &Entry) -> Self {
        self.config.allocation = entry.allocation();
        self.config.log_folder = entry.logs();
        self
    }

    /// Sends the ranks' output as [`Event::Output`], and not to stdout and stderr.
    #[must_use]
    pub fn capture_output(mut self) -> Self {
        self.captures_output = true;
        self
    }

    /// Acts on the signals that this process gets, as `launch` does. They stay caught afterwards.
    #[must_use]
    pub fn handle_signals(mut self) -> Self {
        self.handles_signals = true;
        self
    }

    /// The job's id, which its ranks have in `LAUNCH_JOB_ID`.
    pub fn id(&self) -> &str {
        &self.config.id
    }

    /// A handle for stopping or restarting the job, or asking for its stacks.
    pub fn control(&self) -> Control {
        self.inbox.control()
    }

    /// The backend's commands, with placeholders for the head's address and key. Nothing is started.
    pub fn invocation(&self) -> Result<Invocation, Error> {
        self.config.runner.get_cmd(&self.config.agent_job()?.preview())
    }

    /// Runs the job to its end. Dropping the future ends it too.
    ///
    /// `observer` is called on the thread that writes the output, in order with it. While it
    /// blocks, the ranks are slowed and the job is still watched. If it panics, the job ends.
    pub async fn run(self, observer: impl FnMut(Event) + Send + 'static) -> Report {
        self.supervise(Box::new(observer)).await.0
    }

    /// Starts an agent on each host and has it prepare, but starts no rank. A survey that is
    /// stopped, or that gets no hosts, ends in a report instead.
    pub async fn survey(
        mut self,
        observer: impl FnMut(Event) + Send + 'static,
    ) -> Result<Survey, Report> {
        self.config = self.config.for_survey();
        self.config.settings.log_dir = None;
        let (report, survey) = self.capture_output().supervise(Box::new(observer)).await;
        let is_cancelled = report.attempts.iter().any(|it| it.outcome == Outcome::Cancelled);
        let has_no_hosts = survey.iter().all(|(host, _)| host.name.is_empty());
        if is_cancelled || has_no_hosts { Err(report) } else { Ok(survey) }
    }

    async fn supervise(self, observer: Subscriber) -> (Report, Survey) {
        let Self { config, mut inbox, subscribers, captures_output, handles_signals } = self;
        let control = inbox.control();
        let _catching =
            handles_signals.then(|| signals::catch(&control, config.settings.is_scheduler_task));
        let subscribers = subscribers.into_inner().unwrap_or_else(PoisonError::into_inner);
        let subscribers = Subscribers::start(subscribers, &control);
        let (logs, log_error) = match create_logs(&config, &mut inbox).await {
            Ok(logs) => (logs, None),
            Err(error) => (None, Some(error)),
        };
        let observer = Arc::new(Mutex::new(Some(observer)));
        let console = Console::start(logs, captures_output, take_on_first_call(&observer), control);
        let (id, allocation) = (config.id.clone(), config.allocation.clone());
        let result = match log_error {
            _ if allocation.as_ref().is_some_and(|it| it.handover().is_over()) => {
                Ok((Report::new(&id, Vec::new()), Vec::new()))
            }
            Some(error) => Err(error),
            None => run_job(config, &mut inbox, &console).await,
        };
        let (mut report, survey) =
            result.unwrap_or_else(|error| (Report::from_error(&id, error), Vec::new()));
        if let Some(allocation) = allocation {
            report = allocation.settle(report).await;
        }
        tracing::info!(report.exit_code, "the job has ended");
        subscribers.finish(&report).await;
        console.finish(&report, &mut inbox).await;
        // If the console's thread could not be started, the observer must still learn why.
        let unused = Arc::into_inner(observer).and_then(|it| it.into_inner().ok().flatten());
        if let Some(mut observer) = unused {
            observer(Event::Ended { report: Box::new(report.clone()), mid_line: false });
        }
        (report, survey)
    }
}

/// Calls the function in `slot`, which stays there until it is first needed.
fn take_on_first_call(slot: &Arc<Mutex<Option<Subscriber>>>) -> Subscriber {
    let (slot, mut taken) = (Arc::clone(slot), None);
    Box::new(move |event| {
        taken = taken.take().or_else(|| slot.lock().ok()?.take());
        if let Some(function) = &mut taken {
            function(event);
        }
    })
}

async fn create_logs(config: &JobConfig, inbox: &mut Inbox) -> Result<Option<Logs>, Error> {
    if let Some(folder) = config.log_folder.clone() {
        let thread = BlockingThread::default();
        return unless_stopped(inbox, None, thread.call(|| Ok(Logs::reopen(folder)))).await;
    }
    let Some(parent) = config.settings.log_dir.clone() else { return Ok(None) };
    let (thread, id) = (BlockingThread::default(), config.id.clone());
    unless_stopped(inbox, None, thread.call(move || Logs::create(&parent, &id))).await
}

async fn run_job(
    mut config: JobConfig,
    inbox: &mut Inbox,
    console: &Console,
) -> Result<(Report, Survey), Error> {
    // If the job is stopped during these steps, the head ends it before it has started anything.
    let launcher = format!("the launcher {} to answer", config.runner.name());
    unless_stopped(inbox, Some((console, &launcher)), check(&config)).await?;
    let sync = list_sync_folder(&config, inbox, console).await?;
    if !acquire::is_needed(&*config.runner, &config.job) {
        return run_on_hosts(config, sync, inbox, console).await;
    }
    let (runner, mut job) = (Arc::clone(&config.runner), config.backend_job());
    let thread = BlockingThread::default();
    let prepare = thread.call(move || Release::prepare(&*runner, &mut job));
    let Some(release) = unless_stopped(inbox, Some((console, &launcher)), prepare).await? else {
        // The job has been stopped. Without an acquisition, its head can create nothing.
        return run_on_hosts(config, sync, inbox, console).await;
    };
    let acquisition = Acquisition::new(Arc::clone(&config.runner), config.backend_job());
    config.acquisition = Some(Arc::clone(&acquisition));
    let result = run_on_hosts(config, sync, inbox, console).await;
    // Nothing may be created after the release has begun.
    acquisition.cancel().await;
    // If the user will not wait, the release goes on without this process.
    let notice = Some((console, "the job's hosts to be released"));
    if let Err(error) = unless_stopped(inbox, notice, release.finish()).await {
        console.publish(Event::Warning(error.to_string()));
    }
    result
}

async fn run_on_hosts(
    mut config: JobConfig,
    sync: Option<Arc<SyncFolder>>,
    inbox: &mut Inbox,
    console: &Console,
) -> Result<(Report, Survey), Error> {
    if needs_slot_counts(&config) {
        let (report, survey) = run_head(config.for_survey(), sync.clone(), inbox, console).await?;
        if report.exit_code != 0 {
            return Ok((report, Vec::new()));
        }
        set_slot_counts(&mut config.job.placement, &survey);
    }
    if config.settings.join.is_none() {
        return run_head(config, sync, inbox, console).await;
    }
    let config = Arc::new(config);
    let agent = launched_agents(&config, &config.pool(), console)?.syncing(sync);
    Ok((join::run(config, agent, inbox, console).await, Vec::new()))
}

/// Refuses a job that could not start: for its pattern, or for want of an agent or of a backend that
/// can run it.
async fn check(config: &JobConfig) -> Result<(), Error> {
    config.measuring().pattern()?;
    if config.agent_program.is_none() {
        agent::check_own_executable()?;
    }
    let own = config.clone();
    let validate = move || own.runner.validate_args(&own.agent_job()?.preview());
    BlockingThread::default().call(validate).await?;
    match config.runner.backend_exists().await {
        Availability::Missing(error) => Err(error),
        _ => Ok(()),
    }
}

async fn list_sync_folder(
    config: &JobConfig,
    inbox: &mut Inbox,
    console: &Console,
) -> Result<Option<Arc<SyncFolder>>, Error> {
    let Some(root) = config.settings.sync.clone() else { return Ok(None) };
    let what = format!("the list of the files in {}, for --sync", root.display());
    let thread = BlockingThread::default();
    let list = thread.call(move || SyncFolder::list(&root).map(Arc::new));
    unless_stopped(inbox, Some((console, &what)), list).await
}

/// Whether each slot gets an agent, and only the hosts themselves know how many slots they have.
fn needs_slot_counts(config: &JobConfig) -> bool {
    let are_known = match &config.job.placement {
        Placement::Anywhere { slots, .. } => slots.is_some(),
        _ => config.job.hosts().iter().all(|host| host.slots.is_some()),
    };
    !are_known && config.start() != Start::PerHost
}

fn set_slot_counts(placement: &mut Placement, survey: &Survey) {
    // A host that did not answer is tried again with one slot, and is named if it fails again.
    let mut counts = survey.iter().map(|(host, _)| host.slots.or(Some(1)));
    match placement {
        Placement::Hosts(hosts) => {
            for (host, count) in hosts.iter_mut().zip(counts) {
                host.slots = count;
            }
        }
        Placement::Anywhere { slots, .. } => *slots = counts.next().flatten(),
        _ => {}
    }
}

/// Runs the head of a job whose agents a backend starts.
async fn run_head(
    config: JobConfig,
    sync: Option<Arc<SyncFolder>>,
    inbox: &mut Inbox,
    console: &Console,
) -> Result<(Report, Survey), Error> {
    let config = Arc::new(config);
    let mut machine = config.machine(config.pool());
    let mut agents = launched_agents(&config, machine.pool(), console)?.syncing(sync);
    let mut agents = WithScheduler::new(&mut agents, config.allocation.clone());
    let report = head::run(&mut machine, &mut agents, inbox).await;
    Ok((report, if config.is_survey { survey_of(&machine, &config.job) } else { Vec::new() }))
}

fn launched_agents(
    config: &Arc<JobConfig>,
    pool: &Pool,
    console: &Console,
) -> Result<LaunchedAgents, Error> {
    let transport = transport::for_job(config.agent_job()?);
    Ok(LaunchedAgents::new(Arc::clone(config), pool, transport, console.clone()))
}

fn survey_of(machine: &Machine, job: &Job) -> Survey {
    let silent = Error::cluster("it did not check in in time")
        .hint("check that it is up and can reach this host, or raise --start-timeout");
    let hosts = machine.pool().hosts().iter().enumerate().map(|(index, known)| {
        let facts = known.facts.clone().unwrap_or_else(|| Err(silent.clone()));
        let mut host = job.hosts().get(index).cloned().unwrap_or_default();
        if facts.is_ok() {
            host.name = known.name().to_owned();
            host.slots = Some(known.slots);
        }
        (host, facts.map(|facts| *facts))
    });
    hosts.collect()
}
