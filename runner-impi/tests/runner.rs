//! The command lines, and the conformance suite on the real launcher.

use insta::assert_snapshot;
use launch_fixtures::conformance;
use launch_fixtures::snapshot::{job_with, options};
use launch_fixtures::testbed::Backend;
use launch_runner_impi::*;

#[test]
fn common_jobs() {
    assert_snapshot!(launch_fixtures::snapshot::common_jobs(&IntelMpi));
}

#[test]
fn the_users_pinning_wins() {
    assert_snapshot!(options(&IntelMpi, &job_with(&["-genv", "I_MPI_PIN=1"])), @r#"
    env I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS=-oBatchMode=yes SSH_ASKPASS_REQUIRE=never mpiexec -machinefile <hosts> -n 4 -bootstrap ssh -genvnone -wdir / -genv I_MPI_PIN=1 /bin/sh -c
    <hosts>: "node0:2\nnode1:2\n"
    "#);
    assert_snapshot!(options(&IntelMpi, &job_with(&[]).env("I_MPI_PIN", "1")), @r#"
    env I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS=-oBatchMode=yes I_MPI_PIN=1 SSH_ASKPASS_REQUIRE=never mpiexec -machinefile <hosts> -n 4 -bootstrap ssh -genvnone -wdir / /bin/sh -c
    <hosts>: "node0:2\nnode1:2\n"
    "#);
}

#[test]
fn what_would_move_ranks_is_refused() {
    assert_snapshot!(options(&IntelMpi, &job_with(&["-perhost", "4"])), @r"
    refused: the launcher argument -perhost would change where the ranks run
    hint: place them with --hosts, --num-nodes and --nproc-per-node
    ");
}

#[test]
#[ignore = "needs root and the test cluster"]
fn conforms() {
    conformance::supervised_on_backend(&IntelMpi, Backend::IntelMpi);
}
