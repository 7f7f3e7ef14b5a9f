//! The limits of the whole API, and the state that its background tasks fill.

use std::collections::VecDeque;
use std::sync::{Arc, Once};
use std::time::Duration;

use anyhow::{Result, anyhow};
use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::{info, warn};

use super::settings::Settings;
use super::tenants::Tenants;
use super::token::{Clearance, Expected, Issuer, Limiter, Outlook, PermitRequest, Signal, Token};
use crate::engine::connection::{Connection, Notice};
use crate::engine::event::Event;
use crate::engine::meter::{Blocker, Meter};
use crate::engine::store::{Contended, Item, Names, Store};
use crate::model::cause::Kind;
use crate::model::error::is_transient;
use crate::model::tenant::Tenant;
use crate::model::text::span;
use crate::model::time::{Due, Time, ms, secs};
use crate::policy::limits::adaptive_rate::Conditions;
use crate::policy::limits::control::{Control, Throttle};
use crate::policy::limits::demand::{Demand, may_start_beside};
use crate::policy::limits::in_flight::Grant;
use crate::policy::limits::pause::Pause;
use crate::policy::limits::quota::{Amount, Balance, Unit};
use crate::policy::limits::rate::{Limit, Spacing};
use crate::policy::limits::reservation::Timeline;

/// A job that has just started counts as a caller for this long, or a whole hand of them would start at once.
const FIRST_CALL_TAKES: Duration = ms(50);

/// Where evenly spaced ticks come from.
pub trait Pace: Send + 'static {
    const SHARED: bool;

    /// Takes a tick, or says when to ask again.
    fn admit(&mut self, spacing: Spacing, control: &Control, now: Time) -> Due;

    fn next_tick(&self, now: Time) -> Option<Time>;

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
    /// What the API has told this process, which the control background task passes on.
    pub pause: Pause,
    pub spacing: Spacing,
    /// What the worker says that it could start.
    expected: Demand,
    /// The same, where jobs make their own calls. These need no tick.
    expected_starts: Demand,
    /// The calls that wait at the gate, and could go.
    expected_calls: usize,
    /// Whether some quota counts requests, and not only their costs.
    counts_requests: bool,
    /// The callers in order for a permit, and the cost that the first is asking for.
    callers: usize,
    first_cost: u64,
    /// When jobs that make their own calls have lately started. Their first calls may be on the way.
    recent_starts: VecDeque<Time>,
    pub balance: Option<Balance>,
    pub grant: Option<Grant>,
    /// The cap on open requests, where no fleet shares it.
    own_cap: Option<usize>,
    pub open: usize,
    limit: Limit,
    ceiling: Option<f64>,
    trouble_at: Option<Time>,
    warned_at: Time,
    broken: Option<String>,
}

impl<P: Pace> State<P> {
    /// The permits a second that this process should have jobs for.
    fn own_per_second(&self) -> f64 {
        self.spacing.per_second() * self.pace.seconds_to_prefetch()
    }

    pub fn throttle(&self) -> Throttle {
        self.control
            .throttle
            .merged(self.pause.throttle, self.limit.period())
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
        Demand::of_callers(self.callers(), self.first_cost, self.open)
    }

    fn callers(&self) -> usize {
        self.callers.max(self.expected_calls)
    }

    fn is_charged(&self, cost: u64) -> bool {
        self.counts_requests || cost > 0
    }

    /// What the quotas must pay for. Calls go before starts, whose jobs they are finishing.
    pub fn charges(&self) -> Demand {
        let requests = Some(self.demand())
            .filter(|it| self.is_charged(it.total_cost))
            .unwrap_or_default();
        let starts = self.expected_starts;
        Demand {
            jobs: requests.jobs + starts.jobs,
            next_cost: if requests.jobs > 0 {
                requests.next_cost
            } else {
                starts.next_cost
            },
            total_cost: requests.total_cost.saturating_add(starts.total_cost),
            ..requests
        }
    }

    fn balance_for(&mut self, cost: u64) -> Option<&mut Balance> {
        let is_charged = self.is_charged(cost);
        self.balance.as_mut().filter(|_| is_charged)
    }

    fn written(&mut self, cost: u64, now: Time) {
        self.pace.written(now);
        if let Some(balance) = self.balance_for(cost) {
            balance.spend(Amount::one(cost), now);
        }
    }

