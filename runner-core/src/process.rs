//! What a host is asked to make ready, and then to run.
//!
//! Paths are `OsString`s, which keep every byte on the wire. A path that starts with `~/` is under
//! the home folder of the host that uses it, and a relative one is under the working directory.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::env::Edits;
use crate::facts::FactRequest;
use crate::role::{Replica, RolePreparation};

/// What a host does and checks before any process of the job starts, in the order of the fields.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Preparation {
    /// The working directory, which must exist.
    pub cwd: Option<OsString>,
    /// Stay in the agent's own directory where `cwd` does not exist.
    pub cwd_optional: bool,
    /// Changes to the agent's environment: the forwarded variables.
    pub forwarded: Edits,
    /// Shell commands. The environment that they leave is kept.
    pub setup: Option<OsString>,
    /// Changes that win over the set-up's.
    pub env: Edits,
    /// What must be on the host.
    pub needs: Vec<Need>,
    /// How many free ports to find.
    pub ports: u16,
    /// Ports to report if they are in use.
    pub check_ports: Vec<u16>,
    /// What else to find out.
    pub facts: FactRequest,
    /// What to do for each role, by its name.
    #[serde(default)]
    pub roles: BTreeMap<String, RolePreparation>,
}

/// Something that must be on a host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Need {
    /// The first of these that can be executed: paths, or names on the host's `PATH`.
    Executable(Vec<OsString>),
    /// A file.
    File(OsString),
}

/// What one host runs in one attempt.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HostPlan {
    /// Folders to create, with their parents and this mode.
    pub folders: Vec<(OsString, u32)>,
    /// Files to write atomically, by path, before the host's processes start. They stay.
    pub files: Vec<(OsString, Vec<u8>)>,
    /// The processes.
    pub processes: Vec<ProcessSpec>,
    /// Things to tell the user, once each.
    pub warnings: Vec<String>,
    /// Things that the user may like to know, once each.
    pub notices: Vec<String>,
    /// What the job offers once every process is healthy, such as a URL.
    pub endpoint: Option<String>,
}

/// One process.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ProcessSpec {
    /// Its rank, which no other process of the job has. A process that is not counted as a rank
    /// has none, and has a name.
    pub rank: Option<u32>,
    /// Its number among the host's ranks.
    pub local_rank: u32,
    /// What reports call it, beside any rank: `scheduler`, `proxy`, `decoder`.
    pub name: Option<String>,
    /// What its exit means.
    pub role: Role,
    /// The program, looked up on the host's `PATH`, and its arguments.
    pub argv: Vec<OsString>,
    /// Changes to the prepared environment.
    pub env: Edits,
    /// Temporary files: a variable that gets the file's path, and the contents.
    pub temp_files: Vec<(String, Vec<u8>)>,
    /// The CPUs that it may run on. Empty leaves it unbound.
    pub cpus: Vec<u32>,
    /// The NUMA nodes that its memory comes from. Empty leaves that to the kernel.
    pub memory_nodes: Vec<u32>,
    /// Where its stdout goes.
    pub stdout: Route,
    /// Where its stderr goes.
    pub stderr: Route,
    /// It starts once every process of a lower stage, on every host, is healthy, and it stops
    /// before them. In a job of [roles](crate::roster::Planner::roles), each replica is one stage,
    /// and waits only for what its role names.
    pub stage: u32,
    /// How to tell that it is healthy. With none, it is as soon as it has started.
    pub health: Option<HealthCheck>,
    /// It is a Python program, and may start with its installed libraries imported already.
    #[serde(default)]
    pub warm: bool,
    /// The replica that it belongs to, in a job of roles.
    #[serde(default)]
    pub replica: Option<Replica>,
    /// Its rank within that replica, which labels and reports show.
    #[serde(default)]
    pub replica_rank: Option<u32>,
}

/// What a process's exit means for the job. A non-zero exit is always a failure.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Role {
    /// The job succeeds when all of these have exited 0.
    #[default]
    Worker,
    /// It may exit 0 at any time, and is stopped when the workers are done.
    Helper,
    /// It runs until it is stopped: even exit 0 is a failure.
    Service,
}

/// Where one output stream goes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Route {
    /// Keep it off the console.
    pub hidden: bool,
    /// The label of each line on the console, in place of the job's template.
    pub prefix: Option<String>,
    /// Files on the process's host that get a copy. Their folders are created.
    pub files: Vec<LogFile>,
}

/// A copy of an output stream. Several streams may name the same file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LogFile {
    /// Where.
    pub path: OsString,
    /// Keep what the file holds already.
    pub append: bool,
}

impl LogFile {
    /// A copy at `path`, which starts empty.
    pub fn new(path: impl Into<OsString>) -> Self {
        Self { path: path.into(), append: false }
    }
}

/// A test that the process's own host repeats until it passes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HealthCheck {
    /// Where the process listens.
    pub address: SocketAddr,
    /// The path to get.
    pub path: String,
    /// How long the process has to become healthy.
    pub timeout: Duration,
    /// What is tested.
    #[serde(default)]
    pub probe: Probe,
}

/// What a [`HealthCheck`] tests.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Probe {
    /// A request for the check's path, at its address, is answered with 200.
    #[default]
    Http,
    /// The check's address accepts a connection.
    Port,
    /// The process has written a line that matches this regular expression.
    Log(String),
    /// These shell commands exit 0. They run with the process's variables, in its directory.
    Command(String),
}

impl HealthCheck {
    /// Gets `path` at `address`, for at most `timeout`.
    pub fn new(address: SocketAddr, path: impl Into<String>, timeout: Duration) -> Self {
        Self { address, path: path.into(), timeout, probe: Probe::Http }
    }

    /// Tests `probe` for at most `timeout`. The address is still to be set if `probe` needs one.
    pub fn of(probe: Probe, timeout: Duration) -> Self {
        Self { probe, ..Self::new((Ipv4Addr::UNSPECIFIED, 0).into(), "", timeout) }
    }
}
