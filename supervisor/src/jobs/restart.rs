//! The head's side of `launch restart`: asking for a new attempt, and waiting for it.

use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use super::AttemptStatus;
use crate::head::Control;
use crate::model::{Event, Phase};

/// The output of the first ranks can be seen a moment before all have started.
const FIRST_START_TIMEOUT: Duration = Duration::from_secs(2);

/// Gives the attempt that has started, or why none has.
pub fn restart(control: &Control) -> Result<AttemptStatus, String> {
    let events = control.subscribe();
    let snapshot = control.snapshot();
    if snapshot.ranks == 0 && snapshot.attempts.is_empty() && !starts_soon(&events) {
        return Err("its ranks have not started yet".to_owned());
    }
    // Between two attempts, the one that is about to start has today's code already.
    let snapshot = control.snapshot();
    let next = snapshot.attempts.last().map_or(0, |last| last.number + 1);
    let is_between = matches!(snapshot.phase, Phase::Starting | Phase::Queued);
    let wanted = if is_between { next } else { next + 1 };
    control.restart();
    for event in events {
        match event {
            Event::Started { attempt, hosts, ranks } if attempt >= wanted => {
                return Ok(AttemptStatus::started(attempt, &hosts, ranks));
            }
            Event::Restarting(attempt) if attempt.number >= wanted => {
                return Err(format!("attempt {} ended: {}", attempt.number, attempt.headline()));
            }
            Event::Ended { report, .. } => {
                let why = report.attempts.last().map(|last| last.headline()).unwrap_or_default();
                return Err(format!("it has ended: {why}"));
            }
            _ => {}
        }
    }
    Err("it has ended".to_owned())
}

fn starts_soon(events: &Receiver<Event>) -> bool {
    let deadline = Instant::now() + FIRST_START_TIMEOUT;
    let next = || events.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok();
    std::iter::from_fn(next).any(|it| matches!(it, Event::Started { .. } | Event::Restarting(_)))
}