    /// How many requests this task may have open.
    fn cap(&self, now: Time) -> usize {
        self.grant
            .map(|grant| grant.allowed(now))
            .or(self.own_cap)
            .unwrap_or(usize::MAX)
    }

    fn is_at_cap(&self, now: Time) -> bool {
        self.open >= self.cap(now)
    }

    /// The demand that waits only for the pace.
    pub fn unblocked_demand(&self, now: Time) -> Demand {
        let mut demand = if now < self.blocked_until() {
            Demand::default()
        } else {
            self.demand()
        };
        if let Some(balance) = self
            .balance
            .as_ref()
            .filter(|_| self.is_charged(demand.total_cost))
        {
            demand.jobs = balance.affordable(demand, now);
        }
        if let Some(grant) = &self.grant {
            demand.slots.total = demand.slots.total.min(grant.allowed(now));
        }
        demand
    }
}

/// One API's limits. Run `keep` beside the worker: without it no permit is granted.
pub struct Budget<P> {
    pub(super) settings: Settings,
    pub(super) names: Names,
    pub(super) task: String,
    pub(super) store: Arc<dyn Store>,
    pub(super) meter: Meter,
    pub(super) state: Mutex<State<P>>,
    pub(super) tenants: Tenants,
    /// A background task has secured something, or the API has spoken.
    pub(super) changed: Notify,
    demanded: Notify,
    /// How long after its permit a request is late.
    patience: Option<Duration>,
    /// Held by the first caller. Tokio hands it on in the order of asking.
    in_order: tokio::sync::Mutex<()>,
}

impl<P: Pace> Budget<P> {
    pub(super) fn new(
        pace: P,
        settings: Settings,
        names: Names,
        store: Arc<dyn Store>,
        meter: Meter,
    ) -> Self {
        let state = State {
            pace,
            control: Control::default(),
            heard_at: None,
            pause: Pause::default(),
            spacing: Spacing::new(settings.limit, settings.headroom, settings.burst),
            expected: Demand::default(),
            expected_starts: Demand::default(),
            expected_calls: 0,
            counts_requests: settings
                .quotas
                .iter()
                .any(|quota| quota.unit == Unit::Requests),
            callers: 0,
            first_cost: 0,
            recent_starts: VecDeque::new(),
            balance: (!settings.quotas.is_empty()).then(Balance::default),
            grant: settings
                .max_in_flight
                .filter(|_| P::SHARED)
                .map(|_| Grant::default()),
            own_cap: settings.max_in_flight.filter(|_| !P::SHARED),
            open: 0,
            limit: settings.limit,
            ceiling: None,
            trouble_at: None,
            warned_at: Time(0),
            broken: None,
        };
        Budget {
            patience: settings.patience(),
            tenants: Tenants::new(settings.clone(), P::SHARED, meter.clone()),
            settings,
            names,
            task: format!("{:08x}", fastrand::u32(..)),
            store,
            meter,
            state: Mutex::new(state),
            changed: Notify::new(),
            demanded: Notify::new(),
            in_order: tokio::sync::Mutex::new(()),
        }
    }

    pub(super) fn now(&self) -> Time {
        self.meter.clock.now()
    }

    /// Takes in the pace item, as a call made at `asked_at` found it.
    pub(super) fn adopt(&self, item: &Item, asked_at: Time) -> Result<()> {
        let control: Control = item.parse()?;
        let mut state = self.state.lock();
        if state.heard_at <= Some(asked_at) {
            if control.was_resumed_since(&state.control) {
                state.pause.lift();
            }
            log_steering(&state.control, &control);
            state.pace.saw(&control, item.timeline, asked_at);
            state.control = control;
            state.heard_at = Some(asked_at);
            state.trouble_at = None;
            self.check_timeline(&mut state, item.timeline);
            self.respace(&mut state, self.now());
        }
        self.changed.notify_waiters();
        Ok(())
    }

    /// Only a wrong clock reserves so far ahead.
    fn check_timeline(&self, state: &mut State<P>, timeline: Timeline) {
        let now = self.now();
        let ahead = timeline.last.unwrap_or_default() - now;
        if ahead < secs(5) {
            return;
        }
        state.trouble_at = Some(now);
        if now - state.warned_at >= secs(10) {
            state.warned_at = now;
            warn!(
                "sending nothing for {}: a task's clock is that far ahead of this one's; \
                 restart the task whose clock was wrong",
                span(ahead)
            );
        }
    }

