//! One typed document, and the compare-and-swap loop that edits it.

use std::marker::PhantomData;
use std::sync::Arc;
use std::{fmt, slice};

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Item, Store, Swap};
use crate::engine::retry;
use crate::model::error::Transient;
use crate::model::time::Time;

const TRIES: u32 = 5;

/// Marks an edit that others kept getting ahead of, and that was therefore certainly not applied.
#[derive(Debug)]
pub struct Contended;

impl fmt::Display for Contended {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("cannot update the table")
    }
}

pub struct Document<T> {
    store: Arc<dyn Store>,
    key: String,
    expires: Option<Time>,
    /// As last seen, so that an edit nobody contends costs one call.
    item: Item,
    calls: u32,
    content: PhantomData<T>,
}

impl<T: Serialize + DeserializeOwned + Default + Clone + PartialEq> Document<T> {
    pub fn new(store: Arc<dyn Store>, key: String) -> Document<T> {
        Document {
            store,
            key,
            expires: None,
            item: Item::default(),
            calls: 0,
            content: PhantomData,
        }
    }

    pub fn expiring(mut self, at: Time) -> Document<T> {
        self.expire(at);
        self
    }

    /// From its next change.
    pub fn expire(&mut self, at: Time) {
        self.expires = Some(at);
    }

    pub fn item(&self) -> &Item {
        &self.item
    }

    /// The calls made since this was last asked.
    pub fn take_calls(&mut self) -> u32 {
        std::mem::take(&mut self.calls)
    }

    pub async fn read(&mut self) -> Result<T> {
        self.calls += 1;
        self.item = self
            .store
            .read(slice::from_ref(&self.key))
            .await?
            .pop()
            .unwrap_or_default();
        self.parse()
    }

    /// Applies `change` to the latest content, more than once if others write meanwhile.
    pub async fn edit<R>(&mut self, mut change: impl FnMut(&mut T) -> R) -> Result<R> {
        for tries in 0..TRIES {
            let before = self.parse()?;
            let mut after = before.clone();
            let outcome = change(&mut after);
            if after == before && tries > 0 {
                return Ok(outcome);
            }
            if after == before {
                self.read().await?;
                continue;
            }
            let expected = self.item.revision;
            let revision = fastrand::u64(..1 << 53);
            let swap = Swap {
                expected,
                revision,
                doc: self.text(&before, &after)?,
                expires: self.expires,
            };
            self.calls += 1;
            let written = self.store.swap(&self.key, swap).await?;
            self.item = written.item;
            if written.applied {
                return Ok(outcome);
            }
        }
        Err(Transient(format!(
            "other tasks keep changing `{}`",
            self.key
        )))
        .context(Contended)
    }

    /// Edits, trying again for a few seconds if the store fails. `change` must be safe to apply twice.
    pub async fn insist<R>(self, change: impl Fn(&mut T) -> R) -> Result<R> {
        let document = tokio::sync::Mutex::new(self);
        retry::up_to(TRIES, || async {
            document.lock().await.edit(&change).await
        })
        .await
    }

    /// `after` as it is stored, with any fields that a later release has written.
    fn text(&self, before: &T, after: &T) -> Result<String> {
        let known = serde_json::to_string(before)?;
        let Some(stored) = self.item.doc.as_ref().filter(|stored| **stored != known) else {
            return Ok(serde_json::to_string(after)?);
        };
        let mut after = serde_json::to_value(after)?;
        keep_unknown(
            &serde_json::from_str(stored)?,
            &serde_json::from_str(&known)?,
            &mut after,
        );
        Ok(after.to_string())
    }

    fn parse(&self) -> Result<T> {
        self.item
            .parse()
            .with_context(|| format!("the stored item `{}` is unreadable", self.key))
    }
}

/// Copies into `new` the members of `stored` that are not in `known`, which is what we read of it.
fn keep_unknown(stored: &Value, known: &Value, new: &mut Value) {
    let (Value::Object(stored), Value::Object(known), Value::Object(new)) = (stored, known, new)
    else {
        return;
    };
    for (name, value) in stored {
        match (known.get(name), new.get_mut(name)) {
            (Some(known), Some(new)) => keep_unknown(value, known, new),
            (None, None) => drop(new.insert(name.clone(), value.clone())),
            _ => {}
        }
    }
}
