//! A run of failures of the queue or the sink: when to try again, and for how long it has lasted.

use std::time::Duration;

use anyhow::Result;
use tracing::warn;

use crate::model::error::is_transient;
use crate::model::time::{Time, secs};
use crate::policy::failures::backoff::Backoff;

/// After this long, failing is no longer passing trouble.
const PATIENCE: Duration = secs(600);
const WARNS_EVERY: Duration = secs(10);

#[derive(Default)]
pub struct RetryState {
    failures: u32,
    since: Time,
    not_before: Time,
    warned_at: Time,
}

impl RetryState {
    pub fn is_on(&self) -> bool {
        self.failures > 0
    }

    pub fn not_before(&self) -> Time {
        self.not_before
    }

    pub fn passed(&mut self) {
        self.failures = 0;
        self.not_before = Time(0);
    }

    pub fn failed(&mut self, error: &anyhow::Error, now: Time) {
        if self.failures == 0 {
            self.since = now;
        }
        // Calls that were open together fail together, and count as one.
        if now >= self.not_before {
            self.failures = self.failures.saturating_add(1);
            self.not_before = now + Backoff::PLUMBING.after(self.failures, fastrand::f64());
        }
        if now - self.warned_at >= WARNS_EVERY {
            self.warned_at = now;
            warn!("trying again: {error:#}");
        }
    }

    /// Takes in how a call went. Returns its error if that needs a person.
    pub fn note(&mut self, call: Result<()>, now: Time) -> Result<()> {
        match call {
            Ok(()) => self.passed(),
            Err(error) if is_transient(&error) => self.failed(&error, now),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    pub fn is_lasting(&self, now: Time) -> bool {
        self.is_on() && now - self.since >= PATIENCE
    }
}
