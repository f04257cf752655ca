//! The platforms that start one command on each host, and how to read their variables.

use launch_cluster::discover::{flux, lws, pod};
use launch_cluster::text::quoted;
use launch_runner_core::Error;

use super::common::number;
use crate::{Caller, values};

/// How one platform describes a job.
pub(super) struct Platform {
    /// What messages call the job.
    pub description: &'static str,
    /// The variable by which the platform is recognised.
    pub marker: &'static str,
    /// Reads the caller's place. It uses only variables.
    pub place: fn(&Caller) -> Result<Place, Error>,
    /// Finds the name or address of host 0. It may read a file or run a program.
    pub head: fn(&Caller) -> Result<String, Error>,
    /// The variables that tell apart jobs on the same hosts. Empty if jobs never share hosts.
    pub job_ids: &'static [&'static str],
    /// The variable that names the network interface between the hosts.
    pub interface: Option<&'static str>,
    /// It starts a host's command again after it has stopped that host alone.
    pub replaces_hosts: bool,
}

/// The caller's place among the hosts that a platform has started.
pub(super) struct Place {
    pub index: u32,
    /// How many hosts there are, if the platform says so. It is above `index`.
    pub hosts: Option<u32>,
}

/// One platform may run in the pods of another, as Flux does in an Indexed Job. The inner one has
/// started the caller, so those of Kubernetes come last.
pub(super) static PLATFORMS: [Platform; 6] = [
    Platform {
        description: "this Flux job",
        marker: FLUX_RANK,
        place: flux_place,
        head: |caller| flux::first_host(&caller.env),
        job_ids: &["FLUX_JOB_ID"],
        interface: None,
        replaces_hosts: false,
    },
    Platform {
        description: "this SkyPilot task",
        marker: SKYPILOT_RANK,
        place: skypilot_place,
        head: |caller| address(SKYPILOT_IPS, skypilot_ips(caller)?.next().unwrap_or_default()),
        job_ids: &["SKYPILOT_TASK_ID", "SKYPILOT_INTERNAL_JOB_ID"],
        interface: None,
        replaces_hosts: false,
    },
    Platform {
        description: "this dstack task",
        marker: DSTACK_RANK,
        place: |caller| numbered_place(caller, DSTACK_RANK, "DSTACK_NODES_NUM"),
        head: |caller| address(DSTACK_MASTER, text(caller, DSTACK_MASTER)?),
        job_ids: &["DSTACK_RUN_NAME", "DSTACK_RUN_ID"],
        interface: None,
        replaces_hosts: false,
    },
    Platform {
        description: "this SageMaker job",
        marker: SAGEMAKER_HOSTS,
        place: sagemaker_place,
        head: |caller| Ok(sagemaker_hosts(caller)?.into_iter().next().unwrap_or_default()),
        job_ids: &[],
        interface: Some("SM_NETWORK_INTERFACE_NAME"),
        replaces_hosts: false,
    },
    Platform {
        description: "this LeaderWorkerSet group",
        marker: LWS_LEADER,
        place: lws_place,
        head: |caller| address(LWS_LEADER, text(caller, LWS_LEADER)?),
        job_ids: &[],
        interface: None,
        replaces_hosts: false,
    },
    Platform {
        description: "this Indexed Job",
        marker: JOB_INDEX,
        place: |caller| Ok(Place { index: required_number(caller, JOB_INDEX)?, hosts: None }),
        head: indexed_job_head,
        job_ids: &[],
        interface: None,
        replaces_hosts: true,
    },
];

const FLUX_RANK: &str = "FLUX_TASK_RANK";
const SKYPILOT_RANK: &str = "SKYPILOT_NODE_RANK";
const SKYPILOT_IPS: &str = "SKYPILOT_NODE_IPS";
const DSTACK_RANK: &str = "DSTACK_NODE_RANK";
const DSTACK_MASTER: &str = "DSTACK_MASTER_NODE_IP";
const SAGEMAKER_HOSTS: &str = "SM_HOSTS";
const LWS_LEADER: &str = "LWS_LEADER_ADDRESS";
const JOB_INDEX: &str = "JOB_COMPLETION_INDEX";

impl Platform {
    /// The platform that started the caller, if any did.
    pub(super) fn of(caller: &Caller) -> Option<&'static Self> {
        PLATFORMS.iter().find(|platform| caller.var_os(platform.marker).is_some())
    }
}

fn flux_place(caller: &Caller) -> Result<Place, Error> {
    const NODES: &str = "FLUX_JOB_NNODES";
    // A task's rank is its node's index only if each node has one task.
    let nodes = required_number(caller, NODES)?;
    match number::<u32>(caller, "FLUX_JOB_SIZE")? {
        Some(tasks) if tasks != nodes => Err(Error::usage(format!(
            "FLUX_JOB_SIZE is {tasks} and {NODES} is {nodes}, but --join auto needs one task on \
             each node"
        ))
        .hint("use `flux run -N NODES --tasks-per-node=1 launch --join auto --nproc-per-node N`")),
        _ => numbered_place(caller, FLUX_RANK, NODES),
    }
}

