//! The jobs in `examples/roles`, with the real PyTorch, Ray and torchft.

use std::fs;
use std::path::Path;
use std::process::Command;

use launch_fixtures::testbed::{Backend, Python};
use launch_fixtures::{Running, run, wait_until};
use rustix::process::Signal;

use crate::manual::Page;
use crate::site::{Site, report};

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/roles");

fn guide() -> Page {
    Page::read("docs/guides/rl-and-ray.md")
}

/// Runs `test` with the guide's commands in a copy of an example: on ssh, and then on Slurm.
fn on_ssh_and_slurm(example: &str, test: impl Fn(&Site, &mut Command)) {
    let site = Site::up(Backend::Slurm, 2);
    for file in fs::read_dir(Path::new(EXAMPLES).join(example)).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), site.path(file.file_name().to_str().unwrap())).unwrap();
    }
    let [on_ssh, on_slurm, _] = guide().steps();
    for step in [on_ssh, on_slurm] {
        let mut launch = site.bare(step.arguments());
        test(&site, launch.env("PATH", site.cluster().path_with([Python::Roles.bin()])));
        site.assert_idle();
    }
}

#[test]
fn each_is_short_and_has_no_sleep() {
    for example in ["server", "ray", "torchft"] {
        let text = fs::read_to_string(format!("{EXAMPLES}/{example}/launch.toml")).unwrap();
        assert!(text.lines().count() <= 30 && !text.contains("sleep"), "{example}");
    }
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_pytorch_trainer_on_two_hosts_learns_from_a_server() {
    on_ssh_and_slurm("server", |_, launch| {
        let outcome = run(launch).success().says("board runs on node0, at ");
        assert!(outcome.stdout.contains(guide().blocks::<2>("text")[0]), "{outcome}");
        assert!(!outcome.stderr.contains("going on without"), "{outcome}");
    });
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_ray_driver_uses_every_node_and_nothing_of_ray_is_left() {
    on_ssh_and_slurm("ray", |site, launch| {
        let [.., export] = guide().steps::<3>();
        let script = format!("{}; printenv RAY_AUTH_TOKEN", export.command);
        let token = run(site.command("sh").args(["-c", &script])).success().stdout;
        assert_eq!(token.trim().len(), 64);
        let outcome = run(launch.env("RAY_AUTH_TOKEN", token.trim())).success();
        assert!(outcome.stdout.contains(guide().blocks::<2>("text")[1]), "{outcome}");
    });
}

/// The step and the weight of each line that `replica` has printed while both were training.
fn joint_steps(output: &str, replica: u32) -> Vec<&str> {
    let label = format!(":trainer.{replica}:0] ");
    let lines = output.lines().filter_map(|line| Some(line.split_once(&label)?.1));
    lines.filter(|line| line.contains(": 2 replicas, weight ")).collect()
}

#[test]
#[ignore = "needs root and the test cluster"]
fn a_torchft_replica_is_killed_restarts_alone_and_catches_up() {
    on_ssh_and_slurm("torchft", |site, launch| {
        let mut job = Running::start(launch.args(["--json", "--warm", "--env=STEPS=1000000"]));
        let wait_until_equal = |job: &Running, since: usize| {
            wait_until("both replicas to have the same weights at one step", || {
                let output = job.stdout().split_off(since);
                joint_steps(&output, 1).iter().any(|line| joint_steps(&output, 0).contains(line))
            });
        };
        wait_until_equal(&job, 0);

        let output = job.stdout();
        let pid =
            output.split_once("[node1:trainer.1:0] kill process ").unwrap().1.split(' ').next();
        run(site.cluster().on("node1").args(["sh", "-c", "kill -KILL $0"]).args(pid)).success();
        job.wait_for(
            "restarting trainer.1 alone: rank 0 of trainer.1 on node1 was killed by SIGKILL",
        );
        let killed_at = job.stdout().rfind('\n').unwrap();
        wait_until_equal(&job, killed_at);

        job.signal(Signal::INT);
        let outcome = job.finish().exits(130);
        let steps =
            outcome.stdout.lines().filter_map(|it| it.strip_prefix("[node0:trainer.0:0] step "));
        let steps =
            Vec::from_iter(steps.map(|it| it.split_once(':').unwrap().0.parse::<u32>().unwrap()));
        assert!(steps.is_sorted(), "the other replica has started again: {steps:?}");
        let attempts = &report(&outcome)["attempts"];
        assert_eq!(attempts[0]["replica_failures"].as_array().unwrap().len(), 1, "{attempts}");
    });
}
