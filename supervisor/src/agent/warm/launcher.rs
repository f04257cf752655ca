//! Starting an interpreter with the hook that makes it wait.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use serde_json::json;

use super::Candidate;
use super::command::PythonCommand;
use super::interpreter::{Interpreter, text, texts};
use crate::agent::temp_folder::TempFiles;
use crate::os;
use crate::os::blocking::BlockingThread;

const SETTINGS_VARIABLE: &str = "LAUNCH_WARM";

macro_rules! modules {
    ($($name:literal),+) => {
        [$((concat!("launch_warm/", $name, ".py"), include_str!(concat!("launch_warm/", $name, ".py")))),+]
    };
}
const MODULES: [(&str, &str); 21] = modules!(
    "__init__",
    "agenda",
    "cache",
    "calls",
    "channel",
    "files",
    "hazards",
    "lazy",
    "loader",
    "native_reads",
    "origins",
    "pretend",
    "process",
    "program",
    "python_reads",
    "randomness",
    "server",
    "set_up",
    "settings",
    "steps",
    "stops"
);

/// What all of an agent's interpreters for one program have in common.
#[derive(Clone, PartialEq)]
pub struct Recipe {
    pub command: PythonCommand,
    /// Where `command.python` was found.
    pub program: PathBuf,
    pub cwd: PathBuf,
    /// The file of the agent's other hook, which each rank runs for itself.
    pub stack_hook: Option<PathBuf>,
}

#[derive(Default)]
pub struct Launcher {
    /// Linux kills a process when the thread that started it ends, and this one lasts.
    thread: BlockingThread,
    folder: Option<PathBuf>,
}

impl Launcher {
    /// Writes the hook, if it is not there. A cleaner of old temporary files may have removed it.
    pub fn write_hook(&mut self, files: &TempFiles) -> io::Result<()> {
        let all = || MODULES.into_iter().chain([("sitecustomize.py", include_str!("hook.py"))]);
        if self.folder.as_ref().is_some_and(|it| all().all(|(name, _)| it.join(name).exists())) {
            return Ok(());
        }
        let marker = files.write("warm", &[]).map_err(|error| io::Error::other(error.message))?;
        let folder = marker.with_extension("d");
        fs::create_dir_all(folder.join("launch_warm"))?;
        // Another role's template may be reading the files that are there already.
        let mut missing =
            all().filter(|(name, source)| !has_length(&folder.join(name), source.len()));
        missing.try_for_each(|(name, source)| fs::write(folder.join(name), source))?;
        self.folder = Some(folder);
        Ok(())
    }

    /// Starts one with the variables and the CPUs of `rank`.
    pub fn start(
        &self,
        recipe: &Recipe,
        rank: &Candidate,
        is_template: bool,
        unknown: &BTreeSet<String>,
    ) -> io::Result<Interpreter> {
        let folder = self.folder.as_deref().ok_or(io::ErrorKind::NotFound)?;
        let variable = |name: &str| rank.env.get(OsStr::new(name));
        let settings = json!({
            "options": texts(&recipe.command.options),
            "words": texts(&recipe.command.words),
            "first_words": texts(&recipe.command.words),
            "is_probe": true,
            "is_template": is_template,
            "rank_variables": rank.own_variables,
            "unknown": unknown,
            "is_linux": os::native(),
            "agent": os::own_pid(),
            "folder": text(folder.as_os_str()),
            "stack_hook": recipe.stack_hook.as_deref().map(Path::as_os_str).map(text),
            "locale": variable("LC_CTYPE").map(|it| text(it)),
        });
        let mut env = rank.env.clone();
        let mut search = OsString::from(folder);
        if let Some(own) = variable("PYTHONPATH").filter(|own| !own.is_empty()) {
            search.extend([OsStr::new(":"), own]);
        }
        env.insert("PYTHONPATH".into(), search);
        env.insert(SETTINGS_VARIABLE.into(), settings.to_string().into());

        let (mut interpreter, socket) = Interpreter::new(rank.env.clone())?;
        // Python sets its streams up for the kind of file that it finds, and a rank's are pipes.
        // The hook replaces them at once, so they need no reader.
        let pipe = || io::pipe().map(|(_, writer)| OwnedFd::from(writer));
        let streams = [socket, pipe()?, pipe()?];
        let (recipe, rank, (sender, result)) = (recipe.clone(), rank.clone(), mpsc::channel());
        let spawn = move || {
            let PythonCommand { python, options, .. } = &recipe.command;
            let words = [python].into_iter().chain(options).map(OsString::as_os_str);
            let pid = os::spawn(os::SpawnRequest {
                program: &recipe.program,
                argv: words.chain(["-c", "pass"].map(OsStr::new)).collect(),
                env: &env,
                cwd: &recipe.cwd,
                streams,
                cpus: &rank.cpus,
                memory_nodes: &rank.memory_nodes,
                stage: None,
                is_cancelled: &Arc::default(),
            });
            drop(sender.send(pid));
        };
        self.thread.start(spawn).map_err(|error| io::Error::other(error.message))?;
        interpreter.pid = Some(result.recv().map_err(io::Error::other)??);
        Ok(interpreter)
    }
}

fn has_length(file: &Path, length: usize) -> bool {
    file.metadata().is_ok_and(|it| it.len() == length as u64)
}
