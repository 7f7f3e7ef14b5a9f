//! A distant API whose failures are mixed, and batches with bad rows in them.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::api::{Bucket, NO_REPLY, Network, Script};
use super::fleet::Fleet;
use super::promises::{self, Verdict, share_used};
use super::simulate;
use super::workloads::{jobs, two_to_three_seconds};
use crate::engine::worker::Stop;
use crate::model::record::Ending;
use crate::model::time::{ms, secs};
use crate::policy::failures::halt::Halt;

/// What a block of up to 300 bad rows may cost the good ones, beyond the bad rows' own requests.
const CROSSING: Duration = secs(30);
/// On SQS the rows that were set aside come back in a block, which each task must cross again.
const CROSSING_ON_SQS: Duration = secs(300);

fn quick(count: usize) -> impl Iterator<Item = Script> {
    jobs(count, |_| ms(50))
}

fn bad(count: usize, status: u16) -> impl Iterator<Item = Script> {
    quick(count).map(move |script| Script {
        refusal: Some(status),
        ..script
    })
}

fn dead(fleet: &Fleet) -> usize {
    let books = fleet.api.0.lock();
    books
        .results
        .iter()
        .filter(|(_, result)| result.outcome == Ending::Dead)
        .count()
}

/// A seed's batch with a block of bad rows, drained from a file or by a fleet.
pub async fn bad_rows(plant: fn(&mut Fleet)) -> Verdict {
    let per_second = fastrand::u32(10..40);
    let tasks = fastrand::usize(..4);
    let mut fleet = Fleet::new(&format!("{per_second}/s"), 60);
    fleet.api.0.lock().network = Network::drawn();

    plant(&mut fleet);

    let status = fastrand::choice([403, 404, 500, 503, NO_REPLY]).unwrap();
    // A longer block of 403s stops a `run`, as a revoked key does.
    let block = fastrand::usize(
        1..if status == 403 && tasks == 0 {
            140
        } else {
            300
        },
    );
    let before = fastrand::usize(1..60);
    let after = fastrand::usize(1..200);
    fleet.enqueue(quick(before).chain(bad(block, status)).chain(quick(after)));
    // Retries have every other turn, so they can double the time of the jobs' first tries.
    let free_repeats = if status == NO_REPLY { block } else { 0 };
    let first_tries = secs((before + block + free_repeats + after) as u64) / per_second;
    let bound = first_tries * 2
        + if tasks == 0 {
            CROSSING
        } else {
            CROSSING_ON_SQS
        };
    fleet.start(tasks);
    let good_are_done = async {
        while promises::good_jobs_are_done(&fleet, bound).is_err() {
            sleep(secs(1)).await;
        }
    };
    tokio::select! {
        biased;
        _ = fleet.run_file(), if tasks == 0 => {}
        () = good_are_done => {}
        () = sleep(bound) => {}
    }
    let verdict =
        promises::the_limit_holds(&fleet).and(promises::good_jobs_are_done(&fleet, bound));
    verdict.map_err(|broken| {
        format!(
            "{broken} ({tasks} tasks at {per_second}/s: {before} good, {block} x \
        {status}, {after} good)"
        )
    })
}

#[test]
fn the_limit_holds_and_is_used_at_a_distance_as_tasks_join_one_by_one() {
    for is_http2 in [false, true] {
        simulate(1, async {
            let mut fleet = Fleet::new("25/s", 100);
            fleet.api.0.lock().network = Network {
                round_trip: ms(100),
                jitter: ms(2),
                is_http2,
            };
            fleet.enqueue(jobs(1200, two_to_three_seconds));
            for _ in 0..6 {
                fleet.start(1);
                sleep(secs(6)).await;
            }
            promises::the_limit_holds(&fleet)
                .and(promises::the_limit_is_used(&fleet, 2..36))
                .unwrap();
        });
    }
}

