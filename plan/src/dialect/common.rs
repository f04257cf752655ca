//! What several dialects have in common.

use std::ffi::OsString;

use launch_frameworks::Layout;
use launch_runner_core::Error;
use launch_runner_core::env::Edits;
use launch_runner_core::supervision::{Stdin, Supervision};

use crate::Program;
use crate::flag_values::FlagValues;
use crate::watching::{HangTimeout, Progress};

/// Reads `--progress`, and `--hang-timeout` under the name that `flags` have for it.
pub(super) fn read_watching(
    flags: &impl FlagValues,
    hang_timeout: &str,
    supervision: &mut Supervision,
) -> Result<(), Error> {
    if let Some(text) = flags.text("--progress")? {
        let invalid =
            |problem| flags.invalid("--progress", &format!("a regular expression: {problem}"));
        Progress::parse(text).map_err(invalid)?.apply(supervision);
    }
    let parse = |text: &str| HangTimeout::parse(text).ok();
    if let Some(limit) = flags.parsed_with(hang_timeout, HangTimeout::EXPECTED, parse)? {
        limit.apply(supervision);
    }
    Ok(())
}

/// The program of `deepspeed` and `torchrun`. Unless a flag says otherwise, it is a Python file
/// whatever its name.
pub(super) fn python_program(
    script: OsString,
    module: bool,
    no_python: bool,
) -> Result<Program, Error> {
    match (module, no_python) {
        (true, true) => Err(Error::usage("--module and --no_python cannot be used together")
            .hint("a module is run by Python: drop one of them")),
        (true, false) => Ok(Program::Module(script)),
        (false, true) => Ok(Program::Executable(script)),
        (false, false) => Ok(Program::Script(script)),
    }
}

/// The original launchers let all of their host's ranks inherit stdin.
pub(super) fn share_stdin(supervision: &mut Supervision) {
    supervision.stdin = Stdin::Shared;
}

/// The variables that torch's elastic agent sets.
pub(super) fn elastic_variables(layout: &Layout<'_>, rank: u32, run_id: &str, role: &str) -> Edits {
    let mut env = Edits::default();
    env.set("ROLE_NAME", role);
    env.set("ROLE_RANK", rank.to_string());
    env.set("ROLE_WORLD_SIZE", layout.world_size.to_string());
    env.set("TORCHELASTIC_RUN_ID", run_id);
    env.set("TORCHELASTIC_RESTART_COUNT", layout.attempt.to_string());
    env.set("TORCHELASTIC_MAX_RESTARTS", layout.max_restarts.to_string());
    // The planner changes this in a job that has a store.
    env.set("TORCHELASTIC_USE_AGENT_STORE", "False");
    env.fill("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
    env
}
