//! An attempt's roster, cut down to the numbers and addresses that one member plans from.

use std::collections::{BTreeMap, HashMap};

use launch_runner_core::Error;
use launch_runner_core::facts::HostFacts;
use launch_runner_core::limits::{MAX_HOSTS, MAX_RANKS};
use launch_runner_core::roster::{Member, RolePlace, Roster};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RosterSummary {
    job: u32,
    attempt: u32,
    /// Each run of members of one size: how many, and the size.
    slots: Vec<(u32, u32)>,
    own: usize,
    role_place: RolePlace,
    /// The facts of the first member and of this one, or of all where the planner needs them.
    facts: Vec<(usize, HostFacts)>,
    replica_restarts: BTreeMap<u32, u32>,
}

impl RosterSummary {
    /// Gives the summary for the member at an index of `roster`. `role_of` gives that one's role.
    pub fn of<'a>(
        roster: &'a Roster,
        role_of: impl Fn(usize) -> &'a str,
        with_all_facts: bool,
    ) -> impl Fn(usize) -> Self {
        let mut sizes: HashMap<&str, u32> = HashMap::new();
        let mut first_ranks = Vec::new();
        for (at, member) in roster.members.iter().enumerate() {
            let size = sizes.entry(role_of(at)).or_default();
            first_ranks.push(*size);
            *size = size.saturating_add(member.slots);
        }
        let job = u32::from_str_radix(&roster.job_id, 16).unwrap_or(crate::os::random() as u32);
        let runs = roster.members.chunk_by(|one, next| one.slots == next.slots);
        let slots: Vec<_> = runs.map(|run| (run.len() as u32, run[0].slots)).collect();
        move |own| {
            let facts_of =
                if with_all_facts { (0..roster.members.len()).collect() } else { vec![0, own] };
            let facts =
                facts_of.into_iter().map(|at| (at, roster.members[at].facts.numbers_only()));
            let mut role_place = RolePlace::default();
            (role_place.first_rank, role_place.size) = (first_ranks[own], sizes[role_of(own)]);
            Self {
                job,
                attempt: roster.attempt,
                slots: slots.clone(),
                own,
                role_place,
                facts: facts.collect(),
                replica_restarts: roster.replica_restarts.clone(),
            }
        }
    }

    /// Whether it is for a replica that starts again, within an attempt.
    pub fn is_revision(&self) -> bool {
        !self.replica_restarts.is_empty()
    }

    /// The roster as the member `own` sees it. No text of the summary's gets into it.
    pub fn roster(self, own: &Member) -> Result<Roster, Error> {
        let hosts: u64 = self.slots.iter().map(|(count, _)| u64::from(*count)).sum();
        let ranks = self.slots.iter().map(|(count, size)| u64::from(*count) * u64::from(*size));
        let invalid = || Error::cluster("the head sent an invalid list of hosts");
        if hosts > MAX_HOSTS as u64 || ranks.fold(0, u64::saturating_add) > MAX_RANKS {
            return Err(invalid());
        }
        let mut roster = Roster::default();
        roster.job_id = format!("{:08x}", self.job);
        roster.attempt = self.attempt;
        roster.replica_restarts = self.replica_restarts;
        let sizes = self.slots.iter().flat_map(|&(count, size)| (0..count).map(move |_| size));
        for (place, slots) in sizes.enumerate() {
            let mut member = Member::default();
            member.name = format!("peer{place}");
            member.slots = slots;
            roster.members.push(member);
        }
        for (place, facts) in self.facts {
            roster.members.get_mut(place).ok_or_else(invalid)?.facts = facts.numbers_only();
        }
        let entry = roster
            .members
            .get_mut(self.own)
            .filter(|it| it.slots == own.slots)
            .ok_or_else(invalid)?;
        let from_head = std::mem::replace(entry, own.clone()).facts;
        entry.facts.reached = from_head.reached;
        entry.facts.channel_address = from_head.channel_address;
        roster.joined_as = Some(self.own);
        roster.role_place = Some(self.role_place);
        Ok(roster)
    }
}

#[cfg(test)]
mod tests {
    use launch_runner_core::facts::Address;

    use super::*;

    fn member(slots: u32) -> Member {
        let mut member = Member::default();
        (member.name, member.slots) = ("own".to_owned(), slots);
        member
    }

    #[test]
    fn text_from_the_head_is_dropped_even_if_it_is_sent() {
        let mut facts = HostFacts::default();
        (facts.hostname, facts.found) = ("$(id)".to_owned(), vec!["$(id)".into()]);
        facts.addresses.push(Address::new("$(id)", [10, 0, 0, 1].into(), 8));
        let summary = RosterSummary {
            job: 7,
            attempt: 1,
            slots: vec![(2, 4)],
            own: 1,
            role_place: RolePlace::default(),
            facts: vec![(0, facts)],
            replica_restarts: BTreeMap::new(),
        };
        let roster = summary.roster(&member(4)).unwrap();
        assert!(!format!("{roster:?}").contains("$(id)"));
        assert_eq!(roster.members[0].facts.addresses[0].ip.to_string(), "10.0.0.1");
    }

    #[test]
    fn ranks_are_also_counted_within_each_role() {
        let mut roster = Roster::default();
        roster.members = [2, 1, 4].map(member).to_vec();
        let summaries = RosterSummary::of(&roster, |at| ["a", "b", "a"][at], false);
        let places = (0..3).map(summaries).map(|it| (it.role_place.first_rank, it.role_place.size));
        assert_eq!(Vec::from_iter(places), [(0, 6), (0, 1), (2, 6)]);
    }

    #[test]
    fn a_member_runs_no_more_ranks_than_it_offered() {
        let summary = |slots| RosterSummary {
            job: 7,
            attempt: 0,
            slots,
            own: 0,
            role_place: RolePlace::default(),
            facts: Vec::new(),
            replica_restarts: BTreeMap::new(),
        };
        assert!(summary(vec![(1, 5)]).roster(&member(4)).is_err());
        assert!(summary(vec![(1, 4), (u32::MAX, 1)]).roster(&member(4)).is_err());
    }
}
