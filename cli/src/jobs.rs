//! `launch ps`, `logs`, `stacks`, `restart` and `stop`.

use std::cmp::Reverse;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, UNIX_EPOCH};

use launch_plan::Caller;
use launch_plan::options::{self, Shown};
use launch_runner_core::{Error, escape};
use launch_supervisor::Supervision;
use launch_supervisor::jobs::{Record, Selection, State, Store};

use crate::{console, runners};

/// How many jobs that have ended are listed without `--all`.
const RECENT: usize = 10;
/// How long a command waits for a job before it says what for.
const NOTICE_DELAY: Duration = Duration::from_secs(3);

/// The records of the caller's jobs.
pub fn store(caller: &Caller) -> Result<Store, Error> {
    Ok(Store::of_user(&caller.env)?.with_backends(runners::find))
}

/// Passes a request from another machine to the head of the job `id`, and prints its reply.
pub fn relay(id: &OsStr, request: &OsStr, caller: &Caller) -> Result<u8, Error> {
    let reply = store(caller)?.relay(&id.to_string_lossy(), &request.to_string_lossy())?;
    console::print(reply + "\n").map(|()| 0)
}

/// The arguments of `launch ps`.
#[derive(clap::Args, Debug)]
pub struct PsArgs {
    /// List every job that has a record
    #[arg(short, long)]
    all: bool,
    /// Print the records as JSON
    #[arg(long)]
    json: bool,
}

/// Runs `launch ps`.
pub fn ps(args: PsArgs, caller: &Caller) -> Result<u8, Error> {
    let records = store(caller)?.list().into_iter().map(|record| (record.state(), record));
    let (mut over, mut jobs): (Vec<_>, Vec<_>) = records.partition(|(state, _)| state.is_over());
    over.sort_by_key(|(_, record)| Reverse(record.last_seen_ms()));
    jobs.extend(over.into_iter().take(if args.all { usize::MAX } else { RECENT }));
    // The record of a job that is starting may not have been written yet.
    let damaged = jobs.iter().filter(|(state, it)| it.is_damaged && *state != State::Starting);
    damaged.take(RECENT).for_each(|(_, record)| console::warn(record.damage()));
    if let Some(error) = jobs.iter().find_map(|(_, record)| record.scheduler_error()) {
        console::warn(format_args!(
            "the states of some jobs may be out of date: {}",
            error.message
        ));
    }
    if args.json {
        let described = jobs.iter().map(|(state, record)| {
            let mut value = serde_json::json!(record);
            value["state"] = serde_json::json!(state);
            if let Some(id) = record.scheduler_job() {
                value["scheduler_job"] = id.into();
            }
            value
        });
        return console::print_json(format_args!(
            "{:#}\n",
            described.collect::<serde_json::Value>()
        ))
        .map(|()| 0);
    }
    let mut rows =
        vec![["ID", "NAME", "STATE", "AGE", "RANKS", "HOSTS", "PROGRAM"].map(String::from)];
    rows.extend(jobs.into_iter().map(|(state, record)| row(state, record)));
    console::print(launch_cluster::table::render(&rows)).map(|()| 0)
}

fn row(state: State, record: Record) -> [String; 7] {
    let state = match (state, record.exit_code) {
        (_, Some(code)) => format!("exited {code}"),
        (State::Elsewhere, _) => format!("on {}", record.head),
        (other, _) => format!("{other:?}").to_lowercase(),
    };
    let began = UNIX_EPOCH + Duration::from_millis(record.started_ms.unsigned_abs());
    let age = humantime::format_duration(Duration::from_secs(
        began.elapsed().unwrap_or_default().as_secs(),
    ));
    let age = age.to_string().split(' ').next().unwrap_or_default().to_owned();
    let or_dash = |text: String| {
        if text.is_empty() { "-".to_owned() } else { escape::line(&text) }
    };
    let program = record.program.rsplit('/').next().unwrap_or_default().to_owned();
    [
        record.id,
        record.name.unwrap_or_default(),
        state,
        age,
        record.ranks.to_string(),
        record.hosts,
        program,
    ]
    .map(or_dash)
}

/// The arguments of `launch logs`.
#[derive(clap::Args, Debug)]
pub struct LogsArgs {
    /// Go on until the job has ended
    #[arg(short, long)]
    follow: bool,
    /// Show only these ranks' or roles' output: 0,4-7
    #[arg(long, value_name = "RANKS", value_parser = options::shown)]
    show: Option<Shown>,
    /// Show only this attempt's output; the first is 0
    #[arg(long, value_name = "N")]
    attempt: Option<u32>,
    /// Show only the last N lines
    #[arg(short = 'n', long, value_name = "N")]
    tail: Option<u64>,
    /// Begin each line with its time, in UTC
    #[arg(short, long)]
    timestamps: bool,
    #[command(flatten)]
    job: JobArgs,
}

