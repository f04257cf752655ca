//! Which hosts a job has: lists, hostfiles, filters and discovery.
#![allow(clippy::unwrap_used)]

mod discovery;
mod files;
mod filters;
mod lists;
mod scontrol;

use launch_runner_core::{Error, Host};
use proptest::test_runner::{Config, RngSeed};

/// Hosts as `user@name*slots`, joined by blanks.
fn brief(hosts: &[Host]) -> String {
    let one = |host: &Host| {
        let user = host.user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
        let slots = host.slots.map(|slots| format!("*{slots}")).unwrap_or_default();
        format!("{user}{}{slots}", host.name)
    };
    Vec::from_iter(hosts.iter().map(one)).join(" ")
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, Error>, words: &str) {
    let error = result.unwrap_err();
    assert!(error.to_string().contains(words), "{words:?} is not in: {error}");
    assert!(error.hint.is_some(), "no hint: {error}");
    assert_eq!(error.exit_code(), 2);
}

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}
