//! The backends, and `launch runners`.

use std::sync::Arc;
use std::time::Duration;

use launch_plan::Caller;
use launch_runner_core::plugin::{self, Plugin};
use launch_runner_core::{Availability, Capabilities, Error, Local, Mpi, Runner};
use serde::Serialize;

use crate::{console, runtime};

/// How long a plug-in that nobody has named may delay a job. If it takes longer, it claims nothing.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(2);

/// The backends in this binary that no plug-in can hide.
fn built_in() -> Vec<Arc<dyn Runner>> {
    vec![
        Arc::new(Local),
        Arc::new(launch_runner_ssh::Ssh),
        Arc::new(launch_runner_pdsh::Pdsh),
        Arc::new(launch_runner_openmpi::OpenMpi),
        Arc::new(launch_runner_mpich::Mpich),
        Arc::new(launch_runner_impi::IntelMpi),
        Arc::new(launch_runner_mvapich::Mvapich),
        Arc::new(launch_runner_slurm::Slurm),
    ]
}

/// The built-in backends that were added after plug-ins could exist. Each yields to a plug-in of its
/// name, so that no user's backend is replaced by ours.
fn yielding() -> Vec<Arc<dyn Runner>> {
    vec![
        Arc::new(launch_runner_exec::Exec),
        Arc::new(launch_runner_kubernetes::Kubernetes::default()),
    ]
}

/// Every backend, and whether it is a plug-in.
fn all() -> Vec<(Arc<dyn Runner>, bool)> {
    let mut runners: Vec<_> = built_in().into_iter().map(|runner| (runner, false)).collect();
    let plugins: Vec<_> = plugins().map(|plugin| (Arc::new(plugin) as _, true)).collect();
    let is_hidden = |runner: &Arc<dyn Runner>| {
        plugins.iter().any(|(plugin, _): &(Arc<dyn Runner>, _)| plugin.name() == runner.name())
    };
    runners.extend(yielding().into_iter().filter(|it| !is_hidden(it)).map(|it| (it, false)));
    runners.extend(plugins);
    runners
}

/// The plug-ins that `--launcher` can name.
fn plugins() -> impl Iterator<Item = Plugin> {
    let is_free = |name: &str| name != "auto" && named(built_in(), name).is_none();
    plugin::list().into_iter().filter(move |plugin| is_free(plugin.name()))
}

/// The backends that `auto` asks, in order. A site installs a plug-in because it knows better.
pub fn candidates() -> Vec<Arc<dyn Runner>> {
    let plugins = plugins().map(|plugin| Arc::new(plugin.timeout(CLAIM_TIMEOUT)) as _);
    plugins.chain(built_in()).chain(yielding()).collect()
}

fn named(runners: Vec<Arc<dyn Runner>>, name: &str) -> Option<Arc<dyn Runner>> {
    runners.into_iter().find(|runner| runner.name().eq_ignore_ascii_case(name))
}

/// The backend that `--launcher` names.
pub fn find(name: &str) -> Result<Arc<dyn Runner>, Error> {
    if let Some(runner) = named(built_in(), name) {
        return Ok(runner);
    }
    if let Some(plugin) = plugin::find(name)? {
        return Ok(Arc::new(plugin));
    }
    named(yielding(), name).ok_or_else(|| {
        let known = [built_in(), yielding()].concat();
        let names: Vec<_> = known.iter().map(|runner| runner.name()).collect();
        Error::usage(format!("there is no launcher {name:?}")).hint(format!(
            "use auto, {}, or put a plug-in launch-runner-NAME on PATH",
            names.join(", ")
        ))
    })
}

/// The arguments of `launch runners`.
#[derive(clap::Args, Debug)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Entry {
    name: String,
    available: bool,
    version: Option<String>,
    reason: Option<String>,
    hint: Option<String>,
    plugin: bool,
    capabilities: Capabilities,
}

/// Lists each backend: its version or why it cannot be used, and what it can do.
pub fn run(args: Args, _caller: &Caller) -> Result<u8, Error> {
    let mut entries = runtime::block_on(async {
        let probes = all().into_iter().enumerate();
        let probes =
            probes.map(|(at, (runner, plugin))| async move { (at, probe(runner, plugin).await) });
        probes.collect::<tokio::task::JoinSet<_>>().join_all().await
    })?;
    entries.sort_by_key(|(at, _)| *at);
    let entries: Vec<_> = entries.into_iter().map(|(_, entry)| entry).collect();
    console::stream(|out| {
        if args.json {
            serde_json::to_writer_pretty(&mut *out, &entries)?;
            return writeln!(out);
        }
        let width = entries.iter().map(|entry| entry.name.len()).max().unwrap_or_default();
        for entry in &entries {
            let (state, detail) = match &entry.version {
                Some(version) => ("found", version.as_str()),
                None => ("missing", entry.reason.as_deref().unwrap_or_default()),
            };
            let detail = launch_runner_core::escape::text(detail);
            writeln!(out, "{:width$}  {state:7}  {detail}", entry.name)?;
            if let Some(abilities) = abilities(entry) {
                writeln!(out, "{:width$}  {:7}  {abilities}", "", "")?;
            }
        }
        Ok(())
    })?;
    Ok(0)
}

async fn probe(runner: Arc<dyn Runner>, plugin: bool) -> Entry {
    let (version, reason, hint) = match runner.backend_exists().await {
        Availability::Found { version } => (Some(version), None, None),
        Availability::Missing(error) => (None, Some(error.message), error.hint),
        _ => (None, None, None),
    };
    let (name, capabilities) = (runner.name().to_owned(), runner.capabilities());
    Entry { name, available: version.is_some(), version, reason, hint, plugin, capabilities }
}

fn abilities(entry: &Entry) -> Option<String> {
    let can = entry.capabilities;
    let all = [
        (entry.plugin, "plug-in"),
        (can.local_only, "this machine only"),
        (can.chooses_hosts && !can.creates_hosts, "chooses hosts"),
        (can.creates_hosts, "creates hosts"),
        (can.submits, "--submit"),
        (can.mpi == Mpi::Always, "MPI"),
        (can.mpi == Mpi::OnRequest, "--mpi"),
        (can.ssh_port, "--ssh-port"),
        (can.keep_connections, "--keep-connections"),
        (can.remote_user, "user@host"),
    ];
    let held: Vec<_> = all.into_iter().filter_map(|(has, name)| has.then_some(name)).collect();
    (!held.is_empty()).then(|| held.join(", "))
}
