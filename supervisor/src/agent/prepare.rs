//! Making a host ready: its working directory, environment, programs and facts.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use launch_runner_core::env::{Edits, Environment};
use launch_runner_core::facts::{FactRequest, HostFacts};
use launch_runner_core::process::{Need, Preparation};
use launch_runner_core::role::{self, RoleFacts, RolePreparation};
use launch_runner_core::{Error, ErrorKind, rank};

use super::setup;
use super::temp_folder::TempFiles;
use crate::os;
use crate::protocol::{FALLBACK_VARIABLE, PreparedContext};

/// Adds to the facts that the agent has found by itself: devices, CPU topology and notes.
pub type Gatherer = fn(&FactRequest, &Environment, &mut HostFacts) -> Result<(), Error>;

/// Where processes start, and what they inherit.
#[derive(Clone, Debug, Default)]
pub struct StartContext {
    pub cwd: PathBuf,
    pub env: Environment,
}

pub struct PreparedHost {
    pub context: StartContext,
    /// The same for each role, by its name.
    pub role_contexts: BTreeMap<String, StartContext>,
    pub facts: HostFacts,
    pub prepared: PreparedContext,
}

impl StartContext {
    /// The agent's own, without its rank variables, which only say which agent it is.
    pub fn of_agent() -> Self {
        let mut env: Environment = std::env::vars_os().collect();
        let own = [FALLBACK_VARIABLE, os::stdin::VARIABLE, role::JOB_RANK_VARIABLE];
        for name in rank::VARIABLES.into_iter().chain(own) {
            env.remove(OsStr::new(name));
        }
        Self { cwd: std::env::current_dir().unwrap_or_else(|_| "/".into()), env }
    }

    pub fn set_cwd(&mut self, cwd: PathBuf) {
        self.env.insert("PWD".into(), cwd.clone().into());
        self.cwd = cwd;
    }

    /// Resolves `~` and relative paths.
    pub fn path(&self, path: &OsStr) -> PathBuf {
        match (Path::new(path).strip_prefix("~"), self.env.get(OsStr::new("HOME"))) {
            (Ok(rest), Some(home)) => Path::new(home).join(rest).components().collect(),
            _ => self.cwd.join(path).components().collect(),
        }
    }

    /// Finds a program as a shell would.
    pub fn executable(&self, program: &OsStr) -> Result<PathBuf, Error> {
        let name = program.display();
        if !program.as_bytes().contains(&b'/') {
            let search =
                self.env.get(OsStr::new("PATH")).map_or("/usr/bin:/bin".as_ref(), |p| &**p);
            return which::which_in(program, Some(search), &self.cwd).map_err(|_| {
                let hint = if self.path(program).is_file() {
                    format!("write ./{name} to run the file in the working directory")
                } else {
                    "install it on that host, or give its full path".to_owned()
                };
                Error::new(ErrorKind::NotFound, format!("{name} is not on the PATH")).hint(hint)
            });
        }
        // A program with a full path is installed on a host, and `--sync` would not bring it.
        let path = self.file(program).map_err(|error| match Path::new(program).is_absolute() {
            true => error.hint("check the path, and that this host has the program too"),
            false => error,
        })?;
        if path.is_dir() || rustix::fs::access(&path, rustix::fs::Access::EXEC_OK).is_err() {
            return Err(Error::new(ErrorKind::NotExecutable, format!("{name} cannot be executed"))
                .hint("make it executable with `chmod +x`, or name its interpreter before it"));
        }
        Ok(path)
    }

    /// The shell for the user's commands. People write `source` and `module`, which need bash.
    pub fn shell(&self) -> PathBuf {
        self.executable("bash".as_ref()).unwrap_or_else(|_| "/bin/sh".into())
    }

    fn enter(&mut self, cwd: &OsStr) -> Result<(), Error> {
        let cwd = self.path(cwd);
        if !cwd.is_dir() {
            let message = format!("the working directory {} does not exist", cwd.display());
            return Err(Error::new(ErrorKind::NotFound, message)
                .hint("create it there, choose another with --cwd, or copy this one with --sync"));
        }
        self.set_cwd(cwd);
        Ok(())
    }

