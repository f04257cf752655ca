mod auto;

use launch_runner_core::Host;
use launch_runner_core::supervision::Join;

use super::*;
use crate::Slots;

/// Task 1 of the second of three nodes, which have 2, 2 and 1 tasks.
const TASK: &str = "SLURM_JOB_ID=71 SLURM_STEP_ID=3 SLURM_STEP_NUM_TASKS=5 SLURM_NODEID=1 \
    SLURM_LOCALID=1 SLURM_STEP_NODELIST=gpu[08-10] SLURM_STEP_TASKS_PER_NODE=2(x2),1";
const POD: &str = "MASTER_ADDR=bert-master-0 MASTER_PORT=23456 RANK=2 WORLD_SIZE=3";

/// A caller with these variables. `HOSTNAME` is also its host name.
fn caller(variables: &[&str]) -> Caller {
    let pairs = variables.iter().flat_map(|list| list.split(' '));
    let mut caller = pairs
        .filter_map(|pair| pair.split_once('='))
        .fold(Caller::new("here", "/"), |caller, (name, value)| caller.with(name, value));
    caller.hostname = caller.var("HOSTNAME").unwrap_or("here").to_owned();
    caller
}

fn detected(mut request: Request, variables: &[&str]) -> Result<Request, Error> {
    detect(&mut request, &caller(variables)).map(|()| request)
}

fn join(variables: &[&str]) -> Option<Join> {
    detected(Request::default(), variables).unwrap().supervision.join
}

#[test]
fn tasks_are_counted_node_by_node_and_meet_on_the_first() {
    let request = detected(Request::default(), &[TASK, "LAUNCH_TOKEN=s"]).unwrap();
    let join = request.supervision.join.unwrap();
    assert_eq!((&*join.host, join.node_rank, join.lead), ("gpu08", Some(3), Some(false)));
    assert_eq!(join.token, Some("s".into()));
    assert_eq!(request.supervision.nodes, Some(5..=5));
    assert_eq!((request.slots, request.tasks_per_node), (Some(Slots::Exactly(2)), vec![2, 2, 1]));
}

#[test]
fn neighbouring_steps_and_jobs_cannot_mix() {
    let own = join(&[TASK]).unwrap();
    for other in ["SLURM_STEP_ID=4", "SLURM_JOB_ID=72"] {
        let other = join(&[TASK, other]).unwrap();
        assert!(own.port != other.port && own.name != other.name);
    }
}

#[test]
fn shells_scripts_and_ranks_are_not_peers() {
    for variables in [
        &[TASK, "SLURM_STEP_NUM_TASKS=1"][..],
        &[TASK, "SLURM_STEP_ID=4294967290"],
        &[TASK, "SLURM_PTY_PORT=40000"],
        &["SLURM_JOB_ID=71 SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_NODEID=0 SLURM_LOCALID=0"],
        &[TASK, "LAUNCH_JOB_ID=1"],
        &[POD, "LAUNCH_JOB_ID=1"],
        &[POD, "LOCAL_RANK=0"],
        &[POD, "MASTER_ADDR=127.0.0.1"],
        &[POD, "RANK=0 WORLD_SIZE=1"],
    ] {
        assert_eq!(join(variables), None, "{variables:?}");
    }
}

#[test]
fn a_task_never_starts_a_second_copy_of_the_job() {
    let named = Request { hosts: vec![Host::named("gpu08")], ..Request::default() };
    let error = detected(named, &[TASK]).unwrap_err();
    assert!(error.message.contains("each would start the whole job"), "{error}");

    let slurm = Request { launcher: Some("slurm".into()), ..Request::default() };
    let request = detected(slurm, &[TASK]).unwrap();
    assert!(request.supervision.join.is_some() && request.launcher.as_deref() == Some("local"));
}

#[test]
fn broken_variables_are_named() {
    for (variables, name) in [
        ([TASK, "SLURM_STEP_TASKS_PER_NODE=2,2"], "SLURM_STEP_TASKS_PER_NODE"),
        ([TASK, "SLURM_STEP_TASKS_PER_NODE=4294967295(x3)"], "SLURM_STEP_TASKS_PER_NODE"),
        ([TASK, "SLURM_NODEID=3"], "SLURM_NODEID"),
        ([TASK, "SLURM_LOCALID=2"], "SLURM_LOCALID"),
        ([POD, "RANK=3"], "RANK"),
        (["KUBERNETES_SERVICE_HOST=api", "PET_NNODES=2"], "PET_NNODES"),
        ([POD, "MASTER_PORT=70000"], "MASTER_PORT"),
    ] {
        let error = detected(Request::default(), &variables).unwrap_err();
        assert!(error.message.starts_with(name), "{error}");
    }
}

#[test]
fn newer_operators_count_processes_in_world_size() {
    let newer = "WORLD_SIZE=24 PET_NNODES=3 PET_NODE_RANK=2 PET_NPROC_PER_NODE=8";
    let request = detected(Request::default(), &[POD, newer]).unwrap();
    assert_eq!((request.supervision.nodes, request.slots), (Some(3..=3), Some(Slots::Exactly(8))));
    let auto = detected(Request::default(), &[POD, newer, "PET_NPROC_PER_NODE=auto"]).unwrap();
    assert_eq!(auto.slots, None);
}

#[test]
fn an_elastic_job_meets_at_its_endpoint() {
    let elastic = "PET_RDZV_BACKEND=c10d PET_RDZV_ENDPOINT=bert-worker-0:23456 PET_NNODES=2:4 \
        PET_MAX_RESTARTS=9";
    let supervision = detected(Request::default(), &[elastic]).unwrap().supervision;
    let join = supervision.join.unwrap();
    assert_eq!((&*join.host, join.port, join.node_rank), ("bert-worker-0", 23456, None));
    assert_eq!((supervision.nodes, supervision.max_restarts), (Some(2..=4), 9));
}
