//! What became of a state file's jobs.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use rusqlite::{Connection, params};
use serde_json::value::RawValue;

use super::{StateFile, keeping};
use crate::model::job::Job;
use crate::model::json;
use crate::model::message::Message;
use crate::model::secrets::Secrets;
use crate::model::tally::Tally;
use crate::model::tenant::Tenant;

/// How much is read at a time.
const PAGE: i64 = 64;
const PAGE_BYTES: usize = 1 << 20;

pub(super) const IS_DEAD: &str = "outcome = 'dead'";

/// Whose results are read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Chosen,
    /// The rows that `--where` left out, too.
    Sheet,
}

pub struct Totals {
    pub jobs: u64,
    pub tally: Tally,
}

pub struct Results {
    pub lines: Vec<Arc<str>>,
    /// The place to go on from.
    pub last: Place,
}

/// A job, and one of its pages.
#[derive(Clone, Copy, Default)]
pub struct Place {
    seq: i64,
    page: i64,
}

/// What a result would say of a job that has none yet.
pub struct OpenJob {
    /// `unfinished` or `skipped`.
    pub outcome: String,
    pub id: String,
    pub tenant: Option<String>,
    pub row: Option<u64>,
    pub url: Option<String>,
    pub meta: Option<Box<RawValue>>,
}

impl StateFile {
    /// How many jobs there are and how many have ended, in all or in one batch.
    pub async fn tally(&self, batch: Option<String>) -> Result<Totals> {
        self.call(move |db| {
            // A job's last page is its own result.
            let (all, done, dead, pages): (i64, i64, i64, i64) = db.query_row(
                "SELECT count(*), count(*) FILTER (WHERE outcome = 'done'), count(*) FILTER (WHERE outcome = 'dead'),
                        coalesce(sum((SELECT count(*) FROM pages WHERE pages.seq = jobs.seq) + (outcome IS 'done')) FILTER (WHERE ?2), 0)
                 FROM jobs WHERE listed AND (?1 IS NULL OR stamp ->> 'batch' = ?1)",
                params![batch, keeping::has_pages(db)?],
                |row| row.try_into(),
            )?;
            let [jobs, done, dead, pages] = [all, done, dead, pages].map(i64::cast_unsigned);
            let tally = Tally { done, dead, pages };
            Ok(Totals { jobs, tally })
        })
        .await
    }

    /// The next results in the input's order, after a place. The first place is the default.
    pub async fn results(&self, after: Place, reach: Reach) -> Result<Option<Results>> {
        let is_wanted = match reach {
            Reach::Chosen => "listed",
            Reach::Sheet => {
                "(listed OR EXISTS (SELECT 1 FROM skipped WHERE skipped.seq = jobs.seq AND skipped.body NOT NULL))"
            }
        };
        self.call(move |db| {
            let mut select = db.prepare(&format!(
                "SELECT seq, page, pages.result FROM pages CROSS JOIN jobs USING (seq)
                 WHERE (pages.seq, page) > (?1, ?2) AND {is_wanted}
                 UNION ALL
                 SELECT seq, ?3, result FROM jobs
                 WHERE seq >= ?1 + (?2 = ?3) AND {is_wanted} AND result NOT NULL
                 ORDER BY 1, 2"
            ))?;
            let mut rows = select.query([after.seq, after.page, i64::MAX])?;
            let mut lines = Vec::new();
            let mut last = None;
            let mut bytes = 0;
            while bytes < PAGE_BYTES
                && let Some(row) = rows.next()?
            {
                let line = row.get_ref(2)?.as_str()?;
                last = Some(Place {
                    seq: row.get(0)?,
                    page: row.get(1)?,
                });
                bytes += line.len();
                lines.push(line.into());
            }
            Ok(last.map(|last| Results { last, lines }))
        })
        .await
    }

