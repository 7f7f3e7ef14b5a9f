//! The claims on the writes in hand, from just before each goes until the queue has heard what became of it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::calls::Calls;
use super::retry_state::RetryState;
use crate::engine::handler::{Held, Verdict};
use crate::engine::journal::{Action, Answer, Journal};
use crate::model::error::is_transient;
use crate::model::fault::Reach;
use crate::model::order::Order;
use crate::model::time::{Time, ms, secs};
use crate::model::write::Place;
use crate::policy::writes::pulse::{BEATS_APART, Pulse};
use crate::policy::writes::{Claim, Refusal, Settled, Turn};

/// A claim whose write has not gone by then is given up, since a crash would put it in doubt.
const KEPT_UNSENT: Duration = secs(3);
/// A table this slow hands out permits in rare bursts, and claiming again would only slow it more.
const SLOW_CALL: Duration = ms(500);
const KEPT_FOR_OTHERS: Duration = secs(30);
/// The heart goes on beating for this long after the last write, for one that waits in the queue for a dead task.
const BEATS_ON: Duration = secs(60);

pub enum News {
    Applied {
        actions: Vec<(Arc<Claim>, Action)>,
        answers: Vec<Answer>,
        asked_at: Time,
    },
    Beat {
        sent_at: Time,
        stored: Result<()>,
    },
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Unclaimed,
    Asked,
    Granted {
        asked_at: Time,
        since: Time,
    },
    Open {
        asked_at: Time,
    },
    /// The API has it, or may have.
    Sent,
    /// It has left the hand.
    Gone,
}

struct Entry {
    claim: Arc<Claim>,
    standing: Standing,
    /// What the journal is to be told next.
    action: Option<Action>,
    is_in_a_call: bool,
}

pub struct Claims {
    journal: Arc<dyn Journal>,
    order: Order,
    entries: BTreeMap<u64, Entry>,
    /// The entries that have an action, and are in no call.
    due: BTreeSet<u64>,
    /// When each claim was granted. Some have been used since.
    granted: BTreeSet<(Time, u64)>,
    /// For each record, the writes in hand that are still to go.
    lines: BTreeMap<String, BTreeSet<(Place, u64)>>,
    pulse: Pulse,
    next_beat: Time,
    used_at: Time,
    /// Until then claims are held up: one went unanswered, or the table is slow.
    delayed_until: Time,
    retry_state: RetryState,
    pub calls: Calls<News>,
    /// How many actions are in open calls.
    open: usize,
    /// About how long a claim takes.
    pub latency: Duration,
    /// When a claim was last given up unused.
    pub expired_at: Time,
}

