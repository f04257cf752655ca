//! `--on-event`: a shell command that the head runs at each start, failure, restart, requeue
//! and end.
//!
//! The command has a process group and an output file of its own. So it outlives Ctrl-C and the
//! head, and a reader of the job's output does not wait for it.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};

use launch_runner_core::{Error, shell};
use launch_supervisor::Event;

use crate::events::{Message, Translator};
use crate::{caller, console};

/// How long after its event a command waits for the one before, so that quick ones run in order.
const ORDER_TIMEOUT: Duration = Duration::from_secs(1);
/// How long `launch` waits for the commands before it exits. A scheduler may then kill them.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
/// While this many commands are running, only the end starts another.
const MAX_RUNNING: usize = 64;
/// How much of the end of a failed command's output is searched for its last line.
const QUOTED_BYTES: u64 = 500;

/// The thread that starts the commands. It ends once the subscriber has been dropped.
pub struct Hooks(JoinHandle<Vec<Receiver<()>>>);

impl Hooks {
    /// Also gives the subscriber to the job's events.
    pub fn start(
        commands: OsString,
        id: &str,
        name: Option<&str>,
    ) -> Result<(Self, impl FnMut(Event) + Send + use<>), Error> {
        let (queue, messages) = mpsc::channel();
        let thread = Builder::new()
            .spawn(move || run_all(&commands, &messages))
            .map_err(|error| Error::cluster(format!("cannot start a thread: {error}")))?;
        let (mut job, mut queue) = (Translator::new(id, name), Some(queue));
        let (mut sequence, mut is_head) = (0, true);
        let subscriber = move |event| {
            // Every instance of a joined job has the same options, and sees the same events.
            if let Event::Joined(id) = &event {
                is_head = *id == job.id;
            }
            for mut message in job.translate(&event) {
                let Some(queue) = queue.as_ref().filter(|_| is_head) else { break };
                message.sequence = sequence;
                sequence += u32::from(queue.send((Instant::now(), message)).is_ok());
            }
            queue.take_if(|_| matches!(event, Event::Ended { .. }));
        };
        Ok((Self(thread), subscriber))
    }

    /// Returns when every command has started, and has ended or has had a short time to.
    pub fn finish(self) {
        let deadline = Instant::now() + EXIT_TIMEOUT;
        for running in self.0.join().unwrap_or_default() {
            wait(&running, deadline);
        }
    }
}

/// Gives a channel for each command that may still run, which closes when it has ended.
fn run_all(commands: &OsString, messages: &Receiver<(Instant, Message)>) -> Vec<Receiver<()>> {
    let mut running: Vec<Receiver<()>> = Vec::new();
    for (at, message) in messages {
        running.last().inspect(|previous| wait(previous, at + ORDER_TIMEOUT));
        running.retain(|it| it.try_recv() == Err(TryRecvError::Empty));
        let event = message.event;
        let started = match running.len() < MAX_RUNNING || event == "end" {
            true => spawn(commands),
            false => Err(io::Error::other(format!("{MAX_RUNNING} earlier ones are still running"))),
        };
        let (is_running, ended) = mpsc::channel();
        // Writing to the command and to stderr can both block, so they get a thread.
        let thread = Builder::new().spawn(move || {
            let ran = started.and_then(|(child, output)| complete(child, output, &message));
            if let Err(error) = ran {
                console::warn(format_args!(
                    "the --on-event command failed at the {event}: {error}"
                ));
            }
            drop(is_running);
        });
        running.extend(thread.is_ok().then_some(ended));
    }
    running
}

fn wait(running: &Receiver<()>, deadline: Instant) {
    // Nothing is sent, so this returns when the command has ended or the time is up.
    running.recv_timeout(deadline.saturating_duration_since(Instant::now())).unwrap_or(());
}

/// Gives the file that its output goes to, unless the disk has no room for one.
fn spawn(commands: &OsString) -> io::Result<(Child, Option<File>)> {
    let output = tempfile::tempfile().ok();
    let stream = || output.as_ref().map_or(Ok(Stdio::null()), |it| it.try_clone().map(Stdio::from));
    let mut command = Command::new("/bin/sh");
    // The text may hold a secret, such as a webhook's address, so it is on no command line of ours.
    command.args(["-c", r#"eval "unset LAUNCH_ON_EVENT; $LAUNCH_ON_EVENT""#, "on-event"]);
    command.env_clear().envs(&caller::current().env).env("LAUNCH_ON_EVENT", commands);
    command.stdin(Stdio::piped()).stdout(stream()?).stderr(stream()?).process_group(0);
    Ok((command.spawn()?, output))
}

fn complete(mut child: Child, output: Option<File>, message: &Message) -> io::Result<()> {
    // A command need not read its stdin.
    child.stdin.take().map(|mut stdin| stdin.write_all(message.line().as_bytes()));
    let status = child.wait()?;
    if status.success() {
        return Ok(());
    }
    let words = output.and_then(|it| last_line(&it)).map(|line| format!(": {line}"));
    let code = shell::exit_code(status);
    Err(io::Error::other(format!("exit code {code}{}", words.unwrap_or_default())))
}

fn last_line(output: &File) -> Option<String> {
    let length = output.metadata().ok()?.len();
    let mut end = vec![0; length.min(QUOTED_BYTES) as usize];
    output.read_exact_at(&mut end, length.saturating_sub(QUOTED_BYTES)).ok()?;
    String::from_utf8_lossy(&end).trim_end().lines().last().map(str::to_owned)
}
