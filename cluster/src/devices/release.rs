//! Whether NVIDIA's driver still holds anything for processes that have exited.

use std::collections::BTreeMap;

use launch_runner_core::env::Environment;
use launch_runner_core::facts::{DEVICE_HELD, DEVICE_RELEASE, FactRequest, HostFacts, Vendor};
use serde::{Deserialize, Serialize};

use super::nvidia;
use crate::sysroot::Sysroot;

/// The use of an idle GPU varies by less than this, and a CUDA context takes more.
const TOLERANCE_MIB: u64 = 256;

/// What is in use on one GPU without belonging to a process that can be seen.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Usage {
    index: String,
    mib: u64,
    pids: Vec<u32>,
}

/// By UUID.
type Usages = BTreeMap<String, Usage>;

/// Answers the topic [`DEVICE_RELEASE`]. If the driver cannot be asked, nothing counts as held.
pub(crate) fn answer(
    request: &FactRequest,
    environment: &Environment,
    root: &Sysroot,
    facts: &mut HostFacts,
) {
    let has_gpus = facts.vendor == Some(Vendor::Nvidia) && !facts.devices.is_empty();
    if !has_gpus || !request.topics.iter().any(|topic| topic == DEVICE_RELEASE) {
        return;
    }
    let query = "--query-gpu=uuid,index,memory.used";
    let Some((gpus, processes)) = nvidia::query_with_processes(root, query, environment) else {
        return;
    };
    let ids: Vec<_> = facts.devices.iter().map(|device| device.id.as_str()).collect();
    let now = usages(&gpus, &processes, &ids, |pid| root.path(&format!("proc/{pid}")).exists());
    let before = facts.notes.get(DEVICE_RELEASE).and_then(|it| serde_json::from_str(it).ok());
    // In a container, the processes of other containers look as if they had exited.
    if before.is_some() || !nvidia::is_container(root) {
        facts.notes.extend(held(&now, before.as_ref()).map(|it| (DEVICE_HELD.to_owned(), it)));
    }
    facts.notes.extend(serde_json::to_string(&now).map(|it| (DEVICE_RELEASE.to_owned(), it)));
}

/// The usage of the GPUs that `ids` name, from the driver's two tables.
fn usages(gpus: &str, processes: &str, ids: &[&str], is_alive: impl Fn(u32) -> bool) -> Usages {
    let mut usages = Usages::new();
    for (uuid, index, mib) in rows(gpus) {
        if ids.iter().any(|id| *id == index || id.starts_with("GPU-") && uuid.starts_with(id)) {
            usages.insert(uuid.to_owned(), Usage { index: index.into(), mib, pids: Vec::new() });
        }
    }
    for (uuid, pid, mib) in rows(processes) {
        match (usages.get_mut(uuid), pid.parse()) {
            (Some(usage), Ok(pid)) if is_alive(pid) => usage.mib = usage.mib.saturating_sub(mib),
            (Some(usage), Ok(pid)) => usage.pids.push(pid),
            _ => {}
        }
    }
    usages
}

/// The last column is memory, which some systems give as `[N/A]`.
fn rows(table: &str) -> impl Iterator<Item = (&str, &str, u64)> {
    table.lines().filter_map(|line| {
        let mut cells = line.split(',').map(str::trim);
        Some((cells.next()?, cells.next()?, cells.next()?.parse().unwrap_or(0)))
    })
}

/// The first thing that is in use now and was not before, in words.
fn held(now: &Usages, before: Option<&Usages>) -> Option<String> {
    now.iter().find_map(|(uuid, Usage { index, mib, pids })| {
        let before = before.and_then(|before| before.get(uuid));
        if let Some(pid) = pids.iter().find(|pid| before.is_none_or(|it| !it.pids.contains(pid))) {
            return Some(format!("GPU {index} lists process {pid}, which has exited"));
        }
        let more = mib.saturating_sub(before?.mib);
        (more > TOLERANCE_MIB)
            .then(|| format!("GPU {index} has {more} MiB more in use than before"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The job has the GPUs 0 and 1, and only the process 1 is alive.
    fn read(memory: [u64; 3], processes: &str) -> Usages {
        let [a, b, c] = memory;
        let gpus = format!("GPU-a, 0, {a}\nGPU-bb, 1, {b}\nGPU-c, 2, {c}\n");
        usages(&gpus, processes, &["0", "GPU-b"], |pid| pid == 1)
    }

    #[test]
    fn only_what_exited_processes_have_left_on_the_jobs_gpus_is_held() {
        let before = read([900, 4, 4], "GPU-a, 5, 800\n");
        let since = |memory, processes| held(&read(memory, processes), Some(&before));
        assert_eq!(since([1000, 4, 9000], "GPU-a, 5, 800\nGPU-c, 7, 9000\n"), None);
        assert_eq!(since([900, 9004, 4], "GPU-bb, 1, 9000\n"), None);
        assert_eq!(
            since([900, 9004, 4], "").unwrap(),
            "GPU 1 has 9000 MiB more in use than before"
        );
        assert_eq!(
            since([900, 4, 4], "GPU-a, 7, [N/A]\n").unwrap(),
            "GPU 0 lists process 7, which has exited"
        );
    }

    #[test]
    fn without_a_baseline_only_processes_count() {
        assert_eq!(held(&read([9000; 3], "No running processes found\n"), None), None);
        assert!(held(&read([9000; 3], "GPU-a, 7, 9000\n"), None).is_some());
    }
}
