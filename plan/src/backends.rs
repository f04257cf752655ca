//! The backends that planning knows without being told of them.
//!
//! A task of `srun` and a deploy file must be understood before the job's backend is looked up.

use std::sync::Arc;

use launch_runner_core::{Capabilities, Local, Runner};
use launch_runner_slurm::Slurm;

pub(crate) fn known() -> Vec<Arc<dyn Runner>> {
    vec![Arc::new(Local), Arc::new(Slurm)]
}

/// What the backend called `name` can do. One that is not known counts as the least, which reaches
/// the hosts that it is given.
pub(crate) fn capabilities(name: &str) -> Capabilities {
    let found = known().into_iter().find(|runner| runner.name().eq_ignore_ascii_case(name));
    found.map(|runner| runner.capabilities()).unwrap_or_default()
}
