//! Grouping equal stacks, so that the odd one stands out.

use std::collections::HashMap;
use std::fmt;

use launch_runner_core::hostlist::fold;
use serde::{Deserialize, Serialize};

use super::{ProcessName, ReplicaRanks, replicas, text};

/// Processes that are all at the same place.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct StackGroup {
    /// Their ranks.
    pub ranks: Vec<u32>,
    /// The names of those without a rank.
    pub names: Vec<String>,
    /// Their hosts.
    pub hosts: Vec<String>,
    /// The stack, innermost frame first.
    pub stack: String,
    /// In a job of roles, the replicas that the ranks belong to. Each counts only its ranks here.
    pub replicas: Vec<ReplicaRanks>,
}

/// Groups the stacks of `(host, process, stack)`, with the smallest group first.
pub fn group(mut stacks: Vec<(String, ProcessName, String)>) -> Vec<StackGroup> {
    stacks.sort_by_key(|(_, process, _)| process.rank);
    let mut groups = HashMap::<String, StackGroup>::new();
    for (host, process, stack) in stacks {
        let group = groups.entry(stack).or_default();
        match process.rank {
            Some(rank) => group.ranks.push(rank),
            None => group.names.push(process.label()),
        }
        if let (Some(replica), Some(rank), Some(own)) =
            (process.replica, process.rank, process.replica_rank)
        {
            match group.replicas.last_mut().filter(|last| last.replica == replica) {
                Some(last) => last.ranks += 1,
                None => {
                    let first_rank = rank.saturating_sub(own);
                    group.replicas.push(ReplicaRanks { replica, first_rank, ranks: 1 });
                }
            }
        }
        if group.hosts.last() != Some(&host) {
            group.hosts.push(host);
        }
    }
    let mut groups: Vec<_> =
        groups.into_iter().map(|(stack, group)| StackGroup { stack, ..group }).collect();
    // Helpers come last: each has a stack of its own, so being alone does not make one suspect.
    groups.sort_by_key(|group| (group.ranks.is_empty(), group.ranks.len(), group.ranks.clone()));
    groups
}

impl fmt::Display for StackGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranks =
            (!self.ranks.is_empty()).then(|| replicas::describe(&self.replicas, &self.ranks));
        let names: Vec<_> = ranks.into_iter().chain(self.names.iter().cloned()).collect();
        write!(f, "{} on {}:", names.join(", "), fold(&self.hosts))?;
        text::indented(f, &self.stack)
    }
}
