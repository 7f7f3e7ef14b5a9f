//! Judges stored replies again when only the rules have changed, and sends nothing for that.

use anyhow::Result;
use rusqlite::{Connection, params};

use super::keeping::{self, Sending};
use super::outcomes::each_job;
use crate::model::json;
use crate::model::message::{Death, Stamp};
use crate::model::record::{Ending, Record};
use crate::policy::replies::rules::Rules;
use crate::policy::replies::stored::{Finding, Stored};

const RULES: [&str; 6] = [
    "done-on",
    "dead-on",
    "retry-on",
    "throttle-on",
    "unauthorized-on",
    "require",
];

/// A job whose reply is not all there stays under its earlier settings.
pub fn apply(db: &Connection, now: &Sending, rules: &Rules) -> Result<()> {
    let others = |sending: &Sending| {
        let mut others = sending.clone();
        others.retain(|flag, _| !RULES.contains(&flag.as_str()));
        others
    };
    let is_answer = now.contains_key("bulk-reply");
    let needs_more = ["next-page", "save", "poll-202"]
        .into_iter()
        .any(|flag| now.contains_key(flag));

    let judge = |record: &Record| {
        let text = record
            .body
            .as_deref()
            .map(json::plain_text)
            .unwrap_or_default();
        let is_whole = !record.truncated && record.file.is_none() && record.encoding.is_none();
        let stored = |status: u16| Stored {
            status,
            text: &text,
            is_whole,
            is_answer,
            error: record.error.as_deref(),
        };
        record
            .status
            .map_or(Finding::Stands, |status| stored(status).judge(rules))
    };
    for earlier in keeping::earlier(db)? {
        if others(&earlier.sending) == others(now) {
            let condition = format!("stamp ->> 'under' = '{}'", earlier.name.replace('\'', ""));
            each_job(db, &condition, |seq, job| {
                rejudge(db, seq, &job.stamp, needs_more, judge)
            })?;
        }
    }
    Ok(())
}

fn rejudge(
    db: &Connection,
    seq: i64,
    stamp: &Stamp,
    needs_more: bool,
    judge: impl Fn(&Record) -> Finding,
) -> Result<()> {
    let mut pages = db.prepare_cached("SELECT result FROM pages WHERE seq = ?1")?;
    for page in pages.query_map([seq], |row| row.get::<_, String>(0))? {
        if judge(&Record::parse(&page?)?) != Finding::Stands {
            return Ok(());
        }
    }
    let mut select = db.prepare_cached("SELECT result FROM jobs WHERE seq = ?1")?;
    let line: Option<String> = select.query_row([seq], |row| row.get(0))?;
    let mut record = line.as_deref().map(Record::parse).transpose()?;
    let mut stamp = Stamp {
        under: None,
        ..stamp.clone()
    };
    if let Some(record) = &mut record {
        match judge(record) {
            Finding::Unknown => return Ok(()),
            Finding::Stands => {}
            // More would have followed its reply.
            Finding::Done if stamp.next.is_some() || needs_more => return Ok(()),
            Finding::Done => {
                record.outcome = Ending::Done;
                record.error = None;
                stamp.dead = None;
            }
            Finding::Dead(reason) => {
                record.outcome = Ending::Dead;
                record.error = Some(reason.clone());
                stamp.dead = Some(Box::new(Death {
                    reason,
                    status: record.status,
                    ..Death::default()
                }));
            }
        }
    }
    let outcome = record.as_ref().map(|record| record.outcome.name());
    let mut update =
        db.prepare_cached("UPDATE jobs SET stamp = ?2, outcome = ?3, result = ?4 WHERE seq = ?1")?;
    update.execute(params![
        seq,
        stamp.to_json(),
        outcome,
        record.as_ref().map(Record::to_line)
    ])?;
    Ok(())
}
