//! One job's or one tenant's trouble costs the others nothing, and every run ends.

use std::time::Duration;

use tokio::time::sleep;

use super::api::Script;
use super::fleet::Fleet;
use super::queue::FakeSqs;
use super::{promises, simulate};
use crate::engine::worker::Stop;
use crate::model::record::Ending;
use crate::model::time::{ms, secs};
use crate::policy::failures::halt::Halt;

fn job(tenant: Option<usize>, refusal: Option<u16>) -> Script {
    Script {
        duration: ms(20),
        tenant,
        refusal,
        ..Script::default()
    }
}

fn requests(fleet: &Fleet) -> usize {
    fleet.api.0.lock().arrivals.len()
}

fn dead(fleet: &Fleet) -> usize {
    fleet
        .api
        .0
        .lock()
        .results
        .iter()
        .filter(|(_, result)| result.outcome == Ending::Dead)
        .count()
}

async fn finishes_good_jobs(fleet: &Fleet, within: Duration) {
    _ = tokio::time::timeout(within, fleet.run_file()).await;
    promises::good_jobs_are_done(fleet, within).unwrap();
}

#[test]
fn one_bad_endpoint_of_a_hundred_tenants_holds_up_no_other_call() {
    simulate(1, async {
        let fleet = Fleet::new("50/s", 100);
        fleet.enqueue((0..1000).map(|n| job(Some(n % 100), (n / 100 == 2).then_some(500))));
        finishes_good_jobs(&fleet, secs(32)).await;
    });
}

#[test]
fn one_bad_tenant_in_ten_holds_up_no_other() {
    simulate(1, async {
        let fleet = Fleet::new("50/s", 100);
        fleet.enqueue((0..1000).map(|n| job(Some(n % 100), (n % 100 < 10).then_some(503))));
        finishes_good_jobs(&fleet, secs(32)).await;
    });
}

#[test]
fn twenty_bad_tenants_at_the_head_of_a_queue_hold_up_no_other() {
    for seed in 0..4 {
        simulate(seed, async {
            let mut fleet = Fleet::new("50/s", 100);
            fleet.enqueue((0..1400).map(|n| job(Some(n / 50), (n < 1000).then_some(503))));
            fleet.start(1);
            sleep(secs(60)).await;
            promises::good_jobs_are_done(&fleet, secs(60)).unwrap();
        });
    }
}

#[test]
fn two_tenants_whose_requests_hang_leave_slots_to_the_others() {
    simulate(1, async {
        let fleet = Fleet::new("100/s", 100);
        let script = |n: usize| match n % 10 {
            tenant @ 0..2 => Script {
                duration: secs(600),
                is_unwanted: true,
                ..job(Some(tenant), None)
            },
            tenant => job(Some(tenant), None),
        };
        fleet.enqueue((0..1000).map(script));
        finishes_good_jobs(&fleet, secs(12)).await;
    });
}

#[test]
fn tenants_that_are_all_well_use_every_slot() {
    simulate(1, async {
        let fleet = Fleet::new("unlimited", 20);
        fleet.enqueue((0..200).map(|n| Script {
            duration: secs(1),
            ..job(Some(n % 2), None)
        }));
        finishes_good_jobs(&fleet, secs(11)).await;
    });
}

#[test]
fn a_lone_tenant_comes_out_of_an_outage_as_fast_as_no_tenant() {
    for (tenant, tasks) in [(None, 0), (Some(0), 0), (Some(0), 1)] {
        simulate(1, async {
            let mut fleet = Fleet::new("50/s", 100);
            fleet.enqueue((0..1000).map(|_| job(tenant, None)));
            fleet.api.trouble(secs(2)..secs(10), 503, 1.0);
            fleet.start(tasks);
            if tasks == 0 {
                fleet.run_file().await;
            } else {
                fleet.drained(secs(60)).await;
            }
            promises::good_jobs_are_done(&fleet, secs(33)).unwrap();
        });
    }
}

