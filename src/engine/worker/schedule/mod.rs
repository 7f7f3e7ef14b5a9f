//! Stage 2: jobs wait in their tenant queue for their turn, which is a free slot, a connection and a permit.

mod arrange;
mod gather;
mod surplus;
mod writes;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use self::surplus::Sorting;
use super::cancellations::{self, Cancellations};
use super::claims::{self, Claims};
use super::departures::Departures;
use super::leases::Leases;
use super::onward::{Departure, Ended, Onward};
use super::preparations::Preparations;
use super::request::Request;
use super::settings::{Parts, Settings};
use super::tenant_queue::TenantQueue;
use super::tenant_queues::{Load, Sendable, TenantQueues};
use crate::engine::connection::{Idleness, Starts};
use crate::engine::event::of_job;
use crate::engine::gate::Gate;
use crate::engine::handler::{Handler, Held, Hop};
use crate::engine::limiter::{Clearance, Outlook, PermitRequest};
use crate::engine::meter::Blocker;
use crate::engine::queue::{Prefetch, Priority};
use crate::model::key::{Key, Routes};
use crate::model::record::Record;
use crate::model::tenant::Owner;
use crate::model::time::{Time, ms, secs};
use crate::policy::bulk::{Capacity, Sizing};
use crate::policy::failures::draw::WINDOW;
use crate::policy::failures::judge::Pending;
use crate::policy::failures::scopes::Scopes;
use crate::policy::failures::ticket::Role;
use crate::policy::limits::demand::{Demand, Slots};
use crate::policy::sizing::deferral::MOST_READY;
use crate::policy::sizing::keeping::{MOST_WAITING, Occasion, SPARE_AFTER};

/// A message from a later version is hidden for this long, for a later worker to find.
const LEFT_FOR_NEWER: Duration = secs(900);
/// A job that was drawn and has not started after this long gives way to another.
const DRAW_LASTS: Duration = secs(2);

/// What wakes the scheduler.
pub enum News {
    Cleared(Key, Result<Clearance>),
    Cancelled(cancellations::Reading),
    Claimed(claims::News),
    /// Some tenant queue's allowance or credentials have changed.
    Changed,
}

/// How things stood when the loop last turned.
#[derive(Clone, Copy)]
pub struct Situation {
    pub outlook: Outlook,
    pub slots: Slots,
    /// How many jobs should be ready.
    pub keep: usize,
    /// Whether the whole API gets only probes, and whether controls or probes may soon be drawn for it.
    is_probing: bool,
    is_drawing: bool,
    now: Time,
}

impl Situation {
    /// Whether nothing but a probe will be sent for a while.
    fn is_paused(&self) -> bool {
        self.outlook
            .blocker
            .is_some_and(|blocker| blocker != Blocker::InFlight)
            || self.is_probing
    }
}

/// Gives tenant queues their turns, one job at a time.
pub struct Scheduler {
    gate: Arc<Gate>,
    handler: Arc<dyn Handler>,
    capacity: Capacity,
    sizing: Sizing,
    /// When that last heard of a reply, and how often it has shrunk.
    sized_at: Time,
    shrinks: u32,
    queues: TenantQueues,
    departures: Departures,
    cancellations: Cancellations,
    preparations: Preparations,
    pub claims: Claims,
    /// Set once a job has had a tenant or a route.
    sorting: Option<Sorting>,
    situation: Situation,
    /// The tenant queue whose job starts next, if one can.
    turn: Option<Key>,
    /// The tenant queue that holds the whole API's next control or probe, and since when.
    drawn: Option<(Key, Time)>,
    last_sent_at: Time,
    /// When a job last went back only so that its position is stored.
    position_sent_at: Time,
    /// When the jobs that the last probe was drawn from are back from the queue.
    window_returns_by: Time,
    next_sweep: Time,
}

