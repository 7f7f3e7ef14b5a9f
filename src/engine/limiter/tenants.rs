//! The limits that a tenant's request meets before the budget's, with an account for each tenant that has work.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Settings, Signal};
use crate::engine::meter::Meter;
use crate::model::tenant::Tenant;
use crate::model::time::{Time, ms, secs};
use crate::policy::limits::demand::may_start_beside;
use crate::policy::limits::tenant::{Account, Allowance, Board, Places, Refused, Surplus};

pub(super) struct Entry {
    pub(super) account: Account,
    /// Its place in `renewals`.
    renewal: Time,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) entries: BTreeMap<Tenant, Box<Entry>>,
    /// Nothing is sent until it has been read.
    pub(super) board: Option<Board>,
    /// An earlier process may have sent for any tenant until then.
    pub(super) last_send: Time,
    /// Throttles that the board has yet to hear of.
    pub(super) news: BTreeMap<Tenant, Refused>,
    pub(super) renewals: BTreeSet<(Time, Tenant)>,
    /// Those whose allowance has changed since the worker last asked for it.
    pub(super) changed: BTreeSet<Tenant>,
}

pub struct Tenants {
    settings: Settings,
    is_shared: bool,
    pub(super) meter: Meter,
    pub(super) state: Mutex<State>,
    /// For those who wait for a tenant.
    pub(super) opened: Notify,
    /// For the two background tasks.
    pub(super) board_is_due: Notify,
    pub(super) renewal_is_due: Notify,
}

impl Tenants {
    pub(super) fn new(settings: Settings, is_shared: bool, meter: Meter) -> Tenants {
        Tenants {
            settings,
            is_shared,
            meter,
            state: Mutex::default(),
            opened: Notify::new(),
            board_is_due: Notify::new(),
            renewal_is_due: Notify::new(),
        }
    }

    /// Whether sends must be booked in the table, which costs calls and keeps them from other tasks.
    pub fn are_booked(&self) -> bool {
        self.is_shared && self.settings.tenants.is_limiting()
    }

    /// There are `requests` that wait only for their tenant and a token.
    pub fn expect(&self, tenant: &Tenant, requests: usize, now: Time) -> Allowance {
        self.change(tenant, now, |entry, is_known| {
            entry.account.jobs = requests;
            allowance(entry, is_known, now)
        })
    }

    pub fn allowance(&self, tenant: &Tenant, now: Time) -> Allowance {
        self.change(tenant, now, |entry, is_known| {
            allowance(entry, is_known, now)
        })
    }

    /// For jobs that make their own calls.
    pub fn allowance_to_start(&self, tenant: &Tenant, now: Time) -> Allowance {
        self.change(tenant, now, |entry, is_known| {
            allowance_to_start(entry, is_known, now)
        })
    }

    /// If there are none yet, the tenant is among the changed once there are.
    pub fn places(&self, tenant: &Tenant, surplus: Surplus, now: Time) -> Option<Places> {
        self.change(tenant, now, |entry, _| entry.account.places(surplus, now))
    }

    pub fn take_changed(&self) -> BTreeSet<Tenant> {
        std::mem::take(&mut self.state.lock().changed)
    }

    /// Ends once there is something for [`Tenants::take_changed`].
    pub async fn changed(&self) {
        loop {
            let opened = self.opened.notified();
            if !self.state.lock().changed.is_empty() {
                return;
            }
            opened.await;
        }
    }

    /// Only one request of a tenant waits here. The others are behind it in their queue.
    pub(super) async fn until_allowed(&self, tenant: &Tenant) {
        let clock = &self.meter.clock;
        loop {
            let opened = self.opened.notified();
            let allowance = self.allowance(tenant, clock.now());
            if allowance.now > 0 {
                return;
            }
            tokio::select! {
                biased;
                () = opened => {}
                () = clock.sleep_until(allowance.changes_at) => {}
            }
        }
    }

    pub(super) fn spend(&self, tenant: &Tenant, now: Time) {
        self.change(tenant, now, |entry, _| entry.account.sent(now));
    }

    pub(super) fn hear(&self, tenant: &Tenant, sent_at: Time, signal: Signal) {
        let now = self.meter.clock.now();
        let refused = self.change(tenant, now, |Entry { account, .. }, _| {
            let then = account.conditions(now);
            let paused_until = account.throttled_until();
            let pauses = signal.tell(&mut account.pause, sent_at, then, paused_until, &self.meter);
            pauses.then_some(Refused {
                at: now,
                until: account.pause.throttle.until,
            })
        });
        // A shorter pause would be over before others heard of it.
        if let Some(refused) = refused.filter(|refused| refused.until - now > secs(1)) {
            self.state.lock().news.insert(tenant.clone(), refused);
            self.board_is_due.notify_one();
        }
    }

    pub(super) fn release(&self, tenant: &Tenant) {
        let is_capped = self.change(
            tenant,
            self.meter.clock.now(),
            |Entry { account, .. }, _| {
                account.open -= 1;
                account.terms().cap.is_some()
            },
        );
        if is_capped {
            self.announce(tenant);
        }
    }

    pub(super) fn announce(&self, tenant: &Tenant) {
        self.state.lock().changed.insert(tenant.clone());
        self.opened.notify_waiters();
    }

    /// Opens the account if need be. `change` is also told whether the board has been read.
    pub(super) fn change<T>(
        &self,
        tenant: &Tenant,
        now: Time,
        change: impl FnOnce(&mut Entry, bool) -> T,
    ) -> T {
        let State {
            entries,
            board,
            last_send,
            renewals,
            ..
        } = &mut *self.state.lock();
        let entry = entries.entry(tenant.clone()).or_insert_with(|| {
            let mut account = Account::new(
                self.settings.tenants.terms(tenant, self.settings.headroom),
                self.is_shared,
                now,
            );
            account.recall(*last_send);
            match board {
                Some(board) => account.obey(tenant, board),
                None => self.board_is_due.notify_one(),
            }
            Box::new(Entry {
                account,
                renewal: Time::NEVER,
            })
        });
        let outcome = change(entry, board.is_some());

        let due = entry.account.renewal_due(now);
        if due != entry.renewal {
            renewals.remove(&(entry.renewal, tenant.clone()));
            renewals.extend((due != Time::NEVER).then(|| (due, tenant.clone())));
            entry.renewal = due;
            self.renewal_is_due.notify_waiters();
        }
        outcome
    }
}

fn allowance(entry: &Entry, is_known: bool, now: Time) -> Allowance {
    let allowance = entry.account.allowance(now);
    if is_known {
        allowance
    } else {
        Allowance {
            now: 0,
            ..allowance
        }
    }
}

fn allowance_to_start(entry: &Entry, is_known: bool, now: Time) -> Allowance {
    let allowance = entry.account.allowance(now);
    if allowance.holdup.is_some() {
        return allowance;
    }
    let per_second = secs(1).div_duration_f64(allowance.gap);
    let most = (per_second.ceil() as usize).min(allowance.cap.unwrap_or(usize::MAX));
    let soon = if may_start_beside(entry.account.jobs, per_second) {
        most
    } else {
        0
    };
    Allowance {
        now: if is_known { soon } else { 0 },
        soon,
        from: now,
        changes_at: now + ms(100),
        ..allowance
    }
}