fn skypilot_place(caller: &Caller) -> Result<Place, Error> {
    const NODES: &str = "SKYPILOT_NUM_NODES";
    let place = numbered_place(caller, SKYPILOT_RANK, NODES)?;
    match (place.hosts, skypilot_ips(caller).map(Iterator::count)) {
        (Some(nodes), Ok(listed)) if listed != nodes as usize => {
            Err(invalid(format!("{NODES} is {nodes}, but {SKYPILOT_IPS} lists {listed}")))
        }
        _ => Ok(place),
    }
}

fn skypilot_ips(caller: &Caller) -> Result<impl Iterator<Item = &str>, Error> {
    Ok(text(caller, SKYPILOT_IPS)?.split_whitespace())
}

fn sagemaker_place(caller: &Caller) -> Result<Place, Error> {
    const CURRENT: &str = "SM_CURRENT_HOST";
    let (hosts, own) = (sagemaker_hosts(caller)?, text(caller, CURRENT)?);
    let mut indices = (0..).zip(&hosts).filter(|(_, host)| *host == own);
    let (Some((index, _)), None) = (indices.next(), indices.next()) else {
        return Err(invalid(format!(
            "{CURRENT} is {}, which {SAGEMAKER_HOSTS} must list once",
            quoted(own)
        )));
    };
    Ok(Place { index, hosts: Some(host_count(SAGEMAKER_HOSTS, &hosts.len().to_string())?) })
}

fn sagemaker_hosts(caller: &Caller) -> Result<Vec<String>, Error> {
    let list = text(caller, SAGEMAKER_HOSTS)?;
    let hosts: Vec<String> = serde_json::from_str(list).map_err(|_| {
        invalid(format!("{SAGEMAKER_HOSTS} is {}: expected a JSON list of names", quoted(list)))
    })?;
    hosts.iter().map(|host| address(SAGEMAKER_HOSTS, host)).collect()
}

fn lws_place(caller: &Caller) -> Result<Place, Error> {
    let hosts = lws::Group::from_env(&caller.env)?.and_then(|group| group.size);
    // A group takes a missing index for 0, which would make every pod the head.
    Ok(Place { index: required_number(caller, "LWS_WORKER_INDEX")?, hosts })
}

/// Kubernetes gives the pod with index N the host name `JOB-N`.
fn indexed_job_head(caller: &Caller) -> Result<String, Error> {
    let index = required_number(caller, JOB_INDEX)?;
    let own = caller.hostname.split('.').next().unwrap_or_default();
    let Some(job) = own.strip_suffix(&format!("-{index}")) else {
        return Err(Error::usage(format!(
            "{JOB_INDEX} is {index}, but the host name {} does not end in -{index}",
            quoted(own)
        ))
        .hint("name pod 0 with --master-addr JOB-0.SERVICE, as is needed with hostNetwork"));
    };
    let domain = pod::domain(&caller.hostname, &caller.env).ok_or_else(|| {
        Error::usage(format!("the pod {} has no subdomain, so pod 0 has no DNS name", quoted(own)))
            .hint(
                "set `subdomain` in the pod template to the name of a headless Service that \
                 selects the pods, or name pod 0 with --master-addr",
            )
    })?;
    address("the name of pod 0", &format!("{job}-0.{domain}"))
}

/// The place that two variables give: a host's index, and the number of hosts.
fn numbered_place(caller: &Caller, index_name: &str, hosts_name: &str) -> Result<Place, Error> {
    let index = required_number(caller, index_name)?;
    let hosts = host_count(hosts_name, text(caller, hosts_name)?)?;
    if index >= hosts {
        return Err(invalid(format!("{index_name} is {index}, but {hosts_name} is {hosts}")));
    }
    Ok(Place { index, hosts: Some(hosts) })
}

fn host_count(name: &str, value: &str) -> Result<u32, Error> {
    values::host_count(value, "a number from 1").map_err(|problem| bad_value(name, value, &problem))
}

fn address(name: &str, value: &str) -> Result<String, Error> {
    values::address(value).map_err(|problem| bad_value(name, value, &problem))
}

fn required_number(caller: &Caller, name: &str) -> Result<u32, Error> {
    number(caller, name)?.ok_or_else(|| missing(name))
}

fn text<'a>(caller: &'a Caller, name: &str) -> Result<&'a str, Error> {
    let value = caller.var_os(name).ok_or_else(|| missing(name))?;
    value.to_str().map(str::trim).ok_or_else(|| invalid(format!("{name} is not UTF-8 text")))
}

fn missing(name: &str) -> Error {
    invalid(format!("{name} is not set, and --join auto needs it"))
}

fn bad_value(name: &str, value: &str, problem: &str) -> Error {
    invalid(format!("{name} has {}: {problem}", quoted(value)))
}

fn invalid(message: String) -> Error {
    Error::usage(message)
        .hint("leave the platform's variables as they are, or use --join HOST:PORT and --num-nodes")
}
