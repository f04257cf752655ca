//! Prints a job's events, and its report.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use launch_cluster::listing::counted;
use launch_plan::Request;
use launch_runner_core::{Error, escape};
use launch_supervisor::{Event, Outcome, Reason, Report};

use crate::{console, python};

/// Where there is no terminal to redraw, a slow start is first mentioned after this long.
const FIRST_REMINDER_DELAY: Duration = Duration::from_secs(5);
const REMINDER_INTERVAL: Duration = Duration::from_secs(60);

/// Prints events on stderr.
pub struct Reporter {
    verbosity: i8,
    announces_logs: bool,
    has_roles: bool,
    /// A progress line is on the terminal.
    has_progress_line: bool,
    next_reminder_at: Instant,
    attempt_started_at: Instant,
    /// The hosts that were last reported not to be healthy.
    unhealthy_hosts: String,
}

impl Reporter {
    /// A reporter that prints as much as `request` asks for.
    pub fn new(request: &Request) -> Self {
        let announces_logs = request.supervision.log_dir.is_some();
        Self {
            verbosity: request.verbosity,
            announces_logs,
            has_roles: !request.role_names().is_empty(),
            has_progress_line: false,
            next_reminder_at: Instant::now() + FIRST_REMINDER_DELAY,
            attempt_started_at: Instant::now(),
            unhealthy_hosts: String::new(),
        }
    }

    /// Prints `event`, if it is worth a line.
    pub fn show(&mut self, event: &Event) {
        if matches!(event, Event::Started { .. }) {
            self.attempt_started_at = Instant::now();
            self.unhealthy_hosts.clear();
        }
        if matches!(event, Event::Restarting(_)) {
            self.next_reminder_at = Instant::now() + FIRST_REMINDER_DELAY;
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
            Event::Joined(id) => (1, format!("joined job {id}")),
            Event::Started { attempt: 0, hosts, ranks, .. } => {
                (1, format!("started {} on {hosts}", counted((*ranks).into(), "rank")))
            }
            Event::Started { attempt, hosts, ranks, .. } => {
                (0, format!("attempt {attempt}: {} on {hosts}", counted((*ranks).into(), "rank")))
            }
            Event::Warming(hosts)
                if *hosts == self.unhealthy_hosts && Instant::now() < self.next_reminder_at =>
            {
                return;
            }
            Event::Warming(hosts) => {
                self.unhealthy_hosts.clone_from(hosts);
                self.next_reminder_at = Instant::now() + REMINDER_INTERVAL;
                let waited = Duration::from_secs(self.attempt_started_at.elapsed().as_secs());
                let waited = humantime::format_duration(waited);
                let state = if self.has_roles { "ready" } else { "healthy" };
                (0, format!("waiting for {hosts} to become {state} ({waited})"))
            }
            Event::Ready(Some(endpoint)) => (-1, format!("ready at {endpoint}")),
            Event::Exited(exit) => (1, exit.to_string()),
            Event::Stopping { reason: Some(Reason::Restart), grace, .. } => {
                let grace = humantime::format_duration(*grace);
                (0, format!("restarting as asked: the ranks have {grace} to exit"))
            }
            Event::Stopping { reason: Some(Reason::TimeLimit), .. } => return,
            Event::Requeued(attempt) => (0, format!("requeued: {}", attempt.headline())),
            Event::Restarting(attempt)
                if attempt.reason == Some(Reason::Restart) && attempt.killed.is_empty() =>
            {
                return;
            }
            Event::Stopping {
                outcome: Outcome::Cancelled, kill_left_to_scheduler: true, ..
            } => (0, "stopping: the ranks have until the scheduler kills them".to_owned()),
            Event::Stopping { reason: Some(Reason::Stop), grace, .. } => {
                let grace = humantime::format_duration(*grace);
                (0, format!("stopping as asked: the ranks have {grace} to exit"))
            }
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
            Event::ReplicaFailed(failure) => (0, failure.to_string()),
            Event::Logs(folder) => {
                (i8::from(!self.announces_logs), format!("logs are in {}", folder.display()))
            }
            Event::Launcher(line) | Event::Detail(line) => (1, line.clone()),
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
        let line = format!("{ready}/{total} hosts ready, waiting for {}", escape::line(missing));
        let stderr = std::io::stderr();
        if missing.is_empty() {
            self.erase();
        } else if stderr.is_terminal() {
            // A line that wraps cannot be redrawn.
            let width = rustix::termios::tcgetwinsize(&stderr).map_or(0, |size| size.ws_col);
            let line: String =
                line.chars().take(if width == 0 { 79 } else { usize::from(width) - 1 }).collect();
            console::write_stderr(&format!("\r{line}\x1b[K"));
            self.has_progress_line = true;
        } else if Instant::now() >= self.next_reminder_at {
            self.next_reminder_at = Instant::now() + REMINDER_INTERVAL;
            console::note(line);
        }
    }

    fn erase(&mut self) {
        if std::mem::take(&mut self.has_progress_line) {
            console::write_stderr("\r\x1b[K");
        }
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        self.erase();
    }
}

/// Prints the lines that end a job.
pub fn print_report(report: &Report, request: &Request) {
    let message = report.message();
    let outcome = report.attempts.last().map(|attempt| attempt.outcome);
    let is_failure = !report.requeued
        && report.exit_code != 0
        && !matches!(outcome, Some(Outcome::Cancelled | Outcome::Finished));
    if message.is_empty() || !is_failure && request.verbosity < 0 {
        return;
    }
    if !is_failure {
        return console::note(report);
    }
    // A detached job's report goes to its record, where no exception can take its place.
    if python::is_the_caller() && !request.detach {
        return;
    }
    let mut error = Error::cluster(message);
    error.hint = report.hint().map(str::to_owned);
    console::error(&error);
    let explanation =
        request.diagnosis.as_ref().map(|diagnosis| diagnosis.explain(report.exit_code));
    if let Some(explanation) = explanation.filter(|text| !text.is_empty()) {
        console::write_stderr(&format!("{}\n", explanation.trim_end()));
    }
}
