//! How a task reserves runs of ticks on the timeline that its fleet shares.
//!
//! A tick is a time at which one request may go. The table holds the time of the last tick reserved. A task appends a run to it with one conditional
//! write, or restarts it from now if it has fallen behind. Each task reserves only as its own run ends,
//! so busy tasks are served in the order they asked, and one alone gets everything.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::demand::Demand;
use super::rate::Spacing;
use crate::model::time::{Due, Time, ms, secs};

/// How long it should take for every busy task to have a run.
const ROUND: Duration = ms(500);
/// No tick is reserved further ahead, so that everyone hears of a throttle within a second.
const FARTHEST: Duration = ms(850);
/// The part of that kept for tasks that have waited long, so that none starves.
const SENIORITY: Duration = ms(150);
/// A task sends only if it has heard from the table this recently.
const FRESH: Duration = secs(1);
/// What one call costs a task in waiting: at most six a second.
const PER_CALL: Duration = ms(165);
/// The fleet's reservations a second. An item takes 1,000 writes, and a reservation can need two.
const FLEET_RESERVATIONS: f64 = 450.0;
/// How many peers a task supposes, when it joins a busy timeline and has not counted them yet.
const CROWD: f64 = 50.0;
/// How long a run of ticks is put off, so that it serves more of the sends that are booked.
const RUN_WAITS: Duration = ms(20);
/// Calls made without waiting, when a refusal shows what to ask for instead.
const TRIES: u32 = 3;

/// The shared timeline, as a reply showed it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timeline {
    pub last: Option<Time>,
    /// How many writes have moved it.
    pub moves: u64,
}

/// One conditional write. None is ever retried, so a lost reply wastes ticks but never doubles them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Advance {
    Append {
        by: Duration,
        if_within: RangeInclusive<Time>,
    },
    Restart {
        to: Time,
        if_at_most: Time,
    },
    /// Only if there is no timeline yet. It reserves nothing.
    Create {
        at: Time,
    },
}

#[derive(Debug)]
pub struct Reservation {
    pub advance: Advance,
    ticks: u32,
    gap: Duration,
    asked_at: Time,
}

struct Run {
    next: Time,
    gap: Duration,
    left: u32,
}

impl Run {
    fn end(&self) -> Time {
        self.next + self.gap * (self.left - 1)
    }
}

/// Our latest reservation.
#[derive(Clone, Copy)]
struct Latest {
    at: Time,
    end: Time,
    number: u64,
    appended: bool,
    /// Reservations in the round before it, ours included, and the time that we and the others took.
    peers: f64,
    own: Duration,
    others: Duration,
}

#[derive(Default)]
pub struct Reserver {
    runs: VecDeque<Run>,
    seen: Option<Timeline>,
    /// Whether there has ever been a timeline, so that a missing one means an emptied table.
    existed: bool,
    heard_at: Time,
    round_trip: Duration,
    latest: Option<Latest>,
    calls: u32,
    not_before: Time,
    waiting_since: Option<Time>,
    /// How far ahead the timeline was, if this wait has found it full.
    full_ahead: Option<Duration>,
}

impl Reserver {
    /// Uses a tick, or says when the next one is.
    pub fn admit(&mut self, spacing: Spacing, now: Time) -> Due {
        if now - self.heard_at > FRESH {
            return Due::NEVER;
        }
        if spacing.gap.is_zero() {
            return Due::Now(());
        }
        self.drop_before(now - spacing.slack());
        let Some(run) = self.runs.front() else {
            return Due::NEVER;
        };
        if run.next > now {
            return Due::At(run.next);
        }
        let used = run.next;
        self.drop_before(used + Duration::from_nanos(1));
        Due::Now(())
    }

    /// The first reserved tick that is still to come, or now for a run of them that has begun.
    pub fn next_tick(&self, now: Time) -> Option<Time> {
        let run = self
            .runs
            .iter()
            .find(|run| run.next + run.gap * run.left > now)?;
        Some(run.next.max(now))
    }

    /// How many reserved ticks are still to be used.
    pub fn held(&self) -> usize {
        self.runs.iter().map(|run| run.left as usize).sum()
    }

