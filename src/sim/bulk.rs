//! How full bulk requests are, and how they are halved.

use tokio::time::{sleep, timeout};

use super::api::Script;
use super::fleet::Fleet;
use super::{promises, simulate};
use crate::engine::worker::Stop;
use crate::http::requests::Bulk;
use crate::model::time::{ms, secs};
use crate::policy::limits::quota::{Quota, Unit};
use crate::policy::limits::rate::Rate;

#[test]
fn requests_are_filled_so_that_a_quota_is_used() {
    simulate(0, async {
        let mut fleet = Fleet::new("100/s", 30);
        fleet.settings.bulk = 60;
        fleet.limits.quotas.push(Quota {
            unit: Unit::Cost,
            zone: None,
            rate: Rate {
                count: 100,
                period: secs(10),
            },
        });
        fleet.api.0.lock().bulk = Some(Bulk::default());
        fleet.enqueue((0..1000).map(|_| Script::default()));
        fleet.run_file().await;
        assert!(
            fleet.began.elapsed() < secs(115),
            "{:?}",
            fleet.began.elapsed()
        );
    });
}

#[test]
fn requests_are_full_from_a_backlog_and_a_lone_job_waits_a_second() {
    // Tenants' jobs wait in the queue for their turns, and a request's worth may come back to several tasks.
    for (tenants, least_filled) in [(0, 0.95), (4, 0.75)] {
        simulate(0, async {
            let mut fleet = Fleet::new("5/s", 30);
            fleet.settings.bulk = 50;
            fleet.api.0.lock().bulk = Some(Bulk::default());
            fleet.enqueue((0..12_000_usize).map(|job| Script {
                tenant: job.checked_rem(tenants),
                ..Script::default()
            }));
            fleet.start(2);
            assert!(fleet.drained(secs(65)).await);
            let requests = fleet.api.0.lock().arrivals.len();
            assert!(
                12_000.0 / (50 * requests) as f64 >= least_filled,
                "{requests}"
            );

            sleep(secs(5)).await;
            fleet.enqueue([Script::default()].into_iter());
            sleep(ms(1700)).await;
            assert_eq!(fleet.api.0.lock().arrivals.len(), requests + 1);
        });
    }
}

#[test]
fn a_row_that_is_always_throttled_is_found_though_no_other_job_is_left() {
    simulate(0, async {
        let mut fleet = Fleet::new("20/s", 30);
        fleet.settings.bulk = 8;
        fleet.api.0.lock().bulk = Some(Bulk::default());
        fleet.enqueue((0..400).map(|job| Script {
            refusal: (job == 200).then_some(429),
            ..Script::default()
        }));
        let ending = timeout(secs(60), fleet.run_file()).await;
        assert!(matches!(ending, Ok(Stop::Drained)), "{ending:?}");
        promises::good_jobs_are_done(&fleet, secs(60)).unwrap();
    });
}
