//! An account for the API, and one for each other key that has work. A request takes from all of its own or from none.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::account::Account;
use super::advertised::{Answer, Sent};
use super::allowance::Allowance;
use super::board::{Board, Refused};
use super::demand::may_start_beside;
use super::lease::{Ask, Balance, Renewal};
use super::settings::Settings;
use super::timetable::{Places, Surplus};
use crate::model::key::Key;
use crate::model::text::span;
use crate::model::time::{Due, Time, ms, secs};
use crate::policy::replies::readings::Reading;

/// A reply from a cache may have no figures, so one is not enough to go by.
const BLIND_AFTER: u32 = 3;

struct Entry {
    account: Account,
    /// The waiting requests that have this very key. Its account counts those that it is a part of too.
    own_waiting: usize,
    /// How many of them each part is leasing for, the scarcest first.
    parts: Vec<(Key, usize)>,
    /// Its place in `renewals`.
    renewal: Time,
}

/// What the background tasks and the waiters have yet to be woken for.
#[derive(Default)]
pub struct Wakes {
    pub board: bool,
    pub renewals: bool,
    pub waiters: bool,
}

pub struct Accounts {
    settings: Settings,
    is_shared: bool,
    pub api: Account,
    entries: BTreeMap<Key, Box<Entry>>,
    /// Nothing is sent under a tenant or a route until it has been read.
    board: Option<Board>,
    /// An earlier process may have sent under any key until then.
    last_send: Time,
    /// Throttles that the board has yet to hear of.
    pub news: BTreeMap<Key, Refused>,
    renewals: BTreeSet<(Time, Key)>,
    /// Those whose allowance has changed since the worker last asked for it.
    pub changed: BTreeSet<Key>,
    pub wakes: Wakes,
    /// The last key that had no allowance, and when.
    held_back: Option<(Key, Time)>,
    /// Whether any reply has advertised a limit, and how many have passed under `--rate auto`.
    pub has_figures: bool,
    passed_under_auto: u32,
    /// Set by `set-rate`, under which `--rate auto` needs no figures.
    pub is_steered: bool,
}

impl Accounts {
    pub fn new(settings: Settings, is_shared: bool) -> Accounts {
        Accounts {
            api: Account::of_api(
                settings.terms(&Key::API),
                settings.setting(&Key::API, is_shared),
            ),
            settings,
            is_shared,
            entries: BTreeMap::new(),
            board: None,
            last_send: Time(0),
            news: BTreeMap::new(),
            renewals: BTreeSet::new(),
            changed: BTreeSet::new(),
            wakes: Wakes::default(),
            held_back: None,
            has_figures: false,
            passed_under_auto: 0,
            is_steered: false,
        }
    }

    /// Opens the account if need be.
    pub fn change<T>(&mut self, key: &Key, now: Time, change: impl FnOnce(&mut Account) -> T) -> T {
        if key.is_api() {
            return change(&mut self.api);
        }
        let entry = self.entries.entry(key.clone()).or_insert_with(|| {
            let setting = self.settings.setting(key, self.is_shared);
            let mut account = Account::new(self.settings.terms(key), setting, now);
            account.recall(self.last_send, now);
            match &self.board {
                Some(board) => account.obey(key, &self.settings.name(key), board),
                None => self.wakes.board = true,
            }
            Box::new(Entry {
                account,
                own_waiting: 0,
                parts: self
                    .settings
                    .parts_by_scarcity(key)
                    .into_iter()
                    .map(|part| (part, 0))
                    .collect(),
                renewal: Time::NEVER,
            })
        });
        let outcome = change(&mut entry.account);

        let (due, _) = entry.account.renewal_due(now);
        if due != entry.renewal {
            self.renewals.remove(&(entry.renewal, key.clone()));
            self.renewals
                .extend((due != Time::NEVER).then(|| (due, key.clone())));
            entry.renewal = due;
            self.wakes.renewals = true;
        }
        outcome
    }

    /// For each account that a request of `key` takes from, but the API's.
    fn change_each(&mut self, key: &Key, now: Time, mut change: impl FnMut(&mut Account)) {
        let own = (!key.is_api()).then(|| key.clone());
        for key in own.into_iter().chain(key.parts()) {
            self.change(&key, now, &mut change);
        }
    }

    /// There are `requests` of this key that wait only for their limits.
    pub fn expect(&mut self, key: &Key, requests: usize, now: Time) -> Allowance {
        self.change(key, now, |_| {});
        if let Some(entry) = self.entries.get_mut(key) {
            entry.own_waiting = requests;
        }
        self.allowance(key, now)
    }

