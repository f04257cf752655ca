//! A host's accelerators, and the variables that choose among them.

mod ascend;
mod nvidia;
pub(crate) mod release;
mod scan;
pub(crate) mod usage;

use std::collections::HashMap;

use launch_runner_core::Error;
use launch_runner_core::env::{Edits, Environment};
use launch_runner_core::facts::{Device, FactRequest, HostFacts, Vendor};
use rustix::fs::{Access, access};
use rustix::io::Errno;

use crate::sysroot::Sysroot;
use crate::text::number;
use crate::variables;

const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";
const LEVEL_ZERO: &str = "ZE_AFFINITY_MASK";
const ASCEND: &str = "ASCEND_RT_VISIBLE_DEVICES";
const TPU: &str = "TPU_VISIBLE_CHIPS";

/// Every variable that hides devices from a process.
pub const MASKS: [&str; 6] = [CUDA, HIP, ROCR, LEVEL_ZERO, ASCEND, TPU];

/// The names, for [`mask`], of the devices at these slots. On a host where none was found, the
/// slots' own numbers.
pub fn choose(facts: &HostFacts, slots: &[u32]) -> Result<Vec<String>, Error> {
    let name = |&slot: &u32| match facts.devices.get(slot as usize) {
        Some(device) => Ok(device.id.clone()),
        None if facts.devices.is_empty() => Ok(slot.to_string()),
        None => Err(Error::usage(format!("slot {slot} has no device")).hint(format!(
            "the job may use {} there; slots count them from 0, within any mask that is set",
            facts.devices.len()
        ))),
    };
    slots.iter().map(name).collect()
}

/// The variables that hide all but these devices from a process. Without a vendor, CUDA's is set.
pub fn mask(vendor: Option<Vendor>, ids: &[String]) -> Edits {
    let names: &[&'static str] = match vendor {
        // HIP reads both, and libraries refuse to start when the two differ.
        Some(Vendor::Amd) => &[HIP, CUDA],
        Some(Vendor::Intel) => &[LEVEL_ZERO],
        Some(Vendor::Ascend) => &[ASCEND],
        Some(Vendor::Tpu) => &[TPU],
        _ => &[CUDA],
    };
    let mut edits = Edits::default();
    for &name in names {
        edits.set(name, ids.join(","));
    }
    edits
}

/// A device that the kernel shows.
#[derive(Clone, Default)]
pub(crate) struct Accelerator {
    device: Device,
    uuid: Option<String>,
    /// The file that a process holds open while it uses the device, relative to the root.
    pub file: Option<String>,
}

impl Accelerator {
    /// The device of a file, unless the file is missing or a cgroup withholds it. The file is not
    /// opened, because that would initialise the device.
    fn if_accessible(root: &Sysroot, file: String) -> Option<Self> {
        match access(root.path(&file), Access::READ_OK) {
            Err(Errno::NOENT | Errno::PERM | Errno::ACCESS) => None,
            _ => Some(Self { file: Some(file), ..Self::default() }),
        }
    }

    pub fn id(&self) -> &str {
        &self.device.id
    }

    pub fn into_device(self) -> Device {
        self.device
    }

    fn with_id(mut self, id: impl ToString) -> Self {
        self.device.id = id.to_string();
        self
    }
}

