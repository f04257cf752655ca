//! Submitting an Indexed Job, and finding it again.

use std::collections::HashMap;
use std::ffi::OsString;
use std::time::{Duration, Instant};

use launch_runner_core::submit::{JobPhase, JobState, SchedulerJob, Submission, SubmissionPlan};
use launch_runner_core::{Command, Error};
use serde_json::Value;

use crate::arguments::Arguments;
use crate::indexed_job::{IndexedJob, NAME_LABEL, base64};
use crate::kubectl::{self, Kubectl};
use crate::manifest::Pod;
use crate::pod::{self, State, text};

/// How long a submission waits for its first pod, in order to report a bad image at once.
const FIRST_POD_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(300);
const INDEX_LABEL: &str = "batch.kubernetes.io/job-completion-index";
const NO_LAUNCH_HINT: &str = "--submit needs this version of launch on the image's PATH: put its \
    static binary beside your Dockerfile, and add `COPY launch /usr/local/bin/launch`";

pub(crate) fn plan(
    id: &str,
    submission: &Submission,
    kubectl: &Kubectl,
    pod: &Pod,
) -> Result<SubmissionPlan, Error> {
    let indexed = IndexedJob::new(id, submission);
    let job = indexed.job(pod)?;
    let mut plan = SubmissionPlan::default();
    // Such a pod has its node's host name, and cannot derive the first pod's name from that.
    let has_host_network = job["spec"]["template"]["spec"]["hostNetwork"] == true;
    plan.first_host = has_host_network.then(|| indexed.first_pod());
    let dependents = indexed.dependents("<uid>", b"", |_| "<secret>".to_owned());
    plan.script = [job].iter().chain(&dependents).map(|it| format!("{it:#}\n")).collect();
    plan.command = kubectl.command(&["create", "--filename=-"]).to_string();
    Ok(plan)
}

pub(crate) fn submit(
    id: &str,
    submission: &Submission,
    kubectl: &Kubectl,
    pod: &Pod,
) -> Result<SchedulerJob, Error> {
    let indexed = IndexedJob::new(id, submission);
    let token = new_token()?;
    for (verb, resource) in [("delete", "jobs.batch"), ("get", "pods/log"), ("create", "pods/exec")]
    {
        kubectl.require_right_now(verb, resource)?;
    }
    // The Job comes first, so that nothing is ever there without an owner. Its pods wait for the rest.
    let uid = kubectl.create_now(&[indexed.job(pod)?])?;
    let job = SchedulerJob::new(&indexed.name, kubectl.lasting_options());
    let started = (kubectl.create_now(&indexed.dependents(&uid, token.as_bytes(), base64)))
        .and_then(|_| wait_for_first_pod(&job));
    if let Err(error) = started {
        // The first error is the cause. The Job cannot run, so it holds nothing if it stays.
        cancel(&job).ok();
        return Err(error);
    }
    Ok(job)
}

fn new_token() -> Result<String, Error> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::cluster(format!("cannot make a token: {error}")))?;
    Ok(base64(&bytes))
}

