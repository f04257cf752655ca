//! Which of the caller's variables the ranks get.

use std::collections::HashSet;
use std::ffi::OsString;

use launch_cluster::devices::MASKS;
use launch_runner_core::env::Edits;
use launch_runner_core::rank;

use crate::site::Site;
use crate::{Caller, Request, setting_names};

/// These identify a process of some other job, or hold a secret of `launch`.
const IDENTITY: &[&str] = &[
    "PMI*",
    "OMPI_COMM_*",
    "OMPI_UNIVERSE_SIZE",
    "OMPI_MCA_ess*",
    "OMPI_MCA_orte_hnp_uri",
    "OMPI_MCA_orte_local_daemon_uri",
    "SLURM_*",
    "SLURMD_*",
    "HYDRA_*",
    "MPI_LOCALRANKID",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_*",
    "PALS_*",
    "JSM_NAMESPACE_*",
    "FLUX_TASK_*",
    "ROLE_NAME",
    "ROLE_RANK",
    "ROLE_WORLD_SIZE",
    "TORCHELASTIC_ERROR_FILE",
    "TORCHELASTIC_MAX_RESTARTS",
    "TORCHELASTIC_RESTART_COUNT",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_USE_AGENT_STORE",
    "LAUNCH_TOKEN",
];

/// This belongs to the Python configuration library of the same name, and not to MPICH's Hydra.
const NOT_IDENTITY: &str = "HYDRA_FULL_ERROR";

/// These describe one login or one host.
const HOST_SPECIFIC: &[&str] = &[
    "HOME",
    "USER",
    "LOGNAME",
    "SHELL",
    "MAIL",
    "HOST",
    "HOSTNAME",
    "PWD",
    "OLDPWD",
    "SHLVL",
    "_",
    "TMPDIR",
    "SSH_*",
    "KRB5CCNAME",
    "GPG_TTY",
    "DISPLAY",
    "WAYLAND_DISPLAY",
    "XAUTHORITY",
    "DBUS_*",
    "XDG_RUNTIME_DIR",
    "XDG_SESSION_*",
    "TMUX*",
    "STY",
    "XPC_*",
    "__CF*",
    "PBS_NODENUM",
    "PBS_TASKNUM",
    "PBS_VNODENUM",
    "LSF_PM_TASKID",
    "LWS_WORKER_INDEX",
    "JOB_COMPLETION_INDEX",
    "PET_NODE_RANK",
    "NVIDIA_VISIBLE_DEVICES",
    "HCCL_IF_IP",
    "VLLM_HOST_IP",
    "CLOUD_TPU_TASK_ID",
    "TPU_WORKER_ID",
    "TPU_VISIBLE_*",
    "TPU_PROCESS_PORT",
    "PJRT_LOCAL_PROCESS_*",
    "MS_ROLE",
    "MS_NODE_ID",
    "MS_WORKER_IP",
    "RANK_ID",
    "DEVICE_ID",
];

/// These belong to one Slurm step on one node, such as the step's network credentials.
const STEP_SPECIFIC: &[&str] = &["SLINGSHOT_*"];

/// A scheduler sets these for each process that it starts, and many differ between hosts. So the
/// caller's value is only for a host that has none.
const SET_BY_SCHEDULER: &[&str] = &[
    "PBS_*",
    "NCPUS",
    "LSB_*",
    "LSF_*",
    "LS_*",
    "CUDA_VISIBLE_DEVICES_ORIG",
    "SGE_*",
    "QRSH_*",
    "QUEUE",
    "ARC",
    "TMP",
];

/// The mask of AMD's OpenCL and HIP runtimes, which Slurm sets beside the others.
const DEVICE_ORDINAL: &str = "GPU_DEVICE_ORDINAL";

/// These point to the caller's software, which a container image does not have.
const SEARCH_PATHS: &[&str] = &[
    "PATH",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "DYLD_*",
    "LIBRARY_PATH",
    "CPATH",
    "PYTHONPATH",
    "PYTHONHOME",
    "VIRTUAL_ENV*",
    "CONDA_*",
    "CUDA_HOME",
    "CUDA_PATH",
    "ROCM_PATH",
];

/// The only variables forwarded with `--direct`, where a value may show in `ps`.
const DIRECT: &[&str] = &[
    "PATH",
    "LD_LIBRARY_PATH",
    "LANG",
    "LC_*",
    "PYTHON*",
    "VIRTUAL_ENV",
    "CONDA_PREFIX",
    "OMP_*",
    "MKL_*",
    "CUDA_*",
    "NCCL_*",
    "RCCL_*",
    "HSA_*",
    "GLOO_*",
    "UCX_*",
    "FI_*",
    "OMPI_MCA_*",
    "I_MPI_*",
    "MPIR_CVAR_*",
    "MV2_*",
    "TORCH_*",
    "PYTORCH_*",
    "ASCEND_*",
    "HCCL_*",
    "JAX_*",
    "XLA_*",
];

