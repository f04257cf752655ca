//! The roles of a dry run: where each runs, and what it waits for.

use std::io::{self, Write};

use launch_cluster::listing::counted;
use launch_runner_core::hostlist::fold;
use launch_runner_core::role::OnFailure;
use serde::Serialize;

use super::preview::Preview;
use crate::roles::{Placement, Ready, Role};

/// One role, as the JSON has it.
#[derive(Serialize)]
pub(super) struct RoleEntry<'a> {
    name: &'a str,
    hosts: Vec<&'a str>,
    replicas: u32,
    /// Those of all its replicas.
    ranks: u32,
    service: bool,
    /// The kind of its check.
    ready: Option<&'static str>,
    after: Vec<&'a str>,
    on_failure: &'static str,
}

/// The roles in the order in which they start.
pub(super) fn entries<'a>(run: &'a Preview<'_>) -> io::Result<Vec<RoleEntry<'a>>> {
    let (roles, members) = (&run.resolved.spec.roles, &run.roster.members);
    let slots: Vec<_> = members.iter().map(|member| member.slots).collect();
    let placement = Placement::new(roles, &slots).map_err(io::Error::other)?;
    let entry = |&index: &usize| {
        let role: &Role = &roles[index];
        let shares = placement.replicas_of(index).iter().flat_map(|replica| &replica.shares);
        let ready = role.commands.first().and_then(|command| command.ready.as_ref());
        RoleEntry {
            name: &role.name,
            hosts: placement.hosts_of(index).into_iter().map(|it| &*members[it].name).collect(),
            replicas: role.size.replicas(),
            ranks: shares.map(|share| share.ranks).sum(),
            service: role.is_service,
            ready: ready.map(|(ready, _)| match ready {
                Ready::Listens { path: None, .. } => "port",
                Ready::Listens { .. } => "http",
                Ready::Log(_) => "log",
                Ready::Command(_) => "cmd",
            }),
            after: role.after.iter().map(|&other| &*roles[other].name).collect(),
            on_failure: match role.on_failure {
                OnFailure::Replica => "replica",
                OnFailure::Ignore => "ignore",
                _ => "job",
            },
        }
    };
    Ok(placement.order.iter().map(entry).collect())
}

pub(super) fn write(run: &Preview<'_>, out: &mut dyn Write) -> io::Result<()> {
    for (index, role) in entries(run)?.into_iter().enumerate() {
        if index == 0 {
            writeln!(out, "\nroles:")?;
        }
        let ranks = counted(role.ranks as u64, "rank");
        let facts = [
            Some(format!("{ranks} on {}", fold(&role.hosts))),
            (role.replicas > 1).then(|| format!("{} replicas", role.replicas)),
            role.service.then(|| "a service".to_owned()),
            role.ready.map(|kind| format!("ready by {kind}")),
            (!role.after.is_empty()).then(|| format!("after {}", role.after.join(" and "))),
            (role.on_failure != "job").then(|| format!("on failure: {}", role.on_failure)),
        ];
        writeln!(
            out,
            "  {}: {}",
            role.name,
            Vec::from_iter(facts.into_iter().flatten()).join(", ")
        )?;
    }
    Ok(())
}
