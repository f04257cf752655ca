//! The hosts of a dry run, with placeholders for those that have no name yet.

use std::collections::BTreeSet;

use launch_runner_core::process::{HostPlan, Preparation};
use launch_runner_core::roster::{Member, Roster};
use launch_runner_core::submit::SubmissionPlan;
use launch_runner_core::supervision::Join;
use launch_runner_core::{Host, Invocation, Placement};

use crate::Resolved;
use crate::planner::SharedHosts;
use crate::roles::assumed_slots;
use crate::spec::DRY_RUN_JOB_ID;

/// A job and the hosts that it would have.
pub(super) struct Preview<'a> {
    pub resolved: &'a Resolved,
    pub invocation: &'a Invocation,
    pub roster: Roster,
    pub shared_hosts: Option<SharedHosts>,
    /// The hosts that would wait as spares.
    pub spares: Vec<String>,
    /// What the backend would create, if it creates its hosts.
    pub manifests: Vec<String>,
    /// What it would submit, with `--submit`.
    pub submission: Option<SubmissionPlan>,
    /// The names of the forwarded variables.
    pub forwarded: BTreeSet<&'a str>,
}

/// One host's part of the plan.
pub(super) struct HostPreview<'a> {
    pub member: &'a Member,
    /// Whether the number of ranks depends on the host's hardware. One rank is shown in that case.
    pub slots_assumed: bool,
    pub preparation: Preparation,
    pub plan: HostPlan,
}

impl<'a> Preview<'a> {
    /// The plan of `resolved`, whose backend would run `invocation`.
    pub fn new(resolved: &'a Resolved, invocation: &'a Invocation) -> Self {
        let shared_hosts = SharedHosts::of(&resolved.spec);
        let mut roster = match &resolved.spec.supervision.join {
            Some(join) => joined_roster(resolved, join, shared_hosts.as_ref()),
            None => started_roster(resolved),
        };
        roster.job_id = DRY_RUN_JOB_ID.into();
        let listed = resolved.job.hosts();
        let unused = roster.members.len()..resolved.job.host_count();
        let spares = unused.map(|index| member(index, listed.get(index), 0).name).collect();
        let sent = resolved.spec.forwarding.sent.iter();
        Self {
            resolved,
            invocation,
            roster,
            shared_hosts,
            spares,
            manifests: Vec::new(),
            submission: None,
            forwarded: sent.map(|(name, _)| name.as_str()).collect(),
        }
    }
}

/// The hosts of a job that the backend starts.
fn started_roster(resolved: &Resolved) -> Roster {
    let listed = resolved.job.hosts();
    let count = match resolved.job.placement {
        Placement::Anywhere { nodes, .. } => nodes.saturating_sub(resolved.request.spares) as usize,
        _ => max_hosts(resolved).unwrap_or(usize::MAX).min(listed.len()),
    };
    let mut roster = Roster::default();
    let known: Vec<_> = (0..count).map(|index| resolved.spec.slots.known_count(index)).collect();
    for (index, slots) in assumed_slots(&resolved.spec.roles, &known).into_iter().enumerate() {
        let mut member = member(index, listed.get(index), slots);
        member.listed_at = index;
        roster.members.push(member);
    }
    roster
}

/// The hosts of a joined job. The others are assumed to run the same command line as this one.
fn joined_roster(resolved: &Resolved, join: &Join, shared: Option<&SharedHosts>) -> Roster {
    let spec = &resolved.spec;
    let known = spec.slots.known_count(0);
    // Without a node rank, this host's index is decided only when the hosts meet.
    let own = shared.map_or(join.node_rank.unwrap_or(0) as usize, |shared| shared.own_host);
    let slots: Vec<u32> = match shared {
        Some(_) if spec.one_rank_per_task => spec.tasks_per_node.clone(),
        Some(_) => spec.tasks_per_node.iter().map(|tasks| known.unwrap_or(*tasks)).collect(),
        None => {
            let unknown = vec![known; max_hosts(resolved).unwrap_or(1)];
            let each = assumed_slots(&spec.roles, &unknown).first().copied().unwrap_or(1);
            // msrun gives the job's size in ranks, and not in hosts.
            let filled = join.world_size.and_then(|ranks| ranks.checked_div(each));
            let hosts = max_hosts(resolved).or(filled.map(|hosts| hosts as usize));
            let mut slots = vec![each; hosts.unwrap_or(1).max(own + 1)];
            let placed = u32::try_from(slots.len()).unwrap_or(u32::MAX).saturating_mul(each);
            slots.extend(
                join.world_size.map(|ranks| ranks.saturating_sub(placed)).filter(|rest| *rest > 0),
            );
            slots
        }
    };
    let mut roster = Roster::default();
    roster.joined_as = Some(own);
    for (index, slots) in slots.into_iter().enumerate() {
        let host = resolved.job.hosts().first().filter(|_| index == own);
        roster.members.push(member(index, host, slots));
    }
    roster
}

fn max_hosts(resolved: &Resolved) -> Option<usize> {
    resolved.spec.supervision.nodes.as_ref().map(|nodes| *nodes.end() as usize)
}

fn member(index: usize, host: Option<&Host>, slots: u32) -> Member {
    let mut member = Member::default();
    member.name = host.map_or_else(|| format!("<node{index}>"), |host| host.name.clone());
    member.slots = slots;
    member
}
