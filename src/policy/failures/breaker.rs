//! Notices a streak of failures, asks a few controls whether it is an outage, and then spaces out probes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use super::draw::Draw;
use super::ticket::Seq;
use crate::model::fault::Fault;
use crate::model::time::{Time, secs};

pub const STREAK: usize = 10;
const CONTROLS: u32 = 5;
const MOST_MARKS: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    Down,
    /// The latest failures were all 401s or 403s.
    Credentials,
}

/// A job's first failure since anything passed.
#[derive(Clone, Copy)]
pub struct Mark {
    pub fault: Fault,
    /// When its job began to fail so, which also tells that job from others.
    pub since: Time,
    pub at: Time,
}

/// An open circuit breaker.
#[derive(Clone, Copy, Debug)]
pub struct Outage {
    pub since: Time,
    /// Nothing is sent before this.
    pub next_probe: Time,
}

struct Streak {
    first: Seq,
    /// The controls and probes that are unanswered, and how many have failed.
    asked: BTreeSet<Seq>,
    failed: u32,
    outage: Option<Outage>,
}

/// A streak is in the order of sending, not of replying. Failures come back at once and successes take
/// seconds, so by replies a healthy API with a few bad jobs would always be in one.
#[derive(Default)]
pub struct CircuitBreaker {
    /// The requests that were sent after the latest success: `None` while unanswered.
    marks: BTreeMap<Seq, Option<Mark>>,
    /// The newest of those that has failed, so that no search has to pass all the unanswered.
    last_failed: Seq,
    streak: Option<Streak>,
    /// The requests of the last streak, whose failures may still be on their way.
    past: Range<Seq>,
    /// Failures since the latest success that were not new.
    pub repeats: u32,
    pub failed_at: Time,
}

impl CircuitBreaker {
    pub fn sent(&mut self, seq: Seq, is_drawn: bool, now: Time) {
        self.marks.insert(seq, None);
        let is_control = is_drawn && self.draw(now).is_some();
        let Some(streak) = &mut self.streak else {
            return;
        };
        if let Some(outage) = &mut streak.outage {
            outage.next_probe = now + ((now - outage.since) / 10).clamp(secs(1), secs(60));
        }
        if is_control || streak.outage.is_some() {
            streak.asked.insert(seq);
        }
    }

    pub fn passed(&mut self, seq: Seq) {
        while self
            .marks
            .first_key_value()
            .is_some_and(|(first, _)| *first <= seq)
        {
            self.marks.pop_first();
        }
        // An emptied map keeps its node, and there is a circuit breaker for each of thousands of tenants.
        if self.marks.is_empty() {
            self.marks = BTreeMap::new();
        }
        self.repeats = 0;
        if let Some(streak) = self.streak.take_if(|streak| streak.first < seq) {
            self.past = streak.first..seq;
        }
    }

    /// The reply was neither a success nor a sign of an outage. If it was a probe, the next need not wait.
    pub fn said_nothing(&mut self, seq: Seq, now: Time) {
        self.marks.remove(&seq);
        let Some(streak) = &mut self.streak else {
            return self.look_for_streak(seq);
        };
        if let (true, Some(outage)) = (streak.asked.remove(&seq), &mut streak.outage) {
            outage.next_probe = now;
        }
    }

    /// Only a failure that is new has a `mark`.
    pub fn failed(&mut self, seq: Seq, mark: Option<Mark>, now: Time) {
        if self.marks.remove(&seq).is_none() && self.streak.is_none() {
            return;
        }
        self.failed_at = now;
        self.repeats = self.repeats.saturating_add(mark.is_none().into());
        if mark.is_some() && (self.streak.is_none() || self.marks.len() < MOST_MARKS) {
            self.marks.insert(seq, mark);
            self.last_failed = self.last_failed.max(seq);
        }
        let Some(streak) = &mut self.streak else {
            return self.look_for_streak(seq);
        };
        streak.failed = streak
            .failed
            .saturating_add(streak.asked.remove(&seq).into());
        if streak.failed >= CONTROLS {
            streak.outage.get_or_insert(Outage {
                since: now,
                next_probe: now + secs(1),
            });
        }
    }

    fn look_for_streak(&mut self, around: Seq) {
        let failure = |(seq, mark): (&Seq, &Option<Mark>)| mark.map(|_| *seq);
        let before = self.marks.range(..around).rev().map_while(failure);
        let after = self.marks.range(around..).map_while(failure);
        let streak: Vec<_> = before.chain(after).take(STREAK).collect();
        let first = streak.iter().min().filter(|_| streak.len() == STREAK);
        self.streak = first.map(|first| Streak {
            first: *first,
            asked: BTreeSet::new(),
            failed: 0,
            outage: None,
        });
    }

    /// How to choose the next job, if a control or a probe is due.
    pub fn draw(&self, now: Time) -> Option<Draw> {
        let streak = self.streak.as_ref()?;
        let earlier = streak.failed.saturating_add(streak.asked.len() as u32);
        let is_due = streak
            .outage
            .map_or(earlier < CONTROLS, |outage| now >= outage.next_probe);
        is_due.then(|| Draw::after(earlier))
    }

    pub fn outage(&self) -> Option<Outage> {
        self.streak.as_ref()?.outage
    }

    pub fn is_in_a_streak(&self) -> bool {
        self.streak.is_some()
    }

    /// Whether this request was part of a streak that has ended since.
    pub fn was_in_a_streak(&self, seq: Seq) -> bool {
        self.past.contains(&seq)
    }

    /// Whether there are enough failures that jobs should be fetched to draw from.
    pub fn is_half_a_streak(&self) -> bool {
        self.streak.is_some()
            || self.marks.values().rev().take(STREAK).flatten().count() >= STREAK / 2
    }

    /// The new failures since the latest success, oldest first.
    pub fn failures(&self) -> impl DoubleEndedIterator<Item = &Mark> {
        self.marks
            .range(..=self.last_failed)
            .filter_map(|(_, mark)| mark.as_ref())
    }

    /// From the first of those to the latest failure.
    pub fn has_failed_for(&self) -> Duration {
        self.failures()
            .next()
            .map_or(Duration::ZERO, |first| self.failed_at - first.at)
    }

    /// `None` while nothing has failed since the latest success.
    pub fn trouble(&self) -> Option<Trouble> {
        let mut latest = self.failures().rev().take(STREAK).peekable();
        latest.peek()?;
        Some(if latest.all(|mark| mark.fault.is_denial()) {
            Trouble::Credentials
        } else {
            Trouble::Down
        })
    }
}
