//! Stopping one replica while the others run, and starting it again.
//!
//! A replica starts again only once each of its hosts has confirmed that its old processes are
//! gone, or has been [replaced](super::vacancies).

use std::collections::BTreeMap;

use launch_runner_core::Error;
use launch_runner_core::role::OnFailure;

use super::stages::State;
use super::{Pending, Run, WAIT_FOR_CAUSE};
use crate::machine::gathering::NOTICEABLE_WAIT;
use crate::machine::recovery::Backoff;
use crate::machine::{Command, Time, World};
use crate::model::{AgentId, Event, Exit, HostId, Outcome, ReplicaFailure, text};
use crate::protocol::{ProcessExit, StopReason, StopResult, ToAgent};

/// An attempt's report keeps only the last so many failures of its replicas.
const FAILURES_KEPT: usize = 100;

/// What is known about the failures of one replica.
#[derive(Default)]
pub struct Recovery {
    pub started_at: Time,
    /// The agents that have yet to confirm its stop.
    pub pending: Pending,
    /// The loss of a host, if that is why it is stopped. The restart has been counted then.
    pub loss: Option<Error>,
    /// Its last failure that the attempt has outlived: when it was, and the process at fault.
    pub last_failure: Option<(Time, HostId, Exit)>,
    has_survivors: bool,
    pub restarts: u32,
    backoff: Backoff,
}

impl Run {
    /// Takes the exit of a process of the replica at stage `number`, and says whether it is a
    /// failure of the whole attempt.
    pub(super) fn on_replica_exit(
        &mut self,
        number: u32,
        host: HostId,
        process: ProcessExit,
        world: &World,
    ) -> bool {
        let can_restart = self.goes_on() && world.has_restarts_left();
        let Some(stage) = self.stages.all.get(&number) else { return false };
        let is_running = stage.state == State::Running;
        let is_alone = match self.stages.on_failure(stage) {
            _ if self.suspects.contains(&number) => false,
            OnFailure::Ignore => true,
            OnFailure::Replica => can_restart || !is_running,
            _ => stage.state == State::Stopping,
        };
        if is_alone && is_running && process.is_failure && !process.was_stopped {
            let stop_at = world.now + WAIT_FOR_CAUSE.min(world.rules.grace);
            self.stages.leave_running(number, State::Failing(stop_at));
            self.recovering.insert(number);
        }
        let Some(stage) = self.stages.all.get_mut(&number) else { return false };
        stage.blame.add(world.now, host, process);
        if !is_alone && stage.blame.culprit().is_some() {
            self.suspects.insert(number);
        }
        !is_alone
    }

    pub(super) fn stop_replica(&mut self, number: u32, reason: StopReason, world: &mut World) {
        let Some(stage) = self.stages.all.get(&number) else { return };
        let agents = self.agents_of(stage, world);
        let message = ToAgent::StopReplica { stage: number, reason };
        world.send(&Vec::from_iter(agents.iter().copied()), &message);
        self.stages.all.entry(number).and_modify(|stage| stage.recovery.pending = agents);
        self.stages.leave_running(number, State::Stopping);
        self.recovering.insert(number);
    }

    pub(super) fn on_replica_stopped(
        &mut self,
        agent: AgentId,
        number: u32,
        result: StopResult,
        world: &mut World,
    ) {
        let Some(stage) = self.stages.all.get_mut(&number) else { return };
        if stage.recovery.pending.remove(&agent) {
            stage.recovery.has_survivors |= !result.survivors.is_empty();
            // The attempt's list of killed ranks is about its own end.
            let result = StopResult { killed_ranks: Vec::new(), ..result };
            self.note_stop_result(agent, result, true, world);
        }
    }

    pub(super) fn replica_deadlines(&self) -> impl Iterator<Item = Option<Time>> {
        let stages = self.recovering.iter().filter_map(|number| self.stages.all.get(number));
        stages.map(|stage| match stage.state {
            State::Failing(at) | State::Restarting(at) => Some(at),
            _ => None,
        })
    }

    pub(super) fn advance_replicas(&mut self, world: &mut World) {
        for number in Vec::from_iter(self.recovering.iter().copied()) {
            while self.goes_on() && self.advance_replica(number, world) {}
        }
    }

