use std::collections::BTreeMap;
use std::ffi::OsString;

/// One command to run on the caller's machine.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Command {
    /// The program.
    pub program: OsString,
    /// Its arguments.
    pub args: Vec<OsString>,
    /// Changes to the caller's environment: a value to set, or `None` to remove the variable.
    pub env: BTreeMap<String, Option<OsString>>,
    /// The hosts on which it starts processes. Empty when the backend chooses them.
    pub hosts: Vec<String>,
}

impl Command {
    /// The same command, for the standard library.
    pub fn to_std(&self) -> std::process::Command {
        let mut command = std::process::Command::new(&self.program);
        command.args(&self.args);
        for (name, value) in &self.env {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        command
    }

    /// The same command, for tokio.
    pub fn to_tokio(&self) -> tokio::process::Command {
        self.to_std().into()
    }
}

/// The commands that start a job, all to be run at once, and the temporary files they read.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Invocation {
    /// The commands.
    pub commands: Vec<Command>,
}
