//! Runners that are separate executables.
//!
//! [`serve`] makes any [`Runner`](crate::Runner) an executable. Installed on `PATH` as
//! `launch-runner-NAME`, it is found by [`find`] and [`list`], which make it a `Runner` again.
//! The two sides exchange lines of JSON, so a plug-in can be written in any language:
//! `docs/reference/plugins.md` has the protocol.
//!
//! ```
//! use launch_runner_core::plugin;
//!
//! assert!(plugin::find("no-such-backend")?.is_none());
//! # Ok::<(), launch_runner_core::Error>(())
//! ```

mod child;
mod client;
mod executable;
mod search;
mod server;
mod wire;

pub use client::Plugin;
pub use search::{find, list};
pub use server::serve;

/// The version of the protocol. Adding a field does not change it.
pub const PROTOCOL: u32 = 1;
