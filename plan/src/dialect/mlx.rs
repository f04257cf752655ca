//! The `mlx.launch` command line.
