//! `--submit`: handing the whole job to a scheduler, and running it when its turn has come.

pub mod frozen;
pub mod remote;

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, Stdio};

use launch_plan::{Caller, DryRun, Request, Resolved};
use launch_runner_core::submit::{Submission, SubmissionPlan};
use launch_runner_core::{Availability, Error, Invocation, Start};
use launch_supervisor::jobs::{PROGRAM, Store, SubmittedFiles};

use self::frozen::Frozen;
use self::remote::Remote;
use crate::{caller, console, events, jobs, python, runtime, supervise};

/// The first argument of the command that a scheduler runs. The job's files follow.
pub const FLAG: &str = "--run-submitted";

/// Submits the job, or prints what would be submitted.
pub fn submit(resolved: &Resolved) -> Result<u8, Error> {
    let (Resolved { runner, job, request, .. }, caller) = (resolved, caller::current());
    let store = jobs::store(caller)?;
    let id = job.id.clone().unwrap_or_else(Store::new_id);
    let files = store.submitted_files(&id);
    let mut submission = submission(resolved, &id, &files);
    let plan = runner.plan_submission(&submission)?;
    check_warning(request, &plan)?;
    let no_commands = Invocation::default();
    let dry_run = DryRun::new(resolved, &no_commands).submission(plan.clone());
    if request.dry_run {
        return crate::run::print_dry_run(&dry_run, request).map(|()| 0);
    }
    resolved.check_files(caller)?;
    if let Availability::Missing(error) = runtime::block_on(runner.backend_exists())? {
        return Err(error);
    }

    let (name, settings) = (request.name.as_deref(), &request.supervision);
    let program = supervise::program(request);
    let is_remote = runner.capabilities().submits_remotely;
    // A remote job's folder of logs is on its own hosts.
    let draft =
        store.draft(&id, name, &program, settings.log_dir.as_deref().filter(|_| !is_remote))?;
    let mut frozen = Frozen::new(&id, resolved, plan.launcher_args, caller);
    if is_remote {
        frozen.remote = Some(Remote::new(request, plan.first_host)?);
        submission.contents = frozen.to_bytes()?;
    } else {
        draft.keep(&frozen.to_bytes()?, settings)?;
        check_can_execute(&files.program)?;
    }
    let accepted = runner.submit(&submission)?;
    if let Err(error) = draft.accept(&**runner, accepted.clone()) {
        // The job's files are gone with its record, so it could only fail.
        runner.cancel(&accepted)?;
        return Err(Error::cluster(format!("cannot record the job, so it was cancelled: {error}"))
            .hint("make room in the folder of records, and submit it again"));
    }

    events::stream::submitted(&id, name);
    let is_unique = supervise::warn_of_namesakes(&id, request, caller);
    if request.verbosity >= 0 {
        let job = name.filter(|_| is_unique).unwrap_or(&id);
        console::note(format_args!(
            "submitted as {} job {}; try `launch status {job}` and `launch logs -f {job}`",
            runner.name(),
            accepted.id
        ));
    }
    if python::is_the_caller() {
        return Ok(0);
    }
    let json = || serde_json::json!({ "job_id": id, "scheduler_job": accepted.id }).to_string();
    console::print(if request.json { json() } else { id.clone() } + "\n").map(|()| 0)
}

fn submission(resolved: &Resolved, id: &str, files: &SubmittedFiles) -> Submission {
    let mut job = resolved.job.clone();
    job.id = Some(id.to_owned());
    job.start = Start::PerHost;
    job.program = files.program.clone().into();
    job.args = vec![FLAG.into(), files.contents.clone().into()];
    let mut submission = Submission::new(job);
    submission.name.clone_from(&resolved.request.name);
    submission.output = Some(files.output.clone());
    submission.may_requeue = resolved.request.requeue > 0;
    let hosts = submission.job.host_count();
    let fewest = resolved.request.supervision.nodes.as_ref().map(|nodes| *nodes.start() as usize);
    submission.dispensable_hosts = hosts.saturating_sub(fewest.unwrap_or(hosts));
    if resolved.runner.capabilities().submits_remotely {
        (submission.job.program, submission.job.args) = (PROGRAM.into(), vec![FLAG.into()]);
        submission.output = None;
        submission.replacements = remote::replacements(&resolved.request);
    }
    submission
}

fn check_warning(request: &Request, plan: &SubmissionPlan) -> Result<(), Error> {
    match request.checkpoint_signal.zip(plan.time_limit_seconds) {
        Some(((_, before), limit)) if before.as_secs() >= limit => {
            let before = humantime::format_duration(before);
            let limit = humantime::format_duration(std::time::Duration::from_secs(limit));
            Err(Error::usage(format!(
                "--checkpoint-signal comes {before} before the time limit, which is only {limit}"
            ))
            .hint("give it the time that the ranks need to save, or raise the limit"))
        }
        _ => Ok(()),
    }
}

fn check_can_execute(program: &Path) -> Result<(), Error> {
    let run = Command::new(program).arg("--version").stdout(Stdio::null()).status();
    run.map(drop).map_err(|error| {
        Error::usage(format!("cannot execute {}: {error}", program.display()))
            .hint("set XDG_STATE_HOME to a folder that the nodes share, and that allows programs")
    })
}

/// Runs the job whose frozen form is in the files at `paths`. `dispatch` runs its command line.
///
/// # Safety
///
/// The process must have no other thread.
pub unsafe fn run_submitted(
    paths: &[OsString],
    dispatch: impl FnOnce(&Frozen) -> Result<u8, Error>,
) -> Result<u8, Error> {
    let read = |path: &OsString| {
        std::fs::read(path).map_err(|error| {
            Error::usage(format!("cannot read the submitted job {}: {error}", path.display()))
                .hint("a job that has ended cannot run again: submit it anew")
        })
    };
    let bytes = paths.iter().map(read).collect::<Result<Vec<_>, _>>()?.concat();
    // SAFETY: there is one thread, as the caller has promised.
    let frozen = unsafe { Frozen::from_bytes(&bytes)?.install() };
    let result = dispatch(frozen);
    // A head that has taken the record over ends it itself, and gives no error.
    if let Err(error) = &result
        && let Some(mut record) = jobs::store(caller::current())?.get(&frozen.id)
    {
        record.fail(error);
    }
    result
}

/// Points the job that this process runs to what was stored for it, if it was submitted.
pub fn use_stored_files(resolved: &mut Resolved, caller: &Caller) -> Result<(), Error> {
    let Some(frozen) = frozen::current() else { return Ok(()) };
    resolved.job.id = Some(frozen.id.clone());
    if let Some(call) = &mut resolved.request.supervision.call {
        call.input = jobs::store(caller)?.submitted_files(&frozen.id).input;
    }
    if let Some(code) = &mut resolved.request.supervision.sync {
        let store = jobs::store(caller)?;
        *code = store.submitted_files(&frozen.id).code;
        if let Some(remote) = &frozen.remote {
            // The job's own folder must not exist until its head makes a record there.
            *code = store.submitted_files(&format!(".{}", frozen.id)).code;
            remote.unpack(code)?;
        }
    }
    Ok(())
}
