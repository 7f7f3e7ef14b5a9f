//! What has been seen of the whole API, and of each tenant. A worker's jobs and a proxy's calls are seen alike.

use std::collections::BTreeMap;
use std::time::Duration;

use super::breaker::{CircuitBreaker, Mark, Outage, Trouble};
use super::draw::Draw;
use super::health::Health;
use super::throttles::{ByRoute, Place};
use super::ticket::{Outcome, Role, Seq, Ticket};
use crate::model::cause::Cause;
use crate::model::fault::{Failure, Fault, Reach};
use crate::model::history::History;
use crate::model::key::Key;
use crate::model::tenant::{Owner, Tenant};
use crate::model::text::with_reply;
use crate::model::time::{Time, secs};

/// A key that has worked, or that many tenants may share, is refused only once it has failed for this long.
const KEY_FAILS_FOR: Duration = secs(15);
/// Any other is, once its jobs have been refused again this often.
const KEY_REPEATS: u32 = 2;
/// How long before a probe the jobs to draw it from are fetched.
const FETCHING_TAKES: Duration = secs(3);
/// Past this many tenants, those that have been quiet for this long are forgotten.
const MOST_TENANTS: usize = 10_000;
pub const FORGOTTEN_AFTER: Duration = secs(1200);

#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    pub max_outage: Duration,
    /// Whether somebody waits for the batch to end.
    pub is_awaited: bool,
}

/// A circuit breaker has opened, or with no `cause`, closed.
pub struct Change {
    pub owner: Owner,
    pub cause: Option<Cause>,
}

#[derive(Default)]
pub struct Scope {
    pub breaker: CircuitBreaker,
    health: Health,
    /// When the latest success was sent.
    passed_at: Option<Time>,
    /// When a job last began to get a 403, and when one last got past it.
    pub forbidden_at: Time,
    pub recovered_at: Time,
    pub throttles: ByRoute,
    /// The latest failure or throttle, in the API's own words.
    pub said: Cause,
    pub(super) has_tenants: bool,
    sent_at: Time,
}

impl Scope {
    pub fn has_passed_since(&self, time: Time) -> bool {
        self.passed_at.is_some_and(|at| at > time)
    }

    pub fn has_passed(&self) -> bool {
        self.passed_at.is_some()
    }

    pub fn is_healthy(&self) -> bool {
        self.health.is_good()
    }

    pub fn is_key_refused(&self) -> bool {
        let breaker = &self.breaker;
        let is_open = breaker.outage().is_some();
        // A few 403s under a key that has worked are their jobs' own.
        let is_about_the_key = || {
            is_open
                || breaker
                    .failures()
                    .any(|mark| mark.fault == Fault::Unauthorized)
        };
        breaker.trouble() == Some(Trouble::Credentials)
            && match self.has_passed() || self.has_tenants {
                true => breaker.has_failed_for() >= KEY_FAILS_FOR && is_about_the_key(),
                false => is_open || breaker.repeats >= KEY_REPEATS,
            }
    }

    /// What holds the scope up, if anything does.
    pub fn trouble(&self) -> Option<Trouble> {
        self.breaker
            .trouble()
            .filter(|_| self.breaker.outage().is_some() || self.is_key_refused())
    }

    /// A job that fails as it did before is new only to a scope that has not seen it, nor any success since.
    fn is_news(&self, history: &History, mark: Mark, sent_at: Time) -> bool {
        let is_unseen = || {
            self.breaker
                .failures()
                .all(|other| other.since != mark.since)
        };
        mark.since == sent_at
            || (history.strikes == 0 && !self.has_passed_since(mark.since) && is_unseen())
    }
}

pub struct Scopes {
    api: Scope,
    /// Boxed, because a map's nodes are half empty.
    tenants: BTreeMap<Tenant, Box<Scope>>,
    /// Stands for a tenant of which nothing is known.
    unknown: Scope,
    sweeps_at: usize,
    pub settings: Settings,
    /// Since when the jobs that are left have been refused for free, with no success.
    pub(super) in_doubt_since: Option<Time>,
    next_seq: Seq,
    changes: Vec<Change>,
}

