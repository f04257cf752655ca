//! A job as it was at its submission, and running from that.
//!
//! The bytes hold the command line with its settings, the variables, and the files that the command
//! line has named. They may be secret. This module does not know where they are kept.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::OnceLock;

use launch_cluster::text;
use launch_plan::{Caller, Request, Resolved};
use launch_runner_core::Error;
use launch_runner_core::env::Environment;
use launch_runner_core::supervision::Call;
use serde::{Deserialize, Serialize};

use super::remote::{self, Remote};

/// The command line of this process, from its subcommand on, with the settings among its options.
static ARGUMENTS: OnceLock<Vec<OsString>> = OnceLock::new();
static CURRENT: OnceLock<Frozen> = OnceLock::new();

/// A submitted job. It has no `Debug`, since it holds secrets.
#[derive(Clone, Serialize, Deserialize)]
pub struct Frozen {
    /// The encoding has no field names, so only the same version can read it.
    version: String,
    /// The job's id.
    pub id: String,
    /// The command line, from its subcommand on.
    pub arguments: Vec<OsString>,
    /// The backend that has submitted it.
    pub launcher: String,
    /// The launcher arguments that were not for the submission.
    launcher_args: Vec<String>,
    /// How many hosts it uses, which its command line does not say if its roles decide that.
    nodes: Option<RangeInclusive<u32>>,
    /// The caller's working directory.
    pub cwd: OsString,
    variables: Environment,
    files: BTreeMap<OsString, Vec<u8>>,
    callers_python: Option<OsString>,
    /// For a call, the size of its input.
    input_size: Option<u64>,
    /// Set if its hosts share no folder with its caller.
    pub remote: Option<Remote>,
}

/// Keeps the command line that this process has parsed, in case it submits the job.
pub fn note_arguments(arguments: Vec<OsString>) {
    ARGUMENTS.get_or_init(|| arguments);
}

/// The job that this process runs, if that was submitted.
pub fn current() -> Option<&'static Frozen> {
    CURRENT.get()
}

impl Frozen {
    /// The job that this process has been asked to submit.
    pub fn new(id: &str, resolved: &Resolved, launcher_args: Vec<String>, caller: &Caller) -> Self {
        let files = text::copies().into_iter().map(|(path, bytes)| (path.into(), bytes));
        Self {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            id: id.to_owned(),
            arguments: ARGUMENTS.get().cloned().unwrap_or_default(),
            launcher: resolved.runner.name().to_owned(),
            launcher_args,
            nodes: resolved.request.supervision.nodes.clone(),
            cwd: caller.cwd.clone().into(),
            variables: resolved.variables_to_submit(caller),
            files: files.collect(),
            callers_python: resolved.request.callers_python.clone(),
            input_size: resolved.request.supervision.call.as_ref().map(|call| call.input_size),
            remote: None,
        }
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>, Error> {
        postcard::to_stdvec(self)
            .map_err(|error| Error::cluster(format!("cannot store the job: {error}")))
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let own = env!("CARGO_PKG_VERSION");
        let version = postcard::take_from_bytes::<String>(bytes).map(|(version, _)| version);
        if let Some(other) = version.ok().filter(|version| version != own) {
            return Err(Error::usage(format!(
                "launch {other:?} submitted the job, and this is {own}"
            ))
            .hint("submit it with the version that runs it"));
        }
        postcard::from_bytes(bytes)
            .map_err(|_| Error::usage("the submitted job is damaged").hint("submit it again"))
    }

    /// Gives this process the variables, the directory and the files of the job's caller.
    ///
    /// # Safety
    ///
    /// The process must have no other thread, since this sets variables.
    pub unsafe fn install(self) -> &'static Self {
        let is_valid = |(name, value): &(&OsString, &OsString)| {
            let (name, value) = (name.as_encoded_bytes(), value.as_encoded_bytes());
            !(name.is_empty() || name.contains(&b'=') || name.contains(&0) || value.contains(&0))
        };
        let may_set = |(name, _): &(&OsString, _)| self.remote.is_none() || remote::may_set(name);
        for (name, value) in self.variables.iter().filter(is_valid).filter(may_set) {
            // SAFETY: there is one thread, as the caller has promised.
            unsafe { std::env::set_var(name, value) };
        }
        if let Some(cache) = self.remote.as_ref().and_then(|_| remote::other_cache()) {
            // SAFETY: as above.
            unsafe { std::env::set_var("XDG_CACHE_HOME", cache) };
        }
        // With `--sync` or an image, this host need not have the folder. Otherwise the agents say so.
        std::env::set_current_dir(&self.cwd).unwrap_or_default();
        text::use_copies(
            self.files.iter().map(|(path, bytes)| (PathBuf::from(path), bytes.clone())),
        );
        CURRENT.get_or_init(|| self)
    }

    /// Turns the request that has submitted the job into the one that runs it.
    pub fn adapt(&self, request: &mut Request, caller: &Caller) {
        (request.submit, request.detach, request.json) = (false, false, false);
        request.launcher = Some(self.launcher.clone());
        request.launcher_args.clone_from(&self.launcher_args);
        request.callers_python.clone_from(&self.callers_python);
        if let Some(size) = self.input_size {
            request.supervision.call.insert(Call::default()).input_size = size;
        }
        // The spares are among the hosts of the allocation.
        request.spares = 0;
        request.supervision.nodes.clone_from(&self.nodes);
        if let Some(remote) = &self.remote {
            remote.adapt(request, caller);
        }
    }
}
