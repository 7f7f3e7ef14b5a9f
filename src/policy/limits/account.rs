//! What one process may send under one key: its rate, its quotas, its cap on open requests and its pause.

use std::time::Duration;

use super::adaptive_rate::{Ceiling, Conditions};
use super::advertised::{Advertised, Setting};
use super::allowance::{Allowance, Holdup};
use super::board::Board;
use super::demand::Demand;
use super::lease::{Balance, Lease, Shelf, Work};
use super::pacer::Pacer;
use super::pause::Pause;
use super::quota::{Amount, Unit};
use super::rate::Spacing;
use super::terms::Terms;
use super::timetable::{Places, Surplus, Timetable};
use super::window::Window;
use crate::model::key::Key;
use crate::model::time::{Time, from_seconds, ms, secs};

/// A send may wait for the overall limit, and the next ones make up for this much of that.
const CATCH_UP: Duration = ms(200);
/// What the API's refusals taught is kept for this long.
const LESSONS_KEPT: Duration = secs(180);

pub struct Account {
    terms: Terms,
    /// A fleet leases all of the terms. One process leases only the quotas, which must outlast it.
    pub leases: Vec<Lease>,
    is_shared: bool,
    pacer: Pacer,
    sends: Window,
    pub timetable: Timetable,
    pub work: Work,
    is_paused: bool,
    pub pause: Pause,
    /// For the requests that have this very key.
    pub advertised: Advertised,
    /// The pause that the board shows.
    posted_until: Time,
    used_at: Time,
}

impl Account {
    pub fn new(terms: Terms, setting: Setting, now: Time) -> Account {
        let is_shared = setting.is_shared;
        let leased = if is_shared {
            terms.clone()
        } else {
            terms.only_quotas()
        };
        let mut account = Account {
            terms,
            leases: Lease::new(leased, Shelf::Main).into_iter().collect(),
            is_shared,
            pacer: Pacer::default(),
            sends: Window::default(),
            timetable: Timetable::default(),
            work: Work::default(),
            is_paused: false,
            pause: Pause::default(),
            advertised: Advertised::new(setting),
            posted_until: Time(0),
            used_at: now,
        };
        let spacing = account.spacing(now);
        account.pacer.restart(spacing, now - spacing.gap);
        account
    }

    pub fn of_api(terms: Terms, setting: Setting) -> Account {
        let quotas = Lease::new(terms.only_quotas(), Shelf::Main);
        let cap = Lease::new(terms.only_cap(), Shelf::ApiCap).filter(|_| setting.is_shared);
        Account {
            leases: quotas.into_iter().chain(cap).collect(),
            ..Account::new(terms, setting, Time(0))
        }
    }

    /// An earlier process may have been sending under this key until `last_send`.
    pub fn recall(&mut self, last_send: Time, now: Time) {
        let spacing = self.spacing(now);
        let last_send = last_send + 2 * CATCH_UP;
        if self.pacer.due(now) < last_send + spacing.gap {
            self.pacer.restart(spacing, last_send);
        }
    }

    pub fn obey(&mut self, key: &Key, name: &str, board: &Board) {
        self.is_paused = key
            .only_tenant()
            .is_some_and(|tenant| board.paused.contains(tenant));
        self.posted_until = board.throttled_until(key, name);
        if board.was_resumed_since(key, self.pause.asked_at.max(self.used_at)) {
            self.resume();
        }
    }

    /// For `drainer resume`.
    pub fn resume(&mut self) {
        self.pause.lift();
        self.advertised.forget();
    }

    pub fn throttled_until(&self) -> Time {
        self.pause.throttle.until.max(self.posted_until)
    }

    /// Between its starts, at best.
    fn gap(&self, now: Time) -> Duration {
        self.terms.gap.max(self.gap_under_ceiling(now))
    }

    /// The rate that this process must keep by itself.
    fn own_count(&self) -> Option<u64> {
        self.terms.count.filter(|_| !self.is_shared)
    }

