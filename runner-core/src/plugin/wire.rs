//! The messages, one line of JSON each. Both sides ignore fields that they do not know.

mod job;

use serde::{Deserialize, Serialize};

pub(super) use self::job::{Bytes, WireCommand, WireJob, WireSubmission};
use crate::acquire::HostUpdate;
use crate::submit::{CurrentJob, JobState, SchedulerJob};
use crate::task::TaskVariable;
use crate::{Capabilities, Error, Remark};

/// A message, with the version that gives it its meaning.
#[derive(Serialize)]
struct Envelope<T> {
    protocol: u32,
    #[serde(flatten)]
    body: T,
}

/// What is read first, since the rest of another version's message may have any shape.
#[derive(Deserialize)]
pub(super) struct Version {
    pub protocol: u32,
}

pub(super) fn encode(body: impl Serialize) -> Result<Vec<u8>, Error> {
    let mut line = serde_json::to_vec(&Envelope { protocol: super::PROTOCOL, body })
        .map_err(|error| Error::cluster(format!("cannot write a plug-in message: {error}")))?;
    line.push(b'\n');
    Ok(line)
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "call", rename_all = "snake_case")]
pub(super) enum Request {
    Describe,
    Exists,
    Validate { job: WireJob },
    Command { job: WireJob },
    Classify { line: String },
    Acquire { job: WireJob },
    Replace { job: WireJob, number: usize, previous: Option<String> },
    Release { job: WireJob },
    Manifests { job: WireJob },
    PlanSubmission { submission: WireSubmission },
    Submit { submission: WireSubmission },
    JobStates { jobs: Vec<SchedulerJob> },
    Cancel { job: SchedulerJob },
    FirstHostCommand { job: SchedulerJob, argv: Vec<Bytes> },
    OutputCommand { job: SchedulerJob, since_seconds: Option<u64> },
    Requeue { job: SchedulerJob, is_ending: bool },
}

/// An answer: one of the two is there.
#[derive(Serialize, Deserialize)]
pub(super) struct Answer<T> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub result: Option<T>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
}

/// A line that comes before the answer to [`Request::Acquire`] or [`Request::Replace`].
#[derive(Serialize, Deserialize)]
pub(super) struct Progress {
    pub number: usize,
    pub update: HostUpdate,
}

/// The result of a call that has nothing to say.
#[derive(Serialize, Deserialize)]
pub(super) struct Done {}

#[derive(Serialize, Deserialize)]
pub(super) struct Manifests {
    pub manifests: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Description {
    pub capabilities: Capabilities,
    /// It answers [`Request::Classify`], any number of times in one run.
    pub classify: bool,
    /// It answers [`Request::Replace`].
    pub replace: bool,
    /// It answers [`Request::Manifests`].
    pub manifests: bool,
    /// `auto` should choose it in the environment in which it was run.
    pub claims: bool,
    pub task_variables: Vec<TaskVariable>,
    /// The scheduler's job in the environment in which it was run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub current_job: Option<CurrentJob>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct States {
    pub states: Vec<JobState>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Found {
    pub version: String,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Accepted {
    #[serde(default)]
    pub uses_image: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shares_allocation: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Commands {
    pub commands: Vec<WireCommand>,
}

#[derive(Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct Classified {
    #[serde(with = "WireRemark")]
    pub remark: Remark,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Remark", tag = "remark", rename_all = "snake_case")]
enum WireRemark {
    Queued,
    Granted,
    Unreachable {
        host: Option<String>,
        hint: String,
    },
    Noise,
    LoginDropped,
    HostFailed {
        host: String,
        hint: String,
    },
    Cancelled,
    NodeLost {
        number: u32,
    },
    QueuedFor {
        reason: String,
    },
    #[serde(other)]
    Other,
}
