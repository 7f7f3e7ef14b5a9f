//! SQS's calls, faults included. Our own SQS queue runs on top of them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};

use super::Spells;
use crate::aws::queue::{Settings, SqsQueue};
use crate::aws::sqs::{Entry, Outgoing, SqsApi};
use crate::model::error::Transient;
use crate::model::message::{Message, Stamp};
use crate::model::time::{ms, secs};

const TIMEOUT: Duration = secs(4);

struct Stored {
    message: Outgoing,
    visible_at: Instant,
    receives: u32,
    /// The task that received it last.
    holder: Option<usize>,
}

#[derive(Default)]
pub struct Contents {
    messages: BTreeMap<u64, Stored>,
    by_visibility: BTreeSet<(Instant, u64)>,
    sent: u64,
    pub calls: u64,
    /// Added to each call.
    pub lag: Duration,
    /// The chance that a message is delivered and stays visible, and that a call's reply is lost.
    pub duplicates: f64,
    pub lost_replies: f64,
    pub(super) silences: Spells,
    /// The times that a receive had to wait.
    pub(super) droughts: Spells,
    /// Whether the messages have ten attributes of their own, and so no room for a stamp.
    pub are_full: bool,
    /// A planted fault.
    pub ignores_renewals: bool,
    /// The bodies of the jobs that a fault has touched, and that may therefore be served again.
    pub touched: BTreeSet<String>,
}

impl Contents {
    pub fn purge(&mut self) {
        self.messages.clear();
        self.by_visibility.clear();
    }

    /// For a task that has crashed or frozen.
    pub fn touch_all_held_by(&mut self, task: usize) {
        let held = self
            .messages
            .values()
            .filter(|stored| stored.holder == Some(task));
        self.touched
            .extend(held.map(|stored| stored.message.body.clone()));
    }

    fn add(&mut self, message: Outgoing) {
        self.sent += 1;
        let visible_at = Instant::now() + message.delay;
        self.by_visibility.insert((visible_at, self.sent));
        self.messages.insert(
            self.sent,
            Stored {
                message,
                visible_at,
                receives: 0,
                holder: None,
            },
        );
    }

    fn hide(&mut self, id: u64, time: Duration) {
        let stored = self.messages.get_mut(&id).unwrap();
        self.by_visibility.remove(&(stored.visible_at, id));
        stored.visible_at = Instant::now() + time;
        self.by_visibility.insert((stored.visible_at, id));
    }

    fn delete(&mut self, id: u64) {
        let stored = self.messages.remove(&id).unwrap();
        self.by_visibility.remove(&(stored.visible_at, id));
    }

    /// Acts on the message, if `receipt` is its newest.
    fn with(&mut self, receipt: &str, act: impl FnOnce(&mut Contents, u64)) -> Entry {
        let mut parts = receipt.split('/');
        let id = parts.next().unwrap().parse().unwrap();
        let receives = self
            .messages
            .get(&id)
            .map(|stored| stored.receives.to_string());
        if receives.as_deref() != parts.next() {
            return Entry::Refused("the receipt is spent".into());
        }
        act(self, id);
        Entry::Done
    }

    fn take(&mut self, most: usize, lease: Duration, task: usize) -> Vec<Message> {
        let now = Instant::now();
        let visible = self.by_visibility.iter().take_while(|(at, _)| *at <= now);
        let visible: Vec<_> = visible.take(most).map(|(_, id)| *id).collect();
        let deliver = |id: u64| {
            let Stored {
                message,
                visible_at,
                holder,
                ..
            } = &self.messages[&id];
            let body = message.body.clone();
            // Its renewal may have waited behind calls that the silence held up.
            if holder.is_some()
                && self
                    .silences
                    .was_on_within(*visible_at - TIMEOUT..*visible_at)
            {
                self.touched.insert(body.clone());
            }
            if fastrand::f64() < self.duplicates {
                self.touched.insert(body.clone());
            } else {
                self.hide(id, lease);
            }
            let stored = self.messages.get_mut(&id).unwrap();
            stored.receives += 1;
            stored.holder = Some(task);
            Message {
                receipt: format!("{id}/{}/{body}", stored.receives),
                receive_count: stored.receives,
                ..Message::new(id.to_string(), body, stored.message.stamp())
            }
        };
        visible.into_iter().map(deliver).collect()
    }
}

/// One task's connection.
#[derive(Clone, Default)]
pub struct FakeSqs {
    pub contents: Arc<Mutex<Contents>>,
    arrived: Arc<Notify>,
    task: usize,
}

impl FakeSqs {
    /// Its messages' ids are not the first queue's.
    pub fn second() -> FakeSqs {
        let second = FakeSqs::default();
        second.contents.lock().sent = 1 << 32;
        second
    }

