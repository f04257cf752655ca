//! Compares a job's hosts, to find what would break the job before it runs.
//!
//! A [`Check`] adds its questions to a host's preparation, [`gather`](crate::gather) answers them
//! there, and [`Check::report`] judges the answers.

mod inspect;
mod judge;
mod reach;
mod render;

use std::net::IpAddr;
use std::sync::Arc;

pub(crate) use inspect::answer;
use inspect::{Inspection, PYTHON_TOPIC, TOPIC};
use launch_runner_core::facts::{HostFacts, Vendor};
use launch_runner_core::process::{Need, Preparation};
use launch_runner_core::roster::{HostPlans, Planner, Roster};
use launch_runner_core::{Error, Host};
use serde::Serialize;

use crate::filter::Selection;
use crate::network::Interfaces;

/// What to look at on each host.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Check {
    /// The interfaces that the job would use.
    pub interfaces: Interfaces,
    /// What the filters leave. A device that they take away may be held by someone else.
    pub selection: Selection,
    /// The user named the interpreter, so a job cannot do without it.
    pub needs_python: bool,
}

/// What a check found. `Display` gives a table and the findings, 80 columns wide.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Nothing was found that would break a job.
    pub ok: bool,
    hosts: Vec<Examined>,
    /// What is wrong, worst first.
    pub findings: Vec<Finding>,
}

/// One thing that is wrong, on one or more hosts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// How much it matters.
    pub severity: Severity,
    /// What it is about.
    pub subject: Subject,
    /// The hosts that have it.
    pub hosts: Vec<String>,
    /// What it is.
    pub message: String,
    /// The cure.
    pub hint: Option<String>,
}

/// How much a [`Finding`] matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Severity {
    /// It would break a job.
    Error,
    /// It is odd, and may.
    Warning,
}

/// What a [`Finding`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Subject {
    /// The host cannot be reached, or cannot get ready.
    Host,
    /// The interpreter.
    Python,
    /// The installed frameworks.
    Frameworks,
    /// The accelerators, their driver, and who holds them.
    Devices,
    /// Free space in `/dev/shm`.
    SharedMemory,
    /// The limit on open files.
    OpenFiles,
    /// The limit on locked memory.
    LockedMemory,
    /// The clock.
    Clock,
    /// Whether hosts reach each other.
    Network,
}

/// One host. Without `seen`, it did not answer, or could not get ready.
#[derive(Clone, Debug, Serialize)]
struct Examined {
    name: String,
    ready: bool,
    #[serde(flatten)]
    seen: Option<Seen>,
}

#[derive(Clone, Debug, Serialize)]
struct Seen {
    slots: Option<u32>,
    vendor: Option<Vendor>,
    devices: Vec<String>,
    clock_ahead_ms: i64,
    interface: Option<String>,
    address: Option<IpAddr>,
    /// The hosts that it tried and did not reach.
    unreached: Vec<String>,
    #[serde(flatten)]
    inspection: Inspection,
}

impl Check {
    /// A planner that prepares hosts as `job` does, and asks this check's questions too. The
    /// executable that `job` needs is taken for its Python, and a host that lacks it still answers.
    pub fn planner(&self, job: Arc<dyn Planner>) -> Arc<dyn Planner> {
        Arc::new(Asking { check: self.clone(), job })
    }

    /// Judges the answers of a survey made with [`planner`](Self::planner).
    pub fn report(&self, survey: Vec<(Host, Result<HostFacts, Error>)>) -> Report {
        let mut findings = judge::Findings::default();
        let mut hosts = Vec::new();
        let mut roster = Roster::default();
        for (place, (mut host, facts)) in survey.into_iter().enumerate() {
            // A host that the scheduler chose has no name until it is ready.
            if host.name.is_empty() {
                host.name = format!("host{place}");
            }
            let seen = facts.and_then(|facts| {
                let seen = Seen::new(&host, &facts)?;
                roster.members.push(reach::member(place, &host, facts));
                Ok(seen)
            });
            let seen =
                seen.map_err(|error| findings.failure(&host.name, Subject::Host, error)).ok();
            hosts.push(Examined { name: host.name, ready: seen.is_some(), seen });
        }
        reach::judge(&self.interfaces, &roster, &mut hosts, &mut findings);
        judge::hosts(self, &hosts, &mut findings);
        let findings = findings.finish();
        let ok = findings.iter().all(|finding| finding.severity != Severity::Error);
        Report { ok, hosts, findings }
    }
}

impl Seen {
    fn new(host: &Host, facts: &HostFacts) -> Result<Self, Error> {
        let note = facts.notes.get(TOPIC).and_then(|note| serde_json::from_str(note).ok());
        let inspection = note.ok_or_else(|| {
            Error::cluster("its agent did not answer the check")
                .hint("install the same version of launch on every host")
        })?;
        Ok(Self {
            slots: host.slots,
            vendor: facts.vendor,
            devices: facts.devices.iter().map(|device| device.id.clone()).collect(),
            clock_ahead_ms: facts.clock_ahead_ms,
            interface: None,
            address: None,
            unreached: Vec::new(),
            inspection,
        })
    }
}

struct Asking {
    check: Check,
    job: Arc<dyn Planner>,
}

impl Planner for Asking {
    fn prepare(&self, listed_at: usize) -> Preparation {
        let mut preparation = self.job.prepare(listed_at);
        let topics = &mut preparation.facts.topics;
        topics.push(TOPIC.to_owned());
        for need in std::mem::take(&mut preparation.needs) {
            if let Need::Executable(pythons) = need {
                topics
                    .extend(pythons.iter().map(|path| format!("{PYTHON_TOPIC}{}", path.display())));
            }
        }
        preparation
    }

    fn slots(&self, listed_at: usize, facts: &HostFacts) -> Result<u32, Error> {
        self.job.slots(listed_at, facts)
    }

    fn probes(&self, roster: &Roster) -> Vec<Vec<Vec<IpAddr>>> {
        reach::probes(&self.check.interfaces, roster)
    }

    fn plan<'a>(&'a self, roster: &'a Roster) -> Result<HostPlans<'a>, Error> {
        self.job.plan(roster)
    }
}