impl Scheduler {
    pub fn new(settings: &Settings, parts: &Parts) -> Scheduler {
        let now = parts.meter.clock.now();
        Scheduler {
            gate: parts.gate.clone(),
            handler: parts.handler.clone(),
            queues: TenantQueues::new(),
            capacity: parts.gate.limiter.settings().capacity(settings.bulk),
            sizing: Sizing::up_to(settings.bulk),
            sized_at: Time::NEVER,
            shrinks: 0,
            departures: Departures::new(parts.queue.clone(), settings.timeout),
            cancellations: Cancellations::new(parts.cancellations.clone()),
            preparations: Preparations::new(parts.handler.clone()),
            claims: Claims::new(parts.journal.clone(), settings.order),
            sorting: None,
            situation: Situation {
                outlook: parts.gate.limiter.outlook(now),
                slots: Slots::default(),
                keep: 0,
                is_probing: false,
                is_drawing: false,
                now,
            },
            turn: None,
            drawn: None,
            last_sent_at: Time(0),
            position_sent_at: Time(0),
            window_returns_by: Time(0),
            next_sweep: now,
        }
    }

    pub fn jobs(&self) -> usize {
        self.queues.total.jobs() + self.departures.waiting.len()
    }

    pub fn queues(&self) -> &TenantQueues {
        &self.queues
    }

    pub fn situation(&self) -> Situation {
        self.situation
    }

    pub fn next_departure(&mut self) -> Option<Departure> {
        let departure = self.departures.waiting.pop_front()?;
        if let Departure::Returned { job, .. }
        | Departure::Cancelled(job)
        | Departure::Replaced(job) = &departure
        {
            self.claims.give_up(job.number);
        }
        Some(departure)
    }

    /// A job that is on its way through the queue with its position may be all that there is to send.
    pub fn awaits_own_return(&self, now: Time) -> bool {
        self.queues.total.ready.requests == 0 && now - self.position_sent_at < secs(1)
    }

    /// What more the judge will hear of `owner`, from the jobs in hand.
    pub fn pending(&self, owner: &Owner, now: Time) -> Pending {
        let (untried, open, away) = match owner {
            None => (
                self.queues.total.fresh.requests + self.queues.total.gathering.requests,
                self.situation.slots.busy,
                0,
            ),
            Some(_) => {
                self.queues
                    .of_tenant(owner)
                    .fold((0, 0, 0), |(untried, open, away), (_, queue)| {
                        (
                            untried + queue.received.len() + queue.gathering.len(),
                            open + queue.open,
                            away + if queue.is_probing { queue.away } else { 0 },
                        )
                    })
            }
        };
        // Just after a send the hand may be empty only because the next receive is on its way.
        let is_flowing = now - self.last_sent_at < ms(500) || now < self.window_returns_by;
        match (untried, open) {
            // In an outage most of a tenant's jobs wait in the queue. They may be cancelled, or go to another worker.
            (0, _) if away > 0 => Pending::Elsewhere,
            (0, 0) if !is_flowing => Pending::Nothing,
            (0, _) => Pending::Replies,
            _ => Pending::Sends,
        }
    }

    fn routes_of(&self, job: &Held, hop: &Hop) -> Routes {
        let limits = self.gate.limiter.settings();
        limits.routes_of(|| self.handler.destination(job, hop))
    }

    pub fn admit(&mut self, mut jobs: Vec<Held>, now: Time) {
        for job in &mut jobs {
            job.routes = self.routes_of(job, &Hop::default());
        }
        self.look_at_order(&jobs);
        for job in jobs.into_iter().map(Arc::new) {
            self.cancellations.notice(&job);
            let too_costly = || {
                self.gate
                    .limiter
                    .settings()
                    .refusal(job.least_cost())
                    .filter(|_| job.is_charged())
            };
            if let Some(Ok(result)) = job.message.answer.as_deref().map(Record::parse) {
                self.departures
                    .waiting
                    .push_back(Departure::Ended(Ended::like(job, result)));
                continue;
            }
            let departure = match job.refusal.clone().or_else(too_costly) {
                _ if job.message.is_too_new => Departure::Returned {
                    job,
                    due: now + LEFT_FOR_NEWER,
                },
                _ if self.cancellations.covers(&job) => Departure::Cancelled(job),
                Some(error) => Departure::Ended(Ended::unsent(job, error)),
                None if job.parts.is_some() => Departure::Replaced(job),
                None => match writes::known_refusal(&job) {
                    Some(refusal) => writes::refused(job, &refusal),
                    None => {
                        self.claims.admit(&job);
                        self.welcome_back(&job);
                        self.gather(Request::new(job, now));
                        continue;
                    }
                },
            };
            self.departures.waiting.push_back(departure);
        }
    }

