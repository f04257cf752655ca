//! Running the real head, or the real instances of a joined job, on the simulated cluster.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use launch_runner_core::facts::HostFacts;
use launch_runner_core::process::{HostPlan, Preparation, ProcessSpec};
use launch_runner_core::role::{OnFailure, Replica, ReplicaPlan, RolePlan};
use launch_runner_core::roster::{HostPlans, Planner, Roster};
use launch_runner_core::supervision::{Join, Stdin, Supervision};
use launch_runner_core::{Error, Host, Job};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

use super::backend::SimulatedTransport;
use super::cluster::Shared;
use super::network::{self, End};
use super::scenario::{Backend, HOST_TIMEOUT, Scenario};
use crate::head::{self, Console, Inbox, JobConfig, LaunchedAgents};
use crate::join::{self, Candidate, Connection, Found, OwnHead, Searching};
use crate::machine::Purpose;
use crate::model::Report;
use crate::protocol::JoinRequest;
use crate::protocol::link::{Receiver, Sender};

const ROLE: &str = "trainer";
const START_TIMEOUT: Duration = Duration::from_secs(120);
const SEARCH_PAUSE: Duration = Duration::from_millis(250);

/// Where instances reach the head of a joined job, once it listens.
pub type HeadAddress = Arc<OnceLock<mpsc::UnboundedSender<Candidate>>>;

/// Names each process `ATTEMPT RESTARTS`, where the restarts are those of its replica.
struct NamedByAttempt {
    slots: u32,
    replica_hosts: Option<usize>,
}

impl Planner for NamedByAttempt {
    fn prepare(&self, _listed_at: usize) -> Preparation {
        Preparation::default()
    }

    fn slots(&self, _listed_at: usize, _facts: &HostFacts) -> Result<u32, Error> {
        Ok(self.slots)
    }

    fn plan<'a>(&'a self, roster: &'a Roster) -> Result<HostPlans<'a>, Error> {
        Ok(Box::new(move |host| {
            let mut plan = HostPlan::default();
            for local_rank in 0..self.slots {
                let mut process = ProcessSpec::default();
                process.rank = Some(host as u32 * self.slots + local_rank);
                process.local_rank = local_rank;
                if let Some(hosts) = self.replica_hosts {
                    process.stage = (host / hosts) as u32;
                    let number = (roster.members.len() > hosts).then_some(process.stage);
                    process.replica = Some(Replica::new(ROLE, number));
                }
                let restarts = roster.replica_restarts.get(&process.stage).unwrap_or(&0);
                process.name = Some(format!("{} {restarts}", roster.attempt));
                plan.processes.push(process);
            }
            Ok(plan)
        }))
    }

    fn roles(&self, roster: &Roster) -> Result<Vec<RolePlan>, Error> {
        let Some(hosts) = self.replica_hosts else { return Ok(Vec::new()) };
        let mut role = RolePlan::default();
        (role.name, role.on_failure) = (ROLE.into(), OnFailure::Replica);
        for places in Vec::from_iter(0..roster.members.len()).chunks(hosts) {
            let mut replica = ReplicaPlan::default();
            replica.hosts = places.iter().map(|&place| (place, self.slots)).collect();
            role.replicas.push(replica);
        }
        Ok(vec![role])
    }
}

/// `member` is the host of one instance of a joined job.
fn config(scenario: &Scenario, member: Option<usize>) -> Arc<JobConfig> {
    let slots = if scenario.backend == Backend::Mpi { 2 } else { 1 };
    let hosts = member.map_or(0..scenario.hosts, |own| own..own + 1);
    let mut settings = Supervision::default()
        .nodes(scenario.min_hosts as u32..=scenario.max_hosts as u32)
        .host_timeout(HOST_TIMEOUT)
        .start_timeout(START_TIMEOUT)
        .grace(scenario.grace)
        .last_call(Duration::from_secs(1))
        .restart_backoff(Duration::from_secs(1))
        .stdin(Stdin::Nobody)
        // A fault can end the attempt that it meets, and the next if it shows only then.
        .max_restarts(if scenario.has_restarts { 2 * scenario.faults.len() as u32 } else { 0 });
    settings.join = member.map(|own| {
        let mut join = Join::default();
        join.node_rank = scenario.has_node_ranks.then_some(own as u32);
        join
    });
    Arc::new(JobConfig {
        runner: Arc::new(scenario.backend),
        planner: Arc::new(NamedByAttempt { slots, replica_hosts: scenario.replica_hosts }),
        job: Job::new("train", hosts.map(|host| Host::new(format!("n{host}"), slots))),
        id: "0000000a".into(),
        settings,
        agent_program: None,
        exit_code_file: None,
        allocation: None,
        log_folder: None,
        is_survey: false,
        acquisition: None,
    })
}

