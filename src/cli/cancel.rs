//! `drainer cancel`: stops a batch, and has the workers clear what is left of it.

use anyhow::{Context, Result, ensure};

use super::Exit;
use super::flags::{AllowFlag, Given, QueueFlag, ServiceFlag, TableFlags, name};
use super::terminal::say;
use crate::aws::cloud::NO_TABLE;
use crate::engine::fleet::batches::Count;
use crate::engine::fleet::cancelled::Cancelled;
use crate::engine::store::{Document, keys};
use crate::model::allow::Doubt;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    queue: QueueFlag,
    /// The batch to cancel
    #[arg(long, value_name = "NAME", value_parser = name)]
    batch: String,
    #[command(flatten)]
    table: TableFlags,
    #[command(flatten)]
    service: ServiceFlag,
    #[command(flatten)]
    allow: AllowFlag,
}

impl Args {
    pub async fn run(self) -> Result<Exit> {
        let batch = &self.batch;
        let cloud = self
            .queue
            .open(Given {
                table: self.table,
                service: self.service,
                ..Given::default()
            })
            .await?;
        let document = Document::<Cancelled>::new(
            cloud.store().context(NO_TABLE)?,
            keys::cancelled(&cloud.names.queue),
        );
        // Another producer's batch is unknown until one of its jobs has ended.
        if cloud.batch(batch).await? == Some(Count::default()) {
            let cause = || format!("the table knows no batch named `{batch}`; check its spelling");
            self.allow
                .allowed()
                .check(Doubt::UnknownBatch, cause)
                .map_err(anyhow::Error::msg)?;
        }
        let is_added = document
            .insist(|cancelled| cancelled.add(batch, cloud.clock.now()))
            .await?;
        ensure!(
            is_added,
            "{} batches were cancelled in the last 15 days\nhint: pause the queue, and purge it",
            Cancelled::MOST
        );
        say(format!(
            "cancelled {batch}: running jobs finish, within 3 s no new one starts, and the rest end dead"
        ));
        super::wake(&cloud).await;
        Ok(Exit::Done)
    }
}
