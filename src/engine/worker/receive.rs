//! Stage 1: takes messages from the queue, and finds out when it is empty.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::calls::Calls;
use super::leases::Leases;
use super::retry_state::RetryState;
use super::settings::{Parts, Settings};
use crate::engine::handler::{Bytes, Handler, Held};
use crate::engine::limiter::{COSTLESS, TENANTLESS};
use crate::engine::queue::{Counts, Prefetch, Priority, Queue};
use crate::model::error::is_transient;
use crate::model::message::Message;
use crate::model::time::{Due, Time, secs};
use crate::policy::failures::judge::Pending;
use crate::policy::sizing::receives::{Receive, Receives};

/// How often a worker asks what else the queue holds, while its failures await evidence.
const SURVEYS_APART: Duration = secs(2);

/// The loop turns at least once a second, unless its process is frozen.
const STANDSTILL: Duration = secs(2);

pub enum Delivery {
    Received(Priority, Receive, Result<Vec<Message>>),
    Counted(Result<Counts>),
    /// With the number of jobs that this worker held.
    Surveyed(Result<Counts>, usize),
}

pub struct Receiver {
    queue: Arc<dyn Queue>,
    handler: Arc<dyn Handler>,
    until_empty: bool,
    expects_costs: bool,
    expects_tenants: bool,
    receives: Receives,
    urgent_receives: Receives,
    /// Whether the queue has ever answered a receive.
    pub has_reached_queue: bool,
    /// When the loop last turned, and the last stretch in which it did not.
    turned_at: Time,
    standstill: Range<Time>,
    surveyed_at: Time,
    /// What the rest of the queue promised then, once it has answered.
    survey: Option<Pending>,
    /// Whether the last receive from the usual queue brought fewer than were asked for, or had to wait for them.
    pub has_caught_up: bool,
    pub calls: Calls<Delivery>,
    retry_state: RetryState,
    admitted: u64,
    bytes: Bytes,
    /// What the queue held when it had nothing more to work on.
    left: Option<u64>,
}

impl Receiver {
    pub fn new(settings: &Settings, parts: &Parts) -> Receiver {
        let traits = parts.queue.traits();
        Receiver {
            queue: parts.queue.clone(),
            handler: parts.handler.clone(),
            until_empty: settings.until_empty,
            expects_costs: settings.expects_costs,
            expects_tenants: settings.expects_tenants,
            receives: Receives::new(traits.batch, traits.receive_wait),
            urgent_receives: Receives::new(traits.batch, traits.receive_wait),
            has_reached_queue: false,
            turned_at: parts.meter.clock.now(),
            standstill: Time(0)..Time(0),
            surveyed_at: Time(0),
            survey: None,
            has_caught_up: false,
            calls: Calls::new(),
            retry_state: RetryState::default(),
            admitted: 0,
            bytes: Bytes::default(),
            left: None,
        }
    }

    pub fn is_receiving(&self) -> bool {
        self.receives.open() + self.urgent_receives.open() > 0
    }

    pub fn longest_wait(&self) -> Duration {
        self.queue.traits().receive_wait
    }

    pub fn is_failing(&self) -> bool {
        self.retry_state.is_on()
    }

    /// Only with `until_empty`: once nothing is left to work on, how many jobs are left all the same.
    pub fn take_left(&mut self) -> Option<u64> {
        self.left.take()
    }

    /// What the jobs outside this worker's hand may still show. It holds `held`.
    pub fn pending(&mut self, held: usize, now: Time) -> Pending {
        if self.queue.traits().lease.is_none() {
            return Pending::Nothing;
        }
        if now - self.surveyed_at >= SURVEYS_APART {
            // The last answer stands until the next, unless it was for earlier failures.
            self.survey
                .take_if(|_| now - self.surveyed_at >= 2 * SURVEYS_APART);
            self.surveyed_at = now;
            let queue = self.queue.clone();
            self.calls
                .make(async move { Delivery::Surveyed(queue.counts().await, held) });
        }
        self.survey.unwrap_or(Pending::Replies)
    }

    /// We gave a job back, and it can be received again from `due`.
    pub fn expect_back(&mut self, due: Time) {
        self.receives.gave_back(due);
    }

    /// Asks for the jobs that each hand lacks. Returns when to be called again.
    pub fn call(&mut self, prefetches: [Prefetch; 2], now: Time) -> Time {
        self.turn(now);
        if now < self.retry_state.not_before() {
            return self.retry_state.not_before();
        }
        let has_urgent = self.queue.traits().has_urgent;
        let prefetches = prefetches
            .into_iter()
            .filter(|prefetch| has_urgent || prefetch.priority == Priority::Usual);
        prefetches
            .map(|prefetch| self.fill(prefetch, now))
            .fold(Time::NEVER, Time::min)
    }

