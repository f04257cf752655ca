//! Finding out where running processes are, without stopping them.
//!
//! py-spy is used where it is installed and allowed. Otherwise Python's own `faulthandler` is,
//! which a start-up hook has pointed at a file. The hook also serves PyTorch's record of collectives.

mod excerpts;
mod recorder;
#[cfg(test)]
mod tests;

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, mpsc};
use std::thread::Scope;
use std::time::{Duration, Instant};

use launch_runner_core::Error;
use launch_runner_core::process::ProcessSpec;

use self::recorder::{RankFiles, Trace};
use super::prepare::StartContext;
use super::temp_folder::TempFiles;
use crate::model::ProcessName;
use crate::os::suspension::{self, State};
use crate::os::{self, OrLog, signal};
use crate::protocol::{Inspection, Sample};

const HOOK: &str = include_str!("sitecustomize.py");
const HOOK_NAME: &str = "sitecustomize.py";
/// With the hook, all of an inspection ends within this time.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(3500);
const RECORD_TIMEOUT: Duration = Duration::from_secs(2);
/// How long py-spy may take where the hook can be asked after it, and where it cannot.
const PY_SPY_TIMEOUT: Duration = Duration::from_secs(2);
const ONLY_PY_SPY_TIMEOUT: Duration = Duration::from_secs(15);
const STATE_CHECKS: u32 = 10;
const STATE_INTERVAL: Duration = Duration::from_millis(50);
/// The size of PyTorch's record, in newer releases and in older ones. The newer warn of the old
/// name, so the hook sets that where it is needed.
const BUFFER_VARIABLES: [&str; 2] = ["TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"];
/// A rank writes its whole record for every sample, so a longer one would be sampled less often.
const BUFFER_SIZE: &str = "256";

/// Gives the hook's folder.
pub fn write_hook(files: &TempFiles) -> Result<PathBuf, Error> {
    let mut path =
        files.find(HOOK_NAME).map_or_else(|| files.write(HOOK_NAME, HOOK.as_bytes()), Ok)?;
    path.pop();
    Ok(path)
}

/// Makes every Python that `spec` starts load the hook from `folder`, and keep a new record.
pub fn use_hook(folder: &Path, context: &StartContext, spec: &mut ProcessSpec) {
    let mut env = context.env.clone();
    spec.env.apply(&mut env);
    let mut search = folder.as_os_str().to_owned();
    if let Some(own) = env.get(OsStr::new("PYTHONPATH")).filter(|own| !own.is_empty()) {
        search.extend([OsStr::new(":"), own]);
    }
    spec.env.set("PYTHONPATH", search);
    if !BUFFER_VARIABLES.iter().any(|name| env.contains_key(OsStr::new(name))) {
        spec.env.set(BUFFER_VARIABLES[0], BUFFER_SIZE);
    }
    if let Some(rank) = spec.rank {
        RankFiles::new(folder, rank).remove();
    }
}

/// Looks at each process, whose id is given if it is running.
pub fn collect(
    processes: Vec<(ProcessName, Option<i32>)>,
    context: &StartContext,
    files: &TempFiles,
) -> Vec<Inspection> {
    let groups: Vec<i32> = processes.iter().filter_map(|(_, pid)| *pid).collect();
    let inspector = &Inspector {
        began: Instant::now(),
        hook_folder: hook_folder(files),
        py_spy: context.executable(OsStr::new("py-spy")).ok(),
        tree: os::descendants(os::own_pid(), &groups),
    };
    std::thread::scope(|scope| {
        let start = |(name, pid)| in_parallel(scope, move || inspector.inspect(name, pid));
        let started: Vec<_> = processes.iter().map(|(name, pid)| start((name, *pid))).collect();
        started.into_iter().map(|finish| finish()).collect()
    })
}

/// Starts `task` on a thread, and gives what waits for its result. With no thread, that runs it.
fn in_parallel<'scope, T: Default + Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    task: impl Fn() -> T + Copy + Send + 'scope,
) -> impl FnOnce() -> T {
    let thread = std::thread::Builder::new().spawn_scoped(scope, task);
    move || thread.map_or_else(|_| task(), |thread| thread.join().unwrap_or_default())
}

/// Gives the task that samples when `ranks` entered their latest collectives.
pub fn sampler(
    round: u32,
    ranks: Vec<ProcessName>,
    files: Arc<TempFiles>,
) -> impl FnOnce() -> Sample {
    let asked = (Instant::now(), excerpts::now_ns());
    move || excerpts::sample(round, &ranks, hook_folder(&files).as_deref(), asked)
}

fn hook_folder(files: &TempFiles) -> Option<PathBuf> {
    files.find(HOOK_NAME)?.parent().map(Path::to_owned)
}

struct Inspector {
    began: Instant,
    hook_folder: Option<PathBuf>,
    py_spy: Option<PathBuf>,
    tree: Vec<os::Process>,
}

