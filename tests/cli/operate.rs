use crate::support::*;

fn look(dir: &Dir, flags: &str) -> Value {
    dir.run(&format!("status --json {flags}"), 0)
        .lines()
        .remove(0)
}

#[test]
fn status_follows_a_batch_from_no_workers_to_idle() {
    let aws = Aws::start();
    let api = Api::start(|hit| status(if hit.target == "/j0" { 404 } else { 200 }).after(400));
    let dir = aws.dir(&api, &jobs(50));
    dir.run("enqueue jobs --batch b --table limits", 0);
    aws.send("/unbatched");
    assert_fields(
        &look(&dir, ""),
        json!({"waiting": 51, "done": null, "dead": 0, "per_second": null, "bottleneck": null, "approximate": true}),
    );
    aws.tag(json!({"drainer:table": "limits"}));
    assert_fields(
        &look(&dir, ""),
        json!({"tasks": 0, "eta_seconds": null, "bottleneck": "no-workers"}),
    );

    let _worker = dir.start("work --rate 50/s --concurrency 2");
    eventually("the remedy", || {
        dir.run("status", 0).out().contains("tasks would fill it")
    });
    assert_fields(
        &look(&dir, ""),
        json!({"tasks": 1, "slots": 2, "limit_per_second": 50.0}),
    );
    eventually("an ETA", || {
        look(&dir, "--deadline 1h")["meets_deadline"] == true
    });
    eventually("a missed deadline", || {
        dir.run("status --deadline 1s", 0)
            .out()
            .contains("will be missed")
    });
    eventually("the totals", || {
        look(&dir, "")["done"] == 50 && look(&dir, "--batch b")["done"] == 49
    });
    eventually("idleness", || look(&dir, "")["running"] == 0);
    assert_fields(
        &look(&dir, ""),
        json!({"waiting": 0, "dead": 1, "bottleneck": "idle"}),
    );
    dir.run("wait --settle 1s", 1);
    dir.run("wait --timeout 3s", 3);
}

#[test]
fn status_warns_when_retention_would_expire_the_backlog() {
    let aws = Aws::start();
    let api = Api::ok();
    let dir = aws.dir(&api, &jobs(9)).with("DRAINER_TABLE", "limits");
    dir.run("enqueue jobs", 0);
    dir.run("set-rate 1/d", 0);
    assert_has(
        &dir.run("status", 0).out(),
        "the backlog needs 9d, and SQS deletes a message 4d after",
    );
}

#[test]
fn steering_reaches_a_fleet_and_a_run_alike_and_outlasts_restarts() {
    for (command, place) in [
        ("work --table limits", "--table limits"),
        ("run jobs", "--state jobs.drainer"),
    ] {
        let aws = Aws::start();
        let api = Api::ok();
        let dir = aws.dir(&api, &jobs(400)).with("DRAINER_RATE", "2/s");
        dir.run("enqueue jobs", 0);
        let first = dir.start(command);
        api.wait_for(1);
        dir.run(&format!("pause {place}"), 0);
        pause(3000);
        let before = api.count();
        pause(1500);
        drop(first);
        dir.run(&format!("set-rate unlimited {place}"), 0);
        let _second = dir.start(command);
        pause(2000);
        assert_eq!(
            (api.count(), &look(&dir, place)["bottleneck"]),
            (before, &json!("paused"))
        );
        assert_has(
            &dir.run(&format!("status {place}"), 0).out(),
            "`drainer set-rate unlimited` overrides --rate 2/s",
        );
        dir.run(&format!("resume {place}"), 0);
        api.wait_for(390);
        dir.run(&format!("set-rate --clear {place}"), 0);
        assert_eq!(look(&dir, place)["overrides"], json!([]));
    }
}

#[test]
fn a_run_can_be_watched_and_waited_for() {
    let api = Api::ok();
    let dir = Dir::of(&api, &jobs(40));
    let run = dir.start("run jobs --rate 5/s");
    api.wait_for(1);
    let watch = dir.start("status --state jobs.drainer --watch");
    dir.run("wait --state jobs.drainer --timeout 0s", 3);
    dir.run("wait --state jobs.drainer", 0);
    assert_eq!(api.count(), 40);
    run.exits(0);
    assert!(
        watch.out().matches("bottleneck").count() > 1 && watch.out().contains(['▅', '▆', '▇', '█']),
        "{}",
        watch.out()
    );
    assert_fields(
        &look(&dir, "--state jobs.drainer"),
        json!({"done": 40, "bottleneck": "idle", "approximate": false}),
    );
}

