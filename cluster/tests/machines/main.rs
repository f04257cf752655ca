//! What a host has: devices, CPUs and addresses, and how hosts compare.
#![allow(clippy::unwrap_used)]

mod binding;
mod check;
mod devices;
mod network;

use std::fs;
use std::path::PathBuf;

use launch_runner_core::Error;
use launch_runner_core::env::Environment;
use launch_runner_core::facts::{Address, FactRequest, HostFacts};
use tempfile::TempDir;

/// A machine's `/dev`, `/proc` and `/sys`, in a folder.
struct Machine(TempDir);

impl Machine {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn file(&self, path: &str, text: impl ToString) -> PathBuf {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text.to_string() + "\n").unwrap();
        path
    }

    fn ask(&self, request: &FactRequest, variables: &[(&str, &str)]) -> Result<HostFacts, Error> {
        let mut environment: Environment =
            variables.iter().map(|(name, value)| (name.into(), value.into())).collect();
        environment.insert(launch_cluster::SYSROOT.into(), self.0.path().into());
        let mut facts = HostFacts::default();
        launch_cluster::gather(request, &environment, &mut facts).map(|()| facts)
    }

    fn facts(&self, variables: &[(&str, &str)]) -> HostFacts {
        let mut request = FactRequest::default();
        request.topology = true;
        self.ask(&request, variables).unwrap()
    }
}

/// Reads `eth0=10.0.0.1/24 ib0=...`, and adds loopback.
fn addresses(text: &str) -> Vec<Address> {
    let address = |word: &str| {
        let (interface, rest) = word.split_once('=').unwrap();
        let (ip, prefix) = rest.split_once('/').unwrap();
        Address::new(interface, ip.parse().unwrap(), prefix.parse().unwrap())
    };
    ["lo=127.0.0.1/8"].into_iter().chain(text.split_whitespace()).map(address).collect()
}