    pub fn queue(&self, task: usize, settings: Settings) -> SqsQueue {
        SqsQueue {
            name: "jobs".into(),
            queue: Arc::new(FakeSqs {
                task,
                ..self.clone()
            }),
            dead_letters: Arc::new(FakeSqs::default()),
            settings,
        }
    }

    pub fn add(&self, body: String, stamp: Stamp) {
        self.contents
            .lock()
            .add(Outgoing::new(body, stamp.to_json()));
        self.arrived.notify_waiters();
    }

    pub fn is_empty(&self) -> bool {
        self.contents.lock().messages.is_empty()
    }

    /// A call that fails touches the jobs with these `bodies`.
    async fn call<T>(&self, bodies: Vec<&str>, serve: impl Future<Output = T>) -> Result<T> {
        self.contents.lock().calls += 1;
        let one_way = ms(8) + self.contents.lock().lag / 2;
        sleep(one_way).await;
        if self.contents.lock().silences.left().is_none() {
            let reply = serve.await;
            sleep(one_way).await;
            if fastrand::f64() >= self.contents.lock().lost_replies {
                return Ok(reply);
            }
        }
        self.contents
            .lock()
            .touched
            .extend(bodies.into_iter().map(String::from));
        sleep(TIMEOUT).await;
        bail!(Transient("the queue timed out".into()))
    }

    /// A call about several messages, which is not made for none.
    async fn change(
        &self,
        bodies: Vec<&str>,
        serve: impl FnOnce(&mut Contents) -> Vec<Entry>,
    ) -> Result<Vec<Entry>> {
        if bodies.is_empty() {
            return Ok(Vec::new());
        }
        let served = async {
            let entries = serve(&mut self.contents.lock());
            self.arrived.notify_waiters();
            entries
        };
        self.call(bodies, served).await
    }
}

fn body_of(receipt: &str) -> &str {
    receipt.splitn(3, '/').last().unwrap()
}

#[async_trait]
impl SqsApi for FakeSqs {
    async fn receive(&self, most: usize, wait: Duration, lease: Duration) -> Result<Vec<Message>> {
        let end = Instant::now() + wait;
        let receive = async {
            loop {
                let messages = self.contents.lock().take(most, lease, self.task);
                if !messages.is_empty() || Instant::now() >= end {
                    return messages;
                }
                let next = self
                    .contents
                    .lock()
                    .by_visibility
                    .first()
                    .map_or(end, |(at, _)| *at);
                let began = Instant::now();
                _ = timeout_at(next.min(end), self.arrived.notified()).await;
                self.contents.lock().droughts.0.push(began..Instant::now());
            }
        };
        self.call(Vec::new(), receive).await
    }

    async fn send(&self, messages: &[Outgoing]) -> Vec<Entry> {
        let bodies = messages
            .iter()
            .map(|message| message.body.as_str())
            .collect();
        let sent = self.change(bodies, |contents| {
            messages
                .iter()
                .for_each(|message| contents.add(message.clone()));
            vec![Entry::Done; messages.len()]
        });
        sent.await
            .unwrap_or_else(|error| vec![Entry::Failed(error.to_string()); messages.len()])
    }

    async fn delete(&self, receipts: &[&str]) -> Result<Vec<Entry>> {
        let bodies = receipts.iter().map(|receipt| body_of(receipt)).collect();
        let delete = |contents: &mut Contents| {
            receipts
                .iter()
                .map(|receipt| contents.with(receipt, Contents::delete))
                .collect()
        };
        self.change(bodies, delete).await
    }

    async fn hide(&self, changes: &[(&str, Duration)]) -> Result<Vec<Entry>> {
        let bodies = changes
            .iter()
            .map(|(receipt, _)| body_of(receipt))
            .collect();
        let hide = |contents: &mut Contents| {
            let hide = |(receipt, time): &(&str, Duration)| {
                contents.with(receipt, |contents, id| {
                    if !contents.ignores_renewals {
                        contents.hide(id, *time);
                    }
                })
            };
            changes.iter().map(hide).collect()
        };
        self.change(bodies, hide).await
    }

    async fn counts(&self) -> Result<[u64; 3]> {
        let count = async {
            let mut counts = [0; 3];
            for stored in self.contents.lock().messages.values() {
                match (stored.visible_at <= Instant::now(), stored.receives) {
                    (true, _) => counts[0] += 1,
                    (false, 1..) => counts[1] += 1,
                    (false, 0) => counts[2] += 1,
                }
            }
            counts
        };
        self.call(Vec::new(), count).await
    }

    fn fits(&self, message: &Outgoing) -> bool {
        !self.contents.lock().are_full || message.stamp().is_none()
    }

    fn max_receives(&self) -> Option<u32> {
        Some(20)
    }
}