impl Inspector {
    fn inspect(&self, name: &ProcessName, pid: Option<i32>) -> Inspection {
        let files = self.hook_folder.as_deref().and_then(|folder| RankFiles::of(folder, name));
        let joined = files.as_ref().and_then(RankFiles::pid);
        let program = pid.and_then(|pid| program_of(pid, joined, &self.tree));
        let read = || {
            let asked_ns = excerpts::now_ns();
            let trace = files.as_ref().map(|it| it.read(self.began + RECORD_TIMEOUT));
            let Trace { groups, entries, .. } = trace.unwrap_or_default();
            (groups, entries.map(|entries| excerpts::record(&entries, asked_ns)))
        };
        std::thread::scope(|scope| {
            let finish_reading = in_parallel(scope, read);
            let state = program.map_or(State::Other, |program| lasting_state(program.pid));
            let stack = pid.map(|_| match program {
                Some(program) => self.stack(program, &state),
                None => "(it has exited)".to_owned(),
            });
            let (groups, record) = finish_reading();
            let is_stopped = state == State::Stopped;
            let kernel_wait = if let State::InKernel(place) = state { Some(place) } else { None };
            Inspection { process: name.clone(), stack, is_stopped, kernel_wait, groups, record }
        })
    }

    fn stack(&self, process: &os::Process, state: &State) -> String {
        let limit = if self.hook_folder.is_some() { PY_SPY_TIMEOUT } else { ONLY_PY_SPY_TIMEOUT };
        let found = self.py_spy.as_ref().and_then(|py_spy| ask_py_spy(py_spy, process.pid, limit));
        found.unwrap_or_else(|| match state {
            State::Stopped => "(no stack: it is stopped)".to_owned(),
            State::InKernel(_) => "(no stack: it is waiting in the kernel)".to_owned(),
            State::Other => {
                let (folder, deadline) = (self.hook_folder.as_ref(), self.began + ANSWER_TIMEOUT);
                folder.and_then(|it| ask_hook(it, process.pid, deadline)).unwrap_or_else(|| {
                    let program = process.program();
                    format!("(no stack from {program}: it is not Python, or py-spy is needed)")
                })
            }
        })
    }
}

/// The state of a process, if it stays the same for a while. Any read from a disk is a short
/// uninterruptible sleep.
fn lasting_state(pid: i32) -> State {
    let first = suspension::state(pid);
    let is_same_later = |_| {
        std::thread::sleep(STATE_INTERVAL);
        suspension::state(pid) == first
    };
    if first != State::Other && (0..STATE_CHECKS).all(is_same_later) { first } else { State::Other }
}

/// Of the processes at or under a rank: the one that has `joined` the job's world, or else the
/// first Python, or else the rank itself.
fn program_of(rank: i32, joined: Option<i32>, tree: &[os::Process]) -> Option<&os::Process> {
    let mut family = vec![tree.iter().find(|process| process.pid == rank)?];
    for process in tree {
        if family.iter().any(|known| known.pid == process.parent) {
            family.push(process);
        }
    }
    let python =
        family.iter().find(|process| process.program().to_lowercase().starts_with("python"));
    let joined = family.iter().find(|process| Some(process.pid) == joined);
    joined.or(python).or(family.first()).copied()
}

fn ask_py_spy(py_spy: &Path, pid: i32, limit: Duration) -> Option<String> {
    let mut command = Command::new(py_spy);
    command.args(["dump", "--json", "--nonblocking", "--pid", &pid.to_string()]);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let child = command.spawn().or_log("run py-spy")?;
    let (own_pid, (sender, output)) = (child.id().cast_signed(), mpsc::channel());
    let wait = move || drop(sender.send(child.wait_with_output()));
    std::thread::Builder::new().spawn(wait).or_log("wait for py-spy")?;
    // Reading the memory of a process that is stuck in the kernel can wait for as long as it does.
    let Ok(output) = output.recv_timeout(limit) else {
        signal::send(own_pid, libc::SIGKILL);
        return None;
    };
    let output = output.or_log("read from py-spy")?;
    let threads: Vec<serde_json::Value> =
        serde_json::from_slice(&output.stdout).or_log("read the output of py-spy")?;
    let is_main = |thread: &&serde_json::Value| {
        thread["thread_name"] == "MainThread" || thread["os_thread_id"] == pid
    };
    // Python lists its newest thread first.
    let frames = threads.iter().find(is_main).or(threads.last())?["frames"].as_array()?;
    let lines = frames.iter().map(|frame| {
        let text = |field: &str| frame[field].as_str().unwrap_or_default();
        format!("File \"{}\", line {} in {}", text("filename"), frame["line"], text("name"))
    });
    Some(lines.collect::<Vec<_>>().join("\n")).filter(|stack| !stack.is_empty())
}

fn ask_hook(folder: &Path, pid: i32, deadline: Instant) -> Option<String> {
    let path = folder.join(format!("{pid}.stack"));
    fs::OpenOptions::new().write(true).truncate(true).open(&path).or_log("empty a stack file")?;
    signal::send(pid, libc::SIGURG);
    let mut seen = String::new();
    while Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(100));
        let dump =
            String::from_utf8_lossy(&fs::read(&path).or_log("read a stack file")?).into_owned();
        // A dump has no end marker, so it counts as complete once it has stopped growing.
        if dump.ends_with('\n') && dump == seen {
            let main_thread = dump.rsplit("(most recent call first):\n").next()?;
            return Some(main_thread.lines().map(str::trim).collect::<Vec<_>>().join("\n"));
        }
        seen = dump;
    }
    None
}
