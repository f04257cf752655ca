//! `--warm` with real frameworks: each program runs cold and warm, and must see the same.

mod faults;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use launch_fixtures::testbed::{Backend, Python};
use launch_fixtures::{program, run};
use serde_json::Value;

use crate::site::Site;

const RANKS: usize = 2;

/// The variables that differ between any two jobs or attempts. Only their presence is compared.
const OF_ONE_RUN: &[&str] = &[
    "JAX_COORDINATOR_ADDRESS",
    "LAUNCH_ATTEMPT",
    "LAUNCH_JOB_ID",
    "MASTER_PORT",
    "SLURM_JOBID",
    "SLURM_JOB_END_TIME",
    "SLURM_JOB_ID",
    "SLURM_JOB_NAME",
    "SLURM_JOB_START_TIME",
    "SLURM_SRUN_COMM_PORT",
    "SLURM_STEP_LAUNCHER_PORT",
    "SLURM_TASK_PID",
    "SSH_CLIENT",
    "SSH_CONNECTION",
    "TORCHELASTIC_RESTART_COUNT",
    "TORCHELASTIC_RUN_ID",
];

/// What the ranks of one attempt have reported.
struct Attempt {
    name: &'static str,
    ranks: Vec<Value>,
}

/// Runs `script` cold, warm for the first time, and warm again with a restart.
fn compare(backend: Backend, python: Python, options: &str, script: &str) {
    let site = Site::up(backend, 1);
    let attempts = |warm: &str, names: &[&'static str]| {
        fs::create_dir(site.path("seen")).unwrap();
        let options = format!("--hosts node0:{RANKS} --max-restarts 1 {options} {warm}");
        let mut command = site.launch(&options);
        command.arg("--python").arg(python.path());
        let outcome = run(command.arg(program(&format!("warm_frameworks/{script}")))).success();
        let reports = fs::read_dir(site.path("seen")).unwrap().count();
        assert_eq!(reports, names.len() * RANKS, "{outcome}");
        assert_eq!(outcome.stderr.matches("restarting").count(), names.len() - 1, "{outcome}");
        let read = |(number, &name)| {
            let text = |rank| fs::read(site.path(&format!("seen/{number}.{rank}"))).unwrap();
            let ranks = (0..RANKS).map(|rank| serde_json::from_slice(&text(rank)).unwrap());
            Attempt { name, ranks: ranks.collect() }
        };
        let attempts: Vec<_> = names.iter().enumerate().map(read).collect();
        fs::remove_dir_all(site.path("seen")).unwrap();
        site.assert_idle();
        attempts
    };
    let mut all = attempts("", &["the cold run"]);
    all.extend(attempts("--warm", &["the first warm run"]));
    site.write("fail", "");
    all.extend(attempts("--warm", &["the second warm run", "its restart"]));

    let (mut faults, mut drawn) = (Vec::new(), BTreeSet::new());
    for (index, Attempt { name, ranks }) in all.iter().enumerate() {
        for (rank, report) in ranks.iter().enumerate() {
            let mut found = differences(&all[0].ranks[rank]["seen"], &report["seen"]);
            if report["is_warm"] != (index > 0) {
                found.push(format!("is_warm is {}", report["is_warm"]));
            }
            for (framework, seen) in report["seen"]["ranks"].as_object().unwrap() {
                found.extend((*seen != rank).then(|| format!("{framework} sees rank {seen}")));
            }
            for (stream, value) in report["unseeded"].as_object().unwrap() {
                let is_new = drawn.insert(value.to_string());
                found.extend((!is_new).then(|| format!("{stream} repeats another rank's draw")));
            }
            faults.extend(found.iter().map(|fault| format!("{name}, rank {rank}: {fault}")));
        }
    }
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
    let losses = |rank: usize| all[0].ranks[rank]["seen"]["losses"].as_array().unwrap();
    assert!(losses(0).len() >= 5 && losses(0) != losses(1), "{:?}", losses(0));
}

fn differences(cold: &Value, warm: &Value) -> Vec<String> {
    let [cold, warm] = [cold, warm].map(|seen| leaves("", seen));
    let paths: BTreeSet<_> = cold.keys().chain(warm.keys()).collect();
    // As the manual says, a lazy import that is made early also sets its variables and warning
    // filters early. They must be those that the cold rank has by its end.
    let is_only_early = |path: &String| {
        let late = path.strip_prefix("/interpreter/early/").map(|rest| format!("/late/{rest}"));
        !cold.contains_key(path) && late.is_some_and(|late| cold.get(&late) == warm.get(path))
    };
    let describe = |path: &String| {
        let [cold, warm] = [&cold, &warm].map(|it| it.get(path).map_or("absent", String::as_str));
        (cold != warm).then(|| format!("{path} is {warm}, but cold it is {cold}"))
    };
    paths.into_iter().filter(|path| !is_only_early(path)).filter_map(describe).collect()
}

/// Each value that is not an object, by its path.
fn leaves(path: &str, value: &Value) -> BTreeMap<String, String> {
    let name = path.rsplit('/').next().unwrap();
    match value.as_object() {
        Some(fields) => {
            fields.iter().flat_map(|(name, it)| leaves(&format!("{path}/{name}"), it)).collect()
        }
        None if OF_ONE_RUN.contains(&name) => [(path.to_owned(), "set".to_owned())].into(),
        None => [(path.to_owned(), value.to_string())].into(),
    }
}

#[test]
#[ignore = "needs root and the test cluster"]
fn pytorch_with_binding() {
    compare(Backend::Ssh, Python::Torch, "--bind cores", "with_torch.py");
}

#[test]
#[ignore = "needs root and the test cluster"]
fn pytorchs_workers_by_fork_and_by_spawn_with_several_threads() {
    compare(Backend::Ssh, Python::Torch, "--env OMP_NUM_THREADS=2", "with_workers.py");
}

#[test]
#[ignore = "needs root and the test cluster"]
fn lightning_on_slurm() {
    compare(Backend::Slurm, Python::Torch, "", "with_lightning.py");
}

#[test]
#[ignore = "needs root and the test cluster"]
fn deepspeed_on_an_mpi_launcher() {
    compare(Backend::OpenMpi4, Python::Torch, "--no-mpi", "with_deepspeed.py");
}

#[test]
#[ignore = "needs root and the test cluster"]
fn transformers_with_accelerate() {
    compare(Backend::Pdsh, Python::Transformers, "", "with_transformers.py");
}

#[test]
#[ignore = "needs root and the test cluster"]
fn jax() {
    compare(Backend::Ssh, Python::Jax, "--framework jax", "with_jax.py");
}
