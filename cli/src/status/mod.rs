//! `launch status`.

mod fold;
mod ranks;
mod table;
mod text;
mod units;
mod watch;

use launch_plan::Caller;
use launch_runner_core::Error;
use launch_supervisor::jobs::{Status, wall_clock_ms};

use self::text::Space;
use crate::console;
use crate::jobs::JobArgs;

/// The arguments of `launch status`.
#[derive(clap::Args, Debug)]
pub struct Args {
    /// Show it again each second, until the job has ended
    #[arg(short, long)]
    watch: bool,
    /// Print it as JSON, with every rank; with --watch, one line each time
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    job: JobArgs,
}

/// Runs `launch status`.
pub fn run(args: Args, caller: &Caller) -> Result<u8, Error> {
    let record = args.job.find(caller)?;
    let can_redraw = terminal().is_some() && caller.var("TERM") != Some("dumb");
    match (args.watch, args.json) {
        (false, false) => console::print(page(&record.status())),
        (false, true) => console::print(json(&record.status())),
        (true, false) if can_redraw => watch::redraw(record.statuses()),
        (true, false) => watch::repeat(record.statuses(), |status| page(status) + "\n"),
        (true, true) => watch::repeat(record.statuses(), json),
    }
    .map(|()| 0)
}

fn json(status: &Status) -> String {
    // Its keys are all text, so it cannot fail.
    launch_runner_core::escape::json(&serde_json::to_string(status).unwrap_or_default()) + "\n"
}

/// The status as text that may scroll.
fn page(status: &Status) -> String {
    let columns = terminal().map_or(Space::WIDE, |(columns, _)| columns);
    text::lines(status, wall_clock_ms(), Space { columns, rows: None }).join("\n") + "\n"
}

/// The columns and rows of stdout, if that is a terminal.
fn terminal() -> Option<(usize, usize)> {
    let size = rustix::termios::tcgetwinsize(std::io::stdout()).ok()?;
    let or = |given: u16, usual| if given == 0 { usual } else { usize::from(given) };
    Some((or(size.ws_col, 80), or(size.ws_row, 24)))
}
