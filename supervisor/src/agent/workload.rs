//! The processes of one attempt on one agent: starting them by stage, and passing on their output
//! and their exits.

mod meter;

use std::sync::Arc;
use std::time::{Duration, Instant};

use launch_runner_core::Error;
use launch_runner_core::process::{ProcessSpec, Role};
use regex::bytes::Regex;
use rustix::process::{Pid, WaitOptions, WaitStatus, wait, waitpid};

use self::meter::Meter;
use super::background::{BackgroundTasks, TaskResult};
use super::kernel::KernelWatch;
use super::pipe::StepFinder;
use super::process::Process;
use super::starter::{StartedStage, Starter};
use super::{disk, health, stdin};
use crate::model::{ProcessName, Stream, traceback};
use crate::protocol::{Advance, FromAgent, StdinPlan};

pub const STREAMS: [Stream; 2] = [Stream::Stdout, Stream::Stderr];
/// A pipe holds no more than this many reads' worth, unless a descendant keeps filling it.
const READS_TO_DRAIN: usize = 32;
/// How long the end of an attempt waits for the copies of its output to be written.
const COPIES_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Workload {
    pub processes: Vec<Process>,
    /// The name of each process of the plan. They stay until the next attempt, for the last output.
    pub names: Vec<ProcessName>,
    /// The messages to send to the head.
    pub outbox: Vec<FromAgent>,
    /// Whether anything was read that the head will not see.
    pub has_unsent_activity: bool,
    /// A line of a rank that matches this is progress.
    pub pattern: Option<Regex>,
    /// The progress that the head has not been told of, and when the last of it was made.
    pub unsent_progress: Option<(Instant, Advance)>,
    pub watches_for_mpi_abort: bool,
    pub starter: Starter,
    pub meter: Meter,
    kernel: KernelWatch,
    has_started_a_stage: bool,
    /// The processes of later stages, each with its place in the plan.
    waiting: Vec<(u32, ProcessSpec)>,
    stdin: StdinPlan,
    /// The head is waiting for `StdinTaken`.
    is_stdin_report_due: bool,
    has_asked_for_stdin: bool,
    /// The workers and services that have not succeeded.
    unfinished: usize,
    is_health_unreported: bool,
}

impl Workload {
    pub fn running(&self) -> impl Iterator<Item = &Process> {
        self.processes.iter().filter(|process| process.is_running)
    }

    /// Makes `processes` those of the current attempt.
    pub fn load(&mut self, processes: Vec<ProcessSpec>, stdin: StdinPlan) {
        self.unfinished = processes.iter().filter(|spec| spec.role != Role::Helper).count();
        let name = |spec: &ProcessSpec| ProcessName { rank: spec.rank, name: spec.name.clone() };
        self.names = processes.iter().map(name).collect();
        self.waiting = (0..).zip(processes).collect();
        self.stdin = stdin;
        self.meter = Meter::begin();
        self.kernel = KernelWatch::begin();
    }

    /// The processes of every stage up to `stage` that have not been started.
    pub fn take_due(&mut self, stage: u32) -> Vec<(u32, ProcessSpec, stdin::Source)> {
        let due = self.waiting.extract_if(.., |(_, spec)| spec.stage <= stage);
        due.map(|(index, spec)| (index, spec, stdin::Source::of(index, &self.stdin))).collect()
    }

    /// Takes over the processes that the starter has started.
    pub fn add_stage(
        &mut self,
        stage: StartedStage,
        background: &mut BackgroundTasks,
    ) -> Result<(), Error> {
        let mut checks = Vec::new();
        for (mut process, check) in stage.processes {
            for pipe in process.pipes.iter_mut().filter(|_| process.name.rank.is_some()) {
                pipe.steps = self.pattern.clone().map(StepFinder::new);
            }
            let wanted = process.pending_health_check.as_ref().map(Arc::downgrade);
            checks.extend(check.zip(wanted).map(|check| (process.pid, check)));
            self.processes.push(process);
        }
        let Some(()) = stage.result.transpose()? else { return Ok(()) };
        for (pid, (check, wanted)) in checks {
            background
                .start(false, move || TaskResult::Health(pid, health::wait(&check, &wanted)))?;
        }
        if !std::mem::replace(&mut self.has_started_a_stage, true) && self.unfinished == 0 {
            self.outbox.push(FromAgent::Succeeded);
        }
        self.outbox.push(FromAgent::Spawned);
        if !self.has_asked_for_stdin && self.processes.iter().any(|it| it.stdin.is_open()) {
            (self.has_asked_for_stdin, self.is_stdin_report_due) = (true, true);
            self.report_stdin();
        }
        self.is_health_unreported = true;
        self.report_if_healthy();
        Ok(())
    }

    pub fn queue_stdin(&mut self, piece: &[u8]) {
        for process in &mut self.processes {
            process.stdin.queue(piece);
        }
        self.is_stdin_report_due = true;
        self.report_stdin();
    }

    pub fn write_stdin(&mut self, at: usize) {
        self.processes[at].stdin.on_writable();
        self.report_stdin();
    }

    fn report_stdin(&mut self) {
        if self.is_stdin_report_due
            && let Some(report) = stdin::report(self.processes.iter().map(|it| &it.stdin))
        {
            self.is_stdin_report_due = false;
            self.outbox.push(FromAgent::StdinTaken(report));
        }
    }

    pub fn on_health_result(&mut self, pid: i32, result: Result<(), String>, now: Instant) {
        let Some(process) = self.processes.iter_mut().find(|p| p.pid == pid && p.is_running) else {
            return;
        };
        match result {
            Ok(()) => process.pending_health_check = None,
            Err(problem) => {
                let mut ended = process.failure(now, Some(problem));
                ended.exit.code = 124;
                self.outbox.push(FromAgent::Exited(Box::new(ended)));
            }
        }
        self.report_if_healthy();
    }

