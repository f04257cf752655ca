//! The agent's loop. One thread waits for the head, for signals and for the ranks' pipes.

mod leasing;
mod measuring;
mod requests;
mod starting;
mod stopping;

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::background::BackgroundTasks;
use super::call::CallReceiver;
use super::connection::{Connection, is_transient};
use super::last_output::LastOutput;
use super::lease::Lease;
use super::network::Ports;
use super::pipe::Pipe;
use super::prepare::{Gatherer, StartContext};
use super::signals::{SignalMerger, SignalSource};
use super::stop::{Kill, Stop};
use super::sync::SyncReceiver;
use super::temp_folder::TempFolder;
use super::workload::Workload;
use crate::model::Signal;
use crate::os::clock::{self, ResumeTimer};
use crate::protocol::{ACTIVITY_INTERVAL, AgentIdentity, AgentSettings, FromAgent, Hello};

const READ_SIZE: usize = 64 << 10;
/// How far past its credit the agent may go to finish a line that the head's screen is waiting for.
const LINE_CREDIT: i64 = 2 << 20;

pub struct Session {
    /// `None` once the head is lost, or has said to exit.
    connection: Option<Connection>,
    /// `None` once the guardian has died.
    guardian: Option<UnixStream>,
    signals: UnixStream,
    signal_merger: SignalMerger,
    background: BackgroundTasks,
    temp_folder: TempFolder,
    gather: Gatherer,
    settings: AgentSettings,
    sync: SyncReceiver,
    call: CallReceiver,
    ports: Option<Ports>,
    context: StartContext,
    role_contexts: BTreeMap<String, StartContext>,
    /// The daemons that the set-up commands have left, which stay from attempt to attempt.
    setup_daemons: Vec<i32>,
    workload: Workload,
    starting: starting::StartState,
    measuring: measuring::MeasureState,
    stop: Option<Stop>,
    /// The stops of single replicas, beside which the attempt goes on.
    replica_stops: Vec<Stop>,
    kill: Kill,
    /// Somebody else has sent SIGTERM to every process of the attempt.
    all_have_had_sigterm: bool,
    /// The signal with which the scheduler has cancelled the job.
    scheduler_signal: Option<Signal>,
    is_head_lost: bool,
    last_output: Option<LastOutput>,
    /// How many more bytes of output may be sent.
    credit: i64,
    lease: Lease,
    /// The deadline that the guardian was last given.
    guardian_deadline: Option<Duration>,
    resume_timer: ResumeTimer,
    /// The processes that the head has had frozen.
    frozen: Vec<i32>,
    activity_reported_at: Instant,
    buffer: Vec<u8>,
}

/// What a descriptor that is polled stands for.
#[derive(Clone, Copy)]
enum Ready {
    Signals,
    Guardian,
    Head,
    /// The connection can be written to again.
    HeadWritable,
    Output {
        process: usize,
        pipe: usize,
    },
    Stdin {
        process: usize,
    },
}

