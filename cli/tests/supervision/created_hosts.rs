//! A plug-in that creates its hosts, claims its surroundings and has variables of its own.

use std::fs;
use std::process::Command;

use launch_fixtures::{Running, Signal, program, run};

use crate::site::Site;

const SHOWS: &str = "echo $LAUNCH_ATTEMPT $CLOUD_TASK $CLOUD_HOST";

/// `launch` with the plug-in on its `PATH`, and `script` as every rank.
fn launch(site: &Site, options: &str, script: &str) -> Command {
    let mut command = site.bare(&format!("--prefix '' {options}"));
    let path = format!("{}:{}", program("cloud").display(), std::env::var("PATH").unwrap());
    command.env("PATH", path).env("CLOUD", site.path("cloud")).args(["sh", "-c", script]);
    command
}

fn wait_until_released(site: &Site) {
    site.assert_idle();
    assert!(!site.path("cloud").exists());
}

#[test]
fn hosts_are_created_and_are_gone_when_launch_exits() {
    let site = Site::here();
    for input in ["pipes", "none"] {
        let mut launch = launch(&site, "--launcher cloud -N 2 --nproc-per-node 2", SHOWS);
        let outcome = run(launch.env("CLOUD_INPUT", input)).success();
        assert_eq!(outcome.sorted_lines(), ["0 0 vm0", "0 1 vm0", "0 2 vm1", "0 3 vm1"]);
        assert!(!site.path("cloud").exists());
    }
    let outcome =
        run(&mut launch(&site, "--launcher cloud -N 2 --direct", "echo $CLOUD_HOST; exit 7"));
    assert_eq!(outcome.exits(7).sorted_lines(), ["vm0", "vm1"]);
    assert!(!site.path("cloud").exists());
}

#[test]
fn hosts_are_released_after_sigkill() {
    let site = Site::here();
    let mut job =
        Running::start(&mut launch(&site, "--launcher cloud", "echo up; exec sleep 1000"));
    job.wait_for("up");
    assert!(site.path("cloud/vm0").exists());
    job.signal(Signal::KILL);
    wait_until_released(&site);
}

#[test]
fn a_queued_job_says_why_and_can_be_stopped() {
    let site = Site::here();
    site.write("cloud.full", "");
    for options in ["--launcher cloud", "--launcher cloud --direct"] {
        fs::create_dir(site.path("cloud")).unwrap();
        let mut job = Running::start(&mut launch(&site, options, SHOWS));
        job.wait_for("waiting for hosts: the cloud is full");
        job.signal(Signal::TERM);
        assert_eq!(job.finish().exits(143).stderr.matches("the cloud is full").count(), 1);
        wait_until_released(&site);
    }
}

#[test]
fn a_lost_host_is_replaced() {
    let site = Site::here();
    let script = format!("{SHOWS}; [ $LAUNCH_ATTEMPT = 1 ] || exec sleep 1000");
    let mut job =
        Running::start(&mut launch(&site, "--launcher cloud -N 2 --max-restarts 1", &script));
    job.wait_for_count(" vm", 2);
    let is_on_vm1 = |pid: u32| {
        let variables = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        variables.split(|&byte| byte == 0).any(|it| it == b"CLOUD_HOST=vm1")
    };
    let guardian =
        site.processes().into_iter().find(|it| it.parent == job.pid() && is_on_vm1(it.pid));
    guardian.unwrap().signal(Signal::TERM);
    let outcome = job.finish().success();
    assert_eq!(outcome.sorted_lines(), ["0 0 vm0", "0 1 vm1", "1 0 vm0", "1 1 vm1-new"]);
}

#[test]
fn a_release_that_fails_is_reported_with_its_command() {
    let site = Site::here();
    run(&mut launch(&site, "--launcher cloud", "rm -r $CLOUD"))
        .success()
        .says("warning: cannot release the job's hosts: rm: ")
        .says("hint: to try again, run: rm -r ");
}

#[test]
fn auto_chooses_a_plugin_only_where_it_claims_the_surroundings() {
    let site = Site::here();
    assert_eq!(run(&mut launch(&site, "", SHOWS)).success().stdout, "0\n");
    assert_eq!(run(launch(&site, "", SHOWS).env("IN_CLOUD", "1")).success().stdout, "0 0 vm0\n");
}

#[test]
fn a_newer_built_in_backend_yields_to_a_plugin_of_its_name() {
    let site = Site::here();
    fs::create_dir(site.path("bin")).unwrap();
    let plugin = program("cloud/launch-runner-cloud");
    std::os::unix::fs::symlink(plugin, site.path("bin/launch-runner-kubernetes")).unwrap();
    let path = format!("{}:{}", site.path("bin").display(), std::env::var("PATH").unwrap());
    let outcome = run(launch(&site, "--launcher kubernetes", SHOWS).env("PATH", &path)).success();
    assert_eq!(outcome.stdout, "0 0 vm0\n");
    let listing = run(site.bare("runners").env("PATH", path)).success().stdout;
    let lines: Vec<_> = listing.lines().filter(|line| line.starts_with("kubernetes")).collect();
    assert!(matches!(lines[..], [line] if line.ends_with("cloud 1.0")), "{listing}");
}

#[test]
fn options_that_do_not_fit_the_backend_are_refused() {
    let site = Site::here();
    for (options, message) in [
        ("--launcher cloud --hosts a,b", "the cloud launcher creates its own hosts"),
        ("--launcher cloud --spares 1", "a job that cannot restart has no use for --spares"),
        ("--hosts a,b --spares 1", "--spares needs a launcher that chooses the job's hosts"),
    ] {
        run(&mut launch(&site, options, SHOWS)).exits(2).says(message);
    }
}