#[test]
fn a_tenants_looser_rate_does_not_slow_the_opening_of_connections() {
    for is_proxied in [false, true] {
        simulate(1, async {
            let mut fleet = Fleet::new("30/s", 100);
            let rates = &mut fleet.limits.tenants.rates;
            rates.insert(None, "100/s".parse().unwrap());
            fleet.is_proxied = is_proxied;
            fleet.api.0.lock().network.round_trip = ms(100);
            fleet.enqueue(jobs(300, two_to_three_seconds).map(|script| Script {
                tenant: Some(0),
                ..script
            }));
            fleet.run_file().await;
            let used = promises::the_limit_is_used(&fleet, 1..8);
            assert_eq!(used, Ok(()), "proxied: {is_proxied}");
        });
    }
}

#[test]
fn no_good_job_dies_of_a_brownout_or_of_flapping() {
    let troubles: [fn(&Fleet); 4] = [
        |fleet| fleet.api.trouble(secs(2)..secs(120), 503, 0.9),
        |fleet| fleet.api.trouble(secs(2)..secs(120), 403, 0.6),
        |fleet| fleet.api.flap(secs(3), secs(2), 30, 502),
        |fleet| fleet.api.flap(secs(100), secs(5), 3, 500),
    ];
    for (seed, trouble) in (0..).zip(troubles) {
        simulate(seed, async {
            let mut fleet = Fleet::new("20/s", 100);
            fleet.enqueue(jobs(1000, two_to_three_seconds));
            fleet.start(1);
            sleep(secs(5)).await;
            trouble(&fleet);
            assert!(fleet.drained(secs(900)).await);
            assert_eq!(dead(&fleet), 0, "trouble {seed}");
        });
    }
}

#[test]
fn jobs_that_have_failed_once_outlive_an_outage() {
    simulate(1, async {
        let mut fleet = Fleet::new("100/s", 100);
        fleet.settings.backoff.first = secs(3);
        let flaky = quick(100).zip([1, 0].into_iter().cycle());
        fleet.enqueue(flaky.map(|(script, failures)| Script { failures, ..script }));
        fleet.api.trouble(ms(1300)..secs(22), 503, 1.0);
        assert!(matches!(fleet.run_file().await, Stop::Drained));
        assert_eq!(dead(&fleet), 0);
    });
}

#[test]
fn rows_that_are_404_anyway_do_not_hide_a_revoked_key() {
    simulate(1, async {
        let fleet = Fleet::new("30/s", 100);
        fleet.enqueue(quick(60));
        (0..60).for_each(|_| fleet.enqueue(bad(7, 403).chain(bad(1, 404))));
        assert!(matches!(
            fleet.run_file().await,
            Stop::Halted(Halt::Credentials(_))
        ));
        let books = fleet.api.0.lock();
        assert!(
            books
                .results
                .iter()
                .all(|(_, result)| result.status != Some(403))
        );
    });
}

#[test]
fn a_job_that_is_always_throttled_pauses_the_others_twice_and_dies() {
    simulate(1, async {
        let fleet = Fleet::new("30/s", 100);
        fleet.enqueue(quick(20).chain(bad(1, 429)).chain(quick(580)));
        fleet.run_file().await;
        // The limit needs 20.4 s, and each pause one more.
        promises::good_jobs_are_done(&fleet, secs(24)).unwrap();
        assert_eq!(dead(&fleet), 1);
    });
}

#[test]
fn a_distant_job_that_is_always_throttled_pauses_the_others_twice_too() {
    for is_proxied in [false, true] {
        simulate(1, async {
            let mut fleet = Fleet::new("30/s", 100);
            fleet.is_proxied = is_proxied;
            fleet.api.0.lock().network.round_trip = ms(100);
            fleet.enqueue(quick(20).chain(bad(1, 429)).chain(quick(580)));
            fleet.run_file().await;
            let arrivals = fleet.api.0.lock().arrivals[..600].to_vec();
            let pauses = arrivals
                .windows(2)
                .filter(|pair| pair[1] - pair[0] >= secs(1));
            assert_eq!((pauses.count(), dead(&fleet)), (2, 1));
        });
    }
}

