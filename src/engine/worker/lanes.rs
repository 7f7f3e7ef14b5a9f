//! Every lane, and whose turn it is. A step looks only at the lanes that something has touched.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::lane::{Census, Lane};
use crate::model::tenant::Owner;
use crate::model::time::Time;

/// What a lane holds, or all of them do. A company counts as one job, except in `census` and `hopeless`.
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub census: Census,
    pub ready: usize,
    /// Waiting for a retry or a place.
    pub deferred: usize,
    pub going_round: usize,
    /// New jobs, and those of them that could start within about a second.
    pub received: usize,
    pub promising: usize,
    pub urgent: usize,
    /// Ready jobs that a control or a probe could be drawn from.
    pub drawable: usize,
    /// Jobs that could start now, and their cost.
    pub startable: usize,
    pub cost: usize,
    /// Jobs whose sends are booked, or being booked.
    pub seated: usize,
    /// Lanes with a job that is ready, and with one that is ready or running.
    pub busy_lanes: usize,
    pub working_lanes: usize,
    /// Jobs that are not worth waiting for: in hand, and back in the queue.
    pub hopeless: usize,
    pub hopeless_away: usize,
}

impl Load {
    fn replace(&mut self, old: Load, new: Load) {
        let change = |part: fn(&Load) -> usize| part(self) - part(&old) + part(&new);
        *self = Load {
            census: Census {
                ready: change(|load| load.census.ready),
                deferred: change(|load| load.census.deferred),
                in_unfilled: change(|load| load.census.in_unfilled),
                unfilled: change(|load| load.census.unfilled),
            },
            ready: change(|load| load.ready),
            deferred: change(|load| load.deferred),
            going_round: change(|load| load.going_round),
            received: change(|load| load.received),
            urgent: change(|load| load.urgent),
            promising: change(|load| load.promising),
            drawable: change(|load| load.drawable),
            startable: change(|load| load.startable),
            cost: change(|load| load.cost),
            seated: change(|load| load.seated),
            busy_lanes: change(|load| load.busy_lanes),
            working_lanes: change(|load| load.working_lanes),
            hopeless: change(|load| load.hopeless),
            hopeless_away: change(|load| load.hopeless_away),
        };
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
        touched.sort_by_cached_key(|owner| self.entries[owner].lane.next().map(|job| job.number));
        touched
    }

    /// The jobs that wait for a retry or are making one, with this lane's as they are now.
    pub fn going_round(&self, owner: &Owner) -> usize {
        let own = |entry: &Entry| entry.lane.waiting() + entry.lane.retries.len();
        let total = self.total.going_round;
        self.entries
            .get(owner)
            .map_or(total, |entry| total - entry.load.going_round + own(entry))
    }

    /// A lane that can start a job joins the end of the turns, or their front if the job is urgent or drawn.
    pub fn update(&mut self, owner: Owner, load: Load, alarm: Time) {
        let entry = self.entries.get_mut(&owner).expect("it was touched");
        entry.is_touched = false;
        self.total
            .replace(std::mem::replace(&mut entry.load, load), load);
        self.alarms
            .remove(&(std::mem::replace(&mut entry.alarm, alarm), owner.clone()));
        if alarm != Time::NEVER {
            self.alarms.insert((alarm, owner.clone()));
        }
        if load.startable == 0 {
            return;
        }
        let had_turn = std::mem::replace(&mut entry.has_turn, true);
        if load.urgent > 0 || entry.lane.has_drawn() {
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
            .is_some_and(|job| job.is_drawn || job.is_urgent());
        entry.seat = match entry.seat {
            _ if goes_first && jobs > 0 => Seat::Taken,
            Seat::Awaited => Seat::Awaited,
            _ if jobs == 0 => Seat::Unwanted,
            Seat::Unwanted if is_contested || self.total.seated >= keep => {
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
        for _ in self.total.seated..keep {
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
        while self.entries[self.turns.front()?].load.startable == 0 {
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
