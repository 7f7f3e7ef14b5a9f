//! What the API has told this process of one limit: the whole API's, or a tenant's.

use std::sync::Arc;
use std::time::Duration;

use super::adaptive_rate::{AdaptiveRate, Ceiling, Conditions};
use super::control::Throttle;
use crate::model::cause::{Cause, Kind};
use crate::model::time::Time;

#[derive(Default)]
pub struct Pause {
    pub throttle: Throttle,
    /// When the API last asked for a pause, and in what words if it refused a request.
    pub asked_at: Time,
    pub said: Option<Arc<Cause>>,
    adaptive: AdaptiveRate,
}

impl Pause {
    /// `resumed` is when the latest pause ended, whichever task called for it.
    pub fn sent(&mut self, now: Time, resumed: Time) {
        self.adaptive.sent(now, resumed);
    }

    /// If the request used up an allowance, that returns after `rest`.
    pub fn admitted(&mut self, sent_at: Time, rest: Option<Duration>, now: Time) {
        self.adaptive.accepted(sent_at);
        if let Some(rest) = rest {
            self.extend(rest, None, now);
        }
    }

    /// Returns how long the pause is.
    pub fn refused(
        &mut self,
        sent_at: Time,
        advice: Option<Duration>,
        said: &Cause,
        then: Conditions,
        jitter: f64,
        now: Time,
    ) -> Duration {
        let length = self.adaptive.refused(sent_at, advice, then, jitter);
        self.extend(length, Some(said), now);
        length
    }

    fn extend(&mut self, length: Duration, said: Option<&Cause>, now: Time) {
        self.throttle.until = self.throttle.until.max(now + length);
        self.asked_at = now;
        self.said = said.cloned().map(Arc::new);
    }

    pub fn is_for_tokens(&self) -> bool {
        self.said
            .as_ref()
            .is_some_and(|said| said.is(Kind::OutOfTokens))
    }

    /// For `drainer resume`.
    pub fn lift(&mut self) {
        self.throttle.until = Time(0);
    }

    /// Call once the pause is over. Returns the new ceiling, if the refusals have shown one.
    pub fn learn(&mut self, now: Time) -> Option<Ceiling> {
        let ceiling = self.adaptive.resume(now)?;
        self.throttle.ceiling = Some(ceiling);
        Some(ceiling)
    }
}
