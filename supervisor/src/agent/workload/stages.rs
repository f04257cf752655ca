//! Starting an attempt's processes by stage, and telling the head how each stage does.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use launch_runner_core::Error;
use launch_runner_core::process::{Probe, ProcessSpec, Role};

use super::Workload;
use crate::agent::background::{BackgroundTasks, TaskResult};
use crate::agent::pipe::StepFinder;
use crate::agent::starter::StartedStage;
use crate::agent::stdin;
use crate::protocol::{FromAgent, compile_pattern};

/// The plan of the current attempt, and how far each of its stages has come.
#[derive(Default)]
pub struct Stages {
    /// Each stage's processes, each with its place in the plan. `None` between attempts.
    plan: Option<BTreeMap<u32, Vec<(u32, ProcessSpec)>>>,
    /// The stages that wait for the starter, which starts one at a time.
    queue: VecDeque<u32>,
    /// The stage that the starter was last given.
    starting: u32,
    /// For each stage that has started, its workers and services that have not succeeded.
    unfinished: BTreeMap<u32, usize>,
    /// The stages that have started, and have not been reported as healthy.
    unreported: Vec<u32>,
}

impl Stages {
    pub fn has_plan(&self) -> bool {
        self.plan.is_some()
    }

    pub fn set_plan(&mut self, processes: Vec<ProcessSpec>) {
        let plan = self.plan.insert(BTreeMap::new());
        for (index, spec) in (0..).zip(processes) {
            plan.entry(spec.stage).or_default().push((index, spec));
        }
    }

    pub fn queue(&mut self, stage: u32) {
        self.queue.extend(self.has_plan().then_some(stage));
    }
}

impl Workload {
    /// The processes of the next stage to start, if one is due and the starter is free.
    pub fn take_due(&mut self) -> Option<Vec<(u32, ProcessSpec, stdin::Source)>> {
        if self.starter.step().is_some() {
            return None;
        }
        let stages = &mut self.stages;
        stages.starting = stages.queue.pop_front()?;
        let processes = stages.plan.as_ref()?.get(&stages.starting).into_iter().flatten().cloned();
        let with_stdin = |(index, spec)| (index, spec, stdin::Source::of(index, &self.stdin));
        Some(processes.map(with_stdin).collect())
    }

    /// Whether the starter is at work on `stage`.
    pub fn is_starting(&self, stage: u32) -> bool {
        self.stages.starting == stage && self.starter.step().is_some()
    }

    /// Takes over the processes that the starter has started.
    pub fn add_stage(
        &mut self,
        started: StartedStage,
        background: &mut BackgroundTasks,
    ) -> Result<(), Error> {
        let (stage, mut checkers) = (self.stages.starting, Vec::new());
        let unfinished = started.processes.iter().filter(|(it, _)| it.role != Role::Helper).count();
        for (mut process, checker) in started.processes {
            let awaited_line = match checker.as_ref().map(|it| &it.check.probe) {
                Some(Probe::Log(pattern)) => compile_pattern(pattern).ok(),
                _ => None,
            };
            for pipe in &mut process.pipes {
                let pattern = self.pattern.clone().filter(|_| process.name.rank.is_some());
                pipe.steps = pattern.map(StepFinder::new);
                pipe.awaited_line = awaited_line.clone().map(StepFinder::new);
            }
            checkers.extend(checker.map(|checker| (process.pid, checker)));
            self.processes.push(process);
        }
        let Some(()) = started.result.transpose()? else { return Ok(()) };
        for (pid, checker) in checkers {
            let has_children = checker.starts_processes();
            background.start(has_children, move || TaskResult::Health(pid, checker.wait()))?;
        }
        self.stages.unfinished.insert(stage, unfinished);
        self.outbox.extend((unfinished == 0).then_some(FromAgent::Succeeded(stage)));
        self.outbox.push(FromAgent::Spawned);
        self.ask_for_stdin();
        self.stages.unreported.push(stage);
        self.report_healthy_stages();
        Ok(())
    }

    pub fn on_health_result(&mut self, pid: i32, result: Result<(), String>, now: Instant) {
        let mut checked = self.processes.iter_mut().filter(|it| it.pending_health_check.is_some());
        let Some(process) = checked.find(|it| it.pid == pid && it.is_running) else { return };
        match result {
            Ok(()) => process.pending_health_check = None,
            Err(details) => {
                let state = if process.name.replica.is_some() { "ready" } else { "healthy" };
                let mut ended = process.failure(now, Some(format!("was not {state} {details}")));
                ended.exit.code = 124;
                self.outbox.push(FromAgent::Exited(Box::new(ended)));
            }
        }
        self.report_healthy_stages();
    }

    /// Passes the health check of the process at `at`, if it has written the line that that awaits.
    pub(super) fn look_for_awaited_line(&mut self, at: usize) {
        let process = &mut self.processes[at];
        let finders = process.pipes.iter().filter_map(|pipe| pipe.awaited_line.as_ref());
        if finders.into_iter().any(|finder| finder.last.is_some()) {
            process.pipes.iter_mut().for_each(|pipe| pipe.awaited_line = None);
            process.pending_health_check = None;
            self.report_healthy_stages();
        }
    }

    /// Counts the exit with code 0 of the worker at `at`.
    pub(super) fn note_success(&mut self, at: usize) {
        self.processes[at].pending_health_check = None;
        self.report_healthy_stages();
        let stage = self.processes[at].stage;
        if let Some(unfinished) = self.stages.unfinished.get_mut(&stage) {
            *unfinished -= 1;
            self.outbox.extend((*unfinished == 0).then_some(FromAgent::Succeeded(stage)));
        }
    }

    fn report_healthy_stages(&mut self) {
        let is_healthy = |stage: &mut u32| {
            let mut own = self.processes.iter().filter(|process| process.stage == *stage);
            own.all(|process| process.pending_health_check.is_none())
        };
        for stage in self.stages.unreported.extract_if(.., is_healthy) {
            let mut planned = self.stages.plan.iter().flat_map(|plan| plan.range(stage..));
            let next_stage = planned.find(|(next, _)| **next > stage).map(|(next, _)| *next);
            self.outbox.push(FromAgent::Healthy { stage, next_stage });
        }
    }

    /// Neither starts nor checks the stages that `is_stopping` any more.
    pub fn abandon_stages(&mut self, is_stopping: impl Fn(u32) -> bool) {
        self.stages.queue.retain(|stage| !is_stopping(*stage));
        self.stages.unreported.retain(|stage| !is_stopping(*stage));
        for process in self.processes.iter_mut().filter(|process| is_stopping(process.stage)) {
            process.pending_health_check = None;
        }
    }
}
