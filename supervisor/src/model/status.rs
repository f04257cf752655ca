//! What a running job answers when it is asked for its status.

use serde::{Deserialize, Serialize};

use super::{Attempt, TimeAccount};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LiveStatus {
    /// The attempts that have ended.
    pub attempts: Vec<Attempt>,
    /// The attempt that is running. Its outcome, its exit code and its end mean nothing yet.
    pub current: Option<Attempt>,
    /// Over all attempts so far.
    pub time: Option<TimeAccount>,
    pub goodput: Option<f64>,
    /// Those of the current attempt, in order.
    pub ranks: Vec<RankStatus>,
}

/// What is not known is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RankStatus {
    pub rank: u32,
    pub role: Option<String>,
    pub host: String,
    pub exit_code: Option<u8>,
    pub step: Option<u64>,
    pub steps_per_second: Option<f64>,
    pub cpu_percent: Option<f64>,
    pub rss_bytes: Option<u64>,
    pub rss_bytes_per_minute: Option<i64>,
    pub gpu_percent: Option<f64>,
    pub gpu_memory_bytes: Option<u64>,
    pub seconds_since_output: Option<f64>,
    /// It keeps its peers waiting at collectives.
    pub slow: bool,
}
