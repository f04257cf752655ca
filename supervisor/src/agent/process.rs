//! Starting one process, and describing its exit.

use std::ffi::OsStr;
use std::fs::{File, OpenOptions};
use std::io;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use launch_runner_core::process::{ProcessSpec, Role, Route};
use launch_runner_core::{Error, ErrorKind};
use rustix::io::Errno;
use rustix::process::WaitStatus;

use super::health::Checker;
use super::pipe::Pipe;
use super::prepare::StartContext;
use super::stdin::{self, StdinPipe};
use super::temp_folder::TempFiles;
use super::tree::WrappedPrograms;
use super::warm::WarmStart;
use crate::model::{Exit, ProcessName, traceback};
use crate::os::{self, limits, signal};
use crate::protocol::ProcessExit;

/// A traceback that is older than this is not the reason why a process exits.
const MAX_TRACEBACK_AGE: Duration = Duration::from_secs(15);

/// A process that has been started. Its pipes may outlive it.
pub struct Process {
    /// Its place in the agent's plan.
    pub index: u32,
    /// Also its process group.
    pub pid: i32,
    pub name: ProcessName,
    pub role: Role,
    pub stage: u32,
    pub is_running: bool,
    /// When it was told to stop.
    pub stopped_at: Option<Instant>,
    /// If it is a wrapper shell, the programs in it. The rank has stopped only once they have.
    pub wrapped: WrappedPrograms,
    /// A signal killed it, so it has run no trap that could pass SIGTERM on.
    pub was_killed: bool,
    /// The name of its stdin, if that is a pipe.
    pub stdin_pipe: Option<String>,
    /// Present until its health check has passed. Dropping it cancels the check.
    pub pending_health_check: Option<mpsc::Sender<()>>,
    /// Its stdout, then its stderr.
    pub pipes: [Pipe; 2],
    pub stdin: StdinPipe,
}

impl Process {
    /// Gives the process and its health check. This waits for as long as the program's disk does.
    pub fn spawn(
        index: u32,
        spec: &ProcessSpec,
        input: stdin::Source,
        context: &StartContext,
        temp_files: &TempFiles,
        is_cancelled: &Arc<AtomicBool>,
        warm: Option<WarmStart>,
    ) -> Result<(Self, Option<Checker>), Error> {
        let own = context_of(index, spec, context, temp_files)?;
        let (name, args) = spec.argv.split_first().ok_or(Error::usage("no program was named"))?;
        let program = own.executable(name)?;
        let cannot = |error| limits::cannot(format_args!("start {}", program.display()), &error);
        let (out_copies, err_copies) = (copies(&spec.stdout, &own)?, copies(&spec.stderr, &own)?);

        let (out, their_out) = io::pipe().map_err(cannot)?;
        let (err, their_err) = io::pipe().map_err(cannot)?;
        let (their_in, stdin) = input.open().map_err(cannot)?;
        let stdin_pipe =
            rustix::fs::fstat(&their_in).ok().map(|it| format!("pipe:[{}]", it.st_ino));
        let own_name = if Path::new(name).starts_with("~") { program.as_os_str() } else { name };
        let request = os::SpawnRequest {
            program: &program,
            argv: [own_name].into_iter().chain(args.iter().map(OsStr::new)).collect(),
            env: &own.env,
            cwd: &own.cwd,
            streams: [their_in, their_out.into(), their_err.into()],
            cpus: &spec.cpus,
            memory_nodes: &spec.memory_nodes,
            stage: spec.replica.as_ref().map(|_| spec.stage),
            is_cancelled,
        };
        let pid = match warm.and_then(|warm| warm.run(spec, &own.env, &request.streams)) {
            Some(pid) => {
                request.stage.inspect(|&stage| os::mark::set_stage(Some(pid), stage));
                pid
            }
            None => os::spawn(request).map_err(|error| cannot_start(&program, &error))?,
        };
        tracing::debug!(pid, rank = spec.rank, "started a process");
        let (pending_health_check, wanted) = spec.health.as_ref().map(|_| mpsc::channel()).unzip();
        let process = Self {
            index,
            pid,
            name: ProcessName::of(spec),
            role: spec.role,
            stage: spec.stage,
            is_running: true,
            stopped_at: None,
            wrapped: WrappedPrograms::default(),
            was_killed: false,
            stdin_pipe,
            pending_health_check,
            pipes: [
                Pipe::new(out.into(), !spec.stdout.hidden, out_copies).map_err(cannot)?,
                Pipe::new(err.into(), !spec.stderr.hidden, err_copies).map_err(cannot)?,
            ],
            stdin,
        };
        let checker = |(check, wanted)| Checker { check, context: own, wanted };
        Ok((process, spec.health.clone().zip(wanted).map(checker)))
    }

