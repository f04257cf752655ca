//! The README's commands do what it says.

use std::path::Path;

use launch_fixtures::testbed::Backend;
use launch_fixtures::{program, run, wait_until};

use crate::LAUNCH;
use crate::manual::root;
use crate::site::Site;

/// What follows `start` in each line of the README that has it first.
pub fn commands(start: &str) -> Vec<String> {
    let readme = std::fs::read_to_string(root().join("README.md")).unwrap();
    readme.lines().filter_map(|line| line.strip_prefix(start)).map(str::to_owned).collect()
}

#[test]
fn the_first_command_adds_up_on_four_ranks() {
    let [arguments] = &commands("cargo run --bin launch -- ")[..] else { panic!() };
    let site = Site::here();
    let mut launch = site.bare(arguments);
    let outcome =
        run(launch.current_dir(root()).env("PATH", std::env::var_os("PATH").unwrap())).success();
    assert_eq!(outcome.stdout.matches("of 4: the sum is 10").count(), 4);
}

#[test]
#[ignore = "needs root and the test cluster"]
fn the_commands_for_a_cluster_run() {
    let site = Site::up(Backend::Slurm, 2);
    let example = std::fs::read_to_string(program("../../examples/allreduce.py")).unwrap();
    site.write("train.py", &example);
    let path = site.cluster().path_with(Path::new(LAUNCH).parent());
    let launch = |line: &str| {
        let mut shell = site.command("sh");
        run(shell.args(["-c", &format!("launch {line}")]).env("PATH", &path)).success().stdout
    };
    let sums = |line: &str| launch(line).matches("the sum is").count();
    let [attached @ .., detach, status, restart] = &commands("launch ")[..] else { panic!() };
    // `kubernetes::starting` runs the one that names an image.
    let attached = attached.iter().filter(|it| !it.contains("IMAGE"));
    assert_eq!(attached.map(|line| sums(line)).collect::<Vec<_>>(), [4, 2, 4, 0]);

    // The last commands are for a job that is still running.
    site.write("train.py", &format!("{example}    sys.stdout.flush()\n    time.sleep(1000)\n"));
    launch(detach);
    wait_until("the first attempt", || sums("logs big") == 4);
    assert!(launch(status).contains("running"));
    launch(restart);
    wait_until("the second attempt", || sums("logs big") == 8);
    launch("stop big");
}
