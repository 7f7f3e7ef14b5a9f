//! Where jobs wait. The drain loop sees only this trait.

pub mod urgent;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use tokio::sync::OwnedSemaphorePermit;

use crate::model::message::{Message, Stamp};
use crate::model::record::Ending;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    Usual,
    Urgent,
}

/// How the backends differ.
#[derive(Clone, Copy, Debug)]
pub struct Traits {
    /// The most messages in one call.
    pub batch: usize,
    /// How long an ack is worth keeping for others to join it.
    pub linger: Duration,
    /// How many such calls may be open. With one, acks take effect in order.
    pub calls: usize,
    /// How long a message stays ours unless renewed. `None`: as long as the process lives.
    pub lease: Option<Duration>,
    pub receive_wait: Duration,
    /// Whether acknowledging a job stores its result too.
    pub keeps_results: bool,
    pub has_urgent: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub visible: u64,
    pub leased: u64,
    pub delayed: u64,
}

impl Counts {
    pub fn plus(self, other: Counts) -> Counts {
        Counts {
            visible: self.visible + other.visible,
            leased: self.leased + other.leased,
            delayed: self.delayed + other.delayed,
        }
    }

    pub fn total(self) -> u64 {
        self.visible + self.leased + self.delayed
    }
}

impl From<[u64; 3]> for Counts {
    fn from([visible, leased, delayed]: [u64; 3]) -> Counts {
        Counts {
            visible,
            leased,
            delayed,
        }
    }
}

/// What the queue is told when we let go of a message.
#[derive(Clone, Debug)]
pub struct Ack {
    pub message: Arc<Message>,
    /// The newest, if the message was delivered again while we held it.
    pub receipt: String,
    /// What the message carries from here on.
    pub stamp: Stamp,
    pub fate: Fate,
    /// It is dead, and becomes no dead letter.
    pub is_cancelled: bool,
    /// For a write, its number in the worker's hand.
    pub write: Option<u64>,
    /// Whether the worker is still renewing the lease that `receipt` belongs to.
    pub has_lease: bool,
    pub progress: Progress,
    /// The memory that its result is counted against.
    pub _room: Option<Arc<OwnedSemaphorePermit>>,
}

impl Ack {
    pub fn new(message: Arc<Message>, stamp: Stamp, fate: Fate) -> Ack {
        Ack {
            receipt: message.receipt.clone(),
            message,
            stamp,
            fate,
            is_cancelled: false,
            write: None,
            has_lease: true,
            progress: Progress::Pending,
            _room: None,
        }
    }

    pub fn is_return(&self) -> bool {
        matches!(self.fate, Fate::Returned { .. })
    }

    /// Whether the job goes back at once, and as it came.
    pub fn is_hand_back(&self) -> bool {
        matches!(self.fate, Fate::Returned { after } if after.is_zero())
            && self.stamp == self.message.stamp
    }

    /// Whether it must not take effect unless its job's earlier pages have been stored.
    pub fn follows_pages(&self) -> bool {
        self.stamp.page().is_some() || matches!(self.fate, Fate::Paged { .. })
    }

    pub fn result(&self) -> Option<Arc<str>> {
        match &self.fate {
            Fate::Ended { result, .. } | Fate::Paged { result, .. } => Some(result.clone()),
            Fate::Returned { .. } | Fate::Replaced(_) => None,
        }
    }
}

#[derive(Clone, Debug)]
pub enum Fate {
    Ended {
        ending: Ending,
        result: Arc<str>,
    },
    /// The job stays ours, and has a page to store. Only for a queue that keeps results.
    Paged {
        page: u32,
        result: Arc<str>,
    },
    Returned {
        after: Duration,
    },
    /// These messages take its place, or with none, a twin has. Never for a state file.
    Replaced(Arc<[String]>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Pending,
    /// Its copy is safe elsewhere, and only the original is left to delete.
    Copied,
    Acknowledged,
}

#[async_trait]
pub trait Queue: Send + Sync {
    fn traits(&self) -> Traits;

    /// Waits up to `receive_wait` for up to `most` messages. Do not drop the future: SQS may hand
    /// messages to a receive whose caller has gone, and they then stay hidden for a whole lease.
    async fn receive(&self, most: usize) -> Result<Vec<Message>>;

    /// The same, but from anywhere among the jobs that are left, if the queue can choose.
    async fn draw(&self, most: usize) -> Result<Vec<Message>> {
        self.receive(most).await
    }

    /// The same, from the jobs that go first. Only for a queue that `has_urgent`.
    async fn receive_urgent(&self, _most: usize) -> Result<Vec<Message>> {
        Ok(Vec::new())
    }

    /// Extends each lease from now, and says which were.
    async fn renew(&self, receipts: &[String]) -> Result<Vec<bool>>;

    /// Takes each ack as far as it can. After an error, call again with those not acknowledged.
    async fn acknowledge(&self, batch: &mut [Ack]) -> Result<()>;

    async fn counts(&self) -> Result<Counts>;

    /// Whether `message` can go back with `stamp`.
    fn can_store(&self, _message: &Message, _stamp: &Stamp) -> bool {
        true
    }
}

/// How many received jobs should be in hand, and how many are.
pub struct Prefetch {
    pub priority: Priority,
    pub want: usize,
    pub have: usize,
    /// Whether they are wanted for controls or probes.
    pub is_drawn: bool,
}
