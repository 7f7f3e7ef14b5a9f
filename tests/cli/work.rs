use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use rustix::process::Signal;

use crate::support::*;

fn stamp(message: &Value) -> Value {
    serde_json::from_str(
        message["MessageAttributes"]["drainer"]["StringValue"]
            .as_str()
            .unwrap(),
    )
    .unwrap()
}

#[test]
fn jobs_end_done_or_as_dead_letters_with_their_reason() {
    let aws = Aws::start();
    let api =
        Api::start(|hit| status(if hit.target == "/gone" { 404 } else { 200 }).body("\u{7}why"));
    let dir = aws.dir(&api, &jobs(25));
    dir.run("enqueue jobs --batch b", 0);
    let own = json!({"tenant": {"DataType": "String", "StringValue": "a"}});
    aws.on(
        "jobs",
        "SendMessage",
        json!({"MessageBody": "/gone", "MessageAttributes": own}),
    );
    aws.send("not a job");
    dir.write("results", "half a li");
    let worker = dir.run("work --until-empty --out results", 1);

    assert_eq!(
        json_lines(&dir.read("results")["half a li\n".len()..]).len(),
        27
    );
    assert_eq!((aws.counts("jobs"), api.count()), ([0, 0, 0], 26));
    let mut letters = aws.receive_all("dead");
    letters.sort_by_key(|letter| letter["Body"].to_string());
    assert_eq!(
        stamp(&letters[0])["dead"],
        json!({"reason": "HTTP 404 Not Found", "status": 404, "reply": "\\u{7}why", "queue": "jobs"})
    );
    assert_eq!(
        letters[0]["MessageAttributes"]["tenant"]["StringValue"],
        "a"
    );
    assert_has(&stamp(&letters[1]).to_string(), "not a job");
    assert!(
        json_lines(&worker.err())
            .iter()
            .any(|log| log["level"] == "WARN")
    );
}

#[test]
fn a_job_outlasts_its_lease_and_runs_once() {
    let aws = Aws::start();
    let api = Api::start(|_| status(200).after(10_000));
    let link = aws.behind(|_| None);
    let dir = aws.dir(&api, &jobs(2)).with("AWS_ENDPOINT_URL", &link.url);
    dir.run("enqueue jobs", 0);
    for worker in
        [(); 2].map(|()| dir.start("work --visibility-timeout 4s --poll-wait 2s --until-empty"))
    {
        worker.exits(0);
    }
    assert_eq!(api.count(), 2);
    let receive = link
        .hits()
        .into_iter()
        .find(|hit| hit.action() == "ReceiveMessage")
        .unwrap();
    assert_fields(
        &receive.json(),
        json!({"VisibilityTimeout": 4, "WaitTimeSeconds": 2}),
    );
}

#[test]
fn sigterm_finishes_running_jobs_and_hands_back_the_rest_at_once() {
    let aws = Aws::start();
    let api = Api::start(|_| status(200).after(1000));
    let dir = aws.dir(&api, &jobs(50));
    dir.run("enqueue jobs", 0);
    let worker = dir.start("work --rate 5/s --share 1 --visibility-timeout 10m --out -");
    api.wait_for(3);
    let done = worker.stop(0).lines().len();
    assert_eq!(
        (done, aws.counts("jobs")),
        (api.count(), [50 - done as u64, 0, 0])
    );
}

#[test]
fn a_kill_loses_nothing_and_the_repeat_has_the_same_key() {
    let aws = Aws::start();
    let api = Api::start(|hit| status(200).after(if hit.index == 0 { 600_000 } else { 0 }));
    aws.send(json!({"url": "/a", "body": {}}));
    let dir = aws.dir(&api, "");
    let worker = dir.start("work --visibility-timeout 3s");
    api.wait_for(1);
    drop(worker);
    dir.run("work --until-empty", 0);
    let [first, second] = &api.hits()[..] else {
        panic!("{:?}", api.targets())
    };
    assert_eq!(
        first.header("idempotency-key"),
        second.header("idempotency-key")
    );
}

#[test]
fn a_long_wait_is_a_delayed_copy_that_carries_the_count() {
    let aws = Aws::start();
    let api = Api::start(|_| status(500));
    aws.send("/a");
    let link = aws.behind(|_| None);
    let dir = aws.dir(&api, "").with("AWS_ENDPOINT_URL", &link.url);
    let _worker = dir.start("work --backoff 5m");
    eventually("the copy", || aws.counts("jobs") == [0, 0, 1]);
    let copy = link
        .hits()
        .into_iter()
        .find(|hit| hit.action() == "SendMessageBatch")
        .unwrap()
        .json()["Entries"][0]
        .take();
    assert!((145..=300).contains(&copy["DelaySeconds"].as_u64().unwrap()));
    assert_eq!(stamp(&copy)["attempts"], 1);
}

