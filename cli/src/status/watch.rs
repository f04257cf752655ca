//! Showing a job's status again and again.
//!
//! The terminal's modes are left as they are, and the cursor rests below the picture. So Ctrl-C
//! and Ctrl-Z need no handler, and the last picture stays on the screen.

use std::io::Write;
use std::time::{Duration, Instant};

use launch_runner_core::Error;
use launch_supervisor::jobs::{Status, wall_clock_ms};

use super::terminal;
use super::text::{self, Space};
use crate::console;

const INTERVAL: Duration = Duration::from_secs(1);
const RESIZE_CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// Prints each status after the one before.
pub fn repeat(
    statuses: impl Iterator<Item = Status>,
    describe: impl Fn(&Status) -> String,
) -> Result<(), Error> {
    console::stream(|out| {
        for status in statuses {
            out.write_all(describe(&status).as_bytes())?;
            out.flush()?;
            if !status.state.is_over() {
                std::thread::sleep(INTERVAL);
            }
        }
        Ok(())
    })
}

/// Draws each status over the one before, and again whenever the terminal is resized.
pub fn redraw(statuses: impl Iterator<Item = Status>) -> Result<(), Error> {
    console::stream(|out| {
        // What the screen has now scrolls into the terminal's history.
        out.write_all("\n".repeat(terminal().map_or(0, |(_, rows)| rows)).as_bytes())?;
        for status in statuses {
            let (until, mut size) = (Instant::now() + INTERVAL, terminal());
            draw(out, &status, size)?;
            while !status.state.is_over() && Instant::now() < until {
                std::thread::sleep(RESIZE_CHECK_INTERVAL);
                if std::mem::replace(&mut size, terminal()) != size {
                    draw(out, &status, size)?;
                }
            }
        }
        Ok(())
    })
}

fn draw(out: &mut dyn Write, status: &Status, size: Option<(usize, usize)>) -> std::io::Result<()> {
    let (columns, rows) = size.unwrap_or((80, 24));
    let space = Space { columns, rows: Some(rows.saturating_sub(1)) };
    // Wrapping is off meanwhile, since a terminal may take a character for wider than we do.
    out.write_all(b"\x1b[?7l\x1b[H")?;
    for line in text::lines(status, wall_clock_ms(), space) {
        writeln!(out, "\x1b[2K{line}")?;
    }
    out.write_all(b"\x1b[J\x1b[?7h")?;
    out.flush()
}
