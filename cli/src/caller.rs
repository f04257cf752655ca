//! This process, as the plain data that planning takes.

use std::sync::LazyLock;

use launch_plan::Caller;

use crate::submit::frozen;

/// This process's environment, working directory and host name. A submitted job keeps the
/// directory that it was submitted from.
pub fn current() -> &'static Caller {
    static CALLER: LazyLock<Caller> = LazyLock::new(|| {
        let mut caller = Caller::current();
        if let Some(job) = frozen::current() {
            caller.cwd = job.cwd.clone().into();
        }
        caller
    });
    &CALLER
}
