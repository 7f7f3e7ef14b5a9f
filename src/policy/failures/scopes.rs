//! What has been seen of the whole API, and of each tenant. A worker's jobs and a proxy's calls are seen alike.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use super::breaker::{Breaker, Mark, Outage, Seq, Trouble};
use super::draw::Draw;
use super::health::Health;
use crate::model::cause::Cause;
use crate::model::fault::{Failure, Fault};
use crate::model::history::History;
use crate::model::tenant::{Owner, Tenant};
use crate::model::time::{Time, ms, secs};

/// A key that has worked, or that many tenants may share, is refused only once it has failed for this long.
const KEY_FAILS_FOR: Duration = secs(15);
/// Any other is, once its jobs have been refused again this often.
const KEY_REPEATS: u32 = 2;
/// How long before a probe the jobs to draw it from are fetched.
const FETCHING_TAKES: Duration = secs(3);
/// A throttled job that goes first goes alone for twice as long as the throttle took to come, within these bounds.
const ALONE_FOR: Range<Duration> = ms(50)..secs(1);
/// Past this many tenants, those that have been quiet for this long are forgotten.
const MOST_TENANTS: usize = 10_000;
pub const FORGOTTEN_AFTER: Duration = secs(1200);

/// One request, from when it is sent.
#[derive(Clone, Debug)]
pub struct Ticket {
    pub owner: Owner,
    pub seq: Seq,
    pub sent_at: Time,
    is_first_try: bool,
    /// Whether it is a control or a probe.
    pub is_drawn: bool,
    /// Set for the first request after a pause.
    after_pause: Option<PauseCause>,
}

/// What follows a throttle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Throttle {
    /// Everyone pauses, and then this job goes first, because the API has said when there is room for it.
    GoesFirst,
    /// Everyone pauses, and then the throttled jobs go before the rest, so that smaller ones cannot crowd them out.
    GoesAhead,
    /// Everyone pauses, and then another goes first, to show whether only this one is refused.
    GoesSecond,
    /// Nobody pauses, and the job has failed.
    Own,
}

/// A breaker has opened, or with no `cause`, closed.
pub struct Change {
    pub owner: Owner,
    pub cause: Option<Cause>,
}

/// Throttles with no success after them.
#[derive(Clone, Copy)]
struct Throttled {
    since: Time,
    at: Time,
    wait: Duration,
}

/// The throttle that began a pause.
#[derive(Clone, Copy, Debug)]
struct PauseCause {
    /// The wait that it named, unless later requests may have used the room that this was to make.
    wait: Option<Duration>,
    alone_for: Duration,
}

#[derive(Default)]
pub struct Scope {
    pub breaker: Breaker,
    health: Health,
    /// When the latest success was sent.
    passed_at: Option<Time>,
    /// When a job last began to get a 403, and when one last got past it.
    pub forbidden_at: Time,
    pub recovered_at: Time,
    throttled: Option<Throttled>,
    /// Set from a throttle until the next request.
    pause: Option<PauseCause>,
    latest: Seq,
    /// Until then the latest request goes alone, unless it is answered.
    pub alone_until: Time,
    /// The latest failure or throttle, in the API's own words.
    pub said: Cause,
    has_tenants: bool,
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

    /// A wait that the API names is always worth waiting for, if it is longer than `time`.
    pub fn is_throttled_for(&self, time: Duration) -> bool {
        self.throttled
            .is_some_and(|it| it.at > it.since && it.at - it.since >= time && it.wait <= time)
    }

