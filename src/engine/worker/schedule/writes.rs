//! Has writes claimed just before their turns, and takes out those that may not go.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::{Scheduler, Situation};
use crate::engine::connection::Idleness;
use crate::engine::handler::{Held, Output};
use crate::engine::meter::Blocker;
use crate::engine::worker::claims;
use crate::engine::worker::onward::{Departure, Ended};
use crate::engine::worker::request::Request;
use crate::model::fault::in_doubt;
use crate::model::time::{Time, from_seconds, ms, secs};
use crate::policy::sizing::keeping::Occasion;
use crate::policy::writes::Refusal;

/// Under a slow limit, a write is claimed and its connection taken this long before its permit.
const LEAD: Duration = ms(600);
/// A write is claimed no longer than this before its turn, however slow the journal is.
const LONGEST_AHEAD: Duration = ms(500);
const WARY_FOR: Duration = secs(3);
/// A server may close a connection that has been idle for longer just as a request arrives.
const LONGEST_IDLE: Duration = secs(1);
/// While a quota is spent, a write is claimed this often, in case some of it is left here.
const TRIES_QUOTA_EVERY: Duration = secs(30);
/// How long a write waits for each that is ahead of it at its record, for up to so many.
const WAIT_FOR_EACH: Duration = ms(50);
const MOST_AHEAD: usize = 100;

const OVERTAKEN: &str =
    "a later write to its record has been sent; to send it all the same, give --order any";
const TWIN_DONE: &str = "the same job was sent earlier in this batch, so this one was not";
const TWIN_ENDED: &str = "the same job was sent earlier in this batch; see its result";

impl Scheduler {
    /// Claims the writes that will go next. Returns when to be called again.
    pub(super) fn claim_next(&mut self, now: Time) -> Time {
        let has_write = |next: &Request| next.first().is_final() || !self.claims.is_empty();
        if !self.next_request().is_some_and(has_write) {
            return Time::NEVER;
        }
        let Situation {
            slots,
            outlook,
            is_probing,
            ..
        } = self.situation;
        let due = self.writes_due();
        if now < due {
            return due;
        }
        let within = (2 * self.claims.latency).min(LONGEST_AHEAD);
        let by_rate = outlook.own_per_second.min(self.per_second()) * within.as_secs_f64();
        // Claims that lapse unused would slow the table, and a slower table would bring more of them.
        let is_wasteful = now - self.claims.expired_at < WARY_FOR;
        let most = match () {
            () if is_probing || outlook.blocker.is_some_and(|it| it != Blocker::Plumbing) => 1,
            () if is_wasteful => (by_rate / 4.0).ceil() as usize,
            () => (by_rate.ceil() as usize).saturating_add(1),
        };
        let next = self.next_request().map(|next| next.first().number);
        let mut behind = BTreeMap::new();
        for request in self
            .queues
            .upcoming(slots.starts_within(within).min(most.max(1)))
        {
            let first = request.first();
            let last = &request.jobs()[request.size() - 1];
            // A large request is looked through only if it may have changed.
            let is_next = next == Some(first.number);
            if !(is_next || self.claims.is_unclaimed(first) || self.claims.is_unclaimed(last)) {
                continue;
            }
            match self.claims.ahead_of(first, MOST_AHEAD) {
                ahead @ 1.. if self.claims.is_unclaimed(first) => {
                    _ = behind.insert(first.number, WAIT_FOR_EACH * ahead as u32)
                }
                _ => request.jobs().iter().for_each(|job| self.claims.ask(job)),
            }
        }
        if behind.is_empty() {
            return Time::NEVER;
        }
        for job in self.queues.take_out(|job| behind.contains_key(&job.number)) {
            let wait = behind[&job.number];
            self.wait(job, wait, now);
        }
        now
    }

    /// When the next write is about to go, as far as that can be told.
    pub(super) fn writes_due(&self) -> Time {
        let Situation { outlook, now, .. } = self.situation;
        match outlook.blocker {
            Some(Blocker::Paused | Blocker::Throttled) => now + ms(50),
            Some(Blocker::Quota) if now - self.claims.expired_at < TRIES_QUOTA_EVERY => {
                now + ms(200)
            }
            _ => self.next_permit() - LEAD,
        }
    }

