//! The helper that serves PyTorch's TCPStore at `MASTER_ADDR:MASTER_PORT`, as torchrun's agent does.

use std::ffi::OsString;
use std::path::Path;

use launch_cluster::pytorch;
use launch_frameworks::{Layout, LayoutHost};
use launch_runner_core::Error;
use launch_runner_core::process::{HostPlan, Preparation, ProcessSpec, Role};

use crate::program::{self, CommandLine};
use crate::site::Site;
use crate::{Caller, Request};

/// The program travels in a variable, which keeps it out of `ps` and needs no temporary file.
const SOURCE_VARIABLE: &str = "LAUNCH_STORE_SOURCE";
const SOURCE: &str = include_str!("store.py");

/// How a job's store is served.
pub(crate) struct Store {
    /// The Pythons that may have PyTorch, best first.
    pythons: Vec<OsString>,
}

impl Store {
    /// `None` if `request` asks for no store.
    pub fn new(
        request: &Request,
        command: &CommandLine,
        caller: &Caller,
        site: &Site,
    ) -> Result<Option<Self>, Error> {
        if !request.store || command.is_empty() {
            return Ok(None);
        }
        if request.frameworks.iter().any(|framework| framework.serves_master_port()) {
            return Err(Error::usage("--store needs MASTER_PORT, which this job serves itself")
                .hint("leave out --store, or use it only with --framework torch"));
        }
        let mut pythons = command.interpreters();
        pythons.extend(program::default_pythons(request, caller, site));
        pythons.retain(|python| is_named_like_python(python));
        pythons.dedup();
        Ok(Some(Self { pythons }))
    }

    /// After a restart any host may run rank 0, so every host looks for PyTorch.
    pub fn prepare(&self, preparation: &mut Preparation) {
        pytorch::request(&self.pythons, &mut preparation.facts);
    }

    /// Makes the ranks of `plan` the store's clients. It is served too if the plan is that of `first_host`.
    pub fn apply(
        &self,
        layout: &Layout<'_>,
        first_host: Option<&LayoutHost<'_>>,
        plan: &mut HostPlan,
    ) -> Result<(), Error> {
        for process in plan.processes.iter_mut().filter(|process| process.rank.is_some()) {
            process.env.set("TORCHELASTIC_USE_AGENT_STORE", "True");
        }
        if let Some(host) = first_host {
            plan.processes.push(helper(self.python(layout, host)?, layout, host));
        }
        Ok(())
    }

    fn python(&self, layout: &Layout<'_>, host: &LayoutHost<'_>) -> Result<OsString, Error> {
        let assumed = self.pythons.first().filter(|_| layout.dry_run).cloned();
        pytorch::found(host.facts).map(Into::into).or(assumed).ok_or_else(|| {
            let tried: Vec<_> = self.pythons.iter().map(|it| it.to_string_lossy()).collect();
            let tried = tried.join(" or ");
            Error::cluster(format!("--store needs PyTorch 2.1 or later, and found none in {tried}"))
                .hint("activate an environment that has it, or name its Python with --python")
                .at(host.name)
        })
    }
}

/// `PYTHON_EXEC` and `--python` may name a profiler or a debugger, which must run only the ranks.
pub(crate) fn is_named_like_python(program: impl AsRef<Path>) -> bool {
    program.as_ref().file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"python"))
}

fn helper(python: OsString, layout: &Layout<'_>, host: &LayoutHost<'_>) -> ProcessSpec {
    let run = format!("import os; exec(os.environ.pop('{SOURCE_VARIABLE}'))");
    let mut process = ProcessSpec::default();
    process.name = Some("store".into());
    process.role = Role::Helper;
    process.argv = vec![python];
    // The ranks print PyTorch's warnings already.
    process.argv.extend(["-S", "-Wignore", "-c", &run, &layout.master_port].map(Into::into));
    if host.facts.cpu_count > host.slots {
        process.argv.push("--spare-cpu".into());
    }
    process.env.set(SOURCE_VARIABLE, SOURCE);
    // A thread that a library starts at import would take the signals that the program waits for.
    for threads in ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"] {
        process.env.set(threads, "1");
    }
    process.stdout.hidden = true;
    process
}