impl Scopes {
    pub fn new(settings: Settings) -> Scopes {
        Scopes {
            api: Scope::default(),
            tenants: BTreeMap::new(),
            unknown: Scope::default(),
            sweeps_at: MOST_TENANTS,
            settings,
            in_doubt_since: None,
            next_seq: 0,
            changes: Vec::new(),
        }
    }

    pub fn api(&self) -> &Scope {
        &self.api
    }

    /// A job with no tenant has only the whole API's.
    pub fn of(&self, owner: &Owner) -> &Scope {
        owner.as_ref().map_or(&self.api, |tenant| {
            self.tenants.get(tenant).map_or(&self.unknown, Box::as_ref)
        })
    }

    /// Set while only probes are sent. After `max_outage` the jobs that have been tried get the full rate
    /// again, if they are all that is left. A backlog never does, nor any job whose key fails.
    pub fn outage(&self, owner: &Owner, now: Time) -> Option<Outage> {
        let breaker = &self.of(owner).breaker;
        breaker
            .outage()
            .filter(|_| !(self.is_overdue(owner, now) && breaker.has_no_untried_job()))
    }

    /// Whether many requests in a row have failed, and not for what they held.
    pub fn is_down(&self, owner: &Owner) -> bool {
        let is_down = |breaker: &CircuitBreaker| {
            breaker.outage().is_some()
                || (breaker.is_in_a_streak() && breaker.trouble() != Some(Trouble::Rejections))
        };
        is_down(&self.api.breaker) || is_down(&self.of(owner).breaker)
    }

    pub fn is_overdue(&self, owner: &Owner, now: Time) -> bool {
        let breaker = &self.of(owner).breaker;
        breaker
            .outage()
            .is_some_and(|outage| now - outage.since >= self.settings.max_outage)
            && breaker.trouble() != Some(Trouble::Credentials)
    }

    /// No request of `key` is sent before this.
    pub fn next_send(&self, key: &Key, role: Role, now: Time) -> Time {
        let owner = &key.tenant;
        let outages = [self.outage(&None, now), self.outage(owner, now)];
        outages
            .into_iter()
            .flatten()
            .filter(|_| role != Role::Call)
            .map(|outage| outage.next_probe)
            .fold(self.of(owner).throttles.alone_until(key.routes), Time::max)
    }

    /// While the whole API is down, no tenant can learn from controls whether it is down too.
    pub fn draw(&self, owner: &Owner, now: Time) -> Option<Draw> {
        let breaker = &self.of(owner).breaker;
        let is_heard = breaker.outage().is_some() || self.api.breaker.outage().is_none();
        breaker
            .draw(now)
            .filter(|_| is_heard && breaker.outage().is_some() == self.outage(owner, now).is_some())
    }

    /// Whether jobs should be in hand for the whole API's next control or probe.
    pub fn draws_soon(&self, now: Time) -> bool {
        match self.outage(&None, now) {
            Some(outage) => outage.next_probe - now < FETCHING_TAKES,
            None => self.api.breaker.is_half_a_streak() && self.api.breaker.outage().is_none(),
        }
    }

    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    pub fn sent(
        &mut self,
        key: &Key,
        role: Role,
        history: &History,
        is_drawn: bool,
        now: Time,
    ) -> Ticket {
        let owner = &key.tenant;
        self.forget_quiet_tenants(now);
        self.next_seq += 1;
        self.api.has_tenants |= owner.is_some();
        let seq = self.next_seq;
        let own = self.own(owner);
        own.sent_at = now;
        // The start of a job is no request, unless the job itself has said that it is throttled.
        if role != Role::Job || history.throttled_at.is_some() {
            own.throttles.of(key.routes).sent(seq, history, now);
        }
        // While one circuit breaker is open, a failure says nothing new of the other's scope.
        let is_own_open = own.breaker.outage().is_some();
        if role != Role::Call && (is_own_open || self.api.breaker.outage().is_none()) {
            self.own(owner).breaker.sent(seq, is_drawn, now);
        }
        if role != Role::Call && owner.is_some() && !is_own_open {
            self.api.breaker.sent(seq, is_drawn, now);
        }
        Ticket {
            owner: owner.clone(),
            routes: key.routes,
            role,
            seq,
            sent_at: now,
            is_first_try: history.failures == 0,
            is_drawn,
        }
    }

