//! Puts a worker together with its limiter, and with the background tasks that must run beside it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use tokio_util::sync::CancellationToken;

use super::fleet::report::Reporter;
use super::gate::Gate;
use super::handler::Handler;
use super::journal::{Journal, SharedJournal};
use super::limiter::{self, Budget, Limiter};
use super::meter::Meter;
use super::queue::Queue;
use super::sink::Sink;
use super::store::memory::Memory;
use super::store::{Names, Store, Table, keys};
use super::worker::{self, Controls, Notices, Parts, Stop, Worker};
use crate::model::error::Unfinished;
use crate::model::time::{Time, secs};
use crate::policy::failures::scopes;

/// For the background tasks' last words to the table and to ECS.
pub const FAREWELL: Duration = secs(3);

/// Where the limits are kept, and so who shares them.
pub enum Sharing {
    Fleet {
        table: Arc<dyn Table>,
        names: Names,
    },
    /// The state file of a `run`.
    Local {
        store: Arc<dyn Store>,
        journal: Arc<dyn Journal>,
    },
    /// Nowhere. Nothing is sent within a gap of `last_send`.
    Alone {
        last_send: Time,
    },
}

/// All that differs between `run`, `work`, the demo and the simulation.
pub struct Blueprint {
    pub queue: Arc<dyn Queue>,
    pub handler: Arc<dyn Handler>,
    pub sink: Option<Arc<dyn Sink>>,
    pub sharing: Sharing,
    pub limits: limiter::Settings,
    pub settings: worker::Settings,
    pub meter: Meter,
    pub controls: Controls,
}

pub struct Assembly {
    pub worker: BoxFuture<'static, Stop>,
    pub background: Vec<BoxFuture<'static, ()>>,
    /// Cancelled when the worker has stopped, which ends the background tasks.
    pub closing: CancellationToken,
    pub limiter: Arc<dyn Limiter>,
}

impl Blueprint {
    /// Waits until the handler can take jobs. Returns false if a signal came first.
    pub async fn warm_up(&self) -> Result<bool> {
        let warmed = self
            .controls
            .stop
            .run_until_cancelled(self.handler.warm_up())
            .await;
        Ok(warmed.transpose()?.is_some())
    }

    pub fn assemble(self) -> Assembly {
        let Blueprint {
            queue,
            handler,
            sink,
            sharing,
            limits,
            settings,
            meter,
            controls,
        } = self;
        let closing = CancellationToken::new();
        let mut background = Vec::new();
        background.extend(sharing.reporter(&meter).map(|reporter| {
            let closing = closing.clone();
            async move { reporter.keep(&closing).await }.boxed()
        }));
        let cancellations = sharing.cancellations();
        let journal = sharing.journal(&meter);
        let limiter = sharing.limiter(limits, &meter, &closing, &mut background);
        let patience = scopes::Settings {
            max_outage: settings.max_outage,
            is_awaited: settings.until_empty,
        };
        let gate = Gate::new(limiter, patience, handler.role(), meter.clone());
        background.push(serve(handler.clone(), gate.clone(), closing.clone()).boxed());
        let limiter = gate.limiter.clone();
        let parts = Parts {
            queue,
            gate,
            handler,
            sink,
            cancellations,
            journal,
            meter,
        };
        let ended = closing.clone().drop_guard();
        let worker = async move {
            let _ended = ended;
            Worker::new(settings, parts, controls).drain().await
        };
        Assembly {
            worker: worker.boxed(),
            background,
            closing,
            limiter,
        }
    }
}

async fn serve(handler: Arc<dyn Handler>, gate: Arc<Gate>, closing: CancellationToken) {
    closing.run_until_cancelled(handler.serve(gate)).await;
}

impl Sharing {
    fn cancellations(&self) -> Option<Notices> {
        let Sharing::Fleet { table, names } = self else {
            return None;
        };
        Some(Notices {
            store: table.clone(),
            key: keys::cancelled(&names.queue),
        })
    }

    pub fn journal(&self, meter: &Meter) -> Arc<dyn Journal> {
        let clock = meter.clock.clone();
        match self {
            Sharing::Fleet { table, names } => {
                Arc::new(SharedJournal::new(table.clone(), &names.queue, clock))
            }
            Sharing::Local { journal, .. } => journal.clone(),
            Sharing::Alone { .. } => Arc::new(SharedJournal::new(
                Arc::new(Memory::default()),
                Names::LOCAL,
                clock,
            )),
        }
    }

    fn reporter(&self, meter: &Meter) -> Option<Reporter> {
        match self {
            Sharing::Fleet { table, names } => Some(Reporter::new(
                table.clone(),
                &names.queue,
                meter.clone(),
                true,
            )),
            Sharing::Local { store, .. } => Some(Reporter::new(
                store.clone(),
                Names::LOCAL,
                meter.clone(),
                false,
            )),
            Sharing::Alone { .. } => None,
        }
    }

    /// Adds to `background` the task without which the limiter grants nothing.
    pub fn limiter(
        self,
        limits: limiter::Settings,
        meter: &Meter,
        closing: &CancellationToken,
        background: &mut Vec<BoxFuture<'static, ()>>,
    ) -> Arc<dyn Limiter> {
        let closing = closing.clone();
        let (store, last_send): (Arc<dyn Store>, Time) = match self {
            Sharing::Fleet { table, names } => {
                let budget = Arc::new(Budget::shared(limits, names, table, meter.clone()));
                let kept = budget.clone();
                background.push(async move { kept.keep(&closing).await }.boxed());
                return budget;
            }
            Sharing::Local { store, .. } => (store, Time(0)),
            Sharing::Alone { last_send } => (Arc::new(Memory::default()), last_send),
        };

        let budget = Arc::new(Budget::local(
            limits,
            Names::local(),
            store,
            last_send,
            meter.clone(),
        ));
        let kept = budget.clone();
        background.push(async move { kept.keep(&closing).await }.boxed());
        budget
    }
}

impl Assembly {
    /// Runs the worker until it stops. `beside` runs with the background tasks, and should end with `closing` too.
    pub async fn drain(self, beside: impl Future) -> Result<Stop> {
        let Assembly {
            worker,
            background,
            closing,
            ..
        } = self;
        // A task of its own, so that its every step does not poll the background tasks too.
        let worker = tokio::spawn(worker);
        tokio::select! {
            _ = async { tokio::join!(join_all(background), beside) } => {}
            () = async { closing.cancelled().await; tokio::time::sleep(FAREWELL).await } => {}
        }
        worker.await.context(Unfinished)
    }
}