    /// Says whether the replica's state has changed.
    fn advance_replica(&mut self, number: u32, world: &mut World) -> bool {
        let Some(stage) = self.stages.all.get_mut(&number) else { return false };
        stage.recovery.pending.retain(|agent| self.busy.contains(agent));
        match stage.state {
            State::Failing(at) if world.now >= at || stage.blame.is_certain() => {
                self.stop_replica(number, StopReason::Failure, world);
            }
            State::Stopping if stage.recovery.pending.is_empty() => self.after_stop(number, world),
            State::Restarting(at) if world.now >= at && !self.vacancies.affect(&stage.hosts) => {
                self.restart_replica(number, world);
            }
            State::Running | State::Done => {
                self.recovering.remove(&number);
                return false;
            }
            _ => return false,
        }
        true
    }

    /// Decides what becomes of a replica whose processes have ended.
    fn after_stop(&mut self, number: u32, world: &mut World) {
        let on_failure = self.stages.on_failure(&self.stages.all[&number]);
        let Some(stage) = self.stages.all.get_mut(&number) else { return };
        let (loss, culprit) = (stage.recovery.loss.take(), stage.blame.cause());
        if stage.recovery.has_survivors && culprit.is_none() {
            let message = format!("a process of {} could not be killed", stage.replica);
            return self.fail(Error::cluster(message), world);
        }
        if loss.is_none() && culprit.is_none() {
            return self.finish_stage(number, world);
        }
        let restarts = on_failure == OnFailure::Replica;
        let code = stage.blame.culprit().map(|(_, exit)| exit.code);
        let is_final = code.is_some_and(|code| world.rules.no_restart_on.contains(&code));
        if stage.recovery.has_survivors
            || restarts && loss.is_none() && (is_final || !world.claim_restart())
        {
            self.suspects.insert(number);
            return self.stop(Outcome::Failed, 1, world);
        }
        // The other ranks of a replica fail when it loses a host.
        let culprit = culprit.filter(|_| loss.is_none() || stage.blame.is_certain());
        stage.recovery.last_failure = culprit.clone().map(|(host, exit)| (world.now, host, exit));
        stage.blame = Default::default();
        let failure = ReplicaFailure {
            replica: stage.replica.clone(),
            culprit: culprit.map(|(_, exit)| exit),
            error: loss,
            restarts,
            time_ms: world.wall_clock_ms,
        };
        let lifetime = world.now - stage.recovery.started_at;
        let wait = stage.recovery.backoff.next(lifetime, world.rules.restart_backoff);
        world.publish(Event::ReplicaFailed(Box::new(failure.clone())));
        if restarts && wait >= NOTICEABLE_WAIT {
            let (replica, wait) = (&stage.replica, text::seconds(wait));
            world.publish(Event::Notice(format!("{replica} keeps failing, so it waits {wait}")));
        }
        let failures = &mut self.evidence.attempt.replica_failures;
        failures.drain(..(failures.len() + 1).saturating_sub(FAILURES_KEPT));
        failures.push(failure);
        match restarts {
            true => stage.state = State::Restarting(world.now + wait),
            false => self.finish_stage(number, world),
        }
    }

    /// Its hosts are planned again, since one of them may be new.
    fn restart_replica(&mut self, number: u32, world: &mut World) {
        let Some((stage, roster)) = self.stages.all.get_mut(&number).zip(self.roster.as_ref())
        else {
            return;
        };
        stage.recovery.restarts += 1;
        let mut roster = roster.clone();
        roster.replica_restarts = BTreeMap::from([(number, stage.recovery.restarts)]);
        let hosts =
            stage.hosts.iter().filter_map(|&(place, _)| Some((place, *self.hosts.get(place)?)));
        let hosts: Vec<_> = hosts.collect();
        self.busy.extend(hosts.iter().flat_map(|&(_, host)| &world.pool[host].agents));
        self.progress.ranks.forget_exits(stage.ranks.clone());
        self.sampling.forget(number);
        world.commands.push_back(Command::Start { roster, hosts });
        self.start_stage(number, world);
    }
}
