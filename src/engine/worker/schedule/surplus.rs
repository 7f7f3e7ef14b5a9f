//! A queue cannot be read by tenant. So the jobs that a tenant cannot start soon go back until about their
//! turn, and the worker reaches the tenants behind them.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::{Scheduler, Situation};
use crate::engine::handler::Held;
use crate::engine::worker::request::Request;
use crate::model::tenant::{Owner, Tenant};
use crate::model::time::{Time, from_seconds, secs};
use crate::policy::failures::scopes::Scopes;
use crate::policy::limits::tenant::{Leave, Surplus};
use crate::policy::sizing::absence::{self, Cadence, Return, SHORT_WAIT};
use crate::policy::sizing::keeping::Occasion;

/// How many jobs are asked for at once while looking past a few tenants' backlog.
const LOOKAHEAD: usize = 100;
/// Enough tenants are in hand once a round of their turns takes about ten seconds, within these bounds.
const ENOUGH_TENANTS: RangeInclusive<usize> = 20..=500;

/// What the worker has seen of the order of tenants' jobs.
#[derive(Default)]
pub struct Sorting {
    /// The last receive mostly brought more of the tenants in hand, so others may be waiting behind them.
    is_looking_ahead: bool,
    /// The tenant whose line ends last, and when.
    pub last: Option<(Tenant, Time)>,
}

impl Sorting {
    pub fn lookahead(&self) -> usize {
        if self.is_looking_ahead { LOOKAHEAD } else { 0 }
    }
}

impl Scheduler {
    /// `None` until a job has had a tenant. Otherwise the tenant whose timetable ends last, if any has one.
    pub fn last_tenant(&self) -> Option<&Option<(Tenant, Time)>> {
        self.sorting.as_ref().map(|sorting| &sorting.last)
    }

    pub(super) fn look_at_order(&mut self, jobs: &[Held]) {
        if self.sorting.is_none() && jobs.iter().all(|job| job.tenant.is_none()) {
            return;
        }
        let is_more = |job: &&Held| self.is_unsorted(job) && self.lanes.get(&job.tenant).is_some();
        let more = jobs.iter().filter(is_more).count();
        let enough =
            (10 * self.situation.keep).clamp(*ENOUGH_TENANTS.start(), *ENOUGH_TENANTS.end());
        let is_looking_ahead = 2 * more > jobs.len() && self.lanes.total.busy_lanes < enough;
        self.sorting.get_or_insert_default().is_looking_ahead = is_looking_ahead;
    }

    /// Whether a job stands where its producer put it, and could be put in its turn. A file is loaded in turn.
    fn is_unsorted(&self, job: &Held) -> bool {
        let is_new = !job.has_been_deferred() && job.stamp.next.is_none();
        job.tenant.is_some()
            && !job.message.is_urgent
            && is_new
            && self.departures.is_shared()
            && self.departures.can_stamp(job)
    }

    pub(super) fn welcome_back(&mut self, job: &Held) {
        if job.has_been_deferred() {
            let lane = self.lanes.touch(&job.tenant);
            lane.away = lane.away.saturating_sub(1);
        }
    }

    pub(super) fn line_up(&mut self, request: Request) {
        let Situation {
            keep, is_drawing, ..
        } = self.situation;
        let is_spare = !is_drawing
            && self.lanes.total.sendable.fresh >= keep.max(1)
            && request.jobs().iter().all(|job| self.is_unsorted(job));
        let lane = self.lanes.touch(request.owner());
        if is_spare && lane.ready().requests > 0 && !request.has_room {
            lane.surplus.push_back(request);
        } else {
            lane.received.push_back(request);
        }
    }

