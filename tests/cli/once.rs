//! With no option given, a write happens once, and never on top of a later one.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::io::AsyncReadExt;

use crate::support::front::sockets;
use crate::support::*;

fn is_in_doubt(result: &Value) -> bool {
    result["outcome"] == "dead" && result["error"].as_str().unwrap().starts_with("in doubt")
}

fn assert_none_twice(api: &Api) {
    assert_eq!(BTreeSet::from_iter(api.targets()).len(), api.count());
}

/// Each of these in turn, and then 200.
fn answering(statuses: &'static [u16]) -> Api {
    let count = AtomicUsize::new(0);
    Api::start(move |_| {
        status(
            *statuses
                .get(count.fetch_add(1, Ordering::Relaxed))
                .unwrap_or(&200),
        )
    })
}

fn write(method: &str, url: &str, body: Value) -> String {
    format!("{}\n", json!({"method": method, "url": url, "body": body}))
}

/// Each record is PUT three times.
fn versions(records: usize) -> String {
    let put = |n| {
        write(
            "PUT",
            &format!("/r{}", n % records),
            json!({"v": n / records}),
        )
    };
    (0..3 * records).map(put).collect()
}

fn versions_seen(api: &Api, target: &str) -> Vec<Value> {
    let mut seen: Vec<_> = api
        .hits_for(target)
        .iter()
        .map(|hit| hit.json()["v"].take())
        .collect();
    seen.dedup();
    seen
}

fn fleet(api: &Api, jobs: &str) -> (Aws, Dir) {
    let aws = Aws::start();
    aws.tag(
        json!({"drainer:table": "limits", "drainer:results": format!("s3://{}/r", aws.bucket)}),
    );
    let dir = aws.dir(api, jobs);
    (aws, dir)
}

fn send_in_batch(aws: &Aws, job: Value) {
    let batch = json!({"drainer.batch": {"DataType": "String", "StringValue": "b"}});
    aws.on(
        "jobs",
        "SendMessage",
        json!({"MessageBody": job.to_string(), "MessageAttributes": batch}),
    );
}

#[test]
fn a_post_with_no_answer_is_in_doubt_and_goes_again_only_when_asked() {
    let api = Api::start(|hit| match &*hit.target {
        "/j0" => status(200).after(3000),
        "/j1" => status(504),
        _ => status(524),
    });
    let dir = Dir::of(&api, &posts(3));
    let run = dir.run("run jobs --timeout 500ms", 1);
    assert!(run.lines().iter().all(is_in_doubt), "{}", run.out());
    dir.run("run jobs --timeout 500ms", 1);
    assert_eq!(api.count(), 3);
    dir.run("run jobs --timeout 500ms --redo dead", 1);
    assert_eq!(api.count(), 6);
}

#[test]
fn a_post_whose_connection_drops_is_in_doubt() {
    static REQUESTS: AtomicUsize = AtomicUsize::new(0);
    let url = sockets(|_, mut socket| async move {
        if socket.read(&mut [0; 4096]).await? > 0 {
            REQUESTS.fetch_add(1, Ordering::Relaxed);
        }
        Ok(())
    });
    let dir = Dir::of(&Api::ok(), &posts(1)).with("DRAINER_BASE_URL", format!("http://{url}"));
    assert!(is_in_doubt(&dir.run("run jobs", 1).result("j0")));
    assert_eq!(REQUESTS.load(Ordering::Relaxed), 1);
}

#[test]
fn the_apis_own_failures_are_believed_and_consent_brings_retries() {
    for (statuses, flags) in [
        (&[500, 502, 503][..], ""),
        (&[504], "--retry-on 504"),
        (&[504, 409], "--idempotent"),
    ] {
        let api = answering(statuses);
        Dir::of(&api, &posts(1)).run(&format!("run jobs --backoff 10ms {flags}"), 0);
        assert_eq!(api.count(), statuses.len() + 1);
    }
    Dir::of(&answering(&[409]), &posts(1)).run("run jobs --idempotent", 1);
}

