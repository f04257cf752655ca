//! What Slurm's tasks, Kubeflow's pods and the other platforms have in common.

use std::ops::RangeInclusive;

use launch_runner_core::Error;

use crate::{Caller, Request};

/// Where jobs share hosts, a head listens on one of these ports. They are below torchrun's ports
/// and the kernel's ephemeral range.
const FIRST_PORT: u64 = 20_000;
const PORTS: u64 = 8_999;

/// The head's port for the job whose id gives the number `key`.
pub(super) fn derived_port(key: u64) -> u16 {
    u16::try_from(FIRST_PORT + key % PORTS).unwrap_or(u16::MAX)
}

/// The value of a variable that must be a whole number if it is set.
pub(super) fn number<T: std::str::FromStr>(
    caller: &Caller,
    name: &str,
) -> Result<Option<T>, Error> {
    let Some(value) = caller.var_os(name) else { return Ok(None) };
    match value.to_str().and_then(|text| text.trim().parse().ok()) {
        Some(number) => Ok(Some(number)),
        None => Err(Error::usage(format!("{name} is {value:?}: expected a number"))
            .hint("launch reads it to find its peers; unset it if there are none")),
    }
}

/// The range of sizes for a job that was started on `hosts` hosts. Hosts beyond the range are
/// spares. `description` names the platform's job in errors.
pub(super) fn job_size(
    request: &Request,
    hosts: u32,
    description: &str,
) -> Result<RangeInclusive<u32>, Error> {
    let Some(asked) = &request.supervision.nodes else { return Ok(hosts..=hosts) };
    if *asked.start() > hosts {
        let min = asked.start();
        return Err(Error::usage(format!(
            "--num-nodes asks for {min} hosts, but {description} has {hosts}"
        ))
        .hint("drop --num-nodes, or start more"));
    }
    Ok(*asked.start()..=hosts.min(*asked.end()))
}