    /// Returns whether the lane has fewer ready jobs than before.
    pub(super) fn send_surplus_back(
        &mut self,
        owner: &Owner,
        leave: &Leave,
        scopes: &Scopes,
    ) -> bool {
        let Situation {
            outlook,
            is_drawing,
            now,
            ..
        } = self.situation;
        let hand = self.lanes.total.ready.requests;
        let death = scopes.death_by_denial(owner, now);
        let is_failing = owner.is_some() && scopes.outage(owner, now).is_some();
        let lane = self.lanes.touch(owner);
        let by_cap = leave
            .cap
            .map(|cap| lane.mean_duration.unwrap_or(secs(1)) / cap as u32);
        let by_budget = from_seconds(1.0 / outlook.whole_per_second);
        let cadence = Cadence {
            wait: leave.from - now,
            gap: by_cap
                .into_iter()
                .chain(by_budget)
                .fold(leave.gap, Duration::max),
            soon: leave.soon,
            is_drawn_from: is_failing || is_drawing,
        };
        // One stays, to find out whether the credentials have been mended.
        let room = if death.is_some() {
            1
        } else {
            absence::room(cadence, hand)
        };
        let is_held_up =
            death.is_some() || is_failing || (leave.holdup.is_some() && cadence.wait > SHORT_WAIT);

        // Places are given in order, so an urgent job would be placed behind the usual ones.
        // A request that has room would not fill its place.
        let is_surplus = |request: &Request| {
            (is_held_up || !(request.is_urgent() || request.has_room))
                && self.departures.goes_back(request, Occasion::Unwanted, now)
        };
        let surplus = lane.take_ready_past(room, is_surplus);
        let has_shrunk = !surplus.is_empty();
        surplus
            .into_iter()
            .for_each(|request| lane.surplus.push_back(request));

        match (owner, death) {
            _ if lane.surplus.len() == 0 => {}
            (_, Some(death)) => {
                while let Some(request) = lane.surplus.take(0) {
                    self.departures.end_unsent(request, &death);
                }
            }
            (Some(tenant), None) if !is_held_up => self.send_to_places(tenant, cadence, now),
            _ => self.back_off(
                owner,
                if is_failing { Time::NEVER } else { leave.from },
                now,
            ),
        }
        has_shrunk
    }

    fn send_to_places(&mut self, tenant: &Tenant, Cadence { wait, gap, .. }: Cadence, now: Time) {
        let longest = self.longest_absence();
        let lane = self.lanes.touch(&Some(tenant.clone()));
        // The jobs that have places already may have been cancelled just before these were sent.
        let oldest = lane.surplus.iter().next().map(|it| it.first().received_at);
        let Some(cancelled_at) = oldest.and_then(|at| self.cancellations.latest_since(at)) else {
            return;
        };
        let surplus = Surplus {
            jobs: lane.surplus.len(),
            after: now + wait + gap.saturating_mul(lane.ready().requests as u32),
            gap,
            starts_afresh: cancelled_at > lane.placed_at.max(now - longest),
        };
        let Some(places) = self.gate.limiter.tenants().places(tenant, surplus, now) else {
            return;
        };
        lane.placed_at = now.max(cancelled_at);
        for index in 0..places.count {
            let Some(mut request) = lane.surplus.take(0) else {
                break;
            };
            let before = request.first().stamp.absences;
            let Return { times, due } =
                absence::placed(before, places.nth(index), longest, fastrand::f64(), now);
            request.stamps().for_each(|stamp| stamp.absences = times);
            self.departures.give_back(lane, request, due);
        }
        let last = &mut self.sorting.get_or_insert_default().last;
        if last
            .as_ref()
            .is_none_or(|(other, ends)| other == tenant || *ends < places.all_start_by)
        {
            *last = Some((tenant.clone(), places.all_start_by));
        }
    }

    /// A `resume` or a mended key could end the wait at any time before `until`.
    fn back_off(&mut self, owner: &Owner, until: Time, now: Time) {
        let longest = self.longest_absence();
        let lane = self.lanes.touch(owner);
        while let Some(mut request) = lane.surplus.take(0) {
            let before = request.first().stamp.absences;
            let Return { times, due } = absence::backed_off(before, longest, fastrand::f64(), now);
            request.stamps().for_each(|stamp| stamp.absences = times);
            self.departures.give_back(lane, request, due.min(until));
        }
    }

    /// SQS delays a message for 15 minutes at most. A file can be read again more often, for nothing.
    fn longest_absence(&self) -> Duration {
        if self.departures.is_shared() {
            secs(900)
        } else {
            secs(60)
        }
    }
}