    fn report_if_healthy(&mut self) {
        if self.is_health_unreported
            && self.processes.iter().all(|process| process.pending_health_check.is_none())
        {
            self.is_health_unreported = false;
            let next_stage = self.waiting.iter().map(|(_, spec)| spec.stage).min();
            self.outbox.push(FromAgent::Healthy { next_stage });
        }
    }

    /// Collects the processes that have ended, and with `orphans` any other child too.
    pub fn reap(&mut self, orphans: bool, buffer: &mut [u8], now: Instant) {
        let mut ended = Vec::new();
        // A process that the starter has not handed over yet would lose its exit status.
        if orphans && self.starter.step().is_none() {
            ended.extend(std::iter::from_fn(|| wait(WaitOptions::NOHANG).ok().flatten()));
        } else {
            let pids = self.running().filter_map(|process| Pid::from_raw(process.pid));
            ended.extend(pids.filter_map(|pid| waitpid(Some(pid), WaitOptions::NOHANG).ok()?));
        }
        for (pid, status) in ended {
            let pid = pid.as_raw_nonzero().get();
            if let Some(at) = self.processes.iter().position(|p| p.pid == pid && p.is_running) {
                self.on_exit(at, status, buffer, now);
            }
        }
    }

    fn on_exit(&mut self, at: usize, status: WaitStatus, buffer: &mut [u8], now: Instant) {
        self.drain(at, buffer, now);
        self.processes[at].stdin.close();
        self.report_stdin();
        let process = &mut self.processes[at];
        process.is_running = false;
        process.was_killed = status.signaled();
        let mut ended = process.exit(status, now);
        self.kernel.explain(&mut ended, process.pid, self.meter.last_size(process.pid));
        tracing::debug!(process.pid, code = ended.exit.code, "a process has exited");
        let succeeded = !ended.is_failure && !ended.was_stopped && process.role == Role::Worker;
        self.outbox.push(FromAgent::Exited(Box::new(ended)));
        if succeeded {
            self.unfinished -= 1;
            if self.unfinished == 0 {
                self.outbox.push(FromAgent::Succeeded);
            }
        }
    }

    /// Reads one pipe once, and says whether it had anything.
    pub fn read(&mut self, at: usize, pipe: usize, buffer: &mut [u8], now: Instant) -> bool {
        let source = &mut self.processes[at].pipes[pipe];
        let Some(bytes) = source.read(buffer, now) else { return false };
        self.has_unsent_activity |= bytes.is_empty() && source.descriptor().is_some();
        if let Some(new) = source.steps.as_mut().and_then(StepFinder::take_advance) {
            let all = self.unsent_progress.map_or(new, |(_, earlier)| earlier.and(new));
            self.unsent_progress = Some((now, all));
        }
        self.outbox.extend(source.take_warnings(false).into_iter().map(FromAgent::Warning));
        self.send_output(at, pipe, bytes);
        if self.watches_for_mpi_abort && STREAMS[pipe] == Stream::Stderr {
            self.report_mpi_abort(at, now);
        }
        true
    }

    /// A rank of the MPICH family that aborts never exits: it says so, and waits to be killed.
    fn report_mpi_abort(&mut self, at: usize, now: Instant) {
        let process = &self.processes[at];
        if let Some(code) = traceback::abort_code(&process.pipes[1].tail()) {
            let mut ended =
                process.failure(now, Some(format!("called MPI_Abort with code {code}")));
            ended.exit.code = (code as u8).max(1);
            self.watches_for_mpi_abort = false;
            self.outbox.push(FromAgent::Exited(Box::new(ended)));
        }
    }

    /// Sends the start of a line that has waited long enough.
    pub fn flush_partial_line(&mut self, at: usize, pipe: usize) {
        let bytes = self.processes[at].pipes[pipe].flush_partial_line();
        self.send_output(at, pipe, bytes);
    }

    fn send_output(&mut self, at: usize, pipe: usize, bytes: Vec<u8>) {
        let process = &mut self.processes[at];
        let source = &mut process.pipes[pipe];
        let last = source.descriptor().is_none() && std::mem::take(&mut source.is_mid_line);
        if last || !bytes.is_empty() {
            self.outbox.push(FromAgent::Output {
                process: process.index,
                stream: STREAMS[pipe],
                bytes,
                last,
            });
        }
    }

    fn drain(&mut self, at: usize, buffer: &mut [u8], now: Instant) {
        for pipe in 0..STREAMS.len() {
            for _ in 0..READS_TO_DRAIN {
                if !self.read(at, pipe, buffer, now) {
                    break;
                }
            }
        }
    }

    /// Passes on the last output, and forgets the attempt.
    pub fn clear(&mut self, buffer: &mut [u8], now: Instant) {
        for at in 0..self.processes.len() {
            self.drain(at, buffer, now);
            for pipe in 0..STREAMS.len() {
                let bytes = self.processes[at].pipes[pipe].close();
                self.send_output(at, pipe, bytes);
            }
        }
        disk::flush(COPIES_TIMEOUT);
        let pipes = self.processes.iter_mut().flat_map(|process| &mut process.pipes);
        self.outbox.extend(pipes.flat_map(|it| it.take_warnings(true)).map(FromAgent::Warning));
        let Self { outbox, names, starter, processes, pattern, unsent_progress, .. } =
            std::mem::take(self);
        starter.finish(processes);
        *self = Self { outbox, names, pattern, unsent_progress, ..Self::default() };
    }
}
