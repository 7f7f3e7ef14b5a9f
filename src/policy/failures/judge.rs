//! Decides whether a failure is its job's own, or the API's and so free.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::breaker::{STREAK, Trouble};
use super::scopes::{Scope, Scopes};
use super::ticket::{Seq, Ticket};
use crate::model::fault::{Failure, Fault, Reach};
use crate::model::history::History;
use crate::model::tenant::Owner;
use crate::model::time::{Time, secs};

/// How long a failure stays parked for each [`Pending`].
const WAIT_FOR_REPLY: Duration = secs(30);
const WAIT_FOR_OTHERS: Duration = secs(120);
const WAIT_FOR_SEND: Duration = secs(3600);
const MOST_PARKED: usize = 1000;
/// Near the API's limit, a good job can be the one that is refused twice.
const FREE_STRIKES_FOR_THROTTLES: u32 = 2;
/// A 403 under a key that works is its job's own once it has lasted this long, and no job has begun to get one.
const LASTING_403: Duration = secs(8);
/// While other jobs begin to get 403s, or get past them, it takes this long.
const PASSING_403: Duration = secs(30);
/// With no job to send for this long, a worker may have missed an outage, or its end.
const STALE_AFTER: Duration = secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ruling {
    Free,
    Charged,
    Dead,
}

/// A job that has failed, and its history with that failure in it.
pub struct Ruled<T> {
    pub job: T,
    pub history: History,
    pub ruling: Ruling,
}

/// A job's next 403 may be its last, so it does not go again before that would be a lasting one.
pub fn least_wait(history: &History) -> Duration {
    match (history.fault, history.failing_since.zip(history.failed_at)) {
        (Some(Fault::Forbidden), Some((since, at))) if history.strikes > 0 => {
            (since + LASTING_403) - at
        }
        _ => Duration::ZERO,
    }
}

/// What more a scope will hear, the least first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pending {
    Nothing,
    /// Requests are open, or jobs may be on their way.
    Replies,
    /// Enough jobs for a streak are in the queue or with other workers, and some may come here.
    Elsewhere,
    /// Jobs are in hand.
    Sends,
}

impl Pending {
    pub fn of_queue(visible: u64, held_by_others: u64) -> Pending {
        match visible {
            _ if visible + held_by_others >= STREAK as u64 => Pending::Elsewhere,
            0 => Pending::Nothing,
            _ => Pending::Replies,
        }
    }
}

/// Whose a failure is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Blame {
    Api,
    /// The job's, and charged once it has been so more often than this.
    Job {
        free_strikes: u32,
    },
}

struct Case<T> {
    job: T,
    ticket: Ticket,
    failure: Failure,
    history: History,
    /// Whether other workers had the jobs that could have explained it.
    is_stale: bool,
}

impl<T> Case<T> {
    fn new(job: T, ticket: Ticket, failure: Failure, history: History) -> Case<T> {
        Case {
            job,
            ticket,
            failure,
            history,
            is_stale: false,
        }
    }
}

/// Parks a failed job of type `T` while later replies may show that its failure was part of a streak.
pub struct Judge<T> {
    max_attempts: u32,
    began: Time,
    /// When a parked job was last let go as a probe.
    released_at: Time,
    parked: BTreeMap<Seq, Case<T>>,
    rulings: VecDeque<Ruled<T>>,
}

impl<T> Judge<T> {
    pub fn new(max_attempts: u32, now: Time) -> Judge<T> {
        Judge {
            max_attempts,
            released_at: now,
            began: now,
            parked: BTreeMap::new(),
            rulings: VecDeque::new(),
        }
    }

    /// Takes a failure that `scopes` and `history` have been told of.
    pub fn failed(
        &mut self,
        scopes: &mut Scopes,
        ticket: Ticket,
        failure: Failure,
        history: History,
        job: T,
        now: Time,
    ) {
        let case = Case::new(job, ticket, failure, history);

        let is_full = self.parked.len() >= MOST_PARKED;
        let blame = self.blame(scopes, &case, |_| is_full, now);
        match blame.or(is_full.then_some(Blame::Api)) {
            Some(blame) => self.close(scopes, case, blame, now),
            None => drop(self.parked.insert(case.ticket.seq, case)),
        }
    }

