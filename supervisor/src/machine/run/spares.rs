//! Having the spares import the program's libraries while an attempt runs.

use super::Run;
use crate::machine::host::HostState;
use crate::machine::{Command, World};

impl Run {
    pub(super) fn warm_up_spares(&mut self, world: &mut World) {
        let spares = world.pool.ready.saturating_sub(self.hosts.len());
        let is_running = self.not_spawned.is_empty() && !self.is_stopping();
        if !world.rules.warms_spares || !is_running || spares == self.warm_spares.len() {
            return;
        }
        let mut ready = world.pool.in_state(&[HostState::Ready]);
        ready.retain(|&host| !self.has(host));
        let told = std::mem::replace(&mut self.warm_spares, ready.iter().copied().collect());
        for host in ready.into_iter().filter(|host| !told.contains(host)) {
            let mut roster = Box::new(self.roster(world));
            roster.members.pop();
            roster.members.push(world.pool.member(host));
            world.commands.push_back(Command::Preload { roster, host });
        }
    }
}
