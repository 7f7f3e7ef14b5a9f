//! Brings the state file into line with the input, keeping what earlier runs finished.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use rusqlite::{Connection, TransactionBehavior, params};
use serde::{Deserialize, Serialize};

use super::changed::{self, Edit};
use super::identical::{self, Sharers};
use super::keeping::{self, Earlier, Sending};
use super::known::{Entry, Part, Unmatched};
use super::redo::{self, Redo};
use super::schema::{IS_READ, LOADED};
use super::{StateFile, docs, order, rejudge};
use crate::model::job::Job;
use crate::model::message::Stamp;
use crate::model::record::Record;
use crate::model::secrets::Secrets;
use crate::model::time::{Time, secs};
use crate::policy::replies::rules::Rules;

/// The answers of a batch that ended longer ago are not reused unasked.
const FRESH_FOR: Duration = secs(3600);

/// The input as it was last loaded.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Loaded {
    /// Stands for all of its entries.
    pub digest: String,
    pub batch: Option<String>,
    /// Whether its jobs are messages for the user's own code.
    pub is_opaque: bool,
    /// Whether `--first` left some of its jobs for later.
    pub is_trial: bool,
    /// What the header calls the columns that rows know by another name.
    pub headings: BTreeMap<String, String>,
}

#[derive(Default)]
pub struct Load {
    pub input: Loaded,
    pub has_ordered_writes: bool,
    pub wishes: Wishes,
}

/// What the flags say about earlier runs' jobs.
#[derive(Clone, Default)]
pub struct Wishes {
    pub sending: Sending,
    /// `None` if they are not about the replies in results.
    pub rules: Option<Rules>,
    pub is_idempotent: bool,
    pub sharers: Sharers,
    pub redo: Option<Redo>,
    pub max_age: Option<Duration>,
    pub now: Time,
}

/// What earlier runs mean for this one.
pub struct Outlook {
    /// This run's settings, in the form that earlier ones are kept in.
    pub sending: Sending,
    pub earlier: Vec<Earlier>,
    /// Done writes that would go again.
    pub changed: u64,
    /// Done reads of a batch that ended long ago.
    pub old_reads: u64,
    pub has_reads: bool,
}

impl StateFile {
    pub fn loaded(&self) -> Result<Loaded> {
        self.with(|db| docs::get(db, LOADED)?.parse())
    }

    /// `entries` are not read if they are as they were. Nothing changes unless `approve` passes.
    pub fn load<E: Iterator<Item = Result<Entry>>>(
        &self,
        load: Load,
        entries: impl Fn() -> E,
        approve: impl FnOnce(Outlook) -> Result<()>,
    ) -> Result<()> {
        self.with(|db| {
            let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let Load {
                input,
                has_ordered_writes,
                wishes,
            } = load;
            let sending = keeping::adopt(&transaction, &wishes.sending)?;
            let before: Loaded = docs::get(&transaction, LOADED)?.parse()?;
            let is_old = !before.is_trial
                && !input.is_opaque
                && has_ended_by(&transaction, wishes.now - FRESH_FOR)?;
            let mut changed = 0;
            if before != input {
                let last = changed::before_merge(&transaction)?;
                merge(&transaction, entries)?;
                if !input.is_opaque {
                    changed = settle_edits(&transaction, last, &wishes)?;
                }
                docs::put(&transaction, LOADED, None, &serde_json::to_string(&input)?)?;
            }
            if let Some(rules) = &wishes.rules {
                rejudge::apply(&transaction, &sending, rules)?;
            }
            let old_reads = if is_old {
                count(&transaction, &redo::reads_before(wishes.now))?
            } else {
                0
            };
            approve(Outlook {
                sending,
                earlier: keeping::earlier(&transaction)?,
                changed,
                old_reads,
                has_reads: wishes.max_age.is_some() && count(&transaction, IS_READ)? > 0,
            })?;
            if let Some(redo) = wishes.redo.filter(|redo| *redo != Redo::Changed) {
                keeping::accept_earlier(&transaction)?;
                redo.apply(&transaction)?;
            }
            if let Some(age) = wishes.max_age {
                redo::start_over(&transaction, &redo::reads_before(wishes.now - age))?;
            }
            // Whoever runs it again has usually just mended something, and should not wait out old backoffs.
            transaction.execute(
                "UPDATE jobs SET due = 0 WHERE outcome IS NULL AND due > 0",
                [],
            )?;
            order::line_up(&transaction, has_ordered_writes)?;
            identical::group(&transaction, wishes.sharers)?;
            Ok(transaction.commit()?)
        })
    }
}