    /// The rows of a sheet that have no result.
    pub fn unfinished(
        &self,
        batch: Option<&str>,
        mut each: impl FnMut(OpenJob) -> Result<()>,
    ) -> Result<()> {
        self.with(|db| {
            let mut select = db.prepare(
                "SELECT 'unfinished', id, stamp ->> 'row', stamp ->> 'tenant', body FROM jobs
                 WHERE outcome IS NULL AND listed AND (?1 IS NULL OR stamp ->> 'batch' = ?1)
                 UNION ALL
                 SELECT 'skipped', skipped.id, row, NULL, skipped.body FROM skipped LEFT JOIN jobs USING (seq)
                 WHERE skipped.body NOT NULL AND outcome IS NULL AND ?1 IS NULL",
            )?;
            for found in select.query_map([batch], |row| row.try_into())? {
                let (outcome, id, row, tenant, body): (String, String, Option<i64>, Option<String>, String) = found?;
                let (url, meta) = match Job::parse(&body) {
                    Ok(job) => (Some(job.url), job.meta.map(|meta| Secrets::default().hidden_in_meta(&body, meta))),
                    // A message for the user's own code.
                    Err(_) => (None, Some(json::raw_or_string(&body))),
                };
                each(OpenJob {
                    outcome,
                    id,
                    tenant,
                    row: row.map(i64::cast_unsigned),
                    url,
                    meta,
                })?;
            }
            Ok(())
        })
    }

    pub fn unfinished_by_tenant(&self) -> Result<BTreeMap<Tenant, u64>> {
        self.with(|db| {
            let mut select = db.prepare(
                "SELECT stamp ->> 'tenant' AS tenant, count(*) FROM jobs
                 WHERE outcome IS NULL AND listed AND tenant NOT NULL GROUP BY tenant",
            )?;
            let read = |row: &rusqlite::Row| {
                let (tenant, jobs): (String, i64) = row.try_into()?;
                Ok((
                    tenant.parse().map_err(anyhow::Error::msg)?,
                    jobs.cast_unsigned(),
                ))
            };
            select.query_and_then([], read)?.collect()
        })
    }

    pub fn dead_letters(&self, mut each: impl FnMut(&Message) -> Result<()>) -> Result<()> {
        self.with(|db| each_job(db, IS_DEAD, |_, letter| each(letter)))
    }

    /// Those that need a call, in the order that they would be sent in.
    pub fn waiting(&self, mut each: impl FnMut(&Message) -> Result<()>) -> Result<()> {
        self.with(|db| {
            each_job(
                db,
                "outcome IS NULL AND seq NOT IN (SELECT seq FROM followers)",
                |_, job| each(job),
            )
        })
    }

    /// How many unfinished writes may have reached the API.
    pub fn in_doubt(&self) -> Result<u64> {
        // The search for the word spares most stamps a parse.
        let count = "SELECT count(*) FROM jobs WHERE outcome IS NULL AND listed
             AND stamp GLOB '*in_doubt*' AND stamp ->> 'in_doubt'";
        self.with(|db| {
            Ok(db
                .query_row(count, [], |row| row.get::<_, i64>(0))?
                .cast_unsigned())
        })
    }
}

/// The input's jobs that meet `condition`, a page at a time, so that `each` may change them.
pub(super) fn each_job(
    db: &Connection,
    condition: &str,
    mut each: impl FnMut(i64, &Message) -> Result<()>,
) -> Result<()> {
    let mut select = db.prepare(&format!(
        "SELECT seq, body, stamp FROM jobs NOT INDEXED
         WHERE listed AND {condition} AND seq > ?1 ORDER BY seq LIMIT ?2"
    ))?;
    let mut after = 0;
    loop {
        let page: Vec<(i64, String, String)> = select
            .query_map([after, PAGE], |row| row.try_into())?
            .collect::<Result<_, _>>()?;
        let Some((last, ..)) = page.last() else {
            return Ok(());
        };
        after = *last;
        for (seq, body, stamp) in page {
            each(seq, &Message::new(seq.to_string(), body, Some(&stamp)))?;
        }
    }
}
