//! Which of a state file's jobs each job of the input is.

use anyhow::Result;
use rusqlite::{Connection, OptionalExtension, params};

use crate::model::message::Stamp;

/// What a run does with a row of its input.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Chosen,
    /// By `--where`. A sheet still shows it.
    Skipped,
    /// Past `--first`.
    Later,
}

/// One job of the input.
pub struct Entry {
    pub part: Part,
    pub id: String,
    /// Whether the user gave it that id.
    pub is_named: bool,
    /// Stands for all that is sent, and where to.
    pub request: String,
    pub body: String,
    pub stamp: Stamp,
}

/// The jobs that no line of the input has matched yet.
pub struct Unmatched<'a> {
    db: &'a Connection,
    is_empty: bool,
}

impl Unmatched<'_> {
    pub fn of(db: &Connection) -> Result<Unmatched<'_>> {
        db.execute_batch(
            "DROP TABLE IF EXISTS temp.unmatched;
             CREATE TEMP TABLE unmatched (seq INTEGER PRIMARY KEY, id, request, is_named, is_open)",
        )?;
        let jobs = db.execute(
            "INSERT INTO unmatched
             SELECT seq, id, request, iif(json_valid(body), body ->> 'id' NOT NULL, 0), outcome IS NULL FROM jobs",
            [],
        )?;
        db.execute_batch(
            "CREATE INDEX temp.by_id ON unmatched (request, id);
             CREATE INDEX temp.in_order ON unmatched (request, is_named, is_open, seq)",
        )?;
        Ok(Unmatched {
            db,
            is_empty: jobs == 0,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.is_empty
    }

    /// Keeps the job with its request and id from being taken for an earlier row that makes the same request.
    pub fn reserve(&self, entry: &Entry) -> Result<()> {
        let mut reserve = self.db.prepare_cached(
            "UPDATE unmatched INDEXED BY by_id SET is_named = 2 WHERE request = ?1 AND id = ?2",
        )?;
        reserve.execute(params![entry.request, entry.id])?;
        Ok(())
    }

    /// The job with the same request and id, or else the next with the same request. Two jobs that both
    /// have ids of their own are never taken for each other.
    pub fn take_match(&self, entry: &Entry) -> Result<Option<i64>> {
        const SAME_ID: &str =
            "SELECT seq FROM unmatched INDEXED BY by_id WHERE request = ?1 AND id = ?2";
        const NEXT: &str = "SELECT seq FROM unmatched INDEXED BY in_order
                            WHERE request = ?1 AND is_named <= ?2 ORDER BY is_named, is_open, seq LIMIT 1";
        if self.is_empty {
            return Ok(None);
        }
        let find = |select: &str, values: &[&dyn rusqlite::ToSql]| {
            self.db
                .prepare_cached(select)?
                .query_row(values, |row| row.get::<_, i64>(0))
                .optional()
        };
        let known = match find(SAME_ID, params![entry.request, entry.id])? {
            None => find(NEXT, params![entry.request, !entry.is_named])?,
            known => known,
        };
        if let Some(seq) = known {
            self.db
                .prepare_cached("DELETE FROM unmatched WHERE seq = ?1")?
                .execute([seq])?;
        }
        Ok(known)
    }

    /// Forgets the unfinished ones. A finished job stays, so that it is not repeated if its line comes back.
    pub fn close(self) -> Result<()> {
        self.db.execute_batch(
            "DELETE FROM jobs WHERE seq IN (SELECT seq FROM unmatched WHERE is_open);
             DELETE FROM pages WHERE seq NOT IN (SELECT seq FROM jobs)",
        )?;
        Ok(())
    }
}
