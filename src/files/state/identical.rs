//! Jobs with the same request and tenant, which share one call. The first leads, and the others get its result.

use anyhow::Result;
use rusqlite::Connection;

use super::StateFile;
use super::schema::{BEHIND, IS_READ};

/// Which jobs may share a call.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Sharers {
    #[default]
    None,
    Reads,
    All,
}

/// A repeated write to a record may undo one in between, so it always goes.
const IS_NO_CHANGE: &str = "iif(json_valid(body), coalesce(upper(trim(body ->> 'method')), '') NOT IN \
    ('PUT', 'PATCH', 'DELETE'), true)";

pub fn group(db: &Connection, sharers: Sharers) -> Result<()> {
    db.execute("DELETE FROM followers", [])?;
    let may_share = match sharers {
        Sharers::None => return Ok(()),
        Sharers::Reads => IS_READ,
        Sharers::All => IS_NO_CHANGE,
    };
    Ok(db.execute_batch(&format!(
        "WITH open AS NOT MATERIALIZED (SELECT * FROM jobs WHERE outcome IS NULL AND listed)
         INSERT INTO followers SELECT * FROM (
             SELECT seq, min(seq) OVER (PARTITION BY request, stamp ->> 'tenant') AS leader FROM open
             WHERE request IN (SELECT request FROM open GROUP BY request HAVING count(*) > 1)
               AND {may_share} AND stamp -> 'poll' IS NULL AND stamp -> 'in_doubt' IS NULL
         ) WHERE seq > leader;
         UPDATE jobs SET due = {BEHIND} WHERE seq IN (SELECT seq FROM followers)"
    ))?)
}

impl StateFile {
    /// How many of this run's jobs need no call of their own.
    pub fn followers(&self) -> Result<u64> {
        self.with(|db| {
            Ok(db
                .query_row("SELECT count(*) FROM followers", [], |row| {
                    row.get::<_, i64>(0)
                })?
                .cast_unsigned())
        })
    }
}
