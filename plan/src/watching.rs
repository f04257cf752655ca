//! The values of `--progress` and `--hang-timeout`, which `launch` and the dialects share.

use std::time::Duration;

use launch_runner_core::supervision::Supervision;

use crate::values::duration;

/// The most bytes that a compiled pattern may take, here and in the agents.
const MAX_COMPILED: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HangTimeout {
    After(Duration),
    Auto,
}

impl HangTimeout {
    pub const EXPECTED: &str = "a duration such as 30s, 5m or 1h30m, or auto";

    pub fn parse(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("auto") {
            return Ok(Self::Auto);
        }
        duration(text).map(Self::After).map_err(|_| format!("expected {}", Self::EXPECTED))
    }

    /// Zero turns the limit off, which is how a flag overrides one in the settings file.
    pub fn apply(self, supervision: &mut Supervision) {
        supervision.learn_hang_timeout = self == Self::Auto;
        supervision.hang_timeout = match self {
            Self::After(limit) if !limit.is_zero() => Some(limit),
            _ => None,
        };
    }
}

/// A regular expression that the agents can compile.
#[derive(Clone, Debug)]
pub(crate) struct Progress(String);

impl Progress {
    /// An error says what is wrong, in one line.
    pub fn parse(text: &str) -> Result<Self, String> {
        match regex::bytes::RegexBuilder::new(text).unicode(false).size_limit(MAX_COMPILED).build()
        {
            Ok(_) => Ok(Self(text.to_owned())),
            Err(error) => {
                // The lines before the last one only repeat the pattern.
                let error = error.to_string();
                let problem = error.lines().last().unwrap_or_default();
                Err(problem.trim_start_matches("error: ").to_owned())
            }
        }
    }

    /// An empty pattern turns it off, which is how a flag overrides one in the settings file.
    pub fn apply(&self, supervision: &mut Supervision) {
        supervision.progress = Some(self.0.clone()).filter(|pattern| !pattern.is_empty());
    }
}
