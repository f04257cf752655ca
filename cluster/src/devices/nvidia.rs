//! NVIDIA GPUs: from their device files, or from the driver where there are none.

use launch_runner_core::env::Environment;

use super::Accelerator;
use crate::sysroot::{Sysroot, fields, numbered};
use crate::text::number;
use crate::tool;

/// The driver has a folder here for each GPU of the machine, named by its PCI address.
const DRIVER_GPUS: &str = "proc/driver/nvidia/gpus";
/// WSL 2 puts the programs of the Windows driver here. A login over ssh lacks it on `PATH`.
const WSL_NVIDIA_SMI: &str = "usr/lib/wsl/lib/nvidia-smi";

/// What the driver says about one GPU.
struct Details {
    minor: u32,
    uuid: Option<String>,
    numa_node: Option<u32>,
}

/// The GPUs that this process may use. `dev` lists the names in `/dev`.
pub(super) fn gpus(
    root: &Sysroot,
    dev: &[String],
    topology: bool,
    environment: &Environment,
) -> Vec<Accelerator> {
    let minors = numbered(dev, "nvidia");
    if !minors.is_empty() {
        from_device_files(root, minors, topology)
    } else if dev.iter().any(|name| name == "dxg") {
        from_nvidia_smi(root, environment)
    } else {
        before_first_use(root, topology)
    }
}

/// Whether any GPU has a device file, be it one that this process may open or not.
pub(super) fn has_device_files(root: &Sysroot) -> bool {
    !numbered(&root.list("dev"), "nvidia").is_empty()
}

fn from_device_files(root: &Sysroot, mut minors: Vec<u32>, topology: bool) -> Vec<Accelerator> {
    let addresses = if topology { root.list(DRIVER_GPUS) } else { Vec::new() };
    let known: Vec<_> = addresses.iter().filter_map(|address| details(root, address)).collect();
    // CUDA numbers identical cards in bus order, which need not be the order of their files.
    minors.sort_by_key(|minor| known.iter().position(|gpu| gpu.minor == *minor));
    let device = |minor: u32| {
        let mut found = Accelerator::if_accessible(root, format!("dev/nvidia{minor}"))?;
        if let Some(gpu) = known.iter().find(|gpu| gpu.minor == minor) {
            found.uuid.clone_from(&gpu.uuid);
            found.device.numa_node = gpu.numa_node;
        }
        Some(found)
    };
    minors.into_iter().filter_map(device).collect()
}

/// On a host, the first CUDA program after a boot creates the device files. A container sees every
/// GPU of the machine in `/proc` too, but cannot create files for those that it was not given.
fn before_first_use(root: &Sysroot, topology: bool) -> Vec<Accelerator> {
    let addresses = root.list(DRIVER_GPUS);
    if addresses.is_empty() || is_container(root) {
        return Vec::new();
    }
    let device = |address: &String| {
        let mut found = Accelerator::default();
        if topology && let Some(gpu) = details(root, address) {
            found.uuid = gpu.uuid;
            found.device.numa_node = gpu.numa_node;
        }
        found
    };
    addresses.iter().map(device).collect()
}

/// A host's `/dev` is the kernel's devtmpfs, and a container runtime mounts another in its place.
pub(super) fn is_container(root: &Sysroot) -> bool {
    let mounts = root.read("proc/self/mounts").unwrap_or_default();
    let type_if_dev = |line| {
        let mut words = str::split(line, ' ').skip(1);
        words.next().filter(|folder| *folder == "/dev").and(words.next())
    };
    // A later mount hides an earlier one.
    let dev_type = mounts.lines().rev().find_map(type_if_dev);
    dev_type.is_some_and(|name| name != "devtmpfs")
        || [".dockerenv", "run/.containerenv"].iter().any(|marker| root.path(marker).exists())
}

/// WSL 2 has the one file `/dev/dxg` for all GPUs of every vendor, so only the driver can count
/// them.
fn from_nvidia_smi(root: &Sysroot, environment: &Environment) -> Vec<Accelerator> {
    // Without the program, the GPUs are another vendor's.
    let listing = query(root, &["--query-gpu=uuid", "--format=csv,noheader"], environment)
        .unwrap_or_default();
    let uuids = listing.lines().map(str::trim).filter(|line| line.starts_with("GPU-"));
    uuids
        .map(|uuid| Accelerator { uuid: Some(uuid.to_owned()), ..Accelerator::default() })
        .collect()
}

/// What `nvidia-smi` prints, if it is installed and succeeds.
pub(super) fn query(root: &Sysroot, args: &[&str], environment: &Environment) -> Option<String> {
    let installed = root.path(WSL_NVIDIA_SMI);
    let program = if installed.exists() { installed } else { "nvidia-smi".into() };
    tool::output(program, args, environment).ok()
}

/// The table for the query `of_gpus`, and that of the processes, with each one's GPU, id and memory.
/// Both questions are asked at once, since a restart waits for the answers.
pub(super) fn query_with_processes(
    root: &Sysroot,
    of_gpus: &str,
    environment: &Environment,
) -> Option<(String, String)> {
    let ask = |what| query(root, &[what, "--format=csv,noheader,nounits"], environment);
    std::thread::scope(|scope| {
        let processes = || ask("--query-compute-apps=gpu_uuid,pid,used_memory");
        let processes = std::thread::Builder::new().spawn_scoped(scope, processes).ok()?;
        ask(of_gpus).zip(processes.join().ok()?)
    })
}

/// Reading this file can stall while the driver is busy, so only a request for the topology does.
fn details(root: &Sysroot, address: &str) -> Option<Details> {
    let text = root.read(&format!("{DRIVER_GPUS}/{address}/information"))?;
    Some(Details {
        minor: number(fields(&text, "Device Minor").next()?)?,
        uuid: fields(&text, "GPU UUID").next().map(str::to_owned),
        numa_node: root.pci_node(address),
    })
}
