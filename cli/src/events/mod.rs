//! A job's events as JSON, which `--on-event` and `LAUNCH_EVENTS_FD` share.

mod message;
pub mod stream;

pub use self::message::{Message, Translator};
