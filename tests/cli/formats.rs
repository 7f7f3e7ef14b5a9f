//! What earlier releases stored still opens. The fixtures are never edited: a new version gets new ones.

use crate::support::*;

#[test]
fn a_version_1_state_file_opens_whole_and_goes_on() {
    let dir = Dir::new();
    dir.write("state", include_bytes!("../fixtures/v1/state.drainer"));
    dir.write(
        "jobs",
        "{\"id\":\"done\"}\n{\"id\":\"dead\"}\n{\"id\":\"left\"}\n",
    );
    assert_fields(
        &dir.run("dlq list --json --state state", 0).lines()[0],
        json!({"id": "dead", "reason": "exit status: 65: no good"}),
    );
    let run = dir.run(
        r#"run jobs --state state --rate 10/s --exec "sh -c 'echo $DRAINER_JOB_KEY'""#,
        1,
    );
    assert_fields(
        &run.result("done"),
        json!({"body": {"id": "done"}, "finished_at": "2026-12-25T20:40:04Z"}),
    );
    assert_fields(
        &run.result("left"),
        json!({"attempts": 2, "batch": "nightly", "body": "c0a3230a-e877-4266-ab9b-dbf34c8308d7"}),
    );
}

#[test]
fn a_version_1_state_file_still_recognises_its_requests() {
    let dir = Dir::new();
    dir.write("state", include_bytes!("../fixtures/v1/requests.drainer"));
    dir.write("jobs", "http://elsewhere/\nhttp://elsewhere/new\n");
    let run = dir.run(
        "run jobs --state state --rate 1/s --base-url https://api.example.com",
        1,
    );
    assert_eq!(
        run.result("e8860103f285e49f")["key"],
        "5d186928-38c0-48fb-9b06-0621cc09da3e"
    );
}

#[test]
fn version_1_table_items_open_whole_and_a_newer_one_is_refused() {
    let aws = Aws::start();
    let api = Api::ok();
    let put =
        |item: Value| drop(aws.dynamodb("PutItem", json!({"TableName": "limits", "Item": item})));
    let fixture = json_lines(include_str!("../fixtures/v1/table.jsonl"));
    fixture.iter().cloned().for_each(|mut item| {
        item.as_object_mut().unwrap().remove("expires");
        put(item);
    });
    let dir = aws.dir(&api, "").with("DRAINER_TABLE", "limits");
    let seen = dir
        .run("status --json --batch nightly", 0)
        .lines()
        .remove(0);
    assert_fields(
        &seen,
        json!({"batch": {"name": "nightly", "sent": 3, "done": 1, "dead": 1}, "limit_per_second": 5.0, "bottleneck": "paused"}),
    );
    assert_has(&seen["overrides"].to_string(), "drainer scale 4");

    aws.send("/a");
    dir.run("resume", 0);
    dir.run(
        "work --rate 10/s --quota 9/d --max-in-flight 5 --until-empty",
        0,
    );
    assert_fields(
        &dir.run("status --json", 0).lines()[0],
        json!({"done": 2, "dead": 1}),
    );

    put(json!({"pk": {"S": "pace#jobs"}, "v": {"N": "2"}}));
    dir.refuses("work", "upgrade drainer");
}

