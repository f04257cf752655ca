//! A service as roles, with what the request adds to it.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::net::IpAddr;
use std::ops::Range;

use launch_runner_core::Error;

use super::roles::{self, SERVERS};
use super::service::{Proxy, RankTable, Service};
use crate::program::PYTHONS;
use crate::roles::{Part, Placement, Role, Template};
use crate::scheduler::Scheduler;
use crate::slots::count;
use crate::{Caller, Request};

#[derive(Debug)]
pub(super) struct ResolvedService {
    pub roles: Vec<Role>,
    pub placement: Placement,
    pub proxy: Option<Proxy>,
    pub rank_table: Option<RankTable>,
    /// The address and the port that clients use.
    pub endpoint: Option<(Template, Template)>,
    /// The address that the file lists for each node, if it does.
    pub listed: Vec<IpAddr>,
    pub interface_given: bool,
    /// The caller runs in a scheduler's job.
    pub in_scheduler_job: bool,
    /// In a joined job, the node that this machine is.
    joined_as: Option<usize>,
    /// There are spares, so a host may run a different node after a restart.
    has_spares: bool,
    /// The Pythons that may run the proxy, best first.
    pub pythons: Vec<OsString>,
    /// Each node's first rank, and then the number of servers.
    pub first_ranks: Vec<u32>,
    /// The ports and inherited variables of all nodes, because a host may run a different node
    /// after a restart.
    pub ports: BTreeSet<u16>,
    pub inherited: BTreeSet<String>,
}

impl ResolvedService {
    pub fn new(
        service: Service,
        listed: Vec<IpAddr>,
        request: &Request,
        caller: &Caller,
    ) -> Result<Self, Error> {
        let Service { nodes, proxy, rank_table, health_timeout } = service;
        let slots: Vec<_> = nodes.iter().map(|servers| count(servers)).collect();
        let mut first_ranks = vec![0];
        for slots in &slots {
            first_ranks.push(first_ranks[first_ranks.len() - 1] + slots);
        }
        let endpoint = match proxy {
            Some(_) => Some((Part::OwnAddress.into(), Part::OwnPort.into())),
            None => {
                nodes.iter().enumerate().find_map(|(node, servers)| servers.first()?.listens(node))
            }
        };
        let mut roles = vec![roles::servers(nodes, health_timeout)];
        roles.extend(proxy.as_ref().map(roles::proxy));
        let inherited = roles[SERVERS].parts().filter_map(|part| match part {
            Part::Inherited { name, .. } => Some(name.clone()),
            _ => None,
        });
        let join = request.supervision.join.as_ref();
        Ok(Self {
            placement: Placement::new(&roles, &slots)?,
            listed,
            interface_given: !request.interfaces.is_empty(),
            in_scheduler_job: Scheduler::of(caller).is_some(),
            joined_as: join.and_then(|join| join.node_rank).map(|node| node as usize),
            has_spares: request.supervision.max_restarts > 0 && request.hosts.len() > slots.len(),
            pythons: request.python.clone().map_or(PYTHONS.map(Into::into).into(), |it| vec![it]),
            ports: roles[SERVERS].fixed_ports().collect(),
            inherited: inherited.collect(),
            first_ranks,
            roles,
            proxy,
            rank_table,
            endpoint,
        })
    }

    pub fn node_count(&self) -> usize {
        self.placement.by_host.len()
    }

    /// The nodes that a host may have to run: its own, or all of them if that can change.
    pub fn possible_nodes(&self, listed_at: usize) -> Range<usize> {
        match self.joined_as.unwrap_or(listed_at) {
            node if !self.has_spares && node < self.node_count() => node..node + 1,
            _ => 0..self.node_count(),
        }
    }
}
