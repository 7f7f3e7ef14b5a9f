//! Stage 6: the queue is told that a job has ended, or is given it back.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tracing::debug;

use super::backlog::Backlog;
use super::calls::Calls;
use super::leases::Leases;
use super::receive::Receiver;
use super::settings::Parts;
use crate::engine::event::Event;
use crate::engine::meter::Meter;
use crate::engine::queue::{Ack, Fate, Progress, Queue, Traits};
use crate::model::record::Ending;
use crate::model::time::Time;
use crate::policy::writes::Settled;

pub struct Told {
    batch: Vec<Ack>,
    told: Result<()>,
}

pub struct Acknowledger {
    queue: Arc<dyn Queue>,
    traits: Traits,
    meter: Meter,
    pub backlog: Backlog,
    pub calls: Calls<Told>,
    /// The open calls that hand jobs back.
    handing_back: usize,
    /// What became of writes, by their numbers, for their claims.
    pub settled: Vec<(u64, Settled)>,
}

impl Acknowledger {
    pub fn new(parts: &Parts) -> Acknowledger {
        Acknowledger {
            queue: parts.queue.clone(),
            traits: parts.queue.traits(),
            meter: parts.meter.clone(),
            backlog: Backlog::default(),
            calls: Calls::new(),
            handing_back: 0,
            settled: Vec::new(),
        }
    }

    pub fn has_leases(&self) -> bool {
        self.traits.lease.is_some()
    }

    pub fn push(&mut self, ack: Ack, now: Time) {
        // Its result is stored, so a second delivery has nothing left to do.
        if matches!(
            ack.fate,
            Fate::Ended {
                ending: Ending::Done,
                ..
            }
        ) {
            self.settled.extend(ack.write.zip(Some(Settled::Done)));
        }
        self.backlog.push(ack, now);
    }

    /// Makes every call that is due. Returns when to be called again.
    pub fn call(&mut self, leases: &mut Leases, hurry: bool, now: Time) -> Time {
        let linger = if hurry {
            Duration::ZERO
        } else {
            self.traits.linger
        };
        while self.calls.open() < self.traits.calls {
            let due = self.backlog.due(self.traits.batch, linger);
            if now < due {
                return due;
            }
            // A renewal that landed after a return would hide the message again.
            let is_renewing =
                |ack: &Ack| ack.is_return() && ack.has_lease && leases.is_renewing(&ack.message.id);
            // A hand-back that fails strands its job until the lease ends, so few are risked at once.
            let may_hand_back = hurry || self.handing_back == 0;
            let is_free = |ack: &Ack| !is_renewing(ack) && (may_hand_back || !ack.is_hand_back());
            let mut batch = self.backlog.take(self.traits.batch, is_free);
            if batch.is_empty() {
                break;
            }
            batch
                .iter_mut()
                .for_each(|ack| take_over_lease(ack, leases));
            self.handing_back += usize::from(batch.iter().any(Ack::is_hand_back));
            let queue = self.queue.clone();
            self.calls.make(async move {
                let told = queue.acknowledge(&mut batch).await;
                Told { batch, told }
            });
        }
        Time::NEVER
    }

    pub fn take(
        &mut self,
        Told { batch, told }: Told,
        receiver: &mut Receiver,
        leases: &mut Leases,
        now: Time,
    ) -> Result<()> {
        self.handing_back -= usize::from(batch.iter().any(Ack::is_hand_back));
        let retry_state = &mut self.backlog.retry_state;
        let outcome = retry_state.note(told, now);
        let tries_again = outcome.is_ok() && !retry_state.is_lasting(now);
        let mut again = Vec::new();
        for ack in batch {
            match (ack.progress, &ack.fate) {
                (Progress::Acknowledged, Fate::Ended { ending, .. }) => {
                    let batch = ack.stamp.batch.as_deref();
                    self.meter.emit(Event::Acknowledged {
                        ending: *ending,
                        batch,
                    });
                }
                (Progress::Acknowledged, Fate::Returned { after }) => {
                    receiver.expect_back(now + *after)
                }
                (Progress::Acknowledged, Fate::Replaced(parts)) if !parts.is_empty() => {
                    receiver.expect_back(now)
                }
                (Progress::Acknowledged, Fate::Paged { .. } | Fate::Replaced(_)) => {}
                _ if tries_again => {
                    again.push(ack);
                    continue;
                }
                _ => {
                    debug!(
                        message = ack.message.id,
                        "left for the queue to deliver again"
                    );
                    self.backlog.lose_pages_after(&ack);
                }
            }
            self.backlog.forget(&ack);
            self.settle(&ack);
            // A returned message's lease has ended already, and any lease under its id is a new one.
            if matches!(ack.fate, Fate::Ended { .. } | Fate::Replaced(_)) {
                leases.end(&ack.message.id);
            }
        }
        self.backlog.put_back(again);
        outcome
    }

    /// A write has ended only once the queue has its dead letter, or its copy with the next step.
    fn settle(&mut self, ack: &Ack) {
        let Some(number) = ack.write else { return };
        let has_ended = match ack.fate {
            Fate::Ended { .. } => true,
            Fate::Returned { .. } => ack.stamp.next.is_some(),
            Fate::Paged { .. } | Fate::Replaced(_) => return,
        };
        let is_stored =
            ack.progress != Progress::Pending && self.queue.can_store(&ack.message, &ack.stamp);
        self.settled.push((
            number,
            if has_ended && is_stored {
                Settled::Ended
            } else {
                Settled::Lost
            },
        ));
    }
}

fn take_over_lease(ack: &mut Ack, leases: &mut Leases) {
    // A return that is being tried again gave up its lease the first time. Any lease now is a newer one.
    if !ack.has_lease {
        return;
    }
    if let Some(newest) = leases.receipt(&ack.message.id) {
        newest.clone_into(&mut ack.receipt);
    }
    // It may come straight back to us, and must not then be taken for a repeat.
    if ack.is_return() {
        leases.end(&ack.message.id);
        ack.has_lease = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::message::Message;
    use crate::sim::fleet::Fleet;

    #[tokio::test]
    async fn a_return_that_is_tried_again_leaves_a_newer_lease_alone() {
        let fleet = Fleet::new("1/s", 1);
        let mut leases = Leases::new(Arc::new(fleet.queue.queue(0, fleet.queue_settings)));
        let delivery = |receipt: &str| Message {
            id: "m".into(),
            receipt: receipt.into(),
            ..Message::default()
        };
        let mut ack = Ack::new(
            delivery("old").into(),
            Default::default(),
            Fate::Returned {
                after: Duration::ZERO,
            },
        );
        for receipt in ["old", "new"] {
            leases.begin(&delivery(receipt), fleet.now());
            take_over_lease(&mut ack, &mut leases);
        }
        assert_eq!(
            (ack.receipt.as_str(), leases.receipt("m")),
            ("old", Some("new"))
        );
    }
}
