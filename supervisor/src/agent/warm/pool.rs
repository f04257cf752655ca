//! Deciding which process becomes each rank: its standby, a fork of the template, or a cold one.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use launch_runner_core::env::Environment;
use launch_runner_core::process::ProcessSpec;
use launch_runner_core::role::{JOB_RANK_VARIABLE, RESTARTS_VARIABLE};

use super::interpreter::{Answer, Interpreter, MOST_FORKS, Placement, differences};
use super::launcher::{Launcher, Recipe};
use super::{Candidate, Waiting};
use crate::agent::prepare::StartContext;
use crate::agent::temp_folder::TempFiles;
use crate::os::{self, OrLog};

/// The variables that are expected to change from one attempt to the next. Any other that does is
/// found out when it has, at the cost of importing again.
const OF_ATTEMPT: [&str; 5] = [
    "LAUNCH_ATTEMPT",
    RESTARTS_VARIABLE,
    "MASTER_PORT",
    "TORCHELASTIC_ERROR_FILE",
    "TORCHELASTIC_RESTART_COUNT",
];
/// Those that depend on whose place a spare takes.
const OF_PLACE: [&str; 8] = [
    "CROSS_RANK",
    "GROUP_RANK",
    JOB_RANK_VARIABLE,
    "MASTER_ADDR",
    "NODE_RANK",
    "RANK",
    "ROLE_RANK",
    "SLURM_PROCID",
];
/// With one of these, OpenMP chooses its CPUs when it is loaded.
const OPENMP_PLACEMENT: [&str; 4] =
    ["GOMP_CPU_AFFINITY", "KMP_AFFINITY", "OMP_PLACES", "OMP_PROC_BIND"];
/// Stands for the program's arguments, among the names of variables.
const ARGUMENTS: &str = "sys.argv";
/// How many templates one start may try.
const TEMPLATE_TRIES: u32 = 3;

#[derive(Default)]
pub struct Pool {
    launcher: Launcher,
    recipe: Option<Recipe>,
    template: Option<Interpreter>,
    /// Each under its rank's place in the plan.
    standbys: HashMap<u32, Interpreter>,
    /// The variables beyond [`OF_ATTEMPT`] that have changed between attempts, or may.
    changing: BTreeSet<String>,
    /// This host cannot have a template.
    cannot_share: bool,
    wants_standbys: bool,
    notes: Vec<String>,
    noted: HashSet<String>,
}

impl Pool {
    /// Says whether anything can start warm.
    pub fn use_recipe(&mut self, recipe: Result<Recipe, String>, files: &TempFiles) -> bool {
        let written = |recipe| match self.launcher.write_hook(files) {
            Ok(()) => Ok(recipe),
            Err(error) => Err(format!("the start-up hook cannot be written: {error}")),
        };
        let recipe = recipe.and_then(written).map_err(|reason| self.note_cold(&reason)).ok();
        if recipe != self.recipe {
            self.template = None;
            self.standbys.clear();
            self.recipe = recipe;
        }
        self.recipe.is_some()
    }

    pub fn runs_python_of(&self, spec: &ProcessSpec, context: &StartContext) -> bool {
        let python = spec.argv.first().and_then(|name| context.executable(name).ok());
        python
            .zip(self.recipe.as_ref())
            .is_some_and(|(it, own)| super::is_same_python(&it, &own.program))
    }

