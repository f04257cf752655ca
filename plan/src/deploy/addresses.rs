//! The address of each node: the one that the file lists for it, or else its host's own.

use std::net::IpAddr;

use launch_cluster::network::Interfaces;
use launch_frameworks::Layout;
use launch_runner_core::facts::Address;

pub(super) struct Addresses<'a> {
    pub layout: &'a Layout<'a>,
    /// Those of `cluster_hosts`.
    pub listed: &'a [IpAddr],
    pub interface_given: bool,
}

impl Addresses<'_> {
    /// The address that the file lists for `node`, if its host has it. A dry run knows that only of
    /// a host that is named by that address.
    fn listed_address(&self, node: usize) -> Option<IpAddr> {
        let listed = *self.listed.get(node)?;
        let host = self.layout.hosts.get(node)?;
        let has_it = match self.layout.dry_run {
            true => host.name.parse() == Ok(listed),
            false => host.facts.addresses.iter().any(|own| own.ip == listed),
        };
        has_it.then_some(listed)
    }

    /// A warning that hosts do not have their addresses of `cluster_hosts`. The first of them has
    /// one warning for all.
    pub fn warning(&self, index: usize) -> Option<String> {
        let listed = self.listed.get(index)?;
        let lacks = |node: &usize| self.listed_address(*node).is_none();
        // Looking backwards stops at the nearest such host, so all nodes together take linear time.
        if !lacks(&index) || (0..index).rev().any(|node| lacks(&node)) {
            return None;
        }
        let others = match (index + 1..self.listed.len()).filter(lacks).count() {
            0 => String::new(),
            more => format!("; the same holds for {more} more of the hosts"),
        };
        let (name, address) = (self.layout.hosts.get(index)?.name, self.of(index));
        let fact = format!("{name} does not have {listed} of `cluster_hosts`");
        Some(match self.layout.dry_run {
            true => format!(
                "if {fact}, it uses an address of its own, so the plan shows {address}{others}"
            ),
            false => format!("{fact}, and uses {address}{others}"),
        })
    }

    /// An address that clients can reach, for a job on one machine, whose layout has only a
    /// loopback address.
    fn outward(&self, node: usize) -> Option<Address> {
        let host = self.layout.hosts.get(node).filter(|_| !self.interface_given)?;
        let is_loopback = host.address.parse().is_ok_and(|address: IpAddr| address.is_loopback());
        is_loopback.then(|| Interfaces::default().outward(host.facts)).flatten()
    }

    pub fn of(&self, node: usize) -> String {
        match self.listed_address(node).or_else(|| Some(self.outward(node)?.ip)) {
            Some(address) => address.to_string(),
            None => {
                self.layout.hosts.get(node).map(|host| host.address.clone()).unwrap_or_default()
            }
        }
    }
}
