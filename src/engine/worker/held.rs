//! A job in this worker's hand, and how it and its pages leave.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use serde_json::value::RawValue;

use crate::engine::handler::{Attempt, Hop, Output, Summary};
use crate::model::history::History;
use crate::model::message::{Message, Stamp};
use crate::model::tenant::Owner;
use crate::model::time::Time;
use crate::policy::bulk::{Filling, Piece};

const OVERHEAD: usize = 1 << 10;

pub struct Held {
    /// Tells it from every other job that this worker has held.
    pub number: u64,
    /// Shared with its request while that runs.
    pub attempt: Arc<Attempt>,
    pub url: Option<String>,
    pub meta: Option<Box<RawValue>>,
    /// Why it can never be sent.
    pub refusal: Option<String>,
    pub own_cost: u64,
    pub received_at: Time,
    pub ready_at: Time,
    /// When it first had a page that the queue does not know of.
    pub paged_at: Option<Time>,
    /// Whether it is to be sent as a control or a probe.
    pub is_drawn: bool,
    pub piece: Option<Piece>,
    /// With `--bulk`, the jobs that go wherever it goes, and share its request.
    pub company: Company,
    _bytes: Counted,
}

#[derive(Default)]
pub struct Company {
    pub jobs: Vec<Held>,
    /// With the job that stands for them.
    pub filling: Filling,
    /// Whether another job may join. A request that has been tried stays as it is, so that its key repeats.
    pub has_room: bool,
}

impl Held {
    pub fn new(number: u64, message: Message, summary: Summary, bytes: &Bytes, now: Time) -> Held {
        let mut stamp = message.stamp.clone();
        stamp.batch = stamp.batch.or(summary.batch);
        let id = stamp.id.clone().or(summary.id);
        let own_cost = stamp.cost.or(summary.cost).unwrap_or(1);
        let mut company = Company {
            has_room: summary.piece.is_some(),
            ..Company::default()
        };
        company.filling.add(summary.piece.as_ref(), own_cost);
        Held {
            // Jobs in bulk are so many that what each takes beside its message counts too.
            _bytes: bytes
                .count(message.body.len() + summary.piece.as_ref().map_or(0, |_| OVERHEAD)),
            company,
            piece: summary.piece,
            number,
            url: summary.url,
            meta: summary.meta,
            refusal: message.flaw.clone().or(summary.refusal),
            own_cost,
            received_at: now,
            ready_at: now,
            paged_at: None,
            is_drawn: false,
            attempt: Arc::new(Attempt {
                message: Arc::new(message),
                id: id.unwrap_or_else(|| stamp.key.clone()),
                tenant: summary.tenant,
                stamp,
                hop: Hop::default(),
                proxy: None,
                company: Vec::new(),
            }),
        }
    }

    pub fn edit(&mut self) -> &mut Attempt {
        Arc::make_mut(&mut self.attempt)
    }

    pub fn owner(&self) -> &Owner {
        &self.attempt.tenant
    }

    pub fn history(&self) -> &History {
        &self.attempt.stamp.history
    }

    /// Whether its lane counts it as away while it is back in the queue.
    pub fn has_been_put_off(&self) -> bool {
        self.attempt.stamp.absences > 0 || self.history().failures > 0
    }

    pub fn is_urgent(&self) -> bool {
        self.attempt.message.is_urgent
    }

    pub fn message_id(&self) -> &str {
        &self.attempt.message.id
    }

    /// A job pays its cost when it is submitted, and again only for each page.
    pub fn cost(&self) -> u64 {
        if self
            .attempt
            .stamp
            .next
            .as_ref()
            .is_some_and(|step| !step.is_page())
        {
            0
        } else {
            self.company.filling.cost
        }
    }
}

/// A job that is done, or dead of `error`.
pub struct Ended {
    pub job: Held,
    pub error: Option<String>,
    pub output: Output,
    pub took: Duration,
}

impl Ended {
    pub fn unsent(job: Held, error: String) -> Ended {
        Ended {
            job,
            error: Some(error),
            output: Output::default(),
            took: Duration::ZERO,
        }
    }
}

/// Where a job goes after a reply.
pub enum Onward {
    Leaves(Departure),
    /// It is its lane's next: its attempt goes on with another request, or the API has said when there is room for it.
    AtOnce(Held),
    /// After a pause it goes before the jobs that were not throttled, or after one of them.
    Ahead(Held),
    Second(Held),
    Retry {
        job: Held,
        due: Time,
    },
    /// It has had a page, and waits for its turn at the next.
    NextPage(Held),
    /// It has a new step, which the queue learns of at once, so that a crash does not repeat a write.
    NewStep {
        job: Held,
        due: Time,
    },
}

/// What a result is made of.
pub struct Makings {
    pub attempt: Attempt,
    pub url: Option<String>,
    pub meta: Option<Box<RawValue>>,
    pub output: Output,
    pub took: Duration,
}

pub enum Departure {
    Ended(Ended),
    /// It is dead, and no dead letter.
    Cancelled(Held),
    /// A page that is not its job's last. The job itself stays, and `next` is its stamp from here on.
    Paged {
        makings: Box<Makings>,
        next: Box<Stamp>,
    },
    /// It goes back to the queue, to be received again from `due`.
    Returned {
        job: Held,
        due: Time,
    },
}

/// The size of the messages of all held jobs.
#[derive(Default)]
pub struct Bytes(Arc<AtomicUsize>);

impl Bytes {
    pub fn total(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }

    fn count(&self, bytes: usize) -> Counted {
        self.0.fetch_add(bytes, Ordering::Relaxed);
        Counted {
            total: self.0.clone(),
            bytes,
        }
    }
}

struct Counted {
    total: Arc<AtomicUsize>,
    bytes: usize,
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
