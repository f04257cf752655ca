//! The stages of an attempt: when each starts, and when the attempt has succeeded.
//!
//! In a job of roles each replica is a stage, and the planner says what it waits for. Any other job
//! is one role, unless its agents report further stages. Each of those then waits for the one before.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use launch_runner_core::role::{OnFailure, Replica, RolePlan};

use super::replicas::Recovery;
use super::{Pending, Run, remove_last};
use crate::machine::blame::Blame;
use crate::machine::{Time, World};
use crate::model::{AgentId, Event, Exit, Outcome, ReplicaRanks};
use crate::protocol::{StopReason, ToAgent};

/// When the user is first told of processes that are not healthy yet, and how often after that.
const FIRST_HEALTH_NOTICE: Duration = Duration::from_secs(2);
const HEALTH_NOTICE_INTERVAL: Duration = Duration::from_secs(10);
const UNREADY_REPLICAS_SHOWN: usize = 5;

#[derive(Default)]
pub struct Stages {
    pub roles: Vec<RoleState>,
    pub all: BTreeMap<u32, Stage>,
    /// The stages that are running, and are not healthy yet.
    unready: BTreeSet<u32>,
    /// How many stages have yet to succeed.
    unfinished: usize,
    /// The lowest stage that agents have reported, and that has not been started.
    next_reported: Option<u32>,
    /// The stages at which the steps of a stop begin. The highest comes first.
    stop_steps: BTreeSet<u32>,
    notice_at: Time,
    has_been_ready: bool,
}

pub struct RoleState {
    pub plan: RolePlan,
    stages: Range<u32>,
    /// The first stage of the roles that wait for a chain of as many roles as it does.
    stop_step: u32,
    /// How many of its replicas have yet to let the roles start that wait for it.
    awaited: usize,
    has_started: bool,
}

#[derive(Default)]
pub struct Stage {
    /// `None` in a job that has no roles.
    pub role: Option<usize>,
    pub replica: Replica,
    /// Its hosts, as places among the attempt's, each with its number of ranks there.
    pub hosts: Vec<(usize, u32)>,
    pub ranks: Range<u32>,
    pub state: State,
    pub not_healthy: Pending,
    pub not_succeeded: Pending,
    /// The roles that wait for it no longer do.
    has_released_others: bool,
    /// The exits of a replica's processes since it last started.
    pub blame: Blame,
    pub recovery: Recovery,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    /// It waits for other roles.
    #[default]
    Waiting,
    Running,
    /// It has failed, and is stopped at this time unless the cause shows sooner.
    Failing(Time),
    /// It is being stopped alone.
    Stopping,
    /// It starts again at this time, or once it has all its hosts after that.
    Restarting(Time),
    Done,
}

impl Stages {
    /// With no `roles`, there is one stage on all `hosts`.
    pub fn new(roles: Vec<RolePlan>, hosts: usize) -> Self {
        let mut this = Self::default();
        if roles.is_empty() {
            this.add_reported(0, hosts);
        }
        let (mut depths, mut first_rank) = (Vec::<usize>::new(), 0);
        for (index, mut plan) in roles.into_iter().enumerate() {
            plan.after.retain(|earlier| *earlier < index);
            let (first, count) = (this.all.len() as u32, plan.replicas.len());
            for (number, replica) in (0..).zip(std::mem::take(&mut plan.replicas)) {
                let ranks: u32 = replica.hosts.iter().map(|(_, ranks)| ranks).sum();
                let stage = Stage {
                    role: Some(index),
                    replica: Replica::new(&plan.name, (count > 1).then_some(number)),
                    hosts: replica.hosts,
                    ranks: first_rank..first_rank + ranks,
                    ..Stage::default()
                };
                first_rank += ranks;
                this.all.insert(first + number, stage);
            }
            this.unfinished += if plan.is_service { 0 } else { count };
            let depth = plan.after.iter().map(|&earlier| depths[earlier] + 1).max().unwrap_or(0);
            let alike = this.roles.last().filter(|_| depths.last() == Some(&depth));
            let stop_step = alike.map_or(first, |last| last.stop_step);
            depths.push(depth);
            let stages = first..first + count as u32;
            this.roles.push(RoleState {
                plan,
                stages,
                stop_step,
                awaited: count,
                has_started: false,
            });
        }
        this
    }

    fn add_reported(&mut self, number: u32, hosts: usize) {
        let hosts = (0..hosts).map(|place| (place, 0)).collect();
        self.all.insert(number, Stage { hosts, ..Stage::default() });
        self.unfinished += 1;
    }

