//! A job's status as lines of text.

use launch_runner_core::escape;
use launch_supervisor::jobs::{AttemptStatus, State, Status};

use super::table::{self, Column};
use super::{ranks, units};

/// The rows for ranks in text that may scroll.
const RANK_ROWS: usize = 16;

/// What the text has to fit into.
#[derive(Clone, Copy)]
pub struct Space {
    pub columns: usize,
    /// `None` if it may scroll. Then every attempt is shown, and no sentence is cut.
    pub rows: Option<usize>,
}

impl Space {
    /// The columns of a file or a pipe.
    pub const WIDE: usize = 120;
}

pub fn lines(status: &Status, now_ms: i64, space: Space) -> Vec<String> {
    let details = &status.details;
    let sentences = [
        Some(headline(status, now_ms)),
        details.time.and_then(units::goodput),
        status.incomplete.clone(),
    ];
    let sentences = sentences.into_iter().flatten().map(|sentence| escape::line(&sentence));
    let mut lines = Vec::from_iter(sentences.flat_map(|it| wrap(&it, space.columns)));

    // Each table has an empty line and a heading. The ranks leave a third of the rest to attempts.
    let left = space.rows.map(|rows| rows.saturating_sub(lines.len() + 4));
    let rank_rows = left.map_or(RANK_ROWS, |left| left - details.attempts.len().min(left / 3));
    let ranks = ranks::lines(&details.ranks, rank_rows, space.columns);
    let attempt_rows = left.map_or(usize::MAX, |left| (left + 1).saturating_sub(ranks.len()));
    let first = details.attempts.len().saturating_sub(attempt_rows);
    let width = space.rows.map_or(usize::MAX, |_| space.columns);
    let attempts =
        attempts(details.attempts.get(first..).unwrap_or_default(), status, now_ms, width);
    for table in [attempts, ranks].into_iter().filter(|table| !table.is_empty()) {
        lines.push(String::new());
        lines.extend(table);
    }
    lines.truncate(space.rows.unwrap_or(usize::MAX));
    lines
}

fn headline(status: &Status, now_ms: i64) -> String {
    let name = status.name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
    let age = between(status.started_ms, status.ended_ms.unwrap_or(now_ms));
    let state = match (status.state, status.exit_code, status.details.phase.as_deref()) {
        (_, Some(code), _) => format!("exited {code} after {age}"),
        (State::Lost, ..) => "is lost: its head was killed, or has stopped responding".to_owned(),
        (State::Queued, ..) => {
            let reason = status.queue_reason.as_ref().map(|reason| format!(" ({reason})"));
            format!("is queued{}, and began {age} ago", reason.unwrap_or_default())
        }
        (_, _, Some("stopping")) => format!("is stopping its ranks, and began {age} ago"),
        (State::Starting, ..) | (_, _, Some("starting")) => {
            format!("is starting its ranks, and began {age} ago")
        }
        _ => format!("has been running for {age}"),
    };
    let known_as = status.scheduler_job.as_ref().map(|id| format!("; the scheduler's job is {id}"));
    format!("job {}{name} {state}{}", status.id, known_as.unwrap_or_default())
}

fn attempts(all: &[AttemptStatus], status: &Status, now_ms: i64, width: usize) -> Vec<String> {
    let is_running = |attempt: &AttemptStatus| attempt.outcome.is_none() && !status.state.is_over();
    let took = |attempt: &AttemptStatus| match (attempt.seconds, attempt.started_ms) {
        (Some(seconds), _) => units::time(seconds),
        (None, Some(began)) if is_running(attempt) => between(began, now_ms),
        _ => String::new(),
    };
    let end = |attempt: &AttemptStatus| match (&attempt.summary, &attempt.verdict) {
        (Some(summary), Some(verdict)) if !summary.contains(verdict) => {
            format!("{summary}: {verdict}")
        }
        (Some(summary), _) => summary.clone(),
        _ if is_running(attempt) => "running".to_owned(),
        _ => "not recorded".to_owned(),
    };
    let age = |it: &AttemptStatus| it.started_ms.map(|ms| format!("{} ago", between(ms, now_ms)));
    let hosts = |it: &AttemptStatus| table::clip(&escape::line(&it.host_list), 24);
    let columns = vec![
        Column::text("ATTEMPT", all.iter().map(|it| it.number.to_string()), usize::MAX),
        Column::numbers("BEGAN", all.iter().map(|it| age(it).unwrap_or_default())),
        Column::numbers("TOOK", all.iter().map(took)),
        Column::text("HOSTS", all.iter().map(hosts), 12),
        Column::text("OUTCOME", all.iter().map(|it| escape::line(&end(it))), 24),
    ];
    table::lines(columns, width)
}

fn between(earlier_ms: i64, later_ms: i64) -> String {
    units::time(later_ms.saturating_sub(earlier_ms) as f64 / 1000.0)
}

/// Breaks a sentence between its words.
fn wrap(sentence: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in sentence.split(' ') {
        let fits = |line: &&mut String| line.chars().count() + word.chars().count() < width;
        match lines.last_mut().filter(fits) {
            Some(line) => line.extend([" ", word]),
            None => lines.push(word.to_owned()),
        }
    }
    lines
}
