//! Every tenant queue, and whose turn it is. A step looks only at the tenant queues that something has touched.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use derive_more::{Add, Sub};

use super::request::Request;
use super::requests::Counts;
use super::tenant_queue::TenantQueue;
use crate::engine::handler::Held;
use crate::model::key::Key;
use crate::model::tenant::Owner;
use crate::model::time::Time;

/// What a tenant queue holds, or all of them do. A plain number counts requests, unless it says otherwise.
#[derive(Clone, Copy, Default, Add, Sub)]
pub struct Load {
    pub ready: Counts,
    pub fresh: Counts,
    pub gathering: Counts,
    pub deferred: Counts,
    pub going_round: usize,
    /// Tenant queues with a request that is ready, and with one that is ready or running.
    pub busy_queues: usize,
    pub working_queues: usize,
    pub sendable: Sendable,
    /// Jobs that are not worth waiting for: held, and back in the queue.
    pub hopeless: usize,
    pub hopeless_away: usize,
}

/// The part of a load that the limits and the circuit breakers let go.
#[derive(Clone, Copy, Default, Add, Sub)]
pub struct Sendable {
    pub now: usize,
    /// Of those.
    pub cost: usize,
    /// Could start within about a second, if only as a control or a probe.
    pub soon: usize,
    /// These could start as soon, and are of one kind each.
    pub fresh: usize,
    pub urgent: usize,
    /// Their sends are booked, or being booked.
    pub booked: usize,
}

impl Load {
    pub fn of(queue: &TenantQueue, sendable: Sendable, is_hopeless: bool) -> Load {
        let ready = queue.ready();
        let mut load = Load {
            ready,
            fresh: queue.fresh(),
            gathering: queue.gathering.counts(),
            deferred: queue.deferred(),
            going_round: queue.going_round(),
            busy_queues: usize::from(ready.requests > 0),
            working_queues: usize::from(ready.requests + queue.open > 0),
            sendable,
            ..Load::default()
        };
        if is_hopeless {
            load.hopeless = load.jobs();
            load.hopeless_away = queue.away;
        }
        load
    }

    pub fn jobs(&self) -> usize {
        self.unsent().jobs + self.deferred.jobs
    }

    /// What is ready, or soon will be.
    pub fn unsent(&self) -> Counts {
        self.ready + self.gathering
    }
}

/// In a fleet, tenant queues book sends only for the jobs that could start soon, and take turns at that.
#[derive(Clone, Copy, PartialEq, Eq)]
enum BookingTurn {
    Unwanted,
    Awaited,
    Taken,
}

struct Entry {
    queue: TenantQueue,
    /// As it was last updated.
    load: Load,
    alarm: Time,
    is_touched: bool,
    has_turn: bool,
    booking: BookingTurn,
}

pub struct TenantQueues {
    entries: BTreeMap<Key, Box<Entry>>,
    touched: Vec<Key>,
    alarms: BTreeSet<(Time, Key)>,
    turns: VecDeque<Key>,
    waiting_to_book: VecDeque<Key>,
    pub total: Load,
}

impl TenantQueues {
    pub fn new() -> TenantQueues {
        let mut queues = TenantQueues {
            entries: BTreeMap::new(),
            touched: Vec::new(),
            alarms: BTreeSet::new(),
            turns: VecDeque::new(),
            waiting_to_book: VecDeque::new(),
            total: Load::default(),
        };
        queues.touch(&Key::API);
        queues
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }

    pub fn get(&self, key: &Key) -> Option<&TenantQueue> {
        self.entries.get(key).map(|entry| &entry.queue)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Key, &TenantQueue, &Load)> {
        self.entries
            .iter()
            .map(|(key, entry)| (key, &entry.queue, &entry.load))
    }

    /// A tenant's own, and one for each set of routes that it has requests for.
    pub fn of_tenant(&self, owner: &Owner) -> impl Iterator<Item = (&Key, &TenantQueue)> {
        let from_its_first = self.entries.range(Key::of_tenant(owner.clone())..);
        from_its_first
            .take_while(move |(key, _)| key.tenant == *owner)
            .map(|(key, entry)| (key, &entry.queue))
    }

    /// Touches those that are under this key's limits.
    pub fn touch_under(&mut self, part: &Key) {
        let under: Vec<_> = match part.only_route() {
            Some(_) => self
                .entries
                .keys()
                .filter(|key| key.routes.include(part.routes))
                .cloned()
                .collect(),
            None => self
                .of_tenant(&part.tenant)
                .map(|(key, _)| key.clone())
                .collect(),
        };
        under.iter().for_each(|key| _ = self.touch(key));
    }

    /// Opens the tenant queue if need be. It must be updated before the totals are right again.
    pub fn touch(&mut self, key: &Key) -> &mut TenantQueue {
        let entry = self.entries.entry(key.clone()).or_insert_with(|| {
            Box::new(Entry {
                queue: TenantQueue::default(),
                load: Load::default(),
                alarm: Time::NEVER,
                is_touched: false,
                has_turn: false,
                booking: BookingTurn::Unwanted,
            })
        });
        if !std::mem::replace(&mut entry.is_touched, true) {
            self.touched.push(key.clone());
        }
        &mut entry.queue
    }

    pub fn touch_all(&mut self, mut change: impl FnMut(&Key, &mut TenantQueue)) {
        for (key, entry) in &mut self.entries {
            change(key, &mut entry.queue);
            if !std::mem::replace(&mut entry.is_touched, true) {
                self.touched.push(key.clone());
            }
        }
    }