impl Session {
    pub fn new(
        connection: Connection,
        guardian: UnixStream,
        (signals, signal_sink): (UnixStream, &'static UnixStream),
        temp_folder: TempFolder,
        gather: Gatherer,
    ) -> Self {
        let now = Instant::now();
        Self {
            connection: Some(connection),
            guardian: Some(guardian),
            signals,
            signal_merger: SignalMerger::default(),
            background: BackgroundTasks::new(signal_sink),
            temp_folder,
            gather,
            settings: AgentSettings::default(),
            sync: SyncReceiver::default(),
            call: CallReceiver::default(),
            ports: None,
            context: StartContext::default(),
            role_contexts: BTreeMap::new(),
            setup_daemons: Vec::new(),
            workload: Workload::default(),
            starting: starting::StartState::default(),
            measuring: measuring::MeasureState::default(),
            stop: None,
            replica_stops: Vec::new(),
            kill: Kill::Now,
            all_have_had_sigterm: false,
            scheduler_signal: None,
            is_head_lost: false,
            last_output: None,
            credit: 0,
            lease: Lease::new(clock::since_boot()),
            guardian_deadline: None,
            resume_timer: ResumeTimer::new(),
            frozen: Vec::new(),
            activity_reported_at: now,
            buffer: vec![0; READ_SIZE],
        }
    }

    /// Runs until the head is lost or says to exit, and no process is left.
    pub fn run(mut self, identity: AgentIdentity) -> io::Result<()> {
        if let Some(connection) = &mut self.connection {
            connection.send(&Hello::now(identity));
        }
        loop {
            self.flush_outbox();
            if self.connection.is_none() {
                // A rank must not wait for its result to be stored by a head that is gone.
                self.call = CallReceiver::default();
            }
            if self.connection.is_none() && self.stop.is_none() {
                super::disk::finish();
                return Ok(());
            }
            self.update_guardian();
            let ready = self.wait()?;
            let now = Instant::now();
            for ready in ready {
                self.on_ready(ready, now);
            }
            self.run_timers(now);
        }
    }

    fn send(&mut self, message: FromAgent) {
        self.workload.outbox.push(message);
    }

    fn flush_outbox(&mut self) {
        self.report_progress(Instant::now());
        for message in self.workload.outbox.drain(..) {
            if let FromAgent::Output { process, bytes, .. } = &message {
                self.credit -= bytes.len() as i64;
                let name = self.workload.names.get(*process as usize);
                if let Some((last_output, name)) = self.last_output.as_mut().zip(name) {
                    last_output.write(name, bytes);
                }
            } else {
                tracing::trace!(kind = message.kind(), "sending to the head");
            }
            if let Some(connection) = &mut self.connection {
                connection.send(&message);
            }
        }
        if let Some(Err(error)) = self.connection.as_mut().map(Connection::flush) {
            self.on_head_lost(&error, Instant::now());
        }
    }

    /// Whether to read a pipe. One that is not read fills up, which slows its rank down.
    fn may_read(&self, pipe: &Pipe) -> bool {
        if (pipe.has_copies() || self.last_output.is_some()) && super::disk::busy_until().is_some()
        {
            return false;
        }
        let floor = if pipe.is_mid_line { -LINE_CREDIT } else { 0 };
        self.credit > floor || !pipe.is_shown || self.connection.is_none()
    }

    fn wait(&self) -> io::Result<Vec<Ready>> {
        let mut waited = vec![(Ready::Signals, self.signals.as_fd(), PollFlags::IN)];
        if let Some(guardian) = &self.guardian {
            waited.push((Ready::Guardian, guardian.as_fd(), PollFlags::IN));
        }
        let mut deadlines = vec![
            self.start_deadline(Instant::now()),
            self.signal_merger.deadline(),
            self.progress_deadline(),
            super::disk::busy_until(),
        ];
        for (at, process) in self.workload.processes.iter().enumerate() {
            let pipes = process.pipes.iter().enumerate().filter(|(_, pipe)| self.may_read(pipe));
            for (number, pipe) in pipes {
                let ready = Ready::Output { process: at, pipe: number };
                waited.extend(pipe.descriptor().map(|fd| (ready, fd, PollFlags::IN)));
                deadlines.push(pipe.flush_at);
            }
            if let Some(stdin) = process.stdin.blocked() {
                waited.push((Ready::Stdin { process: at }, stdin, PollFlags::OUT));
            }
        }
        // The head comes last, since a message can change the processes that the others refer to.
        if let Some(connection) = &self.connection {
            let blocked = connection.blocked_output();
            waited.extend(blocked.map(|fd| (Ready::HeadWritable, fd, PollFlags::OUT)));
            waited.push((Ready::Head, connection.input(), PollFlags::IN));
        }
        let now = Instant::now();
        let of_lease = self.lease.deadline().map(|at| now + at.saturating_sub(clock::since_boot()));
        deadlines.push(of_lease);
        deadlines
            .extend(self.stop.iter().chain(&self.replica_stops).map(|it| Some(it.next_poll(now))));
        let timeout = deadlines.into_iter().flatten().min().map(|soonest| soonest - now);
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());

        let mut polled: Vec<_> =
            waited.iter().map(|(_, fd, flags)| PollFd::new(fd, *flags)).collect();
        match poll(&mut polled, timeout.as_ref()) {
            Ok(_) => {}
            Err(rustix::io::Errno::INTR) => return Ok(vec![Ready::Signals]),
            Err(error) => return Err(error.into()),
        }
        let ready = waited.iter().zip(&polled).filter(|(_, polled)| !polled.revents().is_empty());
        Ok(ready.map(|((ready, ..), _)| *ready).collect())
    }

    fn on_ready(&mut self, ready: Ready, now: Instant) {
        match ready {
            Ready::Signals => {
                let caught = super::guardian::read_available(&self.signals).0;
                self.on_signals(&caught, SignalSource::Worker, now);
                while let Some(result) = self.background.next_result() {
                    self.on_task_result(result, now);
                }
                self.workload.reap(!self.background.have_children(), &mut self.buffer, now);
            }
            Ready::Guardian => {
                let mut caught = [0; 64];
                let Some(mut guardian) = self.guardian.as_ref() else { return };
                match guardian.read(&mut caught) {
                    Ok(read @ 1..) => self.on_signals(&caught[..read], SignalSource::Guardian, now),
                    Err(error) if is_transient(&error) => {}
                    _ => {
                        self.guardian = None;
                        self.send(FromAgent::Leaving("the agent was killed".to_owned()));
                    }
                }
            }
            Ready::Head => match self.connection.as_mut().map(|it| it.receive(&mut self.buffer)) {
                Some(Ok(messages)) => {
                    self.lease.note_message(clock::since_boot());
                    for message in messages {
                        self.prepare_measuring(&message);
                        self.on_message(message, now);
                    }
                }
                Some(Err(error)) => self.on_head_lost(&error, now),
                None => {}
            },
            Ready::HeadWritable => {}
            Ready::Output { process, pipe } => {
                self.workload.read(process, pipe, &mut self.buffer, now);
            }
            Ready::Stdin { process } => self.workload.write_stdin(process),
        }
    }

    fn run_timers(&mut self, now: Instant) {
        self.follow_lease(now);
        while let Some((signal, recipients)) = self.signal_merger.next_merged(now) {
            self.on_merged_signal(signal, recipients, now);
        }
        self.flush_partial_lines(now);
        if self.workload.has_unsent_activity && now - self.activity_reported_at >= ACTIVITY_INTERVAL
        {
            self.activity_reported_at = now;
            self.workload.has_unsent_activity = false;
            self.send(FromAgent::Writing);
        }
        self.run_measuring_timers(now);
        self.watch_start(now);
        self.continue_stopping_replicas(now);
        if !self.is_stop_delayed_by_start(now) {
            self.continue_stopping(now);
        }
    }

    fn flush_partial_lines(&mut self, now: Instant) {
        for process in 0..self.workload.processes.len() {
            for pipe in 0..2 {
                let is_due = |this: &Self| {
                    let pipe = &this.workload.processes[process].pipes[pipe];
                    pipe.flush_at.is_some_and(|at| at <= now) && this.may_read(pipe)
                };
                // The rest of the line may have come while there was no credit to read it.
                if is_due(self) {
                    self.workload.read(process, pipe, &mut self.buffer, now);
                }
                if is_due(self) {
                    self.workload.flush_partial_line(process, pipe);
                }
            }
        }
    }
}
