//! Finds out which batches are cancelled, for as long as the worker holds jobs of any.

use std::time::Duration;

use anyhow::Result;

use super::calls::Calls;
use super::settings::Notices;
use crate::engine::fleet::cancelled::Cancelled;
use crate::engine::handler::Held;
use crate::engine::store::Document;
use crate::model::error::is_transient;
use crate::model::time::{Time, ms};

const READS_EVERY: Duration = ms(1400);
/// No job starts on older news, so a cancellation takes effect within 3 s.
const FRESH_FOR: Duration = ms(2900);

pub struct Reading {
    asked_at: Time,
    read: Result<Cancelled>,
}

pub struct Cancellations {
    notices: Option<Notices>,
    known: Cancelled,
    /// Whether a job that is still in hand may have a batch.
    is_concerned: bool,
    asked_at: Time,
    heard_at: Time,
    pub calls: Calls<Reading>,
}

impl Cancellations {
    pub fn new(notices: Option<Notices>) -> Cancellations {
        Cancellations {
            notices,
            known: Cancelled::default(),
            is_concerned: false,
            asked_at: Time(0),
            heard_at: Time(0),
            calls: Calls::new(),
        }
    }

    pub fn notice(&mut self, job: &Held) {
        self.is_concerned |= job.stamp.batch.is_some() && self.notices.is_some();
    }

    pub fn covers(&self, job: &Held) -> bool {
        job.stamp
            .batch
            .as_ref()
            .is_some_and(|batch| self.known.has(batch))
    }

    /// When a batch was last cancelled. `None` until the table has been asked since `time`.
    pub fn latest_since(&self, time: Time) -> Option<Time> {
        (!self.is_concerned || self.heard_at >= time).then(|| self.known.latest())
    }

    pub fn is_fresh(&self, now: Time) -> bool {
        !self.is_concerned || now - self.heard_at < FRESH_FOR
    }

    /// Reads if that is due. Returns when to be called again.
    pub fn call(&mut self, holds_jobs: bool, now: Time) -> Time {
        self.is_concerned &= holds_jobs;
        let Some(notices) = self
            .notices
            .as_ref()
            .filter(|_| self.is_concerned && self.calls.open() == 0)
        else {
            return Time::NEVER;
        };
        let due = self.asked_at
            + if self.is_fresh(now) {
                READS_EVERY
            } else {
                READS_EVERY / 3
            };
        if now < due {
            return due;
        }
        self.asked_at = now;
        let mut document = Document::new(notices.store.clone(), notices.key.clone());
        self.calls.make(async move {
            Reading {
                asked_at: now,
                read: document.read().await,
            }
        });
        Time::NEVER
    }

    pub fn take(&mut self, Reading { asked_at, read }: Reading) -> Result<()> {
        match read {
            Ok(cancelled) => {
                self.known = cancelled;
                self.heard_at = asked_at;
            }
            // The limiter says when the table is failing.
            Err(error) if is_transient(&error) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}