    /// A part is leased only for the requests that the parts before it have a send for. Otherwise tasks could each
    /// hold one part, and wait for ever for the others. While one part is stopped, no other is leased.
    fn pass_on_demand(&mut self, key: &Key, now: Time) {
        let Some(entry) = self.entries.get_mut(key) else {
            return;
        };
        let mut wanted = entry.own_waiting;
        let mut parts = std::mem::take(&mut entry.parts);
        let is_stopped = |(part, _): &&(Key, usize)| {
            self.entries
                .get(part)
                .is_some_and(|it| it.account.is_stopped(now))
        };
        let stopped = parts.iter().find(is_stopped).map(|(part, _)| part.clone());
        for (part, asked) in &mut parts {
            let asks = if stopped.as_ref().is_none_or(|stopped| stopped == part) {
                wanted
            } else {
                0
            };
            let before = std::mem::replace(asked, asks);
            wanted = self.change(part, now, |account| {
                account.expect(account.work.waiting - before + asks);
                if stopped.is_some() {
                    wanted
                } else {
                    wanted.min(account.booked(now))
                }
            });
        }
        if let Some(entry) = self.entries.get_mut(key) {
            entry.parts = parts;
        }
    }

    /// By all but the rate, the quotas and the cap of the whole API, which every request meets in turn.
    pub fn allowance(&mut self, key: &Key, now: Time) -> Allowance {
        let mut allowance = self.change(key, now, |account| account.advertised.allowance(now));
        self.pass_on_demand(key, now);
        self.change_each(key, now, |account| {
            allowance = account.allowance(now).and(allowance.clone());
        });
        if self.board.is_none() && !key.is_api() {
            allowance.now = 0;
        }
        if allowance.now == 0 && allowance.holdup.is_none() {
            self.held_back = Some((key.clone(), now));
        }
        allowance
    }

    /// The limit that has just held a request back, unless it is one of the whole API's own flags.
    pub fn binding(&self, now: Time) -> Option<String> {
        let (key, _) = self
            .held_back
            .as_ref()
            .filter(|(_, at)| now - *at < secs(2))?;
        let account = |key: &Key| {
            self.entries
                .get(key)
                .map(|entry| &entry.account)
                .or(key.is_api().then_some(&self.api))
        };
        let of_flags = |part: Key| {
            let account = account(&part)?;
            let name = self.settings.name(&part);
            match (
                part.only_route(),
                account.balance().and_then(Balance::returns_at),
            ) {
                (Some(place), _) => Some(format!(
                    "jobs wait for --route-rate '{name}={}'",
                    self.settings.routes[place].limit
                )),
                (_, Some(returns_at)) if !part.is_api() => Some(format!(
                    "the --tenant-quota of {name} is spent for {} more",
                    span(returns_at - now)
                )),
                _ => None,
            }
        };
        let advertised = account(key)?.advertised.binding(now);
        advertised.or_else(|| key.parts().chain([key.clone()]).find_map(of_flags))
    }

    /// For jobs that make their own calls.
    pub fn allowance_to_start(&mut self, key: &Key, now: Time) -> Allowance {
        if key.is_api() {
            return Allowance::ANY;
        }
        let allowance = self.allowance(key, now);
        let quota_returns = self.change(key, now, |account| {
            account.balance().and_then(Balance::returns_at)
        });
        if allowance.holdup.is_some()
            || (quota_returns > Some(now) && allowance.from > now + secs(5))
        {
            return allowance;
        }
        let per_second = secs(1).div_duration_f64(allowance.gap);
        let most = (per_second.ceil() as usize).min(allowance.cap.unwrap_or(usize::MAX));
        let calls = self.change(key, now, |account| account.work.waiting);
        let soon = if may_start_beside(calls, per_second) {
            most
        } else {
            0
        };
        Allowance {
            now: if self.board.is_some() { soon } else { 0 },
            soon,
            from: now,
            changes_at: now + ms(100),
            ..allowance
        }
    }

    /// Only when it has an allowance, and a tick.
    pub fn take(&mut self, key: &Key, cost: u64, now: Time) -> Sent {
        self.api.take(cost, now);
        self.change_each(key, now, |account| account.sent(now));
        self.change(key, now, |account| account.advertised.sent(now))
    }

    /// Returns how long nothing at all is left of some limit that the reply advertises, if that is long.
    pub fn hear(
        &mut self,
        key: &Key,
        sent: Sent,
        answer: Answer,
        readings: &[Reading],
        now: Time,
    ) -> Option<Duration> {
        let is_steered = self.is_steered;
        let (rest, has_figures, is_auto, is_active) =
            self.change(key, now, |Account { advertised, .. }| {
                advertised.is_steered = is_steered;
                let rest = advertised.hear(sent, answer, readings, now);
                (
                    rest,
                    advertised.has_figures(),
                    advertised.is_auto(),
                    advertised.is_active(),
                )
            });
        self.has_figures |= has_figures;
        self.passed_under_auto = self
            .passed_under_auto
            .saturating_add((is_auto && answer == Answer::Passed).into());
        if is_active {
            self.announce(key);
        }
        rest
    }

    /// Whether `--rate auto` has nothing to go by.
    pub fn is_blind(&self) -> bool {
        !self.has_figures && self.passed_under_auto >= BLIND_AFTER
    }

