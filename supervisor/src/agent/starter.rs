//! The thread that writes an attempt's files and starts its processes.
//!
//! Any of that can wait for a hung mount, while the agent's loop must go on. Each attempt has a
//! thread of its own, which lasts as long as the attempt, since Linux kills a rank when the thread
//! that started it ends.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Instant;

use launch_runner_core::Error;
use launch_runner_core::process::ProcessSpec;

use super::background::{Notifier, TaskResult};
use super::devices::{DeviceWatch, RELEASE_TIMEOUT};
use super::health::Checker;
use super::plan_files::PlanFiles;
use super::prepare::StartContext;
use super::process::Process;
use super::sync::PendingCopy;
use super::temp_folder::TempFiles;
use super::warm::{self, Warm};
use super::{stacks, stdin};
use crate::os::OrLog;
use crate::os::blocking::BlockingThread;

/// What it takes to start one stage.
pub struct StageRequest {
    pub context: StartContext,
    pub temp_files: Arc<TempFiles>,
    pub stack_hook: bool,
    pub warm: Warm,
    /// Present in the first stage of a plan.
    pub files: Option<PlanFiles>,
    /// Present if their release has to be waited for.
    pub devices: Option<DeviceWatch>,
    /// Present if edits are on their way to the copy that `--sync` made.
    pub update: Option<PendingCopy>,
    /// Each with its place in the plan.
    pub processes: Vec<(u32, ProcessSpec, stdin::Source)>,
}

pub struct StartedStage {
    pub processes: Vec<(Process, Option<Checker>)>,
    /// `None` if the start was cancelled.
    pub result: Option<Result<(), Error>>,
}

/// What the thread is doing.
#[derive(Clone)]
pub struct Step {
    pub began: Instant,
    /// Worded to follow "waiting".
    pub what: String,
    /// It ends by itself after a while.
    pub has_own_limit: bool,
    /// A few seconds of it are no reason for a warning.
    pub is_always_slow: bool,
}

#[derive(Default)]
pub struct Starter {
    thread: BlockingThread,
    pending: Option<Pending>,
}

struct Pending {
    progress: Arc<Progress>,
    processes: mpsc::Receiver<(Process, Option<Checker>)>,
    result: mpsc::Receiver<Result<(), Error>>,
}

struct Progress {
    step: Mutex<Step>,
    is_cancelled: Arc<AtomicBool>,
}

impl Starter {
    /// `notifier` gets [`TaskResult::StageStarted`] when the thread is done.
    pub fn start(&mut self, request: StageRequest, notifier: Notifier) -> Result<(), Error> {
        if self.pending.is_some() {
            return Err(Error::cluster("the stage before has not started yet"));
        }
        let step = Mutex::new(Step::new("for a thread".into(), false));
        let progress = Arc::new(Progress { step, is_cancelled: Arc::default() });
        let ((started, processes), (done, result)) = (mpsc::channel(), mpsc::channel());
        let own = Arc::clone(&progress);
        // After a cancellation nobody receives these, which is no error.
        self.thread.start(move || {
            done.send(start_stage(request, &own, &notifier, |it| drop(started.send(it)))).ok();
            notifier.send(TaskResult::StageStarted);
        })?;
        self.pending = Some(Pending { progress, processes, result });
        Ok(())
    }

    /// `None` unless a stage is being started.
    pub fn step(&self) -> Option<Step> {
        self.pending.as_ref().map(|pending| pending.progress.step().clone())
    }

    pub fn take_if_done(&mut self) -> Option<StartedStage> {
        let result = self.pending.as_ref()?.result.try_recv().ok()?;
        let processes = self.pending.take()?.processes.try_iter().collect();
        Some(StartedStage { processes, result: Some(result) })
    }

    /// From here on no program is executed but by a child that exists already, and which the stop
    /// therefore finds.
    pub fn cancel(&mut self) -> Option<StartedStage> {
        let pending = self.pending.take()?;
        pending.progress.is_cancelled.store(true, Ordering::SeqCst);
        Some(StartedStage { processes: pending.processes.try_iter().collect(), result: None })
    }

