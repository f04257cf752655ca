use launch_runner_core::mpi::{self, Flavour};
use launch_runner_core::prelude::*;
use launch_runner_core::{async_trait, ssh};

use crate::hydra::{self, Hydra};

/// Starts a job with one `mpiexec` command of MPICH.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mpich;

#[async_trait]
impl Runner for Mpich {
    fn name(&self) -> &str {
        "mpich"
    }

    async fn backend_exists(&self) -> Availability {
        Flavour::Mpich.version(hydra::PROGRAM).await.into()
    }

    fn validate_args(&self, job: &Job) -> Result<(), Error> {
        hydra::validate(job, self)
    }

    fn get_cmd(&self, job: &Job) -> Result<Invocation, Error> {
        self.validate_args(job)?;
        Hydra::MPICH.invocation(job, mpi::script(job))
    }

    fn capabilities(&self) -> Capabilities {
        mpi::capabilities()
    }

    fn classify(&self, line: &str) -> Remark {
        ssh::classify(line)
    }
}