/// The vendor and the devices that a process with this environment would see.
pub(crate) fn visible(
    root: &Sysroot,
    request: &FactRequest,
    environment: &Environment,
) -> Result<Option<(Vendor, Vec<Accelerator>)>, Error> {
    let mut hardware = scan::hardware(root, request.topology, environment);
    if request.device_network && matches!(hardware, None | Some((Vendor::Ascend, _))) {
        let known = hardware.map(|(_, found)| found).unwrap_or_default();
        hardware = Some((Vendor::Ascend, ascend::with_network(known, environment)?));
    }
    let get = |name| variables::raw(environment, name);
    let Some((vendor, all)) = hardware else {
        // Every GPU is withheld from this process, and no mask can bring one back.
        if nvidia::has_device_files(root) {
            return Ok(None);
        }
        // A sandbox may have devices that no file shows, so the devices of a mask are taken to
        // exist.
        let masks = [
            (HIP, Vendor::Amd),
            (CUDA, Vendor::Nvidia),
            (ROCR, Vendor::Amd),
            (ASCEND, Vendor::Ascend),
            (LEVEL_ZERO, Vendor::Intel),
        ];
        return Ok(masks.into_iter().find_map(|(name, vendor)| {
            let found = apply_mask(get(name)?, None);
            let found = match name {
                ROCR => renumbered(found),
                LEVEL_ZERO => merge_tiles(found, environment),
                _ => found,
            };
            (!found.is_empty()).then_some((vendor, found))
        }));
    };
    let narrow = |all: Vec<Accelerator>, mask: Option<&str>| match mask {
        Some(mask) => apply_mask(mask, Some(&all)),
        None => all,
    };
    let set = |name| variables::get(environment, name);
    let found = match vendor {
        // HIP's mask counts among the devices that ROCr's mask leaves.
        Vendor::Amd => narrow(renumbered(narrow(all, get(ROCR))), get(HIP).or(get(CUDA))),
        // Level Zero and libtpu treat an empty mask as unset.
        Vendor::Intel => merge_tiles(narrow(all, set(LEVEL_ZERO)), environment),
        Vendor::Tpu => narrow(all, set(TPU)),
        Vendor::Ascend => narrow(all, get(ASCEND)),
        _ => narrow(all, get(CUDA)),
    };
    Ok(Some((vendor, found)))
}

/// Whether Level Zero shows an Intel card as one device, however many tiles it has.
fn has_composite_hierarchy(environment: &Environment) -> bool {
    variables::get(environment, "ZE_FLAT_DEVICE_HIERARCHY") == Some("COMPOSITE")
}

/// In the composite hierarchy, the tiles of one card in a mask such as `0.0,0.1` are one device.
fn merge_tiles(entries: Vec<Accelerator>, environment: &Environment) -> Vec<Accelerator> {
    if !has_composite_hierarchy(environment) {
        return entries;
    }
    let mut cards: Vec<Accelerator> = Vec::new();
    let mut index_of_card = HashMap::new();
    for entry in entries {
        let card = entry.id().split('.').next().unwrap_or_default().to_owned();
        let index = *index_of_card.entry(card).or_insert(cards.len());
        match cards.get_mut(index) {
            Some(card) => card.device.id.extend([",", entry.id()]),
            None => cards.push(entry),
        }
    }
    cards
}

fn renumbered(found: Vec<Accelerator>) -> Vec<Accelerator> {
    found.into_iter().enumerate().map(|(index, found)| found.with_id(index)).collect()
}

/// The devices that a mask names, in its order. As in CUDA, the first entry that names no device,
/// such as `-1`, ends the list.
fn apply_mask(mask: &str, all: Option<&[Accelerator]>) -> Vec<Accelerator> {
    let device = |entry: &str| {
        let found = if entry.starts_with("GPU-") || entry.starts_with("MIG-") {
            // A UUID may be cut short. MIG names are known to the driver alone.
            let uuid = entry.trim_start_matches("MIG-").split('/').next().unwrap_or_default();
            let owns =
                |found: &&Accelerator| found.uuid.as_ref().is_some_and(|id| id.starts_with(uuid));
            all.unwrap_or_default().iter().find(owns).cloned().unwrap_or_default()
        } else {
            // Intel's `1.0` is the first tile of card 1.
            let (card, tile) = entry.split_once('.').unwrap_or((entry, "0"));
            let index: usize = number::<u32>(tile).and(number(card))?;
            all.map_or(Some(Accelerator::default()), |all| all.get(index).cloned())?
        };
        Some(found.with_id(entry))
    };
    mask.split(',').map(str::trim).map_while(device).collect()
}
