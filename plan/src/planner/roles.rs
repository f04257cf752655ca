//! Plans a job of roles. Each replica is planned as a job of one program would be, on its own share
//! of the hosts.

use std::collections::HashSet;

use launch_cluster::binding;
use launch_frameworks::{Layout, LayoutHost};
use launch_runner_core::Error;
use launch_runner_core::facts::HostFacts;
use launch_runner_core::hostlist::endpoint;
use launch_runner_core::process::{HostPlan, ProcessSpec};
use launch_runner_core::role::{
    JOB_RANK_VARIABLE, RESTARTS_VARIABLE, Replica, ReplicaPlan, RolePlan,
};
use launch_runner_core::roster::Roster;

use super::preparation::ports_of_share;
use super::ranks::Attempt;
use crate::roles::{self, HostRoles, Part, Placed, Placement, Share};
use crate::spec::JobSpec;

/// One attempt of a job of roles.
pub(crate) struct RolesAttempt<'a> {
    spec: &'a JobSpec,
    roster: &'a Roster,
    layout: Layout<'a>,
    pub placement: Placement,
    /// By stage: the replica as a job of its own, and the value of its `${port}`.
    replicas: Vec<(Attempt<'a>, String)>,
}

fn place(spec: &JobSpec, roster: &Roster) -> Result<Placement, Error> {
    Placement::new(&spec.roles, &Vec::from_iter(roster.members.iter().map(|member| member.slots)))
}

/// What the supervisor needs to know about the roles.
pub(super) fn plans(spec: &JobSpec, roster: &Roster) -> Result<Vec<RolePlan>, Error> {
    if spec.roles.is_empty() {
        return Ok(Vec::new());
    }
    let placement = place(spec, roster)?;
    let replica = |placed: &Placed| {
        let mut replica = ReplicaPlan::default();
        replica.hosts = placed.shares.iter().map(|share| (share.host, share.ranks)).collect();
        replica
    };
    let plan = |&index: &usize| {
        let (role, mut plan) = (&spec.roles[index], RolePlan::default());
        let place_in_order = |other| placement.order.iter().position(|it| it == other);
        plan.name.clone_from(&role.name);
        plan.after = role.after.iter().filter_map(place_in_order).collect();
        plan.is_service = role.is_service;
        plan.on_failure = role.on_failure;
        plan.is_addressed = roles::is_addressed(&spec.roles, index);
        plan.replicas = placement.replicas_of(index).iter().map(replica).collect();
        plan
    };
    Ok(placement.order.iter().map(plan).collect())
}

impl<'a> RolesAttempt<'a> {
    /// `layout` has the whole of each host.
    pub fn new(spec: &'a JobSpec, roster: &'a Roster, layout: Layout<'a>) -> Result<Self, Error> {
        let placement = place(spec, roster)?;
        let mut free_ports: Vec<_> = layout.hosts.iter().map(|host| host.ports.iter()).collect();
        let mut replicas = Vec::new();
        for placed in &placement.replicas {
            let own_spec = &spec.role_specs[placed.role];
            let (mut own, mut port) = (like(&layout), String::new());
            for share in &placed.shares {
                let whole = &layout.hosts[share.host];
                let wanted = ports_of_share(own_spec, whole.listed_at).into();
                let ports: Vec<_> = free_ports[share.host].by_ref().take(wanted).cloned().collect();
                let Some(([master, own_port], of_frameworks)) =
                    ports.split_first_chunk().filter(|_| ports.len() == wanted)
                else {
                    let error = Error::cluster("too few ports are free for its replicas");
                    return Err(error.at(whole.name).hint("run fewer replicas on each host"));
                };
                if own.hosts.is_empty() {
                    own.master_addr.clone_from(&whole.address);
                    own.master_port.clone_from(master);
                    port.clone_from(own_port);
                }
                let mut host = part_of(whole, share, layout.dry_run);
                host.ports = of_frameworks.to_vec();
                host.first_rank = own.world_size;
                own.world_size += share.ranks;
                own.hosts.push(host);
            }
            replicas.push((Attempt::new(own_spec, own), port));
        }
        Ok(Self { spec, roster, layout, placement, replicas })
    }

    pub fn host_plan(&self, index: usize) -> Result<HostPlan, Error> {
        let roles = HostRoles {
            roles: &self.spec.roles,
            placement: &self.placement,
            layout: &self.layout,
            index,
            address: &|host| self.layout.hosts[host].address.clone(),
            port: &|stage| self.replicas[stage].1.clone(),
            granted_devices: None,
        };
        let mut plan = HostPlan::default();
        plan.processes = roles.processes(|stage, share| {
            let mut part = self.plan_share(stage, share)?;
            plan.folders.append(&mut part.folders);
            plan.files.append(&mut part.files);
            plan.warnings.append(&mut part.warnings);
            plan.notices.extend(part.notices.into_iter().chain(self.port_notice(stage, share)));
            Ok(part.processes)
        })?;
        Ok(plan)
    }

