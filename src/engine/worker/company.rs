//! Jobs that share a request. The first stands for them all, in its lane and before the judge.

use std::sync::Arc;

use super::held::Held;
use crate::engine::handler::Attempt;
use crate::model::history::History;
use crate::model::tries::Try;
use crate::policy::bulk::Piece;

impl Held {
    /// How many jobs it stands for.
    pub fn size(&self) -> usize {
        1 + self.company.jobs.len()
    }

    pub fn members(&self) -> impl Iterator<Item = &Held> {
        [self].into_iter().chain(&self.company.jobs)
    }

    /// One ruling must be right for both, so they must stand alike with the judge.
    pub fn goes_with(&self, other: &Held) -> bool {
        let standing = |History {
                            attempts,
                            strikes,
                            fault,
                            excused,
                            ..
                        }: History| (attempts, strikes, fault, excused);
        let is_same_route = self
            .piece
            .as_ref()
            .zip(other.piece.as_ref())
            .is_some_and(|(one, other)| one.route == other.route);
        is_same_route
            && self.is_urgent() == other.is_urgent()
            && standing(*self.history()) == standing(*other.history())
    }

    pub fn has_room_for(&self, job: &Held, can_pay: impl Fn(u64) -> bool) -> bool {
        let fits = |piece: &Piece| self.company.filling.fits(piece, job.cost(), can_pay);
        job.piece.as_ref().is_some_and(fits)
    }

    pub fn take_along(&mut self, job: Held) {
        self.company.filling.add(job.piece.as_ref(), job.cost());
        self.company.jobs.push(job);
    }

    /// Each job by itself, with what has happened to them all.
    pub fn disband(mut self) -> impl Iterator<Item = Held> {
        let company = std::mem::take(&mut self.company).jobs;
        self.company.filling.add(self.piece.as_ref(), self.own_cost);
        let (history, absences) = (*self.history(), self.attempt.stamp.absences);
        let brief = move |mut job: Held| {
            let stamp = &mut job.edit().stamp;
            stamp.history = history;
            stamp.absences = absences;
            job
        };
        std::iter::once(self).chain(company.into_iter().map(brief))
    }

    /// For jobs that have been in one company.
    pub fn band(jobs: impl IntoIterator<Item = Held>) -> Option<Held> {
        let mut jobs = jobs.into_iter();
        let mut first = jobs.next()?;
        first.company.has_room = false;
        jobs.for_each(|job| first.take_along(job));
        Some(first)
    }

    /// Gives `leave` the jobs that `must_leave`, and returns the rest.
    pub fn without(
        self,
        must_leave: impl Fn(&Held) -> bool,
        leave: impl FnMut(Held),
    ) -> Option<Held> {
        if !self.members().any(&must_leave) {
            return Some(self);
        }
        let (leaving, staying): (Vec<_>, Vec<_>) = self.disband().partition(must_leave);
        leaving.into_iter().for_each(leave);
        Held::band(staying)
    }

    pub fn note(&mut self, earlier: Try) {
        for job in &mut self.company.jobs {
            job.edit().stamp.tries.add(earlier.clone());
        }
        self.edit().stamp.tries.add(earlier);
    }

    /// What the handler gets.
    pub fn whole_attempt(&self) -> Arc<Attempt> {
        if self.company.jobs.is_empty() {
            return self.attempt.clone();
        }
        let part = |job: &Held| {
            (
                job.attempt.message.clone(),
                job.attempt.stamp.idempotency_key().into(),
            )
        };
        Arc::new(Attempt {
            company: self.company.jobs.iter().map(part).collect(),
            ..(*self.attempt).clone()
        })
    }
}