impl Claims {
    pub fn new(journal: Arc<dyn Journal>, order: Order) -> Claims {
        Claims {
            journal,
            order,
            entries: BTreeMap::new(),
            due: BTreeSet::new(),
            granted: BTreeSet::new(),
            lines: BTreeMap::new(),
            pulse: Pulse::default(),
            next_beat: Time(0),
            used_at: Time(0),
            delayed_until: Time(0),
            retry_state: RetryState::default(),
            calls: Calls::new(),
            open: 0,
            latency: ms(10),
            expired_at: Time(0),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Whether the journal has yet to hear something.
    pub fn is_busy(&self) -> bool {
        self.due.len() + self.open > 0
    }

    pub fn admit(&mut self, job: &Held) {
        let Some(write) = job.write.as_ref().filter(|_| job.is_unsent_write()) else {
            return;
        };
        if let Some(entry) = self.entries.get_mut(&job.number) {
            // Its operation was halved before it ever left this hand, so its first claim still stands.
            entry.standing = Standing::Unclaimed;
            return;
        }
        let stamp = &job.stamp;
        let sent_at = stamp.sent_at.unwrap_or_default();
        // A worker's `any` is how a write that was overtaken is sent all the same.
        let order = stamp
            .order
            .filter(|_| self.order != Order::Any)
            .unwrap_or(self.order);
        let turn = write
            .change
            .as_ref()
            .filter(|_| order != Order::Any)
            .map(|change| Turn {
                record: change.record(job.tenant.as_ref()),
                extent: change.extent.clone(),
                place: Place(sent_at, stamp.row.unwrap_or(0)),
                order,
            });
        if let Some(turn) = &turn {
            self.lines
                .entry(turn.record.clone())
                .or_default()
                .insert((turn.place, job.number));
        }
        let name = job
            .identity
            .as_ref()
            .map_or(&stamp.key, |identity| &identity.hash);
        let claim = Claim {
            number: job.number,
            message: job.message.id.clone(),
            name: name.clone(),
            key: stamp.key.clone(),
            sent_at,
            redrives: stamp.redrives,
            is_final: write.is_final,
            turn,
        };
        let entry = Entry {
            claim: Arc::new(claim),
            standing: Standing::Unclaimed,
            action: None,
            is_in_a_call: false,
        };
        self.entries.insert(job.number, entry);
    }

    /// Whether it needs no claim, or has one that still holds.
    pub fn lets_go(&self, job: &Held, now: Time) -> bool {
        !job.is_unsent_write()
            || matches!(self.standing(job.number), Standing::Granted { asked_at, .. } if self.pulse.upholds(asked_at, now))
    }

    pub fn is_unclaimed(&self, job: &Held) -> bool {
        self.standing(job.number) == Standing::Unclaimed
    }

    fn standing(&self, number: u64) -> Standing {
        self.entries
            .get(&number)
            .map_or(Standing::Gone, |entry| entry.standing)
    }

    /// How many writes to its record are ahead of it in this hand, up to `most`.
    pub fn ahead_of(&self, job: &Held, most: usize) -> usize {
        let turn = self
            .entries
            .get(&job.number)
            .and_then(|entry| entry.claim.turn.as_ref());
        let ahead = |turn: &Turn| {
            Some(
                self.lines
                    .get(&turn.record)?
                    .range(..(turn.place, job.number))
                    .take(most)
                    .count(),
            )
        };
        turn.and_then(ahead).unwrap_or(0)
    }

    /// Its last claim must have been given up first.
    pub fn ask(&mut self, job: &Held) {
        let is_free = |entry: &&mut Entry| {
            entry.standing == Standing::Unclaimed && entry.action.is_none() && !entry.is_in_a_call
        };
        if let Some(entry) = self.entries.get_mut(&job.number).filter(is_free) {
            entry.standing = Standing::Asked;
            entry.action = Some(Action::Claim);
            self.due.insert(job.number);
        }
    }

    pub fn sent(&mut self, job: &Held) {
        if let Some(entry) = self.entries.get_mut(&job.number)
            && let Standing::Granted { asked_at, .. } = entry.standing
        {
            entry.standing = Standing::Open { asked_at };
        }
    }

    pub fn answered(&mut self, job: &Held, verdict: &Verdict, now: Time) {
        let number = job.number;
        let Standing::Open { asked_at } = self.standing(number) else {
            return;
        };
        let reach = match verdict {
            Verdict::Failed(failure) => failure.reach,
            // It goes again in a moment.
            Verdict::Again(_) | Verdict::Throttled { .. } | Verdict::Postponed => {
                return self.grant(number, asked_at, now);
            }
            _ => Reach::Taken,
        };
        match reach {
            Reach::Unsent | Reach::Answered => {
                self.release(number, Standing::Unclaimed, Some(Settled::Free), false)
            }
            Reach::Lost => self.release(number, Standing::Unclaimed, Some(Settled::Lost), true),
            Reach::Taken => self.release(number, Standing::Sent, None, true),
        }
    }

    /// It leaves with no result. A write that was sent keeps its claim until the queue has answered.
    pub fn give_up(&mut self, number: u64) {
        if !matches!(
            self.standing(number),
            Standing::Open { .. } | Standing::Sent
        ) {
            self.settle(number, Settled::Free);
        }
    }

    pub fn settle(&mut self, number: u64, settled: Settled) {
        let standing = self.standing(number);
        let was_sent = matches!(standing, Standing::Open { .. } | Standing::Sent);
        let settled = if settled == Settled::Lost && !was_sent {
            Settled::Free
        } else {
            settled
        };
        if standing != Standing::Gone {
            self.release(number, Standing::Gone, Some(settled), was_sent);
        }
    }

    fn grant(&mut self, number: u64, asked_at: Time, since: Time) {
        if let Some(entry) = self.entries.get_mut(&number) {
            entry.standing = Standing::Granted { asked_at, since };
            self.granted.insert((since, number));
        }
    }

    fn release(
        &mut self,
        number: u64,
        standing: Standing,
        settled: Option<Settled>,
        may_have_landed: bool,
    ) {
        let Some(entry) = self.entries.get_mut(&number) else {
            return;
        };
        entry.standing = standing;
        entry.action = Some(
            Action::Release {
                settled,
                may_have_landed,
            }
            .after(entry.action),
        );
        self.due.extend((!entry.is_in_a_call).then_some(number));
        if let Some(turn) = entry
            .claim
            .turn
            .as_ref()
            .filter(|_| standing != Standing::Unclaimed)
            && let Some(line) = self.lines.get_mut(&turn.record)
        {
            line.remove(&(turn.place, number));
            if line.is_empty() {
                self.lines.remove(&turn.record);
            }
        }
    }

    /// Makes the calls that are due. Returns when more will be.
    pub fn call(&mut self, now: Time) -> Time {
        if !self.entries.is_empty() {
            self.used_at = now;
        }
        if now - self.used_at >= BEATS_ON {
            return Time::NEVER;
        }
        let expiry = self.expire(now);
        if now >= self.next_beat {
            self.next_beat = Time::NEVER;
            let journal = self.journal.clone();
            self.calls.make(async move {
                News::Beat {
                    sent_at: now,
                    stored: journal.beat().await,
                }
            });
        }
        let not_before = self.retry_state.not_before();
        if now < not_before {
            return not_before.min(expiry).min(self.next_beat);
        }
        let beats = usize::from(self.next_beat == Time::NEVER);
        if !self.due.is_empty() && self.calls.open() < self.journal.calls() + beats {
            self.apply(now);
        }
        expiry.min(self.next_beat)
    }

    /// Returns when the next unused claim expires.
    fn expire(&mut self, now: Time) -> Time {
        while let Some((at, number)) = self.granted.first().copied() {
            let is_unused =
                matches!(self.standing(number), Standing::Granted { since, .. } if since == at);
            // A request in bulk needs all its claims, so the first must wait for the last.
            let until = (at.max(self.delayed_until) + KEPT_UNSENT).min(at + KEPT_FOR_OTHERS);
            if is_unused && now < until {
                return until;
            }
            self.granted.pop_first();
            if is_unused {
                self.expired_at = now;
                self.release(number, Standing::Unclaimed, Some(Settled::Free), false);
            }
        }
        Time::NEVER
    }

    fn apply(&mut self, asked_at: Time) {
        let begin = |number: u64| {
            let entry = self.entries.get_mut(&number)?;
            entry.is_in_a_call = true;
            Some((entry.claim.clone(), entry.action.take()?))
        };
        let actions: Vec<_> = std::mem::take(&mut self.due)
            .into_iter()
            .filter_map(begin)
            .collect();
        self.open += actions.len();
        let journal = self.journal.clone();
        let pulse = self.pulse;
        self.calls.make(async move {
            let answers = journal.apply(&actions, pulse).await;
            News::Applied {
                actions,
                answers,
                asked_at,
            }
        });
    }

    /// Returns the writes that may not go, by their numbers.
    pub fn take(&mut self, news: News, now: Time) -> Result<BTreeMap<u64, Refusal>> {
        let mut refusals = BTreeMap::new();
        match news {
            News::Beat {
                sent_at,
                stored: Ok(()),
            } => {
                self.pulse.beat(sent_at, now);
                self.note_pace(sent_at, now);
                self.next_beat = sent_at + BEATS_APART;
            }
            News::Beat { stored, .. } => {
                self.next_beat = now + ms(200);
                self.retry_state.note(stored, now)?;
            }
            News::Applied {
                actions,
                answers,
                asked_at,
            } => {
                self.open -= actions.len();
                self.latency = (self.latency * 7 + (now - asked_at)) / 8;
                self.note_pace(asked_at, now);
                let is_silent = answers.iter().all(Result::is_err);
                let mut outcome = Ok(());
                for ((claim, action), answer) in actions.into_iter().zip(answers) {
                    let refusal = self.close(claim.number, action, answer, asked_at, now);
                    let noted = refusal.map(|it| refusals.extend(it.map(|it| (claim.number, it))));
                    outcome = outcome.and(noted);
                }
                // What failed among calls that passed is tried again at once.
                let has_passed = !is_silent && outcome.as_ref().is_err_and(is_transient);
                self.retry_state
                    .note(if has_passed { Ok(()) } else { outcome }, now)?;
            }
        }
        Ok(refusals)
    }

    fn note_pace(&mut self, asked_at: Time, now: Time) {
        if now - asked_at >= SLOW_CALL {
            self.delayed_until = now + BEATS_APART;
        }
    }

    fn close(
        &mut self,
        number: u64,
        action: Action,
        answer: Answer,
        asked_at: Time,
        now: Time,
    ) -> Answer {
        let entry = self
            .entries
            .get_mut(&number)
            .expect("an entry outlasts its call");
        entry.is_in_a_call = false;
        if answer.as_ref().is_err_and(is_transient) {
            if action == Action::Claim {
                self.delayed_until = self.delayed_until.max(now);
            }
            entry.action = Some(entry.action.map_or(action, |next| next.after(Some(action))));
        }
        match (entry.action, entry.standing, &answer) {
            (Some(_), ..) => {
                self.due.insert(number);
                return answer.map(|_| None);
            }
            (None, Standing::Gone, _) => drop(self.entries.remove(&number)),
            (None, Standing::Asked, Ok(None)) => self.grant(number, asked_at, now),
            (None, Standing::Asked, Ok(Some(_))) => entry.standing = Standing::Unclaimed,
            _ => {}
        }
        answer
    }
}
