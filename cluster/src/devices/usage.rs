//! Which processes use NVIDIA's GPUs, and how much.

use std::collections::BTreeMap;

use launch_runner_core::env::Environment;
use launch_runner_core::facts::{DEVICE_USE, FactRequest, HostFacts, Vendor};

use super::nvidia;
use crate::sysroot::Sysroot;

/// Answers the topic [`DEVICE_USE`], if the driver can be asked.
pub(crate) fn answer(
    request: &FactRequest,
    environment: &Environment,
    root: &Sysroot,
    facts: &mut HostFacts,
) {
    let has_gpus = facts.vendor == Some(Vendor::Nvidia) && !facts.devices.is_empty();
    if has_gpus
        && request.topics.iter().any(|topic| topic == DEVICE_USE)
        && let Some((gpus, processes)) =
            nvidia::query_with_processes(root, "--query-gpu=uuid,utilization.gpu", environment)
    {
        facts.notes.insert(DEVICE_USE.to_owned(), note(&gpus, &processes));
    }
}

/// Some systems give `[N/A]` in place of a number.
fn note(gpus: &str, processes: &str) -> String {
    let percents: BTreeMap<_, _> = gpus.lines().filter_map(|line| line.split_once(',')).collect();
    let number = |text: &str| text.trim().parse::<u64>().ok();
    let cell = |number: Option<u64>| number.map(|it| it.to_string()).unwrap_or_default();
    let row = |line: &str| {
        let mut cells = line.split(',');
        let (uuid, pid, mib) = (cells.next()?, number(cells.next()?)?, number(cells.next()?));
        let percent = cell(percents.get(uuid).and_then(|it| number(it)));
        Some(format!("{pid},{uuid},{percent},{}\n", cell(mib.map(|it| it.saturating_mul(1 << 20)))))
    };
    processes.lines().filter_map(row).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_process_gets_the_use_of_its_gpu() {
        let processes = "GPU-a, 7, 2\nGPU-b, 8, [N/A]\nNo running processes found\n";
        assert_eq!(
            super::note("GPU-a, 93\nGPU-b, [N/A]\n", processes),
            "7,GPU-a,93,2097152\n8,GPU-b,,\n"
        );
    }
}
