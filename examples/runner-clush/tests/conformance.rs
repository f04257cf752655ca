//! The suite that every runner passes, on the real clush.

use std::path::Path;

use launch_fixtures::conformance::{self, Suite};
use launch_fixtures::testbed::Cluster;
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
    let file = Path::new(env!("CARGO_BIN_EXE_launch-runner-clush"));
    let (plugin, cluster) = (Plugin::at("clush", file), Cluster::up(3));
    Suite::new(&plugin)
        .on_cluster(&cluster)
        .first_on_path(file.parent().unwrap())
        .supervised()
        .run();
}