    /// Drops `processes` on the thread, since closing a log on NFS waits for the server.
    pub fn discard(&mut self, processes: Vec<Process>) {
        if !processes.is_empty() {
            self.thread.start(move || drop(processes)).or_log("close the attempt's files");
        }
    }
}

impl Step {
    fn new(what: String, has_own_limit: bool) -> Self {
        Self { began: Instant::now(), what, has_own_limit, is_always_slow: false }
    }
}

impl Progress {
    fn begin(&self, what: String, has_own_limit: bool) -> Result<(), Error> {
        *self.step() = Step::new(what, has_own_limit);
        if self.is_cancelled() { Err(Error::cluster("the start was cancelled")) } else { Ok(()) }
    }

    fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::SeqCst)
    }

    fn step(&self) -> MutexGuard<'_, Step> {
        self.step.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn start_stage(
    request: StageRequest,
    progress: &Progress,
    notifier: &Notifier,
    started: impl Fn((Process, Option<Checker>)),
) -> Result<(), Error> {
    let StageRequest {
        context,
        temp_files,
        stack_hook,
        warm,
        files,
        devices,
        update,
        mut processes,
    } = request;
    if let Some(devices) = devices {
        const RELEASE: &str = "for the last attempt's devices to be released";
        progress.begin(RELEASE.to_owned(), true)?;
        let go_on = |held: &str| {
            progress.step().what = format!("{RELEASE} ({held})");
            !progress.is_cancelled()
        };
        if let Some(held) = devices.wait(&context.env, RELEASE_TIMEOUT, go_on) {
            let limit = humantime::format_duration(RELEASE_TIMEOUT);
            notifier.warn(format!("starting on devices that are in use after {limit} ({held})"));
        }
    }
    if let Some(update) = update {
        progress.begin("for --sync to copy the edits".to_owned(), true)?;
        update.wait()?;
    }
    let begin = |path: &Path| progress.begin(format!("to write {}", path.display()), false);
    let _open_pipes = files.map(|files| files.write(&context, begin)).transpose()?;
    let mut stage =
        warm::Stage { context: &context, temp_files: &temp_files, stack_hook: None, notifier };
    if stack_hook {
        progress.begin("to write a temporary file".to_owned(), false)?;
        add_stack_hook(processes.iter_mut().map(|(_, spec, _)| spec), &mut stage);
    }
    let mut warm_starts = warm::WarmStarts::default();
    if processes.iter().any(|(_, spec, _)| spec.warm) {
        progress.begin("for the program's libraries to be imported".to_owned(), true)?;
        progress.step().is_always_slow = true;
        let specs: Vec<_> = processes.iter().map(|(index, spec, _)| (*index, spec)).collect();
        warm_starts = warm.prepare(&specs, &stage, &progress.is_cancelled);
    }
    for (index, spec, input) in processes {
        let program = spec.argv.first().map(|it| it.to_string_lossy()).unwrap_or_default();
        progress.begin(format!("to start {program} in {}", context.cwd.display()), false)?;
        let (is_cancelled, warm) = (&progress.is_cancelled, warm_starts.take(index));
        started(Process::spawn(index, &spec, input, &context, &temp_files, is_cancelled, warm)?);
    }
    warm.prepare_next(&warm_starts, &stage);
    Ok(())
}

/// Has a spare import the libraries of the processes that it may come to run.
pub fn preload(request: StageRequest, mut processes: Vec<ProcessSpec>, notifier: &Notifier) {
    let StageRequest { context, temp_files, stack_hook, warm, .. } = request;
    let mut stage =
        warm::Stage { context: &context, temp_files: &temp_files, stack_hook: None, notifier };
    if stack_hook {
        add_stack_hook(processes.iter_mut(), &mut stage);
    }
    warm.preload(&(0..).zip(&processes).collect::<Vec<_>>(), &stage);
}

fn add_stack_hook<'a>(
    processes: impl Iterator<Item = &'a mut ProcessSpec>,
    stage: &mut warm::Stage,
) {
    match stacks::write_hook(stage.temp_files) {
        Ok(folder) => {
            processes.for_each(|spec| stacks::use_hook(&folder, stage.context, spec));
            stage.stack_hook = Some(folder.join("sitecustomize.py"));
        }
        Err(error) => stage.notifier.warn(format!("{}; stacks will need py-spy", error.message)),
    }
}