/// Every process needs these, so they are never hidden from the backend.
const ESSENTIAL: &[&str] = &["PATH", "HOME", "USER", "LOGNAME", "SHELL", "TMPDIR"];

/// A backend's own command needs these to start, to log in, or to find its allocation.
const BACKEND_NEEDS: &[&str] = &[
    "LD_LIBRARY_PATH",
    "DYLD_*",
    "SSH_AUTH_SOCK",
    "KRB5CCNAME",
    "XDG_RUNTIME_DIR",
    "PDSH_*",
    "SLURM_*",
    "SRUN_*",
    "PBS_*",
    "LSB_*",
    "LSF_*",
    "SGE_*",
    "PE_*",
    "HYDRA_*",
    "I_MPI_*",
    "OPAL_*",
    "OMPI_ALLOW_*",
    "OMPI_MCA_*",
    "PRTE_*",
    "PMIX_MCA_*",
];

/// The caller's variables, grouped by what happens to them.
#[derive(Default)]
pub(crate) struct Forwarding {
    /// These are set on every host.
    pub sent: Vec<(String, OsString)>,
    /// Those of `sent` that give way to a host's own value.
    yielding: HashSet<String>,
    /// These are set only on the caller's own host, [`Site::granted_host`].
    pub sent_to_own_host: Vec<(String, OsString)>,
    /// These are hidden from the backend's command, which might copy them to the hosts.
    pub withheld: Vec<String>,
    /// The backend's command needs these, so the agents remove them instead.
    pub removed: Vec<String>,
}

impl Forwarding {
    pub fn new(request: &Request, caller: &Caller, site: &Site) -> Self {
        let mut forwarding = Self::default();
        for (name, value) in &caller.env {
            let Some(name) = name.to_str() else { continue };
            let needed = matches_any(ESSENTIAL, name)
                || (!site.capabilities.local_only && matches_any(BACKEND_NEEDS, name));
            match action(name, request, site) {
                Action::Send => forwarding.sent.push((name.to_owned(), value.clone())),
                Action::SendUnlessSet => {
                    forwarding.sent.push((name.to_owned(), value.clone()));
                    forwarding.yielding.insert(name.to_owned());
                }
                Action::SendToOwnHost => {
                    forwarding.sent_to_own_host.push((name.to_owned(), value.clone()));
                    forwarding.withheld.push(name.to_owned());
                }
                Action::Inherit => {}
                Action::Remove if needed => forwarding.removed.push(name.to_owned()),
                Action::Withhold if needed => {}
                Action::Withhold | Action::Remove => forwarding.withheld.push(name.to_owned()),
            }
        }
        forwarding
    }

    /// The changes to an agent's environment.
    pub fn edits(&self, is_own_host: bool) -> Edits {
        let mut edits = Edits::default();
        for name in &self.removed {
            edits.unset(name.clone());
        }
        let own = self.sent_to_own_host.iter().filter(|_| is_own_host);
        for (name, value) in self.sent.iter().chain(own) {
            if self.yielding.contains(name) {
                edits.fill(name.clone(), value);
            } else {
                edits.set(name.clone(), value);
            }
        }
        edits
    }
}

enum Action {
    Send,
    /// Send it, for the hosts that do not have it.
    SendUnlessSet,
    /// Send it to the caller's own host only.
    SendToOwnHost,
    /// Do not send it, but let a rank inherit it.
    Inherit,
    /// Do not send it, and hide it from the backend unless the backend needs it.
    Withhold,
    /// Make sure that no rank has it.
    Remove,
}

