//! The limiter: a request waits here for its key's allowance, a connection and a tick.

use std::collections::BTreeSet;
use std::sync::{Arc, Once};
use std::time::Duration;

use anyhow::{Result, anyhow};
use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::{info, warn};

use super::state::{Pace, State};
use super::token::{Clearance, Expected, Issuer, Limiter, Outlook, PermitRequest, Signal, Token};
use crate::engine::connection::{Connection, Notice};
use crate::engine::event::Event;
use crate::engine::meter::{Blocker, Meter};
use crate::engine::store::{Contended, Item, Names, Store};
use crate::model::cause::Kind;
use crate::model::error::is_transient;
use crate::model::fault::Failure;
use crate::model::key::Key;
use crate::model::text::span;
use crate::model::time::{Due, Time, secs};
use crate::policy::limits::adaptive_rate::Conditions;
use crate::policy::limits::advertised::Sent;
use crate::policy::limits::allowance::Allowance;
use crate::policy::limits::board::Refused;
use crate::policy::limits::control::Control;
use crate::policy::limits::lease::Balance;
use crate::policy::limits::reservation::Timeline;
use crate::policy::limits::settings::Settings;
use crate::policy::limits::timetable::{Places, Surplus};
use crate::policy::replies::readings::Reading;

const NOTHING_ADVERTISED: &str = "--rate auto has nothing to go by: the API's replies do not say what remains of its limit and when that resets\n\
    hint: give the limit from its documents, such as --rate 10/s";

/// One API's limits. Run `keep` beside the worker: without it no permit is granted.
pub struct Budget<P> {
    pub(super) settings: Settings,
    pub(super) names: Names,
    pub(super) task: String,
    pub(super) store: Arc<dyn Store>,
    pub(super) meter: Meter,
    pub(super) state: Mutex<State<P>>,

    /// A background task has secured something, or the API has spoken.
    pub(super) changed: Notify,
    demanded: Notify,
    /// Some key's allowance has changed.
    pub(super) opened: Notify,
    pub(super) board_is_due: Notify,
    pub(super) renewal_is_due: Notify,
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
        Budget {
            patience: settings.patience(),
            state: Mutex::new(State::new(pace, &settings)),
            settings,
            names,
            task: format!("{:08x}", fastrand::u32(..)),
            store,
            meter,
            opened: Notify::new(),
            board_is_due: Notify::new(),
            renewal_is_due: Notify::new(),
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
                state.accounts.api.resume();
                state.accounts.announce(&Key::API);
                self.wake(&mut state);
            }
            log_steering(&state.control, &control);
            state.pace.saw(&control, item.timeline, asked_at);
            state.control = control;
            state.heard_at = Some(asked_at);
            state.trouble_at = None;
            self.check_timeline(&mut state, item.timeline);
            state.respace(&self.settings, self.now());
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

