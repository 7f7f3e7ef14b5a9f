//! Keeps a block of the quotas in hand, taken from the ledger before any of it is spent.

use tokio_util::sync::CancellationToken;

use super::budget::{Budget, Pace};
use crate::engine::store::{Contended, Document, keys};
use crate::model::time::{Due, Time, ms};
use crate::policy::limits::demand::Demand;
use crate::policy::limits::quota::{Ask, Ledger};

impl<P: Pace> Budget<P> {
    pub(super) async fn keep_quota(&self, closing: &CancellationToken) {
        let mut ledger =
            Document::<Ledger>::new(self.store.clone(), keys::quota(&self.names.budget));
        let per_call = if P::SHARED { ms(500) } else { ms(10) };
        loop {
            let now = self.now();
            let last = closing.is_cancelled();
            let step = {
                let mut state = self.state.lock();
                let blocked_until = state.blocked_until();
                let demand = if last || now < blocked_until {
                    Demand::default()
                } else {
                    state.charges()
                };
                let Some(balance) = &mut state.balance else {
                    return;
                };
                match balance.due(demand, now) {
                    Time::NEVER if last => return,
                    due if due <= now || last => Due::Now(balance.ask(&self.task, demand, now)),
                    due if now < blocked_until => Due::At(due.min(blocked_until)),
                    due => Due::At(due),
                }
            };
            match step {
                Due::Now(ask) => self.renew_block(&mut ledger, ask).await,
                Due::At(due) => _ = closing.run_until_cancelled(self.idle(due)).await,
            }
            if last {
                return;
            }
            if let calls @ 1.. = ledger.take_calls() {
                closing
                    .run_until_cancelled(self.meter.clock.sleep_until(now + per_call * calls))
                    .await;
            }
        }
    }

    async fn renew_block(&self, ledger: &mut Document<Ledger>, ask: Ask) {
        let quotas = &self.settings.quotas;
        let headroom = self.settings.headroom;
        let answer = ledger
            .edit(|ledger| ledger.renew(quotas, headroom, &ask, self.now()))
            .await;
        if let Some(balance) = &mut self.state.lock().balance {
            match &answer {
                Ok(answer) => balance.granted(&ask, *answer, self.now()),
                Err(error) if error.is::<Contended>() => balance.take_back(ask),
                Err(_) => balance.write_off(),
            }
        }
        match answer {
            Ok(_) => self.changed.notify_waiters(),
            Err(error) => self.trouble(&error),
        }
    }
}
