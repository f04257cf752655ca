//! The agent: the process that a backend starts on each host, and that starts the ranks.
//!
//! By default it is the same executable as the head, so a program that supervises jobs calls
//! [`serve_if_asked`] at the start of `main`.

mod background;
mod call;
mod clear;
mod connection;
mod devices;
mod dial;
mod disk;
mod guardian;
mod health;
mod kernel;
mod last_output;
pub(crate) mod lease;
mod network;
mod options;
mod pipe;
mod plan_files;
mod prepare;
mod process;
mod session;
mod setup;
mod signals;
#[cfg(any(test, feature = "simulation"))]
pub(crate) mod simulation;
mod stacks;
mod starter;
mod stdin;
mod stop;
mod sync;
mod temp_folder;
mod tree;
mod warm;
mod workload;

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::sync::OnceLock;

use launch_runner_core::Error;
use launch_runner_core::shell::SH;
use tokio::runtime::{Handle, RuntimeFlavor};

use self::options::Options;
pub use self::prepare::Gatherer;
#[cfg(feature = "simulation")]
#[doc(hidden)]
pub use self::simulation::simulate;
use crate::os::{OrLog, executable, limits};
use crate::protocol::announce::Bootstrap;
use crate::protocol::{AGENT_FLAG, FALLBACK_VARIABLE};

/// Set by [`serve_if_asked`]: whether it was called early enough for an agent to work.
static WAS_CALLED_IN_TIME: OnceLock<bool> = OnceLock::new();

/// With fewer descriptors to spare, an agent would fail where it cannot say why.
const SPARE_FILES: usize = 12;

const CALLED_TOO_LATE: &str = "agent::serve_if_asked was called inside a multi-threaded runtime";

/// Serves as an agent if this process was started as one, and then gives its exit code.
///
/// Call it before any thread is started, since the agent forks. Inside `#[tokio::main]` is too
/// late. If it is called there, or not at all, jobs end at once with an error that says so.
pub fn serve_if_asked(gather: Gatherer) -> Option<ExitCode> {
    let has_worker_threads = Handle::try_current()
        .is_ok_and(|runtime| runtime.runtime_flavor() != RuntimeFlavor::CurrentThread);
    let is_in_time = *WAS_CALLED_IN_TIME.get_or_init(|| !has_worker_threads);
    let mut args = std::env::args_os().skip(1);
    args.next().filter(|first| first == AGENT_FLAG)?;
    let mut options = Options::from_environment();
    while let Some(argument) = args.next() {
        let argument = argument.to_string_lossy();
        let (name, value) = argument.split_once('=').unwrap_or((&argument, ""));
        let is_same_build = || executable::own_identity().is_ok_and(|own| own == value);
        match name {
            "check" => return Some(ExitCode::from(u8::from(!is_same_build()))),
            setup::PRINT_ENVIRONMENT => return Some(setup::print_environment()),
            "is" if !is_same_build() => {
                let script = std::env::var_os(FALLBACK_VARIABLE).unwrap_or_default();
                let error = Command::new(SH).arg("-c").arg(script).arg("sh").args(&mut args).exec();
                Err::<(), _>(error).or_log("look for the head's build");
                return Some(ExitCode::FAILURE);
            }
            _ => options.set(name, value),
        }
    }
    if !is_in_time {
        connection::announce(&options, Bootstrap::Failed(CALLED_TOO_LATE.to_owned()));
        return Some(ExitCode::FAILURE);
    }
    if let Err(error) = limits::check_spare_files(SPARE_FILES) {
        connection::announce(&options, Bootstrap::Failed(limits::describe(&error)));
        return Some(ExitCode::FAILURE);
    }
    Some(ExitCode::from(guardian::run(&options, gather)))
}

/// Refuses to use this executable as the agent if it would not act as one. It would otherwise run
/// its whole `main` on every host, and start the job again from there.
pub(crate) fn check_own_executable() -> Result<(), Error> {
    match WAS_CALLED_IN_TIME.get() {
        Some(true) => Ok(()),
        Some(false) => Err(Error::usage(CALLED_TOO_LATE)
            .hint("call it at the start of a plain `fn main`, and build the runtime after it")),
        None => Err(Error::usage("this program has not called agent::serve_if_asked").hint(
            "call it at the start of `main`; in a test, name a program that does with \
             Supervisor::agent_program",
        )),
    }
}
