//! Plans a service's roles on its nodes, and adds what only a deployment has: one numbering of all
//! its servers, the proxy's port, the rank table and the endpoint.

use std::collections::BTreeSet;
use std::ops::Range;

use launch_frameworks::{Framework, Layout, LayoutHost};
use launch_runner_core::Error;
use launch_runner_core::hostlist::endpoint;
use launch_runner_core::process::{HostPlan, Need, Preparation, ProcessSpec};
use launch_runner_core::rank::Place;

use super::addresses::Addresses;
use super::resolved::ResolvedService;
use super::roles::SERVERS;
use super::service::Proxy;
use crate::roles::{Command, HostRoles};

const PROXY_PORTS: Range<u16> = 6000..7000;

impl Framework for ResolvedService {
    fn prepare(&self, listed_at: usize, _slots: Option<u32>, preparation: &mut Preparation) {
        let nodes = self.possible_nodes(listed_at);
        // If the file sets `PATH`, the host would search the wrong folders, so the program is not
        // checked.
        let programs: BTreeSet<&str> = (self.servers(nodes.clone()).iter())
            .filter_map(|server| Some((server, server.words.first()?.literal()?)))
            .filter(|(server, program)| program.contains('/') || server.env.get("PATH").is_none())
            .map(|(_, program)| program)
            .collect();
        preparation
            .needs
            .extend(programs.into_iter().map(|name| Need::Executable(vec![name.into()])));
        preparation.check_ports.extend(&self.ports);
        preparation.facts.variables.extend(self.inherited.iter().cloned());
        preparation.facts.device_network |= self.rank_table.is_some();

        if let Some(proxy) = &self.proxy {
            preparation.check_ports.extend(proxy.port.into_iter().chain(PROXY_PORTS));
            if nodes.contains(&0) {
                preparation.needs.push(Need::File(proxy.script.clone().into()));
                // This need must be the last, because `bare_proxy` reads the last result.
                preparation.needs.push(Need::Executable(self.pythons.clone()));
            }
        }
    }

    fn apply(&self, layout: &Layout<'_>, index: usize, plan: &mut HostPlan) -> Result<(), Error> {
        let (nodes, hosts) = (self.node_count(), layout.hosts.len());
        let Some(host) = layout.hosts.get(index).filter(|_| hosts == nodes) else {
            return Err(Error::usage(format!(
                "`num_nodes` is {nodes}, but the job has {hosts} hosts"
            )));
        };
        let addresses =
            Addresses { layout, listed: &self.listed, interface_given: self.interface_given };
        plan.warnings.extend(addresses.warning(index));
        let proxy = self.proxy.as_ref().filter(|_| index == 0);
        let proxy_port = proxy.map(|it| self.proxy_port(it, host, layout.dry_run)).transpose()?;
        let is_scheduled = self.in_scheduler_job || layout.in_slurm_step;
        let roles = HostRoles {
            roles: &self.roles,
            placement: &self.placement,
            layout,
            index,
            address: &|node| addresses.of(node),
            port: &|_| proxy_port.clone().unwrap_or_default(),
            granted_devices: Some(&host.devices[..]).filter(|it| is_scheduled && !it.is_empty()),
        };
        let base = plan.processes.drain(..).next().unwrap_or_default();
        plan.processes = roles.processes(|stage, _| match stage {
            SERVERS => Ok(self.bare_servers(layout, index, &base)),
            _ => Ok(vec![self.bare_proxy(host)]),
        })?;
        if let Some(table) = &self.rank_table {
            // A dry run knows no devices, and shows only the path.
            let contents = if layout.dry_run {
                Vec::new()
            } else {
                let addresses: Vec<_> = (0..nodes).map(|node| addresses.of(node)).collect();
                table.render(layout.hosts.iter().zip(addresses.iter().map(String::as_str)))?
            };
            plan.files.push((table.path.clone().into(), contents));
        }
        if let Some((address, port)) = self.endpoint.as_ref().filter(|_| index == 0) {
            let [address, port] = [address, port].map(|it| roles.render(it, SERVERS));
            plan.endpoint = Some(format!("http://{}", endpoint(&address, &port)));
        }
        Ok(())
    }

    fn needs_all_peers(&self) -> bool {
        true
    }
}

impl ResolvedService {
    fn servers(&self, nodes: Range<usize>) -> &[Command] {
        let [first, end] = [nodes.start, nodes.end].map(|node| self.first_ranks[node] as usize);
        &self.roles[SERVERS].commands[first..end]
    }

    /// The servers of `node` with no commands yet: each is `base`, with its own rank variables.
    fn bare_servers(
        &self,
        layout: &Layout<'_>,
        node: usize,
        base: &ProcessSpec,
    ) -> Vec<ProcessSpec> {
        let mut place = Place::default();
        place.world_size = self.first_ranks[self.node_count()];
        place.local_size = self.first_ranks[node + 1] - self.first_ranks[node];
        (place.host, place.hosts) = (node as u32, layout.hosts.len() as u32);
        (place.master_addr, place.master_port) = (&layout.master_addr, &layout.master_port);
        (place.job_id, place.attempt) = (&layout.job_id, layout.attempt);
        let server = |local_rank| {
            let (mut process, mut place) = (base.clone(), place);
            (place.rank, place.local_rank) = (self.first_ranks[node] + local_rank, local_rank);
            (process.rank, process.local_rank) = (Some(place.rank), local_rank);
            for (name, edit) in place.variables().iter() {
                process.env.forget(name);
                process.env.push(name.to_owned(), edit.clone());
            }
            // A server starts many processes, and each of them would use a thread for every CPU of
            // the node.
            process.env.forget("OMP_NUM_THREADS");
            process.env.fill("VLLM_WORKER_MULTIPROC_METHOD", "spawn");
            process
        };
        (0..place.local_size).map(server).collect()
    }

    fn bare_proxy(&self, host: &LayoutHost<'_>) -> ProcessSpec {
        let was_asked = self.possible_nodes(host.listed_at).contains(&0);
        let python = host.facts.found.last().filter(|_| was_asked).or(self.pythons.first());
        let mut process = ProcessSpec::default();
        process.argv.extend(python.cloned());
        // Python buffers output to a pipe, which would delay the proxy's log lines.
        process.env.fill("PYTHONUNBUFFERED", "1");
        process
    }

    fn proxy_port(
        &self,
        proxy: &Proxy,
        host: &LayoutHost<'_>,
        dry_run: bool,
    ) -> Result<String, Error> {
        if dry_run && proxy.port.is_none() {
            return Ok(format!("<{}:proxy-port>", host.name));
        }
        let mut taken: BTreeSet<u16> = host.facts.busy_ports.iter().copied().collect();
        taken.extend(self.servers(0..1).iter().filter_map(Command::fixed_port));
        let port = proxy.port.into_iter().chain(PROXY_PORTS).find(|port| !taken.contains(port));
        port.map(|port| port.to_string()).ok_or_else(|| {
            let (first, last) = (PROXY_PORTS.start, PROXY_PORTS.end - 1);
            Error::cluster(format!("no port from {first} to {last} is free for the proxy"))
                .at(host.name)
        })
    }
}