    /// For a job that failed in a request that passed, which is its own failure and no evidence.
    pub fn failed_alone(
        &mut self,
        scopes: &mut Scopes,
        ticket: Ticket,
        failure: Failure,
        mut history: History,
        job: T,
        now: Time,
    ) {
        history.fail(failure.fault, ticket.sent_at, now);
        let case = Case::new(job, ticket, failure, history);
        self.close(scopes, case, Blame::Job { free_strikes: 0 }, now);
    }

    /// Rules on the parked failures that later replies have explained, or never will.
    pub fn review(&mut self, scopes: &mut Scopes, pending: impl Fn(&Owner) -> Pending, now: Time) {
        for (seq, mut case) in std::mem::take(&mut self.parked) {
            if self.must_probe(scopes, &case, &pending, now) {
                self.released_at = now;
                self.close(scopes, case, Blame::Api, now);
                continue;
            }
            let waited = now - case.history.failed_at.unwrap_or(now);
            case.is_stale |= waited >= STALE_AFTER && pending(&None) == Pending::Elsewhere;
            let has_heard_all = |owner: &Owner| match pending(owner) {
                Pending::Nothing => true,
                Pending::Sends => waited >= WAIT_FOR_SEND,
                // A job that has been at fault before waits only for jobs that are in hand.
                _ if case.history.strikes > 0 => true,
                Pending::Replies => waited >= WAIT_FOR_REPLY,
                Pending::Elsewhere => waited >= WAIT_FOR_OTHERS,
            };
            match self.blame(scopes, &case, has_heard_all, now) {
                Some(blame) => self.close(scopes, case, blame, now),
                None => drop(self.parked.insert(seq, case)),
            }
        }
    }

    /// A streak of rejections protects untried jobs, and is given up when none is left. That takes a recent
    /// failure, since other workers may have had the successes, so returns whether `case` must go for one.
    fn must_probe(
        &self,
        scopes: &mut Scopes,
        case: &Case<T>,
        pending: impl Fn(&Owner) -> Pending,
        now: Time,
    ) -> bool {
        for owner in [&None, &case.ticket.owner] {
            let breaker = &scopes.of(owner).breaker;
            if !(case.failure.fault.is_rejection() && breaker.is_in_a_streak()) {
                continue;
            }
            match pending(owner) {
                Pending::Sends => {}
                _ if now - breaker.failed_at >= STALE_AFTER => {
                    return now - self.released_at >= STALE_AFTER;
                }
                _ if breaker.trouble() != Some(Trouble::Rejections) => {}
                Pending::Replies | Pending::Elsewhere
                    if now - breaker.untried_at < WAIT_FOR_OTHERS => {}
                _ => scopes.give_up(owner),
            }
        }
        false
    }

    /// The whole rule. `None` while a scope that has not heard all may still tell.
    fn blame(
        &self,
        scopes: &Scopes,
        case: &Case<T>,
        has_heard_all: impl Fn(&Owner) -> bool,
        now: Time,
    ) -> Option<Blame> {
        let Case {
            ticket,
            failure,
            history,
            ..
        } = case;
        let since = history.failing_since.unwrap_or(now);
        let owners = [&None, &ticket.owner];
        let [api, own] = owners.map(|owner| scopes.of(owner));
        let is_in_a_streak = |scope: &Scope| {
            let breaker = &scope.breaker;
            breaker.outage().is_some()
                || breaker.was_in_a_streak(ticket.seq)
                || (breaker.is_in_a_streak() && !scope.has_passed_since(since))
        };
        let is_excused = is_in_a_streak(api)
            || is_in_a_streak(own)
            || (history.excused && !api.has_passed_since(since));
        let has_key_worked =
            own.has_passed_since(since) || (scopes.settings.is_awaited && own.has_passed());
        let failing_for = self.failing_for(history, now);
        let is_lasting =
            failing_for >= PASSING_403 || failing_for.min(now - api.forbidden_at) >= LASTING_403;
        let is_passing = api.recovered_at >= since && now - api.recovered_at < PASSING_403;

        let is_repeat = since < ticket.sent_at && own.has_passed_since(since);
        let is_settled = |owner: &Owner| {
            scopes.of(owner).has_passed_since(ticket.sent_at) || has_heard_all(owner)
        };
        let at_once = Blame::Job { free_strikes: 0 };
        let settled = match case.is_stale && history.failures == 1 {
            true => Blame::Api,
            false => at_once,
        };
        let once_settled = || owners.into_iter().all(is_settled).then_some(settled);

        match failure.fault {
            fault if fault == Fault::Hopeless || failure.reach == Reach::Taken => Some(at_once),
            _ if self.is_overdue(scopes, case, now) => Some(at_once),
            // It stays parked through a streak, so that it is not sent again if it turns out to be bad.
            Fault::Rejected | Fault::Retry => match [api, own].map(|scope| &scope.breaker) {
                _ if scopes.halt(&ticket.owner).is_some() => Some(Blame::Api),
                both if both.iter().any(|it| it.outage().is_some()) => None,
                _ if history.strikes > 0 => Some(at_once),
                both if both.iter().any(|it| it.was_in_a_streak(ticket.seq)) => Some(Blame::Api),
                _ if is_repeat => Some(at_once),
                both if both.iter().any(|it| it.is_in_a_streak()) => None,
                _ => once_settled(),
            },
            Fault::Throttled if !own.has_passed_since(since) => Some(Blame::Api),
            Fault::Throttled => Some(Blame::Job {
                free_strikes: FREE_STRIKES_FOR_THROTTLES,
            }),
            _ if is_excused || !failure.was_sent() => Some(Blame::Api),
            Fault::Error => once_settled(),
            Fault::Forbidden if is_passing => Some(Blame::Api),
            Fault::Forbidden if is_lasting && has_key_worked => Some(at_once),
            // The last failure of a short outage looks like the job's own, so one is free.
            _ if own.has_passed_since(since) && own.is_healthy() && api.is_healthy() => {
                Some(Blame::Job { free_strikes: 1 })
            }
            _ => Some(Blame::Api),
        }
    }

