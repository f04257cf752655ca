//! `launch deploy`.

use launch_plan::Caller;
use launch_runner_core::Error;

/// The arguments of `launch deploy`.
#[derive(clap::Args, Debug)]
pub struct Args {}

/// Runs `launch deploy`.
pub fn run(_args: Args, _caller: &Caller) -> Result<u8, Error> {
    Err(Error::usage("`launch deploy` is not available yet"))
}
