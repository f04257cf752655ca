//! Starting Python ranks with their libraries imported already. `docs/concepts/warm.md` has the design.
//!
//! A *template* imports what all of a host's ranks can share, and they are forked from it. Where that
//! is not everything, each rank also has a *standby*, which imports the rest for its next attempt.
//! Whatever goes wrong here, the rank starts cold.

mod command;
mod interpreter;
mod launcher;
mod pool;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::Duration;

use launch_runner_core::env::Environment;
use launch_runner_core::escape;
use launch_runner_core::process::ProcessSpec;
use launch_runner_core::role::Replica;

use self::command::PythonCommand;
use self::interpreter::{Interpreter, Placement};
use self::launcher::Recipe;
use self::pool::Pool;
use super::background::{Notifier, TaskResult};
use super::prepare::StartContext;
use super::process;
use super::temp_folder::TempFiles;
use crate::os::{self, OrLog};
use crate::protocol::FromAgent;

/// How often, and how far apart, a start tries to get the pool from one that was cancelled.
const LOCK_TRIES: u32 = 200;
const LOCK_INTERVAL: Duration = Duration::from_millis(10);

/// An agent's templates and standbys, which last from attempt to attempt.
#[derive(Clone, Default)]
pub struct Warm {
    pool: Arc<Mutex<Pool>>,
    /// In a job of roles each replica has a pool of its own, since it has its own program.
    replica_pools: BTreeMap<Replica, Arc<Mutex<Pool>>>,
    waiting: Arc<Waiting>,
}

/// What a stage is started with.
pub struct Stage<'a> {
    pub context: &'a StartContext,
    pub temp_files: &'a TempFiles,
    /// The file of the agent's other hook.
    pub stack_hook: Option<PathBuf>,
    pub notifier: &'a Notifier,
}

/// A rank that may start warm.
#[derive(Clone)]
struct Candidate {
    index: u32,
    /// Its [`PythonCommand::words`]. DeepSpeed's launcher, for one, adds the rank to them.
    words: Vec<OsString>,
    env: Environment,
    /// The variables that the plan sets for it.
    own_variables: BTreeSet<String>,
    cpus: Vec<u32>,
    memory_nodes: Vec<u32>,
}

/// The processes that are to become a stage's ranks.
#[derive(Default)]
pub struct WarmStarts {
    ranks: Vec<Candidate>,
    ready: HashMap<u32, WarmStart>,
}

/// A process that waits to become one rank.
pub struct WarmStart {
    interpreter: Interpreter,
    records_imports: bool,
    /// For a helper, what follows `python -c`.
    code: Option<Vec<OsString>>,
}

impl Warm {
    /// The one to start the processes of `replica` with, or those of a job that has no roles.
    pub fn of(&mut self, replica: Option<&Replica>) -> Self {
        let pool =
            replica.map_or(&self.pool, |it| self.replica_pools.entry(it.clone()).or_default());
        Self { pool: Arc::clone(pool), waiting: Arc::clone(&self.waiting), ..Self::default() }
    }

    /// Waits until the libraries are imported, and gets a process ready for each of `processes`
    /// that can have one.
    pub fn prepare(
        &self,
        processes: &[(u32, &ProcessSpec)],
        stage: &Stage,
        is_cancelled: &AtomicBool,
    ) -> WarmStarts {
        let Some((mut pool, ranks)) = self.pool_for(processes, stage) else {
            return WarmStarts::default();
        };
        let is_helper = |spec: &ProcessSpec| {
            spec.warm && spec.rank.is_none() && pool.runs_python_of(spec, stage.context)
        };
        let helpers = processes.iter().filter(|(_, spec)| is_helper(spec));
        let mut codes: HashMap<_, _> = helpers
            .filter_map(|(index, spec)| Some((*index, command::inline_code(&spec.argv)?.to_vec())))
            .collect();
        let helpers: Vec<_> = codes.keys().copied().collect();
        let interpreters = pool.take(&ranks, &helpers, &self.waiting, is_cancelled);
        report(pool.take_notes(), stage);
        let recorder = ranks.first().map(|rank| rank.index);
        let start = |(index, interpreter)| {
            let (records_imports, code) = (Some(index) == recorder, codes.remove(&index));
            (index, WarmStart { interpreter, records_imports, code })
        };
        WarmStarts { ready: interpreters.into_iter().map(start).collect(), ranks }
    }

    /// Starts the standbys for the attempt after the one that `starts` was for.
    pub fn prepare_next(&self, starts: &WarmStarts, stage: &Stage) {
        if let Some(mut pool) = (!starts.ranks.is_empty()).then(|| self.lock()).flatten() {
            pool.start_standbys(&starts.ranks, &self.waiting);
            report(pool.take_notes(), stage);
        }
    }

    /// Has a spare import what `processes` need. It may come to run other ranks than those.
    pub fn preload(&self, processes: &[(u32, &ProcessSpec)], stage: &Stage) {
        if let Some((mut pool, ranks)) = self.pool_for(processes, stage) {
            pool.preload(&ranks, &self.waiting);
            report(pool.take_notes(), stage);
        }
    }

