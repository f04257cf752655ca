use launch_runner_core::mpi::{self, Flavour};
use launch_runner_core::prelude::*;
use launch_runner_core::{async_trait, ssh};
use launch_runner_mpich::hydra::{self, Hydra};

/// Starts a job with one `mpiexec` command of Intel MPI.
#[derive(Clone, Copy, Debug, Default)]
pub struct IntelMpi;

#[async_trait]
impl Runner for IntelMpi {
    fn name(&self) -> &str {
        "impi"
    }

    async fn backend_exists(&self) -> Availability {
        Flavour::Intel.version(hydra::PROGRAM).await.into()
    }

    fn validate_args(&self, job: &Job) -> Result<(), Error> {
        hydra::validate(job, self)
    }

    fn get_cmd(&self, job: &Job) -> Result<Invocation, Error> {
        self.validate_args(job)?;
        Hydra::INTEL.invocation(job, mpi::script(job))
    }

    fn capabilities(&self) -> Capabilities {
        mpi::capabilities()
    }

    fn classify(&self, line: &str) -> Remark {
        ssh::classify(line)
    }
}
