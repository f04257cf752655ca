//! The `launch` command.

mod caller;
mod check;
mod commands;
mod completions;
mod configure;
mod console;
mod deploy;
mod direct;
mod events;
mod first_word;
mod heap;
mod help;
mod hosts;
mod inherited;
mod jobs;
mod out_of_memory;
mod parse;
mod python;
mod run;
mod runners;
mod runtime;
mod status;
mod submit;
mod supervise;

use std::process::ExitCode;

use launch_cluster::text::shortened;
use launch_supervisor::jobs::RELAY_FLAG;

fn main() -> ExitCode {
    heap::keep_freed_memory();
    if let Some(code) = launch_supervisor::agent::serve_if_asked(launch_cluster::gather) {
        return code;
    }
    let mut args = std::env::args_os();
    let invoked_as = args.next().unwrap_or_default();
    let args: Vec<_> = args.collect();
    launch_cluster::text::use_copies([]);
    let run = |()| match args.as_slice() {
        // SAFETY: no thread has been started yet.
        [flag, paths @ ..] if flag == submit::FLAG && !paths.is_empty() => unsafe {
            submit::run_submitted(paths, |job| commands::dispatch(&invoked_as, &job.arguments))
        },
        [flag, id, request] if flag == RELAY_FLAG => jobs::relay(id, request, caller::current()),
        [flag, words @ ..] if flag == python::RUN_FLAG => {
            // SAFETY: no file has been opened yet.
            match unsafe { python::arguments(words) }?.as_slice() {
                [flag, job] if flag == python::DESCRIBE_FLAG => {
                    python::describe(job, caller::current())
                }
                args => commands::dispatch(&invoked_as, args),
            }
        }
        _ => commands::dispatch(&invoked_as, &args),
    };
    // SAFETY: no thread has been started yet, and no file has been opened.
    let opened = unsafe { events::stream::open() };
    match opened.and_then(|()| launch_supervisor::init_log()).and_then(run) {
        Ok(code) => ExitCode::from(code),
        Err(mut error) => {
            error.message = shortened(&error.message);
            error.hint = error.hint.as_deref().map(shortened);
            events::stream::failed(&error);
            if !python::is_the_caller() {
                console::error(&error);
            }
            ExitCode::from(error.exit_code())
        }
    }
}
