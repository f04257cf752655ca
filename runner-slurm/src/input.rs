//! Reads the launcher arguments and the variables that `srun` takes as options.

use launch_runner_core::options;
use launch_runner_core::prelude::*;

pub(crate) fn is_given(job: &Job, names: &[&str]) -> bool {
    options::given_gnu(job, names).is_some()
}

/// The value of the launcher argument that has one of these spellings.
pub(crate) fn value(job: &Job, names: &[&str]) -> Option<String> {
    options::take(&mut job.launcher_args.clone(), names)
}

pub(crate) fn number(job: &Job, variable: &str) -> Option<u64> {
    count(&options::text(job, variable)?)
}

/// A count is small enough that the product of two cannot overflow.
pub(crate) fn count(text: &str) -> Option<u64> {
    text.parse::<u32>().ok().filter(|_| !text.starts_with('+')).map(u64::from)
}

/// Hides a variable from `srun`, if it is set.
pub(crate) fn unset(command: &mut Command, job: &Job, variable: &str) {
    if options::variable(job, variable).is_some() {
        command.env.insert(variable.to_owned(), None);
    }
}
