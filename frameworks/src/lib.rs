//! What each machine-learning framework expects of its processes, as pure functions.

pub mod jax;
mod layout;
pub mod mindspore;
pub mod mlx;
pub mod torch;
pub mod xla;

use launch_runner_core::Error;
use launch_runner_core::process::{HostPlan, Preparation};

pub use layout::{Layout, LayoutHost};

/// Shapes a job's processes for one framework, or to match another launcher.
pub trait Framework: std::fmt::Debug + Send + Sync {
    /// Asks more of a host before the job starts: ports, variables, facts. `slots` is the host's
    /// count of ranks where that is known already.
    fn prepare(&self, _listed_at: usize, _slots: Option<u32>, _preparation: &mut Preparation) {}

    /// Changes the plan of `layout.hosts[host]`, which starts as one process for each slot, with
    /// the program, the rank variables, and any device mask and binding.
    fn apply(&self, layout: &Layout<'_>, host: usize, plan: &mut HostPlan) -> Result<(), Error>;

    /// Whether [`apply`](Self::apply) reads the address or facts of hosts other than its own and
    /// the first.
    fn needs_all_peers(&self) -> bool {
        false
    }
}
