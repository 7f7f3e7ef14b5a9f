//! Jobs that leave the tenant queues: to be recorded, or to go back to the queue.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::leases::LONGEST_LEASE;
use super::onward::{Departure, Ended};
use super::request::Request;
use super::tenant_queue::TenantQueue;
use crate::engine::handler::Held;
use crate::engine::queue::Queue;
use crate::model::time::Time;
use crate::policy::sizing::keeping::{self, Occasion};

pub struct Departures {
    queue: Arc<dyn Queue>,
    longest_hold: Option<Duration>,
    /// For the last two stages to collect.
    pub waiting: VecDeque<Departure>,
}

impl Departures {
    /// An attempt may take `timeout`.
    pub fn new(queue: Arc<dyn Queue>, timeout: Duration) -> Departures {
        let longest_hold = queue
            .traits()
            .lease
            .map(|lease| LONGEST_LEASE.saturating_sub(timeout + lease));
        Departures {
            queue,
            longest_hold,
            waiting: VecDeque::new(),
        }
    }

    /// Whether other workers may take from the queue too.
    pub fn is_shared(&self) -> bool {
        self.longest_hold.is_some()
    }

    pub fn goes_back(&self, request: &Request, occasion: Occasion, now: Time) -> bool {
        // A message may have no room for our stamp. Going back, it would lose its attempts or be submitted again.
        let has_progress = |Held { message, stamp, .. }: &Held| {
            stamp.next != message.stamp.next
                || stamp.history.attempts > message.stamp.history.attempts
        };
        let can_store = || {
            request
                .jobs()
                .iter()
                .all(|job| !has_progress(job) || self.can_stamp(job))
        };
        let facts = keeping::Job {
            bytes: request.bytes(),
            received_at: request.first().received_at,
            ready_at: request.ready_at,
            paged_at: request.paged_at,
        };
        keeping::goes_back(facts, occasion, self.longest_hold, can_store, now)
    }

    pub fn can_stamp(&self, job: &Held) -> bool {
        self.queue.can_store(&job.message, &job.stamp)
    }

    /// Its jobs can be received again from `due`.
    pub fn give_back(&mut self, queue: &mut TenantQueue, request: Request, due: Time) {
        for job in request.into_jobs() {
            queue.away += usize::from(job.has_been_deferred());
            self.waiting.push_back(Departure::Returned { job, due });
        }
    }

    /// Each can be received again as soon as it was ready.
    pub fn give_all_back(&mut self, queue: &mut TenantQueue, requests: Vec<Request>) {
        for request in requests {
            let due = request.ready_at;
            self.give_back(queue, request, due);
        }
    }

    pub fn end_unsent(&mut self, request: Request, error: &str) {
        let ended = |job| Departure::Ended(Ended::unsent(job, error.into()));
        self.waiting
            .extend(request.into_jobs().into_iter().map(ended));
    }
}
