//! Brings one tenant queue up to date: its retries, its credentials, its key's allowance, and so what it could start.

use std::time::Duration;

use super::{Scheduler, Situation};
use crate::engine::handler::Readiness;
use crate::engine::meter::Blocker;
use crate::engine::worker::tenant_queues::{Load, Sendable};
use crate::model::key::Key;
use crate::model::time::{Time, ms, secs};
use crate::policy::failures::scopes::{FORGOTTEN_AFTER, Scopes};
use crate::policy::failures::ticket::Role;
use crate::policy::limits::allowance::Allowance;
use crate::policy::sizing::share;

/// An idle tenant queue remembers how long its requests take for this long, while there are few tenant queues.
const LINGERS: Duration = secs(5);
const MOST_LINGERING: usize = 2000;

impl Scheduler {
    pub(super) fn arrange(&mut self, key: Key, scopes: &Scopes) {
        let owner = &key.tenant;
        let Situation { slots, now, .. } = self.situation;
        let scope = scopes.of(owner);
        let is_crowded = self.queues.count() > MOST_LINGERING;
        for mut retry in self.queues.touch(&key).waiting.take_by(now, |_| true) {
            retry.ready_at = now;
            match retry.has_room {
                true => self.gather(retry),
                false => self.queues.touch(&key).retries.push_back(retry),
            }
        }
        let gathering_ends = self.end_gathering(&key, now);
        let queue = self.queues.touch(&key);
        let draw = scopes
            .draw(owner, now)
            .filter(|_| owner.is_some() && !queue.has_drawn());
        if let Some((_, number)) = draw.and_then(|draw| queue.best(draw, false)) {
            queue.draw(number);
        }

        // The whole API's outage is for the scheduler to keep, since it draws from every tenant queue.
        let outage = scopes.outage(owner, now).filter(|_| owner.is_some());
        let most = outage.map_or(usize::MAX, |outage| usize::from(now >= outage.next_probe));
        // Jobs that cannot start must not keep other tenants' jobs from being received, or booked.
        let is_stuck = owner.is_some()
            && self.preparations.is_slow(owner, now)
            && self.handler.readiness(owner.as_ref()) == Ok(Readiness::Missing);
        let most = if is_stuck { 0 } else { most };
        let mut allowance = self.allowance(&key, most);
        if self.sorting.is_some() && self.send_surplus_back(&key, &allowance, scopes) {
            allowance = self.allowance(&key, most);
        }

        let queue = self.queues.touch(&key);
        // A tenant's own host would be dialed again for a job that cannot start before the open request has ended.
        // A final write needs a fresh connection, so its host is dialed only when its turn is near.
        let is_early = queue.next().is_some_and(|next| next.first().is_final())
            && allowance.now == 0
            && allowance.soon == 0;
        let keys =
            if queue.ready().requests > 0 && !is_early && (queue.open == 0 || allowance.now > 0) {
                self.preparations.look(owner)
            } else {
                Ok(true)
            };
        // Its jobs fail with no permit, so the limiter cannot keep them from that in a pause.
        let is_paused = self.situation.outlook.blocker == Some(Blocker::Paused);
        let may_start = keys.as_ref().map_or(!is_paused, |has_keys| *has_keys);
        queue.keyless = keys.err();
        queue.is_probing = outage.is_some();
        queue.holdup.clone_from(&allowance.holdup);
        // A tenant queue in trouble outlasts the longest that its jobs are away.
        let kept_for = match () {
            () if scope.trouble().is_some()
                || scope.throttles.since().is_some()
                || queue.holdup.is_some() =>
            {
                FORGOTTEN_AFTER
            }
            () if is_crowded => Duration::ZERO,
            () => LINGERS,
        };
        if !key.is_api() && queue.is_empty() && now >= queue.last_sent_at + kept_for {
            return self.queues.close(key);
        }

        let demand = queue.demand(slots, most);
        let alone_until =
            Some(scope.throttles.alone_until(key.routes)).filter(|until| *until > now);
        let startable = if may_start && alone_until.is_none() {
            demand.jobs.min(allowance.now)
        } else {
            0
        };

        let has_tried_enough = queue.open == 0
            && (outage.is_some()
                || scope.throttles.since().is_some()
                || queue.gathering.len() + queue.received.len() + queue.surplus.len() == 0);
        let is_hopeless = has_tried_enough && scopes.halt(owner).is_some();
        let soon = |requests: usize, is_barred: bool| {
            if is_barred || is_stuck {
                0
            } else {
                requests.min(allowance.soon)
            }
        };
        let mean_cost = (demand.total_cost.min(1 << 48) as usize).div_ceil(demand.jobs.max(1));
        let sendable = Sendable {
            now: startable,
            cost: mean_cost * startable,
            soon: soon(demand.jobs, allowance.holdup.is_some()),
            fresh: soon(queue.fresh().requests, outage.is_some()),
            urgent: soon(queue.received.urgent(), false),
            booked: soon(queue.asked, false),
        };
        let load = Load::of(queue, sendable, is_hopeless);
        let probe = outage
            .map(|outage| outage.next_probe)
            .filter(|probe| *probe > now);
        let allowance_changes = (queue.ready().requests > 0).then_some(allowance.changes_at);
        let alarm = probe
            .into_iter()
            .chain(allowance_changes)
            .chain(alone_until)
            .fold(queue.waiting.next_due().min(gathering_ends), Time::min);
        self.queues.update(key, load, alarm);
    }

    /// Tells the limiter what the tenant queue has to send, if its circuit breaker lets `most` through.
    fn allowance(&mut self, key: &Key, most: usize) -> Allowance {
        let Situation {
            slots, keep, now, ..
        } = self.situation;
        if key.is_api() {
            let allowance = self.gate.expect_jobs_of(key, 0, now);
            // With no other queue, there is nothing to look for behind its jobs.
            let soon = self.sorting.as_ref().map_or(usize::MAX, |_| allowance.soon);
            return Allowance { soon, ..allowance };
        }
        let equal_part = slots.total / self.queues.total.working_queues.max(1);
        let queue = self.queues.touch(key);
        // Tenants whose requests hang would otherwise come to hold every slot.
        let open = queue.open;
        let has_its_share = open >= equal_part
            && equal_part < slots.total
            && !share::allows(open, 1, slots.free().max(1));
        let mut jobs = if has_its_share {
            0
        } else {
            queue.demand(slots, most).jobs.min(keep)
        };
        if self.gate.job_role == Role::Request && self.gate.limiter.books_sends() {
            jobs = self.queues.ask_to_book(key, jobs, keep);
        }
        let allowance = self.gate.expect_jobs_of(key, jobs, now);
        self.queues.touch(key).asked = jobs;
        if has_its_share {
            Allowance {
                now: 0,
                soon: 0,
                changes_at: now + ms(100),
                cap: Some(open),
                ..allowance
            }
        } else {
            allowance
        }
    }
}