    /// Time before this worker began does not count, since whoever restarted it may have mended something.
    fn failing_for(&self, history: &History, now: Time) -> Duration {
        now - history.failing_since.unwrap_or(now).max(self.began)
    }

    /// The jobs of a tenant whose key is refused are kept for whoever waits, however long the others take.
    fn is_overdue(
        &self,
        scopes: &Scopes,
        Case {
            ticket, history, ..
        }: &Case<T>,
        now: Time,
    ) -> bool {
        let is_kept = scopes.settings.is_awaited
            && ticket.owner.is_some()
            && scopes.of(&ticket.owner).is_key_refused();
        let is_down = |owner: &Owner| scopes.is_overdue(owner, now);
        !is_kept
            && (self.failing_for(history, now) >= scopes.settings.max_outage
                || is_down(&None)
                || is_down(&ticket.owner))
    }

    fn close(&mut self, scopes: &mut Scopes, case: Case<T>, blame: Blame, now: Time) {
        let Failure { fault, reach, .. } = case.failure;

        let Case {
            job, mut history, ..
        } = case;
        let is_own = blame != Blame::Api;
        history.excused = !is_own && (history.excused || scopes.api().breaker.is_in_a_streak());
        history.strikes = history.strikes.saturating_add(is_own.into());
        let is_charged =
            matches!(blame, Blame::Job { free_strikes } if history.strikes > free_strikes);
        history.attempts = history.attempts.saturating_add(is_charged.into());
        if !is_own && history.failures > 1 {
            scopes.in_doubt_since = scopes
                .in_doubt_since
                .or(Some(now - self.failing_for(&history, now)));
        }
        let is_final = matches!(fault, Fault::Forbidden | Fault::Rejected | Fault::Hopeless)
            || reach == Reach::Taken
            || history.attempts >= self.max_attempts;
        let ruling = match (is_charged, is_final) {
            (false, _) => Ruling::Free,
            (true, false) => Ruling::Charged,
            (true, true) => Ruling::Dead,
        };
        self.rulings.push_back(Ruled {
            job,
            history,
            ruling,
        });
    }

    /// Lets every parked job go unjudged.
    pub fn adjourn(&mut self) {
        let free = |Case { job, history, .. }| Ruled {
            job,
            history,
            ruling: Ruling::Free,
        };
        self.rulings
            .extend(std::mem::take(&mut self.parked).into_values().map(free));
    }

    pub fn next_ruling(&mut self) -> Option<Ruled<T>> {
        self.rulings.pop_front()
    }

