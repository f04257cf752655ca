//! The hosts of one attempt, and the trait that turns them into processes.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::facts::HostFacts;
use crate::process::{HostPlan, Preparation};
use crate::role::RolePlan;

/// The hosts of one attempt, in rank order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Roster {
    /// The job's id.
    pub job_id: String,
    /// How many attempts came before this one.
    pub attempt: u32,
    /// The hosts. The first runs rank 0.
    pub members: Vec<Member>,
    /// In a joined job, which member this machine is. Only that one is planned here. The others
    /// have slot counts, and the first has its [`HostFacts::numbers_only`]; the rest have theirs
    /// if [`Planner::needs_all_peers`].
    pub joined_as: Option<usize>,
    /// In a joined job, this machine's place among the members that have its role.
    #[serde(default)]
    pub role_place: Option<RolePlace>,
    /// By its stage, how often each replica has restarted alone in this attempt. It is empty unless
    /// the hosts are planned again for such a restart.
    #[serde(default)]
    pub replica_restarts: BTreeMap<u32, u32>,
}

/// Where a member's ranks come among those of its role.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RolePlace {
    /// How many ranks of the role come before the member's.
    pub first_rank: u32,
    /// How many ranks the role has.
    pub size: u32,
}

/// One host of an attempt.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Member {
    /// Its place in the job's list of hosts, spares included. Always 0 for a joined machine itself.
    pub listed_at: usize,
    /// Its name as the user gave it, or else the name that it gives itself.
    pub name: String,
    /// How many ranks it runs: the answer of [`Planner::slots`].
    pub slots: u32,
    /// What it knows about itself.
    pub facts: HostFacts,
}

/// Gives the plan of the member with that index.
pub type HostPlans<'a> = Box<dyn Fn(usize) -> Result<HostPlan, Error> + 'a>;

/// Decides what each host runs. Every method is a pure function.
pub trait Planner: Send + Sync {
    /// What the host at this place in the job's list must make ready.
    fn prepare(&self, listed_at: usize) -> Preparation;

    /// How many ranks that host runs.
    fn slots(&self, listed_at: usize, facts: &HostFacts) -> Result<u32, Error>;

    /// For each member, the other hosts to try before planning, each as a list of addresses with
    /// the best first. The results are added to [`HostFacts::reached`]. Empty skips the step.
    fn probes(&self, _roster: &Roster) -> Vec<Vec<Vec<IpAddr>>> {
        Vec::new()
    }

    /// The processes of an attempt. They are made a host at a time, since a large job has many.
    fn plan<'a>(&'a self, roster: &'a Roster) -> Result<HostPlans<'a>, Error>;

    /// The roles of an attempt, or none for a job of one program. No role has a longer chain of
    /// roles to wait for than a later one. It may read only the members' names and slot counts.
    fn roles(&self, _roster: &Roster) -> Result<Vec<RolePlan>, Error> {
        Ok(Vec::new())
    }

    /// Whether planning one host takes the facts of all the others, and not only of the first.
    fn needs_all_peers(&self) -> bool {
        false
    }
}
