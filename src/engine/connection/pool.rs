//! Keeps enough links open for the requests that are about to start.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::Notice;
use super::link::{Body, Dialed, Dialer, Link, Lost};
use crate::model::cause::Cause;
use crate::model::time::{ms, secs};

/// A router may silently drop a link that is idle for longer.
const LONGEST_IDLE: Duration = secs(90);
/// A link that nobody needed is closed sooner, since a server with one thread would be stuck on it.
const LONGEST_UNNEEDED: Duration = secs(3);
/// After this a link counts as kept alive, though it has carried nothing.
const NEW_FOR: Duration = secs(1);
/// After this a failure to connect is too old to hold against a job.
const FAILURE_LASTS: Duration = secs(10);

/// The requests that could start soon.
#[derive(Clone, Copy, Default)]
pub struct Starts {
    pub jobs: usize,
    pub per_second: f64,
}

/// How long a link may have been idle, for a request that cannot be sent again if the link is closed under it.
#[derive(Clone, Copy)]
pub struct Idleness {
    pub when_taken: Duration,
    pub when_used: Duration,
}

struct Entry {
    link: Arc<dyn Link>,
    is_multiplexed: bool,
    busy: usize,
    opened_at: Instant,
    used_at: Option<Instant>,
    /// When it opened, or a request on it last ended.
    active_at: Instant,
}

impl Entry {
    fn room(&self) -> usize {
        self.link.capacity().saturating_sub(self.busy)
    }

    fn idle_for(&self) -> Duration {
        if self.busy == 0 {
            self.active_at.elapsed()
        } else {
            Duration::ZERO
        }
    }
}

#[derive(Clone)]
struct FailedDial {
    cause: Cause,
    at: Instant,
}

impl FailedDial {
    fn is_recent(&self) -> bool {
        self.at.elapsed() < FAILURE_LASTS
    }
}

#[derive(Default)]
struct State {
    /// Numbered as they opened. The oldest with room is used first, so spare ones stay spare.
    links: BTreeMap<u64, Entry>,
    with_room: BTreeSet<u64>,
    opened: u64,
    dialing: usize,
    /// Each stands in for a link, so that the circuit breaker learns of the outage.
    failures: VecDeque<FailedDial>,
    starts: Starts,
    /// The callers that wait for room.
    askers: usize,
    /// What the last dial took, and the capacity that it brought.
    handshake: Option<Duration>,
    capacity: usize,
    /// The server retires its HTTP/2 links, so the next is kept ready.
    keeps_spare: bool,
    swept_at: Option<Instant>,
    /// What the last request asked for.
    idleness: Option<Idleness>,
}

impl State {
    /// Room for the requests that will start while more links are dialed.
    fn wanted(&self) -> usize {
        let Starts { jobs, per_second } = self.starts;
        // The first link goes alone, to show how far away the API is and which HTTP it speaks.
        let during_handshakes = self
            .handshake
            .map_or(0.0, |handshake| 2.0 * handshake.as_secs_f64() * per_second);
        let spare = if self.keeps_spare && jobs > 0 {
            self.capacity
        } else {
            0
        };
        let askers = if self.handshake.is_some() {
            self.askers
        } else {
            0
        };
        jobs.min((during_handshakes as usize).saturating_add(1))
            .max(askers)
            + spare
    }

    fn dials_needed(&self) -> usize {
        let capacity = self.capacity.max(1);
        let wanted = self.wanted();
        let open: usize = self
            .with_room
            .iter()
            .take(wanted)
            .map(|id| self.links[id].room())
            .sum();
        wanted
            .saturating_sub(open + (self.failures.len() + self.dialing) * capacity)
            .div_ceil(capacity)
    }

    fn remove(&mut self, id: u64) -> Option<Entry> {
        self.with_room.remove(&id);
        self.links.remove(&id)
    }

    /// For a link that the server has closed.
    fn retire(&mut self, id: u64) -> Option<Entry> {
        let entry = self.remove(id)?;
        let was_busy = entry.used_at.is_some_and(|at| at.elapsed() < NEW_FOR);
        self.keeps_spare |= entry.is_multiplexed && was_busy;
        Some(entry)
    }

    fn sweep(&mut self, now: Instant) {
        self.failures.retain(FailedDial::is_recent);
        let wanted = self.wanted();
        let mut room = 0;
        for id in self.with_room.clone() {
            let entry = &self.links[&id];
            let is_unneeded = entry.used_at.is_none() && room >= wanted;
            let longest = if is_unneeded {
                LONGEST_UNNEEDED
            } else {
                LONGEST_IDLE
            };
            if entry.busy == 0 && now - entry.used_at.unwrap_or(entry.opened_at) >= longest {
                self.remove(id);
            } else {
                room += entry.room();
            }
        }
    }

