//! Brings the state file into line with the input, keeping what earlier runs finished.

use std::collections::BTreeMap;

use anyhow::Result;
use rusqlite::{Connection, TransactionBehavior, params};
use serde::{Deserialize, Serialize};

use super::keeping::{self, Earlier, Sending};
use super::known::{Entry, Part, Unmatched};
use super::redo::Redo;
use super::schema::LOADED;
use super::{StateFile, docs};
use crate::model::job::Job;
use crate::model::message::Stamp;
use crate::model::record::Record;

/// The input as it was last loaded.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Loaded {
    /// Stands for all of its entries.
    pub digest: String,
    pub batch: Option<String>,
    /// Whether its jobs are messages for the user's own code.
    pub is_opaque: bool,
    /// What the header calls the columns that rows know by another name.
    pub headings: BTreeMap<String, String>,
}

#[derive(Default)]
pub struct Load {
    pub input: Loaded,
    pub sending: Sending,
    pub redo: Option<Redo>,
}

/// What earlier runs mean for this one.
pub struct Outlook {
    pub earlier: Vec<Earlier>,
    /// Jobs that are to be sent, though the same request finished under another id.
    pub twins: u64,
}

impl StateFile {
    pub fn loaded(&self) -> Result<Loaded> {
        self.with(|db| docs::get(db, LOADED)?.parse())
    }

    /// `entries` are not read if they are as they were. Nothing changes unless `approve` passes.
    pub fn load(
        &self,
        load: Load,
        entries: impl Iterator<Item = Result<Entry>>,
        approve: impl FnOnce(Outlook) -> Result<()>,
    ) -> Result<()> {
        self.with(|db| {
            let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            keeping::adopt(&transaction, &load.sending)?;
            let mut twins = 0;
            if docs::get(&transaction, LOADED)?.parse::<Loaded>()? != load.input {
                twins = merge(&transaction, entries)?;
                docs::put(
                    &transaction,
                    LOADED,
                    None,
                    &serde_json::to_string(&load.input)?,
                )?;
            }
            approve(Outlook {
                earlier: keeping::earlier(&transaction)?,
                twins,
            })?;
            if let Some(redo) = load.redo {
                keeping::accept_earlier(&transaction)?;
                redo.apply(&transaction)?;
            }
            // Whoever runs it again has usually just mended something, and should not wait out old backoffs.
            transaction.execute(
                "UPDATE jobs SET due = 0 WHERE outcome IS NULL AND due > 0",
                [],
            )?;
            Ok(transaction.commit()?)
        })
    }
}

/// Returns the number of twins.
fn merge(db: &Connection, entries: impl Iterator<Item = Result<Entry>>) -> Result<u64> {
    db.execute_batch("UPDATE jobs SET listed = 0; DELETE FROM skipped")?;
    let unmatched = Unmatched::of(db)?;
    let mut insert =
        db.prepare("INSERT INTO jobs (id, request, body, stamp) VALUES (?1, ?2, ?3, ?4)")?;
    let mut skip = db.prepare("INSERT INTO skipped VALUES (?1, ?2, ?3, ?4)")?;
    for entry in entries {
        let entry = entry?;
        let known = unmatched.take_match(&entry)?;
        let shown = (entry.part == Part::Skipped).then_some(&entry.body);
        if entry.part != Part::Chosen && (known.is_some() || shown.is_some()) {
            skip.execute(params![
                known,
                entry.stamp.row.map(u64::cast_signed),
                entry.id,
                shown
            ])?;
        }
        match known {
            Some(seq) => relist(db, seq, entry)?,
            None if entry.part == Part::Chosen => {
                _ = insert.execute(params![
                    entry.id,
                    entry.request,
                    entry.body,
                    entry.stamp.to_json()
                ])?
            }
            None => {}
        }
    }
    unmatched.close()
}

/// Brings up to date all that is not sent: the job's id, place, cost and `meta`, and its batch if it is unfinished.
fn relist(db: &Connection, seq: i64, entry: Entry) -> Result<()> {
    let mut find = db.prepare_cached("SELECT body, stamp, result FROM jobs WHERE seq = ?1")?;
    let (body, stamp, result): (String, String, Option<String>) =
        find.query_row([seq], |row| row.try_into())?;
    let old = Stamp::parse(&stamp).map_err(anyhow::Error::msg)?;
    let Stamp {
        id,
        row,
        cost,
        batch,
        tenant,
        kinds,
        ..
    } = entry.stamp;
    let batch = if result.is_some() {
        old.batch.clone()
    } else {
        batch
    };
    let stamp = Stamp {
        id,
        row,
        cost,
        batch,
        tenant,
        kinds,
        ..old
    };
    let renamed = |line: &str| {
        let mut record = Record::parse(line)?;
        record.id.clone_from(&entry.id);
        record.row = row;
        record.kinds.clone_from(&stamp.kinds);
        if body != entry.body {
            record.meta = Job::parse(&entry.body).ok().and_then(|job| job.meta);
        }
        anyhow::Ok(record.to_line())
    };
    let mut pages = db.prepare_cached("SELECT page, result FROM pages WHERE seq = ?1")?;
    for page in pages.query_map([seq], |row| row.try_into())? {
        let (number, line): (u32, String) = page?;
        let mut update = db.prepare_cached(
            "UPDATE pages SET result = ?3 WHERE seq = ?1 AND page = ?2 AND result != ?3",
        )?;
        update.execute(params![seq, number, renamed(&line)?])?;
    }
    let mut update = db.prepare_cached(
        "UPDATE jobs SET listed = ?6, id = ?2, body = ?3, stamp = ?4, result = ?5 WHERE seq = ?1",
    )?;
    update.execute(params![
        seq,
        entry.id,
        entry.body,
        stamp.to_json(),
        result.as_deref().map(renamed).transpose()?,
        entry.part == Part::Chosen
    ])?;
    Ok(())
}
