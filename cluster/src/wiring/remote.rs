//! Runs a list of commands on each host, over one connection each, and splits up their output.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use launch_runner_core::limits::MAX_FILE_BYTES;
use launch_runner_core::{Command, Error, Job, Remark, Runner, Start, escape};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::Semaphore;

use super::Options;
use crate::hostlist;

/// macOS allows a process 256 open files unless told otherwise, and a connection takes up to three.
const MAX_CONNECTIONS: usize = 64;

/// Sets the commands' output apart from whatever a login prints.
const MARK: &str = "@launch@";

/// What one command did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct CommandResult {
    pub status: i32,
    pub text: String,
}

impl CommandResult {
    /// The status and the last line of output, for a message.
    pub fn summary(&self) -> String {
        match self.text.lines().map(str::trim).rfind(|line| !line.is_empty()) {
            Some(line) => format!("exit {}: {}", self.status, printable(line)),
            None => format!("exit {}", self.status),
        }
    }
}

/// What came back from one host.
#[derive(Clone, Debug, Default)]
pub(super) struct Reply {
    /// Whether its shell started.
    pub reached: bool,
    /// The commands that ended, in order.
    pub results: Vec<CommandResult>,
    /// Why the other commands have no result, if the connection failed.
    pub connection_error: String,
}

/// How a list of commands is run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mode {
    /// All of them, keeping only their stdout.
    Query,
    /// All of them, keeping their stderr too.
    Test,
    /// Until one fails, keeping their stderr too.
    Change,
}

/// Runs each host's commands, on all hosts at once. A host with none is not contacted.
pub(super) async fn run(
    runner: &dyn Runner,
    options: &Options,
    mode: Mode,
    work: impl IntoIterator<Item = (&str, &[impl AsRef<str> + 'static])>,
) -> Result<Vec<Reply>, Error> {
    let mut invocations = Vec::new();
    for (login, commands) in work {
        let mut job =
            Job::new("sh", [hostlist::host(login)?]).args(["-c", &script(commands, mode)]);
        job.start = Start::PerHost;
        job.ssh_port = options.ssh_port;
        job.launcher_args.clone_from(&options.launcher_args);
        invocations.push(if commands.is_empty() { None } else { Some(runner.get_cmd(&job)?) });
    }
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let start = |command: &Command| {
        let (command, permits, timeout) = (command.clone(), permits.clone(), options.timeout);
        tokio::spawn(async move {
            let _permit = permits.acquire().await;
            capture(&command, timeout).await
        })
    };
    let tasks: Vec<_> =
        invocations.iter().map(|it| it.as_ref()?.commands.first().map(start)).collect();
    let mut replies = Vec::new();
    for task in tasks {
        replies.push(match task {
            Some(task) => {
                task.await.map_err(|error| Error::cluster(error.to_string()))?.reply(runner)
            }
            None => Reply::default(),
        });
    }
    Ok(replies)
}

/// The commands are not quoted, so they must never hold unchecked text from a user or a host.
pub(super) fn script(commands: &[impl AsRef<str>], mode: Mode) -> String {
    let errors = if mode == Mode::Query { "2>/dev/null" } else { "2>&1" };
    let stop = if mode == Mode::Change { "; [ $s = 0 ] || exit 0" } else { "" };
    let step =
        |command: &str| format!("; {{ {command}; }} {errors}; s=$?; echo; echo {MARK}$s{stop}");
    let steps: String = commands.iter().map(AsRef::as_ref).map(step).collect();
    format!("PATH=$PATH:/usr/sbin:/sbin; echo; echo {MARK}{steps}")
}

/// The results in the output of a [`script`], or nothing if it never started.
pub(super) fn results(output: &str) -> Option<Vec<CommandResult>> {
    let mut lines = output.lines();
    lines.find(|line| *line == MARK)?;
    let (mut results, mut text) = (Vec::new(), String::new());
    for line in lines {
        match line.strip_prefix(MARK).and_then(|status| status.parse().ok()) {
            Some(status) => results.push(CommandResult { status, text: std::mem::take(&mut text) }),
            None => text.extend([line, "\n"]),
        }
    }
    Some(results)
}

struct Captured {
    stdout: Vec<u8>,
    stderr: Vec<u8>,
    /// How the command ended, or why it did not.
    end: Result<std::process::ExitStatus, String>,
}

impl Captured {
    fn reply(self, runner: &dyn Runner) -> Reply {
        let stderr = String::from_utf8_lossy(&self.stderr);
        let matters = |line: &&str| !line.is_empty() && runner.classify(line) != Remark::Noise;
        let connection_error = match (self.end, stderr.lines().map(str::trim).rfind(matters)) {
            (Err(reason), _) => reason,
            (Ok(_), Some(line)) => printable(line),
            (Ok(status), None) => format!("{} ended early ({status})", runner.name()),
        };
        let results = results(&String::from_utf8_lossy(&self.stdout));
        Reply { reached: results.is_some(), results: results.unwrap_or_default(), connection_error }
    }
}

async fn capture(command: &Command, timeout: Duration) -> Captured {
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    let exchange = async {
        let mut child = (command.to_tokio().kill_on_drop(true))
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        tokio::try_join!(
            drain(child.stdout.take(), &mut stdout),
            drain(child.stderr.take(), &mut stderr)
        )?;
        child.wait().await
    };
    let end = match tokio::time::timeout(timeout, exchange).await {
        Ok(end) => {
            end.map_err(|error| format!("cannot run {}: {error}", command.program.display()))
        }
        Err(_) => Err(format!("no answer within {timeout:?}")),
    };
    Captured { stdout, stderr, end }
}

async fn drain(pipe: Option<impl AsyncRead + Unpin>, into: &mut Vec<u8>) -> std::io::Result<()> {
    match pipe {
        Some(pipe) => pipe.take(MAX_FILE_BYTES).read_to_end(into).await.map(drop),
        None => Ok(()),
    }
}

/// Escapes control characters, since a host's output is shown on the user's terminal.
fn printable(line: &str) -> String {
    escape::line(&String::from_iter(line.chars().take(300)))
}
