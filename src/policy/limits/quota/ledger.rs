//! Rolling quotas: what has been spent when, and the blocks that tasks take in advance.
//!
//! A block is entered at the last moment it could be spent. Its owner later replaces that entry with
//! what it really spent and when; if the owner dies, the entry stands, which errs on the safe side.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::time::{Time, ms, nanos, secs};
use crate::policy::limits::rate::{Headroom, Rate};
use crate::policy::limits::window::Window;

/// Spending is remembered in this many steps a window, which keeps the item small and loses 2%.
const STEPS: u64 = 50;
pub const BLOCK_LASTS: Duration = secs(5);
const PRECEDENCE_LASTS: Duration = secs(8);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Requests,
    Cost,
}

#[derive(Clone, Copy, Debug)]
pub struct Quota {
    pub unit: Unit,
    pub rate: Rate,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Amount {
    pub requests: u64,
    pub cost: u64,
}

impl Amount {
    pub fn one(cost: u64) -> Amount {
        Amount { requests: 1, cost }
    }

    pub fn covers(self, other: Amount) -> bool {
        self.requests >= other.requests && self.cost >= other.cost
    }

    pub fn zip(self, other: Amount, combine: fn(u64, u64) -> u64) -> Amount {
        Amount {
            requests: combine(self.requests, other.requests),
            cost: combine(self.cost, other.cost),
        }
    }

    fn of(&mut self, unit: Unit) -> &mut u64 {
        match unit {
            Unit::Requests => &mut self.requests,
            Unit::Cost => &mut self.cost,
        }
    }
}

/// A task's account of its old block, and what it wants for the next.
#[derive(Clone, Debug, Default)]
pub struct Ask {
    pub task: String,
    pub old: Block,
    pub spent: Vec<(Time, Amount)>,
    /// What its permits have taken, for requests that are not yet written.
    pub unwritten: Amount,
    /// What it goes on spending while it waits for the answer.
    pub kept: Amount,
    /// What its next job needs, and what it would like.
    pub need: Amount,
    pub want: Amount,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Block {
    pub amount: Amount,
    /// Held beside `amount`, for permits of earlier blocks.
    pub unwritten: Amount,
    pub until: Time,
}

impl Block {
    pub fn whole(self) -> Amount {
        self.amount.zip(self.unwritten, u64::saturating_add)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Allotment {
    pub block: Block,
    /// If the block falls short of the need, when more of the quota returns.
    pub retry_at: Time,
}

/// The first task to be refused is served first, so that cheap jobs cannot starve a costly one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Precedence {
    task: String,
    need: Amount,
    until: Time,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    /// By unit and period, so that a changed count keeps its history.
    spent: BTreeMap<String, Returns>,
    #[serde(rename = "claim")]
    precedence: Option<Precedence>,
}

impl Ledger {
    pub fn renew(
        &mut self,
        quotas: &[Quota],
        headroom: Headroom,
        ask: &Ask,
        now: Time,
    ) -> Allotment {
        let mut promised = Amount::default();
        self.precedence
            .take_if(|precedence| precedence.until <= now);
        if let Some(precedence) = self
            .precedence
            .as_ref()
            .filter(|precedence| precedence.task != ask.task)
        {
            promised = precedence.need;
        }

        let mut granted = ask.want;
        let mut retry_at = now;
        for quota in quotas {
            let mut account = self.account(quota, headroom);
            account.refund(ask.old.until, ask.old.whole());
            ask.spent
                .iter()
                .for_each(|(at, amount)| account.enter(*at, *amount));
            account.returns.expire(Duration::ZERO, now);
            // It will most likely be written at once. The new block holds it until that is known.
            account.enter(now, ask.unwritten);
            let unit = quota.unit;
            let mut need = ask.need;
            let taken = account.returns.total() + *promised.of(unit);
            *granted.of(unit) = quota
                .rate
                .count
                .saturating_sub(taken)
                .min(*granted.of(unit));
            let room = quota
                .rate
                .count
                .saturating_sub(*promised.of(unit) + *need.of(unit));
            retry_at = retry_at.max(
                account
                    .returns
                    .falls_below(room.saturating_add(1), Duration::ZERO),
            );
            account.refund(now, ask.unwritten);
        }

        let served = granted.covers(ask.need);
        let amount = if served {
            granted.zip(ask.kept, u64::max)
        } else {
            ask.kept
        };
        let block = Block {
            amount,
            unwritten: ask.unwritten,
            until: now + BLOCK_LASTS,
        };
        quotas.iter().for_each(|quota| {
            self.account(quota, headroom)
                .enter(block.until, block.whole())
        });
        if served {
            self.precedence
                .take_if(|precedence| precedence.task == ask.task);
        } else if self
            .precedence
            .as_ref()
            .is_none_or(|c| c.task == ask.task && c.until - now < PRECEDENCE_LASTS / 2)
        {
            self.precedence = Some(Precedence {
                task: ask.task.clone(),
                need: ask.need,
                until: now + PRECEDENCE_LASTS,
            });
        }
        Allotment { block, retry_at }
    }

