//! The command lines, and the conformance suite on the real launcher.

use insta::assert_snapshot;
use launch_fixtures::conformance;
use launch_fixtures::snapshot::{job_with, options};
use launch_fixtures::testbed::Backend;
use launch_runner_ssh::*;

#[test]
fn common_jobs() {
    assert_snapshot!(launch_fixtures::snapshot::common_jobs(&Ssh));
}

#[test]
fn the_users_options_come_first_and_win() {
    assert_snapshot!(options(&Ssh, &job_with(&["-J", "gate", "-o", "BatchMode=no", "-tt"])), @r"
    env SSH_ASKPASS_REQUIRE=never ssh -J gate -o BatchMode=no -tt -- node0
    env SSH_ASKPASS_REQUIRE=never ssh -J gate -o BatchMode=no -tt -- node1
    ");
}

#[test]
fn a_word_that_ssh_would_take_for_the_host_is_refused() {
    assert_snapshot!(options(&Ssh, &job_with(&["-v", "gate"])), @r#"
    refused: the launcher argument "gate" is no option of ssh
    hint: give only options, such as -i KEY or -J HOST
    "#);
    assert_snapshot!(options(&Ssh, &job_with(&["-i"])), @r"
    refused: the launcher argument -i needs a value
    hint: see `man ssh`
    ");
}

#[test]
#[ignore = "needs root and the test cluster"]
fn conforms() {
    conformance::supervised_on_backend(&Ssh, Backend::Ssh);
}