    /// A process for each of `ranks` and `helpers` that can have one, under its place in the plan.
    pub fn take(
        &mut self,
        ranks: &[Candidate],
        helpers: &[u32],
        waiting: &Waiting,
        is_cancelled: &AtomicBool,
    ) -> HashMap<u32, Interpreter> {
        let answer =
            self.can_share(ranks).then(|| self.check_template(ranks, waiting, is_cancelled));
        let answer = answer.flatten();
        self.wants_standbys =
            answer.as_ref().is_some_and(|it| it.is_partial) || !self.can_share(ranks);
        let mut ready = HashMap::new();
        for rank in ranks {
            ready.extend(self.take_standby(rank, is_cancelled).map(|it| (rank.index, it)));
        }
        if is_cancelled.load(Ordering::SeqCst) {
            return HashMap::new();
        }
        self.standbys.clear();
        let mut missing: Vec<_> =
            ranks.iter().map(|rank| rank.index).filter(|it| !ready.contains_key(it)).collect();
        if let Some(answer) = answer {
            missing.extend(helpers.iter().filter(|_| answer.has_torch));
            let count = missing.len();
            ready.extend(missing.into_iter().zip(self.fork(count)));
        } else if let Some(first) = ranks.first().filter(|it| missing.contains(&it.index)) {
            // It imports nothing early, but it records what the standbys are to import.
            let recorder = self.wants_standbys.then(|| self.start(first, false, &BTreeSet::new()));
            ready.extend(recorder.and_then(Result::ok).map(|it| (first.index, it)));
        }
        ready
    }

    pub fn preload(&mut self, ranks: &[Candidate], waiting: &Waiting) {
        self.changing.extend(OF_PLACE.map(String::from));
        if !self.can_share(ranks) {
            self.wants_standbys = self.standbys.is_empty();
            self.start_standbys(ranks, waiting);
        } else if self.template.is_none() {
            self.template = self.start_template(ranks, waiting).or_log("start a template");
        }
    }

    pub fn start_standbys(&mut self, ranks: &[Candidate], waiting: &Waiting) {
        if !self.wants_standbys {
            return;
        }
        let unknown = self.unknown_to_standby();
        let mut forks = self.fork(ranks.len()).into_iter();
        for rank in ranks {
            let standby = forks.next().map_or_else(|| self.start(rank, false, &unknown), Ok);
            let loading = standby.and_then(|mut standby| {
                // These keep their places in memory, where it can be seen whether C code reads them.
                let kept =
                    standby.env.iter().filter(|it| unknown.iter().any(|name| **name == **it.0));
                let env: Environment = rank.env.iter().chain(kept).map(clone_pair).collect();
                let Candidate { words, cpus, memory_nodes, .. } = rank;
                standby.load(&Placement { words, env: &env, cpus, memory_nodes }, &unknown)?;
                waiting.add(standby)
            });
            self.standbys.extend(loading.or_log("start a standby").map(|it| (rank.index, it)));
        }
    }

    pub fn take_notes(&mut self) -> Vec<String> {
        std::mem::take(&mut self.notes)
    }

    fn can_share(&mut self, ranks: &[Candidate]) -> bool {
        let Some(first) = ranks.first().filter(|_| os::native() && !self.cannot_share) else {
            self.note("no process is forked here, so only restarts are warm".to_owned());
            return false;
        };
        let is_placed =
            OPENMP_PLACEMENT.iter().any(|name| first.env.contains_key(OsStr::new(name)));
        let is_alike = |rank: &Candidate| {
            rank.cpus == first.cpus || rank.cpus.len() == first.cpus.len() && !is_placed
        };
        let can_share = ranks.iter().all(is_alike);
        if !can_share {
            self.note("libraries would keep another rank's CPUs, so only restarts are warm".into());
        }
        can_share
    }