    pub fn throttled_since(&self) -> Option<Time> {
        self.throttled.map(|it| it.since)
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
    max_outage: Duration,
    next_seq: Seq,
    changes: Vec<Change>,
}

impl Scopes {
    pub fn new(max_outage: Duration) -> Scopes {
        Scopes {
            api: Scope::default(),
            tenants: BTreeMap::new(),
            unknown: Scope::default(),
            sweeps_at: MOST_TENANTS,
            max_outage,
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

    /// Set while only probes are sent. After `max_outage` an API that is down gets the full rate again, but a
    /// whole backlog is never sent with a key that fails.
    pub fn outage(&self, owner: &Owner, now: Time) -> Option<Outage> {
        let is_given_up = self.is_overdue(owner, Trouble::Down, now);
        self.of(owner).breaker.outage().filter(|_| !is_given_up)
    }

    pub fn is_overdue(&self, owner: &Owner, trouble: Trouble, now: Time) -> bool {
        let breaker = &self.of(owner).breaker;
        breaker
            .outage()
            .is_some_and(|outage| now - outage.since >= self.max_outage)
            && breaker.trouble() == Some(trouble)
    }

    /// No request of `owner` is sent before this.
    pub fn next_send(&self, owner: &Owner, now: Time) -> Time {
        let outages = [self.outage(&None, now), self.outage(owner, now)];
        outages
            .into_iter()
            .flatten()
            .map(|outage| outage.next_probe)
            .fold(self.of(owner).alone_until, Time::max)
    }

    /// While the whole API is down, no tenant can learn from controls whether it is down too.
    pub fn draw(&self, owner: &Owner, now: Time) -> Option<Draw> {
        let breaker = &self.of(owner).breaker;
        let is_heard = breaker.outage().is_some() || self.api.breaker.outage().is_none();
        breaker
            .draw(now)
            .filter(|_| is_heard && !self.is_overdue(owner, Trouble::Down, now))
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

    pub fn sent(&mut self, owner: &Owner, history: &History, is_drawn: bool, now: Time) -> Ticket {
        self.forget_quiet_tenants(now);
        self.next_seq += 1;
        self.api.has_tenants |= owner.is_some();
        let seq = self.next_seq;
        let own = self.own(owner);
        own.sent_at = now;
        own.latest = seq;
        let after_pause = own.pause.take();
        if let Some(pause) = after_pause.filter(|_| history.throttled_at.is_some()) {
            own.alone_until = now + pause.alone_for;
        }
        // While one breaker is open, a failure says nothing new of the other's scope.
        let is_own_open = own.breaker.outage().is_some();
        if is_own_open || self.api.breaker.outage().is_none() {
            self.own(owner).breaker.sent(seq, is_drawn, now);
        }
        if owner.is_some() && !is_own_open {
            self.api.breaker.sent(seq, is_drawn, now);
        }
        Ticket {
            owner: owner.clone(),
            seq,
            sent_at: now,
            is_first_try: history.fault.is_none(),
            is_drawn,
            after_pause,
        }
    }

    pub fn passed(&mut self, ticket: &Ticket, history: &History, now: Time) {
        self.tell_both(ticket, |scope| {
            scope.breaker.passed(ticket.seq);
            scope.passed_at = scope.passed_at.max(Some(ticket.sent_at));
            scope
                .throttled
                .take_if(|throttled| throttled.since <= ticket.sent_at);
            if ticket.is_first_try {
                scope.health.passed(ticket.seq);
            }
            if history.fault == Some(Fault::Forbidden) {
                scope.recovered_at = now;
            }
        });
    }

    pub fn said_nothing(&mut self, ticket: &Ticket, now: Time) {
        self.tell_both(ticket, |scope| scope.breaker.said_nothing(ticket.seq, now));
    }

    /// `history` has this failure in it. `said` is its cause, with the start of the reply.
    pub fn failed(
        &mut self,
        ticket: &Ticket,
        failure: &Failure,
        history: &History,
        said: &Cause,
        now: Time,
    ) {
        let fault = failure.fault;
        if !fault.may_be_an_outage() {
            return self.said_nothing(ticket, now);
        }
        // A tenant's key is one piece of evidence about the API, however many jobs carry it.
        let is_same_key = fault.is_denial() && self.of(&ticket.owner).breaker.trouble().is_some();
        let is_unsent_key = fault.is_denial() && !failure.was_sent;
        let mark = Mark {
            fault,
            since: history.failing_since.unwrap_or(ticket.sent_at),
            at: now,
        };
        self.tell_both(ticket, |scope| {
            let is_for_others = scope.has_tenants && ticket.owner.is_some();
            if is_for_others && is_unsent_key {
                return scope.breaker.said_nothing(ticket.seq, now);
            }
            let is_news =
                scope.is_news(history, mark, ticket.sent_at) && !(is_for_others && is_same_key);
            said.clone_into(&mut scope.said);
            if fault == Fault::Forbidden && mark.since == ticket.sent_at {
                scope.forbidden_at = now;
            }
            scope
                .breaker
                .failed(ticket.seq, is_news.then_some(mark), now);
            if ticket.is_first_try && fault != Fault::Error {
                scope.health.failed(ticket.seq);
            }
        });
    }

    /// A throttle is a job's own only if it came again after the wait that the API named, and other jobs pass.
    pub fn throttled(
        &mut self,
        ticket: &Ticket,
        history: &mut History,
        advice: Option<Duration>,
        said: &Cause,
        now: Time,
    ) -> Throttle {
        let own = self.own(&ticket.owner);
        let is_among_throttles = ticket.after_pause.is_some() || own.pause.is_some();
        let is_suspect = history.fault == Some(Fault::Throttled);
        if is_suspect && !is_among_throttles {
            return Throttle::Own;
        }

        let wait = advice.unwrap_or_default();
        let waited = ticket.after_pause.and_then(|pause| pause.wait);
        // A shorter wait than before shows that the API is making room for it.
        let is_in_vain =
            history.throttled_at.is_some() && waited.is_some_and(|waited| wait >= waited);
        let throttles_began = *history.throttled_at.get_or_insert(ticket.sent_at);
        let have_others_passed = own.has_passed_since(throttles_began);

        let alone_for = (2 * (now - ticket.sent_at)).max(ALONE_FOR.start);
        // The others cannot stand still for a slow throttle, so its wait is taken as it is.
        let is_slow = alone_for > ALONE_FOR.end;
        let is_current =
            !is_in_vain && own.pause.is_none() && (ticket.seq == own.latest || is_slow);
        own.pause.get_or_insert(PauseCause {
            wait: is_current.then_some(wait),
            alone_for: if is_slow { Duration::ZERO } else { alone_for },
        });
        own.throttled = Some(Throttled {
            since: own.throttled_since().unwrap_or(now),
            at: now,
            wait,
        });
        said.clone_into(&mut own.said);
        self.said_nothing(ticket, now);

        if is_in_vain {
            history.begin(Fault::Throttled, ticket.sent_at);
        }
        match () {
            // Only once, since a storm may have begun after they passed.
            () if is_in_vain && have_others_passed && !is_suspect => Throttle::Own,
            () if is_in_vain => Throttle::GoesSecond,
            () if is_current => Throttle::GoesFirst,
            () => Throttle::GoesAhead,
        }
    }

    fn own(&mut self, owner: &Owner) -> &mut Scope {
        match owner {
            Some(tenant) => self.tenants.entry(tenant.clone()).or_default(),
            None => &mut self.api,
        }
    }

    fn tell_both(&mut self, ticket: &Ticket, mut tell: impl FnMut(&mut Scope)) {
        let tenant = ticket.owner.is_some().then_some(&ticket.owner);
        for owner in [&None].into_iter().chain(tenant) {
            let scope = self.own(owner);
            let was_open = scope.breaker.outage().is_some();
            tell(scope);
            if scope.latest == ticket.seq {
                scope.alone_until = Time(0);
            }
            if scope.breaker.outage().is_some() != was_open {
                let cause = (!was_open).then(|| scope.said.clone());
                self.changes.push(Change {
                    owner: owner.clone(),
                    cause,
                });
            }
        }
    }

    fn forget_quiet_tenants(&mut self, now: Time) {
        if self.tenants.len() >= self.sweeps_at {
            self.tenants.retain(|_, scope| {
                let is_troubled = scope.breaker.trouble().is_some() || scope.throttled.is_some();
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