    /// If a pause has ended, learns from what led to it.
    pub(super) fn resume(&self, state: &mut State<P>, now: Time) {
        if let Some(ceiling) = state.learn(now) {
            // A lower --rate is no remedy for a limit on tokens, or where the API's own figures are the rate.
            if !state.accounts.api.pause.is_for_tokens() && !self.settings.is_auto {
                self.meter.emit(Event::RateLowered {
                    per_second: ceiling.per_second,
                });
            }

            state.respace(&self.settings, now);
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
        let before = (state.demand(), state.expected_charges, state.dialing);
        change(&mut state);
        if (state.demand(), state.expected_charges, state.dialing) != before {
            self.demanded.notify_waiters();
        }
    }

    /// `None` if the key's allowance ended first. Only the first caller holds a connection.
    async fn pass(self: &Arc<Self>, wanted: &PermitRequest) -> Result<Option<Clearance>> {
        let mut early = if wanted.connects_first {
            Some(wanted.connect().await)
        } else {
            None
        };
        let _caller = Counted::new(self, |state| &mut state.callers);
        let _locked = self.in_order.lock().await;
        self.change_demand(|state| state.first_cost = wanted.cost);
        loop {
            self.unblocked().await?;

            let connected = match early.take() {
                Some(early) => early,
                None => self.connect(wanted).await,
            };
            let connection = match connected {
                Ok(connection) => connection,
                Err(failure) => return Ok(Some(Clearance::Barred(failure))),
            };
            let sent = tokio::select! {
                biased;
                () = connection.lost() => continue,
                sent = self.tick(wanted.cost, &wanted.key) => sent?,
            };
            return Ok(sent.map(|sent| self.grant(wanted, connection, sent)));
        }
    }

    /// Ticks that were reserved during a handshake would be lost to the whole fleet.
    async fn connect(&self, wanted: &PermitRequest) -> Result<Connection, Failure> {
        let must_dial = wanted.pool.as_ref().is_some_and(|pool| !pool.is_ready());
        let _dialing = must_dial.then(|| Counted::new(self, |state| &mut state.dialing));
        wanted.connect().await
    }

    fn grant(
        self: &Arc<Self>,
        wanted: &PermitRequest,
        connection: Connection,
        sent: Sent,
    ) -> Clearance {
        let granted_at = sent.at;
        let budget = self.clone();
        let key = wanted.key.clone();
        let cost = wanted.cost;
        let written = Notice::new(move |is_written| {
            let now = budget.now();
            budget.count_from(&key, cost, now);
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
            self.token(wanted, true, sent),
            connection.permitted(written, use_by),
        )
    }

    /// A permit's request has left, or never will.
    fn count_from(&self, key: &Key, cost: u64, now: Time) {
        let mut state = self.state.lock();
        state.pace.written(now);
        state.accounts.written(key, cost, now);
        self.wake(&mut state);
    }

    /// Waits out any pause.
    async fn unblocked(&self) -> Result<()> {
        let look = |state: &mut State<P>, now: Time| match state.blocked_until() {
            until if now < until => Due::At(until),
            _ => Due::Now(()),
        };
        self.wait_for(look).await
    }

    /// `None` if the key's allowance ended first.
    async fn tick(&self, cost: u64, key: &Key) -> Result<Option<Sent>> {
        let look = |state: &mut State<P>, now: Time| {
            if state.accounts.allowance(key, now).now == 0 {
                return Due::Now(None);
            }
            self.resume(state, now);
            match state.admit(key, cost, now) {
                Due::Now(sent) => Due::Now(Some(sent)),
                Due::At(due) => Due::At(due),
            }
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
                let outcome = look(&mut state, self.now());
                self.wake(&mut state);
                match outcome {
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

    fn token(self: &Arc<Self>, wanted: &PermitRequest, is_for_request: bool, sent: Sent) -> Token {
        Token {
            issuer: self.clone(),
            sent,
            is_for_request,
            cost: wanted.cost,
            key: wanted.key.clone(),
        }
    }
}

#[async_trait]
impl<P: Pace> Limiter for Budget<P> {
    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn expect(&self, expected: Expected) {
        self.change_demand(|state| state.expect(expected));
    }

    async fn acquire(self: Arc<Self>, wanted: PermitRequest) -> Result<Clearance> {
        loop {
            self.until_allowed(&wanted.key).await;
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
        let at = self
            .wait_for(|state, now| state.admit_start(wanted.cost, now))
            .await?;
        Ok(Clearance::Granted(
            self.token(&wanted, false, Sent { number: 0, at }),
            connection,
        ))
    }

    fn books_sends(&self) -> bool {
        P::SHARED && self.settings.has_keyed_limits()
    }

    fn expect_of(&self, key: &Key, requests: usize, now: Time) -> Allowance {
        self.accounts(|accounts| accounts.expect(key, requests, now))
    }

    fn allowance(&self, key: &Key, now: Time) -> Allowance {
        self.accounts(|accounts| accounts.allowance(key, now))
    }

    fn allowance_to_start(&self, key: &Key, now: Time) -> Allowance {
        self.accounts(|accounts| accounts.allowance_to_start(key, now))
    }

    fn places(&self, key: &Key, surplus: Surplus, now: Time) -> Option<Places> {
        self.accounts(|accounts| accounts.places(key, surplus, now))
    }

    fn take_changed(&self) -> BTreeSet<Key> {
        self.accounts(|accounts| std::mem::take(&mut accounts.changed))
    }

    async fn changed(&self) {
        self.until_keys_change().await;
    }

    fn binding(&self, now: Time) -> Option<String> {
        self.state.lock().accounts.binding(now)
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
        let api = &state.accounts.api;
        let quota_returns = api.balance().and_then(Balance::returns_at);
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
                state.charges().jobs > 0 && quota_returns.is_some(),
            ),
            (Blocker::InFlight, waits && api.room(now) == 0),
        ];
        Outlook {
            limit: state.limit,
            quota_returns,
            has_figures: state.accounts.has_figures,
            ceiling: state.ceiling,
            whole_per_second: state.spacing.per_second(),
            own_per_second: state.own_per_second(now) + f64::from(self.settings.burst - 1),
            next_permit: state.pace.next_tick(now),
            reserved: state.pace.reserved(),
            room: api.room(now),
            blocker: blockers
                .into_iter()
                .find_map(|(blocker, is_on)| is_on.then_some(blocker)),
        }
    }
}

impl<P: Pace> Issuer for Budget<P> {
    fn hear(&self, token: &Token, signal: Signal, readings: &[Reading]) {
        let Token { key, sent, .. } = token;
        if matches!(signal, Signal::Throttled { cause, .. } if cause.is(Kind::OutOfTokens))
            && !self.settings.counts_costs()
            && !self.settings.is_auto
        {
            static TOLD: Once = Once::new();
            TOLD.call_once(|| tracing::warn!("{}", Kind::OutOfTokens.remedy()));
        }
        let now = self.now();
        let state = &mut *self.state.lock();
        let rest = token
            .is_for_request
            .then(|| {
                state
                    .accounts
                    .hear(key, *sent, signal.answer(), readings, now)
            })
            .flatten();
        if state.accounts.is_blind() {
            state.broken = Some(NOTHING_ADVERTISED.into());
            self.changed.notify_waiters();
        }
        let of_api = key.is_api().then(|| {
            let then = Conditions {
                pace: state.spacing.per_second(),
                period: state.limit.period(),
                shared: P::SHARED,
                ceiling: state.ceiling,
            };
            (then, state.throttle().until)
        });
        let refused = state.accounts.change(key, now, |account| {
            let (then, paused_until) =
                of_api.unwrap_or_else(|| (account.conditions(now), account.throttled_until()));
            let pauses = signal.tell(
                &mut account.pause,
                sent.at,
                rest,
                then,
                paused_until,
                &self.meter,
            );
            pauses.then_some(Refused {
                at: now,
                until: account.pause.throttle.until,
            })
        });
        match refused {
            // The control document takes the whole API's pause to the others.
            Some(_) if key.is_api() => self.changed.notify_waiters(),
            Some(refused) => state.accounts.post(key, refused),
            None => {}
        }
        self.wake(state);
    }

    fn release(&self, token: &Token) {
        let now = self.now();
        if self.accounts(|accounts| accounts.release(&token.key, token.sent, now)) {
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

/// Adds one to a count that the demand follows from, for as long as it lasts.
struct Counted<'a, P: Pace> {
    budget: &'a Budget<P>,
    count: fn(&mut State<P>) -> &mut usize,
}

impl<'a, P: Pace> Counted<'a, P> {
    fn new(budget: &'a Budget<P>, count: fn(&mut State<P>) -> &mut usize) -> Self {
        budget.change_demand(|state| *count(state) += 1);
        Counted { budget, count }
    }
}

impl<P: Pace> Drop for Counted<'_, P> {
    fn drop(&mut self) {
        self.budget.change_demand(|state| *(self.count)(state) -= 1);
    }
}
