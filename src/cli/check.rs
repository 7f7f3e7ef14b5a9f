//! `drainer check`: looks at each part of a set-up, and takes no job.

use std::time::Duration;

use anyhow::{Result, bail};
use console::style;

use super::Exit;
use super::flags::{DlqFlag, Given, QueueFlag, ServiceFlag, TableFlags, UrgentFlag};
use crate::aws;
use crate::aws::cloud::Cloud;
use crate::aws::sqs::Sqs;
use crate::cli::terminal;
use crate::engine::fleet::observe::Fleet;
use crate::engine::store::{Swap, keys};
use crate::http::save::{Saver, Template};
use crate::model::error::{BadArgument, is_transient};
use crate::model::location::Location;
use crate::model::text::{count, printable, shown, span};
use crate::model::time::secs;

const LONGEST_RETENTION: Duration = secs(14 * 86_400);
const LONGER_RETENTION: &str = "set its MessageRetentionPeriod to 1209600, which is 14 days";
/// Every receive counts, so under this a few restarts would kill healthy jobs.
const FEWEST_RECEIVES: u32 = 10;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    queue: QueueFlag,
    #[command(flatten)]
    dlq: DlqFlag,
    #[command(flatten)]
    table: TableFlags,
    #[command(flatten)]
    service: ServiceFlag,
    /// Where results go [default: the queue's drainer:results tag]
    #[arg(short, long, value_name = "PLACE")]
    out: Option<Location>,
    /// The workers' --save, whose bucket is then tried
    #[arg(long, value_name = "PATH")]
    save: Option<Template>,
    #[command(flatten)]
    urgent: UrgentFlag,
}

enum Finding {
    Fine(String),
    /// It works, but something is worth changing.
    Doubtful {
        what: String,
        fix: &'static str,
    },
}

fn doubtful(what: impl Into<String>, fix: &'static str) -> Result<Finding> {
    Ok(Finding::Doubtful {
        what: what.into(),
        fix,
    })
}

impl Args {
    pub async fn run(self) -> Result<Exit> {
        let cloud = self
            .queue
            .open(Given {
                table: self.table,
                service: self.service,
                dlq: self.dlq,
                urgent: self.urgent,
            })
            .await?;
        let mut findings = vec![
            ("queue", queue(&cloud).await),
            ("dead letters", dead_letters(&cloud).await),
            ("retention", retention(&cloud).await),
            ("table", table(&cloud).await),
            ("service", service(&cloud).await),
            (
                "results",
                results(&cloud, self.out.as_ref().or(cloud.results.as_ref())).await,
            ),
            ("permissions", permissions(&cloud).await),
        ];

        if let Some(found) = cloud.urgent().await.transpose() {
            findings.push(("urgent queue", found.and_then(urgent)));
        }
        if let Some(template) = self.save {
            findings.push(("saved files", saving(template).await));
        }
        let mut exit = Exit::Done;
        for (part, finding) in findings {
            let (mark, text) = match finding {
                Ok(Finding::Fine(text)) => (style("ok  ").green(), text),
                Ok(Finding::Doubtful { what, fix }) => {
                    (style("warn").yellow(), format!("{what}\nhint: {fix}"))
                }
                Err(error) => {
                    exit = if is_transient(&error) && exit != Exit::BadInput {
                        Exit::Unfinished
                    } else {
                        Exit::BadInput
                    };
                    (style("FAIL").red().bold(), format!("{error:#}"))
                }
            };
            let text = text.replace("\nhint: ", &format!("\n{:18}fix: ", ""));
            terminal::print(format_args!("{mark} {part:13}{text}"))?;
        }
        Ok(exit)
    }
}

async fn queue(cloud: &Cloud) -> Result<Finding> {
    let messages = count(cloud.sqs.counts().await?.iter().sum());
    Ok(Finding::Fine(format!(
        "`{}` is a standard queue, holding about {messages}",
        printable(&cloud.sqs.name)
    )))
}

async fn dead_letters(cloud: &Cloud) -> Result<Finding> {
    let name = printable(&cloud.dead_letters().await?.name);
    match cloud.sqs.max_receives() {
        None => doubtful(
            "the queue has no redrive policy, so a job that crashes workers comes back for ever",
            "give it one, with maxReceiveCount 20",
        ),
        Some(most) if most < FEWEST_RECEIVES => doubtful(
            format!("maxReceiveCount is {most}, and every restart spends one"),
            "raise it to 20",
        ),
        Some(most) => Ok(Finding::Fine(format!(
            "go to `{name}`; maxReceiveCount is {most}"
        ))),
    }
}

