//! Reads results from wherever they were stored.

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, stream};

use super::latest::Latest;
use crate::aws;
use crate::aws::Clients;
use crate::aws::results_bucket::{EXTENSION, name_at};
use crate::aws::s3::{Folder, Listing};
use crate::engine::fleet::batches::Span;
use crate::engine::retry::patiently;
use crate::files::state::{Reach, Results, StateFile};
use crate::model::error::is_transient;
use crate::model::location::Location;
use crate::model::record::Record;
use crate::model::tally::Tally;
use crate::model::text::{printable, shown};
use crate::model::time::{Time, secs};

const READS_AT_ONCE: usize = 8;
/// How far from its batch's span an object's name may be, since clocks differ and a count is written late.
const MARGIN: Duration = secs(600);

pub enum Source {
    State(StateFile),
    Gathered(Box<Gathering>),
}

impl Source {
    pub async fn each(
        &self,
        reach: Reach,
        mut take: impl FnMut(Record) -> Result<()>,
    ) -> Result<()> {
        let mut take = |line: &str| take(Record::parse(line)?);
        let state = match self {
            Source::Gathered(gathering) => return gathering.latest.each(take),
            Source::State(state) => state,
        };
        let mut after = Default::default();
        while let Some(Results { last, lines }) = state.results(after, reach).await? {
            lines.iter().try_for_each(|line| take(line))?;
            after = last;
        }
        Ok(())
    }
}

/// What workers have written, as far as it has been read.
pub struct Gathering {
    latest: Latest,
    /// Set for S3, which is read a span at a time.
    folder: Option<Arc<dyn Folder>>,
    read: HashSet<String>,
    /// How many objects or files had something that is not a result.
    pub unreadable: u64,
}

impl Gathering {
    /// Keeps only `batch`, if one is given.
    pub async fn open(
        out: Option<&Location>,
        near: Option<&dyn Clients>,
        batch: Option<String>,
    ) -> Result<Gathering> {
        let mut gathering = Gathering {
            latest: Latest::new(batch)?,
            folder: None,
            read: HashSet::new(),
            unreadable: 0,
        };
        match out {
            Some(Location::S3(location)) => {
                gathering.folder = Some(aws::folder(location, near).await?)
            }
            Some(Location::File(path)) => {
                let file =
                    File::open(path).with_context(|| format!("cannot read `{}`", shown(path)))?;
                ensure!(
                    file.metadata()?.is_file(),
                    "`{}` is not a file",
                    shown(path)
                );
                gathering.take_lines(BufReader::new(file), &shown(path))?;
            }
            Some(Location::Standard | Location::Nowhere) | None => bail!(
                "nothing says where the results are\n\
                 hint: give --out with the workers' file or S3 prefix, or tag the queue with drainer:results"
            ),
        }
        Ok(gathering)
    }

    /// The jobs that have ended, each once.
    pub fn tally(&self) -> Result<Tally> {
        self.latest.tally()
    }

    /// Reads the objects that were written within `span`, or all, less those that it has read before.
    pub async fn read(&mut self, span: Option<Span>) -> Result<()> {
        let Some(folder) = self.folder.clone() else {
            return Ok(());
        };
        let after = span.map(|span| name_at(span.first - MARGIN));
        let last = span
            .map(|span| span.last)
            .filter(|last| *last != Time::NEVER);
        let end = last.map(|last| folder.key(&name_at(last + MARGIN)));
        let mut page = None;
        loop {
            let Listing { mut keys, next } =
                patiently(|| folder.list(after.as_deref(), page.clone())).await?;
            let is_past = |key: &String| end.as_ref().is_some_and(|end| key > end);
            page = next.filter(|_| !keys.last().is_some_and(is_past));
            keys.retain(|key| {
                key.ends_with(EXTENSION) && !is_past(key) && !self.read.contains(key)
            });
            self.take_objects(&*folder, &keys).await?;
            if page.is_none() {
                return Ok(());
            }
        }
    }

    async fn take_objects(&mut self, folder: &dyn Folder, keys: &[String]) -> Result<()> {
        let get = |key| async move { (key, patiently(|| folder.get(key)).await) };
        let mut objects = stream::iter(keys.iter().map(String::as_str))
            .map(get)
            .buffered(READS_AT_ONCE);
        while let Some((key, bytes)) = objects.next().await {
            match bytes {
                Ok(bytes) => self.take_lines(&bytes[..], &printable(key))?,
                Err(error) if is_transient(&error) => return Err(error),
                Err(error) => {
                    self.unreadable += 1;
                    tracing::warn!(
                        "skipping {}: {}",
                        printable(key),
                        format!("{error:#}").replace('\n', "; ")
                    );
                }
            }
            self.read.insert(key.into());
        }
        Ok(())
    }

    fn take_lines(&mut self, reader: impl BufRead, name: &str) -> Result<()> {
        let mut is_whole = true;
        for (line, number) in reader.split(b'\n').zip(1..) {
            match Record::parse(&String::from_utf8_lossy(&line?)) {
                Ok(record) => self.latest.add(&record)?,
                // A crash can leave half a line in a file. Its job was not acknowledged, and has a whole one further on.
                Err(error)
                    if self.folder.is_none()
                        && error.downcast_ref().is_some_and(serde_json::Error::is_eof) =>
                {
                    tracing::warn!("{name}:{number}: skipping a line that is cut short");
                }
                Err(error) if std::mem::take(&mut is_whole) => {
                    tracing::warn!("{name}:{number}: {}", printable(&format!("{error:#}")));
                }
                Err(_) => {}
            }
        }
        self.unreadable += u64::from(!is_whole);
        Ok(())
    }
}
