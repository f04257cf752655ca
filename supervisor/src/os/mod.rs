//! System calls and the diagnostic log. Calls that only Linux has are in `linux`, and each has a
//! portable fallback.

pub mod blocking;
pub mod child_tree;
pub mod clock;
pub mod diagnostics;
pub mod executable;
pub mod limits;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
mod linux_spawn;
#[cfg(target_os = "macos")]
mod macos;
pub mod mark;
pub mod network;
mod portable;
pub mod signal;
pub mod stdin;
pub mod suspension;
pub mod usage;

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use launch_runner_core::env::Environment;
use rustix::process::{Resource, Rlimit};

pub use launch_runner_core::random::number as random;

pub use self::diagnostics::OrLog;

/// The number of that system call, for a process that has no C header to look it up in.
#[cfg(target_os = "linux")]
pub const SET_MEMPOLICY: libc::c_long = libc::SYS_set_mempolicy;
#[cfg(not(target_os = "linux"))]
pub const SET_MEMPOLICY: libc::c_long = -1;

static FORCED_PORTABLE: AtomicBool = AtomicBool::new(false);
static ORIGINAL_FILE_LIMIT: OnceLock<Rlimit> = OnceLock::new();

/// A process to start.
pub struct SpawnRequest<'a> {
    pub program: &'a Path,
    pub argv: Vec<&'a OsStr>,
    pub env: &'a Environment,
    pub cwd: &'a Path,
    /// Its stdin, stdout and stderr.
    pub streams: [OwnedFd; 3],
    pub cpus: &'a [u32],
    pub memory_nodes: &'a [u32],
    /// The stage to [mark](mark::set_stage) it with, if any.
    pub stage: Option<u32>,
    /// The child looks at this once it exists, and exits if it is set.
    pub is_cancelled: &'a Arc<AtomicBool>,
}

/// One live process.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Process {
    pub pid: i32,
    pub parent: i32,
    pub group: i32,
    pub name: String,
    /// Its start time, which distinguishes it from a later process with the same id. Zero where
    /// that is not known.
    pub started: u64,
    /// Bit masks of signals.
    ignored: u64,
    caught: u64,
}

impl Process {
    pub fn ignores(&self, signal: i32) -> bool {
        self.ignored >> (signal - 1) & 1 == 1
    }

    pub fn catches(&self, signal: i32) -> bool {
        self.caught >> (signal - 1) & 1 == 1
    }

    pub fn describe(&self) -> String {
        format!("process {} ({})", self.pid, self.name)
    }

    pub fn is_shell(&self) -> bool {
        const SHELLS: [&str; 9] =
            ["sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish", "busybox"];
        SHELLS.contains(&self.program().as_str())
    }

    /// Whether it is a program that commonly ends a pipeline. Where a process's pipes cannot be
    /// seen, its name is all that there is to go by.
    pub fn is_named_like_a_filter(&self) -> bool {
        const FILTERS: [&str; 8] = ["tee", "cat", "grep", "sed", "awk", "ts", "gzip", "logger"];
        !native() && FILTERS.contains(&self.program().as_str())
    }

    /// The executable's file name. For a script that is its interpreter, and not its `name`.
    pub fn program(&self) -> String {
        let path = self.link("exe").unwrap_or_else(|| self.name.clone());
        path.rsplit('/').next().unwrap_or_default().to_owned()
    }

    /// The name of the pipe that it has as this descriptor, if that is one.
    pub fn pipe(&self, descriptor: u32) -> Option<String> {
        self.link(&format!("fd/{descriptor}")).filter(|target| target.starts_with("pipe:"))
    }

    fn link(&self, _name: &str) -> Option<String> {
        #[cfg(target_os = "linux")]
        if native() {
            return linux::link(self.pid, _name);
        }
        None
    }
}

/// Turns every Linux-only call off, as on macOS.
pub fn force_portable() {
    FORCED_PORTABLE.store(true, Ordering::Relaxed);
}

/// Whether the Linux-only calls are in use.
pub fn native() -> bool {
    #[cfg(target_os = "linux")]
    return !FORCED_PORTABLE.load(Ordering::Relaxed) && linux::is_usable();
    #[cfg(not(target_os = "linux"))]
    return false;
}

/// Makes orphaned descendants children of this process, where the system can.
pub fn adopt_orphans() {
    #[cfg(target_os = "linux")]
    if native() {
        linux::adopt_orphans();
    }
}

/// The live descendants of `root`, parents first. The fallback cannot see one whose parent has
/// died, unless it is still in one of the process `groups`.
pub fn descendants(root: i32, groups: &[i32]) -> Vec<Process> {
    #[cfg(target_os = "linux")]
    if native() {
        return linux::descendants(root);
    }
    portable::descendants(root, groups)
}

