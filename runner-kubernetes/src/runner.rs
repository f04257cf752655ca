use std::collections::HashMap;
use std::ffi::OsString;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use launch_runner_core::acquire::{HostUpdate, Updates};
use launch_runner_core::prelude::*;
use launch_runner_core::submit::{JobState, SchedulerJob, Submission, SubmissionPlan};
use launch_runner_core::{Script, async_trait, probe, shell};
use serde_json::Value;

use crate::arguments::Arguments;
use crate::kubectl::{self, AS_LINES, Kubectl};
use crate::manifest::{self, HOST_LABEL, JOB_LABEL, Pod};
use crate::pod::{self, State};
use crate::watch::Waiting;
use crate::{messages, submitted};

/// With the prefix and a host's number, a Job's name then fits the 63 characters of a label.
const MAX_ID_BYTES: usize = 40;

/// Creates a pod for each host, and starts a job with one `kubectl exec` for each.
#[derive(Debug, Default)]
pub struct Kubernetes {
    /// By the id of each job whose hosts it has been asked for.
    sites: Mutex<HashMap<String, Arc<Site>>>,
}

/// Where a job's pods go, and what they are. It is read once, since the user may edit the template
/// or switch to another cluster while the job runs.
#[derive(Debug)]
struct Site {
    id: String,
    kubectl: Kubectl,
    pod: Pod,
}

#[async_trait]
impl Runner for Kubernetes {
    fn name(&self) -> &str {
        "kubernetes"
    }

    async fn backend_exists(&self) -> Availability {
        let version = async {
            let path = probe::find("kubectl", messages::INSTALL_HINT)?;
            // It prints a line such as `Client Version: v1.34.3`.
            let banner =
                kubectl::run(&Command::new(path).args(["version", "--client"]), b"").await?;
            let version = banner.lines().next().and_then(|line| line.rsplit(" v").next());
            Ok(format!("kubectl {}", version.unwrap_or_default()))
        };
        version.await.into()
    }

    fn validate_args(&self, job: &Job) -> Result<(), Error> {
        job.validate(self)?;
        let Arguments { image, template, .. } = Arguments::of(job)?;
        if job.hosts().is_empty() && image.is_none() && template.is_none() {
            return Err(manifest::no_image());
        }
        Ok(())
    }

    /// The hosts of `job` are pods that [`acquire`](Self::acquire) has created. If it has none yet,
    /// the commands name the Jobs that would be created.
    fn get_cmd(&self, job: &Job) -> Result<Invocation, Error> {
        self.validate_args(job)?;
        let id = job.id.as_deref().unwrap_or_default();
        let kubectl = self.sites().get(id).map(|site| site.kubectl.clone());
        let kubectl = kubectl.unwrap_or(Kubectl::new(&Arguments::of(job)?));
        let script = Script::new(job).before(manifest::PRELUDE);
        let command = |number: usize| {
            let host = job.hosts().get(number);
            let target = match host {
                Some(host) => host.name.clone(),
                None => format!("job/{}", manifest::name(id, number)),
            };
            let script = script.on_host(number)?;
            Ok(kubectl.command(&["exec", "-i", &target, "--", shell::SH, "-c", &script]).on(host))
        };
        Ok(Invocation::new((0..job.host_count()).map(command).collect::<Result<Vec<_>, Error>>()?))
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
            .chooses_hosts(true)
            .creates_hosts(true)
            .input(Input::Pipes)
            .submits(true)
            .submits_remotely(true)
    }

    fn classify(&self, line: &str) -> Remark {
        messages::classify(line)
    }

    fn uses_image(&self, _job: &Job) -> bool {
        true
    }

    async fn acquire(&self, job: &Job, updates: &Updates<'_>) -> Result<(), Error> {
        let Site { id, kubectl, pod } = &*self.site(job)?;
        kubectl
            .create(&Vec::from_iter((0..job.host_count()).map(|number| pod.job(number))))
            .await?;
        // The pods take longer to start than these take to answer. Without them a missing right would
        // show only after the wait in the queue.
        tokio::try_join!(
            kubectl.require_right("create", "pods/exec"),
            kubectl.require_right("delete", "pods"),
        )?;
        Waiting::new(kubectl, id, 0..job.host_count(), [].into(), updates).finish().await
    }

    async fn replace(
        &self,
        job: &Job,
        number: usize,
        _previous: Option<&str>,
        updates: &Updates<'_>,
    ) -> Result<(), Error> {
        let Site { id, kubectl, pod } = &*self.site(job)?;
        let selector = format!("--selector={JOB_LABEL}={id},{HOST_LABEL}={number}");
        let old_pods = kubectl.list(&["pods", &selector]).await?;
        for old in &old_pods {
            let name = pod::name(old).to_owned();
            if pod::state(old) == State::Running {
                updates(number, HostUpdate::Ready { name, address: pod::address(old) });
                return Ok(());
            } else if let Some(reason) = pod::certain_end(old) {
                updates(number, HostUpdate::Stopped { name, reason });
            }
        }
        // The Job's name is free at once, and its pod goes in its own time.
        kubectl::run(&kubectl.request(&["delete", "jobs", &selector, "--wait=false"]), b"").await?;
        kubectl.create(&[pod.job(number)]).await?;
        let old_pods = old_pods.iter().map(|old| pod::name(old).to_owned()).collect();
        Waiting::new(kubectl, id, [number], old_pods, updates).finish().await
    }

