//! `launch check`.

use launch_plan::Caller;
use launch_runner_core::Error;

/// The arguments of `launch check`.
#[derive(clap::Args, Debug)]
pub struct Args {}

/// Runs `launch check`.
pub fn run(_args: Args, _caller: &Caller) -> Result<u8, Error> {
    Err(Error::usage("`launch check` is not available yet"))
}
