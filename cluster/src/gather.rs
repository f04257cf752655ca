//! The facts that an agent finds out about its own host.

use launch_runner_core::Error;
use launch_runner_core::env::Environment;
use launch_runner_core::facts::{FactRequest, HostFacts};

use crate::devices::{self, Accelerator};
use crate::sysroot::Sysroot;
use crate::{check, pytorch, topology, tpu};

/// Fills in the CPUs, the accelerators and the notes of `facts`, as a process with `environment`
/// would find them. Unless `request` asks for more, it reads only what it needs to count devices.
pub fn gather(
    request: &FactRequest,
    environment: &Environment,
    facts: &mut HostFacts,
) -> Result<(), Error> {
    let root = Sysroot::of(environment);
    if request.topology {
        facts.cpus = topology::cpus(&root);
    }
    let (vendor, found) = devices::visible(&root, request, environment)?.unzip();
    let found = found.unwrap_or_default();
    check::answer(request, environment, &root, &found, facts);
    pytorch::answer(request, environment, facts);
    facts.vendor = vendor;
    facts.devices = found.into_iter().map(Accelerator::into_device).collect();
    devices::release::answer(request, environment, &root, facts);
    devices::usage::answer(request, environment, &root, facts);
    tpu::gather(request, environment, facts)
}
