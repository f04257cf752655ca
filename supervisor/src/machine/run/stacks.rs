//! Inspecting the processes: when the user asks, when the job hangs, and when a rank has aborted on
//! a peer's data.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use super::lineup::{self, Finding, Occasion, Witness};
use super::stages::Stage;
use super::{Pending, Run};
use crate::machine::blame::Blame;
use crate::machine::{Time, World};
use crate::model::{AgentId, Event, Exit, HostId, Outcome, stacks};
use crate::protocol::{Inspection, ToAgent};

/// How long the agents have to answer with the start-up hook, and with only py-spy.
const WATCHED_TIMEOUT: Duration = Duration::from_millis(4500);
const STACKS_TIMEOUT: Duration = Duration::from_secs(20);

pub struct StackRequest {
    pub pending: Pending,
    pub deadline: Time,
    found: Vec<(HostId, Inspection)>,
    is_for_user: bool,
    /// Present if the attempt is to be stopped afterwards.
    fault: Option<Occasion>,
}

impl Run {
    pub fn request_stacks(&mut self, world: &mut World) {
        self.open_stack_request(world).is_for_user = true;
    }

    fn open_stack_request(&mut self, world: &mut World) -> &mut StackRequest {
        self.stack_request.get_or_insert_with(|| {
            world.send(&self.agents, &ToAgent::GetStacks);
            let timeout = if world.rules.is_watched { WATCHED_TIMEOUT } else { STACKS_TIMEOUT };
            StackRequest {
                pending: self.busy.clone(),
                deadline: world.now + timeout,
                found: Vec::new(),
                is_for_user: false,
                fault: None,
            }
        })
    }

    pub(super) fn on_stacks(&mut self, agent: AgentId, found: Vec<Inspection>, world: &World) {
        if let Some(request) = &mut self.stack_request
            && request.pending.remove(&agent)
        {
            let host = world.pool.host_of(agent);
            request.found.extend(found.into_iter().map(|it| (host, it)));
        }
    }

    /// Collects the evidence on a job that has hung, and then stops it.
    pub(super) fn on_hang(&mut self, world: &mut World) {
        // Ranks that have failed are silent too, and the attempt is about to stop for that.
        if self.delayed_stop.is_none() {
            self.open_stack_request(world).fault = Some(Occasion::Hang);
        }
    }

    /// Stops the attempt once its failure has had time to spread. If a rank has aborted on a peer's
    /// data, the others' records are collected first, since they show which rank was the odd one.
    pub(super) fn stop_after_delay(&mut self, outcome: Outcome, world: &mut World) {
        let aborted = self.blame().aborted_on_size().filter(|_| world.rules.is_watched);
        match aborted.filter(|_| outcome == Outcome::Failed && !self.is_stopping()) {
            Some(rank) => self.open_stack_request(world).fault = Some(Occasion::Abort(rank)),
            None => self.stop(outcome, 125, world),
        }
    }

    pub(super) fn advance_stack_request(&mut self, world: &mut World) {
        let now = world.now;
        if self.stack_request.as_ref().is_some_and(|it| it.pending.is_empty() || now >= it.deadline)
        {
            self.close_stack_request(world);
        }
    }

    /// Uses the answers that have arrived so far.
    pub(super) fn close_stack_request(&mut self, world: &mut World) {
        let Some(request) = self.stack_request.take() else { return };
        let occasion = request.fault.unwrap_or(Occasion::Asked);
        let finding = self.judge(&request.found, occasion, world);
        let sentence = finding.as_ref().map(Finding::sentence);
        let culprit = match finding {
            Some(Finding::Culprit(exit)) => {
                let found = request.found.iter().find(|(_, it)| it.process.rank == exit.rank);
                found.map(|(host, _)| (*host, exit))
            }
            _ => None,
        };
        let stack = |(host, it): (HostId, Inspection)| {
            Some((world.pool[host].name().to_owned(), it.process, it.stack?))
        };
        let mut groups = stacks::group(request.found.into_iter().filter_map(stack).collect());
        if let Some((_, Exit { rank: Some(rank), .. })) = &culprit {
            groups.sort_by_key(|group| !group.ranks.contains(rank));
        }
        if request.is_for_user {
            sentence.iter().for_each(|it| world.publish(Event::Verdict(it.clone())));
            world.publish(Event::Stacks(groups.clone()));
        }
        if request.fault.is_none() || self.is_stopping() {
            return;
        }
        self.evidence.attempt.verdict = sentence;
        self.evidence.odd_rank = culprit;
        if occasion == Occasion::Hang {
            self.evidence.attempt.stacks = groups;
            self.stop(Outcome::Hung, 124, world);
        } else {
            self.stop(Outcome::Failed, 125, world);
        }
    }

    /// In a job of roles each replica is judged by itself, since it has collectives of its own.
    fn judge(
        &self,
        found: &[(HostId, Inspection)],
        occasion: Occasion,
        world: &World,
    ) -> Option<Finding> {
        if self.is_stopping() {
            return None;
        }
        if !self.stages.has_roles() {
            let ranks = 0..self.evidence.attempt.ranks;
            return judge_ranks(found.iter(), ranks, &self.evidence.blame, occasion, world);
        }
        let mut by_replica = BTreeMap::<_, Vec<_>>::new();
        for it in found {
            by_replica.entry(it.1.process.replica.as_ref()).or_default().push(it);
        }
        let judge = |stage: &Stage| {
            let found = by_replica.get(&Some(&stage.replica))?.iter().copied();
            let finding = judge_ranks(found, stage.ranks.clone(), &stage.blame, occasion, world)?;
            Some(match finding {
                Finding::Undecided(facts) => {
                    Finding::Undecided(format!("in {}, {facts}", stage.replica))
                }
                culprit => culprit,
            })
        };
        let mut findings: Vec<_> = self.stages.all.values().filter_map(judge).collect();
        findings.sort_by_key(|finding| matches!(finding, Finding::Undecided(_)));
        match &findings[..] {
            [Finding::Culprit(one), Finding::Culprit(other), ..] => {
                Some(Finding::Undecided(format!("{one}; {other}")))
            }
            _ => findings.into_iter().next(),
        }
    }
}

/// Judges the `ranks` of the job that form one world. `blame` has their exits.
fn judge_ranks<'a>(
    found: impl Iterator<Item = &'a (HostId, Inspection)>,
    ranks: Range<u32>,
    blame: &Blame,
    occasion: Occasion,
    world: &World,
) -> Option<Finding> {
    let own = |rank: u32| rank.checked_sub(ranks.start);
    let occasion = match occasion {
        Occasion::Abort(rank) => Occasion::Abort(own(rank).filter(|_| ranks.contains(&rank))?),
        other => other,
    };
    let finished: BTreeSet<_> = blame.finished_ranks().filter_map(own).collect();
    // A rank that has failed is no evidence of a hang.
    let counts = |it: &Witness<'_>| {
        matches!(occasion, Occasion::Abort(_))
            || it.found.stack.is_some()
            || finished.contains(&it.rank)
    };
    let witnesses = found.filter_map(|(host, found)| {
        Some(Witness { rank: own(found.process.rank?)?, host: world.pool[*host].name(), found })
    });
    let witnesses: Vec<_> = witnesses.filter(counts).collect();
    lineup::judge(&witnesses, ranks.end - ranks.start, occasion)
}
