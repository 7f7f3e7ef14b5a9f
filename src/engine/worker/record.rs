//! Stage 5: an ended job's result is made, and is durable before the queue hears of it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::acknowledge::Acknowledger;
use super::backlog::{Backlog, MOST_JOBS};
use super::calls::Calls;
use super::leases::Leases;
use super::onward::{Departure, Ended};
use super::settings::Parts;
use crate::engine::event::{Event, of_job};
use crate::engine::handler::{Held, Output};
use crate::engine::meter::Meter;
use crate::engine::queue::{Ack, Fate};
use crate::engine::sink::Sink;
use crate::model::error::is_transient;
use crate::model::json;
use crate::model::message::{Death, Stamp};
use crate::model::record::{self, Encoding, Ending, Record};
use crate::model::text::excerpt;
use crate::model::time::Time;

/// How much of the last reply a dead letter carries.
const REPLY_IN_LETTER: usize = 500;

const IN_DOUBT: &str =
    "an earlier run was cut off while it held this job, so the API may have had it twice";

pub struct Stored {
    batch: Vec<Ack>,
    written: Result<()>,
}

pub struct Recorder {
    sink: Option<Arc<dyn Sink>>,
    queue_keeps_results: bool,
    meter: Meter,
    /// Each of the few warnings that a result can have is logged once.
    warned_of: BTreeSet<&'static str>,
    pub backlog: Backlog,
    pub calls: Calls<Stored>,
}

impl Recorder {
    pub fn new(parts: &Parts) -> Recorder {
        Recorder {
            sink: parts.sink.clone(),
            queue_keeps_results: parts.queue.traits().keeps_results,
            meter: parts.meter.clone(),
            warned_of: BTreeSet::new(),
            backlog: Backlog::default(),
            calls: Calls::new(),
        }
    }

    pub fn push(&mut self, departure: Departure, next: &mut Acknowledger, now: Time) {
        let ack = match departure {
            Departure::Ended(ended) => {
                self.meter.emit(Event::Ended {
                    job: ended.job.about(),
                    error: ended.error.as_deref(),
                });
                self.end(ended, now)
            }
            Departure::Cancelled(job) => {
                let ack = self.end(Ended::unsent(job, "cancelled".into()), now);
                Ack {
                    is_cancelled: true,
                    ..ack
                }
            }
            Departure::Paged { page, next } => {
                let number = page.output.page.unwrap_or(1);
                self.ack(page, *next, Some(number), now)
            }
            Departure::Returned { job, due } => {
                ack_of(&job, job.stamp.clone(), Fate::Returned { after: due - now })
            }
            Departure::Replaced(job) => ack_of(
                &job,
                job.stamp.clone(),
                Fate::Replaced(job.parts.clone().unwrap_or_default()),
            ),
        };
        if self.queue_keeps_results {
            // The sink has only a copy, and a slow reader must not keep a result from being safe.
            if self.sink.is_some() && !ack.is_return() {
                self.backlog.push(ack.clone(), now);
            }
            next.push(ack, now);
        } else if self.sink.is_some() && (!ack.is_return() || ack.follows_pages()) {
            // A job that goes back with a new position waits behind its own pages.
            self.backlog.push(ack, now);
        } else {
            pass_on(ack, next, now);
        }
    }

    /// Results that the queue has, and the sink has not.
    pub fn copies_left(&self) -> usize {
        if self.queue_keeps_results {
            self.backlog.jobs
        } else {
            0
        }
    }

    fn end(&mut self, ended: Ended, now: Time) -> Ack {
        let Ended { job, error, output } = &ended;
        let death = |reason: String| Death {
            reason,
            status: output.status,
            id: (job.stamp.id.is_none() && job.id != job.stamp.key).then(|| job.id.clone()),
            urgent: job.message.is_urgent,
            queue: None,
            reply: output
                .body
                .as_deref()
                .map(|body| excerpt(body, REPLY_IN_LETTER)),
        };
        let stamp = Stamp {
            tenant: job.tenant.clone(),
            dead: error.clone().map(death).map(Box::new),
            ..job.stamp.clone()
        };
        self.ack(ended, stamp, None, now)
    }

