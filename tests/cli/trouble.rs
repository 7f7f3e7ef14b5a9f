//! Trouble around the worker: a long pause, a stalled terminal, a damaged file. Mixed failures are in src/sim.

use std::io::Read;
use std::process::Stdio;

use rustix::process::Signal;

use crate::support::*;

#[test]
fn a_long_pause_is_quoted_counts_in_the_eta_and_ends_with_resume() {
    let api = Api::start(|hit| match hit.index {
        2 => status(429)
            .header("retry-after", 3000)
            .body("no credit left\non key s3cret-key"),
        _ => status(200),
    });
    let dir = Dir::of(&api, &jobs(6));
    let run = dir.start("run jobs --rate 5/s --header 'X-Key: s3cret-key'");
    run.says("no credit left on key [hidden]");
    let look = || {
        dir.run("status --state jobs.drainer --json --deadline 10m", 0)
            .lines()
            .remove(0)
    };
    eventually("the pause to show", || look()["bottleneck"] == "throttled");
    let seen = look();
    assert_has(
        seen["explanation"].as_str().unwrap(),
        "no credit left on key [hidden]",
    );
    assert_eq!(seen["meets_deadline"], false);
    dir.run("resume --state jobs.drainer", 0);
    run.exits(0);
}

#[test]
fn a_spell_of_replies_that_match_retry_on_is_an_outage() {
    let api = Api::with_spell(1..14, 404);
    Dir::of(&api, &jobs(30)).run(
        "run jobs --concurrency 1 --max-attempts 1 --retry-on 404",
        0,
    );
}

#[test]
fn an_unread_standard_error_costs_log_lines_and_no_progress() {
    let api = Api::ok();
    let dir = Dir::of(&api, &("http://elsewhere/\n".repeat(8000) + "/last"));
    let mut command = dir.drainer("run jobs --out results --identical each");
    let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
    api.wait_for(1);
    let mut said = String::new();
    child
        .stderr
        .take()
        .unwrap()
        .read_to_string(&mut said)
        .unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(1));
    assert!(said.contains("lines of the log, because standard error was not being read"));
}

#[test]
fn a_closed_terminal_stops_a_run_in_order_unless_it_is_under_nohup() {
    for (wrapper, code) in [("env --default-signal=HUP", 3), ("nohup", 0)] {
        let api = Api::start(|_| status(200).after(500));
        let dir = Dir::of(&api, &jobs(6));
        let line = format!(
            "{wrapper} {} run jobs --concurrency 1",
            env!("CARGO_BIN_EXE_drainer")
        );
        let run = dir.spawn(&mut dir.command("env", &line));
        api.wait_for(1);
        run.signal(Signal::HUP);
        pause(50);
        run.signal(Signal::HUP);
        assert_eq!(run.exits(code).lines().len(), api.count());
    }
}

#[test]
fn a_state_file_that_is_cut_short_says_so_and_fresh_gets_past_it() {
    let dir = Dir::of(&Api::ok(), &jobs(60));
    dir.run("run jobs", 0);
    dir.run("status --state jobs.drainer", 0);
    let whole = std::fs::read(dir.path("jobs.drainer")).unwrap();
    for length in [10, 4096, 10_000, whole.len() - 4096, whole.len() - 1] {
        dir.write("cut", &whole[..length]);
        dir.refuses("run jobs --state cut", "damaged or cut short");
        assert_eq!(dir.run("run jobs --state cut --fresh", 0).lines().len(), 60);
        assert_eq!(
            std::fs::read(dir.path("cut-damaged")).unwrap().len(),
            length
        );
    }
    dir.write(
        "notes",
        "not a database, and long enough to be looked at as one",
    );
    dir.refuses("run jobs --state notes --fresh", "not one of drainer's");
}

#[test]
fn an_operation_whose_message_has_no_room_for_a_stamp_is_submitted_once() {
    let aws = Aws::start();
    let api = Api::start(|hit| match (&*hit.target, hit.earlier) {
        ("/submit", _) => status(202).header("location", "/operation"),
        (_, 0) => status(202),
        _ => status(200),
    });
    let attribute = |number| {
        (
            format!("a{number}"),
            json!({"DataType": "String", "StringValue": "x"}),
        )
    };
    let attributes: Value = (0..10).map(attribute).collect();
    let job = json!({"url": "/submit", "body": {}}).to_string();
    aws.on(
        "jobs",
        "SendMessage",
        json!({"MessageBody": job, "MessageAttributes": attributes}),
    );
    aws.dir(&api, "").run("work --poll-202 --until-empty", 0);
    assert_eq!(api.targets(), ["/submit", "/operation", "/operation"]);
}