    fn respace(&self, state: &mut State<P>, now: Time) {
        let Settings {
            limit,
            headroom,
            burst,
            ..
        } = self.settings;
        state.limit = state.control.limit(limit, now);
        let throttle = state.throttle();
        let allowed = throttle.ceiling(state.limit, now);
        state.ceiling = allowed
            .and(throttle.ceiling)
            .map(|ceiling| ceiling.per_second);
        let spacing = Spacing::new(state.limit, headroom, burst);
        state.spacing = allowed.map_or(spacing, |allowed| {
            spacing.under(allowed * (1.0 - headroom.0))
        });
    }

    /// If a pause has ended, learns from what led to it.
    pub(super) fn resume(&self, state: &mut State<P>, now: Time) {
        if now >= state.blocked_until()
            && let Some(ceiling) = state.pause.learn(now)
        {
            // A lower --rate is no remedy for a limit on tokens.
            if !state.pause.is_for_tokens() {
                self.meter.emit(Event::RateLowered {
                    per_second: ceiling.per_second,
                });
            }

            self.respace(state, now);
            self.changed.notify_waiters();
        }
    }

    /// A background task's call failed. It will try again, unless the failure needs a person.
    pub(super) fn trouble(&self, error: &anyhow::Error) {
        let mut state = self.state.lock();
        let now = self.now();
        if !is_transient(error) {
            state.broken = Some(format!("{error:#}"));
            self.changed.notify_waiters();
        } else if !error.is::<Contended>() {
            state.trouble_at = Some(now);
            if now - state.warned_at >= secs(10) {
                state.warned_at = now;
                warn!("sending only what is already reserved: {error:#}");
            }
        }
    }

    /// A background task's wait: until `time`, or any change of demand or state.
    pub(super) async fn idle(&self, time: Time) {
        tokio::select! { biased;
            () = self.changed.notified() => {}
            () = self.demanded.notified() => {}
            () = self.meter.clock.sleep_until(time) => {}
        }
    }

    /// Wakes the background tasks if `change` makes a difference to them.
    fn change_demand(&self, change: impl FnOnce(&mut State<P>)) {
        let mut state = self.state.lock();
        let before = [state.demand(), state.expected_starts];
        change(&mut state);
        if [state.demand(), state.expected_starts] != before {
            self.demanded.notify_waiters();
        }
    }

    /// `None` if the tenant's allowance ended first. Only the first caller holds a connection.
    async fn pass(self: &Arc<Self>, wanted: &PermitRequest) -> Result<Option<Clearance>> {
        let mut early = if wanted.connects_first {
            Some(wanted.connect().await)
        } else {
            None
        };
        let _caller = Caller::join(self);
        let _locked = self.in_order.lock().await;
        self.change_demand(|state| state.first_cost = wanted.cost);
        loop {
            self.unblocked().await?;

            let connected = match early.take() {
                Some(early) => early,
                None => wanted.connect().await,
            };
            let connection = match connected {
                Ok(connection) => connection,
                Err(failure) => return Ok(Some(Clearance::Barred(failure))),
            };
            let granted_at = tokio::select! {
                biased;
                () = connection.lost() => continue,
                granted_at = self.tick(wanted.cost, wanted.tenant.as_ref()) => granted_at?,
            };
            return Ok(granted_at.map(|at| self.grant(wanted, connection, at)));
        }
    }

    fn grant(
        self: &Arc<Self>,
        wanted: &PermitRequest,
        connection: Connection,
        granted_at: Time,
    ) -> Clearance {
        let budget = self.clone();
        let tenant = wanted.tenant.clone();
        let cost = wanted.cost;
        let written = Notice::new(move |is_written| {
            let now = budget.now();
            budget.count_from(tenant.as_ref(), cost, now);
            let is_late = budget
                .patience
                .is_some_and(|patience| now - granted_at > patience);
            if is_written && is_late {
                budget.meter.emit(Event::SentLate);
            }
        });
        // Other tasks' ticks do not move for a late write.
        let can_go_stale = wanted.can_ask_again && P::SHARED;
        let use_by = self
            .patience
            .filter(|_| can_go_stale)
            .map(|patience| self.meter.clock.instant(granted_at + patience));
        Clearance::Granted(
            self.token(wanted, true, granted_at),
            connection.permitted(written, use_by),
        )
    }

