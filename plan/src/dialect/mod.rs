//! Other launchers' command lines, translated into a [`Request`](crate::Request).

pub mod deepspeed;
pub mod mlx;
pub mod msrun;
pub mod torchrun;
