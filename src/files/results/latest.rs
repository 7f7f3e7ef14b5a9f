//! One result for each job, out of a record that may hold several. Kept on disk, so memory stays flat.

use anyhow::Result;
use rusqlite::types::Null;
use rusqlite::{Connection, params};

use crate::model::record::{Ending, Identity, Record};
use crate::model::tally::Tally;
use crate::model::time::Time;
use crate::model::write::is_retry;

pub struct Latest {
    db: Connection,
    batch: Option<String>,
}

impl Latest {
    /// Keeps only `batch`, if one is given.
    pub fn new(batch: Option<String>) -> Result<Latest> {
        let db = Connection::open("")?;
        db.execute_batch(
            "PRAGMA journal_mode = OFF; BEGIN;
             CREATE TABLE results (key, done, at, line, page, PRIMARY KEY (key));
             CREATE TABLE pages (key, page, at, line, PRIMARY KEY (key, page));
             CREATE TABLE twins (hash, sent_at, key, PRIMARY KEY (hash, sent_at))",
        )?;
        Ok(Latest { db, batch })
    }

    /// Done outranks dead, as after a redrive; among equals the later stands.
    pub fn add(&mut self, record: &Record) -> Result<()> {
        if self.batch.is_some() && self.batch != record.batch {
            return Ok(());
        }
        let Record {
            finished_at, page, ..
        } = record;
        let key = self.key_of_job(record)?;
        let mut upsert = self.db.prepare_cached(
            "INSERT INTO results VALUES (?1, ?2, ?3, ?4, ?5)
             ON CONFLICT DO UPDATE SET done = ?2, at = ?3, line = ?4, page = ?5 WHERE (?2, ?3) >= (done, at)",
        )?;
        if record.ends_its_job() {
            upsert.execute(params![
                key,
                record.outcome == Ending::Done,
                finished_at,
                record.to_line(),
                page
            ])?;
            return Ok(());
        }
        // It keeps the job's place until the job has ended.
        upsert.execute(params![key, -1, "", Null, Null])?;
        let mut upsert = self
            .db
            .prepare_cached("INSERT INTO pages VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE SET at = ?3, line = ?4 WHERE ?3 >= at")?;
        upsert.execute(params![key, page, finished_at, record.to_line()])?;
        Ok(())
    }

    /// A producer's retry goes by the key of the first of its twins that was read.
    fn key_of_job(&self, record: &Record) -> Result<String> {
        let Some(Identity { hash, sent_at }) = &record.identity else {
            return Ok(record.key.clone());
        };
        let mut twins = self
            .db
            .prepare_cached("SELECT sent_at, key FROM twins WHERE hash = ?1")?;
        for twin in twins.query_map([hash], |row| row.try_into())? {
            let (at, key): (i64, String) = twin?;
            if key == record.key || is_retry(Time(at.cast_unsigned()), *sent_at) {
                return Ok(key);
            }
        }
        let mut insert = self
            .db
            .prepare_cached("INSERT INTO twins VALUES (?1, ?2, ?3)")?;
        insert.execute(params![hash, sent_at.0.cast_signed(), record.key])?;
        Ok(record.key.clone())
    }

    pub fn tally(&self) -> Result<Tally> {
        let count = "SELECT count(*) FILTER (WHERE done = 1), count(*) FILTER (WHERE done = 0) FROM results";
        let (done, dead): (i64, i64) = self.db.query_row(count, [], |row| row.try_into())?;
        Ok(Tally {
            done: done.cast_unsigned(),
            dead: dead.cast_unsigned(),
            pages: 0,
        })
    }

    /// A job's pages come in order, up to its last.
    pub fn each(&self, mut take: impl FnMut(&str) -> Result<()>) -> Result<()> {
        let mut earlier = self.db.prepare(
            "SELECT line FROM pages WHERE key = ?1 AND (?2 IS NULL OR page < ?2) ORDER BY page",
        )?;
        let mut select = self
            .db
            .prepare("SELECT key, page, line FROM results ORDER BY rowid")?;
        let mut rows = select.query([])?;
        while let Some(row) = rows.next()? {
            let mut pages = earlier.query(params![
                row.get_ref(0)?.as_str()?,
                row.get::<_, Option<u32>>(1)?
            ])?;
            while let Some(page) = pages.next()? {
                take(page.get_ref(0)?.as_str()?)?;
            }
            row.get_ref(2)?
                .as_str_or_null()?
                .map_or(Ok(()), &mut take)?;
        }
        Ok(())
    }
}