    fn fill(
        &mut self,
        Prefetch {
            priority,
            want,
            have,
            is_drawn,
        }: Prefetch,
        now: Time,
    ) -> Time {
        loop {
            let bytes = self.bytes.total();
            let receive = match self.receives(priority).plan(want, have, bytes, now) {
                Due::Now(receive) => receive,
                Due::At(time) => return time,
            };
            let queue = self.queue.clone();
            self.calls.make(async move {
                let received = match priority {
                    Priority::Usual if is_drawn => queue.draw(receive.most).await,
                    Priority::Usual => queue.receive(receive.most).await,
                    Priority::Urgent => queue.receive_urgent(receive.most).await,
                };
                Delivery::Received(priority, receive, received)
            });
        }
    }

    fn receives(&mut self, priority: Priority) -> &mut Receives {
        match priority {
            Priority::Usual => &mut self.receives,
            Priority::Urgent => &mut self.urgent_receives,
        }
    }

    /// Returns the jobs that are new to us. `unworkable` is set if the worker is open and has nothing to do,
    /// to the number of jobs that it knows cannot be done.
    pub fn take(
        &mut self,
        answer: Delivery,
        leases: &mut Leases,
        unworkable: Option<u64>,
        now: Time,
    ) -> Result<Vec<Held>> {
        match answer {
            Delivery::Received(priority, receive, Ok(messages)) => {
                let largest = messages.iter().map(|message| message.body.len()).max();
                self.receives(priority).closed(receive, largest);
                self.has_reached_queue = true;
                if priority == Priority::Usual {
                    self.has_caught_up =
                        messages.len() < receive.most || now - receive.began >= secs(1);
                }
                self.retry_state.passed();
                if let Some(unworkable) =
                    unworkable.filter(|_| self.until_empty && messages.is_empty())
                {
                    if unworkable > 0 {
                        self.receives.forget_returns();
                    }
                    self.count(receive, now);
                }
                let leased_at = self.earliest_lease(receive, now);
                let new = messages
                    .into_iter()
                    .filter(|message| leases.begin(message, leased_at));
                return Ok(new.map(|message| self.admit(message, now)).collect());
            }
            Delivery::Received(priority, receive, Err(error)) => {
                self.receives(priority).closed(receive, None);
                self.failed(error, now)?;
            }
            Delivery::Surveyed(counts, held) => {
                self.survey = counts.ok().map(|counts| {
                    Pending::of_queue(counts.visible, counts.leased.saturating_sub(held as u64))
                });
            }
            Delivery::Counted(counts) => {
                self.receives.end_count(now);
                match counts {
                    Ok(counts) => {
                        self.left =
                            Some(counts.total()).filter(|left| *left <= unworkable.unwrap_or(0))
                    }
                    Err(error) => self.failed(error, now)?,
                }
            }
        }
        Ok(Vec::new())
    }

    fn turn(&mut self, now: Time) {
        let before = std::mem::replace(&mut self.turned_at, now);
        if now - before >= STANDSTILL {
            self.standstill = before..now;
        }
    }

    /// If this process has just stood still, the leases may have begun long before we heard of them.
    fn earliest_lease(&mut self, receive: Receive, now: Time) -> Time {
        self.turn(now);
        let Range { start, end } = self.standstill;
        if now - end < STANDSTILL {
            receive.began.max(start)
        } else {
            now
        }
    }

    fn admit(&mut self, message: Message, now: Time) -> Held {
        self.admitted += 1;
        let summary = self.handler.inspect(&message);
        if std::mem::take(&mut self.expects_costs) && summary.cost.or(message.stamp.cost).is_none()
        {
            tracing::warn!("the first job has no cost, {COSTLESS}");
        }
        if std::mem::take(&mut self.expects_tenants) && summary.tenant.is_none() {
            tracing::warn!("the first job has no tenant, {TENANTLESS}");
        }
        Held::new(self.admitted, message, summary, &self.bytes, now)
    }

    fn count(&mut self, empty: Receive, now: Time) {
        if self.receives.begin_count(empty, now) {
            let queue = self.queue.clone();
            self.calls
                .make(async move { Delivery::Counted(queue.counts().await) });
        }
    }

    fn failed(&mut self, error: anyhow::Error, now: Time) -> Result<()> {
        // A service outlives any outage, but someone is waiting for a batch to end.
        if !is_transient(&error) || (self.until_empty && self.retry_state.is_lasting(now)) {
            return Err(error);
        }
        self.retry_state.failed(&error, now);
        Ok(())
    }
}
