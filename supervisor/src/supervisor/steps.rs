//! The steps of one job: its checks, its hosts and its head.

use std::sync::Arc;

use launch_runner_core::acquire::{self, Release};
use launch_runner_core::{Availability, Error, Job, Placement, Start};

use crate::head::{
    self, Console, Inbox, JobConfig, LaunchedAgents, SyncFolder, WithScheduler, unless_stopped,
};
use crate::machine::{Machine, Pool};
use crate::model::{Event, Report};
use crate::os::blocking::BlockingThread;
use crate::transport::Acquisition;
use crate::{agent, join, transport};

use super::Survey;

pub async fn run_job(
    mut config: JobConfig,
    inbox: &mut Inbox,
    console: &Console,
) -> Result<(Report, Survey), Error> {
    // If the job is stopped during these steps, the head ends it before it has started anything.
    let launcher = format!("the launcher {} to answer", config.runner.name());
    unless_stopped(inbox, Some((console, &launcher)), check(&config)).await?;
    let sync = list_sync_folder(&config, inbox, console).await?;
    if !acquire::is_needed(&*config.runner, &config.job) {
        return run_on_hosts(config, sync, inbox, console).await;
    }
    let (runner, mut job) = (Arc::clone(&config.runner), config.backend_job());
    let thread = BlockingThread::default();
    let prepare = thread.call(move || Release::prepare(&*runner, &mut job));
    let Some(release) = unless_stopped(inbox, Some((console, &launcher)), prepare).await? else {
        // The job has been stopped. Without an acquisition, its head can create nothing.
        return run_on_hosts(config, sync, inbox, console).await;
    };
    let acquisition = Acquisition::new(Arc::clone(&config.runner), config.backend_job());
    config.acquisition = Some(Arc::clone(&acquisition));
    let result = run_on_hosts(config, sync, inbox, console).await;
    // Nothing may be created after the release has begun.
    acquisition.cancel().await;
    // If the user will not wait, the release goes on without this process.
    let notice = Some((console, "the job's hosts to be released"));
    if let Err(error) = unless_stopped(inbox, notice, release.finish()).await {
        console.publish(Event::Warning(error.to_string()));
    }
    result
}

async fn run_on_hosts(
    mut config: JobConfig,
    sync: Option<Arc<SyncFolder>>,
    inbox: &mut Inbox,
    console: &Console,
) -> Result<(Report, Survey), Error> {
    if needs_slot_counts(&config) {
        let (report, survey) = run_head(config.for_survey(), sync.clone(), inbox, console).await?;
        if report.exit_code != 0 {
            return Ok((report, Vec::new()));
        }
        set_slot_counts(&mut config.job.placement, &survey);
    }
    if config.settings.join.is_none() {
        return run_head(config, sync, inbox, console).await;
    }
    let config = Arc::new(config);
    let agent = launched_agents(&config, &config.pool(), console)?.syncing(sync);
    Ok((join::run(config, agent, inbox, console).await, Vec::new()))
}

/// Refuses a job that could not start: for its pattern, or for want of an agent or of a backend that
/// can run it.
async fn check(config: &JobConfig) -> Result<(), Error> {
    config.measuring().pattern()?;
    if config.agent_program.is_none() {
        agent::check_own_executable()?;
    }
    let own = config.clone();
    let validate = move || own.runner.validate_args(&own.agent_job()?.preview());
    BlockingThread::default().call(validate).await?;
    match config.runner.backend_exists().await {
        Availability::Missing(error) => Err(error),
        _ => Ok(()),
    }
}

async fn list_sync_folder(
    config: &JobConfig,
    inbox: &mut Inbox,
    console: &Console,
) -> Result<Option<Arc<SyncFolder>>, Error> {
    let Some(root) = config.settings.sync.clone() else { return Ok(None) };
    let what = format!("the list of the files in {}, for --sync", root.display());
    let thread = BlockingThread::default();
    let list = thread.call(move || SyncFolder::list(&root).map(Arc::new));
    unless_stopped(inbox, Some((console, &what)), list).await
}

/// Whether each slot gets an agent, and only the hosts themselves know how many slots they have.
fn needs_slot_counts(config: &JobConfig) -> bool {
    let are_known = match &config.job.placement {
        Placement::Anywhere { slots, .. } => slots.is_some(),
        _ => config.job.hosts().iter().all(|host| host.slots.is_some()),
    };
    !are_known && config.start() != Start::PerHost
}

fn set_slot_counts(placement: &mut Placement, survey: &Survey) {
    // A host that did not answer is tried again with one slot, and is named if it fails again.
    let mut counts = survey.iter().map(|(host, _)| host.slots.or(Some(1)));
    match placement {
        Placement::Hosts(hosts) => {
            for (host, count) in hosts.iter_mut().zip(counts) {
                host.slots = count;
            }
        }
        Placement::Anywhere { slots, .. } => *slots = counts.next().flatten(),
        _ => {}
    }
}

/// Runs the head of a job whose agents a backend starts.
async fn run_head(
    config: JobConfig,
    sync: Option<Arc<SyncFolder>>,
    inbox: &mut Inbox,
    console: &Console,
) -> Result<(Report, Survey), Error> {
    let config = Arc::new(config);
    let mut machine = config.machine(config.pool());
    let mut agents = launched_agents(&config, machine.pool(), console)?.syncing(sync);
    let mut agents = WithScheduler::new(&mut agents, config.allocation.clone());
    let report = head::run(&mut machine, &mut agents, inbox).await;
    Ok((report, if config.is_survey { survey_of(&machine, &config.job) } else { Vec::new() }))
}

fn launched_agents(
    config: &Arc<JobConfig>,
    pool: &Pool,
    console: &Console,
) -> Result<LaunchedAgents, Error> {
    let transport = transport::for_job(config.agent_job()?);
    Ok(LaunchedAgents::new(Arc::clone(config), pool, transport, console.clone()))
}

fn survey_of(machine: &Machine, job: &Job) -> Survey {
    let silent = Error::cluster("it did not check in in time")
        .hint("check that it is up and can reach this host, or raise --start-timeout");
    let hosts = machine.pool().hosts().iter().enumerate().map(|(index, known)| {
        let facts = known.facts.clone().unwrap_or_else(|| Err(silent.clone()));
        let mut host = job.hosts().get(index).cloned().unwrap_or_default();
        if facts.is_ok() {
            host.name = known.name().to_owned();
            host.slots = Some(known.slots);
        }
        (host, facts.map(|facts| *facts))
    });
    hosts.collect()
}
