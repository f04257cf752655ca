//! The JSON form of an event, and which of the supervisor's events have one.

use launch_runner_core::escape;
use launch_supervisor::jobs::{AttemptStatus, wall_clock_ms};
use launch_supervisor::{Attempt, Event, Outcome, Report};
use serde::Serialize;

/// The version of the format. Adding a field does not change it.
const VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Message {
    version: u32,
    pub event: &'static str,
    /// How many events came before. Whoever sends the message counts them.
    pub sequence: u32,
    time_ms: i64,
    id: Option<String>,
    name: Option<String>,
    /// The job's, at its end.
    pub exit_code: Option<u8>,
    /// The event in one line.
    text: String,
    attempt: Option<AttemptStatus>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub report: Option<Report>,
    /// All that `launch` prints about a job's end or about an error, but for the hint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
}

impl Message {
    /// An event that is about no job.
    pub fn new(event: &'static str, text: String) -> Self {
        Self {
            version: VERSION,
            event,
            sequence: 0,
            time_ms: wall_clock_ms(),
            id: None,
            name: None,
            exit_code: None,
            text,
            attempt: None,
            report: None,
            message: None,
            hint: None,
        }
    }

    pub fn line(&self) -> String {
        // Its keys are all text, so it cannot fail.
        escape::json(&serde_json::to_string(self).unwrap_or_default()) + "\n"
    }
}

/// Turns one job's events into messages.
pub struct Translator {
    pub id: String,
    name: Option<String>,
    last_ended: Option<u32>,
}

impl Translator {
    pub fn new(id: &str, name: Option<&str>) -> Self {
        Self { id: id.to_owned(), name: name.map(str::to_owned), last_ended: None }
    }

    pub fn translate(&mut self, event: &Event) -> Vec<Message> {
        match event {
            Event::Started { attempt, hosts, ranks, .. } => {
                let started =
                    self.message("start", &format!("attempt {attempt} has started on {hosts}"));
                let attempt = Some(AttemptStatus::started(*attempt, hosts, *ranks));
                vec![Message { attempt, ..started }]
            }
            Event::Restarting(attempt) => self.after(Some(attempt), "restart", "restarting", None),
            Event::ReplicaFailed(failure) => {
                vec![self.message("replica_failure", &failure.headline())]
            }
            Event::Requeued(attempt) => self.after(Some(attempt), "requeue", "requeued", None),
            Event::Ended { report, .. } if report.requeued => {
                self.after(report.attempts.last(), "requeue", "requeued", None)
            }
            Event::Ended { report, .. } => {
                let code = report.exit_code;
                self.after(report.attempts.last(), "end", &format!("exited {code}"), Some(code))
            }
            _ => Vec::new(),
        }
    }

    /// An event of the job that is about no attempt.
    pub fn message(&self, event: &'static str, text: &str) -> Message {
        let text = format!("job {}: {text}", self.name.as_ref().unwrap_or(&self.id));
        Message { id: Some(self.id.clone()), name: self.name.clone(), ..Message::new(event, text) }
    }

    /// The failure of `attempt`, if that is news, and then `event`.
    fn after(
        &mut self,
        attempt: Option<&Attempt>,
        event: &'static str,
        what: &str,
        exit_code: Option<u8>,
    ) -> Vec<Message> {
        use Outcome::{Error, Failed, HostLost, Hung, TimedOut};
        let is_new_failure = attempt.is_some_and(|attempt| {
            let is_new = self.last_ended.replace(attempt.number) != Some(attempt.number);
            is_new && matches!(attempt.outcome, Failed | HostLost | Error | TimedOut | Hung)
        });
        let why = attempt.map(Attempt::headline).unwrap_or_default();
        let about = |event, text: &str| Message {
            attempt: attempt.map(AttemptStatus::ended),
            ..self.message(event, text)
        };
        let failure = is_new_failure.then(|| about("failure", &why));
        let last = Message { exit_code, ..about(event, &format!("{what}: {why}")) };
        failure.into_iter().chain([last]).collect()
    }
}
