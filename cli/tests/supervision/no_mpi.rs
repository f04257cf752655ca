//! `--no-mpi`: one agent on each host of an MPI launcher, which serves every attempt.

use std::time::Duration;

use launch_fixtures::chaos::Launcher::{Mpich, Openmpi4, Openmpi5};
use launch_fixtures::chaos::{Chaos, Fault, Kind, Length, Plan, Size, Target};
use launch_fixtures::testbed::{Backend, Python};
use launch_fixtures::{program, run};
use serde_json::json;

use crate::LAUNCH;
use crate::site::{Site, report};

macro_rules! on_each_mpi {
    ($test:ident) => {
        crate::on_each_backend!($test: openmpi4 OpenMpi4, openmpi5 OpenMpi5, mpich Mpich,
            impi IntelMpi, mvapich Mvapich);
    };
}

/// Says where the rank is, and lists its variables and open files. The first attempt then fails.
const DESCRIBE: &str = r#"at=$LAUNCH_ATTEMPT.$RANK
    echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK $(hostname)
    env >env$at; ls /proc/self/fd >files$at; echo $PPID >agent$at
    grep Cpus_allowed_list /proc/self/status >cpus$at; touch done$at
    [ $LAUNCH_ATTEMPT = 1 ] && exit
    until [ $(ls done0.* | wc -l) = $WORLD_SIZE ]; do sleep 0.01; done
    [ $RANK = 3 ] && exit 7; exec sleep 1000"#;

on_each_mpi!(one_agent_on_each_host_serves_every_attempt_and_hides_the_launcher);
fn one_agent_on_each_host_serves_every_attempt_and_hides_the_launcher(backend: Backend) {
    let site = Site::up(backend, 1);
    // On the head's own host, the launcher's variables and files come by another way.
    let options = "--no-mpi --hosts login:2,node0:3 --max-restarts 1 --bind cores --prefix ''";
    let mut command = site.launch(options);
    command.envs([("OMPI_MCA_btl", "self"), ("HYDRA_BINDING", "core"), ("I_MPI_PIN", "1")]);
    let outcome = run(command.env("I_MPI_PIN_DOMAIN", "core").args(["sh", "-c", DESCRIBE]));
    let outcome = outcome.success().says("attempt 0: rank 3 on node0");
    let places = [
        "0/5 0/2 0 login",
        "1/5 1/2 0 login",
        "2/5 0/3 1 node0",
        "3/5 1/3 1 node0",
        "4/5 2/3 1 node0",
    ];
    assert_eq!(outcome.sorted_lines(), places.map(|place| [place; 2]).concat());

    let read = |name: &str, attempt: u32, rank: u32| {
        std::fs::read_to_string(site.path(&format!("{name}{attempt}.{rank}"))).unwrap()
    };
    for (attempt, rank) in (0..2).flat_map(|attempt| (0..5).map(move |rank| (attempt, rank))) {
        assert_eq!(read("agent", attempt, rank), read("agent", 0, if rank < 2 { 0 } else { 2 }));
        // The last is the folder that `ls` reads.
        assert_eq!(read("files", attempt, rank), "0\n1\n2\n3\n");
        let variables = read("env", attempt, rank);
        let names = variables.lines().filter_map(|line| Some(line.split_once('=')?.0));
        let is_of_a_task = |name: &&str| {
            let parts = ["PMI", "COMM_WORLD", "UNIVERSE", "MPI_LOCAL", "_ess", "_uri", "_FD"];
            parts.iter().any(|part| name.contains(part))
        };
        assert_eq!(names.filter(is_of_a_task).collect::<Vec<_>>(), [""; 0]);
        assert!(variables.contains("OMPI_MCA_btl=self\n"), "{variables}");
    }
    if std::thread::available_parallelism().unwrap().get() > 1 {
        assert_ne!(read("cpus", 0, 0), read("cpus", 0, 1));
    }
    site.assert_idle();
}

on_each_mpi!(a_spare_takes_the_place_of_a_host_that_fails_or_is_lost);
fn a_spare_takes_the_place_of_a_host_that_fails_or_is_lost(backend: Backend) {
    let site = Site::up(backend, 3);
    let options = "--no-mpi --hosts node[0-2]:2 --num-nodes 2 --max-restarts 5 --json";
    let outcome = site.run(options, "[ $(hostname) != node0 ] || exit 3").success();
    assert_eq!(report(&outcome)["attempts"][2]["hosts"], json!(["node2", "node1"]));

    let script = "echo up $LAUNCH_ATTEMPT; [ $LAUNCH_ATTEMPT != 0 ] || exec sleep 1000";
    let mut job = site.start(&format!("{options} --host-timeout 3 --grace 1"), script);
    job.wait_for_count("up 0", 4);
    site.cluster().crash("node1");
    let outcome = job.finish().success();
    let attempts = report(&outcome)["attempts"].take();
    assert_eq!(attempts[1]["hosts"], json!(["node0", "node2"]), "{outcome}");
    assert!(attempts[0]["error"]["message"].as_str().unwrap().contains("node1"), "{outcome}");
    site.assert_idle();
}

