//! Finds the scheduler's job that a head runs in, for a job that may outlast its allocation.

use std::net::{ToSocketAddrs, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use launch_plan::{Caller, CheckpointSignal, Request};
use launch_runner_core::submit::JobPhase;
use launch_runner_core::{Error, Runner};
use launch_supervisor::Signal;
use launch_supervisor::jobs::{Entry, Terms};

use crate::submit::frozen;
use crate::{console, runners};

/// How long a head that is not the batch script itself waits for the scheduler to end that script.
const SCRIPT_END_TIMEOUT: Duration = Duration::from_secs(10);

/// Settles which instance of a joined job is the head, since that one takes over the job's record
/// before the instances have met. It is the first task on the host that they all dial.
pub fn choose_the_head(request: &mut Request, caller: &Caller) {
    let is_wanted = request.warning().is_some();
    let Some(join) = request.supervision.join.as_mut().filter(|_| is_wanted) else { return };
    let is_here = || {
        let mut addresses = (join.host.as_str(), 0).to_socket_addrs().into_iter().flatten();
        join.host == caller.hostname || addresses.any(|address| UdpSocket::bind(address).is_ok())
    };
    let is_first = caller.var("SLURM_LOCALID").is_none_or(|place| place == "0");
    join.lead = join.lead.or_else(|| Some(is_first && is_here()));
}

/// `None` for a job that ends with its allocation, and for an instance that is not its job's head.
pub fn terms(
    runner: &Arc<dyn Runner>,
    request: &Request,
    caller: &Caller,
) -> Result<Option<Terms>, Error> {
    let (is_submitted, warning) = (frozen::current().is_some(), request.warning());
    if !is_submitted && warning.is_none() {
        return Ok(None);
    }
    let option = if request.requeue > 0 { "--requeue" } else { "--checkpoint-signal" };
    // A batch script may start its ranks with any backend.
    let others = std::iter::once_with(runners::candidates).flatten();
    let mut runners = [Arc::clone(runner)].into_iter().chain(others);
    let found = runners.find_map(|runner| Some((runner.current_job(&caller.env)?, runner)));
    let Some((current, runner)) = found else {
        let error = Error::usage(format!("{option} needs a job of a scheduler that can requeue"))
            .hint("add --launcher slurm --submit, or run this in a batch script");
        return if warning.is_some() { Err(error) } else { Ok(None) };
    };
    if request.supervision.join.as_ref().is_some_and(|join| join.lead != Some(true)) {
        return Ok(None);
    }
    if request.detach {
        return Err(Error::usage(format!("{option} cannot be used with --detach"))
            .hint("use --submit, or keep the job in the foreground of its batch script"));
    }
    if request.requeue > 0 && !is_submitted {
        // If the scheduler does not answer now, the head asks again later.
        let states = runner.job_states(std::slice::from_ref(&current.job)).unwrap_or_default();
        if states.iter().any(|state| state.phase == JobPhase::Running && !state.can_requeue) {
            return Err(Error::usage(format!("job {} cannot be requeued", current.job.id))
                .hint("use --submit, or a batch job that allows it, as with `sbatch --requeue`"));
        }
    }
    let signal = |signal| match signal {
        CheckpointSignal::Usr1 => Signal::User1,
        CheckpointSignal::Usr2 => Signal::User2,
        _ => Signal::Terminate,
    };
    Ok(Some(Terms {
        runner,
        current,
        max_requeues: request.requeue,
        warning: warning.map(|(name, before)| (signal(name), before)),
        hears_scheduler: super::is_scheduler_task(caller),
    }))
}

/// Hands the job back to the scheduler if it is to go on.
pub fn leave(entry: &Entry, caller: &Caller) {
    match entry.leave_allocation() {
        // The script's next command must not run as if the job had ended.
        Ok(true) if !super::is_scheduler_task(caller) => std::thread::sleep(SCRIPT_END_TIMEOUT),
        Ok(_) => {}
        Err(error) => console::error(&error),
    }
}