/// Runs `launch logs`.
pub fn logs(args: LogsArgs, caller: &Caller) -> Result<u8, Error> {
    let mut settings = Supervision::default();
    args.show.inspect(|shown| shown.apply(&mut settings));
    settings.color = console::stdout_takes_color();
    let record = args.job.find(caller)?;
    check_roles(&record, &settings)?;
    let mut selection = Selection::default();
    selection.follow = args.follow;
    selection.attempt = args.attempt;
    selection.tail = args.tail;
    selection.timestamps = args.timestamps;
    if let Some(number) = args.attempt.filter(|_| !args.follow || record.state().is_over()) {
        check_attempt(&record, number)?;
    }
    if args.timestamps && record.lacks_times() {
        console::warn("these logs have no times: an older release of launch wrote them");
    }
    record.replay(&settings, &selection)?;
    if let Some(number) = args.attempt {
        let attempt = record.attempts().into_iter().find(|attempt| attempt.number == number);
        if let Some(summary) = attempt.and_then(|attempt| attempt.summary) {
            console::note(format_args!("attempt {number}: {summary}"));
        }
    }
    record.gaps().iter().for_each(console::warn);
    Ok(0)
}

/// The record of a job of roles has their names in place of a program's.
fn check_roles(record: &Record, settings: &Supervision) -> Result<(), Error> {
    let is_known = |name: &str| record.program.split(',').any(|known| known == name);
    match settings.show_roles.iter().find(|(shown, _)| !is_known(&shown.role)) {
        None => Ok(()),
        Some((shown, _)) => {
            Err(Error::usage(format!("--show: job {} has no role {}", record.id, shown.role)).hint(
                format!("it runs {}; ranks are written as 0,4-7", escape::line(&record.program)),
            ))
        }
    }
}

fn check_attempt(record: &Record, number: u32) -> Result<(), Error> {
    let Some(last) = record.attempts().last().map(|last| last.number) else { return Ok(()) };
    // An attempt's first output is logged before its start is.
    let has_output = |logs: &PathBuf| logs.join(format!("attempt-{number}")).exists();
    if number <= last || record.logs.as_ref().is_some_and(has_output) {
        return Ok(());
    }
    Err(Error::usage(format!("job {} has no attempt {number}", record.id))
        .hint(format!("attempts count from 0, and its latest is {last}")))
}

/// The argument that names a job.
#[derive(clap::Args, Debug)]
pub struct JobArgs {
    /// A job's name, or the start of its id
    job: String,
}

impl JobArgs {
    /// The job's record.
    pub fn find(&self, caller: &Caller) -> Result<Record, Error> {
        store(caller)?.find(&self.job)
    }
}

/// Runs `launch stacks`.
pub fn stacks(args: JobArgs, caller: &Caller) -> Result<u8, Error> {
    let answer = args.find(caller)?.stacks()?;
    if answer.stacks.is_empty() {
        console::note("no rank is running");
    }
    let groups = answer.stacks.iter().map(|group| format!("{group}\n"));
    // It comes last, since the stacks may fill the screen.
    let verdict = answer.verdict.map(|verdict| format!("verdict: {verdict}\n"));
    console::print_escaped(groups.chain(verdict).collect::<String>()).map(|()| 0)
}

/// Runs `launch restart`.
pub fn restart(args: JobArgs, caller: &Caller) -> Result<u8, Error> {
    let record = args.find(caller)?;
    let (id, (waiting, done)) = (record.id.clone(), mpsc::channel::<()>());
    // Without this thread there is only no notice.
    let _notice = std::thread::Builder::new().spawn(move || {
        if done.recv_timeout(NOTICE_DELAY) == Err(RecvTimeoutError::Timeout) {
            console::note(format_args!("waiting for {id} to restart"));
        }
    });
    let attempt = record.restart()?;
    drop(waiting);
    console::note(format_args!(
        "job {} has restarted: attempt {} runs on {}",
        record.id, attempt.number, attempt.host_list
    ));
    Ok(0)
}

/// The arguments of `launch stop`.
#[derive(clap::Args, Debug)]
pub struct StopArgs {
    /// Each job's name, or the start of its id
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<String>,
}

/// Runs `launch stop`. The jobs stop at the same time, and an error about one spares no other.
pub fn stop(args: StopArgs, caller: &Caller) -> Result<u8, Error> {
    let store = store(caller)?;
    let (mut code, mut stopping) = (0, Vec::new());
    let mut fail = |error: Error| {
        console::error(&error);
        code = code.max(error.exit_code());
    };
    // All are looked up first, since a name means another job once its own has stopped.
    let found: Vec<_> = args.jobs.iter().map(|job| store.find(job)).collect();
    let (results, stopped) = mpsc::channel();
    for record in found {
        match record {
            Ok(record) if stopping.iter().any(|id| id == record.own_id()) => {}
            Ok(record) => {
                let (id, results) = (record.own_id().to_owned(), results.clone());
                let stop = move || results.send((record.stop(), record.own_id().to_owned()));
                match std::thread::Builder::new().spawn(stop) {
                    Ok(_) => stopping.push(id),
                    Err(error) => fail(
                        Error::cluster(format!("cannot start a thread to stop {id}: {error}"))
                            .hint("check `ulimit -u`"),
                    ),
                }
            }
            Err(error) => fail(error),
        }
    }
    drop(results);
    let mut delay = NOTICE_DELAY;
    loop {
        match stopped.recv_timeout(delay) {
            Ok((result, id)) => {
                stopping.retain(|other| *other != id);
                result.unwrap_or_else(&mut fail);
            }
            Err(RecvTimeoutError::Timeout) => {
                console::note(format_args!("waiting for {} to stop", stopping.join(", ")));
                delay = Duration::MAX;
            }
            Err(RecvTimeoutError::Disconnected) => return Ok(code),
        }
    }
}
