//! Hiding the MPI launcher from ranks that share one agent.
//!
//! To the launcher, that agent is the host's only task. A rank that inherited its variables or its
//! connection would take the host's number for its own rank, and the number of hosts for the size.

use std::ffi::OsStr;
use std::os::fd::RawFd;
use std::{env, fs};

/// How the names start that Open MPI, Hydra and their process managers give a task. The caller's
/// own settings, such as `OMPI_MCA_btl`, are forwarded to the ranks afterwards.
const TASK_VARIABLES: &[&str] = &[
    "OMPI_",
    "PRTE_",
    "PMI_",
    "PMIX_",
    "HYDI_",
    "HYDRA_BSTRAP_",
    "MPI_LOCALRANKID",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_",
    "I_MPI_INFO_",
    "I_MPI_PIN_",
];

/// Keeps the launcher's variables and open files from every process that this one starts.
///
/// # Safety
///
/// No other thread may be running, since this changes the environment.
pub unsafe fn hide() {
    for (name, _) in env::vars_os().filter(|(name, _)| is_task_variable(name)) {
        // SAFETY: the caller has no other thread.
        unsafe { env::remove_var(name) };
    }
    // They stay open here, because Hydra takes a closed connection for a task that has ended.
    for descriptor in open_descriptors().into_iter().filter(|&number| number > 2) {
        // SAFETY: the call touches no memory. It fails for the listing's own descriptor, which is
        // closed by now, and that does no harm.
        unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
    }
}

fn is_task_variable(name: &OsStr) -> bool {
    TASK_VARIABLES.iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
}

fn open_descriptors() -> Vec<RawFd> {
    let listing = fs::read_dir("/proc/self/fd").or_else(|_| fs::read_dir("/dev/fd"));
    let entries = listing.into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}