    /// The process if it is running, and the programs that it wraps if it is a shell.
    pub fn live_pids(&self) -> impl Iterator<Item = i32> {
        self.wrapped.programs.iter().copied().chain(self.is_running.then_some(self.pid))
    }

    /// The traceback that its output ends with, and when that began. A wrapper may have sent it
    /// to stdout.
    pub fn traceback(&self, now: Instant) -> Option<(Instant, String)> {
        self.pipes.iter().rev().find_map(|pipe| {
            let began = pipe.traceback_at.filter(|began| now - *began < MAX_TRACEBACK_AGE)?;
            Some((began, traceback::final_traceback(&pipe.tail())?))
        })
    }

    pub fn exit(&self, status: WaitStatus, now: Instant) -> ProcessExit {
        let killer = status.terminating_signal();
        let code = killer.map(|number| 128 + number).or(status.exit_status()).unwrap_or(1) as u8;
        let mut result = self.failure(now, None);
        result.is_failure = code != 0 || self.role == Role::Service;
        result.exit.signal = killer.map(signal::name);
        if code == 0 && result.is_failure {
            result.exit.problem = Some("exited with code 0, but should keep running".to_owned());
        } else {
            result.exit.code = code;
        }
        if !result.is_failure || (result.was_stopped && result.traceback_age.is_none()) {
            result.exit.last_words.clear();
        }
        result
    }

    /// A failure with code 1, and the last error output of the process.
    pub fn failure(&self, now: Instant, problem: Option<String>) -> ProcessExit {
        let (began, words) = self.traceback(now).unzip();
        let unprompted =
            began.filter(|began| self.stopped_at.is_none_or(|was_stopped| *began < was_stopped));
        let exit = Exit {
            code: 1,
            problem,
            last_words: words.unwrap_or_else(|| traceback::last_words(&self.pipes[1].tail())),
            ..Exit::of(&self.name)
        };
        ProcessExit {
            exit,
            is_failure: true,
            was_stopped: self.stopped_at.is_some(),
            is_helper: self.role == Role::Helper,
            traceback_age: unprompted.map(|began| now - began),
        }
    }
}

/// The directory and the variables of the process at `index` of the plan. Writes its temporary files.
pub fn context_of(
    index: u32,
    spec: &ProcessSpec,
    context: &StartContext,
    temp_files: &TempFiles,
) -> Result<StartContext, Error> {
    let mut own = context.clone();
    spec.env.apply(&mut own.env);
    for (number, (variable, contents)) in spec.temp_files.iter().enumerate() {
        let path = temp_files.write(&format!("{index}-{number}"), contents)?;
        own.env.insert(variable.into(), path.into());
    }
    Ok(own)
}

fn cannot_start(program: &Path, error: &io::Error) -> Error {
    let limit = limits::hint(error);
    let hint = match (Errno::from_io_error(error), &limit) {
        (_, Some(hint)) => hint,
        (Some(Errno::TOOBIG), _) => {
            "shorten its arguments and variables, or pass the long one in a file"
        }
        _ if error.kind() == io::ErrorKind::Unsupported => "run it without binding",
        _ => {
            let message = format!("{} cannot be executed: {error}", program.display());
            return Error::new(ErrorKind::NotExecutable, message).hint(
                "check its `#!` line (a Windows line ending breaks it), and what it was built for",
            );
        }
    };
    Error::cluster(format!("cannot start {}: {error}", program.display())).hint(hint)
}

fn copies(route: &Route, context: &StartContext) -> Result<Vec<(String, File)>, Error> {
    let open = |path: &OsStr| {
        let path = context.path(path);
        let file = OpenOptions::new().append(true).create(true).open(&path);
        Ok((path.display().to_string(), file.map_err(|error| cannot_write(&path, &error))?))
    };
    route.files.iter().map(|file| open(&file.path)).collect()
}

pub fn cannot_write(path: &Path, error: &io::Error) -> Error {
    let mut error = limits::cannot(format_args!("write {}", path.display()), error);
    error.hint.get_or_insert("check the folder's permissions and free space on that host".into());
    error
}
