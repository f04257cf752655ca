//! Where a job runs, and through which backend.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, ValueHint, value_parser};
use launch_cluster::discover::Source;
use launch_cluster::hostfile::{self, Hostfile};
use launch_cluster::hostlist;
use launch_runner_core::Error;

use super::headings::{BACKEND, HOSTS, NETWORK, SETTINGS, SUPERVISION};
use super::values;
use crate::request::Filters;
use crate::{Caller, Request, Slots, placement};

/// The options of every command that reaches hosts.
#[derive(Args, Clone, Debug, Default)]
pub struct ClusterOptions {
    /// auto, or one that `launch runners` lists, such as ssh or slurm
    #[arg(long, value_name = "NAME", help_heading = BACKEND)]
    launcher: Option<String>,
    /// More arguments for the backend's own command
    #[arg(long, value_name = "STR", allow_hyphen_values = true, help_heading = BACKEND)]
    #[arg(value_parser = values::words)]
    launcher_args: Vec<std::vec::Vec<String>>,
    /// The port of the hosts' ssh servers
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    #[arg(help_heading = BACKEND)]
    ssh_port: Option<u16>,
    /// Keep ssh connections open for the next job
    #[arg(long, value_name = "D", value_parser = values::duration, help_heading = BACKEND)]
    keep_connections: Option<Duration>,

    /// A hostfile, in any common form
    #[arg(short = 'H', long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    #[arg(aliases = ["machinefile", "nodefile"])]
    #[arg(conflicts_with_all = ["hosts", "discover"], help_heading = HOSTS)]
    hostfile: Option<PathBuf>,
    /// Hosts and their slots: 'node[0-3]:2,big:8'
    #[arg(long, value_name = "LIST", conflicts_with = "discover", help_heading = HOSTS)]
    #[arg(aliases = ["host", "nodelist"], short_alias = 'w')]
    hosts: Vec<String>,
    /// slurm, pbs, lsf, sge, lws, tpu or cmd:COMMAND
    #[arg(long, value_name = "SOURCE", help_heading = HOSTS)]
    discover: Option<String>,
    /// Use only these: 'node0@node1:0,2', 'node[0-3]'
    #[arg(long, value_name = "FILTER", help_heading = HOSTS)]
    include: Vec<String>,
    /// Leave out these hosts or slots
    #[arg(long, value_name = "FILTER", help_heading = HOSTS)]
    exclude: Vec<String>,
    /// How many hosts to use
    #[arg(long, value_name = "N|MIN:MAX", value_parser = values::node_count)]
    #[arg(aliases = ["nnodes", "nodes", "num-machines"], short_alias = 'N', help_heading = HOSTS)]
    num_nodes: Option<RangeInclusive<u32>>,
    /// More hosts for the backend to choose, as spares
    #[arg(long, value_name = "N", help_heading = HOSTS)]
    spares: Option<u32>,
    /// Ranks on each host; auto is one per accelerator
    #[arg(long, value_name = "N|auto", value_parser = values::slots, help_heading = HOSTS)]
    #[arg(aliases = ["ntasks-per-node", "tasks-per-node", "npernode", "ppn", "num-gpus"])]
    nproc_per_node: Option<Slots>,

    /// Interfaces or networks to use, best first
    #[arg(long, value_name = "NAME|CIDR", help_heading = NETWORK)]
    interface: Vec<String>,

    /// Time for hosts to check in [60s; Slurm, joining: 15m]
    #[arg(long, value_name = "D", value_parser = values::positive_duration)]
    #[arg(help_heading = SUPERVISION)]
    start_timeout: Option<Duration>,

    /// The settings file [./launch.toml]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = SETTINGS)]
    pub(super) config: Option<PathBuf>,
    /// A profile of the settings file
    #[arg(long, value_name = "NAME", help_heading = SETTINGS)]
    pub(super) profile: Option<String>,
}

impl ClusterOptions {
    /// What `--discover` names.
    pub fn source(&self) -> Result<Option<Source>, Error> {
        self.discover.as_deref().map(str::parse).transpose()
    }

    /// Puts these options into `request`, reading any hostfile.
    pub fn apply(&self, request: &mut Request, caller: &Caller) -> Result<(), Error> {
        request.launcher = self.launcher.clone().filter(|name| !name.eq_ignore_ascii_case("auto"));
        request.launcher_args = self.launcher_args.concat();
        request.ssh_port = self.ssh_port;
        request.keep_connections = self.keep_connections;
        request.spares = self.spares.unwrap_or(0);
        request.slots = self.nproc_per_node;
        request.supervision.nodes = self.num_nodes.clone();
        request.supervision.start_timeout = self.start_timeout;
        let interfaces = self.interface.iter().flat_map(|list| list.split(','));
        request.interfaces = interfaces.map(|name| name.trim().to_owned()).collect();
        request.hosts = match (&joined(&self.hosts, ","), &self.hostfile, self.source()?) {
            (Some(list), ..) => {
                let warning = hostlist::port_warning(list);
                request.warnings.extend(warning.map(|warning| format!("--hosts: {warning}")));
                hostlist::parse(list).map_err(|error| error.at("--hosts"))?
            }
            (_, Some(path), _) => {
                let file = read_hostfile(path, caller)?;
                request.mlx_hostfile = file.mlx.map(|mlx| (path.clone(), mlx));
                request.warnings.extend(file.warnings);
                file.hosts
            }
            (.., Some(source)) => {
                let found = source.read(&caller.env)?;
                request.warnings.extend(found.warnings);
                found.hosts
            }
            _ => Vec::new(),
        };
        request.filters =
            Filters { include: joined(&self.include, "@"), exclude: joined(&self.exclude, "@") };
        if request.hosts.is_empty() { Ok(()) } else { placement::filter(request) }
    }
}

fn read_hostfile(path: &Path, caller: &Caller) -> Result<Hostfile, Error> {
    let file = caller.path(path);
    let is_list = |text: &str| text.contains([',', ':']) && hostlist::parse(text).is_ok();
    hostfile::read(&file).map_err(|error| match path.to_str() {
        // That is what `-H` takes in mpirun.
        Some(text) if is_list(text) && !file.exists() => {
            error.hint("-H names a hostfile; give a list of hosts with --hosts")
        }
        _ => error,
    })
}

fn joined(occurrences: &[String], separator: &str) -> Option<String> {
    (!occurrences.is_empty()).then(|| occurrences.join(separator))
}
