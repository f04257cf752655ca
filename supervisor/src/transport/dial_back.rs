//! The transport for backends such as Slurm: one command starts many agents. Each announces itself
//! on that command's stdout, and then opens a TCP connection to the head.

use std::collections::HashSet;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use launch_runner_core::{Command, Error, Input, Invocation, async_trait};
use tokio::io::AsyncBufRead;
use tokio::process::ChildStdin;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::backend::Backend;
use super::child::{self, StdoutKind, Streams};
use super::listener::AgentListener;
use super::{
    AgentJob, EXIT_TIMEOUT, EventSender, HostAgents, SHORT_EXIT_TIMEOUT, Transport, bootstrap,
};
use crate::machine::MachineInput;
use crate::model::{AgentId, HostId};
use crate::os::{self, OrLog};
use crate::protocol::announce::{Announcement, Bootstrap};

/// How long the output of a launcher that has exited is still read.
const OUTPUT_TIMEOUT: Duration = Duration::from_millis(200);

pub struct DialBack {
    backend: Arc<Backend>,
    tasks: JoinSet<()>,
    /// Tells the commands to end, and how long they may take to do so by themselves.
    end_request: watch::Sender<Duration>,
    has_lost_a_host: bool,
}

impl DialBack {
    pub fn new(job: AgentJob) -> Self {
        let end_request = watch::Sender::default();
        Self {
            backend: Arc::new(Backend::new(job)),
            tasks: JoinSet::new(),
            end_request,
            has_lost_a_host: false,
        }
    }
}

#[async_trait]
impl Transport for DialBack {
    fn launch(&mut self, hosts: Vec<HostAgents>, events: EventSender) -> Result<(), Error> {
        os::raise_file_limit();
        while self.tasks.try_join_next().is_some() {}
        let agents = hosts.iter().map(|host| host.agents.len()).sum();
        let listener = AgentListener::open(agents, events.clone())?;
        let arguments = listener.arguments(&self.backend.job.head_addresses);
        let (backend, mut end_request) = (Arc::clone(&self.backend), self.end_request.subscribe());
        self.tasks.spawn(async move {
            let hosts = tokio::select! {
                biased;
                _ = end_request.changed() => return,
                provided = provide_all(&backend, hosts, &events) => provided,
            };
            if hosts.is_empty() {
                return;
            }
            let ids: Vec<_> = hosts.iter().map(|it| it.host).collect();
            let invocation = tokio::select! {
                biased;
                _ = end_request.changed() => return,
                result = backend.invocation(move |job| job.invocation(&ids, &arguments)) => result,
            };
            let invocation = match invocation {
                Ok(invocation) => invocation,
                Err(error) => return events.send(MachineInput::Fatal(error)),
            };
            let launch = Arc::new(Launch { backend, hosts, invocation, listener, events });
            let run = |index| Arc::clone(&launch).run(index, end_request.clone());
            let commands: JoinSet<_> = (0..launch.invocation.commands.len()).map(run).collect();
            commands.join_all().await;
        });
        Ok(())
    }

    fn abandon(&mut self, _host: HostId, _is_connected: bool) {
        self.has_lost_a_host = true;
    }

    async fn close(&mut self) {
        let has_lost_a_host = std::mem::take(&mut self.has_lost_a_host);
        self.end_request.send_replace(if has_lost_a_host {
            SHORT_EXIT_TIMEOUT
        } else {
            EXIT_TIMEOUT
        });
        while self.tasks.join_next().await.is_some() {}
    }
}

/// Waits for the hosts that the backend creates. Gives those of `hosts` that exist, and reports the
/// others as lost.
async fn provide_all(
    backend: &Arc<Backend>,
    mut hosts: Vec<HostAgents>,
    events: &EventSender,
) -> Vec<HostAgents> {
    if backend.job.acquisition.is_none() {
        return hosts;
    }
    let provide = |HostAgents { host, agents }| {
        let (backend, events) = (Arc::clone(backend), events.clone());
        async move {
            let error = backend.provide(host, &events).await.err()?;
            events.send(MachineInput::Disconnected { agent: agents[0], error });
            Some(host)
        }
    };
    let failed = hosts.iter().cloned().map(provide).collect::<JoinSet<_>>().join_all().await;
    let failed: HashSet<_> = failed.into_iter().flatten().collect();
    hosts.retain(|it| !failed.contains(&it.host));
    hosts
}

/// One run of the backend.
struct Launch {
    backend: Arc<Backend>,
    /// In the order in which the backend was given them.
    hosts: Vec<HostAgents>,
    invocation: Invocation,
    listener: AgentListener,
    events: EventSender,
}

