//! Turns a resolved job and its hosts' facts into the processes of each host.

mod grant;
mod layout;
mod preparation;
mod ranks;
mod roles;
mod shared_hosts;
pub(crate) mod store;
mod tasks;
#[cfg(test)]
#[cfg(feature = "options")]
mod tests;

use std::net::IpAddr;
use std::sync::Arc;

use launch_frameworks::Layout;
use launch_runner_core::Error;
use launch_runner_core::facts::HostFacts;
use launch_runner_core::process::{HostPlan, Preparation};
use launch_runner_core::role::RolePlan;
use launch_runner_core::roster::{HostPlans, Planner, Roster};

pub(crate) use self::grant::Grant;
pub(crate) use self::preparation::preparation;
use self::ranks::Attempt;
use self::roles::RolesAttempt;
pub(crate) use self::shared_hosts::SharedHosts;
pub(crate) use self::store::Store;
use crate::masks;
use crate::spec::JobSpec;

/// The planner of a job.
pub(crate) fn new(spec: Arc<JobSpec>, grant: Grant) -> Arc<dyn Planner> {
    shared_hosts::wrap(Arc::new(JobPlanner { spec: spec.clone(), grant }), &spec)
}

/// Like [`Planner::plan`], but for a dry run, which contacts no host.
pub(crate) fn preview<'a>(
    spec: &'a JobSpec,
    roster: &'a Roster,
    is_complete: bool,
) -> Result<JobAttempt<'a>, Error> {
    let mut layout = layout::with_placeholders(spec, roster)?;
    layout.is_abridged = !is_complete;
    JobAttempt::new(spec, roster, layout)
}

/// One attempt of a job. One program is planned as a single replica that has all of every host.
pub(crate) enum JobAttempt<'a> {
    OneProgram(Attempt<'a>),
    Roles(RolesAttempt<'a>),
}

impl<'a> JobAttempt<'a> {
    fn new(spec: &'a JobSpec, roster: &'a Roster, layout: Layout<'a>) -> Result<Self, Error> {
        match spec.roles.is_empty() {
            true => Ok(Self::OneProgram(Attempt::new(spec, layout))),
            false => RolesAttempt::new(spec, roster, layout).map(Self::Roles),
        }
    }

    pub fn host_plan(&self, index: usize) -> Result<HostPlan, Error> {
        match self {
            Self::OneProgram(attempt) => attempt.host_plan(index),
            Self::Roles(attempt) => attempt.host_plan(index),
        }
    }
}

struct JobPlanner {
    spec: Arc<JobSpec>,
    grant: Grant,
}

impl Planner for JobPlanner {
    fn prepare(&self, listed_at: usize) -> Preparation {
        let is_own_host = self.spec.site.granted_host == Some(listed_at);
        let forwarded = self.spec.forwarding.edits(is_own_host);
        let mut preparation = preparation(&self.spec, listed_at, forwarded);
        preparation.facts.variables.extend(self.grant.variables());
        preparation
    }

    fn slots(&self, listed_at: usize, facts: &HostFacts) -> Result<u32, Error> {
        self.spec.slots.count(listed_at, &masks::granted_facts(&self.spec.site, listed_at, facts))
    }

    fn probes(&self, roster: &Roster) -> Vec<Vec<Vec<IpAddr>>> {
        self.spec.interfaces.probes(roster)
    }

    fn plan<'a>(&'a self, roster: &'a Roster) -> Result<HostPlans<'a>, Error> {
        let layout = layout::from_facts(&self.spec, roster)?;
        let warnings = self.grant.warnings(&layout, roster.joined_as);
        let attempt = JobAttempt::new(&self.spec, roster, layout)?;
        Ok(Box::new(move |host| {
            let mut plan = attempt.host_plan(host)?;
            // They are about the whole job, so only the first host that is planned carries them.
            if host == roster.joined_as.unwrap_or(0) {
                plan.warnings.extend_from_slice(&warnings);
            }
            Ok(plan)
        }))
    }

    fn roles(&self, roster: &Roster) -> Result<Vec<RolePlan>, Error> {
        roles::plans(&self.spec, roster)
    }

    fn needs_all_peers(&self) -> bool {
        !self.spec.roles.is_empty()
            || self.spec.frameworks.iter().any(|framework| framework.needs_all_peers())
    }
}
