//! What an agent does with each of the head's messages.

use std::time::Instant;

use launch_runner_core::Error;
use launch_runner_core::process::Preparation;

use super::Session;
use crate::agent::background::{TaskResult, warning};
use crate::agent::call::PendingInput;
use crate::agent::network::{self, Ports};
use crate::agent::prepare::{self, PreparedHost};
use crate::agent::signals::SignalSource;
use crate::agent::stop::Kill;
use crate::agent::sync::PendingCopy;
use crate::agent::{clear, stacks, tree};
use crate::os::{self, OrLog, clock};
use crate::protocol::{FromAgent, ToAgent};

impl Session {
    pub(super) fn on_message(&mut self, message: ToAgent, now: Instant) {
        let kind = message.kind();
        tracing::trace!(kind, "received from the head");
        if self.connection.is_some()
            && let Err(error) = self.handle(message, now)
        {
            tracing::debug!(kind, error.kind = ?error.kind, "a request has failed");
            self.send(FromAgent::Error(error));
        }
    }

    fn handle(&mut self, message: ToAgent, now: Instant) -> Result<(), Error> {
        match message {
            ToAgent::Welcome(settings) => {
                self.credit = settings.window.into();
                self.kill = Kill::After(settings.grace);
                self.lease.set_terms(settings.lease);
                self.settings = *settings;
            }
            ToAgent::Sync(part) => self.sync.receive(part, self.background.notifier())?,
            ToAgent::Call(message) => {
                let (files, notifier) = (self.temp_folder.files(), self.background.notifier());
                self.call.receive(message, files, self.settings.window, notifier)?;
            }
            ToAgent::Prepare(preparation) => self.prepare(*preparation)?,
            ToAgent::Probe(hosts) => {
                let task = move || TaskResult::Message(FromAgent::Probed(network::probe(&hosts)));
                self.background.start(false, task)?;
            }
            ToAgent::Start(work) => {
                if self.lease.begin_attempt(clock::since_boot()) {
                    self.update_guardian();
                    self.start(*work)?;
                }
            }
            ToAgent::Preload(processes) => self.preload(processes),
            ToAgent::Measure => self.measure(now),
            ToAgent::StartStage(stage) => self.start_stage(stage)?,
            ToAgent::Stop { stage, reason } => self.begin_stopping(stage, reason, now),
            ToAgent::StopReplica { stage, reason } => {
                self.begin_stopping_replica(stage, reason, now)
            }
            ToAgent::Kill => self.set_kill(Kill::Now, now),
            ToAgent::SetGrace(_) if matches!(self.kill, Kill::Now) => {}
            ToAgent::SetGrace(grace) => self.set_kill(grace.map_or(Kill::Never, Kill::After), now),
            ToAgent::Signal(signal) => {
                let has_scheduler = self.settings.scheduler.is_some();
                self.signal_merger.add(signal, SignalSource::Head, has_scheduler, now);
            }
            ToAgent::Suspend(is_suspended) => {
                self.lease.set_suspended(is_suspended);
                if is_suspended {
                    self.freeze_processes();
                }
            }
            ToAgent::Credit(bytes) => self.credit += i64::from(bytes),
            ToAgent::Stdin(bytes) => self.workload.queue_stdin(&bytes),
            ToAgent::GetStacks => self.collect_stacks()?,
            ToAgent::Sample(round) => self.sample(round),
            ToAgent::Renewed(time) => self.lease.renew(time),
            ToAgent::SetLease(terms) => self.lease.set_terms(terms),
            ToAgent::Clear { agents, patience } => {
                let task = move || TaskResult::Message(clear::clear(&agents, patience));
                self.background.start(false, task)?;
            }
            ToAgent::Exit => self.exit(now),
            ToAgent::StartMember { .. }
            | ToAgent::PreloadMember(_)
            | ToAgent::Event(_)
            | ToAgent::Report(_) => {
                tracing::warn!("ignoring a message that is meant for a member of a joined job");
            }
        }
        Ok(())
    }

    fn prepare(&mut self, mut preparation: Preparation) -> Result<(), Error> {
        self.ports = Some(Ports::new(preparation.ports, preparation.check_ports.clone()));
        let (copy, gather, files) = (self.sync.pending(), self.gather, self.temp_folder.files());
        let input = self.call.pending();
        let prepare = move || {
            preparation.cwd =
                copy.map(PendingCopy::wait).transpose()?.map(Into::into).or(preparation.cwd);
            let call = input.map(PendingInput::wait).transpose()?;
            let mut host = prepare::prepare(&preparation, gather, &files)?;
            if let Some(folder) = call {
                folder.add_to(&mut host);
            }
            Ok(host)
        };
        self.background.start(true, move || TaskResult::Prepared(Box::new(prepare())))
    }

    pub(super) fn on_task_result(&mut self, result: TaskResult, now: Instant) {
        match result {
            TaskResult::Prepared(result) => match *result {
                Ok(prepared) => self.on_prepared(prepared),
                Err(error) => self.send(FromAgent::Error(error)),
            },
            TaskResult::Health(pid, result) => self.workload.on_health_result(pid, result, now),
            TaskResult::Message(message) => self.send(message),
            TaskResult::StageStarted => {
                if let Some(stage) = self.workload.starter.take_if_done() {
                    self.on_stage_started(stage);
                }
                if let Err(error) = self.start_due_stage() {
                    self.send(FromAgent::Error(error));
                }
            }
            TaskResult::Done => {}
        }
    }

    fn on_prepared(&mut self, host: PreparedHost) {
        let PreparedHost { context, role_contexts, mut facts, prepared } = host;
        tracing::debug!(devices = facts.devices.len(), cpus = facts.cpu_count, "the host is ready");
        (self.context, self.role_contexts) = (context, role_contexts);
        self.starting.has_no_devices = facts.devices.is_empty();
        self.workload.outbox.extend(self.temp_folder.take_warning().map(warning));
        if tree::has_children() {
            let daemons = os::descendants(os::own_pid(), &[]);
            self.setup_daemons = daemons.iter().map(|process| process.pid).collect();
        }
        facts.channel_address = self.connection.as_ref().and_then(|it| it.own_address);
        if let Some(ports) = &mut self.ports {
            (facts.free_ports, facts.busy_ports) = ports.find();
        }
        self.send(FromAgent::Ready { facts: Box::new(facts), prepared });
    }

    fn collect_stacks(&mut self) -> Result<(), Error> {
        let processes = self.workload.processes.iter();
        let processes = processes.map(|it| (it.name.clone(), it.is_running.then_some(it.pid)));
        let (processes, is_frozen) = (processes.collect(), !self.frozen.is_empty());
        let (context, files) = (self.context.clone(), self.temp_folder.files());
        self.background.start(true, move || {
            let mut found = stacks::collect(processes, &context, &files);
            // A process that the agent itself has stopped is not at fault.
            found.iter_mut().for_each(|it| it.is_stopped &= !is_frozen);
            TaskResult::Message(FromAgent::Stacks(found))
        })
    }

    /// A sample that cannot be taken is no reason to end the job.
    fn sample(&mut self, round: u32) {
        let ranks = self.workload.running().map(|it| it.name.clone()).collect();
        let sample = stacks::sampler(round, ranks, self.temp_folder.files());
        let task = move || TaskResult::Message(FromAgent::Sampled(sample()));
        self.background.start(false, task).or_log("sample the ranks' collectives");
    }
}