#[test]
#[ignore = "needs root and the test cluster"]
fn jobs_outlive_faults_and_no_attempts_overlap() {
    let fault = |kind| Fault::new(kind, Target::Active(1), Length::UntilRestart);
    let mut away = Plan::new(Mpich, [fault(Kind::Cut)]);
    (away.size, away.faults[0].length) = (Size::Exact, Length::For(Duration::from_secs(8)));
    let mut plans = [
        away,
        Plan::new(Mpich, [fault(Kind::KillAgent), fault(Kind::KillBackend)]),
        Plan::new(Openmpi4, [fault(Kind::StopWorker), fault(Kind::CrashRank)]),
        Plan::new(Openmpi5, [fault(Kind::Cut), fault(Kind::KillGuardian)]),
    ];
    for plan in &mut plans {
        (plan.without_mpi, plan.last_run) = (true, Duration::from_millis(500));
    }
    for verdict in Chaos::new(LAUNCH).run_all(&plans, plans.len(), |_| {}) {
        assert!(verdict.violations.is_empty(), "{verdict}");
        assert_eq!(verdict.faults.len(), verdict.plan.faults.len(), "{verdict}");
    }
}

crate::on_each_backend!(an_mpi_library_finds_no_launcher: openmpi4 OpenMpi4, mpich Mpich);
fn an_mpi_library_finds_no_launcher(backend: Backend) {
    let site = Site::up(backend, 2);
    let mut command = site.launch("--no-mpi --hosts node0:1,node1:1 --prefix ''");
    let outcome = run(command.arg(site.cluster().mpi_program(backend))).success();
    assert_eq!(outcome.sorted_lines(), ["OK rank=0 size=1 sum=1"; 2]);
}

#[test]
#[ignore = "needs root and the test cluster"]
fn lightning_sees_the_ranks_and_not_the_hosts() {
    let site = Site::up(Backend::OpenMpi4, 2);
    let mut command = site.launch("--no-mpi --hosts node0:2,node1:2 --prefix ''");
    command.arg(Python::Torch.path()).arg(program("clients/lightning_ranks.py"));
    let outcome = run(&mut command).success();
    for rank in 0..4 {
        let (local, node) = (rank % 2, rank / 2);
        let line =
            format!("OK rank={rank} local={local} node={node} size=4 host=node{node} sum=10");
        assert!(outcome.stdout.contains(&line), "{outcome}");
    }
}

#[test]
fn a_dry_run_shows_one_task_for_each_host_and_every_rank() {
    for launcher in ["openmpi", "mpich", "impi", "mvapich"] {
        let line =
            format!("--launcher {launcher} --hosts a:3,b:3 --launcher-args '-np 6' --dry-run");
        let planned = |option| run(&mut Site::here().bare(&format!("{line} {option} true")));
        assert!(planned("").success().stdout.contains(" -n 6 "));
        let outcome = planned("--no-mpi").success();
        assert!(outcome.stdout.contains(" -n 2 ") && !outcome.stdout.contains("-np"), "{outcome}");
        assert!(outcome.stdout.contains("WORLD_SIZE=6"), "{outcome}");
    }
}

#[test]
fn what_needs_a_task_for_each_rank_is_refused_by_name() {
    let site = Site::here();
    site.write("mlx.json", r#"{"backend": "mpi", "hosts": [{"ssh": "a", "ips": []}]}"#);
    for (options, words) in [
        ("--mpi", "--mpi"),
        ("--framework mlx --hostfile mlx.json", "the ranks call MPI_Init"),
        ("--launcher mpich --direct", "cannot be used with --direct"),
        ("--launcher openmpi --launcher-args '--bind-to core'", "--bind cores"),
        ("--launcher impi --launcher-args '-genv I_MPI_PIN=1'", "--bind cores"),
    ] {
        let outcome = run(&mut site.bare(&format!("--no-mpi --dry-run {options} true")));
        outcome.exits(2).says("--no-mpi").says(words);
    }
    let unbound = "--no-mpi --dry-run --launcher openmpi --launcher-args '--bind-to none' true";
    run(&mut site.bare(unbound)).success();
}

#[test]
fn other_backends_are_not_changed() {
    let site = Site::here();
    for launcher in ["ssh", "pdsh", "slurm", "ssh --direct"] {
        let line = format!("--launcher {launcher} --hosts a:2,b:2 --master-port 29500 --dry-run");
        let planned = |option| run(&mut site.bare(&format!("{line} {option} true"))).success();
        // The folder of a hostfile has a random name.
        let words = |option| {
            let stdout = planned(option).stdout;
            stdout.split(' ').filter(|it| !it.ends_with("/hosts")).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(words("--no-mpi"), words(""));
    }
}

#[test]
fn each_of_the_two_flags_wins_over_the_other_as_a_setting() {
    let site = Site::here();
    for (setting, flag, tasks) in [("mpi", "--no-mpi", " -n 2 "), ("no-mpi", "--mpi", " -n 4 ")] {
        site.write("launch.toml", &format!("{setting} = true"));
        let line = format!("--launcher mpich --hosts a:2,b:2 --dry-run {flag} true");
        let outcome = run(&mut site.bare(&line)).success();
        assert!(outcome.stdout.contains(tasks), "{outcome}");
    }
}
