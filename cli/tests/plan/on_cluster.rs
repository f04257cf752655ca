//! The same environment on every real backend, and Slurm's variables against `srun`'s own.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use launch_fixtures::testbed::{Backend, Cluster, Python};
use launch_fixtures::{program, run};

use crate::LAUNCH;

type Variables = BTreeMap<String, String>;

/// Runs `launcher` on a program that saves its environment, and gives each rank's, in order.
fn environments(cluster: &Cluster, launcher: &mut Command) -> Vec<Variables> {
    let folder = tempfile::tempdir_in(cluster.shared()).unwrap();
    let save = r#"cat /proc/$$/environ > "$0/${RANK:-$SLURM_PROCID}""#;
    run(launcher.args(["sh", "-c", save]).arg(folder.path())).success();
    let saved =
        (0..).map_while(|rank| fs::read_to_string(folder.path().join(format!("{rank}"))).ok());
    let variables = |text: String| {
        let pairs = text.split('\0').filter_map(|pair| pair.split_once('='));
        pairs.map(|(name, value)| (name.into(), value.into())).collect()
    };
    saved.map(variables).collect()
}

#[test]
#[ignore = "needs root and the test cluster"]
fn every_backend_gives_the_same_environment() {
    let cluster = Cluster::up(2).with_slurm();
    let vars = "LD_LIBRARY_PATH=/opt/net/lib:$LD_LIBRARY_PATH\nP='a$b'\n";
    fs::write(cluster.shared().join("vars"), vars).unwrap();
    for backend in Backend::ALL {
        let mut command = cluster.login(backend);
        command.envs([
            ("LD_LIBRARY_PATH", "/mine"),
            ("LINES_OF_TEXT", "one\ntwo"),
            ("AWS_KEY", "secret"),
            ("CUDA_VISIBLE_DEVICES", "5"),
            ("DISPLAY", ":0"),
            ("OMPI_COMM_WORLD_NODE_RANK", "stale"),
            ("PMI_SIZE", "stale"),
            ("SLURM_GTIDS", "stale"),
            ("LOCAL_RANK", "stale"),
        ]);
        command.args([LAUNCH, "--launcher", backend.launcher(), "--hosts=node1:1,node0:1"]);
        let ranks = environments(&cluster, command.args(["--env-file=vars", "--no-forward=AWS_*"]));
        assert_eq!(ranks.len(), 2, "{backend:?}");
        for rank in ranks {
            assert_eq!(rank["LD_LIBRARY_PATH"], "/opt/net/lib:/mine", "{backend:?}");
            assert_eq!(rank["P"], "a$b", "{backend:?}");
            assert_eq!(rank["LINES_OF_TEXT"], "one\ntwo", "{backend:?}");
            assert_eq!(rank["MASTER_ADDR"], cluster.address("node1").to_string(), "{backend:?}");
            for name in ["AWS_KEY", "CUDA_VISIBLE_DEVICES", "DISPLAY"] {
                assert_eq!(rank.get(name), None, "{backend:?} {name}");
            }
            assert!(!rank.values().any(|value| value == "stale"), "{backend:?} {rank:?}");
        }
    }
}

#[test]
#[ignore = "needs root and the test cluster"]
fn with_no_hosts_every_backend_but_slurm_runs_here() {
    let cluster = Cluster::up(1);
    for backend in Backend::ALL.into_iter().filter(|backend| *backend != Backend::Slurm) {
        let mut command = cluster.login(backend);
        command.args([LAUNCH, "--launcher", backend.launcher(), "--nproc-per-node=2", "--prefix="]);
        assert_eq!(run(command.arg("hostname")).success().stdout, "login\nlogin\n", "{backend:?}");
    }
}

#[test]
#[ignore = "needs root and the test cluster"]
fn slurms_task_variables_are_those_of_srun() {
    let cluster = Cluster::up(2).with_slurm();
    let in_allocation = |starter: &[&str]| {
        let mut command = cluster.on("login");
        command.args([
            "salloc",
            "--quiet",
            "--nodes=2",
            "--ntasks-per-node=2",
            "--cpus-per-task=3",
        ]);
        environments(&cluster, command.args(starter))
    };
    let ours = in_allocation(&[LAUNCH]);
    let sruns = in_allocation(&["srun", "--cpus-per-task=3"]);
    assert_eq!((ours.len(), sruns.len()), (4, 4));
    let manual =
        include_str!("../../../docs/reference/ranks.md").split("had started it:").nth(1).unwrap();
    let listed = manual.split('.').next().unwrap().split('`').skip(1).step_by(2);
    for name in listed.chain(["SLURM_CPUS_ON_NODE", "SLURMD_NODENAME"]) {
        let values =
            |ranks: &[Variables]| Vec::from_iter(ranks.iter().map(|rank| rank[name].clone()));
        assert_eq!(values(&ours), values(&sruns), "{name}");
    }
}

#[test]
#[ignore = "needs root and the test cluster"]
fn slurm_runs_only_the_included_slots() {
    let cluster = Cluster::up(2).with_slurm();
    let mut command = cluster.on("login");
    command.args(["salloc", "--quiet", "--nodes=2", "--ntasks-per-node=4"]);
    let ranks = environments(&cluster, command.args([LAUNCH, "--include", "node1:0,2"]));
    let seen = ["SLURMD_NODENAME", "LOCAL_RANK", "CUDA_VISIBLE_DEVICES", "SLURM_NTASKS"];
    let seen: Vec<_> = ranks.iter().map(|rank| seen.map(|name| &*rank[name])).collect();
    assert_eq!(seen, [["node1", "0", "0,2", "2"], ["node1", "1", "0,2", "2"]]);
}

#[test]
#[ignore = "needs root and the test cluster"]
fn an_active_virtual_environment_holds_on_one_host_and_on_two() {
    let cluster = Cluster::up(2);
    let venv = cluster.shared().join("my venv");
    run(cluster.on("login").args(["python3", "-m", "venv", "--without-pip"]).arg(&venv)).success();
    let script = "import os, sys\nprint(sys.executable, sys.path, os.environ['PATH'])\n";
    fs::write(cluster.shared().join("where.py"), script).unwrap();
    let activated = |words: &[&str]| {
        let mut command = cluster.on("login");
        command.env("PATH", cluster.path_with([venv.join("bin")])).env("PYTHONPATH", "/extra");
        run(command.args(words).arg("where.py")).success().stdout
    };
    let alone = activated(&["python"]);
    assert!(alone.starts_with(venv.to_str().unwrap()), "{alone}");
    assert_eq!(activated(&[LAUNCH]), alone);
    assert_eq!(activated(&[LAUNCH, "--prefix=", "--hosts=node0,node1"]), alone.repeat(2));
}

#[test]
#[ignore = "needs root and the test cluster"]
fn torch_initialises_though_the_agent_store_was_inherited() {
    let cluster = Cluster::up(1);
    let mut command = cluster.on("login");
    command.env("TORCHELASTIC_USE_AGENT_STORE", "True");
    command.args([LAUNCH, "--hosts=node0:2", "--prefix=", "--python"]).arg(Python::Torch.path());
    let outcome = run(command.arg(program("clients/torch_allreduce.py"))).success();
    assert_eq!(outcome.sorted_lines(), ["OK rank=0 size=2 sum=3", "OK rank=1 size=2 sum=3"]);
}
