//! Jobs in bulk, with every other feature and fault that they can meet.

use std::ops::Range;

use tokio::time::{sleep, timeout};

use super::api::{Network, Script};
use super::chaos::{self, FAULTS, Fault};
use super::crossed::Way;
use super::fleet::Fleet;
use super::promises::{self, Verdict};
use super::queue::FakeSqs;
use super::simulate;
use crate::engine::worker::Stop;
use crate::http::requests::Bulk;
use crate::model::record::Ending;
use crate::model::time::{ms, secs};
use crate::policy::limits::quota::{Quota, Unit};
use crate::policy::limits::rate::Rate;

const JOBS: usize = 400;

fn drawn(is_file: bool) -> (Fleet, Way) {
    let mut fleet = Fleet::new(&format!("{}/s", fastrand::u8(2..12)), 30);
    let sometimes = || fastrand::u8(..3) == 0;
    fleet.settings.bulk = fastrand::choice([1, 2, 7, 25, 100]).unwrap();
    fleet.settings.max_attempts = 5;
    let key = fastrand::bool().then(|| "/n".parse().unwrap());
    fleet.api.0.lock().bulk = Some(Bulk {
        answers: "".parse().ok(),
        key,
        ..Bulk::default()
    });
    fleet.api.0.lock().network = Network::drawn();
    fleet.api.0.lock().is_idempotent = true;
    let way = Way {
        pages: 1,
        has_urgent: !is_file && sometimes(),
        has_cancel: !is_file && sometimes(),
    };
    fleet.urgent = way.has_urgent.then(FakeSqs::second);
    let tenants = fastrand::choice([0, 0, 1, 4, 40]).unwrap();
    if tenants > 0 && fastrand::bool() {
        fleet
            .limits
            .tenants
            .rates
            .insert(None, "2/s".parse().unwrap());
    }
    if sometimes() {
        fleet.limits.quotas.push(Quota {
            unit: Unit::Cost,
            rate: Rate {
                count: 60,
                period: secs(3),
            },
        });
    }
    let duration = ms(fastrand::choice([20, 2500]).unwrap());
    fleet.enqueue((0..JOBS).map(|job| {
        let refusal = [(50, 400), (51, 404), (52, 500)]
            .into_iter()
            .find(|(bad, _)| job % 200 == *bad);
        way.apply(Script {
            duration,
            refusal: refusal.map(|(_, status)| status),
            tenant: job.checked_rem(tenants),
            ..Script::default()
        })
    }));
    (fleet, way)
}

async fn scenario(plant: fn(&mut Fleet)) -> Verdict {
    let tasks = fastrand::usize(..4);
    let (mut fleet, way) = drawn(tasks == 0);
    plant(&mut fleet);
    let mut faults = Vec::new();
    let has_ended = if tasks == 0 {
        // An outage from the very first request is rightly taken for a typo.
        let start = ms(fastrand::u64(2500..5000));
        fleet.api.trouble(
            start..start + ms(fastrand::u64(..8000)),
            fastrand::choice([429, 503]).unwrap(),
            1.0,
        );
        match timeout(secs(3000), fleet.run_file()).await {
            Ok(Stop::Drained) => true,
            ending => return Err(format!("promise 3: the run ended as {ending:?}")),
        }
    } else {
        fleet.start(tasks);
        // An emptied table forgets quotas and tenants' sends.
        faults.extend(
            (0..fastrand::u8(..4))
                .filter_map(|_| fastrand::choice(FAULTS))
                .filter(|fault| *fault != Fault::TableEmptied),
        );
        for fault in &faults {
            sleep(ms(fastrand::u64(..3000))).await;
            chaos::inflict(*fault, &mut fleet);
        }
        if way.has_cancel {
            fleet.cancel().await;
        }
        fleet.drained(secs(3000)).await
    };
    let is_good = |job: usize| !(50..53).contains(&(job % 200));
    let verdict = each_has_its_own_answer(&fleet)
        .and(promises::the_limit_holds(&fleet))
        .and(if has_ended {
            Ok(())
        } else {
            Err("promise 3: jobs are left".into())
        })
        .and(promises::no_job_is_lost(&fleet))
        .and(promises::only_its_own_failures_count(&fleet, is_good, 3))
        .and(promises::a_cancel_takes_effect(&fleet));
    verdict.map_err(|broken| {
        format!(
            "{broken} ({tasks} tasks, {} in bulk, {faults:?}, {way:?})",
            fleet.settings.bulk
        )
    })
}

fn each_has_its_own_answer(fleet: &Fleet) -> Verdict {
    let books = fleet.api.0.lock();
    for (_, result) in &books.results {
        let job: usize = result.key.parse().unwrap();
        let refusal = books.scripts[job].refusal;
        let own = format!(r#"{{"n":{job},"status":{}}}"#, refusal.unwrap_or(200));
        let is_right = match (&result.body, result.outcome) {
            (body, Ending::Done) => {
                refusal.is_none() && body.as_ref().is_some_and(|body| body.get() == own)
            }
            (body, Ending::Dead) => body.as_ref().is_none_or(|body| body.get() == own),
        };
        if !is_right {
            return Err(format!("job {job} has the answer {:?}", result.body));
        }
    }
    Ok(())
}

fn failures(seeds: Range<u64>, plant: fn(&mut Fleet)) -> Vec<String> {
    chaos::failures_of(seeds, |seed| simulate(seed, scenario(plant)))
}

#[test]
fn the_promises_hold_in_bulk() {
    chaos::check_seeds("0..100", |seeds| failures(seeds, |_| {}));
}

#[test]
fn answers_that_change_places_are_caught() {
    let failures = failures(0..6, |fleet| fleet.api.0.lock().shuffles_unasked = true);
    assert!(
        failures
            .iter()
            .any(|broken| broken.contains("has the answer"))
    );
}

#[test]
fn requests_are_full_from_a_backlog_and_a_lone_job_waits_a_second() {
    // Tenants' jobs wait in the queue for their turns, and a request's worth may come back to several tasks.
    for (tenants, least_filled) in [(0, 0.95), (4, 0.75)] {
        simulate(0, async {
            let mut fleet = Fleet::new("5/s", 30);
            fleet.settings.bulk = 50;
            fleet.api.0.lock().bulk = Some(Bulk::default());
            fleet.enqueue((0..6000_usize).map(|job| Script {
                tenant: job.checked_rem(tenants),
                ..Script::default()
            }));
            fleet.start(2);
            assert!(fleet.drained(secs(35)).await);
            let requests = fleet.api.0.lock().arrivals.len();
            assert!(
                6000.0 / (50 * requests) as f64 >= least_filled,
                "{requests}"
            );

            sleep(secs(5)).await;
            fleet.enqueue([Script::default()].into_iter());
            sleep(ms(1700)).await;
            assert_eq!(fleet.api.0.lock().arrivals.len(), requests + 1);
        });
    }
}