    /// It first asks the cluster whether the user may delete Jobs, so that none is created otherwise.
    fn release_cmd(&self, job: &Job) -> Result<Invocation, Error> {
        let Site { id, kubectl, .. } = &*self.site(job)?;
        kubectl.require_right_now("delete", "jobs.batch")?;
        let selector = format!("--selector={JOB_LABEL}={id}");
        let [delete, force] = kubectl.deletions(&selector, &["--grace-period=1", "--timeout=10s"]);
        let script = format!("{delete} >/dev/null 2>&1 || {force}");
        Ok(Invocation::new([Command::new(shell::SH).args(["-c", &script])]))
    }

    fn manifests(&self, job: &Job) -> Result<Vec<String>, Error> {
        let Site { pod, .. } = self.read_site(job)?;
        Ok((0..job.host_count()).map(|number| format!("{:#}", pod.job(number))).collect())
    }

    fn plan_submission(&self, submission: &Submission) -> Result<SubmissionPlan, Error> {
        let Site { id, kubectl, pod } = &self.read_site(&submission.job)?;
        submitted::plan(id, submission, kubectl, pod)
    }

    fn submit(&self, submission: &Submission) -> Result<SchedulerJob, Error> {
        let Site { id, kubectl, pod } = &*self.site(&submission.job)?;
        submitted::submit(id, submission, kubectl, pod)
    }

    fn job_states(&self, jobs: &[SchedulerJob]) -> Result<Vec<JobState>, Error> {
        submitted::states(jobs)
    }

    fn cancel(&self, job: &SchedulerJob) -> Result<(), Error> {
        submitted::cancel(job)
    }

    fn first_host_cmd(&self, job: &SchedulerJob, argv: &[OsString]) -> Result<Command, Error> {
        submitted::in_first_pod(job, argv)
    }

    fn output_cmd(&self, job: &SchedulerJob, since: Option<Duration>) -> Result<Command, Error> {
        submitted::output(job, since)
    }
}

impl Kubernetes {
    /// The first call for a job waits for kubectl. That is the one from [`Runner::release_cmd`], which
    /// a supervisor makes on a thread of its own.
    fn site(&self, job: &Job) -> Result<Arc<Site>, Error> {
        let is_plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
        let is_name = |id: &&str| {
            id.len() <= MAX_ID_BYTES
                && id.split('-').all(|it| !it.is_empty() && it.bytes().all(is_plain))
        };
        let id = job.id.as_deref().filter(is_name).ok_or_else(|| {
            Error::usage("the job's id cannot be part of a pod's name")
                .hint(format!("use up to {MAX_ID_BYTES} small letters, digits and dashes"))
        })?;
        if let Some(site) = self.sites().get(id) {
            return Ok(Arc::clone(site));
        }
        let site = Arc::new(self.read_site(job)?);
        self.sites().insert(id.to_owned(), Arc::clone(&site));
        Ok(site)
    }

    /// It contacts no cluster, and takes any id, since a dry run has only a placeholder.
    fn read_site(&self, job: &Job) -> Result<Site, Error> {
        self.validate_args(job)?;
        let (id, arguments) = (job.id.clone().unwrap_or_default(), Arguments::of(job)?);
        let kubectl = Kubectl::pinned(&arguments);
        let template = arguments.template.as_deref().map(read_template).transpose()?;
        let pod = Pod::new(&id, &arguments, template, kubectl.namespace.as_deref())?;
        Ok(Site { id, kubectl, pod })
    }

    fn sites(&self) -> MutexGuard<'_, HashMap<String, Arc<Site>>> {
        self.sites.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// kubectl reads the file, without any cluster, so that it means what it would to `kubectl apply`.
fn read_template(path: &str) -> Result<Value, Error> {
    let refuse = |reason: &str| {
        Error::usage(reason).at(path).hint("--template takes a file with one Pod manifest")
    };
    // kubectl would fetch a URL, and read all of a folder.
    let file = std::fs::File::open(path).map_err(|error| refuse(&error.to_string()))?;
    let words = ["patch", "--local", "--type=merge", "--patch={}", "--filename=-", AS_LINES];
    let output = Command::new("kubectl").args(words).to_std().stdin(file).output();
    let lines = kubectl::stdout_of(output).map_err(|error| refuse(&error.message))?;
    match lines.lines().collect::<Vec<_>>()[..] {
        [line] => kubectl::parse(line),
        ref lines => Err(refuse(&format!("it holds {} manifests", lines.len()))),
    }
}
