//! Particular fleets and batches, and what each must achieve. With `--nocapture` they print their figures.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::api::Script;
use super::fleet::{Fleet, NAME};
use super::promises::{self, busiest, share_used};
use super::simulate;
use crate::aws::sqs::SqsApi;
use crate::engine::fleet::observe;
use crate::engine::fleet::status::{Observation, Status};
use crate::engine::store::Names;
use crate::model::message::Stamp;
use crate::model::time::{ms, secs};
use crate::policy::limits::quota::{Quota, Unit};

pub fn jobs(count: usize, duration: impl Fn(usize) -> Duration) -> impl Iterator<Item = Script> {
    (0..count).map(move |job| Script {
        duration: duration(job),
        ..Script::default()
    })
}

pub fn two_to_three_seconds(_: usize) -> Duration {
    ms(fastrand::u64(2000..3000))
}

/// The most write units that any item took in one second.
fn hottest_item(fleet: &Fleet) -> usize {
    fleet
        .table
        .contents
        .lock()
        .write_units
        .values()
        .map(|units| busiest(units, secs(1)))
        .max()
        .unwrap()
}

/// The most calls a second that any task made to the table, over `window`.
fn most_calls(fleet: &Fleet, window: Duration) -> f64 {
    let most = fleet
        .table
        .contents
        .lock()
        .calls_by_task
        .values()
        .map(|calls| busiest(calls, window))
        .max()
        .unwrap();
    most as f64 / window.as_secs_f64()
}

fn dollars_a_million_jobs(fleet: &Fleet) -> f64 {
    let table = fleet.table.contents.lock();
    let writes: usize = table.write_units.values().map(Vec::len).sum();
    (writes as f64 * 0.625 + table.read_units as f64 * 0.125)
        / fleet.api.0.lock().arrivals.len() as f64
}

#[test]
fn two_hundred_tasks_share_five_thousand_a_second() {
    simulate(1, async {
        let mut fleet = Fleet::new("5000/s", 100);
        fleet.enqueue(jobs(80_000, |_| ms(fastrand::u64(100..300))));
        for _ in 0..20 {
            fleet.start(10);
            sleep(ms(100)).await;
        }
        sleep(secs(12)).await;
        let used = share_used(&fleet, 5..14);
        let hottest = hottest_item(&fleet);
        let calls = most_calls(&fleet, secs(10));
        println!(
            "{:.1}% used, {hottest} write units on the hottest item, {calls} calls a second, ${:.2} a million jobs",
            used * 100.0,
            dollars_a_million_jobs(&fleet)
        );
        promises::the_limit_holds(&fleet).unwrap();
        assert!(used >= 0.97 && hottest < 1000 && calls <= 10.0);
    });
}

#[test]
fn twenty_tasks_share_one_a_minute_and_none_starves() {
    simulate(1, async {
        let mut fleet = Fleet::new("1/m", 100);
        fleet.enqueue(jobs(100, two_to_three_seconds));
        fleet.start(20);
        sleep(secs(3600)).await;
        let used = share_used(&fleet, 0..3600);
        let hottest = hottest_item(&fleet);
        let calls = most_calls(&fleet, secs(10));
        println!(
            "{:.1}% used, {hottest} write units on the hottest item, {calls} calls a second, ${:.0} a million jobs",
            used * 100.0,
            dollars_a_million_jobs(&fleet)
        );
        promises::the_limit_holds(&fleet).unwrap();
        assert!(used >= 0.97 && hottest < 1000 && calls <= 10.0);
        // Each task holds one of the first twenty jobs, until it has had a turn.
        assert!(
            fleet.api.0.lock().served[..20]
                .iter()
                .all(|served| *served == 1)
        );
    });
}

#[test]
fn a_task_that_was_alone_is_not_starved_by_those_that_join_it() {
    for seed in 0..5 {
        simulate(seed, async {
            let mut fleet = Fleet::new("7/s", 100);
            fleet.enqueue(jobs(600, two_to_three_seconds));
            fleet.start(1);
            sleep(secs(10)).await;
            fleet.start(9);
            sleep(secs(5)).await;
            let sent = || fleet.tasks[0].meter.figures().requests;
            let before = sent();
            sleep(secs(30)).await;
            // An equal part is 21.
            assert!(sent() - before > 10, "seed {seed}: {}", sent() - before);
        });
    }
}

#[test]
fn every_busy_task_gets_most_of_an_equal_part() {
    for (per_second, tasks, burst) in [(9, 4, 1), (9, 4, 5), (5, 10, 1), (50, 8, 1), (50, 8, 40)] {
        simulate(1, async {
            let mut fleet = Fleet::new(&format!("{per_second}/s"), 100);
            fleet.limits.burst = burst;
            fleet.enqueue(jobs(per_second * 70, two_to_three_seconds));
            fleet.start(tasks);
            sleep(secs(60)).await;
            let sent: Vec<_> = fleet
                .tasks
                .iter()
                .map(|task| task.meter.figures().requests)
                .collect();
            let equal_part = (per_second * 60 / tasks) as u64;
            assert!(
                sent.iter().all(|sent| sent * 5 >= equal_part * 4),
                "{per_second}/s, burst {burst}: {sent:?}"
            );
        });
    }
}

