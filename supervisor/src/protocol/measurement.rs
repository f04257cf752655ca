//! What an agent measures of its ranks.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MeasureSettings {
    /// The regular expression of a line that is progress.
    pub progress: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Measurement {}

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