    /// Jobs do not make their calls in the order that they start. One that fails in a call made after every success
    /// takes the last place, so that it can be part of a streak.
    pub fn reorder(&mut self, ticket: &mut Ticket, now: Time) {
        let is_calm = [&self.api, self.of(&ticket.owner)]
            .iter()
            .all(|scope| !scope.breaker.is_in_a_streak());
        let is_misplaced = self.api.breaker.has_passed_over(ticket.seq)
            && !self.api.has_passed_since(ticket.sent_at);
        if ticket.role == Role::Job && is_calm && is_misplaced {
            self.said_nothing(ticket, now);
            self.next_seq += 1;
            ticket.seq = self.next_seq;
            self.tell_both(ticket, |scope| scope.breaker.sent(ticket.seq, false, now));
        }
    }

    /// Adds the outcome to `history` too. Returns a place if it is a throttle that pauses the scope.
    pub fn report(
        &mut self,
        ticket: &Ticket,
        outcome: Outcome,
        history: &mut History,
        now: Time,
    ) -> Option<Place> {
        self.own(&ticket.owner)
            .throttles
            .of(ticket.routes)
            .answered(ticket);
        match outcome {
            Outcome::Passed => self.passed(ticket, history, now),
            Outcome::Failed(failure, reply) => self.failed(ticket, failure, reply, history, now),
            Outcome::Inconclusive => self.said_nothing(ticket, now),
            Outcome::Throttled { advice, cause } => {
                return self.throttled(ticket, advice.unwrap_or_default(), cause, history, now);
            }
        }
        None
    }

    fn passed(&mut self, ticket: &Ticket, history: &History, now: Time) {
        self.own(&ticket.owner)
            .throttles
            .of(ticket.routes)
            .passed(ticket);
        self.in_doubt_since.take_if(|_| ticket.role != Role::Call);
        self.tell_both(ticket, |scope| {
            scope.breaker.passed(ticket);
            scope.passed_at = scope.passed_at.max(Some(ticket.sent_at));
            if ticket.is_first_try {
                scope.health.passed(ticket.seq);
            }
            if history.fault == Some(Fault::Forbidden) {
                scope.recovered_at = now;
            }
        });
    }

    fn said_nothing(&mut self, ticket: &Ticket, now: Time) {
        let rejections = self.streak_of_rejections(&ticket.owner);
        self.tell_both(ticket, |scope| {
            scope.breaker.said_nothing(ticket.seq, rejections, now)
        });
    }

    fn streak_of_rejections(&self, owner: &Owner) -> usize {
        let of = |scope: &Scope| scope.breaker.streak_of_rejections();
        of(&self.api).max(of(self.of(owner)))
    }

    /// No untried job is left that the streak could protect.
    pub(super) fn give_up(&mut self, owner: &Owner) {
        self.tell(owner, |scope| scope.breaker.give_up());
    }

