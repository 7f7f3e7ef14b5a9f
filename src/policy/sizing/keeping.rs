//! Whether a job that is not running stays in this worker's hand, or goes back to the queue.

use std::time::Duration;

use super::deferral::SHORT_WAIT;
use crate::model::time::{Time, secs};

/// A job goes through the queue with its position this long after a page, so that a crash repeats few.
const STORES_PAGES_AFTER: Duration = secs(5);
/// A job that others could be running is handed back after waiting this long here.
pub const SPARE_AFTER: Duration = secs(10);
pub const MOST_WAITING: usize = 1000;
/// A larger message waits in the queue, and leaves its room in memory to jobs that can start.
const LARGEST_WAITING: usize = 32 << 10;
/// A job that has gone round in hand for this long goes back, so that its progress is stored.
const KEPT_FOR: Duration = secs(1800);

/// Why the question comes up.
#[derive(Clone, Copy, Debug)]
pub enum Occasion {
    /// It is to be tried again at `due`, as are `going_round` others.
    Retry { due: Time, going_round: usize },
    /// It is ready, and waits for its turn. It `is_spare` if the worker has enough without it.
    Ready { is_spare: bool },
    /// It has a step that a crash must not lose, or its tenant or its worker cannot start it.
    Unwanted,
    /// The worker is stopping.
    Closing,
}

#[derive(Clone, Copy)]
pub struct Job {
    pub bytes: usize,
    pub received_at: Time,
    pub ready_at: Time,
    /// When it first had a page that the queue does not know of.
    pub paged_at: Option<Time>,
}

/// `longest_hold` is how long the queue lets a job stay in hand and still start. It is `None` for a file,
/// which has no other worker and stores each page as it comes. `can_store` says whether the queue would
/// keep how far the job has come.
pub fn goes_back(
    job: Job,
    occasion: Occasion,
    longest_hold: Option<Duration>,
    can_store: impl FnOnce() -> bool,
    now: Time,
) -> bool {
    let held_for = now - job.received_at;
    let is_better_there = match occasion {
        Occasion::Closing => return true,
        _ if longest_hold.is_some_and(|longest| held_for > longest) => return true,
        Occasion::Unwanted => true,
        Occasion::Retry { due, going_round } => {
            going_round >= MOST_WAITING
                || job.bytes > LARGEST_WAITING
                || due - now > SHORT_WAIT
                || held_for >= KEPT_FOR
        }
        Occasion::Ready { is_spare } => {
            let owes_position = job
                .paged_at
                .is_some_and(|at| now - at >= STORES_PAGES_AFTER);
            longest_hold.is_some()
                && (owes_position || (is_spare && now - job.ready_at >= SPARE_AFTER))
        }
    };
    is_better_there && can_store()
}