fn urgent(queue: &Sqs) -> Result<Finding> {
    let name = printable(&queue.name);
    match queue.max_receives() {
        None | Some(..FEWEST_RECEIVES) => doubtful(
            format!("`{name}` has no redrive policy, or one with few receives"),
            "give it the same as the usual queue's",
        ),
        _ if queue.retention < LONGEST_RETENTION => doubtful(
            format!("`{name}` deletes a message after {}", span(queue.retention)),
            LONGER_RETENTION,
        ),
        _ => Ok(Finding::Fine(format!("is `{name}`"))),
    }
}

async fn saving(template: Template) -> Result<Finding> {
    let folder = printable(&template.folder);
    if !folder.starts_with("s3://") {
        return doubtful(
            format!("go to `{folder}`, on each worker's own disk"),
            "on ECS, save to s3://BUCKET/PREFIX",
        );
    }
    Saver::new(template)?.warm_up().await?;
    Ok(Finding::Fine(format!("you may write to {folder}")))
}

async fn retention(cloud: &Cloud) -> Result<Finding> {
    for queue in [Some(&cloud.sqs), cloud.dead_letters().await.ok()]
        .into_iter()
        .flatten()
    {
        if queue.retention < LONGEST_RETENTION {
            let what = format!(
                "`{}` deletes a message after {}",
                printable(&queue.name),
                span(queue.retention)
            );
            return doubtful(what, LONGER_RETENTION);
        }
    }
    Ok(Finding::Fine("14 days".into()))
}

async fn table(cloud: &Cloud) -> Result<Finding> {
    let Some(name) = &cloud.table else {
        return doubtful(
            "none, so workers cannot share a limit, be steered or be counted",
            "give --table, or tag the queue with drainer:table",
        );
    };
    let table = cloud.clients.table(name, Some(cloud.clock.clone()));
    table.check_key().await?;
    Fleet::read(&*table, &cloud.names, cloud.clock.now()).await?;
    // No revision is this large, so the write is checked for permission and then refused.
    table
        .swap(
            &keys::pace(&cloud.names.budget),
            Swap {
                expected: Some(u64::MAX),
                revision: 0,
                doc: String::new(),
                expires: None,
            },
        )
        .await?;
    match table.ttl_attribute().await?.as_deref() {
        Some("expires") => Ok(Finding::Fine(format!(
            "`{}` can be read and written",
            printable(name)
        ))),
        _ => doubtful(
            "old batches' counts are never deleted",
            "turn on the table's TTL, on the attribute `expires`",
        ),
    }
}

async fn service(cloud: &Cloud) -> Result<Finding> {
    let Some(service) = cloud.ecs() else {
        return doubtful(
            "none, so `enqueue` wakes nothing",
            "on ECS, give --service, or tag the queue with drainer:service",
        );
    };
    let standing = service.state().await?;
    let what = format!(
        "`{}` runs {} of {} tasks",
        service.name(),
        standing.running,
        standing.desired
    );
    if standing.running < standing.desired {
        return doubtful(
            what,
            "if that lasts, read the service's events and its stopped tasks' logs",
        );
    }
    Ok(Finding::Fine(what))
}

async fn results(cloud: &Cloud, out: Option<&Location>) -> Result<Finding> {
    match out {
        None => doubtful(
            "no place is named, and `work` needs one",
            "give --out, or tag the queue with drainer:results",
        ),
        Some(Location::S3(location)) => {
            aws::folder(location, Some(&*cloud.clients))
                .await?
                .list(None, None)
                .await?;
            Ok(Finding::Fine(format!("{location} can be listed")))
        }
        Some(Location::Nowhere) => Ok(Finding::Fine("are not wanted".into())),
        Some(Location::Standard) => Ok(Finding::Fine("go to standard output".into())),
        Some(Location::File(path))
            if std::path::absolute(path)?
                .parent()
                .is_some_and(|parent| parent.is_dir())
                && !path.is_dir() =>
        {
            Ok(Finding::Fine(format!("go to `{}`", shown(path))))
        }
        Some(Location::File(path)) => {
            bail!(
                "`{}` is not a file in a folder that exists\nhint: create the folder",
                shown(path)
            )
        }
    }
}

/// SQS checks the permission before the receipt, so a made-up one tells without touching a message.
async fn permissions(cloud: &Cloud) -> Result<Finding> {
    const RECEIPT: &str = "drainer-check";
    for probe in [
        cloud.sqs.delete(&[RECEIPT]).await,
        cloud.sqs.hide(&[(RECEIPT, secs(1))]).await,
    ] {
        // SQS may refuse the receipt for the whole call, and not only for its entry.
        if let Some(error) = probe.err().filter(|error| !error.is::<BadArgument>()) {
            return Err(error);
        }
    }
    Ok(Finding::Fine(
        "you may delete and extend messages; sending and receiving are not tried".into(),
    ))
}
