//! `launch ps`, `logs`, `stacks` and `stop`.

use launch_plan::Caller;
use launch_runner_core::Error;

/// The arguments of `launch ps`.
#[derive(clap::Args, Debug)]
pub struct PsArgs {}

/// Runs `launch ps`.
pub fn ps(_args: PsArgs, _caller: &Caller) -> Result<u8, Error> {
    Err(Error::usage("`launch ps` is not available yet"))
}

/// The arguments of `launch logs`.
#[derive(clap::Args, Debug)]
pub struct LogsArgs {}

/// Runs `launch logs`.
pub fn logs(_args: LogsArgs, _caller: &Caller) -> Result<u8, Error> {
    Err(Error::usage("`launch logs` is not available yet"))
}

/// The arguments of `launch stacks`.
#[derive(clap::Args, Debug)]
pub struct StacksArgs {}

/// Runs `launch stacks`.
pub fn stacks(_args: StacksArgs, _caller: &Caller) -> Result<u8, Error> {
    Err(Error::usage("`launch stacks` is not available yet"))
}

/// The arguments of `launch stop`.
#[derive(clap::Args, Debug)]
pub struct StopArgs {}

/// Runs `launch stop`.
pub fn stop(_args: StopArgs, _caller: &Caller) -> Result<u8, Error> {
    Err(Error::usage("`launch stop` is not available yet"))
}
