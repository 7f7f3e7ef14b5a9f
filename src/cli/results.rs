//! `drainer results`: each job's result once, as JSON Lines or CSV.

use std::io::{self, BufWriter, IsTerminal};

use anyhow::{Context, Result, ensure};

use super::Exit;
use super::flags::{Given, QueueOrState, items, name};
use super::site::Site;
use super::terminal::say;
use crate::aws::cloud::Cloud;
use crate::engine::fleet::batches::Span;
use crate::engine::fleet::status::Batch;
use crate::files::beside;
use crate::files::replace::Draft;
use crate::files::results::{Export, Field, Format, Gathering, Selection, Source};
use crate::files::state::Totals;
use crate::model::location::Location;
use crate::model::pointer::Pointer;
use crate::model::record::Ending;
use crate::model::tenant::Tenant;
use crate::model::text::{count, plural, printable, shown};
use crate::model::time::Time;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    place: QueueOrState,
    /// Where workers wrote them: a file or s3://BUCKET/PREFIX; or NAME.xlsx, a workbook to write [default: the queue's drainer:results tag]
    #[arg(short, long, value_name = "PLACE")]
    out: Option<Location>,
    /// Only jobs that ended so
    #[arg(long, ignore_case = true)]
    outcome: Option<Ending>,
    /// Only this batch
    #[arg(long, value_name = "NAME", value_parser = name)]
    batch: Option<String>,
    /// Only this tenant
    #[arg(long, value_name = "NAME")]
    tenant: Option<Tenant>,
    /// Only the job with this id; repeatable
    #[arg(long = "id", value_name = "ID")]
    ids: Vec<String>,
    /// `csv` has each result's fields; `sheet` has the input's own rows, with their outcomes, and `xlsx` is the same as a workbook [default: jsonl]
    #[arg(long, ignore_case = true)]
    format: Option<Format>,
    /// A field of the reply, as in customer=/data/id, in place of all of it; repeatable
    #[arg(long, value_name = "NAME=/POINTER")]
    select: Vec<Field>,
    /// A reply's array of items: a sheet has a row for each, and --select points into each
    #[arg(long, value_name = "/POINTER", value_parser = items)]
    items: Option<Pointer>,
}

impl Args {
    pub async fn run(mut self) -> Result<Exit> {
        let has_other_source = self.place.state.is_some() || self.place.queue.queue.is_some();
        let workbook = self
            .out
            .take_if(|out| out.is_workbook() && has_other_source);
        ensure!(
            self.out.is_none() || self.place.state.is_none(),
            "--state and --out both say where the results are\nhint: to write a file, end --out in .xlsx, or use `>`"
        );
        let format = Format::of(
            self.format,
            workbook.as_ref().unwrap_or(&Location::Standard),
        )?;
        // Only a warning, since it may be there for the workers.
        if self.items.is_some() && !format.is_sheet() && self.select.is_empty() {
            tracing::warn!("--items does nothing here without --format sheet or --select");
        }
        let export = Export {
            format,
            selection: &Selection::new(&self.select, self.items.clone())?,
            outcome: self.outcome,
            batch: self.batch.as_deref(),
            tenant: self.tenant.as_ref(),
            ids: &self.ids,
            is_shown: io::stdout().is_terminal(),
        };
        let (source, is_finished) = self.source().await?;
        if let Some(Location::File(path)) = &workbook {
            let is_input = self.place.state.as_deref().is_some_and(|state| {
                state.canonicalize().ok() == beside(path, ".drainer").canonicalize().ok()
            });
            ensure!(
                !is_input,
                "--out would overwrite `{}`\nhint: name another file",
                shown(path)
            );
            let draft =
                Draft::begin(path).with_context(|| format!("cannot write `{}`", shown(path)))?;
            let rows = export.write(&source, BufWriter::new(&draft.file)).await?;
            draft.finish()?;
            say(format!(
                "wrote {} to `{}`",
                plural(rows, "row"),
                shown(path)
            ));
        } else {
            export.write(&source, BufWriter::new(io::stdout())).await?;
        }
        if matches!(source, Source::Gathered(gathering) if gathering.unreadable > 0) {
            say("some results may be missing, since what is named above could not be read");
            return Ok(Exit::Unfinished);
        }
        Ok(if is_finished {
            Exit::Done
        } else {
            Exit::Unfinished
        })
    }

    /// With whether the `--batch`, if there is one, is finished as far as is known.
    async fn source(&self) -> Result<(Source, bool)> {
        if self.out.is_some() && self.place.queue.queue.is_none() {
            return self.gather(None).await;
        }
        let state = match self.place.open(Given::default()).await? {
            Site::Cloud(cloud) => return self.gather(Some(&cloud)).await,
            Site::State(state) => state,
        };
        let Some(name) = self.batch.clone() else {
            return Ok((Source::State(state), true));
        };
        let Totals { jobs, tally } = state.tally(self.batch.clone()).await?;
        let is_finished = is_finished(&Batch {
            name,
            sent: jobs,
            tally,
            span: None,
            has_redrives: false,
        })?;
        Ok((Source::State(state), is_finished))
    }

    async fn gather(&self, cloud: Option<&Cloud>) -> Result<(Source, bool)> {
        let out = self
            .out
            .as_ref()
            .or(cloud.and_then(|cloud| cloud.results.as_ref()));
        let mut gathering =
            Gathering::open(out, cloud.map(|cloud| &*cloud.clients), self.batch.clone()).await?;
        let counted = match (cloud, &self.batch) {
            (Some(cloud), Some(name)) => {
                let unknown = |error: &anyhow::Error| {
                    tracing::warn!("reading every result, without the table: {error:#}")
                };
                cloud
                    .batch(name)
                    .await
                    .inspect_err(unknown)
                    .unwrap_or_default()
                    .map(|count| (name, count))
            }
            _ => None,
        };
        let Some((name, count)) = counted else {
            gathering.read(None).await?;
            return Ok((Source::Gathered(gathering.into()), true));
        };
        // Counts can be short after a crash, so the span is believed only if all that was counted is in it.
        let has_ended = count.jobs() > 0 && count.tally().total() >= count.jobs();
        let open_ended = count.span.map(|span| Span {
            last: Time::NEVER,
            ..span
        });
        gathering
            .read(if has_ended { count.span } else { open_ended })
            .await?;
        if has_ended && gathering.tally()?.total() < count.jobs() {
            gathering.read(open_ended).await?;
        }
        let tally = gathering.tally()?;
        // Nothing says how many jobs another producer sent.
        let sent = if tally.total() == 0 {
            count.jobs().max(count.tally().total())
        } else {
            count.jobs()
        };
        let is_finished = is_finished(&Batch {
            name: name.clone(),
            sent,
            tally,
            span: None,
            has_redrives: false,
        })?;
        Ok((Source::Gathered(gathering.into()), is_finished))
    }
}

/// Says how far it has come, if it is not.
fn is_finished(batch: &Batch) -> Result<bool> {
    batch.check_known()?;
    if batch.left() > 0 {
        let name = printable(&batch.name);
        tracing::warn!(
            "batch {name} is not finished: {} of its {} jobs have a result",
            count(batch.tally.total()),
            count(batch.sent)
        );
    }
    Ok(batch.left() == 0)
}
