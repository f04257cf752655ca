//! Keeps the ranks to the devices that a scheduler granted, and warns where that is not possible.
//!
//! A scheduler sets a device mask only for the processes that it starts. The caller's mask is sent
//! to the caller's own host, but nothing tells us the mask of a host that is reached over ssh.

use std::borrow::Cow;
use std::collections::BTreeSet;

use launch_cluster::devices::MASKS;
use launch_frameworks::LayoutHost;
use launch_runner_core::Error;
use launch_runner_core::env::{Edit, Edits};
use launch_runner_core::facts::{Device, HostFacts};
use launch_runner_core::hostlist::fold;
use launch_runner_core::process::HostPlan;

use crate::scheduler::{self, Scheduler};
use crate::site::Site;
use crate::{Caller, Request};

/// What is known about a scheduler's device masks before any host is contacted.
#[derive(Default)]
pub(crate) struct Masks {
    /// What to tell the user before the job starts.
    pub warnings: Vec<String>,
    /// The caller's mask, if it is certain to be the one on [`Site::granted_host`].
    own_devices: Vec<String>,
    /// The scheduler, if only the hosts can tell whether the backend kept their masks.
    unverified: Option<Scheduler>,
    /// The launcher arguments name a command that starts processes through the scheduler.
    is_through_scheduler: bool,
}

impl Masks {
    pub fn new(request: &Request, caller: &Caller, site: &Site) -> Self {
        let mut masks = Self::default();
        let Some(scheduler) = site.scheduler else { return masks };
        masks.warnings.extend(overridden(&request.env, caller, scheduler));
        if MASKS.iter().any(|mask| request.env.iter().any(|(name, _)| name == *mask)) {
            return masks;
        }
        if request.setup.is_none() {
            let devices = scheduler::masked_devices(caller);
            masks.own_devices = devices.into_iter().map(str::to_owned).collect();
        }

        let can = site.capabilities;
        let is_forwarded = request.forward.iter().any(|name| MASKS.contains(&name.as_str()));
        if can.local_only || can.grants_devices || is_forwarded {
            return masks;
        }
        if !scheduler::manages_devices(caller) {
            return masks;
        }
        let uses_ssh = request.ssh_port.is_some() || (can.ssh_port && !site.uses_mpirun());
        masks.is_through_scheduler = request.launcher_args.iter().any(|word| {
            word.rsplit('/').next().is_some_and(|name| remote_shells(scheduler).contains(&name))
        });
        if (!uses_ssh && !request.direct) || masks.is_through_scheduler {
            masks.unverified = Some(scheduler);
            return masks;
        }
        // Without agents, all hosts are given the same variables.
        let keeps_own_mask = !request.direct
            || site.uses_mpirun()
            || (site.only_here && site.relative_mask.is_none());
        let kept = site.granted_host.filter(|_| keeps_own_mask);
        let lost = request.hosts.iter().enumerate().filter(|(index, _)| kept != Some(*index));
        masks.warnings.extend(lost_masks(scheduler, lost.map(|(_, host)| host.name.as_str())));
        masks
    }

    /// The facts that a dry run assumes of a host: its devices, if the caller's mask names them.
    pub fn assumed_facts(&self, site: &Site, listed_at: usize) -> HostFacts {
        let mut facts = HostFacts::default();
        if site.granted_host == Some(listed_at) {
            facts.devices = self.own_devices.iter().cloned().map(device).collect();
        }
        facts
    }

    /// The warning for those of `hosts` whose agents turn out to have no mask.
    pub fn verify(&self, site: &Site, hosts: &[LayoutHost<'_>]) -> Option<String> {
        let scheduler = self.unverified?;
        let lost = hosts.iter().filter(|host| {
            site.granted_host != Some(host.listed_at) && reported(host.facts).next().is_none()
        });
        let lost = lost.map(|host| host.name);
        if !self.is_through_scheduler {
            return lost_masks(scheduler, lost);
        }
        let hosts = Some(fold(lost)).filter(|hosts| !hosts.is_empty())?;
        Some(format!(
            "{scheduler} has set no device mask on {hosts}, so ranks there may use other jobs' \
             devices unless a cgroup confines them; set the mask with --setup"
        ))
    }
}

/// `facts` with only the granted devices. An agent applies a mask itself, so the result is owned
/// only for the host whose mask had to be translated, and was therefore not sent.
pub(crate) fn granted_facts<'a>(
    site: &Site,
    listed_at: usize,
    facts: &'a HostFacts,
) -> Cow<'a, HostFacts> {
    let needs_mask = site.granted_host == Some(listed_at) && reported(facts).next().is_none();
    let Some(mask) = site.relative_mask.as_ref().filter(|_| needs_mask) else {
        return Cow::Borrowed(facts);
    };
    let found = |number: usize| facts.devices.get(number).cloned();
    let numbers = mask.translate(facts.devices.len()).into_iter();
    let mut granted = facts.clone();
    granted.devices =
        numbers.map(|number| found(number).unwrap_or_else(|| device(number.to_string()))).collect();
    Cow::Owned(granted)
}

