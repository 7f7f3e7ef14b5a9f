//! What the last run's sending means for the next: writes in doubt, and jobs that later ones replaced.

use anyhow::Result;
use rusqlite::{Connection, TransactionBehavior};

use super::docs;
use super::load::Loaded;
use super::queue::{CURSORS, Cursors};
use super::schema::{HAS_LEFT, IS_READ, LOADED, WAS_SENT};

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

/// A write that has a claim may have been sent. So may a page or a job for own code that the run never gave back.
fn mark_writes_in_doubt(db: &Connection) -> Result<()> {
    let is_opaque = docs::get(db, LOADED)?.parse::<Loaded>()?.is_opaque;
    let cursors: Cursors = docs::get(db, CURSORS)?.parse()?;
    let set = |field: &str, condition: &str| {
        format!(
            "UPDATE jobs SET stamp = json_set(stamp, '$.{field}', json('true')) WHERE {condition}"
        )
    };
    let unclaimed = match (is_opaque, cursors.has_claims) {
        (true, _) => "true".into(),
        (false, true) => "false".into(),
        (false, false) => format!("NOT {IS_READ}"),
    };
    let mut doubt = db.prepare(&set("in_doubt", &format!("seq = ?1 AND {unclaimed}")))?;
    let mut lose_reply = db.prepare(&set(
        "has_lost_reply",
        "seq = ?1 AND stamp -> '$.poll.page' NOT NULL",
    ))?;
    for seq in cursors.held(db)? {
        doubt.execute([seq])?;
        lose_reply.execute([seq])?;
    }
    let is_claimed =
        "seq IN (SELECT seq FROM claims) AND outcome IS NULL AND stamp -> 'poll' IS NULL";
    db.execute(&set("in_doubt", is_claimed), [])?;
    db.execute("DELETE FROM claims", [])?;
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
    let forgotten = forget("id", "true")? + forget(RESOURCE, HAS_LEFT)?;
    if forgotten > 0 {
        db.execute_batch(&format!(
            "DELETE FROM pages WHERE seq NOT IN (SELECT seq FROM jobs);
             UPDATE docs SET doc = json_set(doc, '$.digest', '') WHERE key = '{LOADED}'"
        ))?;
    }
    Ok(())
}
