//! What a budget knows: its pace, the control document, every key's account, and the demand on them.

use std::collections::VecDeque;
use std::time::Duration;

use super::token::{Calls, Expected};
use crate::model::key::Key;
use crate::model::time::{Due, Time, ms};
use crate::policy::limits::accounts::Accounts;
use crate::policy::limits::adaptive_rate::Ceiling;
use crate::policy::limits::advertised::Sent;
use crate::policy::limits::control::{Control, Throttle};
use crate::policy::limits::demand::{Demand, may_start_beside};
use crate::policy::limits::lease::Work;
use crate::policy::limits::quota::Amount;
use crate::policy::limits::rate::{Limit, Spacing};
use crate::policy::limits::reservation::Timeline;
use crate::policy::limits::settings::Settings;

/// A job that has just started counts as a caller for this long, or a whole hand of them would start at once.
const FIRST_CALL_TAKES: Duration = ms(50);

/// Where evenly spaced ticks come from.
pub trait Pace: Send + 'static {
    const SHARED: bool;

    /// Takes a tick, or says when to ask again.
    fn admit(&mut self, spacing: Spacing, control: &Control, now: Time) -> Due;

    fn next_tick(&self, now: Time) -> Option<Time>;

    /// The ticks that no other task can use.
    fn reserved(&self) -> usize {
        0
    }

    /// The request of a tick has gone to the socket.
    fn written(&mut self, now: Time);

    /// The store answered a call made at `asked_at`.
    fn saw(&mut self, control: &Control, timeline: Timeline, asked_at: Time);

    /// What this process needs the control document to say.
    fn amend(&self, control: &mut Control, own: Limit, sending: Sending, now: Time);

    /// How long the control document may go unread.
    fn reads_every(&self, spacing: Spacing, has_jobs: bool) -> Duration;

    /// The last send of any process before this one, where nothing else remembers it.
    fn earlier_send(&self) -> Time;

    /// How many seconds of the whole limit to keep jobs in hand for.
    fn seconds_to_prefetch(&self) -> f64;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sending {
    Now,
    NotNow,
    NeverAgain,
}

pub struct State<P> {
    pub pace: P,
    pub control: Control,
    /// When the call that brought `control` was made. Nothing is sent before the first.
    pub heard_at: Option<Time>,
    pub accounts: Accounts,
    pub spacing: Spacing,
    /// What the worker says that it could start.
    expected: Demand,
    /// The same, for those that need no tick.
    pub expected_charges: Demand,
    expected_calls: Calls,

    /// The callers in order for a permit, and the cost that the first is asking for.
    pub callers: usize,
    pub first_cost: u64,
    /// One while the first caller waits for a connection.
    pub dialing: usize,
    /// When jobs that make their own calls have lately started. Their first calls may be on the way.
    recent_starts: VecDeque<Time>,
    pub limit: Limit,
    pub ceiling: Option<f64>,
    pub trouble_at: Option<Time>,
    pub warned_at: Time,
    pub broken: Option<String>,
}

impl<P: Pace> State<P> {
    pub fn new(pace: P, settings: &Settings) -> State<P> {
        State {
            pace,
            control: Control::default(),
            heard_at: None,
            accounts: Accounts::new(settings.clone(), P::SHARED),
            spacing: Spacing::new(settings.limit, settings.headroom, settings.burst),
            expected: Demand::default(),
            expected_charges: Demand::default(),
            expected_calls: Calls::default(),
            callers: 0,
            first_cost: 0,
            dialing: 0,
            recent_starts: VecDeque::new(),
            limit: settings.limit,
            ceiling: None,
            trouble_at: None,
            warned_at: Time(0),
            broken: None,
        }
    }

    pub fn expect(&mut self, expected: Expected) {
        match expected {
            Expected::Requests(demand) => {
                (self.expected, self.expected_charges) = (demand, Demand::default());
            }
            Expected::Charges(demand) => {
                (self.expected, self.expected_charges) = (Demand::default(), demand);
            }
            Expected::Calls(calls) => self.expected_calls = calls,
        }
    }

    /// The permits a second that this process should have jobs for.
    pub fn own_per_second(&self, now: Time) -> f64 {
        let by_rate = self.spacing.per_second() * self.pace.seconds_to_prefetch();
        match self.accounts.api.advertised.allowance(now).soon {
            // Other keys' requests do not wait for what is advertised to those with none.
            _ if self.accounts.has_keys() => by_rate,
            soon => by_rate.min(soon.max(1) as f64),
        }
    }

    pub fn throttle(&self) -> Throttle {
        self.control
            .throttle
            .merged(self.accounts.api.pause.throttle, self.limit.period())
    }

    /// Nothing is sent before this.
    pub fn blocked_until(&self) -> Time {
        if self.control.paused || self.heard_at.is_none() {
            Time::NEVER
        } else {
            self.throttle().until
        }
    }