    pub fn take_cancellations(&mut self, reading: cancellations::Reading) -> Result<()> {
        self.cancellations.take(reading)?;
        let cancelled = self.queues.take_out(|job| self.cancellations.covers(job));
        self.departures
            .waiting
            .extend(cancelled.into_iter().map(Departure::Cancelled));
        Ok(())
    }

    /// One of the tenant queue's requests has ended.
    pub fn answered(&mut self, key: &Key, took: Duration) {
        self.queues.touch(key).answered(took);
    }

    pub fn take_back(&mut self, mut onward: Onward, now: Time) {
        // A redirect, a poll or a page may be for another route.
        if let Some(request) = onward.request() {
            request.set_routes(self.routes_of(request.first(), &request.hop));
            if !request.key().is_api() {
                self.sorting.get_or_insert_default();
            }
        }
        match onward {
            Onward::Departs(departure) => self.departures.waiting.push_back(departure),
            Onward::AtOnce(request) => self.queues.touch(&request.key()).ahead.push_front(request),
            Onward::Throttled(place, request) => self
                .queues
                .touch(&request.key())
                .place(request.ready_from(now), place),
            Onward::Retry { request, due } => {
                let going_round = self.queues.going_round(&request.key());
                self.defer(request, Occasion::Retry { due, going_round }, due, now);
            }
            Onward::NewStep { request, due } => {
                // It may have to go again from this hand, if the queue has no room for its stamp.
                request.jobs().iter().for_each(|job| self.claims.admit(job));
                self.defer(request, Occasion::Unwanted, due, now);
            }
            Onward::NextPage(mut request) => {
                request.paged_at.get_or_insert(now);
                let queue = self.queues.touch(&request.key());
                if self
                    .departures
                    .goes_back(&request, Occasion::Ready { is_spare: false }, now)
                {
                    self.position_sent_at = now;
                    self.departures.give_back(queue, request, now);
                } else {
                    queue.received.push_back(request.ready_from(now));
                }
            }
        }
    }

    /// The request goes again at `due`, from its tenant queue or from the queue.
    fn defer(&mut self, request: Request, occasion: Occasion, due: Time, now: Time) {
        let queue = self.queues.touch(&request.key());
        if self.departures.goes_back(&request, occasion, now) {
            self.departures.give_back(queue, request, due);
        } else {
            queue.waiting.push(request, due);
        }
    }

    /// For a worker that is retiring or stopping.
    pub fn give_all_back(&mut self, occasion: Occasion, now: Time) {
        self.queues.touch_all(|_, queue| {
            let requests = queue.take_all(|it| self.departures.goes_back(it, occasion, now));
            self.departures.give_all_back(queue, requests);
        });
    }

    /// Takes in how the limits and the circuit breakers stand, and finds whose turn it is.
    pub fn look_around(&mut self, slots: Slots, scopes: &Scopes, now: Time) {
        let is_probing = scopes.outage(&None, now).is_some();
        let is_drawing = scopes.draws_soon(now);
        self.situation = Situation {
            outlook: self.gate.limiter.outlook(now),
            slots: self.within_window(slots, now),
            keep: 0,
            is_probing,
            is_drawing,
            now,
        };
        self.situation.keep = self.jobs_to_keep();
        if now >= self.next_sweep {
            self.next_sweep = now + ms(500);
            self.sweep();
        }
        if self.sorting.is_some() {
            for key in self.gate.limiter.take_changed() {
                self.queues.touch_under(&key);
            }
        }
        self.queues.offer_booking_turns(self.situation.keep);
        self.queues.touch(&Key::API);
        for key in self.queues.take_touched(now) {
            self.arrange(key, scopes);
        }
        self.draw(scopes);
        self.preparations.call(now);
    }

    fn jobs_to_keep(&self) -> usize {
        let Situation {
            slots,
            outlook,
            now,
            ..
        } = self.situation;
        if slots.free() == 0 && now - self.last_sent_at >= SPARE_AFTER {
            return 0;
        }
        // In a pause, one job shows the limiter that there is work, and is ready when the wait ends.
        slots.jobs_to_keep_ready(if self.situation.is_paused() {
            1.0
        } else {
            outlook.own_per_second
        })
    }

