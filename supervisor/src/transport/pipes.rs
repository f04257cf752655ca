//! The transport for backends such as ssh: each host has a command of its own, whose stdin and
//! stdout are the connection to its agent.

use std::collections::HashMap;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use launch_runner_core::{Error, Invocation, Remark, async_trait};
use tokio::io::BufReader;
use tokio::net::unix::pipe;
use tokio::process::{ChildStderr, ChildStdin};
use tokio::sync::{OnceCell, Semaphore, SemaphorePermit, oneshot};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::backend::Backend;
use super::child::{self, Child, StdoutKind, Streams};
use super::{AgentJob, EXIT_TIMEOUT, EventSender, HostAgents, SHORT_EXIT_TIMEOUT, Transport};
use super::{bootstrap, connection_error};
use crate::machine::MachineInput;
use crate::model::{AgentId, HostId};
use crate::os::{self, OrLog};
use crate::protocol::announce::{Announcement, Bootstrap};
use crate::protocol::link::{Receiver, Sender};

/// How many commands may be logging in at once. Each dropped login lowers that by one, down to the
/// minimum, which is well below the ten at which sshd starts to drop logins by default.
const MAX_LOGINS_AT_ONCE: usize = 64;
const MIN_LOGINS_AT_ONCE: usize = 4;
/// How long a command whose stdout has closed may take to exit.
const LATE_EXIT_TIMEOUT: Duration = Duration::from_secs(1);
/// How long its stderr is read after that. A daemon that it has started may keep that open.
const STDERR_TIMEOUT: Duration = Duration::from_millis(100);

pub struct Pipes {
    shared: Arc<Shared>,
    tasks: JoinSet<()>,
    /// For each host, tells its command to end, and how long it may take to do so by itself.
    end_requests: HashMap<HostId, oneshot::Sender<Duration>>,
}

struct Shared {
    backend: Backend,
    logins: Semaphore,
    login_limit: AtomicUsize,
}

impl Pipes {
    pub fn new(job: AgentJob) -> Self {
        let logins = Semaphore::new(MAX_LOGINS_AT_ONCE);
        let shared = Arc::new(Shared {
            backend: Backend::new(job),
            logins,
            login_limit: MAX_LOGINS_AT_ONCE.into(),
        });
        Self { shared, tasks: JoinSet::new(), end_requests: HashMap::new() }
    }

    fn end(&mut self, host: HostId, limit: Duration) {
        // The command may have ended already, and then nobody receives this.
        if let Some(request) = self.end_requests.remove(&host) {
            request.send(limit).ok();
        }
    }
}

#[async_trait]
impl Transport for Pipes {
    fn launch(&mut self, hosts: Vec<HostAgents>, events: EventSender) -> Result<(), Error> {
        os::raise_file_limit();
        while self.tasks.try_join_next().is_some() {}
        let ids = hosts.iter().map(|it| it.host).collect();
        let of_all = Commands::of(ids);
        for (index, HostAgents { host, agents }) in hosts.into_iter().enumerate() {
            // Hosts that are being created become ready one by one, and none waits for another.
            let (commands, index) = match self.shared.backend.job.acquisition {
                Some(_) => (Commands::of(vec![host]), 0),
                None => (Arc::clone(&of_all), index),
            };
            let (request, end_request) = oneshot::channel();
            self.end_requests.insert(host, request);
            let shared = Arc::clone(&self.shared);
            let (events, was_dropped) = (events.clone(), Arc::default());
            let command = HostCommand { shared, events, host, agent: agents[0], was_dropped };
            self.tasks.spawn(command.run(commands, index, end_request));
        }
        Ok(())
    }

    fn abandon(&mut self, host: HostId, is_connected: bool) {
        self.end(host, if is_connected { SHORT_EXIT_TIMEOUT } else { Duration::ZERO });
    }

    async fn close(&mut self) {
        for host in self.end_requests.keys().copied().collect::<Vec<_>>() {
            self.end(host, EXIT_TIMEOUT);
        }
        while self.tasks.join_next().await.is_some() {}
    }
}

/// The commands of one launch. The first host that needs its own asks the runner for all.
struct Commands {
    hosts: Vec<HostId>,
    /// `None` if the runner has failed, which ends the job.
    invocation: OnceCell<Option<Invocation>>,
}

impl Commands {
    fn of(hosts: Vec<HostId>) -> Arc<Self> {
        Arc::new(Self { hosts, invocation: OnceCell::new() })
    }
}

/// The command of one host.
struct HostCommand {
    shared: Arc<Shared>,
    events: EventSender,
    host: HostId,
    agent: AgentId,
    /// One of the launcher's lines has told of a dropped login.
    was_dropped: Arc<AtomicBool>,
}

/// How a command's stdout came to its end.
enum Ending {
    NoAgent,
    /// The host said why it cannot run an agent.
    Refused(Error),
    Disconnected(Error),
}

