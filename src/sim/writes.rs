//! POSTs and PUTs through every fault: none goes twice, and none lands on top of a later one.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use tokio::time::sleep;

use super::api::{Network, Script};
use super::chaos::{self, FAULTS, Fault};
use super::fleet::Fleet;
use super::promises::{self, Verdict, require};
use super::simulate;
use crate::http::requests::Bulk;
use crate::model::order::Order;
use crate::model::record::Ending;
use crate::model::time::{ms, secs};

const JOBS: usize = 150;

fn drawn() -> Fleet {
    let mut fleet = Fleet::new(&format!("{}/s", fastrand::u8(3..20)), 30);
    fleet.queue_settings.lease = secs(fastrand::u64(5..30));
    fleet.queue_settings.receive_wait = secs(fastrand::u64(1..5));
    fleet.settings.max_attempts = 5;
    fleet.settings.order = fastrand::choice([Order::Strict, Order::Latest]).unwrap();
    let is_bulk = fastrand::u8(..4) == 0;
    fleet.settings.bulk = if is_bulk { 4 } else { 1 };
    {
        let mut books = fleet.api.0.lock();
        books.has_writes = true;
        books.network = Network::drawn();
        books.bulk = is_bulk.then(|| Bulk {
            answers: "".parse().ok(),
            ..Bulk::default()
        });
    }
    let tenants = fastrand::choice([0, 0, 3, 40]).unwrap();
    if tenants > 0 && fastrand::bool() {
        fleet
            .limits
            .tenants
            .rates
            .insert(None, "2/s".parse().unwrap());
    }
    let records = fastrand::choice([3, 20]).unwrap();
    let longest = fastrand::choice([50, 3000]).unwrap();
    fleet.enqueue((0..JOBS).map(|job| {
        let record = (!is_bulk && fastrand::bool()).then(|| fastrand::usize(..records));
        Script {
            duration: ms(fastrand::u64(1..longest)),
            failures: u32::from(job % 20 == 1),
            tenant: record.unwrap_or(job).checked_rem(tenants),
            record,
            ..Script::default()
        }
    }));
    fleet
}

async fn scenario(plant: fn(&mut Fleet)) -> Verdict {
    let mut fleet = drawn();
    plant(&mut fleet);
    let tasks = fastrand::usize(..4);
    let mut faults = Vec::new();
    if tasks == 0 {
        fleet
            .api
            .trouble(secs(1)..secs(8), fastrand::choice([503, 504]).unwrap(), 0.2);
        fleet.run_file().await;
    } else {
        fleet.start(tasks);
        for _ in 0..fastrand::usize(..6) {
            sleep(ms(fastrand::u64(..4000))).await;
            // An emptied table forgets the journal.
            let fault = fastrand::choice(FAULTS).filter(|fault| *fault != Fault::TableEmptied);
            faults.push(fault.unwrap_or(Fault::Freeze));
            inflict(faults[faults.len() - 1], &mut fleet);
        }
        sleep(secs(30)).await;
        fleet.table.contents.lock().lost_replies = 0.0;
        fleet.queue.contents.lock().lost_replies = 0.0;
        fleet.queue.contents.lock().duplicates = 0.0;
        require(fleet.drained(secs(3600)).await, || {
            format!("promise 3: jobs are left after an hour ({faults:?})")
        })?;
    }
    use Fault::*;
    let may_lose_replies = tasks == 0
        || faults
            .iter()
            .any(|fault| [Crash, Freeze, Outage, Brownout, Flapping].contains(fault));
    no_post_goes_twice(&fleet)
        .and(no_record_is_stale(&fleet))
        .and(promises::the_limit_holds(&fleet))
        .and(promises::no_job_is_lost(&fleet))
        .and(if may_lose_replies {
            Ok(())
        } else {
            none_is_in_doubt(&fleet)
        })
        .map_err(|broken| format!("{broken} ({tasks} tasks, {faults:?})"))
}

/// Freezes and silences here outlast the time after which a task is taken for dead.
fn inflict(fault: Fault, fleet: &mut Fleet) {
    chaos::inflict(fault, fleet);
    let length = secs(fastrand::u64(1..60));
    match fault {
        Fault::Freeze => {
            fleet
                .queue
                .contents
                .lock()
                .touch_all_held_by(fleet.tasks[0].number);
            fleet.tasks[0].freeze(length);
        }
        Fault::TableSilent => fleet.table.contents.lock().silences.begin(length),
        _ => {}
    }
}

fn no_post_goes_twice(fleet: &Fleet) -> Verdict {
    let books = fleet.api.0.lock();
    let mut seen = BTreeSet::new();
    let mut posts = books
        .taken
        .iter()
        .filter(|job| books.scripts[**job].record.is_none());
    posts.try_for_each(|job| {
        require(seen.insert(job), || {
            format!("the API took POST {job} twice")
        })
    })
}

