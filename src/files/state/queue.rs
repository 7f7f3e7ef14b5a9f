//! The queue in a state file.
//!
//! One process drains the file at a time, so a job is ours once a cursor has passed it, and is anyone's
//! again when the process ends. The cursors are stored, so that the next run knows what a killed one held.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use parking_lot::Mutex;
use rusqlite::{Connection, params};
use serde::Deserialize;
use serde::Serialize;

use super::StateFile;
use super::docs;
use super::schema::BEHIND;
use crate::engine::clock::Clock;
use crate::engine::queue::{Ack, Counts, Fate, Progress, Queue, Traits};
use crate::model::message::Message;
use crate::model::time::{Time, ms};

const RECEIVE_WAIT: Duration = ms(50);
/// A draw looks no further than this past rows that are drawn already.
const DRAW_SCANS: i64 = 8;
const BYTES_A_RECEIVE: usize = 4 << 20;

pub(super) const CURSORS: &str = "cursors";
/// With the cursors as its first three parameters.
const IS_PASSED: &str = "iif(due = 0, seq <= ?1, (due, seq) <= (?2, ?3))";
const FRESH: &str = "
    SELECT due, seq, body, stamp, NULL FROM jobs INDEXED BY unfinished
    WHERE outcome IS NULL AND listed AND due = 0 AND seq > ?1 ORDER BY seq LIMIT ?2";
const FRESH_FROM_THE_END: &str = "
    SELECT due, seq, body, stamp, NULL FROM jobs INDEXED BY unfinished
    WHERE outcome IS NULL AND listed AND due = 0 AND seq > ?1 ORDER BY seq DESC LIMIT ?2";
const RETURNED: &str = "
    SELECT due, seq, body, stamp,
           (SELECT result FROM followers JOIN jobs AS first ON first.seq = leader WHERE followers.seq = jobs.seq)
    FROM jobs
    WHERE outcome IS NULL AND listed AND due BETWEEN max(?1, 1) AND ?3 AND (due, seq) > (?1, ?2)
    ORDER BY due, seq LIMIT ?4";

/// The last job handed out among the fresh ones, and among the returned ones by when they fell due.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Cursors {
    fresh: i64,
    returned: (i64, i64),
    /// Fresh jobs that were handed out ahead of their cursor.
    drawn: BTreeSet<i64>,
    /// False if the run marked no write as it went, so that any that it held may have been sent.
    pub has_claims: bool,
    /// Receives alternate between the two, so that no number of retries can keep fresh jobs waiting.
    #[serde(skip)]
    prefers_fresh: bool,
}

impl Cursors {
    /// The `seq` of each job that was handed out, and has neither ended nor come back.
    pub fn held(&self, db: &Connection) -> Result<Vec<i64>> {
        let mut select = db.prepare(&format!(
            "SELECT seq FROM jobs WHERE outcome IS NULL AND listed
             AND ({IS_PASSED} OR (due = 0 AND seq IN (SELECT value FROM json_each(?4))))"
        ))?;
        let drawn = serde_json::to_string(&self.drawn)?;
        let cursors = params![self.fresh, self.returned.0, self.returned.1, drawn];
        Ok(select
            .query_map(cursors, |row| row.get(0))?
            .collect::<Result<_, _>>()?)
    }
}

type Pick = fn(&Connection, &mut Cursors, usize, Time) -> Result<Vec<Message>>;

pub struct SqliteQueue {
    state: StateFile,
    cursors: Arc<Mutex<Cursors>>,
    clock: Clock,
}

impl SqliteQueue {
    pub fn new(state: StateFile, clock: Clock) -> SqliteQueue {
        SqliteQueue {
            state,
            cursors: Arc::new(Mutex::new(Cursors {
                has_claims: true,
                ..Cursors::default()
            })),
            clock,
        }
    }

