//! The command line of a rank, and what a host must have to run it.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use launch_runner_core::facts::HostFacts;
use launch_runner_core::process::Need;

use crate::site::Site;
use crate::{Caller, Program, Request};

/// The names under which Python is looked for, best first.
pub(crate) const PYTHONS: [&str; 2] = ["python", "python3"];

/// A request's program and arguments, with paths resolved on the caller's machine.
#[derive(Clone, Debug, Default)]
pub(crate) struct CommandLine {
    /// The directory to run in, absolute or under `~`.
    pub cwd: PathBuf,
    /// The Pythons to try, if the program or the store needs one.
    pythons: Vec<OsString>,
    program: Program,
    args: Vec<OsString>,
}

impl CommandLine {
    pub fn new(request: &Request, caller: &Caller, site: &Site) -> Self {
        let cwd = match &request.cwd {
            Some(folder) if folder.starts_with("~") => folder.join(""),
            Some(folder) => caller.cwd.join(folder).components().collect(),
            None => caller.cwd.clone(),
        };
        let locate = |path: &OsString| locate(Path::new(path), &cwd, request, caller);
        let program = match &request.program {
            Program::Script(path) => Program::Script(locate(path)),
            Program::Executable(path) if has_slash(path) => Program::Executable(locate(path)),
            other => other.clone(),
        };
        let pythons = match &request.python {
            _ if matches!(program, Program::None | Program::Executable(_)) && !request.store => {
                Vec::new()
            }
            Some(path) if has_slash(path) => vec![locate(path)],
            Some(name) => pythons(vec![name.clone()], request, caller, site),
            None => default_pythons(request, caller, site),
        };
        Self { cwd, pythons, program, args: request.args.clone() }
    }

    /// Whether there is no program, because a framework supplies the commands.
    pub fn is_empty(&self) -> bool {
        self.program == Program::None
    }

    /// The executable if the program is one, and then the Pythons to try.
    pub fn interpreters(&self) -> Vec<OsString> {
        let executable =
            if let Program::Executable(path) = &self.program { Some(path) } else { None };
        executable.into_iter().chain(&self.pythons).cloned().collect()
    }

    /// What must be on each host. [`argv`](Self::argv) reads the answers in this order.
    pub fn needs(&self) -> Vec<Need> {
        let python = Need::Executable(self.pythons.clone());
        match &self.program {
            Program::None => Vec::new(),
            Program::Script(path) => vec![python, Need::File(path.clone())],
            Program::Module(_) => vec![python],
            Program::Executable(path) if has_slash(path) => {
                vec![Need::Executable(vec![path.clone()])]
            }
            // As with srun and mpirun, the working directory comes after PATH.
            Program::Executable(name) => vec![Need::Executable(vec![name.clone(), here(name)])],
        }
    }

    /// The command line on a host. Where `facts` has no result for a path, the path is used as it
    /// was given.
    pub fn argv(&self, facts: &HostFacts) -> Vec<OsString> {
        let found = |need: usize, typed: &OsString| facts.found.get(need).unwrap_or(typed).clone();
        let python = self.pythons.first().map(|first| found(0, first)).unwrap_or_default();
        let under_home = |path: &OsString| Path::new(path).starts_with("~");
        let mut argv = match &self.program {
            Program::None => Vec::new(),
            Program::Script(path) if under_home(path) => vec![python, "-u".into(), found(1, path)],
            Program::Script(path) => vec![python, "-u".into(), path.clone()],
            Program::Module(name) => vec![python, "-u".into(), "-m".into(), name.clone()],
            Program::Executable(path) if under_home(path) => vec![found(0, path)],
            Program::Executable(path) if has_slash(path) => vec![path.clone()],
            Program::Executable(name) => {
                let cwd = Path::new(&facts.cwd);
                let is_here =
                    cwd.is_absolute() && cwd.join(found(0, &"/".into())) == cwd.join(name);
                vec![if is_here { here(name) } else { name.clone() }]
            }
        };
        argv.extend_from_slice(&self.args);
        argv
    }

    /// The file that a rank executes, as the caller would find it.
    pub fn executable(&self, caller: &Caller) -> Option<OsString> {
        let program = self.argv_unchecked(caller).into_iter().next()?;
        Some(if has_slash(&program) {
            caller.path(&self.cwd).join(program).into()
        } else {
            program
        })
    }

    /// The command line when no host is asked. Paths are looked up on the caller's machine instead.
    pub fn argv_unchecked(&self, caller: &Caller) -> Vec<OsString> {
        let mut facts = HostFacts::default();
        facts.cwd = caller.path(&self.cwd).into();
        let at_home = |path: &OsString| match Path::new(path) {
            path if path.starts_with("~") => caller.path(path).into(),
            path => path.into(),
        };
        facts.found = match &self.program {
            Program::Executable(name) if !has_slash(name) => {
                let local = Path::new(&facts.cwd).join(name);
                let is_here =
                    local.is_file() && on_path(std::slice::from_ref(name), caller).is_none();
                is_here.then(|| local.into()).into_iter().collect()
            }
            Program::Executable(path) => vec![at_home(path)],
            Program::Script(path) => {
                self.pythons.iter().take(1).chain([path]).map(at_home).collect()
            }
            _ => self.pythons.iter().take(1).map(at_home).collect(),
        };
        self.argv(&facts)
    }
}

fn has_slash(word: &OsStr) -> bool {
    word.as_bytes().contains(&b'/')
}

fn here(name: &OsStr) -> OsString {
    Path::new(".").join(name).into()
}

/// The path by which the hosts find a file that the user named.
fn locate(path: &Path, cwd: &Path, request: &Request, caller: &Caller) -> OsString {
    let typed_here = caller.cwd.join(path);
    if let Some(folder) = &request.supervision.sync {
        // The path must be relative, so that it points into each host's copy of the folder.
        return match typed_here.strip_prefix(folder) {
            Ok(inside) if inside != path => here(inside.as_os_str()),
            _ => path.into(),
        };
    }
    // A relative path starts at --cwd, unless the file exists only in the caller's own directory.
    if request.cwd.is_some() && cwd.is_dir() && !cwd.join(path).exists() && typed_here.exists() {
        return typed_here.into();
    }
    if path.as_os_str().as_bytes().starts_with(b"-") { here(path.as_os_str()) } else { path.into() }
}

/// The Pythons to try where the user has named none.
pub(crate) fn default_pythons(request: &Request, caller: &Caller, site: &Site) -> Vec<OsString> {
    let names = PYTHONS.map(Into::into).to_vec();
    match &request.callers_python {
        Some(own) if !site.in_image && request.setup.is_none() => {
            [vec![own.clone()], names].concat()
        }
        _ => pythons(names, request, caller, site),
    }
}

fn pythons(names: Vec<OsString>, request: &Request, caller: &Caller, site: &Site) -> Vec<OsString> {
    if site.in_image || request.setup.is_some() {
        return names;
    }
    match on_path(&names, caller) {
        // With --sync the hosts share no disk with the caller, so they may not have its Python
        // either.
        Some(path) if request.supervision.sync.is_some() => [vec![path], names].concat(),
        Some(path) => vec![path],
        None => names,
    }
}

/// Finds the first folder of the caller's `PATH` that has any of `names`. Symbolic links are not
/// resolved, because a virtual environment's Python is one.
pub(crate) fn on_path(names: &[OsString], caller: &Caller) -> Option<OsString> {
    std::env::split_paths(caller.var_os("PATH")?).find_map(|folder| {
        let folder = caller.cwd.join(folder);
        names.iter().find_map(|name| which::which(folder.join(name)).ok()).map(Into::into)
    })
}
