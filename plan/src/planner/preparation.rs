//! What a host makes ready before any process starts.

use launch_cluster::devices::MASKS;
use launch_runner_core::env::Edits;
use launch_runner_core::process::Preparation;
use launch_runner_core::role::RolePreparation;

use crate::Bind;
use crate::roles::Role;
use crate::spec::JobSpec;

/// A host whose slots are not known finds ports for at most this many replicas of each role.
const MOST_SHARES_ASSUMED: u32 = 64;

/// A host's preparation, with `forwarded` as the changes to its agent's environment.
pub(crate) fn preparation(spec: &JobSpec, listed_at: usize, forwarded: Edits) -> Preparation {
    let mut preparation = Preparation::default();
    preparation.cwd = Some(spec.command.cwd.clone().into());
    preparation.cwd_optional = spec.cwd_optional;
    preparation.forwarded = forwarded;
    preparation.setup.clone_from(&spec.setup);
    preparation.env.clone_from(&spec.env);
    preparation.needs = spec.command.needs();
    // After a restart any host may run rank 0, so every host finds a master port.
    preparation.ports = 1;
    preparation.check_ports.extend(spec.port_to_check());
    preparation.facts.topology = spec.bind != Bind::None;
    if spec.site.is_scheduled() {
        preparation.facts.variables.extend(MASKS.map(String::from));
    }
    for framework in &spec.frameworks {
        framework.prepare(listed_at, spec.slots.known_count(listed_at), &mut preparation);
    }
    if let Some(store) = &spec.store {
        store.prepare(&mut preparation);
    }
    for (role, own_spec) in spec.roles.iter().zip(&spec.role_specs) {
        add_role(role, own_spec, spec, listed_at, &mut preparation);
    }
    preparation
}

/// After a restart any host may run any role, so every host gets ready for all of them.
fn add_role(
    role: &Role,
    own: &JobSpec,
    job: &JobSpec,
    listed_at: usize,
    preparation: &mut Preparation,
) {
    let slots = job.slots.known_count(listed_at).filter(|_| role.size.beside.is_none());
    let shares = role.size.replicas().min(slots.unwrap_or(MOST_SHARES_ASSUMED));
    let ports =
        u16::try_from(shares).unwrap_or(u16::MAX).saturating_mul(ports_of_share(own, listed_at));
    let ports = preparation.ports.saturating_add(ports);
    for framework in &own.frameworks {
        framework.prepare(listed_at, own.slots.known_count(listed_at), preparation);
    }
    preparation.ports = ports;
    preparation.check_ports.extend(role.fixed_ports());

    let (mut prepared, mut of_store) = (RolePreparation::default(), Preparation::default());
    // With `--sync` the folder must be relative, so that it is in each host's copy.
    let synced = job.supervision.sync.as_ref().and_then(|it| own.command.cwd.strip_prefix(it).ok());
    prepared.cwd = role.options.cwd.as_ref().map(|_| synced.unwrap_or(&own.command.cwd).into());
    prepared.setup.clone_from(&role.options.setup);
    for (name, value) in role.commands.iter().flat_map(|command| command.env.iter()) {
        // The others are known only once the roles have been placed.
        if let Some(value) = value.literal() {
            prepared.env.set(name.to_owned(), value);
        }
    }
    prepared.needs = own.command.needs();
    own.store.iter().for_each(|store| store.prepare(&mut of_store));
    prepared.topics = of_store.facts.topics;
    preparation.roles.insert(role.name.clone(), prepared);
}

/// How many ports a replica takes on one host: its master's, its `${port}`, and its frameworks'.
pub(super) fn ports_of_share(role: &JobSpec, listed_at: usize) -> u16 {
    let mut preparation = Preparation::default();
    for framework in &role.frameworks {
        framework.prepare(listed_at, role.slots.known_count(listed_at), &mut preparation);
    }
    preparation.ports.saturating_add(2)
}
