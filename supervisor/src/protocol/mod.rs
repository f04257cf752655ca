//! What the head and its agents send each other, and how it is framed and encrypted.
//!
//! The encoding is not self-describing, so both ends must be of one [`VERSION`]. They compare
//! versions first, in the text of an [`announce`]ment, whose form never changes.

pub mod announce;
pub mod codec;
mod lease;
pub mod link;
mod measurement;
mod messages;
pub mod noise;
#[cfg(test)]
mod pinned;
mod summary;

use std::time::Duration;

pub use self::lease::*;
pub use self::measurement::*;
pub use self::messages::*;
pub use self::summary::RosterSummary;

/// The release, and a revision to raise with any change to the messages. A test checks that.
pub const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "/7");

/// The first argument of an executable that is started as an agent.
pub const AGENT_FLAG: &str = "--launch-agent";

/// Holds the script that looks for the executable on a host where it is not at the head's path.
/// An executable of another build at that path runs the script too.
pub const FALLBACK_VARIABLE: &str = "LAUNCH_AGENT_FALLBACK";

/// How often the head is told that ranks are writing output which it does not receive.
pub const ACTIVITY_INTERVAL: Duration = Duration::from_millis(200);

/// The most that [`AgentSettings::window`] can be.
pub const MAX_WINDOW: usize = 1 << 20;
