//! The options for time limits, restarts and output.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args, ColorChoice, ValueHint};
use launch_runner_core::supervision::Stdin;

use super::headings::{OUTPUT, SUPERVISION};
use super::values::{self, Shown};
use crate::watching::{HangTimeout, Progress};
use crate::{Caller, CheckpointSignal, Request};

/// The options that say when a job is stopped or started again.
#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = SUPERVISION)]
pub struct SupervisionOptions {
    /// Time between SIGTERM and SIGKILL [30s]
    #[arg(long, value_name = "D", value_parser = values::duration)]
    grace: Option<Duration>,
    /// Give up a host that is silent this long [60s]
    #[arg(long, value_name = "D", value_parser = values::positive_duration)]
    host_timeout: Option<Duration>,
    /// Lines that show progress; a group is the step: 'step (\d+)'
    #[arg(long, value_name = "REGEX", value_parser = progress)]
    progress: Option<Progress>,
    /// Show stacks and stop after this long with no output or progress
    #[arg(long, value_name = "D|auto", value_parser = HangTimeout::parse)]
    hang_timeout: Option<HangTimeout>,
    /// Stop the job after this long
    #[arg(long, value_name = "D", value_parser = values::duration)]
    timeout: Option<Duration>,
    /// Start all ranks again after a failure [0]
    #[arg(long, value_name = "N")]
    max_restarts: Option<u32>,
    /// The longest wait before a restart [1m]
    #[arg(long, value_name = "D", value_parser = values::duration)]
    restart_backoff: Option<Duration>,
    /// Exit codes that end the job: 2,64-78
    #[arg(long, value_name = "CODES", value_parser = values::exit_codes)]
    no_restart_on: Vec<std::vec::Vec<u8>>,
    /// Serve the job's status to Prometheus; a bare port is on loopback
    #[arg(long, value_name = "ADDR:PORT", value_parser = values::listening_address)]
    metrics: Option<(String, u16)>,
    /// Run this at each start, failure, restart, requeue and end
    #[arg(long, value_name = "SHELL")]
    on_event: Option<OsString>,
    /// Return once the ranks have started
    #[arg(long)]
    detach: bool,
    /// Hand the whole job to the scheduler, and return
    #[arg(long, conflicts_with_all = ["detach", "discover"])]
    submit: bool,
    /// Go on in a new allocation when this one is ended [0]
    #[arg(long, value_name = "N")]
    requeue: Option<u32>,
    /// Warn the ranks of the time limit [with --requeue: TERM@2m]
    #[arg(long, value_name = "SIG@D", value_parser = checkpoint_signal)]
    checkpoint_signal: Option<(CheckpointSignal, Duration)>,
    /// A name for status, logs, stop and the like
    #[arg(long, value_name = "NAME", value_parser = values::job_name)]
    #[arg(alias = "job-name", short_alias = 'J')]
    name: Option<String>,
}

impl SupervisionOptions {
    /// Puts these options into `request`.
    pub fn apply(&self, request: &mut Request) {
        let supervision = &mut request.supervision;
        supervision.grace = self.grace.unwrap_or(supervision.grace);
        supervision.leave_kill_to_scheduler = self.grace.is_none();
        supervision.host_timeout = self.host_timeout.unwrap_or(supervision.host_timeout);
        if let Some(pattern) = &self.progress {
            pattern.apply(supervision);
        }
        if let Some(limit) = self.hang_timeout {
            limit.apply(supervision);
        }
        // Zero turns a limit off, which is how a flag overrides one in the settings file.
        supervision.timeout = self.timeout.filter(|limit| !limit.is_zero());
        supervision.max_restarts = self.max_restarts.unwrap_or(supervision.max_restarts);
        supervision.restart_backoff = self.restart_backoff.unwrap_or(supervision.restart_backoff);
        supervision.no_restart_on.extend(self.no_restart_on.iter().flatten());
        supervision.no_restart_on.sort_unstable();
        supervision.no_restart_on.dedup();
        request.metrics.clone_from(&self.metrics);
        request.on_event = self.on_event.clone().filter(|commands| !commands.is_empty());
        request.detach = self.detach;
        request.submit = self.submit;
        request.requeue = self.requeue.unwrap_or(request.requeue);
        request.checkpoint_signal = self.checkpoint_signal;
        request.name = self.name.clone().or(request.name.take());
    }

