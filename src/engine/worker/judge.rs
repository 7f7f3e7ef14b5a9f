//! Stage 4: a reply ends its job, or sends it round again. A failure waits until it is known whose it is.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Result, anyhow};

use super::held::{Departure, Ended, Held, Makings, Onward};
use super::send::{Answered, Dispatch};
use super::settings::{Parts, Settings};
use crate::engine::event::Event;
use crate::engine::handler::{Answer, Hop, Output, Reply, Verdict};
use crate::engine::limiter::{Permit, Signal};
use crate::engine::meter::Meter;
use crate::model::cause::Cause;
use crate::model::fault::{Failure, Fault};
use crate::model::history::History;
use crate::model::message::Step;
use crate::model::tenant::Owner;
use crate::model::text::with_reply;
use crate::model::time::{Time, ms, secs};
use crate::model::tries::Tries;
use crate::policy::failures::backoff::Backoff;
use crate::policy::failures::breaker::Trouble;
use crate::policy::failures::judge::{self, Judge, Prospect, Ruled, Ruling};
use crate::policy::failures::scopes::{Throttle, Ticket};

/// A failure that was not the job's own says nothing against trying it soon.
const LONGEST_FREE_WAIT: Duration = secs(20);
/// How long a job fails without charge before the user is told what would end that, and how often.
const EXPLAINS_AFTER: Duration = secs(20);
const EXPLAINS_EVERY: Duration = secs(300);
const REVIEWS_APART: Duration = ms(20);

/// A job whose failure awaits a ruling.
pub struct Failed {
    job: Held,
    cause: Cause,
    /// How long the API asked this job to wait.
    advice: Option<Duration>,
    output: Output,
    took: Duration,
}

/// What is known of one request, whatever its verdict.
struct Heard {
    ticket: Ticket,
    output: Output,
    took: Duration,
}

pub struct Judging {
    judge: Judge<Failed>,
    meter: Meter,
    backoff: Backoff,
    max_outage: Duration,
    explained_at: Time,
    reviewed_at: Time,
    onward: VecDeque<Onward>,
}

impl Judging {
    pub fn new(settings: &Settings, parts: &Parts) -> Judging {
        let Settings {
            max_attempts,
            max_outage,
            until_empty,
            watch_for_typo,
            backoff,
            ..
        } = *settings;
        let settings = judge::Settings {
            max_attempts,
            max_outage,
            is_awaited: until_empty,
            watch_for_typo,
        };
        Judging {
            judge: Judge::new(settings, parts.meter.clock.now()),
            meter: parts.meter.clone(),
            backoff,
            max_outage,
            explained_at: Time(0),
            reviewed_at: Time(0),
            onward: VecDeque::new(),
        }
    }

    pub fn judge(&self) -> &Judge<Failed> {
        &self.judge
    }

    pub fn jobs(&self) -> usize {
        self.judge.cases() + self.onward.len()
    }

    pub fn sent(&mut self, job: &mut Held, now: Time) -> Ticket {
        let is_drawn = std::mem::take(&mut job.is_drawn);
        self.judge.sent(job.owner(), job.history(), is_drawn, now)
    }

    /// For a job that had its turn, and could not be sent.
    pub fn barred(&mut self, mut job: Held, failure: Failure, now: Time) {
        let ticket = self.sent(&mut job, now);
        if failure.fault == Fault::Unavailable {
            self.meter.emit(Event::Answered { status: None });
        }
        let heard = Heard {
            ticket,
            output: Output::default(),
            took: Duration::ZERO,
        };
        self.fail(job, failure, None, heard, now);
    }

    pub fn take(&mut self, Answered { dispatch, reply }: Answered, now: Time) -> Result<()> {
        let Dispatch {
            job,
            mut ticket,
            permit,
        } = dispatch;
        let took = now - ticket.sent_at;
        ticket.sent_at = reply.last_call_at.unwrap_or(ticket.sent_at);
        self.count(&reply, &permit, took);
        if !reply.verdict.is_throttle() {
            permit.answered(Signal::Admitted { rest: reply.rest });
            self.take_evidence(&reply.verdict, &ticket, job.history(), now);
        }
        let heard = Heard {
            ticket,
            output: reply.output,
            took,
        };
        self.move_on(job, reply.verdict, heard, &permit, now)
    }

    fn count(&self, reply: &Reply, permit: &Permit, took: Duration) {
        self.meter.emit(Event::Replied { took });
        let status = reply.output.status;
        let is_unanswered = match &reply.verdict {
            Verdict::Failed(failure) => failure.was_sent && failure.fault.may_be_an_outage(),
            _ => false,
        };
        if permit.is_for_request && (status.is_some() || is_unanswered) {
            self.meter.emit(Event::Answered { status });
        }
    }

    /// Failures and throttles reach the judge with their jobs, since it must rule on them.
    fn take_evidence(&mut self, verdict: &Verdict, ticket: &Ticket, history: &History, now: Time) {
        match verdict {
            Verdict::Done | Verdict::Next { .. } | Verdict::DeadEnd { .. } | Verdict::Each(_) => {
                self.judge.passed(ticket, history, now)
            }
            Verdict::Again(_)
            | Verdict::Split
            | Verdict::Broken(_)
            | Verdict::Postponed { throttled: None } => self.judge.said_nothing(ticket, now),
            Verdict::Postponed {
                throttled: Some(cause),
            } => self.judge.held_back(ticket, cause, now),
            Verdict::Throttled { .. } | Verdict::Failed(_) => {}
        }
    }

