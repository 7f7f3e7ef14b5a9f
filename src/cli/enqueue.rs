//! `drainer enqueue`: checks a whole file, then sends it to SQS.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use tokio_util::sync::CancellationToken;

use super::flags::{
    A_YEAR, Given, InputFlags, QueueFlag, RowFlags, ServiceFlag, TableFlags, UrgentFlag, defaults,
    duration, idle,
};
use super::producer::{Producer, Sending};
use super::progress::Progress;
use super::site::Site;
use super::terminal::say;
use super::wait::{self, Goal, Summary};
use super::{Exit, Unfinished, drain, dry_run};
use crate::aws::cloud::Cloud;
use crate::cli::flags::as_typed;
use crate::engine::fleet::batches::{Count, Files};
use crate::engine::fleet::cancelled::Cancelled;
use crate::engine::store::{Document, keys};
use crate::files::beside;
use crate::files::input::{self, Staged};
use crate::http::requests;
use crate::model::text::{count, plural, printable, quoted, shown};
use crate::model::time::secs;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    queue: QueueFlag,
    #[command(flatten)]
    table: TableFlags,
    #[command(flatten)]
    service: ServiceFlag,
    /// Send each line as it is, for workers with --forward or --exec
    #[arg(long)]
    opaque: bool,
    /// Then wait for the jobs to end, as `drainer wait` does
    #[arg(long)]
    wait: bool,
    /// With --wait, exit 3 if jobs are left after this long
    #[arg(long = "timeout", default_value = defaults::WAIT_TIMEOUT, value_name = "TIME", value_parser = duration(secs(0), A_YEAR))]
    patience: Duration,
    /// Send to the urgent queue, whose jobs go first
    #[arg(long = "urgent")]
    is_urgent: bool,
    #[command(flatten)]
    urgent: UrgentFlag,
    /// Print one line of JSON at the end
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    input: InputFlags,
}

impl Args {
    pub async fn run(self, is_embedded: bool) -> Result<Exit> {
        let is_opaque = self.opaque || is_embedded;
        let staged = self.input.read(is_opaque, None).await?;
        if self.input.dry_run {
            ensure!(!self.json, idle("--json", "a real run, without --dry-run"));
            return preview(&staged, is_opaque).map(|()| Exit::Done);
        }
        let given = Given {
            table: self.table.clone(),
            service: self.service.clone(),
            urgent: self.urgent.clone(),
            ..Given::default()
        };
        let cloud = &Arc::new(self.queue.open(given).await?);
        let batch = self.input.batch_name(None, cloud.clock.now());
        if self.input.batch.is_some() {
            check_name(cloud, &batch, &staged).await?;
        }
        let no_urgent = "--urgent needs a second queue\nhint: give --urgent-queue, or tag the queue with drainer:urgent";
        let sqs = if self.is_urgent {
            cloud.urgent().await?.context(no_urgent)?
        } else {
            &cloud.sqs
        };
        let producer = Producer {
            staged: &staged,
            cloud,
            sqs,
            batch: &batch,
            began: cloud.clock.now(),
        };
        let misfits = producer.misfits()?;
        if !misfits.is_empty() {
            return Err(input::refusal(&self.input.file, misfits, false));
        }

        let site = Site::Cloud(cloud.clone());
        let goal = Goal::new(cloud.table.as_ref().map(|_| batch.clone()), self.patience);
        let goal = if self.wait && staged.count > 0 {
            Some(goal.starting_now(&site).await?)
        } else {
            None
        };
        // Counted first, so that nobody takes the batch for finished while it is still being sent.
        let is_counted = producer
            .count(Count {
                sent: staged.count,
                ..Count::default()
            })
            .await;
        let goal = goal.map(|goal| {
            if is_counted {
                goal
            } else {
                goal.of_whole_queue()
            }
        });
        let stop = drain::catch_signals()?.stop;
        let sending = send(&producer, &stop).await;
        let sent = sending.sent;
        say(format!(
            "sent {} to {} as batch {batch}",
            plural(sent, "job"),
            sqs.name
        ));
        if sent > 0 {
            super::wake(cloud).await;
        }
        let mut summary = Summary {
            batch: Some(batch.clone()),
            sent: Some(sent),
            waited: None,
        };
        if sent < staged.count {
            producer
                .count(Count {
                    unsent: staged.count - sent,
                    ..Count::default()
                })
                .await;
            let error = self.stopped_partway(&producer, sending, is_opaque)?;
            // The error says where the unsent jobs are, and no other may take its place.
            _ = summary.print_if(self.json);
            return Err(error);
        }
        if self.input.batch.is_some() && sent > 0 {
            producer.note_file().await;
        }
        let exit = match goal {
            Some(goal) => stop
                .run_until_cancelled(goal.reach(&site, &mut summary))
                .await
                .unwrap_or(Ok(Exit::Unfinished)),
            None => Ok(Exit::Done),
        };
        if self.wait && sent == 0 {
            say("there is nothing to wait for");
            summary.waited = Some(wait::Waited::FOR_NOTHING);
        }
        summary.print_if(self.json)?;
        exit
    }

