//! The state file as a journal. One process has each job once, and in order, so a claim is only a mark for the next run.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use async_trait::async_trait;
use rusqlite::{Connection, params};

use super::StateFile;
use crate::engine::journal::{Action, Answer, Journal};
use crate::policy::writes::pulse::Pulse;
use crate::policy::writes::{Claim, Settled};

#[async_trait]
impl Journal for StateFile {
    /// Whatever comes up meanwhile shares the next commit.
    fn calls(&self) -> usize {
        1
    }

    async fn apply(&self, actions: &[(Arc<Claim>, Action)], _: Pulse) -> Vec<Answer> {
        let marks: Vec<_> = actions
            .iter()
            .filter_map(|(claim, action)| Some((claim.clone(), statement(*action)?)))
            .collect();
        let marked = if marks.is_empty() {
            Ok(())
        } else {
            self.call(move |db| mark(db, &marks)).await
        };
        let answer = |_| {
            marked
                .as_ref()
                .map(|()| None)
                .map_err(|error| anyhow!("{error:#}"))
        };
        actions.iter().map(answer).collect()
    }
}

/// The mark of a job that has ended can stay, since the next run ignores it.
fn statement(action: Action) -> Option<&'static str> {
    match action {
        Action::Claim => Some("REPLACE INTO claims VALUES (?1, ?2)"),
        Action::Release {
            settled: Some(Settled::Free),
            ..
        } => Some("DELETE FROM claims WHERE seq = ?1 AND number = ?2"),
        Action::Release { .. } => None,
    }
}

fn mark(db: &mut Connection, marks: &[(Arc<Claim>, &str)]) -> Result<()> {
    let transaction = db.transaction()?;
    for (claim, statement) in marks {
        let seq: i64 = claim.message.parse()?;
        transaction
            .prepare_cached(statement)?
            .execute(params![seq, claim.number.cast_signed()])?;
    }
    Ok(transaction.commit()?)
}
