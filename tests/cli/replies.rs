use std::io::Write;

use crate::support::*;

fn named(names: &str) -> String {
    names
        .split(' ')
        .map(|name| format!("{}\n", json!({"id": name, "url": format!("/{name}")})))
        .collect()
}

#[test]
fn each_status_ends_as_the_table_of_replies_says() {
    let api = Api::start(|hit| match &hit.target[1..] {
        "flaky" if hit.earlier < 2 => status(500),
        "slow" => status(200).after(60_000),
        code => status(code.parse().unwrap_or(200)).body("why"),
    });
    let dir = Dir::of(&api, &(named("ok 404 403 500 408 slow flaky") + &jobs(8)));
    let run = dir.run("run jobs --concurrency 1 --max-attempts 3 --timeout 1s", 1);
    for (id, outcome, attempts) in [
        ("404", "dead", 1),
        ("403", "dead", 1),
        ("500", "dead", 3),
        ("408", "dead", 3),
        ("slow", "dead", 3),
        ("flaky", "done", 3),
    ] {
        assert_fields(
            &run.result(id),
            json!({"outcome": outcome, "attempts": attempts}),
        );
    }
    assert_fields(
        &run.result("404"),
        json!({"status": 404, "error": "HTTP 404 Not Found", "body": "why"}),
    );
    assert_eq!(
        (&run.result("slow")["error"], api.hits_for("/404").len()),
        (&json!("timed out after 1s"), 1)
    );
}

#[test]
fn a_retry_waits_out_its_backoff_without_a_slot_and_keeps_its_key() {
    let api = Api::start(|hit| status(if hit.index == 0 { 500 } else { 200 }));
    let dir = Dir::of(
        &api,
        &format!("{}\n{}", json!({"url": "/first", "body": {}}), jobs(3)),
    );
    dir.run("run jobs --concurrency 1 --backoff 4s", 0);
    assert_eq!(api.targets(), ["/first", "/j0", "/j1", "/j2", "/first"]);
    assert!(api.seconds(0, 4) >= 2.0);
    assert_eq!(
        api.hits()[0].header("idempotency-key"),
        api.hits()[4].header("idempotency-key")
    );
}