    fn failed(
        &mut self,
        ticket: &Ticket,
        failure: &Failure,
        reply: &str,
        history: &mut History,
        now: Time,
    ) {
        let fault = failure.fault;
        let stale_after = self.settings.max_outage.max(FORGOTTEN_AFTER);
        if history.failed_at.is_some_and(|at| now - at > stale_after) {
            history.failing_since = None;
        }
        history.fail(fault, ticket.sent_at, now);
        history.has_lost_reply |= failure.reach == Reach::Lost;
        // A reply that the user expects shows that the API is up, but not that the key works.
        let is_key_failing = self.of(&ticket.owner).breaker.trouble() == Some(Trouble::Credentials);
        match fault {
            Fault::Hopeless if failure.was_sent() && !is_key_failing => {
                return self.tell_both(ticket, |scope| scope.breaker.passed(ticket));
            }
            Fault::Hopeless | Fault::Throttled => return self.said_nothing(ticket, now),
            _ => {}
        }
        let rejections = self.streak_of_rejections(&ticket.owner);
        // A tenant's key is one piece of evidence about the API, however many jobs carry it.
        let is_same_key = fault.is_denial() && self.of(&ticket.owner).breaker.trouble().is_some();
        let is_unsent_key = fault.is_denial() && !failure.was_sent();
        let mark = Mark {
            fault,
            since: history.failing_since.unwrap_or(ticket.sent_at),
            at: now,
        };
        self.tell_both(ticket, |scope| {
            let is_for_others = scope.has_tenants && ticket.owner.is_some();
            if is_for_others && is_unsent_key {
                return scope.breaker.said_nothing(ticket.seq, rejections, now);
            }
            let is_news =
                scope.is_news(history, mark, ticket.sent_at) && !(is_for_others && is_same_key);
            scope.said = failure.cause.reworded(|text| with_reply(text, reply));
            if fault == Fault::Forbidden && mark.since == ticket.sent_at {
                scope.forbidden_at = now;
            }
            scope
                .breaker
                .failed(ticket, is_news.then_some(mark), rejections, now);
            if ticket.is_first_try && fault != Fault::Error && !fault.is_rejection() {
                scope.health.failed(ticket.seq);
            }
        });
    }

    fn throttled(
        &mut self,
        ticket: &Ticket,
        wait: Duration,
        cause: &Cause,
        history: &mut History,
        now: Time,
    ) -> Option<Place> {
        let max_outage = self.settings.max_outage;
        // Whoever awaits a batch is told instead, and its job is kept.
        let has_witness = !self.settings.is_awaited
            && history
                .throttled_at
                .is_some_and(|at| self.api.has_passed_since(at));
        let own = self.own(&ticket.owner);
        own.said.clone_from(cause);
        let throttles = own.throttles.of(ticket.routes);
        let place = throttles
            .throttled(ticket, history, wait, has_witness, now)
            .filter(|_| !throttles.have_followed_one_job(max_outage));
        let since = own.throttles.since();
        match place {
            None => self.failed(ticket, &Failure::of_own_throttle(cause), "", history, now),
            Some(_) => self.said_nothing(ticket, now),
        }
        if place == Some(Place::Second) && self.settings.is_awaited {
            self.in_doubt_since = since;
        }
        place
    }

    fn own(&mut self, owner: &Owner) -> &mut Scope {
        match owner {
            Some(tenant) => self.tenants.entry(tenant.clone()).or_default(),
            None => &mut self.api,
        }
    }

    fn tell_both(&mut self, ticket: &Ticket, mut tell: impl FnMut(&mut Scope)) {
        if ticket.role == Role::Call {
            return;
        }
        let tenant = ticket.owner.is_some().then_some(&ticket.owner);
        for owner in [&None].into_iter().chain(tenant) {
            self.tell(owner, &mut tell);
        }
    }

    fn tell(&mut self, owner: &Owner, tell: impl FnOnce(&mut Scope)) {
        let scope = self.own(owner);
        let was_open = scope.breaker.outage().is_some();
        tell(scope);
        if scope.breaker.outage().is_some() != was_open {
            let cause = (!was_open).then(|| scope.said.clone());
            self.changes.push(Change {
                owner: owner.clone(),
                cause,
            });
        }
    }

    fn forget_quiet_tenants(&mut self, now: Time) {
        if self.tenants.len() >= self.sweeps_at {
            self.tenants.retain(|_, scope| {
                let is_troubled =
                    scope.breaker.trouble().is_some() || scope.throttles.since().is_some();
                now - scope.sent_at
                    < if is_troubled {
                        FORGOTTEN_AFTER
                    } else {
                        KEY_FAILS_FOR
                    }
            });
            self.sweeps_at = MOST_TENANTS.max(2 * self.tenants.len());
        }
    }
}
