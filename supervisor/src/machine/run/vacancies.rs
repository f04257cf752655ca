//! Going on without a lost host, where all its replicas may fail alone, and finding another for them.
//!
//! The other host takes its place only once the [fence](crate::machine::fence) lets it, as a new
//! attempt would.

use std::collections::BTreeMap;
use std::time::Duration;

use launch_runner_core::role::OnFailure;

use super::Run;
use super::stages::{Stage, State};
use crate::machine::host::HostState;
use crate::machine::verdict::{Cause, HostFailure};
use crate::machine::{Time, World};
use crate::model::{Event, HostId, Outcome};
use crate::protocol::{StopReason, ToAgent};

/// How often the lost hosts are tried while a replica needs one.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Vacancies {
    /// By their places among the attempt's hosts.
    places: BTreeMap<usize, Vacancy>,
    retry_at: Time,
}

struct Vacancy {
    failure: HostFailure,
    /// The lost host's agent is no longer waited for.
    is_left: bool,
    /// When the whole attempt fails for lack of a host. `None` if no replica needs one here.
    deadline: Option<Time>,
}

impl Vacancies {
    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    /// Whether one of a stage's `hosts` is missing.
    pub fn affect(&self, hosts: &[(usize, u32)]) -> bool {
        hosts.iter().any(|(place, _)| self.places.contains_key(place))
    }

    /// Whether the attempt goes on without `host`, whose agent may still be stopping its processes.
    pub fn has_leaving(&self, host: HostId) -> bool {
        self.places.values().any(|it| it.failure.host == host && !it.is_left)
    }

    pub fn deadlines(&self, world: &World) -> [Option<Time>; 3] {
        let first = self.places.values().filter_map(|it| it.deadline).min();
        [first, first.map(|_| self.retry_at), first.map(|_| world.fenced_until())]
    }
}

impl Run {
    /// Gives `failure` back if the whole attempt has to stop for it.
    pub(super) fn go_on_without(
        &mut self,
        failure: HostFailure,
        world: &mut World,
    ) -> Option<HostFailure> {
        if self.vacancies.has_leaving(failure.host) {
            return None;
        }
        let is_possible = self.stages.has_roles()
            && self.goes_on()
            && self.not_spawned.is_empty()
            && !world.rules.is_all_or_none()
            && !matches!(failure.cause, Cause::Head | Cause::LauncherExited);
        let is_its_place = |(place, host): (usize, &HostId)| {
            (*host == failure.host && !self.vacancies.places.contains_key(&place)).then_some(place)
        };
        let Some(place) =
            self.hosts.iter().enumerate().filter(|_| is_possible).find_map(is_its_place)
        else {
            return Some(failure);
        };
        let is_hit = |stage: &Stage| {
            stage.state != State::Done && stage.hosts.iter().any(|it| it.0 == place)
        };
        let hit: Vec<_> = self.stages.all.iter().filter(|(_, stage)| is_hit(stage)).collect();
        let can_fail_alone = |stage: &Stage| match self.stages.plan_of(stage) {
            Some(plan) if stage.state != State::Waiting => match plan.on_failure {
                OnFailure::Replica => !plan.is_addressed,
                other => other == OnFailure::Ignore,
            },
            _ => false,
        };
        let needs_host = hit.iter().any(|(_, it)| self.stages.on_failure(it) == OnFailure::Replica);
        // Hosts that are missing at the same time are likely to have been lost for one reason.
        let is_counted = self.vacancies.places.values().any(|it| it.deadline.is_some());
        if !hit.iter().all(|(_, stage)| can_fail_alone(stage))
            || needs_host && !is_counted && !world.claim_restart()
        {
            return Some(failure);
        }

        let (hit, error) =
            (Vec::from_iter(hit.into_iter().map(|it| *it.0)), failure.located(&world.pool));
        if hit.is_empty() {
            world.publish(Event::HostLost(error.clone()));
        }
        // An agent that has only been signalled still has its processes.
        let agents = world.pool[failure.host].agents.clone();
        world.send(&agents, &ToAgent::Stop { stage: 0, reason: StopReason::Failure });
        for number in hit {
            let Some(stage) = self.stages.all.get_mut(&number) else { continue };
            let has_succeeded = stage.state == State::Stopping && stage.not_succeeded.is_empty();
            match stage.state {
                State::Restarting(_) => world.publish(Event::HostLost(error.clone())),
                _ if has_succeeded => {}
                _ => stage.recovery.loss = Some(error.clone()),
            }
            if matches!(stage.state, State::Running | State::Failing(_)) {
                self.stop_replica(number, StopReason::Failure, world);
            }
        }
        (world.fence.clearing_began, self.vacancies.retry_at) = (world.now, world.now);
        let deadline = needs_host.then_some(world.now + world.rules.start_timeout);
        self.vacancies.places.insert(place, Vacancy { failure, is_left: false, deadline });
        None
    }