#[test]
fn large_jobs_get_through_a_limit_on_tokens_at_any_distance() {
    for seed in 0..120 {
        simulate(seed, async {
            let (rate, small) =
                fastrand::choice([("200/s", 30), ("50/s", 100), ("50/s", 300)]).unwrap();
            let mut fleet = Fleet::new(rate, 100);
            fleet.settings.max_attempts = 1;
            fleet.is_proxied = fastrand::bool();
            let grain = fastrand::choice([ms(1), secs(1)]).unwrap();
            fleet.api.0.lock().bucket = Some(Bucket::new(3000, grain));
            fleet.api.0.lock().network = Network::drawn();
            let tenant = fastrand::bool().then_some(0);
            let duration = fastrand::choice([ms(50), secs(2)]).unwrap();
            fleet.enqueue((0..12_000 / small).map(|_| Script {
                duration,
                tenant,
                tokens: if fastrand::u32(..3000) < small {
                    fastrand::u32(1000..=3000)
                } else {
                    small
                },
                ..Script::default()
            }));
            fleet.run_file().await;
            assert_eq!(
                promises::good_jobs_are_done(&fleet, secs(60)),
                Ok(()),
                "seed {seed}"
            );
        });
    }
}

#[test]
fn stray_throttles_do_not_wear_the_rate_down() {
    for (seed, rate) in (0..6).zip(["20/s", "1200/m"].into_iter().cycle()) {
        simulate(seed, async {
            let mut fleet = Fleet::new(rate, 100);
            fleet.settings.max_attempts = 1;
            fleet.shares_table = seed < 2;
            fleet.api.trouble(secs(0)..secs(3600), 429, 0.05);
            fleet.enqueue(quick(12_000));
            fleet.start(1);
            sleep(secs(900)).await;
            // The pauses alone take half of the time.
            let used = share_used(&fleet, 600..900);
            assert!(used > 0.4, "{rate}, seed {seed}: {used}");
        });
    }
}

#[test]
fn half_of_the_rows_being_bad_holds_the_rest_to_half_of_the_limit_at_worst() {
    simulate(1, async {
        let mut fleet = Fleet::new("20/s", 100);
        fleet.settings.max_outage = secs(200);
        (0..500).for_each(|_| fleet.enqueue(bad(1, 503).chain(quick(1))));
        assert!(matches!(fleet.run_file().await, Stop::Drained));
        promises::good_jobs_are_done(&fleet, secs(105)).unwrap();
    });
}

#[test]
fn good_rows_behind_a_long_block_wait_only_for_its_requests() {
    // One try of every job takes 22 s, and retries have every other turn. A lost request is repeated once.
    let cases = [(500, secs(45)), (NO_REPLY, secs(80))];
    for (seed, (status, bound)) in (0..6).zip(cases.into_iter().cycle()) {
        simulate(seed, async {
            let fleet = Fleet::new("18/s", 60);
            fleet.enqueue(quick(47).chain(bad(293, status)).chain(quick(44)));
            _ = timeout(bound, fleet.run_file()).await;
            promises::good_jobs_are_done(&fleet, bound).unwrap();
        });
    }
}

#[test]
fn the_very_last_row_is_drawn_from_behind_a_block() {
    simulate(1, async {
        let fleet = Fleet::new("30/s", 60);
        fleet.enqueue(quick(20).chain(bad(3000, 503)).chain(quick(1)));
        _ = timeout(secs(10), fleet.run_file()).await;
        promises::good_jobs_are_done(&fleet, secs(10)).unwrap();
    });
}

#[test]
fn a_service_gives_up_on_a_throttled_job_only_if_no_other_is_throttled() {
    // The first job is refused while the others pass. Any that follow it are refused too.
    for (hot, expected) in [(1, 1), (3, 0)] {
        simulate(1, async {
            let mut fleet = Fleet::new("10/s", 60);
            fleet.settings.max_outage = secs(100);
            fleet.api.0.lock().network.round_trip = ms(250);
            fleet.enqueue(quick(20).chain(bad(1, 429)).chain(quick(2)));
            fleet.start(1);
            sleep(secs(30)).await;
            fleet.enqueue(bad(hot - 1, 429));
            sleep(secs(60)).await;
            assert_eq!(dead(&fleet), 0);
            sleep(secs(300)).await;
            assert_eq!(dead(&fleet), expected, "{hot} jobs");
        });
    }
}

