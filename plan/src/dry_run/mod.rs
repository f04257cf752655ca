//! What a job would do, worked out without contacting any host.

mod batches;
mod json;
mod preview;
mod roles;
mod text;
mod variables;

use std::io;

use launch_runner_core::Invocation;
use launch_runner_core::submit::SubmissionPlan;

use self::preview::Preview;
use crate::Resolved;

/// The plan of a job, ready to be printed.
pub struct DryRun<'a> {
    preview: Preview<'a>,
}

impl<'a> DryRun<'a> {
    /// The plan of `resolved`, whose backend would run `invocation`.
    pub fn new(resolved: &'a Resolved, invocation: &'a Invocation) -> Self {
        Self { preview: Preview::new(resolved, invocation) }
    }

    /// Adds what the backend would create: its [`manifests`](launch_runner_core::Runner::manifests).
    #[must_use]
    pub fn manifests(mut self, manifests: Vec<String>) -> Self {
        self.preview.manifests = manifests;
        self
    }

    /// Adds what the backend would submit.
    #[must_use]
    pub fn submission(mut self, submission: SubmissionPlan) -> Self {
        self.preview.submission = Some(submission);
        self
    }

    /// Prints the plan as text or JSON, as the request asks, and returns its warnings. A planning
    /// error is wrapped in an [`io::Error`].
    pub fn write(&self, out: &mut dyn io::Write) -> io::Result<Vec<String>> {
        let warnings = match self.preview.resolved.request.json {
            true => json::write(&self.preview, out)?,
            false => text::write(&self.preview, out)?,
        };
        Ok(warnings.into_iter().collect())
    }
}
