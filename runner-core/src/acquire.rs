//! Backends that create their own hosts, such as pods or virtual machines.
//!
//! Such a backend sets [`Capabilities::creates_hosts`](crate::Capabilities::creates_hosts). Its job
//! has [`Placement::Anywhere`] and an [id](Job::id), and goes through these steps:
//!
//! 1. [`Runner::release_cmd`] gives the commands that will delete the hosts.
//! 2. [`Runner::acquire`] creates the hosts, and reports each one as it becomes ready.
//! 3. [`Runner::get_cmd`] is given the job with the hosts that were reported.
//! 4. [`Runner::replace`] is asked before a host that was lost is tried again.
//! 5. The commands of the first step run, however the job has ended.
//!
//! The methods share no state, since a plug-in is a new process for each call. They find a job's
//! hosts by its id, and by their numbers from 0.
//!
//! A supervisor takes these steps itself. Without one, use [`all`]:
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), launch_runner_core::Error> {
//! # use launch_runner_core::{Host, Job, Local, Runner, acquire};
//! # let (runner, mut job) = (Local, Job::new("true", [Host::new("localhost", 1)]));
//! let release = acquire::all(&runner, &mut job, &|reason| eprintln!("queued: {reason}")).await?;
//! let code = runner.get_cmd(&job)?.run_async().await?;
//! release.finish().await?;
//! # assert_eq!(code, 0);
//! # Ok(()) }
//! ```

use std::collections::HashSet;
use std::io::{self, PipeWriter, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::thread;

use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use crate::script::SharedValues;
use crate::shell::SH;
use crate::{Error, Host, Invocation, Job, Placement, Runner};

/// The `$0` of the shell that waits to release a job's hosts, which is how `ps` shows it.
#[doc(hidden)] // For the conformance suite alone.
pub const RELEASE_SCRIPT: &str = "launch-release-hosts";

/// Takes the number of a host, and what has become of it.
pub type Updates<'a> = dyn Fn(usize, HostUpdate) + Send + Sync + 'a;

/// What has become of a host that a backend creates.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "snake_case")]
#[non_exhaustive]
pub enum HostUpdate {
    /// It waits in a queue, or for its image. This time does not count against any time limit.
    Queued {
        /// Why, in words for the user.
        reason: String,
    },
    /// It can run commands.
    Ready {
        /// The name under which [`Runner::get_cmd`] reaches it.
        name: String,
        /// The address at which the other hosts reach it, where its name does not serve for that.
        address: Option<String>,
    },
    /// It will not become ready.
    Failed {
        /// Why.
        error: Error,
    },
    /// A host that had this number has certainly stopped, with all its processes. The next
    /// attempt then need not wait for that host's lease to run out.
    Stopped {
        /// Its name.
        name: String,
        /// Why it has stopped, in words for the user.
        reason: String,
    },
}

/// Whether `runner` must create the hosts of `job` before its commands can run.
pub fn is_needed(runner: &dyn Runner, job: &Job) -> bool {
    runner.capabilities().creates_hosts && matches!(job.placement, Placement::Anywhere { .. })
}

/// Creates the hosts of `job` if that [is needed](is_needed), waits for all of them, and places the
/// job on them. `queued` is called once with each reason for a wait.
///
/// After an error the hosts have been released.
pub async fn all(
    runner: &dyn Runner,
    job: &mut Job,
    queued: &(dyn Fn(&str) + Sync),
) -> Result<Release, Error> {
    let release = Release::prepare(runner, job)?;
    match place(runner, job, queued).await {
        Ok(()) => Ok(release),
        Err(error) => {
            // The first error is the cause, and the second is likely to repeat it.
            release.finish().await.ok();
            Err(error)
        }
    }
}

/// The second half of [`all`], for a caller that holds the [`Release`] itself so that it can stop
/// waiting.
pub async fn place(
    runner: &dyn Runner,
    job: &mut Job,
    queued: &(dyn Fn(&str) + Sync),
) -> Result<(), Error> {
    let Placement::Anywhere { nodes, slots } = job.placement else { return Ok(()) };
    if !is_needed(runner, job) {
        return Ok(());
    }
    let (sender, mut updates) = mpsc::unbounded_channel();
    let acquiring = async {
        let sender = sender;
        runner.acquire(job, &|number, update| drop(sender.send((number, update)))).await
    };
    let collecting = async {
        let (mut ready, mut reasons) = (vec![None; nodes as usize], HashSet::new());
        while let Some((number, update)) = updates.recv().await {
            match (update, ready.get_mut(number)) {
                (HostUpdate::Ready { name, address }, Some(host)) => *host = Some((name, address)),
                (HostUpdate::Failed { error }, _) => return Err(error),
                (HostUpdate::Queued { reason }, _) if reasons.insert(reason.clone()) => {
                    queued(&reason);
                }
                _ => {}
            }
        }
        Ok(ready)
    };
    let ((), ready) = tokio::try_join!(acquiring, collecting)?;
    let ready: Vec<_> =
        ready.into_iter().collect::<Option<_>>().ok_or_else(|| unreported(runner))?;
    job.master_addr = job.master_addr.take().or_else(|| ready.first()?.1.clone());
    let hosts = ready.into_iter().map(|(name, _)| Host { slots, ..Host::named(name) });
    job.placement = Placement::Hosts(hosts.collect());
    Ok(())
}

/// The [`Runner::replace`] of a `launcher` that has none of its own.
pub(crate) fn keep(
    launcher: &str,
    number: usize,
    previous: Option<&str>,
    updates: &Updates<'_>,
) -> Result<(), Error> {
    let name = previous
        .ok_or_else(|| Error::cluster(format!("the {launcher} launcher cannot replace a host")))?;
    updates(number, HostUpdate::Ready { name: name.to_owned(), address: None });
    Ok(())
}

/// The error for a host of which `runner` has said neither that it is ready nor that it has failed.
#[doc(hidden)] // For the supervisor alone.
pub fn unreported(runner: &dyn Runner) -> Error {
    Error::cluster(format!("the {} launcher has not provided a host", runner.name()))
        .hint("report this to the author of that backend")
}

/// The promise that a job's hosts will be released.
///
/// It is a process that runs the commands of [`Runner::release_cmd`] once a pipe from this process
/// closes. So they also run if this value is dropped, or if this process is killed.
#[derive(Debug, Default)]
#[must_use = "the hosts are released when this is dropped"]
pub struct Release(Option<Waiting>);

#[derive(Debug)]
struct Waiting {
    pipe: PipeWriter,
    commands: String,
    outcome: oneshot::Receiver<Result<(), String>>,
}

impl Release {
    /// Call it before [`Runner::acquire`]. It gives `job` an id if it has none, and does nothing for
    /// a job whose hosts [need not be created](is_needed).
    pub fn prepare(runner: &dyn Runner, job: &mut Job) -> Result<Self, Error> {
        if !is_needed(runner, job) {
            return Ok(Self(None));
        }
        job.id = Some(SharedValues::of(job).id);
        let invocation = runner.release_cmd(job)?;
        Waiting::start(invocation).map(Some).map(Self).map_err(|error| {
            Error::cluster(format!("cannot prepare to release the job's hosts: {error}"))
                .hint("check the limits that `ulimit -a` shows")
        })
    }

    /// Releases the hosts, and waits until that is done.
    pub async fn finish(self) -> Result<(), Error> {
        let Some(Waiting { pipe, commands, outcome }) = self.0 else { return Ok(()) };
        drop(pipe);
        outcome.await.unwrap_or_else(|error| Err(error.to_string())).map_err(|reason| {
            Error::cluster(format!("cannot release the job's hosts: {reason}"))
                .hint(format!("to try again, run: {commands}"))
        })
    }
}

impl Waiting {
    fn start(invocation: Invocation) -> io::Result<Self> {
        let commands = invocation.to_string();
        let (reader, pipe) = io::pipe()?;
        let mut shell = std::process::Command::new(SH);
        // The output is held back until the commands have ended, because writing to a caller that
        // has been killed would end them with SIGPIPE.
        let script = format!(
            r#"trap '' HUP INT TERM; read -r _; said=$({{ {commands}; }} 2>&1) || {{ printf %s "$said"; exit 1; }}"#
        );
        shell
            .args(["-c", &script, RELEASE_SCRIPT])
            .stdin(reader)
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        // SAFETY: it makes one system call. In a session of its own, the shell outlives a signal to
        // the caller's process group, and the caller's terminal.
        unsafe { shell.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
        let child = shell.spawn()?;
        let (sender, outcome) = oneshot::channel();
        thread::Builder::new().spawn(move || {
            let outcome = wait(child);
            // The commands' temporary files are needed until now.
            drop(invocation);
            sender.send(outcome)
        })?;
        Ok(Self { pipe, commands, outcome })
    }
}

/// The error is what the commands have printed.
fn wait(mut child: Child) -> Result<(), String> {
    let mut said = Vec::new();
    let read = child.stdout.take().map_or(Ok(0), |mut stdout| stdout.read_to_end(&mut said));
    match read.and_then(|_| child.wait()) {
        Ok(status) if status.success() => Ok(()),
        Ok(status) if said.is_empty() => Err(status.to_string()),
        Ok(_) => Err(String::from_utf8_lossy(&said).into_owned()),
        Err(error) => Err(error.to_string()),
    }
}
