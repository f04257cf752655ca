//! Roles: the programs of a job that has several, where they run, and what they tell one another.
//!
//! The settings file and `launch deploy` both describe their jobs as [`Role`]s. A [`Placement`] says
//! which slots each replica takes, and a [`HostRoles`] makes one host's processes from the two.

mod placement;
mod processes;
mod size;
mod template;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use launch_frameworks::Framework;
use launch_runner_core::role::OnFailure;

pub(crate) use self::placement::{Placed, Placement, Share, depths};
pub(crate) use self::processes::HostRoles;
pub(crate) use self::size::{assumed_slots, fit};
pub(crate) use self::template::{Field, Part, Template, Variables};
use crate::Program;

/// One program of a job. Other roles are referred to by their places in the job's list.
#[derive(Clone, Debug, Default)]
pub(crate) struct Role {
    pub name: String,
    /// The file and line that define it.
    pub location: String,
    /// One that all its ranks run, or one for each rank.
    pub commands: Vec<Command>,
    pub size: Size,
    pub is_service: bool,
    pub after: Vec<usize>,
    pub on_failure: OnFailure,
    pub options: RoleOptions,
}

/// What a role adds to a process that has its program and its rank variables.
#[derive(Clone, Debug, Default)]
pub(crate) struct Command {
    /// What reports call the process.
    pub name: String,
    /// They are appended to its command line.
    pub words: Vec<Template>,
    pub env: Variables,
    /// How to tell that it is ready, and how long that may take.
    pub ready: Option<(Ready, Duration)>,
}

#[derive(Clone, Debug)]
pub(crate) enum Ready {
    /// It accepts a connection, or with a `path` answers an HTTP request.
    Listens {
        address: Template,
        port: Template,
        path: Option<Template>,
    },
    Log(Template),
    Command(Template),
}

/// How many hosts and slots a role takes. What is not given is all that is left.
#[derive(Clone, Debug, Default)]
pub(crate) struct Size {
    pub replicas: Option<u32>,
    /// The hosts of each replica.
    pub hosts: Option<u32>,
    /// The ranks on each of those.
    pub ranks: Option<u32>,
    pub slots: SlotsTaken,
    /// It runs on this role's hosts, and takes no slots.
    pub beside: Option<usize>,
}

/// How many slots a replica takes on each of its hosts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum SlotsTaken {
    #[default]
    OneForEachRank,
    Exactly(u32),
    All,
}

/// The options of a job that a role may have its own values for. `None` leaves the job's.
#[derive(Clone, Debug, Default)]
pub(crate) struct RoleOptions {
    pub program: Program,
    pub cwd: Option<PathBuf>,
    pub python: Option<OsString>,
    pub setup: Option<OsString>,
    pub frameworks: Option<Vec<Arc<dyn Framework>>>,
    pub warm: Option<bool>,
    pub store: Option<bool>,
}

impl Role {
    /// All the placeholders of its commands.
    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        self.commands.iter().flat_map(Command::parts)
    }

    /// The ports that it listens on whatever its host.
    pub fn fixed_ports(&self) -> impl Iterator<Item = u16> {
        self.commands.iter().filter_map(Command::fixed_port)
    }
}

/// Whether another role is told where the role at `index` runs.
pub(crate) fn is_addressed(roles: &[Role], index: usize) -> bool {
    let others = roles.iter().enumerate().filter(|(other, _)| *other != index);
    let mut parts = others.flat_map(|(_, role)| role.parts());
    parts.any(|part| matches!(part, Part::OfRole(role, _) if *role == index))
}

impl Command {
    /// The placeholders that the process itself is given.
    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        let values = self.env.iter().map(|(_, value)| value);
        self.words.iter().chain(values).flat_map(Template::parts)
    }

    pub fn fixed_port(&self) -> Option<u16> {
        let Some((Ready::Listens { port, .. }, _)) = &self.ready else { return None };
        port.literal()?.parse().ok()
    }
}

impl Size {
    pub fn replicas(&self) -> u32 {
        self.replicas.unwrap_or(1)
    }

    /// How many slots a replica takes on a host, unless that is all that are free.
    pub fn fixed_slots(&self) -> Option<u32> {
        match self.slots {
            SlotsTaken::OneForEachRank => self.ranks,
            SlotsTaken::Exactly(slots) => Some(slots),
            SlotsTaken::All => None,
        }
    }
}
