//! Runs a job under the supervisor.

mod allocation;
mod hook;
mod metrics;
mod reporter;
mod when_ready;

use std::borrow::Cow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use launch_plan::{Caller, Program, Request};
use launch_runner_core::roster::Planner;
use launch_runner_core::{Error, Job, Runner};
use launch_supervisor::jobs::{self, Detached, Terminal, Terms};
use launch_supervisor::{Event, Report, Supervision, Supervisor};

pub use self::allocation::choose_the_head;
use self::hook::Hooks;
pub use self::reporter::{Reporter, print_report};
use self::when_ready::WhenReady;
use crate::jobs::store;
use crate::submit::{frozen, remote};
use crate::{caller, console, events, python, runtime};

/// How long a stopped job waits to print its report, where stderr may be blocked like stdout.
const STDERR_TIMEOUT: Duration = Duration::from_secs(1);

/// Runs `job` to its end, or until it has detached, and gives the exit code.
pub fn supervise(
    runner: Arc<dyn Runner>,
    mut job: Job,
    planner: Arc<dyn Planner>,
    request: &Request,
) -> Result<u8, Error> {
    let caller = caller::current();
    let terms = allocation::terms(&runner, request, caller)?;
    if let Some(terms) = terms.as_ref().filter(|it| it.max_requeues > 0 && job.id.is_none()) {
        job.id = store(caller)?.earlier_id(terms, request.name.as_deref(), &program(request));
    }
    let supervisor = Supervisor::new(runner, job).planner(planner).handle_signals();
    if !request.detach {
        return run(supervisor, request, terms, None);
    }
    // SAFETY: nothing that leads here leaves a thread running.
    match unsafe { jobs::detach() }? {
        Detached::Head(terminal) => run(supervisor, request, None, Some(terminal)),
        Detached::Left(id) => {
            if request.verbosity >= 0 {
                let is_unique = namesake(&id, request, caller::current()).is_none();
                let job = request.name.as_ref().filter(|_| is_unique).unwrap_or(&id);
                console::note(format_args!(
                    "detached; try `launch logs -f {job}` and `launch stop {job}`"
                ));
            }
            if python::is_the_caller() {
                return Ok(0);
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
    mut supervisor: Supervisor,
    request: &Request,
    terms: Option<Terms>,
    mut terminal: Option<Terminal>,
) -> Result<u8, Error> {
    let caller = caller::current();
    supervisor = metrics::add_to(supervisor, request)?;
    let (id, name, program) = (supervisor.id(), request.name.as_deref(), program(request));
    let is_in_allocation = terms.is_some();
    let entry = store(caller).and_then(|store| match terms {
        Some(terms) => store.enter_allocation(id, supervisor.control(), name, &program, terms),
        None => store.enter(id, supervisor.control(), name, &program),
    });
    let is_submitted = frozen::current().is_some();
    if !is_submitted {
        warn_of_namesakes(id, request, caller);
    }
    let mut settings = settings(request, caller);
    let mut detached_entry = None;
    if is_in_allocation {
        // Its record is all that leads from one allocation to the next.
        let entry = entry.clone()?;
        settings.log_dir.get_or_insert_with(|| entry.folder().to_owned());
        settings.stack_hook = true;
        supervisor = supervisor.resume(&entry);
    }
    if request.detach {
        // Only its record leads to a detached job. Any other job can do without one.
        let entry = detached_entry.insert(entry.clone()?);
        if let Some(warning) = entry.warning().filter(|_| request.verbosity >= 0) {
            console::warn(warning);
        }
        settings.log_dir.get_or_insert_with(|| entry.folder().to_owned());
        settings.stack_hook = true;
    }
    // The head's own output goes to the job's folder too, where it would repeat the logs.
    if request.detach || is_in_allocation && is_submitted {
        (settings.show, settings.show_roles) = (Some(Vec::new()), Vec::new());
    }
    if let Some(call) = settings.call.as_mut().filter(|_| request.detach || is_submitted) {
        call.results = store(caller)?.results_file(supervisor.id());
    }
    if let Ok(entry) = &entry {
        console::date_messages_in(entry.folder());
        supervisor = supervisor.subscribe(entry.subscriber());
        if !is_in_allocation {
            supervisor = supervisor.exit_code_file(entry.exit_code_file());
        }
    }
    if let Some(command) = WhenReady::new(request, supervisor.control(), detached_entry.clone()) {
        supervisor = supervisor.subscribe(move |event| command.on_event(&event));
    }
    let mut hooks = None;
    if let Some(commands) = request.on_event.clone() {
        let (started, subscriber) =
            Hooks::start(commands, supervisor.id(), request.name.as_deref())?;
        (hooks, supervisor) = (Some(started), supervisor.subscribe(subscriber));
    }
    supervisor = events::stream::add_to(supervisor, request.name.as_deref(), request.detach)?;

    let mut reporter = Reporter::new(request);
    let ending = Ending { request: request.clone(), is_printed: Arc::default() };
    let observed_ending = ending.clone();
    let report = runtime::block_on(supervisor.settings(settings).run(move |event| {
        reporter.show(&event);
        match (&event, &detached_entry) {
            // It is printed here, since only this thread may wait for a reader.
            (Event::Ended { report, mid_line, .. }, _) => observed_ending.print(report, *mid_line),
            // A joined instance does not wait for the others, which may be started after it.
            (Event::Started { .. } | Event::Joining, Some(entry)) => {
                if let Some(terminal) = terminal.take() {
                    terminal.leave(entry);
                }
            }
            _ => {}
        }
    }))?;
    if let Ok(entry) = &entry {
        entry.close(report.exit_code);
    }
    ending.print_if_stdout_is_blocked(report.clone());
    if let Some(hooks) = hooks {
        hooks.finish();
    }
    if let Ok(entry) = &entry {
        allocation::leave(entry, caller);
    }
    let is_remote = frozen::current().is_some_and(|job| job.remote.is_some());
    Ok(if is_remote { remote::leave(&report, request) } else { report.exit_code })
}

/// The name of the job's program, or those of its roles, for its record.
pub fn program(request: &Request) -> Cow<'_, str> {
    match &request.program {
        Program::Script(it) | Program::Module(it) | Program::Executable(it) => it.to_string_lossy(),
        _ => request.role_names().join(",").into(),
    }
}

/// Call it once the job has a record, so that of two which start together at least one warns. Says
/// whether the name means this job alone.
pub fn warn_of_namesakes(id: &str, request: &Request, caller: &Caller) -> bool {
    let other = (request.verbosity >= 0).then(|| namesake(id, request, caller)).flatten();
    if let Some((name, other)) = request.name.as_ref().zip(other.as_ref()) {
        console::warn(format_args!(
            "job {other} is already running under the name {name}; while both run, refer to this one as {id}"
        ));
    }
    other.is_none()
}

/// The id of another job that is running under the name of the job `id`.
fn namesake(id: &str, request: &Request, caller: &Caller) -> Option<String> {
    // The instances of a joined job each have a record, and all the same name.
    let name = request.name.as_ref().filter(|_| request.supervision.join.is_none())?;
    let running = store(caller).ok()?.running_as(name);
    running.into_iter().map(|other| other.id).find(|other| other != id)
}

fn settings(request: &Request, caller: &Caller) -> Supervision {
    let mut settings = request.supervision.clone();
    settings.color = request.color.unwrap_or_else(console::stdout_takes_color);
    settings.under_scheduler |= caller.var("SLURM_JOB_ID").is_some();
    settings.is_scheduler_task = is_scheduler_task(caller);
    settings
}

/// This holds for a task of `srun`, and for a batch script that has called `exec`.
fn is_scheduler_task(caller: &Caller) -> bool {
    caller.var("SLURM_TASK_PID").and_then(|pid| pid.parse().ok()) == Some(std::process::id())
}

/// Prints a job's report, once.
#[derive(Clone)]
struct Ending {
    request: Request,
    is_printed: Arc<AtomicBool>,
}

impl Ending {
    fn print(&self, report: &Report, mid_line: bool) {
        if self.is_printed.swap(true, Ordering::Relaxed) {
            return;
        }
        print_report(report, &self.request);
        let start = if mid_line { "\n" } else { "" };
        if self.request.json
            && let Err(error) =
                console::print_json(format_args!("{start}{}\n", serde_json::json!(report)))
        {
            console::warn(error.message);
        }
    }

    /// A job that is stopped while nothing reads its stdout ends without its last event.
    fn print_if_stdout_is_blocked(self, report: Report) {
        if self.is_printed.swap(true, Ordering::Relaxed) {
            return;
        }
        let (printing, printed) = mpsc::channel::<()>();
        let thread = std::thread::Builder::new().spawn(move || {
            print_report(&report, &self.request);
            drop(printing);
        });
        if thread.is_ok() {
            // Nothing is sent, so this returns when the thread ends or the time is up.
            printed.recv_timeout(STDERR_TIMEOUT).unwrap_or(());
        }
    }
}
