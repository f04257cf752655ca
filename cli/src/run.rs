//! `launch run`: from a request to its exit code.

use launch_plan::dialect::accelerate;
use launch_plan::options::RunOptions;
use launch_plan::{Caller, DryRun, Request, Resolved};
use launch_runner_core::{Error, Invocation, acquire};
use launch_supervisor::Supervisor;
use rustix::process::Signal;

use crate::submit::{self, frozen};
use crate::{caller, console, direct, events, python, runners, runtime, supervise};

/// Runs the job that `options` describe.
pub fn command(options: RunOptions, caller: &Caller) -> Result<u8, Error> {
    let mut request = options.request(caller)?;
    accelerate::adapt(&mut request, caller)?;
    run(request)
}

/// Runs a job, or prints its plan, and gives the exit code.
pub fn run(mut request: Request) -> Result<u8, Error> {
    python::adapt(&mut request);
    if let Some(job) = frozen::current() {
        job.adapt(&mut request, caller::current());
    }
    console::set_color(request.color);
    if let Some(reason) =
        launch_plan::reason_to_skip(&request, caller::current()).filter(|_| !request.submit)
    {
        warn(&request, &[reason]);
        return Ok(0);
    }
    let mut prepared = prepare(request)?;
    python::check(&prepared)?;
    submit::use_stored_files(&mut prepared, caller::current())?;
    warn(&prepared.request, &prepared.request.warnings);
    if prepared.request.submit {
        return submit::submit(&prepared);
    }
    if prepared.request.dry_run {
        return print_plan(&prepared).map(|()| 0);
    }
    let Resolved { runner, job, planner, mut request, .. } = prepared;
    supervise::choose_the_head(&mut request, caller::current());
    if !request.direct {
        return supervise::supervise(runner, job, planner, &request);
    }
    events::stream::when_reader_is_gone(|| {
        rustix::process::kill_process(rustix::process::getpid(), Signal::TERM).unwrap_or(());
    })?;
    runtime::block_on(direct::run(&*runner, job, request.verbosity))?
}

/// Discovers hosts, chooses the backend and refuses what it cannot do. Contacts no host.
pub fn prepare(request: Request) -> Result<Resolved, Error> {
    launch_plan::resolve_among(request, caller::current(), runners::find, runners::candidates)
}

fn print_plan(prepared: &Resolved) -> Result<(), Error> {
    let invocation = invocation(prepared)?;
    let Resolved { runner, job, .. } = prepared;
    let manifests =
        if acquire::is_needed(&**runner, job) { runner.manifests(job)? } else { Vec::new() };
    print_dry_run(&DryRun::new(prepared, &invocation).manifests(manifests), &prepared.request)
}

/// Prints a plan, and then its warnings.
pub fn print_dry_run(dry_run: &DryRun<'_>, request: &Request) -> Result<(), Error> {
    console::stream(|out| {
        let warnings = dry_run.write(out)?;
        out.flush()?;
        warn(request, &warnings);
        Ok(())
    })
}

fn invocation(
    Resolved { runner, job, planner, request, .. }: &Resolved,
) -> Result<Invocation, Error> {
    if request.direct {
        return runner.get_cmd(job);
    }
    let supervisor = Supervisor::new(runner.clone(), job.clone()).planner(planner.clone());
    supervisor.settings(request.supervision.clone()).invocation()
}

fn warn(request: &Request, warnings: &[String]) {
    warnings.iter().filter(|_| request.verbosity >= 0).for_each(console::warn);
}
