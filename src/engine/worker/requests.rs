//! Requests in the order they will start, and requests by when they are due. Each queue keeps its own counts.

use std::collections::{BTreeMap, VecDeque, vec_deque};

use derive_more::{Add, AddAssign, Sub, SubAssign};

use super::request::Request;
use crate::model::time::Time;
use crate::policy::bulk::Capacity;

/// A job joins only one of the latest so many requests, so that time grows in step with the jobs.
pub const MOST_FILLING: usize = 128;

#[derive(Clone, Copy, Default, Add, AddAssign, Sub, SubAssign)]
pub struct Counts {
    pub requests: usize,
    pub jobs: usize,
    /// The requests that have room, and the jobs in them.
    pub unfilled: usize,
    pub in_unfilled: usize,
}

impl Counts {
    fn of(request: &Request) -> Counts {
        let unfilled = usize::from(request.has_room);
        Counts {
            requests: 1,
            jobs: request.size(),
            unfilled,
            in_unfilled: unfilled * request.size(),
        }
    }
}

#[derive(Default)]
pub struct Requests {
    requests: VecDeque<Request>,
    counts: Counts,
    cost: u128,
    urgent: usize,
}

impl Requests {
    pub fn len(&self) -> usize {
        self.requests.len()
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    pub fn cost(&self) -> u64 {
        u64::try_from(self.cost).unwrap_or(u64::MAX)
    }

    pub fn urgent(&self) -> usize {
        self.urgent
    }

    pub fn iter(&self) -> vec_deque::Iter<'_, Request> {
        self.requests.iter()
    }

    /// Adds the one job of `lone` to a request that has room for it. Returns whether there was one.
    pub fn absorb(&mut self, lone: &Request, capacity: Capacity) -> bool {
        let job = &lone.jobs()[0];
        let is_host = |request: &Request| request.has_room && request.goes_with(job);
        let Some(from_last) = self
            .requests
            .iter()
            .rev()
            .take(MOST_FILLING)
            .position(is_host)
        else {
            return false;
        };
        let index = self.len() - 1 - from_last;
        let mut host = self.take(index).expect("it was found there");
        let has_joined = host.try_add(job, capacity);
        self.insert(index, host);
        has_joined
    }

    /// An urgent request goes behind only those that are urgent too.
    pub fn push_back(&mut self, request: Request) {
        let index = if request.is_urgent() {
            self.urgent
        } else {
            self.len()
        };
        self.insert(index, request);
    }

    pub fn push_front(&mut self, request: Request) {
        self.insert(0, request);
    }

    fn insert(&mut self, index: usize, request: Request) {
        self.counts += Counts::of(&request);
        self.cost += u128::from(request.cost());
        self.urgent += usize::from(request.is_urgent());
        self.requests.insert(index, request);
    }

    pub fn take(&mut self, index: usize) -> Option<Request> {
        let request = self.requests.remove(index)?;
        self.counts -= Counts::of(&request);
        self.cost -= u128::from(request.cost());
        self.urgent -= usize::from(request.is_urgent());
        Some(request)
    }

    /// Those that are wanted, among all but the first `kept`.
    pub fn take_past(&mut self, kept: usize, is_wanted: impl Fn(&Request) -> bool) -> Vec<Request> {
        let mut taken = Vec::new();
        for index in (kept..self.len()).rev() {
            if is_wanted(&self.requests[index]) {
                taken.extend(self.take(index));
            }
        }
        taken.reverse();
        taken
    }
}

#[derive(Default)]
pub struct Delayed {
    by_due: BTreeMap<(Time, u64), Request>,
    counts: Counts,
}

impl Delayed {
    pub fn counts(&self) -> Counts {
        self.counts
    }

    pub fn next_due(&self) -> Time {
        self.by_due
            .keys()
            .next()
            .map_or(Time::NEVER, |(due, _)| *due)
    }

    pub fn push(&mut self, mut request: Request, due: Time) {
        request.ready_at = due;
        self.counts += Counts::of(&request);
        self.by_due.insert((due, request.first().number), request);
    }

    /// Those that are wanted, among the ones that are due by `time`.
    pub fn take_by(&mut self, time: Time, is_wanted: impl Fn(&Request) -> bool) -> Vec<Request> {
        let due = self
            .by_due
            .extract_if(..=(time, u64::MAX), |_, request| is_wanted(request));
        due.map(|(_, request)| request)
            .inspect(|request| self.counts -= Counts::of(request))
            .collect()
    }
}
