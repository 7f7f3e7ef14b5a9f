//! One tenant's jobs, or those with none. They wait together, because one pause and one breaker stop them all.

use std::collections::BTreeMap;
use std::time::Duration;

use super::held::Held;
use super::ready::ReadyJobs;
use crate::model::fault::Failure;
use crate::model::time::Time;
use crate::policy::failures::draw::{Candidate, Draw};
use crate::policy::limits::demand::{Demand, Slots};
use crate::policy::limits::tenant::Holdup;

#[derive(Default)]
pub struct Lane {
    /// Put first on purpose. They take no turn from the jobs behind them.
    pub ahead: ReadyJobs,
    /// These two take turns, so that no number of retries can keep new jobs waiting.
    pub received: ReadyJobs,
    pub retries: ReadyJobs,
    is_retrys_turn: bool,
    /// Jobs that wait for company, oldest first.
    pub gathering: ReadyJobs,
    /// By when their retry is due.
    waiting: BTreeMap<(Time, u64), Held>,
    /// Jobs that go back to the queue, as soon as they have places in their tenant's timetable.
    pub surplus: Vec<Held>,
    pub placed_at: Time,
    /// About how many have gone back, and not returned.
    pub away: usize,
    /// How many sends its tenant's limit was last asked for.
    pub asked: usize,
    pub open: usize,
    pub mean_duration: Option<Duration>,
    pub holdup: Option<Holdup>,
    /// Why it has no key to send with.
    pub keyless: Option<Failure>,
    pub last_sent_at: Time,
}

#[derive(Clone, Copy, Default)]
pub struct Census {
    pub ready: usize,
    pub deferred: usize,
    /// The jobs in companies that have room, and how many of those companies may be sent as they are.
    pub in_unfilled: usize,
    pub unfilled: usize,
}

impl Lane {
    pub fn ready(&self) -> usize {
        self.ahead.len() + self.received.len() + self.retries.len()
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ready() + self.gathering.len() + self.waiting() + self.surplus.len() + self.open == 0
    }

    /// In jobs, where all else counts a company as one.
    pub fn census(&self, is_bulk: bool) -> Census {
        if !is_bulk {
            return Census {
                ready: self.ready(),
                deferred: self.waiting() + self.surplus.len(),
                ..Census::default()
            };
        }
        let ready = || {
            [&self.gathering, &self.ahead, &self.received, &self.retries]
                .into_iter()
                .flat_map(ReadyJobs::iter)
        };
        let has_room = |job: &&Held| job.company.has_room;
        Census {
            ready: ready().map(Held::size).sum(),
            deferred: self
                .waiting
                .values()
                .chain(&self.surplus)
                .map(Held::size)
                .sum(),
            in_unfilled: ready().filter(has_room).map(Held::size).sum(),
            unfilled: self.received.iter().filter(has_room).count(),
        }
    }

    pub fn answered(&mut self, took: Duration) {
        self.open -= 1;
        self.mean_duration = Some(
            self.mean_duration
                .map_or(took, |mean| (mean * 7 + took) / 8),
        );
    }

    /// Another job goes first.
    pub fn send_second(&mut self, job: Held, now: Time) {
        self.retries.push_back(job, now);
        self.is_retrys_turn = false;
    }

    pub fn wait(&mut self, mut job: Held, due: Time) {
        job.ready_at = due;
        self.waiting.insert((due, job.number), job);
    }

    /// Returns those that are free to find new company.
    pub fn ready_due_retries(&mut self, now: Time) -> Vec<Held> {
        let mut free = Vec::new();
        while let Some(entry) = self
            .waiting
            .first_entry()
            .filter(|entry| entry.key().0 <= now)
        {
            match entry.remove() {
                job if job.company.has_room => free.push(job),
                job => self.retries.push_back(job, now),
            }
        }
        free
    }

    pub fn next_retry(&self) -> Time {
        self.waiting
            .keys()
            .next()
            .map_or(Time::NEVER, |(due, _)| *due)
    }

