//! What a worker is made of, how it is steered, and why it stops.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use crate::engine::gate::Gate;
use crate::engine::handler::Handler;
use crate::engine::journal::Journal;
use crate::engine::meter::Meter;
use crate::engine::queue::Queue;
use crate::engine::sink::Sink;
use crate::engine::store::Store;
use crate::model::order::Order;
use crate::policy::failures::backoff::Backoff;
use crate::policy::failures::halt::Halt;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub concurrency: usize,
    /// The most jobs in one request.
    pub bulk: usize,
    pub timeout: Duration,
    pub max_attempts: u32,
    pub backoff: Backoff,
    pub max_outage: Duration,
    pub grace: Duration,
    /// For writes whose stamps name none.
    pub order: Order,
    /// Whether to end when the queue is empty, or when what is left cannot succeed.
    pub until_empty: bool,
    /// Whether to warn if the first job has no cost.
    pub expects_costs: bool,
    /// Whether to warn if the first job has no tenant.
    pub expects_tenants: bool,
}

pub struct Parts {
    pub queue: Arc<dyn Queue>,
    pub gate: Arc<Gate>,
    pub handler: Arc<dyn Handler>,
    pub sink: Option<Arc<dyn Sink>>,
    pub cancellations: Option<Notices>,
    pub journal: Arc<dyn Journal>,
    pub meter: Meter,
}

/// How others steer a worker.
#[derive(Clone, Default)]
pub struct Controls {
    pub stop: CancellationToken,
    /// Ends the grace at once.
    pub abort: CancellationToken,
    /// While set, it finishes its running jobs and takes no new ones.
    pub retiring: Arc<AtomicBool>,
}

/// Why a worker stopped.
#[derive(Debug)]
pub enum Stop {
    Drained,
    Signalled,
    Halted(Halt),
    Broken(anyhow::Error),
}

/// Where a queue's cancellations are kept.
#[derive(Clone)]
pub struct Notices {
    pub store: Arc<dyn Store>,
    pub key: String,
}
