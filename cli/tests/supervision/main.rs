//! Failures, output, restarts, joining and detached jobs, through the binary.
#![cfg(test)]

mod blame;
mod cleanup;
mod differing_hosts;
mod jobs;
mod joining;
mod output;
mod port;
mod pytorch;
mod readme;
mod restarts;
mod signals;
mod site;

const LAUNCH: &str = env!("CARGO_BIN_EXE_launch");

/// Makes a real-tier test of `$test` for each backend.
macro_rules! on_each_backend {
    ($test:ident) => {
        crate::on_each_backend!($test: ssh Ssh, pdsh Pdsh, openmpi4 OpenMpi4, openmpi5 OpenMpi5,
            mpich Mpich, impi IntelMpi, mvapich Mvapich, slurm Slurm);
    };
    ($test:ident: $($name:ident $backend:ident),+) => {
        mod $test {$(
            #[test]
            #[ignore = "needs root and the test cluster"]
            fn $name() {
                super::$test(launch_fixtures::testbed::Backend::$backend);
            }
        )+}
    };
}
use on_each_backend;
