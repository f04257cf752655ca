//! Backends that are separate executables, through the binary.

use std::path::{Path, PathBuf};
use std::process::Command;

use launch_fixtures::{Outcome, program, run};

fn plugins() -> PathBuf {
    program("plugins")
}

/// Runs `launch` in the plug-ins' folder, with `first` at the front of `PATH`.
fn launch(first: impl AsRef<Path>, args: &[&str]) -> Outcome {
    let path = format!("{}:/usr/bin:/bin:/usr/local/bin", first.as_ref().display());
    let mut command = Command::new(env!("CARGO_BIN_EXE_launch"));
    run(command.args(args).env_clear().env("PATH", path).current_dir(plugins()))
}

#[test]
fn a_plugin_on_path_carries_a_supervised_job() {
    let script = "echo $RANK of $WORLD_SIZE by $STARTED_BY";
    let args = ["--launcher", "here", "--nproc-per-node", "2", "--prefix", "", "sh", "-c", script];
    let outcome = launch(plugins(), &args).success();
    assert_eq!(outcome.sorted_lines(), ["0 of 2 by here", "1 of 2 by here"]);
}

#[test]
fn runners_lists_sound_and_broken_plugins() {
    let listing = launch(plugins(), &["runners"]).success().stdout;
    assert!(listing.contains("here 1.0"), "{listing}");
    assert!(listing.contains("launch-runner-broken exited with code 3"), "{listing}");
    assert!(!listing.contains("launch-runner-local"), "{listing}");
}

#[test]
fn a_broken_plugin_is_a_cluster_failure() {
    launch(plugins(), &["--launcher", "broken", "true"])
        .exits(125)
        .says("launch-runner-broken exited with code 3 and no answer")
        .says("cannot find my licence server")
        .says("hint:");
}

#[test]
fn a_plugin_never_shadows_a_built_in() {
    assert_eq!(launch(plugins(), &["--launcher", "local", "echo", "hi"]).success().stdout, "hi\n");
}

#[test]
fn a_plugin_is_never_taken_from_the_current_folder() {
    for entry in ["", ".", "../plugins"] {
        launch(entry, &["--launcher", "here", "true"]).exits(2).says("no launcher \"here\"");
        assert!(!launch(entry, &["runners"]).success().stdout.contains("here 1.0"));
    }
}
