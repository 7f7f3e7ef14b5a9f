use std::sync::atomic::{AtomicUsize, Ordering};

use crate::support::*;

fn aws_error(code: u16, kind: &str) -> Option<Reply> {
    Some(status(code).body(json!({"__type": kind, "message": "no"})))
}

#[test]
fn calls_are_split_by_count_and_by_bytes() {
    let aws = Aws::start();
    let link = aws.behind(|_| None);
    let big = (0..4).map(|n| {
        format!(
            "{}\n",
            json!({"url": format!("/{n}"), "body": "x".repeat(400_000)})
        )
    });
    let dir = aws
        .dir(&Api::ok(), &(jobs(25) + &big.collect::<String>()))
        .with("AWS_ENDPOINT_URL", &link.url);
    assert_has(
        &dir.run("enqueue jobs --batch b", 0).err(),
        "sent 29 jobs to jobs as batch b",
    );
    let calls = link
        .hits()
        .into_iter()
        .filter(|hit| hit.action() == "SendMessageBatch");
    let mut sizes: Vec<_> = calls
        .map(|hit| hit.json()["Entries"].as_array().unwrap().len())
        .collect();
    sizes.sort();
    assert_eq!(
        (sizes, aws.counts("jobs")),
        (vec![2, 7, 10, 10], [29, 0, 0])
    );
}

#[test]
fn what_the_queue_would_refuse_is_found_before_anything_is_sent() {
    let aws = Aws::start();
    aws.on(
        "jobs",
        "SetQueueAttributes",
        json!({"Attributes": {"MaximumMessageSize": "1024"}}),
    );
    let dir = aws.dir(
        &Api::ok(),
        &format!("fine\n{}\nbell \u{7}\n", "x".repeat(1000)),
    );
    dir.refuses("enqueue jobs", "jobs:1: not a job");
    dir.refuses("enqueue jobs --opaque", "jobs:2: with its stamp it is");
    dir.refuses(
        "enqueue jobs --opaque",
        "jobs:3: SQS refuses the character \\u{7}",
    );
    assert_eq!(aws.counts("jobs"), [0, 0, 0]);
}

#[test]
fn an_entry_that_fails_is_sent_again() {
    let aws = Aws::start();
    let calls = AtomicUsize::new(0);
    let link = aws.behind(move |hit| {
        let failed = json!({"Successful": [{"Id": "0", "MessageId": "m", "MD5OfMessageBody": ""}], "Failed": [{"Id": "1", "Code": "InternalError", "SenderFault": false}]});
        (hit.action() == "SendMessageBatch" && calls.fetch_add(1, Ordering::Relaxed) == 0).then(|| status(200).body(failed))
    });
    aws.dir(&Api::ok(), &jobs(2))
        .with("AWS_ENDPOINT_URL", &link.url)
        .run("enqueue jobs", 0);
    assert_eq!(
        aws.receive_all("jobs")
            .iter()
            .map(|message| &message["Body"])
            .collect::<Vec<_>>(),
        [r#"{"id":"j1","url":"/j1"}"#]
    );
}

#[test]
fn stopped_partway_it_says_how_to_send_exactly_the_rest() {
    let aws = Aws::start();
    let calls = AtomicUsize::new(0);
    let api = Api::ok();
    let link = aws.behind(move |hit| {
        aws_error(403, "AccessDenied").filter(|_| {
            hit.action() == "SendMessageBatch" && calls.fetch_add(1, Ordering::Relaxed) >= 3
        })
    });
    let dir = aws
        .dir(&api, &jobs(400))
        .with("AWS_ENDPOINT_URL_SQS", &link.url);
    let said = dir
        .run_unread("enqueue jobs --batch 'my batch' --table limits --json", 3)
        .err();
    assert_has(&said, "sent 30 jobs");
    assert_has(&said, "370 jobs not sent");
    dir.refuses("enqueue jobs --batch other", "allow sqs:SendMessage");

    let dir = dir.with("AWS_ENDPOINT_URL_SQS", aws.url());
    dir.run(said.split("To send the rest: drainer ").nth(1).unwrap(), 0);
    let bodies: std::collections::BTreeSet<_> = aws
        .receive_all("jobs")
        .iter()
        .map(|message| message["Body"].to_string())
        .collect();
    assert_eq!((bodies.len(), aws.counts("jobs")), (400, [0, 400, 0]));
    assert_eq!(
        dir.run("status --json --batch 'my batch' --table limits", 0)
            .lines()[0]["batch"]["sent"],
        400
    );
}

#[test]
fn with_wait_it_exits_by_its_own_batch() {
    let aws = Aws::start();
    let api = Api::start(|hit| status(if hit.index == 0 { 404 } else { 200 }));
    let dir = aws.dir(&api, &jobs(3)).with("DRAINER_TABLE", "limits");
    dir.run("enqueue jobs --batch late --wait --timeout 1s", 3);
    let _worker = dir.start("work --concurrency 1");
    dir.run("wait --batch late", 1);
    dir.write("jobs", "/a\n/b\n/c\n");
    dir.run("enqueue jobs --batch late --wait", 0);
    assert_eq!(api.count(), 6);
    dir.refuses("wait --batch typo", "no batch is named `typo`");
}

#[test]
fn the_script_sends_a_file() {
    let aws = Aws::start();
    let dir = aws
        .dir(&Api::ok(), &jobs(2))
        .with("DRAINER_BIN", env!("CARGO_BIN_EXE_drainer"));
    dir.spawn(&mut dir.command(
        concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/enqueue"),
        "jobs --queue jobs",
    ))
    .exits(0);
    assert_eq!(aws.counts("jobs"), [2, 0, 0]);
}
