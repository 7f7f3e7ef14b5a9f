//! What has happened to a job so far. It travels with the message.

use serde::{Deserialize, Serialize};

use super::fault::Fault;
use super::time::Time;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    /// Failures that were charged.
    pub attempts: u32,
    /// All failures, which the backoff doubles with.
    pub failures: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_at: Option<Time>,
    /// How often it was judged to be at fault when it failed with `fault`.
    pub strikes: u32,
    /// When its present throttles began. Any other reply clears it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub throttled_at: Option<Time>,
    /// When the wait that its last throttle named is over.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub throttled_until: Option<Time>,
    /// How it last failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fault: Option<Fault>,
    /// When it began to fail with `fault`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failing_since: Option<Time>,
    /// Whether `fault` was part of a streak of failures of the whole API. Such failures stay free until a request passes.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub excused: bool,
    /// Whether the API may have acted on a request whose answer was lost.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_lost_reply: bool,
}

impl History {
    /// From here on the job fails with `fault`, unless it did so already.
    pub fn begin(&mut self, fault: Fault, sent_at: Time) {
        if self.fault.replace(fault) != Some(fault) {
            self.strikes = 0;
            self.failing_since = None;
            self.excused = false;
        }
        self.failing_since.get_or_insert(sent_at);
    }

    /// For a dead job that goes again. If it is rejected as before, that is no sign of an outage.
    pub fn revived(&self) -> History {
        match self.fault {
            Some(fault) if fault.is_rejection() && self.strikes > 0 => History {
                fault: self.fault,
                failing_since: self.failing_since,
                strikes: 1,
                ..History::default()
            },
            _ => History::default(),
        }
    }

    /// For the halves of a bulk request that was at fault. They keep the evidence of a throttle, or each would
    /// pause everyone to show it again, and the last of a batch could never show it.
    pub fn of_half(&self) -> History {
        let is_throttled = self.fault == Some(Fault::Throttled);
        History {
            has_lost_reply: self.has_lost_reply,
            fault: self.fault.filter(|_| is_throttled),
            failing_since: self.failing_since.filter(|_| is_throttled),
            ..History::default()
        }
    }

    pub fn fail(&mut self, fault: Fault, sent_at: Time, now: Time) {
        self.begin(fault, sent_at);
        self.failures = self.failures.saturating_add(1);
        self.failed_at = Some(now);
        self.throttled_at = (fault == Fault::Throttled).then_some(now);
    }
}
