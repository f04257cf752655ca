//! `launch check`.

use launch_cluster::check::Check;
use launch_cluster::network::Interfaces;
use launch_plan::options::{ClusterOptions, EnvironmentOptions};
use launch_plan::{Caller, Program, Request, Resolved};
use launch_runner_core::Error;
use launch_supervisor::Supervisor;

use crate::supervise::Narrator;
use crate::{console, hosts, run, runtime};

/// The arguments of `launch check`.
#[derive(clap::Args, Debug)]
pub struct Args {
    /// Print all that was measured and found, as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cluster: ClusterOptions,
    #[command(flatten)]
    environment: EnvironmentOptions,
}

/// Runs `launch check`.
pub fn run(args: Args, caller: &Caller) -> Result<u8, Error> {
    let mut request = Request::default();
    args.cluster.apply(&mut request, caller)?;
    args.environment.apply(&mut request, caller)?;
    // Nothing is run. A module makes each host look for Python as it would for a real job.
    request.program = Program::Module("site".into());
    let resolved = run::prepare(request)?;

    let mut check = Check::default();
    check.interfaces = Interfaces::parse(&resolved.request.interfaces)?;
    check.selection = hosts::selection(&resolved);
    check.needs_python = resolved.request.python.is_some();

    let Resolved { runner, job, planner, request, .. } = resolved;
    request.warnings.iter().for_each(console::warn);
    let mut narrator = Narrator::new(&request);
    let supervisor = Supervisor::new(runner, job).planner(check.planner(planner));
    let supervisor = supervisor.settings(request.supervision).handle_signals();
    let survey = runtime::block_on(supervisor.survey(move |event| narrator.tell(&event)))??;
    let report = check.report(survey);
    if args.json {
        console::print(format_args!("{:#}\n", serde_json::json!(report)))?;
    } else {
        console::print(&report)?;
    }
    Ok(if report.ok { 0 } else { Error::cluster("a host would break a job").exit_code() })
}
