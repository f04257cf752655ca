//! Warm ranks under faults, and over many restarts.

use std::fs;
use std::path::Path;
use std::time::Duration;

use launch_fixtures::chaos::Launcher::{Joined, Local, Mpich, Openmpi4, Pdsh, Slurm, Ssh};
use launch_fixtures::chaos::{Chaos, Fault, Kind, Length, Plan, Target};
use launch_fixtures::testbed::{Backend, Cluster, Process, Python};
use launch_fixtures::{Running, program};

use crate::LAUNCH;
use crate::site::Site;

/// Holds the jobs to all the checks of [`launch_fixtures::chaos`], with every rank warm.
#[track_caller]
fn pass_warm(plans: impl IntoIterator<Item = Plan>) {
    let mut plans: Vec<_> = plans.into_iter().collect();
    for plan in &mut plans {
        (plan.warm, plan.without_mpi) = (true, true);
    }
    let mut verdicts = Chaos::new(LAUNCH).run_all(&plans, plans.len(), |_| {});
    verdicts.retain(|it| {
        let is_warm = it.timeline.contains("started warm") && !it.timeline.contains("started cold");
        !is_warm || !it.violations.is_empty() || it.faults.len() < it.plan.faults.len()
    });
    let failed: Vec<_> = verdicts.iter().map(ToString::to_string).collect();
    assert!(failed.is_empty(), "\n{}", failed.join("\n"));
}

#[test]
#[ignore = "needs root and the test cluster"]
fn warm_jobs_outlive_every_kind_of_fault() {
    let launchers = [Ssh, Pdsh, Slurm, Mpich, Openmpi4, Joined];
    // Outside CI, each further round gives every launcher other kinds.
    let rounds = std::env::var("WARM_FAULT_ROUNDS").map_or(1, |it| it.parse().unwrap());
    for round in 0..rounds {
        let plan = |(index, launcher)| {
            let kinds = Kind::ALL.iter().skip((index + round) % launchers.len());
            let fault = |&kind| {
                let length = match kind {
                    // These end no attempt, or end one only once they have healed.
                    Kind::StopGuardian | Kind::StopHead => Length::For(Duration::from_secs(4)),
                    _ => Length::UntilRestart,
                };
                Fault::new(kind, Target::Active(1), length)
            };
            let mut plan = Plan::new(launcher, kinds.step_by(launchers.len()).map(fault));
            plan.ignores_sigterm = index % 3 == 0;
            plan
        };
        let kinds = [Kind::CrashRank, Kind::KillAgent, Kind::KillWorker, Kind::KillGuardian];
        let here = kinds.map(|kind| Fault::new(kind, Target::Head, Length::UntilRestart));
        pass_warm(launchers.into_iter().enumerate().map(plan).chain([Plan::new(Local, here)]));
    }
}

/// All that a job holds on a host.
#[derive(Debug)]
struct Holdings {
    /// Each process's name and number of open files, in order.
    processes: Vec<(String, usize)>,
    files: usize,
    /// The private memory of each process, by its id.
    kibibytes: Vec<(u32, u64)>,
}

impl Holdings {
    fn on(cluster: &Cluster, host: &str) -> Self {
        let all = cluster.processes(host);
        let open_files = |it: &Process| (it.name.clone(), count(format!("/proc/{}/fd", it.pid), 0));
        let mut processes: Vec<_> = all.iter().map(open_files).collect();
        processes.sort();
        let folders = ["/tmp", "/dev/shm", "/run"].map(|path| cluster.file_on(host, path));
        let folders = folders.into_iter().chain([cluster.home().join(".cache")]);
        let memory = |it: &Process| {
            let status = fs::read_to_string(format!("/proc/{}/status", it.pid)).ok()?;
            let size = status.split_once("RssAnon:")?.1.split_whitespace().next()?;
            Some((it.pid, size.parse().ok()?))
        };
        let files = folders.map(|folder| count(folder, 9)).sum();
        Self { processes, files, kibibytes: all.iter().filter_map(memory).collect() }
    }
}

/// The entries of a folder, and of `depth` levels below it.
fn count(folder: impl AsRef<Path>, depth: u32) -> usize {
    let below = |it: fs::DirEntry| if depth > 0 { count(it.path(), depth - 1) } else { 0 };
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| 1 + below(entry)).sum()
}

/// The zombies among the children of the host's processes, which [`Cluster::processes`] leaves out.
fn zombies(cluster: &Cluster, host: &str) -> usize {
    let parents: Vec<_> = cluster.processes(host).iter().map(|it| it.pid.to_string()).collect();
    let stat = |entry: fs::DirEntry| fs::read_to_string(entry.path().join("stat")).ok();
    let is_zombie = |stat: &String| {
        let rest = stat.rsplit_once(") Z ").and_then(|(_, rest)| rest.split(' ').next());
        rest.is_some_and(|parent| parents.iter().any(|it| it == parent))
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(stat).filter(is_zombie).count()
}

#[test]
#[ignore = "needs root and the test cluster"]
fn two_hundred_warm_restarts_leak_nothing() {
    /// About 2.5 KiB for each restart. An allocator's own growth is less.
    const SLACK_KIB: u64 = 512;
    let site = Site::up(Backend::Ssh, 1);
    let cluster = site.cluster();
    let temporary_files = || count(cluster.file_on("node0", "/tmp"), 9);
    let before_the_job = temporary_files();
    let mut command = site.launch("--warm --hosts node0:2 --max-restarts 220 --restart-backoff 0");
    command.arg("--python").arg(Python::Torch.path());
    let script = program("warm_frameworks/restarting.py");
    let mut job = Running::start(command.arg(script).args(["20", "220"]));

    job.wait_for_count("waits in attempt 20.", 2);
    let early = Holdings::on(cluster, "node0");
    site.write("go20", "");
    job.wait_for_count("waits in attempt 220.", 2);
    let late = Holdings::on(cluster, "node0");
    assert_eq!((&late.processes, late.files), (&early.processes, early.files));
    assert_eq!(zombies(cluster, "node0"), 0);
    let growth = |(pid, now): &(u32, u64)| {
        let (_, then) = early.kibibytes.iter().find(|(earlier, _)| earlier == pid)?;
        let name = cluster.processes("node0").into_iter().find(|it| it.pid == *pid)?.name;
        Some((name, now.saturating_sub(*then)))
    };
    let lasting: Vec<_> = late.kibibytes.iter().filter_map(growth).collect();
    for name in ["launch", "python"] {
        assert!(lasting.iter().any(|it| it.0.starts_with(name)), "no {name} in {lasting:?}");
    }
    assert!(lasting.iter().all(|(_, grown)| *grown <= SLACK_KIB), "{lasting:?}");

    site.write("go220", "");
    let outcome = job.finish().success();
    assert!(outcome.stdout.matches("started warm").count() > 220, "{outcome}");
    assert!(!outcome.stdout.contains("started cold"), "{outcome}");
    site.assert_idle();
    assert_eq!(temporary_files(), before_the_job);
}
