//! Starts one program as many ranks through Slurm's `srun`.
//!
//! Inside an allocation a job is a step of it. Elsewhere `srun` asks for an allocation, on the
//! hosts that the job names or on any. The hosts need only `sh`.
//!
//! ```
//! use launch_runner_slurm::{Host, Job, Runner, Slurm};
//!
//! let job = Job::new("python", [Host::new("node0", 4), Host::new("node1", 4)]).args(["train.py"]);
//! let invocation = Slurm.get_cmd(&job)?;
//! assert_eq!(invocation.commands[0].program, "srun");
//! // `invocation.run()?` runs the job to its end and gives its exit code.
//! # Ok::<(), launch_runner_slurm::Error>(())
//! ```

mod allocation;
mod arguments;
mod batch;
mod container;
mod input;
mod messages;
mod nodelist;
mod pmi;
mod query;
mod queue;
mod resources;
mod runner;
mod script;
mod tasks;
mod time;
mod tres;
mod variables;

pub use launch_runner_core::prelude::*;
pub use runner::Slurm;

/// Slurm's notations, which `launch-plan` reads too.
#[doc(hidden)]
pub mod notation {
    pub use crate::time::seconds;
    pub use crate::tres::{gpu_count, gpu_count_in_list};
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
