//! Other launchers' command lines, translated into a [`Request`](crate::Request).

#[allow(dead_code, reason = "not every dialect is written yet")]
mod argparse;
pub mod deepspeed;
pub mod mlx;
pub mod msrun;
pub mod torchrun;
