//! Shortening what every member is sent, so that the traffic does not grow with the square of the
//! job's size. The head's own instance gets all of it.

use crate::model::text::cut;
use crate::model::{Attempt, Event, Report};

/// Lists of hosts or ranks are left out of an attempt on more hosts than this.
const MAX_HOSTS_LISTED: usize = 64;
const MAX_TEXT_BYTES: usize = 2 << 10;
const MAX_STACKS: usize = 2;

/// `event` as the other members get it, if they do.
pub fn event(mut event: Event) -> Option<Event> {
    match &mut event {
        // Another member asks only for the stacks of its own processes.
        Event::Stacks(_) | Event::Verdict(_) => return None,
        Event::Slow(ranks) => ranks.truncate(MAX_HOSTS_LISTED),
        Event::Started { hosts: text, .. }
        | Event::Waiting { missing: text, .. }
        | Event::Warming(text)
        | Event::Warning(text)
        | Event::Notice(text) => *text = cut(text, MAX_TEXT_BYTES),
        Event::Restarting(it) | Event::Requeued(it) => attempt(it),
        _ => {}
    }
    Some(event)
}

pub fn report(mut report: Report) -> Report {
    report.attempts.iter_mut().for_each(attempt);
    report
}

fn attempt(it: &mut Attempt) {
    if it.hosts.len() <= MAX_HOSTS_LISTED {
        return;
    }
    for names in [&mut it.hosts, &mut it.lost_hosts, &mut it.unconfirmed, &mut it.survivors] {
        names.truncate(if names.len() > MAX_HOSTS_LISTED { 0 } else { MAX_HOSTS_LISTED });
    }
    for ranks in [&mut it.followers, &mut it.stopped, &mut it.killed] {
        ranks.clear();
    }
    it.replicas.clear();
    it.replica_failures.clear();
    it.stacks.truncate(MAX_STACKS);
    it.stacks.retain(|group| group.to_string().len() <= MAX_TEXT_BYTES);
    if let Some(error) = &mut it.error {
        error.message = cut(&error.message, MAX_TEXT_BYTES);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::{ToAgent, codec};

    /// The bytes that one member is sent for a restart of a job of `hosts` hosts, and for its end.
    fn bytes_sent(hosts: u32) -> usize {
        let names: Vec<_> = (0..hosts).map(|it| format!("pod-{:x}", it * 7919)).collect();
        let stopped = (1..8 * hosts).collect();
        let failed = Attempt { hosts: names.clone(), stopped, ..Attempt::default() };
        let started = Event::Started { attempt: 1, hosts: names.join(","), ranks: 8 * hosts };
        let mut frames = Vec::new();
        for it in [Event::Restarting(Box::new(failed.clone())), started] {
            codec::frame(&ToAgent::Event(Box::new(event(it).unwrap())), &mut frames);
        }
        codec::frame(&report(Report::new("a", vec![failed])), &mut frames);
        frames.len()
    }

    #[test]
    fn what_a_member_is_sent_does_not_grow_with_the_job() {
        assert!(bytes_sent(4096) <= bytes_sent(512) + 8, "{}", bytes_sent(4096));
    }

    #[test]
    fn a_small_jobs_members_get_everything() {
        let attempt = Attempt { hosts: vec!["a".into()], stopped: vec![1], ..Attempt::default() };
        let whole = Report::new("a", vec![attempt]);
        assert_eq!(report(whole.clone()), whole);
    }
}
