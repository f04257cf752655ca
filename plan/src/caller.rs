//! The environment, directory and host name of the process that starts a job.

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use launch_runner_core::env::Environment;

/// The process that asks for a job.
#[derive(Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Caller {
    /// Its environment.
    pub env: Environment,
    /// Its working directory.
    pub cwd: PathBuf,
    /// Its machine's host name.
    pub hostname: String,
    /// The columns and lines of the terminal that its stdout is on.
    pub terminal: Option<(u16, u16)>,
}

impl Caller {
    /// A caller on `hostname`, in `cwd`, with an empty environment.
    pub fn new(hostname: impl Into<String>, cwd: impl Into<PathBuf>) -> Self {
        Self { cwd: cwd.into(), hostname: hostname.into(), ..Self::default() }
    }

    /// This process.
    pub fn current() -> Self {
        let system = rustix::system::uname();
        let mut caller = Self::new(system.nodename().to_string_lossy(), working_directory());
        caller.env = std::env::vars_os().collect();
        let size = rustix::termios::tcgetwinsize(std::io::stdout()).ok();
        caller.terminal = size.map(|size| (size.ws_col, size.ws_row)).filter(|size| size.0 > 0);
        caller
    }

    /// Sets a variable.
    #[must_use]
    pub fn with(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// A variable that is set and not empty.
    pub fn var_os(&self, name: &str) -> Option<&OsStr> {
        self.env.get(OsStr::new(name)).map(OsString::as_os_str).filter(|value| !value.is_empty())
    }

    /// A variable that is set, not empty, and UTF-8.
    pub fn var(&self, name: &str) -> Option<&str> {
        self.var_os(name)?.to_str()
    }

    /// Resolves `path` on the caller's machine: `~/` against its home, and any other relative path
    /// against its working directory.
    pub fn path(&self, path: &Path) -> PathBuf {
        match (path.strip_prefix("~"), self.var_os("HOME")) {
            (Ok(rest), Some(home)) => Path::new(home).join(rest),
            _ => self.cwd.join(path),
        }
    }

    /// The executable that the caller would run for `program`.
    #[doc(hidden)]
    pub fn which(&self, program: impl AsRef<OsStr>) -> Option<PathBuf> {
        let search = self.var_os("PATH").unwrap_or("/usr/bin:/bin".as_ref());
        which::which_in(program, Some(search), &self.cwd).ok()
    }
}

/// The working directory, with symbolic links kept as the shell shows them. A link such as `/home`
/// often leads to a mount point that has a different path on other hosts.
fn working_directory() -> PathBuf {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    std::env::var_os("PWD")
        .map(PathBuf::from)
        .filter(|pwd| pwd.is_absolute() && pwd.components().all(|c| c != Component::ParentDir))
        .filter(|pwd| identity(pwd).is_some_and(|id| Some(id) == identity(Path::new("."))))
        .or_else(|| std::env::current_dir().ok())
        .unwrap_or_else(|| ".".into())
}

impl std::fmt::Debug for Caller {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        // The environment holds secrets.
        f.debug_struct("Caller")
            .field("cwd", &self.cwd)
            .field("hostname", &self.hostname)
            .finish_non_exhaustive()
    }
}