#[test]
fn a_delete_that_fails_within_a_batch_is_tried_again_and_the_job_is_not() {
    let aws = Aws::start();
    let api = Api::ok();
    let deletes = AtomicUsize::new(0);
    let link = aws.behind(move |hit| {
        let failed = json!({"Successful": [], "Failed": [{"Id": "0", "Code": "InternalError", "SenderFault": false}]});
        (hit.action() == "DeleteMessageBatch" && deletes.fetch_add(1, Ordering::Relaxed) < 2).then(|| status(200).body(failed))
    });
    aws.send("/a");
    aws.dir(&api, "")
        .with("AWS_ENDPOINT_URL", &link.url)
        .run("work --until-empty", 0);
    assert_eq!((api.count(), aws.counts("jobs")), (1, [0, 0, 0]));
}

#[test]
fn it_outlives_a_silent_queue_and_stays_healthy() {
    let aws = Aws::start();
    let api = Api::ok();
    let silent = Arc::new(AtomicBool::new(false));
    let is_silent = silent.clone();
    let link = aws.behind(move |_| {
        is_silent
            .load(Ordering::Relaxed)
            .then(|| status(200).after(600_000))
    });
    let dir = aws.dir(&api, "").with("AWS_ENDPOINT_URL", &link.url);
    let socket = format!("--health-socket {}", &link.url[7..]);
    dir.run(&format!("health {socket}"), 1);
    silent.store(true, Ordering::Relaxed);
    let worker = dir.start(&format!("work {socket}"));
    worker.says("trying again");
    assert_has(
        &dir.run(&format!("health {socket}"), 1).err(),
        "has not reached its queue",
    );
    silent.store(false, Ordering::Relaxed);
    aws.send("/first");
    api.wait_for(1);
    silent.store(true, Ordering::Relaxed);
    worker.says("trying again: sqs:ReceiveMessage");
    dir.run(&format!("health {socket}"), 0);
    silent.store(false, Ordering::Relaxed);
    aws.send("/a");
    api.wait_for(2);

    worker.signal(Signal::STOP);
    assert_has(
        &dir.run(&format!("health {socket}"), 1).err(),
        "does not answer",
    );
    worker.signal(Signal::CONT);
    worker.stop(0);
}

#[test]
fn a_result_is_stored_before_its_job_is_acknowledged_and_only_the_write_is_retried() {
    let aws = Aws::start();
    let api = Api::ok();
    let failing = Arc::new(AtomicBool::new(true));
    let is_failing = failing.clone();
    let s3 = aws.behind(move |hit| {
        (hit.target.contains(".jsonl") && is_failing.load(Ordering::Relaxed)).then(|| status(503))
    });
    let dir = aws.dir(&api, &jobs(3)).with("AWS_ENDPOINT_URL_S3", &s3.url);
    dir.run("enqueue jobs", 0);
    let worker = dir.start(&format!("work --until-empty --out s3://{}/a", aws.bucket));
    worker.says("s3:PutObject");
    assert_eq!(aws.counts("jobs"), [0, 3, 0]);
    failing.store(false, Ordering::Relaxed);
    worker.exits(0);
    assert_eq!(
        (
            dir.run(&format!("results --out s3://{}/a", aws.bucket), 0)
                .lines()
                .len(),
            api.count()
        ),
        (3, 3)
    );

    aws.send("/kept");
    assert_has(&dir.run("work --out /dev/full", 3).err(), "No space left");
    assert_eq!(aws.counts("jobs").iter().sum::<u64>(), 1);
}

#[test]
fn other_producers_envelopes_are_opened() {
    let aws = Aws::start();
    let api = Api::ok();
    let dir = aws.dir(&api, "/enqueued");
    dir.run("enqueue jobs", 0);
    aws.send(json!({"Type": "Notification", "Message": "/wrapped"}));
    aws.send("/bare");
    assert_has(
        &dir.run("work --until-empty --envelope sns", 1).err(),
        "not an SNS envelope",
    );
    assert_eq!((api.count(), api.hits_for("/wrapped").len()), (2, 1));
}

