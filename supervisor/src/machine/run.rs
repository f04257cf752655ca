//! One attempt, from the check of its hosts' addresses until its last process has ended.

mod lateness;
mod lineup;
mod progress;
mod replicas;
mod sampling;
mod saving;
mod spares;
mod stacks;
mod stages;
mod stopping;
mod suspects;
mod vacancies;

use std::collections::BTreeSet;
use std::time::Duration;

use launch_runner_core::Error;
use launch_runner_core::roster::Roster;

use self::progress::Progress;
use self::sampling::Sampling;
use self::stacks::StackRequest;
use self::stages::Stages;
use self::stopping::Stopping;
use self::vacancies::Vacancies;
use super::host::LauncherState;
use super::verdict::{Cause, Evidence, HostFailure, Verdict};
use super::{Command, Supply, Time, World, choice};
use crate::model::{AgentId, Attempt, Event, HostId, Outcome, Reason, Signal};
use crate::protocol::{FromAgent, ProcessExit, ToAgent};

/// How long the ranks are left running after a failure that looks like the effect of another, so
/// that its cause can show.
const WAIT_FOR_CAUSE: Duration = Duration::from_secs(3);
/// How much longer they are left if a rank has closed its connections, but has not exited yet.
const WAIT_FOR_LEAVER: Duration = Duration::from_secs(7);
/// How long they are left after an MPI launcher has ended an agent, as it does on an abort.
const WAIT_FOR_ABORT: Duration = Duration::from_secs(1);
/// How soon after a rank's abort a scheduler signals the other ranks, at the latest.
const ABORT_SIGNAL_DELAY: Duration = Duration::from_secs(2);
/// How often an elastic job looks whether it wants the hosts again that it has lost too often.
const GROWTH_CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// Agents whose answer the run is waiting for.
type Pending = BTreeSet<AgentId>;

pub struct Run {
    pub hosts: Vec<HostId>,
    pub agents: Vec<AgentId>,
    host_set: BTreeSet<HostId>,
    evidence: Evidence,
    /// The agents that are trying other hosts' addresses. `None` once the processes are planned.
    probing: Option<Pending>,
    /// The agents that may have processes.
    busy: Pending,
    not_spawned: Pending,
    stages: Stages,
    /// The replicas that have failed or succeeded, and are being stopped or started again alone.
    recovering: BTreeSet<u32>,
    /// The replicas whose failure is that of the attempt.
    suspects: BTreeSet<u32>,
    vacancies: Vacancies,
    /// In a job of roles, what the attempt was planned from. A replica restarts with the same ports.
    roster: Option<Box<Roster>>,
    progress: Progress,
    sampling: Sampling,
    last_disconnect_at: Time,
    /// When a rank was first found to be at fault.
    failed_at: Option<Time>,
    grow_at: Option<Time>,
    /// Until then the hosts that are ready beyond the attempt's are known to be unwanted.
    no_growth_until: Time,
    /// When to stop, and with what outcome, unless the cause of a failure shows before that.
    delayed_stop: Option<(Time, Outcome)>,
    /// The stop is put off until then, while a rank that has left its peers may still be exiting.
    leaver_deadline: Option<Time>,
    stack_request: Option<StackRequest>,
    stopping: Option<Stopping>,
    is_kill_left_to_scheduler: bool,
    /// Why the allocation is about to end, once the ranks may be saving their work for that.
    saving_for: Option<Reason>,
    /// The spares that have been told what to import.
    warm_spares: BTreeSet<HostId>,
}

impl Run {
    pub fn begin(number: u32, hosts: Vec<HostId>, world: &mut World) -> Self {
        let agents = world.pool.agents_of(&hosts);
        let mut run = Self {
            evidence: Evidence::new(number, &hosts, world),
            host_set: hosts.iter().copied().collect(),
            not_spawned: agents.iter().copied().collect(),
            hosts,
            agents,
            probing: None,
            busy: Pending::new(),
            stages: Stages::default(),
            recovering: BTreeSet::new(),
            suspects: BTreeSet::new(),
            vacancies: Vacancies::default(),
            roster: None,
            progress: Progress::new(world),
            sampling: Sampling::default(),
            last_disconnect_at: world.now,
            failed_at: None,
            grow_at: None,
            no_growth_until: Time::ZERO,
            delayed_stop: None,
            leaver_deadline: None,
            stack_request: None,
            stopping: None,
            is_kill_left_to_scheduler: false,
            saving_for: None,
            warm_spares: BTreeSet::new(),
        };
        run.probing = Some(run.send_probes(world));
        run
    }

    pub fn has(&self, host: HostId) -> bool {
        self.host_set.contains(&host)
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.is_some()
    }

    /// Has the hosts try one another's addresses, where the planner needs to know which work.
    fn send_probes(&self, world: &mut World) -> Pending {
        let mut probing = Pending::new();
        if self.hosts != world.probed_hosts {
            for (&host, targets) in self.hosts.iter().zip(world.planner.probes(&self.roster(world)))
            {
                if !targets.is_empty() {
                    let agent = world.pool[host].agents[0];
                    world.send(&[agent], &ToAgent::Probe(targets));
                    probing.insert(agent);
                }
            }
        }
        probing
    }

