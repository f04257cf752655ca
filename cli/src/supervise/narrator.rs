//! A job's events, in words.

use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use launch_plan::Request;
use launch_runner_core::Error;
use launch_supervisor::{Event, Outcome, Report};

use crate::console;

/// Where there is no terminal to redraw: how long a start may take unremarked, and then between remarks.
const SLOW_START: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(60));

/// Prints events on stderr.
pub struct Narrator {
    verbosity: i8,
    announces_logs: bool,
    /// A progress line is on the terminal.
    is_drawn: bool,
    next_remark: Instant,
    /// When the attempt started, and the hosts that were last said not to be healthy.
    started: Instant,
    warming: String,
}

impl Narrator {
    /// A narrator that says as much as `request` asks for.
    pub fn new(request: &Request) -> Self {
        let announces_logs = request.supervision.log_dir.is_some();
        Self {
            verbosity: request.verbosity,
            announces_logs,
            is_drawn: false,
            next_remark: Instant::now() + SLOW_START.0,
            started: Instant::now(),
            warming: String::new(),
        }
    }

    /// Prints `event`, if it is worth a line.
    pub fn tell(&mut self, event: &Event) {
        if matches!(event, Event::Started { .. }) {
            (self.started, self.warming) = (Instant::now(), String::new());
        }
        let (level, text) = match event {
            Event::Ended { .. } => return self.erase(),
            Event::OutputLost(reason) => {
                return self.warn(&format!("output is being lost: {reason}"));
            }
            _ if self.verbosity < 0 && !matches!(event, Event::Ready(Some(_))) => return,
            Event::Waiting { ready, total, missing, .. } => {
                return self.show_progress(*ready, *total, missing);
            }
            Event::Warning(warning) => return self.warn(warning),
            Event::HostLost(error) => return self.warn(&error.message),
            Event::Queued => (0, "the job is queued, and starts when it gets its hosts".to_owned()),
            Event::Joining => (1, "looking for the other hosts".to_owned()),
            Event::Started { attempt: 0, hosts, ranks, .. } => {
                (1, format!("started {} on {hosts}", count(*ranks)))
            }
            Event::Started { attempt, hosts, ranks, .. } => {
                (0, format!("attempt {attempt}: {} on {hosts}", count(*ranks)))
            }
            Event::Warming(hosts)
                if *hosts == self.warming && Instant::now() < self.next_remark =>
            {
                return;
            }
            Event::Warming(hosts) => {
                (self.warming, self.next_remark) = (hosts.clone(), Instant::now() + SLOW_START.1);
                let waited = Duration::from_secs(self.started.elapsed().as_secs());
                let waited = humantime::format_duration(waited);
                (0, format!("waiting for {hosts} to become healthy ({waited})"))
            }
            Event::Ready(Some(endpoint)) => (-1, format!("ready at {endpoint}")),
            Event::Exited(exit) => (1, exit.to_string()),
            Event::Stopping { outcome: Outcome::Cancelled, grace, .. } => {
                let grace = humantime::format_duration(*grace);
                (
                    0,
                    format!(
                        "stopping: the ranks have {grace} to exit (a second Ctrl-C kills them)"
                    ),
                )
            }
            Event::Restarting(attempt) => (0, format!("restarting: {attempt}")),
            Event::Logs(folder) => {
                (i8::from(!self.announces_logs), format!("logs are in {}", folder.display()))
            }
            Event::Launcher(line) => (1, line.clone()),
            Event::Notice(notice) => (0, notice.clone()),
            _ => return,
        };
        if self.verbosity >= level {
            self.erase();
            console::note(text);
        }
    }

    fn warn(&mut self, warning: &str) {
        self.erase();
        console::warn(warning);
    }

    fn show_progress(&mut self, ready: usize, total: usize, missing: &str) {
        let line = format!("{ready}/{total} hosts ready, waiting for {missing}");
        let mut stderr = std::io::stderr();
        if missing.is_empty() {
            self.erase();
        } else if stderr.is_terminal() {
            // A line that wraps cannot be redrawn.
            let width = rustix::termios::tcgetwinsize(&stderr).map_or(0, |size| size.ws_col);
            let line: String =
                line.chars().take(if width == 0 { 79 } else { usize::from(width) - 1 }).collect();
            self.is_drawn = stderr.write_all(format!("\r{line}\x1b[K").as_bytes()).is_ok();
        } else if Instant::now() >= self.next_remark {
            self.next_remark = Instant::now() + SLOW_START.1;
            console::note(line);
        }
    }

    fn erase(&mut self) {
        if std::mem::take(&mut self.is_drawn) {
            let _ = std::io::stderr().write_all(b"\r\x1b[K");
        }
    }
}

impl Drop for Narrator {
    fn drop(&mut self) {
        self.erase();
    }
}

fn count(ranks: u32) -> String {
    format!("{ranks} rank{}", if ranks == 1 { "" } else { "s" })
}

/// Prints the lines that end a job.
pub fn conclude(report: &Report, request: &Request) {
    let text = report.to_string();
    let outcome = report.attempts.last().map(|attempt| attempt.outcome);
    let is_failure =
        report.exit_code != 0 && !matches!(outcome, Some(Outcome::Cancelled | Outcome::Finished));
    if text.is_empty() || !is_failure && request.verbosity < 0 {
        return;
    }
    if !is_failure {
        return console::note(text);
    }
    let has_hint = report.attempts.last().is_some_and(|attempt| attempt.hint().is_some());
    console::error(&match text.rsplit_once("\nhint: ").filter(|_| has_hint) {
        Some((message, hint)) => Error::cluster(message).hint(hint),
        None => Error::cluster(text),
    });
    let explanation =
        request.diagnosis.as_ref().map(|diagnosis| diagnosis.explain(report.exit_code));
    if let Some(explanation) = explanation.filter(|text| !text.is_empty()) {
        let _ = writeln!(std::io::stderr(), "{}", explanation.trim_end());
    }
}
