//! The caller's side: an executable as a [`Runner`].

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, oneshot};

use super::child::PluginProcess;
use super::executable::Executable;
use super::wire::{
    self, Accepted, Classified, Commands, Description, Done, Found, Manifests, Progress, Request,
    States,
};
use crate::acquire::{self, Updates};
use crate::env::Environment;
use crate::invocation::private_folder;
use crate::submit::{self, CurrentJob, JobState, SchedulerJob, Submission, SubmissionPlan};
use crate::task::TaskVariable;
use crate::{Availability, Capabilities, Error, Invocation, Job, Remark, Runner};

/// How long a plug-in has for each answer, unless [`Plugin::timeout`] says otherwise.
const TIMEOUT: Duration = Duration::from_secs(20);

/// A runner that is a separate executable. Each call runs it once and waits for its answer.
#[derive(Debug)]
pub struct Plugin {
    name: String,
    executable: Executable,
    description: OnceLock<Result<Description, Error>>,
    /// One process classifies all lines, since a large job has thousands. It is `None` after a
    /// failure.
    classifier: OnceLock<Mutex<Option<PluginProcess>>>,
}

impl Plugin {
    /// The plug-in at `path`, wherever that is, under the name `name`.
    pub fn at(name: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        Self {
            name: name.into(),
            executable: Executable { path: path.into(), timeout: TIMEOUT },
            description: OnceLock::new(),
            classifier: OnceLock::new(),
        }
    }

    /// Sets how long it has for each answer. The default is 20 seconds.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.executable.timeout = timeout;
        self
    }

    /// Its executable.
    pub fn path(&self) -> &Path {
        &self.executable.path
    }

    pub(super) fn description(&self) -> Result<Description, Error> {
        self.description.get_or_init(|| self.executable.call(Request::Describe, None)).clone()
    }

    fn validate(&self, job: &Job) -> Result<Accepted, Error> {
        self.executable.call(Request::Validate { job: job.into() }, None)
    }

    /// Makes a call that only a plug-in which submits knows.
    fn call_scheduler<T: DeserializeOwned>(&self, request: Request) -> Result<T, Error> {
        let Capabilities { submits, requeues, .. } = self.description()?.capabilities;
        if !submits && !requeues {
            return Err(submit::unsupported(&self.name));
        }
        self.executable.call(request, None)
    }

    fn commands(&self, request: Request) -> Result<Invocation, Error> {
        let folder = private_folder().map_err(|error| {
            Error::cluster(format!("cannot make a folder for the plug-in's files: {error}"))
                .hint("set TMPDIR to a folder that you can write to")
        })?;
        let Commands { commands } = self.executable.call(request, Some(folder.path()))?;
        Ok(Invocation::new(commands.into_iter().map(Into::into)).owning(folder))
    }

    /// Runs `call` on a thread of its own. A runtime that shuts down would wait for one of its own
    /// threads, and Ctrl-C with it.
    fn on_thread<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Executable) -> Result<T, Error> + Send + 'static,
    ) -> impl Future<Output = Result<T, Error>> {
        let executable = self.executable.clone();
        let (sender, answer) = oneshot::channel();
        let thread =
            std::thread::Builder::new().spawn(move || drop(sender.send(call(&executable))));
        async move {
            thread.map_err(|error| {
                Error::cluster(format!("cannot start a thread: {error}")).hint("check `ulimit -u`")
            })?;
            answer.await.unwrap_or_else(|error| Err(self.executable.failure(error)))
        }
    }

    /// Makes a call that reports on hosts. The plug-in is killed if the future is dropped.
    async fn follow(&self, request: Request, updates: &Updates<'_>) -> Result<(), Error> {
        let (sender, mut progress) = mpsc::unbounded_channel();
        let answer = self.on_thread(move |executable| executable.follow(request, &sender));
        while let Some(Progress { number, update }) = progress.recv().await {
            updates(number, update);
        }
        answer.await
    }

    fn try_classify(&self, line: &str) -> Option<Remark> {
        self.description().ok().filter(|description| description.classify)?;
        let classifier = self
            .classifier
            .get_or_init(|| self.executable.start(&mut self.executable.command()).ok().into());
        let mut classifier = classifier.lock().ok()?;
        let mut process = classifier.take()?;
        process.send(wire::encode(Request::Classify { line: line.into() }).ok()?);
        let Classified { remark } = self.executable.read_answer(&mut process).ok()?;
        *classifier = Some(process);
        Some(remark)
    }
}

#[async_trait]
impl Runner for Plugin {
    fn name(&self) -> &str {
        &self.name
    }

