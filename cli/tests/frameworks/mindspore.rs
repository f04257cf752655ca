use launch_fixtures::run;
use launch_fixtures::testbed::{Backend, Cluster, Python};

use crate::{
    LONG_GRACE, WORKER_THEN_SCHEDULER_FAIL, after_a_kill, all_reduces, assert_names, launch,
    on_two_nodes,
};

/// Prints a process's place. Workers wait for the scheduler, as real ones do.
const DESCRIBE: &str = r#"
    echo "$LAUNCH_ATTEMPT $MS_ROLE rank=$RANK id=$MS_NODE_ID,$RANK_ID,$DEVICE_ID of $MS_WORKER_NUM"
    [ "$MS_SCHED_PORT" = "$MASTER_PORT" ] || exit 9
    if [ "$MS_ROLE" = MS_SCHED ]; then touch "up$LAUNCH_ATTEMPT"; exec sleep 600; fi
    until [ -e "up$LAUNCH_ATTEMPT" ]; do sleep 0.02; done
"#;

#[test]
fn the_scheduler_runs_beside_the_ranks_and_is_stopped_after_them() {
    let home = tempfile::tempdir().unwrap();
    let flags = format!("--framework=mindspore --nproc-per-node=2 --prefix= {LONG_GRACE} sh -c");
    let outcome = run(launch(home.path(), &flags).arg(DESCRIBE)).success();
    let expected = [
        "0 MS_SCHED rank= id=,0, of 2",
        "0 MS_WORKER rank=0 id=0,0,0 of 2",
        "0 MS_WORKER rank=1 id=1,1,1 of 2",
    ];
    assert_eq!(outcome.sorted_lines(), expected);
}

#[test]
fn a_restart_starts_the_scheduler_again() {
    let home = tempfile::tempdir().unwrap();
    let mut command = launch(home.path(), "--framework=mindspore --max-restarts=1 --prefix= sh -c");
    let outcome = run(command.arg(format!("{DESCRIBE} [ $LAUNCH_ATTEMPT = 1 ]"))).success();
    let expected = [
        "0 MS_SCHED rank= id=,0, of 1",
        "0 MS_WORKER rank=0 id=0,0,0 of 1",
        "1 MS_SCHED rank= id=,0, of 1",
        "1 MS_WORKER rank=0 id=0,0,0 of 1",
    ];
    assert_eq!(outcome.sorted_lines(), expected);
}

#[test]
fn a_failed_scheduler_ends_the_job_and_is_named() {
    let home = tempfile::tempdir().unwrap();
    let mut command = launch(home.path(), "--framework=mindspore sh -c");
    let outcome = run(command.arg("[ $MS_ROLE = MS_SCHED ] && exit 5; exec sleep 600")).exits(5);
    assert_names(&outcome, &["scheduler", "5"]);
}

#[test]
fn a_workers_own_error_is_blamed_and_not_the_schedulers_time_out() {
    let home = tempfile::tempdir().unwrap();
    let mut command = launch(home.path(), "--framework=mindspore --nproc-per-node=2 sh -c");
    let outcome = run(command.arg(WORKER_THEN_SCHEDULER_FAIL)).exits(3);
    assert_names(&outcome, &["error:", "rank 1", "code 3"]);
}

#[test]
fn the_scheduler_gets_an_address_for_a_name() {
    let home = tempfile::tempdir().unwrap();
    let flags = "--framework=mindspore --master-addr=localhost --env=MS_TOPO_TIMEOUT=7 sh -c";
    let check = r#"[ "$MS_SCHED_HOST $MS_TOPO_TIMEOUT $MS_CLUSTER_TIMEOUT" = "127.0.0.1 7 600" ]"#;
    run(launch(home.path(), flags).arg(check)).success();
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_job_that_shrinks_gets_a_scheduler_for_its_new_size() {
    let cluster = Cluster::up(2);
    let mut command = on_two_nodes(&cluster, Backend::Ssh, "mindspore");
    command.args(["--num-nodes=1:2", "--max-restarts=1", "--host-timeout=5s", "--grace=1s"]);
    command.args(["sh", "-c"]);
    command.arg(format!("{DESCRIBE} [ $LAUNCH_ATTEMPT = 1 ] || exec sleep 600"));
    let mut job = launch_fixtures::Running::start(&mut command);
    job.wait_for_count(" of 2\n", 3);
    cluster.crash("node0");
    let outcome = job.finish().success();
    let second = ["1 MS_SCHED rank= id=,0, of 1", "1 MS_WORKER rank=0 id=0,0,0 of 1"];
    assert_eq!(outcome.sorted_lines()[3..], second);
}

#[test]
#[ignore = "needs root, the test cluster and MindSpore"]
fn all_reduces_over_ssh() {
    all_reduces(Backend::Ssh, "mindspore", Python::MindSpore);
}

#[test]
#[ignore = "needs root, the test cluster and MindSpore"]
fn all_reduces_under_slurm() {
    all_reduces(Backend::Slurm, "mindspore", Python::MindSpore);
}

#[test]
#[ignore = "needs root, the test cluster and MindSpore"]
fn a_killed_worker_ends_the_job_and_is_named() {
    assert_names(&after_a_kill("mindspore", Python::MindSpore), &["rank 1", "node1"]);
}