fn no_record_is_stale(fleet: &Fleet) -> Verdict {
    let books = fleet.api.0.lock();
    let of_record = |job: &usize| Some((books.scripts[*job].record?, *job));
    let last: BTreeMap<_, _> = books.taken.iter().filter_map(of_record).collect();
    let done = books
        .results
        .iter()
        .filter(|(_, result)| result.outcome == Ending::Done);
    let mut done = done.filter_map(|(_, result)| of_record(&result.key.parse().unwrap()));
    done.try_for_each(|(record, job)| {
        let holds = last.get(&record);
        require(holds >= Some(&job), || {
            format!("record {record} is stale: it holds {holds:?}, and {job} is done")
        })
    })
}

fn none_is_in_doubt(fleet: &Fleet) -> Verdict {
    let books = fleet.api.0.lock();
    let mut errors = books
        .results
        .iter()
        .filter_map(|(_, result)| Some((&result.key, result.error.as_ref()?)));
    errors.try_for_each(|(key, error)| {
        require(!error.starts_with("in doubt"), || {
            format!("job {key} is {error}")
        })
    })
}

fn failures(seeds: Range<u64>, plant: fn(&mut Fleet)) -> Vec<String> {
    chaos::failures_of(seeds, |seed| simulate(seed, scenario(plant)))
}

#[test]
fn the_promises_hold_for_every_seed() {
    chaos::check_seeds("0..200", |seeds| failures(seeds, |_| {}));
}

#[test]
fn each_planted_fault_is_caught() {
    let caught = |broken: &str, plant: fn(&mut Fleet)| {
        let says_so = |seed: u64| {
            failures(seed..seed + 1, plant)
                .iter()
                .any(|it| it.contains(broken))
        };
        assert!((0..40).any(says_so), "no seed said `{broken}`");
    };
    caught("twice", |fleet| fleet.api.0.lock().is_idempotent = true);
    caught("is stale", |fleet| fleet.settings.order = Order::Any);
}

#[test]
fn a_fleet_of_posts_uses_the_limit() {
    simulate(0, async {
        let mut fleet = Fleet::new("200/s", 300);
        fleet.api.0.lock().has_writes = true;
        fleet.enqueue((0..4000).map(|_| Script {
            duration: ms(500),
            ..Script::default()
        }));
        fleet.start(3);
        sleep(secs(16)).await;
        promises::the_limit_is_used(&fleet, 4..15).unwrap();
    });
}

#[test]
fn posts_use_a_slow_limit_though_each_needs_a_fresh_connection() {
    for (rate, round_trip, tasks) in [("1/s", 250, 1), ("10/min", 100, 1), ("1/s", 100, 3)] {
        simulate(0, async {
            let mut fleet = Fleet::new(rate, 10);
            fleet.api.0.lock().has_writes = true;
            fleet.api.0.lock().network.round_trip = ms(round_trip);
            fleet.enqueue((0..300).map(|_| Script::default()));
            fleet.start(tasks);
            sleep(secs(200)).await;
            promises::the_limit_is_used(&fleet, 20..200)
                .unwrap_or_else(|why| panic!("{tasks} at {rate}: {why}"));
        });
    }
}

#[test]
fn no_tick_is_reserved_for_a_post_that_waits_for_a_quota() {
    simulate(0, async {
        let mut fleet = Fleet::new("10/s", 60);
        fleet.limits.quotas.push("60/10s".parse().unwrap());
        fleet.api.0.lock().has_writes = true;
        fleet.enqueue((0..1500).map(|_| Script::default()));
        fleet.start(5);
        sleep(secs(200)).await;
        let reserved = fleet.table.contents.lock().reserved.as_millis() as usize / 102;
        let sent = fleet.api.0.lock().arrivals.len();
        assert!(
            sent > 1000 && reserved < sent + sent / 100,
            "{reserved} ticks for {sent} POSTs"
        );
    });
}

#[test]
fn a_slow_table_is_not_flooded_with_claims() {
    simulate(0, async {
        let mut fleet = Fleet::new("200/s", 300);
        fleet.api.0.lock().has_writes = true;
        fleet.table.contents.lock().slow_spells.begin(secs(60));
        fleet.enqueue((0..4000).map(|_| Script::default()));
        fleet.start(3);
        sleep(secs(30)).await;
        let table = fleet.table.contents.lock();
        let claims = table
            .write_units
            .iter()
            .filter(|(key, _)| key.starts_with("write#"));
        let writes: usize = claims.map(|(_, writes)| writes.len()).sum();
        let sent = fleet.api.0.lock().arrivals.len();
        assert!(
            sent > 300 && writes < 3 * sent,
            "{writes} writes for {sent} POSTs"
        );
    });
}
