//! Hosts that wait in a backend's queue, and hosts that a backend creates.

use launch_runner_core::acquire::HostUpdate;

use super::host::HostState;
use super::{Machine, Phase, World};
use crate::model::{Event, HostId};

/// A scheduler's reason may hold numbers that keep changing, so only this many are shown.
const REASONS_SHOWN: usize = 8;

impl Machine {
    pub(super) fn on_host_update(&mut self, host: HostId, update: HostUpdate) {
        let world = &mut self.world;
        match update {
            HostUpdate::Queued { reason } => self.on_queued(Some(host), Some(reason)),
            HostUpdate::Ready { name, .. } if world.pool[host].state == HostState::Starting => {
                world.pool[host].name = Some(name);
                world.leave_queue(host);
                world.restart_clock_of(host);
            }
            HostUpdate::Stopped { name, reason } => {
                world.fence.confirm_stopped(host, &name);
                world.publish(Event::Notice(format!("{name} has stopped: {reason}")));
            }
            // The transport reports a failure as the loss of the host's agent.
            _ => {}
        }
    }

    /// Without a `host`, all the hosts of a launcher that serves several wait together.
    pub(super) fn on_queued(&mut self, host: Option<HostId>, reason: Option<String>) {
        match (host, &mut self.phase) {
            (None, Phase::Gathering(gathering)) => gathering.set_queued(true, &mut self.world),
            (None, _) => return,
            (Some(host), _) => {
                if !self.is_logging_in(host) {
                    return;
                }
                self.world.pool.set_queued(host, true);
                if let Phase::Gathering(gathering) = &mut self.phase {
                    gathering.follow_queued_hosts(&mut self.world);
                }
            }
        }
        if let Some(reason) = reason.filter(|_| self.queue_reasons.len() < REASONS_SHOWN)
            && self.queue_reasons.insert(reason.clone())
        {
            self.world.publish(Event::Notice(format!("waiting for hosts: {reason}")));
        }
    }

    pub(super) fn on_granted(&mut self, host: Option<HostId>) {
        match (host, &mut self.phase) {
            (Some(host), _) => self.world.leave_queue(host),
            (None, Phase::Gathering(gathering)) => gathering.set_queued(false, &mut self.world),
            (None, _) => {}
        }
    }
}

impl World {
    pub fn leave_queue(&mut self, host: HostId) {
        if self.pool.set_queued(host, false) {
            self.restart_clock_of(host);
        }
    }

    /// The time that a host has to start counts from when it exists.
    fn restart_clock_of(&mut self, host: HostId) {
        self.pool[host].launched_at = self.now;
        self.pool[host].start_deadline = self.now + self.rules.start_timeout;
    }
}
