//! Random values that are not secrets.

use std::hash::{BuildHasher, RandomState};

/// A number that differs from call to call.
pub fn number() -> u64 {
    // A forked process has its parent's random state, so the process id keeps their numbers apart.
    RandomState::new().hash_one(std::process::id())
}

/// The id of a new job.
pub fn job_id() -> String {
    format!("{:08x}", number() >> 32)
}