    async fn backend_exists(&self) -> Availability {
        // `capabilities` cannot return an error, so a failed `describe` call is reported here.
        if let Err(error) = self.description() {
            return Availability::Missing(error);
        }
        match self.on_thread(|executable| executable.call(Request::Exists, None)).await {
            Ok(Found { version }) => Availability::Found { version },
            Err(error) => Availability::Missing(error),
        }
    }

    fn validate_args(&self, job: &Job) -> Result<(), Error> {
        self.validate(job).map(drop)
    }

    fn get_cmd(&self, job: &Job) -> Result<Invocation, Error> {
        let invocation = self.commands(Request::Command { job: job.into() })?;
        if invocation.commands.is_empty() {
            return Err(self.executable.failure("gave no command to run"));
        }
        Ok(invocation)
    }

    fn capabilities(&self) -> Capabilities {
        self.description().unwrap_or_default().capabilities
    }

    fn classify(&self, line: &str) -> Remark {
        self.try_classify(line).unwrap_or(Remark::Other)
    }

    fn classify_may_block(&self) -> bool {
        self.description().is_ok_and(|description| description.classify)
    }

    fn uses_image(&self, job: &Job) -> bool {
        self.validate(job).is_ok_and(|accepted| accepted.uses_image)
    }

    fn shares_allocation(&self, job: &Job) -> bool {
        self.validate(job).is_ok_and(|accepted| accepted.shares_allocation)
    }

    /// A plug-in goes by the environment of this process, which it inherits.
    fn claims(&self, _environment: &Environment) -> bool {
        self.description().is_ok_and(|description| description.claims)
    }

    fn task_variables(&self) -> Vec<TaskVariable> {
        self.description().unwrap_or_default().task_variables
    }

    async fn acquire(&self, job: &Job, updates: &Updates<'_>) -> Result<(), Error> {
        self.follow(Request::Acquire { job: job.into() }, updates).await
    }

    async fn replace(
        &self,
        job: &Job,
        number: usize,
        previous: Option<&str>,
        updates: &Updates<'_>,
    ) -> Result<(), Error> {
        if !self.description()?.replace {
            return acquire::keep(&self.name, number, previous, updates);
        }
        let previous = previous.map(str::to_owned);
        self.follow(Request::Replace { job: job.into(), number, previous }, updates).await
    }

    fn release_cmd(&self, job: &Job) -> Result<Invocation, Error> {
        self.commands(Request::Release { job: job.into() })
    }

    fn manifests(&self, job: &Job) -> Result<Vec<String>, Error> {
        if !self.description()?.manifests {
            return Ok(Vec::new());
        }
        let Manifests { manifests } =
            self.executable.call(Request::Manifests { job: job.into() }, None)?;
        Ok(manifests)
    }

    fn plan_submission(&self, submission: &Submission) -> Result<SubmissionPlan, Error> {
        self.call_scheduler(Request::PlanSubmission { submission: submission.into() })
    }

    fn submit(&self, submission: &Submission) -> Result<SchedulerJob, Error> {
        self.call_scheduler(Request::Submit { submission: submission.into() })
    }

    /// A plug-in goes by the environment of this process, which it inherits.
    fn current_job(&self, _environment: &Environment) -> Option<CurrentJob> {
        self.description().ok()?.current_job
    }

    fn job_states(&self, jobs: &[SchedulerJob]) -> Result<Vec<JobState>, Error> {
        self.call_scheduler(Request::JobStates { jobs: jobs.to_vec() })
            .map(|States { states }| states)
    }

    fn cancel(&self, job: &SchedulerJob) -> Result<(), Error> {
        self.call_scheduler(Request::Cancel { job: job.clone() }).map(|Done {}| ())
    }

    fn first_host_cmd(
        &self,
        job: &SchedulerJob,
        argv: &[OsString],
    ) -> Result<crate::Command, Error> {
        let (job, argv) = (job.clone(), argv.iter().map(wire::Bytes::of).collect());
        self.call_scheduler::<wire::WireCommand>(Request::FirstHostCommand { job, argv })
            .map(Into::into)
    }

    fn output_cmd(
        &self,
        job: &SchedulerJob,
        since: Option<Duration>,
    ) -> Result<crate::Command, Error> {
        let (job, since_seconds) = (job.clone(), since.map(|since| since.as_secs()));
        self.call_scheduler::<wire::WireCommand>(Request::OutputCommand { job, since_seconds })
            .map(Into::into)
    }

    fn requeue(&self, job: &SchedulerJob, is_ending: bool) -> Result<(), Error> {
        self.call_scheduler(Request::Requeue { job: job.clone(), is_ending }).map(|Done {}| ())
    }
}
