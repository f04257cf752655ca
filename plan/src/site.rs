//! What planning needs to know about the backend and the hosts.

pub(crate) use launch_runner_core::hostlist::is_loopback;
use launch_runner_core::{Capabilities, Host};

use crate::Caller;

/// The circumstances of a job.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Site {
    pub capabilities: Capabilities,
    /// Every rank that this instance plans runs on the caller's machine, with the caller's devices.
    pub only_here: bool,
    /// The ranks run inside a container image.
    pub in_image: bool,
    /// The ranks belong to a Slurm step: the backend's, or the one that the caller is a task of.
    pub in_slurm_step: bool,
}

/// Whether `host` is the caller's own machine and account, judged without a look-up.
pub(crate) fn is_here(host: &Host, caller: &Caller) -> bool {
    let short = caller.hostname.split('.').next().unwrap_or_default();
    host.user.is_none()
        && (is_loopback(&host.name)
            || host.name.eq_ignore_ascii_case(&caller.hostname)
            || host.name.eq_ignore_ascii_case(short))
}