    /// A permit's request has left, or never will.
    fn count_from(&self, tenant: Option<&Tenant>, cost: u64, now: Time) {
        self.state.lock().written(cost, now);
        if let Some(tenant) = tenant {
            self.tenants
                .change(tenant, now, |entry, _| entry.account.written(now));
        }
    }

    /// Waits out any pause.
    async fn unblocked(&self) -> Result<()> {
        let look = |state: &mut State<P>, now: Time| match state.blocked_until() {
            until if now < until => Due::At(until),
            _ => Due::Now(()),
        };
        self.wait_for(look).await
    }

    /// Returns the time of passing every limit.
    async fn tick(&self, cost: u64, tenant: Option<&Tenant>) -> Result<Option<Time>> {
        let look = |state: &mut State<P>, now: Time| {
            if tenant.is_some_and(|tenant| self.tenants.allowance(tenant, now).now == 0) {
                return Due::Now(None);
            }
            if let Due::At(due) = self.admit(state, cost, now) {
                return Due::At(due);
            }
            tenant.inspect(|tenant| self.tenants.spend(tenant, now));
            Due::Now(Some(now))
        };
        self.wait_for(look).await
    }

    /// Looks again whenever the state changes, or when `look` says.
    async fn wait_for<T>(&self, look: impl Fn(&mut State<P>, Time) -> Due<T>) -> Result<T> {
        loop {
            let changed = self.changed.notified();
            let due = {
                let mut state = self.state.lock();
                if let Some(cause) = &state.broken {
                    return Err(anyhow!("{cause}"));
                }
                match look(&mut state, self.now()) {
                    Due::Now(outcome) => return Ok(outcome),
                    Due::At(due) => due,
                }
            };
            tokio::select! {
                biased;
                () = changed => {}
                () = self.meter.clock.sleep_until(due) => {}
            }
        }
    }

    fn token(
        self: &Arc<Self>,
        wanted: &PermitRequest,
        is_for_request: bool,
        granted_at: Time,
    ) -> Token {
        Token {
            issuer: self.clone(),
            granted_at,
            is_for_request,
            cost: wanted.cost,
            tenant: wanted.tenant.clone(),
        }
    }

    fn admit_start(state: &mut State<P>, cost: u64, now: Time) -> Due<Time> {
        while state
            .recent_starts
            .pop_front_if(|at| now - *at >= FIRST_CALL_TAKES)
            .is_some()
        {}
        let callers = state.callers() + state.recent_starts.len();
        let is_admitted = now >= state.blocked_until()
            && may_start_beside(callers, state.own_per_second())
            && state
                .balance
                .as_ref()
                .is_none_or(|balance| balance.covers(cost, now));
        if !is_admitted {
            return Due::At(now + FIRST_CALL_TAKES);
        }
        state.recent_starts.push_back(now);
        if let Some(balance) = &mut state.balance {
            let amount = Amount { requests: 0, cost };
            balance.take(amount);
            balance.spend(amount, now);
        }
        Due::Now(now)
    }

    fn admit(&self, state: &mut State<P>, cost: u64, now: Time) -> Due {
        let blocked_until = state.blocked_until();
        if now < blocked_until {
            return Due::At(blocked_until);
        }
        self.resume(state, now);
        let out_of_quota = state
            .balance_for(cost)
            .is_some_and(|balance| !balance.covers(cost, now));
        if out_of_quota || state.is_at_cap(now) {
            return Due::NEVER;
        }
        if let later @ Due::At(_) = state.pace.admit(state.spacing, &state.control, now) {
            return later;
        }
        if let Some(balance) = state.balance_for(cost) {
            balance.take(Amount::one(cost));
        }
        state.open += 1;
        state.pause.sent(now, blocked_until);
        Due::Now(())
    }
}

#[async_trait]
impl<P: Pace> Limiter for Budget<P> {
    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn expect(&self, expected: Expected) {
        self.change_demand(|state| match expected {
            Expected::Requests(demand) => state.expected = demand,
            Expected::Starts(demand) => state.expected_starts = demand,
            Expected::Calls(calls) => state.expected_calls = calls,
        });
    }

    async fn acquire(self: Arc<Self>, wanted: PermitRequest) -> Result<Clearance> {
        loop {
            if let Some(tenant) = &wanted.tenant {
                self.tenants.until_allowed(tenant).await;
            }
            if let Some(clearance) = self.pass(&wanted).await? {
                return Ok(clearance);
            }
        }
    }

