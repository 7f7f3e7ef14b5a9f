//! Keeps this task's part of the fleet's cap on open requests.

use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::budget::Budget;
use super::reservation::Shared;
use crate::engine::store::{Document, keys};
use crate::model::time::{Time, secs};
use crate::policy::limits::in_flight::{Grant, Grants};

const PER_CALL: Duration = secs(1);

impl Budget<Shared> {
    pub(super) async fn keep_in_flight(&self, closing: &CancellationToken) {
        let Some(cap) = self.settings.max_in_flight else {
            return;
        };
        let mut document =
            Document::<Grants>::new(self.store.clone(), keys::in_flight(&self.names.budget));
        let mut on_record = false;
        loop {
            let began = self.now();
            let last = closing.is_cancelled();
            let busy = {
                let state = self.state.lock();
                !last && state.open + state.demand().jobs > 0
            };
            if busy || on_record {
                let renewed = document.edit(|all| self.renew_grant(all, cap, last)).await;
                on_record = busy;
                match renewed {
                    Ok(grant) => self.state.lock().grant = Some(grant),
                    Err(error) => self.trouble(&error),
                }
                self.changed.notify_waiters();
                let rested = self
                    .meter
                    .clock
                    .sleep_until(began + PER_CALL * document.take_calls());
                closing.run_until_cancelled(rested).await;
            } else {
                closing.run_until_cancelled(self.idle(Time::NEVER)).await;
            }
            if last {
                return;
            }
        }
    }

    fn renew_grant(&self, all: &mut Grants, cap: usize, last: bool) -> Grant {
        let mut state = self.state.lock();
        let now = self.now();
        let waiting = if now < state.blocked_until() {
            0
        } else {
            state.demand().jobs
        };
        let open = state.open;
        let want = (state.open + waiting).min(state.demand().slots.total);
        let (open, want) = if last { (0, 0) } else { (open, want) };
        let renewed = all.renew(cap, &self.task, open, want, now);
        // A smaller part applies before it is written, and a larger one only after.
        if let Some(grant) = &mut state.grant {
            grant.shrink_to(renewed);
        }
        renewed
    }
}