    fn move_on(
        &mut self,
        mut job: Held,
        verdict: Verdict,
        heard: Heard,
        permit: &Permit,
        now: Time,
    ) -> Result<()> {
        match verdict {
            Verdict::Done => self.end(job, None, heard.output, heard.took),
            Verdict::Failed(failure) => self.fail(job, failure, None, heard, now),
            Verdict::Throttled { advice, cause } => {
                self.throttle(job, advice, &cause, heard, permit, now)
            }
            Verdict::Each(answers) => {
                if let Some((throttled, verdict)) = self.take_each(job, answers, &heard, now) {
                    return self.move_on(throttled, verdict, heard, permit, now);
                }
            }
            Verdict::Split => {
                job.edit().hop = Hop::default();
                let half = job.size() / 2;
                let mut jobs = job.disband();
                let halves = [Held::band(jobs.by_ref().take(half)), Held::band(jobs)];
                self.onward
                    .extend(halves.into_iter().flatten().map(Onward::AtOnce));
            }
            Verdict::Again(hop) => {
                if hop.has_new_keys != job.attempt.hop.has_new_keys && heard.output.status.is_some()
                {
                    let cause = "the credentials were refused, and have been renewed";
                    job.note(heard.output.as_try(cause, now));
                }
                job.edit().hop = hop;
                // A control or a probe stays one until it has its answer.
                job.is_drawn = heard.ticket.is_drawn;
                self.onward.push_back(Onward::AtOnce(job));
            }
            Verdict::Broken(cause) => {
                self.onward.push_back(Onward::AtOnce(job));
                return Err(anyhow!("{cause}"));
            }
            Verdict::Postponed { .. } => {
                let due = now + secs(1);
                self.onward.push_back(Onward::Retry { job, due });
            }
            Verdict::DeadEnd { step, cause } => {
                self.step_on(&mut job, step, heard);
                let ended = Departure::Ended(Ended::unsent(job, cause));
                self.onward.push_back(Onward::Leaves(ended));
            }
            Verdict::Next { step, after } => {
                let is_page = heard.output.page.is_some();
                let is_new = job.attempt.stamp.next.as_ref() != Some(&step);
                let due = now + after;
                self.step_on(&mut job, Some(step), heard);
                self.onward.push_back(match (is_page, is_new) {
                    (true, _) => Onward::NextPage(job),
                    (false, true) => Onward::NewStep { job, due },
                    (false, false) => Onward::Retry { job, due },
                });
            }
        }
        Ok(())
    }

    fn throttle(
        &mut self,
        mut job: Held,
        advice: Option<Duration>,
        cause: &Cause,
        heard: Heard,
        permit: &Permit,
        now: Time,
    ) {
        let history = &mut job.edit().stamp.history;
        let onward = match self
            .judge
            .throttled(&heard.ticket, history, advice, cause, now)
        {
            Throttle::GoesFirst => Onward::AtOnce,
            Throttle::GoesAhead => Onward::Ahead,
            Throttle::GoesSecond => Onward::Second,
            Throttle::Own => {
                self.meter.emit(Event::Throttled {
                    job: job.attempt.about(),
                    cause,
                    pause: None,
                });
                return self.fail(job, Failure::of_own_throttle(cause), advice, heard, now);
            }
        };
        permit.answered(Signal::Throttled {
            advice,
            cause,
            job: job.attempt.about(),
        });
        job.note(heard.output.as_try(&cause.text, now));
        self.onward.push_back(onward(job));
    }

    /// Ends each job or rules on it, by its own answer. Returns those that were throttled, as the request's verdict.
    fn take_each(
        &mut self,
        job: Held,
        answers: Vec<Answer>,
        heard: &Heard,
        now: Time,
    ) -> Option<(Held, Verdict)> {
        assert_eq!(job.size(), answers.len(), "each job has one answer");
        let took = heard.took;
        let mut throttled = Vec::new();
        let mut throttle = None;
        for (
            mut job,
            Answer {
                verdict,
                body,
                truncated,
                redacted,
            },
        ) in job.disband().zip(answers)
        {
            let output = Output {
                body,
                truncated,
                redacted,
                ..heard.output.clone()
            };
            job.edit().hop = Hop::default();
            match verdict {
                Verdict::Done => self.end(job, None, output, took),
                Verdict::Failed(failure) => {
                    job.company.has_room = true;
                    let history = *job.history();
                    let failed = Failed {
                        job,
                        cause: failure.cause.clone(),
                        advice: None,
                        output,
                        took,
                    };
                    self.judge
                        .failed_alone(heard.ticket.clone(), failure, history, failed, now);
                }
                verdict => {
                    throttled.push(job);
                    throttle = Some(verdict);
                }
            }
        }
        Held::band(throttled).zip(throttle)
    }

