//! What an agent measures of its ranks.

use std::time::Duration;

use launch_runner_core::Error;
use regex::bytes::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};

use crate::model::RankStatus;

const MAX_COMPILED_PATTERN: usize = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MeasureSettings {
    /// The regular expression of a line that is progress.
    pub progress: Option<String>,
}

/// A pattern for lines of output. Its classes are those of ASCII, since Unicode's tables would make
/// the executable larger.
pub fn compile_pattern(text: &str) -> Result<Regex, regex::Error> {
    RegexBuilder::new(text).unicode(false).size_limit(MAX_COMPILED_PATTERN).build()
}

impl MeasureSettings {
    pub fn pattern(&self) -> Result<Option<Regex>, Error> {
        self.progress.as_deref().map(compile_pattern).transpose().map_err(|error| {
            Error::usage(format!("invalid pattern for progress: {error}"))
                .hint(r"give a regular expression, such as 'step (\d+)'")
        })
    }
}

/// Each field is filled in only by the message that is about it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Measurement {
    /// Sent unasked, at most once for each heartbeat, and before any exit.
    pub progress: Option<Advance>,
    /// The head's reader is so slow that the ranks' pipes are not read, so progress cannot be seen.
    pub is_blocked: bool,
    /// Sent at the start of an attempt, by the agent of rank 0.
    pub scheduler_job: Option<String>,
    /// The answer to `Measure`. The head fills in each rank's host and exit code.
    pub ranks: Option<Vec<RankStatus>>,
}

/// The progress of an agent's ranks since it last reported any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Advance {
    /// How long ago the last line matched.
    pub age: Duration,
    pub highest_step: Option<u64>,
    /// The most lines that have matched in one stream, in the whole attempt.
    pub lines: u64,
    /// A stream has had a lower step after a higher one, as in a bar that starts anew each epoch.
    pub has_gone_back: bool,
}

impl Advance {
    /// This progress and the `later` together.
    pub fn and(self, later: Self) -> Self {
        Self {
            age: later.age,
            highest_step: self.highest_step.max(later.highest_step),
            lines: self.lines.max(later.lines),
            has_gone_back: self.has_gone_back || later.has_gone_back,
        }
    }
}

/// The id of the scheduler's job that this process runs in.
pub fn scheduler_job() -> Option<String> {
    let variable = |name| std::env::var(name).ok();
    // Slurm comes first, because its compatibility plug-ins also set PBS's variables.
    let id = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"].into_iter().find_map(variable);
    id.or_else(|| variable("SGE_JOB_SPOOL_DIR").and(variable("JOB_ID"))).filter(|it| is_job_id(it))
}

/// Whether `text` is plain enough to be recorded and shown as a job's id.
pub fn is_job_id(text: &str) -> bool {
    (1..=255).contains(&text.len()) && text.chars().all(|it| it.is_ascii_graphic())
}
