//! The ledger's side of a cap on open requests: how tasks divide it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::time::{Time, secs};

/// A dead task's part returns after this.
const GRANT_LASTS: Duration = secs(20);
const RENEWED_AFTER: Duration = secs(4);
/// With more tasks than places, how long one keeps its place at the front.
const AT_THE_FRONT_FOR: Duration = secs(5);

/// How many requests one task may have open, and until when that is on record.
#[derive(Clone, Copy, Debug, Default)]
pub struct Grant {
    allowed: usize,
    /// The places that nobody else has yet, which may be more.
    held: usize,
    until: Time,
}

impl Grant {
    /// A place that must be given up stays for those `committed` to it, or their ticks would be lost to the fleet.
    /// Nothing starts in the second half of a grant that could not be renewed.
    pub fn allowed(&self, committed: usize, now: Time) -> usize {
        if self.until - now > GRANT_LASTS / 2 {
            self.allowed.max(self.held.min(committed))
        } else {
            0
        }
    }

    pub fn shrink_to(&mut self, wanted: usize, committed: usize) {
        self.allowed = self.allowed.min(wanted);
        self.held = self.held.min(wanted).min(committed);
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Holder {
    task: String,
    held: usize,
    want: usize,
    served_at: Option<Time>,
    until: Time,
}

/// Invariant: no task's `held` grows past what the others leave.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Holders {
    /// In order of precedence.
    holders: Vec<Holder>,
}

impl Holders {
    pub fn renew(&mut self, cap: usize, task: &str, open: usize, want: usize, now: Time) -> Grant {
        self.outlast_silence(now);
        self.holders
            .retain(|holder| holder.until > now && (want > 0 || open > 0 || holder.task != task));
        if want == 0 && open == 0 {
            return Grant::default();
        }
        let mut index = self
            .holders
            .iter()
            .position(|holder| holder.task == task)
            .unwrap_or_else(|| {
                self.holders.push(Holder {
                    task: task.into(),
                    held: 0,
                    want,
                    served_at: None,
                    until: now,
                });
                self.holders.len() - 1
            });
        if self.holders.len() > cap
            && self.holders[index]
                .served_at
                .take_if(|at| now - *at >= AT_THE_FRONT_FOR)
                .is_some()
        {
            self.holders[index..].rotate_left(1);
            index = self.holders.len() - 1;
        }
        self.holders[index].want = want;

        let others: usize = self
            .holders
            .iter()
            .filter(|h| h.task != task)
            .map(|holder| holder.held)
            .sum();
        let allowed = self.fair_part(cap, index).min(cap.saturating_sub(others));
        let own = &mut self.holders[index];
        own.held = allowed.max(open);
        own.served_at = own.served_at.or(Some(now)).filter(|_| allowed > 0);
        if own.until - now <= GRANT_LASTS - RENEWED_AFTER {
            own.until = now + GRANT_LASTS;
        }
        Grant {
            allowed,
            held: own.held,
            until: own.until,
        }
    }

    /// If nobody has renewed for long, the table may have been down while their requests stayed open.
    fn outlast_silence(&mut self, now: Time) {
        let spared_until = now + GRANT_LASTS / 2;
        if self
            .holders
            .iter()
            .all(|holder| holder.until < spared_until)
        {
            self.holders
                .iter_mut()
                .for_each(|holder| holder.until = spared_until);
        }
    }

    /// What `index` gets if places are dealt one at a time, in order, to all who want more.
    fn fair_part(&self, cap: usize, index: usize) -> usize {
        let dealt = |rounds: usize| {
            self.holders
                .iter()
                .map(|holder| holder.want.min(rounds))
                .sum::<usize>()
        };
        let want = self.holders[index].want;
        let rounds = (0..=want)
            .take_while(|rounds| dealt(*rounds) <= cap)
            .last()
            .unwrap_or(0);
        let ahead = self.holders[..index]
            .iter()
            .filter(|holder| holder.want > rounds)
            .count();
        want.min(rounds + usize::from(ahead < cap - dealt(rounds)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newcomer_gets_its_part_only_as_the_others_give_it_up() {
        let mut all = Holders::default();
        let now = Time(0);
        assert_eq!(all.renew(10, "a", 0, 50, now).allowed, 10);
        assert_eq!(all.renew(10, "b", 0, 50, now).allowed, 0);
        assert_eq!(all.renew(10, "a", 8, 50, now).allowed, 5);
        assert_eq!(all.renew(10, "b", 0, 50, now).allowed, 2);
        // After a silence the table may have been down, so the other's requests count for a while yet.
        assert_eq!(all.renew(10, "b", 2, 50, now + GRANT_LASTS).allowed, 2);
        assert_eq!(
            all.renew(10, "b", 2, 50, now + GRANT_LASTS * 3 / 2).allowed,
            10
        );
    }

    #[test]
    fn one_place_goes_round() {
        let mut all = Holders::default();
        let mut turns = [0; 3];
        for second in 0..60 {
            for (task, turns) in turns.iter_mut().enumerate() {
                *turns += all
                    .renew(1, &task.to_string(), 0, 9, Time(0) + secs(second))
                    .allowed;
            }
        }
        assert!(turns.iter().all(|turns| *turns >= 15), "{turns:?}");
    }

    #[test]
    fn open_requests_keep_their_places_through_a_silent_table() {
        let mut grants = Holders::default();
        let before = Time(0) + secs(1000);
        assert_eq!(grants.renew(4, "busy", 4, 4, before).allowed(0, before), 4);
        let after = before + secs(60);
        assert_eq!(grants.renew(4, "other", 0, 4, after).allowed(0, after), 0);
        let later = after + secs(10);
        assert_eq!(grants.renew(4, "other", 0, 4, later).allowed(0, later), 4);
    }
}
