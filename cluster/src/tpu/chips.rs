//! Finds TPU chips on the PCI bus.

use launch_runner_core::facts::Device;

use crate::sysroot::Sysroot;

const BUS: &str = "sys/bus/pci/devices";
const GOOGLE: &str = "0x1ae0";
/// v2 and v3, v4, v5e, v5p, v6e, 7x, and a chip for testing. The vendor makes network cards too.
const CHIPS: [&str; 7] = ["0x0027", "0x005e", "0x0063", "0x0062", "0x006f", "0x0076", "0x0056"];

/// The machine's chips, numbered in bus order.
pub(crate) fn chips(root: &Sysroot) -> Vec<Device> {
    let is_chip = |address: &String| {
        let read = |name| root.read(&format!("{BUS}/{address}/{name}")).unwrap_or_default();
        read("vendor") == GOOGLE && CHIPS.contains(&read("device").to_ascii_lowercase().as_str())
    };
    let device = |(number, address): (usize, String)| {
        let mut device = Device::default();
        device.id = number.to_string();
        device.numa_node = root.pci_node(&address);
        device
    };
    root.list(BUS).into_iter().filter(is_chip).enumerate().map(device).collect()
}
