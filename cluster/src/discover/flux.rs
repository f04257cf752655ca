//! The hosts of a Flux job, which no variable lists.

use launch_runner_core::Error;
use launch_runner_core::env::Environment;

use crate::{hostlist, tool};

const COMMAND: &str = "`flux hostlist -e local`";

/// Asks Flux for the first host of the job that has this environment.
pub fn first_host(environment: &Environment) -> Result<String, Error> {
    let failed = |why: &str| {
        Error::usage(format!("{COMMAND} failed: {why}"))
            .hint("put flux on PATH, or name the job's first host with --master-addr")
    };
    let hosts = tool::output("flux", &["hostlist", "-e", "local"], environment)
        .map_err(|why| failed(&why))?;
    let first = hosts.split_whitespace().next().ok_or_else(|| failed("it printed no host"))?;
    hostlist::check_name(first).map_err(|error| error.at(COMMAND))?;
    Ok(first.to_owned())
}