#[test]
fn a_killed_run_sends_no_post_twice_and_doubts_few_that_never_went() {
    let api = Api::start(|_| status(200).after(1000));
    let dir = Dir::of(&api, &posts(40));
    let killed = dir.start("run jobs --rate 10/s");
    api.wait_for(15);
    drop(killed);
    let run = dir.run("run jobs", 1);
    assert_none_twice(&api);
    assert_eq!(run.lines().len(), 40);
    assert!(api.count() >= 35, "{} were sent", api.count());
}

#[test]
fn a_killed_workers_posts_are_dead_letters_that_a_redrive_sends() {
    let api = Api::start(|_| status(200).after(2000));
    let (aws, dir) = fleet(&api, &posts(3));
    dir.run("enqueue jobs --batch b", 0);
    let killed = dir.start("work --visibility-timeout 5s");
    api.wait_for(3);
    drop(killed);
    dir.run("work --until-empty", 1);
    assert_eq!((api.count(), aws.counts("dead")[0]), (3, 3));
    assert!(
        dir.run("results --batch b", 0)
            .lines()
            .iter()
            .all(is_in_doubt)
    );
    dir.run("dlq redrive", 0);
    dir.run("work --until-empty", 0);
    assert_eq!(api.count(), 6);
}

#[test]
fn a_producers_retry_is_one_job() {
    let api = Api::ok();
    let (aws, dir) = fleet(&api, "");
    for _ in 0..2 {
        send_in_batch(&aws, json!({"id": "a", "url": "/write", "body": {}}));
        send_in_batch(&aws, json!({"id": "b", "url": "/read"}));
    }
    dir.run("work --until-empty", 0);
    assert_eq!(api.hits_for("/write").len(), 1);
    let waited = dir.run("wait --batch b --expect 3 --settle 0s --json", 3);
    assert_fields(&waited.lines()[0], json!({"done": 2, "missing": 1}));
}

#[test]
fn a_second_delivery_of_an_event_is_sent_once_even_with_no_table() {
    let api = Api::ok();
    let aws = Aws::start();
    for id in ["one", "one", "two"] {
        aws.send(json!({"MessageId": id, "Message": posts(1)}));
    }
    aws.dir(&api, "")
        .run("work --envelope sns --until-empty", 0);
    assert_eq!(api.count(), 2);
}

#[test]
fn a_file_is_enqueued_once_and_an_overlapping_one_repeats_no_write() {
    let api = Api::ok();
    let (_aws, dir) = fleet(&api, &posts(2));
    dir.run("enqueue jobs --batch b", 0);
    dir.refuses("enqueue jobs --batch b", "has been sent already");
    dir.write("jobs", posts(3));
    dir.run("enqueue jobs --batch b", 0);
    dir.run("work --until-empty", 0);
    assert_eq!(api.count(), 3);
    dir.run("wait --batch b --settle 0s", 0);
}

#[test]
fn a_silent_table_makes_writes_wait() {
    let api = Api::ok();
    let (aws, dir) = fleet(&api, &posts(3));
    dir.run("enqueue jobs", 0);
    let refused = AtomicUsize::new(0);
    let deaf = aws.behind(move |hit| {
        (hit.body.contains("write#") && refused.fetch_add(1, Ordering::Relaxed) < 9)
            .then(|| status(500))
    });
    let worker = dir.with("AWS_ENDPOINT_URL_DYNAMODB", &deaf.url);
    assert_has(&worker.run("work --until-empty", 0).err(), "trying again");
    assert_eq!(api.count(), 3);
}

#[test]
fn a_files_writes_to_one_record_go_in_order_through_failures() {
    let api = answering(&[503, 200, 503, 503, 200, 200, 503]);
    let dir = Dir::of(&api, &versions(4));
    dir.run("run jobs --backoff 100ms", 0);
    for record in 0..4 {
        assert_eq!(versions_seen(&api, &format!("/r{record}")), [0, 1, 2]);
    }
}

#[test]
fn only_the_latest_is_sent_if_asked_and_an_earlier_one_when_that_has_gone() {
    let api = Api::ok();
    let dir = Dir::of(&api, &versions(2));
    let results = dir.run("run jobs --order latest", 0).lines();
    assert_eq!(
        results.iter().filter(|it| it["superseded"] == true).count(),
        4
    );
    assert_eq!(versions_seen(&api, "/r0"), [2]);
    dir.write(
        "jobs",
        versions(2).lines().take(4).collect::<Vec<_>>().join("\n"),
    );
    dir.run("run jobs --order latest", 0);
    assert_eq!(versions_seen(&api, "/r0"), [2, 1]);
}

