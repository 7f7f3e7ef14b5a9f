//! Stage 4: a reply ends its job, or sends it round again. A failure waits until it is known whose it is.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};

use super::onward::{Departure, Ended, Onward};
use super::request::Request;
use super::send::{Answered, Running};
use super::settings::{Parts, Settings};
use crate::engine::event::Event;
use crate::engine::gate::Gate;
use crate::engine::handler::{Hop, Output, Reply, Verdict};
use crate::engine::meter::Meter;
use crate::model::cause::Cause;
use crate::model::fault::{Failure, Fault, Reach};
use crate::model::history::History;
use crate::model::job::fingerprint;
use crate::model::key::Key;
use crate::model::message::{Seat, Step};
use crate::model::tenant::Owner;
use crate::model::time::{Time, ms, secs};
use crate::model::tries::Tries;
use crate::policy::failures::backoff::Backoff;
use crate::policy::failures::breaker::Trouble;
use crate::policy::failures::judge::{Judge, Pending, Ruled, Ruling, least_wait};
use crate::policy::failures::ticket::{Outcome, Role, Ticket};

/// A failure that was not the job's own says nothing against trying it soon.
const LONGEST_FREE_WAIT: Duration = secs(20);
/// How long a job fails without charge before the user is told what would end that, and how often.
const EXPLAINS_AFTER: Duration = secs(20);
const EXPLAINS_EVERY: Duration = secs(300);
/// Past this, a failure that awaits its ruling keeps only the start of its reply.
const MOST_UNRULED_BYTES: usize = 16 << 20;
const REVIEWS_APART: Duration = ms(20);

/// A request whose failure awaits a ruling.
pub struct Failed {
    request: Request,
    cause: Cause,
    /// How long the API asked this request to wait.
    advice: Option<Duration>,
    output: Output,
    /// It has several jobs, and the failure may be that of one.
    may_be_spoilt: bool,
}

