//! The checked jobs of a file, kept on disk so that memory does not grow with their number.

use std::collections::{BTreeMap, VecDeque};

use anyhow::Result;
use rusqlite::{Connection, params};
use sha2::{Digest, Sha256};

use super::problem::{MOST_PROBLEMS, Problem};
use crate::model::cell::Kinds;
use crate::model::job::short_hash;
use crate::model::message::{Stamp, nonce};
use crate::model::order::Order;
use crate::model::tenant::Tenant;
use crate::model::text::excerpt;
use crate::model::write::{Change, Extent};

/// Bytes of jobs read back at a time.
const PAGE: usize = 1 << 18;

/// One job.
#[derive(Clone, Debug, Default)]
pub struct Row {
    /// Its place among the rows, from 1, once it is staged.
    pub number: u64,
    /// False if `--where` leaves it out.
    pub is_chosen: bool,
    pub line: u64,
    pub id: String,
    /// Whether the id must be unique as it is. Any other gets a number if it is repeated.
    pub named: bool,
    /// A hash of all that is sent.
    pub request: String,
    pub cost: Option<u64>,
    pub tenant: Option<Tenant>,
    pub body: String,
    pub kinds: Kinds,
    /// These two are known only until it is staged.
    pub change: Option<Change>,
    pub is_final: bool,
    /// With `--order latest`, the next write to its record replaces it.
    pub is_superseded: bool,
    pub order: Option<Order>,
}

impl Row {
    pub fn stamp(&self, batch: &str) -> Stamp {
        Stamp {
            key: nonce(),
            id: Some(self.id.clone()),
            batch: Some(batch.into()),
            row: Some(self.number),
            cost: self.cost,
            tenant: self.tenant.clone(),
            kinds: self.kinds.clone(),
            order: self.order,
            superseded: self.is_superseded,
            ..Stamp::default()
        }
    }
}

pub struct Staged {
    db: Connection,
    hash: Sha256,
    /// Of the rows that are chosen, as all that follows is.
    pub count: u64,
    pub has_ids: bool,
    pub has_costs: bool,
    pub has_tenants: bool,
    order: Option<Order>,
    /// How many rows write to a record, and to how many records. Rows that are not chosen count too.
    changes: u64,
    records: u64,
    /// How a table was read.
    pub layout: Option<String>,
    /// What its header calls the columns that rows know by another name.
    pub headings: BTreeMap<String, String>,
    /// The names in its header, or in its first row.
    pub columns: Vec<String>,
    pub warning: Option<String>,
}

impl Staged {
    pub(super) fn new(order: Option<Order>) -> Result<Staged> {
        // An empty name is a file in the temporary folder, which SQLite unlinks at once.
        let db = Connection::open("")?;
        db.execute_batch(
            "PRAGMA journal_mode = OFF; BEGIN;
             CREATE TABLE rows (seq INTEGER PRIMARY KEY, line, id, named, request, body, cost, tenant, chosen, kinds);
             CREATE TABLE changes (seq INTEGER PRIMARY KEY, record, is_whole);
             CREATE TABLE superseded (seq INTEGER PRIMARY KEY)",
        )?;
        Ok(Staged {
            db,
            hash: Sha256::new_with_prefix(order.map(|it| format!("{it:?}")).unwrap_or_default()),
            order,
            changes: 0,
            records: 0,
            count: 0,
            has_ids: false,
            headings: BTreeMap::new(),
            has_costs: false,
            has_tenants: false,
            layout: None,
            columns: Vec::new(),
            warning: None,
        })
    }