    /// Takes the jobs that are `unwanted` out of the requests that are not running.
    pub fn take_out(&mut self, unwanted: impl Fn(&Held) -> bool) -> Vec<Arc<Held>> {
        let mut taken = Vec::new();
        self.touch_all(|_, queue| {
            for request in queue.take_all(|request| request.jobs().iter().any(|job| unwanted(job)))
            {
                let due = request.ready_at;
                if let Some(rest) = request.without(&unwanted, &mut taken) {
                    queue.waiting.push(rest, due);
                }
            }
        });
        taken
    }

    /// The requests that are likely to be among the next `most` to start.
    pub fn upcoming(&self, most: usize) -> impl Iterator<Item = &Request> {
        let each = most.div_ceil(self.turns.len().max(1));
        let entries = self.turns.iter().filter_map(|key| self.entries.get(key));
        let entries = entries
            .filter(|entry| entry.load.sendable.now > 0)
            .take(most);
        entries.flat_map(move |entry| entry.queue.upcoming(each.min(entry.load.sendable.now)))
    }

    /// With those whose alarm has rung, oldest job first, since they take their turns in this order. Each must be updated.
    pub fn take_touched(&mut self, now: Time) -> Vec<Key> {
        while let Some((_, key)) = self
            .alarms
            .first()
            .filter(|(alarm, _)| *alarm <= now)
            .cloned()
        {
            self.alarms.pop_first();
            self.touch(&key);
        }
        let mut touched = std::mem::take(&mut self.touched);
        touched.sort_by_cached_key(|key| {
            self.entries[key]
                .queue
                .next()
                .map(|next| next.first().number)
        });
        touched
    }

    /// The requests that wait for a retry, with this tenant queue's as they are now.
    pub fn going_round(&self, key: &Key) -> usize {
        let total = self.total.going_round;
        self.entries.get(key).map_or(total, |entry| {
            total - entry.load.going_round + entry.queue.going_round()
        })
    }

    /// A tenant queue that can start a job joins the end of the turns, or their front if the job is urgent or drawn.
    pub fn update(&mut self, key: Key, load: Load, alarm: Time) {
        let entry = self.entries.get_mut(&key).expect("it was touched");
        entry.is_touched = false;
        self.total = self.total - std::mem::replace(&mut entry.load, load) + load;
        self.alarms
            .remove(&(std::mem::replace(&mut entry.alarm, alarm), key.clone()));
        if alarm != Time::NEVER {
            self.alarms.insert((alarm, key.clone()));
        }
        if load.sendable.now == 0 {
            return;
        }
        let had_turn = std::mem::replace(&mut entry.has_turn, true);
        if load.sendable.urgent > 0 || entry.queue.has_drawn() {
            self.turns.retain(|other| !had_turn || *other != key);
            self.turns.push_front(key);
        } else if !had_turn {
            self.turns.push_back(key);
        }
    }

    /// For one that holds no job, and is not the whole API's.
    pub fn close(&mut self, key: Key) {
        self.update(key.clone(), Load::default(), Time::NEVER);
        if self
            .entries
            .remove(&key)
            .is_some_and(|entry| entry.has_turn)
        {
            self.turns.retain(|other| *other != key);
        }
    }

    /// Returns how many of the tenant queue's `jobs` it may book sends for, where all tenant queues should book about `keep`.
    pub fn ask_to_book(&mut self, key: &Key, jobs: usize, keep: usize) -> usize {
        let entry = self.entries.get_mut(key).expect("it was touched");
        let is_contested = !self.waiting_to_book.is_empty();
        let goes_first = entry
            .queue
            .next()
            .is_some_and(|next| next.is_drawn || next.is_urgent());
        entry.booking = match entry.booking {
            _ if goes_first && jobs > 0 => BookingTurn::Taken,
            BookingTurn::Awaited => BookingTurn::Awaited,
            _ if jobs == 0 => BookingTurn::Unwanted,
            BookingTurn::Unwanted if is_contested || self.total.sendable.booked >= keep => {
                self.waiting_to_book.push_back(key.clone());
                BookingTurn::Awaited
            }
            BookingTurn::Unwanted | BookingTurn::Taken => BookingTurn::Taken,
        };
        let share = if is_contested {
            keep.div_ceil(self.total.busy_queues.max(1))
        } else {
            keep
        };
        if entry.booking == BookingTurn::Taken {
            jobs.min(share)
        } else {
            0
        }
    }

    pub fn offer_booking_turns(&mut self, keep: usize) {
        for _ in self.total.sendable.booked..keep {
            let Some(key) = self.waiting_to_book.pop_front() else {
                return;
            };
            if let Some(entry) = self.entries.get_mut(&key) {
                entry.booking = BookingTurn::Taken;
                self.touch(&key);
            }
        }
    }

    /// The tenant queue has had a turn. It gives way if others are waiting.
    pub fn yield_booking_turn(&mut self, key: &Key) {
        if let Some(entry) = self.entries.get_mut(key)
            && entry.booking == BookingTurn::Taken
            && !self.waiting_to_book.is_empty()
        {
            entry.booking = BookingTurn::Unwanted;
        }
    }

    pub fn next_alarm(&self) -> Time {
        self.alarms.first().map_or(Time::NEVER, |(alarm, _)| *alarm)
    }

    /// Passes over the tenant queues that can no longer start a job.
    pub fn whose_turn(&mut self) -> Option<Key> {
        while self.entries[self.turns.front()?].load.sendable.now == 0 {
            self.end_turn();
        }
        self.turns.front().cloned()
    }

    pub fn end_turn(&mut self) {
        if let Some(entry) = self
            .turns
            .pop_front()
            .and_then(|key| self.entries.get_mut(&key))
        {
            entry.has_turn = false;
        }
    }
}
