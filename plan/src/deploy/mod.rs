//! vllm-ascend's multi-node YAML files, as jobs whose processes are servers and a proxy.
//!
//! A file in any of its three forms is read into one description of a service, with gaps for
//! addresses and interfaces. A framework fills those in once the hosts have checked in.

mod benchmarks;
mod fields;
mod groups;
mod node;
mod per_node;
mod per_rank;
mod placement;
mod problem;
mod processes;
mod rank_table;
mod reader;
mod scalar;
mod service;
mod template;
#[cfg(test)]
mod tests;
mod words;
mod yaml;

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use launch_runner_core::env::Edits;
use launch_runner_core::limits::MAX_HOSTS;
use launch_runner_core::{Error, ErrorKind};
use sha2::{Digest, Sha256};

use self::fields::{Field, Fields};
use self::problem::{Notes, Problem};
use self::processes::Processes;
use self::reader::Reader;
use self::service::Service;
use self::template::Budget;
use crate::{Caller, Program, Request, Slots, WhenReady};

/// The longest value that Linux lets one variable have, less room for its name.
const MAX_VARIABLE_BYTES: usize = (128 << 10) - 64;

/// A deploy file, and what the command line adds to it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Deployment {
    /// What messages call the file.
    pub source: String,
    /// Its text.
    pub text: String,
    /// A command to run once the service is ready, after which the service is stopped.
    pub command: Vec<OsString>,
    /// How long each process has to become healthy. The default depends on the file's form.
    pub health_timeout: Option<Duration>,
    /// The addresses of this machine, by which it finds its place among `cluster_hosts`.
    pub own_addresses: Vec<IpAddr>,
}

impl Deployment {
    /// The file called `source`, which holds `text`.
    pub fn new(source: impl Into<String>, text: impl Into<String>) -> Self {
        Self { source: source.into(), text: text.into(), ..Self::default() }
    }

    /// Makes `request`, which holds the user's options and no program, run this deployment.
    pub fn apply(&self, request: &mut Request, caller: &Caller) -> Result<(), Error> {
        let in_file = |problem: Problem| problem.in_file(&self.source);
        let (mut file, notes) = File::parse(&self.text, &request.env).map_err(in_file)?;
        request.warnings.extend(notes.in_file(&self.source));
        if request.slots.is_some_and(|slots| slots != Slots::Exactly(1)) {
            return Err(Error::usage("--nproc-per-node does not apply to a deployment")
                .hint("the file says which servers each node runs"));
        }
        placement::place(&file, self, request, caller)?;
        request.when_ready = self.when_ready(&file)?;
        let follows = request.supervision.join.as_ref().is_some_and(|join| join.lead != Some(true));
        if let Some(program) = self.command.first().filter(|_| !follows && !request.dry_run) {
            check_command(program, caller)?;
        }

        if let Some(limit) = self.health_timeout.or(request.supervision.start_timeout) {
            file.service.patience = limit;
            file.service.proxy.iter_mut().for_each(|proxy| proxy.patience = limit);
        }
        request.program = Program::None;
        request.slots = Some(Slots::Exactly(1));
        request.supervision.without_mpi = true;
        request.frameworks =
            vec![Arc::new(Processes::new(file.service, file.cluster_hosts, request))];
        Ok(())
    }

