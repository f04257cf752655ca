//! Deterministic simulation of whole jobs under faults. `docs/contributing/testing.md` says how to run it.
//!
//! The head, the members of a joined job and the agents' leases are the real ones, and they speak
//! the real protocol. The clock, the network, the backends and the processes are simulated. A seed
//! decides everything, so a failure replays exactly.

mod agent;
mod backend;
mod checks;
mod cluster;
mod job;
mod network;
mod scenario;

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use self::cluster::Shared;
use self::job::HeadAddress;
use self::scenario::{Backend, Fault, HOST_TIMEOUT, Injection, Scenario};
use crate::model::Report;

const DEFAULT_SEEDS: Range<u64> = 0..3000;
const LONGEST_JOB: Duration = Duration::from_secs(1000);

/// What a seed has led to.
struct Run {
    trace: Vec<String>,
    result: Result<(), String>,
    /// How often a replica has lost a host while the attempt went on.
    hosts_lost_alone: usize,
}

type Generator = fn(&mut Rng) -> Scenario;

fn simulate(seed: u64, scenario: Generator) -> Run {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_time().start_paused(true).build().unwrap().block_on(async {
        let mut rng = Rng::with_seed(seed);
        let cluster = Shared::new(scenario(&mut rng), rng);
        let report = timeout(LONGEST_JOB, run_with_faults(&cluster)).await;
        // Hosts that were cut off find out by themselves that the job is over.
        sleep(10 * HOST_TIMEOUT).await;
        let mut state = cluster.lock();
        let result = match &report {
            Ok(report) => checks::check(&state, report),
            Err(_) => Err("the job has not ended".to_owned()),
        };
        let failures =
            report.iter().flat_map(|it| &it.attempts).flat_map(|it| &it.replica_failures);
        let hosts_lost_alone = failures.filter(|failure| failure.error.is_some()).count();
        let mut trace = std::mem::take(&mut state.trace);
        if let Err(problem) = &result {
            let report = report.map(|it| it.message()).unwrap_or_default();
            trace.extend([format!("{:?}", state.scenario), report, problem.clone()]);
        }
        // A launch holds a handle on the cluster, through the events that it has queued.
        state.launches.clear();
        Run { trace, result, hosts_lost_alone }
    })
}

async fn run_with_faults(cluster: &Shared) -> Report {
    let (scenario, began) = (cluster.lock().scenario.clone(), Instant::now());
    let address = (scenario.backend == Backend::Joined).then(HeadAddress::default);
    for host in 0..scenario.hosts {
        let crashes = |it: &&Injection| it.host == host && matches!(it.fault, Fault::Crash(_));
        let crashes = scenario.faults.iter().filter(crashes).map(|it| began + it.at).collect();
        tokio::spawn(power_host(
            cluster.clone(),
            host,
            crashes,
            address.clone().filter(|_| host > 0),
        ));
    }
    let injecting = cluster.clone();
    tokio::spawn(async move {
        for Injection { at, host, fault } in scenario.faults {
            sleep_until(began + at).await;
            injecting.lock().inject(host, fault);
        }
    });
    match address {
        Some(address) => job::run_instance(cluster.clone(), 0, address).await,
        None => job::run_head(cluster.clone()).await,
    }
}

/// Boots `host` after each of its `crashes`. With the address of a head, each boot starts an instance.
async fn power_host(
    cluster: Shared,
    host: usize,
    crashes: Vec<Instant>,
    head: Option<HeadAddress>,
) {
    let start =
        || head.clone().map(|it| tokio::spawn(job::run_instance(cluster.clone(), host, it)));
    let mut instance = start();
    for at in crashes {
        if at < Instant::now() {
            continue;
        }
        // The fault is injected first, so that the instance cannot close its connections.
        sleep_until(at + Duration::from_millis(1)).await;
        instance.take().inspect(|it| it.abort());
        let connections = cluster.lock().connections.len();
        while !cluster.lock().hosts[host].is_up() {
            let Some(up_at) = cluster.lock().hosts[host].up_at else { return };
            sleep_until(up_at).await;
        }
        cluster.lock().on_reboot(host, connections);
        // A platform starts its jobs only on a host that has finished booting.
        while head.is_some() && cluster.lock().hosts[host].is_booting() {
            sleep(Duration::from_millis(100)).await;
        }
        if !cluster.lock().hosts[host].is_up() {
            return;
        }
        instance = start();
    }
}

/// `SIMULATION_SEEDS` is one seed, or a range such as `0..1000000`.
fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("SIMULATION_SEEDS") else { return DEFAULT_SEEDS };
    match text.split_once("..") {
        Some((first, end)) => first.parse().unwrap()..end.parse().unwrap(),
        None => text.parse().map(|seed| seed..seed + 1).unwrap(),
    }
}

#[test]
fn no_attempts_overlap_the_job_goes_on_and_the_blame_is_right() {
    check_seeds(seeds(), Scenario::random);
}

#[test]
fn the_same_holds_for_each_replica_that_restarts_alone() {
    check_seeds(seeds().step_by(3), Scenario::random_with_replicas);
    assert!(
        (0..100).any(|seed| simulate(seed, Scenario::random_with_replicas).hosts_lost_alone > 0)
    );
}

fn check_seeds(seeds: impl Iterator<Item = u64>, scenario: Generator) {
    let run = |seed| {
        std::panic::catch_unwind(|| simulate(seed, scenario))
            .unwrap_or_else(|_| panic!("seed {seed}"))
    };
    let failures = seeds.map(|seed| (seed, run(seed))).filter(|(_, run)| run.result.is_err());
    let failures: Vec<_> = failures.take(20).collect();
    if let Some((seed, run)) = failures.first() {
        let all = failures.iter().map(|(seed, run)| format!("seed {seed}: {:?}\n", run.result));
        let (trace, all) = (run.trace.join("\n"), all.collect::<String>());
        panic!("{all}\n{trace}\n\nreplay it with SIMULATION_SEEDS={seed}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..100 {
        let trace = simulate(seed, Scenario::random).trace;
        assert!(trace.len() > 1);
        assert_eq!(trace, simulate(seed, Scenario::random).trace, "seed {seed}");
    }
}