/// Also has the user ask this process for the restarts of the scenario.
fn agents(
    cluster: &Shared,
    config: &Arc<JobConfig>,
    member: Option<usize>,
    inbox: &Inbox,
) -> LaunchedAgents {
    let began = cluster.lock().began;
    let requests = cluster.lock().scenario.requests.clone();
    for (at, _) in requests.into_iter().filter(|it| member.is_none_or(|own| own == it.1)) {
        let control = inbox.control();
        if Instant::now() < began + at {
            tokio::spawn(async move {
                sleep_until(began + at).await;
                control.restart();
            });
        }
    }
    let (transport, console) =
        (SimulatedTransport::new(cluster, member), Console::unread(inbox.control()));
    LaunchedAgents::new(Arc::clone(config), &config.pool(), transport, console)
}

pub async fn run_head(cluster: Shared) -> Report {
    let (config, mut inbox) = (config(&cluster.lock().scenario, None), Inbox::new());
    let mut agents = agents(&cluster, &config, None, &inbox);
    let mut machine = config.machine(config.pool());
    let running = head::run(&mut machine, &mut agents, &mut inbox);
    cluster.stalling(|it| it.head_stalled_until, running).await
}

/// Runs the instance on `host`. The one on the first host is the head. As on a platform, one that
/// could not even get its host ready is started again.
pub async fn run_instance(cluster: Shared, host: usize, address: HeadAddress) -> Report {
    loop {
        let was_unready = Arc::<AtomicBool>::default();
        let report = run_once(cluster.clone(), host, address.clone(), &was_unready).await;
        if !was_unready.load(Ordering::Relaxed) || report.exit_code == 0 {
            return report;
        }
        sleep(SEARCH_PAUSE).await;
    }
}

async fn run_once(
    cluster: Shared,
    host: usize,
    address: HeadAddress,
    was_unready: &AtomicBool,
) -> Report {
    let (config, mut inbox) = (config(&cluster.lock().scenario, Some(host)), Inbox::new());
    let agent = agents(&cluster, &config, Some(host), &inbox);
    let instance = cluster.lock().rng.u64(..);
    let request = JoinRequest { hostname: format!("n{host}"), ..config.join_request(instance) };
    let shared = (cluster.clone(), Arc::clone(&config), address, request);
    let find_head = move |purpose| -> Searching {
        was_unready.store(purpose == Purpose::Report, Ordering::Relaxed);
        let (cluster, config, address, request) = shared.clone();
        Box::pin(search(cluster, config, host, address, request))
    };
    let running = join::run_with(config, agent, &mut inbox, find_head);
    let stalled_until = move |it: &super::cluster::Cluster| match host {
        0 => it.head_stalled_until,
        _ => it.hosts[host].instance_stalled_until,
    };
    cluster.stalling(stalled_until, running).await
}

async fn search(
    cluster: Shared,
    config: Arc<JobConfig>,
    host: usize,
    address: HeadAddress,
    request: JoinRequest,
) -> Result<Found, Error> {
    let own_head = (host == 0).then(|| {
        let (arrived, arrivals) = mpsc::unbounded_channel();
        address.set(arrived).unwrap();
        let (mut head, running) = OwnHead::new(&config, request.instance, arrivals, None);
        head.task.spawn(cluster.clone().stalling(|it| it.head_stalled_until, running));
        head
    });
    let deadline = Instant::now() + START_TIMEOUT;
    while host > 0 && !(address.get().is_some() && cluster.lock().hosts[host].is_reachable()) {
        if Instant::now() >= deadline {
            return Err(Error::cluster("no head answered"));
        }
        sleep(SEARCH_PAUSE).await;
    }
    let (_, heads, own) = network::connect(&cluster, host, host == 0);
    let connection = |End { reader, writer }| Connection {
        sender: Sender::spawn(writer, None),
        receiver: Receiver::new(Box::new(reader) as _, None),
        own_address: [10, 0, 0, host as u8].into(),
    };
    let candidate = Candidate { request, connection: connection(heads) };
    address.get().unwrap().send(candidate).map_err(|_| Error::cluster("connection refused"))?;
    Ok(Found { connection: connection(own), own_head })
}