/// One tenant at 4/s, whose 800 jobs have been given their places.
async fn with_a_backlog() -> Fleet {
    let mut fleet = Fleet::new("50/s", 100);
    fleet
        .limits
        .tenants
        .rates
        .insert(None, "4/s".parse().unwrap());
    fleet.urgent = Some(FakeSqs::second());
    fleet.enqueue((0..800).map(|_| Script {
        is_unwanted: true,
        ..job(Some(0), None)
    }));
    fleet.start(1);
    sleep(secs(10)).await;
    fleet
}

#[test]
fn urgent_jobs_pass_their_own_tenants_backlog() {
    simulate(1, async {
        let fleet = with_a_backlog().await;
        fleet.enqueue((0..40).map(|_| Script {
            is_urgent: true,
            ..job(Some(0), None)
        }));
        sleep(secs(15)).await;
        promises::good_jobs_are_done(&fleet, secs(25)).unwrap();
    });
}

#[test]
fn a_tenants_next_batch_does_not_wait_for_a_cancelled_one() {
    simulate(1, async {
        let mut fleet = with_a_backlog().await;
        fleet.cancel().await;
        fleet.enqueue((0..80).map(|_| job(Some(0), None)));
        sleep(secs(35)).await;
        promises::good_jobs_are_done(&fleet, secs(45)).unwrap();
    });
}

#[test]
fn a_few_forbidden_rows_at_the_end_are_dead_within_thirty_seconds() {
    for (tenant, rows) in [(None, 1), (None, 9), (Some(0), 2)] {
        simulate(1, async {
            let fleet = Fleet::new("50/s", 100);
            fleet.enqueue((0..50 + rows).map(|n| job(tenant, (n >= 50).then_some(403))));
            assert!(matches!(fleet.run_file().await, Stop::Drained));
            assert!(dead(&fleet) == rows && fleet.began.elapsed() < secs(32));
        });
    }
}

#[test]
fn a_wrong_key_stops_a_run_soon_however_many_jobs_or_tenants_carry_it() {
    for (jobs, has_tenants, within) in [(3000, true, 20), (3000, false, 2), (2, false, 5)] {
        simulate(1, async {
            let fleet = Fleet::new("400/s", 100);
            fleet.enqueue((0..jobs).map(|n| job(has_tenants.then_some(n), Some(401))));
            assert!(matches!(
                fleet.run_file().await,
                Stop::Halted(Halt::Credentials(_))
            ));
            assert!(
                requests(&fleet) < 50 && dead(&fleet) == 0 && fleet.began.elapsed() < secs(within)
            );
        });
    }
}

#[test]
fn a_last_job_that_is_always_throttled_ends_the_run_after_the_longest_outage() {
    for (tenant, is_proxied) in [(None, false), (Some(0), false), (None, true)] {
        simulate(1, async {
            let mut fleet = Fleet::new("20/s", 1);
            fleet.settings.max_outage = secs(100);
            fleet.is_proxied = is_proxied;
            fleet.enqueue((0..20).map(|n| job(tenant, (n == 19).then_some(429))));
            let stop = tokio::time::timeout(secs(200), fleet.run_file()).await;
            assert!(matches!(stop, Ok(Stop::Halted(_))), "{stop:?}");
            assert!(dead(&fleet) == 0 && fleet.began.elapsed() > secs(100));
        });
    }
}

#[test]
fn two_tenants_of_eight_jobs_outlive_an_outage() {
    simulate(1, async {
        let mut fleet = Fleet::new("20/s", 100);
        fleet.enqueue((0..16).map(|n| job(Some(n % 2), None)));
        fleet.api.outage(secs(120), 500);
        fleet.start(1);
        assert!(fleet.drained(secs(300)).await);
        promises::only_its_own_failures_count(&fleet, |_| true, 0).unwrap();
    });
}

#[test]
fn a_proxied_call_that_is_always_throttled_lets_its_tenants_others_pass() {
    for seed in 0..3 {
        simulate(seed, async {
            let mut fleet = Fleet::new("30/s", 100);
            fleet.is_proxied = true;
            fleet.enqueue((0..200).map(|n| job(Some(0), (n == 34).then_some(429))));
            finishes_good_jobs(&fleet, secs(12)).await;
        });
    }
}
