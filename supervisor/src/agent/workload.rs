//! The processes of one attempt on one agent, and passing on their output and their exits.

mod meter;
mod stages;

use std::time::{Duration, Instant};

use launch_runner_core::process::{ProcessSpec, Role};
use regex::bytes::Regex;
use rustix::process::{Pid, WaitOptions, WaitStatus, wait, waitpid};

use self::meter::Meter;
use self::stages::Stages;
use super::kernel::KernelWatch;
use super::pipe::StepFinder;
use super::process::Process;
use super::starter::Starter;
use super::{disk, stdin};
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
    pub stages: Stages,
    kernel: KernelWatch,
    stdin: StdinPlan,
    /// The head is waiting for `StdinTaken`.
    is_stdin_report_due: bool,
    has_asked_for_stdin: bool,
}

impl Workload {
    pub fn running(&self) -> impl Iterator<Item = &Process> {
        self.processes.iter().filter(|process| process.is_running)
    }

    /// Makes `processes` those of the current attempt. Those that are running are not affected.
    pub fn load(&mut self, processes: Vec<ProcessSpec>, stdin: StdinPlan) {
        if !self.stages.has_plan() {
            self.meter = Meter::begin();
            self.kernel = KernelWatch::begin();
        }
        self.names = processes.iter().map(ProcessName::of).collect();
        self.stages.set_plan(processes);
        self.stdin = stdin;
    }

    fn ask_for_stdin(&mut self) {
        if !self.has_asked_for_stdin && self.processes.iter().any(|it| it.stdin.is_open()) {
            (self.has_asked_for_stdin, self.is_stdin_report_due) = (true, true);
            self.report_stdin();
        }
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
            self.note_success(at);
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
        self.look_for_awaited_line(at);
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

    fn close_pipes(&mut self, at: usize, buffer: &mut [u8], now: Instant) {
        self.drain(at, buffer, now);
        for pipe in 0..STREAMS.len() {
            let bytes = self.processes[at].pipes[pipe].close();
            self.send_output(at, pipe, bytes);
        }
    }

    /// Passes on the last output of a stage that has stopped, and forgets its processes.
    pub fn clear_stage(&mut self, stage: u32, buffer: &mut [u8], now: Instant) {
        for at in 0..self.processes.len() {
            if self.processes[at].stage == stage {
                self.close_pipes(at, buffer, now);
            }
        }
        self.starter.discard(self.processes.extract_if(.., |it| it.stage == stage).collect());
    }

    /// Passes on the last output, and forgets the attempt.
    pub fn clear(&mut self, buffer: &mut [u8], now: Instant) {
        for at in 0..self.processes.len() {
            self.close_pipes(at, buffer, now);
        }
        disk::flush(COPIES_TIMEOUT);
        let pipes = self.processes.iter_mut().flat_map(|process| &mut process.pipes);
        self.outbox.extend(pipes.flat_map(|it| it.take_warnings(true)).map(FromAgent::Warning));
        let Self { outbox, names, mut starter, processes, pattern, unsent_progress, .. } =
            std::mem::take(self);
        starter.discard(processes);
        *self = Self { outbox, names, pattern, unsent_progress, ..Self::default() };
    }
}
