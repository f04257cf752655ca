//! A Python process that waits to become a rank, and the requests that it takes.
//!
//! The other end is `launch_warm/server.py`. Each byte of a name or a value travels as one
//! character, since they need not be UTF-8.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io::{self, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use launch_runner_core::env::Environment;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::os;

/// How many processes one request may fork.
pub const MOST_FORKS: usize = 64;
/// Imports from a busy network disk take minutes.
pub const IMPORT_TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// The limit for a request that needs no import.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const CANCEL_CHECK_INTERVAL: Duration = Duration::from_millis(50);
const LONGEST_ANSWER: u32 = 1 << 20;

pub struct Interpreter {
    socket: UnixStream,
    /// Not known of a forked one until it has answered.
    pub pid: Option<i32>,
    /// The variables that it has now.
    pub env: Environment,
    /// The answer to a check has not been read, since its attempt was cancelled.
    owes_answer: bool,
}

/// What a process is to have.
pub struct Placement<'a> {
    pub words: &'a [OsString],
    pub env: &'a Environment,
    pub cpus: &'a [u32],
    pub memory_nodes: &'a [u32],
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Answer {
    again: bool,
    pid: Option<i32>,
    /// Why it has given up. It then exits.
    pub refusal: Option<String>,
    /// In spite of that, a process of each rank's own would work.
    pub can_wait: bool,
    /// The variables that differ, and that a library has read.
    pub conflicts: Vec<String>,
    /// A standby could import more.
    pub is_partial: bool,
    pub has_torch: bool,
    pub notes: Vec<String>,
}