    fn spacing(&self, now: Time) -> Spacing {
        Spacing {
            gap: self
                .own_count()
                .map_or(self.gap_under_ceiling(now), |_| self.gap(now)),
            lateness: CATCH_UP,
            burst: Duration::ZERO,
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

    /// How many requests this process may have open, with those that it is `committed` to.
    pub fn cap(&self, committed: usize, now: Time) -> usize {
        let leased = self.leases.iter().find_map(|it| it.cap(committed, now));
        leased.or(self.terms.cap).unwrap_or(usize::MAX)
    }

    /// The sends that it has in hand, where they must be booked.
    pub fn booked(&self, now: Time) -> usize {
        match self.terms.count.filter(|_| self.is_shared) {
            Some(_) => self
                .leases
                .iter()
                .flat_map(|lease| lease.booked_sends(now))
                .count(),
            None => usize::MAX,
        }
    }

    /// How many more requests may be open.
    pub fn room(&self, now: Time) -> usize {
        let cap = self.cap(self.work.committed(), now);
        cap.saturating_sub(self.work.open)
    }

    pub fn balance(&self) -> Option<&Balance> {
        self.leases.iter().find_map(|lease| lease.balance.as_ref())
    }

    pub fn balance_mut(&mut self) -> Option<&mut Balance> {
        self.leases
            .iter_mut()
            .find_map(|lease| lease.balance.as_mut())
    }

    /// Whether a request of this cost needs the quotas.
    pub fn is_charged(&self, cost: u64) -> bool {
        cost > 0
            || self
                .terms
                .quotas
                .iter()
                .any(|quota| quota.unit == Unit::Requests)
    }

    pub fn allowance(&self, now: Time) -> Allowance {
        let until = self.throttled_until();
        let allowance = match () {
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
            () => {
                let leased = self.leases.iter().map(|lease| lease.allowance(now));
                leased.fold(self.paced(now), Allowance::and)
            }
        };
        allowance.and(Allowance {
            gap: self.gap(now),
            cap: self.terms.cap,
            ..Allowance::of(self.room(now))
        })
    }

    fn paced(&self, now: Time) -> Allowance {
        let gap = self.pacer.spacing.gap;
        if gap.is_zero() {
            return Allowance::ANY;
        }
        // Catching up would break the limit, were the sends not counted too.
        let window =
            self.own_count().map(
                |count| match count.saturating_sub(self.pacer.unwritten.into()) {
                    0 => now + self.terms.window,
                    room => self.sends.falls_below(room, self.terms.window),
                },
            );
        let from = self.pacer.due(now).max(window.unwrap_or_default());
        let soon = (now + secs(1) - from.max(now)).div_duration_f64(gap).ceil() as usize;
        let allowance = if from > now {
            Allowance::none_before(from)
        } else {
            Allowance::of(1)
        };
        Allowance { soon, ..allowance }
    }

    /// Takes a request from the quotas, the cap and the sends that are booked.
    pub fn take(&mut self, cost: u64, now: Time) {
        self.work.open += 1;
        self.pacer.unwritten += 1;
        self.leases.iter_mut().for_each(|lease| lease.sent(now));
        let is_charged = self.is_charged(cost);
        if let Some(balance) = self.balance_mut().filter(|_| is_charged) {
            balance.take(Amount::one(cost));
        }
    }

    /// The same where it keeps its own pace. Only when it has an allowance.
    pub fn sent(&mut self, now: Time) {
        self.pause.learn(now);
        self.pause.sent(now, self.throttled_until());
        self.pacer.spacing = self.spacing(now);
        self.take(0, now);
    }

    /// What was taken counts from `now`.
    pub fn written(&mut self, cost: u64, now: Time) {
        self.used_at = now;
        self.pacer.written(now);
        if self.own_count().is_some() {
            self.sends.expire(self.terms.window, now);
            self.sends.add(now, 1, self.terms.window);
        }
        let is_charged = self.is_charged(cost);
        if let Some(balance) = self.balance_mut().filter(|_| is_charged) {
            balance.spend(Amount::one(cost), now);
        }
    }

    /// How its sending stands.
    pub fn conditions(&self, now: Time) -> Conditions {
        Conditions {
            pace: 1.0 / self.gap(now).as_secs_f64(),
            period: self.period(),
            shared: false,
            ceiling: self
                .pause
                .throttle
                .ceiling
                .map(|ceiling| ceiling.per_second),
        }
    }

    /// In a fleet, `None` until a renewal has brought them.
    pub fn places(&mut self, surplus: Surplus, now: Time) -> Option<Places> {
        match self.leases.first_mut().filter(|_| self.is_shared) {
            Some(lease) => lease.places(surplus),
            None => Some(self.timetable.join(surplus, now)),
        }
    }

    /// For a key whose quotas count only requests.
    pub fn expect(&mut self, waiting: usize) {
        self.work.waiting = waiting;
        self.work.charges = Demand {
            jobs: waiting,
            ..Demand::default()
        };
    }

    /// By a pause, a quota or a cap.
    pub fn is_stopped(&self, now: Time) -> bool {
        self.is_paused
            || now < self.throttled_until()
            || self.leases.iter().any(|lease| lease.is_refused(now))
    }

    /// Nothing is leased for a pause.
    pub fn work_to_lease(&self, now: Time) -> Work {
        match self.is_paused || now < self.throttled_until() {
            true => Work {
                open: self.work.open,
                ..Work::default()
            },
            false => self.work,
        }
    }

    /// When a lease should next be renewed, and which.
    pub fn renewal_due(&self, now: Time) -> (Time, Shelf) {
        let work = self.work_to_lease(now);
        let dues = self
            .leases
            .iter()
            .map(|lease| (lease.due(work, now), lease.shelf));
        dues.min().unwrap_or((Time::NEVER, Shelf::Main))
    }

    pub fn lease(&mut self, shelf: Shelf) -> Option<&mut Lease> {
        self.leases.iter_mut().find(|lease| lease.shelf == shelf)
    }

    /// Whether a new account in its place would keep every limit too.
    pub fn can_be_forgotten(&self, now: Time) -> bool {
        let is_writing =
            self.renewal_due(now).0 != Time::NEVER || self.leases.iter().any(Lease::is_asking);
        let is_spent = self.balance().and_then(Balance::returns_at) > Some(now);
        let Pause {
            throttle, asked_at, ..
        } = self.pause;
        let has_lessons = asked_at != Time(0) && now < throttle.until.max(asked_at) + LESSONS_KEPT;
        // After this much idling, what was sent before and what is sent after fit in any window together.
        let has_idled = now >= self.used_at.max(self.pacer.due(now)) + 3 * CATCH_UP;
        self.work.waiting + self.work.open == 0
            && self.pacer.unwritten == 0
            && has_idled
            && !is_writing
            && !is_spent
            && !has_lessons
            && self.advertised.can_be_forgotten(now)
            && self.timetable.is_empty(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::limits::rate::Headroom;

    #[test]
    fn no_window_holds_too_many_through_delays_restarts_and_forgetting() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let count = random.usize(1..150);
            let terms = Terms::of_rate(format!("{count}/s").parse().unwrap(), Headroom(0.0));
            let mut now = Time(0) + secs(1000);
            let mut account = Account::new(terms.clone(), Setting::default(), now);
            let mut sends = Vec::new();
            while sends.len() < 600 {
                let delay = if random.u8(..20) == 0 {
                    random.u64(..700)
                } else {
                    0
                };
                now = now + ms(delay);
                if account.can_be_forgotten(now) {
                    account = Account::new(terms.clone(), Setting::default(), now);
                } else if random.u8(..100) == 0 {
                    account = Account::new(terms.clone(), Setting::default(), now);
                    account.recall(sends.last().copied().unwrap_or_default(), now);
                }
                now = now.max(account.allowance(now).from);
                assert_eq!(account.allowance(now).now, 1);
                account.sent(now);
                account.written(0, now);
                account.work.open = 0;
                sends.push(now);
            }
            let is_apart = |run: &[Time]| run[count] - run[0] >= secs(1);
            assert!(sends.windows(count + 1).all(is_apart), "seed {seed}");
        }
    }
}