fn action(name: &str, request: &Request, site: &Site) -> Action {
    if name.starts_with("SLURM") && (site.in_slurm_step || name == "SLURM_CONF") {
        return Action::Inherit;
    }
    if name.starts_with("PMIX_MCA_") {
        return Action::Withhold;
    }
    if rank::VARIABLES.contains(&name)
        || (matches_any(IDENTITY, name) && name != NOT_IDENTITY)
        || setting_names::is_setting(name)
    {
        return Action::Remove;
    }
    let is_mask = MASKS.contains(&name) || name == DEVICE_ORDINAL;
    let is_held_back = match site.granted_host {
        // A pattern such as `CUDA_*` must not uncover other jobs' devices by accident.
        Some(_) if is_mask => request.no_forward.iter().any(|named| named == name),
        _ => matches_any(&request.no_forward, name),
    };
    if is_held_back {
        return Action::Withhold;
    }
    if request.forward.iter().any(|named| named == name) {
        return Action::Send;
    }
    // Without agents, this host's ranks can have a variable of their own only by inheriting it.
    let own_host_only = match site.granted_host {
        Some(_) if request.direct => Action::Inherit,
        Some(_) => Action::SendToOwnHost,
        None => Action::Withhold,
    };
    if is_mask {
        return match site.relative_mask {
            // The planner sets the mask, once it knows which devices the agent can open.
            Some(_) if !request.direct => Action::Withhold,
            None if site.only_here => Action::Send,
            _ => own_host_only,
        };
    }
    if matches_any(STEP_SPECIFIC, name) {
        return match (site.only_here, site.uses_mpirun()) {
            (true, _) => Action::Inherit,
            (false, true) => own_host_only,
            (false, false) => Action::Withhold,
        };
    }
    if matches_any(HOST_SPECIFIC, name) {
        return if site.only_here { Action::Inherit } else { Action::Withhold };
    }
    if site.in_image && matches_any(SEARCH_PATHS, name) {
        // The container command may need these, and it decides which variables reach the container.
        return Action::Inherit;
    }
    let allowed = match (request.forward.is_empty(), request.direct) {
        (false, _) => matches_any(&request.forward, name),
        (true, true) => matches_any(DIRECT, name),
        (true, false) => true,
    };
    match allowed {
        true if site.scheduler.is_some() && matches_any(SET_BY_SCHEDULER, name) => {
            Action::SendUnlessSet
        }
        true => Action::Send,
        false => Action::Withhold,
    }
}

/// Whether a variable means the same in another login on another host.
pub(crate) fn is_portable(name: &str, in_image: bool) -> bool {
    let is_bound = rank::VARIABLES.contains(&name)
        || setting_names::is_setting(name)
        || MASKS.contains(&name)
        || name == DEVICE_ORDINAL
        || [IDENTITY, HOST_SPECIFIC, STEP_SPECIFIC].iter().any(|list| matches_any(list, name))
        || in_image && matches_any(SEARCH_PATHS, name);
    !is_bound || name == NOT_IDENTITY || name.starts_with("PMIX_MCA_")
}

fn matches_any(patterns: &[impl AsRef<str>], name: &str) -> bool {
    patterns.iter().any(|pattern| matches(pattern.as_ref().as_bytes(), name.as_bytes()))
}

/// Matches a pattern in which `*` is any text and `?` any one byte.
fn matches(mut pattern: &[u8], mut name: &[u8]) -> bool {
    // On a mismatch it is enough to backtrack to the last `*`, so the time is never exponential.
    let mut star: Option<(&[u8], &[u8])> = None;
    loop {
        (pattern, name) = match (pattern, name, star) {
            ([], [], _) => return true,
            ([b'*', rest @ ..], ..) => *star.insert((rest, name)),
            ([wanted, rest @ ..], [found, more @ ..], _) if wanted == found || *wanted == b'?' => {
                (rest, more)
            }
            (.., Some((rest, [_, more @ ..]))) => *star.insert((rest, more)),
            _ => return false,
        };
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn by_definition(pattern: &[u8], name: &[u8]) -> bool {
        match pattern {
            [] => name.is_empty(),
            [b'*', rest @ ..] => (0..=name.len()).any(|skip| by_definition(rest, &name[skip..])),
            [wanted, rest @ ..] => name.split_first().is_some_and(|(found, more)| {
                (wanted == found || *wanted == b'?') && by_definition(rest, more)
            }),
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]
        #[test]
        fn globs_match_by_their_definition(pattern in "[ab*?]{0,6}", name in "[ab]{0,7}") {
            let pattern = pattern.as_bytes();
            let name = name.as_bytes();
            prop_assert_eq!(matches(pattern, name), by_definition(pattern, name));
        }
    }

    #[test]
    fn the_manual_lists_every_pattern() {
        let manual = include_str!("../../docs/reference/ranks.md");
        let kept = [IDENTITY, HOST_SPECIFIC, STEP_SPECIFIC, SET_BY_SCHEDULER, SEARCH_PATHS];
        for pattern in [&kept.concat(), DIRECT, ESSENTIAL, BACKEND_NEEDS].concat() {
            assert!(
                manual.contains(&format!("`{pattern}`")),
                "{pattern} is not in docs/reference/ranks.md"
            );
        }
    }
}
