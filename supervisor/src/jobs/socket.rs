//! The Unix socket through which other processes reach a running job.
//!
//! It is in the job's folder, which only the user can enter. Each request and each reply is one
//! line of JSON. Every connection has a thread of its own, so a slow request delays no other.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::net::{AddressFamily, SocketAddrUnix, SocketType};
use serde::{Deserialize, Serialize};

use super::{AttemptStatus, Details, Stacks, restart};
use crate::head::Control;
use crate::model::{Event, Signal, StackGroup};
use crate::os::{self, OrLog};

const SOCKET: &str = "socket";
const STATUS_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_REQUEST: u64 = 64 << 10;
/// The pause after a connection could not be accepted, which would otherwise repeat at once.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub enum Request {
    Status,
    Details,
    Stacks {
        /// Asks for [`Reply::Verdict`]. A head that does not know this field ignores it.
        #[serde(default)]
        verdict: bool,
    },
    Restart,
    Stop,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    /// The head's snapshot of the job.
    Status(serde_json::Value),
    Details(Box<Details>),
    Stacks(Vec<StackGroup>),
    Verdict(Stacks),
    Restarted(Box<AttemptStatus>),
    NotRestarted(String),
    /// The job has been told to stop. The connection closes when its head has exited.
    Stopping,
    Error(String),
}

/// The part of the head's snapshot that a record has too.
#[derive(Deserialize)]
pub struct Status {
    pub hosts: String,
    pub ranks: u32,
    pub logs: Option<PathBuf>,
}

pub fn bind(folder: &Path) -> io::Result<UnixListener> {
    with_short_path(folder, |path| UnixListener::bind(path))
}

/// Answers requests until this process exits.
pub fn serve(listener: &UnixListener, control: &Control) {
    for connection in listener.incoming() {
        let control = control.clone();
        let thread = connection.and_then(|connection| {
            let answering = move || answer_all(&connection, &control).or_log("answer a request");
            std::thread::Builder::new().spawn(answering)
        });
        if thread.or_log("accept a request").is_none() {
            std::thread::sleep(ACCEPT_RETRY_DELAY);
        }
    }
}

fn answer_all(connection: &UnixStream, control: &Control) -> io::Result<()> {
    let mut requests = BufReader::new(connection);
    loop {
        let mut line = Vec::new();
        if requests.by_ref().take(MAX_REQUEST).read_until(b'\n', &mut line)? == 0 {
            return Ok(());
        }
        write_line(connection, &reply_to(&line, control))?;
    }
}

pub fn reply_to(request: &[u8], control: &Control) -> Reply {
    let reply = serde_json::from_slice(request).and_then(|request| answer(request, control));
    reply.unwrap_or_else(|error| Reply::Error(error.to_string()))
}

fn answer(request: Request, control: &Control) -> serde_json::Result<Reply> {
    Ok(match request {
        Request::Status => Reply::Status(serde_json::to_value(control.snapshot())?),
        Request::Details => Reply::Details(Box::new(Details::of(control))),
        Request::Stacks { verdict: false } => Reply::Stacks(stacks(control).stacks),
        Request::Stacks { verdict: true } => Reply::Verdict(stacks(control)),
        Request::Restart => match restart::restart(control) {
            Ok(attempt) => Reply::Restarted(Box::new(attempt)),
            Err(why) => Reply::NotRestarted(why),
        },
        Request::Stop => {
            control.stop(Signal::Terminate);
            Reply::Stopping
        }
    })
}

fn stacks(control: &Control) -> Stacks {
    let events = control.subscribe();
    control.stacks();
    let mut verdict = None;
    for event in events {
        match event {
            Event::Verdict(sentence) => verdict = Some(sentence),
            Event::Stacks(stacks) => return Stacks { verdict, stacks },
            _ => {}
        }
    }
    // The events end without an answer if the job does, and then no process is running.
    Stacks::default()
}

fn write_line(mut connection: &UnixStream, value: &impl Serialize) -> io::Result<()> {
    connection.write_all((serde_json::to_string(value)? + "\n").as_bytes())
}

pub fn remove(folder: &Path) {
    std::fs::remove_file(folder.join(SOCKET)).or_log("remove the socket");
}

pub fn exists(folder: &Path) -> bool {
    folder.join(SOCKET).exists()
}

/// Whether a head listens in `folder`. It need not answer, so a suspended one counts.
pub fn is_listening(folder: &Path) -> bool {
    Client::connect(folder).map_or_else(|it| it.kind() == io::ErrorKind::WouldBlock, |_| true)
}

pub fn status(folder: &Path) -> Option<Status> {
    let reply =
        Client::connect(folder).and_then(|mut it| it.request(&Request::Status, STATUS_TIMEOUT));
    let Reply::Status(status) = reply.or_log("ask for a job's status")? else { return None };
    serde_json::from_value(status).or_log("read a job's status")
}

/// A connection to the head of a running job.
pub struct Client(BufReader<UnixStream>);

impl Client {
    /// Fails with `WouldBlock` if a suspended head's backlog is full.
    pub fn connect(folder: &Path) -> io::Result<Self> {
        with_short_path(folder, |path| {
            let socket = rustix::net::socket(AddressFamily::UNIX, SocketType::STREAM, None)?;
            rustix::io::fcntl_setfd(&socket, rustix::io::FdFlags::CLOEXEC)?;
            rustix::io::ioctl_fionbio(&socket, true)?;
            rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
            rustix::io::ioctl_fionbio(&socket, false)?;
            Ok(Self(BufReader::new(socket.into())))
        })
    }

    pub fn request(&mut self, request: &Request, timeout: Duration) -> io::Result<Reply> {
        self.0.get_ref().set_read_timeout(Some(timeout))?;
        write_line(self.0.get_ref(), request)?;
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    }

    pub fn resume_the_head(&self) {
        os::suspension::resume_peer(self.0.get_ref());
    }

    /// Waits for as long as the last request might, and says whether the head has exited.
    pub fn wait_for_close(&mut self) -> bool {
        !io::copy(&mut self.0, &mut io::sink()).is_err_and(|error| {
            matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut)
        })
    }
}

/// A socket's path may have only about a hundred bytes. On Linux, a path through an open
/// descriptor of its folder is short however long the real one is.
fn with_short_path<T>(folder: &Path, action: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    if !os::native() {
        return action(&folder.join(SOCKET));
    }
    let folder = File::open(folder)?;
    action(Path::new(&format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd())))
}