    async fn hand_out(&self, pick: Pick, most: usize) -> Result<Vec<Message>> {
        let cursors = self.cursors.clone();
        let now = self.clock.now();
        self.state
            .call(move |db| {
                let mut cursors = cursors.lock();
                let messages = pick(db, &mut cursors, most, now)?;
                if !messages.is_empty() {
                    docs::put(db, CURSORS, None, &serde_json::to_string(&*cursors)?)?;
                }
                Ok(messages)
            })
            .await
    }
}

/// Some of the fresh jobs, in the file's order. They are taken at random, and topped up from the end of the file.
fn draw(db: &Connection, cursors: &mut Cursors, most: usize, now: Time) -> Result<Vec<Message>> {
    let last: i64 = db.query_row("SELECT coalesce(max(seq), 0) FROM jobs", [], |row| {
        row.get(0)
    })?;
    let fresh = cursors.fresh;
    let mut drawn = BTreeMap::new();
    let mut bytes = 0;
    let mut draw_up_to = |count: usize, sql: &str, after: i64, scans: i64| -> Result<()> {
        let mut select = db.prepare_cached(sql)?;
        let mut rows = select.query(params![after, scans])?;
        let until = most.min(drawn.len() + count);
        while drawn.len() < until
            && bytes < BYTES_A_RECEIVE
            && let Some(row) = rows.next()?
        {
            let seq = row.get(1)?;
            if cursors.drawn.insert(seq) {
                let message = message(row, now)?;
                bytes += message.body.len();
                drawn.insert(seq, message);
            }
        }
        Ok(())
    };
    for _ in 1..most {
        let after = fastrand::i64(fresh..last.max(fresh + 1));
        draw_up_to(1, FRESH, after, DRAW_SCANS)?;
    }
    draw_up_to(most, FRESH_FROM_THE_END, fresh, i64::MAX)?;
    Ok(drawn.into_values().collect())
}

fn message(row: &rusqlite::Row, now: Time) -> Result<Message> {
    let seq: i64 = row.get(1)?;
    let mut message = Message::new(
        seq.to_string(),
        row.get(2)?,
        Some(row.get_ref(3)?.as_str()?),
    );
    message.receive_count = message.stamp.history.failures + 1;
    message.first_received = now;
    message.answer = row.get(4)?;
    Ok(message)
}

fn take(db: &Connection, cursors: &mut Cursors, most: usize, now: Time) -> Result<Vec<Message>> {
    cursors.prefers_fresh = !cursors.prefers_fresh;
    let mut messages = Vec::new();
    let mut bytes = 0;
    for is_fresh in [cursors.prefers_fresh, !cursors.prefers_fresh] {
        let limit = (most - messages.len() + cursors.drawn.len()) as i64;
        let mut select = db.prepare_cached(if is_fresh { FRESH } else { RETURNED })?;
        let mut rows = if is_fresh {
            select.query(params![cursors.fresh, limit])?
        } else {
            select.query(params![
                cursors.returned.0,
                cursors.returned.1,
                now.0 as i64,
                limit
            ])?
        };
        while messages.len() < most
            && bytes < BYTES_A_RECEIVE
            && let Some(row) = rows.next()?
        {
            let seq: i64 = row.get(1)?;
            if is_fresh {
                cursors.fresh = seq;
            } else {
                cursors.returned = (row.get(0)?, seq);
            }
            if is_fresh && cursors.drawn.remove(&seq) {
                continue;
            }
            let message = message(row, now)?;
            bytes += message.size();
            messages.push(message);
        }
    }
    Ok(messages)
}

/// A job's `seq`, its new stamp, and its fate.
type Row = (i64, String, Fate);

