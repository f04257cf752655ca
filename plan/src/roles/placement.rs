//! Which hosts and slots each replica takes.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use launch_cluster::listing::counted;
use launch_runner_core::Error;

use super::{Role, SlotsTaken};
use crate::slots::{check_ranks, count};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Placement {
    /// The roles in the order of their stages: by how long a chain of roles each waits for.
    pub order: Vec<usize>,
    /// The replicas. Each is the stage of its index.
    pub replicas: Vec<Placed>,
    /// Each role's replicas.
    pub stages: Vec<Range<usize>>,
    /// For each host, the stages that it has a share of, each with that share's index.
    pub by_host: Vec<Vec<(usize, usize)>>,
}

/// One replica.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Placed {
    pub role: usize,
    pub number: u32,
    /// The job's number for its rank 0.
    pub first_rank: u32,
    pub shares: Vec<Share>,
}

/// A replica's part of one host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Share {
    pub host: usize,
    /// The slots that it takes, or that the role takes which it runs beside.
    pub slots: Range<u32>,
    pub ranks: u32,
}

impl Placement {
    /// Places `roles` on hosts that have these numbers of `slots`.
    pub fn new(roles: &[Role], slots: &[u32]) -> Result<Self, Error> {
        let mut free: Vec<_> = slots.iter().map(|&slots| 0..slots).collect();
        let (mut shares, mut ranks) = (vec![Vec::new(); roles.len()], 0);
        let mut takers_first: Vec<_> = roles.iter().enumerate().collect();
        takers_first.sort_by_key(|(_, role)| role.size.beside.is_some());
        for (index, role) in takers_first {
            let placed = match role.size.beside {
                None => take(role, &mut free, &mut ranks),
                Some(other) => go_beside(role, &roles[other], &shares[other], &mut ranks),
            };
            shares[index] = placed.map_err(|error| error.at(&role.location))?;
        }

        let depths = depths(roles).unwrap_or_else(|_| vec![0; roles.len()]);
        let mut this = Self { order: (0..roles.len()).collect(), ..Self::default() };
        this.order.sort_by_key(|&role| depths[role]);
        this.stages = vec![0..0; roles.len()];
        this.by_host = vec![Vec::new(); slots.len()];
        let mut first_rank = 0;
        for &role in &this.order {
            this.stages[role] = this.replicas.len()..this.replicas.len() + shares[role].len();
            for (number, shares) in (0..).zip(std::mem::take(&mut shares[role])) {
                for (index, share) in shares.iter().enumerate() {
                    this.by_host[share.host].push((this.replicas.len(), index));
                }
                let ranks: u32 = shares.iter().map(|share| share.ranks).sum();
                this.replicas.push(Placed { role, number, first_rank, shares });
                first_rank += ranks;
            }
        }
        Ok(this)
    }

    pub fn replicas_of(&self, role: usize) -> &[Placed] {
        self.stages.get(role).and_then(|it| self.replicas.get(it.clone())).unwrap_or_default()
    }

    /// The hosts of all a role's replicas, each once.
    pub fn hosts_of(&self, role: usize) -> Vec<usize> {
        let shares = self.replicas_of(role).iter().map(|replica| &replica.shares);
        merge(shares.flatten()).into_iter().map(|share| share.host).collect()
    }
}

/// For each role, the length of the longest chain of roles that it waits for. The error is a cycle,
/// whose first role is repeated at its end.
pub(crate) fn depths(roles: &[Role]) -> Result<Vec<usize>, Vec<usize>> {
    let mut depths: Vec<Option<usize>> = vec![None; roles.len()];
    let depth = |role: &Role, known: &[Option<usize>]| {
        role.after.iter().try_fold(0, |deepest, &other| Some(deepest.max(known[other]? + 1)))
    };
    for _ in roles {
        depths = roles.iter().map(|role| depth(role, &depths)).collect();
    }
    // A role without a depth waits for another such role, so following them comes back to one.
    let mut path = Vec::from_iter(depths.iter().position(Option::is_none));
    while let Some(&next) =
        path.last().and_then(|&last| roles[last].after.iter().find(|it| depths[**it].is_none()))
    {
        let seen = path.iter().position(|role| *role == next);
        path.push(next);
        if let Some(start) = seen {
            return Err(path.split_off(start));
        }
    }
    Ok(depths.into_iter().flatten().collect())
}

