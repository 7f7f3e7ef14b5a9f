//! Which job is sent out of turn, as a control or a probe.

use std::cmp::Reverse;

/// How many jobs are kept in hand to draw from.
pub const WINDOW: usize = 300;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Draw {
    AtRandom,
    /// The job farthest from those that are failing, which finds a few good rows behind many bad ones.
    Last,
    /// For an API that refuses each job once.
    Retry,
}

impl Draw {
    /// For the control or probe that follows `earlier` others.
    pub fn after(earlier: usize) -> Draw {
        match earlier % 6 {
            0 => Draw::Last,
            5 => Draw::Retry,
            _ => Draw::AtRandom,
        }
    }

    /// The job that ranks highest is drawn. `luck` is a random number.
    pub fn rank(self, job: Candidate, luck: u64) -> impl Ord {
        let is_wanted = job.is_untried != (self == Draw::Retry);
        let (row, order) = match self {
            Draw::AtRandom => (0, Reverse(luck)),
            Draw::Last => (job.row, Reverse(u64::MAX - job.number)),
            Draw::Retry => (0, Reverse(job.number)),
        };
        (
            !job.has_failing_tenant,
            is_wanted,
            job.is_urgent,
            row,
            order,
        )
    }
}

/// A job that is ready.
#[derive(Clone, Copy)]
pub struct Candidate {
    pub has_failing_tenant: bool,
    pub is_untried: bool,
    pub is_urgent: bool,
    pub row: u64,
    /// Its place in the order of receiving.
    pub number: u64,
}