pub struct Judging {
    gate: Arc<Gate>,
    judge: Judge<Failed>,
    /// The jobs of the requests that the judge has.
    unruled: usize,
    /// The size of their replies.
    unruled_bytes: usize,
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
            backoff,
            ..
        } = *settings;
        Judging {
            judge: Judge::new(max_attempts, parts.meter.clock.now()),
            gate: parts.gate.clone(),
            unruled: 0,
            unruled_bytes: 0,
            meter: parts.meter.clone(),
            backoff,
            max_outage,
            explained_at: Time(0),
            reviewed_at: Time(0),
            onward: VecDeque::new(),
        }
    }

    pub fn jobs(&self) -> usize {
        self.unruled + self.onward.len()
    }

    /// For a request that had its turn, and could not be sent.
    pub fn barred(
        &mut self,
        Running {
            mut request,
            mut permit,
        }: Running,
        failure: Failure,
        now: Time,
    ) {
        if failure.fault == Fault::Unavailable {
            self.meter.emit(Event::Answered { status: None });
        }
        let mut history = request.history();
        permit.report(
            Outcome::Failed(&failure, ""),
            &[],
            &mut history,
            request.first().about(),
        );
        request.set_history(history);
        self.fail(
            request,
            failure,
            None,
            Output::default(),
            &permit.ticket,
            now,
        );
    }

    pub fn take(&mut self, Answered { running, mut reply }: Answered, now: Time) -> Result<()> {
        let Running {
            request,
            mut permit,
        } = running;
        reply.output.took = now - permit.ticket.sent_at;
        permit.ticket.sent_at = reply.last_call_at.unwrap_or(permit.ticket.sent_at);
        self.count(&reply, permit.ticket.role);
        let mut history = request.history();
        // The API took most of it, so a throttle in its answers does not follow on from the last.
        if matches!(reply.outcome(), Outcome::Throttled { .. }) && reply.has_a_success() {
            permit.report(Outcome::Passed, &[], &mut history, request.first().about());
        }
        let may_be_spoilt = reply.may_be_spoilt() && request.can_be_halved();
        let place = permit.report(
            reply.outcome(),
            &reply.readings,
            &mut history,
            request.first().about(),
        );
        let Reply {
            verdict, output, ..
        } = reply;
        let ticket = &permit.ticket;
        let rest = match verdict {
            Verdict::Each(answers) => self.take_each(request, answers, output.took, ticket, now),
            verdict => Some((request, verdict)),
        };
        let Some((mut request, verdict)) = rest else {
            return Ok(());
        };
        if let Verdict::Failed(failure) = &verdict
            && may_be_spoilt
            && self.is_halved_at_once(failure, request.owner())
        {
            let history = History {
                has_lost_reply: history.has_lost_reply,
                ..request.history()
            };
            self.halve(request, history, &failure.cause, &output, now);
            return Ok(());
        }
        request.set_history(history);
        match verdict {
            Verdict::Done => self.end(request, None, output),
            Verdict::Failed(failure) => self.fail(request, failure, None, output, ticket, now),
            Verdict::Throttled { advice, cause } => match place {
                Some(place) => {
                    request.note(output.as_try(&cause.text, now));
                    self.onward.push_back(Onward::Throttled(place, request));
                }
                None => self.fail(
                    request,
                    Failure::of_own_throttle(&cause),
                    advice,
                    output,
                    ticket,
                    now,
                ),
            },
            Verdict::Each(_) => unreachable!("an answer holds no answers"),
            Verdict::Split => self.halve_operation(request, &output, now),
            Verdict::Again(hop) => {
                if hop.has_new_keys != request.hop.has_new_keys && output.status.is_some() {
                    let cause = "the credentials were refused, and have been renewed";
                    request.note(output.as_try(cause, now));
                }
                request.hop = hop;
                // A control or a probe stays one until it has its answer.
                request.is_drawn = ticket.is_drawn;
                self.onward.push_back(Onward::AtOnce(request));
            }
            Verdict::Broken(cause) => {
                self.onward.push_back(Onward::AtOnce(request));
                return Err(anyhow!("{cause}"));
            }
            Verdict::Postponed => {
                let due = now + secs(1);
                self.onward.push_back(Onward::Retry { request, due });
            }
            Verdict::DeadEnd { step, cause } => {
                self.step_on(&mut request, step, output);
                self.end(request, Some(cause), Output::default());
            }
            Verdict::Next { step, after } => {
                let is_page = output.page.is_some();
                let is_new = request.first().stamp.next.as_ref() != Some(&step);
                let due = now + after;
                self.step_on(&mut request, Some(step), output);
                self.onward.push_back(match (is_page, is_new) {
                    (true, _) => Onward::NextPage(request),
                    (false, true) => Onward::NewStep { request, due },
                    (false, false) => Onward::Retry { request, due },
                });
            }
        }
        Ok(())
    }

    /// A refused key is most likely everyone's, and so is anything in an outage. Those await their ruling.
    fn is_halved_at_once(&self, failure: &Failure, owner: &Owner) -> bool {
        failure.fault != Fault::Unauthorized && !self.gate.scopes().is_down(owner)
    }

    /// Each half goes as a request of its own, and its jobs pay nothing.
    fn halve(
        &mut self,
        mut request: Request,
        history: History,
        cause: &Cause,
        output: &Output,
        now: Time,
    ) {
        self.note_halving(&mut request, cause, output, now);
        request.set_history(history);
        request.hop = Hop::default();
        self.onward.extend(request.halves().map(Onward::AtOnce));
    }

    fn note_halving(&self, request: &mut Request, cause: &Cause, output: &Output, now: Time) {
        self.meter.emit(Event::Retrying {
            job: request.first().about(),
            attempt: request.history().failures + 1,
            cause,
            after: Duration::ZERO,
        });
        request.note(output.as_try(&cause.text, now));
    }

    /// Its jobs may be with several workers, so each goes back to the queue with the name of its half.
    fn halve_operation(&mut self, mut request: Request, output: &Output, now: Time) {
        let cause = Cause::from("the operation that it shared with other jobs failed");
        self.note_halving(&mut request, &cause, output, now);
        for stamp in request.stamps() {
            if let Some(Step {
                url,
                seat: Some(Seat { index, of }),
                ..
            }) = stamp.next.take()
            {
                stamp.half = Some(fingerprint(&[&url, &(2 * index / of).to_string()]));
                stamp.redrives += 1;
                stamp.history = History::default();
            }
        }
        self.onward.extend(
            request
                .halves()
                .map(|request| Onward::NewStep { request, due: now }),
        );
    }

    fn count(&self, reply: &Reply, role: Role) {
        let Output { took, status, .. } = reply.output;
        self.meter.emit(Event::Replied { took });
        let is_unanswered = match &reply.verdict {
            Verdict::Failed(failure) => failure.was_sent() && failure.fault.may_be_an_outage(),
            _ => false,
        };
        if role == Role::Request && (status.is_some() || is_unanswered) {
            self.meter.emit(Event::Answered { status });
        }
    }

    /// Ends each job or rules on it, by its own answer. Returns a request of those whose verdict is no job's own, and that verdict.
    fn take_each(
        &mut self,
        request: Request,
        answers: Vec<Reply>,
        took: Duration,
        ticket: &Ticket,
        now: Time,
    ) -> Option<(Request, Verdict)> {
        assert_eq!(request.size(), answers.len(), "each job has one answer");
        let mut others = Vec::new();
        let mut shared = None;
        for (job, answer) in request.into_jobs().into_iter().zip(answers) {
            let output = Output {
                took,
                ..answer.output
            };
            match answer.verdict {
                Verdict::Done => self.end(Request::new(job, now), None, output),
                Verdict::Failed(failure) if failure.fault != Fault::Unauthorized => {
                    let history = job.stamp.history;
                    let failed = Failed {
                        request: Request::new(job, now),
                        cause: failure.cause.clone(),
                        advice: None,
                        output,
                        may_be_spoilt: false,
                    };
                    self.unruled += 1;
                    self.unruled_bytes += failed.output.size();
                    self.judge.failed_alone(
                        &mut self.gate.scopes(),
                        ticket.clone(),
                        failure,
                        history,
                        failed,
                        now,
                    );
                }
                verdict => {
                    others.push(job);
                    shared = Some(verdict);
                }
            }
        }
        Request::of_part(others, now).zip(shared)
    }

    fn end(&mut self, mut request: Request, error: Option<String>, output: Output) {
        let attempt = u32::from(error.is_none());
        request
            .stamps()
            .for_each(|stamp| stamp.history.attempts += attempt);
        let outputs = std::iter::repeat_n((error, output), request.size());
        for (job, (error, output)) in request.into_jobs().into_iter().zip(outputs) {
            let ended = Departure::Ended(Ended { job, error, output });
            self.onward.push_back(Onward::Departs(ended));
        }
    }

    fn fail(
        &mut self,
        mut request: Request,
        failure: Failure,
        advice: Option<Duration>,
        mut output: Output,
        ticket: &Ticket,
        now: Time,
    ) {
        let hop = &request.hop;
        request.hop = Hop {
            was_lost_twice: output.status.is_none()
                && (hop.stale_at.is_some() || hop.was_lost_twice),
            ..Hop::default()
        };
        let may_be_last = matches!(failure.fault, Fault::Rejected | Fault::Hopeless)
            || failure.reach == Reach::Taken;
        if request.size() > 1 || !may_be_last || self.unruled_bytes > MOST_UNRULED_BYTES {
            output.shrink();
        }
        // A reply that waits for its ruling must not hold up those that would settle it.
        if failure.fault == Fault::Rejected && failure.reach != Reach::Taken {
            output.room = None;
        }
        self.unruled_bytes += output.size();
        let scopes = &mut self.gate.scopes();
        let is_shared_key = (request.owner().is_none() && failure.fault == Fault::Unauthorized)
            || scopes.api().trouble() == Some(Trouble::Credentials);
        if failure.fault.is_denial() && is_shared_key {
            self.meter.emit(Event::CredentialsRefused);
        }
        let history = request.history();
        self.unruled += request.size();
        let is_taken = failure.reach == Reach::Taken || output.has_2xx();
        let failed = Failed {
            may_be_spoilt: request.can_be_halved() && !is_taken,
            request,
            cause: failure.cause.clone(),
            advice,
            output,
        };
        self.judge
            .failed(scopes, ticket.clone(), failure, history, failed, now);
    }

    /// Moves the request on to `step`, if there is one, and sends `output` to be stored if it is a page.
    fn step_on(&mut self, request: &mut Request, step: Option<Step>, output: Output) {
        let page = output.page.map(|_| {
            let mut job = request.first().clone();
            job.stamp.history.attempts += 1;
            Ended {
                job: Arc::new(job),
                error: None,
                output,
            }
        });
        request.hop = Hop::default();
        let of = request.size();
        let is_bulk = request.first().piece.is_some();
        for (index, stamp) in request.stamps().enumerate() {
            // Each step has its own attempts, or a long job would die of scattered failures.
            stamp.history = History::default();
            stamp.tries = Tries::default();
            let seat = stamp
                .next
                .as_ref()
                .map_or(is_bulk.then_some(Seat { index, of }), |next| next.seat);
            stamp.next = step
                .clone()
                .map(|step| Step { seat, ..step })
                .or(stamp.next.take());
        }
        let paged = page.map(|page| Departure::Paged {
            page,
            next: Box::new(request.first().stamp.clone()),
        });
        self.onward.extend(paged.map(Onward::Departs));
    }

    /// Returns when to be called again.
    pub fn review(&mut self, pending: impl Fn(&Owner) -> Pending, now: Time) -> Time {
        if self.judge.cases() > 0 && now - self.reviewed_at >= REVIEWS_APART {
            self.reviewed_at = now;
            self.gate.tell(&Key::API, |scopes, _| {
                self.judge.review(scopes, pending, now)
            });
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
            mut request,
            cause,
            advice,
            output,
            may_be_spoilt,
        } = failed;
        self.unruled -= request.size();
        self.unruled_bytes -= output.size();
        request.set_history(history);
        let denial = self.gate.scopes().death_by_denial(request.owner(), now);
        let is_blamed = ruling != Ruling::Free || history.strikes > 0;
        if may_be_spoilt && is_blamed && denial.is_none() {
            return self.halve(request, history.of_half(), &cause, &output, now);
        }
        if denial.is_some() || ruling == Ruling::Dead {
            return self.end(request, denial.or(Some(cause.text)), output);
        }
        request.note(output.as_try(&cause.text, history.failed_at.unwrap_or(now)));
        let mut backoff = self.backoff;
        if ruling == Ruling::Free {
            self.explain(&history, &cause, now);
            backoff.longest = LONGEST_FREE_WAIT;
        }
        let after = backoff
            .after(history.failures, fastrand::f64())
            .max(advice.unwrap_or_default())
            .max(least_wait(&history));
        self.meter.emit(Event::Retrying {
            job: request.first().about(),
            attempt: history.failures,
            cause: &cause,
            after,
        });
        self.onward.push_back(Onward::Retry {
            request,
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
