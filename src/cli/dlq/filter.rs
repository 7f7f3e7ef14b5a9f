//! What is known of a dead letter, and which ones a command is about.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use crate::cli::flags::{DlqFlag, QueueOrState, name};
use crate::model::job::{Job, Opaque};
use crate::model::message::{Death, Message, Stamp};
use crate::model::tenant::Tenant;
use crate::model::text::excerpt;

#[derive(clap::Args)]
pub struct Filter {
    #[command(flatten)]
    pub place: QueueOrState,
    #[command(flatten)]
    pub dlq: DlqFlag,
    /// Only this batch
    #[arg(long, value_name = "NAME", value_parser = name)]
    batch: Option<String>,
    /// Only jobs whose reason or last reply holds this text, in any letter case
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// Only the job with this id; repeatable
    #[arg(long)]
    id: Vec<String>,
    /// Only this tenant
    #[arg(long, value_name = "NAME")]
    tenant: Option<Tenant>,
}

impl Filter {
    /// Whether it names no job, and so takes every one.
    pub fn is_empty(&self) -> bool {
        let has_reason = self
            .reason
            .as_ref()
            .is_some_and(|reason| !reason.trim().is_empty());
        !has_reason && self.batch.is_none() && self.tenant.is_none() && self.id.is_empty()
    }

    pub fn ids(&self) -> BTreeSet<&str> {
        self.id.iter().map(String::as_str).collect()
    }

    /// As `admits`, and strikes the job's id from `unmet`.
    pub fn takes(&self, letter: &Message, unmet: &mut BTreeSet<&str>) -> bool {
        let is_admitted = self.admits(letter);
        if is_admitted {
            unmet.remove(id(letter).as_str());
        }
        is_admitted
    }

    pub fn admits(&self, letter: &Message) -> bool {
        let Death { reason, reply, .. } = death(letter);
        let is_said = |text: &String| {
            [Some(&reason), reply.as_ref()]
                .into_iter()
                .flatten()
                .any(|it| it.to_lowercase().contains(&text.to_lowercase()))
        };
        (self.batch.is_none() || self.batch == letter.stamp.batch)
            && (self.tenant.is_none() || self.tenant == tenant(letter))
            && (self.id.is_empty() || self.id.contains(&id(letter)))
            && self.reason.as_ref().is_none_or(is_said)
    }
}

pub fn check_all_met(unmet: &BTreeSet<&str>, hint: &str) -> Result<()> {
    let ids: Vec<_> = unmet.iter().map(|id| excerpt(id, 80)).collect();
    ensure!(
        ids.is_empty(),
        "no dead job matches --id {}\nhint: {hint}",
        ids.join(", ")
    );
    Ok(())
}

pub fn id(letter: &Message) -> String {
    let Stamp { id, dead, key, .. } = &letter.stamp;
    let recorded = id.clone().or_else(|| dead.as_ref()?.id.clone());
    recorded
        .or_else(|| Opaque::read(&letter.body).id)
        .unwrap_or_else(|| key.clone())
}

/// A letter that SQS itself moved has its tenant only where its producer put it.
pub fn tenant(letter: &Message) -> Option<Tenant> {
    letter
        .tenant
        .clone()
        .or_else(|| Job::parse(&letter.body).ok()?.tenant().ok()?)
}

pub fn death(letter: &Message) -> Death {
    let reason =
        "no reason is recorded: SQS moved it after too many receives, or it had no room for one"
            .into();
    letter.stamp.dead.as_deref().cloned().unwrap_or(Death {
        reason,
        ..Death::default()
    })
}