    fn roster(&self, world: &World) -> Roster {
        let mut roster = Roster::default();
        roster.job_id.clone_from(&world.rules.job_id);
        roster.attempt = self.evidence.attempt.number;
        roster.members = self.hosts.iter().map(|&host| world.pool.member(host)).collect();
        roster
    }

    fn start_if_probed(&mut self, world: &mut World) {
        let will_stop = self.is_stopping() || self.delayed_stop.is_some();
        if will_stop || self.probing.take_if(|probing| probing.is_empty()).is_none() {
            return;
        }
        world.probed_hosts.clone_from(&self.hosts);
        if world.rules.is_survey {
            return self.stop(Outcome::Finished, 0, world);
        }
        let roster = Box::new(self.roster(world));
        match world.planner.roles(&roster) {
            Ok(roles) => self.stages = Stages::new(roles, self.hosts.len()),
            Err(error) => return self.fail(error, world),
        }
        let attempt = &mut self.evidence.attempt;
        attempt.replicas = self.stages.replica_ranks();
        if let Some(last) = attempt.replicas.last() {
            attempt.ranks = last.first_rank + last.ranks;
            self.roster = Some(roster.clone());
        }
        self.busy = self.agents.iter().copied().collect();
        let hosts = self.hosts.iter().copied().enumerate().collect();
        world.commands.push_back(Command::Start { roster, hosts });
        self.start_first_stages(world);
    }

    pub fn on_message(&mut self, agent: AgentId, message: FromAgent, world: &mut World) {
        let host = world.pool.host_of(agent);
        match message {
            FromAgent::Probed(reached) => {
                if let Some(facts) = world.pool[host].facts_mut() {
                    facts.reached = reached;
                }
                if let Some(probing) = &mut self.probing {
                    probing.remove(&agent);
                }
            }
            FromAgent::Spawned if remove_last(&mut self.not_spawned, agent) => {
                self.begin_progress(world);
                self.delay_health_notice(world);
                let hosts = world.pool.names(self.hosts.iter().copied());
                let Attempt { number: attempt, ranks, .. } = self.evidence.attempt;
                world.publish(Event::Started { attempt, hosts, ranks });
            }
            FromAgent::Healthy { stage, next_stage } => {
                self.on_healthy(agent, stage, next_stage, world)
            }
            FromAgent::Exited(exit) => self.on_exit(host, *exit, world),
            FromAgent::Succeeded(stage) => self.on_succeeded(agent, stage, world),
            FromAgent::Writing => self.note_output(world.now),
            FromAgent::Measured(measurement) => self.on_measured(agent, measurement, world),
            FromAgent::Sampled(sample) => self.on_sampled(agent, sample, world),
            FromAgent::Stacks(stacks) => self.on_stacks(agent, stacks, world),
            FromAgent::Stopped { stage, result } => self.on_stopped(agent, stage, result, world),
            FromAgent::ReplicaStopped { stage, result } => {
                self.on_replica_stopped(agent, stage, result, world);
            }
            _ => {}
        }
    }

    fn on_exit(&mut self, host: HostId, mut process: ProcessExit, world: &mut World) {
        process.exit.host = world.pool[host].name().to_owned();
        // A scheduler kills the ranks of a launcher that was killed, so they are not to blame.
        if world.pool[host].launcher == LauncherState::Killed || self.saving_for.is_some() {
            process.was_stopped = true;
            process.traceback_age = None;
        }
        let is_failure = process.is_failure && !process.was_stopped;
        world.publish(Event::Exited(process.exit.clone()));
        let concerns_all = match self.stages.of(&process.exit) {
            Some(stage) => self.on_replica_exit(stage, host, process, world),
            None => {
                self.evidence.blame.add(world.now, host, process);
                true
            }
        };
        if self.saving_for.is_some() {
            self.stop_if_all_have_saved(world);
        } else if concerns_all && self.blame().is_certain() {
            self.failed_at.get_or_insert(world.now);
            self.stop(self.delayed_stop.map_or(Outcome::Failed, |(_, first)| first), 1, world);
        } else if concerns_all && is_failure {
            let longest = (WAIT_FOR_CAUSE + WAIT_FOR_LEAVER).min(world.rules.grace);
            self.leaver_deadline.get_or_insert(world.now + longest);
            self.stop_after(WAIT_FOR_CAUSE, Outcome::Failed, world);
        }
    }

    /// Whether `signal` is the scheduler's answer to a rank's `MPI_Abort`, and so no cancellation.
    /// Slurm 26.05 ends the step with SIGTERM then.
    pub fn is_effect_of_abort(&self, signal: Signal, world: &World) -> bool {
        let culprit = self.blame().culprit().map(|(_, exit)| exit.code);
        world.rules.supply == Supply::Mpi
            && self.failed_at.is_some_and(|at| world.now < at + ABORT_SIGNAL_DELAY)
            && culprit != Some(signal.exit_code())
    }

