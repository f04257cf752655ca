//! A running plug-in, with which lines are exchanged under a time limit.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};

/// Room for a command for each of the most hosts that a job can have.
const MAX_ANSWER_BYTES: u64 = 256 << 20;
/// How much of the end of a plug-in's stderr an error shows.
const MAX_STDERR_BYTES: usize = 2048;
/// How long a plug-in that has closed its stdout has to finish writing to stderr.
const STDERR_TIMEOUT: Duration = Duration::from_secs(1);
/// How soon a call without a time limit notices that nobody waits for it any more.
const CANCEL_INTERVAL: Duration = Duration::from_millis(20);

/// A running plug-in. It is killed on drop, with whatever it started.
///
/// Each pipe has a thread, so that a plug-in which neither reads nor writes blocks nobody.
#[derive(Debug)]
pub(super) struct PluginProcess {
    child: Child,
    status: Option<ExitStatus>,
    requests: Option<Sender<Vec<u8>>>,
    answers: Receiver<Vec<u8>>,
    stderr_tail: Receiver<String>,
}

impl PluginProcess {
    pub fn start(command: &mut Command) -> io::Result<Self> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.process_group(0).spawn()?;
        let pipes = (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let (requests, to_write) = mpsc::channel::<Vec<u8>>();
        let (answer_sender, answers) = mpsc::sync_channel(0);
        let (stderr_sender, stderr_tail) = mpsc::channel();
        let this = Self { child, status: None, requests: Some(requests), answers, stderr_tail };
        let (Some(mut stdin), Some(stdout), Some(stderr)) = pipes else {
            return Err(io::ErrorKind::BrokenPipe.into());
        };
        thread::Builder::new()
            .spawn(move || to_write.iter().try_for_each(|line| stdin.write_all(&line)))?;
        thread::Builder::new()
            .spawn(move || lines(stdout).try_for_each(|line| answer_sender.send(line)))?;
        thread::Builder::new().spawn(move || stderr_sender.send(tail(stderr)))?;
        Ok(this)
    }

    pub fn send(&self, line: Vec<u8>) {
        // If the plug-in has exited, `receive` reports that.
        if let Some(requests) = &self.requests {
            let _ = requests.send(line);
        }
    }

    pub fn close_stdin(&mut self) {
        self.requests = None;
    }

    /// The next line. An error is the reason, worded to follow "the plug-in PATH".
    pub fn receive(&mut self, limit: Duration) -> Result<Vec<u8>, String> {
        let received = self.answers.recv_timeout(limit);
        self.check(received, limit)
    }

    /// [`receive`](Self::receive) with no time limit, for as long as `is_wanted` says.
    pub fn receive_while(&mut self, is_wanted: impl Fn() -> bool) -> Result<Vec<u8>, String> {
        loop {
            match self.answers.recv_timeout(CANCEL_INTERVAL) {
                Err(RecvTimeoutError::Timeout) if is_wanted() => {}
                received => return self.check(received, CANCEL_INTERVAL),
            }
        }
    }

    fn check(
        &mut self,
        received: Result<Vec<u8>, RecvTimeoutError>,
        limit: Duration,
    ) -> Result<Vec<u8>, String> {
        let error = match received {
            Ok(line) if line.len() as u64 == MAX_ANSWER_BYTES => {
                return Err(format!("gave an answer of more than {} MiB", MAX_ANSWER_BYTES >> 20));
            }
            Ok(line) => return Ok(line),
            Err(error) => error,
        };
        let timed_out = error == RecvTimeoutError::Timeout;
        if timed_out {
            self.kill_and_wait();
        }
        let stderr_tail = self.stderr_tail.recv_timeout(STDERR_TIMEOUT).unwrap_or_default();
        let mut reason = match self.kill_and_wait().map(|status| (status.code(), status.signal())) {
            Some((Some(code), _)) => format!("exited with code {code} and no answer"),
            Some((_, Some(signal))) if !timed_out => format!("was killed by signal {signal}"),
            _ => format!("gave no answer in {limit:?}"),
        };
        for line in stderr_tail.lines() {
            reason.extend(["\n  ", line]);
        }
        Err(reason)
    }

    fn kill_and_wait(&mut self) -> Option<ExitStatus> {
        if self.status.is_none() {
            // Until it is reaped, no other group can have its number.
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.kill();
            self.status = self.child.wait().ok();
        }
        self.status
    }
}

impl Drop for PluginProcess {
    fn drop(&mut self) {
        self.kill_and_wait();
    }
}

/// On Linux, has `command` killed if its caller exits without waiting for it, as after Ctrl-C.
pub(super) fn end_with_this_thread(_command: &mut Command) {
    #[cfg(target_os = "linux")]
    // SAFETY: it makes one system call.
    unsafe {
        _command
            .pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?))
    };
}

fn lines(pipe: impl Read) -> impl Iterator<Item = Vec<u8>> {
    let mut reader = BufReader::new(pipe);
    std::iter::from_fn(move || {
        let mut line = Vec::new();
        let count = reader.by_ref().take(MAX_ANSWER_BYTES).read_until(b'\n', &mut line).ok()?;
        (count > 0).then_some(line)
    })
}

/// The end of the output of `pipe`, without control characters.
fn tail(mut pipe: impl Read) -> String {
    let mut kept = Vec::new();
    let mut buffer = [0; 4096];
    while let Ok(count @ 1..) = pipe.read(&mut buffer) {
        kept.extend(buffer.iter().take(count));
        kept.drain(..kept.len().saturating_sub(MAX_STDERR_BYTES));
    }
    String::from_utf8_lossy(&kept)
        .trim()
        .replace(|c: char| crate::escape::is_unprintable(c) && c != '\n', " ")
}
