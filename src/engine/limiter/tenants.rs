//! The gate that a tenant's request passes before the budget's, with an account for each tenant that has work.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Settings, Signal};
use crate::engine::meter::Meter;
use crate::model::tenant::Tenant;
use crate::model::time::{Time, ms, secs};
use crate::policy::limits::demand::may_start_beside;
use crate::policy::limits::tenant::{Account, Board, Holdup, Leave, Places, Refused, Surplus};

pub(super) struct Entry {
    pub(super) account: Account,
    /// What the worker says that it could start.
    expected: usize,
    /// The callers that wait for a permit, and those of them that are past this gate.
    callers: usize,
    admitted: usize,
    in_order: Arc<tokio::sync::Mutex<()>>,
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
    /// Those whose leave has changed since the worker last asked for it.
    pub(super) changed: BTreeSet<Tenant>,
}

pub struct Tenants {
    settings: Settings,
    is_shared: bool,
    pub(super) meter: Meter,
    pub(super) state: Mutex<State>,
    /// For those who wait at the gate.
    pub(super) opened: Notify,
    /// For the two keepers.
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
        self.is_shared && self.settings.tenants.is_limiting() && !self.settings.is_proxied
    }

    /// The worker has `jobs` that wait only for their tenant and a permit.
    pub fn expect(&self, tenant: &Tenant, jobs: usize, now: Time) -> Leave {
        self.change(tenant, now, |entry, is_known| {
            if self.settings.is_proxied {
                return leave_to_start(entry, is_known, now);
            }
            entry.expected = jobs;
            leave(entry, is_known, now)
        })
    }

    /// If there are none yet, the tenant is among the changed once there are.
    pub fn places(&self, tenant: &Tenant, surplus: Surplus, now: Time) -> Option<Places> {
        self.change(tenant, now, |entry, _| entry.account.places(surplus, now))
    }

    pub fn holdup(&self, tenant: &Tenant, now: Time) -> Option<Holdup> {
        self.change(tenant, now, |entry, _| entry.account.leave(now).holdup)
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

    /// Waits until the tenant may send one more than its callers ahead. They are served in the order they came.
    pub(super) async fn admit<'a>(&'a self, tenant: &'a Tenant) -> Admission<'a> {
        let clock = &self.meter.clock;
        let in_order = self.change(tenant, clock.now(), |entry, _| {
            entry.callers += 1;
            entry.in_order.clone()
        });
        let mut admission = Admission {
            tenants: self,
            tenant,
            is_granted: false,
        };
        let _locked = in_order.lock().await;
        loop {
            let opened = self.opened.notified();
            let now = clock.now();
            let changes_at = self.change(tenant, now, |entry, is_known| {
                let leave = leave(entry, is_known, now);
                admission.is_granted = leave.now > entry.admitted;
                entry.admitted += usize::from(admission.is_granted);
                leave.changes_at
            });
            if admission.is_granted {
                return admission;
            }
            tokio::select! {
                biased;
                () = opened => {}
                () = clock.sleep_until(changes_at) => {}
            }
        }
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
                expected: 0,
                callers: 0,
                admitted: 0,
                in_order: Arc::default(),
                renewal: Time::NEVER,
            })
        });
        let outcome = change(entry, board.is_some());
        entry.account.jobs = entry.expected.max(entry.callers);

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

fn leave(entry: &Entry, is_known: bool, now: Time) -> Leave {
    let leave = entry.account.leave(now);
    if is_known {
        leave
    } else {
        Leave { now: 0, ..leave }
    }
}

/// For jobs that make their own calls.
fn leave_to_start(entry: &Entry, is_known: bool, now: Time) -> Leave {
    let leave = entry.account.leave(now);
    if leave.holdup.is_some() {
        return leave;
    }
    let per_second = secs(1).div_duration_f64(leave.gap);
    let most = (per_second.ceil() as usize).min(leave.cap.unwrap_or(usize::MAX));
    let soon = if may_start_beside(entry.callers, per_second) {
        most
    } else {
        0
    };
    Leave {
        now: if is_known { soon } else { 0 },
        soon,
        from: now,
        changes_at: now + ms(100),
        ..leave
    }
}

/// A caller's place at its tenant's gate, and then past it.
pub(super) struct Admission<'a> {
    tenants: &'a Tenants,
    tenant: &'a Tenant,
    is_granted: bool,
}

impl Admission<'_> {
    /// The tenant's leave may have ended while its caller waited for the budget.
    pub fn holds(&self, now: Time) -> bool {
        self.tenants.change(self.tenant, now, |entry, is_known| {
            leave(entry, is_known, now).now > 0
        })
    }

    pub fn spend(&self, now: Time) {
        self.tenants
            .change(self.tenant, now, |entry, _| entry.account.sent(now));
    }
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        let others_wait =
            self.tenants
                .change(self.tenant, self.tenants.meter.clock.now(), |entry, _| {
                    entry.callers -= 1;
                    entry.admitted -= usize::from(self.is_granted);
                    entry.callers > 0
                });
        if others_wait {
            self.tenants.opened.notify_waiters();
        }
    }
}
