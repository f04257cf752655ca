//! Runs a job under the supervisor.

mod narrator;
mod when_ready;

use std::sync::{Arc, Mutex, PoisonError};

use launch_plan::{Program, Request};
use launch_runner_core::roster::Planner;
use launch_runner_core::{Error, Job, Runner};
use launch_supervisor::jobs::{self, Detached, Store, Terminal};
use launch_supervisor::{Event, Supervisor};

pub use self::narrator::{Narrator, conclude};
use self::when_ready::WhenReady;
use crate::{caller, console, runtime};

/// Runs `job` to its end, or until it has detached, and gives the exit code.
pub fn supervise(
    runner: Arc<dyn Runner>,
    job: Job,
    planner: Arc<dyn Planner>,
    request: &Request,
) -> Result<u8, Error> {
    let supervisor = Supervisor::new(runner, job).planner(planner).handle_signals();
    if !request.detach {
        return run(supervisor, request, None);
    }
    // SAFETY: nothing that leads here leaves a thread running.
    match unsafe { jobs::detach() }? {
        Detached::Head(terminal) => run(supervisor, request, Some(terminal)),
        Detached::Left(id) => {
            if request.verbosity >= 0 {
                let job = request.name.as_ref().unwrap_or(&id);
                console::note(format_args!(
                    "detached; try `launch logs -f {job}` and `launch stop {job}`"
                ));
            }
            let line =
                if request.json { serde_json::json!({ "job_id": id }).to_string() } else { id };
            console::print(format_args!("{line}\n")).map(|()| 0)
        }
        Detached::Ended(code) => Ok(code),
        _ => Ok(0),
    }
}

fn run(
    supervisor: Supervisor,
    request: &Request,
    mut terminal: Option<Terminal>,
) -> Result<u8, Error> {
    let caller = caller::current();
    let program = match &request.program {
        Program::Script(it) | Program::Module(it) | Program::Executable(it) => it.to_string_lossy(),
        _ => "".into(),
    };
    let entry = Store::of_user(&caller.env)
        .and_then(|it| it.enter(&supervisor, request.name.as_deref(), &program));
    let mut settings = request.supervision.clone();
    settings.color = request.color.unwrap_or_else(console::stdout_takes_color);
    settings.under_scheduler |= caller.var("SLURM_JOB_ID").is_some();
    if request.detach {
        let folder = entry.as_ref().map_err(Error::clone)?.folder();
        settings.log_dir.get_or_insert_with(|| folder.to_owned());
        (settings.show, settings.stack_hook) = (Some(Vec::new()), true);
    }

    let mut narrator = Narrator::new(request);
    let when_ready = WhenReady::new(request, supervisor.control());
    let entry = Arc::new(Mutex::new(entry.ok()));
    let (noted, command) = (Arc::clone(&entry), when_ready.clone());
    let told = request.clone();
    let report = runtime::block_on(supervisor.settings(settings).run(move |event| {
        narrator.tell(&event);
        command.follow(&event);
        // Here and not after the job, since only this thread may wait on a reader.
        if let Event::Ended { report, mid_line, .. } = &event {
            conclude(report, &told);
            if told.json {
                let start = if *mid_line { "\n" } else { "" };
                let _ = console::print(format_args!("{start}{}\n", serde_json::json!(report)));
            }
        }
        if let Some(entry) = &mut *noted.lock().unwrap_or_else(PoisonError::into_inner) {
            entry.note(&event);
            // A joined instance does not wait for the others, which may be started after it.
            if let Some(terminal) =
                terminal.take_if(|_| matches!(event, Event::Started { .. } | Event::Joining))
            {
                let _ = terminal.leave(entry);
            }
        }
    }))?;
    when_ready.end();
    if let Some(entry) = &mut *entry.lock().unwrap_or_else(PoisonError::into_inner) {
        entry.close(report.exit_code);
    }
    Ok(report.exit_code)
}
