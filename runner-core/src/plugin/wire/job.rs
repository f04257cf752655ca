//! Jobs and commands as JSON, in which any bytes survive.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::submit::Submission;
use crate::{Command, Job, Placement, Start};

/// Any bytes: a string where they are UTF-8, and otherwise an array of numbers.
#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a string or an array of bytes")]
pub enum Bytes {
    Text(String),
    Raw(Vec<u8>),
}

impl Bytes {
    pub fn of(value: impl Into<OsString>) -> Self {
        value.into().into_string().map_or_else(|raw| Self::Raw(raw.into_vec()), Self::Text)
    }

    pub fn value<T: From<OsString>>(self) -> T {
        T::from(match self {
            Self::Text(text) => text.into(),
            Self::Raw(raw) => OsString::from_vec(raw),
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct WireCommand {
    program: Bytes,
    #[serde(default)]
    args: Vec<Bytes>,
    #[serde(default)]
    env: BTreeMap<String, Option<Bytes>>,
    #[serde(default)]
    hosts: Vec<String>,
}

impl From<Command> for WireCommand {
    fn from(Command { program, args, env, hosts }: Command) -> Self {
        Self {
            program: Bytes::of(program),
            args: args.into_iter().map(Bytes::of).collect(),
            env: env.into_iter().map(|(name, value)| (name, value.map(Bytes::of))).collect(),
            hosts,
        }
    }
}

impl From<WireCommand> for Command {
    fn from(WireCommand { program, args, env, hosts }: WireCommand) -> Self {
        Self {
            program: program.value(),
            args: args.into_iter().map(Bytes::value).collect(),
            env: env.into_iter().map(|(name, value)| (name, value.map(Bytes::value))).collect(),
            hosts,
        }
    }
}

/// A [`Job`]. Only the placement and the program are required.
#[derive(Serialize, Deserialize)]
pub struct WireJob {
    placement: Placement,
    #[serde(default)]
    start: Start,
    program: Bytes,
    #[serde(default)]
    args: Vec<Bytes>,
    #[serde(default)]
    env: BTreeMap<String, Bytes>,
    #[serde(default)]
    withheld: Vec<String>,
    cwd: Option<Bytes>,
    master_addr: Option<String>,
    master_port: Option<u16>,
    id: Option<String>,
    #[serde(default)]
    launcher_args: Vec<String>,
    ssh_port: Option<u16>,
    keep_connections_ms: Option<u64>,
    #[serde(default)]
    mpi: bool,
    mpi_program: Option<Bytes>,
    #[serde(default)]
    keep_going: bool,
    #[serde(default)]
    feed_stdin: bool,
    #[serde(default)]
    read_stdout: bool,
    #[serde(default)]
    mounts: Vec<Bytes>,
}

impl From<&Job> for WireJob {
    fn from(job: &Job) -> Self {
        let job = job.clone();
        let millis = |time: Duration| time.as_millis().try_into().unwrap_or(u64::MAX);
        Self {
            placement: job.placement,
            start: job.start,
            program: Bytes::of(job.program),
            args: job.args.into_iter().map(Bytes::of).collect(),
            env: job.env.into_iter().map(|(name, value)| (name, Bytes::of(value))).collect(),
            withheld: job.withheld,
            cwd: job.cwd.map(Bytes::of),
            master_addr: job.master_addr,
            master_port: job.master_port,
            id: job.id,
            launcher_args: job.launcher_args,
            ssh_port: job.ssh_port,
            keep_connections_ms: job.keep_connections.map(millis),
            mpi: job.mpi,
            keep_going: job.keep_going,
            feed_stdin: job.feed_stdin,
            mpi_program: job.mpi_program.map(Bytes::of),
            read_stdout: job.read_stdout,
            mounts: job.mounts.into_iter().map(Bytes::of).collect(),
        }
    }
}

impl From<WireJob> for Job {
    fn from(job: WireJob) -> Self {
        Self {
            placement: job.placement,
            start: job.start,
            program: job.program.value(),
            args: job.args.into_iter().map(Bytes::value).collect(),
            env: job.env.into_iter().map(|(name, value)| (name, value.value())).collect(),
            withheld: job.withheld,
            cwd: job.cwd.map(Bytes::value),
            master_addr: job.master_addr,
            master_port: job.master_port,
            id: job.id,
            launcher_args: job.launcher_args,
            ssh_port: job.ssh_port,
            keep_connections: job.keep_connections_ms.map(Duration::from_millis),
            mpi: job.mpi,
            keep_going: job.keep_going,
            feed_stdin: job.feed_stdin,
            mpi_program: job.mpi_program.map(Bytes::value),
            read_stdout: job.read_stdout,
            mounts: job.mounts.into_iter().map(Bytes::value).collect(),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct WireSubmission {
    job: WireJob,
    name: Option<String>,
    output: Option<Bytes>,
    #[serde(default)]
    may_requeue: bool,
    #[serde(default)]
    dispensable_hosts: usize,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    contents: Vec<u8>,
    #[serde(default)]
    replacements: u32,
}

impl From<&Submission> for WireSubmission {
    fn from(submission: &Submission) -> Self {
        Self {
            job: (&submission.job).into(),
            name: submission.name.clone(),
            output: submission.output.as_ref().map(Bytes::of),
            may_requeue: submission.may_requeue,
            dispensable_hosts: submission.dispensable_hosts,
            contents: submission.contents.clone(),
            replacements: submission.replacements,
        }
    }
}

impl From<WireSubmission> for Submission {
    fn from(submission: WireSubmission) -> Self {
        Self {
            job: submission.job.into(),
            name: submission.name,
            output: submission.output.map(Bytes::value),
            may_requeue: submission.may_requeue,
            dispensable_hosts: submission.dispensable_hosts,
            contents: submission.contents,
            replacements: submission.replacements,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::Host;
    use crate::plugin::wire::{Request, encode};

    fn round_trip(job: &Job) -> Job {
        let line = encode(Request::Command { job: job.into() }).unwrap();
        assert_eq!(line.iter().position(|&byte| byte == b'\n'), Some(line.len() - 1));
        match serde_json::from_slice(&line).unwrap() {
            Request::Command { job } => job.into(),
            _ => panic!("another call came out"),
        }
    }

    fn bytes() -> impl Strategy<Value = OsString> {
        prop_oneof![vec(any::<u8>(), 0..8).prop_map(OsString::from_vec), ".*".prop_map(Into::into)]
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64, rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default()
        })]

        #[test]
        fn any_bytes_survive(program in bytes(), args in vec(bytes(), 0..4), value in bytes()) {
            let job = Job::new(&program, [Host::new("a", 2)]).args(&args).env("K", &value).cwd(&value);
            prop_assert_eq!(round_trip(&job), job);

            let env = [("K".into(), Some(value)), ("GONE".into(), None)].into();
            let command = Command { program, args, env, hosts: vec!["a".into()] };
            let text = serde_json::to_string(&WireCommand::from(command.clone())).unwrap();
            prop_assert_eq!(Command::from(serde_json::from_str::<WireCommand>(&text).unwrap()), command);
        }
    }

    /// Installed plug-ins read this text: it may gain fields, and never lose or change one.
    #[test]
    fn a_job_is_written_as_documented() {
        let mut job = Job::new("train", [Host::new("node0", 2), Host::named("node1")])
            .args([OsString::from("é"), OsString::from_vec(vec![0xff, 0x61])])
            .env("K", "v")
            .cwd("/data");
        job.start = Start::PerHost;
        job.withheld = vec!["TOKEN".into()];
        job.master_addr = Some("node0".into());
        job.master_port = Some(29500);
        job.id = Some("j1".into());
        job.launcher_args = vec!["-v".into()];
        job.ssh_port = Some(2222);
        job.keep_connections = Some(Duration::from_secs(60));
        job.mpi = true;
        job.keep_going = true;
        job.feed_stdin = true;
        job.mpi_program = Some("solver".into());
        job.read_stdout = true;
        job.mounts = vec!["/opt".into()];
        let expected = serde_json::json!({"protocol": 1, "call": "validate", "job": {
            "placement": {"hosts": [
                {"name": "node0", "user": null, "slots": 2},
                {"name": "node1", "user": null, "slots": null},
            ]},
            "start": "per_host", "program": "train", "args": ["é", [255, 97]], "env": {"K": "v"},
            "withheld": ["TOKEN"], "cwd": "/data", "master_addr": "node0", "master_port": 29500,
            "id": "j1", "launcher_args": ["-v"], "ssh_port": 2222, "keep_connections_ms": 60000,
            "mpi": true, "keep_going": true, "feed_stdin": true, "mounts": ["/opt"],
            "mpi_program": "solver", "read_stdout": true,
        }});
        let line = encode(Request::Validate { job: (&job).into() }).unwrap();
        assert_eq!(serde_json::from_slice::<serde_json::Value>(&line).unwrap(), expected);
        assert_eq!(round_trip(&job), job);
    }
}