    pub fn has_roles(&self) -> bool {
        !self.roles.is_empty()
    }

    /// Which ranks each replica has, in order.
    pub fn replica_ranks(&self) -> Vec<ReplicaRanks> {
        let of = |Stage { replica, ranks, .. }: &Stage| ReplicaRanks {
            replica: replica.clone(),
            first_rank: ranks.start,
            ranks: ranks.end - ranks.start,
        };
        self.all.values().filter(|stage| stage.role.is_some()).map(of).collect()
    }

    /// The stage of a replica's process.
    pub fn of(&self, exit: &Exit) -> Option<u32> {
        let replica = exit.replica.as_ref()?;
        let role = self.roles.iter().find(|role| role.plan.name == replica.role)?;
        role.stages.clone().nth(replica.number.unwrap_or(0) as usize)
    }

    pub fn plan_of(&self, stage: &Stage) -> Option<&RolePlan> {
        Some(&self.roles.get(stage.role?)?.plan)
    }

    /// The names of the roles that keep `stage` from starting.
    pub fn awaited_by(&self, stage: &Stage) -> Vec<String> {
        let earlier = self.plan_of(stage).into_iter().flat_map(|plan| &plan.after);
        let awaited = earlier.map(|&index| &self.roles[index]).filter(|role| role.awaited > 0);
        awaited.map(|role| role.plan.name.clone()).collect()
    }

    pub fn is_service(&self, stage: &Stage) -> bool {
        self.plan_of(stage).is_some_and(|plan| plan.is_service)
    }

    pub fn on_failure(&self, stage: &Stage) -> OnFailure {
        self.plan_of(stage).map_or(OnFailure::Job, |plan| plan.on_failure)
    }

    /// The lowest stage of the next step of a stop, which ends the stages from there up.
    pub fn next_stop_step(&mut self) -> u32 {
        self.stop_steps.pop_last().unwrap_or(0)
    }

    /// Notes that a stage no longer runs, so that nothing waits for it to become healthy.
    pub fn leave_running(&mut self, number: u32, state: State) {
        self.unready.remove(&number);
        self.all.entry(number).and_modify(|stage| stage.state = state);
    }
}

impl Run {
    /// The agents of a stage that may have processes.
    pub(super) fn agents_of(&self, stage: &Stage, world: &World) -> Pending {
        let hosts = stage.hosts.iter().filter_map(|&(place, _)| self.hosts.get(place));
        let agents = hosts.flat_map(|&host| &world.pool[host].agents).copied();
        agents.filter(|agent| self.busy.contains(agent)).collect()
    }

    /// Whether anything may still be started in this attempt.
    pub(super) fn goes_on(&self) -> bool {
        !self.is_stopping() && self.delayed_stop.is_none() && self.saving_for.is_none()
    }

    /// Called once the agents have been sent their plans, with which they start stage 0.
    pub(super) fn start_first_stages(&mut self, world: &mut World) {
        self.await_stage(0, world);
        self.start_due_roles(world);
    }

    fn start_due_roles(&mut self, world: &mut World) {
        for index in 0..self.stages.roles.len() {
            let roles = &self.stages.roles;
            let is_due = roles[index].plan.after.iter().all(|&other| roles[other].awaited == 0);
            if !is_due || roles[index].has_started || !self.goes_on() {
                continue;
            }
            self.stages.roles[index].has_started = true;
            for number in self.stages.roles[index].stages.clone().filter(|number| *number > 0) {
                self.start_stage(number, world);
            }
        }
    }

    pub(super) fn start_stage(&mut self, number: u32, world: &mut World) {
        let agents = self.await_stage(number, world);
        world.send(&Vec::from_iter(agents), &ToAgent::StartStage(number));
    }

    /// Notes that a stage is starting, and gives its agents.
    fn await_stage(&mut self, number: u32, world: &World) -> Pending {
        let Some(stage) = self.stages.all.get(&number) else { return Pending::new() };
        let agents = self.agents_of(stage, world);
        let stages = &mut self.stages;
        stages.stop_steps.insert(stage_role(stages, number).map_or(number, |role| role.stop_step));
        if stages.unready.is_empty() {
            stages.notice_at = world.now + FIRST_HEALTH_NOTICE;
        }
        stages.unready.insert(number);
        stages.all.entry(number).and_modify(|stage| {
            (stage.not_healthy, stage.not_succeeded) = (agents.clone(), agents.clone());
            stage.state = State::Running;
            stage.recovery.started_at = world.now;
        });
        agents
    }

