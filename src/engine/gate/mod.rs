//! What every request passes, a job's or a call's. The gate owns the limits and the health of each scope.
//!
//! A sender waits for a [`Clearance`], makes a [`Permit`] of it, and reports one [`Outcome`].

mod callers;

use std::sync::Arc;

use anyhow::Result;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use self::callers::Lines;
use super::connection::Connection;
use super::event::{About, Event};
use super::limiter::{Clearance, Expected, Limiter, PermitRequest, Signal, Token};
use super::meter::Meter;
use crate::model::fault::Failure;
use crate::model::history::History;
use crate::model::key::Key;
use crate::model::time::Time;
use crate::policy::failures::scopes::{self, Scopes};
use crate::policy::failures::throttles::Place;
use crate::policy::failures::ticket::{Outcome, Role, Ticket};
use crate::policy::limits::allowance::Allowance;
use crate::policy::limits::demand::Demand;
use crate::policy::replies::readings::Reading;

pub struct Gate {
    pub limiter: Arc<dyn Limiter>,
    pub meter: Meter,
    /// What a worker's job is here.
    pub job_role: Role,
    scopes: Mutex<Scopes>,
    lines: Mutex<Lines>,
    /// The time of some scope's next send has changed.
    changed: Notify,
}

impl Gate {
    pub fn new(
        limiter: Arc<dyn Limiter>,
        settings: scopes::Settings,
        job_role: Role,
        meter: Meter,
    ) -> Arc<Gate> {
        Arc::new(Gate {
            limiter,
            meter,
            job_role,
            scopes: Mutex::new(Scopes::new(settings)),
            lines: Mutex::default(),
            changed: Notify::new(),
        })
    }

    /// No permit may be dropped while this is held.
    pub fn scopes(&self) -> MutexGuard<'_, Scopes> {
        self.scopes.lock()
    }

    /// What the worker could start.
    pub fn expect_jobs(&self, demand: Demand, could_use_ticks: bool) {
        self.limiter
            .expect(match could_use_ticks && self.job_role != Role::Job {
                true => Expected::Requests(demand),
                false => Expected::Charges(demand),
            });
    }

    /// The same for one key. Returns how many may start.
    pub fn expect_jobs_of(&self, key: &Key, requests: usize, now: Time) -> Allowance {
        match self.job_role {
            Role::Job => self.limiter.allowance_to_start(key, now),
            _ => self.limiter.expect_of(key, requests, now),
        }
    }

    /// For the request whose turn it is in a worker. Dropping the future takes nothing.
    pub async fn clear_job(&self, wanted: PermitRequest) -> Result<Clearance> {
        match self.job_role {
            Role::Job => self.limiter.clone().start(wanted).await,
            _ => self.limiter.clone().acquire(wanted).await,
        }
    }

    /// From here the request counts as sent. One that is barred has a failure to report too.
    pub fn permit(
        self: &Arc<Self>,
        clearance: Clearance,
        key: &Key,
        role: Role,
        history: &History,
        is_drawn: bool,
    ) -> (Permit, Result<Connection, Failure>) {
        let (token, connection) = match clearance {
            Clearance::Granted(token, connection) => (Some(token), Ok(connection)),
            Clearance::Barred(failure) => (None, Err(failure)),
        };
        let ticket = self.tell(key, |scopes, now| {
            scopes.sent(key, role, history, is_drawn, now)
        });
        (
            Permit {
                gate: self.clone(),
                token,
                ticket,
                is_reported: false,
            },
            connection,
        )
    }

    /// Changes the scopes, and passes on what follows from that.
    pub fn tell<T>(&self, key: &Key, tell: impl FnOnce(&mut Scopes, Time) -> T) -> T {
        let scopes = &mut self.scopes();
        let now = self.meter.clock.now();
        let before = scopes.next_send(key, Role::Request, now);
        let told = tell(scopes, now);
        self.meter.announce(scopes.take_changes());
        if scopes.next_send(key, Role::Request, now) != before {
            self.changed.notify_waiters();
        }
        told
    }
}

/// One request, which is open until this is dropped. Dropped with no report, it says nothing of the API.
pub struct Permit {
    gate: Arc<Gate>,
    token: Option<Token>,
    pub ticket: Ticket,
    is_reported: bool,
}

impl Permit {
    /// A throttle that is not the job's own pauses its key, and the request gets a place for after the pause.
    pub fn report(
        &mut self,
        outcome: Outcome,
        readings: &[Reading],
        history: &mut History,
        job: About,
    ) -> Option<Place> {
        let place = self.tell(outcome, history);
        let signal = match (outcome, place) {
            (Outcome::Throttled { advice, cause }, Some(_)) => {
                Signal::Throttled { advice, cause, job }
            }
            (Outcome::Throttled { cause, .. }, None) => {
                self.gate.meter.emit(Event::Throttled {
                    job,
                    cause,
                    pause: None,
                });
                return None;
            }
            _ => Signal::Admitted {
                has_passed: matches!(outcome, Outcome::Passed),
            },
        };
        self.token
            .iter()
            .for_each(|token| token.answered(signal, readings));
        place
    }

    fn tell(&mut self, outcome: Outcome, history: &mut History) -> Option<Place> {
        self.is_reported = true;
        self.gate.tell(&self.ticket.key(), |scopes, now| {
            if matches!(outcome, Outcome::Failed(..)) {
                scopes.reorder(&mut self.ticket, now);
            }
            scopes.report(&self.ticket, outcome, history, now)
        })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if !self.is_reported {
            self.tell(Outcome::Inconclusive, &mut History::default());
        }
    }
}
