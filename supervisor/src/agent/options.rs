//! The agent's arguments.

use std::net::SocketAddr;

use crate::os;
use crate::protocol::noise::{self, PublicKey};

/// Which agent this is, and where its head is. None of it is secret.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The host's position in the backend's list.
    pub host: usize,
    /// The agent's position among those of its host.
    pub local: u32,
    /// Present when the agent must connect to the head.
    pub head_key: Option<PublicKey>,
    pub head_addresses: Vec<SocketAddr>,
    /// An MPI launcher has started this agent for all the ranks of its host.
    pub hides_mpi_launcher: bool,
}

impl Options {
    /// Also takes the head's stdin, if this process has inherited it.
    pub fn from_environment() -> Self {
        os::stdin::accept_offer();
        let mut options = Self::default();
        for (name, variable) in [("host", "GROUP_RANK"), ("local", "LOCAL_RANK")] {
            options.set(name, &std::env::var(variable).unwrap_or_default());
        }
        options
    }

    /// Unknown names are ignored, so that an agent of another version can still report its version.
    pub fn set(&mut self, name: &str, value: &str) {
        match name {
            "host" => self.host = value.parse().unwrap_or_default(),
            "local" => self.local = value.parse().unwrap_or_default(),
            "key" => self.head_key = noise::key_from_hex(value),
            "head" => self.head_addresses.extend(value.parse::<SocketAddr>()),
            "no-mpi" => self.hides_mpi_launcher = true,
            "portable" => os::force_portable(),
            "log" => os::diagnostics::init_agent_log(value),
            _ => {}
        }
    }
}