    fn account(&mut self, quota: &Quota, headroom: Headroom) -> Account<'_> {
        let name = format!("{:?}/{}", quota.unit, quota.rate.period.as_millis()).to_lowercase();
        let window = headroom.stretch(quota.rate.period);
        Account {
            unit: quota.unit,
            window,
            returns: &mut self.spent.entry(name).or_default().0,
        }
    }
}

/// Amounts by when they return, so the window's length is zero. They are stored by epoch milliseconds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "BTreeMap<u64, u64>", into = "BTreeMap<u64, u64>")]
struct Returns(Window);

impl From<BTreeMap<u64, u64>> for Returns {
    fn from(stored: BTreeMap<u64, u64>) -> Returns {
        let timed = |(millis, amount): (u64, u64)| (Time(0) + ms(millis), amount);
        Returns(Window(stored.into_iter().map(timed).collect()))
    }
}

impl From<Returns> for BTreeMap<u64, u64> {
    fn from(Returns(Window(amounts)): Returns) -> Self {
        amounts
            .into_iter()
            .map(|(at, amount)| (at.millis(), amount))
            .collect()
    }
}

struct Account<'a> {
    unit: Unit,
    window: Duration,
    returns: &'a mut Window,
}

impl Account<'_> {
    fn returns_at(&self, spent_at: Time) -> Time {
        let step = nanos(self.window) / STEPS;
        Time(
            (spent_at + self.window)
                .0
                .next_multiple_of(step)
                .next_multiple_of(1_000_000),
        )
    }

    fn enter(&mut self, at: Time, mut amount: Amount) {
        if *amount.of(self.unit) > 0 {
            self.returns
                .add(self.returns_at(at), *amount.of(self.unit), Duration::ZERO);
        }
    }

    fn refund(&mut self, at: Time, mut amount: Amount) {
        self.returns
            .refund(self.returns_at(at), *amount.of(self.unit));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::time::ms;

    const NOW: Time = Time(1_800_000_000_000_000_000);

    fn renew(ledger: &mut Ledger, ask: Ask, now: Time) -> Allotment {
        ledger.renew(
            &[Quota {
                unit: Unit::Cost,
                rate: "100/10s".parse().unwrap(),
            }],
            Headroom(0.0),
            &ask,
            now,
        )
    }

    fn ask(task: &str, need: u64, want: u64) -> Ask {
        Ask {
            task: task.into(),
            need: Amount::one(need),
            want: Amount::one(want),
            ..Ask::default()
        }
    }

    #[test]
    fn what_was_not_spent_returns_at_once_and_the_rest_after_a_window() {
        let mut ledger = Ledger::default();
        let old = renew(&mut ledger, ask("a", 1, 500), NOW).block;
        assert_eq!(old.amount.cost, 100);
        let account = Ask {
            old,
            spent: vec![(NOW, Amount::one(70))],
            ..ask("a", 40, 40)
        };
        let Allotment { block, retry_at } = renew(&mut ledger, account, NOW + secs(1));
        assert_eq!((block.amount.cost, retry_at), (0, NOW + secs(10)));
        assert_eq!(
            renew(&mut ledger, ask("a", 30, 90), NOW + secs(2))
                .block
                .amount
                .cost,
            30
        );
    }

    #[test]
    fn a_dead_tasks_block_counts_as_spent_at_its_end() {
        let mut ledger = Ledger::default();
        renew(&mut ledger, ask("dead", 1, 100), NOW);
        assert_eq!(
            renew(&mut ledger, ask("b", 1, 100), NOW + ms(14_900))
                .block
                .amount
                .cost,
            0
        );
        assert_eq!(
            renew(&mut ledger, ask("b", 1, 100), NOW + secs(15))
                .block
                .amount
                .cost,
            100
        );
    }

    #[test]
    fn cheap_jobs_leave_room_for_a_costly_one_that_was_refused() {
        let mut ledger = Ledger::default();
        renew(&mut ledger, ask("cheap", 1, 50), NOW);
        assert_eq!(
            renew(&mut ledger, ask("costly", 80, 80), NOW)
                .block
                .amount
                .cost,
            0
        );
        assert_eq!(
            renew(&mut ledger, ask("cheap", 1, 50), NOW)
                .block
                .amount
                .cost,
            0
        );
    }
}