#[test]
fn ten_tasks_of_one_slot_finish_ten_thousand_jobs_with_no_decay() {
    simulate(1, async {
        let mut fleet = Fleet::new("5/s", 1);
        fleet.enqueue(jobs(10_000, |job| {
            if job % 1000 == 500 {
                secs(300)
            } else {
                two_to_three_seconds(job)
            }
        }));
        fleet.start(10);
        assert!(fleet.drained(secs(55 * 60)).await);
        promises::the_limit_holds(&fleet)
            .and(promises::no_job_is_lost(&fleet))
            .unwrap();
        let arrivals = fleet.api.0.lock().arrivals.clone();
        let [early, late] =
            [1000, 8000].map(|first| (arrivals[first + 1000] - arrivals[first]).as_secs_f64());
        let minutes = fleet.began.elapsed().as_secs_f64() / 60.0;
        println!(
            "{minutes:.1} minutes; 1,000 jobs took {early:.0} s early and {late:.0} s late; ${:.2} a million jobs",
            dollars_a_million_jobs(&fleet)
        );
        assert!(late < early * 1.03);
    });
}

#[test]
fn one_busy_task_uses_the_whole_limit_beside_idle_ones() {
    for (rate, count) in [("5/s", 400), ("50/s", 4000), ("1000/s", 40_000)] {
        simulate(1, async {
            let mut fleet = Fleet::new(rate, 200);
            fleet.start(4);
            fleet.tasks[1..].iter().for_each(|task| {
                task.controls
                    .retiring
                    .store(true, std::sync::atomic::Ordering::Relaxed)
            });
            fleet.enqueue(jobs(count, |_| ms(100)));
            sleep(secs(35)).await;
            let used = share_used(&fleet, 3..35);
            let calls = most_calls(&fleet, secs(10));
            println!(
                "{rate}: {:.1}% used, {calls} calls a second, ${:.2} a million jobs",
                used * 100.0,
                dollars_a_million_jobs(&fleet)
            );
            assert!(used >= 0.97 && calls <= 10.0);
        });
    }
}

#[test]
fn the_table_is_called_ten_times_a_second_at_most_and_under_once_when_idle() {
    simulate(1, async {
        let mut fleet = Fleet::new("200/s", 100);
        fleet.limits.quotas.push(Quota {
            unit: Unit::Requests,
            zone: None,
            rate: "100000/h".parse().unwrap(),
        });
        fleet.limits.max_in_flight = Some(60);
        fleet.enqueue(jobs(8000, |_| ms(100)));
        fleet.start(3);
        assert!(fleet.drained(secs(60)).await);
        let busy = most_calls(&fleet, secs(10));
        sleep(secs(10)).await;
        fleet.table.contents.lock().calls_by_task.clear();
        sleep(secs(120)).await;
        let idle = most_calls(&fleet, secs(60));
        println!("{busy} calls a second when busy, {idle:.2} when idle");
        assert!(busy <= 10.0 && idle < 1.0);
    });
}

#[test]
fn a_killed_tasks_part_of_the_cap_comes_back() {
    simulate(1, async {
        let mut fleet = Fleet::new("unlimited", 100);
        fleet.limits.max_in_flight = Some(10);
        fleet.enqueue(jobs(2000, two_to_three_seconds));
        fleet.start(2);
        sleep(secs(20)).await;
        fleet.tasks.remove(0).handle.abort();
        sleep(secs(25)).await;
        promises::the_limit_holds(&fleet).unwrap();
        fleet.api.0.lock().most_open = 0;
        sleep(secs(5)).await;
        assert_eq!(fleet.api.0.lock().most_open, 10);
    });
}

#[test]
fn no_tick_is_lost_as_a_cap_goes_round_more_tasks_than_it_has_places() {
    for seed in 0..3 {
        simulate(seed, async {
            let mut fleet = Fleet::new("4/s", 10);
            fleet.limits.max_in_flight = Some(4);
            fleet.enqueue(jobs(600, |_| ms(10)));
            fleet.start(5);
            sleep(secs(120)).await;
            promises::the_limit_holds(&fleet).unwrap();
            promises::the_limit_is_used(&fleet, 10..120).unwrap();
        });
    }
}

#[test]
fn a_ten_minute_outage_kills_no_job_however_many_are_left() {
    for (left, tasks) in [(1, 1), (3, 1), (12, 3), (10_000, 1), (2000, 5)] {
        simulate(1, async {
            let mut fleet = Fleet::new("50/s", 200);
            fleet.settings.max_attempts = 2;
            fleet.shares_table = tasks > 1;
            fleet.enqueue(jobs(100, two_to_three_seconds));
            fleet.start(tasks);
            sleep(secs(if left > 100 { 1 } else { 10 })).await;
            fleet.api.outage(secs(600), 503);
            fleet.enqueue(jobs(left, two_to_three_seconds));
            sleep(secs(600)).await;
            let wasted = fleet.api.0.lock().arrivals.len() - 100;
            // Too few jobs to open the circuit breakers are each tried every 10 to 20 s.
            let most = if left < 10 * tasks {
                50 * left
            } else {
                100 * tasks
            };
            assert!(
                fleet.drained(secs(600)).await && wasted < most,
                "{left} left: {wasted} requests in the outage"
            );
            promises::no_job_is_lost(&fleet)
                .and(promises::only_its_own_failures_count(&fleet, |_| true, 0))
                .unwrap();
        });
    }
}