    /// `--grace`, `--host-timeout` or `--restart-backoff`, if one was given. A request holds only
    /// their values, so it cannot tell a default from the user's choice.
    pub(super) fn explicit_time_option(&self) -> Option<&'static str> {
        let options = [
            (self.grace, "--grace"),
            (self.host_timeout, "--host-timeout"),
            (self.restart_backoff, "--restart-backoff"),
        ];
        options.into_iter().find_map(|(value, name)| value.map(|_| name))
    }
}

/// The options that say what is printed, and how.
#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = OUTPUT)]
pub struct OutputOptions {
    /// The label of each line ['[{host}:{rank}] ']
    #[arg(long, value_name = "TEMPLATE", value_parser = values::prefix)]
    prefix: Option<String>,
    /// Show only these ranks' or roles' output: 0,4-7
    #[arg(long, value_name = "RANKS", value_parser = values::shown)]
    show: Option<Shown>,
    /// Give stdin to this rank, or all, or none
    #[arg(long, value_name = "RANK", value_parser = stdin)]
    stdin: Option<Stdin>,
    /// Keep each rank's output, and a report, here
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    log_dir: Option<PathBuf>,
    /// Add nothing to the ranks' output but errors
    #[arg(short, long, conflicts_with = "verbose")]
    quiet: bool,
    /// Say what is going on
    #[arg(short, long, action = ArgAction::Count)]
    verbose: u8,
    /// auto, always or never
    #[arg(long, value_name = "WHEN", hide_possible_values = true, ignore_case = true)]
    color: Option<ColorChoice>,
    /// Print the plan; contact no host
    #[arg(long)]
    dry_run: bool,
    /// Print the plan, or the final report, as JSON
    #[arg(long)]
    json: bool,
}

impl OutputOptions {
    /// Puts these options into `request`.
    pub fn apply(&self, request: &mut Request, caller: &Caller) {
        let supervision = &mut request.supervision;
        supervision.prefix = self.prefix.clone().or(supervision.prefix.take());
        if let Some(shown) = &self.show {
            shown.apply(supervision);
        }
        supervision.stdin = self.stdin.unwrap_or(supervision.stdin);
        if let Some(folder) = &self.log_dir {
            supervision.log_dir = Some(caller.path(folder));
        }
        request.color = match self.color {
            Some(ColorChoice::Always) => Some(true),
            Some(ColorChoice::Never) => Some(false),
            Some(ColorChoice::Auto) | None => None,
        };
        request.verbosity =
            if self.quiet { -1 } else { self.verbose.try_into().unwrap_or(i8::MAX) };
        request.dry_run = self.dry_run;
        request.json = self.json;
    }
}

fn progress(text: &str) -> Result<Progress, String> {
    Progress::parse(text).map_err(|problem| format!("expected a regular expression: {problem}"))
}

fn checkpoint_signal(text: &str) -> Result<(CheckpointSignal, Duration), &'static str> {
    const EXPECTED: &str = "expected TERM, USR1 or USR2, an @ and a duration, such as USR1@5m";
    let (name, before) = text.split_once('@').ok_or(EXPECTED)?;
    let name = name.trim().to_ascii_uppercase();
    let signal = match name.strip_prefix("SIG").unwrap_or(&name) {
        "TERM" => CheckpointSignal::Term,
        "USR1" => CheckpointSignal::Usr1,
        "USR2" => CheckpointSignal::Usr2,
        _ => return Err(EXPECTED),
    };
    Ok((signal, values::positive_duration(before).map_err(|_| EXPECTED)?))
}

fn stdin(text: &str) -> Result<Stdin, &'static str> {
    match text {
        "all" => Ok(Stdin::All),
        "none" => Ok(Stdin::Nobody),
        rank => rank.parse().map(Stdin::Rank).map_err(|_| "expected a rank, all or none"),
    }
}
