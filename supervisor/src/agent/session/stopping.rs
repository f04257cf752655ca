//! What an agent does about signals, a lost head, and a request to stop.

use std::io;
use std::time::Instant;

use launch_runner_core::process::Role;

use super::Session;
use crate::agent::guardian::ToGuardian;
use crate::agent::last_output::LastOutput;
use crate::agent::process::Process;
use crate::agent::signals::{Recipients, SignalSource};
use crate::agent::stop::{Kill, OutsideSigterm, Stop};
use crate::agent::tree;
use crate::model::Signal;
use crate::os;
use crate::protocol::{FromAgent, SignalSender, StopReason, StopResult};

impl Session {
    /// `caught` holds the number of each signal.
    pub(super) fn on_signals(&mut self, caught: &[u8], source: SignalSource, now: Instant) {
        for signal in caught.iter().filter_map(|&number| Signal::from_number(number.into())) {
            tracing::debug!(signal = signal.name(), ?source, "caught a signal");
            let scheduler = self.settings.scheduler.as_ref();
            self.signal_merger.add(signal, source, scheduler.is_some(), now);
            let is_from_scheduler =
                scheduler.is_some_and(|it| source == SignalSource::Worker || !it.launcher_is_mpi);
            // The head is told at once, before it hears of any rank that the signal has killed.
            if signal.stops_the_job() && is_from_scheduler {
                self.send(FromAgent::Cancelled { signal, sender: SignalSender::Scheduler });
                self.scheduler_signal = Some(signal);
                self.go_on_without_the_head(now);
            } else if signal.stops_the_job() && source == SignalSource::Worker {
                self.send(FromAgent::Cancelled { signal, sender: SignalSender::Unknown });
            }
        }
    }

    pub(super) fn on_merged_signal(
        &mut self,
        signal: Signal,
        recipients: Recipients,
        now: Instant,
    ) {
        // Without a scheduler, a signal to both of the agent's processes came from something like
        // `killall launch`, and no rank has had it.
        let has_reached_ranks =
            recipients == Recipients::WholeTree && self.settings.scheduler.is_some();
        if has_reached_ranks {
            if signal == Signal::Terminate {
                self.all_have_had_sigterm = true;
                for process in &mut self.workload.processes {
                    process.stopped_at.get_or_insert(now);
                }
            }
        } else if !signal.stops_the_job() {
            let groups: Vec<_> = self.workload.running().map(|process| process.pid).collect();
            let all = os::descendants(os::own_pid(), &groups);
            // The signal would kill a service that the ranks may need while they save their work.
            let survives = |service: &Process| {
                all.iter().any(|it| it.pid == service.pid && it.catches(signal.number()))
            };
            let is_service = |it: &Process| it.role == Role::Service && it.name.replica.is_some();
            for process in self.workload.running().filter(|it| !is_service(it) || survives(it)) {
                tree::signal_rank(process.pid, &all, signal.number());
            }
        } else if recipients == Recipients::GuardianOnly && self.scheduler_signal.is_none() {
            self.send(FromAgent::Leaving(format!("the agent was sent {}", signal.name())));
        }
    }

    pub(super) fn on_head_lost(&mut self, error: &io::Error, now: Instant) {
        tracing::warn!(%error, "lost the connection to the head");
        self.is_head_lost = true;
        self.exit(now);
        self.go_on_without_the_head(now);
    }

    /// Does the head's part of a cancellation, if the scheduler has killed the head as well. The
    /// signal and the loss of the head can come in either order.
    fn go_on_without_the_head(&mut self, now: Instant) {
        let (Some(signal), Some(scheduler)) = (self.scheduler_signal, &self.settings.scheduler)
        else {
            return;
        };
        if !self.is_head_lost || self.last_output.is_some() {
            return;
        }
        let has_rank_0 = self.workload.names.iter().any(|process| process.rank == Some(0));
        self.last_output = Some(LastOutput::open(scheduler, signal, has_rank_0));
        self.lease.lift();
        if scheduler.leave_kill {
            self.set_kill(Kill::Never, now);
        }
    }

    /// Stops the job's processes and then the agent, and sends nothing more to the head.
    pub(super) fn exit(&mut self, now: Instant) {
        self.connection = None;
        self.lease.lose_head();
        self.setup_daemons.clear();
        self.starting.warm.close();
        self.begin_stopping(0, StopReason::Cancel, now);
    }

    pub(super) fn set_kill(&mut self, kill: Kill, now: Instant) {
        self.kill = kill;
        for stop in self.stop.iter_mut().chain(&mut self.replica_stops) {
            stop.set_kill(kill, now);
        }
    }

    pub(super) fn begin_stopping(&mut self, stage: u32, reason: StopReason, now: Instant) {
        self.workload.abandon_stages(|_| true);
        self.replica_stops.retain(|stop| stop.stage < stage);
        self.stop.take_if(|stop| stop.stage > stage);
        let new = || Stop::new(stage, reason, &self.settings, self.kill, now);
        self.stop.get_or_insert_with(new);
    }

    pub(super) fn begin_stopping_replica(&mut self, stage: u32, reason: StopReason, now: Instant) {
        self.replica_stops.push(Stop::new(stage, reason, &self.settings, self.kill, now).alone());
    }

    pub(super) fn continue_stopping_replicas(&mut self, now: Instant) {
        for mut stop in std::mem::take(&mut self.replica_stops) {
            let stage = stop.stage;
            self.workload.abandon_stages(|it| it == stage);
            let can_go_on = !self.lease.is_frozen() && !self.workload.is_starting(stage);
            match can_go_on.then(|| self.step_of(&mut stop, now)).flatten() {
                Some(result) => {
                    self.workload.clear_stage(stage, &mut self.buffer, now);
                    self.send(FromAgent::ReplicaStopped { stage, result });
                }
                None => self.replica_stops.push(stop),
            }
        }
    }

    fn step_of(&mut self, stop: &mut Stop, now: Instant) -> Option<StopResult> {
        // Frozen processes can neither save their work nor exit.
        self.resume_processes();
        stop.spared = [self.setup_daemons.clone(), self.starting.warm.pids()].concat();
        let outside = if self.signal_merger.is_sigterm_pending() {
            OutsideSigterm::Possible
        } else if self.all_have_had_sigterm {
            OutsideSigterm::SentToAll
        } else {
            OutsideSigterm::None
        };
        stop.step(&mut self.workload.processes, outside, now)
    }

    pub(super) fn continue_stopping(&mut self, now: Instant) {
        let Some(mut stop) = self.stop.take_if(|_| !self.lease.is_frozen()) else { return };
        self.workload.abandon_stages(|_| true);
        let Some(result) = self.step_of(&mut stop, now) else {
            self.stop = Some(stop);
            return;
        };
        let stage = stop.stage;
        tracing::debug!(stage, ?result, "the processes have stopped");
        if stage == 0 {
            self.all_have_had_sigterm = false;
            self.workload.clear(&mut self.buffer, now);
            self.lease.end_attempt();
            if !os::native() {
                self.tell_guardian(&ToGuardian::GroupsEmpty);
            }
            if let Some(ports) = self.ports.as_mut().filter(|_| self.connection.is_some()) {
                let (free, busy) = ports.find();
                self.send(FromAgent::Ports { free, busy });
            }
        }
        self.send(FromAgent::Stopped { stage, result });
    }
}
