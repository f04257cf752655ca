//! Turns a service into each host's processes, once addresses and devices are known.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::net::IpAddr;
use std::ops::Range;

use launch_frameworks::{Framework, Layout};
use launch_runner_core::Error;
use launch_runner_core::process::{HostPlan, Need, Preparation};

use super::node::{Node, PROXY_PORTS};
use super::service::Service;
use super::template::{Part, Template};
use crate::Request;
use crate::program::PYTHONS;

#[derive(Debug)]
pub(super) struct Processes {
    pub service: Service,
    /// The address that the file lists for each node, if it does.
    pub listed: Vec<IpAddr>,
    pub interface_given: bool,
    /// In a joined job, the node that this machine is.
    joined_as: Option<usize>,
    /// There are spares, so which node a host is may change.
    has_spares: bool,
    /// The Pythons that may run the proxy, best first.
    pub pythons: Vec<OsString>,
    /// Each node's first rank, and then the number of servers.
    pub first_ranks: Vec<u32>,
    /// The ports and variables of any node, since after a restart a host may be another one.
    ports: BTreeSet<u16>,
    inherited: BTreeSet<String>,
}

impl Processes {
    pub fn new(service: Service, listed: Vec<IpAddr>, request: &Request) -> Self {
        let mut first_ranks = vec![0];
        first_ranks.extend(service.nodes.iter().scan(0, |total, servers| {
            *total += servers.len() as u32;
            Some(*total)
        }));
        let servers = || service.nodes.iter().flatten();
        let ports = servers().filter_map(|server| server.port).collect();
        let values = servers().flat_map(|server| server.env.iter()).map(|(_, value)| value);
        let inherited = values.flat_map(Template::parts).filter_map(|part| match part {
            Part::Inherited { name, .. } => Some(name.clone()),
            _ => None,
        });
        let join = request.supervision.join.as_ref();
        Self {
            listed,
            interface_given: !request.interfaces.is_empty(),
            joined_as: join.and_then(|join| join.node_rank).map(|node| node as usize),
            has_spares: request.supervision.max_restarts > 0
                && request.hosts.len() > service.nodes.len(),
            pythons: match &request.python {
                Some(python) => vec![python.clone()],
                None => PYTHONS.map(Into::into).to_vec(),
            },
            first_ranks,
            ports,
            inherited: inherited.collect(),
            service,
        }
    }

    /// The nodes that a host is checked for: its own, or all where that may change.
    pub fn prepared_as(&self, listed_at: usize) -> Range<usize> {
        match self.joined_as.unwrap_or(listed_at) {
            node if !self.has_spares && node < self.service.nodes.len() => node..node + 1,
            _ => 0..self.service.nodes.len(),
        }
    }
}

impl Framework for Processes {
    fn prepare(&self, listed_at: usize, _slots: Option<u32>, preparation: &mut Preparation) {
        let nodes = self.prepared_as(listed_at);
        let servers = self.service.nodes.get(nodes.clone()).into_iter().flatten().flatten();
        // With a `PATH` of the file's own, the program is not where the host would look now.
        let programs: BTreeSet<&str> = servers
            .filter_map(|server| Some((server, server.argv.first()?.literal()?)))
            .filter(|(server, program)| program.contains('/') || server.env.get("PATH").is_none())
            .map(|(_, program)| program)
            .collect();
        preparation
            .needs
            .extend(programs.into_iter().map(|name| Need::Executable(vec![name.into()])));
        preparation.check_ports.extend(&self.ports);
        preparation.facts.variables.extend(self.inherited.iter().cloned());
        preparation.facts.device_network |= self.service.rank_table.is_some();

        if let Some(proxy) = &self.service.proxy {
            preparation.check_ports.extend(proxy.port.into_iter().chain(PROXY_PORTS));
            if nodes.contains(&0) {
                preparation.needs.push(Need::File(proxy.script.clone().into()));
                // Last, because `Node::python` takes it from the end of what was found.
                preparation.needs.push(Need::Executable(self.pythons.clone()));
            }
        }
    }

    fn apply(&self, layout: &Layout<'_>, index: usize, plan: &mut HostPlan) -> Result<(), Error> {
        let (nodes, hosts) = (self.service.nodes.len(), layout.hosts.len());
        let entry = layout.hosts.get(index).zip(self.service.nodes.get(index));
        let Some((host, servers)) = entry.filter(|_| hosts == nodes) else {
            return Err(Error::usage(format!(
                "`num_nodes` is {nodes}, but the job has {hosts} hosts"
            )));
        };
        let node = Node { job: self, layout, index, host };
        if let Some(listed) =
            self.listed.get(index).filter(|_| node.listed_address(index).is_none())
        {
            let (name, address) = (host.name, node.address(index));
            plan.warnings.push(format!(
                "{name} does not have {listed} of `cluster_hosts`, and uses {address}"
            ));
        }

        let base = plan.processes.drain(..).next().unwrap_or_default();
        for (local_rank, server) in (0..).zip(servers) {
            plan.processes.push(node.server(server, local_rank, servers.len() as u32, &base)?);
        }
        if let Some(table) = self.service.rank_table.as_ref() {
            // A dry run knows no devices, and shows only the path.
            let contents = if layout.dry_run {
                Vec::new()
            } else {
                let addresses: Vec<_> = (0..nodes).map(|peer| node.address(peer)).collect();
                table.render(layout.hosts.iter().zip(addresses.iter().map(String::as_str)))?
            };
            plan.files.push((table.path.clone().into(), contents));
        }
        if index == 0 {
            plan.endpoint = match &self.service.proxy {
                Some(proxy) => Some(node.add_proxy(proxy, servers, plan)?),
                None => node.first_server_url(),
            };
        }
        Ok(())
    }

    fn needs_all_peers(&self) -> bool {
        true
    }
}
