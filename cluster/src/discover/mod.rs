//! Finds a job's hosts from the scheduler that started it, or from a command.

mod command;
pub mod flux;
pub mod lws;
pub mod pod;
mod slurm;

use std::fmt;
use std::str::FromStr;

use launch_runner_core::env::Environment;
use launch_runner_core::{Error, Host};

use crate::hostfile::Hostfile;
use crate::hostlist::{self, Collector, slot_count};
use crate::text::{self, quoted};
use crate::{hostfile, tpu, variables};
pub use slurm::repeated_counts;

/// Where hosts come from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// The Slurm allocation.
    Slurm,
    /// The PBS or Torque job.
    Pbs,
    /// The LSF job.
    Lsf,
    /// The Grid Engine job's parallel environment.
    Sge,
    /// This pod's group in a Kubernetes LeaderWorkerSet.
    Lws,
    /// This Cloud TPU slice.
    Tpu,
    /// A shell command that prints a hostfile.
    Command(String),
}

const LSF_VARIABLES: [&str; 3] = ["LSB_MCPU_HOSTS", "LSB_DJOB_HOSTFILE", "LSB_HOSTS"];

impl Source {
    /// The scheduler whose job has this environment, if any. It reads no file.
    pub fn detect(environment: &Environment) -> Option<Self> {
        let any = |names: &[&str]| names.iter().any(|n| variables::get(environment, n).is_some());
        // Slurm comes first, since its compatibility plug-ins set PBS's variables too.
        [
            (Self::Slurm, any(&["SLURM_JOB_ID", "SLURM_JOBID"]) && slurm::lists_nodes(environment)),
            (Self::Pbs, any(&["PBS_NODEFILE"])),
            (Self::Lsf, any(&LSF_VARIABLES)),
            (Self::Sge, any(&["PE_HOSTFILE"])),
            (Self::Lws, any(&["LWS_LEADER_ADDRESS"]) && any(&["LWS_GROUP_SIZE"])),
        ]
        .into_iter()
        .find_map(|(source, found)| found.then_some(source))
    }

    /// The hosts, in order. Where a scheduler grants each host just one task, the slots are left
    /// unknown: that is how users ask for whole machines.
    pub fn hosts(&self, environment: &Environment) -> Result<Vec<Host>, Error> {
        self.read(environment).map(|file| file.hosts)
    }

    /// As [`hosts`](Self::hosts), with the warnings about a command's output.
    pub fn read(&self, environment: &Environment) -> Result<Hostfile, Error> {
        let plain = |hosts| Hostfile { hosts, ..Hostfile::default() };
        let mut hosts = match self {
            Self::Slurm => slurm::hosts(environment)?,
            Self::Pbs => node_file(required(environment, "PBS_NODEFILE", "a PBS job")?)?,
            Self::Lsf => without_launch_node(lsf(environment)?, environment),
            Self::Sge => sge(required(environment, "PE_HOSTFILE", "a parallel Grid Engine job")?)?,
            Self::Lws => lws::hosts(environment)?,
            Self::Tpu => return tpu::hosts(environment).map(plain),
            Self::Command(command) => return command::read(command, environment),
        };
        if hosts.iter().all(|host| host.slots == Some(1)) {
            for host in &mut hosts {
                host.slots = None;
            }
        }
        Ok(plain(hosts))
    }
}

impl FromStr for Source {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if let Some(command) = text.strip_prefix("cmd:").filter(|rest| !rest.trim().is_empty()) {
            return Ok(Self::Command(command.to_owned()));
        }
        match text.to_ascii_lowercase().as_str() {
            "slurm" => Ok(Self::Slurm),
            "pbs" | "torque" => Ok(Self::Pbs),
            "lsf" => Ok(Self::Lsf),
            "sge" => Ok(Self::Sge),
            "lws" | "kubernetes" | "k8s" => Ok(Self::Lws),
            "tpu" => Ok(Self::Tpu),
            _ => Err(Error::usage(format!("{} is not a source of hosts", quoted(text)))
                .hint("use slurm, pbs, lsf, sge, lws, tpu or cmd:COMMAND")),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Slurm => "slurm",
            Self::Pbs => "pbs",
            Self::Lsf => "lsf",
            Self::Sge => "sge",
            Self::Lws => "lws",
            Self::Tpu => "tpu",
            Self::Command(command) => return write!(f, "cmd:{command}"),
        })
    }
}

fn required<'a>(environment: &'a Environment, name: &str, job: &str) -> Result<&'a str, Error> {
    variables::get(environment, name).ok_or_else(|| outside(name, job))
}

fn outside(variable: &str, job: &str) -> Error {
    Error::usage(format!("{variable} is not set, so this is not {job}"))
        .hint("run inside the job, or name the hosts with --hosts or -H")
}

fn node_file(path: &str) -> Result<Vec<Host>, Error> {
    Ok(hostfile::read(path)?.hosts)
}

fn add_counted(hosts: &mut Collector, name: &str, count: Option<&str>) -> Result<(), Error> {
    let mut host = hostlist::host(name)?;
    let count = count.ok_or_else(|| {
        Error::usage(format!("{name} has no slot count")).hint("each host is followed by its count")
    })?;
    host.slots = Some(slot_count(count)?);
    hosts.add(host)
}

fn lsf(environment: &Environment) -> Result<Vec<Host>, Error> {
    let [pairs, file, names] = LSF_VARIABLES;
    let mut hosts = Collector::summing();
    if let Some(value) = variables::get(environment, pairs) {
        let mut words = value.split_whitespace();
        while let Some(name) = words.next() {
            add_counted(&mut hosts, name, words.next()).map_err(|error| error.at(pairs))?;
        }
    } else if let Some(path) = variables::get(environment, file) {
        return node_file(path);
    } else {
        let value =
            variables::get(environment, names).ok_or_else(|| outside(pairs, "an LSF job"))?;
        for name in value.split_whitespace() {
            add_counted(&mut hosts, name, Some("1")).map_err(|error| error.at(names))?;
        }
    }
    hosts.finish()
}

/// Where LSF runs with IBM's Job Step Manager, the job's script runs on a launch node. LSF lists
/// that node first, with one slot, but it is shared with other jobs and runs no ranks.
fn without_launch_node(mut hosts: Vec<Host>, environment: &Environment) -> Vec<Host> {
    let has_jsm = variables::get(environment, "CSM_ALLOCATION_ID").is_some()
        || environment.keys().any(|name| name.as_encoded_bytes().starts_with(b"JSM_"));
    // A file that names every host once gives no counts.
    if has_jsm && matches!(&hosts[..], [first, _, ..] if first.slots.unwrap_or(1) == 1) {
        hosts.remove(0);
    }
    hosts
}

/// Each line is `HOST SLOTS QUEUE PROCESSORS`.
fn sge(path: &str) -> Result<Vec<Host>, Error> {
    let mut hosts = Collector::summing();
    for (index, line) in text::read(path)?.lines().enumerate() {
        let mut words = line.split_whitespace();
        if let Some(name) = words.next() {
            add_counted(&mut hosts, name, words.next())
                .map_err(|error| error.at(format!("{path}:{}", index + 1)))?;
        }
    }
    hosts.finish().map_err(|error| error.at(path))
}
