//! Stage 3: each request that is dispatched takes a slot, and the handler makes one attempt at it.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;

use super::calls::Calls;
use super::request::Request;
use super::settings::{Parts, Settings};
use crate::engine::connection::Connection;
use crate::engine::event::Event;
use crate::engine::gate::Permit;
use crate::engine::handler::{Handler, Held, Reply, Verdict};
use crate::engine::meter::Meter;
use crate::model::fault::{Fault, Reach};
use crate::model::text::span;
use crate::model::time::Time;
use crate::policy::failures::ticket::Role;
use crate::policy::limits::demand::Slots;

/// A request that has been sent.
pub struct Running {
    pub request: Request,
    pub permit: Permit,
}

pub struct Answered {
    pub running: Running,
    pub reply: Reply,
}

impl Answered {
    /// A write that must not go twice, and has no answer, is in doubt.
    pub fn doubt_if_final(&mut self) {
        if let Verdict::Failed(failure) = &mut self.reply.verdict
            && self.running.request.first().is_final()
        {
            *failure = failure.clone().of_final_write();
        }
    }

    /// What the reply means for each job.
    pub fn verdicts(&self) -> impl Iterator<Item = (&Held, &Verdict)> {
        let verdict = |index: usize| match &self.reply.verdict {
            Verdict::Each(answers) => &answers[index].verdict,
            verdict => verdict,
        };
        self.running
            .request
            .jobs()
            .iter()
            .enumerate()
            .map(move |(index, job)| (&**job, verdict(index)))
    }
}

pub struct Sender {
    handler: Arc<dyn Handler>,
    meter: Meter,
    concurrency: usize,
    timeout: Duration,
    /// Numbered as they were sent.
    running: BTreeMap<u64, Running>,
    jobs: usize,
    sent: u64,
    calls: Calls<(u64, Reply)>,
}

impl Sender {
    pub fn new(settings: &Settings, parts: &Parts) -> Sender {
        Sender {
            handler: parts.handler.clone(),
            meter: parts.meter.clone(),
            concurrency: settings.concurrency,
            timeout: settings.timeout,
            running: BTreeMap::new(),
            jobs: 0,
            sent: 0,
            calls: Calls::new(),
        }
    }

    pub fn jobs(&self) -> usize {
        self.jobs
    }

    pub fn slots(&self) -> Slots {
        Slots {
            total: self.concurrency,
            busy: self.running.len(),
            mean_duration: self.meter.figures().mean_duration,
        }
    }

    pub fn oldest_id(&self) -> Option<&str> {
        self.running
            .values()
            .next()
            .map(|running| running.request.first().id.as_str())
    }

    pub fn oldest_sent_at(&self) -> Option<Time> {
        self.running
            .values()
            .next()
            .map(|running| running.permit.ticket.sent_at)
    }

    pub fn send(&mut self, running: Running, connection: Connection) {
        if running.permit.ticket.role == Role::Request {
            self.meter.emit(Event::Sent);
        }
        let handler = self.handler.clone();
        let attempt = running.request.attempt();
        self.jobs += running.request.size();
        let timeout = self.timeout;
        self.sent += 1;
        let number = self.sent;
        self.calls.make(async move {
            let attempt =
                AssertUnwindSafe(handler.attempt(&attempt, connection.starting())).catch_unwind();
            let reply = match tokio::time::timeout(timeout, attempt).await {
                Ok(Ok(reply)) => reply,
                Ok(Err(_)) => Verdict::failed(Fault::Retry, "the handler panicked")
                    .reaching(Reach::Lost)
                    .into(),
                Err(_) => {
                    Verdict::failed(Fault::Error, format!("timed out after {}", span(timeout)))
                        .reaching(Reach::Lost)
                        .into()
                }
            };
            (number, reply)
        });
        self.running.insert(number, running);
    }

    /// Dropping the future loses no reply.
    pub async fn answer(&mut self) -> Answered {
        let answer = self.calls.answer().await;
        self.close(answer)
    }

    /// One that has come already.
    pub fn answer_now(&mut self) -> Option<Answered> {
        self.calls.answer_now().map(|answer| self.close(answer))
    }

    fn close(&mut self, (number, reply): (u64, Reply)) -> Answered {
        let running = self
            .running
            .remove(&number)
            .expect("each call has its request");
        self.jobs -= running.request.size();
        Answered { running, reply }
    }

    /// Abandons every open request, and returns them.
    pub async fn cut_off(&mut self) -> Vec<Request> {
        self.calls.abandon().await;
        let running = std::mem::take(&mut self.running);
        self.jobs = 0;
        running
            .into_values()
            .map(|running| running.request)
            .collect()
    }
}