    fn running_stage(&mut self, number: u32) -> Option<&mut Stage> {
        let is_stopping = self.is_stopping();
        self.stages.all.get_mut(&number).filter(|it| it.state == State::Running && !is_stopping)
    }

    /// `next` is the agent's next stage.
    pub(super) fn on_healthy(
        &mut self,
        agent: AgentId,
        number: u32,
        next: Option<u32>,
        world: &mut World,
    ) {
        let Some(stage) = self.running_stage(number) else { return };
        let is_last = remove_last(&mut stage.not_healthy, agent);
        if stage.role.is_none() {
            let next = next.filter(|next| *next > number);
            self.stages.next_reported = self.stages.next_reported.into_iter().chain(next).min();
        }
        if !is_last {
            return;
        }
        self.stages.unready.remove(&number);
        if let Some(next) = self.stages.next_reported.take() {
            self.stages.add_reported(next, self.hosts.len());
            self.start_stage(next, world);
        } else if stage_role(&self.stages, number).is_some_and(|role| role.plan.is_service) {
            world.publish(Event::Detail(format!("{} is ready", self.stages.all[&number].replica)));
            self.release_waiting_roles(number, world);
        }
        let has_started_all = self.stages.roles.iter().all(|role| role.has_started);
        if has_started_all && self.stages.unready.is_empty() && !self.stages.has_been_ready {
            self.stages.has_been_ready = true;
            world.publish(Event::Ready(None));
        }
        self.finish_if_succeeded(number, world);
    }

    pub(super) fn on_succeeded(&mut self, agent: AgentId, number: u32, world: &mut World) {
        if self.running_stage(number).is_some_and(|it| remove_last(&mut it.not_succeeded, agent)) {
            self.finish_if_succeeded(number, world);
        }
    }

    fn finish_if_succeeded(&mut self, number: u32, world: &mut World) {
        let Some(stage) = self.running_stage(number) else { return };
        if !stage.not_healthy.is_empty() || !stage.not_succeeded.is_empty() {
            return;
        }
        // The roles that come next may need what its helpers and leftovers hold, such as devices.
        if stage.role.is_some() && self.stages.unfinished > 1 {
            self.stop_replica(number, StopReason::Success, world);
        } else {
            self.finish_stage(number, world);
        }
    }

    /// Notes that a stage has succeeded, or that its failure is ignored.
    pub(super) fn finish_stage(&mut self, number: u32, world: &mut World) {
        self.stages.leave_running(number, State::Done);
        let is_service = stage_role(&self.stages, number).is_some_and(|it| it.plan.is_service);
        self.stages.unfinished -= usize::from(!is_service);
        if !is_service && self.stages.unfinished == 0 && self.delayed_stop.is_none() {
            self.stop(Outcome::Succeeded, 0, world);
        }
        self.release_waiting_roles(number, world);
    }

    fn release_waiting_roles(&mut self, number: u32, world: &mut World) {
        let Some(stage) = self.stages.all.get_mut(&number) else { return };
        let is_first_time = !std::mem::replace(&mut stage.has_released_others, true);
        if let Some(role) = stage.role.filter(|_| is_first_time) {
            self.stages.roles[role].awaited -= 1;
            self.start_due_roles(world);
        }
    }

    pub(super) fn delay_health_notice(&mut self, world: &World) {
        self.stages.notice_at = world.now + FIRST_HEALTH_NOTICE;
    }

    pub(super) fn health_notice_deadline(&self) -> Option<Time> {
        let is_waiting = self.not_spawned.is_empty() && !self.stages.unready.is_empty();
        (is_waiting && !self.is_stopping()).then_some(self.stages.notice_at)
    }

    pub(super) fn tell_of_unhealthy_stages(&mut self, world: &mut World) {
        if self.health_notice_deadline().is_none_or(|at| world.now < at) {
            return;
        }
        self.stages.notice_at = world.now + HEALTH_NOTICE_INTERVAL;
        let describe = |stage: &Stage| {
            let hosts = world.pool.names_of_agents(&stage.not_healthy);
            if stage.role.is_some() { format!("{} on {hosts}", stage.replica) } else { hosts }
        };
        let unready = self.stages.unready.iter().filter_map(|number| self.stages.all.get(number));
        let mut names: Vec<_> = unready.take(UNREADY_REPLICAS_SHOWN).map(describe).collect();
        let more = self.stages.unready.len() - names.len();
        names.extend((more > 0).then(|| format!("{more} more")));
        world.publish(Event::Warming(names.join(", ")));
    }
}

fn stage_role(stages: &Stages, number: u32) -> Option<&RoleState> {
    stages.roles.get(stages.all.get(&number)?.role?)
}