fn acknowledge(db: &mut Connection, cursors: &mut Cursors, batch: &[Row], now: Time) -> Result<()> {
    let transaction = db.transaction()?;
    let mut end = transaction
        .prepare_cached("UPDATE jobs SET stamp = ?2, outcome = ?3, result = ?4 WHERE seq = ?1")?;
    let mut give_back =
        transaction.prepare_cached("UPDATE jobs SET stamp = ?2, due = ?3 WHERE seq = ?1")?;
    // As one UPDATE, these two would make a temporary table for each job that ends.
    let mut behind = transaction.prepare_cached(
        "SELECT next FROM successors WHERE seq = ?1 UNION ALL SELECT seq FROM followers WHERE leader = ?1",
    )?;
    let mut wake = transaction.prepare_cached("UPDATE jobs SET due = ?2 WHERE seq = ?1")?;
    let due = |after: Duration| ((now + after).0 as i64).max(cursors.returned.0 + 1);
    for (seq, stamp, fate) in batch {
        if !matches!(fate, Fate::Paged { .. }) {
            cursors.drawn.remove(seq);
        }
        match fate {
            Fate::Ended { ending, result } => {
                for next in behind.query_map([seq], |row| row.get(0))? {
                    wake.execute([next?, due(Duration::ZERO)])?;
                }
                end.execute(params![seq, stamp, ending.name(), &**result])?
            }
            Fate::Paged { page, result } => {
                transaction
                    .prepare_cached("REPLACE INTO pages VALUES (?1, ?2, ?3)")?
                    .execute(params![seq, page, &**result])?;
                transaction
                    .prepare_cached("UPDATE jobs SET stamp = ?2 WHERE seq = ?1")?
                    .execute(params![seq, stamp])?
            }
            Fate::Returned { after } => give_back.execute(params![seq, stamp, due(*after)])?,
            Fate::Replaced(_) => unreachable!("a state file has each job once"),
        };
    }
    drop((end, give_back, behind, wake));
    Ok(transaction.commit()?)
}

#[async_trait]
impl Queue for SqliteQueue {
    fn traits(&self) -> Traits {
        Traits {
            batch: 500,
            linger: ms(20),
            calls: 1,
            lease: None,
            receive_wait: RECEIVE_WAIT,
            keeps_results: true,
            has_urgent: false,
        }
    }

    async fn receive(&self, most: usize) -> Result<Vec<Message>> {
        let messages = self.hand_out(take, most).await?;
        if messages.is_empty() {
            tokio::time::sleep(RECEIVE_WAIT).await;
        }
        Ok(messages)
    }

    async fn draw(&self, most: usize) -> Result<Vec<Message>> {
        let drawn = self.hand_out(draw, most).await?;
        if drawn.is_empty() {
            self.receive(most).await
        } else {
            Ok(drawn)
        }
    }

    async fn renew(&self, receipts: &[String]) -> Result<Vec<bool>> {
        Ok(vec![true; receipts.len()])
    }

    async fn acknowledge(&self, batch: &mut [Ack]) -> Result<()> {
        let row = |it: &Ack| Ok((it.receipt.parse()?, it.stamp.to_json(), it.fate.clone()));
        let cursors = self.cursors.clone();
        let rows = batch.iter().map(row).collect::<Result<Vec<_>>>()?;
        let now = self.clock.now();
        self.state
            .call(move |db| acknowledge(db, &mut cursors.lock(), &rows, now))
            .await?;
        batch
            .iter_mut()
            .for_each(|ack| ack.progress = Progress::Acknowledged);
        Ok(())
    }

    /// Leaves out the jobs that are behind others, since nothing can be done for them.
    async fn counts(&self) -> Result<Counts> {
        let Cursors {
            fresh, returned, ..
        } = *self.cursors.lock();
        let now = self.clock.now();
        let count = move |db: &mut Connection| {
            let [all, leased, delayed]: [i64; 3] = db.query_row(
                &format!(
                    "SELECT count(*), count(*) FILTER (WHERE {IS_PASSED}), count(*) FILTER (WHERE due > ?4)
                 FROM jobs WHERE outcome IS NULL AND listed AND due < {BEHIND}" ),
                params![fresh, returned.0, returned.1, now.0 as i64],
                |row| Ok([row.get(0)?, row.get(1)?, row.get(2)?]),
            )?;
            Ok(Counts {
                visible: (all - leased - delayed).max(0) as u64,
                leased: leased as u64,
                delayed: delayed as u64,
            })
        };
        self.state.call(count).await
    }
}
