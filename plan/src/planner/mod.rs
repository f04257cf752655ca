//! From a request and its hosts' facts to the processes of each host.

mod layout;
mod ranks;
mod slurm;

use std::net::IpAddr;
use std::sync::{Arc, LazyLock};

use launch_cluster::network::Interfaces;
use launch_frameworks::torch::Torch;
use launch_runner_core::env::Edits;
use launch_runner_core::facts::HostFacts;
use launch_runner_core::process::Preparation;
use launch_runner_core::roster::{HostPlans, Planner, Roster};
use launch_runner_core::{Error, Host};

use self::ranks::Attempt;
use crate::forward::Forwarding;
use crate::program::CommandLine;
use crate::site::Site;
use crate::{Bind, Caller, Request, placement};

/// The [`Planner`] of a [`Request`], made by [`resolve`](crate::resolve).
pub(crate) struct JobPlanner {
    pub(crate) request: Request,
    pub(crate) forwarded: Edits,
    site: Site,
    command: CommandLine,
    interfaces: Interfaces,
    /// The CPUs of the Slurm task that the caller is, where all of a host's ranks share them.
    shared_cpus: Option<u32>,
}

impl JobPlanner {
    pub(crate) fn new(
        request: &Request,
        caller: &Caller,
        site: Site,
        command: CommandLine,
        forwarding: &Forwarding<'_>,
        interfaces: Interfaces,
    ) -> Self {
        let mut request = request.clone();
        if request.frameworks.is_empty() {
            request.frameworks.push(Arc::new(Torch::default()));
        }
        let allocated = caller.var(slurm::CPUS_PER_TASK).and_then(|cpus| cpus.parse().ok());
        let is_only_task = site.capabilities.local_only && request.tasks_per_node.is_empty();
        let shared_cpus = allocated.filter(|_| is_only_task);
        Self { request, forwarded: forwarding.edits(), site, command, interfaces, shared_cpus }
    }

    /// A listed host. One that the backend chose has no name and no slot count.
    fn host(&self, listed_at: usize) -> &Host {
        static UNLISTED: LazyLock<Host> = LazyLock::new(Host::default);
        self.request.hosts.get(listed_at).unwrap_or(&UNLISTED)
    }

    /// A host's count of ranks, where it does not depend on what the host has.
    pub(crate) fn known_slots(&self, listed_at: usize) -> Option<u32> {
        placement::known_slots(&self.request, self.host(listed_at))
    }

    /// A host's preparation, with `forwarded` as the changes to its agent's environment.
    pub(crate) fn preparation(&self, listed_at: usize, forwarded: Edits) -> Preparation {
        let request = &self.request;
        let mut preparation = Preparation::default();
        preparation.cwd = Some(self.command.cwd.clone().into());
        preparation.cwd_optional = self.site.in_image && request.cwd.is_none();
        preparation.forwarded = forwarded;
        preparation.setup.clone_from(&request.setup);
        preparation.env.clone_from(&request.env);
        preparation.needs = self.command.needs();
        // Any host may come to hold rank 0, so each finds a master port.
        preparation.ports = 1;
        preparation.check_ports.extend(self.port_to_check());
        preparation.facts.topology = request.bind != Bind::None;
        for framework in &request.frameworks {
            framework.prepare(listed_at, self.known_slots(listed_at), &mut preparation);
        }
        preparation
    }

    /// The user's master port, unless the head itself holds that one until the ranks start.
    fn port_to_check(&self) -> Option<u16> {
        self.request.master_port.filter(|port| self.lent_port() != Some(*port))
    }

    fn lent_port(&self) -> Option<u16> {
        self.request.supervision.join.as_ref().filter(|join| join.lend_port).map(|join| join.port)
    }

    /// As [`Planner::plan`], for hosts that were not contacted.
    pub(crate) fn preview<'a>(&'a self, roster: &'a Roster) -> Result<Attempt<'a>, Error> {
        Ok(Attempt::new(self, self.placeholder_layout(roster)?))
    }
}

impl Planner for JobPlanner {
    fn prepare(&self, listed_at: usize) -> Preparation {
        self.preparation(listed_at, self.forwarded.clone())
    }

    fn slots(&self, listed_at: usize, facts: &HostFacts) -> Result<u32, Error> {
        placement::slots(&self.request, self.host(listed_at), facts)
    }

    fn probes(&self, roster: &Roster) -> Vec<Vec<Vec<IpAddr>>> {
        self.interfaces.probes(roster)
    }

    fn plan<'a>(&'a self, roster: &'a Roster) -> Result<HostPlans<'a>, Error> {
        let attempt = Attempt::new(self, self.layout(roster)?);
        Ok(Box::new(move |host| attempt.host_plan(host)))
    }

    fn needs_all_peers(&self) -> bool {
        self.request.frameworks.iter().any(|framework| framework.needs_all_peers())
    }
}

#[cfg(test)]
mod tests;