    fn stop_after(&mut self, delay: Duration, outcome: Outcome, world: &World) {
        self.delayed_stop.get_or_insert((world.now + delay.min(world.rules.grace), outcome));
    }

    /// Stops waiting for an agent, and says whether it may have had processes.
    pub fn forget(&mut self, agent: AgentId, now: Time) -> bool {
        if let Some(stopping) = &mut self.stopping {
            stopping.pending.remove(&agent);
        }
        if let Some(request) = &mut self.stack_request {
            request.pending.remove(&agent);
        }
        self.last_disconnect_at = now;
        self.busy.remove(&agent)
    }

    /// Whether the attempt lacks one of its hosts, or has done without one.
    pub fn has_vacancies(&self) -> bool {
        !self.vacancies.is_empty()
    }

    pub fn on_host_lost(&mut self, failure: HostFailure, world: &mut World) {
        let Some(failure) = self.go_on_without(failure, world) else { return };
        let may_be_abort =
            world.rules.supply == Supply::Mpi && !failure.cause.singles_out_the_host();
        self.evidence.first_loss_at.get_or_insert(world.now);
        self.evidence.lost_hosts.push(failure);
        match may_be_abort {
            true => self.stop_after(WAIT_FOR_ABORT, Outcome::HostLost, world),
            false => self.stop(Outcome::HostLost, 125, world),
        }
    }

    pub fn on_spare_lost(&mut self, failure: HostFailure, world: &World) {
        // Only a launcher's own word shows that it is about to end on the other hosts as well.
        if failure.cause == Cause::Unreachable {
            self.evidence.lost_spare = Some((world.now, failure));
        }
    }

    /// Notes a better reason for the loss of a host that is already out of use.
    pub fn add_evidence(&mut self, failure: HostFailure) {
        match self.evidence.lost_hosts.iter_mut().find(|lost| lost.host == failure.host) {
            Some(known) if known.cause.singles_out_the_host() => {}
            Some(known) => *known = failure,
            None if failure.cause == Cause::Unreachable => {
                self.evidence.lost_spare = Some((self.last_disconnect_at, failure));
            }
            None => {}
        }
    }

    pub fn fail(&mut self, error: Error, world: &mut World) {
        if !self.is_stopping() {
            let code = error.exit_code();
            self.evidence.attempt.error = Some(error);
            self.stop(Outcome::Error, code, world);
        }
    }

    pub fn deadline(&self, world: &World) -> Option<Time> {
        let deadlines = [
            self.progress_deadline(world),
            self.no_match_deadline(world),
            self.sampling_deadline(world),
            self.health_notice_deadline(),
            self.grow_at,
            self.delayed_stop.map(|(at, _)| at),
            self.leaver_deadline,
            self.stack_request.as_ref().map(|request| request.deadline),
        ];
        let of_replicas = self.replica_deadlines().chain(self.vacancies.deadlines(world));
        world.earliest(deadlines.into_iter().chain(self.stop_deadlines(world)).chain(of_replicas))
    }

    /// Does what is due. Once the attempt is over, gives the verdict on it.
    pub fn advance(&mut self, ending: Option<&Attempt>, world: &mut World) -> Option<Verdict> {
        let awaits_leaver = self.leaver_deadline.is_some_and(|at| world.now < at)
            && self.blame().may_await_leaver(self.ranks_in_blame());
        let is_due = |(at, _): &(Time, Outcome)| world.now >= *at && !awaits_leaver;
        if let Some((_, outcome)) = self.delayed_stop.filter(is_due) {
            self.stop_after_delay(outcome, world);
        }
        self.start_if_probed(world);
        self.advance_progress(world);
        self.advance_stack_request(world);
        self.advance_vacancies(world);
        self.advance_replicas(world);
        self.tell_of_unhealthy_stages(world);
        self.grow(world);
        self.warm_up_spares(world);
        self.advance_sampling(world);
        if !self.advance_stop(world) {
            return None;
        }
        self.gather_blame();
        let mut verdict = std::mem::take(&mut self.evidence).verdict(ending, world);
        self.end_progress(&mut verdict.attempt, world);
        Some(verdict)
    }

    /// Stops an elastic job's attempt when more hosts are ready than it uses.
    fn grow(&mut self, world: &mut World) {
        let (rules, ready) = (&world.rules, world.pool.ready);
        let can_grow = rules.is_elastic() && ready.min(rules.size.max_hosts) > self.hosts.len();
        if !can_grow || !self.goes_on() || world.now < self.no_growth_until {
            self.grow_at = None;
        } else if ready >= rules.size.max_hosts
            || world.now >= *self.grow_at.get_or_insert(world.now + rules.last_call)
        {
            if choice::choose(&self.hosts, world).len() > self.hosts.len() {
                self.stop(Outcome::Resized, 0, world);
            } else {
                self.no_growth_until = world.now + GROWTH_CHECK_INTERVAL;
            }
        }
    }
}

/// Removes `agent` from `pending`, and says whether it was the last one there.
fn remove_last(pending: &mut Pending, agent: AgentId) -> bool {
    pending.remove(&agent) && pending.is_empty()
}
