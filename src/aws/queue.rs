//! The queue in SQS.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;

use super::sqs::{BATCH, Entry, Outgoing, SqsApi};
use crate::engine::queue::{Ack, Counts, Fate, Progress, Queue, Traits};
use crate::model::history::History;
use crate::model::message::{Message, Stamp};
use crate::model::record::Ending;
use crate::model::time::ms;
use crate::policy::failures::backoff::Backoff;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub lease: Duration,
    pub receive_wait: Duration,
}

pub struct SqsQueue {
    /// What its dead letters name as their queue.
    pub name: String,
    pub queue: Arc<dyn SqsApi>,
    pub dead_letters: Arc<dyn SqsApi>,
    pub settings: Settings,
}

/// What one ack needs next.
enum Need {
    Bury(Outgoing),
    Copy(Outgoing),
    Replace(Vec<Outgoing>),
    Hide(Duration),
    Delete,
}

impl SqsQueue {
    fn need(&self, ack: &Ack) -> Need {
        let Ack {
            message,
            stamp,
            fate,
            progress,
            ..
        } = ack;
        match fate {
            _ if *progress == Progress::Copied => Need::Delete,
            Fate::Ended {
                ending: Ending::Done,
                ..
            } => Need::Delete,
            Fate::Ended { .. } if ack.is_cancelled => Need::Delete,
            Fate::Replaced(parts) => {
                // With no key, each is known by its record.
                let stamp = Stamp {
                    key: String::new(),
                    ..stamp.clone()
                };
                let part = |body: &String| {
                    let copies = [Some(&stamp), None].map(|stamp| Outgoing {
                        body: body.clone(),
                        ..Outgoing::copy(message, stamp, Duration::ZERO)
                    });
                    let [stamped, bare] = copies;
                    if self.queue.fits(&stamped) {
                        stamped
                    } else {
                        bare
                    }
                };
                Need::Replace(parts.iter().map(part).collect())
            }
            // A copy would lose what we cannot read of it.
            Fate::Returned { after } if message.is_too_new => Need::Hide(*after),
            Fate::Ended {
                ending: Ending::Dead,
                ..
            } => {
                let mut stamp = stamp.clone();
                stamp
                    .dead
                    .iter_mut()
                    .for_each(|death| death.queue = Some(self.name.clone()));
                let stamps = stamp.ever_shorter().map(Some).chain([None]);
                let mut letters =
                    stamps.map(|stamp| Outgoing::copy(message, stamp.as_ref(), Duration::ZERO));
                // If not even the bare message fits, the queue's own redrive policy moves it in the end.
                letters
                    .find(|letter| self.dead_letters.fits(letter))
                    .map_or(Need::Hide(Backoff::LONGEST_FOR_JOBS), Need::Bury)
            }
            Fate::Paged { .. } => unreachable!("SQS keeps no results"),
            Fate::Returned { after } => {
                // Every receive counts toward the redrive policy, and a copy starts again from none.
                let worn = self
                    .queue
                    .max_receives()
                    .is_some_and(|most| message.receive_count * 2 >= most);
                let copies = stamp
                    .ever_shorter()
                    .take_while(|_| worn || !ack.is_hand_back())
                    .map(|stamp| Outgoing::copy(message, Some(&stamp), *after));
                // With no room for a stamp, a read that was never sent has nothing to lose by a bare copy.
                let is_unsent = stamp.history == History::default() && stamp.next.is_none();
                let bare = (worn && is_unsent && ack.write.is_none())
                    .then(|| Outgoing::copy(message, None, *after));
                copies
                    .chain(bare)
                    .find(|copy| self.queue.fits(copy))
                    .map_or(Need::Hide(*after), Need::Copy)
            }
        }
    }
}

