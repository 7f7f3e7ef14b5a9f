//! Whether a task that has claims is alive.
//!
//! A task stops trusting its own claims well before others take it for dead, so a frozen one sends nothing stale.

use std::time::Duration;

use crate::model::time::{Time, secs};

pub const BEATS_APART: Duration = secs(3);
const TRUSTED_FOR: Duration = secs(10);
const DEAD_AFTER: Duration = secs(20);

/// A task's own heartbeats, as far as the table has had them without a long gap.
#[derive(Clone, Copy, Default)]
pub struct Pulse {
    since: Time,
    until: Time,
}

impl Pulse {
    /// A beat that was sent at `sent_at` has been stored.
    pub fn beat(&mut self, sent_at: Time, now: Time) {
        if now >= self.until {
            self.since = now;
        }
        self.until = sent_at + TRUSTED_FOR;
    }

    /// Whether a claim that was asked for at `asked_at` is still ours.
    pub fn upholds(self, asked_at: Time, now: Time) -> bool {
        let unaided_until = asked_at + TRUSTED_FOR;
        now < unaided_until || (self.since < unaided_until && now < self.until)
    }

    /// Whether a task whose last sign of life was at `seen_at` has died.
    pub fn has_outlived(self, seen_at: Time, now: Time) -> bool {
        // A silence of the table silences living tasks too, so they get time to be heard after one.
        let is_steady = now - self.since >= TRUSTED_FOR && now < self.until;
        is_steady && now - seen_at >= DEAD_AFTER
    }
}
