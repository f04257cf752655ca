//! The command lines, and the conformance suite on real commands.
#![cfg(test)]

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use insta::assert_snapshot;
use launch_fixtures::conformance::{self, Suite};
use launch_fixtures::snapshot::{commands, common_jobs_with, job_with, options};
use launch_fixtures::testbed::Cluster;
use launch_fixtures::{Outcome, run};
use launch_runner_exec::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// These run a command on this machine, and take it in each of the ways that real ones do.
const LIST: &[&str] = &["env", "PLACE={host}"];
const LINE: &[&str] = &["sh", "-c", r#"PLACE=$0 exec sh -c "$*""#, "{host}"];
const LINE_WITH_PREFIX: &[&str] = &["sh", "-c", r#"exec sh -c "$*""#, "sh", "env", "PLACE={host}"];
const ONE_WORD: &[&str] = &["env", "PLACE={host}", "sh", "-c", "{command}"];

fn job(command: &str) -> Job {
    job_with(&command.split(' ').collect::<Vec<_>>())
}

/// The job that starts agents has this form.
fn piped(command: &str) -> Job {
    let mut job = job(command);
    job.start = Start::PerHost;
    job.feed_stdin = true;
    job
}

fn run_through(command: &[&str], mut job: Job) -> Outcome {
    job.launcher_args = command.iter().map(|&word| word.to_owned()).collect();
    run(&mut Exec.get_cmd(&job).unwrap().commands[0].to_std())
}

#[test]
fn common_jobs() {
    assert_snapshot!(common_jobs_with(&Exec, &["qrsh", "-inherit", "{host}"]));
}

#[test]
fn the_host_and_the_command_go_where_the_user_says() {
    assert_snapshot!(options(&Exec, &piped("kubectl -n ml exec -i pod/{host} -c main --")), @r"
    kubectl -n ml exec -i pod/node0 -c main -- /bin/sh -c
    kubectl -n ml exec -i pod/node1 -c main -- /bin/sh -c
    ");
    let mut job = job("cloud ssh --worker={host} --command={command} --quiet").args(["{host}"]);
    job.placement = Placement::Hosts(vec![Host::new("0", 1)]);
    assert_snapshot!(commands(&Exec, &job));
}

#[test]
fn a_command_that_cannot_work_is_refused() {
    let jobs = [
        job_with(&[]),
        job("-i {host}"),
        job("ssh node0"),
        job("kubectl exec -i {host}"),
        piped("kubectl exec -ntraining {host} --"),
        piped("ssh -i key {host} /usr/bin/docker exec job"),
        piped("podman exec -it {host}"),
        piped("pbs_tmrsh {host}"),
    ];
    assert_snapshot!(jobs.map(|job| options(&Exec, &job)).concat());
    for command in [
        "kubectl exec {host} --stdin=true -ntraining -- nice -t",
        "sudo podman exec --interactive {host}",
        "docker compose exec -T {host}",
        "ssh -l docker {host}",
    ] {
        assert_eq!(Exec.validate_args(&piped(command)), Ok(()), "{command}");
    }
    for command in ["podman exec -t {host}", "pbs_tmrsh {host}"] {
        assert_eq!(Exec.validate_args(&job(command)), Ok(()), "{command}");
    }
}

#[test]
fn variables_are_hidden_only_from_a_command_that_would_copy_them() {
    let hidden = |command| {
        let mut job = job(command);
        let names = ["AWS_PROFILE", "HOME", "JOB_ID", "KUBECONFIG", "LSB_JOBID", "SGE_ROOT"];
        job.withheld = names.map(String::from).to_vec();
        Exec.get_cmd(&job).unwrap().commands.remove(0).env.into_keys().collect::<Vec<_>>()
    };
    for command in ["kubectl exec -i {host} --", "qrsh -inherit {host}", "./mine {host}"] {
        assert_eq!(hidden(command), [""; 0], "{command}");
    }
    for command in ["/lsf/bin/blaunch {host}", "qrsh -inherit -V {host}"] {
        assert_eq!(hidden(command), ["AWS_PROFILE", "KUBECONFIG"], "{command}");
    }
}

#[test]
fn a_container_has_software_of_its_own() {
    for command in
        ["kubectl exec -i {host} --", "ssh {host} docker exec -i job", "lxc exec {host} --"]
    {
        assert!(Exec.uses_image(&job(command)), "{command}");
    }
    for command in ["ssh {host}", "qrsh -inherit {host}", "ssh -l docker {host}"] {
        assert!(!Exec.uses_image(&job(command)), "{command}");
    }
}

#[test]
fn a_second_shell_runs_nothing_and_gets_a_hint() {
    let twice = [LINE, &["sh", "-c", r#"'exec sh -c "$*"'"#, "sh"]].concat();
    let outcome = run_through(&twice, Job::new("echo", [Host::new("a", 1)]).args(["ran"]));
    assert!(outcome.code != 0 && outcome.stdout.is_empty(), "{outcome}");
    let Remark::Unreachable { hint, .. } = Exec.classify(&outcome.stderr) else {
        panic!("{outcome}")
    };
    assert!(hint.contains("two shells"), "{hint}");
}

/// As on a user's own hosts: the suite knows nothing of the cluster, and the hosts go by addresses.
#[test]
#[ignore = "needs root and the test cluster"]
fn conforms() {
    let check = || {
        let suite = Suite::new(&Exec).on_hosts(["10.77.1.1", "10.77.1.2"]).folder(".");
        suite.launcher_args(["ssh", "-oBatchMode=yes", "{host}"]).supervised().run();
    };
    conformance::from_login(|| Cluster::up(2), check);
}

fn word() -> impl Strategy<Value = Vec<u8>> {
    let special = prop::sample::select(b"\n'\"\\!$`;{}= ~*#".to_vec());
    prop::collection::vec(prop_oneof![special, 1..=255u8, b' '..=b'~'], 0..8)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 16,
        rng_seed: RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_bytes_arrive_through_each_kind_of_command(words in prop::collection::vec(word(), 1..24)) {
        let job = Job::new("sh", [Host::new("a", 1)])
            .args(["-c", r#"printf '%s\0' "$PLACE$_s" "$@""#, "sh"])
            .args(words.iter().map(|word| OsStr::from_bytes(word)));
        let expected = [b"a\0".to_vec(), words.join(&0), vec![0]].concat();
        for command in [LIST, LINE, LINE_WITH_PREFIX, ONE_WORD] {
            let outcome = run_through(command, job.clone()).success();
            prop_assert_eq!(&outcome.stdout_bytes, &expected, "{:?}", command);
        }
    }
}
