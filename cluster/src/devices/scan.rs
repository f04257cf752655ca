//! Finds accelerators from the kernel's files, with no driver library and no process.

use launch_runner_core::facts::Vendor;
use rustix::fs::{Access, access};
use rustix::io::Errno;

use super::{Found, renumbered};
use crate::sysroot::{Sysroot, fields, numbered};
use crate::text::number;
use crate::tpu;

type Scan<'a> = &'a dyn Fn() -> Vec<Found>;

/// All the devices of the first vendor that has any, numbered from 0. A host without any pays for
/// one listing of `/dev`.
pub(super) fn hardware(root: &Sysroot, topology: bool) -> Option<(Vendor, Vec<Found>)> {
    let dev = root.list("dev");
    let has = |prefix: &str| dev.iter().any(|name| name.starts_with(prefix));
    // Most machines have the folder, but a group appears in it only with a device.
    let has_vfio = has("vfio") && !numbered(&root.list("dev/vfio"), "").is_empty();
    let scans: [(Vendor, bool, Scan<'_>); 5] = [
        (Vendor::Nvidia, has("nvidia"), &|| nvidia(root, &dev, topology)),
        (Vendor::Ascend, has("davinci"), &|| ascend(root, &dev, topology)),
        (Vendor::Amd, has("kfd"), &|| amd(root)),
        (Vendor::Tpu, has("accel") || has_vfio || !root.is_real(), &|| tpus(root)),
        (Vendor::Intel, has("dri"), &|| intel(root)),
    ];
    scans.into_iter().filter(|&(_, possible, _)| possible).find_map(|(vendor, _, scan)| {
        let found = renumbered(scan());
        (!found.is_empty()).then_some((vendor, found))
    })
}

/// The device behind a file, unless the file is missing or a cgroup withholds it. The file is not
/// opened, which would wake the device.
fn behind(root: &Sysroot, file: String) -> Option<Found> {
    match access(root.path(&file), Access::READ_OK) {
        Err(Errno::NOENT | Errno::PERM | Errno::ACCESS) => None,
        _ => Some(Found { file: Some(file), ..Found::default() }),
    }
}

fn nvidia(root: &Sysroot, dev: &[String], topology: bool) -> Vec<Found> {
    const GPUS: &str = "proc/driver/nvidia/gpus";
    let describe = |address: String| {
        let text = root.read(&format!("{GPUS}/{address}/information"))?;
        let minor: u32 = number(fields(&text, "Device Minor").next()?)?;
        Some((minor, fields(&text, "GPU UUID").next().map(str::to_owned), address))
    };
    // Reading these files can stall while the driver is busy, so only binding does it.
    let details: Vec<_> = match topology {
        true => root.list(GPUS).into_iter().filter_map(describe).collect(),
        false => Vec::new(),
    };
    let mut minors = numbered(dev, "nvidia");
    // CUDA counts like cards in bus order, which need not be the order of their files.
    minors.sort_by_key(|minor| details.iter().position(|(known, ..)| known == minor));
    let device = |minor: u32| {
        let mut found = behind(root, format!("dev/nvidia{minor}"))?;
        if let Some((_, uuid, address)) = details.iter().find(|(known, ..)| *known == minor) {
            found.uuid.clone_from(uuid);
            found.device.numa_node = root.pci_node(address);
        }
        Some(found)
    };
    minors.into_iter().filter_map(device).collect()
}

fn ascend(root: &Sysroot, dev: &[String], topology: bool) -> Vec<Found> {
    const DRIVER: &str = "sys/bus/pci/drivers/devdrv_device_driver";
    let mut addresses = if topology { root.list(DRIVER) } else { Vec::new() };
    addresses.retain(|name| name.contains(':'));
    // Nothing here says which chip is at which address, so a node is known only if all share it.
    let mut nodes: Vec<_> = addresses.iter().map(|address| root.pci_node(address)).collect();
    nodes.dedup();
    let device = |id| {
        let mut found = behind(root, format!("dev/davinci{id}"))?;
        found.device.physical_id = Some(id);
        found.device.numa_node = if let [node] = nodes[..] { node } else { None };
        Some(found)
    };
    numbered(dev, "davinci").into_iter().filter_map(device).collect()
}

fn render_node(root: &Sysroot, minor: u32) -> Option<Found> {
    let mut found = behind(root, format!("dev/dri/renderD{minor}"))?;
    found.device.numa_node = root.number(&format!("sys/class/drm/renderD{minor}/device/numa_node"));
    Some(found)
}

/// ROCm counts the nodes of the compute driver's topology that are not CPUs.
fn amd(root: &Sysroot) -> Vec<Found> {
    const NODES: &str = "sys/class/kfd/kfd/topology/nodes";
    let device = |node| {
        let properties = root.read(&format!("{NODES}/{node}/properties"))?;
        let property = |key: &str| {
            let mut pairs = properties.lines().filter_map(|line| line.split_once(' '));
            number::<u64>(pairs.find(|(name, _)| *name == key)?.1)
        };
        property("simd_count").filter(|&count| count > 0)?;
        let mut found = render_node(root, property("drm_render_minor")?.try_into().ok()?)?;
        found.uuid = property("unique_id").map(|id| format!("GPU-{id:016x}"));
        Some(found)
    };
    numbered(&root.list(NODES), "").into_iter().filter_map(device).collect()
}

fn intel(root: &Sysroot) -> Vec<Found> {
    let cards = |minor| {
        let folder = format!("sys/class/drm/renderD{minor}/device");
        let read = |name| root.read(&format!("{folder}/{name}"));
        // The graphics of a laptop or desktop processor always have this address.
        let built_in = read("uevent").is_some_and(|text| text.contains("=0000:00:02.0"));
        if read("vendor").as_deref() != Some("0x8086") || built_in {
            return Vec::new();
        }
        // Level Zero shows each tile of a Data Center GPU Max as a device.
        let is_max = read("device").is_some_and(|id| id.starts_with("0x0b"));
        let card = numbered(&root.list(&format!("{folder}/drm")), "card").first().copied();
        let engines = card.map(|card| root.list(&format!("{folder}/drm/card{card}/gt")));
        let tiles = if is_max { numbered(&engines.unwrap_or_default(), "gt").len() } else { 1 };
        render_node(root, minor).map_or(Vec::new(), |found| vec![found; tiles.max(1)])
    };
    numbered(&root.list("dev/dri"), "renderD").into_iter().flat_map(cards).collect()
}

fn tpus(root: &Sysroot) -> Vec<Found> {
    let groups = numbered(&root.list("dev/vfio"), "");
    let chip = |(index, device)| {
        let file = match groups.get(index) {
            Some(group) => format!("dev/vfio/{group}"),
            None => format!("dev/accel{index}"),
        };
        Found { device, uuid: None, file: Some(file) }
    };
    tpu::chips(root).into_iter().enumerate().map(chip).collect()
}
