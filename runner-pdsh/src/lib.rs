//! Starts one program as many ranks through pdsh.
