//! One instance of a joined job: a relay between the head and this host's own agent.

mod search;

use std::sync::Arc;
use std::time::Duration;

use launch_runner_core::{Error, roster};

use self::search::{Found, Search};
use super::door::Line;
use super::{Lead, Summary};
use crate::crew::{Crew, Setup};
use crate::head::{Inbox, Input, Team, signals};
use crate::machine::{Cue, Time};
use crate::output::Console;
use crate::report::stacks;
use crate::wire::{News, Order, Why};
use crate::{Attempt, Event, Exit, Outcome, Report, Signal};

/// How often the head hears that this host is writing.
const WRITING_NOTICE: Duration = Duration::from_millis(200);

pub struct Member {
    setup: Arc<Setup>,
    crew: Crew,
    /// This host, once its agent has prepared it.
    own: roster::Member,
    uplink: Option<Line>,
    lead: Option<Lead>,
    /// When the head last spoke. Nothing is expected of it while it is suspended.
    heard: Option<Time>,
    head_timeout: Duration,
    ping_at: Time,
    wrote: bool,
    told_of_writing: Time,
    /// The agent has processes, or has not yet said that it has none.
    is_busy: bool,
    wants_own_stacks: bool,
    /// Why this instance leaves the job, if it does.
    parting: Option<Attempt>,
    interrupted: bool,
}

impl Member {
    pub fn new(setup: Arc<Setup>, console: Console) -> Self {
        Self {
            crew: Crew::new(Arc::clone(&setup), &setup.pool(), console),
            head_timeout: setup.settings.host_timeout,
            setup,
            own: roster::Member::default(),
            uplink: None,
            lead: None,
            heard: None,
            ping_at: Time::ZERO,
            wrote: false,
            told_of_writing: Time::ZERO,
            is_busy: false,
            wants_own_stacks: false,
            parting: None,
            interrupted: false,
        }
    }

    pub async fn run(mut self, inbox: &mut Inbox) -> Report {
        let ending = match self.enter(inbox).await {
            Ok(()) => self.serve(inbox).await,
            Err(attempt) => Err(attempt),
        };
        self.uplink = None;
        let mut report =
            ending.unwrap_or_else(|attempt| Report::new(&self.setup.id, vec![attempt]));
        if self.is_busy {
            self.order(&Order::Stop { stage: 0, why: Why::Cancel });
        }
        while self.is_busy {
            let input = inbox.next(self.ping_at).await;
            self.attend(input, inbox.now()).await;
        }
        self.crew.close(&mut report).await;
        if let Some(lead) = &mut self.lead {
            lead.control.finish(report.exit_code);
            lead.task.join_next().await;
        }
        report
    }

    /// Has the agent prepare this host, finds the head, and tells it how that went.
    async fn enter(&mut self, inbox: &mut Inbox) -> Result<(), Attempt> {
        self.crew.launch(&[0], true).await.map_err(Attempt::refused)?;
        let mut readiness = None;
        while readiness.is_none() {
            let input = inbox.next(self.ping_at).await;
            readiness = self.attend(input, inbox.now()).await;
            self.parting.clone().map_or(Ok(()), Err)?;
        }
        let refusal = match &readiness {
            Some(News::Refused(error)) => Some(error.clone().at(crate::os::hostname())),
            _ => None,
        };
        if refusal.is_none() {
            self.crew.tell(Event::Joining);
        }
        let mut search =
            std::pin::pin!(Search::new(Arc::clone(&self.setup), refusal.is_some()).run());
        let Found { line, lead } = loop {
            tokio::select! {
                found = &mut search => break found.map_err(|error| Attempt::refused(refusal.clone().unwrap_or(error)))?,
                input = inbox.next(self.ping_at) => {
                    self.attend(input, inbox.now()).await;
                    self.parting.clone().map_or(Ok(()), Err)?;
                }
            }
        };
        inbox.catch_up(self.ping_at);
        if let Some(News::Ready { facts, .. }) = &mut readiness {
            **facts = facts.numbers_only();
            facts.channel_address = Some(line.own_address);
        }
        readiness.iter().for_each(|news| line.sender.send(news));
        (self.uplink, self.lead, self.heard) = (Some(line), lead, Some(inbox.now()));
        self.parting = refusal.map(Attempt::refused);
        Ok(())
    }

