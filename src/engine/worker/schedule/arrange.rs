//! Brings one lane up to date: its retries, its credentials, its tenant's leave, and so what it could start.

use std::time::Duration;

use super::{Scheduler, Situation};
use crate::engine::meter::Blocker;
use crate::engine::worker::lanes::{Load, Sendable};
use crate::model::tenant::Owner;
use crate::model::time::{Time, ms, secs};
use crate::policy::failures::ticket::Role;

use crate::policy::failures::scopes::{FORGOTTEN_AFTER, Scopes};
use crate::policy::limits::tenant::Leave;
use crate::policy::sizing::share;

/// An idle lane remembers how long its requests take for this long, while there are few lanes.
const LINGERS: Duration = secs(5);
const MOST_LINGERING: usize = 2000;

impl Scheduler {
    pub(super) fn arrange(&mut self, owner: Owner, scopes: &Scopes) {
        let Situation { slots, now, .. } = self.situation;
        let scope = scopes.of(&owner);
        let is_crowded = self.lanes.count() > MOST_LINGERING;
        for mut retry in self.lanes.touch(&owner).waiting.take_by(now, |_| true) {
            retry.ready_at = now;
            match retry.has_room {
                true => self.gather(retry),
                false => self.lanes.touch(&owner).retries.push_back(retry),
            }
        }
        let gathering_ends = self.end_gathering(&owner, now);
        let lane = self.lanes.touch(&owner);
        let draw = scopes
            .draw(&owner, now)
            .filter(|_| owner.is_some() && !lane.has_drawn());
        if let Some((_, number)) = draw.and_then(|draw| lane.best(draw, false)) {
            lane.draw(number);
        }

        // The whole API's outage is for the scheduler to keep, since it draws from every lane.
        let outage = scopes.outage(&owner, now).filter(|_| owner.is_some());
        let most = outage.map_or(usize::MAX, |outage| usize::from(now >= outage.next_probe));
        let mut leave = self.leave(&owner, most);
        if self.sorting.is_some() && self.send_surplus_back(&owner, &leave, scopes) {
            leave = self.leave(&owner, most);
        }

        let lane = self.lanes.touch(&owner);
        // A tenant's own host would be dialed again for a job that cannot start before the open request has ended.
        let keys = if lane.ready().requests > 0 && (lane.open == 0 || leave.now > 0) {
            self.preparations.look(&owner)
        } else {
            Ok(true)
        };
        // Its jobs fail with no permit, so the limiter cannot keep them from that in a pause.
        let is_paused = self.situation.outlook.blocker == Some(Blocker::Paused);
        let may_start = keys.as_ref().map_or(!is_paused, |has_keys| *has_keys);
        lane.keyless = keys.err();
        lane.holdup.clone_from(&leave.holdup);
        // A lane in trouble outlasts the longest that its jobs are away.
        let kept_for = match () {
            () if scope.trouble().is_some()
                || scope.throttles.since().is_some()
                || lane.holdup.is_some() =>
            {
                FORGOTTEN_AFTER
            }
            () if is_crowded => Duration::ZERO,
            () => LINGERS,
        };
        if owner.is_some() && lane.is_empty() && now >= lane.last_sent_at + kept_for {
            return self.lanes.close(owner);
        }

        let demand = lane.demand(slots, most);
        let alone_until = Some(scope.throttles.alone_until).filter(|until| *until > now);
        let startable = if may_start && alone_until.is_none() {
            demand.jobs.min(leave.now)
        } else {
            0
        };

        let has_tried_enough = lane.open == 0
            && (outage.is_some()
                || scope.throttles.since().is_some()
                || lane.gathering.len() + lane.received.len() + lane.surplus.len() == 0);
        let is_hopeless = has_tried_enough && scopes.halt(&owner).is_some();
        let soon = |requests: usize, is_barred: bool| {
            if is_barred {
                0
            } else {
                requests.min(leave.soon)
            }
        };
        let mean_cost = (demand.total_cost.min(1 << 48) as usize).div_ceil(demand.jobs.max(1));
        let sendable = Sendable {
            now: startable,
            cost: mean_cost * startable,
            fresh: soon(lane.fresh().requests, outage.is_some()),
            urgent: soon(lane.received.urgent(), false),
            drawable: soon(demand.jobs, leave.holdup.is_some()),
            booked: soon(lane.asked, false),
        };
        let load = Load::of(lane, sendable, is_hopeless);
        let probe = outage
            .map(|outage| outage.next_probe)
            .filter(|probe| *probe > now);
        let leave_changes = (lane.ready().requests > 0).then_some(leave.changes_at);
        let alarm = probe
            .into_iter()
            .chain(leave_changes)
            .chain(alone_until)
            .fold(lane.waiting.next_due().min(gathering_ends), Time::min);
        self.lanes.update(owner, load, alarm);
    }

    /// Tells the limiter what the lane's tenant has to send, if its breaker lets `most` through.
    fn leave(&mut self, owner: &Owner, most: usize) -> Leave {
        let Situation {
            slots, keep, now, ..
        } = self.situation;
        let Some(tenant) = owner else {
            return Leave::ANY;
        };
        let equal_part = slots.total / self.lanes.total.working_lanes.max(1);
        let lane = self.lanes.touch(owner);
        // Tenants whose requests hang would otherwise come to hold every slot.
        let open = lane.open;
        let has_its_share = open >= equal_part
            && equal_part < slots.total
            && !share::allows(open, 1, slots.free().max(1));
        let mut jobs = if has_its_share {
            0
        } else {
            lane.demand(slots, most).jobs.min(keep)
        };
        if self.gate.job_role == Role::Request && self.gate.limiter.tenants().are_booked() {
            jobs = self.lanes.ask_for_seat(owner, jobs, keep);
        }
        let leave = self.gate.expect_jobs_of(tenant, jobs, now);
        self.lanes.touch(owner).asked = jobs;
        if has_its_share {
            Leave {
                now: 0,
                soon: 0,
                changes_at: now + ms(100),
                cap: Some(open),
                ..leave
            }
        } else {
            leave
        }
    }
}
