//! What a host knows about itself.
//!
//! These types cross the wire in a format that is not self-describing: no field may be skipped.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::role::RoleFacts;

/// A [topic](FactRequest::topics): whether the devices have been released by processes that have
/// exited. The gatherer records what is in use in the note of this name. If it finds an earlier
/// record there, it compares with that.
pub const DEVICE_RELEASE: &str = "device_release";
/// The note that says, in words, what has not been released. It is absent if all has been.
pub const DEVICE_HELD: &str = "device_release.held";
/// A [topic](FactRequest::topics): which processes use the devices. The note of this name has a line
/// `PID,DEVICE,PERCENT,BYTES` for each process on each device. The percentage is that of the whole
/// device, and the memory is the process's. What is not known is empty.
pub const DEVICE_USE: &str = "device_use";

/// The facts that cost something to gather, and so are gathered only on request.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FactRequest {
    /// The variables to report in [`HostFacts::variables`].
    pub variables: Vec<String>,
    /// Fill in [`HostFacts::cpus`] and each device's NUMA node.
    pub topology: bool,
    /// Fill in each device's network identity.
    pub device_network: bool,
    /// Further subjects, by a name that the gatherer knows, answered in [`HostFacts::notes`].
    pub topics: Vec<String>,
}

/// One host, as its agent found it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HostFacts {
    /// The name that the host gives itself.
    pub hostname: String,
    /// The working directory, as an absolute path.
    pub cwd: OsString,
    /// Where each [`Need`](crate::process::Need) was found, in the order asked.
    pub found: Vec<OsString>,
    /// The variables asked for that are set, as a rank would inherit them.
    pub variables: BTreeMap<String, String>,
    /// The addresses of the interfaces that are up, loopback included.
    pub addresses: Vec<Address>,
    /// The address of this host over which the head and the agent talk, where known.
    pub channel_address: Option<IpAddr>,
    /// The addresses of other hosts that this one tried, and whether each answered.
    pub reached: Vec<(IpAddr, bool)>,
    /// Ports that nothing uses, fresh for each attempt.
    pub free_ports: Vec<u16>,
    /// Those of the ports asked about that are in use.
    pub busy_ports: Vec<u16>,
    /// How far the host's clock is ahead of the head's, in milliseconds.
    pub clock_ahead_ms: i64,
    /// How many CPUs the job may use.
    pub cpu_count: u32,
    /// Those CPUs, when the topology was asked for.
    pub cpus: Vec<Cpu>,
    /// Who made the accelerators.
    pub vendor: Option<Vendor>,
    /// The accelerators that the job may use, in the order that slots index them.
    pub devices: Vec<Device>,
    /// Answers to [`FactRequest::topics`].
    pub notes: BTreeMap<String, String>,
    /// What each role that was asked about would find, by its name.
    #[serde(default)]
    pub roles: BTreeMap<String, RoleFacts>,
}

impl HostFacts {
    /// These facts without any text, for a host that takes only numbers and addresses from others.
    #[must_use]
    pub fn numbers_only(&self) -> Self {
        let address = |known: &Address| Address { interface: String::new(), ..*known };
        let device = |known: &Device| Device {
            id: known.id.parse::<u32>().map(|id| id.to_string()).unwrap_or_default(),
            ..*known
        };
        Self {
            addresses: self.addresses.iter().map(address).collect(),
            channel_address: self.channel_address,
            reached: self.reached.clone(),
            free_ports: self.free_ports.clone(),
            busy_ports: self.busy_ports.clone(),
            cpu_count: self.cpu_count,
            vendor: self.vendor,
            devices: self.devices.iter().map(device).collect(),
            ..Self::default()
        }
    }
}

/// One address of one interface.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Address {
    /// The interface's name.
    pub interface: String,
    /// The address.
    pub ip: IpAddr,
    /// The length of its network prefix.
    pub prefix_len: u8,
}

impl Address {
    /// `ip/prefix_len` on `interface`.
    pub fn new(interface: impl Into<String>, ip: IpAddr, prefix_len: u8) -> Self {
        Self { interface: interface.into(), ip, prefix_len }
    }

    /// Whether its interface leads only to the host's own containers or virtual machines.
    pub fn is_on_a_bridge(&self) -> bool {
        // Docker's own networks are `br-` and twelve digits. A site's `br-data` is a real network.
        let by_docker =
            |id: &str| id.len() == 12 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        BRIDGES.iter().any(|start| self.interface.starts_with(start))
            || self.interface.strip_prefix("br-").is_some_and(by_docker)
    }
}

/// How the interfaces of container and virtual-machine networks begin.
const BRIDGES: [&str; 14] = [
    "docker",
    "podman",
    "virbr",
    "lxcbr",
    "lxdbr",
    "vmnet",
    "vboxnet",
    "veth",
    "cni",
    "flannel",
    "cali",
    "cilium",
    "kube-",
    "nodelocaldns",
];

/// One logical CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cpu {
    /// Its number, as affinity masks have it.
    pub id: u32,
    /// Its physical core, unique on the host. Hyperthread siblings share one.
    pub core: u32,
    /// Its socket.
    pub package: u32,
    /// Its NUMA node.
    pub numa_node: u32,
}

/// A maker of accelerators.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Vendor {
    /// NVIDIA GPUs.
    Nvidia,
    /// AMD GPUs.
    Amd,
    /// Intel GPUs.
    Intel,
    /// Huawei Ascend NPUs.
    Ascend,
    /// Google TPU chips.
    Tpu,
}

/// One accelerator.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Device {
    /// How the vendor's mask names it: a number, a UUID or a MIG name.
    pub id: String,
    /// Its number on the whole machine, which a container does not change (Ascend).
    pub physical_id: Option<u32>,
    /// The NUMA node nearest to it.
    pub numa_node: Option<u32>,
    /// Its own network address.
    pub address: Option<IpAddr>,
    /// The super pod that it belongs to (Ascend A3).
    pub super_pod_id: Option<u64>,
    /// Its number in that super pod.
    pub super_device_id: Option<u64>,
}