/// `tree`, which has parents first, without `roots` and their descendants.
pub fn without(mut tree: Vec<Process>, roots: &[i32]) -> Vec<Process> {
    let mut dropped = roots.to_vec();
    tree.retain(|process| {
        let is_dropped = dropped.contains(&process.pid) || dropped.contains(&process.parent);
        dropped.extend(is_dropped.then_some(process.pid));
        !is_dropped
    });
    tree
}

/// Those of `tree`, which has parents first, that satisfy `is_root` or descend from one that does.
pub fn only(tree: &[Process], is_root: impl Fn(&Process) -> bool) -> Vec<Process> {
    let mut kept = HashSet::new();
    let is_kept = |it: &&Process| (kept.contains(&it.parent) || is_root(it)) && kept.insert(it.pid);
    tree.iter().filter(is_kept).cloned().collect()
}

/// Kills those of `processes` that are provably still the same process.
pub fn kill_if_same(_processes: &[Process]) {
    #[cfg(target_os = "linux")]
    if native() {
        _processes.iter().for_each(linux::kill_if_same);
    }
}

/// Keeps other jobs from choosing `port` while the claim is held.
pub fn claim_port(_port: u16) -> io::Result<Option<OwnedFd>> {
    #[cfg(target_os = "linux")]
    if native() {
        return linux::claim_port(_port).map(Some);
    }
    Ok(None)
}

/// Starts a process in a group of its own, and gives its id.
pub fn spawn(request: SpawnRequest<'_>) -> io::Result<i32> {
    #[cfg(target_os = "linux")]
    if native() {
        return linux_spawn::spawn(&request);
    }
    portable::spawn(request)
}

pub fn terminate_with_parent(_command: &mut std::process::Command) {
    #[cfg(target_os = "linux")]
    if native() {
        linux::terminate_with_parent(_command);
    }
}

/// Lets `fd`, if it is a pipe, take this much before its writer has to wait.
pub fn resize_pipe(_fd: &OwnedFd, _bytes: usize) {
    #[cfg(target_os = "linux")]
    if native() {
        rustix::pipe::fcntl_setpipe_size(_fd, _bytes).or_log("resize a pipe");
    }
}

/// Lifts this process's limit on open files to the most it may have.
pub fn raise_file_limit() {
    let limit = *ORIGINAL_FILE_LIMIT.get_or_init(|| rustix::process::getrlimit(Resource::Nofile));
    // macOS refuses "unlimited", so there is a second try.
    for current in [limit.maximum, limit.current.max(Some(10_240))] {
        let raised = rustix::process::setrlimit(Resource::Nofile, Rlimit { current, ..limit });
        if raised.or_log("raise the limit on open files").is_some() {
            break;
        }
    }
}

/// Undoes [`raise_file_limit`] in a child. It makes one system call, so it is safe after `fork`.
pub fn restore_file_limit() {
    if let Some(limit) = ORIGINAL_FILE_LIMIT.get() {
        // Nothing can be logged between `fork` and `exec`, and a higher limit does no harm.
        rustix::process::setrlimit(Resource::Nofile, *limit).ok();
    }
}

pub fn own_pid() -> i32 {
    rustix::process::getpid().as_raw_nonzero().get()
}

/// The path of this process's stdout, if that is a regular file and the system can tell.
pub fn stdout_file() -> Option<PathBuf> {
    let own = Process { pid: own_pid(), ..Process::default() };
    own.link("fd/1").map(PathBuf::from).filter(|path| path.is_absolute() && path.is_file())
}

pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The system and CPU type, as `uname -sm` prints them.
pub fn platform() -> String {
    let name = rustix::system::uname();
    format!("{} {}", name.sysname().to_string_lossy(), name.machine().to_string_lossy())
}

/// Milliseconds since 1970.
pub fn wall_clock_ms() -> i64 {
    let since = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    i64::try_from(since.as_millis()).unwrap_or(i64::MAX)
}

/// Those of `all` that descend from `root` or satisfy `also`, with their descendants.
fn family(all: Vec<Process>, root: i32, also: impl Fn(&Process) -> bool) -> Vec<Process> {
    let mut children = std::collections::HashMap::<i32, Vec<Process>>::new();
    for process in all {
        let parent = if also(&process) { root } else { process.parent };
        children.entry(parent).or_default().push(process);
    }
    let mut found = children.remove(&root).unwrap_or_default();
    let mut next = 0;
    while let Some(pid) = found.get(next).map(|process| process.pid) {
        found.extend(children.remove(&pid).unwrap_or_default());
        next += 1;
    }
    found
}