    pub(super) fn push(&mut self, row: &Row) -> Result<()> {
        let kinds = (!row.kinds.is_empty())
            .then(|| serde_json::to_string(&row.kinds))
            .transpose()?;
        let mut insert = self
            .db
            .prepare_cached("INSERT INTO rows VALUES (NULL, ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9)")?;
        insert.execute(params![
            row.line as i64,
            row.id,
            row.named,
            row.request,
            row.body,
            row.cost.map(u64::cast_signed),
            row.tenant.as_ref().map(Tenant::as_str),
            row.is_chosen,
            kinds
        ])?;
        if let Some(change) = row
            .change
            .as_ref()
            .filter(|_| self.order != Some(Order::Any))
        {
            self.changes += 1;
            let mut insert = self
                .db
                .prepare_cached("INSERT INTO changes VALUES (last_insert_rowid(), ?1, ?2)")?;
            insert.execute(params![
                change.record(row.tenant.as_ref()),
                change.extent == Extent::Whole
            ])?;
        }
        self.hash.update(&row.body);
        self.hash.update([0]);
        // A row for own code has these beside its body.
        self.hash.update(&row.id);
        self.hash.update(row.cost.unwrap_or(1).to_be_bytes());
        self.hash.update(&row.request);
        self.hash.update(kinds.unwrap_or_default());
        if !row.is_chosen {
            self.hash.update("skipped");
            return Ok(());
        }
        self.count += 1;
        self.has_ids |= row.named;
        self.has_tenants |= row.tenant.is_some();
        self.has_costs |= row.cost.is_some();
        Ok(())
    }