    /// Saves what was not sent, and returns the error that says how to send it.
    fn stopped_partway(
        &self,
        producer: &Producer,
        mut sending: Sending,
        is_opaque: bool,
    ) -> Result<anyhow::Error> {
        let error = sending
            .error
            .take()
            .unwrap_or_else(|| anyhow!("interrupted"));
        let in_doubt = crate::model::error::is_transient(&error).then_some(sending.failed.len());
        if sending.sent == 0 && in_doubt.is_none() {
            return Ok(error);
        }
        let path: PathBuf = beside(
            &crate::files::input::source::stem(&self.input.file),
            ".unsent.jsonl",
        );
        let unsent = producer.staged.count - sending.sent;
        producer
            .save_unsent(&sending, &path)
            .with_context(|| {
                format!(
                    "cannot save the {} to `{}`",
                    plural(unsent, "unsent job"),
                    shown(&path)
                )
            })
            .context(Unfinished)?;
        let doubt = in_doubt.map(|jobs| {
            format!(
                "; SQS gave no answer for {}, which may have arrived too",
                count(jobs as u64)
            )
        });
        let queue = self.queue.queue.as_deref().unwrap_or_default();
        let opaque = if is_opaque { " --opaque" } else { "" };
        let urgent = if self.is_urgent {
            format!(" --urgent --urgent-queue {}", quoted(&producer.sqs.name))
        } else {
            String::new()
        };
        // The saved lines do not hold what a column gave a message for own code.
        let columns = if is_opaque {
            self.input.rows.column_flags()
        } else {
            String::new()
        };
        let order = RowFlags::order_flag(self.input.rows.order(is_opaque, false)?);
        let service = self.service.service.as_ref().map(ToString::to_string);
        let site = as_typed([
            ("--table", &self.table.table),
            ("--budget", &self.table.budget),
            ("--service", &service),
        ]);
        let command = format!(
            "drainer enqueue {} --queue {} --batch {}{site}{opaque}{columns}{order}{urgent}",
            quoted(&shown(&path)),
            quoted(queue),
            quoted(producer.batch)
        );
        Ok(anyhow!(
            "{error:#}\nhint: {} not sent{}. To send the rest: {command}",
            plural(unsent, "job"),
            doubt.unwrap_or_default()
        )
        .context(Unfinished))
    }
}

fn preview(staged: &Staged, is_opaque: bool) -> Result<()> {
    let mut out = io::stdout().lock();
    for (row, index) in staged.rows().take(dry_run::SHOWN).zip(0..) {
        let body = row?.body;
        let request = requests::outline(&body).ok().filter(|_| !is_opaque);
        let request = request.unwrap_or_else(|| printable(&body));
        writeln!(out, "{}\n", dry_run::abridged(request, index))?;
    }
    Ok(writeln!(
        out,
        "{} would be sent. Nothing was.",
        plural(staged.count, "job")
    )?)
}

async fn send(producer: &Producer<'_>, stop: &CancellationToken) -> Sending {
    let total = producer.staged.count;
    let mut progress = Progress::new();
    // A long file's first jobs need not wait for its last to be sent.
    let mut wakes_early = total > 1000;
    let show = async |sent: u64| {
        if sent > 0 && std::mem::take(&mut wakes_early) {
            super::wake(producer.cloud).await;
        }
        progress.show(sent, total, "", "sending to SQS");
    };
    producer.send(stop, show).await
}

/// The jobs matter more than the table, so one that cannot be read stops nothing.
async fn check_name(cloud: &Cloud, batch: &str, staged: &Staged) -> Result<()> {
    let Some(store) = cloud.store() else {
        return Ok(());
    };
    let mut files = Document::<Files>::new(store.clone(), keys::files(&cloud.names.queue, batch));
    let mut cancelled = Document::<Cancelled>::new(store, keys::cancelled(&cloud.names.queue));
    let (cancelled, files, count) =
        tokio::join!(cancelled.read(), files.read(), cloud.batch(batch));
    let is_cancelled = cancelled.is_ok_and(|cancelled| cancelled.has(batch));
    ensure!(
        !is_cancelled,
        "the batch `{batch}` was cancelled, and its jobs would be too\nhint: give another --batch"
    );
    ensure!(
        !files.is_ok_and(|files| files.has(&staged.digest())),
        "this file has been sent already as the batch `{batch}`\nhint: to send it once more, give another --batch"
    );
    if let Ok(Some(count)) = count
        && count != Count::default()
    {
        tracing::warn!(
            "the name `{batch}` was used before, so `wait` and `results` take both for \
             one batch; for a new one, give another --batch"
        );
    }
    Ok(())
}
