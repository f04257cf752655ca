//! The command lines, and the conformance suite on the real launcher.

use insta::assert_snapshot;
use launch_fixtures::conformance;
use launch_fixtures::snapshot::{commands, job_with};
use launch_fixtures::testbed::Backend;
use launch_runner_mvapich::*;

#[test]
fn common_jobs() {
    assert_snapshot!(launch_fixtures::snapshot::common_jobs(&Mvapich));
}

#[test]
fn the_users_variables_win_over_the_defaults() {
    let job = job_with(&["-genv", "MV2_SUPPORT_DL", "0"]).env("MV2_SMP_USE_CMA", "1");
    let line = commands(&Mvapich, &job);
    assert!(line.contains("MV2_SMP_USE_CMA=1") && !line.contains("MV2_SMP_USE_CMA=0"), "{line}");
    assert!(line.contains("MV2_ENABLE_AFFINITY=0") && !line.contains("MV2_SUPPORT_DL=1"), "{line}");
}

#[test]
#[ignore = "needs root and the test cluster"]
fn conforms() {
    conformance::supervised_on_backend(&Mvapich, Backend::Mvapich);
}