    async fn serve(&mut self, inbox: &mut Inbox) -> Result<Report, Attempt> {
        let lost = |why: &str| {
            let error = Error::cluster(format!("the head is lost: {why}"))
                .hint("look at its own output, and at its host");
            Attempt { outcome: Outcome::HostLost, ..Attempt::refused(error) }
        };
        let why = loop {
            let silent_at = self.heard.map(|heard| heard + self.head_timeout);
            if silent_at.is_some_and(|at| inbox.now() >= at) {
                break format!(
                    "it has not spoken for {}",
                    humantime::format_duration(self.head_timeout)
                );
            }
            let deadline = silent_at.map_or(self.ping_at, |at| at.min(self.ping_at));
            let Some(uplink) = &mut self.uplink else { break String::new() };
            let order = tokio::select! {
                order = uplink.receiver.receive() => order,
                input = inbox.next(deadline) => {
                    if let Some(news) = self.attend(input, inbox.now()).await {
                        self.report(&news);
                    }
                    continue;
                }
            };
            inbox.catch_up(deadline);
            self.heard = self.heard.map(|_| inbox.now());
            match order {
                Ok(Order::Finish(report)) => return Ok(*report),
                Ok(Order::Exit) => break "it has given this host up".to_owned(),
                Ok(order) => self.obey(order, inbox.now()),
                Err(_) => break "its connection has closed".to_owned(),
            }
        };
        Err(self.parting.take().unwrap_or_else(|| lost(&why)))
    }

    /// Only orders that hold no command, path or variable are passed on.
    fn obey(&mut self, order: Order, now: Time) {
        match order {
            Order::Welcome(terms) => {
                self.head_timeout = terms.host_timeout.min(Duration::from_secs(u32::MAX.into()))
            }
            Order::Ping => {
                let writing = std::mem::take(&mut self.wrote);
                self.report(&News::Pong { writing });
            }
            Order::Tell(event) if !matches!(*event, Event::Logs(_) | Event::Output { .. }) => {
                self.crew.tell(*event)
            }
            Order::Begin(summary) => {
                if let Err(error) = self.begin(*summary) {
                    self.report(&News::Refused(error));
                }
            }
            Order::Stop { stage, .. } if self.crew.link(0).is_none() => {
                self.report(&News::Stopped { stage, survivors: Vec::new() });
            }
            Order::Suspend(suspended) => {
                self.heard = (!suspended).then_some(now);
                self.order(&order);
            }
            Order::Probe(_)
            | Order::Advance(_)
            | Order::Stop { .. }
            | Order::Kill
            | Order::Signal(_)
            | Order::Stacks => {
                self.order(&order);
            }
            _ => {}
        }
    }

    fn begin(&mut self, summary: Summary) -> Result<(), Error> {
        if self.is_busy {
            return Err(Error::cluster("the head has begun an attempt within another"));
        }
        let roster = summary.roster(&self.own)?;
        self.crew.hand_out(&roster, roster.joined_as.into_iter().map(|own| (own, 0)))?;
        self.is_busy = true;
        Ok(())
    }