    fn plan_share(&self, stage: usize, index: usize) -> Result<HostPlan, Error> {
        let (placed, attempt) = (&self.placement.replicas[stage], &self.replicas[stage].0);
        let (role, share) = (&self.spec.roles[placed.role], &placed.shares[index]);
        let whole = &self.layout.hosts[share.host];
        let facts = facts_for(&role.name, whole, share)
            .map_err(|error| error.at(format_args!("role {} on {}", role.name, whole.name)))?;
        let mut host = attempt.layout.hosts[index].clone();
        host.facts = &facts;
        let mut plan = attempt.plan_as(index, &host, host.devices != whole.devices)?;
        for process in &mut plan.processes {
            self.name_replica(stage, process);
        }
        Ok(plan)
    }

    fn name_replica(&self, stage: usize, process: &mut ProcessSpec) {
        let placed = &self.placement.replicas[stage];
        let role = &self.spec.roles[placed.role];
        let (replicas, restarts) =
            (role.size.replicas(), self.roster.replica_restarts.get(&(stage as u32)));
        process.replica = Some(Replica::new(&role.name, (replicas > 1).then_some(placed.number)));
        process.replica_rank = process.rank;
        process.env.set("ROLE_NAME", &role.name);
        process.env.set("REPLICA_GROUP_ID", placed.number.to_string());
        process.env.set("NUM_REPLICA_GROUPS", replicas.to_string());
        process.env.set(RESTARTS_VARIABLE, restarts.unwrap_or(&0).to_string());
        if let Some(rank) = process.rank {
            process.env.set(JOB_RANK_VARIABLE, (placed.first_rank + rank).to_string());
        }
    }

    /// A port that no other role is told of is meant for a person, as TensorBoard's is.
    fn port_notice(&self, stage: usize, share: usize) -> Option<String> {
        let placed =
            Some(&self.placement.replicas[stage]).filter(|it| it.number == 0 && share == 0)?;
        let role = &self.spec.roles[placed.role];
        let has_port = role.parts().any(|part| *part == Part::OwnPort);
        (has_port && !roles::is_addressed(&self.spec.roles, placed.role)).then(|| {
            let host = &self.layout.hosts[placed.shares[0].host];
            let endpoint = endpoint(&host.address, &self.replicas[stage].1);
            format!("{} runs on {}, at {endpoint}", role.name, host.name)
        })
    }
}

/// A layout of the same attempt, with no hosts yet.
fn like<'a>(whole: &Layout<'a>) -> Layout<'a> {
    let mut layout = Layout::default();
    layout.job_id.clone_from(&whole.job_id);
    layout.attempt = whole.attempt;
    layout.max_restarts = whole.max_restarts;
    layout.in_slurm_step = whole.in_slurm_step;
    layout.dry_run = whole.dry_run;
    layout.is_abridged = whole.is_abridged;
    layout
}

/// The host as a replica has it. Each slot has the device of its number, and a replica that has
/// every slot has every device.
fn part_of<'a>(whole: &LayoutHost<'a>, share: &Share, is_dry_run: bool) -> LayoutHost<'a> {
    let mut host = LayoutHost::new(whole.name, whole.facts);
    host.listed_at = whole.listed_at;
    host.slots = share.ranks;
    host.address.clone_from(&whole.address);
    host.interface.clone_from(&whole.interface);
    let (slots, devices) = (&share.slots, whole.devices.iter().cycle());
    host.devices = if slots.len() == whole.slots as usize {
        whole.devices.clone()
    } else if is_dry_run && whole.devices.len() < whole.slots as usize {
        let name = whole.name.trim_matches(['<', '>']);
        slots.clone().map(|slot| format!("<{name}:device{slot}>")).collect()
    } else {
        // Where there are fewer devices than slots, the slots share them in turn.
        let count = slots.len().min(whole.devices.len());
        devices.skip(slots.start as usize).take(count).cloned().collect()
    };
    host
}

/// The facts of a host as the role `name` has found them, with the CPUs of its slots.
fn facts_for(name: &str, whole: &LayoutHost<'_>, share: &Share) -> Result<HostFacts, Error> {
    let mut facts = whole.facts.clone();
    if let Some(own) = facts.roles.remove(name) {
        own.error.map_or(Ok(()), Err)?;
        (facts.cwd, facts.found, facts.notes) = (own.cwd, own.found, own.notes);
    }
    let cpus =
        u64::from(facts.cpu_count) * share.slots.len() as u64 / u64::from(whole.slots.max(1));
    facts.cpu_count = u32::try_from(cpus).unwrap_or(u32::MAX);
    if !facts.cpus.is_empty() {
        let near = Vec::from_iter(
            (0..whole.slots as usize).map(|slot| super::ranks::numa_node(whole, slot)),
        );
        let of_slots = binding::cores(&facts.cpus, &near).into_iter();
        let own = of_slots.skip(share.slots.start as usize).take(share.slots.len());
        let own: HashSet<_> = own.flat_map(|share| share.cpus).collect();
        facts.cpus.retain(|cpu| own.contains(&cpu.id));
    }
    Ok(facts)
}
