//! Lines up the input's writes to each record, so that each is handed out only when the one before it has ended.

use anyhow::Result;
use rusqlite::{Connection, params};

use super::schema::{BEHIND, HAS_LEFT, IS_READ};
use crate::model::job::Job;
use crate::model::message::Stamp;
use crate::model::record::Ending;
use crate::model::time::Time;
use crate::model::write::{Change, Place};
use crate::policy::writes::record::Latest;
use crate::policy::writes::{Refusal, Turn};

struct Write {
    seq: i64,
    turn: Turn,
    stamp: Stamp,
    is_open: bool,
    may_have_landed: bool,
}

impl Write {
    /// From a job's `seq`, `body`, `stamp`, `outcome` and `listed`.
    fn read(row: &rusqlite::Row) -> Result<Option<Write>> {
        let (seq, body, stamp, outcome, is_listed): (i64, String, String, Option<String>, bool) =
            row.try_into()?;
        let stamp = Stamp::parse(&stamp).map_err(anyhow::Error::msg)?;
        let Some(change) = Job::parse(&body).ok().as_ref().and_then(Change::of) else {
            return Ok(None);
        };
        let is_done = outcome.as_deref() == Some(Ending::Done.name());
        Ok(Some(Write {
            seq,
            turn: Turn {
                record: change.record(stamp.tenant.as_ref()),
                extent: change.extent,
                place: Place(Time(0), stamp.row.unwrap_or(0)),
                order: stamp.order.unwrap_or_default(),
            },
            is_open: outcome.is_none() && is_listed,
            may_have_landed: (is_done && stamp.history.attempts > 0)
                || stamp.in_doubt
                || stamp.history.has_lost_reply
                || stamp.next.is_some(),
            stamp,
        }))
    }
}

pub fn line_up(db: &Connection, has_ordered_writes: bool) -> Result<()> {
    db.execute_batch(
        "DELETE FROM successors;
         UPDATE jobs SET stamp = json_remove(stamp, '$.overtaken')
         WHERE outcome IS NULL AND stamp GLOB '*\"overtaken\"*'",
    )?;
    if !has_ordered_writes {
        return Ok(());
    }
    list_writes(db)?;
    let mut writes = db.prepare(
        "SELECT seq, body, stamp, outcome, listed FROM writes CROSS JOIN jobs USING (seq)
         ORDER BY record, row DESC",
    )?;
    let mut record = String::new();
    let mut later = Latest::default();
    let mut next = None;
    for write in writes.query_and_then([], Write::read)? {
        let Some(mut write) = write? else { continue };
        if write.turn.record != record {
            record.clone_from(&write.turn.record);
            later = Latest::default();
            next = None;
        }
        if write.is_open
            && let Err(refusal) = later.admit(&write.turn)
        {
            write.stamp.overtaken = true;
            write.stamp.superseded |= refusal == Refusal::Superseded;
            db.prepare_cached("UPDATE jobs SET stamp = ?2 WHERE seq = ?1")?
                .execute(params![write.seq, write.stamp.to_json()])?;
        }
        if write.is_open
            && !write.stamp.superseded
            && let Some(next) = next.replace(write.seq)
        {
            db.prepare_cached("INSERT INTO successors VALUES (?1, ?2)")?
                .execute([write.seq, next])?;
        }
        if write.may_have_landed {
            later.add(write.turn.place, &write.turn.extent);
        }
    }
    db.execute(
        "UPDATE jobs SET due = ?1 WHERE seq IN (SELECT next FROM successors)",
        [BEHIND],
    )?;
    Ok(())
}

/// A row that `--where` or `--first` leaves out may have been sent before, so it counts too.
fn list_writes(db: &Connection) -> Result<()> {
    db.execute_batch(
        "DROP TABLE IF EXISTS temp.writes;
         CREATE TEMP TABLE writes (record, row, seq, PRIMARY KEY (record, row DESC, seq)) WITHOUT ROWID",
    )?;
    let mut insert = db.prepare("INSERT INTO writes VALUES (?1, ?2, ?3)")?;
    let mut jobs = db.prepare(&format!(
        "SELECT seq, body, stamp, outcome, listed FROM jobs
         WHERE NOT {HAS_LEFT} AND NOT {IS_READ}"
    ))?;
    for write in jobs.query_and_then([], Write::read)? {
        if let Some(Write { seq, turn, .. }) = write? {
            insert.execute(params![turn.record, turn.place.1.cast_signed(), seq])?;
        }
    }
    Ok(())
}