    /// Numbers identical jobs that have no id, and returns the problems with ids that users repeated.
    pub(super) fn finish(&mut self) -> Result<Vec<Problem>> {
        self.find_order()?;
        self.db.execute_batch(
            "CREATE TABLE repeats AS SELECT * FROM (
                 SELECT seq, line, id, named, chosen, row_number() OVER same AS nth, first_value(line) OVER same AS first
                 FROM rows WHERE id IN (SELECT id FROM rows GROUP BY id HAVING count(*) > 1)
                 WINDOW same AS (PARTITION BY id, named AND NOT chosen ORDER BY seq)
             ) WHERE nth > 1;
             UPDATE rows SET id = rows.id || '-' || nth FROM repeats WHERE repeats.seq = rows.seq AND NOT rows.named",
        )?;
        if self.has_tenants {
            self.db.execute_batch(
                "CREATE TABLE turns AS
             SELECT seq AS job FROM rows ORDER BY row_number() OVER (PARTITION BY tenant ORDER BY seq), seq",
            )?;
        }
        let mut repeated = self.db.prepare(
            "SELECT line, id, first FROM repeats WHERE named AND chosen ORDER BY line LIMIT ?1",
        )?;
        let problem = |row: &rusqlite::Row| {
            let (line, id, first): (i64, String, i64) = row.try_into()?;
            let cause = format!(
                "line {first} has the id `{}` too; give each job its own, or none",
                excerpt(&id, 80)
            );
            Ok(Problem {
                line: line as u64,
                cause,
            })
        };
        Ok(repeated
            .query_map([MOST_PROBLEMS as i64], problem)?
            .collect::<Result<_, _>>()?)
    }

    fn find_order(&mut self) -> Result<()> {
        let records = "SELECT count(DISTINCT record) FROM changes";
        self.records = self
            .db
            .query_row(records, [], |row| row.get::<_, i64>(0))?
            .cast_unsigned();
        if self.order == Some(Order::Latest) {
            self.db.execute_batch(
                "INSERT INTO superseded SELECT seq FROM (
                     SELECT seq, is_whole AND lead(is_whole) OVER (PARTITION BY record ORDER BY seq) AS is_replaced
                     FROM changes JOIN rows USING (seq) WHERE chosen
                 ) WHERE is_replaced",
            )?;
        }
        Ok(())
    }

    /// Whether any record has more than one write.
    pub fn has_ordered_writes(&self) -> bool {
        self.changes > self.records
    }

    /// Such writes may be to one record, or to an API that takes every record at one URL.
    pub fn writes_to_one_url(&self) -> bool {
        self.has_ordered_writes() && self.records == 1
    }

    /// Stands for every job, in order.
    pub fn digest(&self) -> String {
        short_hash(self.hash.clone())
    }

    pub fn jobs_by_tenant(&self) -> Result<BTreeMap<Tenant, u64>> {
        let mut select = self.db.prepare(
            "SELECT tenant, count(*) FROM rows WHERE tenant NOT NULL AND chosen GROUP BY tenant",
        )?;
        let read =
            |row: &rusqlite::Row| Ok((tenant(row.get(0)?)?, row.get::<_, i64>(1)?.cast_unsigned()));
        select.query_and_then([], read)?.collect()
    }

    /// Chosen or not.
    pub fn names_a_tenant(&self) -> Result<bool> {
        Ok(self.db.query_row(
            "SELECT EXISTS (SELECT 1 FROM rows WHERE tenant NOT NULL)",
            [],
            |row| row.get(0),
        )?)
    }

    /// The number of the last of the first `jobs` chosen rows, if that leaves any out.
    pub fn end_of_first(&self, jobs: u64) -> Result<Option<u64>> {
        if jobs >= self.count {
            return Ok(None);
        }
        self.number(
            "SELECT seq FROM rows WHERE chosen ORDER BY seq LIMIT 1 OFFSET ?1 - 1",
            jobs,
        )
        .map(Some)
    }

    pub fn line_of(&self, number: u64) -> Result<u64> {
        self.number("SELECT line FROM rows WHERE seq = ?1", number)
    }

    fn number(&self, select: &str, parameter: u64) -> Result<u64> {
        Ok(self
            .db
            .query_row(select, [parameter.cast_signed()], |row| {
                row.get::<_, i64>(0)
            })?
            .cast_unsigned())
    }

    pub fn rows(&self) -> impl Iterator<Item = Result<Row>> {
        self.all_rows()
            .filter(|row| row.as_ref().map_or(true, |row| row.is_chosen))
    }

    /// Chosen or not. In the file's order, except that tenants take turns.
    pub fn all_rows(&self) -> impl Iterator<Item = Result<Row>> {
        let mut page = VecDeque::new();
        let mut read = 0;
        std::iter::from_fn(move || {
            if page.is_empty() {
                match self.page(read) {
                    Ok(next) => page = next,
                    Err(error) => return Some(Err(error)),
                }
                read += page.len() as i64;
            }
            page.pop_front().map(Ok)
        })
    }

    fn page(&self, after: i64) -> Result<VecDeque<Row>> {
        let mut select = self.db.prepare_cached(if self.has_tenants {
            "SELECT line, id, named, request, body, cost, seq, tenant, chosen, kinds, seq IN superseded
             FROM turns CROSS JOIN rows ON seq = job
             WHERE turns.rowid > ?1 ORDER BY turns.rowid"
        } else {
            "SELECT line, id, named, request, body, cost, seq, tenant, chosen, kinds, seq IN superseded
             FROM rows WHERE seq > ?1"
        })?;
        let mut rows = select.query([after])?;
        let mut page = VecDeque::new();
        let mut bytes = 0;
        while bytes < PAGE
            && let Some(row) = rows.next()?
        {
            let number = |index: usize| {
                row.get::<_, Option<i64>>(index)
                    .map(|it| it.map(i64::cast_unsigned))
            };
            let row = Row {
                line: number(0)?.unwrap_or(0),
                id: row.get(1)?,
                named: row.get(2)?,
                request: row.get(3)?,
                body: row.get(4)?,
                cost: number(5)?,
                number: number(6)?.unwrap_or(0),
                is_chosen: row.get(8)?,
                change: None,
                is_final: false,
                is_superseded: row.get(10)?,
                order: self.order,
                kinds: row
                    .get_ref(9)?
                    .as_str_or_null()?
                    .map(serde_json::from_str)
                    .transpose()?
                    .unwrap_or_default(),
                tenant: row.get::<_, Option<String>>(7)?.map(tenant).transpose()?,
            };
            bytes += row.body.len() + size_of::<Row>();
            page.push_back(row);
        }
        Ok(page)
    }
}

fn tenant(name: String) -> Result<Tenant> {
    name.parse().map_err(anyhow::Error::msg)
}