    /// Takes something from this host, and gives what the head should hear of it.
    async fn attend(&mut self, input: Input, now: Time) -> Option<News> {
        if now >= self.ping_at {
            let settings = &self.setup.settings;
            self.ping_at =
                now + settings.host_timeout.min(settings.hang_timeout.unwrap_or(Duration::MAX)) / 4;
            self.order(&Order::Ping);
        }
        let cue = match (input, &self.lead) {
            (Input::Suspend, Some(lead)) => {
                lead.control.send(Input::Suspend);
                return None;
            }
            (Input::Suspend, None) => {
                signals::suspend(self.crew.links().cloned().collect()).await;
                return None;
            }
            (Input::Cue(cue), _) => cue,
            (input, _) => self.crew.sift(input).pop()?,
        };
        match (cue, &self.lead) {
            (Cue::News(_, News::Cancelled(signal)), _) => self.cancel(signal),
            (Cue::Wrote(_) | Cue::News(_, News::Pong { writing: true }), _) => {
                self.wrote = now < self.told_of_writing + WRITING_NOTICE;
                (!self.wrote)
                    .then(|| self.told_of_writing = now)
                    .map(|()| News::Pong { writing: true })
            }
            (Cue::News(_, news), _) => self.hear(news),
            (Cue::Lost { error, .. }, _) if self.uplink.is_none() && !self.is_busy => {
                Some(News::Refused(error))
            }
            (Cue::Lost { error, .. }, _) => {
                self.is_busy = false;
                self.report(&News::Leaving(error.message));
                Some(News::Stopped { stage: 0, survivors: Vec::new() })
            }
            // What the user asks of the head's instance is asked of the whole job.
            (cue @ (Cue::Signal(_) | Cue::AskStacks), Some(lead)) if !self.only_informs(&cue) => {
                lead.control.send(Input::Cue(cue));
                None
            }
            (Cue::Signal(signal), _) if signal.stops_the_job() => {
                if signal == Signal::Interrupt && std::mem::replace(&mut self.interrupted, true) {
                    self.order(&Order::Kill);
                }
                self.cancel(signal)
            }
            (Cue::Signal(signal), _) => {
                self.order(&Order::Signal(signal));
                None
            }
            (Cue::AskStacks, _) => {
                self.wants_own_stacks = true;
                self.order(&Order::Stacks);
                None
            }
            (Cue::Finish(code), _) => self.part(Outcome::Finished, code, News::Finished(code)),
            (Cue::OutputClosed, _) => self.part(Outcome::OutputClosed, 141, News::Finished(141)),
            _ => None,
        }
    }

    /// A scheduler sends such a signal to every instance, so none passes it to the others.
    fn only_informs(&self, cue: &Cue) -> bool {
        self.setup.settings.under_scheduler
            && matches!(cue, Cue::Signal(signal) if !signal.stops_the_job())
    }

    fn cancel(&mut self, signal: Signal) -> Option<News> {
        if let Some(lead) = &self.lead {
            lead.control.send(Input::Cue(Cue::Signal(signal)));
            return None;
        }
        self.part(Outcome::Cancelled, signal.exit_code(), News::Cancelled(signal))
    }

    fn part(&mut self, outcome: Outcome, exit_code: u8, news: News) -> Option<News> {
        self.parting.get_or_insert(Attempt { outcome, exit_code, ..Attempt::default() });
        Some(news)
    }

    fn hear(&mut self, news: News) -> Option<News> {
        match &news {
            News::Ready { facts, slots, .. } => {
                (self.own.name, self.own.slots) = (facts.hostname.clone(), *slots);
                self.own.facts.clone_from(facts);
            }
            News::Ports(free, busy) => {
                (self.own.facts.free_ports, self.own.facts.busy_ports) =
                    (free.clone(), busy.clone());
            }
            News::Ended(ended) => {
                self.crew.tell(Event::Exited(Exit {
                    host: self.own.name.clone(),
                    ..ended.exit.clone()
                }));
            }
            News::Stopped { stage: 0, .. } => self.is_busy = false,
            News::Stacks(found) if std::mem::take(&mut self.wants_own_stacks) => {
                let found =
                    found.iter().map(|(who, at)| (self.own.name.clone(), who.clone(), at.clone()));
                self.crew.tell(Event::Stacks(stacks::group(found.collect())));
            }
            News::Hello { .. } | News::Pong { .. } | News::InputTaken | News::Warning(_) => {
                return None;
            }
            _ => {}
        }
        Some(news)
    }

    fn order(&self, order: &Order) {
        self.crew.link(0).inspect(|link| link.send(order));
    }

    fn report(&self, news: &News) {
        self.uplink.iter().for_each(|uplink| uplink.sender.send(news));
    }
}