/// Returns once the job runs, has to queue, or has taken too long to do either.
fn wait_for_first_pod(job: &SchedulerJob) -> Result<(), Error> {
    let deadline = Instant::now() + FIRST_POD_TIMEOUT;
    while Instant::now() < deadline {
        let found = find(&kubectl_of(job)?, &[job])?.remove(&job.id).unwrap_or_default();
        if let Some(error) = found.cannot_start() {
            return Err(error);
        }
        let is_starting = |pod: &Value| matches!(pod::state(pod), State::Starting(_));
        if found.first_pod().is_some_and(|pod| !is_starting(pod)) || found.is_suspended() {
            break;
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}

pub(crate) fn states(jobs: &[SchedulerJob]) -> Result<Vec<JobState>, Error> {
    let mut by_cluster = HashMap::<_, HashMap<_, _>>::new();
    for job in jobs {
        if !by_cluster.contains_key(&job.launcher_args) {
            let alike: Vec<_> =
                jobs.iter().filter(|it| it.launcher_args == job.launcher_args).collect();
            by_cluster.insert(&job.launcher_args, find(&kubectl_of(job)?, &alike)?);
        }
    }
    let state =
        |job: &SchedulerJob| Some(by_cluster.get(&job.launcher_args)?.get(&job.id)?.state());
    Ok(jobs.iter().map(|job| state(job).unwrap_or_default()).collect())
}

/// Deletes the Job and all that it owns, and waits until its pods are gone.
pub(crate) fn cancel(job: &SchedulerJob) -> Result<(), Error> {
    let (kubectl, selector) = (kubectl_of(job)?, format!("--selector={NAME_LABEL}={}", job.id));
    // The ranks get their grace period.
    let [delete, force] = kubectl.deletions(&selector, &["--timeout=60s"]);
    kubectl::run_now(&delete, b"").or_else(|_| kubectl::run_now(&force, b""))?;
    // The cluster deletes these too, but a moment later.
    let rest = ["delete", "services,secrets", &job.id, "--ignore-not-found", "--wait=false"];
    kubectl::run_now(&kubectl.request(&rest), b"").map(drop)
}

pub(crate) fn in_first_pod(job: &SchedulerJob, argv: &[OsString]) -> Result<Command, Error> {
    let kubectl = kubectl_of(job)?;
    let selector = format!("--selector={NAME_LABEL}={},{INDEX_LABEL}=0", job.id);
    let pods = kubectl.list_now(&["pods", &selector])?;
    let pod = pods.iter().find(|pod| pod::is_running(pod)).ok_or_else(|| {
        Error::cluster(format!("the first pod of {} is not running", job.id))
            .hint("see `kubectl get pods`")
    })?;
    Ok(kubectl.command(&["exec", pod::name(pod), "--"]).args(argv))
}

pub(crate) fn output(job: &SchedulerJob, since: Option<Duration>) -> Result<Command, Error> {
    let selector = format!("--selector={NAME_LABEL}={}", job.id);
    // A pod that has not started, or whose node is down, must not hide the output of the others.
    let words = ["logs", &selector, "--prefix", "--timestamps", "--tail=-1", "--ignore-errors"];
    let since = since.map(|since| format!("--since={}s", since.as_secs().max(1)));
    Ok(kubectl_of(job)?.command(&words).args(since))
}

fn kubectl_of(job: &SchedulerJob) -> Result<Kubectl, Error> {
    Ok(Kubectl::new(&Arguments::parse(&job.launcher_args)?))
}

/// What the cluster has of one job.
#[derive(Default)]
struct Found {
    job: Value,
    pods: Vec<Value>,
    /// Why the Job has no pod, if an event says.
    warning: Option<Value>,
}

/// By their names, those of `jobs` that the cluster still has.
fn find(kubectl: &Kubectl, jobs: &[&SchedulerJob]) -> Result<HashMap<String, Found>, Error> {
    let names: Vec<_> = jobs.iter().map(|job| job.id.as_str()).collect();
    let selector = format!("--selector={NAME_LABEL} in ({})", names.join(","));
    let mut found = HashMap::<String, Found>::new();
    for object in kubectl.list_now(&["jobs,pods", &selector])? {
        let own = found.entry(text(&object["metadata"]["labels"][NAME_LABEL]).into()).or_default();
        if object["kind"] == "Job" { own.job = object } else { own.pods.push(object) }
    }
    if found.values().any(|it| it.pods.is_empty()) {
        let events = kubectl.list_now(&["events", "--field-selector=reason=FailedCreate"]);
        for event in events.unwrap_or_default() {
            if let Some(own) = found.get_mut(text(&event["involvedObject"]["name"])) {
                own.warning = Some(event).filter(|_| own.pods.is_empty());
            }
        }
    }
    Ok(found)
}

impl Found {
    fn state(&self) -> JobState {
        let mut state = JobState::default();
        let failure = ["Failed", "FailureTarget"].iter().find_map(|it| self.condition(it));
        let first = self.first_pod();
        if self.job.is_null() {
            // Someone has deleted the Job, and its pods may still be saving their work.
            if self.pods.iter().any(pod::is_running) {
                state.phase = JobPhase::Ending;
            }
        } else if failure.is_some() && first.is_some_and(pod::is_running) {
            state.phase = JobPhase::Ending;
        } else if let Some(failure) = failure {
            let error =
                Error::cluster(format!("the Job has failed: {}", text(&failure["message"])));
            state.error = self.cannot_start().or(Some(error.hint("see `launch logs`")));
        } else if ["Complete", "SuccessCriteriaMet"].iter().any(|it| self.condition(it).is_some()) {
            state.exit_code = Some(0);
        } else {
            let is_running = first.is_some_and(pod::is_running);
            state.phase = if is_running { JobPhase::Running } else { JobPhase::Queued };
            state.queue_reason = self.queue_reason();
        }
        state
    }

    fn queue_reason(&self) -> Option<String> {
        if self.is_suspended() {
            return Some("the Job is suspended, as by a queueing system".to_owned());
        }
        let pending = self.pods.iter().filter(|pod| pod["status"]["phase"] == "Pending");
        let mut states = pending.map(pod::state).chain(self.warning.iter().map(pod::state_after));
        states.find_map(|state| match state {
            State::Unschedulable(reason) | State::Starting(reason) => Some(reason),
            State::Unusable(error) => Some(error.message),
            State::Running => None,
        })
    }

    fn cannot_start(&self) -> Option<Error> {
        if let Some(State::Unusable(error)) = self.warning.as_ref().map(pod::state_after) {
            return Some(error);
        }
        let error = self.pods.iter().find_map(pod::start_error)?;
        Some(match error.message.contains("executable file not found") {
            true => Error::cluster("the image has no launch").hint(NO_LAUNCH_HINT),
            false => error,
        })
    }

    /// The newest pod with the index 0.
    fn first_pod(&self) -> Option<&Value> {
        let all = self.pods.iter().filter(|pod| pod["metadata"]["labels"][INDEX_LABEL] == "0");
        all.max_by_key(|pod| text(&pod["metadata"]["creationTimestamp"]))
    }

    fn is_suspended(&self) -> bool {
        self.job["spec"]["suspend"] == true
    }

    fn condition(&self, kind: &str) -> Option<&Value> {
        Some(pod::condition(&self.job, kind)).filter(|it| it["status"] == "True")
    }
}