    /// Runs set-up commands, keeps their changes to the environment, and gives those.
    fn set_up(&mut self, commands: Option<&OsString>, files: &TempFiles) -> Result<Edits, Error> {
        let Some(commands) = commands else { return Ok(Edits::default()) };
        let changes = setup::run(commands, &self.shell(), &self.cwd, &self.env, files)?;
        changes.apply(&mut self.env);
        Ok(changes)
    }

    fn file(&self, path: &OsStr) -> Result<PathBuf, Error> {
        let path = self.path(path);
        if path.exists() {
            return Ok(path);
        }
        Err(Error::new(ErrorKind::NotFound, format!("{} does not exist", path.display()))
            .hint("check the path; where hosts share no disk, --sync copies the working directory, less what git ignores"))
    }

    fn find(&self, need: &Need) -> Result<PathBuf, Error> {
        match need {
            Need::File(path) => self.file(path),
            Need::Executable(candidates) => {
                let tries = candidates.iter().map(|candidate| self.executable(candidate));
                let best = tries.reduce(|best, next| best.or_else(|first| next.or(Err(first))));
                best.unwrap_or_else(|| Err(Error::usage("no program was named")))
            }
            _ => Err(Error::cluster("the agent does not know what to look for")),
        }
    }
}

pub fn prepare(
    preparation: &Preparation,
    gather: Gatherer,
    temp_files: &TempFiles,
) -> Result<PreparedHost, Error> {
    let mut context = StartContext::of_agent();
    if let Some(Err(error)) = preparation.cwd.as_ref().map(|cwd| context.enter(cwd))
        && !preparation.cwd_optional
    {
        return Err(error);
    }
    preparation.forwarded.apply(&mut context.env);
    let setup = context.set_up(preparation.setup.as_ref(), temp_files)?;
    preparation.env.apply(&mut context.env);

    let mut facts = HostFacts::default();
    facts.hostname = os::hostname();
    facts.cwd = context.cwd.clone().into();
    for need in &preparation.needs {
        facts.found.push(context.find(need)?.into());
    }
    for name in &preparation.facts.variables {
        if let Some(value) = context.env.get(OsStr::new(name)) {
            facts.variables.insert(name.clone(), value.to_string_lossy().into_owned());
        }
    }
    facts.addresses = os::network::addresses();
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    facts.cpu_count = u32::try_from(cpus).unwrap_or(u32::MAX);
    gather(&preparation.facts, &context.env, &mut facts)?;
    let mut role_contexts = BTreeMap::new();
    for (name, role) in &preparation.roles {
        let (mut own, mut own_facts) = (context.clone(), RoleFacts::default());
        own_facts.error = prepare_role(role, &mut own, &mut own_facts, gather, temp_files).err();
        role_contexts.insert(name.clone(), own);
        facts.roles.insert(name.clone(), own_facts);
    }
    let prepared = PreparedContext { cwd: facts.cwd.clone(), setup, call: Edits::default() };
    Ok(PreparedHost { context, role_contexts, facts, prepared })
}

fn prepare_role(
    role: &RolePreparation,
    context: &mut StartContext,
    facts: &mut RoleFacts,
    gather: Gatherer,
    temp_files: &TempFiles,
) -> Result<(), Error> {
    role.cwd.as_ref().map(|cwd| context.enter(cwd)).transpose()?;
    context.set_up(role.setup.as_ref(), temp_files)?;
    role.env.apply(&mut context.env);
    facts.cwd = context.cwd.clone().into();
    for need in &role.needs {
        facts.found.push(context.find(need)?.into());
    }
    if !role.topics.is_empty() {
        let (mut request, mut gathered) = (FactRequest::default(), HostFacts::default());
        request.topics.clone_from(&role.topics);
        gathered.cwd.clone_from(&facts.cwd);
        gather(&request, &context.env, &mut gathered)?;
        facts.notes = gathered.notes;
    }
    Ok(())
}
