//! Turns a request into a backend, a job and a planner.

use std::sync::Arc;

use launch_cluster::discover::Source;
use launch_runner_core::hostlist::is_loopback;
use launch_runner_core::roster::Planner;
use launch_runner_core::{Error, Job, Mpi, Runner};

use crate::site::{Site, is_here};
use crate::spec::{DRY_RUN_JOB_ID, JobSpec};
use crate::{
    Caller, Request, backends, direct, nested, peers, placement, planner, role_specs, roles,
    submission,
};

/// A request with its backend chosen and its hosts known.
#[non_exhaustive]
pub struct Resolved {
    /// The backend.
    pub runner: Arc<dyn Runner>,
    /// Where the job runs. With `--direct` it also has the ranks' program. Otherwise a supervisor
    /// sets the program to its agent.
    pub job: Job,
    /// Decides what each host runs.
    pub planner: Arc<dyn Planner>,
    /// What the planner and a dry run read.
    pub(crate) spec: Arc<JobSpec>,
    /// The request, with discovered hosts and filters applied.
    pub request: Request,
}

/// Discovers hosts, chooses the backend among those that `find` knows by name, and refuses what
/// that backend cannot do. Contacts no host.
///
/// Where the request names no backend, it is `slurm` inside an allocation, and else `local` or `ssh`.
pub fn resolve(
    request: Request,
    caller: &Caller,
    find: impl Fn(&str) -> Result<Arc<dyn Runner>, Error>,
) -> Result<Resolved, Error> {
    resolve_among(request, caller, find, backends::known)
}

/// [`resolve`], where a request that names no backend gets the first of `candidates` that
/// [claims](Runner::claims) the caller's environment. They are listed only if they are needed.
pub fn resolve_among(
    mut request: Request,
    caller: &Caller,
    find: impl Fn(&str) -> Result<Arc<dyn Runner>, Error>,
    candidates: impl FnOnce() -> Vec<Arc<dyn Runner>>,
) -> Result<Resolved, Error> {
    nested::refuse(&request)?;
    // A submitted job has nothing to do with the step or the allocation that its caller is in.
    if !request.submit {
        peers::detect(&mut request, caller)?;
    }
    role_specs::adapt(&mut request)?;
    let names_no_hosts = request.hosts.is_empty() && request.filters.flag().is_none();
    let runner = find_hosts_and_runner(&mut request, caller, find, candidates)?;
    if request.submit {
        submission::check(&request, &*runner)?;
    }
    if names_no_hosts {
        placement::share_allocation(&mut request, &*runner);
    }

    let capabilities = runner.capabilities();
    let is_anywhere = request.hosts.is_empty() && capabilities.chooses_hosts;
    roles::fit(&mut request, is_anywhere)?;
    let placement = if is_anywhere {
        placement::anywhere(&mut request)?
    } else {
        placement::refuse_named_hosts(&request, &*runner)?;
        placement::on_hosts(&mut request, caller)?
    };
    if request.direct {
        direct::refuse_supervision(&request)?;
    }
    if request.supervision.without_mpi {
        check_without_mpi(&request, &*runner)?;
    }
    let mut job = Job::placed("launch", placement);
    job.launcher_args.clone_from(&request.launcher_args);
    job.ssh_port = request.ssh_port;
    job.keep_connections = request.keep_connections;
    job.mpi = request.mpi;
    job.id = request.dry_run.then(|| DRY_RUN_JOB_ID.to_owned());
    job.validate(&*runner)?;
    if let [host] = job.hosts()
        && capabilities.local_only
        && request.supervision.join.is_none()
        && !is_here(host, caller)
    {
        request.warnings.push(format!("the ranks of {} run on this machine", host.name));
    }

    request.warnings.extend(peers::warning_if_alone(&request, caller));

    let site = Site::new(&request, caller, &*runner, &job);
    let spec = Arc::new(JobSpec::new(&request, caller, site)?);
    request.supervision.warm_spares = request.warm || spec.role_specs.iter().any(|role| role.warm);
    request.supervision.head_addresses.clone_from(&spec.supervision.head_addresses);
    request.warnings.extend(spec.masks.warnings.iter().cloned());
    for warning in spec.role_specs.iter().flat_map(|role| &role.masks.warnings) {
        if !request.warnings.contains(warning) {
            request.warnings.push(warning.clone());
        }
    }

    job.withheld.clone_from(&spec.forwarding.withheld);
    job.mpi_program = spec.mpi.then(|| spec.command.executable(caller)).flatten();
    if spec.direct {
        direct::fill(&mut job, &spec, caller, request.dry_run);
        runner.validate_args(&job)?;
    }
    let planner = planner::new(spec.clone(), planner::Grant::new(&request, caller, &spec.site));
    Ok(Resolved { runner, job, planner, spec, request })
}

/// Refuses what needs each rank to be a task of the MPI launcher.
fn check_without_mpi(request: &Request, runner: &dyn Runner) -> Result<(), Error> {
    // The option parser has refused `--mpi` itself, which leaves MLX's backend.
    if request.mpi {
        return Err(Error::usage("--no-mpi cannot be used here: the ranks call MPI_Init")
            .hint("leave it out, or choose a backend for MLX other than mpi"));
    }
    if request.direct && runner.capabilities().mpi == Mpi::Always {
        return Err(direct::unsupported("--no-mpi"));
    }
    Ok(())
}

fn find_hosts_and_runner(
    request: &mut Request,
    caller: &Caller,
    find: impl Fn(&str) -> Result<Arc<dyn Runner>, Error>,
    candidates: impl FnOnce() -> Vec<Arc<dyn Runner>>,
) -> Result<Arc<dyn Runner>, Error> {
    let named = request.launcher.as_deref().map(&find).transpose()?;
    if request.is_joining() && !request.submit {
        return match named {
            Some(runner) if !runner.capabilities().local_only => Err(Error::usage(format!(
                "--launcher {} cannot be used in a joined job",
                runner.name()
            ))
            .hint("leave it out: each instance starts only its own host's ranks")),
            _ => find("local"),
        };
    }
    let stays_local = match &named {
        Some(runner) => runner.capabilities().local_only,
        None if request.hosts.is_empty() => {
            let nodes = request.supervision.nodes.as_ref().map_or(1, |nodes| *nodes.end());
            nodes == 1 && !request.mpi && !request.submit && peers::is_placed(caller)?
        }
        None => request.hosts.iter().all(|h| is_loopback(&h.name)),
    };
    let chosen = match named {
        None if !stays_local => {
            let claimant = candidates().into_iter().find(|runner| runner.claims(&caller.env));
            claimant.map(|runner| find(runner.name())).transpose()?
        }
        named => named,
    };
    let creates_hosts = chosen.as_ref().is_some_and(|runner| runner.capabilities().creates_hosts);
    let has_own_hosts = stays_local || creates_hosts || request.submit;
    if let Some(source) = Source::detect(&caller.env).filter(|_| !has_own_hosts) {
        placement::discover(request, &source, caller)?;
    }
    if !request.hosts.is_empty() {
        placement::filter(request)?;
    }
    let is_plainly_here = |host| request.ssh_port.is_none() && is_here(host, caller);
    match chosen {
        Some(runner) => Ok(runner),
        None if request.hosts.iter().all(is_plainly_here) => find("local"),
        None => find("ssh"),
    }
}