    fn is_fresh(&self, entry: &Entry) -> bool {
        self.idleness
            .is_none_or(|most| entry.idle_for() < most.when_taken)
    }

    fn take(&mut self, new_since: Option<Instant>) -> Option<Result<Way, Cause>> {
        while let Some(id) = self
            .with_room
            .first()
            .copied()
            .filter(|id| !self.is_fresh(&self.links[id]))
        {
            self.remove(id);
        }
        let is_new = |entry: &Entry| entry.used_at.is_none() || Some(entry.opened_at) >= new_since;
        let is_fit = |id: &u64| {
            let entry = &self.links[id];
            is_new(entry) && self.is_fresh(entry) && entry.room() > 0
        };
        let Some(id) = self.with_room.iter().copied().find(is_fit) else {
            self.failures.retain(FailedDial::is_recent);
            return self.failures.pop_front().map(|failure| Err(failure.cause));
        };
        let entry = self.links.get_mut(&id)?;
        let fresh_until = self
            .idleness
            .map(|most| Instant::now() + most.when_used.saturating_sub(entry.idle_for()));
        entry.busy += 1;
        if entry.room() == 0 {
            self.with_room.remove(&id);
        }
        Some(Ok(Way {
            id,
            link: entry.link.clone(),
            fresh_until,
        }))
    }
}

pub struct Pool {
    dialer: Box<dyn Dialer>,
    state: Mutex<State>,
    changed: Notify,
}

impl Pool {
    pub fn new(dialer: impl Dialer + 'static) -> Arc<Pool> {
        Arc::new(Pool {
            dialer: Box::new(dialer),
            state: Mutex::default(),
            changed: Notify::new(),
        })
    }

    /// Dials for `starts`. Call it at least once a second, so that idle links are closed.
    pub fn expect(self: &Arc<Self>, starts: Starts) {
        let mut state = self.state.lock();
        state.starts = starts;
        let now = Instant::now();
        if state.swept_at.is_none_or(|at| now - at >= secs(1)) {
            state.swept_at = Some(now);
            state.sweep(now);
        }
        self.top_up(&mut state, 0);
    }

    /// Whether the first dial has yet to end.
    pub fn is_cold(&self) -> bool {
        self.state.lock().handshake.is_none()
    }

    /// Whether [`Pool::connection`] would end at once.
    pub fn is_ready(&self) -> bool {
        let state = self.state.lock();
        let is_fit = |entry: &Entry| entry.room() > 0 && state.is_fresh(entry);
        state.with_room.iter().any(|id| is_fit(&state.links[id]))
            || state.failures.iter().any(FailedDial::is_recent)
    }

    /// Waits until it is ready, for a caller that cannot say how many requests will follow. Their number so far is the guess.
    pub async fn prepare(self: &Arc<Self>) {
        loop {
            let changed = self.changed.notified();
            if self.is_ready() {
                return;
            }
            {
                let mut state = self.state.lock();
                let more = if state.capacity == 1 {
                    state.links.len() / 2
                } else {
                    0
                };
                let least = if state.dialing == 0 { 1 + more } else { 0 };
                self.top_up(&mut state, least);
            }
            changed.await;
        }
    }

    /// Waits for room on a link, or for why there is none. With `new_since`, the link has carried nothing from before that time.
    pub async fn connection(
        self: &Arc<Self>,
        new_since: Option<Instant>,
        idleness: Option<Idleness>,
    ) -> Result<Connection, Cause> {
        self.state.lock().idleness = idleness;
        self.state.lock().askers += 1;
        let _asker = Asker(self);
        loop {
            let changed = self.changed.notified();
            {
                let mut state = self.state.lock();
                if let Some(way) = state.take(new_since) {
                    return way.map(|way| Connection::on(self, way));
                }
                let least = usize::from(state.dialing == 0);
                self.top_up(&mut state, least);
            }
            changed.await;
        }
    }

    fn top_up(self: &Arc<Self>, state: &mut State, least: usize) {
        for _ in 0..state.dials_needed().max(least) {
            state.dialing += 1;
            tokio::spawn(self.clone().dial_and_drive());
        }
    }