#[test]
fn a_storm_that_outlasts_max_outage_kills_none_of_a_tenants_backlog() {
    for (seed, backlog) in [(0, 10), (1, 200)] {
        simulate(seed, async {
            let mut fleet = Fleet::new("10/s", 60);
            fleet.settings.max_outage = secs(100);
            fleet.api.0.lock().accounts.entry(0).or_default().refusal = Some(429);
            for (tenant, count) in [(0, backlog), (1, 300)] {
                let tenant = Some(tenant);
                fleet.enqueue(quick(count).map(|script| Script { tenant, ..script }));
            }
            fleet.start(3);
            sleep(secs(600)).await;
            assert_eq!(dead(&fleet), 0, "{backlog} jobs");
        });
    }
}

#[test]
fn a_403_that_lasts_a_few_seconds_kills_no_job_and_takes_few_requests() {
    simulate(1, async {
        let fleet = Fleet::new("20/s", 60);
        fleet.enqueue(quick(20).chain(bad(1, 403)).chain(quick(300)));
        let mend = async {
            sleep(secs(8)).await;
            fleet.api.0.lock().scripts[20].refusal = None;
        };
        tokio::join!(fleet.run_file(), mend);
        assert_eq!(dead(&fleet), 0);
        assert!(fleet.api.0.lock().arrivals.len() <= 323);
    });
}

#[test]
fn a_silent_queue_strands_few_of_the_jobs_that_are_being_handed_back() {
    simulate(1, async {
        let mut fleet = Fleet::new("5/s", 60);
        fleet.queue_settings.lease = secs(300);
        // Jobs are fetched to draw from, and are spare ten seconds later.
        fleet.enqueue(quick(5).chain(bad(6, 500)).chain(quick(290)));
        fleet.start(1);
        sleep(secs(11)).await;
        fleet.queue.contents.lock().silences.begin(secs(3));
        sleep(secs(100)).await;
        let ended = fleet.api.0.lock().results.len();
        assert!(ended >= 280, "{ended}");
    });
}

#[test]
fn renewals_keep_up_with_thousands_of_jobs_on_a_slow_queue() {
    simulate(1, async {
        let mut fleet = Fleet::new("unlimited", 2000);
        fleet.enqueue(jobs(2000, |_| secs(200)));
        fleet.start(1);
        sleep(secs(10)).await;
        fleet.queue.contents.lock().lag = ms(2500);
        fleet.start(1);
        assert!(fleet.drained(secs(600)).await);
        promises::no_job_is_lost(&fleet).unwrap();
    });
}

#[test]
fn a_message_with_no_room_for_a_stamp_still_spends_its_attempts() {
    simulate(1, async {
        let mut fleet = Fleet::new("5/s", 10);
        fleet.settings.backoff.first = secs(60);
        fleet.queue.contents.lock().are_full = true;
        fleet.enqueue(bad(1, 500));
        fleet.start(1);
        assert!(fleet.drained(secs(600)).await);
        assert_eq!(fleet.api.0.lock().arrivals.len(), 3);
    });
}

#[test]
fn a_task_whose_neighbours_hold_the_whole_queue_kills_no_job_in_an_outage() {
    for seed in 0..4 {
        simulate(seed, async {
            let mut fleet = Fleet::new("12/s", 60);
            fleet.enqueue(quick(250));
            fleet.api.trouble(secs(5)..secs(90), 500, 1.0);
            fleet.start(5);
            assert!(fleet.drained(secs(300)).await);
            assert_eq!(dead(&fleet), 0, "seed {seed}");
        });
    }
}
