//! Done POSTs and PATCHes that an edit of the input would send again.

use std::collections::BTreeSet;

use anyhow::Result;
use rusqlite::{Connection, OptionalExtension, params};

use super::outcomes::each_job;
use super::schema::{HAS_LEFT, IS_READ};
use crate::model::job::{Job, fingerprint};
use crate::model::json;
use crate::model::message::Message;

/// A done write that was in the input, and the job that has taken its place.
pub struct Edit {
    pub old: i64,
    pub new: i64,
}

/// Notes how the input stands before it is merged. Returns the last job's `seq`.
pub fn before_merge(db: &Connection) -> Result<i64> {
    db.execute_batch(&format!(
        "DROP TABLE IF EXISTS temp.absent;
         CREATE TEMP TABLE absent (seq INTEGER PRIMARY KEY);
         INSERT INTO absent SELECT seq FROM jobs WHERE {HAS_LEFT}"
    ))?;
    Ok(
        db.query_row("SELECT coalesce(max(seq), 0) FROM jobs", [], |row| {
            row.get(0)
        })?,
    )
}

/// Lists the done writes that no row of the input has matched. Returns whether there is one.
pub fn list_departed(db: &Connection) -> Result<bool> {
    db.execute_batch(
        "DROP TABLE IF EXISTS temp.departed;
         CREATE TEMP TABLE departed (seq INTEGER PRIMARY KEY, id, request, meta, row, finished_at)",
    )?;
    let mut insert = db.prepare(
        "INSERT INTO departed SELECT seq, ?2, request, ?3, stamp ->> 'row', result ->> 'finished_at' FROM jobs WHERE seq = ?1",
    )?;
    let mut select = db.prepare(&format!(
        "SELECT seq, body FROM jobs WHERE seq IN (SELECT seq FROM unmatched) AND outcome = 'done' AND NOT {IS_READ}"
    ))?;
    let mut found = 0;
    for row in select.query_map([], |row| row.try_into())? {
        let (seq, body): (i64, String) = row?;
        if let Some(job) = final_write(&body) {
            found += insert.execute(params![seq, job.id(), meta(&job)])?;
        }
    }
    for column in ["id", "request", "meta", "row"] {
        db.execute_batch(&format!(
            "CREATE INDEX temp.departed_by_{column} ON departed ({column})"
        ))?;
    }
    Ok(found > 0)
}

/// Done writes with no id that have come back, in place of others that were sent since.
pub fn undone(db: &Connection) -> Result<Vec<i64>> {
    let has_returned = "outcome = 'done' AND seq IN absent
        AND result ->> 'finished_at' <= (SELECT max(finished_at) FROM departed WHERE seq NOT IN absent)";
    let mut found = Vec::new();
    each_job(db, has_returned, |seq, job| {
        found.extend(
            final_write(&job.body)
                .filter(|job| job.id.is_none())
                .map(|_| seq),
        );
        Ok(())
    })?;
    Ok(found)
}

/// Among the jobs that were added after `last`.
pub fn edits(db: &Connection, last: i64) -> Result<Vec<Edit>> {
    let mut edits = Vec::new();
    each_job(db, &format!("seq > {last}"), |new, message| {
        if let Some(old) = predecessor(db, new, message)? {
            db.prepare_cached("DELETE FROM departed WHERE seq = ?1")?
                .execute([old])?;
            edits.push(Edit { old, new });
        }
        Ok(())
    })?;
    Ok(edits)
}

/// The departed write that has its request, its id or its row; or else its place, and half of its cells.
fn predecessor(db: &Connection, seq: i64, message: &Message) -> Result<Option<i64>> {
    let Some(job) = final_write(&message.body) else {
        return Ok(None);
    };
    let find = |condition: &str, value: &dyn rusqlite::ToSql| -> Result<Option<(i64, String)>> {
        let mut select = db.prepare_cached(&format!(
            "SELECT seq, body FROM departed CROSS JOIN jobs USING (seq) WHERE departed.{condition} ORDER BY departed.seq DESC LIMIT 1"
        ))?;
        Ok(select.query_row([value], |row| row.try_into()).optional()?)
    };
    if let Some((old, _)) = find("request = (SELECT request FROM jobs WHERE seq = ?1)", &seq)? {
        return Ok(Some(old));
    }
    let is_edited =
        |(_, body): &(i64, String)| final_write(body).is_some_and(|old| is_edit_of(&job, &old));
    let mut old = find("id = ?1", &job.id())?;
    if old.is_none() {
        old = find("meta = ?1", &meta(&job))?.filter(is_edited);
    }
    if old.is_none() {
        old = find("row = ?1", &message.stamp.row.map(u64::cast_signed))?.filter(is_edited);
    }
    // The same request is a new job only for another --base-url, where it has not been sent.
    let differs = |body: &str| final_write(body).is_some_and(|old| old.request() != job.request());
    Ok(old.filter(|(_, body)| differs(body)).map(|(old, _)| old))
}

fn final_write(body: &str) -> Option<Job> {
    Job::parse(body).ok().filter(Job::is_final)
}

/// With a template, this is the row.
fn meta(job: &Job) -> Option<String> {
    Some(fingerprint(&[job.meta.as_ref()?.get()]))
}

fn is_edit_of(new: &Job, old: &Job) -> bool {
    let before = cells(old);
    let are_named = new.id.is_some() && old.id.is_some();
    !are_named && !before.is_empty() && 2 * before.intersection(&cells(new)).count() >= before.len()
}

/// The values of its row, or else of its body.
fn cells(job: &Job) -> BTreeSet<&str> {
    let row = job.meta.as_ref().or(job.body.as_ref());
    let members = row
        .and_then(|row| json::members(row.get()).ok())
        .unwrap_or_default();
    members
        .into_iter()
        .map(|(_, value)| value.get())
        .filter(|value| *value != "\"\"")
        .collect()
}
