//! Suspending this process, as Ctrl-Z does, and resuming another. Also whether one can run.

use std::any::Any;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use super::{own_pid, signal};

type Preparation = Box<dyn Fn() -> Box<dyn Any> + Send>;

static PREPARATIONS: Mutex<Vec<Preparation>> = Mutex::new(Vec::new());

/// What keeps a process from running.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    /// A signal or a debugger has stopped it.
    Stopped,
    /// Its main thread is in an uninterruptible sleep, in this function if that is not empty.
    InKernel(String),
    Other,
}

pub fn state(pid: i32) -> State {
    #[cfg(target_os = "linux")]
    let found =
        if super::native() { super::linux::state(pid) } else { super::portable::state(pid) };
    #[cfg(not(target_os = "linux"))]
    let found = super::portable::state(pid);
    match found {
        Some(('T' | 't', _)) => State::Stopped,
        Some(('D' | 'U', function)) => State::InKernel(function),
        _ => State::Other,
    }
}

/// Calls `prepare` before each suspension, and drops its result afterwards. It must not block.
pub fn before_each<T: 'static>(prepare: impl Fn() -> T + Send + 'static) {
    let mut preparations = PREPARATIONS.lock().unwrap_or_else(PoisonError::into_inner);
    preparations.push(Box::new(move || Box::new(prepare())));
}

/// Stops this process, and returns once it has been resumed.
pub fn suspend() {
    let preparations = PREPARATIONS.lock().unwrap_or_else(PoisonError::into_inner);
    let _prepared: Vec<_> = preparations.iter().map(|prepare| prepare()).collect();
    signal::send(own_pid(), libc::SIGSTOP);
}

/// Resumes the process that listens at the other end of `connection`, if this one can see it. Its
/// id comes from the kernel, so it cannot be a stale one or one of another host.
pub fn resume_peer(connection: &UnixStream) {
    if let Some(pid) = peer(connection).filter(|pid| *pid > 0) {
        signal::send(pid, libc::SIGCONT);
    }
}

/// Resumes each suspended process that has `file` open. Only Linux can tell which those are.
pub fn resume_holders(_file: &Path) {
    #[cfg(target_os = "linux")]
    if super::native() {
        for pid in super::linux::suspended_holders(_file) {
            signal::send(pid, libc::SIGCONT);
        }
    }
}

#[cfg(target_os = "linux")]
fn peer(connection: &UnixStream) -> Option<i32> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    // SAFETY: this option is a `ucred`, and any bytes are a valid one.
    unsafe { read_option(connection, libc::SOL_SOCKET, libc::SO_PEERCRED, &mut peer) }
        .then_some(peer.pid)
}

#[cfg(target_os = "macos")]
fn peer(connection: &UnixStream) -> Option<i32> {
    let mut pid: libc::pid_t = 0;
    // SAFETY: this option is a `pid_t`, and any bytes are a valid one.
    unsafe { read_option(connection, libc::SOL_LOCAL, libc::LOCAL_PEERPID, &mut pid) }
        .then_some(pid)
}

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
fn peer(_connection: &UnixStream) -> Option<i32> {
    None
}

/// # Safety
///
/// Any bytes must be a valid `T`.
#[cfg(any(target_os = "linux", target_os = "macos"))]
unsafe fn read_option<T>(socket: &UnixStream, level: i32, name: i32, value: &mut T) -> bool {
    use std::os::fd::AsRawFd;
    let mut length = size_of::<T>() as libc::socklen_t;
    let value = std::ptr::from_mut(value).cast();
    // SAFETY: the call writes at most `length` bytes to `value`, which has that many.
    unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, value, &mut length) == 0 }
}
