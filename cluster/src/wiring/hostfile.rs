//! The entries of MLX's hostfile: from a list of hosts, for Ethernet, and for a design of cables.

use std::ffi::OsStr;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::ffi::OsStrExt;

use launch_runner_core::Error;
use launch_runner_core::options::is_variable_name;

use super::Backend;
use super::addresses::{Addresses, CABLE_PREFIX};
use super::cables::Wiring;
use super::design::Design;
use super::machine::Machine;
use crate::hostfile::{MlxHost, MlxHostfile, Rdma};
use crate::hostlist::{self, Entry};

impl MlxHostfile {
    /// What MLX's `--hosts` means: an entry for each item, in order. An address that is given in
    /// place of a name is also the entry's `ips`. Ranges such as `mac[1-4]` are expanded.
    pub fn from_list(list: &str) -> Result<Self, Error> {
        let mut file = Self::default();
        for item in hostlist::items(list) {
            let entry = Entry::parse(item)?;
            if entry.slots.is_some() {
                return Err(Error::usage(format!("{item:?} has a slot count"))
                    .hint("here each item is one rank: name a host once for each of its ranks"));
            }
            for name in hostlist::expand(entry.pattern)? {
                let login = entry.user.map_or(name.clone(), |user| format!("{user}@{name}"));
                let mut host = MlxHost::new(login);
                host.ips.extend(Some(name).filter(|name| name.parse::<IpAddr>().is_ok()));
                file.hosts.push(host);
            }
            if file.hosts.len() > launch_runner_core::limits::MAX_HOSTS {
                return Err(hostlist::too_many_hosts());
            }
        }
        Ok(file)
    }

    /// The name and value in an item of `envs`. A bare name has an empty value.
    pub fn variable(item: &OsStr) -> Result<(&str, &OsStr), Error> {
        let mut parts = item.as_bytes().splitn(2, |byte| *byte == b'=');
        let name = parts.next().unwrap_or_default();
        let value = parts.next().unwrap_or_default();
        match str::from_utf8(name) {
            Ok(name) if is_variable_name(name) && !value.contains(&0) => {
                Ok((name, OsStr::from_bytes(value)))
            }
            // The value may be a secret.
            _ => {
                Err(Error::usage(format!("cannot set the variable {:?}", OsStr::from_bytes(name)))
                    .hint("write NAME=VALUE, with letters, digits and _ in NAME"))
            }
        }
    }
}

/// One item for each name, with its last value.
pub(super) fn merge_envs<'a>(
    items: impl DoubleEndedIterator<Item = &'a String>,
) -> Result<Vec<String>, Error> {
    let mut seen = std::collections::HashSet::new();
    let mut merged = Vec::new();
    for item in items.rev() {
        if seen.insert(MlxHostfile::variable(item.as_ref())?.0) {
            merged.push(item.clone());
        }
    }
    merged.reverse();
    Ok(merged)
}

/// The addresses that the input gave and that still serve, and then the one that was found.
pub(super) fn lan_addresses(machine: &Machine) -> Vec<String> {
    let serves = |given: &&String| match given.parse::<Ipv4Addr>() {
        Ok(ip) if ip.is_loopback() => machine.lan.is_none(),
        // A cable's address leads to one neighbour only.
        Ok(ip) => match machine.address(ip) {
            Some(address) => address.net.prefix_len() != CABLE_PREFIX,
            None => machine.addresses.is_empty(),
        },
        Err(_) => given.parse::<IpAddr>().is_err(),
    };
    let mut addresses = Vec::new();
    let given = machine.given_ips.iter().filter(serves).cloned();
    for address in given.chain(machine.lan.map(|ip| ip.to_string())) {
        if !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    addresses
}

/// Entries in the order given, with equally many addresses each, as the ring backend needs.
pub(super) fn ethernet(machines: &[Machine]) -> Vec<MlxHost> {
    let entry = |machine: &Machine| {
        let mut entry = MlxHost::new(&machine.name);
        entry.ips = lan_addresses(machine);
        entry
    };
    let mut entries: Vec<_> = machines.iter().map(entry).collect();
    let fewest = entries.iter().map(|entry| entry.ips.len()).min().unwrap_or(0);
    entries.iter_mut().for_each(|entry| entry.ips.truncate(fewest));
    entries
}

/// Entries in the design's order.
pub(super) fn thunderbolt(wiring: &Wiring, design: &Design, addresses: &Addresses) -> Vec<MlxHost> {
    let links = |from, to| wiring.between(from, to).take(design.width);
    let entry = |(rank, &host): (usize, &usize)| {
        let mut entry = MlxHost::new(&wiring.machines[host].name);
        if design.backend == Backend::Ring {
            // A rank listens for the one before it, and dials the one after.
            let own = links(host, design.previous(rank)).map(|link| addresses.near(link));
            entry.ips = own.map(|ip| ip.to_string()).collect();
            return entry;
        }
        let devices = |(other, &to): (usize, &usize)| {
            let names: Vec<_> = links(host, to).map(|link| device(&link.near.interface)).collect();
            match <[String; 1]>::try_from(names) {
                _ if !design.joins(rank, other) => Rdma::None,
                Ok([only]) => Rdma::One(only),
                Err(several) => Rdma::Many(several),
            }
        };
        entry.ips = lan_addresses(&wiring.machines[host]);
        entry.rdma = design.order.iter().enumerate().map(devices).collect();
        entry
    };
    design.order.iter().enumerate().map(entry).collect()
}

fn device(interface: &str) -> String {
    format!("rdma_{interface}")
}
