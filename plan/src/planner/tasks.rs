//! A launcher's task variables, as if it had started each rank and not one agent for all of them.

use launch_frameworks::Layout;
use launch_runner_core::env::Edits;
use launch_runner_core::rank::Place;
use launch_runner_core::task::{TaskValue, TaskVariable};

/// Every rank holds a copy of each list, so a longer one is left out to keep memory linear.
const MAX_LIST_BYTES: usize = 4096;

/// The task variables of one attempt.
pub(super) struct TaskVariables<'a> {
    variables: &'a [TaskVariable],
    /// It is the same for all hosts, and takes a pass over them.
    sizes_of_hosts: String,
    shared_cpus: Option<u32>,
}

impl<'a> TaskVariables<'a> {
    pub fn new(
        variables: &'a [TaskVariable],
        layout: &Layout<'_>,
        shared_cpus: Option<u32>,
    ) -> Self {
        let runs = layout.hosts.chunk_by(|a, b| a.slots == b.slots).filter_map(|run| match run {
            [] => None,
            [host] => Some(host.slots.to_string()),
            [host, ..] => Some(format!("{}(x{})", host.slots, run.len())),
        });
        Self { variables, sizes_of_hosts: runs.collect::<Vec<_>>().join(","), shared_cpus }
    }

    /// Sets the variables that are the same for all ranks of the host at `index`.
    pub fn set_for_host(&self, layout: &Layout<'_>, index: usize, env: &mut Edits) {
        let Some(host) = layout.hosts.get(index) else { return };
        for TaskVariable { name, value, .. } in self.variables {
            let text = match (value, self.shared_cpus) {
                (TaskValue::WorldSize, _) => Some(layout.world_size.to_string()),
                (TaskValue::LocalSize, _) => Some(host.slots.to_string()),
                (TaskValue::HostNumber, _) => Some(index.to_string()),
                (TaskValue::HostCount, _) => Some(layout.hosts.len().to_string()),
                (TaskValue::RanksOfHost, _) => {
                    let ranks = host.first_rank..host.first_rank + host.slots;
                    if_short(&ranks.map(|rank| rank.to_string()).collect::<Vec<_>>().join(","))
                }
                (TaskValue::SizesOfHosts, _) => if_short(&self.sizes_of_hosts),
                (TaskValue::Cpus, Some(cpus)) => {
                    Some((cpus / host.slots.max(1)).max(1).to_string())
                }
                (TaskValue::Unset, _) => None,
                _ => continue,
            };
            match text {
                Some(text) => env.set(name.clone(), text),
                None => env.unset(name.clone()),
            }
        }
    }

    /// Sets the variables that differ among a host's ranks.
    pub fn set_for_rank(&self, place: &Place<'_>, env: &mut Edits) {
        for TaskVariable { name, value, .. } in self.variables {
            match value {
                TaskValue::Rank => env.set(name.clone(), place.rank.to_string()),
                TaskValue::LocalRank => env.set(name.clone(), place.local_rank.to_string()),
                _ => {}
            }
        }
    }
}

fn if_short(list: &str) -> Option<String> {
    (list.len() <= MAX_LIST_BYTES).then(|| list.to_owned())
}
