//! What the Python module needs beyond the commands and the events.
//!
//! None of this is public, since the module and the binary come in one wheel.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::IntoRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::OnceLock;

use launch_plan::{Caller, Request, Resolved};
use launch_runner_core::Error;
use launch_runner_core::supervision::Call;

use crate::{console, inherited, jobs};

/// `PYTHON ARGUMENTS [INPUT RESULTS]` follow it, of which all but the first are descriptors.
pub const RUN_FLAG: &str = "--run-for-python";
/// Among those arguments, it stands in place of a command. A job's name or id follows it.
pub const DESCRIBE_FLAG: &str = "--describe-for-python";

/// In a process that the module has started: its Python, and the function to call if there is one.
static CALLER: OnceLock<(OsString, Option<Call>)> = OnceLock::new();

/// Reads the command line that `words` lead to. It comes in a file, since it may hold secrets.
///
/// # Safety
///
/// The process must not have opened any file yet.
pub unsafe fn arguments(words: &[OsString]) -> Result<Vec<OsString>, Error> {
    // SAFETY: the caller has opened no file, and the module gives each descriptor once.
    let open = |number: &OsString| unsafe { inherited::file(number) };
    let unreadable = |error: io::Error| Error::usage(format!("{RUN_FLAG}: {error}"));
    let (python, arguments, call) = match words {
        [python, arguments] => (python, arguments, None),
        [python, arguments, input, results] => {
            let (input, mut call) = (open(input)?, Call::default());
            call.input_size = input.metadata().map_err(unreadable)?.len();
            (call.input, call.results) = (keep_open(input), keep_open(open(results)?));
            (python, arguments, Some(call))
        }
        _ => return Err(unreadable(io::ErrorKind::InvalidInput.into())),
    };
    CALLER.get_or_init(|| (python.clone(), call));
    let mut bytes = Vec::new();
    open(arguments)?.read_to_end(&mut bytes).map_err(unreadable)?;
    Ok(bytes.split(|byte| *byte == 0).map(|word| OsStr::from_bytes(word).into()).collect())
}

/// The module's files have no names, so that nothing is left when it is killed.
fn keep_open(file: File) -> PathBuf {
    format!("/dev/fd/{}", file.into_raw_fd()).into()
}

/// Adds to `request` what the module has passed beside the command line.
pub fn adapt(request: &mut Request) {
    if let Some((python, call)) = CALLER.get().cloned() {
        (request.callers_python, request.supervision.call) = (Some(python), call);
    }
}

/// Whether the module has started this process. It turns errors and reports into exceptions.
pub fn is_the_caller() -> bool {
    CALLER.get().is_some()
}

/// Refuses a call whose results could not reach the caller.
pub fn check(Resolved { runner, request, .. }: &Resolved) -> Result<(), Error> {
    let refuse = |what: &str, hint: &str| {
        Err(Error::usage(format!("a function cannot be called {what}")).hint(hint))
    };
    if request.supervision.call.is_none() {
        Ok(())
    } else if request.direct {
        refuse("with --direct, which starts no agents", "leave it out")
    } else if request.supervision.join.is_some() {
        refuse(
            "in a joined job, such as the tasks of an srun",
            "call it from one process, such as a batch script's, which starts the other hosts",
        )
    } else if request.submit && runner.capabilities().submits_remotely {
        let what = format!("with --submit on the {} launcher", runner.name());
        refuse(&what, "its results would have nowhere to go; use --detach")
    } else {
        Ok(())
    }
}

/// Refuses to list slots for `map` where each item's job would get a grant of its own. The slots'
/// numbers would then say nothing about which devices are free.
pub fn check_sweep(Resolved { runner, .. }: &Resolved, caller: &Caller) -> Result<(), Error> {
    let grants_devices = runner.capabilities().with_implied().grants_devices;
    if is_the_caller() && grants_devices && !runner.claims(&caller.env) {
        return Err(Error::usage(format!(
            "map needs an allocation on the {} launcher",
            runner.name()
        ))
        .hint("call it inside one, such as that of salloc or sbatch"));
    }
    Ok(())
}

/// Prints a job's status, and how it has ended if it has.
pub fn describe(job: &OsStr, caller: &Caller) -> Result<u8, Error> {
    let store = jobs::store(caller)?;
    let record = store.find(&job.to_string_lossy())?;
    let status = record.status();
    let report = record.report().filter(|it| status.state.is_over() && !it.requeued);
    let described = serde_json::json!({
        "status": status,
        "message": report.as_ref().map(|it| it.message()),
        "hint": report.as_ref().and_then(|it| it.hint()),
        "report": report,
        "results": store.results_file(record.own_id()).to_string_lossy(),
        "program": record.program,
    });
    console::print_json(format_args!("{described}\n")).map(|()| 0)
}
