//! Sampling the ranks' collectives now and then, and telling the user of a slow rank.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::lateness::{Lateness, Placed, Straggler};
use super::{Pending, Run};
use crate::machine::{Time, World};
use crate::model::{AgentId, Event, HostId, ReplicaRanks, replicas};
use crate::protocol::{Sample, ToAgent};

const INTERVAL: Duration = Duration::from_secs(3);
/// A large job is sampled less often, which bounds the head's share of a core.
const INTERVAL_FOR_EACH_RANK: Duration = Duration::from_millis(2);
const LONGEST_REST: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Sampling {
    round: u32,
    /// When the last request was sent, or else when the ranks had started.
    sent_at: Option<Time>,
    /// The longest rest that an agent has asked for in this round.
    rest: Duration,
    pending: Pending,
    answers: Vec<Placed>,
    hosts: BTreeMap<u32, HostId>,
    /// By stage, since the process groups of two replicas may look alike.
    lateness: BTreeMap<u32, Lateness>,
    slow: Vec<u32>,
    warned_of: BTreeSet<u32>,
}

impl Run {
    fn is_sampled(&self, world: &World) -> bool {
        let has_peers = self.evidence.attempt.ranks > 1;
        world.rules.is_watched && has_peers && self.not_spawned.is_empty() && !self.is_stopping()
    }

    pub(super) fn sampling_deadline(&self, world: &World) -> Option<Time> {
        let interval = INTERVAL.max(INTERVAL_FOR_EACH_RANK * self.evidence.attempt.ranks);
        let sent_at = self.sampling.sent_at.filter(|_| self.is_sampled(world))?;
        Some(sent_at + interval.max(self.sampling.rest))
    }

    pub(super) fn advance_sampling(&mut self, world: &mut World) {
        if !self.is_sampled(world) {
            return self.sampling.mark(Vec::new(), world);
        }
        self.sampling.sent_at.get_or_insert(world.now);
        if self.sampling_deadline(world).is_some_and(|at| world.now >= at) {
            let sampling = &mut self.sampling;
            sampling.close_round(&self.evidence.attempt.replicas, world);
            sampling.round = sampling.round.wrapping_add(1);
            sampling.sent_at = Some(world.now);
            sampling.rest = Duration::ZERO;
            sampling.pending = self.busy.clone();
            world.send(&self.agents, &ToAgent::Sample(sampling.round));
        }
    }

    pub(super) fn on_sampled(&mut self, agent: AgentId, sample: Sample, world: &mut World) {
        let Some(sent_at) = self.sampling.sent_at.filter(|_| self.is_sampled(world)) else {
            return;
        };
        let sampling = &mut self.sampling;
        if sample.round != sampling.round || !sampling.pending.remove(&agent) {
            return;
        }
        sampling.rest = sampling.rest.max(sample.rest.min(LONGEST_REST));
        let delay_us = (world.now - sent_at).saturating_sub(sample.took).as_secs_f64() * 1e6;
        for timeline in sample.ranks {
            sampling.hosts.insert(timeline.rank, world.pool.host_of(agent));
            sampling.answers.push(Placed { timeline, delay_us });
        }
        if sampling.pending.is_empty() {
            sampling.close_round(&self.evidence.attempt.replicas, world);
        }
    }
}

impl Sampling {
    /// Forgets a replica that starts again, since it then numbers its collectives anew.
    pub fn forget(&mut self, stage: u32) {
        self.lateness.remove(&stage);
    }

    /// Uses the answers that have arrived so far.
    fn close_round(&mut self, replicas: &[ReplicaRanks], world: &mut World) {
        let mut by_stage = BTreeMap::<u32, Vec<_>>::new();
        for answer in std::mem::take(&mut self.answers) {
            let stage = replicas::owner(replicas, answer.timeline.rank).unwrap_or(0);
            by_stage.entry(stage as u32).or_default().push(answer);
        }
        let add =
            |(stage, answers): (u32, Vec<_>)| self.lateness.entry(stage).or_default().add(&answers);
        let mut found: Vec<_> = by_stage.into_iter().flat_map(add).collect();
        self.mark(self.lateness.values().flat_map(Lateness::slow).collect(), world);
        found.retain(|it| self.warned_of.insert(it.rank));
        let Some(Straggler { factor, .. }) =
            found.iter().max_by(|a, b| a.factor.total_cmp(&b.factor))
        else {
            return;
        };
        let ranks: Vec<_> = found.iter().map(|it| it.rank).collect();
        let hosts: BTreeSet<_> =
            ranks.iter().filter_map(|it| self.hosts.get(it)).copied().collect();
        let who =
            format!("{} on {}", replicas::describe(replicas, &ranks), world.pool.names(hosts));
        world.publish(Event::Warning(match ranks.len() {
            1 => format!(
                "{who} is slow: it takes {factor:.1} times as long as its peers, which wait for it"
            ),
            _ => {
                format!("{who} are slow: they take up to {factor:.1} times as long as their peers")
            }
        }));
    }

    fn mark(&mut self, slow: Vec<u32>, world: &mut World) {
        if slow != self.slow {
            self.slow.clone_from(&slow);
            world.publish(Event::Slow(slow));
        }
    }
}
