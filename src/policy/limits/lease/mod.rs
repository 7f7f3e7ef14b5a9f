//! The one way to share a key's limits through a store: a lease, which one conditional write renews.
//!
//! A lease holds sends under a rate, a block of the quotas, and a grant of open requests. What it holds counts as
//! used at the last moment it could be, until its next renewal says what was. So a crash wastes some of a limit,
//! and never breaks it.

mod balance;
mod blocks;
mod booking;
mod grants;
mod ledger;
mod sends;

use std::time::Duration;

pub use self::balance::Balance;
use self::booking::Booking;
use self::grants::Grant;
pub use self::ledger::{Answer, Ask, Ledger, Shelf};
use super::allowance::Allowance;
use super::demand::Demand;
use super::terms::Terms;
use super::timetable::{Places, Surplus};
use crate::model::time::{Time, secs};

/// How often a grant of open requests is renewed: while it is too small, and otherwise.
const GRANT_ASKED_EVERY: Duration = secs(1);
const GRANT_RENEWED_EVERY: Duration = secs(5);

/// What a process has for one key.
#[derive(Clone, Copy, Default)]
pub struct Work {
    /// The requests that wait to start, and those that are open.
    pub waiting: usize,
    pub open: usize,
    /// What the quotas must pay for.
    pub charges: Demand,
    /// The ticks that are reserved for those that wait.
    pub reserved: usize,
}

impl Work {
    /// The requests that are open, or would lose their ticks without a place.
    pub fn committed(&self) -> usize {
        self.open + self.reserved
    }
}

/// How a write to the ledger ended.
pub enum Renewal {
    Answered(Box<Answer>),
    /// Others kept getting ahead of it.
    NotApplied,
    /// It may or may not have been applied.
    Unknown,
}

pub struct Lease {
    terms: Terms,
    pub shelf: Shelf,
    booking: Option<Booking>,
    pub balance: Option<Balance>,
    grant: Grant,
    /// The open requests that the ledger may be keeping for us.
    on_record: Option<usize>,
    /// Jobs that need places in the timetable, and the places that they have been given.
    surplus: Option<Surplus>,
    places: Option<Places>,
    is_asking: bool,
    answered_at: Time,
    rests_until: Time,
    /// Set while the process waits for nothing but to give it back.
    is_last: bool,
}

impl Lease {
    /// `None` if there is nothing to lease.
    pub fn new(terms: Terms, shelf: Shelf) -> Option<Lease> {
        terms.is_limiting().then(|| Lease {
            booking: terms.count.map(|_| Booking::default()),
            balance: (!terms.quotas.is_empty()).then(Balance::default),
            terms,
            shelf,
            grant: Grant::default(),
            on_record: None,
            surplus: None,
            places: None,
            is_asking: false,
            answered_at: Time(0),
            rests_until: Time(0),
            is_last: false,
        })
    }

    /// By its rate and its quotas.
    pub fn allowance(&self, now: Time) -> Allowance {
        let by_rate = self.booking.iter().map(|booking| booking.allowance(now));
        let by_quotas = self.balance.iter().map(|balance| balance.allowance(now));
        by_rate
            .chain(by_quotas)
            .fold(Allowance::ANY, Allowance::and)
    }

    /// How many requests may be open, if it says.
    pub fn cap(&self, committed: usize, now: Time) -> Option<usize> {
        self.terms.cap.map(|_| self.grant.allowed(committed, now))
    }

    pub fn booked_sends(&self, now: Time) -> impl Iterator<Item = Time> {
        self.booking
            .iter()
            .flat_map(move |booking| booking.sends(now))
    }

    pub fn sent(&mut self, now: Time) {
        self.booking
            .iter_mut()
            .for_each(|booking| booking.sent(now));
    }

    /// `None` until a renewal has brought them.
    pub fn places(&mut self, surplus: Surplus) -> Option<Places> {
        let places = self.places.take();
        self.surplus = places.is_none().then_some(surplus);
        places
    }

    pub fn is_asking(&self) -> bool {
        self.is_asking
    }

    pub fn close(&mut self) {
        self.is_last = true;
    }

