//! `launch hosts configure`.

use launch_plan::Caller;
use launch_runner_core::Error;

/// The arguments of `launch hosts configure`.
#[derive(clap::Args, Debug)]
pub struct Args {}

/// Runs `launch hosts configure`.
pub fn run(_args: Args, _caller: &Caller) -> Result<u8, Error> {
    Err(Error::usage("`launch hosts configure` is not available yet"))
}
