//! Finished jobs that are to go again.

use anyhow::Result;
use rusqlite::{Connection, params};

use super::StateFile;
use super::outcomes::{IS_DEAD, each_job};
use super::schema::{IS_READ, WAS_SENT};
use crate::model::message::{Message, Stamp};
use crate::model::time::Time;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Redo {
    Dead,
    Changed,
    All,
    None,
}

impl Redo {
    pub(super) fn apply(self, db: &Connection) -> Result<()> {
        match self {
            Redo::Dead => each_job(db, IS_DEAD, |seq, job| {
                reopen(db, seq, &job.stamp.revived(false))
            }),
            Redo::All => start_over(db, WAS_SENT),
            Redo::Changed | Redo::None => Ok(()),
        }
    }
}

/// The done reads that ended before `time`.
pub(super) fn reads_before(time: Time) -> String {
    format!(
        "outcome = 'done' AND {IS_READ} AND result ->> 'finished_at' < '{}'",
        time.rfc3339()
    )
}

/// Each job that meets `condition` goes again from its start.
pub(super) fn start_over(db: &Connection, condition: &str) -> Result<()> {
    each_job(db, condition, |seq, job| {
        reopen(db, seq, &job.stamp.redone())
    })
}

impl StateFile {
    /// Gives the dead jobs that are `chosen` fresh attempts, all of them or none. Returns how many.
    pub fn revive(
        &self,
        mut chosen: impl FnMut(&Message) -> bool,
        with_new_keys: bool,
    ) -> Result<u64> {
        self.with(|db| {
            let transaction = db.transaction()?;
            let mut revived = 0;
            each_job(&transaction, IS_DEAD, |seq, letter| {
                if chosen(letter) {
                    reopen(&transaction, seq, &letter.stamp.revived(with_new_keys))?;
                    revived += 1;
                }
                Ok(())
            })?;
            transaction.commit()?;
            Ok(revived)
        })
    }
}

/// The job keeps the pages before the one that `stamp` asks for.
fn reopen(db: &Connection, seq: i64, stamp: &Stamp) -> Result<()> {
    let mut forget = db.prepare_cached("DELETE FROM pages WHERE seq = ?1 AND page >= ?2")?;
    forget.execute(params![seq, stamp.page().map_or(1, |page| page.number)])?;
    let mut reopen = db.prepare_cached(
        "UPDATE jobs SET stamp = ?2, due = 0, outcome = NULL, result = NULL WHERE seq = ?1",
    )?;
    reopen.execute(params![seq, stamp.to_json()])?;
    Ok(())
}
