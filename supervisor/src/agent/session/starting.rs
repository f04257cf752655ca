//! Starting an attempt's stages, and watching a start that takes long.

use std::time::{Duration, Instant};

use launch_runner_core::Error;
use launch_runner_core::process::ProcessSpec;

use super::Session;
use crate::agent::background::{TaskResult, warning};
use crate::agent::devices::DeviceWatch;
use crate::agent::guardian::ToGuardian;
use crate::agent::plan_files::PlanFiles;
use crate::agent::prepare::StartContext;
use crate::agent::starter::{self, StageRequest, StartedStage};
use crate::agent::stop::Kill;
use crate::agent::warm::Warm;
use crate::os::{self, OrLog};
use crate::protocol::{DeviceCheck, FromAgent, Work};

/// Above this many processes, their pipes could pass the usual limit on open files.
const MANY_PROCESSES: usize = 32;
/// How long a stop waits for one step of a start.
const STOP_DELAY: Duration = Duration::from_secs(1);
const WARNING_DELAY: Duration = Duration::from_secs(3);
const SLOW_WARNING_DELAY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct StartState {
    /// `None` until it is needed.
    devices: Option<DeviceWatch>,
    /// What the next stage has to write, and to wait for, since it is the first of its plan.
    first_stage: Option<(PlanFiles, DeviceCheck)>,
    pub has_no_devices: bool,
    pub warm: Warm,
    /// Time in which the job was suspended does not count against a step.
    last_suspended_at: Option<Instant>,
    /// When the step began that the user has been told of.
    warned_of: Option<Instant>,
}

impl Session {
    pub(super) fn start(&mut self, mut work: Work) -> Result<(), Error> {
        if let Some((cwd, edits)) = work.inherit {
            self.context = StartContext::of_agent();
            self.context.set_cwd(cwd.into());
            edits.apply(&mut self.context.env);
        }
        if work.plan.processes.len() > MANY_PROCESSES {
            os::raise_file_limit();
        }
        self.starting.first_stage = Some((PlanFiles::take_from(&mut work.plan), work.devices));
        self.workload.watches_for_mpi_abort = self.settings.uses_mpi;
        self.workload.load(work.plan.processes, work.stdin);
        if work.is_revision { Ok(()) } else { self.start_stage(0) }
    }

    pub(super) fn preload(&mut self, processes: Vec<ProcessSpec>) {
        let of_replica = |own: &[ProcessSpec]| (self.stage_request(own.first()), own.to_vec());
        let replicas = processes.chunk_by(|one, next| one.replica == next.replica);
        let replicas: Vec<_> = replicas.map(of_replica).collect();
        let notifier = self.background.notifier();
        let preload = move || {
            for (request, processes) in replicas {
                starter::preload(request, processes, &notifier);
            }
            TaskResult::Done
        };
        self.background.start(true, preload).or_log("import a spare's libraries");
    }

    pub(super) fn start_stage(&mut self, stage: u32) -> Result<(), Error> {
        self.workload.stages.queue(stage);
        self.start_due_stage()
    }

    pub(super) fn start_due_stage(&mut self) -> Result<(), Error> {
        let Some(processes) = self.workload.take_due() else { return Ok(()) };
        let mut request = self.stage_request(processes.first().map(|(_, spec, _)| spec));
        if let Some((files, devices)) = self.starting.first_stage.take() {
            request.files = Some(files);
            request.devices = self.devices_to_wait_for(devices);
            request.update = self.sync.pending();
        }
        let request = StageRequest { processes, ..request };
        self.workload.starter.start(request, self.background.notifier())
    }

    /// A request with no processes yet, for the stage that `process` belongs to.
    fn stage_request(&mut self, process: Option<&ProcessSpec>) -> StageRequest {
        let replica = process.and_then(|it| it.replica.as_ref());
        let of_role = replica.and_then(|it| self.role_contexts.get(&it.role));
        StageRequest {
            context: of_role.unwrap_or(&self.context).clone(),
            temp_files: self.temp_folder.files(),
            stack_hook: self.settings.stack_hook,
            warm: self.starting.warm.of(replica),
            files: None,
            devices: None,
            update: None,
            processes: Vec::new(),
        }
    }

    fn devices_to_wait_for(&mut self, check: DeviceCheck) -> Option<DeviceWatch> {
        if check == DeviceCheck::None || self.starting.has_no_devices {
            return None;
        }
        let devices = self.starting.devices.get_or_insert(DeviceWatch::new(self.gather)).clone();
        if check == DeviceCheck::AwaitRelease {
            return Some(devices);
        }
        // The ranks do not wait for this. If they are quicker, a restart only waits for less.
        let env = self.context.env.clone();
        let record = move || {
            devices.record_baseline(&env);
            TaskResult::Done
        };
        self.background.start(true, record).or_log("ask what the devices hold");
        None
    }

    pub(super) fn on_stage_started(&mut self, stage: StartedStage) {
        for (process, _) in stage.processes.iter().filter(|_| !os::native()) {
            self.tell_guardian(&ToGuardian::Group(process.pid));
        }
        self.workload.outbox.extend(self.temp_folder.take_warning().map(warning));
        if let Err(error) = self.workload.add_stage(stage, &mut self.background) {
            self.send(FromAgent::Error(error));
        }
        if self.lease.is_frozen() {
            self.freeze_processes();
        }
    }

    /// Whether a stop has to wait. A start that makes progress is finished first, so that its
    /// processes are stopped like any others. One that does not is cancelled.
    pub(super) fn is_stop_delayed_by_start(&mut self, now: Instant) -> bool {
        let Some(step) = self.workload.starter.step().filter(|_| self.stop.is_some()) else {
            return false;
        };
        if now < step.began + STOP_DELAY && !matches!(self.kill, Kill::Now) {
            return true;
        }
        self.cancel_start(now);
        false
    }

    pub(super) fn cancel_start(&mut self, now: Instant) {
        if let Some(stage) = self.workload.starter.cancel() {
            self.on_stage_started(stage);
            self.workload.reap(!self.background.have_children(), &mut self.buffer, now);
        }
    }

    /// When to call [`watch_start`](Self::watch_start).
    pub(super) fn start_deadline(&self, now: Instant) -> Option<Instant> {
        self.workload.starter.step().map(|_| now + WARNING_DELAY / 10)
    }

    /// A host that cannot start its processes is of no more use than one that does not answer.
    pub(super) fn watch_start(&mut self, now: Instant) {
        let Some(step) = self.workload.starter.step() else { return };
        if self.lease.is_frozen() {
            self.starting.last_suspended_at = Some(now);
        }
        let waited = now - step.began.max(self.starting.last_suspended_at.unwrap_or(step.began));
        let limit = self.settings.lease.host_timeout;
        if waited >= limit && !step.has_own_limit {
            self.cancel_start(now);
            let limit = humantime::format_duration(limit);
            self.send(FromAgent::Leaving(format!("gave up after waiting {limit} {}", step.what)));
        } else if waited >= if step.is_always_slow { SLOW_WARNING_DELAY } else { WARNING_DELAY }
            && self.starting.warned_of.replace(step.began) != Some(step.began)
        {
            self.send(warning(format!("waiting {}", step.what)));
        }
    }
}
