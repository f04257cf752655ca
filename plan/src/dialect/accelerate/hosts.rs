//! Which hosts an `accelerate launch` command means, and how many processes each runs.

use std::ffi::OsString;

use launch_cluster::discover::Source;
use launch_runner_core::Error;
use launch_runner_core::limits::{MAX_HOSTS, MAX_RANKS};

use super::config::Settings;
use crate::dialect::deepspeed;
use crate::flag_values::FlagValues;
use crate::{Caller, Request, Slots, Translation, join, peers};

const DEFAULT_PORT: u16 = 29500;

/// The job's size, as Accelerate was told it.
#[derive(Debug)]
pub(super) struct Size {
    pub machines: u32,
    /// The processes of all hosts. Without it, each host runs one for each of its slots.
    pub total: Option<u32>,
    /// Whether options of `launch` say where the job runs.
    pub is_placed: bool,
}

/// Whether options of `launch`, before the program, say where the job runs.
pub(super) fn is_placed(request: &Request) -> bool {
    let supervision = &request.supervision;
    !request.hosts.is_empty()
        || request.launcher.is_some()
        || request.filters.flag().is_some()
        || request.is_joining()
        || supervision.nodes.is_some()
}

/// Sets the hosts, the master and the slots of `request`. Hosts that are not named here are
/// discovered later, as for any job.
pub(super) fn apply(
    settings: &Settings,
    caller: &Caller,
    request: &mut Request,
) -> Result<Size, Error> {
    let mut size = Size {
        machines: settings.count("--num_machines", MAX_HOSTS as u64)?.unwrap_or(1),
        total: settings.count("--num_processes", MAX_RANKS)?,
        is_placed: is_placed(request),
    };
    let is_typed = |name| settings.flags.is_set(name);
    let may_choose = size.machines > 1 && !size.is_placed;
    let listed = if may_choose { deepspeed_hosts(settings, caller)? } else { None };
    let is_nossh = settings.is("--deepspeed_multinode_launcher", "nossh");
    let first_listed = listed.as_ref().and_then(|listed| listed.hosts.first()).filter(|_| is_nossh);
    let main = || {
        let main = settings.address("--main_process_ip")?;
        Ok::<_, Error>(main.or_else(|| first_listed.map(|host| host.name.clone())))
    };
    if may_choose
        && (listed.is_none() || is_nossh)
        && is_started_on_each_host(settings, caller)?
        && let Some(main) = main()?
    {
        join_others(settings, main, size.machines, caller, request)?;
    } else {
        if let Some(listed) = listed.filter(|_| !is_nossh) {
            take_hosts(*listed, request);
        } else if is_typed("--num_machines") {
            use_machines(size.machines, caller, request)?;
        }
        // The file's address is that of the hosts which it was written for.
        request.master_addr =
            request.master_addr.take().or(settings.flags.address("--main_process_ip")?);
    }

    if let Some(total) = size.total.filter(|_| request.chosen_slots.is_empty()) {
        let has_other_slots = size.is_placed
            && request.hosts.len() != size.machines as usize
            && request.hosts.iter().any(|host| host.slots.is_some());
        let each = Some(Slots::Exactly((total / size.machines).max(1)));
        match (is_typed("--num_machines"), is_typed("--num_processes")) {
            (true, _) => request.slots = each,
            // It is divided once the hosts are known.
            (false, true) => {}
            // The file describes a job of its own number of machines, which is scaled to these.
            (false, false) => {
                size.total = None;
                request.slots = each.filter(|_| !has_other_slots);
            }
        }
    } else if !is_typed("--num_processes") {
        size.total = None;
    }
    Ok(size)
}