    pub fn drop_before(&mut self, time: Time) {
        self.runs.retain_mut(|run| {
            let missed = (time - run.next)
                .as_nanos()
                .div_ceil(run.gap.as_nanos())
                .min(run.left.into()) as u32;
            run.next = run.next + run.gap * missed;
            run.left -= missed;
            run.left > 0
        });
    }

    /// The part of a round that is ours: an equal part, or more while the others leave it.
    fn share(&self) -> Duration {
        let Some(Latest {
            peers, own, others, ..
        }) = self.latest
        else {
            let is_crowded = self
                .seen
                .is_some_and(|seen| seen.last > Some(self.heard_at));
            return ROUND.div_f64(if is_crowded { CROWD } else { 4.0 });
        };
        // Every task sees the same room. If each took all of it, the timeline would jam and drain over and over.
        let left = ROUND.saturating_sub(others);
        ROUND
            .div_f64(peers)
            .max(left.min(own + left.saturating_sub(own).div_f64(peers)))
    }

    /// The part of the limit that this task can expect.
    pub fn fraction(&self) -> f64 {
        self.share().div_duration_f64(ROUND)
    }

    /// How long before its first tick a run must be asked for.
    fn margin(&self) -> Duration {
        (self.round_trip * 2 + ms(2)).min(ROUND - ms(100))
    }

    /// The write to make now, or when to think again. No tick is of use before `from`.
    pub fn plan(
        &mut self,
        demand: Demand,
        from: Time,
        spacing: Spacing,
        now: Time,
    ) -> Due<Reservation> {
        let Spacing { gap, burst, .. } = spacing;
        self.drop_before(now - spacing.slack());
        let held = self.held();
        // A run is no use for longer than the slots take to fill, so the window shrinks to fit.
        let fitting = |window: Duration| demand.slots.starts_within(window).min(demand.jobs);
        // Once the burst is spent, a longer run would only take the turns of others.
        let last = self.seen.and_then(|seen| seen.last);
        let unspent = last.map_or(burst, |last| burst.min(now - last));
        let most = ticks_in(self.share() + unspent, gap);
        let wanted = (0..3).fold(most, |count, _| {
            most.min(fitting(gap * count).saturating_sub(held) as u32)
        });
        let Some(seen) = self.seen.filter(|_| wanted > 0 && !gap.is_zero()) else {
            self.waiting_since = None;
            self.full_ahead = None;
            self.calls = 0;
            return Due::NEVER;
        };

        let margin = self.margin();
        let behind_us = self
            .latest
            .filter(|latest| latest.appended)
            .map_or(Duration::ZERO, |latest| latest.others);
        let lead = (margin + ms(60)).saturating_sub(behind_us);
        let due = self
            .runs
            .back()
            .map_or(now, |run| run.end() - lead + Duration::from_nanos(1));
        let due = due.max(self.not_before).max(from - margin);
        if now < due {
            return Due::At(due);
        }
        let reservation = |advance: Advance, ticks: u32| {
            Due::Now(Reservation {
                advance,
                ticks,
                gap,
                asked_at: now,
            })
        };
        let Some(last) = seen.last else {
            // Others may hold ticks up to the horizon. A new budget need not wait out a long gap.
            let unused = if self.existed || gap <= FRESH {
                Duration::ZERO
            } else {
                gap
            };
            return reservation(
                Advance::Create {
                    at: now + FARTHEST - unused,
                },
                0,
            );
        };

        let waited = now - *self.waiting_since.get_or_insert(now);
        let seniority = waited.div_duration_f64(waited + gap.max(ms(100)) * 10);
        let horizon = now + FARTHEST - SENIORITY.mul_f64(1.0 - seniority);
        let earliest = now + margin - burst;
        let others_keep_it_ahead = self.calls == 0
            && self
                .latest
                .is_some_and(|latest| latest.appended && latest.peers > 1.0);
        if last + gap < earliest && !others_keep_it_ahead {
            let ticks = wanted.min(ticks_in(horizon - earliest, gap));
            return reservation(
                Advance::Restart {
                    to: earliest + gap * (ticks - 1),
                    if_at_most: earliest - gap,
                },
                ticks,
            );
        }
        if last + gap > horizon {
            self.rest(now);
            return Due::At(now + (last + gap - horizon));
        }
        // Others have probably kept it as full since, and a run that needs more room would never get it.
        let likely = self.full_ahead.map_or(earliest, |ahead| now + ahead);
        let ticks = wanted.min(ticks_in(horizon - last.max(likely), gap));
        reservation(
            Advance::Append {
                by: gap * ticks,
                if_within: earliest - gap..=horizon - gap * ticks,
            },
            ticks,
        )
    }

