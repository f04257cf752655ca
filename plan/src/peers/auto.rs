//! `--join auto`, and the warning for a job that probably needed it.

use std::ops::RangeInclusive;

use launch_runner_core::Error;

use super::common::{derived_port, job_size};
use super::platforms::{PLATFORMS, Place, Platform};
use crate::{Caller, Program, Request, backends};

/// The head's port where each job has hosts of its own. It is the one that torchrun meets at.
const FIXED_PORT: u16 = 29_400;

/// Makes `request` this host's part of the job that a platform has started. A job of one host is
/// left unjoined, and so opens no port.
pub(super) fn join(request: &mut Request, caller: &Caller) -> Result<(), Error> {
    if super::is_rank(caller) {
        request.warnings.push("--join auto is ignored in a rank of another job".into());
        return Ok(());
    }
    // A joined job is local in any case, and naming that would keep tasks and pods from joining.
    request.launcher.take_if(|name| backends::capabilities(name).local_only);
    super::detect_unasked(request, caller)?;
    if request.supervision.join.is_some() || super::kubeflow::is_pod(caller)? {
        return Ok(());
    }
    match Platform::of(caller) {
        Some(platform) => join_on(platform, request, caller),
        // The only task of an srun is a job of one host.
        None if super::is_placed(caller)? => Ok(()),
        None => Err(no_platform()),
    }
}

fn join_on(platform: &Platform, request: &mut Request, caller: &Caller) -> Result<(), Error> {
    let Place { index, hosts } = (platform.place)(caller)?;
    let size = match hosts {
        Some(hosts) => job_size(request, hosts, platform.description)?,
        None => asked_size(request, index, platform.description)?,
    };
    let max = *size.end();
    request.supervision.nodes = Some(size);
    if hosts.unwrap_or(max) == 1 {
        return Ok(());
    }

    let mut join = crate::join::new(caller);
    join.host = match &request.master_addr {
        Some(address) => address.clone(),
        None => (platform.head)(caller)?,
    };
    let ids: Vec<_> = platform.job_ids.iter().filter_map(|name| caller.var(name)).collect();
    join.port = if ids.is_empty() { FIXED_PORT } else { port_of(&ids.concat()) };
    join.replaces_instances = platform.replaces_hosts;
    join.lend_port = request.master_port == Some(join.port);
    // The head's name may not resolve yet, so the head cannot wait to recognise its own address.
    join.lead = Some(index == 0);
    // The hosts beyond the job's size are spares, which take whichever place is free.
    join.node_rank = (index < max).then_some(index);
    // DNS may still give an old pod's address, which another job's head may have now.
    join.name = format!("{} {}", join.host, ids.join(" "));
    request.supervision.join = Some(join);
    if request.interfaces.is_empty() {
        request
            .interfaces
            .extend(platform.interface.and_then(|name| caller.var(name)).map(Into::into));
    }
    Ok(())
}

/// `--num-nodes`, for a platform that does not say how many hosts it has started.
fn asked_size(
    request: &Request,
    index: u32,
    description: &str,
) -> Result<RangeInclusive<u32>, Error> {
    let Some(size) = request.supervision.nodes.clone() else {
        return Err(Error::usage(format!(
            "{description} does not tell its pods how many they are"
        ))
        .hint("add --num-nodes N, with the number of pods that run at once"));
    };
    let max = *size.end();
    // The head of a job of one host cannot know that there are other pods, so it does not listen.
    let can_use_spares = max > 1 && (request.supervision.max_restarts > 0 || *size.start() < max);
    if index >= max && !can_use_spares {
        return Err(Error::usage(format!(
            "this is pod {index} of {description}, counted from 0, but --num-nodes is {max}"
        ))
        .hint(
            "give --num-nodes the number of pods; spare pods need --max-restarts and a job of at \
             least two hosts",
        ));
    }
    Ok(size)
}

/// A port that every host derives alike from a job's id. Consecutive ids get different ones.
fn port_of(id: &str) -> u16 {
    derived_port(id.bytes().fold(0, |hash, byte| hash.wrapping_mul(257).wrapping_add(byte.into())))
}

fn no_platform() -> Error {
    let markers = PLATFORMS.each_ref().map(|platform| platform.marker).join(", ");
    Error::usage(format!(
        "--join auto found no platform: this is no task of srun and no pod of Kubeflow, and none \
         of {markers} is set"
    ))
    .hint("use --join HOST:PORT and --num-nodes, or --hosts localhost in its place to run alone")
}

/// The warning for a job of one host on a platform that has started several. `request` must have
/// its final hosts.
///
/// Only the first host that can tell gets it, so that a job's logs have it once. Variables that are
/// not valid give no warning and no error, since nobody has asked for them to be read.
pub(crate) fn warning_if_alone(request: &Request, caller: &Caller) -> Option<String> {
    let is_alone = request.hosts.len() == 1 && !request.is_joining();
    if !is_alone || request.program == Program::None || super::is_rank(caller) {
        return None;
    }
    let platform = Platform::of(caller)?;
    let (hosts, options) = match (platform.place)(caller).ok()? {
        Place { index: 0, hosts: Some(hosts @ 2..) } => (hosts.to_string(), ""),
        Place { index: 1, hosts: None } => ("several".into(), " --num-nodes N"),
        _ => return None,
    };
    Some(format!(
        "{} has {hosts} hosts, but launch is running a job of one host: to make them one job, run \
         `launch --join auto{options}` on each",
        platform.description
    ))
}