/// Makes sure that no process of `plan` is shown a device that its host's mask hides.
pub(crate) fn confine(host: &LayoutHost<'_>, plan: &mut HostPlan) -> Result<(), Error> {
    for (name, mask) in reported(host.facts) {
        if host.facts.devices.is_empty() {
            // The mask hides every device. Frameworks number the slots of such a host from 0.
            for process in &mut plan.processes {
                for name in MASKS {
                    process.env.forget(name);
                }
            }
            return Ok(());
        }
        let values = plan.processes.iter().filter_map(|process| value_in(&process.env, name));
        if let Some(device) = first_outside(mask, values) {
            return Err(Error::usage(format!(
                "the job sets {name} to device {device}, outside the scheduler's grant of {mask}"
            ))
            .at(host.name)
            .hint("leave the mask to launch, or ask the scheduler for more devices"));
        }
    }
    Ok(())
}

/// The masks that a host's ranks would inherit, with their values.
fn reported(facts: &HostFacts) -> impl Iterator<Item = (&'static str, &str)> {
    MASKS.into_iter().filter_map(|name| Some((name, facts.variables.get(name)?.as_str())))
}

/// A warning for each mask that the user sets to a device outside the caller's own mask.
fn overridden(env: &Edits, caller: &Caller, scheduler: Scheduler) -> Vec<String> {
    let warning = |name: &str| {
        let granted = caller.var(name)?;
        let device = first_outside(granted, value_in(env, name))?;
        Some(format!(
            "{name} is set to device {device}, outside this {scheduler} job's grant of {granted}"
        ))
    };
    MASKS.into_iter().filter_map(warning).collect()
}

/// The text that `env` finally sets a variable to.
fn value_in<'a>(env: &'a Edits, name: &str) -> Option<&'a str> {
    match env.iter().filter(|(edited, _)| *edited == name).last()? {
        (_, Edit::Set(value)) => value.to_str(),
        _ => None,
    }
}

/// The first device that one of `masks` names and `granted` does not.
fn first_outside<'a>(granted: &str, masks: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    // Level Zero and libtpu take an empty mask to mean all devices.
    if granted.is_empty() {
        return None;
    }
    let granted: BTreeSet<&str> = granted.split(',').map(str::trim).collect();
    let mut named = masks.into_iter().flat_map(|mask| mask.split(',')).map(str::trim);
    named.find(|device| !matches!(*device, "" | "-1") && !granted.contains(device))
}

/// The commands that make a process on another host part of a job of `scheduler`.
fn remote_shells(scheduler: Scheduler) -> &'static [&'static str] {
    match scheduler {
        Scheduler::Slurm => &["srun"],
        Scheduler::Pbs => &["pbs_attach", "pbs_tmrsh"],
        Scheduler::Lsf => &["blaunch"],
        Scheduler::GridEngine => &["qrsh"],
    }
}

fn lost_masks<'a>(scheduler: Scheduler, hosts: impl Iterator<Item = &'a str>) -> Option<String> {
    let hosts = Some(fold(hosts)).filter(|hosts| !hosts.is_empty())?;
    let advice = match scheduler {
        Scheduler::Slurm => "use --launcher slurm",
        // PBS's own remote shell carries no stdin, and attaching a login sets no variable.
        Scheduler::Pbs => {
            "use --launcher exec --launcher-args \"ssh {host} pbs_attach -j $PBS_JOBID\" where a \
             cgroup confines the job, or else --launcher openmpi with an Open MPI that is built for PBS"
        }
        Scheduler::Lsf => "use --launcher exec --launcher-args 'blaunch {host}'",
        Scheduler::GridEngine => "use --launcher exec --launcher-args 'qrsh -inherit {host}'",
    };
    Some(format!(
        "ranks that ssh starts on {hosts} do not get this {scheduler} job's device mask, \
         and may use other jobs' devices; {advice}"
    ))
}

fn device(id: String) -> Device {
    let mut device = Device::default();
    device.id = id;
    device
}
