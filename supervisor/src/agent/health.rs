//! Waiting for a process to pass its health check.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use launch_runner_core::escape;
use launch_runner_core::process::{HealthCheck, Probe};
use rustix::process::{Pid, WaitOptions, waitpid};

use super::prepare::StartContext;
use crate::os::{self, OrLog, signal};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const COMMAND_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The health check of one process.
pub struct Checker {
    pub check: HealthCheck,
    /// The directory and the variables of the process.
    pub context: StartContext,
    /// Its sender is dropped once the result no longer matters.
    pub wanted: Receiver<()>,
}

impl Checker {
    pub fn starts_processes(&self) -> bool {
        matches!(self.check.probe, Probe::Command(_))
    }

    /// Tries until the check passes, the time is up, or it is no longer wanted. The error says
    /// how long it has waited, and what the last try found.
    pub fn wait(&self) -> Result<(), String> {
        let deadline = Instant::now() + self.check.timeout;
        let (mut pause, mut earlier) = (FIRST_PAUSE, None);
        loop {
            let Err(found) = self.try_once(deadline) else { return Ok(()) };
            // A try that the deadline has cut short says less than the one before it.
            let found = earlier.take().filter(|_| Instant::now() >= deadline).unwrap_or(found);
            if !self.pause(pause, deadline) {
                let limit = humantime::format_duration(self.check.timeout);
                return Err(format!("within {limit} ({found})"));
            }
            (pause, earlier) = ((pause * 3 / 2).min(LONGEST_PAUSE), Some(found));
        }
    }

    /// Says whether there is still a reason to go on afterwards.
    fn pause(&self, length: Duration, deadline: Instant) -> bool {
        let left = deadline.saturating_duration_since(Instant::now());
        !left.is_zero()
            && self.wanted.recv_timeout(length.min(left)) == Err(RecvTimeoutError::Timeout)
    }

    fn try_once(&self, deadline: Instant) -> Result<(), String> {
        let HealthCheck { address, path, .. } = &self.check;
        match &self.check.probe {
            Probe::Port => match TcpStream::connect_timeout(address, REQUEST_TIMEOUT) {
                Ok(_) => Ok(()),
                Err(error) => Err(format!("{address}: {error}")),
            },
            // The agent's loop reads the output, and cancels this check when a line matches.
            Probe::Log(pattern) => Err(format!("no line has matched `{}`", escape::line(pattern))),
            Probe::Command(commands) => match self.run(commands, deadline) {
                Ok(Some(0)) => Ok(()),
                Ok(Some(code)) => Err(format!("the check's command exited with code {code}")),
                Ok(None) => Err("the check's command did not exit by itself".to_owned()),
                Err(error) => Err(format!("the check's command cannot be run: {error}")),
            },
            _ => match status(&self.check) {
                Ok(status) if status == "200" => Ok(()),
                Ok(status) => Err(format!("http://{address}{path}: status {status}")),
                Err(error) => Err(format!("http://{address}{path}: {error}")),
            },
        }
    }

    /// Gives the exit code of `commands`, or `None` if they were killed.
    fn run(&self, commands: &str, deadline: Instant) -> io::Result<Option<i32>> {
        let null = || File::options().read(true).write(true).open("/dev/null").map(OwnedFd::from);
        let shell = self.context.shell();
        let pid = os::spawn(os::SpawnRequest {
            program: &shell,
            argv: vec![shell.as_os_str(), "-c".as_ref(), "--".as_ref(), commands.as_ref()],
            env: &self.context.env,
            cwd: &self.context.cwd,
            streams: [null()?, null()?, null()?],
            cpus: &[],
            memory_nodes: &[],
            stage: None,
            is_cancelled: &Arc::default(),
        })?;
        let mut options = WaitOptions::NOHANG;
        loop {
            match waitpid(Pid::from_raw(pid), options) {
                Ok(Some((_, status))) => return Ok(status.exit_status()),
                Ok(None) | Err(rustix::io::Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
            if !self.pause(COMMAND_POLL_INTERVAL, deadline) {
                signal::send(-pid, libc::SIGKILL);
                options = WaitOptions::empty();
            }
        }
    }
}

fn status(check: &HealthCheck) -> io::Result<String> {
    let mut stream = TcpStream::connect_timeout(&check.address, REQUEST_TIMEOUT)?;
    stream.set_read_timeout(Some(REQUEST_TIMEOUT))?;
    let (path, host) = (&check.path, check.address);
    let request = format!("GET {path} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n");
    stream.write_all(request.as_bytes())?;
    let mut start = [0; b"HTTP/1.1 200".len()];
    stream.read_exact(&mut start)?;
    // Closing with the rest unread would reset the connection, which servers log as an error.
    io::copy(&mut stream.take(1 << 16), &mut io::sink()).or_log("read the rest of a response");
    Ok(start[b"HTTP/1.1 ".len()..].escape_ascii().to_string())
}