    /// Any reply from the table, to a call made at `asked_at`.
    pub fn saw(&mut self, timeline: Timeline, asked_at: Time) {
        if asked_at >= self.heard_at {
            self.existed |= timeline.last.is_some();
            self.seen = Some(timeline);
            self.heard_at = asked_at;
        }
    }

    pub fn answered(
        &mut self,
        reservation: &Reservation,
        applied: bool,
        timeline: Timeline,
        now: Time,
        jitter: f64,
    ) {
        let took = now - reservation.asked_at;
        self.round_trip = took.max((self.round_trip * 4 + took) / 5);
        self.saw(timeline, reservation.asked_at);
        self.calls += 1;
        let full = matches!((&reservation.advance, timeline.last),
            (Advance::Append { if_within, .. }, Some(last)) if last > *if_within.end());
        match timeline.last {
            Some(end) if applied && reservation.ticks > 0 => {
                let next = end - reservation.gap * (reservation.ticks - 1);
                self.runs.push_back(Run {
                    next,
                    gap: reservation.gap,
                    left: reservation.ticks,
                });
                self.note_latest(reservation, next, end, timeline.moves);
            }
            // The wait ends before the ticks of the others do, so it costs the fleet nothing.
            Some(last) if full => {
                self.full_ahead = Some(last - now);
                self.rest(now);
                let until = (now + ms(250).mul_f64(1.0 + jitter)).min(last - self.margin());
                self.not_before = self.not_before.max(until);
            }
            _ if self.calls >= TRIES => self.rest(now),
            _ => {}
        }
    }

    fn note_latest(&mut self, reservation: &Reservation, first: Time, end: Time, number: u64) {
        let at = reservation.asked_at;
        let appended = matches!(reservation.advance, Advance::Append { .. });
        let (peers, others) =
            self.latest
                .map_or((if appended { CROWD } else { 2.0 }, ROUND), |before| {
                    // After a long deferral, a second's reservations stand for a round's.
                    let reservations = number.saturating_sub(before.number) as f64
                        / (at - before.at).as_secs_f64().max(1.0);
                    (
                        reservations.max(1.0),
                        first - (before.end + reservation.gap),
                    )
                });
        self.latest = Some(Latest {
            at,
            end,
            number,
            appended,
            peers,
            own: reservation.gap * reservation.ticks,
            others,
        });
        self.waiting_since = None;
        self.full_ahead = None;
        self.rest(at);
        self.not_before = self.not_before.max(
            at + secs(1)
                .mul_f64(peers / FLEET_RESERVATIONS)
                .min(ROUND - ms(50)),
        );
    }

    /// The call failed, or its reply was lost.
    pub fn failed(&mut self, now: Time, jitter: f64) {
        self.calls = 0;
        self.not_before = now + ROUND.mul_f64(1.0 + jitter);
    }

    fn rest(&mut self, from: Time) {
        self.not_before = self
            .not_before
            .max(from + PER_CALL * std::mem::take(&mut self.calls));
    }
}

/// How many ticks in a row could be used, and from when, by the requests that are `ready` and then those whose
/// sends are `booked` for later. A send that waited for its tick would put off the one a window after it too.
pub fn run_for(ready: usize, booked: &[Time], gap: Duration, now: Time) -> (usize, Time) {
    let first = if ready > 0 {
        now
    } else {
        booked.first().copied().unwrap_or(now)
    };
    let (mut ticks, mut from) = (ready, first);
    for send in booked {
        let start = *send - gap * ticks as u32;
        if start > first + RUN_WAITS {
            break;
        }
        from = from.max(start);
        ticks += 1;
    }
    (ticks, from)
}

