//! Starts one program as many ranks through MPICH.