    fn has_no_place(&self, now: Time) -> bool {
        self.on_record.is_some() && self.cap(0, now) == Some(0)
    }

    /// Whether others have all of the cap, or a quota is spent.
    pub fn is_refused(&self, now: Time) -> bool {
        self.has_no_place(now)
            || self
                .balance
                .as_ref()
                .and_then(Balance::returns_at)
                .is_some()
    }

    /// The demand for the quotas, and then for sends. Neither is held without what comes before it, or tasks could
    /// each hold one, and wait for ever for the other.
    fn usable(&self, work: Work, now: Time) -> (Demand, usize) {
        let charges = if self.has_no_place(now) {
            Demand::default()
        } else {
            work.charges
        };
        (
            charges,
            if self.is_refused(now) {
                0
            } else {
                work.waiting
            },
        )
    }

    /// When to renew it.
    pub fn due(&self, work: Work, now: Time) -> Time {
        let (charges, sends) = self.usable(work, now);
        let dues = [
            self.surplus.map(|_| Time(0)),
            self.booking
                .as_ref()
                .map(|booking| booking.due(sends, self.answered_at)),
            self.balance
                .as_ref()
                .map(|balance| balance.due(charges, now)),
            self.terms.cap.map(|cap| self.grant_due(cap, work)),
        ];
        match dues.into_iter().flatten().fold(Time::NEVER, Time::min) {
            _ if self.is_asking => Time::NEVER,
            due if self.is_last && due != Time::NEVER => Time(0),
            due => due.max(self.rests_until),
        }
    }

    fn grant_due(&self, cap: usize, work: Work) -> Time {
        let Work { waiting, open, .. } = work;
        let allowed = self.grant.allowed(work.committed(), self.answered_at);
        match (waiting + open, self.on_record) {
            (0, None) => Time::NEVER,
            (0, Some(_)) | (_, None) => Time(0),
            // Others are waiting for the difference.
            (_, Some(held)) if held > allowed.max(open) => Time(0),
            (wanted, _) if wanted.min(cap) != allowed || waiting > 0 => {
                self.answered_at + GRANT_ASKED_EVERY
            }
            _ => self.answered_at + GRANT_RENEWED_EVERY,
        }
    }

    /// What it gives back is not used from here on, since the write hands that to others.
    pub fn ask(&mut self, work: Work, id: impl FnOnce() -> u32, now: Time) -> Ask {
        self.is_asking = true;
        self.is_last = false;
        let (charges, sends) = self.usable(work, now);
        let wants_open = work.open + work.waiting;
        self.grant.shrink_to(wants_open, work.committed());
        Ask {
            terms: self.terms.clone(),
            shelf: self.shelf,
            sends: self
                .booking
                .as_mut()
                .map(|booking| booking.ask(sends, id()))
                .unwrap_or_default(),
            block: self
                .balance
                .as_mut()
                .map(|balance| balance.ask(charges, now))
                .unwrap_or_default(),
            open: work.open.max(self.grant.allowed(work.committed(), now)),
            wants_open,
            surplus: self.surplus.take(),
        }
    }

    /// The next write waits until `rests_until`.
    pub fn renewed(&mut self, ask: Ask, renewal: Renewal, rests_until: Time, now: Time) {
        self.is_asking = false;
        self.answered_at = now;
        self.rests_until = rests_until;
        let Renewal::Answered(answer) = renewal else {
            self.on_record = None;
            self.booking.iter_mut().for_each(Booking::unanswered);
            match (&mut self.balance, renewal) {
                (Some(balance), Renewal::NotApplied) => balance.take_back(ask.block),
                (Some(balance), _) => balance.write_off(),
                (None, _) => {}
            }
            return;
        };
        if let Some(booking) = &mut self.booking {
            booking.confirmed(&ask.sends, answer.sends);
        }
        if let Some(balance) = &mut self.balance {
            balance.granted(&ask.block, answer.block, now);
        }
        self.grant = answer.grant;
        self.on_record = (ask.wants_open > 0).then_some(ask.open);
        self.places = answer.places.or(self.places);
        self.surplus.take_if(|_| self.places.is_some());
    }
}