    /// Hands back the jobs that have waited long here, where other workers could take them.
    /// Those that were fetched to draw from go too, since others need them to tell an outage from bad rows.
    fn sweep(&mut self) {
        let Situation { keep, now, .. } = self.situation;
        let is_stuck = keep == 0 || self.situation.is_paused();
        let reserved = self.situation.outlook.reserved;
        let mut unspent = if is_stuck { keep } else { keep.max(reserved) };
        self.queues.touch_all(|key, queue| {
            // Other jobs may be waiting for their tenant or their route, which no other worker could help.
            let kept = if is_stuck || key.is_api() {
                unspent
            } else {
                usize::MAX
            };
            let goes_back = |request: &Request, is_spare: bool| {
                self.departures
                    .goes_back(request, Occasion::Ready { is_spare }, now)
            };
            let mut requests = queue.take_ready_past(kept, |it| goes_back(it, true));
            requests.extend(queue.take_all(|it| goes_back(it, false)));
            unspent = unspent.saturating_sub(queue.ready().requests);
            self.departures.give_all_back(queue, requests);
        });
    }

    /// Draws the whole API's next control or probe from all the tenant queues, if one is due.
    fn draw(&mut self, scopes: &Scopes) {
        let now = self.situation.now;
        let is_waiting = |(key, at): &(Key, Time)| {
            now - *at < DRAW_LASTS && self.queues.get(key).is_some_and(TenantQueue::has_drawn)
        };
        let Some(draw) = scopes
            .draw(&None, now)
            .filter(|_| !self.drawn.as_ref().is_some_and(is_waiting))
        else {
            return;
        };
        let best = |(key, queue, load): (&Key, &TenantQueue, &Load)| {
            let own = key
                .tenant
                .is_some()
                .then(|| &scopes.of(&key.tenant).breaker);
            // A tenant in an outage draws its own probes.
            if load.sendable.soon == 0 || own.is_some_and(|own| own.outage().is_some()) {
                return None;
            }
            let is_failing = own.is_some_and(|own| own.trouble().is_some());
            Some((queue.best(draw, is_failing)?, key.clone()))
        };
        if let Some(((_, number), key)) = self.queues.iter().filter_map(best).max() {
            self.queues.touch(&key).draw(number);
            self.drawn = Some((key, now));
            for key in self.queues.take_touched(now) {
                self.arrange(key, scopes);
            }
        }
    }

    /// For each of the queue's priorities.
    pub fn prefetches(&self, is_open: bool) -> [Prefetch; 2] {
        let Situation {
            keep, is_drawing, ..
        } = self.situation;
        let is_paused = self.situation.is_paused();
        let total = self.queues.total;
        let have = if is_paused {
            total.fresh.requests
        } else {
            total.sendable.fresh
        };
        // Only jobs that cannot go back get past `MOST_WAITING`.
        let is_full = total.going_round >= 2 * MOST_WAITING
            || (self.sorting.is_some() && (total.ready + total.deferred).requests >= MOST_READY);
        let for_draws = if is_drawing {
            WINDOW.saturating_sub(total.fresh.requests)
        } else {
            0
        };
        let for_tenants = self
            .sorting
            .as_ref()
            .filter(|_| !is_paused)
            .map_or(0, Sorting::lookahead);
        let want = match for_draws.max(for_tenants) {
            _ if !is_open || is_full || keep == 0 => 0,
            // A file is read when half the hand is gone, by when one tenant's part of it may be all gone.
            0 if !self.departures.is_shared() && total.fresh.requests > have => 2 * keep,
            0 => keep,
            beyond => keep.max(have + beyond),
        };
        [
            Prefetch {
                priority: Priority::Usual,
                want: want * self.sizing.jobs,
                have: self.worth(have),
                is_drawn: is_drawing,
            },
            Prefetch {
                priority: Priority::Urgent,
                want: want.min(keep) * self.sizing.jobs,
                have: total.sendable.urgent * self.sizing.jobs,
                is_drawn: false,
            },
        ]
    }

