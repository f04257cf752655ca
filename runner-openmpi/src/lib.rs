//! Starts one program as many ranks through Open MPI.
