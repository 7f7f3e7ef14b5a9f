//! Who goes first after a throttle, and when a throttle is one job's own.
//!
//! After a throttle everyone pauses, and then that job goes first and alone, so that smaller ones cannot
//! crowd it out. A throttle is the job's own only if it came again after the wait that the API named,
//! while other jobs pass. If it was the last of its scope, it must be refused for `max_outage`.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use super::ticket::{Seq, Ticket};
use crate::model::fault::Fault;
use crate::model::history::History;
use crate::model::key::Routes;
use crate::model::time::{Time, ms, secs};

/// A throttled job that goes first goes alone for twice as long as the throttle took to come, within these bounds.
const ALONE_FOR: Range<Duration> = ms(50)..secs(1);

/// Where a throttled request goes once everyone has paused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The API has said when there is room for it.
    First,
    /// Before the requests that were not throttled.
    Ahead,
    /// After one other, which shows whether only this one is refused.
    Second,
}

/// Throttles with no success after them.
#[derive(Clone, Copy)]
struct Spell {
    since: Time,
    at: Time,
    wait: Duration,
    is_of_one_job: bool,
    /// Whether any request, of any tenant, has passed while that job was being refused.
    has_witness: bool,
}

/// The throttle that began a pause.
#[derive(Clone, Copy)]
struct Pause {
    /// The wait that it named, unless later requests may have used the room that this was to make.
    wait: Option<Duration>,
    alone_for: Duration,
}

/// A throttle on a route says nothing of the scope's other requests.
#[derive(Default)]
pub struct ByRoute(BTreeMap<Routes, Throttles>);

impl ByRoute {
    pub fn of(&mut self, routes: Routes) -> &mut Throttles {
        self.0.entry(routes).or_default()
    }

    pub fn since(&self) -> Option<Time> {
        self.0.values().filter_map(Throttles::since).min()
    }

    pub fn have_lasted(&self, time: Duration) -> bool {
        self.0.values().any(|throttles| throttles.have_lasted(time))
    }

    pub fn alone_until(&self, routes: Routes) -> Time {
        self.0
            .get(&routes)
            .map_or(Time(0), |throttles| throttles.alone_until)
    }
}

#[derive(Default)]
pub struct Throttles {
    spell: Option<Spell>,
    /// Set from a throttle until the next request.
    pause: Option<Pause>,
    /// The first request after the last pause, and that pause's wait.
    resumed: Option<(Seq, Option<Duration>)>,
    latest: Seq,
    /// Until then the latest request goes alone, unless it is answered.
    alone_until: Time,
    /// When the latest success was sent.
    passed_at: Time,
    /// Whether a throttle since then has paused nobody, because it came after a `resume`.
    has_doubted: bool,
}

impl Throttles {
    pub fn since(&self) -> Option<Time> {
        self.spell.map(|spell| spell.since)
    }

    /// A wait that the API names is always worth waiting for, if it is longer than `time`.
    fn have_lasted(&self, time: Duration) -> bool {
        self.spell
            .is_some_and(|it| it.at > it.since && it.at - it.since >= time && it.wait <= time)
    }

    /// Whether one job alone has been refused for `time`, though the API has served another.
    pub fn have_followed_one_job(&self, time: Duration) -> bool {
        self.spell
            .is_some_and(|spell| spell.is_of_one_job && spell.has_witness)
            && self.have_lasted(time)
    }

    pub fn sent(&mut self, seq: Seq, history: &History, now: Time) {
        self.latest = seq;
        let Some(pause) = self.pause.take() else {
            return;
        };
        self.resumed = Some((seq, pause.wait));
        if history.throttled_at.is_some() {
            self.alone_until = now + pause.alone_for;
        }
    }

    /// For any outcome.
    pub fn answered(&mut self, ticket: &Ticket) {
        if self.latest == ticket.seq {
            self.alone_until = Time(0);
        }
    }

    pub fn passed(&mut self, ticket: &Ticket) {
        self.has_doubted = false;
        self.passed_at = self.passed_at.max(ticket.sent_at);
        self.spell.take_if(|spell| spell.since <= ticket.sent_at);
    }

    /// `None` if the throttle is the job's own. Then nobody pauses, and the job has failed.
    pub fn throttled(
        &mut self,
        ticket: &Ticket,
        history: &mut History,
        wait: Duration,
        has_witness: bool,
        now: Time,
    ) -> Option<Place> {
        // Only `drainer resume` sends a job so early. If another is refused too, all are.
        let until = history.throttled_until.replace(now + wait);
        let is_early = until.is_some_and(|until| ticket.sent_at + secs(1) < until);
        if is_early && !std::mem::replace(&mut self.has_doubted, true) {
            return None;
        }
        let resumed = self.resumed.filter(|(seq, _)| *seq == ticket.seq);
        let is_suspect = history.fault == Some(Fault::Throttled);
        if is_suspect && resumed.is_none() && self.pause.is_none() {
            return None;
        }

        // A shorter wait than before shows that the API is making room for it.
        let waited = resumed.and_then(|(_, waited)| waited);
        let is_in_vain =
            history.throttled_at.is_some() && waited.is_some_and(|waited| wait >= waited);
        let have_others_passed =
            self.passed_at > *history.throttled_at.get_or_insert(ticket.sent_at);

        let alone_for = (2 * (now - ticket.sent_at)).max(ALONE_FOR.start);
        // The others cannot stand still for a slow throttle, so its wait is taken as it is.
        let is_slow = alone_for > ALONE_FOR.end;
        let is_current =
            !is_in_vain && self.pause.is_none() && (ticket.seq == self.latest || is_slow);
        self.pause.get_or_insert(Pause {
            wait: is_current.then_some(wait),
            alone_for: if is_slow { Duration::ZERO } else { alone_for },
        });
        self.spell = Some(Spell {
            since: self.since().unwrap_or(now),
            at: now,
            wait,
            is_of_one_job: self
                .spell
                .is_none_or(|spell| spell.is_of_one_job && until >= Some(spell.since)),
            has_witness: has_witness || self.spell.is_some_and(|spell| spell.has_witness),
        });

        if is_in_vain {
            history.begin(Fault::Throttled, ticket.sent_at);
        }
        match () {
            // Only once, since a storm may have begun after they passed.
            () if is_in_vain && have_others_passed && !is_suspect => None,
            () if is_in_vain => Some(Place::Second),
            () if is_current => Some(Place::First),
            () => Some(Place::Ahead),
        }
    }
}
