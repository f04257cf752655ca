//! vllm-ascend's multi-node YAML files, as jobs whose processes are servers and a proxy.
//!
//! A file in any of its three forms is read into one description of a service, with placeholders
//! for addresses, interfaces and devices. That is translated into two roles, the servers and the
//! proxy, which the same code plans as it does the roles of a settings file.

mod addresses;
mod benchmarks;
mod context;
mod fields;
mod file;
mod form;
mod groups;
mod per_node;
mod per_rank;
mod placement;
mod problem;
mod processes;
mod rank_table;
mod references;
mod resolved;
mod roles;
mod scalar;
mod service;
#[cfg(test)]
mod tests;
mod words;
mod yaml;

use std::ffi::{OsStr, OsString};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use launch_runner_core::env::Edits;
use launch_runner_core::{Capabilities, Error, ErrorKind};

use self::file::DeployFile;
use self::problem::Problem;
use self::resolved::ResolvedService;
use crate::slots::{check_named_ranks, check_ranks};
use crate::{Caller, Program, Request, Slots, WhenReady};

/// The longest value that Linux lets one variable have, less room for its name.
const MAX_VARIABLE_BYTES: usize = (128 << 10) - 64;

/// A deploy file, and what the command line adds to it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Deployment {
    /// The file's name, for messages.
    pub source: String,
    /// Its text.
    pub text: String,
    /// A command to run once the service is ready, after which the service is stopped.
    pub command: Vec<OsString>,
    /// How long each process has to become healthy. The default depends on the file's form.
    pub health_timeout: Option<Duration>,
    /// The addresses of this machine, which tell it which of `cluster_hosts` it is.
    pub own_addresses: Vec<IpAddr>,
    /// What the backend that the request names can do. It is needed for one that chooses its hosts.
    pub backend: Option<Capabilities>,
}

impl Deployment {
    /// The file called `source`, which holds `text`.
    pub fn new(source: impl Into<String>, text: impl Into<String>) -> Self {
        Self { source: source.into(), text: text.into(), ..Self::default() }
    }

    /// Makes `request`, which holds the user's options and no program, run this deployment.
    pub fn apply(&self, request: &mut Request, caller: &Caller) -> Result<(), Error> {
        let in_file = |problem: Problem| problem.in_file(&self.source);
        let (mut file, warnings) = DeployFile::parse(&self.text, &request.env).map_err(in_file)?;
        request.warnings.extend(warnings.in_file(&self.source));
        if request.slots.is_some_and(|slots| slots != Slots::Exactly(1)) {
            return Err(Error::usage("--nproc-per-node does not apply to a deployment")
                .hint("the file says which servers each node runs"));
        }
        let servers = file.service.nodes.iter().map(|servers| servers.len() as u64).sum();
        check_named_ranks(&request.supervision, check_ranks(servers)?)
            .map_err(|error| error.hint("each server is one rank, and ranks count from 0"))?;
        let input = placement::Input {
            file: &file,
            file_name: &self.source,
            text: &self.text,
            own_addresses: &self.own_addresses,
        };
        placement::place(&input, request, caller, self.backend)?;
        request.when_ready = self.when_ready(&file)?;
        let is_follower =
            request.supervision.join.as_ref().is_some_and(|join| join.lead != Some(true));
        if let Some(program) = self.command.first().filter(|_| !is_follower && !request.dry_run) {
            check_command(program, caller)?;
        }

        if let Some(limit) = self.health_timeout.or(request.supervision.start_timeout) {
            file.service.health_timeout = limit;
            if let Some(proxy) = &mut file.service.proxy {
                proxy.health_timeout = limit;
            }
        }
        request.program = Program::None;
        request.slots = Some(Slots::Exactly(1));
        request.supervision.without_mpi = true;
        request.frameworks = vec![Arc::new(ResolvedService::new(
            file.service,
            file.cluster_hosts,
            request,
            caller,
        )?)];
        Ok(())
    }

    fn when_ready(&self, file: &DeployFile) -> Result<Option<WhenReady>, Error> {
        if self.command.is_empty() {
            return Ok(None);
        }
        if file.benchmarks.len() > MAX_VARIABLE_BYTES {
            return Err(Error::usage("`benchmarks` is past the 128 KiB that a variable can hold")
                .at(&self.source)
                .hint("split the entries over several files"));
        }
        let mut env = Edits::default();
        env.set("LAUNCH_MODEL", &file.model);
        env.set("LAUNCH_TEST_NAME", &file.test_name);
        env.set("LAUNCH_BENCHMARKS", &file.benchmarks);
        Ok(Some(WhenReady { argv: self.command.clone(), env }))
    }
}

/// Checks now that the command exists, because it will run only after the model has loaded, which
/// may take an hour.
fn check_command(program: &OsStr, caller: &Caller) -> Result<(), Error> {
    if caller.which(program).is_some() {
        return Ok(());
    }
    let name = program.display();
    let is_file = caller.cwd.join(program).is_file();
    Err(if is_file && program.as_encoded_bytes().contains(&b'/') {
        Error::new(ErrorKind::NotExecutable, format!("the command {name} cannot be executed"))
            .hint("make it executable with `chmod +x`, or name its interpreter before it")
    } else {
        let hint = match is_file {
            true => format!("write ./{name}, or name its interpreter before it"),
            false => "it runs on this machine: check its name, and PATH".to_owned(),
        };
        Error::new(ErrorKind::NotFound, format!("the command {name} was not found")).hint(hint)
    })
}