#[test]
fn the_eta_at_mid_batch_is_within_a_tenth_and_the_counts_are_exact() {
    simulate(1, async {
        let mut fleet = Fleet::new("20/s", 30);
        fleet.table.contents.lock().lost_replies = 0.002;
        fleet.enqueue(jobs(3000, two_to_three_seconds));
        fleet.start(3);
        sleep(secs(75)).await;
        let names = Names {
            queue: NAME.into(),
            budget: NAME.into(),
        };
        let seen = observe::Fleet::read(&fleet.table, &names, fleet.now())
            .await
            .unwrap();
        let seen = Observation {
            counts: fleet.queue.counts().await.unwrap().into(),
            fleet: Some(seen),
            ..Observation::default()
        };
        let eta = Status::of(&seen, None, fleet.now()).eta_seconds.unwrap();
        let asked = Instant::now();
        assert!(fleet.drained(secs(200)).await);
        assert!(
            (eta / asked.elapsed().as_secs_f64() - 1.0).abs() < 0.1,
            "{eta} s, and it took {:?}",
            asked.elapsed()
        );

        fleet.table.contents.lock().lost_replies = 0.3;
        fleet.enqueue(jobs(300, two_to_three_seconds));
        assert!(fleet.drained(secs(600)).await);
        fleet.table.contents.lock().lost_replies = 0.0;
        sleep(secs(5)).await;
        fleet.stop().await;
        let in_all = observe::Fleet::read(&fleet.table, &names, fleet.now())
            .await
            .unwrap()
            .tally
            .done;
        assert_eq!(
            (
                in_all,
                crate::engine::fleet::batches::read(&fleet.table, NAME, "batch")
                    .await
                    .unwrap()
                    .done
            ),
            (3300, 3300)
        );
    });
}

#[test]
fn a_worker_outlives_an_hour_without_its_queue() {
    simulate(1, async {
        let mut fleet = Fleet::new("20/s", 100);
        fleet.enqueue(jobs(500, two_to_three_seconds));
        fleet.start(1);
        sleep(secs(10)).await;
        fleet.queue.contents.lock().silences.begin(secs(3600));
        assert!(fleet.drained(secs(3700)).await);
        promises::no_job_is_lost(&fleet).unwrap();
        fleet.stop().await;
    });
}

#[test]
fn a_handler_that_panics_spends_attempts_and_harms_no_other_job() {
    simulate(1, async {
        let mut fleet = Fleet::new("20/s", 100);
        fleet.queue.add(
            "/not-a-number-so-the-fake-API-panics".into(),
            Stamp::default(),
        );
        fleet.enqueue(jobs(20, two_to_three_seconds));
        fleet.start(1);
        assert!(fleet.drained(secs(60)).await);
        let books = fleet.api.0.lock();
        let failures = books
            .results
            .iter()
            .filter_map(|(_, it)| Some((it.error.as_deref()?, it.attempts)));
        assert_eq!(
            (failures.collect(), books.results.len()),
            (vec![("the handler panicked", 3)], 21)
        );
    });
}

#[test]
fn a_short_job_is_not_stuck_behind_a_long_one_in_a_full_task() {
    simulate(1, async {
        let mut fleet = Fleet::new("unlimited", 1);
        fleet.enqueue(jobs(200, |job| if job == 50 { secs(600) } else { ms(50) }));
        fleet.start(2);
        sleep(secs(30)).await;
        assert_eq!(fleet.api.0.lock().results.len(), 199);
    });
}

#[test]
fn fleets_of_every_shape_fill_the_limit() {
    for (tasks, per_second, concurrency, millis) in [
        (2, 1, 100, 2500),
        (30, 10, 1, 2000),
        (10, 30, 10, 2500),
        (50, 50, 100, 100),
        (3, 300, 400, 2500),
        (40, 500, 5, 200),
    ] {
        simulate(1, async {
            let mut fleet = Fleet::new(&format!("{per_second}/s"), concurrency);
            fleet.enqueue(jobs(per_second * 30, |_| {
                ms(fastrand::u64(millis * 4 / 5..millis * 6 / 5))
            }));
            fleet.start(tasks);
            sleep(secs(25)).await;
            let shape = format!("{tasks} tasks of {concurrency} slots at {per_second}/s");
            println!("{shape}: {:.1}% used", share_used(&fleet, 8..25) * 100.0);
            promises::the_limit_holds(&fleet)
                .and(promises::the_limit_is_used(&fleet, 8..25))
                .expect(&shape);
        });
    }
}