#[test]
fn dead_jobs_are_listed_in_place_and_redriven_by_filter() {
    for (command, place) in [
        ("work --until-empty", ""),
        ("run jobs", "--state jobs.drainer"),
    ] {
        let aws = Aws::start();
        let api = Api::start(|hit| match (&*hit.target, hit.earlier) {
            ("/j0" | "/j1" | "/j2", 0) => status(422).body("no such \u{1b}[2Jplan"),
            ("/j3", 0) => status(404),
            _ => status(200),
        });
        let dir = aws
            .dir(&api, &jobs(9).replace('}', r#","body":{}}"#))
            .with("DRAINER_BATCH", "b");
        dir.run("enqueue jobs", 0);
        dir.run(command, 1);
        let listed = dir.run(&format!("dlq list {place}"), 0).out();
        assert_has(
            &listed,
            "      3  HTTP 422 Unprocessable Entity\n         ids: j",
        );
        assert_has(&listed, "one reply: no such \\u{1b}[2Jplan");
        assert_fields(
            &dir.run(&format!("dlq list --json --reason 404 {place}"), 0)
                .lines()[0],
            json!({"id": "j3", "attempts": 1, "batch": "b"}),
        );
        assert_has(
            &dir.run(&format!("dlq list --batch other {place}"), 0).err(),
            "no dead jobs",
        );

        dir.run(&format!("dlq redrive --id j0 --new-keys {place}"), 0);
        assert_has(
            &dir.run(&format!("dlq redrive --reason 'NO SUCH' {place}"), 0)
                .err(),
            "2 jobs",
        );
        dir.run(command, i32::from(command.starts_with("run")));
        let is_same_key = |target| matches!(&api.hits_for(target)[..], [one, other] if one.header("idempotency-key") == other.header("idempotency-key"));
        assert_eq!(
            (api.count(), ["/j0", "/j1"].map(is_same_key)),
            (12, [false, true])
        );
        assert_eq!(
            dir.run(&format!("dlq list --json {place}"), 0)
                .lines()
                .len(),
            1
        );
    }
}

#[test]
fn an_interrupted_redrive_loses_nothing() {
    let aws = Aws::start();
    (0..15).for_each(|n| {
        drop(aws.on(
            "dead",
            "SendMessage",
            json!({"MessageBody": format!("/{n}")}),
        ))
    });
    let refusing = aws.behind(|hit| {
        (hit.action() == "SendMessageBatch")
            .then(|| status(403).body(json!({"__type": "AccessDenied"})))
    });
    let dir = aws
        .dir(&Api::ok(), "")
        .with("AWS_ENDPOINT_URL", &refusing.url);
    dir.refuses("dlq redrive", "sqs:SendMessage");
    assert_eq!(aws.counts("dead"), [15, 0, 0]);

    let hanging = aws
        .behind(|hit| (hit.action() == "DeleteMessageBatch").then(|| status(200).after(600_000)));
    let dir = dir.with("AWS_ENDPOINT_URL", &hanging.url);
    let redrive = dir.start("dlq redrive");
    eventually("the first copies", || aws.counts("jobs")[0] > 0);
    drop(redrive);
    assert_eq!(aws.counts("dead").iter().sum::<u64>(), 15);
}

#[test]
fn results_come_back_once_each_and_safe_for_a_spreadsheet() {
    let aws = Aws::start();
    let api = Api::start(|hit| {
        status(
            if hit.target == "/j0" || (hit.target == "/j1" && hit.earlier == 0) {
                404
            } else {
                200
            },
        )
        .body("=1+1\u{1b}")
    });
    aws.tag(
        json!({"drainer:results": format!("s3://{}/r", aws.bucket), "drainer:table": "limits"}),
    );
    let dir = aws.dir(&api, &jobs(5));
    dir.run("enqueue jobs --batch b", 0);
    aws.send("/unbatched");
    dir.run(
        &format!("work --until-empty --out s3://{}/r", aws.bucket),
        1,
    );
    dir.run("dlq redrive", 0);
    dir.run(
        &format!("work --until-empty --out s3://{}/r", aws.bucket),
        1,
    );
    assert_fields(&look(&dir, ""), json!({"done": 5, "dead": 1}));

    let count = |flags: &str| dir.run(&format!("results {flags}"), 0).lines().len();
    assert_eq!(
        [count(""), count("--batch b"), count("--outcome dead")],
        [6, 5, 1]
    );
    let csv = dir.run("results --outcome dead --format csv", 0).out();
    assert_has(&csv, "\r\nj0,dead,404,1,");
    assert_has(&csv, ",'=1+1\\u{1b},");
    dir.run(&format!("run jobs --out s3://{}/run", aws.bucket), 1);
    assert_eq!(
        [
            count("--state jobs.drainer --outcome done"),
            count(&format!("--out s3://{}/run", aws.bucket))
        ],
        [4, 5]
    );
    let twice = dir.run("results", 0).out().repeat(2);
    dir.write("saved", twice + "{\"id\":\"cut");
    assert_eq!(count("--out saved"), 6);
}

#[test]
fn plan_sizes_a_workload_or_says_that_it_cannot_be_done() {
    let dir = Dir::new();
    let workload = "plan --jobs 10000 --rate 5/s --duration 2.5s";
    let plan = dir
        .run(&format!("{workload} --deadline 6h --concurrency 1"), 0)
        .out();
    assert_has(&plan, "15 tasks at --concurrency 1: ends in 34m 3s");
    assert_has(&plan, "in 6h       2 tasks");
    assert_has(
        &dir.run(&format!("{workload} --deadline 10m"), 0).out(),
        "impossible at 5/s, with any number of tasks: 10m needs a limit of 1025/m",
    );
    assert_eq!(
        dir.run(
            &format!("{workload} --deadline 1h --headroom 50% --json"),
            0
        )
        .lines()[0]["meets_deadline"],
        false
    );
}

#[test]
fn check_names_each_fault_with_its_fix_and_takes_no_job() {
    let aws = Aws::start();
    let ecs = Ecs::start(1);
    aws.send("/a");
    let link = aws.behind(|_| None);
    let dir = ecs
        .reached_from(aws.dir(&Api::ok(), ""))
        .with("AWS_ENDPOINT_URL", &link.url);
    let report = dir
        .run(
            &format!(
                "check --table limits --service jobs/drainer --out s3://{}",
                aws.bucket
            ),
            0,
        )
        .out();
    for part in [
        "ok   dead letters",
        "fix: set its MessageRetentionPeriod",
        "fix: turn on the table's TTL",
        "runs 1 of 1 tasks",
        "ok   results",
    ] {
        assert_has(&report, part);
    }
    let report = dir
        .run("check --table nope --dlq nope --out s3://nope", 2)
        .out();
    assert_eq!(report.matches("FAIL").count(), 3, "{report}");
    assert!(
        link.hits()
            .iter()
            .all(|hit| hit.action() != "ReceiveMessage")
    );
    assert_eq!(
        aws.dynamodb("Scan", json!({"TableName": "limits"}))["Count"],
        0
    );

    let denying = aws.behind(|hit| {
        (hit.action() == "DeleteMessageBatch")
            .then(|| status(403).body(json!({"__type": "AccessDenied"})))
    });
    assert_has(
        &dir.with("AWS_ENDPOINT_URL", &denying.url)
            .run("check", 2)
            .out(),
        "fix: allow sqs:DeleteMessage",
    );
}

#[test]
fn colour_follows_no_color() {
    let dir = Dir::new().with("CLICOLOR_FORCE", 1);
    assert_has(&dir.run("status", 2).err(), "\u{1b}[");
    assert!(
        !dir.with("NO_COLOR", 1)
            .run("status", 2)
            .err()
            .contains('\u{1b}')
    );
}

#[test]
fn a_scan_of_dead_letters_outlasts_empty_answers_or_says_that_it_is_incomplete() {
    let aws = Aws::start();
    aws.on("dead", "SendMessage", json!({"MessageBody": "/a"}));
    let empty_until = |calls: usize| {
        aws.behind(move |hit| {
            (hit.action() == "ReceiveMessage" && hit.index < calls).then(|| status(200).body("{}"))
        })
    };
    let dir = |link: &Api| aws.dir(&Api::ok(), "").with("AWS_ENDPOINT_URL", &link.url);
    assert_eq!(
        dir(&empty_until(15))
            .run("dlq list --json", 0)
            .lines()
            .len(),
        1
    );
    assert_has(
        &dir(&empty_until(usize::MAX)).run("dlq redrive", 3).err(),
        "the scan is incomplete",
    );
}
