//! Finds TPU chips on the PCI bus.

use std::fs;
use std::path::{Path, PathBuf};

use launch_runner_core::facts::Device;

const GOOGLE: &str = "0x1ae0";
/// v2 and v3, v4, v5e, v5p, v6e, 7x, and a chip for testing. The vendor makes network cards too.
const CHIPS: [&str; 7] = ["0x0027", "0x005e", "0x0063", "0x0062", "0x006f", "0x0076", "0x0056"];

/// The chips of the machine whose `sys` folder is in `root`, numbered in bus order.
pub fn chips(root: &Path) -> Vec<Device> {
    let Ok(entries) = fs::read_dir(root.join("sys/bus/pci/devices")) else { return Vec::new() };
    let mut folders: Vec<PathBuf> =
        entries.flatten().map(|entry| entry.path()).filter(|folder| is_chip(folder)).collect();
    folders.sort();
    let device = |(number, folder): (usize, &PathBuf)| {
        let mut device = Device::default();
        device.id = number.to_string();
        device.numa_node = attribute(folder, "numa_node").parse().ok();
        device
    };
    folders.iter().enumerate().map(device).collect()
}

fn is_chip(folder: &Path) -> bool {
    attribute(folder, "vendor") == GOOGLE && CHIPS.contains(&attribute(folder, "device").as_str())
}

fn attribute(folder: &Path, name: &str) -> String {
    fs::read_to_string(folder.join(name)).unwrap_or_default().trim().to_ascii_lowercase()
}