#[test]
fn a_queue_with_another_rate_on_the_same_budget_does_not_end_set_rate() {
    let aws = Aws::start();
    aws.sqs("CreateQueue", json!({"QueueName": "other"}));
    let dir = aws
        .dir(&Api::ok(), "")
        .with("DRAINER_TABLE", "limits")
        .with("DRAINER_BUDGET", "api");
    let work = |flags: &str| {
        dir.run(
            &format!("work --until-empty --dlq dead --out none {flags}"),
            0,
        );
        dir.run("status --json", 0).lines()[0]["overrides"]
            .to_string()
            .contains("set-rate")
    };
    work("--rate 10/s");
    dir.run("set-rate 3/s", 0);
    let starts = [
        "--queue other --rate 20/s",
        "--rate 10/s",
        "--queue other --rate 20/s",
        "--rate 11/s",
    ];
    assert_eq!(starts.map(work), [true, true, true, false]);
}

#[test]
fn a_last_row_that_is_forbidden_is_dead_and_so_are_a_tenants_two() {
    let api = Api::start(|hit| {
        status(if ["/j8", "/j9"].contains(&&*hit.target) {
            403
        } else {
            200
        })
    });
    let runs = [
        jobs(9),
        jobs(10).replace("\"url\"", "\"tenant\":\"acme\",\"url\""),
    ]
    .map(|jobs| Dir::of(&api, &jobs).start("run jobs --concurrency 1 --backoff 1s"));
    for run in runs {
        assert_fields(
            &run.exits(1).result("j8"),
            json!({"outcome": "dead", "status": 403}),
        );
    }
}

#[test]
fn a_block_of_bad_rows_is_not_taken_for_an_outage() {
    let is_bad = |hit: &Hit| (30..90).contains(&hit.target[2..].parse().unwrap());
    let api = Api::start(move |hit| status(if is_bad(hit) { 500 } else { 200 }));
    let run = Dir::of(&api, &jobs(160)).run("run jobs --rate 50/s --max-attempts 2", 1);
    assert_has(&run.err(), "100 done, 60 dead");
}

#[test]
fn a_run_that_fails_alike_quotes_the_api() {
    for (code, said) in [
        (404, "every job is failing"),
        (401, "refuses the credentials"),
    ] {
        let api = Api::start(move |_| status(code).body("no such\n model"));
        let run = Dir::of(&api, &jobs(if code == 401 { 2 } else { 40 }))
            .run("run jobs --concurrency 1", 3);
        assert_has(&run.err(), said);
        assert_has(&run.err(), ": no such model)");
    }
}

#[test]
fn while_the_last_job_may_be_the_apis_fault_there_is_no_eta_and_the_wait_has_an_end() {
    for (code, exit) in [(503, 1), (429, 3)] {
        let api = Api::start(move |hit| {
            status(if hit.target == "/j5" { code } else { 200 })
                .header("retry-after-ms", if code == 429 { "200" } else { "" })
        });
        let dir = Dir::of(&api, &jobs(6));
        let run =
            dir.start("run jobs --concurrency 1 --max-outage 8s --max-attempts 1 --backoff 200ms");
        api.wait_for(8);
        eventually("the end of the wait to show", || {
            let seen = dir
                .run("status --state jobs.drainer --json", 0)
                .lines()
                .remove(0);
            seen["eta_seconds"].is_null()
                && seen["explanation"]
                    .as_str()
                    .unwrap()
                    .contains("--max-outage ends the wait in")
        });
        run.exits(exit);
    }
}

#[test]
fn large_jobs_get_through_a_limit_on_tokens_that_small_ones_keep_draining() {
    let bucket = parking_lot::Mutex::new((3000.0_f64, std::time::Instant::now()));
    let api = Api::start(move |hit| {
        let (level, at) = &mut *bucket.lock();
        *level = (*level + 3000.0 * (hit.at - *at).as_secs_f64()).min(3000.0);
        *at = hit.at;
        let need = if hit.target.ends_with('5') {
            2900.0
        } else {
            300.0
        };
        if need > *level {
            return status(429).header("retry-after-ms", ((need - *level) / 3.0).ceil());
        }
        *level -= need;
        status(200)
    });
    Dir::of(&api, &jobs(60)).run("run jobs --rate 50/s --max-attempts 1", 0);
}

#[test]
fn a_job_that_cannot_connect_spends_no_quota() {
    let address = std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap();
    let run = Dir::of(&Api::ok(), &jobs(3)).start(&format!(
        "run jobs --base-url http://{address} --quota 3/d --max-attempts 1"
    ));
    eventually("each to fail twice", || {
        run.err().matches("cannot connect").count() >= 6
    });
    let _api = Api::listen(&address.to_string(), None, |_| status(200));
    run.exits(0);
}

#[test]
fn no_words_in_a_reply_stop_a_run() {
    for words in [
        "certificate expired",
        "UnknownIssuer",
        "no array at --bulk-reply",
    ] {
        let api = Api::start(move |hit| match hit.target.as_str() {
            "/j0" => status(422).body(json!({"message": words})),
            _ => status(200),
        });
        let run = Dir::of(&api, &jobs(4)).run("run jobs --concurrency 1", 1);
        assert_has(&run.err(), "3 done, 1 dead");
    }
}
