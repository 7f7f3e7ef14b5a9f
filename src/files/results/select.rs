//! `--select`: named fields of a reply.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use parking_lot::Mutex;
use serde_json::value::RawValue;
use tracing::warn;

use crate::engine::sink::Sink;
use crate::model::json;
use crate::model::pointer::{Outline, Pointer};
use crate::model::record::{Ending, Record};
use crate::model::text::{count, printable};

#[derive(Clone, Debug)]
pub struct Field {
    pub name: String,
    pointer: Pointer,
}

impl FromStr for Field {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Field, &'static str> {
        let parts = text
            .split_once('=')
            .filter(|(name, _)| !name.trim().is_empty());
        let (name, pointer) =
            parts.ok_or("write a name and a place in the reply, as in customer=/data/id")?;
        Ok(Field {
            name: name.trim().into(),
            pointer: pointer.parse()?,
        })
    }
}

impl Field {
    /// With a `*`, an array of all that it finds.
    fn find(&self, outline: &mut Outline) -> Option<String> {
        let (body, pointer) = outline.narrow(&self.pointer);
        if !pointer.finds_many() {
            return Some(pointer.first(body)?.get().into());
        }
        let mut found = Vec::new();
        pointer.each(body, |value| found.push(value.get().to_owned()));
        (!found.is_empty()).then(|| format!("[{}]", found.join(",")))
    }
}

/// How a field has fared. Only a result that is done counts against it.
#[derive(Clone, Default)]
struct Hits {
    found: u64,
    missing: u64,
    cut_off: u64,
}

pub struct Selection {
    pub fields: Vec<Field>,
    /// With `--items`, the fields are in each of these.
    items: Option<Pointer>,
    hits: Mutex<Vec<Hits>>,
}

impl Selection {
    pub fn new(fields: &[Field], items: Option<Pointer>) -> Result<Selection> {
        for (index, Field { name, .. }) in fields.iter().enumerate() {
            let is_new = fields[..index].iter().all(|other| other.name != *name);
            ensure!(
                is_new,
                "--select names `{}` twice\nhint: give each field its own name",
                printable(name)
            );
        }
        Ok(Selection {
            fields: fields.into(),
            items: items.as_ref().map(Pointer::elements),
            hits: Mutex::new(vec![Hits::default(); fields.len()]),
        })
    }

    pub fn has_items(&self) -> bool {
        self.items.is_some()
    }

    /// The JSON that the fields are in: the reply, or each of its items.
    pub fn subjects(&self, record: &Record) -> Vec<String> {
        let body = record.json().unwrap_or_default();
        let Some(items) = self
            .items
            .as_ref()
            .filter(|_| record.outcome == Ending::Done)
        else {
            return vec![body.into()];
        };
        let mut found = Vec::new();
        items.each(&body, |item| found.push(item.get().into()));
        found
    }

    /// Each field's JSON, if `subject` has it.
    pub fn values(&self, subject: &str, record: &Record) -> Vec<Option<String>> {
        let mut outline = Outline::of(subject);
        let values: Vec<_> = self
            .fields
            .iter()
            .map(|field| field.find(&mut outline))
            .collect();
        for (hits, value) in self.hits.lock().iter_mut().zip(&values) {
            match value {
                Some(_) => hits.found += 1,
                None if record.outcome == Ending::Dead => {}
                None if record.truncated => hits.cut_off += 1,
                None => hits.missing += 1,
            }
        }
        values
    }

    /// Makes `body` an object of the fields, or an array with one for each item.
    pub fn narrow(&self, mut record: Record) -> Result<Record> {
        if self.fields.is_empty() {
            return Ok(record);
        }
        let object = |subject: &String| {
            let values = self
                .values(subject, &record)
                .into_iter()
                .map(|value| value.unwrap_or("null".into()));
            json::object(self.fields.iter().map(|field| &field.name).zip(values))
        };
        let objects = self
            .subjects(&record)
            .iter()
            .map(object)
            .collect::<Vec<_>>()
            .join(",");
        record.encoding = None;
        record.body = Some(RawValue::from_string(if self.has_items() {
            format!("[{objects}]")
        } else {
            objects
        })?);
        Ok(record)
    }

    pub fn warn_of_gaps(&self) {
        for (field, hits) in self.fields.iter().zip(&*self.hits.lock()) {
            let name = printable(&field.name);
            if hits.cut_off > 0 {
                warn!(
                    "--select {name} is missing from {} of the replies that were cut; raise --max-body",
                    count(hits.cut_off)
                );
            } else if hits.found == 0 && hits.missing > 0 {
                warn!(
                    "--select {name} is in no reply; check its path against a result without --select"
                );
            }
        }
    }
}

/// Writes only the selected fields of each reply to `inner`.
pub struct Narrowing {
    pub selection: Arc<Selection>,
    pub inner: Arc<dyn Sink>,
}

#[async_trait]
impl Sink for Narrowing {
    fn linger(&self) -> Duration {
        self.inner.linger()
    }

    async fn write(&self, lines: &[Arc<str>]) -> Result<()> {
        let narrow = |line: &Arc<str>| {
            Ok(self
                .selection
                .narrow(Record::parse(line)?)?
                .to_line()
                .into())
        };
        self.inner
            .write(&lines.iter().map(narrow).collect::<Result<Vec<_>>>()?)
            .await
    }
}
