//! What one process may send for one tenant.

use std::sync::Arc;
use std::time::Duration;

use super::board::Board;
use super::booking::{Booking, Work};
use super::ledger::{Ask, Confirmation};
use super::terms::Terms;
use super::timetable::{Places, Surplus, Timetable};
use crate::model::cause::Cause;
use crate::model::tenant::Tenant;
use crate::model::time::{Time, from_seconds, ms, secs};
use crate::policy::limits::adaptive_rate::{Ceiling, Conditions};
use crate::policy::limits::pause::Pause;
use crate::policy::limits::window::Window;

/// A send may wait for the overall limit, and the next ones make up for this much of that.
const CATCH_UP: Duration = ms(200);
/// What the API's refusals taught is kept for this long.
const LESSONS_KEPT: Duration = secs(180);

/// Why a tenant sends nothing, whatever its limit.
#[derive(Clone, Debug, PartialEq)]
pub enum Holdup {
    Paused,
    /// With what the API said, if it said it to us.
    Throttled {
        until: Time,
        said: Option<Arc<Cause>>,
    },
}

/// What a tenant may start.
#[derive(Clone, Debug)]
pub struct Allowance {
    pub now: usize,
    /// Within about a second.
    pub soon: usize,
    /// Nothing starts before this.
    pub from: Time,
    /// When to ask again, unless something else happens first.
    pub changes_at: Time,
    /// Between its starts, at best.
    pub gap: Duration,
    pub cap: Option<usize>,
    pub holdup: Option<Holdup>,
}

impl Allowance {
    /// For jobs with no tenant.
    pub const ANY: Allowance = Allowance {
        now: usize::MAX,
        soon: usize::MAX,
        from: Time(0),
        changes_at: Time::NEVER,
        gap: Duration::ZERO,
        cap: None,
        holdup: None,
    };

    pub fn none_before(from: Time) -> Allowance {
        Allowance {
            now: 0,
            soon: 0,
            from,
            changes_at: from,
            ..Allowance::ANY
        }
    }
}

pub struct Account {
    terms: Terms,
    /// Set where a fleet shares the tenant's limits. Otherwise `sends` and `timetable` are all there is.
    booking: Option<Box<Booking>>,
    sends: Window,
    /// Requests that have a permit, and join `sends` when they are written.
    unwritten: u64,
    timetable: Timetable,
    /// The next send at an even pace.
    next: Time,
    /// The requests that wait to start, and those that are open.
    pub jobs: usize,
    pub open: usize,
    is_paused: bool,
    pub pause: Pause,
    /// The pause that the board shows.
    posted_until: Time,
}

impl Account {
    pub fn new(terms: Terms, is_shared: bool, now: Time) -> Account {
        let is_limited = terms.count.is_some() || terms.cap.is_some();
        Account {
            terms,
            booking: (is_shared && is_limited).then(Box::default),
            sends: Window::default(),
            unwritten: 0,
            timetable: Timetable::default(),
            next: now,
            jobs: 0,
            open: 0,
            is_paused: false,
            pause: Pause::default(),
            posted_until: Time(0),
        }
    }

    /// An earlier process may have been sending for this tenant until `last_send`.
    pub fn recall(&mut self, last_send: Time) {
        if !self.own_gap().is_zero() {
            self.next = self.next.max(last_send + self.own_gap() + 2 * CATCH_UP);
        }
    }

    pub fn obey(&mut self, tenant: &Tenant, board: &Board) {
        self.is_paused = board.paused.contains(tenant);
        self.posted_until = board.throttled.get(tenant).copied().unwrap_or_default();
        if board.was_resumed_since(tenant, self.pause.asked_at) {
            self.pause.lift();
        }
    }

    pub fn throttled_until(&self) -> Time {
        self.pause.throttle.until.max(self.posted_until)
    }

    /// The gap that this process must keep by itself.
    fn own_gap(&self) -> Duration {
        if self.booking.is_some() {
            Duration::ZERO
        } else {
            self.terms.gap
        }
    }

    fn gap_under_ceiling(&self, now: Time) -> Duration {
        let gap = |ceiling: Ceiling| from_seconds(1.0 / ceiling.at(now, self.period()));
        self.pause
            .throttle
            .ceiling
            .and_then(gap)
            .unwrap_or_default()
    }

    fn period(&self) -> Duration {
        self.terms.window.max(secs(1))
    }

    pub fn allowance(&self, now: Time) -> Allowance {
        let until = self.throttled_until();
        let mut allowance = match () {
            () if self.is_paused => Allowance {
                holdup: Some(Holdup::Paused),
                ..Allowance::none_before(Time::NEVER)
            },
            () if now < until => Allowance {
                holdup: Some(Holdup::Throttled {
                    until,
                    said: self.pause.said.clone(),
                }),
                ..Allowance::none_before(until)
            },
            () => self.within_limits(now),
        };
        allowance.gap = self.terms.gap.max(self.gap_under_ceiling(now));
        allowance.cap = self.terms.cap;
        allowance
    }

    fn within_limits(&self, now: Time) -> Allowance {
        let mut allowance = self.paced(now);
        let mut cap = self.terms.cap.unwrap_or(usize::MAX);
        if let Some(booking) = &self.booking {
            if self.terms.count.is_some() {
                allowance.now = allowance.now.min(booking.sends_by(now, now));
                allowance.changes_at = allowance.changes_at.min(booking.changes_at(now));
            }
            if self.terms.count.is_some() && booking.is_short {
                allowance.soon = allowance.soon.min(booking.sends_by(Time::NEVER, now));
                allowance.from = allowance
                    .from
                    .max(*booking.answer.sends.front().unwrap_or(&booking.answer.next));
            }
            if self.terms.cap.is_some() {
                cap = booking.answer.grant.allowed(now);
            }
        }
        let free = cap.saturating_sub(self.open);
        Allowance {
            now: allowance.now.min(free),
            soon: allowance.soon.min(free),
            ..allowance
        }
    }