    /// Says what could start, so that just enough connections are dialed and ticks reserved.
    pub fn announce(&mut self, may_start: bool) {
        let Situation {
            slots,
            outlook,
            is_probing,
            now,
            ..
        } = self.situation;
        let may_start = may_start && self.cancellations.is_fresh(now);
        self.turn = self.queues.whose_turn().filter(|_| may_start);
        let Sendable {
            now: startable,
            cost,
            soon,
            ..
        } = self.queues.total.sendable;
        let demand = self
            .next_request()
            .map_or(Demand::none(slots), |next| Demand {
                jobs: if is_probing { 1 } else { startable },
                next_cost: next.cost(),
                total_cost: next.cost().max(cost as u64),
                slots,
            });
        let is_paused = self.situation.is_paused();
        let pool = self.handler.pool(None);
        if let Some(pool) = &pool {
            let is_early = self.next_request().is_some_and(|next| self.is_early(next));
            let most = match () {
                () if is_early => 0,
                () if is_paused => 1,
                () => slots.free(),
            };
            // A tenant or a route lets its jobs go one at a time, which is too late to dial for them.
            let looks_ahead = self.sorting.is_some() && may_start && !is_probing;
            pool.expect(Starts {
                jobs: most.min(if looks_ahead { soon } else { demand.jobs }),
                per_second: outlook.whole_per_second,
            });
        }
        // Ticks that were reserved during the first handshake would be lost to the whole fleet.
        let is_cold = !is_paused && pool.is_some_and(|pool| pool.is_cold());
        let demand = if is_cold { Demand::none(slots) } else { demand };
        self.gate.expect_jobs(demand, !self.write_awaits_quota());
    }

    /// Whether a job could start now, were it not for the limits.
    pub fn awaits_permit(&self) -> bool {
        self.next_request().is_some() && self.situation.slots.free() > 0
    }

    /// In an outage, only one that was drawn.
    fn next_request(&self) -> Option<&Request> {
        let next = self.queues.get(self.turn.as_ref()?)?.next();
        next.filter(|next| next.is_drawn || !self.situation.is_probing)
    }

    /// Makes the calls that are due. Returns when a tenant queue, a probe or another call next is.
    pub fn call(&mut self, holds_jobs: bool, scopes: &Scopes, now: Time) -> Time {
        let send = Some(scopes.next_send(&Key::API, Role::Request, now)).filter(|send| *send > now);
        let sweep = Some(self.next_sweep).filter(|_| self.queues.count() > 1);
        let next = self
            .queues
            .next_alarm()
            .min(self.cancellations.call(holds_jobs, now))
            .min(self.claim_next(now))
            .min(self.claims.call(now));
        send.into_iter().chain(sweep).fold(next, Time::min)
    }

    /// Dropping the future takes nothing, and loses nothing.
    pub async fn news(&mut self) -> News {
        let next = self.next_request();
        let could_start =
            self.awaits_permit() && next.is_some_and(|next| self.may_ask_for_permit(next));
        let idleness = next.and_then(|next| self.idleness(next));
        let queue = self
            .turn
            .as_ref()
            .and_then(|key| self.queues.get(key))
            .filter(|_| could_start);
        let owner = tokio::select! {
            biased;
            owner = self.preparations.next() => owner,
            reading = self.cancellations.calls.answer() => return News::Cancelled(reading),
            news = self.claims.calls.answer() => return News::Claimed(news),
            () = self.gate.limiter.changed(), if self.sorting.is_some() => return News::Changed,
            cleared = clearance(queue, idleness, &*self.handler, &self.gate) => return cleared,
        };
        self.queues.touch_under(&Key::of_tenant(owner));
        News::Changed
    }