    /// `earlier_page` is set if the job goes on. The result is left empty unless it is kept somewhere.
    fn ack(&mut self, mut ended: Ended, stamp: Stamp, earlier_page: Option<u32>, now: Time) -> Ack {
        if let Some(warning) = ended.output.warning.filter(|it| self.warned_of.insert(it)) {
            of_job!(warn, ended.job.about(), "{warning}");
        }
        if ended.output.page.is_some() {
            self.meter.emit(Event::Paged {
                batch: stamp.batch.as_deref(),
            });
        }
        let message = ended.job.message.clone();
        let write = ended.job.write.as_ref().map(|_| ended.job.number);
        let _room = ended.output.room.take();
        let ending = ended.ending();
        let is_kept = self.sink.is_some() || self.queue_keeps_results;
        let result = is_kept.then(|| record_of(ended, earlier_page.is_none(), now).to_line());
        let result = result.unwrap_or_default().into();
        let fate = match earlier_page {
            Some(page) => Fate::Paged { page, result },
            None => Fate::Ended { ending, result },
        };
        Ack {
            _room,
            write,
            ..Ack::new(message, stamp, fate)
        }
    }

    /// Writes what is due, one call at a time. Returns when to be called again.
    pub fn call(&mut self, hurry: bool, now: Time) -> Time {
        let Some(sink) = self.sink.as_ref().filter(|_| self.calls.open() == 0) else {
            return Time::NEVER;
        };
        let linger = if hurry { Duration::ZERO } else { sink.linger() };
        let due = self.backlog.due(MOST_JOBS / 4, linger);
        if now < due {
            return due;
        }
        let sink = sink.clone();
        let batch = self.backlog.take(usize::MAX, |_| true);
        self.calls.make(async move {
            let lines: Vec<_> = batch.iter().filter_map(Ack::result).collect();
            let written = if lines.is_empty() {
                Ok(())
            } else {
                sink.write(&lines).await
            };
            Stored { batch, written }
        });
        Time::NEVER
    }

    pub fn take(
        &mut self,
        Stored { batch, written }: Stored,
        next: &mut Acknowledger,
        leases: &mut Leases,
        now: Time,
    ) -> Result<()> {
        let retry_state = &mut self.backlog.retry_state;
        match &written {
            Ok(()) => retry_state.passed(),
            Err(error) if is_transient(error) && !retry_state.is_lasting(now) => {
                retry_state.failed(error, now);
                self.backlog.put_back(batch);
                return Ok(());
            }
            Err(_) => {}
        }
        for ack in batch {
            self.backlog.forget(&ack);
            if self.queue_keeps_results {
                continue;
            }
            // Without its result a job is not acknowledged.
            if written.is_ok() {
                pass_on(ack, next, now);
            } else {
                leases.end(&ack.message.id);
                self.backlog.lose_pages_after(&ack);
            }
        }
        written
    }
}

fn ack_of(job: &Held, stamp: Stamp, fate: Fate) -> Ack {
    Ack {
        write: job.write.as_ref().map(|_| job.number),
        ..Ack::new(job.message.clone(), stamp, fate)
    }
}

/// A queue that keeps no results has no use for a page.
fn pass_on(ack: Ack, next: &mut Acknowledger, now: Time) {
    if !matches!(ack.fate, Fate::Paged { .. }) {
        next.push(ack, now);
    }
}

fn record_of(ended: Ended, ends_job: bool, now: Time) -> Record {
    let outcome = ended.ending();
    let job = Arc::unwrap_or_clone(ended.job);
    let Output {
        status,
        body,
        truncated,
        redacted,
        warning,
        page,
        saved,
        took,
        is_base64,
        final_url,
        ..
    } = ended.output;
    Record {
        id: job.id,
        url: job.url,
        final_url,
        encoding: is_base64.then_some(Encoding::Base64),
        row: job.stamp.row,
        outcome,
        superseded: job.stamp.superseded && status.is_none() && outcome == Ending::Done,
        identity: job
            .identity
            .filter(|_| job.stamp.row.is_none())
            .map(|identity| *identity),
        page,
        last: ends_job && page.is_some(),
        status,
        attempts: job.stamp.history.attempts,
        duration_ms: took.as_millis() as u64,
        body: body.map(|body| {
            if truncated || is_base64 {
                json::raw_string(&body)
            } else {
                json::raw_or_string(&body)
            }
        }),
        bytes: saved.as_ref().map(|saved| saved.bytes),
        sha256: saved.as_ref().map(|saved| saved.sha256.clone()),
        file: saved.map(|saved| saved.file),
        truncated,
        redacted,
        warning: job
            .stamp
            .in_doubt
            .then_some(IN_DOUBT)
            .into_iter()
            .chain(warning)
            .map(String::from)
            .reduce(|one, other| format!("{one}; {other}")),
        error: ended.error,
        tries: job.stamp.tries,
        kinds: job.stamp.kinds,
        meta: job.meta,
        batch: job.stamp.batch,
        tenant: job.tenant,
        key: job.stamp.key,
        finished_at: now.rfc3339(),
        v: record::VERSION,
    }
}
