//! Builds the processes of one host, and applies the frameworks to them.

use std::sync::Arc;

use launch_cluster::binding::{self, Share};
use launch_cluster::devices;
use launch_frameworks::{Framework, Layout, LayoutHost};
use launch_runner_core::Error;
use launch_runner_core::env::Edits;
use launch_runner_core::process::{HostPlan, ProcessSpec};
use launch_runner_core::rank::Place;

use super::tasks::TaskVariables;
use crate::spec::JobSpec;
use crate::{Bind, masks, warm};

/// One attempt of the job, with the values that all its hosts share.
pub(crate) struct Attempt<'a> {
    spec: &'a JobSpec,
    pub layout: Layout<'a>,
    tasks: TaskVariables<'a>,
    frameworks: Vec<Arc<dyn Framework>>,
}

impl<'a> Attempt<'a> {
    pub fn new(spec: &'a JobSpec, layout: Layout<'a>) -> Self {
        let tasks = TaskVariables::new(&spec.site.task_variables, &layout, spec.shared_cpus);
        let frameworks = (spec.frameworks.iter())
            .map(|framework| framework.for_layout(&layout).unwrap_or_else(|| framework.clone()))
            .collect();
        Self { spec, layout, tasks, frameworks }
    }

    pub fn host_plan(&self, index: usize) -> Result<HostPlan, Error> {
        let host = self.layout.hosts.get(index);
        let host = host.ok_or_else(|| Error::cluster(format!("the job has no host {index}")))?;
        self.plan_as(index, host, false)
    }

    /// Plans the host at `index` from the facts of `host`. With `is_shared`, other programs have
    /// those of its devices that it does not list.
    pub fn plan_as(
        &self,
        index: usize,
        host: &LayoutHost<'_>,
        is_shared: bool,
    ) -> Result<HostPlan, Error> {
        let (spec, layout) = (self.spec, &self.layout);
        let wrap = spec.supervision.wrap.iter().filter(|_| spec.direct).cloned();
        let argv: Vec<_> = wrap.chain(spec.command.argv(host.facts)).collect();
        let shared = self.host_variables(host, index, is_shared);
        let mut plan = HostPlan::default();
        let mut shares = self.shares(host, &mut plan.warnings).into_iter();
        if layout.master_addr_given && index == 0 && host.listed_at != 0 {
            plan.warnings.push(format!(
                "rank 0 has moved to {}, but --master-addr is still {}; without that option, \
                 MASTER_ADDR follows rank 0",
                host.name, layout.master_addr
            ));
        }

        let mut place = Place::default();
        place.world_size = layout.world_size;
        place.local_size = host.slots;
        // These casts cannot overflow, because the number of hosts has been checked against the
        // limit.
        place.host = index as u32;
        place.hosts = layout.hosts.len() as u32;
        place.master_addr = &layout.master_addr;
        place.master_port = &layout.master_port;
        place.job_id = &layout.job_id;
        place.attempt = layout.attempt;
        plan.processes.reserve(host.slots as usize);
        for local_rank in 0..host.slots {
            place.rank = host.first_rank + local_rank;
            place.local_rank = local_rank;
            let mut process = ProcessSpec::default();
            process.rank = Some(place.rank);
            process.local_rank = local_rank;
            process.argv.clone_from(&argv);
            process.env = place.variables();
            self.tasks.set_for_rank(&place, &mut process.env);
            process.env.extend(&shared);
            if let Some(share) = shares.next() {
                process.cpus = share.cpus;
                process.memory_nodes = share.memory_nodes;
            }
            if !spec.direct {
                process.env.fill("OMP_NUM_THREADS", self.threads(host, &process.cpus));
            }
            plan.processes.push(process);
        }
        for framework in &self.frameworks {
            framework.apply(layout, index, &mut plan)?;
        }
        if spec.site.is_scheduled() && !layout.dry_run {
            masks::confine(host, &mut plan)?;
            if index == 0 {
                plan.warnings.extend(spec.masks.verify(&spec.site, &layout.hosts));
            }
        }
        if let Some(store) = &spec.store {
            store.apply(layout, (index == 0).then_some(host), &mut plan)?;
        }
        if spec.warm {
            warm::apply(&mut plan);
        }
        Ok(plan)
    }

    /// The variables that all ranks of a host have in common.
    fn host_variables(&self, host: &LayoutHost<'_>, index: usize, is_shared: bool) -> Edits {
        let spec = self.spec;
        let mut env = Edits::default();
        let is_own_host = spec.site.granted_host == Some(host.listed_at);
        if is_own_host && self.layout.dry_run {
            // The dry run's list of forwarded names is for variables that every host gets.
            for (name, value) in &spec.forwarding.sent_to_own_host {
                env.set(name.clone(), value);
            }
        }
        let is_translated = is_own_host && spec.site.relative_mask.is_some() && !spec.direct;
        if is_shared
            || spec.slots.is_filtered(host.listed_at)
            || (is_translated && !host.devices.is_empty())
        {
            env.extend(&devices::mask(host.facts.vendor, &host.devices));
        }
        self.tasks.set_for_host(&self.layout, index, &mut env);
        let chosen = spec.interfaces_given;
        // By default Gloo uses the address that the host's name resolves to, which is often
        // 127.0.1.1.
        if !host.interface.is_empty() && (chosen || self.layout.hosts.len() > 1) {
            env.fill("GLOO_SOCKET_IFNAME", &host.interface);
        }
        if !host.interface.is_empty() && chosen {
            env.fill("NCCL_SOCKET_IFNAME", &host.interface);
            env.fill("HCCL_SOCKET_IFNAME", &host.interface);
        }
        env
    }

    /// Each rank's CPUs and memory, or nothing where ranks are not bound.
    fn shares(&self, host: &LayoutHost<'_>, warnings: &mut Vec<String>) -> Vec<Share> {
        let split = match self.spec.bind {
            Bind::Cores if !self.layout.dry_run => binding::cores,
            Bind::Numa if !self.layout.dry_run => binding::numa,
            _ => return Vec::new(),
        };
        if host.facts.cpus.is_empty() {
            warnings.push(format!("{}: --bind has no effect: its CPUs are not known", host.name));
            return Vec::new();
        }
        let near = (0..host.slots as usize).map(|slot| numa_node(host, slot));
        split(&host.facts.cpus, &near.collect::<Vec<_>>())
    }

    /// A rank's share of the CPUs that the job has on its host.
    fn threads(&self, host: &LayoutHost<'_>, bound_to: &[u32]) -> String {
        if self.layout.dry_run {
            return format!("<{}:threads>", host.name.trim_matches(['<', '>']));
        }
        let even = (host.facts.cpu_count / host.slots.max(1)) as usize;
        let threads = match self.spec.bind {
            _ if bound_to.is_empty() => even,
            Bind::Cores => bound_to.len(),
            _ => even.min(bound_to.len()),
        };
        threads.max(1).to_string()
    }
}

/// The NUMA node that is nearest to the device of a slot.
pub(super) fn numa_node(host: &LayoutHost<'_>, slot: usize) -> Option<u32> {
    let id = host.devices.get(slot)?;
    host.facts.devices.iter().find(|device| device.id == *id)?.numa_node
}