/// How many of the input's jobs meet `condition`.
fn count(db: &Connection, condition: &str) -> Result<u64> {
    let select = format!("SELECT count(*) FROM jobs WHERE listed AND {condition}");
    Ok(db
        .query_row(&select, [], |row| row.get::<_, i64>(0))?
        .cast_unsigned())
}

fn has_ended_by(db: &Connection, time: Time) -> Result<bool> {
    let later = "SELECT EXISTS (SELECT 1 FROM jobs WHERE listed AND (outcome IS NULL OR result ->> 'finished_at' > ?1))";
    Ok(!db.query_row(later, [time.rfc3339()], |row| row.get::<_, bool>(0))?)
}

/// Sends again, or keeps, the done writes that the merge has changed. Returns how many need the user's word.
fn settle_edits(db: &Connection, last: i64, wishes: &Wishes) -> Result<u64> {
    if !changed::list_departed(db)? {
        return Ok(0);
    }
    let undone = changed::undone(db)?;
    let edits = changed::edits(db, last)?;
    if wishes.redo == Some(Redo::None) {
        edits.iter().try_for_each(|edit| keep_done(db, edit))?;
    } else {
        undone
            .iter()
            .try_for_each(|seq| redo::start_over(db, &format!("seq = {seq}")))?;
    }
    Ok(if wishes.is_idempotent {
        0
    } else {
        (undone.len() + edits.len()) as u64
    })
}

/// The done job takes the new one's place.
fn keep_done(db: &Connection, Edit { old, new }: &Edit) -> Result<()> {
    let mut take =
        db.prepare_cached("DELETE FROM jobs WHERE seq = ?1 RETURNING id, request, body, stamp")?;
    let (id, request, body, stamp): (String, String, String, String) =
        take.query_row([new], |row| row.try_into())?;
    db.prepare_cached("UPDATE jobs SET request = ?2 WHERE seq = ?1")?
        .execute(params![old, request])?;
    let stamp = Stamp::parse(&stamp).map_err(anyhow::Error::msg)?;
    relist(
        db,
        *old,
        Entry {
            part: Part::Chosen,
            id,
            is_named: false,
            request,
            body,
            stamp,
        },
    )
}

fn merge<E: Iterator<Item = Result<Entry>>>(
    db: &Connection,
    entries: impl Fn() -> E,
) -> Result<()> {
    db.execute_batch("UPDATE jobs SET listed = 0; DELETE FROM skipped")?;
    let unmatched = Unmatched::of(db)?;
    if !unmatched.is_empty() {
        entries().try_for_each(|entry| unmatched.reserve(&entry?))?;
    }
    let mut insert =
        db.prepare("INSERT INTO jobs (id, request, body, stamp) VALUES (?1, ?2, ?3, ?4)")?;
    let mut skip = db.prepare("INSERT INTO skipped VALUES (?1, ?2, ?3, ?4)")?;
    for entry in entries() {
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
    let (body, stamp, mut result): (String, String, Option<String>) =
        find.query_row([seq], |row| row.try_into())?;
    let old = Stamp::parse(&stamp).map_err(anyhow::Error::msg)?;
    let Stamp {
        id,
        row,
        cost,
        batch,
        tenant,
        kinds,
        order,
        superseded,
        ..
    } = entry.stamp;
    // The write that replaced it has gone, or no longer does.
    let was_never_sent = old.superseded && old.history.attempts == 0;
    result.take_if(|_| was_never_sent && !superseded && entry.part == Part::Chosen);
    let superseded = superseded || (was_never_sent && result.is_some());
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
        order,
        superseded,
        ..old
    };
    let renamed = |line: &str| {
        let mut record = Record::parse(line)?;
        record.id.clone_from(&entry.id);
        record.row = row;
        record.kinds.clone_from(&stamp.kinds);
        if body != entry.body {
            record.meta = Job::parse(&entry.body)
                .ok()
                .and_then(|job| job.meta)
                .map(|meta| Secrets::default().hidden_in_meta(&entry.body, meta));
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
        "UPDATE jobs SET listed = ?6, id = ?2, body = ?3, stamp = ?4, result = ?5, outcome = iif(?5 IS NULL, NULL, outcome)
         WHERE seq = ?1",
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