impl Interpreter {
    /// Also gives the process's end of the socket.
    pub fn new(env: Environment) -> io::Result<(Self, OwnedFd)> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_write_timeout(Some(ANSWER_TIMEOUT))?;
        socket.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        Ok((Self { socket, pid: None, env, owes_answer: false }, theirs.into()))
    }

    /// Shows, from another thread, whether the process is still there.
    pub fn watch(&self) -> io::Result<UnixStream> {
        self.socket.try_clone()
    }

    /// Waits for its imports, and asks whether they hold where the variables `differing` differ.
    pub fn check(
        &mut self,
        differing: &BTreeSet<String>,
        is_cancelled: &AtomicBool,
    ) -> io::Result<Answer> {
        let deadline = Instant::now() + IMPORT_TIMEOUT;
        loop {
            let is_old = std::mem::replace(&mut self.owes_answer, true);
            if !is_old {
                // One that has given up says why before it exits, so its answer is read anyway.
                self.send(&json!({"kind": "check", "names": differing}), &[]).ok();
            }
            let answer = self.receive(deadline, is_cancelled)?;
            self.owes_answer = false;
            if !answer.again && !is_old || answer.refusal.is_some() {
                return Ok(answer);
            }
        }
    }

    pub fn fork(&mut self, count: usize) -> io::Result<Vec<Self>> {
        let pairs = (0..count).map(|_| Self::new(self.env.clone()));
        let (children, sockets): (Vec<_>, Vec<_>) = pairs.collect::<io::Result<_>>()?;
        self.ask(&json!({"kind": "fork"}), &sockets.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
        Ok(children)
    }

    /// Makes it a standby, which imports until it needs one of the `unknown` variables.
    pub fn load(&mut self, placement: &Placement, unknown: &BTreeSet<String>) -> io::Result<()> {
        let mut request = self.placing("load", placement);
        request["unknown"] = json!(unknown);
        self.pid = self.ask(&request, &[])?.pid;
        self.env.clone_from(placement.env);
        Ok(())
    }

    /// Makes it a rank, or with `code` a helper, and gives its id.
    pub fn run(
        &mut self,
        placement: &Placement,
        streams: &[OwnedFd; 3],
        records_imports: bool,
        code: Option<&[OsString]>,
    ) -> io::Result<i32> {
        let mut request = self.placing("run", placement);
        request["records"] = json!(records_imports);
        request["code"] = json!(code.map(texts));
        let pid = self.ask(&request, &streams.each_ref().map(AsFd::as_fd))?.pid;
        pid.filter(|pid| *pid > 1).ok_or_else(|| io::Error::other("it gave no process id"))
    }

    fn placing(&self, kind: &str, placement: &Placement) -> Value {
        let changes = differences(&self.env, placement.env);
        let changes = changes.map(|name| (text(name), placement.env.get(name).map(|it| text(it))));
        json!({
            "kind": kind,
            "changes": changes.collect::<Vec<_>>(),
            "words": texts(placement.words),
            "cpus": placement.cpus,
            "memory_nodes": placement.memory_nodes,
            "set_mempolicy": os::SET_MEMPOLICY,
        })
    }

    fn ask(&mut self, request: &Value, descriptors: &[BorrowedFd]) -> io::Result<Answer> {
        self.send(request, descriptors)?;
        let answer = self.receive(Instant::now() + ANSWER_TIMEOUT, &AtomicBool::new(false))?;
        answer.refusal.clone().map_or(Ok(answer), |reason| Err(io::Error::other(reason)))
    }

    fn send(&mut self, request: &Value, descriptors: &[BorrowedFd]) -> io::Result<()> {
        let body = serde_json::to_vec(request)?;
        let length = u32::try_from(body.len()).map_err(io::Error::other)?.to_le_bytes();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FORKS))];
        let mut attached = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            attached.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        let first = [IoSlice::new(&length[..1])];
        rustix::io::retry_on_intr(|| {
            sendmsg(&self.socket, &first, &mut attached, SendFlags::empty())
        })?;
        self.socket.write_all(&[&length[1..], &body].concat())
    }

    fn receive(&mut self, deadline: Instant, is_cancelled: &AtomicBool) -> io::Result<Answer> {
        while !is_ready(&self.socket, PollFlags::IN, CANCEL_CHECK_INTERVAL) {
            if is_cancelled.load(Ordering::SeqCst) {
                return Err(io::ErrorKind::Interrupted.into());
            } else if Instant::now() >= deadline {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
        let mut length = [0; 4];
        self.socket.read_exact(&mut length)?;
        let mut body = vec![0; u32::from_le_bytes(length).min(LONGEST_ANSWER) as usize];
        self.socket.read_exact(&mut body)?;
        Ok(serde_json::from_slice(&body)?)
    }
}

impl Drop for Interpreter {
    /// The process exits when it next reads. Copies from [`watch`](Self::watch) see it as gone.
    fn drop(&mut self) {
        // It fails only if the process has closed its end already.
        self.socket.shutdown(std::net::Shutdown::Both).ok();
    }
}

/// Whether either end has given the socket up.
pub fn is_closed(socket: &UnixStream) -> bool {
    let mut polled = [PollFd::new(socket, PollFlags::IN)];
    poll(&mut polled, Some(&Timespec::default())).is_ok()
        && polled[0].revents().intersects(PollFlags::HUP | PollFlags::ERR)
}

fn is_ready(socket: &UnixStream, flags: PollFlags, timeout: Duration) -> bool {
    let timeout = Timespec::try_from(timeout).unwrap_or_default();
    poll(&mut [PollFd::new(socket, flags)], Some(&timeout)).is_ok_and(|ready| ready > 0)
}

/// The names whose values differ.
pub fn differences<'a>(
    a: &'a Environment,
    b: &'a Environment,
) -> impl Iterator<Item = &'a OsString> {
    let changed = a.iter().filter(|(name, value)| b.get(*name) != Some(value)).map(|it| it.0);
    changed.chain(b.keys().filter(|name| !a.contains_key(*name)))
}

pub fn text(bytes: &OsStr) -> String {
    bytes.as_bytes().iter().copied().map(char::from).collect()
}

pub fn texts(words: &[OsString]) -> Vec<String> {
    words.iter().map(|word| text(word)).collect()
}
