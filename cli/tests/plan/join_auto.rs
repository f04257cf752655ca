//! `--join auto` on platforms' variables, and the warning where it is left out.

use std::net::TcpListener;

use launch_fixtures::Running;

use crate::Workdir;

const SKYPILOT: &str = "SKYPILOT_NUM_NODES=2 SKYPILOT_NODE_IPS='127.0.0.1\n127.0.0.2'";
const FLUX: &str = "FLUX_JOB_NNODES=2 FLUX_JOB_SIZE=2";
const FLUX_STAND_IN: &str =
    "#!/bin/sh\n[ \"$*\" = 'hostlist -e local' ] && echo 127.0.0.1 127.0.0.2\n";

/// The host and port at which a dry run of `options` would join.
#[track_caller]
fn head(workdir: &Workdir, options: &str) -> (String, u16) {
    let plan = workdir.launch(&format!("--dry-run {options} true")).success().stdout;
    let head = plan.lines().find_map(|line| line.strip_prefix("joins: ")).expect("a joined job");
    let (host, port) = head.split_once(" port ").unwrap();
    (host.into(), port.parse().unwrap())
}

#[test]
fn instances_form_one_job_at_the_platforms_places() {
    for (variables, place, id) in [
        (SKYPILOT, "SKYPILOT_NODE_RANK", "SKYPILOT_TASK_ID"),
        ("DSTACK_NODES_NUM=2 DSTACK_MASTER_NODE_IP=127.0.0.1", "DSTACK_NODE_RANK", "DSTACK_RUN_ID"),
        (FLUX, "FLUX_TASK_RANK", "FLUX_JOB_ID"),
    ] {
        let host = |job: u32, index: usize| {
            let workdir = Workdir::new().with(&format!("{variables} {place}={index} {id}={job}"));
            workdir.write("bin/flux", FLUX_STAND_IN);
            workdir
        };
        let has_free_port =
            |job: &u32| TcpListener::bind(head(&host(*job, 0), "--join auto")).is_ok();
        let job = (std::process::id()..).find(has_free_port).unwrap();
        let hosts = [0, 1].map(|index| host(job, index));
        let line = "--join auto --prefix '' sh -c 'echo $RANK of $WORLD_SIZE'";
        let instances = hosts.each_ref().map(|host| Running::start(&mut host.command(line)));
        let outcomes = instances.map(|instance| instance.finish().success());
        let printed = outcomes.map(|outcome| outcome.stdout + &outcome.stderr);
        assert_eq!(printed, ["0 of 2\n", "1 of 2\n"]);
    }
}

#[test]
fn it_is_a_setting_that_named_hosts_replace() {
    let group = "LWS_LEADER_ADDRESS=llm-0.llm.ml LWS_GROUP_SIZE=3 LWS_WORKER_INDEX=2";
    let expected = ("llm-0.llm.ml".to_owned(), 29400);
    assert_eq!(head(&Workdir::new().with(group).with("LAUNCH_JOIN=auto"), ""), expected);
    let workdir = Workdir::new();
    workdir.write("launch.toml", "join = 'auto'\n");
    workdir.refuses("true", "--join auto found no platform");
    workdir.launch("--hosts localhost true").success();
    assert_eq!(head(&workdir.with(group), ""), expected);
}

#[test]
fn sagemakers_interface_reaches_the_ranks() {
    let variables = r#"SM_HOSTS='["algo-1", "algo-2"]' SM_CURRENT_HOST=algo-2"#;
    let workdir = Workdir::new().with(variables).with("SM_NETWORK_INTERFACE_NAME=eth7");
    let plan = workdir.plan("--join auto true");
    assert_eq!(plan.values("RANK"), "1");
    assert_ne!(plan.values("NCCL_SOCKET_IFNAME"), "-");
    assert_eq!(workdir.plan("true").values("NCCL_SOCKET_IFNAME"), "-");
}

#[test]
fn options_that_contradict_it_are_refused_whatever_the_size() {
    for size in [1, 2] {
        let workdir = Workdir::new()
            .with(&format!("DSTACK_NODES_NUM={size} DSTACK_NODE_RANK=0 DSTACK_MASTER_NODE_IP=a"));
        workdir.refuses("--join auto --launcher ssh true", "cannot be used in a joined job");
        workdir.refuses("--join auto --direct true", "cannot be used with --direct");
        workdir.refuses("--join auto --node-rank 0 true", "--node-rank cannot be used");
        workdir.refuses("--join automatic true", "expected auto, HOST:PORT");
    }
}

#[test]
fn no_task_of_an_srun_starts_another_backend() {
    let step = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0 \
        SLURM_STEP_NODELIST=a,b SLURM_STEP_TASKS_PER_NODE=1,1";
    for (node, complaint) in [(0, "in a joined job"), (1, "each would start the whole job")] {
        let workdir = Workdir::new().with(step).with(&format!("SLURM_NODEID={node}"));
        workdir.refuses("--join auto --launcher ssh true", complaint);
        assert_eq!(head(&workdir, "--join auto --launcher slurm"), head(&workdir, ""));
    }
}

#[test]
fn a_rank_that_reads_the_same_setting_runs_alone() {
    let group = "LWS_LEADER_ADDRESS=llm-0.llm.ml LWS_GROUP_SIZE=3 LWS_WORKER_INDEX=0";
    let workdir = Workdir::new().with(group);
    workdir.write("launch.toml", "join = 'auto'\n");
    let nested = format!("--hosts localhost {} printenv WORLD_SIZE", crate::LAUNCH);
    let outcome = workdir.launch(&format!("--nproc-per-node 1 {nested}")).success();
    assert_eq!(outcome.says("--join auto is ignored in a rank").stdout, "1\n");
}

#[test]
fn a_job_of_one_host_runs_as_before_and_the_first_host_warns() {
    let stderr = |index: u32, options: &str| {
        let workdir = Workdir::new().with(SKYPILOT).with(&format!("SKYPILOT_NODE_RANK={index}"));
        let outcome = workdir.launch(&format!("{options} printenv WORLD_SIZE")).success();
        assert_eq!(outcome.stdout, "1\n");
        outcome.stderr
    };
    assert_eq!(stderr(0, "").matches("this SkyPilot task has 2 hosts").count(), 1);
    assert_eq!([stderr(1, ""), stderr(0, "--quiet")], ["", ""]);
}
