//! What a worker on SQS has around it: its queue and table, its place in ECS, and the background tasks for those.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::OptionFuture;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::agent::{Agent, Metadata};
use super::clock_watch;
use super::cloud::Cloud;
use super::ecs::{Service, ServiceName};
use super::protection::Protection;
use super::queue::{self, SqsQueue};
use super::scaler::{self, Scaler};
use super::sqs::Sqs;
use super::table::Dynamo;
use crate::engine::assembly::Sharing;
use crate::engine::fleet::metrics::Metrics;
use crate::engine::limiter;
use crate::engine::meter::Meter;
use crate::engine::queue::Queue;
use crate::engine::queue::urgent::WithUrgent;
use crate::engine::store::{Store, keys};
use crate::model::time::Time;

pub struct Task {
    pub cloud: Cloud,
    pub queue: Arc<dyn Queue>,
    table: Option<Arc<dyn Dynamo>>,
    /// `None` outside ECS.
    ecs: Option<OnEcs>,
    service: Option<Arc<dyn Service>>,
    meter: Meter,
}

struct OnEcs {
    agent: Agent,
    metadata: Metadata,
}

/// The background tasks that a task may have.
pub struct Duties {
    pub scaler: Option<Scaler>,
    pub emits_metrics: bool,
    /// How far this task's clock may be off.
    pub tolerated_skew: Option<Duration>,
    pub retiring: Arc<AtomicBool>,
    pub timeout: Duration,
}

impl Task {
    /// Reaches everything before a job is taken. Unless `is_service_named`, a task on ECS finds its own.
    pub async fn connect(
        cloud: Cloud,
        settings: queue::Settings,
        is_service_named: bool,
        meter: &Meter,
    ) -> Result<Task> {
        let open = |name: &str| cloud.clients.table(name, Some(meter.clock.clone()));
        let table = cloud.table.as_deref().map(open);
        let reach_table = async {
            let Some(table) = &table else { return Ok(()) };
            table
                .read(&[keys::pace(&cloud.names.budget)])
                .await
                .map(drop)
        };
        let (dead_letters, ()) = tokio::try_join!(cloud.dead_letters(), reach_table)?;
        let open = |sqs: &Sqs| SqsQueue {
            name: cloud.names.queue.clone(),
            queue: sqs.calls.clone(),
            dead_letters: dead_letters.calls.clone(),
            settings,
        };
        let queue: Arc<dyn Queue> = match cloud.urgent().await? {
            Some(urgent) => Arc::new(WithUrgent {
                usual: open(&cloud.sqs),
                urgent: open(urgent),
            }),
            None => Arc::new(open(&cloud.sqs)),
        };
        let ecs = match Agent::find()? {
            Some(agent) => Some(OnEcs {
                metadata: agent.metadata().await?,
                agent,
            }),
            None => None,
        };
        let service = match &ecs {
            Some(ecs) if !is_service_named => own_service(&cloud, &ecs.metadata).await,
            _ => cloud.service.clone(),
        };
        Ok(Task {
            service: service.map(|name| cloud.clients.service(name)),
            queue,
            meter: meter.clone(),
            cloud,
            table,
            ecs,
        })
    }

    /// `is_divided` if `limits` are already this task's part under `--share`.
    pub fn sharing(&self, limits: &limiter::Settings, is_divided: bool) -> Result<Sharing> {
        if let Some(table) = self.table.clone() {
            return Ok(Sharing::Fleet {
                table,
                names: self.cloud.names.clone(),
            });
        }
        if is_divided {
            // The task that this one replaces may have sent a moment ago.
            return Ok(Sharing::Alone {
                last_send: self.meter.clock.now(),
            });
        }
        ensure!(
            !limits.is_limiting(),
            "other workers may run beside this one, and each would use the whole limit\n\
             hint: give --table to share it; or --share N, where N is the most workers that can ever run, which is 1 for a lone one"
        );
        Ok(Sharing::Alone { last_send: Time(0) })
    }

    pub fn scaler(&self, settings: scaler::Settings) -> Result<Scaler> {
        Ok(Scaler {
            settings,
            service: self.service.clone().context(
                "--max-tasks needs a service to scale\nhint: give --service CLUSTER/NAME",
            )?,
            store: self.store().context(
                "--max-tasks needs a table, to choose one task as the scaler\nhint: give --table",
            )?,
            queue: self.queue.clone(),
            names: self.cloud.names.clone(),
            clock: self.meter.clock.clone(),
        })
    }

    pub async fn keep(&self, duties: Duties, closing: CancellationToken) {
        let closing = &closing;
        let ecs = self.ecs.as_ref();
        let protection = ecs
            .zip(self.service.as_deref())
            .map(|(ecs, service)| Protection {
                agent: &ecs.agent,
                task: &ecs.metadata,
                service,
                clients: &*self.cloud.clients,
                meter: &self.meter,
                retiring: &duties.retiring,
                timeout: duties.timeout,
            });
        let metrics = duties.emits_metrics.then(|| Metrics {
            queue: Some(self.queue.clone()),
            store: self.store(),
            names: self.cloud.names.clone(),
            meter: self.meter.clone(),
        });
        let skew = duties.tolerated_skew.filter(|_| self.table.is_some());
        tokio::join!(
            OptionFuture::from(duties.scaler.as_ref().map(|scaler| scaler.keep(closing))),
            OptionFuture::from(
                protection
                    .as_ref()
                    .map(|protection| protection.keep(closing))
            ),
            OptionFuture::from(metrics.as_ref().map(|metrics| metrics.keep(closing))),
            OptionFuture::from(
                ecs.zip(skew)
                    .map(|(ecs, skew)| clock_watch::keep(&ecs.agent, skew, closing))
            ),
        );
    }

    fn store(&self) -> Option<Arc<dyn Store>> {
        self.table.clone().map(|table| table as Arc<dyn Store>)
    }
}

async fn own_service(cloud: &Cloud, task: &Metadata) -> Option<ServiceName> {
    let name = match task.service_name.clone() {
        Some(name) => name,
        None => {
            let origin = cloud.clients.origin(task.cluster(), &task.task_arn).await;
            let origin = origin.inspect_err(|error| {
                warn!("cannot find this task's service; give --service: {error:#}")
            });
            origin.ok()??.service?
        }
    };
    Some(ServiceName {
        cluster: task.cluster().into(),
        name,
    })
}