impl Launch {
    async fn run(self: Arc<Self>, index: usize, mut end_request: watch::Receiver<Duration>) {
        let command = &self.invocation.commands[index];
        let spawned = tokio::select! {
            biased;
            _ = end_request.changed() => return,
            spawned = self.backend.spawn(command, StdoutKind::Pipe) => spawned,
        };
        let (mut child, Streams { stdin, stdout, stderr }) = match spawned {
            Ok(spawned) => spawned,
            Err(error) => return self.report_exit(command, error, false),
        };
        let mut readers = JoinSet::new();
        readers.spawn(Arc::clone(&self).read_stdout(stdout, stdin));
        readers.spawn(Arc::clone(&self).read_stderr(stderr));
        let status = tokio::select! {
            status = child.wait() => status,
            _ = end_request.changed() => {
                let limit = *end_request.borrow();
                child.end(limit).await;
                return;
            }
        };
        let program = Path::new(&command.program).file_name().unwrap_or_default();
        let error =
            Error::cluster(format!("{} {}", program.display(), child::describe_exit(status)))
                .hint("--dry-run shows its command line, and -v all that it prints");
        // A kill is reported at once, so that it arrives before the exits of the ranks, which Slurm
        // now kills. Any other exit is reported after the output that explains it.
        let was_killed = status.is_some_and(|status| status.signal() == Some(libc::SIGKILL));
        if !was_killed {
            timeout(OUTPUT_TIMEOUT, readers.join_all())
                .await
                .or_log("read a launcher's last output");
            tokio::select! {
                () = self.backend.flush_lines() => {}
                _ = end_request.changed() => return,
            }
        }
        self.report_exit(command, error, was_killed);
    }

    fn report_exit(&self, command: &Command, error: Error, was_killed: bool) {
        let named: HashSet<&String> = command.hosts.iter().collect();
        let is_served = |host: &HostId| {
            let listed = self.backend.job.job.hosts().get(host.0);
            named.is_empty() || listed.is_none_or(|it| named.contains(&it.name))
        };
        let hosts = self.hosts.iter().map(|it| it.host).filter(is_served).collect();
        self.events.send(MachineInput::LauncherExited { hosts, error, was_killed });
    }

    async fn read_stderr(self: Arc<Self>, mut stderr: impl AsyncBufRead + Unpin) {
        while let Some(line) = child::next_line(&mut stderr).await {
            self.backend.report_line(&self.events, None, line, drop);
        }
    }

    /// An announcement is believed only here, since only the agents' own processes write here.
    async fn read_stdout(
        self: Arc<Self>,
        mut stdout: impl AsyncBufRead + Unpin,
        stdin: ChildStdin,
    ) {
        let mut stdin = Some(stdin);
        let mut copies = JoinSet::new();
        while let Some(line) = child::next_line(&mut stdout).await {
            let Some((host, agent, status)) = self.parse_announcement(&line) else {
                self.backend.report_line(&self.events, None, line, drop);
                continue;
            };
            match (bootstrap::check(&status), status) {
                (Err(error), _) => self.report_failed_start(agent, error),
                (_, Bootstrap::Started { key: Some(key), .. }) => self.listener.expect(key, agent),
                (_, Bootstrap::NeedsExecutable) if self.backend.job.input() == Input::Detour => {
                    copies.spawn(Arc::clone(&self).copy_by_detour(host, agent));
                }
                // The launcher copies its stdin to every host, so one copy serves all that ask.
                (_, Bootstrap::NeedsExecutable) => {
                    if let Some(mut stdin) = stdin.take() {
                        let executable = Arc::clone(&self.backend.job.executable);
                        copies.spawn(async move {
                            child::send_executable(&executable, &mut stdin)
                                .await
                                .or_log("send the executable");
                        });
                    }
                }
                _ => {}
            }
        }
    }

    fn parse_announcement(&self, line: &str) -> Option<(HostId, AgentId, Bootstrap)> {
        let Announcement { host, local, status } = Announcement::parse(line)?;
        let HostAgents { host, agents } = self.hosts.get(host)?;
        Some((*host, *agents.get(local as usize)?, status))
    }

    /// Sends the executable with a command of its own, for a launcher that passes no stdin on.
    async fn copy_by_detour(self: Arc<Self>, host: HostId, agent: AgentId) {
        let copy = async {
            let invocation =
                self.backend.invocation(move |job| job.copying_invocation(host)).await?;
            for command in &invocation.commands {
                let (mut child, Streams { mut stdin, stdout: _stdout, mut stderr }) =
                    self.backend.spawn(command, StdoutKind::Pipe).await?;
                child::send_executable(&self.backend.job.executable, &mut stdin)
                    .await
                    .or_log("send the executable");
                drop(stdin);
                if !child.wait().await.is_some_and(|status| status.success()) {
                    let reason = timeout(OUTPUT_TIMEOUT, child::next_line(&mut stderr)).await;
                    let reason = reason.ok().flatten().unwrap_or_default();
                    return Err(bootstrap::cannot_write(&format!("launch to its cache: {reason}")));
                }
            }
            Ok(())
        };
        if let Err(error) = copy.await {
            self.report_failed_start(agent, error);
        }
    }

    fn report_failed_start(&self, agent: AgentId, error: Error) {
        self.events.send(MachineInput::Disconnected { agent, error });
    }
}
