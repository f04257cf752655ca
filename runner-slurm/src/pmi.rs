//! Which of Slurm's MPI plug-ins a program needs. Under the wrong one it may run, with no error,
//! as many worlds of one rank each.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use launch_runner_core::{Job, mpi, probe};

/// Enough to hold the names of the libraries that a program needs.
const HEAD_BYTES: u64 = 4 << 20;

/// Open MPI speaks only PMIx. MPICH and its descendants speak PMI-2.
pub(crate) fn plugin(job: &Job) -> &'static str {
    let program = Path::new(job.mpi_program.as_ref().unwrap_or(&job.program));
    let path = match &job.cwd {
        Some(folder) if program.components().count() > 1 => folder.join(program),
        _ => program.to_owned(),
    };
    let found = probe::find(&path.to_string_lossy(), "");
    if found.is_ok_and(|path| needs_open_mpi(&path)) { "pmix" } else { "pmi2" }
}

fn needs_open_mpi(program: &Path) -> bool {
    // A Python environment that has an MPI of its own loads that one.
    if program.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"python")) {
        return mpi::beside(program, "ompi_info").is_some();
    }
    let mut head = Vec::new();
    let read = File::open(program).and_then(|file| file.take(HEAD_BYTES).read_to_end(&mut head));
    read.is_ok() && head.split(|&byte| byte == 0).any(|name| name == b"libmpi.so.40")
}
