//! When there is no use in going on.

use super::scopes::Scopes;
use crate::model::cause::Cause;
use crate::model::tenant::{Owner, Tenant};
use crate::model::time::{Time, secs};

/// A reason to stop a batch that cannot succeed as it is set up, with what the API said.
#[derive(Debug, PartialEq, Eq)]
pub enum Halt {
    Credentials(Cause),
    Throttled(Cause),
    Typo(Cause),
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
        match () {
            () if !self.settings.is_awaited => None,
            () if scope.is_key_refused() => Some(Halt::Credentials(scope.said.clone())),
            () if scope.throttles.have_lasted(self.settings.max_outage) => {
                Some(Halt::Throttled(scope.said.clone()))
            }
            () => None,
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
