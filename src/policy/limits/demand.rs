//! How much a worker can start soon, which sizes both what it fetches and what it reserves.

use std::time::Duration;

/// What a worker has in hand.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Demand {
    /// Jobs that wait only for a slot and a permit.
    pub jobs: usize,
    /// The cost of the first of them, and of all.
    pub next_cost: u64,
    pub total_cost: u64,
    pub slots: Slots,
}

impl Demand {
    pub fn none(slots: Slots) -> Demand {
        Demand {
            slots,
            ..Demand::default()
        }
    }

    /// Callers that wait for permits need no slot, so each is taken to have its own.
    pub fn of_callers(callers: usize, next_cost: u64, open: usize) -> Demand {
        Demand {
            jobs: callers,
            next_cost,
            total_cost: next_cost.saturating_mul(callers as u64),
            slots: Slots {
                total: open + callers,
                busy: open,
                mean_duration: None,
            },
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Slots {
    pub total: usize,
    pub busy: usize,
    /// How long a request takes, once one has ended.
    pub mean_duration: Option<Duration>,
}

impl Slots {
    pub fn free(self) -> usize {
        self.total.saturating_sub(self.busy)
    }

    /// How many requests could start within `window`, counting slots about to free.
    pub fn starts_within(self, window: Duration) -> usize {
        let rounds = self.mean_duration.map_or(0.0, |mean| {
            window.div_duration_f64(mean.max(Duration::from_micros(100)))
        });
        // A busy slot frees at any moment of its first round, and one filled now only after a whole round.
        let freed = self.busy as f64 * rounds + self.free() as f64 * (rounds - 1.0).max(0.0);
        self.free().saturating_add(freed as usize)
    }

    /// How many jobs to keep in hand: about a second of starts at `per_second`, and no more than the
    /// slots could take. A job in hand burns its lease, and is kept from other tasks.
    pub fn jobs_to_keep_ready(self, per_second: f64) -> usize {
        const MOST_BEYOND_FREE_SLOTS: usize = 2000;
        let by_slots = self
            .starts_within(Duration::from_secs(1))
            .min(self.free() + MOST_BEYOND_FREE_SLOTS);
        by_slots.min((per_second.ceil() as usize).max(1))
    }
}

/// Whether a job that makes its own calls should start, while `callers` wait for permits that come at `per_second`.
/// With more than a second of them, its calls would only make those of running jobs wait too long.
pub fn may_start_beside(callers: usize, per_second: f64) -> bool {
    callers == 0 || (callers as f64) < per_second
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holds_the_smaller_of_a_seconds_starts_and_the_slots_about_to_free() {
        let slots = |total, busy| Slots {
            total,
            busy,
            mean_duration: Some(Duration::from_millis(2500)),
        };
        assert_eq!(slots(100, 0).jobs_to_keep_ready(2.0), 2);
        assert_eq!(slots(100, 0).jobs_to_keep_ready(0.0), 1);
        assert_eq!(slots(100, 100).jobs_to_keep_ready(f64::INFINITY), 40);
        assert_eq!(slots(1, 1).jobs_to_keep_ready(5.0), 0);
    }
}