    /// The processes that the end of an attempt must leave alone.
    pub fn pids(&self) -> Vec<i32> {
        let mut list = self.waiting.list();
        list.processes.retain(|(_, socket)| !interpreter::is_closed(socket));
        list.processes.iter().map(|(pid, _)| *pid).collect()
    }

    /// Makes them all exit, and any that are started later.
    pub fn close(&self) {
        let mut list = self.waiting.list();
        list.is_closed = true;
        for (_, socket) in list.processes.drain(..) {
            socket.shutdown(std::net::Shutdown::Both).or_log("close a template's socket");
        }
    }

    fn pool_for(
        &self,
        processes: &[(u32, &ProcessSpec)],
        stage: &Stage,
    ) -> Option<(MutexGuard<'_, Pool>, Vec<Candidate>)> {
        let ranks = processes.iter().filter(|(_, spec)| spec.warm && spec.rank.is_some());
        let command = PythonCommand::parse(&ranks.clone().next()?.1.argv);
        let candidate = |&(index, spec): &(u32, &ProcessSpec)| {
            let own_command = PythonCommand::parse(&spec.argv).ok();
            let words = own_command
                .filter(|it| command.as_ref().is_ok_and(|first| first.is_like(it)))?
                .words;
            let own = process::context_of(index, spec, stage.context, stage.temp_files).ok()?;
            let files = spec.temp_files.iter().map(|(variable, _)| variable.clone());
            let own_variables = spec.env.iter().map(|it| it.0.to_owned()).chain(files).collect();
            let (cpus, memory_nodes) = (spec.cpus.clone(), spec.memory_nodes.clone());
            Some(Candidate { index, words, env: own.env, own_variables, cpus, memory_nodes })
        };
        let ranks: Vec<_> = ranks.filter_map(candidate).collect();
        let mut pool = self.lock()?;
        let recipe = command.and_then(|command| {
            let env = ranks.first().map(|rank| rank.env.clone()).unwrap_or_default();
            let own = StartContext { cwd: stage.context.cwd.clone(), env };
            let program = own.executable(&command.python).map_err(|error| error.message)?;
            Ok(Recipe { command, program, cwd: own.cwd, stack_hook: stage.stack_hook.clone() })
        });
        if !pool.use_recipe(recipe, stage.temp_files) || ranks.is_empty() {
            report(pool.take_notes(), stage);
            return None;
        }
        Some((pool, ranks))
    }

    /// A start that was cancelled may hold the pool for as long as a hung mount holds that start.
    fn lock(&self) -> Option<MutexGuard<'_, Pool>> {
        (0..LOCK_TRIES).find_map(|_| match self.pool.try_lock() {
            Ok(pool) => Some(pool),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => {
                std::thread::sleep(LOCK_INTERVAL);
                None
            }
        })
    }
}

impl WarmStarts {
    pub fn take(&mut self, index: u32) -> Option<WarmStart> {
        self.ready.remove(&index)
    }
}

impl WarmStart {
    /// Gives the id of the process, or `None` if it has to start cold after all.
    pub fn run(
        mut self,
        spec: &ProcessSpec,
        env: &Environment,
        streams: &[OwnedFd; 3],
    ) -> Option<i32> {
        let words = PythonCommand::parse(&spec.argv).map(|it| it.words).unwrap_or_default();
        let placement =
            Placement { words: &words, env, cpus: &spec.cpus, memory_nodes: &spec.memory_nodes };
        let pid =
            self.interpreter.run(&placement, streams, self.records_imports, self.code.as_deref());
        pid.or_log("start a rank warm")
    }
}

/// The processes that wait, in a list that the agent's loop can read while the pool is in use.
#[derive(Default)]
struct Waiting(Mutex<WaitingList>);

#[derive(Default)]
struct WaitingList {
    processes: Vec<(i32, UnixStream)>,
    is_closed: bool,
}

impl Waiting {
    fn add(&self, interpreter: Interpreter) -> std::io::Result<Interpreter> {
        let mut list = self.list();
        let pid =
            interpreter.pid.filter(|_| !list.is_closed).ok_or(std::io::ErrorKind::Interrupted)?;
        list.processes.push((pid, interpreter.watch()?));
        Ok(interpreter)
    }

    fn list(&self) -> MutexGuard<'_, WaitingList> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn report(notes: Vec<String>, stage: &Stage) {
    for note in notes {
        let note = escape::line(&note);
        let detail = FromAgent::Detail(format!("{}: --warm: {note}", os::hostname()));
        stage.notifier.send(TaskResult::Message(detail));
    }
}

fn is_same_python(a: &Path, b: &Path) -> bool {
    // A virtual environment's Python is a link, so only the folder says which packages it has.
    a.parent() == b.parent()
        && a.canonicalize().is_ok_and(|it| b.canonicalize().is_ok_and(|other| it == other))
}