    fn next_permit(&self) -> Time {
        let gap = from_seconds(1.0 / self.per_second()).unwrap_or_default();
        self.situation
            .outlook
            .next_permit
            .unwrap_or(self.last_sent_at + gap)
    }

    fn per_second(&self) -> f64 {
        self.situation.outlook.whole_per_second + f64::from(self.gate.limiter.settings().burst - 1)
    }

    /// How long the connection for `request` may have been idle when it is taken, and when it is written on.
    pub(super) fn idleness(&self, request: &Request) -> Option<Idleness> {
        request.first().is_final().then(|| Idleness {
            when_taken: LONGEST_IDLE - (self.next_permit() - self.situation.now).min(LEAD),
            when_used: LONGEST_IDLE,
        })
    }

    /// Whether it would hold its connection for too long if it asked for a permit now.
    pub(super) fn is_early(&self, request: &Request) -> bool {
        request.first().is_final() && self.situation.now < self.writes_due()
    }

    pub(super) fn may_ask_for_permit(&self, request: &Request) -> bool {
        let is_claimed = |job: &Arc<Held>| self.claims.lets_go(job, self.situation.now);
        !self.is_early(request) && (self.claims.is_empty() || request.jobs().iter().all(is_claimed))
    }

    /// Such a write is not claimed, so it would miss a tick that was reserved as soon as the quota returned.
    pub(super) fn write_awaits_quota(&self) -> bool {
        self.situation.outlook.blocker == Some(Blocker::Quota)
            && self
                .next_request()
                .is_some_and(|next| !self.may_ask_for_permit(next))
    }

    pub fn take_claims(&mut self, news: claims::News, now: Time) -> Result<()> {
        let mut refusals = self.claims.take(news, now)?;
        if refusals.is_empty() {
            return Ok(());
        }
        for job in self
            .queues
            .take_out(|job| refusals.contains_key(&job.number))
        {
            let departure = match refusals.remove(&job.number) {
                Some(Refusal::Held(holder)) => {
                    // The longer it has been held, the longer it is likely to be.
                    let wait = ((now - holder.at) / 4).clamp(WAIT_FOR_EACH, secs(2));
                    self.wait(job, wait, now);
                    continue;
                }
                Some(refusal) => refused(job, &refusal),
                None => unreachable!("it was taken out for its refusal"),
            };
            self.departures.waiting.push_back(departure);
        }
        Ok(())
    }

    fn wait(&mut self, job: Arc<Held>, wait: Duration, now: Time) {
        let due = now + wait;
        let going_round = self.queues.going_round(&job.key());
        self.defer(
            Request::new(job, now),
            Occasion::Retry { due, going_round },
            due,
            now,
        );
    }
}

/// What a state file or `enqueue` already knows against a write.
pub(super) fn known_refusal(job: &Held) -> Option<Refusal> {
    let stamp = &job.stamp;
    let refusals = [
        (stamp.in_doubt && job.is_final(), Refusal::InDoubt),
        (stamp.superseded, Refusal::Superseded),
        (stamp.overtaken, Refusal::Overtaken),
    ];
    refusals
        .into_iter()
        .find_map(|(holds, refusal)| (holds && job.is_unsent_write()).then_some(refusal))
}

pub(super) fn refused(mut job: Arc<Held>, refusal: &Refusal) -> Departure {
    let stamp = &mut Arc::make_mut(&mut job).stamp;
    let mut output = Output::default();
    let error = match refusal {
        // `enqueue` has counted it, so its batch awaits a result.
        Refusal::Repeat {
            is_done,
            has_own_key: true,
        } if stamp.row.is_some() => {
            output.warning = is_done.then_some(TWIN_DONE);
            (!is_done).then(|| TWIN_ENDED.into())
        }
        Refusal::Repeat { .. } => return Departure::Replaced(job),
        Refusal::InDoubt | Refusal::Held(_) => {
            stamp.in_doubt = false;
            stamp.history.has_lost_reply = true;
            Some(in_doubt("the process that was sending it was cut off"))
        }
        Refusal::Overtaken => Some(OVERTAKEN.into()),
        Refusal::Superseded => {
            stamp.superseded = true;
            None
        }
    };
    Departure::Ended(Ended { job, error, output })
}
