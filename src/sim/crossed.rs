//! Every kind of trouble, met in every way that a job can be sent. The outcome must not depend on the way.

use std::time::Duration;

use tokio::time::sleep;

use super::api::{NO_REPLY, Network, Script};
use super::fleet::Fleet;
use super::promises::{self, Verdict};
use super::queue::FakeSqs;
use crate::engine::worker::Stop;
use crate::http::requests::Bulk;
use crate::model::time::{ms, secs};

const JOBS: usize = 200;

/// The features that a seed turns on.
#[derive(Clone, Copy, Debug)]
pub struct Way {
    pub pages: u32,
    /// The most jobs in a request.
    pub bulk: usize,
    pub has_urgent: bool,
    pub has_cancel: bool,
}

impl Way {
    /// A file has no urgent jobs and no cancel, and a job that makes its own calls has no pages of ours and no bulk.
    pub fn drawn(fleet: &mut Fleet, is_file: bool) -> Way {
        let sometimes = || fastrand::u8(..3) == 0;
        let is_proxied = sometimes();
        let pages = if !is_proxied && sometimes() { 2 } else { 1 };
        let is_bulk = !is_proxied && pages == 1 && sometimes();
        let way = Way {
            pages,
            bulk: if is_bulk { fastrand::usize(2..6) } else { 1 },
            has_urgent: !is_file && sometimes(),
            has_cancel: !is_file && sometimes(),
        };
        fleet.api.0.lock().has_pages = way.pages > 1;
        if is_bulk {
            fleet.settings.bulk = way.bulk;
            let mut books = fleet.api.0.lock();
            books.bulk = Some(Bulk {
                answers: "".parse().ok(),
                key: fastrand::bool().then(|| "/n".parse().unwrap()),
                ..Bulk::default()
            });
            books.is_idempotent = true;
            books.rows_spoil = fastrand::bool();
        }
        fleet.is_proxied = is_proxied;
        fleet.urgent = way.has_urgent.then(FakeSqs::second);
        way
    }

    /// Makes some of the good jobs urgent, and some unwanted.
    pub fn apply(self, script: Script) -> Script {
        let by_chance = |is_on: bool| is_on && script.refusal.is_none() && fastrand::u8(..10) == 0;
        Script {
            is_urgent: by_chance(self.has_urgent),
            is_unwanted: by_chance(self.has_cancel),
            ..script
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Trouble {
    /// Sixty rows in a row get 500.
    Block,
    /// Two rows, and the very last, get 403.
    Forbidden,
    /// Four rows in five get 404.
    Missing,
    /// One row always gets 429.
    Hot,
    /// For eight seconds this share of all requests gets this status.
    Spell(u16, f64),
}

pub async fn scenario(plant: fn(&mut Fleet)) -> Verdict {
    let per_second = fastrand::u32(15..40);
    let tasks = fastrand::usize(..3);
    let mut fleet = Fleet::new(&format!("{per_second}/s"), 100);
    fleet.settings.max_attempts = 3;
    fleet.settings.backoff.first = ms(200);
    fleet.api.0.lock().network = Network::drawn();
    let way = Way::drawn(&mut fleet, tasks == 0);
    // One process makes up for a stall at the socket. A fleet can only count it.
    fleet.api.0.lock().stalls =
        (tasks == 0).then(|| (fastrand::usize(20..60), ms(fastrand::u64(..200))));
    let status = fastrand::choice([500, 502, 503, NO_REPLY]).unwrap();
    let troubles = [
        Trouble::Block,
        Trouble::Forbidden,
        Trouble::Hot,
        Trouble::Missing,
        Trouble::Spell(404, 1.0),
        Trouble::Spell(status, 1.0),
        Trouble::Spell(502, 0.8),
        Trouble::Spell(429, 1.0),
    ];
    let trouble = fastrand::choice(troubles).unwrap();
    // When a tenant has one job, that job's 403 or 429 cannot be told from its key's or its limit's.
    let most_tenants = if matches!(trouble, Trouble::Forbidden | Trouble::Hot) {
        5
    } else {
        JOBS
    };
    let tenants = fastrand::choice([0, 1, 5, most_tenants]).unwrap();
    if tenants > 0 && fastrand::bool() {
        fleet
            .limits
            .tenants
            .rates
            .insert(None, "100/s".parse().unwrap());
    }
    plant(&mut fleet);

    let first_bad = fastrand::usize(20..70);
    let is_missing: Vec<_> = (0..JOBS)
        .map(|job| job > 0 && fastrand::u8(..5) > 0)
        .collect();
    let refusal = |job: usize| match trouble {
        Trouble::Missing => is_missing[job].then_some(404),
        Trouble::Block => (first_bad..first_bad + 60).contains(&job).then_some(500),
        Trouble::Forbidden => [first_bad, first_bad + 1, JOBS - 1]
            .contains(&job)
            .then_some(403),
        Trouble::Hot => (job == first_bad).then_some(429),
        Trouble::Spell(..) => None,
    };
    let duration = ms(fastrand::choice([20, 2500]).unwrap());
    fleet.enqueue((0..JOBS).map(|job| {
        way.apply(Script {
            duration,
            refusal: refusal(job),
            tenant: job.checked_rem(tenants),
            ..Script::default()
        })
    }));
    if let Trouble::Spell(status, share) = trouble {
        let start = ms(fastrand::u64(1000..3000));
        fleet.api.trouble(start..start + secs(8), status, share);
    }

    let bound = (secs(2 * JOBS as u64) / per_second + duration) * way.pages + secs(45);
    let ending = if tasks == 0 {
        run(&fleet, bound + secs(40)).await
    } else {
        serve(&mut fleet, tasks, way).await
    };
    let mut verdict = promises::the_limit_holds(&fleet)
        .and(promises::each_has_its_own_answer(&fleet))
        .and(promises::good_jobs_are_done(&fleet, bound))
        .and(promises::only_its_own_failures_count(
            &fleet,
            |job| refusal(job).is_none(),
            // The last 500s of a spell look like their jobs' own, and so does a brownout's failure among lucky passes.
            u32::from(matches!(
                trouble,
                Trouble::Spell(500, _) | Trouble::Spell(_, ..1.0)
            )),
        ))
        .and(promises::a_spell_charges_few(&fleet, |job| {
            refusal(job).is_none()
        }))
        .and(promises::a_cancel_takes_effect(&fleet))
        .and(ending);
    if tasks > 0 {
        verdict = verdict.and(promises::the_next_batch_uses_the_limit(&fleet).await);
    }
    verdict.map_err(|broken| {
        format!(
            "{broken} ({tasks} tasks at {per_second}/s, {tenants} tenants, {duration:?}, {trouble:?}, {way:?}, proxied: {})",
            fleet.is_proxied
        )
    })
}

async fn run(fleet: &Fleet, patience: Duration) -> Verdict {
    match tokio::time::timeout(patience, fleet.run_file()).await {
        Ok(Stop::Drained) => promises::no_job_is_lost(fleet),
        ending => Err(format!("promise 3: the run ended as {ending:?}")),
    }
}

/// A service's last bad jobs end only after `max_outage`.
async fn serve(fleet: &mut Fleet, tasks: usize, way: Way) -> Verdict {
    fleet.settings.max_outage = secs(200);
    fleet.start(tasks);
    if way.has_cancel {
        sleep(ms(fastrand::u64(..4000))).await;
        fleet.cancel().await;
    }
    match fleet.drained(secs(1000)).await {
        true => promises::no_job_is_lost(fleet),
        false => Err("promise 3: the fleet never ended".into()),
    }
}
