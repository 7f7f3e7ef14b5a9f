//! Where writes are claimed before they go: the fleet's table, or a state file.

mod shared;

use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;

pub use self::shared::SharedJournal;
use crate::policy::writes::pulse::Pulse;
use crate::policy::writes::{Claim, Refusal, Settled};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Claim,
    /// Lets go of its record, and of its job too if that is `settled`.
    Release {
        settled: Option<Settled>,
        may_have_landed: bool,
    },
}

impl Action {
    /// The one action that does for itself and an `earlier` one that the journal has not had.
    pub fn after(mut self, earlier: Option<Action>) -> Action {
        if let Action::Release {
            may_have_landed, ..
        } = &mut self
        {
            *may_have_landed |= matches!(
                earlier,
                Some(Action::Release {
                    may_have_landed: true,
                    ..
                })
            );
        }
        self
    }
}

/// Only a claim can be refused.
pub type Answer = Result<Option<Refusal>>;

#[async_trait]
pub trait Journal: Send + Sync {
    /// How many calls may be open at once.
    fn calls(&self) -> usize;

    /// Answers each in turn. After an error an action may or may not have taken effect, and is safe to repeat.
    async fn apply(&self, actions: &[(Arc<Claim>, Action)], pulse: Pulse) -> Vec<Answer>;

    /// Tells other workers that this one is alive.
    async fn beat(&self) -> Result<()> {
        Ok(())
    }
}