    fn paced(&self, now: Time) -> Allowance {
        let gap = self.own_gap().max(self.gap_under_ceiling(now));
        if gap.is_zero() {
            return Allowance::ANY;
        }
        let window = self
            .terms
            .count
            .map(|count| match count.saturating_sub(self.unwritten) {
                0 => now + self.terms.window,
                room => self.sends.falls_below(room, self.terms.window),
            });
        let from = self.next.max(window.unwrap_or_default());
        let soon = (now + secs(1) - from.max(now)).div_duration_f64(gap).ceil() as usize;
        if from > now {
            return Allowance {
                soon,
                ..Allowance::none_before(from)
            };
        }
        Allowance {
            now: 1,
            soon,
            ..Allowance::ANY
        }
    }

    /// Only when it has an allowance.
    pub fn sent(&mut self, now: Time) {
        self.pause.learn(now);
        self.pause.sent(now, self.throttled_until());
        self.open += 1;
        self.next = self.next.max(now - CATCH_UP) + self.own_gap().max(self.gap_under_ceiling(now));
        match &mut self.booking {
            Some(booking) => booking.sent(now),
            None => self.unwritten += 1,
        }
    }

    pub fn written(&mut self, now: Time) {
        self.unwritten = self.unwritten.saturating_sub(1);
        if self.booking.is_none() && self.terms.count.is_some() {
            self.sends.expire(self.terms.window, now);
            self.sends.add(now, 1, self.terms.window);
            self.next = self.next.max(now - CATCH_UP);
        }
    }

    /// How its sending stands.
    pub fn conditions(&self, now: Time) -> Conditions {
        let gap = self.terms.gap.max(self.gap_under_ceiling(now));
        Conditions {
            pace: 1.0 / gap.as_secs_f64(),
            period: self.period(),
            shared: false,
            ceiling: self
                .pause
                .throttle
                .ceiling
                .map(|ceiling| ceiling.per_second),
        }
    }

    /// In a fleet, `None` until a write to the ledger has brought them.
    pub fn places(&mut self, surplus: Surplus, now: Time) -> Option<Places> {
        let Some(booking) = &mut self.booking else {
            return Some(self.timetable.join(surplus, now));
        };
        let places = booking.take_places();
        booking.surplus = places.is_none().then_some(surplus);
        places
    }

    fn work(&self, now: Time) -> Work {
        let is_held_up = self.is_paused || now < self.throttled_until();
        Work {
            jobs: if is_held_up { 0 } else { self.jobs },
            open: self.open,
        }
    }

    /// When the ledger should next be written.
    pub fn renewal_due(&self, now: Time) -> Time {
        self.booking.as_ref().map_or(Time::NEVER, |booking| {
            booking.due(self.terms, self.work(now))
        })
    }

    pub fn terms(&self) -> Terms {
        self.terms
    }

    pub fn ask(&mut self, id: u32, now: Time) -> Option<Ask> {
        let work = self.work(now);
        Some(self.booking.as_mut()?.ask(self.terms, work, id))
    }

    pub fn answered(&mut self, ask: &Ask, answer: Option<Confirmation>, jitter: f64, now: Time) {
        if let Some(booking) = &mut self.booking {
            booking.answered(ask, answer, jitter, now);
        }
    }

    /// Whether a new account in its place would keep every limit too.
    pub fn can_be_forgotten(&self, now: Time) -> bool {
        let is_writing = self.renewal_due(now) != Time::NEVER
            || self.booking.as_deref().is_some_and(Booking::is_asking);
        let Pause {
            throttle, asked_at, ..
        } = self.pause;
        let has_lessons = asked_at != Time(0) && now < throttle.until.max(asked_at) + LESSONS_KEPT;
        // After this much idling, what was sent before and what is sent after fit in any window together.
        let has_idled = now >= self.next + 3 * CATCH_UP;
        self.jobs + self.open == 0
            && has_idled
            && !is_writing
            && !has_lessons
            && self.timetable.is_empty(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::limits::rate::Headroom;
    use crate::policy::limits::tenant::TenantLimits;

    #[test]
    fn no_window_holds_too_many_through_delays_restarts_and_forgetting() {
        let tenant: Tenant = "acme".parse().unwrap();
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let count = random.usize(1..150);
            let rates = [(None, format!("{count}/s").parse().unwrap())].into();
            let terms = TenantLimits {
                rates,
                max_in_flight: None,
            }
            .terms(&tenant, Headroom(0.0));
            let mut now = Time(0) + secs(1000);
            let mut account = Account::new(terms, false, now);
            let mut sends = Vec::new();
            while sends.len() < 600 {
                let delay = if random.u8(..20) == 0 {
                    random.u64(..700)
                } else {
                    0
                };
                now = now + ms(delay);
                if account.can_be_forgotten(now) {
                    account = Account::new(terms, false, now);
                } else if random.u8(..100) == 0 {
                    account = Account::new(terms, false, now);
                    account.recall(sends.last().copied().unwrap_or_default());
                }
                now = now.max(account.allowance(now).from);
                assert_eq!(account.allowance(now).now, 1);
                account.sent(now);
                account.written(now);
                account.open = 0;
                sends.push(now);
            }
            let is_apart = |run: &[Time]| run[count] - run[0] >= secs(1);
            assert!(sends.windows(count + 1).all(is_apart), "seed {seed}");
        }
    }
}