/// Gives each replica of `role` the first slots that are `free`. `ranks` counts the job's.
fn take(role: &Role, free: &mut [Range<u32>], ranks: &mut u64) -> Result<Vec<Vec<Share>>, Error> {
    let (size, replicas) = (&role.size, role.size.replicas());
    let least = size.fixed_slots().unwrap_or(1);
    let length = |slots: &Range<u32>| slots.end - slots.start;
    let mut open: VecDeque<_> =
        (0..free.len()).filter(|&host| length(&free[host]) >= least).collect();
    let open_hosts = u32::try_from(open.len()).unwrap_or(u32::MAX);
    let hosts = size.hosts.unwrap_or((open_hosts / replicas).max(1));
    // Replicas that ask for no size share a host evenly if there are not hosts enough for all.
    let sharing = match size.slots {
        SlotsTaken::All => 1,
        _ => replicas.saturating_mul(hosts).div_ceil(open_hosts.max(1)),
    };
    let wanted: Vec<_> =
        free.iter().map(|it| size.fixed_slots().unwrap_or((length(it) / sharing).max(1))).collect();

    let mut all = Vec::new();
    for number in 0..replicas {
        if open.len() < hosts as usize {
            return Err(too_few_slots(role, number, hosts, least, open.len()));
        }
        let share = |host: usize| {
            let slots = free[host].start..free[host].start + wanted[host];
            free[host].start = slots.end;
            Share { host, ranks: size.ranks.unwrap_or(wanted[host]), slots }
        };
        let shares: Vec<_> = open.drain(..hosts as usize).map(share).collect();
        for share in shares.iter().rev().filter(|it| length(&free[it.host]) >= wanted[it.host]) {
            open.push_front(share.host);
        }
        add_ranks(&shares, ranks)?;
        all.push(shares);
    }
    Ok(all)
}

fn too_few_slots(role: &Role, number: u32, hosts: u32, slots: u32, left: usize) -> Error {
    let who = match role.size.replicas() {
        1 => format!("role {}", role.name),
        _ => format!("replica {number} of role {}", role.name),
    };
    let (hosts, slots) = (counted(hosts.into(), "host"), counted(slots.into(), "free slot"));
    let left = match left {
        0 => "none is left".to_owned(),
        1 => "only 1 is left".to_owned(),
        left => format!("only {left} are left"),
    };
    Error::usage(format!("{who} needs {hosts} with {slots}, and {left}")).hint(
        "a role takes every free slot unless num-nodes and nproc-per-node limit it; \
         name more hosts, or give each more slots with --nproc-per-node",
    )
}

/// A role with several replicas has each beside the other role's replica of the same number.
fn go_beside(
    role: &Role,
    other: &Role,
    others: &[Vec<Share>],
    ranks: &mut u64,
) -> Result<Vec<Vec<Share>>, Error> {
    let (size, whole) = (&role.size, [merge(others.iter().flatten())]);
    let targets = if size.replicas() == 1 { &whole[..] } else { others };
    let mut all = Vec::new();
    for target in targets.iter().cycle().take(size.replicas() as usize) {
        let hosts = size.hosts.unwrap_or(count(target));
        let Some(first) = target.get(..hosts as usize) else {
            let (hosts, has) = (counted(hosts.into(), "host"), target.len());
            let message =
                format!("role {} needs {hosts} beside {}, which has {has}", role.name, other.name);
            return Err(Error::usage(message).hint("lower its num-nodes, or leave that out"));
        };
        let share = |share: &Share| Share { ranks: size.ranks.unwrap_or(1), ..share.clone() };
        let shares: Vec<_> = first.iter().map(share).collect();
        add_ranks(&shares, ranks)?;
        all.push(shares);
    }
    Ok(all)
}

fn add_ranks(shares: &[Share], ranks: &mut u64) -> Result<(), Error> {
    *ranks += shares.iter().map(|share| u64::from(share.ranks)).sum::<u64>();
    check_ranks(*ranks).map(drop)
}

/// One share for each host of `shares`. They are of one role, so a host's slots are adjacent.
fn merge<'a>(shares: impl Iterator<Item = &'a Share>) -> Vec<Share> {
    let mut by_host = BTreeMap::new();
    for share in shares {
        by_host.entry(share.host).or_insert_with(|| share.clone()).slots.end = share.slots.end;
    }
    by_host.into_values().collect()
}

#[cfg(test)]
mod tests;
