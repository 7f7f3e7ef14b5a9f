//! A table that behaves as DynamoDB does, faults included, and meters its use.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::Spells;
use crate::engine::store::{Item, Store, Swap, Table, Written};
use crate::model::error::Transient;
use crate::model::time::{ms, secs};
use crate::policy::limits::reservation::Advance;

const TIMEOUT: Duration = secs(2);
/// An item's key and its other attributes, in bytes.
const OVERHEAD: usize = 120;

#[derive(Default)]
pub struct Contents {
    pub items: BTreeMap<String, Item>,
    /// When each item was written, once for each write unit. A failed condition costs the same.
    pub write_units: BTreeMap<String, Vec<Instant>>,
    pub read_units: u64,
    pub calls_by_task: BTreeMap<usize, Vec<Instant>>,
    /// The length of all the runs of ticks that were granted.
    pub reserved: Duration,
    pub lost_replies: f64,
    pub(super) silences: Spells,
    pub(super) slow_spells: Spells,
}

/// One task's connection.
#[derive(Clone, Default)]
pub struct FakeTable {
    pub contents: Arc<Mutex<Contents>>,
    pub task: usize,
}

impl FakeTable {
    /// Five milliseconds there and back, unless something is wrong.
    async fn call<T>(&self, serve: impl FnOnce(&mut Contents) -> T) -> Result<T> {
        let lag = {
            let mut contents = self.contents.lock();
            contents
                .calls_by_task
                .entry(self.task)
                .or_default()
                .push(Instant::now());
            if contents.slow_spells.left().is_some() {
                700
            } else {
                0
            }
        };
        sleep(ms(2 + fastrand::u64(0..=lag))).await;
        let reply = {
            let mut contents = self.contents.lock();
            let served = contents
                .silences
                .left()
                .is_none()
                .then(|| serve(&mut contents));
            served.filter(|_| fastrand::f64() >= contents.lost_replies)
        };
        sleep(if reply.is_some() {
            ms(3 + fastrand::u64(0..=lag))
        } else {
            TIMEOUT
        })
        .await;
        let Some(reply) = reply else {
            bail!(Transient("the table timed out".into()))
        };
        Ok(reply)
    }

    async fn write(&self, key: &str, apply: impl FnOnce(&mut Item) -> bool) -> Result<Written> {
        self.call(|contents| {
            let item = contents.items.entry(key.into()).or_default();
            let written = Written {
                applied: apply(item),
                item: item.clone(),
            };
            let units = (OVERHEAD + item.doc.as_ref().map_or(0, String::len)).div_ceil(1024);
            contents
                .write_units
                .entry(key.into())
                .or_default()
                .extend(std::iter::repeat_n(Instant::now(), units));
            written
        })
        .await
    }
}

#[async_trait]
impl Store for FakeTable {
    async fn read(&self, keys: &[String]) -> Result<Vec<Item>> {
        self.call(|contents| {
            contents.read_units += keys.len() as u64;
            keys.iter()
                .map(|key| contents.items.get(key).cloned().unwrap_or_default())
                .collect()
        })
        .await
    }

    async fn swap(&self, key: &str, swap: Swap) -> Result<Written> {
        self.write(key, |item| {
            let applies = item.revision == swap.expected;
            if applies {
                item.revision = Some(swap.revision);
                item.doc = Some(swap.doc);
            }
            applies
        })
        .await
    }
}

#[async_trait]
impl Table for FakeTable {
    async fn advance(&self, key: &str, advance: &Advance) -> Result<Written> {
        let written = self
            .write(key, |Item { timeline, .. }| {
                timeline.last = Some(match (advance, timeline.last) {
                    (Advance::Append { by, if_within }, Some(last))
                        if if_within.contains(&last) =>
                    {
                        last + *by
                    }
                    (Advance::Restart { to, if_at_most }, Some(last)) if last <= *if_at_most => *to,
                    (Advance::Create { at }, None) => *at,
                    _ => return false,
                });
                timeline.moves += 1;
                true
            })
            .await?;
        self.contents.lock().reserved += match advance {
            Advance::Append { by, .. } if written.applied => *by,
            Advance::Restart { to, if_at_most } if written.applied => *to - *if_at_most,
            _ => Duration::ZERO,
        };
        Ok(written)
    }
}
