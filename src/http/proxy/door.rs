//! Where calls wait: how many may, who goes first after a throttle, and who is a probe in an outage.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::engine::clock::Clock;
use crate::engine::meter::{Blocker, Meter};
use crate::model::cause::Cause;
use crate::model::fault::Failure;
use crate::model::history::History;
use crate::model::tenant::Owner;
use crate::model::time::Time;
use crate::policy::failures::scopes::{Scopes, Throttle, Ticket};
use crate::policy::sizing::share;

/// Past this many calls that wait for a permit, the next gets a 429.
const MOST_WAITING: usize = 1000;

struct State {
    scopes: Scopes,
    lines: BTreeMap<Owner, Line>,
    all_waiting: usize,
    entered: u64,
}

/// One tenant's calls that wait, or those with none.
#[derive(Default)]
struct Line {
    calls: usize,
    /// The numbers of the throttled call that goes before the others, and of the one that lets another go first.
    first: Option<u64>,
    second: Option<u64>,
}

impl Line {
    fn holds_back(&self, call: u64) -> bool {
        match self.first {
            Some(first) => first != call,
            None => self.second == Some(call) && self.calls > 1,
        }
    }
}

pub struct Door {
    state: Mutex<State>,
    /// Some call that could go may have to wait, or the other way round.
    changed: Notify,
    clock: Clock,
}

impl Door {
    pub fn new(clock: Clock) -> Door {
        // A call has no attempts to spend, so an outage is never given up on.
        let state = State {
            scopes: Scopes::new(Duration::MAX),
            lines: BTreeMap::new(),
            all_waiting: 0,
            entered: 0,
        };
        Door {
            state: Mutex::new(state),
            changed: Notify::new(),
            clock,
        }
    }

    pub fn waiting(&self) -> usize {
        self.state.lock().all_waiting
    }

    pub fn blocker(&self) -> Option<Blocker> {
        self.state.lock().scopes.api().trouble().map(Blocker::from)
    }

    pub fn next_send(&self, owner: &Owner) -> Time {
        self.state.lock().scopes.next_send(owner, self.clock.now())
    }

    /// What the API said, if it has throttled `owner` and nothing has passed since.
    pub fn throttle(&self, owner: &Owner) -> Option<Cause> {
        let state = self.state.lock();
        let scope = state.scopes.of(owner);
        scope.throttled_since().map(|_| scope.said.clone())
    }

    /// `None` if there is no room for the call. `throttle` is what followed its last request.
    pub fn enter<'a>(&'a self, owner: &'a Owner, throttle: Option<Throttle>) -> Option<Place<'a>> {
        let state = &mut *self.state.lock();
        let line = state.lines.get(owner).filter(|_| owner.is_some());
        let held = line.map_or(0, |line| line.calls);
        if !share::allows(held, 1, MOST_WAITING - state.all_waiting) {
            return None;
        }
        state.all_waiting += 1;
        state.entered += 1;
        let number = state.entered;
        let line = state.lines.entry(owner.clone()).or_default();
        line.calls += 1;
        match throttle {
            Some(Throttle::GoesFirst) => line.first = Some(number),
            Some(Throttle::GoesAhead) => _ = line.first.get_or_insert(number),
            Some(Throttle::GoesSecond) => _ = line.second.get_or_insert(number),
            Some(Throttle::Own) | None => {}
        }
        if line.first == Some(number) || line.second.is_some() {
            self.changed.notify_waiters();
        }
        Some(Place {
            door: self,
            owner,
            number,
        })
    }

    /// Callers come in no order of ours, so any call can be a control.
    pub fn sent<'a>(&'a self, owner: &Owner, history: &History, meter: &'a Meter) -> Sent<'a> {
        let ticket = self.tell(owner, meter, |scopes, now| {
            scopes.sent(owner, history, true, now)
        });
        Sent {
            door: self,
            meter,
            ticket,
            is_answered: false,
        }
    }

    fn tell<T>(
        &self,
        owner: &Owner,
        meter: &Meter,
        tell: impl FnOnce(&mut Scopes, Time) -> T,
    ) -> T {
        let scopes = &mut self.state.lock().scopes;
        let now = self.clock.now();
        let before = scopes.next_send(owner, now);
        let outcome = tell(scopes, now);
        meter.announce(scopes.take_changes());
        if scopes.next_send(owner, now) != before {
            self.changed.notify_waiters();
        }
        outcome
    }
}

/// A call's place among those that wait.
pub struct Place<'a> {
    door: &'a Door,
    owner: &'a Owner,
    number: u64,
}

impl Place<'_> {
    /// Runs `clear` whenever the call may be sent, until that ends. It is dropped when the call may not.
    pub async fn when_open<F: Future>(&self, clear: impl Fn() -> F) -> F::Output {
        loop {
            self.until(true).await;
            tokio::select! {
                biased;
                () = self.until(false) => {}
                cleared = clear() => return cleared,
            }
        }
    }

    async fn until(&self, is_open: bool) {
        let Door {
            state,
            changed,
            clock,
        } = self.door;
        loop {
            let changed = changed.notified();
            let gives_way = state.lock().lines[self.owner].holds_back(self.number);
            let opens_at = if gives_way {
                Time::NEVER
            } else {
                self.door.next_send(self.owner)
            };
            if (opens_at <= clock.now()) == is_open {
                return;
            }
            tokio::select! {
                biased;
                () = changed => {}
                () = clock.sleep_until(opens_at), if is_open => {}
            }
        }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let state = &mut *self.door.state.lock();
        state.all_waiting -= 1;
        let line = state.lines.get_mut(self.owner).expect("this call is in it");
        line.calls -= 1;
        let was_first = line.first.take_if(|first| *first == self.number).is_some();
        if line.second.take().is_some() || was_first {
            self.door.changed.notify_waiters();
        }
        if line.calls == 0 {
            state.lines.remove(self.owner);
        }
    }
}

/// A call that the breakers are counting on. Dropped unanswered, it says nothing.
pub struct Sent<'a> {
    door: &'a Door,
    meter: &'a Meter,
    ticket: Ticket,
    is_answered: bool,
}

impl Sent<'_> {
    pub fn passed(mut self, history: &History) {
        self.tell(|scopes, ticket, now| scopes.passed(ticket, history, now));
    }

    pub fn failed(mut self, failure: &Failure) {
        self.tell(|scopes, ticket, now| {
            scopes.failed(ticket, failure, &History::default(), &failure.cause, now)
        });
    }

    pub fn throttled(
        mut self,
        history: &mut History,
        advice: Option<Duration>,
        said: &Cause,
    ) -> Throttle {
        let throttle =
            self.tell(|scopes, ticket, now| scopes.throttled(ticket, history, advice, said, now));
        self.is_answered = throttle != Throttle::Own;
        throttle
    }

    fn tell<T>(&mut self, tell: impl FnOnce(&mut Scopes, &Ticket, Time) -> T) -> T {
        self.is_answered = true;
        self.door
            .tell(&self.ticket.owner, self.meter, |scopes, now| {
                tell(scopes, &self.ticket, now)
            })
    }
}

impl Drop for Sent<'_> {
    fn drop(&mut self) {
        if !self.is_answered {
            self.tell(|scopes, ticket, now| scopes.said_nothing(ticket, now));
        }
    }
}
