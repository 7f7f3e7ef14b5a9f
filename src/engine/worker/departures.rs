//! Jobs that leave the lanes: to be recorded, or to go back to the queue.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::held::{Departure, Ended, Held};
use super::lane::Lane;
use super::leases::LONGEST_LEASE;
use crate::engine::handler::Attempt;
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

    pub fn goes_back(&self, job: &Held, occasion: Occasion, now: Time) -> bool {
        let Attempt { message, stamp, .. } = &*job.attempt;
        // A message may have no room for our stamp. Going back, it would lose its attempts or be submitted again.
        let has_progress = || {
            stamp.next != message.stamp.next
                || stamp.history.attempts > message.stamp.history.attempts
        };
        let can_store = || !has_progress() || self.can_stamp(job);
        let facts = keeping::Job {
            bytes: message.body.len().max(job.company.filling.bytes),
            received_at: job.received_at,
            ready_at: job.ready_at,
            paged_at: job.paged_at,
        };
        keeping::goes_back(facts, occasion, self.longest_hold, can_store, now)
    }

    pub fn can_stamp(&self, job: &Held) -> bool {
        job.members().all(|job| {
            self.queue
                .can_store(&job.attempt.message, &job.attempt.stamp)
        })
    }

    /// It can be received again from `due`.
    pub fn give_back(&mut self, lane: &mut Lane, job: Held, due: Time) {
        for job in job.disband() {
            lane.away += usize::from(job.has_been_put_off());
            self.waiting.push_back(Departure::Returned { job, due });
        }
    }

    /// Each can be received again as soon as it was ready.
    pub fn give_all_back(&mut self, lane: &mut Lane, jobs: Vec<Held>) {
        for job in jobs {
            let due = job.ready_at;
            self.give_back(lane, job, due);
        }
    }

    pub fn end_unsent(&mut self, job: Held, error: String) {
        let ended = |job| Departure::Ended(Ended::unsent(job, error.clone()));
        self.waiting.extend(job.disband().map(ended));
    }
}