#[test]
fn a_throttle_or_a_spent_allowance_pauses_everyone_and_costs_no_attempt() {
    for reply in [
        status(429).header("retry-after", 2),
        status(503).header("retry-after", 2),
        status(200).header("ratelimit", r#""default";r=0;t=2"#),
    ] {
        let api = Api::start(move |hit| {
            if hit.index == 0 {
                reply.clone()
            } else {
                status(200)
            }
        });
        let run = Dir::of(&api, &jobs(3)).run("run jobs --concurrency 1 --max-attempts 1", 0);
        assert!(api.seconds(0, 1) >= 2.0);
        assert_eq!(run.result("j0")["attempts"], 1);
    }
}

#[test]
fn a_rate_that_keeps_being_refused_is_lowered_and_the_real_one_is_named() {
    let api = Api::start(|hit| {
        if hit.index % 6 == 5 {
            status(429).header("retry-after", 1)
        } else {
            status(200)
        }
    });
    assert_has(
        &Dir::of(&api, &jobs(13))
            .run("run jobs --rate 50/s --concurrency 1", 0)
            .err(),
        "accepts only about",
    );
}

#[test]
fn a_job_that_alone_is_throttled_is_failing() {
    let api = Api::start(|hit| {
        if hit.target == "/j0" {
            status(429).header("retry-after-ms", 20)
        } else {
            status(200)
        }
    });
    let dir = Dir::of(&api, &jobs(2000));
    let run = dir.start("run jobs --rate 5/s --max-attempts 1");
    run.says("job dead: HTTP 429 Too Many Requests, again and again while other jobs passed");
    assert_eq!(run.stop(3).result("j0")["outcome"], "dead");
}

#[test]
fn rules_come_before_the_table() {
    let api = Api::start(|hit| match (&hit.target[1..], hit.earlier) {
        ("soft", 0) => status(200).body(r#"{"state":"later"}"#),
        ("busy", 0) => status(400)
            .header("retry-after", 1)
            .body(r#"{"error":{"code":17}}"#),
        (code, _) => status(code.parse().unwrap_or(200)),
    });
    let rules =
        "--done-on 404,410 --dead-on 5xx --retry-on /state=later --throttle-on 400:/error/code=17";
    let run = Dir::of(&api, &named("404 500 soft busy"))
        .run(&format!("run jobs --max-body 0 {rules}"), 1);
    for (id, outcome, attempts) in [
        ("404", "done", 1),
        ("500", "dead", 1),
        ("soft", "done", 2),
        ("busy", "done", 1),
    ] {
        assert_fields(
            &run.result(id),
            json!({"outcome": outcome, "attempts": attempts}),
        );
    }
    assert_has(&run.err(), "1 throttle");
}

#[test]
fn redirects_are_followed_only_within_the_base_and_never_turn_a_write_into_a_read() {
    let elsewhere = Api::ok();
    let away = elsewhere.url.clone();
    let api = Api::start(move |hit| match &hit.target[4..] {
        "away" => status(302).header("location", &away),
        "up" => status(302).header("location", "../admin"),
        "loop" => status(302).header("location", "loop"),
        "end" => status(200).body(&hit.body),
        code => status(code.parse().unwrap()).header("location", "end"),
    });
    let posts = [302, 307].map(|code| {
        format!(
            "{}\n",
            json!({"id": format!("post{code}"), "url": format!("/{code}"), "body": "x"})
        )
    });
    let dir = Dir::of(&api, &(named("301 away up loop") + &posts.concat()));
    let run = dir.run(
        &format!("run jobs --base-url {}/v1 --rate 20/s", api.url),
        1,
    );
    let outcomes = ["301", "post307", "post302", "away", "up", "loop"]
        .map(|id| run.result(id)["outcome"].clone());
    assert_eq!(outcomes, ["done", "done", "dead", "dead", "dead", "dead"]);
    assert_eq!(
        (
            &run.result("post307")["body"],
            elsewhere.count(),
            api.count()
        ),
        (&json!("x"), 0, 18)
    );
    assert!(api.seconds(0, 17) > 0.6, "each hop takes a permit");
}

#[test]
fn a_job_that_leaves_the_base_sends_nothing() {
    let api = Api::ok();
    let dir = Dir::of(
        &api,
        &format!(
            "/../a\n/%2e%2e/a\n//{0}/v1/a\n{1}/v10\n",
            &api.url[7..],
            api.url
        ),
    );
    let run = dir.run(&format!("run jobs --base-url {}/v1", api.url), 1);
    assert_eq!(
        (
            run.out().matches("not under --base-url").count(),
            api.count()
        ),
        (4, 0)
    );
}

#[test]
fn a_reply_is_unzipped_and_cut_at_max_body() {
    let mut zipped = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    zipped.write_all(&vec![b'7'; 20 << 20]).unwrap();
    let zipped = zipped.finish().unwrap();
    let api = Api::start(move |_| {
        status(200)
            .header("content-encoding", "gzip")
            .bytes(zipped.clone())
    });
    let run = Dir::of(&api, &jobs(1)).run("run jobs --max-body 5", 0);
    assert_fields(
        &run.result("j0"),
        json!({"body": "77777", "truncated": true}),
    );
}

#[test]
fn an_outage_spends_no_attempt_until_it_is_overdue() {
    let api = Api::with_spell(1..20, 503);
    let run =
        Dir::of(&api, &jobs(30)).run("run jobs --concurrency 1 --max-attempts 1 --backoff 1s", 0);
    assert_has(&run.err(), "sending only probes");
    assert!(api.seconds(15, 20) >= 4.0);

    let api = Api::start(|hit| status(if hit.index == 0 { 200 } else { 503 }));
    let run = Dir::of(&api, &jobs(3)).run(
        "run jobs --concurrency 1 --max-attempts 1 --max-outage 1s",
        1,
    );
    assert_fields(&run.result("j2"), json!({"outcome": "dead", "status": 503}));
}

#[test]
fn failing_alike_from_the_start_stops_the_run_unless_it_is_expected() {
    let api = Api::start(|_| status(404));
    let dir = Dir::of(&api, &jobs(50));
    let run = dir.run("run jobs --concurrency 1", 3);
    assert_has(&run.err(), "every job is failing (HTTP 404 Not Found)");
    assert!(api.count() <= 25 && run.out().is_empty());
    assert_eq!(dir.run("run jobs --dead-on 404", 1).lines().len(), 50);
}

#[test]
fn a_slow_operation_frees_its_slot_and_a_restart_goes_on_polling() {
    let api = Api::start(|hit| match (&*hit.target, hit.earlier) {
        ("/submit", _) => status(202).header("location", "/operation"),
        ("/operation", 0 | 1) => status(202).header("retry-after", 2),
        _ => status(200).body("finished"),
    });
    let dir = Dir::of(
        &api,
        &format!(
            "{}\n/other",
            json!({"id": "slow", "url": "/submit", "body": {}})
        ),
    );
    let first = dir.start("run jobs --poll-202 --concurrency 1");
    eventually("a poll and the other job", || {
        first.out().contains("done") && !api.hits_for("/operation").is_empty()
    });
    drop(first);
    assert_fields(
        &dir.run("run jobs --poll-202", 0).result("slow"),
        json!({"status": 200, "body": "finished", "attempts": 1}),
    );
    assert_eq!(
        (
            api.hits_for("/submit").len(),
            &*api.hits_for("/operation")[0].method
        ),
        (1, "GET")
    );
    assert_eq!(
        dir.run("run jobs --fresh --done-on 202", 0).result("slow")["status"],
        202
    );
}

#[test]
fn an_operation_ends_by_its_status_or_at_the_deadline() {
    let api = Api::start(|hit| match hit.target.strip_prefix("/operations/") {
        None if hit.target == "/away" => status(202).header("location", "http://127.0.0.1:1/"),
        None => status(202)
            .header("azure-asyncoperation", format!("/operations{}", hit.target))
            .header("location", "/no"),
        Some(end) => {
            status(200).body(json!({"status": if hit.earlier == 0 { "Running" } else { end }}))
        }
    });
    let run = Dir::of(&api, &named("Succeeded Failed Running away"))
        .run("run jobs --poll-202 --poll-deadline 3s", 1);
    assert_eq!(run.result("Succeeded")["outcome"], "done");
    for (id, cause) in [
        ("Failed", "ended as failed"),
        ("Running", "after --poll-deadline 3s"),
        ("away", "not under --base-url"),
    ] {
        assert_has(run.result(id)["error"].as_str().unwrap(), cause);
    }
}

#[test]
fn a_mark_a_charset_or_a_great_length_does_not_hide_what_a_reply_says() {
    let api = Api::start(|hit| {
        let padding = |megabytes: usize| "x".repeat(megabytes << 20);
        let ok = status(200);
        match &hit.target[1..] {
            "mark" => ok.body("\u{feff}{\"ok\":false}"),
            "latin" => ok
                .header("content-type", "application/json; charset=ISO-8859-1")
                .bytes(b"{\"city\":\"S\xe3o\",\"ok\":false}".into()),
            "long" => ok.body(format!(r#"{{"log":"{}","ok":false}}"#, padding(2))),
            "early" => ok.body(format!(r#"{{"ok":false,"log":"{}"}}"#, padding(9))),
            "late" => ok.body(format!(r#"{{"log":"{}","ok":false}}"#, padding(9))),
            "submit" => status(202).header("operation-location", "/operation"),
            _ => ok.body(format!(
                r#"{{"log":"{}","status":"succeeded"}}"#,
                padding(2)
            )),
        }
    });
    let dir = Dir::of(&api, &named("mark latin long early late submit"));
    let run = dir.run(
        "run jobs --dead-on 200:/ok=false --poll-202 --max-body 100",
        1,
    );
    for id in ["mark", "latin", "long", "early"] {
        assert_fields(&run.result(id), json!({"outcome": "dead", "warning": null}));
    }
    assert_eq!(run.result("latin")["body"]["city"], "São");
    assert_has(run.result("late")["warning"].as_str().unwrap(), "too long");
    assert_eq!(run.result("submit")["outcome"], "done");
}

#[test]
fn a_303_after_a_write_is_followed_and_only_the_get_is_ever_repeated() {
    let api = Api::start(|hit| match (&*hit.target, hit.earlier) {
        ("/orders", _) => status(303).header("location", "/orders/7"),
        (_, 0 | 1) => status(500),
        _ => status(200).body("the order"),
    });
    let dir = Dir::of(
        &api,
        &json!({"id": "a", "url": "/orders", "body": {}}).to_string(),
    );
    dir.run("run jobs --max-attempts 2", 1);
    dir.run("dlq redrive --state jobs.drainer", 0);
    assert_eq!(dir.run("run jobs", 0).result("a")["body"], "the order");
    let methods: Vec<_> = api.hits().into_iter().map(|hit| hit.method).collect();
    assert_eq!(methods, ["POST", "GET", "GET", "GET"]);
}

#[test]
fn each_poll_of_an_operation_has_its_own_attempts() {
    let api = Api::start(|hit| match (&*hit.target, hit.earlier) {
        ("/submit", _) => status(202).header("location", "/operation"),
        (_, 9) => status(200),
        (_, earlier) if earlier % 3 == 0 => status(429).header("retry-after-ms", 10),
        (_, earlier) if earlier % 3 == 1 => status(500),
        _ => status(202),
    });
    Dir::of(&api, &named("submit")).run("run jobs --poll-202 --max-attempts 2", 0);
}

#[test]
fn a_wait_in_the_newest_header_or_in_googles_body_is_obeyed() {
    let google = json!({"error": {"details": [{"retryDelay": "3s"}]}});
    for reply in [
        status(429).header("ratelimit", r#""default";a=0;w=3"#),
        status(429).body(google),
    ] {
        let api = Api::start(move |hit| {
            if hit.index == 0 {
                reply.clone()
            } else {
                status(200)
            }
        });
        Dir::of(&api, &jobs(1)).run("run jobs", 0);
        assert!(api.seconds(0, 1) >= 3.0);
    }
}
