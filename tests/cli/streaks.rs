//! One fault does not kill the whole batch.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::support::*;

#[test]
fn a_spell_of_404s_kills_nothing() {
    let api = Api::with_spell(20..37, 404);
    Dir::of(&api, &jobs(100)).run("run jobs --concurrency 1", 0);
}

#[test]
fn a_run_that_gets_only_402s_stops_with_its_jobs_kept() {
    let has_credit = Arc::new(AtomicBool::new(false));
    let credit = has_credit.clone();
    let api = Api::start(
        move |hit| match hit.index < 5 || credit.load(Ordering::Relaxed) {
            true => status(200),
            false => status(402).body("no credit"),
        },
    );
    let dir = Dir::of(&api, &posts(200));
    let said = dir.run("run jobs --concurrency 1", 3).err();
    assert_has(&said, "5 done, 0 dead");
    assert_has(&said, "no credit");
    has_credit.store(true, Ordering::Relaxed);
    dir.run("run jobs", 0);
}

#[test]
fn rejections_with_no_job_left_to_protect_are_dead_after_one_request() {
    let api = Api::start(|_| status(404));
    Dir::of(&api, &jobs(17)).run("run jobs", 1);
    assert_eq!(api.count(), 17);
}

#[test]
fn jobs_that_are_rejected_as_before_do_not_stop_a_redo() {
    let api = Api::start(|hit| {
        status(if hit.target.ends_with(['0', '3', '6']) {
            404
        } else {
            200
        })
    });
    let dir = Dir::of(&api, &jobs(200));
    dir.run("run jobs --concurrency 1", 1);
    dir.run("run jobs --concurrency 1 --redo dead", 1);
    assert_eq!(api.count(), 260);
}

#[test]
fn a_service_whose_every_job_fails_keeps_its_backlog_and_says_why() {
    for (flags, reply, said) in [
        ("", 404, "404"),
        ("--exec false", 200, "exit status: 1"),
        ("--require /id", 200, "--require"),
    ] {
        let aws = Aws::start();
        aws.tag(json!({"drainer:table": "limits"}));
        let api = Api::start(move |_| status(reply).body("{}"));
        let dir = aws.dir(&api, &posts(100));
        dir.run("enqueue jobs", 0);
        let worker = dir.start(&format!("work --concurrency 1 --max-attempts 1 {flags}"));
        worker.says("only probes");
        eventually("status to say why", || {
            dir.run("status", 0).out().contains(said)
        });
        worker.stop(0);
        assert!(aws.counts("dead")[0] < 50, "{flags}");
        assert!(api.hits().iter().all(|hit| hit.earlier == 0));
    }
}

#[test]
fn an_outage_that_outlasts_the_longest_wait_spends_no_backlog() {
    let api = Api::start(|hit| status(if hit.index == 0 { 200 } else { 503 }));
    let line = "run jobs --concurrency 1 --max-outage 2s --max-attempts 1";
    assert_has(
        &Dir::of(&api, &jobs(200)).run(line, 3).err(),
        "--max-outage",
    );
    assert!(api.count() < 50);
}

#[test]
fn rejections_end_an_outage() {
    let api = Api::start(|hit| status(if hit.index < 17 { 503 } else { 404 }));
    let said = Dir::of(&api, &jobs(24))
        .run("run jobs --concurrency 1", 1)
        .err();
    assert_has(&said, "sending again");
}

#[test]
fn a_row_that_is_throttled_for_a_day_pauses_nobody_after_resume() {
    let api = Api::start(|hit| match hit.target.as_str() {
        "/j0" => status(429).header("retry-after", 86_400),
        _ => status(200),
    });
    let dir = Dir::of(&api, &jobs(5));
    let run = dir.start("run jobs --concurrency 1");
    eventually("the pause to show", || {
        api.count() == 1
            && dir
                .run("status --state jobs.drainer", 0)
                .out()
                .contains("slow down")
    });
    dir.run("resume --state jobs.drainer", 0);
    eventually("the other jobs", || run.lines().len() == 4);
}