    /// The tenant queue has had its turn. Returns its first request with jobs that are still ours,
    /// if that is claimed and costs no more than was paid.
    pub fn dispatch(
        &mut self,
        key: &Key,
        paid: u64,
        leases: &mut Leases,
        now: Time,
    ) -> Option<Request> {
        self.queues.end_turn();
        self.queues.yield_booking_turn(key);
        let queue = self.queues.touch(key);
        let is_gone =
            |job: &Held| leases.has_lapsed(&job.message.id, now) || self.cancellations.covers(job);
        let is_claimed =
            |next: &Request| next.jobs().iter().all(|job| self.claims.lets_go(job, now));
        let can_take = |next: &Request| {
            (next.cost() <= paid && is_claimed(next)) || next.jobs().iter().all(|job| is_gone(job))
        };
        let mut gone = Vec::new();
        let request = std::iter::from_fn(|| queue.take_next_if(can_take))
            .find_map(|request| request.without(is_gone, &mut gone));
        for job in gone {
            if self.cancellations.covers(&job) {
                self.departures.waiting.push_back(Departure::Cancelled(job));
                continue;
            }
            of_job!(
                warn,
                job.about(),
                "a lease lapsed before its job could start, so the queue will deliver it again"
            );
            leases.end(&job.message.id);
            self.claims.give_up(job.number);
        }
        let mut request = request?;
        request.jobs().iter().for_each(|job| self.claims.sent(job));
        request.has_room = false;
        request.is_loose = false;
        self.sized_at = self.sized_at.min(now);
        request.stamps().for_each(|stamp| stamp.deferrals = 0);
        queue.open += 1;
        queue.last_sent_at = now;
        self.last_sent_at = now;
        if self.situation.is_probing && self.queues.total.fresh.requests >= WINDOW {
            self.move_window(now);
        }
        Some(request)
    }

    /// The jobs that a probe was drawn from go to the back of the queue, in case the good ones are behind them.
    fn move_window(&mut self, now: Time) {
        self.window_returns_by = now + secs(3);
        self.queues.touch_all(|_, queue| {
            let can_go = |it: &Request| {
                !it.is_urgent() && self.departures.goes_back(it, Occasion::Unwanted, now)
            };
            for request in queue.received.take_past(0, can_go) {
                self.departures.give_back(queue, request, now + secs(1));
            }
        });
    }
}

/// Never ends without a tenant queue that has a job.
async fn clearance(
    queue: Option<&TenantQueue>,
    idleness: Option<Idleness>,
    handler: &dyn Handler,
    gate: &Gate,
) -> News {
    let Some((queue, next)) = queue.and_then(|queue| Some((queue, queue.next()?))) else {
        return std::future::pending().await;
    };
    let pool = handler.pool(next.owner().as_ref());
    let wanted = PermitRequest {
        cost: next.cost(),
        key: next.key(),
        pool,
        connects_first: false,
        new_since: next.hop.stale_at,
        idleness,
        can_ask_again: next.hop.can_ask_again(),
    };
    let cleared = match &queue.keyless {
        Some(failure) => Ok(Clearance::Barred(failure.clone())),
        None => gate.clear_job(wanted).await,
    };
    News::Cleared(next.key(), cleared)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::clock::Clock;
    use crate::engine::handler::Summary;
    use crate::engine::meter::Meter;
    use crate::model::message::Message;
    use crate::sim::fleet::Fleet;

    #[tokio::test(start_paused = true)]
    async fn a_job_whose_lease_lapsed_in_hand_leaves_its_permit_to_the_next() {
        let fleet = Fleet::new("1/h", 10);
        let now = fleet.now();
        let plan = fleet.blueprint(Meter::new(Clock::starting_at(now)), Default::default());
        let parts = Parts {
            queue: plan.queue,
            gate: Gate::new(
                fleet.limiter().0,
                Default::default(),
                Role::Request,
                plan.meter.clone(),
            ),
            handler: plan.handler,
            sink: None,
            cancellations: None,
            journal: plan.sharing.journal(&plan.meter),
            meter: plan.meter,
        };
        let mut scheduler = Scheduler::new(&plan.settings, &parts);
        let mut leases = Leases::new(parts.queue);
        for (id, leased_at) in [("lapsed", now - secs(60)), ("ours", now)] {
            let message = Message::new(id.into(), String::new(), None);
            leases.begin(&message, leased_at);
            scheduler.admit(
                vec![Held::new(
                    0,
                    message,
                    Summary::default(),
                    &Default::default(),
                    now,
                )],
                now,
            );
        }
        let request = scheduler.dispatch(&Key::API, 1, &mut leases, now).unwrap();
        assert_eq!(
            (
                &*request.first().message.id,
                scheduler.queues.touch(&Key::API).ready().jobs
            ),
            ("ours", 0)
        );
    }
}
