//! Which jobs `--warm` can serve.

use launch_runner_core::Error;
use launch_runner_core::process::HostPlan;

use crate::planner::store::is_named_like_python;
use crate::site::Site;
use crate::{Program, Request};

pub(crate) fn check(request: &Request, site: &Site) -> Result<(), Error> {
    if !request.warm {
        return Ok(());
    }
    if let Program::Executable(name) = &request.program
        && !is_named_like_python(name)
    {
        let name = name.display();
        return Err(Error::usage(format!("--warm needs a Python program, and {name} is not one"))
            .hint("name a .py file, or a module with -m; if it is a Python script, put `python` before its path"));
    }
    if request.mpi {
        return Err(Error::usage("--warm cannot be used with ranks that call MPI_Init")
            .hint("an MPI rank must be started by its launcher, so leave out --warm"));
    }
    if site.uses_mpirun() && !request.supervision.without_mpi {
        return Err(Error::usage("--warm needs --no-mpi on an MPI backend")
            .hint("add --no-mpi if the ranks never call MPI_Init, as with NCCL or Gloo"));
    }
    Ok(())
}

/// Lets the Python processes of `plan` start warm.
pub(crate) fn apply(plan: &mut HostPlan) {
    for process in &mut plan.processes {
        let Some(program) = process.argv.first() else { continue };
        process.warm = is_named_like_python(program);
        if !process.warm && process.local_rank == 0 && process.rank.is_some() {
            let program = program.display();
            plan.warnings.push(format!("--warm has no effect: {program} is not named like Python"));
        }
    }
}
