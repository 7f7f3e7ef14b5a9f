//! `--bulk`: a request waits a moment for more jobs before it takes its turn.

use std::time::Duration;

use super::Scheduler;
use crate::engine::worker::request::Request;
use crate::model::tenant::Owner;
use crate::model::time::{Time, secs};

const WAITS_FOR_JOBS: Duration = secs(1);
/// Jobs in unfilled requests count for this much less in the prefetch, so that about as many routes fill at once.
const ROUTES: usize = 8;

impl Scheduler {
    /// Takes a request of one job. A bulk request goes on taking jobs in until it is sent.
    pub(super) fn gather(&mut self, mut lone: Request) {
        lone.has_room &= self.capacity.jobs > 1;
        if !lone.has_room {
            return self.line_up(lone);
        }
        let queue = self.queues.touch(lone.owner());
        if !queue.gathering.absorb(&lone, self.capacity)
            && !queue.received.absorb(&lone, self.capacity)
        {
            queue.gathering.push_back(lone);
        }
    }

    /// Lines up the requests that are full, or have waited long enough. Returns when the next will have.
    pub(super) fn end_gathering(&mut self, owner: &Owner, now: Time) -> Time {
        let due = |request: &Request| request.ready_at + WAITS_FOR_JOBS;
        let gathering = &mut self.queues.touch(owner).gathering;
        let gathered = gathering.take_past(0, |request| !request.has_room || due(request) <= now);
        let next = gathering.iter().map(due).min();
        for request in gathered {
            self.line_up(request.ready_from(now));
        }
        next.unwrap_or(Time::NEVER)
    }

    /// What `requests` of those held are worth in jobs, when it is decided how many more to receive.
    pub(super) fn worth(&self, requests: usize) -> usize {
        let total = self.queues.total;
        let full = requests.saturating_sub(total.fresh.unfilled);
        full * self.capacity.jobs + total.unsent().in_unfilled / ROUTES
    }
}