/// At least one.
fn ticks_in(window: Duration, gap: Duration) -> u32 {
    (window.div_duration_f64(gap) as u32).clamp(1, 1_000_000)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::limits::demand::Slots;

    const NOW: Time = Time(1_800_000_000_000_000_000);
    const GAP: Duration = ms(10);
    /// Twice a round trip of nothing, and 2 ms.
    const EARLIEST: Time = Time(NOW.0 + 2_000_000);

    fn plan(reserver: &mut Reserver, jobs: usize, slots: usize, now: Time) -> Due<Reservation> {
        let slots = Slots {
            total: slots,
            ..Slots::default()
        };
        let spacing = Spacing {
            gap: GAP,
            ..Spacing::default()
        };
        reserver.plan(
            Demand {
                jobs,
                ..Demand::none(slots)
            },
            now,
            spacing,
            now,
        )
    }

    fn having_seen(last: Option<Time>) -> Reserver {
        let mut reserver = Reserver::default();
        reserver.saw(Timeline { last, moves: 1 }, NOW);
        reserver
    }

    fn advance(last: Option<Time>, jobs: usize, slots: usize) -> Option<Advance> {
        Some(
            plan(&mut having_seen(last), jobs, slots, NOW)
                .now()?
                .advance,
        )
    }

    #[test]
    fn nothing_is_reserved_without_a_job_a_slot_and_word_from_the_table() {
        assert_eq!(advance(Some(NOW), 0, 9), None);
        assert_eq!(advance(Some(NOW), 9, 0), None);
        assert!(plan(&mut Reserver::default(), 9, 9, NOW).now().is_none());
    }

    #[test]
    fn a_missing_timeline_begins_past_any_tick_that_others_could_still_have() {
        assert_eq!(
            advance(None, 9, 9),
            Some(Advance::Create { at: NOW + FARTHEST })
        );
    }

    #[test]
    fn a_timeline_that_fell_behind_restarts_for_as_many_as_can_start() {
        // With neither jobs nor slots short, a newcomer takes a quarter of a round.
        for (jobs, slots, ticks) in [(3, 99, 3), (99, 2, 2), (99, 99, 12)] {
            let restart = Advance::Restart {
                to: EARLIEST + GAP * (ticks - 1),
                if_at_most: EARLIEST - GAP,
            };
            assert_eq!(advance(Some(NOW - secs(5)), jobs, slots), Some(restart));
        }
    }

    #[test]
    fn a_busy_timeline_is_appended_to_only_within_the_horizon() {
        let horizon = NOW + FARTHEST - SENIORITY;
        let append = Advance::Append {
            by: GAP,
            if_within: EARLIEST - GAP..=horizon - GAP,
        };
        assert_eq!(advance(Some(NOW + ms(300)), 99, 99), Some(append));
        let full = plan(&mut having_seen(Some(horizon + ms(90))), 99, 99, NOW);
        assert!(matches!(full, Due::At(time) if time == NOW + ms(100)));
    }

    #[test]
    fn a_task_that_found_the_timeline_full_asks_again_before_it_runs_out() {
        let mut reserver = having_seen(Some(NOW));
        let refused = Reservation {
            advance: Advance::Append {
                by: ms(480),
                if_within: NOW..=NOW + ms(220),
            },
            ticks: 48,
            gap: GAP,
            asked_at: NOW,
        };
        let last = Some(NOW + ms(230));
        reserver.answered(&refused, false, Timeline { last, moves: 2 }, NOW, 1.0);
        assert!(matches!(plan(&mut reserver, 99, 99, NOW), Due::At(time) if Some(time) < last));
    }

    #[test]
    fn ticks_in_hand_are_not_reserved_again() {
        let mut reserver = having_seen(Some(NOW - secs(5)));
        let first = plan(&mut reserver, 3, 99, NOW).now().unwrap();
        let timeline = Timeline {
            last: Some(EARLIEST + GAP * 2),
            moves: 2,
        };
        reserver.answered(&first, true, timeline, NOW, 0.0);
        assert!(matches!(
            plan(&mut reserver, 3, 99, NOW),
            Due::At(Time::NEVER)
        ));
        assert!(matches!(plan(&mut reserver, 4, 99, NOW), Due::At(time) if time == NOW + PER_CALL));
    }
}
