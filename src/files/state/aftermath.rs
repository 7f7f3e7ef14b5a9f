//! What the last run's sending means for the next: writes in doubt, and jobs that later ones replaced.

use anyhow::Result;
use rusqlite::{Connection, TransactionBehavior};

use super::docs;
use super::load::Loaded;
use super::queue::{CURSORS, Cursors};
use super::schema::{LOADED, WAS_SENT};
use crate::model::job::Job;

/// What a request that replaces a resource is about, and null for any other.
const RESOURCE: &str =
    "iif(json_valid(body) AND upper(body ->> 'method') IN ('PUT', 'PATCH', 'DELETE'),
    json_array(body ->> 'url', body ->> 'query', body ->> 'tenant'), NULL)";

/// For a process that has just come to own the file, before it changes any job.
pub fn settle(db: &mut Connection) -> Result<()> {
    let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
    mark_writes_in_doubt(&transaction)?;
    forget_replaced(&transaction)?;
    Ok(transaction.commit()?)
}

/// A run that stops in order gives back every job that it has not sent. Any that it kept may have been.
fn mark_writes_in_doubt(db: &Connection) -> Result<()> {
    let is_opaque = docs::get(db, LOADED)?.parse::<Loaded>()?.is_opaque;
    let is_read = |body: &str| {
        Job::parse(body)
            .and_then(|job| job.method())
            .is_ok_and(|method| method.is_safe())
    };
    let mut mark = db.prepare(
        "UPDATE jobs SET stamp = json_set(stamp, '$.in_doubt', json('true')) WHERE seq = ?1",
    )?;
    let mut lose_reply = db.prepare("UPDATE jobs SET stamp = json_set(stamp, '$.has_lost_reply', json('true')) WHERE seq = ?1 AND stamp -> '$.poll.page' NOT NULL")?;
    docs::get(db, CURSORS)?
        .parse::<Cursors>()?
        .each_held(db, |seq, body| {
            if is_opaque || !is_read(body) {
                mark.execute([seq])?;
            }
            lose_reply.execute([seq])?;
            Ok(())
        })?;
    db.execute("DELETE FROM docs WHERE key = ?1", [CURSORS])?;
    Ok(())
}

/// A job stands only if it is the last that was sent for its id. One that has left the input also falls
/// to a later write to its resource, since a job with no id of its own gets a new one at each edit.
fn forget_replaced(db: &Connection) -> Result<()> {
    if !db.query_row(
        "SELECT EXISTS (SELECT 1 FROM jobs WHERE NOT listed)",
        [],
        |row| row.get::<_, bool>(0),
    )? {
        return Ok(());
    }
    let forget = |subject: &str, among: &str| {
        db.execute(
            &format!(
                "WITH last AS MATERIALIZED (
                   SELECT {subject} AS subject, max(seq) AS latest FROM jobs
                   WHERE {WAS_SENT} AND {subject} IN (SELECT {subject} FROM jobs WHERE NOT listed) GROUP BY 1)
                 DELETE FROM jobs WHERE seq IN (
                   SELECT seq FROM jobs CROSS JOIN last ON subject = {subject} WHERE seq < latest AND {among})"
            ),
            [],
        )
    };
    let has_left = "NOT listed AND seq NOT IN (SELECT seq FROM skipped WHERE seq NOT NULL)";
    let forgotten = forget("id", "true")? + forget(RESOURCE, has_left)?;
    if forgotten > 0 {
        db.execute_batch(&format!(
            "DELETE FROM pages WHERE seq NOT IN (SELECT seq FROM jobs);
             UPDATE docs SET doc = json_set(doc, '$.digest', '') WHERE key = '{LOADED}'"
        ))?;
    }
    Ok(())
}