#[test]
fn a_worker_keeps_what_it_does_not_know_and_leaves_a_later_version_alone() {
    let aws = Aws::start();
    let link = aws.behind(|_| None);
    let api = Api::start(|_| status(404));
    let send = |body: &str, stamp: Value| {
        let stamp = json!({"drainer": {"DataType": "String", "StringValue": stamp.to_string()}});

        aws.on(
            "jobs",
            "SendMessage",
            json!({"MessageBody": body, "MessageAttributes": stamp}),
        );
    };
    send("/later", json!({"v": 2, "key": {"another": "shape"}}));
    send("/known", json!({"v": 1, "key": "k", "colour": ["red"]}));
    let pace = json!({"colour": "red", "throttle": {"until": 0, "shade": "dark"}}).to_string();
    let item =
        json!({"pk": {"S": "pace#jobs"}, "v": {"N": "1"}, "rev": {"N": "1"}, "doc": {"S": pace}});
    aws.dynamodb("PutItem", json!({"TableName": "limits", "Item": item}));
    let worker = aws
        .dir(&api, "")
        .with("AWS_ENDPOINT_URL_SQS", &link.url)
        .start("work --table limits");
    eventually("the dead letter", || aws.counts("dead")[0] == 1);
    worker.stop(0);

    assert_eq!(
        (api.targets(), aws.counts("jobs")),
        (vec!["/known".into()], [0, 1, 0])
    );
    let entries = |action: &str| {
        link.hits()
            .iter()
            .find(|hit| hit.action() == action)
            .unwrap()
            .json()["Entries"][0]
            .take()
    };
    assert_eq!(
        entries("ChangeMessageVisibilityBatch")["VisibilityTimeout"],
        900
    );
    assert_has(
        entries("SendMessageBatch")["MessageAttributes"]["drainer"]["StringValue"]
            .as_str()
            .unwrap(),
        r#""colour":["red"]"#,
    );
    let stored = aws.dynamodb(
        "GetItem",
        json!({"TableName": "limits", "Key": {"pk": {"S": "pace#jobs"}}}),
    );
    let stored: Value = stored["Item"]["doc"]["S"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap();
    assert_eq!(
        [
            &stored["colour"],
            &stored["throttle"]["shade"],
            &stored["configured"]
        ],
        ["red", "dark", "unlimited"]
    );
}

#[test]
fn the_pages_and_tenants_that_version_0_2_stored_open_whole() {
    let dir = Dir::new();
    dir.write("state", include_bytes!("../fixtures/0.2/pages.drainer"));
    dir.write("out", include_str!("../fixtures/0.2/results.jsonl"));
    let results = dir.run("results --state state", 0).lines();
    assert_eq!(results, dir.run("results --out out", 0).lines());
    assert_fields(
        &results[1],
        json!({"id": "short", "tenant": "acme", "page": 2, "last": true}),
    );
    dir.run("dlq redrive --state state --tenant beta", 0);
    assert_fields(
        &dir.run("status --state state --json", 0).lines()[0],
        json!({"waiting": 1, "done": 1, "pages": 4}),
    );
}

#[test]
fn the_items_and_the_stamp_that_version_0_2_stored_open_whole() {
    let aws = Aws::start();
    let api = Api::ok();
    for mut item in json_lines(include_str!("../fixtures/0.2/table.jsonl")) {
        item.as_object_mut().unwrap().remove("expires");
        aws.dynamodb("PutItem", json!({"TableName": "limits", "Item": item}));
    }
    let dir = aws.dir(&api, "/a").with("DRAINER_TABLE", "limits");
    let seen = dir
        .run("status --json --batch nightly", 0)
        .lines()
        .remove(0);
    assert_eq!(
        (&seen["pages"], &seen["held_up"][0]["tenant"]),
        (&json!(4), &json!("held"))
    );
    dir.refuses("enqueue jobs --batch wrong", "was cancelled");

    let stamp = json!({"drainer": {"DataType": "String", "StringValue": include_str!("../fixtures/0.2/stamp.json")}});
    aws.on(
        "dead",
        "SendMessage",
        json!({"MessageBody": "/long", "MessageAttributes": stamp}),
    );
    dir.run("dlq redrive", 0);
    dir.run(
        "work --next-page page=/next --tenant-rate 5/s --tenant-max-in-flight 2 --until-empty",
        0,
    );
    assert_eq!(api.targets(), ["/long?page=3"]);
}

#[test]
fn a_state_file_of_each_version_is_migrated_with_every_row() {
    let fixtures: [&[u8]; 4] = [
        include_bytes!("../fixtures/v1/state.drainer"),
        include_bytes!("../fixtures/v1/requests.drainer"),
        include_bytes!("../fixtures/0.2/pages.drainer"),
        include_bytes!("../fixtures/0.2/skipped.drainer"),
    ];
    let rows = |dir: &Dir, table: &str| {
        let db = rusqlite::Connection::open(dir.path("state")).unwrap();
        let Ok(mut select) = db.prepare(&format!("SELECT * FROM {table}")) else {
            return Vec::new();
        };
        let rows = select.query_map([], |row| Ok(format!("{row:?}")));
        rows.unwrap().map(Result::unwrap).collect()
    };
    for fixture in fixtures {
        let dir = Dir::new();
        dir.write("state", fixture);
        let tables = || ["jobs", "pages", "skipped", "docs"].map(|table| rows(&dir, table));
        let before = tables();
        assert!(!before[0].is_empty());
        dir.run("results --state state", 0);
        assert_eq!(tables(), before);
        assert_has(&rows(&dir, "pragma_user_version")[0], "3");
    }
}
