//! Telling the replica at fault from those that failed because of it.

use std::time::Duration;

use super::Run;
use super::stages::{Stage, State};
use crate::machine::blame::Blame;
use crate::model::{Exit, HostId};

/// A service that has failed longer ago than this, and is ready again, has caused no later failure.
const RECENT_FAILURE: Duration = Duration::from_secs(15);

impl Run {
    /// The stage of the replica that is most likely at fault for the attempt's failure.
    fn first_suspect(&self) -> Option<u32> {
        let order = |number: &u32| {
            let stage = self.stages.all.get(number)?;
            stage.blame.order(self.stages.is_service(stage))
        };
        self.suspects.iter().copied().min_by_key(order)
    }

    /// The exits of that replica, or of the whole attempt if it has no roles.
    pub(super) fn blame(&self) -> &Blame {
        let stage = self.first_suspect().and_then(|number| self.stages.all.get(&number));
        stage.map_or(&self.evidence.blame, |stage| &stage.blame)
    }

    /// How many ranks [`blame`](Self::blame) is about.
    pub(super) fn ranks_in_blame(&self) -> u32 {
        let stage = self.first_suspect().and_then(|number| self.stages.all.get(&number));
        stage.map_or(self.evidence.attempt.ranks, |stage| stage.ranks.end - stage.ranks.start)
    }

    /// Puts the exits of all replicas into the evidence, once the attempt is over.
    pub(super) fn gather_blame(&mut self) {
        if let Some(first) = self.first_suspect() {
            let service = self.failed_service(&self.stages.all[&first]);
            self.evidence.odd_rank = self.evidence.odd_rank.take().or(service);
            let blame = self.stages.all.get_mut(&first).map(|it| std::mem::take(&mut it.blame));
            self.evidence.blame = blame.unwrap_or_default();
        }
        for stage in self.stages.all.values_mut() {
            self.evidence.blame.add_followers(std::mem::take(&mut stage.blame));
        }
    }

    /// The service that `failed` has waited for and lost, if that was allowed to fail alone.
    fn failed_service(&self, failed: &Stage) -> Option<(HostId, Exit)> {
        let (failed_at, after) =
            (failed.blame.lost_its_peer_at()?, &self.stages.plan_of(failed)?.after);
        let is_needed = |it: &&Stage| it.role.is_some_and(|role| after.contains(&role));
        let mut services =
            self.stages.all.values().filter(is_needed).filter(|it| self.stages.is_service(it));
        let (host, exit) = services.find_map(|service| {
            let is_ready = service.state == State::Running && service.not_healthy.is_empty();
            let earlier = service.recovery.last_failure.clone();
            let earlier = earlier.filter(|(at, ..)| !is_ready || *at + RECENT_FAILURE >= failed_at);
            service.blame.cause().or(earlier.map(|(_, host, exit)| (host, exit)))
        })?;
        // The verdict gives it the attempt's exit code, so its own is kept in words.
        Some((host, Exit { problem: Some(exit.fate()), ..exit }))
    }
}
