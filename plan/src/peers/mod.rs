//! Detects that `srun`, Kubeflow or another platform started this instance as one of several.

mod auto;
mod common;
mod kubeflow;
mod platforms;
mod slurm;
#[cfg(test)]
mod tests;

use launch_runner_core::Error;

use crate::{Caller, Request};
pub(crate) use auto::warning_if_alone;

/// Makes `request` a joined job if the caller is a task of an `srun` or a pod of a Kubeflow
/// PyTorchJob, or if it has `--join auto`. The user's own join options take precedence.
pub fn detect(request: &mut Request, caller: &Caller) -> Result<(), Error> {
    if request.join_auto { auto::join(request, caller) } else { detect_unasked(request, caller) }
}

/// A rank of another `launch` inherits the variables of a task or a pod, but it is neither.
fn is_rank(caller: &Caller) -> bool {
    caller.var_os("LAUNCH_JOB_ID").is_some()
}

fn detect_unasked(request: &mut Request, caller: &Caller) -> Result<(), Error> {
    if is_rank(caller) {
        return Ok(());
    }
    match slurm::Step::of(caller)? {
        Some(step) => step.join(request, caller),
        None => kubeflow::join(request, caller),
    }
}

/// Why the caller should start nothing and exit with 0, if that is so.
///
/// When every task of an `srun` is given a job with a backend of its own, such as ssh, the first
/// task runs that job. [`resolve`](crate::resolve) refuses it in the other tasks.
pub fn reason_to_skip(request: &Request, caller: &Caller) -> Option<String> {
    if is_rank(caller) || request.join_auto {
        return None;
    }
    // If the step's variables are invalid, `resolve` reports that.
    slurm::Step::of(caller).ok()??.reason_to_skip(request)
}

/// Whether the caller is one of several tasks of an `srun`, or a pod of a PyTorchJob.
#[cfg(feature = "dialects")]
pub(crate) fn is_one_of_several(caller: &Caller) -> Result<bool, Error> {
    let is_pod = caller.var_os("PET_NNODES").is_some();
    Ok(!is_rank(caller) && (is_pod || slurm::Step::of(caller)?.is_some()))
}

/// Whether `srun` or another `launch` started the caller. It must then not spread to the
/// allocation's other hosts unless the user asks for that.
pub(crate) fn is_placed(caller: &Caller) -> Result<bool, Error> {
    Ok(is_rank(caller) || slurm::id_and_tasks(caller)?.is_some())
}