    /// The number of the ready job that `draw` likes best, after its rank.
    pub fn best(&self, draw: Draw, is_failing: bool) -> Option<(impl Ord + use<>, u64)> {
        let ranked = |job: &Held| {
            let candidate = Candidate {
                has_failing_tenant: is_failing,
                is_untried: job.history().failures == 0 && job.attempt.hop.stale_at.is_none(),
                is_urgent: job.is_urgent(),
                row: job.attempt.stamp.row.unwrap_or(0),
                number: job.number,
            };
            (draw.rank(candidate, fastrand::u64(..)), job.number)
        };
        [&self.ahead, &self.received, &self.retries]
            .into_iter()
            .flat_map(ReadyJobs::iter)
            .map(ranked)
            .max()
    }

    /// Puts the job with this number first, as a control or a probe.
    pub fn draw(&mut self, number: u64) {
        if let Some(mut job) = self.take_ready_past(0, |job| job.number == number).pop() {
            job.is_drawn = true;
            self.ahead.push_front(job);
        }
    }

    pub fn has_drawn(&self) -> bool {
        self.next().is_some_and(|job| job.is_drawn)
    }

    /// Among `ahead`, `received` and `retries`, where the next job is. No urgent job goes behind a usual one.
    fn next_source(&self) -> usize {
        if self.ahead.len() + self.retries.len() == 0 {
            return 1;
        }
        let has_its_turn = [true, !self.is_retrys_turn, self.is_retrys_turn];
        let firsts = [&self.ahead, &self.received, &self.retries].map(|jobs| jobs.iter().next());
        let rank = |index: &usize| {
            firsts[*index].map(|job| (job.is_drawn, job.is_urgent(), has_its_turn[*index]))
        };
        (0..firsts.len()).rev().max_by_key(rank).unwrap_or(0)
    }

    pub fn next(&self) -> Option<&Held> {
        [&self.ahead, &self.received, &self.retries][self.next_source()]
            .iter()
            .next()
    }

    pub fn take_next_if(&mut self, is_wanted: impl FnOnce(&Held) -> bool) -> Option<Held> {
        self.next().filter(|job| is_wanted(job))?;
        let source = self.next_source();
        self.is_retrys_turn = [self.is_retrys_turn, true, false][source];
        [&mut self.ahead, &mut self.received, &mut self.retries][source].take(0)
    }

    /// The jobs that wait only for a slot and a permit, if `most` may be sent.
    pub fn demand(&self, slots: Slots, most: usize) -> Demand {
        let Some(next) = self.next().filter(|_| most > 0) else {
            return Demand::none(slots);
        };
        let costs = [&self.ahead, &self.received, &self.retries].map(ReadyJobs::cost);
        let total_cost = if most == 1 {
            next.cost()
        } else {
            costs.into_iter().fold(0, u64::saturating_add)
        };
        Demand {
            jobs: self.ready().min(most),
            next_cost: next.cost(),
            total_cost,
            slots,
        }
    }

    /// The ready jobs that are wanted, among all but the first `kept` of each kind.
    pub fn take_ready_past(&mut self, kept: usize, is_wanted: impl Fn(&Held) -> bool) -> Vec<Held> {
        let kinds = [&mut self.ahead, &mut self.received, &mut self.retries];
        kinds
            .into_iter()
            .flat_map(|jobs| jobs.take_past(kept, &is_wanted))
            .collect()
    }

    /// Every job that is ready or waiting, if it is wanted.
    pub fn take_all(&mut self, is_wanted: impl Fn(&Held) -> bool) -> Vec<Held> {
        let waiting = self.waiting.extract_if(.., |_, job| is_wanted(job));
        let mut jobs: Vec<_> = waiting.map(|(_, job)| job).collect();
        jobs.extend(self.surplus.extract_if(.., |job| is_wanted(job)));
        jobs.extend(self.gathering.take_past(0, &is_wanted));
        jobs.extend(self.take_ready_past(0, is_wanted));
        jobs
    }
}
