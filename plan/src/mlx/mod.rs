//! What `launch mlx` and `--framework mlx` have in common.

pub(crate) mod hostfile;

use crate::{Caller, Request};

/// Makes the job an MPI job. By default MLX loads `libmpi` by a name that only a development
/// package provides, so it is given the versioned name.
pub(crate) fn use_mpi(request: &mut Request, caller: &Caller) {
    let file = if cfg!(target_os = "macos") { "libmpi.40.dylib" } else { "libmpi.so.40" };
    let mpirun = caller.which("mpirun");
    let beside = mpirun.and_then(|path| Some(path.parent()?.parent()?.join("lib").join(file)));
    request.env.fill("MLX_MPI_LIBNAME", beside.filter(|path| path.exists()).unwrap_or(file.into()));
    request.mpi = true;
    request.launcher.get_or_insert_with(|| "openmpi".into());
}
