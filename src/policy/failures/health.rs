//! How jobs' first tries have lately gone.

use std::collections::BTreeSet;

use super::ticket::Seq;

const LONG: u32 = 20;
const SHORT: u32 = 5;
const MOST_UNPLACED: usize = 1000;

#[derive(Default)]
pub struct Health {
    /// Failures come back at once and successes take seconds. So the long stretch is in the order of
    /// sending, where that does not skew it, and the short one in the order of replying, to notice trouble early.
    as_sent: Tries,
    as_replied: Tries,
    /// Failures that were sent after the latest success.
    unplaced: BTreeSet<Seq>,
}

impl Health {
    pub fn passed(&mut self, seq: Seq) {
        while self.unplaced.first().is_some_and(|failed| *failed < seq) {
            self.place_oldest();
        }
        self.as_sent.push(true);
        self.as_replied.push(true);
    }

    pub fn failed(&mut self, seq: Seq) {
        self.as_replied.push(false);
        self.unplaced.insert(seq);
        if self.unplaced.len() > MOST_UNPLACED {
            self.place_oldest();
        }
    }

    fn place_oldest(&mut self) {
        self.unplaced.pop_first();
        self.as_sent.push(false);
    }

    pub fn is_good(&self) -> bool {
        self.as_sent.share_passed(LONG) >= 2.0 / 3.0 && self.as_replied.share_passed(SHORT) > 0.5
    }
}

#[derive(Default)]
struct Tries {
    /// A bit for each that passed. The lowest is the newest.
    passes: u32,
    count: u32,
}

impl Tries {
    fn push(&mut self, has_passed: bool) {
        self.passes = (self.passes << 1) | u32::from(has_passed);
        self.count = self.count.saturating_add(1);
    }

    fn share_passed(&self, latest: u32) -> f64 {
        let passes = (self.passes & ((1 << latest) - 1)).count_ones();
        f64::from(passes) / f64::from(self.count.clamp(1, latest))
    }
}
