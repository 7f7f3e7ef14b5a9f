//! What a caller sees of the limits: it waits for a token, sends, and says what the API answered.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use derive_more::{AddAssign, SubAssign};
use tokio::time::Instant;

use crate::engine::connection::Idleness;
use crate::engine::connection::{Connection, Pool};
use crate::engine::event::{About, Event};
use crate::engine::meter::{Blocker, Meter};
use crate::model::cause::Cause;
use crate::model::fault::{Failure, Fault};
use crate::model::key::Key;
use crate::model::text::excerpt;
use crate::model::time::Time;
use crate::policy::limits::adaptive_rate::Conditions;
use crate::policy::limits::advertised::{Answer, Sent};
use crate::policy::limits::allowance::Allowance;
use crate::policy::limits::control::Control;
use crate::policy::limits::demand::Demand;
use crate::policy::limits::pause::Pause;
use crate::policy::limits::rate::Limit;
use crate::policy::limits::settings::Settings;
use crate::policy::limits::timetable::{Places, Surplus};
use crate::policy::replies::readings::Reading;

/// What a reply says about the limit.
#[derive(Clone, Copy, Debug)]
pub enum Signal<'a> {
    /// It was let through.
    Admitted { has_passed: bool },
    Throttled {
        advice: Option<Duration>,
        cause: &'a Cause,
        job: About<'a>,
    },
}

impl Signal<'_> {
    pub(super) fn answer(self) -> Answer {
        match self {
            Signal::Admitted { has_passed: true } => Answer::Passed,
            Signal::Admitted { .. } => Answer::Failed,
            Signal::Throttled { advice, .. } => Answer::Throttled(advice),
        }
    }

    /// Tells `pause` of the reply to a request that was sent at `sent_at`. If that used up an allowance, it returns
    /// after `rest`. Returns whether there is a pause.
    pub(super) fn tell(
        self,
        pause: &mut Pause,
        sent_at: Time,
        rest: Option<Duration>,
        then: Conditions,
        paused_until: Time,
        meter: &Meter,
    ) -> bool {
        let now = meter.clock.now();
        match self {
            Signal::Admitted { .. } => {
                pause.admitted(sent_at, rest, now);
                rest.is_some()
            }
            Signal::Throttled { advice, cause, job } => {
                let length = pause.refused(sent_at, advice, cause, then, fastrand::f64(), now);
                let pause = (paused_until <= now).then_some(length);
                meter.emit(Event::Throttled { job, cause, pause });
                true
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Outlook {
    pub limit: Limit,
    pub ceiling: Option<f64>,
    /// The permits a second that this process should have jobs in hand for.
    pub own_per_second: f64,
    /// How fast they come while they do: a task of a fleet gets runs of them at the whole rate.
    pub whole_per_second: f64,
    /// When this process next gets one, if that is known.
    pub next_permit: Option<Time>,
    /// The ticks that this task holds, which are lost to the fleet if it has no job for them.
    pub reserved: usize,
    /// How many more requests may be open.
    pub room: usize,
    pub blocker: Option<Blocker>,
    pub quota_returns: Option<Time>,
    /// Whether the API advertises its limits.
    pub has_figures: bool,
}

/// A request that is ready to be sent.
#[derive(Clone, Default)]
pub struct PermitRequest {
    pub cost: u64,
    pub key: Key,
    /// Where its connection comes from, if it needs one, and since when that must be new.
    pub pool: Option<Arc<Pool>>,
    pub new_since: Option<Instant>,
    pub idleness: Option<Idleness>,
    /// Its host is its tenant's own, so no other caller may wait for its handshake.
    pub connects_first: bool,
    /// Whether it can take another permit, should this one go stale before it is written.
    pub can_ask_again: bool,
}

impl PermitRequest {
    pub(super) async fn connect(&self) -> Result<Connection, Failure> {
        let Some(pool) = &self.pool else {
            return Ok(Connection::default());
        };
        let unreachable = |cause: Cause| {
            let cause = cause.reworded(|why| excerpt(&format!("cannot connect: {why}"), 200));
            Failure::unsent(Fault::Unavailable, cause)
        };
        pool.connection(self.new_since, self.idleness)
            .await
            .map_err(unreachable)
    }
}

pub enum Clearance {
    Granted(Token, Connection),
    /// It cannot be sent, and has spent nothing of any limit.
    Barred(Failure),
}

/// What could go, were it not for the limits.
pub enum Expected {
    Requests(Demand),
    /// Those that need the quotas and no tick: jobs that make their own calls, and writes that are not yet claimed.
    Charges(Demand),
    Calls(Calls),
}

/// The calls at the gate that their tenants and routes let go: now, and within about a second.
#[derive(Clone, Copy, Default, AddAssign, SubAssign)]
pub struct Calls {
    pub now: usize,
    pub soon: usize,
}

#[async_trait]
pub trait Limiter: Send + Sync {
    fn settings(&self) -> &Settings;

    /// So that no more than this is reserved.
    fn expect(&self, expected: Expected);

    /// Waits for a connection and then a token, which must be used at once. Callers are served in the order
    /// they came. Dropping the future takes none.
    async fn acquire(self: Arc<Self>, wanted: PermitRequest) -> Result<Clearance>;

    /// Waits until a job that makes its own calls may start. It pays its cost, and takes no tick.
    async fn start(self: Arc<Self>, wanted: PermitRequest) -> Result<Clearance>;

    /// Whether tenants' or routes' sends must be booked in the table, which costs calls and keeps them from other tasks.
    fn books_sends(&self) -> bool;

    /// There are `requests` of this key that wait only for their limits. Returns the key's allowance.
    fn expect_of(&self, key: &Key, requests: usize, now: Time) -> Allowance;

    fn allowance(&self, key: &Key, now: Time) -> Allowance;

    /// For jobs that make their own calls.
    fn allowance_to_start(&self, key: &Key, now: Time) -> Allowance;

    /// For jobs that go back to the queue. If there are none yet, the key is among the changed once there are.
    fn places(&self, key: &Key, surplus: Surplus, now: Time) -> Option<Places>;

    /// The keys whose allowance has changed since this was last asked, and so that of the keys under them.
    fn take_changed(&self) -> BTreeSet<Key>;

    /// Ends once there is such a key.
    async fn changed(&self);

    fn outlook(&self, now: Time) -> Outlook;

    /// Names the limit that has just held a request back, if it is advertised, a route's or a tenant's quota.
    fn binding(&self, now: Time) -> Option<String>;

    /// The control document as this process knows it.
    fn control(&self) -> Control;
}

/// Where a token goes back to.
pub(super) trait Issuer: Send + Sync {
    fn hear(&self, token: &Token, signal: Signal, readings: &[Reading]);
    fn release(&self, token: &Token);
}

/// Pays for one request. It counts as an open request until it is dropped.
pub struct Token {
    pub(super) issuer: Arc<dyn Issuer>,
    pub(super) sent: Sent,
    /// False for a job that will make its own calls.
    pub(super) is_for_request: bool,
    pub cost: u64,
    pub(super) key: Key,
}

impl Token {
    pub fn answered(&self, signal: Signal, readings: &[Reading]) {
        self.issuer.hear(self, signal, readings);
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        if self.is_for_request {
            self.issuer.release(self);
        }
    }
}
