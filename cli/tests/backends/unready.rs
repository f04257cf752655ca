//! A job that cannot run on every host starts on none, and the message says where and why.

use std::fs;
use std::process::Command;

use launch_fixtures::testbed::{Backend, Cluster};
use launch_fixtures::{Outcome, on_each_backend, run};

use crate::{launch, write_script};

/// Runs `command` with the path of a file that any rank would create.
fn starts_nothing(cluster: &Cluster, command: &mut Command) -> Outcome {
    let mark = cluster.shared().join("started");
    let outcome = run(command.arg(&mark));
    assert!(!mark.exists(), "a rank started: {outcome}");
    cluster.assert_idle();
    outcome.says("hint: ")
}

on_each_backend!(what_one_host_lacks_is_named);
fn what_one_host_lacks_is_named(backend: Backend) {
    let cluster = Cluster::up_for(backend, 2);
    for host in ["login", "node0"] {
        write_script(
            &cluster.file_on(host, "/tmp/own/program"),
            r#"for last; do :; done; touch "$last""#,
        );
    }
    fs::write(cluster.shared().join("train.py"), "").unwrap();
    let both = || launch(&cluster, backend, "node0:2,node1:1");
    starts_nothing(&cluster, both().arg("/tmp/own/program"))
        .exits(127)
        .says("node1")
        .says("/tmp/own/program");
    starts_nothing(&cluster, both().args(["--python", "/tmp/own/program", "train.py"]))
        .exits(127)
        .says("node1")
        .says("/tmp/own/program");

    // Here it is the caller's own folder, which some launchers try to enter by themselves.
    let mut command = cluster.login(backend);
    command
        .args(["env", "-C", "/tmp/own"])
        .args(both().get_args().skip_while(|it| *it != crate::LAUNCH));
    let outcome = starts_nothing(&cluster, command.arg("touch")).says("node1").says("/tmp/own");
    assert!([125, 127].contains(&outcome.code), "{outcome}");
}

on_each_backend!(an_unreachable_host_is_named);
fn an_unreachable_host_is_named(backend: Backend) {
    let cluster = Cluster::up_for(backend, 2);
    cluster.crash("node1");
    let mut command = launch(&cluster, backend, "node0:1,node1:1");
    // Longer than the test's own deadline, so the launcher's words must end the wait.
    command.args(["--start-timeout", "10m", "touch"]);
    starts_nothing(&cluster, &mut command).exits(125).says("error: node1: ");
}

on_each_backend!(a_host_with_no_key_login_is_an_error_and_not_a_prompt:
    ssh Ssh, pdsh Pdsh, openmpi OpenMpi4, mpich Mpich, impi IntelMpi);
fn a_host_with_no_key_login_is_an_error_and_not_a_prompt(backend: Backend) {
    let cluster = Cluster::up(2);
    crate::ssh::configure(&cluster, "Host node1\n  PubkeyAuthentication no");
    // On a terminal, where ssh could ask for a password.
    let mut command = launch(&cluster, backend, "node0:1,node1:1");
    let outcome = crate::ssh::on_a_terminal(&cluster, backend, command.args(["touch", "started"]));
    let said = &outcome.stdout;
    let expected: &[_] = match backend {
        // It silences ssh.
        Backend::IntelMpi => &["error: node1: ", "hint: check that `ssh node1 true`"],
        _ => &["error: node1: ", "Permission denied", "hint: ", "ssh-copy-id"],
    };
    assert!(expected.iter().all(|text| said.contains(text)), "{outcome}");
    assert!(!said.contains("password:") && !cluster.shared().join("started").exists(), "{outcome}");
    outcome.exits(125);
    cluster.assert_idle();
}
