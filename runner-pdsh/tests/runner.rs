//! The command lines, and the conformance suite on the real launcher.

use insta::assert_snapshot;
use launch_fixtures::conformance;
use launch_fixtures::snapshot::{job, job_with, options};
use launch_fixtures::testbed::Backend;
use launch_runner_pdsh::*;

#[test]
fn common_jobs() {
    assert_snapshot!(launch_fixtures::snapshot::common_jobs(&Pdsh));
}

#[test]
fn the_users_options_win() {
    assert_snapshot!(options(&Pdsh, &job_with(&["-f", "64", "-l", "me"]).env("PDSH_SSH_ARGS_APPEND", "-i key -oBatchMode=no")), @r#"
    env PDSH_SSH_ARGS_APPEND="-i key -oBatchMode=no" SSH_ASKPASS_REQUIRE=never pdsh -S -N -b -R ssh -w "node[0-1]" -f 64 -l me
    "#);
}

#[test]
fn what_would_move_or_stall_ranks_is_refused() {
    assert_snapshot!(options(&Pdsh, &job_with(&["-wnode7"])), @r"
    refused: the launcher argument -w would change where the ranks run
    hint: place them with --hosts, --num-nodes and --nproc-per-node
    ");
    assert_snapshot!(options(&Pdsh, &job_with(&["-f", "1"])), @r"
    refused: pdsh -f 1 would not start 2 hosts at once
    hint: leave it out: the later hosts would wait for the first ones to exit
    ");
    assert_snapshot!(options(&Pdsh, &job_with(&["-R", "rsh"])), @r"
    refused: pdsh cannot start a job with -R rsh
    hint: leave it out: only the ssh module tells each host its number
    ");
}

#[test]
fn a_large_job_is_listed_in_order_in_short_arguments() {
    let names: Vec<_> = (0..600).map(|number| format!("node{number}")).collect();
    let hosts: Vec<_> = names.iter().map(|name| (name.as_str(), 8)).collect();
    assert_snapshot!(options(&Pdsh, &job(&hosts)), @r#"
    env PDSH_SSH_ARGS_APPEND=-oBatchMode=yes SSH_ASKPASS_REQUIRE=never pdsh -S -N -b -R ssh -f 600 -w "node[0-255]" -w "node[256-511]" -w "node[512-599]"
    "#);
}

#[test]
fn the_host_that_ssh_could_not_reach_is_named() {
    let remark = Pdsh.classify("pdsh@login: node1: ssh exited with exit code 255");
    assert!(matches!(remark, Remark::HostFailed { host, .. } if host == "node1"));
    assert_eq!(Pdsh.classify("pdsh@login: node1: ssh exited with exit code 7"), Remark::Other);
    let remark = Pdsh.classify("Host key verification failed.");
    assert!(matches!(remark, Remark::Unreachable { host: None, .. }));
}

#[test]
#[ignore = "needs root and the test cluster"]
fn conforms() {
    conformance::supervised_on_backend(&Pdsh, Backend::Pdsh);
}
