//! Which hosts a request runs on, and how many ranks each gets.

use std::collections::HashMap;

use launch_cluster::discover::Source;
use launch_cluster::{filter, hostlist};
use launch_runner_core::supervision::{Join, Supervision};
use launch_runner_core::{Error, Host, Job, Placement, Runner};

use crate::slots::{HostSlots, check_ranks, count};
use crate::{Caller, Request, Slots};

/// Applies the request's filters to its hosts, and clears them so that they apply only once.
pub(crate) fn filter(request: &mut Request) -> Result<(), Error> {
    let filters = std::mem::take(&mut request.filters);
    if filters.flag().is_some() {
        let hosts = std::mem::take(&mut request.hosts);
        let kept = filter::apply(hosts, filters.include.as_deref(), filters.exclude.as_deref())?;
        request.hosts = kept.hosts;
        request.chosen_slots = kept.chosen_slots;
        request.excluded_slots = kept.excluded_slots;
    }
    Ok(())
}

/// If the request names no hosts, takes those of the scheduler's job. Otherwise takes Slurm's slot
/// counts for the named hosts that have none.
pub(crate) fn discover(request: &mut Request, job: &Source, caller: &Caller) -> Result<(), Error> {
    if request.hosts.is_empty() {
        request.hosts = job.hosts(&caller.env)?;
    } else if *job == Source::Slurm && request.hosts.iter().any(|host| host.slots.is_none()) {
        let allocated: HashMap<_, _> =
            job.hosts(&caller.env)?.into_iter().map(|host| (host.name, host.slots)).collect();
        for host in &mut request.hosts {
            if host.slots.is_none() && !request.excluded_slots.contains_key(&host.name) {
                host.slots = allocated.get(&host.name).copied().flatten();
            }
        }
    }
    Ok(())
}

/// Drops the discovered hosts of a job that takes a share of only some of them, so that the backend
/// chooses hosts that have a share free.
pub(crate) fn share_allocation(request: &mut Request, runner: &dyn Runner) {
    let [first, others @ ..] = request.hosts.as_slice() else { return };
    let wanted = request.supervision.nodes.as_ref().map(|nodes| *nodes.end());
    let needs_fewer = wanted.is_some_and(|nodes| nodes < count(&request.hosts));
    // Otherwise the size of the job would depend on which hosts are chosen.
    let are_alike = request.slots.is_some() || others.iter().all(|host| host.slots == first.slots);
    let mut job = Job::new("launch", []);
    job.launcher_args.clone_from(&request.launcher_args);
    if needs_fewer && are_alike && runner.shares_allocation(&job) {
        request.slots = request.slots.or(first.slots.map(Slots::Exactly));
        request.hosts.clear();
    }
}

/// Leaves the choice of hosts to the backend.
pub(crate) fn anywhere(request: &mut Request) -> Result<Placement, Error> {
    if let Some(flag) = request.filters.flag() {
        return Err(Error::usage(format!("{flag} has no hosts to choose from")).hint(
            "name the hosts with --hosts, run inside an allocation, or use --launcher-args",
        ));
    }
    let nodes = request.supervision.nodes.as_ref().map_or(1, |nodes| *nodes.end());
    let slots = HostSlots::new(request).known_count(0);
    check_ranks(u64::from(nodes) * u64::from(slots.unwrap_or(1)))?;
    if request.spares > 0 {
        // A job with no size of its own would run on the spares too.
        let size = request.supervision.nodes.get_or_insert(nodes..=nodes);
        if size.start() == size.end() && request.supervision.max_restarts == 0 {
            return Err(Error::usage("a job that cannot restart has no use for --spares")
                .hint("add --max-restarts N"));
        }
    }
    Ok(Placement::Anywhere { nodes: nodes.saturating_add(request.spares), slots })
}

/// Refuses what only fits a job whose hosts the backend chooses.
pub(crate) fn refuse_named_hosts(request: &Request, runner: &dyn Runner) -> Result<(), Error> {
    if runner.capabilities().creates_hosts {
        let name = runner.name();
        return Err(Error::usage(format!("the {name} launcher creates its own hosts")).hint(
            "say how many with --num-nodes, or reach hosts that exist with --launcher exec",
        ));
    }
    if request.spares > 0 {
        return Err(Error::usage("--spares needs a launcher that chooses the job's hosts")
            .hint("give the job more hosts than --num-nodes: the rest are spares"));
    }
    Ok(())
}

/// Decides the request's final list of hosts, and places the job on them.
pub(crate) fn on_hosts(request: &mut Request, caller: &Caller) -> Result<Placement, Error> {
    if request.hosts.is_empty() {
        request.hosts = vec![Host::named("localhost")];
    }
    filter(request)?;
    if let Some(join) = &request.supervision.join {
        check_joined_size(&request.supervision, join)?;
        replace_localhost(request, caller);
    } else {
        apply_node_count(request)?;
    }
    let slots = HostSlots::new(request);
    let mut hosts = request.hosts.clone();
    for (listed_at, host) in hosts.iter_mut().enumerate() {
        host.slots = slots.known_count(listed_at);
    }
    hostlist::check_size(&hosts)?;
    Ok(Placement::Hosts(hosts))
}

/// Refuses a joined job that could never be complete.
fn check_joined_size(supervision: &Supervision, join: &Join) -> Result<(), Error> {
    match (&supervision.nodes, join.node_rank) {
        (None, _) if join.world_size.is_none() => {
            Err(Error::usage("a joined job must know how many hosts to wait for")
                .hint("add --num-nodes N, or MIN:MAX"))
        }
        (Some(nodes), Some(rank)) if rank >= *nodes.end() => Err(Error::usage(format!(
            "node rank {rank} is out of range: the number of hosts is {}",
            nodes.end()
        ))
        .hint("node ranks count from 0")),
        _ => Ok(()),
    }
}

/// Replaces `localhost` with the caller's host name, so that the hosts of a joined job have
/// distinct names.
fn replace_localhost(request: &mut Request, caller: &Caller) {
    if let [host] = request.hosts.as_mut_slice()
        && host.name == "localhost"
    {
        host.name.clone_from(&caller.hostname);
        for by_host in [&mut request.chosen_slots, &mut request.excluded_slots] {
            if let Some(slots) = by_host.remove("localhost") {
                by_host.insert(caller.hostname.clone(), slots);
            }
        }
    }
}

/// Refuses fewer hosts than `--num-nodes`, and drops extra ones unless they can serve as spares.
fn apply_node_count(request: &mut Request) -> Result<(), Error> {
    let Some(nodes) = &request.supervision.nodes else { return Ok(()) };
    let min = *nodes.start() as usize;
    let max = *nodes.end() as usize;
    if request.hosts.len() < min {
        let hosts = launch_runner_core::hostlist::fold(request.hosts.iter().map(|host| &host.name));
        let found = request.hosts.len();
        return Err(Error::usage(format!(
            "--num-nodes asks for {min} hosts, but the job has only {found}: {hosts}"
        ))
        .hint("name more with --hosts or --hostfile, or let --launcher slurm find them"));
    }
    if min == max && request.supervision.max_restarts == 0 {
        request.hosts.truncate(max);
    }
    Ok(())
}
