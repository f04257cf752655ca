//! The command lines, and the conformance suite on the real launcher.

use insta::assert_snapshot;
use launch_fixtures::conformance;
use launch_fixtures::snapshot::{job_with, options};
use launch_fixtures::testbed::Backend;
use launch_runner_mpich::*;

#[test]
fn common_jobs() {
    assert_snapshot!(launch_fixtures::snapshot::common_jobs(&Mpich));
}

#[test]
fn the_users_options_win() {
    assert_snapshot!(options(&Mpich, &job_with(&["-launcher", "slurm", "-bind-to", "core", "-genvall"])), @r#"
    mpiexec -f <hosts> -n 4 -wdir / -launcher slurm -bind-to core -genvall /bin/sh -c
    <hosts>: "node0:2\nnode1:2\n"
    "#);
}

#[test]
fn what_slurm_sets_for_hydra_does_not_reach_ssh() {
    assert_snapshot!(options(&Mpich, &job_with(&[]).env("HYDRA_LAUNCHER_EXTRA_ARGS", "--external-launcher")), @r#"
    env HYDRA_LAUNCHER_EXTRA_ARGS=-oBatchMode=yes SSH_ASKPASS_REQUIRE=never mpiexec -f <hosts> -n 4 -launcher ssh -bind-to none -genvnone -wdir / /bin/sh -c
    <hosts>: "node0:2\nnode1:2\n"
    "#);
}

#[test]
fn a_sites_remote_shell_gets_no_options_of_ssh() {
    let job = job_with(&[]).env("HYDRA_LAUNCHER", "rsh");
    assert!(options(&Mpich, &job).contains("-launcher ssh"));
    assert_snapshot!(options(&Mpich, &job.env("HYDRA_LAUNCHER_EXEC", "pbs_tmrsh")), @r#"
    env HYDRA_LAUNCHER=rsh HYDRA_LAUNCHER_EXEC=pbs_tmrsh mpiexec -f <hosts> -n 4 -bind-to none -genvnone -wdir / /bin/sh -c
    <hosts>: "node0:2\nnode1:2\n"
    "#);
}

#[test]
fn what_agrees_with_the_placement_is_dropped() {
    let agreeing = job_with(&["-np", "4", "-ppn", "2", "-prepend-rank"]);
    assert_eq!(options(&Mpich, &agreeing), options(&Mpich, &job_with(&["-prepend-rank"])));
    assert!(options(&Mpich, &job_with(&["-rr"])).starts_with("refused"));
}

#[test]
fn what_would_move_ranks_or_hide_their_output_is_refused() {
    assert_snapshot!(options(&Mpich, &job_with(&["-ppn", "4"])), @r"
    refused: the launcher argument -ppn would change where the ranks run
    hint: place them with --hosts, --num-nodes and --nproc-per-node
    ");
    let mut job = job_with(&["-outfile-pattern", "out"]);
    assert!(Mpich.validate_args(&job).is_ok());
    job.read_stdout = true;
    assert_snapshot!(options(&Mpich, &job), @r"
    refused: the launcher argument -outfile-pattern would divert the job's output
    hint: use --log-dir or --prefix instead, or run with --direct
    ");
}

#[test]
#[ignore = "needs root and the test cluster"]
fn conforms() {
    conformance::supervised_on_backend(&Mpich, Backend::Mpich);
}