    /// What the worker expects, or the callers in order if they are more.
    pub fn demand(&self) -> Demand {
        if self.callers() <= self.expected.jobs {
            return self.expected;
        }
        Demand::of_callers(self.callers(), self.first_cost, self.accounts.api.work.open)
    }

    fn callers(&self) -> usize {
        self.callers.max(self.expected_calls.now)
    }

    /// What the quotas must pay for. Calls go before starts, whose jobs they are finishing.
    pub fn charges(&self) -> Demand {
        let requests = Some(self.demand())
            .filter(|it| self.accounts.api.is_charged(it.total_cost))
            .unwrap_or_default();
        let others = self.expected_charges;
        Demand {
            jobs: requests.jobs + others.jobs,
            next_cost: if requests.jobs > 0 {
                requests.next_cost
            } else {
                others.next_cost
            },
            total_cost: requests.total_cost.saturating_add(others.total_cost),
            ..requests
        }
    }

    /// Sets what the API's leases are for. Returns when that changes by itself.
    pub fn tell_api_of_demand(&mut self, is_closing: bool, now: Time) -> Time {
        let blocked_until = Some(self.blocked_until()).filter(|until| now < *until);
        let open = self.accounts.api.work.open;
        let mut work = Work {
            open,
            ..Work::default()
        };
        if !is_closing && blocked_until.is_none() {
            let demand = self.demand();
            work.waiting = demand.jobs.min(demand.slots.total.saturating_sub(open));
            work.charges = self.charges();
            work.reserved = self.pace.reserved();
        }
        self.accounts.api.work = work;
        blocked_until.unwrap_or(Time::NEVER)
    }

    /// The part of `demand` that waits only for the pace.
    pub fn unblocked(&self, mut demand: Demand, now: Time) -> Demand {
        if now < self.blocked_until() {
            return Demand::default();
        }
        let api = &self.accounts.api;
        if let Some(balance) = api.balance().filter(|_| api.is_charged(demand.total_cost)) {
            demand.jobs = balance.affordable(demand, now);
        }
        demand.slots.total = demand.slots.total.min(api.cap(0, now));
        demand
    }

    pub fn respace(&mut self, settings: &Settings, now: Time) {
        let &Settings {
            limit,
            headroom,
            burst,
            ..
        } = settings;
        self.limit = self.control.limit(limit, now);
        self.accounts.is_steered = self.control.set_rate.is_some();
        let throttle = self.throttle();
        let allowed = throttle.ceiling(self.limit, now);
        self.ceiling = allowed
            .and(throttle.ceiling)
            .map(|ceiling| ceiling.per_second);
        let spacing = Spacing::new(self.limit, headroom, burst);
        self.spacing = allowed.map_or(spacing, |allowed| {
            spacing.under(allowed * (1.0 - headroom.0))
        });
    }

    /// If a pause has ended, returns the ceiling that the refusals before it have shown.
    pub fn learn(&mut self, now: Time) -> Option<Ceiling> {
        let has_ended = now >= self.blocked_until();
        has_ended.then(|| self.accounts.api.pause.learn(now))?
    }

    /// Takes a request from all the limits of `key`, which must have an allowance, or from none.
    pub fn admit(&mut self, key: &Key, cost: u64, now: Time) -> Due<Sent> {
        let blocked_until = self.blocked_until();
        if now < blocked_until {
            return Due::At(blocked_until);
        }
        let api = &self.accounts.api;
        let balance = api.balance().filter(|_| api.is_charged(cost));
        if balance.is_some_and(|balance| !balance.covers(cost, now)) || api.room(now) == 0 {
            return Due::NEVER;
        }
        if let Due::At(later) = self.pace.admit(self.spacing, &self.control, now) {
            return Due::At(later);
        }
        self.accounts.api.pause.sent(now, blocked_until);
        Due::Now(self.accounts.take(key, cost, now))
    }

    /// A job that makes its own calls pays its cost, and takes no tick.
    pub fn admit_start(&mut self, cost: u64, now: Time) -> Due<Time> {
        self.recent_starts.retain(|at| now - *at < FIRST_CALL_TAKES);
        let callers = self.callers.max(self.expected_calls.soon) + self.recent_starts.len();
        let is_admitted = now >= self.blocked_until()
            && may_start_beside(callers, self.own_per_second(now))
            && self
                .accounts
                .api
                .balance()
                .is_none_or(|balance| balance.covers(cost, now));
        if !is_admitted {
            return Due::At(now + FIRST_CALL_TAKES);
        }
        self.recent_starts.push_back(now);
        if let Some(balance) = self.accounts.api.balance_mut() {
            let amount = Amount { requests: 0, cost };
            balance.take(amount);
            balance.spend(amount, now);
        }
        Due::Now(now)
    }
}
