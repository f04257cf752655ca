//! `launch deepspeed`.

use std::fs;

use launch_fixtures::run;
use launch_fixtures::testbed::{Backend, Cluster};

use crate::{Workdir, assert_all_reduced, install, on};

const HOSTFILE: (&str, &str) = ("hosts", "a slots=1\nb slots=2\n");

#[test]
fn every_launcher_plans_the_same_local_ranks() {
    let workdir = Workdir::with(&[HOSTFILE]);
    for launcher in ["pdsh", "openmpi", "MPICH", "impi", "mvapich", "slurm", "ssh"] {
        let line =
            format!("launch deepspeed --dry-run --json -H hosts --launcher {launcher} t.py x");
        let ranks = workdir.ranks(&line);
        assert_eq!(ranks.len(), 3);
        for (rank, local_rank) in ranks.iter().zip(["0", "0", "1"]) {
            let flag = format!("--local_rank={local_rank}");
            assert_eq!(rank["argv"].as_array().unwrap()[1..], ["-u", "t.py", &flag, "x"]);
            assert_eq!(rank["env"]["LOCAL_RANK"], local_rank);
            assert_eq!(rank["env"]["MASTER_PORT"], "29500");
        }
    }
}

#[test]
fn the_flags_of_gpt_neoxs_fork_go_to_srun() {
    let workdir = Workdir::with(&[HOSTFILE]);
    let line = "launch deepspeed --dry-run --json -H hosts --comment 'a b' --account y";
    let plan = workdir.run(&format!("{line} --launcher slurm t.py")).success().stdout;
    assert!(plan.contains(r#""--comment=a b","--account=y""#), "{plan}");
    workdir.run(&format!("{line} t.py")).success().says("--account has no effect");
}

#[test]
fn what_the_original_ignores_in_a_hostfile_is_a_warning() {
    let workdir = Workdir::with(&[("hosts", "a slots=2 (rack 4)\nb slots=0\nc\tslots=1;\n")]);
    let line = "launch deepspeed --dry-run --json -H hosts t.py";
    let hosts: Vec<_> = workdir.ranks(line).iter().map(|rank| rank["host"].clone()).collect();
    assert_eq!(hosts, ["a", "a", "c"]);
    workdir.run(line).says("hosts:1").says("deepspeed ignores this");
}

#[test]
fn a_mask_keeps_its_order_and_its_uuids() {
    let line = "CUDA_VISIBLE_DEVICES=3,GPU-1a2b launch deepspeed --num_nodes 1 --master_port 0 \
        --no_python --no_local_rank sh -c 'echo $LOCAL_RANK $CUDA_VISIBLE_DEVICES'";
    let outcome = Workdir::with(&[]).run(line).success();
    assert_eq!(outcome.sorted_lines(), ["0 3,GPU-1a2b", "1 3,GPU-1a2b"]);
}

#[test]
fn env_files_apply_on_one_host_however_they_were_saved() {
    let workdir = Workdir::with(&[
        ("home/.deepspeed_env", "A=home\nB=home\n"),
        (".deepspeed_env", "\u{feff}# tuning\r\n\r\nB = here\r\nC=$A/lib\r\n"),
    ]);
    let line = "launch deepspeed --num_gpus 1 --master_port 0 --no_python --no_local_rank \
        printenv A B C";
    assert_eq!(workdir.run(line).success().stdout, "home\nhere\nhome/lib\n");
}

#[test]
fn an_elastic_job_restarts_and_passes_no_argument() {
    let script = "[ $TORCHELASTIC_RESTART_COUNT = 2 ] && echo $TORCHELASTIC_RUN_ID $#";
    let line = "ELASTIC_RUN_ID=7 launch deepspeed --num_gpus 1 --master_port 0 --elastic_training \
        --venv_script activate --no_python rank";
    let activate = "chmod +x rank; PATH=$PWD:$PATH";
    let workdir =
        Workdir::with(&[("rank", &format!("#!/bin/sh\n{script}")), ("activate", activate)]);
    assert_eq!(workdir.run(line).success().stdout, "7 0\n");
}

#[test]
fn the_saved_pid_is_the_one_to_signal() {
    let line = "exec launch deepspeed --num_gpus 1 --master_port 0 --save_pid --no_python \
        --no_local_rank sh -c \"cat /tmp/$$.deepspeed; rm /tmp/$$.deepspeed; echo; echo $$\"";
    let outcome = Workdir::with(&[]).run(line).success();
    assert!(matches!(outcome.sorted_lines()[..], [saved, own] if saved == own), "{outcome}");
}

#[test]
fn mistakes_and_what_we_lack_are_refused_by_name() {
    Workdir::with(&[HOSTFILE, ("bad.env", "A=1\nB\n"), ("bad", "a slots=1\nb slot=2\n")]).refuses(
        &[
            ("launch deepspeed --autotuning run t.py", "--autotuning"),
            ("launch deepspeed -H bad t.py", "bad:2"),
            ("launch deepspeed -H hsots t.py", "hsots"),
            ("launch deepspeed -H hosts --num_nodes 3 t.py", "--num_nodes is 3"),
            ("launch deepspeed --num_nodes 2 t.py", "--hostfile"),
            ("launch deepspeed -H hosts -i a -e b t.py", "--include and --exclude"),
            ("launch deepspeed -H hosts -i a --num_gpus 1 t.py", "with a filter"),
            ("launch deepspeed -H hosts -i b:2 t.py", "--include"),
            ("launch deepspeed -H hosts --launcher rsh t.py", "one of pdsh"),
            ("launch deepspeed -H hosts --no_ssh t.py", "--node_rank below 2"),
            ("launch deepspeed -H hosts --save_pid t.py", "--save_pid"),
            ("launch deepspeed --module --no_python t", "--module and --no_python"),
            ("launch deepspeed --bind_cores_to_rank --bind_core_list 3,1 t.py", "ascending"),
            ("KMP_AFFINITY=x launch deepspeed --bind_cores_to_rank t.py", "KMP_AFFINITY"),
            ("DS_ENV_FILE=bad.env launch deepspeed t.py", "bad.env:2"),
            ("launch deepspeed --num_gpus 2", "no script"),
        ],
    );
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_script_reads_its_local_rank_under_mpich_as_under_pdsh() {
    let cluster = Cluster::up(2);
    let script = "import argparse, os\nflags = argparse.ArgumentParser()\n\
        flags.add_argument('--local_rank', type=int, required=True)\n\
        print('read', os.environ['RANK'], flags.parse_args().local_rank)\n";
    fs::write(cluster.shared().join("read.py"), script).unwrap();
    for backend in [Backend::Mpich, Backend::Pdsh] {
        let line =
            format!("launch deepspeed -H hostfile --launcher {} read.py", backend.launcher());
        let outcome = run(&mut on(&cluster, "login", backend, &line)).success();
        let lines = outcome.sorted_lines();
        let read: Vec<_> = lines.iter().filter_map(|line| line.split("read ").nth(1)).collect();
        assert_eq!(read, ["0 0", "1 1", "2 0", "3 1"], "{outcome}");
    }
}

fn trains(backend: Backend) {
    let cluster = Cluster::up_for(backend, 2);
    install(&cluster, "clients/deepspeed_train.py");
    fs::write(cluster.shared().join("hostfile"), "node0 slots=1\nnode1 slots=1\n").unwrap();
    let line = match backend.launcher() {
        "pdsh" => crate::in_the_guide("deepspeed").to_owned(),
        other => crate::in_the_guide("deepspeed").replace("-H", &format!("--launcher {other} -H")),
    };
    assert_all_reduced(&[run(&mut on(&cluster, "login", backend, &line))], 2);
    cluster.assert_idle();
}

macro_rules! trains {
    ($($name:ident: $backend:ident,)*) => {$(
        #[test]
        #[ignore = "needs root and the test cluster"]
        fn $name() {
            trains(Backend::$backend);
        }
    )*};
}

trains! {
    trains_over_ssh: Ssh,
    trains_over_pdsh: Pdsh,
    trains_over_openmpi: OpenMpi4,
    trains_over_mpich: Mpich,
    trains_over_impi: IntelMpi,
    trains_over_mvapich: Mvapich,
    trains_over_slurm: Slurm,
}
