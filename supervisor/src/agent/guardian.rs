//! The agent's two processes: the guardian and the worker.
//!
//! Backends kill the process that they started, or its group, without warning. So that process, the
//! guardian, only relays signals. Its child, the worker, does the work in a session of its own. Both
//! adopt orphans, and whichever outlives the other ends the job's processes. The guardian also ends
//! them if the worker stalls until its lease has run out.

mod mpi_launcher;

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{WaitOptions, wait};
use serde::{Deserialize, Serialize};

use super::connection::{self, Connection};
use super::options::Options;
use super::prepare::Gatherer;
use super::session::Session;
use super::stop::SIGKILL_TIMEOUT;
use super::temp_folder::TempFolder;
use super::tree;
use crate::model::Signal;
use crate::os::clock::{self, ResumeTimer};
use crate::os::{self, OrLog, mark, signal};
use crate::protocol::announce::{self, Bootstrap};
use crate::protocol::codec::{self, Decoder};
use crate::protocol::{AgentIdentity, GUARDIAN_DELAY};

/// The exit code of an agent that has failed. The guardian has then killed the job's processes.
const FAILED: u8 = 125;

/// From the worker to the guardian.
#[derive(Serialize, Deserialize)]
pub enum ToGuardian {
    /// When to kill the worker and the job's processes, by the boot clock.
    Deadline(Option<Duration>),
    /// A new process group. The guardian needs these only where it cannot adopt orphans.
    Group(i32),
    GroupsEmpty,
}

pub fn run(options: &Options, gather: Gatherer) -> u8 {
    if options.hides_mpi_launcher {
        // SAFETY: `serve_if_asked` is called before any thread is started.
        unsafe { mpi_launcher::hide() };
    }
    fork(options, gather).unwrap_or_else(|error| fail(options, &error))
}

fn fail(options: &Options, error: &io::Error) -> u8 {
    tracing::error!(%error, "the agent cannot go on");
    let status = match error.kind() {
        io::ErrorKind::HostUnreachable => Bootstrap::CannotConnect(error.to_string()),
        _ => Bootstrap::Failed(os::limits::describe(error)),
    };
    connection::announce(options, status);
    FAILED
}

/// Returns only in the guardian.
fn fork(options: &Options, gather: Gatherer) -> io::Result<u8> {
    let temp_folder = TempFolder::new();
    let (to_worker, to_guardian) = UnixStream::pair()?;
    os::adopt_orphans();
    let mark = mark::random();
    let node_number = std::env::var("SLURM_NODEID").ok().and_then(|it| it.parse().ok());
    let identity =
        AgentIdentity { mark, worker_pid: 0, process_table: mark::set(mark), node_number };
    // Signals stay blocked until each process has a socket of its own to catch them into.
    signal::block_all(true);
    let guardian = os::own_pid();
    // SAFETY: `serve_if_asked` is called before any thread is started, so the child may do all that
    // the parent could.
    let worker = unsafe { libc::fork() };
    if worker < 0 {
        return Err(io::Error::last_os_error());
    }
    if worker == 0 {
        drop(to_worker);
        let result = run_worker(options, gather, identity, to_guardian, temp_folder);
        let code = result.map_or_else(|error| fail(options, &error), |()| 0);
        // A guardian that somebody has stopped would otherwise stay.
        let parent = rustix::process::getppid().map_or(0, |pid| pid.as_raw_nonzero().get());
        if parent == guardian {
            signal::send(guardian, libc::SIGCONT);
        }
        // SAFETY: it only ends the process. Returning would run the caller's clean-up, which belongs
        // to the guardian, a second time.
        unsafe { libc::_exit(code.into()) }
    }
    drop(to_guardian);
    let (signals, _) = catch_signals()?;
    if options.head_key.is_some() {
        connection::close_stdin()?;
    }
    Ok(guard(worker, mark, &to_worker, &signals))
}

fn run_worker(
    options: &Options,
    gather: Gatherer,
    identity: AgentIdentity,
    guardian: UnixStream,
    temp_folder: TempFolder,
) -> io::Result<()> {
    let signals = catch_signals()?;
    rustix::process::setsid()?;
    os::adopt_orphans();
    // A guardian that has stalled must not hold up the worker.
    guardian.set_nonblocking(true)?;
    let identity = AgentIdentity { worker_pid: os::own_pid(), ..identity };
    Session::new(Connection::open(options)?, guardian, signals, temp_folder, gather).run(identity)
}

