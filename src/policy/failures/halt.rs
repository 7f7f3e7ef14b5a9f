//! When there is no use in going on.

use std::time::Duration;

use super::breaker::Trouble;
use super::scopes::Scopes;
use crate::model::cause::{Cause, Kind};
use crate::model::tenant::{Owner, Tenant};
use crate::model::time::{Time, secs};

/// How long an outage lasts before a batch stops: if nothing has ever passed, and if it is one of rejections.
const WITH_NO_SUCCESS: Duration = secs(10);
const WITH_REJECTIONS: Duration = secs(45);
/// The first of those, for jobs that are too few to make a streak.
const WITH_NO_STREAK: Duration = secs(30);

/// A reason to stop a batch that cannot succeed as it is set up, with what the API said.
#[derive(Debug, PartialEq, Eq)]
pub enum Halt {
    Credentials(Cause),
    Throttled(Cause),
    /// In a way that waiting will not mend.
    Failing(Cause),
    /// For `max_outage`.
    Down(Cause),
    /// Only these tenants' jobs are left.
    Tenants(Vec<(Tenant, Cause)>),
}

impl Scopes {
    /// While nothing passes and the API may be at fault, when `max_outage` will end the wait.
    pub fn doubt_ends(&self, now: Time) -> Option<Time> {
        let since = self
            .outage(&None, now)
            .map(|outage| outage.since)
            .or(self.in_doubt_since)?;
        Some(since + self.settings.max_outage).filter(|ends| *ends > now)
    }

    /// Why nothing of `owner` is worth waiting for.
    pub fn halt(&self, owner: &Owner) -> Option<Halt> {
        let scope = self.of(owner);
        let breaker = &scope.breaker;
        let outage = breaker.outage().filter(|_| !breaker.has_no_untried_job());
        let has_lasted =
            |time: Duration| outage.is_some_and(|it| breaker.failed_at - it.since >= time);
        let halt = match breaker.trouble() {
            _ if !self.settings.is_awaited => return None,
            _ if scope.is_key_refused() => Halt::Credentials,
            _ if scope.throttles.have_lasted(self.settings.max_outage) => Halt::Throttled,
            Some(Trouble::Credentials) => return None,
            _ if !self.api().has_passed() && has_lasted(WITH_NO_SUCCESS) => Halt::Failing,
            Some(Trouble::Rejections) if has_lasted(WITH_REJECTIONS) => Halt::Failing,
            _ if has_lasted(self.settings.max_outage) => Halt::Down,
            _ => return None,
        };
        Some(halt(scope.said.clone()))
    }

    /// Why the whole batch should stop at once. A few refused jobs stop it only once they are all that is left.
    pub fn halt_all(&self) -> Option<Halt> {
        let api = self.api();
        let is_set_up_wrong = || match api.said.kind {
            Some(Kind::MissingAnswers) => true,
            // One tenant's host says nothing of the others'.
            Some(Kind::Connection(_)) if !api.has_tenants => true,
            _ => {
                api.breaker.trouble() == Some(Trouble::Down)
                    && api.breaker.has_failed_for() >= WITH_NO_STREAK
            }
        };
        match self.halt(&None) {
            Some(Halt::Credentials(_)) if api.breaker.outage().is_none() => None,
            None if self.settings.is_awaited && !api.has_passed() && is_set_up_wrong() => {
                Some(Halt::Failing(api.said.clone()))
            }
            halt => halt,
        }
    }

    /// In a service, the reason that a tenant's jobs die of once its key has been refused for `max_outage`.
    pub fn death_by_denial(&self, owner: &Owner, now: Time) -> Option<String> {
        let tenant = owner.as_ref().filter(|_| !self.settings.is_awaited)?;
        let scope = self.of(owner);
        // Probes are at most a minute apart. After two, the key may have been mended unseen.
        let is_current = now - scope.breaker.failed_at < secs(120);
        let is_overdue = scope.is_key_refused()
            && is_current
            && scope.breaker.has_failed_for() >= self.settings.max_outage;
        is_overdue.then(|| {
            format!(
                "the credentials of tenant {tenant} failed for --max-outage ({})",
                scope.said
            )
        })
    }
}
