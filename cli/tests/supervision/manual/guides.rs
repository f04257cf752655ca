//! The guides that train a model.
//!
//! Those for Kubernetes and roles are run in `kubernetes` and `roles::examples`. The `backends`
//! tests run the one for Lightning, and the `dialects` tests those for DeepSpeed and Accelerate.
//! The `mlx` and `frameworks` tests run those for MLX and TPU.

use launch_fixtures::testbed::Backend;
use launch_fixtures::{Outcome, write};

use super::{Page, Shell, assert_is_part_of};
use crate::site::Site;

const TRAINERS: &str = "docs/guides/trainers.md";
const LONG_RUNS: &str = "docs/guides/long-runs.md";

#[test]
fn their_code_is_that_of_the_programs_that_are_run() {
    let (trainers, long_runs) = (Page::read(TRAINERS), Page::read(LONG_RUNS));
    let [trainer, lightning] = trainers.blocks("python");
    assert_is_part_of(trainer, "fixtures/programs/manual/trainer.py");
    assert_is_part_of(lightning, "fixtures/programs/clients/lightning_ranks.py");
    let [saving] = long_runs.blocks("python");
    assert_is_part_of(saving, "examples/long-run/train.py");

    let roles = Page::read("docs/guides/rl-and-ray.md");
    let [server, ray] = roles.blocks("toml");
    assert_is_part_of(server, "examples/roles/server/launch.toml");
    assert_is_part_of(ray, "examples/roles/ray/launch.toml");
}

#[test]
#[ignore = "needs root and the test cluster"]
fn pytorch_jobs_hang_train_and_are_requeued_on_slurm_as_they_say() {
    let site = Site::up(Backend::Slurm, 2);
    let [detach, stacks, stop, time_out, slow, status, logs, stop_slow] =
        Page::read("docs/guides/hangs.md").steps();
    let shell = Shell::in_copy_of(&site, "examples/hang");

    shell.follow(&detach).success();
    shell.wait_for(&stacks);
    shell.follow(&stop).success();

    shell.follow(&slow).success();
    // The table's numbers and columns differ between runs.
    let is_marked = |line: &str| line.starts_with("2 ") && line.contains(" slow");
    shell.repeat(&status.command, |outcome| outcome.stdout.lines().any(is_marked));
    shell.wait_for(&logs);
    shell.follow(&stop_slow).success();

    // This job only waits for its time limit, so the other guides run meanwhile.
    std::thread::scope(|scope| {
        scope.spawn(|| shell.follow(&time_out).exits(124));
        a_long_run_resumes_at_the_step_that_it_saved(&site);
        trainer_resumes_after_a_crash(&site);
    });
    site.assert_idle();
}

fn a_long_run_resumes_at_the_step_that_it_saved(site: &Site) {
    let [submit, status, logs, requeue, stop] = Page::read(LONG_RUNS).steps();
    let shell = Shell::in_copy_of(site, "examples/long-run");
    let has_a_step = |outcome: &Outcome| outcome.stdout.contains("[node0:0] step ");
    shell.run("scontrol create partition=gpu Nodes=ALL").success();

    shell.follow(&submit).success();
    shell.repeat(&logs.command, has_a_step);
    assert!(shell.follow(&status).success().stdout.contains("running"));

    shell.follow(&requeue).success();
    shell.repeat("squeue -h -n ft -o %T", |outcome| outcome.stdout == "PENDING\n");
    // Slurm would hold it for two minutes, and refuses to start it within the same second.
    shell.run("sleep 1; scontrol update JobName=ft StartTime=now").success();
    shell.repeat("launch logs ft", |outcome| {
        outcome.stdout.split_once("saved step ").is_some_and(|it| it.1.contains("[node0:0] step "))
    });
    let output = shell.run("launch logs --show 0 ft").success().stdout;
    let (saved, later) = output.split_once("saved step ").unwrap().1.split_once('\n').unwrap();
    let next = saved.parse::<u32>().unwrap() + 1;
    assert!(later.starts_with(&format!("[node0:0] step {next}\n")), "{output}");

    shell.follow(&stop).success();
    shell.repeat("squeue -h", |outcome| outcome.stdout.is_empty());
}

fn trainer_resumes_after_a_crash(site: &Site) {
    let page = Page::read(TRAINERS);
    let [trainer, _lightning, _deepspeed, _accelerate] = page.steps();
    let shell = Shell::in_copy_of(site, "fixtures/programs/manual");
    let [hostfile] = page.blocks("text");
    write(shell.folder.join("hostfile"), hostfile.replace("slots=8", "slots=1"));

    let outcome = shell.follow(&trainer).success();
    assert_eq!(outcome.stdout.matches("one of 2 starts after step 2").count(), 2, "{outcome}");
}
