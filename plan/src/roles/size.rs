//! How many hosts a job of roles uses, and refusing one that cannot fit before anything starts.

use launch_runner_core::Error;
use launch_runner_core::limits::MAX_HOSTS;

use super::{Placement, Role};
use crate::Request;
use crate::slots::HostSlots;

/// Checks that the roles of `request` fit. Unless it says how many hosts to use, it gets as many as
/// they need, and any others are spares. With `is_anywhere` the backend chooses the hosts.
pub(crate) fn fit(request: &mut Request, is_anywhere: bool) -> Result<(), Error> {
    let (roles, given) = (&request.roles, request.supervision.nodes.clone());
    if roles.is_empty() {
        return Ok(());
    }
    // A joined instance knows only its own host, and the head checks the whole job.
    if request.is_joining() {
        return Ok(());
    }
    let host_slots = HostSlots::new(request);
    let listed = request.hosts.len().max(1);
    let hosts = match &given {
        Some(nodes) if is_anywhere => *nodes.start() as usize,
        Some(nodes) => listed.min(*nodes.start() as usize),
        None if is_anywhere => fewest_hosts(roles, host_slots.known_count(0)),
        None => listed,
    };
    let known: Vec<_> = (0..hosts).map(|host| host_slots.known_count(host)).collect();
    let placement = Placement::new(roles, &assumed_slots(roles, &known))?;

    let is_certain = known.iter().all(Option::is_some)
        || takers(roles).all(|it| it.size.fixed_slots().is_none());
    let used = match placement.by_host.iter().rposition(|shares| !shares.is_empty()) {
        _ if is_anywhere => hosts,
        Some(last) if is_certain && takers(roles).all(|role| role.size.hosts.is_some()) => last + 1,
        _ => return Ok(()),
    };
    let used = u32::try_from(used).unwrap_or(u32::MAX);
    request.supervision.nodes.get_or_insert(used..=used);
    Ok(())
}

/// The slots of hosts of which some have not been asked yet. Those have enough for the largest
/// replica, or if the roles do not fit then, for all of them.
pub(crate) fn assumed_slots(roles: &[Role], known: &[Option<u32>]) -> Vec<u32> {
    let need = |role: &Role| role.size.fixed_slots().unwrap_or(1);
    let with = |slots: u32| Vec::from_iter(known.iter().map(|known| known.unwrap_or(slots)));
    let modest = with(takers(roles).map(need).max().unwrap_or(1));
    if roles.is_empty() || !known.contains(&None) || Placement::new(roles, &modest).is_ok() {
        return modest;
    }
    with(
        takers(roles)
            .map(|it| need(it).saturating_mul(it.size.replicas()))
            .fold(0, u32::saturating_add),
    )
}

/// Where the hosts' `slots` are not known, each replica gets hosts of its own.
fn fewest_hosts(roles: &[Role], slots: Option<u32>) -> usize {
    let own_hosts =
        |role: &Role| role.size.hosts.unwrap_or(1) as usize * role.size.replicas() as usize;
    let most = takers(roles).map(own_hosts).sum::<usize>().min(MAX_HOSTS);
    // Replicas that ask for no size would crowd onto one host.
    let is_sized = |role: &Role| role.size.fixed_slots().is_some() || role.size.replicas() == 1;
    let Some(slots) = slots.filter(|_| takers(roles).all(is_sized)) else { return most };
    let counts = Vec::from_iter(1..most);
    1 + counts.partition_point(|&hosts| Placement::new(roles, &vec![slots; hosts]).is_err())
}

/// The roles that take slots.
fn takers(roles: &[Role]) -> impl Iterator<Item = &Role> {
    roles.iter().filter(|role| role.size.beside.is_none())
}
