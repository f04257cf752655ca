//! Setting a job up, and running it.

mod steps;

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use launch_runner_core::facts::HostFacts;
use launch_runner_core::roster::Planner;
use launch_runner_core::supervision::Supervision;
use launch_runner_core::{Error, Host, Invocation, Job, Runner};

use crate::head::{
    Console, Control, Inbox, JobConfig, Subscriber, Subscribers, signals, unless_stopped,
};
use crate::jobs::{Entry, Store};
use crate::machine::FOREVER;
use crate::model::{Event, Outcome, Report};
use crate::os::blocking::BlockingThread;
use crate::output::logs::Logs;
use crate::planner::DefaultPlanner;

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
    /// That is for a test, whose `main` cannot call
    /// [`agent::serve_if_asked`](crate::agent::serve_if_asked). The executable must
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
            None => steps::run_job(config, &mut inbox, &console).await,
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