    async fn start(self: Arc<Self>, wanted: PermitRequest) -> Result<Clearance> {
        self.unblocked().await?;
        let connection = match wanted.connect().await {
            Ok(connection) => connection,
            Err(failure) => return Ok(Clearance::Barred(failure)),
        };
        let granted_at = self
            .wait_for(|state, now| Self::admit_start(state, wanted.cost, now))
            .await?;
        Ok(Clearance::Granted(
            self.token(&wanted, false, granted_at),
            connection,
        ))
    }

    fn tenants(&self) -> &Tenants {
        &self.tenants
    }

    fn control(&self) -> Control {
        let state = self.state.lock();
        Control {
            throttle: state.throttle(),
            ..state.control.clone()
        }
    }

    fn outlook(&self, now: Time) -> Outlook {
        let state = self.state.lock();
        let waits = state.demand().jobs > 0;
        let blockers = [
            (Blocker::Paused, state.control.paused),
            (Blocker::Throttled, now < state.throttle().until),
            (
                Blocker::Plumbing,
                state.trouble_at.is_some_and(|at| now - at < secs(10)),
            ),
            (
                Blocker::Quota,
                state.charges().jobs > 0 && state.balance.as_ref().is_some_and(Balance::refused),
            ),
            (Blocker::InFlight, waits && state.is_at_cap(now)),
        ];
        Outlook {
            limit: state.limit,
            quota_returns: state.balance.as_ref().and_then(Balance::returns_at),
            ceiling: state.ceiling,
            whole_per_second: state.spacing.per_second(),
            own_per_second: state.own_per_second() + f64::from(self.settings.burst - 1),
            next_permit: state.pace.next_tick(now),
            room: state.cap(now).saturating_sub(state.open),
            blocker: blockers
                .into_iter()
                .find_map(|(blocker, is_on)| is_on.then_some(blocker)),
        }
    }
}

impl<P: Pace> Issuer for Budget<P> {
    fn hear(&self, tenant: Option<&Tenant>, sent_at: Time, signal: Signal) {
        if matches!(signal, Signal::Throttled { cause, .. } if cause.is(Kind::OutOfTokens))
            && !self.settings.counts_costs()
        {
            static TOLD: Once = Once::new();
            TOLD.call_once(|| tracing::warn!("{}", Kind::OutOfTokens.remedy()));
        }
        if let Some(tenant) = tenant {
            return self.tenants.hear(tenant, sent_at, signal);
        }
        let mut state = self.state.lock();
        let then = Conditions {
            pace: state.spacing.per_second(),
            period: state.limit.period(),
            shared: P::SHARED,
            ceiling: state.ceiling,
        };
        let paused_until = state.throttle().until;
        if signal.tell(&mut state.pause, sent_at, then, paused_until, &self.meter) {
            self.changed.notify_waiters();
        }
    }

    fn release(&self, tenant: Option<&Tenant>) {
        if let Some(tenant) = tenant {
            self.tenants.release(tenant);
        }
        let mut state = self.state.lock();
        let was_at_cap = state.is_at_cap(self.now());
        state.open -= 1;
        if was_at_cap {
            self.changed.notify_waiters();
        }
    }
}

fn log_steering(before: &Control, now: &Control) {
    if now.paused && !before.paused {
        info!("obeying `drainer pause`: sending nothing");
    } else if (before.paused && !now.paused)
        || (before.throttle.until != Time(0) && now.was_resumed_since(before))
    {
        info!("obeying `drainer resume`");
    }
    match now.set_rate {
        _ if now.set_rate == before.set_rate => {}
        Some(limit) => info!("obeying `drainer set-rate {limit}`"),
        None => info!("`drainer set-rate` no longer holds: obeying --rate"),
    }
}

/// Counts as demand for as long as it waits.
struct Caller<'a, P: Pace>(&'a Budget<P>);

impl<'a, P: Pace> Caller<'a, P> {
    fn join(budget: &'a Budget<P>) -> Self {
        budget.change_demand(|state| state.callers += 1);
        Caller(budget)
    }
}

impl<P: Pace> Drop for Caller<'_, P> {
    fn drop(&mut self) {
        self.0.change_demand(|state| state.callers -= 1);
    }
}
