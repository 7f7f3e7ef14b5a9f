//! Has tenant queues' credentials fetched ahead of need, a few at a time.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::calls::Calls;
use crate::engine::handler::{Handler, Readiness};
use crate::model::fault::Failure;
use crate::model::tenant::Owner;
use crate::model::time::{Time, secs};

/// This many fetches are open at once, besides those that have taken long. So hung ones shut no tenant out.
const MOST_OPEN: usize = 32;
const LONG: Duration = secs(1);

pub struct Preparations {
    handler: Arc<dyn Handler>,
    calls: Calls<Owner>,
    /// When each fetch began, if it has.
    wanted: BTreeMap<Owner, Option<Time>>,
    waiting: VecDeque<Owner>,
    /// The open fetches that count, oldest first.
    recent: VecDeque<Owner>,
}

impl Preparations {
    pub fn new(handler: Arc<dyn Handler>) -> Preparations {
        Preparations {
            handler,
            calls: Calls::new(),
            wanted: BTreeMap::new(),
            waiting: VecDeque::new(),
            recent: VecDeque::new(),
        }
    }

    /// Returns whether a job of `owner` may start now, or why none can be sent.
    pub fn look(&mut self, owner: &Owner) -> Result<bool, Failure> {
        let readiness = self.handler.readiness(owner.as_ref())?;
        if readiness != Readiness::Ready && !self.wanted.contains_key(owner) {
            self.wanted.insert(owner.clone(), None);
            self.waiting.push_back(owner.clone());
        }
        Ok(readiness != Readiness::Missing)
    }

    /// Whether its jobs have waited long for their credentials or their host.
    pub fn is_slow(&self, owner: &Owner, now: Time) -> bool {
        self.wanted
            .get(owner)
            .copied()
            .flatten()
            .is_some_and(|at| now - at >= LONG)
    }

    /// Makes the calls that there is room for.
    pub fn call(&mut self, now: Time) {
        let is_recent = |owner: &Owner| {
            self.wanted
                .get(owner)
                .copied()
                .flatten()
                .is_some_and(|at| now - at < LONG)
        };
        self.recent.retain(is_recent);
        while self.recent.len() < MOST_OPEN
            && let Some(owner) = self.waiting.pop_front()
        {
            self.wanted.insert(owner.clone(), Some(now));
            self.recent.push_back(owner.clone());
            let handler = self.handler.clone();
            self.calls.make(async move {
                handler.prepare(owner.as_ref()).await;
                owner
            });
        }
    }

    /// Dropping the future loses nothing.
    pub async fn next(&mut self) -> Owner {
        let owner = self.calls.answer().await;
        self.wanted.remove(&owner);
        owner
    }
}
