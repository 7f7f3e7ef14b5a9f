//! Every lane, and whose turn it is. A step looks only at the lanes that something has touched.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use derive_more::{Add, Sub};

use super::lane::Lane;
use super::requests::Counts;
use crate::model::tenant::Owner;
use crate::model::time::Time;

/// What a lane holds, or all of them do. A plain number counts requests, unless it says otherwise.
#[derive(Clone, Copy, Default, Add, Sub)]
pub struct Load {
    pub ready: Counts,
    pub fresh: Counts,
    pub gathering: Counts,
    pub deferred: Counts,
    pub going_round: usize,
    /// Lanes with a request that is ready, and with one that is ready or running.
    pub busy_lanes: usize,
    pub working_lanes: usize,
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
    /// The rest could start within about a second.
    pub fresh: usize,
    pub urgent: usize,
    /// As a control or a probe.
    pub drawable: usize,
    /// Their sends are booked, or being booked.
    pub booked: usize,
}

impl Load {
    pub fn of(lane: &Lane, sendable: Sendable, is_hopeless: bool) -> Load {
        let ready = lane.ready();
        let mut load = Load {
            ready,
            fresh: lane.fresh(),
            gathering: lane.gathering.counts(),
            deferred: lane.deferred(),
            going_round: lane.going_round(),
            busy_lanes: usize::from(ready.requests > 0),
            working_lanes: usize::from(ready.requests + lane.open > 0),
            sendable,
            ..Load::default()
        };
        if is_hopeless {
            load.hopeless = load.jobs();
            load.hopeless_away = lane.away;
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

/// In a fleet, lanes book sends only for the jobs that could start soon, and take turns at that.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Seat {
    Unwanted,
    Awaited,
    Taken,
}

struct Entry {
    lane: Lane,
    /// As it was last updated.
    load: Load,
    alarm: Time,
    is_touched: bool,
    has_turn: bool,
    seat: Seat,
}

pub struct Lanes {
    entries: BTreeMap<Owner, Box<Entry>>,
    touched: Vec<Owner>,
    alarms: BTreeSet<(Time, Owner)>,
    turns: VecDeque<Owner>,
    unseated: VecDeque<Owner>,
    pub total: Load,
}

impl Lanes {
    pub fn new() -> Lanes {
        let mut lanes = Lanes {
            entries: BTreeMap::new(),
            touched: Vec::new(),
            alarms: BTreeSet::new(),
            turns: VecDeque::new(),
            unseated: VecDeque::new(),
            total: Load::default(),
        };
        lanes.touch(&None);
        lanes
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }

    pub fn get(&self, owner: &Owner) -> Option<&Lane> {
        self.entries.get(owner).map(|entry| &entry.lane)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Owner, &Lane, &Load)> {
        self.entries
            .iter()
            .map(|(owner, entry)| (owner, &entry.lane, &entry.load))
    }

    /// Opens the lane if need be. It must be updated before the totals are right again.
    pub fn touch(&mut self, owner: &Owner) -> &mut Lane {
        let entry = self.entries.entry(owner.clone()).or_insert_with(|| {
            Box::new(Entry {
                lane: Lane::default(),
                load: Load::default(),
                alarm: Time::NEVER,
                is_touched: false,
                has_turn: false,
                seat: Seat::Unwanted,
            })
        });
        if !std::mem::replace(&mut entry.is_touched, true) {
            self.touched.push(owner.clone());
        }
        &mut entry.lane
    }

    pub fn touch_all(&mut self, mut change: impl FnMut(&Owner, &mut Lane)) {
        for (owner, entry) in &mut self.entries {
            change(owner, &mut entry.lane);
            if !std::mem::replace(&mut entry.is_touched, true) {
                self.touched.push(owner.clone());
            }
        }
    }

    /// With those whose alarm has rung, oldest job first, since they take their turns in this order. Each must be updated.
    pub fn take_touched(&mut self, now: Time) -> Vec<Owner> {
        while let Some((_, owner)) = self
            .alarms
            .first()
            .filter(|(alarm, _)| *alarm <= now)
            .cloned()
        {
            self.alarms.pop_first();
            self.touch(&owner);
        }
        let mut touched = std::mem::take(&mut self.touched);
        touched.sort_by_cached_key(|owner| {
            self.entries[owner]
                .lane
                .next()
                .map(|next| next.first().number)
        });
        touched
    }

    /// The requests that wait for a retry, with this lane's as they are now.
    pub fn going_round(&self, owner: &Owner) -> usize {
        let total = self.total.going_round;
        self.entries.get(owner).map_or(total, |entry| {
            total - entry.load.going_round + entry.lane.going_round()
        })
    }

    /// A lane that can start a job joins the end of the turns, or their front if the job is urgent or drawn.
    pub fn update(&mut self, owner: Owner, load: Load, alarm: Time) {
        let entry = self.entries.get_mut(&owner).expect("it was touched");
        entry.is_touched = false;
        self.total = self.total - std::mem::replace(&mut entry.load, load) + load;
        self.alarms
            .remove(&(std::mem::replace(&mut entry.alarm, alarm), owner.clone()));
        if alarm != Time::NEVER {
            self.alarms.insert((alarm, owner.clone()));
        }
        if load.sendable.now == 0 {
            return;
        }
        let had_turn = std::mem::replace(&mut entry.has_turn, true);
        if load.sendable.urgent > 0 || entry.lane.has_drawn() {
            self.turns.retain(|other| !had_turn || *other != owner);
            self.turns.push_front(owner);
        } else if !had_turn {
            self.turns.push_back(owner);
        }
    }

    /// For a tenant's lane that holds no job.
    pub fn close(&mut self, owner: Owner) {
        self.update(owner.clone(), Load::default(), Time::NEVER);
        if self
            .entries
            .remove(&owner)
            .is_some_and(|entry| entry.has_turn)
        {
            self.turns.retain(|other| *other != owner);
        }
    }

    /// Returns how many of the lane's `jobs` it may book sends for, where all lanes should book about `keep`.
    pub fn ask_for_seat(&mut self, owner: &Owner, jobs: usize, keep: usize) -> usize {
        let entry = self.entries.get_mut(owner).expect("it was touched");
        let is_contested = !self.unseated.is_empty();
        let goes_first = entry
            .lane
            .next()
            .is_some_and(|next| next.is_drawn || next.is_urgent());
        entry.seat = match entry.seat {
            _ if goes_first && jobs > 0 => Seat::Taken,
            Seat::Awaited => Seat::Awaited,
            _ if jobs == 0 => Seat::Unwanted,
            Seat::Unwanted if is_contested || self.total.sendable.booked >= keep => {
                self.unseated.push_back(owner.clone());
                Seat::Awaited
            }
            Seat::Unwanted | Seat::Taken => Seat::Taken,
        };
        let share = if is_contested {
            keep.div_ceil(self.total.busy_lanes.max(1))
        } else {
            keep
        };
        if entry.seat == Seat::Taken {
            jobs.min(share)
        } else {
            0
        }
    }

    pub fn offer_seats(&mut self, keep: usize) {
        for _ in self.total.sendable.booked..keep {
            let Some(owner) = self.unseated.pop_front() else {
                return;
            };
            if let Some(entry) = self.entries.get_mut(&owner) {
                entry.seat = Seat::Taken;
                self.touch(&owner);
            }
        }
    }

    /// The lane has had a turn. It gives way if others are waiting.
    pub fn yield_seat(&mut self, owner: &Owner) {
        if let Some(entry) = self.entries.get_mut(owner)
            && entry.seat == Seat::Taken
            && !self.unseated.is_empty()
        {
            entry.seat = Seat::Unwanted;
        }
    }

    pub fn next_alarm(&self) -> Time {
        self.alarms.first().map_or(Time::NEVER, |(alarm, _)| *alarm)
    }

    /// Passes over the lanes that can no longer start a job.
    pub fn whose_turn(&mut self) -> Option<Owner> {
        while self.entries[self.turns.front()?].load.sendable.now == 0 {
            self.end_turn();
        }
        self.turns.front().cloned()
    }

    pub fn end_turn(&mut self) {
        if let Some(entry) = self
            .turns
            .pop_front()
            .and_then(|owner| self.entries.get_mut(&owner))
        {
            entry.has_turn = false;
        }
    }
}
