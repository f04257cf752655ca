//! The pods of one group of a Kubernetes LeaderWorkerSet.

use std::net::IpAddr;

use launch_runner_core::env::Environment;
use launch_runner_core::limits::MAX_HOSTS;
use launch_runner_core::{Error, Host};

use crate::{hostlist, variables};

const LEADER: &str = "LWS_LEADER_ADDRESS";
const SIZE: &str = "LWS_GROUP_SIZE";

/// A group, as one of its pods sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Group {
    /// The leader's DNS name.
    pub leader: String,
    /// How many pods it has, the leader included.
    pub size: Option<u32>,
    /// This pod's number. The leader's is 0.
    pub index: u32,
}

impl Group {
    /// The group that this environment belongs to, if any.
    pub fn from_env(environment: &Environment) -> Result<Option<Self>, Error> {
        let Some(leader) = variables::get(environment, LEADER) else { return Ok(None) };
        hostlist::check_name(leader).map_err(|error| error.at(LEADER))?;
        let size = variables::count(environment, SIZE)?;
        let index = variables::count(environment, "LWS_WORKER_INDEX")?.unwrap_or(0);
        match size {
            Some(size) if size as usize > MAX_HOSTS => Err(hostlist::too_many_hosts().at(SIZE)),
            Some(size) if index >= size => {
                Err(Error::usage(format!("LWS_WORKER_INDEX is {index}, but {SIZE} is {size}"))
                    .hint("pods are numbered from 0, and the size counts the leader"))
            }
            _ => Ok(Some(Self { leader: leader.to_owned(), size, index })),
        }
    }
}

/// The DNS name of a pod: with the leader `L.GROUP.NS`, pod 2 is `L-2.GROUP.NS`.
pub fn member(leader: &str, index: u32) -> String {
    match leader.split_once('.') {
        _ if index == 0 => leader.to_owned(),
        Some((pod, domain)) => format!("{pod}-{index}.{domain}"),
        None => format!("{leader}-{index}"),
    }
}

pub(super) fn hosts(environment: &Environment) -> Result<Vec<Host>, Error> {
    let outside = |variable| super::outside(variable, "a pod of a LeaderWorkerSet");
    let group = Group::from_env(environment)?.ok_or_else(|| outside(LEADER))?;
    let size = group.size.ok_or_else(|| outside(SIZE))?;
    if size > 1 && group.leader.parse::<IpAddr>().is_ok() {
        return Err(Error::usage(format!(
            "{LEADER} is an address, so the other pods have no name"
        ))
        .hint("set it to the leader's DNS name, or name the hosts with --hosts"));
    }
    Ok((0..size).map(|index| Host::named(member(&group.leader, index))).collect())
}
