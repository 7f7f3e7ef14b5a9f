//! A checked file's jobs, as a state file knows them.

use anyhow::Result;

use super::progress::Progress;
use super::rerun;
use crate::files::input::{Row, Staged};
use crate::files::state::{Entry, Load, Loaded, Part, StateFile, Wishes};
use crate::model::job::fingerprint;

pub struct Listing<'a> {
    pub staged: Staged,
    /// A job counts as finished only if it went to the same place. Empty for the user's own code.
    pub target: &'a str,
    /// From `--first`.
    pub first: Option<u64>,
    pub wishes: Wishes,
}

impl Listing<'_> {
    pub fn load(&self, state: &StateFile, batch: &str) -> Result<()> {
        let count = self.staged.count.min(self.first.unwrap_or(u64::MAX));
        let input = Loaded {
            digest: fingerprint(&[&self.staged.digest(), self.target, &count.to_string()]),
            batch: Some(batch.into()),
            is_opaque: self.target.is_empty(),
            is_trial: count < self.staged.count,
            headings: self.staged.headings.clone(),
        };
        let load = Load {
            input,
            has_ordered_writes: self.staged.has_ordered_writes(),
            wishes: self.wishes.clone(),
        };
        let last = self.staged.end_of_first(count)?;
        let entries = || self.entries(batch, last);
        state.load(load, entries, |outlook| {
            rerun::approve(outlook, &self.wishes)
        })
    }

    fn entries(&self, batch: &str, last: Option<u64>) -> impl Iterator<Item = Result<Entry>> {
        let mut progress = Progress::new();
        let mut listed = 0;
        let mut entry = move |row: Row| {
            listed += u64::from(row.is_chosen);
            let share = || Some(listed as f64 / self.staged.count.max(1) as f64);
            progress.show_pass("comparing with the state file", listed, share);
            let part = match row.is_chosen {
                _ if last.is_some_and(|last| row.number > last) => Part::Later,
                true => Part::Chosen,
                false => Part::Skipped,
            };
            Entry {
                part,
                stamp: row.stamp(batch),
                request: fingerprint(&[&row.request, self.target]),
                id: row.id,
                is_named: row.named,
                body: row.body,
            }
        };
        self.staged.all_rows().map(move |row| row.map(&mut entry))
    }
}
