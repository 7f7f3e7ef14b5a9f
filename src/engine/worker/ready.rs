//! Jobs that are ready, in the order they will start.

use std::collections::{VecDeque, vec_deque};

use super::held::Held;
use crate::model::time::Time;

#[derive(Default)]
pub struct ReadyJobs {
    jobs: VecDeque<Held>,
    cost: u128,
    urgent: usize,
}

impl ReadyJobs {
    pub fn len(&self) -> usize {
        self.jobs.len()
    }

    pub fn cost(&self) -> u64 {
        u64::try_from(self.cost).unwrap_or(u64::MAX)
    }

    pub fn iter(&self) -> vec_deque::Iter<'_, Held> {
        self.jobs.iter()
    }

    pub fn urgent(&self) -> usize {
        self.urgent
    }

    /// Puts `job` in a company of fewer than `most`, or gives it back. One that it does not fit in is closed.
    pub fn find_company(
        &mut self,
        job: Held,
        most: usize,
        can_pay: impl Fn(u64) -> bool,
    ) -> Option<Held> {
        let Some(host) = self
            .jobs
            .iter_mut()
            .rev()
            .find(|host| host.company.has_room && host.goes_with(&job))
        else {
            return Some(job);
        };
        if !host.has_room_for(&job, can_pay) {
            host.company.has_room = false;
            return Some(job);
        }
        self.cost += u128::from(job.cost());
        host.take_along(job);
        host.company.has_room = host.size() < most;
        None
    }

    /// An urgent job goes behind only those that are urgent too.
    pub fn push_back(&mut self, mut job: Held, now: Time) {
        job.ready_at = now;
        self.insert(
            if job.is_urgent() {
                self.urgent
            } else {
                self.len()
            },
            job,
        );
    }

    pub fn push_front(&mut self, job: Held) {
        self.insert(0, job);
    }

    fn insert(&mut self, index: usize, job: Held) {
        self.cost += u128::from(job.cost());
        self.urgent += usize::from(job.is_urgent());
        self.jobs.insert(index, job);
    }

    pub fn take(&mut self, index: usize) -> Option<Held> {
        let job = self.jobs.remove(index)?;
        self.cost = self.cost.saturating_sub(job.cost().into());
        self.urgent -= usize::from(job.is_urgent());
        Some(job)
    }

    /// Those that are wanted, among all but the first `kept`.
    pub fn take_past(&mut self, kept: usize, is_wanted: impl Fn(&Held) -> bool) -> Vec<Held> {
        let mut taken = Vec::new();
        for index in (kept..self.jobs.len()).rev() {
            if is_wanted(&self.jobs[index]) {
                taken.extend(self.take(index));
            }
        }
        taken.reverse();
        taken
    }
}
