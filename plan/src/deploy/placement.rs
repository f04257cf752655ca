//! Which machines are the nodes, and whether this instance starts them all or is one of them.

use std::net::IpAddr;

use launch_cluster::discover::{Source, lws};
use launch_runner_core::{Capabilities, Error, Host};
use sha2::{Digest, Sha256};

use super::file::DeployFile;
use crate::{Caller, Request, backends, join, peers};

/// vllm-ascend's own launcher uses this port, so a cluster that runs these files has it open.
const JOIN_PORT: u16 = 5333;

/// What decides which machines are the nodes.
pub(super) struct Input<'a> {
    pub file: &'a DeployFile,
    /// The file's name, for messages.
    pub file_name: &'a str,
    /// The file's text. Only instances that read the same text join one another.
    pub text: &'a str,
    /// The addresses of this machine.
    pub own_addresses: &'a [IpAddr],
}

/// Gives `request` its hosts, or makes it one instance of a joined job.
pub(super) fn place(
    input: &Input<'_>,
    request: &mut Request,
    caller: &Caller,
    backend: Option<Capabilities>,
) -> Result<(), Error> {
    let file = input.file;
    let nodes = file.service.nodes.len();
    let count = nodes as u32;
    let wrong_count = |fact: String| {
        Error::usage(format!("`num_nodes` is {nodes}, but {fact}"))
            .at(format_args!("{}:{}", input.file_name, file.count_line))
    };
    if request.supervision.nodes.as_ref().is_some_and(|asked| *asked != (count..=count)) {
        return Err(wrong_count("--num-nodes says otherwise".into()).hint("leave out --num-nodes"));
    }

    let source = Source::detect(&caller.env);
    let launcher = backend.or_else(|| request.launcher.as_deref().map(backends::capabilities));
    let is_scheduled = launcher.is_some_and(|can| can.chooses_hosts)
        || source.as_ref().is_some_and(|source| *source != Source::Lws);
    // Naming a backend asks this machine to start the others, even where it is a node itself.
    let starts_all =
        is_scheduled || !request.hosts.is_empty() || launcher.is_some_and(|can| !can.local_only);
    if !starts_all && let Some((index, names)) = own_node(input, caller, wrong_count)? {
        join_as(index, names, input, request, caller);
    } else if peers::reason_to_skip(request, caller).is_none() {
        peers::detect(request, caller)?;
    }
    let started = request.supervision.nodes.replace(count..=count);
    if request.supervision.join.is_some() {
        return match started.map(|started| *started.end()) {
            Some(started) if started != count => {
                Err(wrong_count(format!("this command was started on {started}"))
                    .hint("start it once on each node"))
            }
            _ => Ok(()),
        };
    }

    if request.hosts.is_empty() {
        if !file.cluster_hosts.is_empty() && !is_scheduled {
            request.hosts = listed_names(file).into_iter().map(Host::named).collect();
        } else if let Some(source) = &source {
            request.hosts = source.hosts(&caller.env)?;
        } else if nodes > 1 && !is_scheduled {
            if !request.dry_run {
                return Err(wrong_count("no hosts were given".into())
                    .hint("add --hosts or -H, or run this in every pod of a LeaderWorkerSet"));
            }
            request.hosts = (0..nodes).map(|node| Host::named(format!("node{node}"))).collect();
            request
                .warnings
                .push("no hosts were given, so the host names shown are placeholders".into());
        }
    }
    if !request.hosts.is_empty() {
        crate::placement::filter(request)?;
    }

    match request.hosts.len() {
        0 => Ok(()),
        given if given < nodes => {
            let fact = if given == 1 {
                "1 host was given".into()
            } else {
                format!("{given} hosts were given")
            };
            Err(wrong_count(fact).hint("give one host for each node, in the file's order"))
        }
        given if given > nodes => {
            let rest = if request.supervision.max_restarts == 0 { "not used" } else { "spares" };
            request.warnings.push(format!("{given} hosts for {nodes} nodes: the rest are {rest}"));
            Ok(())
        }
        _ => Ok(()),
    }
}

/// This machine's index and the names of all nodes, where every node runs the same command.
fn own_node(
    input: &Input<'_>,
    caller: &Caller,
    wrong_count: impl Fn(String) -> Error,
) -> Result<Option<(usize, Vec<String>)>, Error> {
    let file = input.file;
    let nodes = file.service.nodes.len();
    let group = lws::Group::from_env(&caller.env)?;
    if let Some(size) =
        group.as_ref().and_then(|group| group.size).filter(|size| *size as usize != nodes)
    {
        return Err(wrong_count(format!("LWS_GROUP_SIZE is {size}"))
            .hint("set the LeaderWorkerSet's `size` to the file's number of nodes"));
    }
    let given_index = caller.var("LWS_WORKER_INDEX").map(|text| {
        text.trim().parse().ok().filter(|index| *index < nodes).ok_or_else(|| {
            wrong_count(format!("LWS_WORKER_INDEX is `{text}`")).hint("nodes count from 0")
        })
    });
    let given_index = given_index.transpose()?;

    if !file.cluster_hosts.is_empty() {
        let held = file.cluster_hosts.iter().position(|ip| input.own_addresses.contains(ip));
        return Ok(given_index.or(held).map(|index| (index, listed_names(file))));
    }
    match (group, given_index) {
        (Some(group), _) => {
            let names = (0..nodes as u32).map(|index| lws::member(&group.leader, index)).collect();
            Ok(Some((given_index.unwrap_or(0), names)))
        }
        (None, Some(_)) if nodes > 1 => {
            Err(Error::usage("LWS_WORKER_INDEX is set, but LWS_LEADER_ADDRESS is not")
                .hint("set it to the name or address of node 0, or give --hosts"))
        }
        (None, _) => Ok(None),
    }
}

fn join_as(
    index: usize,
    names: Vec<String>,
    input: &Input<'_>,
    request: &mut Request,
    caller: &Caller,
) {
    if request.dry_run {
        // A dry run shows every node, which a joined job cannot.
        request.hosts = names.into_iter().map(Host::named).collect();
        request.warnings.push(format!(
            "this machine is node {index}: a real run starts only that node, and uses no backend"
        ));
        return;
    }
    let mut join = join::new(caller);
    join.host = names.into_iter().next().unwrap_or_default();
    join.port = JOIN_PORT;
    join.node_rank = Some(index as u32);
    join.lead = Some(index == 0);
    join.name = format!("deploy-{:.12x}", Sha256::digest(input.text));
    request.supervision.join = Some(join);
}

fn listed_names(file: &DeployFile) -> Vec<String> {
    file.cluster_hosts.iter().map(ToString::to_string).collect()
}
