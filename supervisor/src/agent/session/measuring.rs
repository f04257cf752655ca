//! Reporting the ranks' progress, and what they use of the host.

use std::time::Instant;

use super::Session;
use crate::protocol::{FromAgent, Measurement};

impl Session {
    pub(super) fn measure(&mut self, _now: Instant) {
        self.send(FromAgent::Measured(Measurement::default()));
    }
}