    fn when_ready(&self, file: &File) -> Result<Option<WhenReady>, Error> {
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

    /// A name that only the readers of this very file share.
    fn fingerprint(&self) -> String {
        format!("deploy-{:.12x}", Sha256::digest(&self.text))
    }
}

/// A model may load for an hour, which is too long to wait to learn of a typo.
fn check_command(program: &OsStr, caller: &Caller) -> Result<(), Error> {
    let search = caller.var_os("PATH").unwrap_or("/usr/bin:/bin".as_ref());
    if which::which_in(program, Some(search), &caller.cwd).is_ok() {
        return Ok(());
    }
    let (name, is_file) = (program.display(), caller.cwd.join(program).is_file());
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    /// `deployment`, with `env_common` for all nodes.
    Original,
    /// `deployment`, with `envs` on each node.
    InternalDp,
    /// `routing`, `config` and `templates`.
    ExternalDp,
}

impl Form {
    fn of(root: &mut Fields<'_>) -> Self {
        if !root.has("deployment")
            && ["routing", "config", "templates"].iter().any(|key| root.has(key))
        {
            return Self::ExternalDp;
        }
        let entries = root.optional("deployment").and_then(|field| field.list().ok());
        let has_envs = |entry: &Field<'_>| entry.map().is_ok_and(|fields| fields.has("envs"));
        if entries.iter().flatten().any(has_envs) { Self::InternalDp } else { Self::Original }
    }
}

/// A file that has been checked.
#[derive(Debug)]
struct File {
    test_name: String,
    model: String,
    /// As JSON.
    benchmarks: String,
    /// The line that gives the number of nodes.
    count_line: usize,
    /// One address for each node, or none.
    cluster_hosts: Vec<IpAddr>,
    service: Service,
}

impl File {
    /// Reads `text`. A variable that `env` sets keeps that value, whatever the file says.
    fn parse(text: &str, env: &Edits) -> problem::Result<(Self, Notes)> {
        let mut notes = Notes::default();
        let tree = yaml::parse(text, &mut notes)?;
        let mut root = Field::root(&tree).map()?;
        let form = Form::of(&mut root);

        // Only the first form has defaults for these.
        let mut basic = |key| match form {
            Form::Original => Ok(root.optional(key)),
            Form::InternalDp | Form::ExternalDp => root.required(key).map(Some),
        };
        let model = basic("model")?.map_or(Ok("default_model"), |field| field.text())?.to_owned();
        let count = basic("num_nodes")?;
        let most = MAX_HOSTS as u32;
        let nodes = count.as_ref().map_or(Ok(2), |field| field.whole(1..=most))? as usize;
        let npu_per_node = basic("npu_per_node")?.map_or(Ok(16), |field| field.whole(1..=most))?;
        let test_name =
            root.optional("test_name").map_or(Ok("default_test"), |field| field.text())?;

        let (budget, overrides) = (Budget::default(), reader::overrides(env));
        let mut reader = Reader { model, nodes, npu_per_node, notes, budget, overrides };
        let service = match form {
            Form::ExternalDp => per_rank::read(&mut root, &mut reader)?,
            Form::Original | Form::InternalDp => per_node::read(&mut root, form, &mut reader)?,
        };
        let Reader { model, mut notes, .. } = reader;

        let cluster_hosts = cluster_hosts(root.optional("cluster_hosts"), nodes)?;
        let benchmarks = benchmarks::to_json(root.optional("benchmarks"), &mut notes)?;
        if let Some(field) = root.optional("special_dependencies")
            && field.map()?.all().next().is_some()
        {
            field.note(
                &mut notes,
                "is not installed by launch: put it in the image, or use --setup",
            );
        }
        if let Some(field) = root.optional("kv_pool") {
            field.note(&mut notes, "is ignored: its cache service is not started or configured");
        }
        root.finish(&mut notes);

        let count_line = count.map_or(tree.line, |field| field.line);
        let test_name = test_name.to_owned();
        Ok((Self { test_name, model, benchmarks, count_line, cluster_hosts, service }, notes))
    }
}

fn cluster_hosts(field: Option<Field<'_>>, nodes: usize) -> problem::Result<Vec<IpAddr>> {
    let Some(field) = field.filter(|field| !field.list().is_ok_and(|items| items.is_empty()))
    else {
        return Ok(Vec::new());
    };
    let mut seen = HashSet::new();
    let address = |item: &Field<'_>| match item.text().ok().and_then(|text| text.parse().ok()) {
        Some(address) if seen.insert(address) => Ok(address),
        Some(address) => Err(item.problem(format_args!("repeats {address}"))),
        None => Err(item.expected("an IP address").hint("give host names with --hosts")),
    };
    field.per_node(nodes)?.iter().map(address).collect()
}