    /// The request has left, or never will.
    pub fn written(&mut self, key: &Key, cost: u64, now: Time) {
        self.api.written(cost, now);
        self.change_each(key, now, |account| account.written(0, now));
    }

    /// The request is no longer open. Returns whether the whole API was at its cap.
    pub fn release(&mut self, key: &Key, sent: Sent, now: Time) -> bool {
        let is_active = self.change(key, now, |Account { advertised, .. }| {
            advertised.release(sent);
            advertised.is_active()
        });
        if is_active {
            self.announce(key);
        }
        let was_at_cap = self.api.room(now) == 0;
        self.api.work.open -= 1;
        let mut is_capped = false;
        self.change_each(key, now, |account| {
            account.work.open -= 1;
            is_capped |= account.cap(0, now) != usize::MAX;
        });
        if is_capped {
            self.announce(&Key::of_tenant(key.tenant.clone()));
        }
        was_at_cap
    }

    /// Tells the others of a pause, unless it would be over before they heard.
    pub fn post(&mut self, key: &Key, refused: Refused) {
        if refused.until - refused.at > secs(1) {
            self.news.insert(key.clone(), refused);
            self.wakes.board = true;
        }
    }

    /// Tells the worker and the callers that the key's allowance has changed.
    pub fn announce(&mut self, key: &Key) {
        self.changed.extend((!key.is_api()).then(|| key.clone()));
        self.wakes.waiters = true;
    }

    /// In the timetable of the key's slowest part. If there are none yet, that part is among the changed once there are.
    pub fn places(&mut self, key: &Key, surplus: Surplus, now: Time) -> Option<Places> {
        if key.is_api() {
            return Some(self.api.timetable.join(surplus, now));
        }
        let slowest = self
            .settings
            .parts_by_scarcity(key)
            .into_iter()
            .find(|part| part.parts().next().is_none())?;
        self.change(&slowest, now, |account| account.places(surplus, now))
    }

    /// When each send that is booked for later may go, in order.
    pub fn booked_sends(&self, now: Time) -> Vec<Time> {
        let accounts = self
            .renewals
            .iter()
            .map(|(_, key)| &self.entries[key].account);
        let mut times: Vec<_> = accounts
            .flat_map(|account| {
                let sends = account
                    .leases
                    .iter()
                    .flat_map(move |lease| lease.booked_sends(now));
                sends.take(account.work.waiting.min(account.room(now)))
            })
            .filter(|from| *from > now)
            .collect();
        times.sort();
        times
    }

    /// The write to make now, or when there will be one.
    pub fn next_renewal(&mut self, id: impl FnOnce() -> u32, now: Time) -> Due<(Key, Ask)> {
        let of_api = (self.api.renewal_due(now).0, Key::API);
        let (due, key) = self
            .renewals
            .first()
            .map_or(&of_api, |first| first.min(&of_api))
            .clone();
        if now < due {
            return Due::At(due);
        }
        let ask = self.change(&key, now, |account| {
            let work = account.work_to_lease(now);
            let (due, shelf) = account.renewal_due(now);
            Some(
                account
                    .lease(shelf)
                    .filter(|_| due <= now)?
                    .ask(work, id, now),
            )
        });
        ask.map_or(Due::At(now), |ask| Due::Now((key, ask)))
    }

    pub fn renewed(&mut self, key: &Key, ask: Ask, renewal: Renewal, rests_until: Time, now: Time) {
        let shelf = ask.shelf;
        self.change(key, now, |account| {
            if let Some(lease) = account.lease(shelf) {
                lease.renewed(ask, renewal, rests_until, now);
            }
        });
        self.announce(key);
    }

    /// What is still leased is due to be given back.
    pub fn close(&mut self, now: Time) {
        let keys: Vec<_> = self.entries.keys().cloned().chain([Key::API]).collect();
        for key in keys {
            self.expect(&key, 0, now);
            self.change(&key, now, |account| {
                account.leases.iter_mut().for_each(|lease| lease.close())
            });
        }
    }

    pub fn board(&self) -> Option<&Board> {
        self.board.as_ref()
    }

    /// Whether any tenant or route has work, or has lately had.
    pub fn has_keys(&self) -> bool {
        !self.entries.is_empty()
    }

    pub fn obey(&mut self, board: Board, last_send: Time, now: Time) {
        for (key, Entry { account, .. }) in self
            .entries
            .iter_mut()
            .map(|(key, entry)| (key, &mut **entry))
        {
            account.recall(last_send, now);
            account.obey(key, &self.settings.name(key), &board);
            self.changed.insert(key.clone());
        }
        self.board = Some(board);
        self.last_send = last_send;
        self.wakes.waiters = true;
    }

    pub fn forget_idle(&mut self, now: Time) {
        let entries = &mut self.entries;
        entries.retain(|_, entry| entry.own_waiting > 0 || !entry.account.can_be_forgotten(now));
        self.changed.retain(|key| entries.contains_key(key));
        self.renewals.retain(|(_, key)| entries.contains_key(key));
        self.board.take_if(|_| entries.is_empty());
    }
}
