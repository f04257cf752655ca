//! The messages of a call: a job whose program is sent with it, and whose ranks give results.

use serde::{Deserialize, Serialize};

/// The most that one rank's result may take. The Python module has the same limit.
pub const MAX_RESULT_BYTES: u64 = 4 << 30;

/// From the head to a host's first agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CallToAgent {
    /// An input of this size follows. The host is not prepared until it has all of it.
    Begin(u64),
    /// More of the input. Answered by [`CallFromAgent::InputWritten`].
    Input(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Answers [`CallFromAgent::Result`].
    ResultStored,
}

/// From that agent to the head.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CallFromAgent {
    InputWritten,
    Result(ResultPiece),
}

/// A part of what one rank has returned or raised.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ResultPiece {
    pub attempt: u32,
    pub rank: u32,
    /// How many bytes of this result follow in later pieces.
    pub remaining: u64,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}