    pub(super) fn advance_vacancies(&mut self, world: &mut World) {
        for vacancy in self.vacancies.places.values_mut().filter(|it| !it.is_left) {
            let (host, agents) =
                (vacancy.failure.host, world.pool[vacancy.failure.host].agents.clone());
            vacancy.is_left = !agents.iter().any(|agent| self.busy.contains(agent));
            if vacancy.is_left {
                self.host_set.remove(&host);
                self.agents.retain(|agent| !agents.contains(agent));
                if !matches!(world.pool[host].state, HostState::Ready | HostState::Starting) {
                    world.release(host);
                }
            }
        }
        let wanted =
            self.vacancies.places.iter().filter(|(_, it)| it.is_left && it.deadline.is_some());
        let wanted: Vec<_> = wanted.map(|(place, _)| *place).collect();
        if wanted.is_empty() || !self.goes_on() {
            return;
        }
        if world.now >= self.vacancies.retry_at && world.rules.can_launch_some() {
            self.vacancies.retry_at = world.now + RETRY_INTERVAL;
            world.retry_hosts(|_, host| !self.has(host));
        }
        for place in wanted {
            self.try_to_fill(place, world);
        }
    }

    fn try_to_fill(&mut self, place: usize, world: &mut World) {
        let Some(roster) = self.roster.as_mut() else { return };
        let (vacancy, slots) = (&self.vacancies.places[&place], roster.members[place].slots);
        // With as many slots, every replica keeps its place.
        let mut ready = world.pool.in_state(&[HostState::Ready]).into_iter();
        let found = ready.find(|it| !self.host_set.contains(it) && world.pool[*it].slots == slots);
        let is_overdue = vacancy.deadline.is_some_and(|at| world.now >= at);
        if found.is_none() && is_overdue || !world.fence.survivors.is_empty() {
            let vacancy = self.vacancies.places.remove(&place);
            self.evidence.lost_hosts.extend(vacancy.map(|it| it.failure));
            return self.stop(Outcome::HostLost, 125, world);
        }
        let Some(host) = found.filter(|_| world.now >= world.fenced_until()) else { return };
        self.vacancies.places.remove(&place);
        roster.members[place] = world.pool.member(host);
        // A host that was lost elsewhere in the attempt must not be listed twice.
        if let Some(old) = self.hosts.iter().position(|it| *it == host) {
            self.hosts[old] = self.hosts[place];
        }
        self.hosts[place] = host;
        self.host_set.insert(host);
        self.agents.extend(&world.pool[host].agents);
        let attempt = &mut self.evidence.attempt;
        attempt.unconfirmed.extend(world.fence.pass());
        let (name, lost) = (world.pool[host].name().to_owned(), &mut attempt.hosts[place]);
        let lost = std::mem::replace(lost, name.clone());
        world.publish(Event::Notice(match lost == name {
            true => format!("{name} is back"),
            false => format!("{name} takes the place of {lost}"),
        }));
    }
}