    /// Waits for a template that fits `ranks`.
    fn check_template(
        &mut self,
        ranks: &[Candidate],
        waiting: &Waiting,
        is_cancelled: &AtomicBool,
    ) -> Option<Answer> {
        for _ in 0..TEMPLATE_TRIES {
            let is_new = self.template.is_none();
            let template =
                self.template.take().map_or_else(|| self.start_template(ranks, waiting), Ok);
            let mut template = template
                .map_err(|it| self.note_cold(&format!("Python cannot be started: {it}")))
                .ok()?;
            let mut answer = match template.check(&differing(&template.env, ranks), is_cancelled) {
                Ok(answer) => answer,
                Err(_) if is_cancelled.load(Ordering::SeqCst) => {
                    self.template = Some(template);
                    return None;
                }
                Err(error) if is_new || error.kind() == io::ErrorKind::TimedOut => {
                    self.note_cold(match error.kind() {
                        io::ErrorKind::TimedOut => "the imports have taken too long",
                        _ => {
                            "the template has exited, or this Python has not run the start-up hook"
                        }
                    });
                    return None;
                }
                Err(_) => {
                    self.note("importing again, since the template has exited".to_owned());
                    continue;
                }
            };
            if let Some(reason) = &answer.refusal {
                self.cannot_share = answer.can_wait;
                self.note_cold(reason);
                return None;
            }
            if answer.conflicts.is_empty() {
                std::mem::take(&mut answer.notes).into_iter().for_each(|note| self.note(note));
                self.template = Some(template);
                return Some(answer);
            }
            self.note(format!(
                "importing again, since {} has changed",
                answer.conflicts.join(", ")
            ));
            self.changing.extend(answer.conflicts);
        }
        self.note_cold("the ranks' variables differ in too many ways");
        None
    }

    fn take_standby(&mut self, rank: &Candidate, is_cancelled: &AtomicBool) -> Option<Interpreter> {
        let mut standby = self.standbys.remove(&rank.index)?;
        let differing = differing(&standby.env, std::slice::from_ref(rank));
        let answer = standby.check(&differing, is_cancelled).or_log("check a standby")?;
        let fits = answer.conflicts.is_empty() && answer.refusal.is_none();
        self.changing.extend(answer.conflicts);
        answer.notes.into_iter().filter(|_| fits).for_each(|note| self.note(note));
        fits.then_some(standby)
    }

    fn start_template(&self, ranks: &[Candidate], waiting: &Waiting) -> io::Result<Interpreter> {
        let first = ranks.first().ok_or(io::ErrorKind::NotFound)?;
        let mut unknown = &self.unknown_to_standby() | &differing(&first.env, ranks);
        if ranks.iter().any(|rank| rank.words != first.words) {
            unknown.insert(ARGUMENTS.to_owned());
        }
        waiting.add(self.start(first, true, &unknown)?)
    }

    fn start(
        &self,
        rank: &Candidate,
        is_template: bool,
        unknown: &BTreeSet<String>,
    ) -> io::Result<Interpreter> {
        let recipe = self.recipe.as_ref().ok_or(io::ErrorKind::NotFound)?;
        self.launcher.start(recipe, rank, is_template, unknown)
    }

    /// As many as it can, up to `count`.
    fn fork(&mut self, count: usize) -> Vec<Interpreter> {
        let mut forks = Vec::new();
        while let Some(template) = self.template.as_mut().filter(|_| forks.len() < count) {
            match template.fork(MOST_FORKS.min(count - forks.len())) {
                Ok(more) => forks.extend(more),
                Err(error) => {
                    self.template = None;
                    self.note_cold(&format!("the template cannot fork: {error}"));
                }
            }
        }
        forks
    }

    fn unknown_to_standby(&self) -> BTreeSet<String> {
        self.changing.iter().cloned().chain(OF_ATTEMPT.map(String::from)).collect()
    }

    fn note_cold(&mut self, reason: &str) {
        self.note(format!("starting cold, since {reason}"));
    }

    /// Each is shown once.
    fn note(&mut self, note: String) {
        if self.noted.insert(note.clone()) {
            self.notes.push(note);
        }
    }
}

/// The names of the variables in which any of `ranks` differs from `env`.
fn differing(env: &Environment, ranks: &[Candidate]) -> BTreeSet<String> {
    let names = ranks.iter().flat_map(|rank| differences(env, &rank.env));
    names.map(|name| name.to_string_lossy().into_owned()).collect()
}

fn clone_pair<A: Clone, B: Clone>((a, b): (&A, &B)) -> (A, B) {
    (a.clone(), b.clone())
}