#[test]
fn what_is_missing_is_named_with_its_fix() {
    let aws = Aws::start();
    let api = Api::ok();
    let dir = aws.dir(&api, "");
    for (line, said) in [
        (
            "work --queue nope",
            "the queue `nope` does not exist\\nhint:",
        ),
        ("work --queue jobs.fifo", "is a FIFO queue"),
        (
            "work --queue dead",
            "give it a redrive policy, or give --dlq",
        ),
        ("work --dlq jobs", "--dlq is the queue itself"),
        ("work --table nope", "the table `nope` does not exist"),
        ("work --budget b", "--budget does nothing"),
        ("work --out s3://nope", "the bucket `nope` does not exist"),
        (
            "work --max-tasks 2 --service a/b",
            "--max-tasks needs a table",
        ),
    ] {
        dir.refuses(line, said);
    }
    let arn = aws.attributes("dead")["QueueArn"].take();
    aws.on("dead", "SendMessage", json!({"MessageBody": "not a job"}));
    dir.run(
        &format!("work --queue {arn} --dlq jobs --out none --until-empty"),
        1,
    );
    assert_eq!(aws.counts("jobs"), [1, 0, 0]);

    let denying = aws.behind(|hit| {
        (hit.action() == "ReceiveMessage")
            .then(|| status(403).body(json!({"__type": "AccessDenied"})))
    });
    let mut dir = dir.with("AWS_ENDPOINT_URL", &denying.url);
    assert_has(&dir.run("work", 3).err(), "hint: allow sqs:ReceiveMessage");
    dir.env.retain(|(name, _)| name != "AWS_ACCESS_KEY_ID");
    dir.refuses("work", "no AWS credentials");
    dir.env.retain(|(name, _)| name != "AWS_REGION");
    dir.refuses("work", "set AWS_REGION");
}

#[test]
fn embedded_metrics_add_up_and_are_flushed_at_exit() {
    let aws = Aws::start();
    let api = Api::start(|hit| status([404, 500].get(hit.index).copied().unwrap_or(200)));
    let dir = aws.dir(&api, &jobs(10));
    dir.run("enqueue jobs", 0);
    let [document] = &dir
        .run("work --until-empty --rate 50/s --share 1 --metrics emf", 1)
        .lines()[..]
    else {
        panic!("one line a minute")
    };
    assert_fields(
        document,
        json!({"Queue": "jobs", "Requests": 11, "JobsDone": 9, "JobsDead": 1, "Retries": 1, "Slots": 100, "RateLimit": 50.0}),
    );
    let directive = &document["_aws"]["CloudWatchMetrics"][0];
    assert_fields(
        directive,
        json!({"Namespace": "Drainer", "Dimensions": [["Queue"]]}),
    );
    assert!(
        directive["Metrics"]
            .as_array()
            .unwrap()
            .iter()
            .all(|metric| !document[metric["Name"].as_str().unwrap()].is_null())
    );
    assert_eq!(document["RequestDuration"].as_array().unwrap().len(), 11);
}

#[test]
fn a_copy_keeps_its_trace_header() {
    let aws = Aws::start();
    let attributes = json!({"AWSTraceHeader": "Root=1-a-b"});
    let message = json!({"MessageId": "m", "ReceiptHandle": "r", "Body": "not a job", "Attributes": attributes});
    let is_new = AtomicBool::new(true);
    let link = aws.behind(move |hit| {
        let is_asked = hit.action() == "ReceiveMessage" && hit.body.contains("AWSTraceHeader");
        (is_asked && is_new.swap(false, Ordering::Relaxed))
            .then(|| status(200).body(json!({"Messages": [message]})))
    });
    let _worker = aws
        .dir(&Api::ok(), "")
        .with("AWS_ENDPOINT_URL", &link.url)
        .start("work");
    eventually("the dead letter", || aws.counts("dead")[0] == 1);
    let sent = link
        .hits()
        .into_iter()
        .find(|hit| hit.action() == "SendMessageBatch")
        .unwrap()
        .json();
    assert_eq!(
        sent["Entries"][0]["MessageSystemAttributes"]["AWSTraceHeader"]["StringValue"],
        "Root=1-a-b"
    );
}

#[test]
fn a_drain_that_is_stopped_is_unfinished() {
    let aws = Aws::start();
    let api = Api::ok();
    let dir = aws.dir(&api, &jobs(20));
    dir.run("enqueue jobs", 0);
    let worker = dir.start("work --until-empty --rate 1/s --share 1");
    api.wait_for(1);
    worker.stop(3);
}
