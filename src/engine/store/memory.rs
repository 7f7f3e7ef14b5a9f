//! A store that lasts as long as the process, for a worker with no table.

use std::collections::{BTreeMap, VecDeque};

use anyhow::Result;
use async_trait::async_trait;
use parking_lot::Mutex;

use super::{Item, Store, Swap, Written};

/// Items that would expire in a table. Past this many, the oldest is forgotten.
const MOST_EXPIRING: usize = 50_000;

#[derive(Default)]
pub struct Memory {
    pub items: Mutex<BTreeMap<String, Item>>,
    expiring: Mutex<VecDeque<String>>,
}

#[async_trait]
impl Store for Memory {
    async fn read(&self, keys: &[String]) -> Result<Vec<Item>> {
        let items = self.items.lock();
        Ok(keys
            .iter()
            .map(|key| items.get(key).cloned().unwrap_or_default())
            .collect())
    }

    async fn swap(&self, key: &str, swap: Swap) -> Result<Written> {
        let mut items = self.items.lock();
        if swap.expires.is_some() && !items.contains_key(key) {
            let mut expiring = self.expiring.lock();
            expiring.push_back(key.into());
            if expiring.len() > MOST_EXPIRING
                && let Some(oldest) = expiring.pop_front()
            {
                items.remove(&oldest);
            }
        }
        let item = items.entry(key.into()).or_default();
        let applied = item.revision == swap.expected;
        if applied {
            item.revision = Some(swap.revision);
            item.doc = Some(swap.doc);
        }
        Ok(Written {
            applied,
            item: item.clone(),
        })
    }
}