#[test]
fn a_dead_write_is_not_redone_on_top_of_a_later_one() {
    let api = answering(&[422, 422]);
    let patch = |field: &str| write("PATCH", "/r", json!({field: 1}));
    let later = write("PATCH", "/r", json!({"a": 2}));
    let dir = Dir::of(&api, &(patch("a") + &patch("b") + &later));
    dir.refuses("run jobs", "--order");
    dir.run("run jobs --order strict", 1);
    assert_has(
        &dir.run("run jobs --order strict --redo dead", 1).out(),
        "--order",
    );
    assert_eq!(
        api.hits()[3..].iter().map(Hit::json).collect::<Vec<_>>(),
        [json!({"b": 1})]
    );
    dir.run("run jobs --order any --redo dead", 0);
}

#[test]
fn a_redrive_undoes_no_later_write() {
    let api = answering(&[422]);
    let (aws, dir) = fleet(&api, "");
    for (version, code) in [(0, 1), (1, 0)] {
        aws.send(write("PUT", "/r", json!({"v": version})));
        dir.run("work --until-empty", code);
    }
    dir.run("dlq redrive", 0);
    dir.run("work --until-empty", 1);
    assert_has(&dir.run("dlq list", 0).out(), "--order");
    dir.run("dlq redrive", 0);
    dir.run("work --until-empty --order latest", 0);
    assert_eq!(versions_seen(&api, "/r"), [0, 1]);
}

#[test]
fn a_done_post_goes_again_only_when_asked() {
    let rows = "name,city,plan\nAl,Oslo,a\nBo,Rome,b\n";
    let ids = "--row-as-body --id-column name";
    for (first, edited, second, changed) in [
        (
            r#"--body-template '{"n": "{name}"}'"#,
            rows,
            r#"--body-template '{"n": "{name}", "x": 1}'"#,
            2,
        ),
        (
            "--row-as-body",
            "name,city,plan,note\nAl,Oslo,a,\nBo,Rome,b,\n",
            "--row-as-body",
            2,
        ),
        (
            "--row-as-body",
            "name,city,plan\nAl,Oslo,a\nBo,Roma,b\n",
            "--row-as-body",
            1,
        ),
        (ids, "name,city,plan\nAl,Bern,c\nBo,Rome,b\n", ids, 1),
        (ids, rows, "--row-as-body --id-column city", 2),
    ] {
        for (redo, sent) in [("none", 0), ("changed", changed)] {
            let api = Api::ok();
            let dir = Dir::of(&api, rows);
            dir.run(&format!("run jobs --url-template /new {first}"), 0);
            dir.write("jobs", edited);
            let again = format!("run jobs --url-template /new {second}");
            dir.refuses(&again, "--redo changed");
            dir.run(&format!("{again} --redo {redo}"), 0);
            assert_eq!(dir.run(&again, 0).lines().len(), 2);
            assert_eq!(api.count(), 2 + sent, "{second} --redo {redo}");
        }
    }
}

#[test]
fn new_rows_and_idempotent_writes_need_no_asking() {
    let api = Api::ok();
    let dir = Dir::of(&api, "name,city\nAl,Oslo\n");
    let line = "run jobs --url-template /new --row-as-body";
    dir.run(line, 0);
    dir.write("jobs", "name,city\nCy,Lima\n");
    dir.run(line, 0);
    dir.write("jobs", "name,city,note\nCy,Lima,x\n");
    dir.run(&format!("{line} --idempotent"), 0);
    assert_eq!(api.count(), 3);
}

#[test]
fn an_edit_that_is_undone_is_noticed() {
    let api = Api::ok();
    let price = |price: u32| write("POST", "/price", json!({"price": price}));
    let dir = Dir::of(&api, &price(1));
    dir.run("run jobs", 0);
    dir.write("jobs", price(2));
    dir.run("run jobs --redo changed", 0);
    dir.write("jobs", price(1));
    dir.refuses("run jobs", "--redo changed");
    dir.run("run jobs --redo changed", 0);
    assert_eq!(api.hits()[2].json()["price"], 1);
    assert_ne!(
        api.hits()[2].header("idempotency-key"),
        api.hits()[0].header("idempotency-key")
    );
}