/// Moves each of `indices` on to `progress` unless its entry must be tried again.
fn record(
    batch: &mut [Ack],
    indices: &[usize],
    entries: Result<Vec<Entry>>,
    progress: Progress,
) -> Result<()> {
    let mut outcome = Ok(());
    for (index, entry) in indices.iter().zip(entries?) {
        match entry {
            Entry::Done => batch[*index].progress = progress,
            // The receipt is spent, so the message is no longer ours to acknowledge.
            Entry::Refused(cause) if progress == Progress::Acknowledged => {
                tracing::warn!("a job's lease was lost, so it may run again: {cause}");
                batch[*index].progress = progress;
            }
            failed => outcome = failed.into_result(),
        }
    }
    outcome
}

#[async_trait]
impl Queue for SqsQueue {
    fn traits(&self) -> Traits {
        let Settings {
            lease,
            receive_wait,
        } = self.settings;
        Traits {
            batch: BATCH,
            linger: ms(300),
            calls: 16,
            lease: Some(lease),
            receive_wait,
            keeps_results: false,
            has_urgent: false,
        }
    }

    async fn receive(&self, most: usize) -> Result<Vec<Message>> {
        self.queue
            .receive(most, self.settings.receive_wait, self.settings.lease)
            .await
    }

    async fn renew(&self, receipts: &[String]) -> Result<Vec<bool>> {
        let changes: Vec<_> = receipts
            .iter()
            .map(|receipt| (receipt.as_str(), self.settings.lease))
            .collect();
        Ok(self
            .queue
            .hide(&changes)
            .await?
            .iter()
            .map(|entry| *entry == Entry::Done)
            .collect())
    }

    async fn acknowledge(&self, batch: &mut [Ack]) -> Result<()> {
        let mut buried = Vec::new();
        let mut copied = Vec::new();
        let mut replaced = Vec::new();
        let mut hidden = Vec::new();
        let mut deleted = Vec::new();
        for (index, ack) in batch.iter().enumerate() {
            match self.need(ack) {
                Need::Bury(letter) => buried.push((index, letter)),
                Need::Copy(copy) => copied.push((index, copy)),
                Need::Replace(parts) => replaced.push((index, parts)),
                Need::Hide(delay) => hidden.push((index, delay)),
                Need::Delete => deleted.push(index),
            }
        }

        // The copy goes first, so that a crash in between repeats the job instead of losing it.
        let mut outcome = Ok(());
        for (queue, sends) in [(&self.dead_letters, buried), (&self.queue, copied)] {
            let (indices, messages): (Vec<_>, Vec<_>) = sends.into_iter().unzip();
            outcome = outcome.and(record(
                batch,
                &indices,
                Ok(queue.send(&messages).await),
                Progress::Copied,
            ));
            deleted.extend(
                indices
                    .iter()
                    .filter(|index| batch[**index].progress == Progress::Copied),
            );
        }
        for (index, parts) in replaced {
            let sent = self
                .queue
                .send(&parts)
                .await
                .into_iter()
                .try_for_each(Entry::into_result);
            if sent.is_ok() {
                batch[index].progress = Progress::Copied;
                deleted.push(index);
            }
            outcome = outcome.and(sent);
        }
        let receipts: Vec<_> = deleted
            .iter()
            .map(|index| batch[*index].receipt.as_str())
            .collect();
        let entries = self.queue.delete(&receipts).await;
        outcome = outcome.and(record(batch, &deleted, entries, Progress::Acknowledged));

        let changes: Vec<_> = hidden
            .iter()
            .map(|(index, delay)| (batch[*index].receipt.as_str(), *delay))
            .collect();
        let entries = self.queue.hide(&changes).await;
        let hidden: Vec<_> = hidden.into_iter().map(|(index, _)| index).collect();
        // Never tried twice: if the first try worked, a second could end another worker's lease. Ours just lapses.
        for index in &hidden {
            batch[*index].progress = Progress::Acknowledged;
        }
        outcome.and(record(batch, &hidden, entries, Progress::Acknowledged))
    }

    fn can_store(&self, message: &Message, stamp: &Stamp) -> bool {
        stamp.ever_shorter().any(|stamp| {
            self.queue
                .fits(&Outgoing::copy(message, Some(&stamp), Duration::ZERO))
        })
    }

    async fn counts(&self) -> Result<Counts> {
        self.queue.counts().await.map(Counts::from)
    }
}
