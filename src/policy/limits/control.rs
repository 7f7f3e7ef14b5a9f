//! What everyone on one budget must obey: pauses, the operator's steering, and the lowest rate.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::adaptive_rate::Ceiling;
use super::rate::Limit;
use crate::model::time::{Time, secs};

const LOWEST_LASTS: Duration = secs(20);
const LOWEST_RENEWED_AFTER: Duration = secs(8);

/// Stored with the budget. The stack's wake function reads `paused`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Control {
    pub paused: bool,
    /// From `set-rate`.
    pub set_rate: Option<Limit>,
    /// The `--rate` of the task that started last.
    pub configured: Option<Limit>,
    /// The lowest `--rate` among the tasks alive, and when one last said so.
    pub lowest: Option<(Limit, Time)>,
    pub throttle: Throttle,
    /// What the API said when it asked for the pause in `throttle`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refusal: Option<String>,
    /// Whether that pause is for a limit on tokens.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_for_tokens: bool,
    /// The last `resume`. A task that sees it change forgets the pause that it was told of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resumed_at: Option<Time>,
    /// Kept by `run`: nothing was sent after this.
    pub last_send: Time,
}

/// What the API has told us.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Throttle {
    pub until: Time,
    pub ceiling: Option<Ceiling>,
}

impl Throttle {
    /// Sends a second under the API's ceiling, until probing has carried that past `limit`.
    pub fn ceiling(&self, limit: Limit, now: Time) -> Option<f64> {
        let ceiling = self.ceiling?;
        let allowed = ceiling.at(now, limit.period());
        (allowed < limit.per_second().unwrap_or(ceiling.per_second * 100.0)).then_some(allowed)
    }

    /// The stricter of the two in each respect.
    pub fn merged(self, other: Throttle, period: Duration) -> Throttle {
        let ceiling = match (self.ceiling, other.ceiling) {
            (Some(ours), Some(theirs)) => {
                let later = ours.since.max(theirs.since);
                Some(if theirs.at(later, period) < ours.at(later, period) {
                    theirs
                } else {
                    ours
                })
            }
            (ours, theirs) => ours.or(theirs),
        };
        Throttle {
            until: self.until.max(other.until),
            ceiling,
        }
    }
}

impl Control {
    /// A task starts with `--rate own`, where its queue's tasks had `before`. A changed rate ends `set-rate`.
    pub fn join(&mut self, own: Limit, before: Option<Limit>) {
        self.configured = Some(own);
        if before.is_some_and(|before| before != own) {
            self.set_rate = None;
        }
    }

    /// Ends the operator's pause, and the API's.
    pub fn resume(&mut self, now: Time) {
        self.paused = false;
        self.throttle.until = Time(0);
        self.refusal = None;
        self.is_for_tokens = false;
        self.resumed_at = Some(now);
    }

    /// Whether `resume` was run after `earlier` was read.
    pub fn was_resumed_since(&self, earlier: &Control) -> bool {
        self.resumed_at.is_some() && self.resumed_at != earlier.resumed_at
    }

    /// Keeps `own` on record for as long as it is the lowest.
    pub fn state_rate(&mut self, own: Limit, now: Time) {
        let due = match self.live_lowest(now) {
            Some((lowest, at)) => {
                own.is_below(lowest) || (own == lowest && now - at >= LOWEST_RENEWED_AFTER)
            }
            None => true,
        };
        if due {
            self.lowest = Some((own, now));
        }
    }

    fn live_lowest(&self, now: Time) -> Option<(Limit, Time)> {
        self.lowest.filter(|(_, at)| now - *at < LOWEST_LASTS)
    }

    /// The limit in force for a task started with `--rate own`.
    pub fn limit(&self, own: Limit, now: Time) -> Limit {
        let lower = self
            .live_lowest(now)
            .map(|(lowest, _)| lowest)
            .filter(|lowest| lowest.is_below(own));
        self.set_rate.or(lower).unwrap_or(own)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(text: &str) -> Limit {
        text.parse().unwrap()
    }

    #[test]
    fn the_lower_rate_wins_until_its_tasks_are_gone() {
        let mut control = Control::default();
        let now = Time(0);
        control.state_rate(limit("10/s"), now);
        control.state_rate(limit("20/s"), now);
        assert_eq!(control.limit(limit("20/s"), now + secs(19)), limit("10/s"));
        assert_eq!(control.limit(limit("20/s"), now + secs(20)), limit("20/s"));
    }

    #[test]
    fn set_rate_outlasts_restarts_but_not_a_changed_rate() {
        let mut control = Control {
            set_rate: Some(limit("30/s")),
            ..Control::default()
        };
        control.join(limit("10/s"), None);
        control.join(limit("10/s"), Some(limit("10/s")));
        assert_eq!(control.limit(limit("10/s"), Time(0)), limit("30/s"));
        control.join(limit("20/s"), Some(limit("10/s")));
        assert_eq!(control.limit(limit("20/s"), Time(0)), limit("20/s"));
    }
}
