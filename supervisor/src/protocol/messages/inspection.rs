//! What an agent finds when it looks at its ranks: where they are, and their latest collectives.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::ProcessName;

/// One process of the attempt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inspection {
    pub process: ProcessName,
    /// The innermost frame comes first. `None` if the process has exited.
    pub stack: Option<String>,
    /// A signal or a debugger has stopped it.
    pub is_stopped: bool,
    /// It stays in an uninterruptible sleep, in this function of the kernel if that is not empty.
    pub kernel_wait: Option<String>,
    /// The process groups that it belongs to.
    pub groups: Vec<GroupId>,
    /// `None` if it gave no answer that could be read.
    pub record: Option<Record>,
}

/// Tells a process group from all others of the attempt.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GroupId {
    pub size: u32,
    pub name: String,
    /// Its lowest rank. Groups that were split from one may share a name.
    pub first: u32,
    /// How often the rank had called `init_process_group`, which starts the names again.
    pub generation: u32,
}

/// The part of a rank's record that shows what it waits for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// For each series, in order: those around the first that is pending, and the last. The
    /// series that the rank has entered last comes last.
    pub collectives: Vec<Collective>,
    /// Something else is pending, such as a send or a receive.
    pub has_other_wait: bool,
    /// How long ago it last entered anything. `None` if it never has.
    pub idle: Option<Duration>,
}

/// The collectives that are numbered together: those of one group in one library.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Series {
    /// A place in the rank's list of groups.
    pub group: u32,
    pub is_nccl: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Collective {
    pub series: Series,
    pub number: u64,
    /// Such as `all_reduce`.
    pub kind: String,
    /// The shapes of its inputs as text, and how many elements they have in all.
    pub shape: String,
    pub elements: u64,
    pub dtype: String,
    /// How long ago the rank entered it, if it has not finished.
    pub pending_for: Option<Duration>,
}

/// When an agent's ranks entered their latest collectives.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// The number in the request.
    pub round: u32,
    /// The time from the request's arrival to this answer.
    pub took: Duration,
    /// The next sample should wait this long, so that sampling stays cheap.
    pub rest: Duration,
    pub ranks: Vec<Timeline>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Timeline {
    pub rank: u32,
    pub groups: Vec<GroupId>,
    /// In the order of entry. `None` stands for anything but a collective, such as a send.
    pub arrivals: Vec<Option<Arrival>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Arrival {
    pub series: Series,
    pub number: u64,
    /// Microseconds before the request arrived, so the hosts' clocks need not agree.
    pub age_us: i64,
}
