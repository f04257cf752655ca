//! `launch hosts`.

use launch_plan::Caller;
use launch_runner_core::Error;

/// The arguments of `launch hosts`.
#[derive(clap::Args, Debug)]
pub struct Args {}

/// Runs `launch hosts`.
pub fn run(_args: Args, _caller: &Caller) -> Result<u8, Error> {
    Err(Error::usage("`launch hosts` is not available yet"))
}