    fn end(&mut self, mut job: Held, error: Option<String>, output: Output, took: Duration) {
        job.edit().stamp.history.attempts += u32::from(error.is_none());
        let outputs = std::iter::repeat_n((error, output), job.size());
        let ended = job
            .disband()
            .zip(outputs)
            .map(|(job, (error, output))| Ended {
                job,
                error,
                output,
                took,
            });
        self.onward
            .extend(ended.map(Departure::Ended).map(Onward::Leaves));
    }

    fn fail(
        &mut self,
        mut job: Held,
        failure: Failure,
        advice: Option<Duration>,
        heard: Heard,
        now: Time,
    ) {
        let Heard {
            ticket,
            mut output,
            took,
        } = heard;
        let hop = &mut job.edit().hop;
        *hop = Hop {
            was_lost_twice: output.status.is_none()
                && (hop.stale_at.is_some() || hop.was_lost_twice),
            ..Hop::default()
        };
        if job.size() > 1 || !matches!(failure.fault, Fault::Rejected | Fault::Hopeless) {
            output.shrink();
        }
        let body = output.body.as_deref().unwrap_or_default();
        let said = failure.cause.reworded(|text| with_reply(text, body));
        let is_shared_key = (job.owner().is_none() && failure.fault == Fault::Unauthorized)
            || self.judge.scopes().api().trouble() == Some(Trouble::Credentials);
        if failure.fault.is_denial() && is_shared_key {
            self.meter.emit(Event::CredentialsRefused);
        }
        let history = *job.history();
        let failed = Failed {
            job,
            cause: failure.cause.clone(),
            advice,
            output,
            took,
        };
        self.judge
            .failed(ticket, failure, &said, history, failed, now);
    }

    /// Moves the job on to `step`, if there is one, and sends `output` to be stored if it is a page.
    fn step_on(&mut self, job: &mut Held, step: Option<Step>, heard: Heard) {
        let Heard { output, took, .. } = heard;
        let makings = output.page.is_some().then(|| {
            let mut attempt = (*job.attempt).clone();
            attempt.stamp.history.attempts += 1;
            Makings {
                attempt,
                url: job.url.clone(),
                meta: job.meta.clone(),
                output,
                took,
            }
        });
        let attempt = job.edit();
        attempt.hop = Hop::default();
        // Each step has its own attempts, or a long job would die of scattered failures.
        attempt.stamp.history = History::default();
        attempt.stamp.tries = Tries::default();
        attempt.stamp.next = step.or(attempt.stamp.next.take());
        let paged = makings.map(|makings| Departure::Paged {
            makings: Box::new(makings),
            next: Box::new(attempt.stamp.clone()),
        });
        self.onward.extend(paged.map(Onward::Leaves));
    }

    /// Returns when to be called again.
    pub fn review(&mut self, prospect: impl Fn(&Owner) -> Prospect, now: Time) -> Time {
        if self.judge.cases() > 0 && now - self.reviewed_at >= REVIEWS_APART {
            self.reviewed_at = now;
            self.judge.review(prospect, now);
        }
        if self.judge.cases() > 0 {
            now + 5 * REVIEWS_APART
        } else {
            Time::NEVER
        }
    }

    pub fn adjourn(&mut self) {
        self.judge.adjourn();
    }

    pub fn next_onward(&mut self, now: Time) -> Option<Onward> {
        self.meter.announce(self.judge.take_changes());
        if self.onward.is_empty()
            && let Some(ruled) = self.judge.next_ruling()
        {
            self.apply(ruled, now);
        }
        self.onward.pop_front()
    }

    fn apply(
        &mut self,
        Ruled {
            job: failed,
            history,
            ruling,
        }: Ruled<Failed>,
        now: Time,
    ) {
        let Failed {
            mut job,
            cause,
            advice,
            output,
            took,
        } = failed;
        job.edit().stamp.history = history;
        let denial = self.judge.death_by_denial(job.owner(), now);
        if denial.is_some() || ruling == Ruling::Dead {
            return self.end(job, denial.or(Some(cause.text)), output, took);
        }
        job.note(output.as_try(&cause.text, history.failed_at.unwrap_or(now)));
        let mut backoff = self.backoff;
        if ruling == Ruling::Free {
            self.explain(&history, &cause, now);
            backoff.longest = LONGEST_FREE_WAIT;
        }
        let after = backoff
            .after(history.failures, fastrand::f64())
            .max(advice.unwrap_or_default());
        self.meter.emit(Event::Retrying {
            job: job.attempt.about(),
            attempt: history.failures,
            cause: &cause,
            after,
        });
        self.onward.push_back(Onward::Retry {
            job,
            due: history.failed_at.unwrap_or(now) + after,
        });
    }

    fn explain(&mut self, history: &History, cause: &Cause, now: Time) {
        let is_long = history
            .failing_since
            .is_some_and(|since| now - since >= EXPLAINS_AFTER);
        if is_long && now - self.explained_at >= EXPLAINS_EVERY {
            self.explained_at = now;
            self.meter.emit(Event::Undecided {
                cause,
                max_outage: self.max_outage,
            });
        }
    }
}
