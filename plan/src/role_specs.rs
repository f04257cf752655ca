//! What a job of roles cannot be asked for, and each role as a job of one program.

use launch_runner_core::Error;
use launch_runner_core::role::OnFailure;
use launch_runner_core::supervision::Stdin;

use crate::roles::{Field, Part, Role};
use crate::site::Site;
use crate::spec::JobSpec;
use crate::{Caller, Request, Slots, direct, nested, warm};

/// Refuses the options that assume one program, and gives the request what its roles imply.
pub(crate) fn adapt(request: &mut Request) -> Result<(), Error> {
    check_shown_roles(request)?;
    if request.roles.is_empty() {
        return Ok(());
    }
    if request.direct {
        return Err(direct::unsupported("a job of roles"));
    }
    let has_master = request.master_addr.is_some() || request.master_port.is_some();
    let refusals = [
        (request.mpi, "--mpi", "they cannot be one MPI world; leave it out"),
        (
            has_master && !request.is_joining(),
            "--master-addr or --master-port",
            "each replica has a master of its own; choose the network with --interface",
        ),
        (
            matches!(request.supervision.stdin, Stdin::Rank(_)),
            "--stdin RANK",
            "every role has a rank of that number; pass --stdin all, or leave it out",
        ),
        (
            !request.tasks_per_node.is_empty(),
            "srun with several tasks on a node",
            "start one task on each node, or let launch call srun itself",
        ),
    ];
    if let Some((_, what, hint)) = refusals.into_iter().find(|(is_asked, ..)| *is_asked) {
        return Err(Error::usage(format!("{what} cannot be used in a job of roles")).hint(hint));
    }
    request.supervision.without_mpi = true;
    let restarts_alone = |role: &&Role| role.on_failure == OnFailure::Replica;
    if let Some(Role { name, location, .. }) = request.roles.iter().find(restarts_alone)
        && request.supervision.max_restarts == 0
    {
        let warning = format!("{location}: role {name} will not restart, since max-restarts is 0");
        request.warnings.push(warning);
    }
    request.warnings.extend(request.roles.iter().flat_map(|it| doubtful_ports(it, &request.roles)));
    Ok(())
}

/// Warns of each other role whose port `role` is given, if that port is probably not what was meant.
fn doubtful_ports(role: &Role, roles: &[Role]) -> Vec<String> {
    let uses = |other, field| {
        role.parts()
            .any(|part| matches!(*part, Part::OfRole(it, its) if (it, its) == (other, field)))
    };
    let doubt = |(index, other): (usize, &Role)| {
        let (name, uses_port) = (&other.name, uses(index, Field::Port));
        let has_exited = !other.is_service && role.after.contains(&index);
        if has_exited && (uses_port || uses(index, Field::Endpoints)) {
            return Some(format!(
                "is given the port of {name}, but starts only when {name} has exited\n\
                 hint: if {name} is a server, give it `service = true`"
            ));
        }
        (uses_port && other.size.replicas() > 1 && other.name != role.name).then(|| {
            format!(
                "is given only the first replica's port by ${{{name}.port}}\n\
                 hint: ${{{name}.endpoints}} lists every replica"
            )
        })
    };
    let doubts = roles.iter().enumerate().filter_map(doubt);
    doubts.map(|doubt| format!("{}: role {} {doubt}", role.location, role.name)).collect()
}

fn check_shown_roles(request: &Request) -> Result<(), Error> {
    for (shown, _) in &request.supervision.show_roles {
        let role = request.roles.iter().find(|role| role.name == shown.role);
        if role.is_none_or(|role| shown.number.is_some_and(|it| it >= role.size.replicas())) {
            let hint = match request.role_names().join(", ") {
                names if names.is_empty() => "give ranks such as 0,4-7, or all, or none".to_owned(),
                names => format!("the roles are {names}, and replicas count from 0"),
            };
            return Err(Error::usage(format!("--show: the job has no role {shown}")).hint(hint));
        }
    }
    Ok(())
}

/// `role` as if it were the only program of `job`. Its arguments are added when it is planned.
pub(crate) fn of(
    role: &Role,
    job: &Request,
    caller: &Caller,
    site: &Site,
) -> Result<JobSpec, Error> {
    let (options, mut own) = (role.options.clone(), Request { roles: Vec::new(), ..job.clone() });
    own.program = options.program;
    own.slots = role.size.ranks.or(role.size.beside.map(|_| 1)).map(Slots::Exactly).or(own.slots);
    own.cwd = options.cwd.or(own.cwd);
    own.python = options.python.or(own.python);
    own.setup = options.setup.or(own.setup);
    own.frameworks = options.frameworks.unwrap_or(own.frameworks);
    own.store = options.store.unwrap_or(own.store);
    // The job's `--warm` is for those of its roles that are Python programs.
    own.warm = options.warm.unwrap_or(own.warm && warm::check(&own, site).is_ok());
    (own.master_addr, own.master_port) = (None, None);
    for command in &role.commands {
        own.args =
            command.words.iter().map(|word| word.literal().unwrap_or_default().into()).collect();
        for (name, value) in command.env.iter().filter_map(|(name, it)| Some((name, it.literal()?)))
        {
            own.env.set(name.to_owned(), value);
        }
    }
    nested::refuse(&own).map_err(|error| error.at(&role.location))?;
    own.args.clear();
    JobSpec::new(&own, caller, site.clone()).map_err(|error| error.at(&role.location))
}
