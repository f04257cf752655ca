//! Answering a request for the job's status. Agents measure their ranks only when they are asked.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::time::Duration;

use super::{Machine, Phase, Time, World};
use crate::model::{AgentId, Attempt, Exit, LiveStatus, RankStatus, TimeAccount};
use crate::protocol::ToAgent;

/// An agent that has not answered by then is left out, so that the status takes under a second.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(500);

/// What is known of the ranks of one attempt.
#[derive(Default)]
pub struct RankTable {
    /// Each agent's last answer.
    answers: BTreeMap<AgentId, Vec<RankStatus>>,
    exit_codes: HashMap<u32, u8>,
    /// The agents that have been asked, and have not answered.
    pending: BTreeSet<AgentId>,
    deadline: Option<Time>,
}

impl RankTable {
    /// Asks `agents`, unless a request is open.
    pub fn request(&mut self, agents: impl Iterator<Item = AgentId>, world: &mut World) {
        if self.deadline.is_some() {
            return;
        }
        // Of an agent that does not answer, only what stays true is shown.
        for row in self.answers.values_mut().flatten() {
            let RankStatus { rank, role, step, replica, replica_rank, .. } = std::mem::take(row);
            *row = RankStatus { rank, role, step, replica, replica_rank, ..RankStatus::default() };
        }
        // TCP would resend a request to a quiet host at growing intervals, and so hold up the
        // renewal of its lease when the network is back.
        let pool = &world.pool;
        let may_answer = |it: &AgentId| pool.is_connected(*it) && !pool[pool.host_of(*it)].is_quiet;
        let agents: Vec<_> = agents.filter(may_answer).collect();
        world.send(&agents, &ToAgent::Measure);
        self.pending = agents.into_iter().collect();
        self.deadline = Some(world.now + ANSWER_TIMEOUT);
    }

    pub fn on_answer(&mut self, agent: AgentId, rows: Vec<RankStatus>) {
        self.pending.remove(&agent);
        self.answers.insert(agent, rows);
    }

    pub fn note_exit(&mut self, exit: &Exit) {
        self.exit_codes.extend(exit.rank.map(|rank| (rank, exit.code)));
    }

    /// Notes that `ranks` start again, perhaps on another host.
    pub fn forget_exits(&mut self, ranks: Range<u32>) {
        self.exit_codes.retain(|rank, _| !ranks.contains(rank));
        self.answers.values_mut().for_each(|rows| rows.retain(|row| !ranks.contains(&row.rank)));
    }

    pub fn has_exited(&self, rank: u32) -> bool {
        self.exit_codes.contains_key(&rank)
    }

    /// How many ranks have exited.
    pub fn exited(&self) -> usize {
        self.exit_codes.len()
    }

    /// When to stop waiting, if an answer is still to come.
    pub fn deadline(&self) -> Option<Time> {
        self.deadline.filter(|_| !self.pending.is_empty())
    }

    /// Closes the request, and gives the ranks in order. Those that are `known` are listed even if
    /// their agents have never answered.
    pub fn take_rows(&mut self, known: Vec<RankStatus>, world: &World) -> Vec<RankStatus> {
        self.deadline = None;
        let pool = &world.pool;
        let mut rows = BTreeMap::new();
        for (&agent, answer) in &self.answers {
            let host = pool[pool.host_of(agent)].name();
            let located =
                |it: &RankStatus| (it.rank, RankStatus { host: host.into(), ..it.clone() });
            rows.extend(answer.iter().map(located));
        }
        for row in known {
            // Only the head counts a replica's restarts.
            let replica_restarts = row.replica_restarts;
            rows.entry(row.rank).or_insert(row).replica_restarts = replica_restarts;
        }
        let with_exit =
            |(rank, row)| RankStatus { exit_code: self.exit_codes.get(&rank).copied(), ..row };
        rows.into_iter().map(with_exit).collect()
    }
}

impl Machine {
    pub(super) fn on_status_request(&mut self) {
        self.wants_status = true;
        if let Phase::Running(run) = &mut self.phase {
            run.measure(&mut self.world);
        }
    }

    pub(super) fn status_deadline(&self) -> Option<Time> {
        let Phase::Running(run) = &self.phase else { return None };
        run.measuring_deadline()
    }

    /// The answer to [`GetStatus`](super::MachineInput::GetStatus), once it is ready.
    pub fn take_status(&mut self) -> Option<LiveStatus> {
        if !self.wants_status || self.status_deadline().is_some_and(|at| self.world.now < at) {
            return None;
        }
        self.wants_status = false;
        let (current, ranks) = match &mut self.phase {
            Phase::Running(run) => Some(run.status(&self.world)).unzip(),
            _ => (None, None),
        };
        let between = Attempt { time: self.time_between_attempts(), ..Attempt::default() };
        let attempts = [self.earlier_attempts(), &self.attempts].concat();
        let time = TimeAccount::of(attempts.iter().chain([current.as_ref().unwrap_or(&between)]));
        Some(LiveStatus {
            attempts,
            current,
            time,
            goodput: time.and_then(|time| time.goodput()),
            ranks: ranks.unwrap_or_default(),
        })
    }

    /// The account of the time since the last attempt, while none is running.
    pub(super) fn time_between_attempts(&self) -> Option<TimeAccount> {
        let waiting = self.world.history.waited(self.world.now).as_secs_f64();
        self.world.rules.has_progress.then(|| TimeAccount { waiting, ..TimeAccount::default() })
    }
}