/// Whether the user or a script starts this command on every host, as Accelerate expects. In a
/// scheduler's job, only flags say so: a file that all hosts share cannot give each its own rank.
fn is_started_on_each_host(settings: &Settings, caller: &Caller) -> Result<bool, Error> {
    let flags = &settings.flags;
    Ok(if flags.is_set("--machine_rank") {
        true
    } else if peers::is_one_of_several(caller)? {
        is_c10d(settings)
    } else {
        let is_batch_script = Source::detect(&caller.env).is_some() && !peers::is_placed(caller)?;
        flags.is_set("--main_process_ip") || !is_batch_script
    })
}

/// Accelerate never takes the backend from the file, because the flag has a default.
fn is_c10d(settings: &Settings) -> bool {
    settings.flags.raw("--rdzv_backend").is_some_and(|backend| backend == "c10d")
}

fn join_others(
    settings: &Settings,
    main: String,
    machines: u32,
    caller: &Caller,
    request: &mut Request,
) -> Result<(), Error> {
    let mut join = join::new(caller);
    let port =
        settings.parsed_with("--main_process_port", "a port that all hosts know", |text| {
            text.trim().parse().ok().filter(|port| *port != 0)
        })?;
    join.port = port.unwrap_or(DEFAULT_PORT);
    join.lend_port = true;
    join.host.clone_from(&main);
    // Under c10d the hosts get their places as they meet, so scripts give all the same rank.
    if !is_c10d(settings) {
        let expected = format!("less than the number of machines, {machines}");
        let rank = settings.parsed_with("--machine_rank", &expected, |text| {
            text.trim().parse().ok().filter(|rank| *rank < machines)
        })?;
        join.node_rank = Some(rank.unwrap_or(0));
    }
    (request.master_addr, request.master_port) = (Some(main), Some(join.port));
    request.supervision.join = Some(join);
    request.supervision.nodes = Some(machines..=machines);
    Ok(())
}

/// Gives the job the number of hosts that `--num_machines` asks for. More hosts are spares.
fn use_machines(machines: u32, caller: &Caller, request: &mut Request) -> Result<(), Error> {
    let is_placed = is_placed(request);
    let has_hosts =
        is_placed || Source::detect(&caller.env).is_some() || peers::is_one_of_several(caller)?;
    if machines == 1 && !is_placed {
        request.launcher = Some("local".into());
    } else if has_hosts {
        request.supervision.nodes.get_or_insert(machines..=machines);
    }
    Ok(())
}

/// The job that `deepspeed` would make of its hostfile, if Accelerate would call it to start the
/// other hosts.
fn deepspeed_hosts(settings: &Settings, caller: &Caller) -> Result<Option<Box<Request>>, Error> {
    let launcher = settings.text("--deepspeed_multinode_launcher")?.unwrap_or("pdsh");
    if !settings.uses_deepspeed()
        || launcher == "standard"
        || settings.raw("--deepspeed_hostfile").is_none()
        || peers::is_one_of_several(caller)?
    {
        return Ok(None);
    }
    let launcher = if launcher == "nossh" { "ssh" } else { launcher };
    let mut args: Vec<OsString> = vec![format!("--launcher={launcher}").into()];
    for (flag, setting) in [
        ("--hostfile=", "--deepspeed_hostfile"),
        ("--include=", "--deepspeed_inclusion_filter"),
        ("--exclude=", "--deepspeed_exclusion_filter"),
    ] {
        args.extend(settings.raw(setting).map(|value| [flag.as_ref(), value].join("".as_ref())));
    }
    args.push("accelerate".into());
    match deepspeed::translate(&args, caller)? {
        Translation::Run(request) => Ok(Some(request)),
        Translation::Print(_) => Ok(None),
    }
}

fn take_hosts(mut listed: Request, request: &mut Request) {
    request.launcher = listed.launcher;
    request.hosts = listed.hosts;
    request.chosen_slots = listed.chosen_slots;
    request.excluded_slots = listed.excluded_slots;
    request.warnings.append(&mut listed.warnings);
    // These come from `.deepspeed_env`, and the user's own options win.
    listed.env.extend(&request.env);
    request.env = listed.env;
}
