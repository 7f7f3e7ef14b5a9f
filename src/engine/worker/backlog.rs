//! Acks that wait for others to share a call with.

use std::collections::VecDeque;
use std::time::Duration;

use super::retry_state::RetryState;
use crate::engine::queue::{Ack, Fate};
use crate::model::time::Time;

/// Past either of these, no job starts until the last two stages have caught up.
pub const MOST_JOBS: usize = 8000;
pub const MOST_BYTES: usize = 32 << 20;

#[derive(Default)]
pub struct Backlog {
    /// Boxed, because the list keeps the room of its longest moment.
    waiting: VecDeque<(Time, Box<Ack>)>,
    /// These two count the acks in open calls as well.
    pub jobs: usize,
    pub bytes: usize,
    pub retry_state: RetryState,
    has_lost_pages: bool,
}

impl Backlog {
    pub fn push(&mut self, ack: Ack, now: Time) {
        if self.has_lost_pages && ack.follows_pages() {
            return;
        }
        self.jobs += 1;
        self.bytes += size(&ack);
        self.waiting.push_back((now, Box::new(ack)));
    }

    /// When the next call is due: as soon as it has `batch` acks, or its oldest has waited for `linger`.
    pub fn due(&self, batch: usize, linger: Duration) -> Time {
        let Some((since, _)) = self.waiting.front() else {
            return Time::NEVER;
        };
        let is_full = self.waiting.len() >= batch || self.bytes >= MOST_BYTES / 4;
        let lingers_until = if is_full { Time(0) } else { *since + linger };
        self.retry_state.not_before().max(lingers_until)
    }

    /// The oldest that are free to go, for a call.
    pub fn take(&mut self, most: usize, is_free: impl Fn(&Ack) -> bool) -> Vec<Ack> {
        let mut batch = Vec::new();
        let mut index = 0;
        while batch.len() < most
            && let Some((_, ack)) = self.waiting.get(index)
        {
            if is_free(ack) {
                batch.extend(self.waiting.remove(index).map(|(_, ack)| *ack));
            } else {
                index += 1;
            }
        }
        batch
    }

    /// Their call failed, and they go first in the next.
    pub fn put_back(&mut self, batch: Vec<Ack>) {
        for ack in batch.into_iter().rev() {
            self.waiting.push_front((Time(0), Box::new(ack)));
        }
    }

    /// `lost` could not be stored, and the worker is stopping. A later position would leave a gap in the pages.
    pub fn lose_pages_after(&mut self, lost: &Ack) {
        if matches!(lost.fate, Fate::Paged { .. })
            && !std::mem::replace(&mut self.has_lost_pages, true)
        {
            for ack in self.take(usize::MAX, Ack::follows_pages) {
                self.forget(&ack);
            }
        }
    }

    /// One that was taken has left for good.
    pub fn forget(&mut self, ack: &Ack) {
        self.jobs -= 1;
        self.bytes -= size(ack);
    }
}

fn size(ack: &Ack) -> usize {
    ack.message.body.len() + ack.result().map_or(0, |result| result.len())
}
