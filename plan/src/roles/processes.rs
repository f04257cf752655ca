//! Makes a host's processes those of their roles, and fills in the placeholders of their commands.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use launch_frameworks::{Layout, LayoutHost};
use launch_runner_core::Error;
use launch_runner_core::hostlist::endpoint;
use launch_runner_core::process::{self, HealthCheck, Probe, ProcessSpec};

use super::{Command, Field, Part, Placement, Ready, Role, Template};

/// The roles of one attempt, as one host sees them.
pub(crate) struct HostRoles<'a> {
    pub roles: &'a [Role],
    pub placement: &'a Placement,
    /// All the job's hosts, and this one's index among them.
    pub layout: &'a Layout<'a>,
    pub index: usize,
    /// Gives the address of the host with an index.
    pub address: &'a dyn Fn(usize) -> String,
    /// Gives the port that was found for a stage, on its first host.
    pub port: &'a dyn Fn(usize) -> String,
    /// The devices that [`Part::Devices`] counts within, if a scheduler has chosen them.
    pub granted_devices: Option<&'a [String]>,
}

impl HostRoles<'_> {
    /// This host's processes. `bare` takes a stage and the index of its share here, and gives the
    /// processes of that share with their programs, and with ranks that count within the replica.
    pub fn processes(
        &self,
        mut bare: impl FnMut(usize, usize) -> Result<Vec<ProcessSpec>, Error>,
    ) -> Result<Vec<ProcessSpec>, Error> {
        let mut all = Vec::new();
        for &(stage, share) in self.placement.by_host.get(self.index).into_iter().flatten() {
            let replica = &self.placement.replicas[stage];
            let (role, processes) = (&self.roles[replica.role], bare(stage, share)?);
            let program = processes.first().map(|first| first.argv.clone());
            for mut process in processes {
                let rank = process.rank.unwrap_or(0) as usize;
                let command = role.commands.get(rank).or(role.commands.first());
                // A helper that runs another program, such as the store, is left as it is.
                let runs_it = process.rank.is_some() || Some(&process.argv) == program.as_ref();
                if let Some(command) = command.filter(|_| runs_it) {
                    self.apply(role, command, stage, &mut process)?;
                }
                process.rank = process.rank.map(|rank| replica.first_rank + rank);
                process.stage = stage as u32;
                all.push(process);
            }
        }
        Ok(all)
    }

    fn apply(
        &self,
        role: &Role,
        command: &Command,
        stage: usize,
        process: &mut ProcessSpec,
    ) -> Result<(), Error> {
        self.check_devices(command)?;
        process.argv.extend(command.words.iter().map(|word| self.render(word, stage).into()));
        for (name, value) in command.env.iter() {
            // A variable that is set to its own inherited value is left alone, which also keeps
            // bytes that are not UTF-8.
            if *value != Template::inherited(name) {
                process.env.set(name.to_owned(), self.render(value, stage));
            }
        }
        if process.role == process::Role::Helper {
            return Ok(());
        }
        process.name = Some(command.name.clone());
        if role.is_service {
            process.role = process::Role::Service;
        }
        let is_checked = |(ready, _): &&(Ready, Duration)| match ready {
            _ if role.commands.len() > 1 => true,
            Ready::Listens { .. } => process.rank.unwrap_or(0) == 0,
            Ready::Log(_) | Ready::Command(_) => process.local_rank == 0,
        };
        if let Some((ready, timeout)) = command.ready.as_ref().filter(is_checked) {
            self.check_port(command)?;
            process.health = Some(self.health_check(ready, *timeout, stage)?);
        }
        Ok(())
    }

    fn host(&self) -> &LayoutHost<'_> {
        &self.layout.hosts[self.index]
    }

    /// Refuses a command whose devices would reach past the scheduler's grant.
    fn check_devices(&self, command: &Command) -> Result<(), Error> {
        let Some(granted) = self.granted_devices.map(<[_]>::len) else { return Ok(()) };
        let needed =
            |part: &Part| if let Part::Devices(slots) = part { Some(slots.end) } else { None };
        match command.parts().filter_map(needed).find(|needed| *needed as usize > granted) {
            None => Ok(()),
            Some(needed) => Err(Error::usage(format!(
                "the servers need at least {needed} devices, but the scheduler granted {granted}"
            ))
            .at(self.host().name)
            .hint("ask the scheduler for more devices, or run fewer servers on this node")),
        }
    }

    /// The program that holds the port would answer the health check instead of the server.
    fn check_port(&self, command: &Command) -> Result<(), Error> {
        match command.fixed_port().filter(|port| self.host().facts.busy_ports.contains(port)) {
            None => Ok(()),
            Some(port) => Err(Error::cluster(format!("port {port} is in use"))
                .at(self.host().name)
                .hint("stop what listens there, or give the server another port")),
        }
    }

    fn health_check(
        &self,
        ready: &Ready,
        timeout: Duration,
        stage: usize,
    ) -> Result<HealthCheck, Error> {
        let (address, port, path) = match ready {
            Ready::Listens { address, port, path } => (address, port, path),
            Ready::Log(pattern) => {
                let pattern = self.render_with(pattern, stage, |value| regex::escape(value).into());
                return Ok(HealthCheck::of(Probe::Log(pattern), timeout));
            }
            Ready::Command(commands) => {
                let commands = self.render_with(commands, stage, shell_words::quote);
                return Ok(HealthCheck::of(Probe::Command(commands), timeout));
            }
        };
        let address = match self.render(address, stage).parse() {
            Ok(address) => address,
            Err(_) if self.layout.dry_run => IpAddr::from(Ipv4Addr::UNSPECIFIED),
            Err(_) => {
                return Err(Error::cluster("found no address for the servers")
                    .at(self.host().name)
                    .hint("name the network with --interface"));
            }
        };
        // Only a dry run has a port that is no number.
        let address = SocketAddr::new(address, self.render(port, stage).parse().unwrap_or(0));
        let mut check = HealthCheck::new(address, "", timeout);
        match path {
            Some(path) => check.path = self.render(path, stage),
            None => check.probe = Probe::Port,
        }
        Ok(check)
    }

    /// The text of `template` for a process of `stage` on this host.
    pub fn render(&self, template: &Template, stage: usize) -> String {
        self.render_with(template, stage, |value| value.into())
    }

    /// `escape` keeps the placeholders' values from being read as syntax.
    fn render_with(
        &self,
        template: &Template,
        stage: usize,
        escape: fn(&str) -> Cow<'_, str>,
    ) -> String {
        let text = |part: &Part| match part {
            Part::Text(text) => text.clone(),
            placeholder => escape(&self.value(placeholder, stage)).into_owned(),
        };
        template.parts().iter().map(text).collect()
    }

    fn value(&self, part: &Part, stage: usize) -> String {
        let host = self.host();
        match part {
            Part::Text(text) => text.clone(),
            Part::Address(index) => (self.address)(*index),
            Part::OwnAddress => (self.address)(self.index),
            Part::OwnPort => (self.port)(stage),
            Part::OfRole(role, field) => self.of_role(*role, *field),
            Part::Devices(slots) => {
                let granted = self.granted_devices.unwrap_or_default();
                let id =
                    |slot: u32| granted.get(slot as usize).cloned().unwrap_or(slot.to_string());
                slots.clone().map(id).collect::<Vec<_>>().join(",")
            }
            Part::Interface => {
                let address = (self.address)(self.index).parse::<IpAddr>().ok();
                let holder = host.facts.addresses.iter().find(|own| Some(own.ip) == address);
                holder.map_or(&host.interface, |holder| &holder.interface).clone()
            }
            Part::Inherited { name, separator } if self.layout.dry_run => {
                format!("{separator}<{}:{name}>", host.name)
            }
            Part::Inherited { name, separator } => {
                let value = host.facts.variables.get(name).filter(|value| !value.is_empty());
                value.map(|value| format!("{separator}{value}")).unwrap_or_default()
            }
        }
    }

    fn of_role(&self, role: usize, field: Field) -> String {
        let stages = self.placement.stages[role].clone();
        let address = |stage: usize| (self.address)(self.placement.replicas[stage].shares[0].host);
        let list: Vec<_> = match field {
            Field::Address => return address(stages.start),
            Field::Port => return (self.port)(stages.start),
            Field::Hosts => self.placement.hosts_of(role).into_iter().map(self.address).collect(),
            Field::Endpoints => stages.map(|it| endpoint(&address(it), (self.port)(it))).collect(),
        };
        list.join(",")
    }
}