/// Gives the socket from which signals' numbers are read, and its other end.
fn catch_signals() -> io::Result<(UnixStream, &'static UnixStream)> {
    let (signals, sink) = UnixStream::pair()?;
    signals.set_nonblocking(true)?;
    sink.set_nonblocking(true)?;
    let sink = &*Box::leak(Box::new(sink));
    signal::catch_into(sink.as_fd());
    Ok((signals, sink))
}

/// Reads all that a non-blocking socket holds, and says whether its other end has closed.
pub fn read_available(mut socket: &UnixStream) -> (Vec<u8>, bool) {
    let mut bytes = Vec::new();
    let is_closed = match socket.read_to_end(&mut bytes) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => false,
        result => {
            result.or_log("read from a socket");
            true
        }
    };
    (bytes, is_closed)
}

/// Relays signals to the worker until it exits. If it fails or stalls, kills the job's processes.
fn guard(worker: i32, mark: u64, mut socket: &UnixStream, signals: &UnixStream) -> u8 {
    socket.set_nonblocking(true).or_log("set up the socket to the worker");
    let (mut decoder, timer) = (Decoder::new(None), ResumeTimer::new());
    let (mut groups, mut deadline) = (Vec::new(), None::<Duration>);
    let mut is_overdue = false;
    let code = loop {
        let mut polled = [signals, socket].map(|fd| PollFd::new(fd, PollFlags::IN));
        let timeout = deadline.map(|at| at.saturating_sub(clock::since_boot()));
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        // Whatever has ended the wait, a signal included, everything is looked at.
        poll(&mut polled, timeout.as_ref()).ok();
        let mut caught = read_available(signals).0;
        caught.retain(|&number| Signal::from_number(number.into()).is_some());
        socket.write_all(&caught).or_log("relay a signal to the worker");
        // The clock is read first, so that a stall of this process cannot hide a later deadline.
        let now = clock::since_boot();
        let (bytes, is_closed) = read_available(socket);
        decoder.buffer(bytes.len()).extend(bytes);
        while let Some(message) = decoder.next().or_log("read from the worker").flatten() {
            match message {
                ToGuardian::Deadline(at) => (deadline, is_overdue) = (at, false),
                ToGuardian::Group(group) => groups.push(group),
                ToGuardian::GroupsEmpty => groups.clear(),
            }
        }
        // The worker closes the socket only when it exits, so then it is safe to block.
        if let Some(code) = reap_until(worker, is_closed) {
            break code;
        }
        if deadline.is_some_and(|at| now >= at) {
            if std::mem::replace(&mut is_overdue, true) {
                signal::send(worker, libc::SIGKILL);
                break FAILED;
            }
            // The whole host may have been asleep, and then the worker has only just woken too.
            deadline = Some(now + GUARDIAN_DELAY);
        }
        timer.set(deadline);
    };
    if code != 0 && kill_all(&groups) {
        tracing::warn!(
            "the worker has failed or stalled, and the job's processes have been killed"
        );
        let line = announce::ended_line(mark);
        rustix::io::write(io::stderr(), line.as_bytes()).or_log("confirm that nothing is left");
    }
    code
}

fn reap_until(worker: i32, block: bool) -> Option<u8> {
    let options = if block { WaitOptions::empty() } else { WaitOptions::NOHANG };
    while let Ok(Some((pid, status))) = wait(options) {
        if pid.as_raw_nonzero().get() == worker {
            return Some(if status.exit_status() == Some(0) { 0 } else { FAILED });
        }
    }
    None
}

pub fn tell(mut guardian: &UnixStream, message: &ToGuardian) -> io::Result<()> {
    let mut frame = Vec::new();
    codec::frame(message, &mut frame);
    guardian.write_all(&frame)
}

/// Says whether every process has ended.
fn kill_all(groups: &[i32]) -> bool {
    let deadline = Instant::now() + SIGKILL_TIMEOUT;
    while Instant::now() < deadline {
        let left = os::descendants(os::own_pid(), groups);
        tree::kill_all(&left, groups);
        tree::reap_orphans();
        if left.is_empty() && !tree::has_children() {
            return true;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    false
}