#[test]
fn our_own_sheet_posts_no_done_row_unasked() {
    let api = answering(&[200, 422]);
    let dir = Dir::of(&api, "name\nAl\nBo\n");
    let flags = "--url-template /new --body-template '{\"n\": \"{name}\"}' --concurrency 1";
    dir.run(
        &format!("run jobs {flags} --format sheet --out done.csv"),
        1,
    );
    dir.refuses(&format!("run done.csv {flags}"), "--where outcome=dead");
    dir.run(&format!("run done.csv {flags} --where outcome=dead"), 0);
    assert_eq!(api.count(), 3);
}

#[test]
fn jobs_sent_as_someone_else_do_not_count_as_done() {
    let api = Api::ok();
    let dir = Dir::of(&api, &jobs(2)).with("API_KEY", "key-for-tests-0123");
    let line = "run jobs -H 'Authorization: ${API_KEY}' -H 'X-Key: ${file:key}' -H 'X-Account: a'";
    dir.write("key", "first-key-0123456");
    dir.run(line, 0);
    dir.write("key", "second-key-012345");
    dir.run(line, 0);
    dir.refuses(&line.replace(": a", ": b"), "--redo all");
    let dir = dir.with("API_KEY", "key-for-real-01234");
    dir.refuses(line, "--redo all");
    assert!(!dir.everything().contains("key-for-"));

    let dir = Dir::new();
    dir.write("jobs", "a\n");
    dir.run("run jobs --rate unlimited --exec cat", 0);
    dir.refuses("run jobs --rate unlimited --exec rev", "--redo all");
}

#[test]
fn a_changed_rule_judges_the_stored_replies_again() {
    let api = Api::start(|hit| match &*hit.target {
        "/j0" => status(200).body(r#"{"state": "rejected"}"#),
        "/j1" => status(409),
        _ => status(200).body(r#"{"state": "fine"}"#),
    });
    let dir = Dir::of(&api, &posts(3));
    for (rules, code, outcomes) in [
        ("", 1, ["done", "dead", "done"]),
        (
            "--dead-on /state=rejected --done-on 409",
            1,
            ["dead", "done", "done"],
        ),
        ("--done-on 409", 0, ["done"; 3]),
        ("--require /id", 1, ["dead"; 3]),
    ] {
        let run = dir.run(&format!("run jobs {rules}"), code);
        assert_eq!(
            ["j0", "j1", "j2"].map(|id| run.result(id)["outcome"].take()),
            outcomes,
            "{rules}"
        );
    }
    assert_eq!(api.count(), 3);
}

#[test]
fn old_answers_are_not_passed_off_as_new() {
    let api = Api::ok();
    let dir = Dir::of(&api, &jobs(2));
    dir.run("run jobs", 0);
    let state = rusqlite::Connection::open(dir.path("jobs.drainer")).unwrap();
    let age = "UPDATE jobs SET result = json_set(result, '$.finished_at', '2026-01-01T00:00:00Z')";
    state.execute(age, []).unwrap();
    dir.write("jobs", jobs(3));
    dir.refuses("run jobs", "--max-age");
    dir.run("run jobs --redo none", 0);
    assert_eq!(api.count(), 3);
    dir.run("run jobs --max-age 1h", 0);
    assert_eq!(api.count(), 5);
    dir.write("jobs", posts(1));
    dir.refuses("run jobs --max-age 1h", "--max-age does nothing");
}

#[test]
fn a_checkpoint_that_was_cut_short_is_no_damage() {
    let api = Api::start(|hit| status(200).after(if hit.target == "/j9" { 3000 } else { 0 }));
    let dir = Dir::of(&api, &jobs(10));
    dir.run("run jobs --first 1", 0);
    let killed = dir.start("run jobs");
    eventually("nine results", || killed.lines().len() == 9);
    pause(500);
    drop(killed);
    let mut file = std::fs::read(dir.path("jobs.drainer")).unwrap();
    file.extend([7; 1000]);
    dir.write("jobs.drainer", file);
    dir.run("run jobs", 0);
    assert_eq!(api.count(), 11);
}