    async fn dial_and_drive(self: Arc<Self>) {
        let began = Instant::now();
        let dialed = self.dialer.dial().await;
        let handshake = began.elapsed();
        self.change(|state| {
            state.dialing -= 1;
            state.handshake = Some(handshake);
        });
        let Dialed {
            link,
            is_multiplexed,
            driver,
        } = match dialed {
            Ok(dialed) => dialed,
            Err(cause) => return self.fail(cause),
        };
        let id = self.change(|state| {
            state.opened += 1;
            state.capacity = link.capacity();
            state.failures.clear();
            state.links.insert(
                state.opened,
                Entry {
                    link,
                    is_multiplexed,
                    busy: 0,
                    opened_at: Instant::now(),
                    used_at: None,
                    active_at: Instant::now(),
                },
            );
            state.with_room.insert(state.opened);
            self.top_up(state, 0);
            state.opened
        });
        // A pool that nobody holds any more closes its links.
        let pool = Arc::downgrade(&self);
        drop(self);
        let cause = driver.await;
        let Some(pool) = pool.upgrade() else { return };
        // A server that hangs up on every caller would otherwise be dialed for ever, and no job would fail.
        let hung_up = |entry: Entry| {
            entry.used_at.is_none() && entry.opened_at.elapsed() < 2 * handshake + ms(100)
        };
        if pool.change(|state| state.retire(id)).is_some_and(hung_up) {
            pool.fail(cause);
        }
    }

    fn fail(&self, cause: Cause) {
        self.change(|state| {
            state.failures.push_back(FailedDial {
                cause,
                at: Instant::now(),
            })
        });
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let outcome = change(&mut self.state.lock());
        self.changed.notify_waiters();
        outcome
    }
}

struct Asker<'a>(&'a Pool);

impl Drop for Asker<'_> {
    fn drop(&mut self) {
        self.0.state.lock().askers -= 1;
    }
}

struct Way {
    id: u64,
    link: Arc<dyn Link>,
    fresh_until: Option<Instant>,
}

/// Room for one request, handed back when dropped. The default is for a handler that needs none.
#[derive(Default)]
pub struct Connection {
    taken: Option<(Arc<Pool>, Way)>,
    /// An exchange has begun and not ended, so an HTTP/1 link is of no more use.
    is_spoiled: bool,
    was_used: bool,
    written: Notice,
    /// After this its permit is stale.
    use_by: Option<Instant>,
}

impl Connection {
    fn on(pool: &Arc<Pool>, way: Way) -> Connection {
        let mut connection = Connection::default();
        connection.taken = Some((pool.clone(), way));
        connection
    }

    pub fn is_from(&self, pool: &Arc<Pool>) -> bool {
        self.taken
            .as_ref()
            .is_some_and(|(own, _)| Arc::ptr_eq(own, pool))
    }

    /// Its request has a permit, which waits for `written`.
    pub fn permitted(mut self, written: Notice, use_by: Option<Instant>) -> Connection {
        self.written = written;
        self.use_by = use_by;
        self
    }

    /// A handler that needs no connection makes its request out of our sight, so that counts as it starts.
    pub fn starting(self) -> Connection {
        if self.taken.is_none() {
            self.written.give();
        }
        self
    }

    /// Ends if the connection stops being worth a permit.
    pub async fn lost(&self) {
        let Some((pool, way)) = &self.taken else {
            return std::future::pending().await;
        };
        let closed = async {
            loop {
                let changed = pool.changed.notified();
                if way.link.capacity() == 0 || !pool.state.lock().links.contains_key(&way.id) {
                    return;
                }
                changed.await;
            }
        };
        match way.fresh_until {
            Some(until) => _ = tokio::time::timeout_at(until, closed).await,
            None => closed.await,
        }
    }

    pub async fn send(&mut self, request: Request<Body>) -> Result<Response<Body>, Lost> {
        if self.use_by.is_some_and(|use_by| Instant::now() > use_by) {
            return Err(Lost::Unsent("its permit went stale".into()));
        }
        self.is_spoiled = true;
        self.was_used = true;
        let (pool, Way { id, link, .. }) = self
            .taken
            .as_ref()
            .expect("a handler that sends has a pool");
        let was_kept_alive = pool.state.lock().links.get_mut(id).is_some_and(|entry| {
            entry.used_at.replace(Instant::now()).is_some() || entry.opened_at.elapsed() >= NEW_FOR
        });
        link.send(request, self.written.clone())
            .await
            .map_err(|lost| match lost {
                Lost::Closed(cause) if was_kept_alive => Lost::Stale(cause),
                other => other,
            })
    }

    /// The reply has been read to its end.
    pub async fn finish(mut self) {
        if let Some((_, Way { link, .. })) = &self.taken {
            self.is_spoiled = !link.recover().await;
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // A request that was never written counts all the same, or the pace would wait for it for ever.
        self.written.waive();
        let Some((pool, Way { id, link, .. })) = self.taken.take() else {
            return;
        };
        pool.change(|state| {
            let Some(entry) = state.links.get_mut(&id) else {
                return;
            };
            entry.busy -= 1;
            if self.was_used {
                entry.active_at = Instant::now();
            }
            let has_carried = entry.used_at.is_some();
            if has_carried && (link.capacity() == 0 || (self.is_spoiled && !entry.is_multiplexed)) {
                state.retire(id);
            } else {
                state.with_room.insert(id);
            }
        });
    }
}
