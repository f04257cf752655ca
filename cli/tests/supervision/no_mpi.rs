//! `--no-mpi`.