    /// Failures that await a ruling, or whose ruling awaits collection.
    pub fn cases(&self) -> usize {
        self.parked.len() + self.rulings.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::cause::{Cause, Kind, Misconfiguration};
    use crate::model::time::ms;
    use crate::policy::failures::halt::Halt;

    use crate::model::key::Key;
    use crate::policy::failures::scopes;
    use crate::policy::failures::throttles::Place;
    use crate::policy::failures::ticket::{Outcome, Role};

    use Place::{Ahead, First, Second};
    use Ruling::{Charged, Dead, Free};

    /// A judge, a clock, and jobs that are known by their index.
    struct Court {
        judge: Judge<usize>,
        scopes: Scopes,
        histories: Vec<History>,
        now: Time,
    }

    impl Court {
        fn new() -> Court {
            let now = Time(0) + secs(1000);
            Court {
                judge: Judge::new(2, now),
                scopes: Scopes::new(scopes::Settings {
                    max_outage: secs(600),
                    is_awaited: true,
                }),
                histories: vec![History::default(); 100],
                now,
            }
        }

        /// Every job counts as drawn.
        fn send(&mut self, job: usize) -> Ticket {
            self.now = self.now + ms(50);
            self.scopes.sent(
                &Key::API,
                Role::Request,
                &self.histories[job],
                true,
                self.now,
            )
        }

        fn report(&mut self, job: usize, ticket: &Ticket, outcome: Outcome) -> Option<Place> {
            self.scopes
                .report(ticket, outcome, &mut self.histories[job], self.now)
        }

        fn fail(&mut self, jobs: std::ops::Range<usize>, failure: Failure) -> Vec<Ruling> {
            for job in jobs {
                let ticket = self.send(job);
                self.report(job, &ticket, Outcome::Failed(&failure, ""));
                self.judge.failed(
                    &mut self.scopes,
                    ticket,
                    failure.clone(),
                    self.histories[job],
                    job,
                    self.now,
                );
            }
            self.rulings(Pending::Sends)
        }

        fn pass(&mut self, jobs: std::ops::Range<usize>) -> Vec<Ruling> {
            for job in jobs {
                let ticket = self.send(job);
                self.report(job, &ticket, Outcome::Passed);
            }
            self.rulings(Pending::Sends)
        }

        fn throttle(&mut self, job: usize, seconds: u64) -> Option<Place> {
            let ticket = self.send(job);
            let place = self.refuse(job, &ticket, seconds);
            self.now = self.now + secs(seconds);
            place
        }

        fn refuse(&mut self, job: usize, ticket: &Ticket, seconds: u64) -> Option<Place> {
            let throttled = Outcome::Throttled {
                advice: Some(secs(seconds)),
                cause: &"no".into(),
            };
            self.report(job, ticket, throttled)
        }

        fn halt(&self) -> Option<Halt> {
            self.scopes.halt_all()
        }

        fn rulings(&mut self, pending: Pending) -> Vec<Ruling> {
            self.judge.review(&mut self.scopes, |_| pending, self.now);
            let mut rulings = Vec::new();
            while let Some(Ruled {
                job,
                history,
                ruling,
            }) = self.judge.next_ruling()
            {
                self.histories[job] = history;
                rulings.push(ruling);
            }
            rulings
        }

        fn is_open(&self) -> bool {
            self.scopes.outage(&None, self.now).is_some()
        }
    }

    fn of(fault: Fault) -> Failure {
        Failure::sent(fault, "no")
    }

    #[test]
    fn a_healthy_api_makes_a_failure_the_jobs_own() {
        for (failure, expected) in [
            (of(Fault::Error), vec![Charged, Dead]),
            (of(Fault::Unavailable), vec![Free, Free, Charged, Dead]),
            (of(Fault::Forbidden), vec![Free, Free, Dead]),
            (Failure::unsent(Fault::Unavailable, "no"), vec![Free; 9]),
        ] {
            let mut court = Court::new();
            for ruling in expected {
                assert_eq!(
                    [court.fail(0..1, failure.clone()), court.pass(1..6)].concat(),
                    [ruling],
                    "{failure:?}"
                );
            }
        }
    }

    #[test]
    fn an_error_waits_to_see_whether_it_begins_a_streak() {
        let mut court = Court::new();
        assert_eq!(court.fail(0..9, of(Fault::Error)), []);
        assert_eq!(court.fail(9..10, of(Fault::Error)), [Free; 10]);

        let mut court = Court::new();
        court.fail(0..9, of(Fault::Error));
        assert_eq!(court.rulings(Pending::Nothing), [Charged; 9]);
    }

    #[test]
    fn five_failed_controls_open_the_breaker_and_one_that_passes_ends_the_streak() {
        let mut court = Court::new();
        court.fail(0..14, of(Fault::Error));
        court.pass(14..15);
        court.fail(0..14, of(Fault::Error));
        assert_eq!(court.rulings(Pending::Replies), []);
        assert_eq!(court.pass(15..16), [Charged; 14]);
        court.fail(20..34, of(Fault::Error));
        assert!(!court.is_open());
        court.fail(34..35, of(Fault::Error));
        assert!(court.is_open());
    }

    #[test]
    fn an_unanswered_request_breaks_a_streak() {
        let mut court = Court::new();
        for job in 0..30 {
            court.send(99);
            assert_eq!(court.fail(job..job + 1, of(Fault::Error)), []);
        }
    }

    #[test]
    fn a_lucky_run_in_a_brownout_charges_nobody() {
        let mut court = Court::new();
        court.pass(20..99);
        court.fail(0..9, of(Fault::Unavailable));
        court.pass(9..14);
        for _ in 0..3 {
            assert_eq!(court.fail(0..9, of(Fault::Unavailable)), [Free; 9]);
        }
    }

    #[test]
    fn a_403_that_goes_away_for_nobody_is_the_jobs_own_however_common() {
        for (recovered, ruling) in [(30..31, Dead), (8..9, Free)] {
            let mut court = Court::new();
            court.fail(0..9, of(Fault::Forbidden));
            court.pass(recovered);
            court.now = court.now + LASTING_403;
            assert_eq!(court.fail(0..8, of(Fault::Forbidden)), [ruling; 8]);
        }
    }

    #[test]
    fn an_outage_is_free_until_it_is_overdue() {
        let mut court = Court::new();
        court.pass(99..100);
        assert_eq!(court.fail(0..16, of(Fault::Error)), [Free; 16]);
        court.now = court.now + secs(600);
        assert_eq!(court.fail(16..36, of(Fault::Unavailable)), [Charged; 20]);
        assert!(court.is_open(), "a backlog gets only probes");
        assert_eq!(court.halt(), Some(Halt::Down("no".into())));
        assert_eq!(court.fail(0..2, of(Fault::Error)), [Charged; 2]);
        assert!(!court.is_open() && court.halt().is_none());
    }

    #[test]
    fn bad_credentials_halt_at_once_unless_they_once_worked() {
        let mut court = Court::new();
        assert_eq!(court.fail(0..15, of(Fault::Unauthorized)), [Free; 15]);
        assert_eq!(court.halt(), Some(Halt::Credentials("no".into())));
        court.pass(15..16);
        court.fail(16..40, of(Fault::Unauthorized));
        assert_eq!(court.halt(), None);
        court.now = court.now + secs(15);
        court.fail(40..41, of(Fault::Unauthorized));
        assert!(court.halt().is_some());
    }

    #[test]
    fn an_outage_of_rejections_halts_with_none_dead_and_sooner_with_no_success() {
        for (passes, patience) in [(0, 10), (1, 45)] {
            let mut court = Court::new();
            court.pass(90..90 + passes);
            assert_eq!(court.fail(0..15, of(Fault::Rejected)), []);
            court.now = court.now + secs(patience - 1);
            assert_eq!(
                (court.fail(15..16, of(Fault::Rejected)), court.halt()),
                (vec![], None)
            );
            court.now = court.now + secs(1);
            assert_eq!(court.fail(16..17, of(Fault::Rejected)), [Free; 17]);
            assert_eq!(court.halt(), Some(Halt::Failing("no".into())));
        }
    }

    #[test]
    fn a_streaks_rejections_go_again_once_or_are_dead_with_nothing_to_protect() {
        let mut court = Court::new();
        court.fail(0..10, of(Fault::Rejected));
        assert_eq!(court.pass(10..11), [Free; 10]);
        assert_eq!(court.fail(0..10, of(Fault::Rejected)), [Dead; 10]);

        let mut court = Court::new();
        court.fail(0..20, of(Fault::Retry));
        assert_eq!(court.rulings(Pending::Nothing), [Charged; 20]);
        assert!(!court.is_open());
    }

    #[test]
    fn a_rejection_goes_again_once_if_other_workers_had_the_jobs_that_could_explain_it() {
        let mut court = Court::new();
        for ruling in [Free, Dead] {
            let mut rulings = court.fail(0..9, of(Fault::Rejected));
            court.now = court.now + STALE_AFTER;
            rulings.extend(court.rulings(Pending::Elsewhere));
            rulings.extend(court.pass(9..10));
            assert_eq!(rulings, [ruling; 9]);
        }
    }

    #[test]
    fn the_more_rejections_are_usual_the_longer_their_streak() {
        let mut court = Court::new();
        for first in (0..50).step_by(5) {
            court.fail(first..first + 4, of(Fault::Rejected));
            assert_eq!(court.pass(first + 4..first + 5), [Dead; 4]);
        }
        court.fail(50..90, of(Fault::Rejected));
        assert!(!court.scopes.api().breaker.is_in_a_streak());
        court.fail(90..93, of(Fault::Rejected));
        assert!(court.scopes.api().breaker.is_in_a_streak());
    }

    #[test]
    fn an_expected_reply_ends_an_outage() {
        let mut court = Court::new();
        court.fail(0..15, of(Fault::Unavailable));
        assert!(court.is_open());
        assert_eq!(court.fail(15..16, of(Fault::Hopeless)), [Dead]);
        assert!(!court.is_open());
    }

    #[test]
    fn a_throttle_is_a_jobs_own_only_after_it_has_gone_first_in_vain() {
        let mut court = Court::new();
        // The API is making room for it while the wait shrinks.
        assert_eq!(
            [3, 1, 1].map(|wait| court.throttle(0, wait)),
            [Some(First), Some(First), Some(Second)]
        );
        // In a storm, each is refused.
        assert_eq!(
            [1, 1, 0, 0].map(|job| court.throttle(job, 1)),
            [Some(First), Some(Second), Some(First), Some(Second)]
        );
        court.pass(2..3);
        assert_eq!(court.throttle(0, 1), None);
    }

    #[test]
    fn a_success_just_before_a_storm_does_not_make_its_throttles_a_jobs_own() {
        let mut court = Court::new();
        let overtaken = court.send(0);
        court.pass(1..2);
        let first = court.refuse(0, &overtaken, 0);
        assert_eq!(first, Some(Ahead));
        assert_eq!(
            [0; 6].map(|job| court.throttle(job, 1)),
            [
                Some(First),
                None,
                Some(First),
                Some(Second),
                Some(First),
                Some(Second)
            ]
        );
    }

    #[test]
    fn a_fault_in_the_set_up_stops_a_run_though_another_failure_came_first() {
        let mut court = Court::new();
        let said = Cause::new(Kind::Connection(Misconfiguration::ClientCertificate), "no");
        court.fail(0..1, Failure::sent(Fault::Unavailable, "connection reset"));
        court.fail(1..2, Failure::sent(Fault::Unavailable, said.clone()));
        assert_eq!(court.halt(), Some(Halt::Failing(said)));
    }

    #[test]
    fn a_second_error_waits_for_untried_jobs_and_for_no_open_request() {
        let mut court = Court::new();
        court.fail(0..1, of(Fault::Error));
        assert_eq!(court.pass(1..2), [Charged]);
        assert_eq!(court.fail(0..1, of(Fault::Error)), []);
        assert_eq!(court.rulings(Pending::Replies), [Dead]);
    }

    #[test]
    fn a_403_that_others_get_past_kills_nobody_until_that_is_long_ago() {
        let mut court = Court::new();
        court.pass(50..99);
        court.fail(0..5, of(Fault::Forbidden));
        for job in 1..5 {
            court.pass(job..job + 1);
            court.pass(10 * job..10 * job + 9);
            assert_eq!(court.fail(0..1, of(Fault::Forbidden)), [Free]);
        }
        court.now = court.now + PASSING_403;
        assert_eq!(court.fail(0..1, of(Fault::Forbidden)), [Dead]);
    }

    #[test]
    fn a_403_takes_longer_to_kill_while_other_jobs_begin_to_get_it() {
        let mut court = Court::new();
        court.fail(0..4, of(Fault::Forbidden));
        for (job, ruling) in [(10, Free), (20, Free), (30, Dead)] {
            court.now = court.now + secs(10);
            court.pass(job + 5..job + 6);
            court.fail(job..job + 4, of(Fault::Forbidden));
            assert_eq!(court.fail(0..1, of(Fault::Forbidden)), [ruling]);
        }
    }
}
