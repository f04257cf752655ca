//! Pairs the ranks of a layout with the entries of a hostfile.

use std::collections::HashMap;

use launch_runner_core::hostlist::is_loopback;

use super::Peer;
use crate::{Layout, LayoutHost};

/// One rank, and what the hostfile says of it.
pub(super) struct Rank<'a> {
    pub host_index: usize,
    pub host: &'a LayoutHost<'a>,
    pub local_rank: usize,
    /// Its place in the hostfile.
    pub entry: Option<usize>,
    /// The addresses listed for it that the other ranks can use.
    pub ips: &'a [String],
}

/// The ranks in the hostfile's order, which may be the order of the cables.
///
/// A host's entries are shared out evenly among its ranks. Hosts with no entry come last.
pub(super) fn in_order<'a>(layout: &'a Layout<'a>, peers: &'a [Peer]) -> Vec<Rank<'a>> {
    let mut entries: HashMap<&str, Vec<(usize, &Peer)>> = HashMap::new();
    for (index, peer) in peers.iter().enumerate() {
        entries.entry(&peer.host).or_default().push((index, peer));
    }
    let mut ranks = Vec::new();
    for (host_index, host) in layout.hosts.iter().enumerate() {
        let own = entries.get(host.name).map(Vec::as_slice).unwrap_or_default();
        let slots = host.slots as usize;
        for local_rank in 0..slots {
            let entry = own.get(local_rank * own.len() / slots);
            let ips = entry.map(|(_, peer)| peer.ips.as_slice()).unwrap_or_default();
            let usable = layout.hosts.len() == 1 || !ips.iter().any(|ip| is_loopback(ip));
            ranks.push(Rank {
                host_index,
                host,
                local_rank,
                entry: entry.map(|(index, _)| *index),
                ips: if usable { ips } else { &[] },
            });
        }
    }
    ranks.sort_by_key(|rank| rank.entry.unwrap_or(usize::MAX));
    ranks
}
