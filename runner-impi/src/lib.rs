//! Starts one program as many ranks through Intel MPI.
