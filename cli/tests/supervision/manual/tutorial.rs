//! The tutorial, from its first command to its last.

use launch_fixtures::testbed::Backend;

use super::{Page, Shell, read};
use crate::site::Site;

const PAGE: &str = "docs/getting-started/tutorial.md";

#[test]
fn it_shows_the_whole_script() {
    let page = Page::read(PAGE);
    let [shown] = page.blocks("python");
    // The file's first line is for mypy.
    assert_eq!(shown, read("examples/tutorial/train.py").split_once('\n').unwrap().1);
}

#[test]
fn the_readme_shows_its_report() {
    let readme = Page::read("README.md");
    let [report] = readme.blocks("text");
    assert!(read(PAGE).contains(report));
}

#[test]
#[ignore = "needs root and the test cluster"]
fn its_pytorch_script_runs_crashes_restarts_and_is_submitted_to_slurm() {
    let site = Site::up(Backend::Slurm, 2);
    let shell = Shell::in_copy_of(&site, "examples/tutorial");
    let [local, check, two_hosts, crash, restart, submit, logs, status] = Page::read(PAGE).steps();

    for step in [local, check, two_hosts] {
        shell.follow(&step).success();
    }
    shell.follow(&crash).exits(1);
    site.assert_idle();
    for step in [restart, submit, logs, status] {
        shell.follow(&step).success();
    }
    site.assert_idle();
}