impl HostCommand {
    async fn run(
        self,
        commands: Arc<Commands>,
        index: usize,
        mut end_request: oneshot::Receiver<Duration>,
    ) {
        let started = tokio::select! {
            biased;
            _ = &mut end_request => None,
            started = self.start(&commands, index) => started,
        };
        let Some((mut child, streams, mut login)) = started else { return };
        let Streams { stdin, stdout, stderr } = streams;
        let mut reading_stderr = std::pin::pin!(self.read_stderr(stderr));
        let mut has_read_stderr = false;
        let ending = {
            let mut serving = std::pin::pin!(self.serve(stdin, stdout, &mut login));
            loop {
                tokio::select! {
                    ending = &mut serving => break ending,
                    () = &mut reading_stderr, if !has_read_stderr => has_read_stderr = true,
                    limit = &mut end_request => {
                        let ending = child.end(limit.unwrap_or_default());
                        // Stderr is still read, for the last lines of the agent's log.
                        let reading = async {
                            if !has_read_stderr {
                                reading_stderr.await;
                            }
                            std::future::pending().await
                        };
                        return tokio::select! { biased; () = reading => {}, _ = ending => {} };
                    }
                }
            }
        };
        if let Ending::Refused(error) = ending {
            self.report_disconnected(error);
            child.end(LATE_EXIT_TIMEOUT).await;
            return;
        }
        timeout(LATE_EXIT_TIMEOUT, child.wait()).await.or_log("wait for a launcher to exit");
        if !has_read_stderr {
            timeout(STDERR_TIMEOUT, reading_stderr).await.or_log("read all of stderr");
        }
        let status = child.end(Duration::ZERO).await;
        tokio::select! {
            () = self.shared.backend.flush_lines() => {}
            _ = end_request => return,
        }
        if let Some(login) = login.filter(|_| self.was_dropped.load(Ordering::Relaxed)) {
            self.slow_down(login);
        }
        self.report_ending(ending, status);
    }

    /// Waits for the host and for a turn to log in, and starts the command. A failure has been reported.
    async fn start(
        &self,
        commands: &Commands,
        index: usize,
    ) -> Option<(Child, Streams, Option<SemaphorePermit<'_>>)> {
        let Shared { backend, logins, .. } = &*self.shared;
        let provided = backend.provide(self.host, &self.events).await;
        provided.map_err(|error| self.report_disconnected(error)).ok()?;
        let ask_runner = || async {
            let hosts = commands.hosts.clone();
            let invocation = backend.invocation(move |job| job.invocation(&hosts, &[])).await;
            invocation.map_err(|error| self.events.send(MachineInput::Fatal(error))).ok()
        };
        let invocation = commands.invocation.get_or_init(ask_runner).await.as_ref()?;
        let login = logins.acquire().await.or_log("wait for a turn to log in");
        // On this machine the command may be a user's wrapper script, which needs a real pipe.
        let is_local = backend.job.runner.capabilities().local_only;
        let stdout_kind = if is_local { StdoutKind::Pipe } else { StdoutKind::Socket };
        let spawned = match invocation.commands.get(index) {
            Some(command) => backend.spawn(command, stdout_kind).await,
            None => Err(Error::cluster("the runner gave no command for this host")),
        };
        let (child, streams) = spawned.map_err(|error| self.report_disconnected(error)).ok()?;
        Some((child, streams, login))
    }

    /// Passes on the launcher's lines.
    async fn read_stderr(&self, mut stderr: BufReader<ChildStderr>) {
        while let Some(line) = child::next_line(&mut stderr).await {
            let was_dropped = Arc::clone(&self.was_dropped);
            self.shared.backend.report_line(&self.events, Some(self.host), line, move |remark| {
                was_dropped.fetch_or(remark == Remark::LoginDropped, Ordering::Relaxed);
            });
        }
    }

    /// Skips the output of login scripts, sends the executable if the host asks for it, and then
    /// passes on the agent's messages. `login` is given back once the agent has started.
    async fn serve(
        &self,
        mut stdin: ChildStdin,
        mut stdout: BufReader<pipe::Receiver>,
        login: &mut Option<SemaphorePermit<'_>>,
    ) -> Ending {
        loop {
            let Some(line) = child::next_line(&mut stdout).await else { return Ending::NoAgent };
            let Some(Announcement { status, .. }) = Announcement::parse(&line) else { continue };
            if let Err(error) = bootstrap::check(&status) {
                return Ending::Refused(error);
            }
            if status != Bootstrap::NeedsExecutable {
                break;
            }
            // If this fails, the host says why.
            let sent =
                child::send_executable(&self.shared.backend.job.executable, &mut stdin).await;
            sent.or_log("send the executable");
        }
        *login = None;
        let mut receiver = Receiver::new(stdout, None);
        match receiver.receive().await {
            Ok(hello) => self.events.connected(self.agent, hello, Sender::spawn(stdin, None)),
            Err(error) => return Ending::Disconnected(connection_error(self.agent, &error)),
        }
        Ending::Disconnected(self.events.forward(self.agent, receiver).await)
    }

    /// Lowers the number of logins at once, by not giving this one's permit back.
    fn slow_down(&self, login: SemaphorePermit<'_>) {
        let lower = |limit| (limit > MIN_LOGINS_AT_ONCE).then(|| limit - 1);
        if self.shared.login_limit.fetch_update(Ordering::Relaxed, Ordering::Relaxed, lower).is_ok()
        {
            login.forget();
        }
    }

    fn report_ending(&self, ending: Ending, status: Option<ExitStatus>) {
        let error = match ending {
            Ending::Refused(error) | Ending::Disconnected(error) => error,
            Ending::NoAgent => {
                let (launcher, how) =
                    (self.shared.backend.job.runner.name(), child::describe_exit(status));
                Error::cluster(format!("{launcher} {how} before an agent had started"))
                    .hint("check that a simple command runs on that host through the same launcher")
            }
        };
        self.report_disconnected(error);
    }

    fn report_disconnected(&self, error: Error) {
        self.events.send(MachineInput::Disconnected { agent: self.agent, error });
    }
}
