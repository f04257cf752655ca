//! The suite that every runner passes, on the real clush.

use launch_fixtures::conformance;
use launch_runner_clush::Clush;
use launch_runner_core::plugin::Plugin;

#[test]
#[ignore = "needs root and the test cluster"]
fn conforms_as_a_library() {
    conformance::on_cluster(&Clush);
}

#[test]
#[ignore = "needs root and the test cluster"]
fn conforms_as_a_plugin() {
    conformance::on_cluster(&Plugin::at("clush", env!("CARGO_BIN_EXE_launch-runner-clush")));
}
