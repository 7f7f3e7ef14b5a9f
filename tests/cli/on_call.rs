use crate::support::*;

fn attribute(text: &str) -> Value {
    json!({"Type": "String", "Value": text})
}

fn notification(event: &Value) -> Value {
    let attributes =
        json!({"drainer.tenant": attribute("acme"), "drainer.batch": attribute("night")});
    json!({"Type": "Notification", "Message": event.to_string(), "MessageAttributes": attributes})
}

#[test]
fn events_become_requests_and_keep_their_envelopes_tenant_and_batch() {
    let aws = Aws::start();
    let api = Api::ok();
    for id in 0..5 {
        aws.send(notification(
            &json!({"type": "updated", "contact": {"id": id}}),
        ));
    }
    aws.send(notification(&json!({"type": "deleted"})));
    let dir = aws.dir(&api, "");
    let rows = r#"--messages rows --url-template '/contacts/{/contact/id}' --body-template '{"why": "{type}"}' --id-column /contact/id"#;
    let work = dir.run(
        &format!("work --envelope sns {rows} --tenant-rate 2/s --share 1 --until-empty -o -"),
        1,
    );
    assert_eq!(
        api.hits_for("/contacts/3")[0].json(),
        json!({"why": "updated"})
    );
    assert_eq!(api.count(), 5);
    assert!(api.seconds(0, 4) > 1.5);
    assert_fields(&work.result("3"), json!({"outcome": "done"}));
    for result in work.lines() {
        assert_fields(&result, json!({"tenant": "acme", "batch": "night"}));
    }
    let letter = dir
        .run("dlq list --json --batch night", 0)
        .lines()
        .remove(0);
    assert_has(letter["reason"].as_str().unwrap(), "no field `/contact/id`");
    assert_has(letter["message"].as_str().unwrap(), "Notification");

    dir.write("events", notification(&json!({"url": "/a"})).to_string());
    assert_eq!(
        dir.run("run events --envelope sns", 0).lines()[0]["tenant"],
        "acme"
    );
}

#[test]
fn work_obeys_a_shared_files_templates_and_fills_none_twice() {
    let aws = Aws::start();
    let api = Api::ok();
    let dir = aws
        .dir(&api, "id\n7\n")
        .with("DRAINER_CONFIG", "shared.toml");
    dir.write(
        "shared.toml",
        "url-template = '/users/{id}'\nrow-as-body = true",
    );
    dir.refuses("work --until-empty", "--messages rows");
    dir.run("enqueue jobs", 0);
    aws.send(json!({"id": "8"}));
    dir.run("work --until-empty --messages rows", 0);
    for id in ["7", "8"] {
        assert_eq!(
            api.hits_for(&format!("/users/{id}"))[0].json(),
            json!({"id": id})
        );
    }
    let dir = aws.dir(&api, "");
    dir.refuses("work --url-template /a", "without --messages rows");
    dir.refuses("work --messages rows", "without --url-template");
}

#[test]
fn a_command_gets_the_tenant_that_its_message_names() {
    let aws = Aws::start();
    let dir = aws.dir(&Api::ok(), "");
    let work = "work --until-empty -o - --exec 'printenv DRAINER_JOB_TENANT'";
    aws.send(json!({"id": "a", "tenant": "acme"}));
    assert_eq!(dir.run(work, 0).result("a")["body"], "acme");
    aws.send(json!({"key": "b", "account": {"name": "globex"}}));
    let rows = format!("{work} --messages rows --id-column key --tenant-column /account/name");
    assert_eq!(dir.run(&rows, 0).result("b")["body"], "globex");
}

#[test]
fn a_result_tells_its_last_five_earlier_tries_and_no_secret() {
    let api = Api::start(|hit| match (hit.target.as_str(), hit.earlier) {
        ("/j0", 0..7) => status(500)
            .header("x-request-id", format!("r{}", hit.earlier))
            .body(format!(
                "{} {}",
                hit.header("authorization"),
                "x".repeat(300)
            )),
        _ => status(200),
    });
    let dir = Dir::of(&api, &jobs(2));
    let run = dir.run(
        "run jobs --backoff 1ms --max-attempts 9 --batch night -H 'Authorization: Bearer hunter22'",
        0,
    );
    let tries = run.result("j0")["tries"].as_array().unwrap().clone();
    assert_eq!(
        Vec::from_iter(tries.iter().map(|earlier| &earlier["request_id"])),
        ["r2", "r3", "r4", "r5", "r6"]
    );
    assert_eq!(tries[0]["status"], 500);
    assert_eq!(tries[0]["reply"].as_str().unwrap().len(), 200);
    assert_eq!(run.result("j1").get("tries"), None);
    assert_has(&run.err(), r#""id":"j0","batch":"night""#);
    assert!(!dir.everything().contains("hunter22"));
}

#[test]
fn a_history_gives_way_where_a_message_has_little_room() {
    let aws = Aws::start();
    for queue in ["jobs", "dead"] {
        aws.on(
            queue,
            "SetQueueAttributes",
            json!({"Attributes": {"MaximumMessageSize": "1024"}}),
        );
    }
    aws.send(json!({"url": "/a", "meta": "m".repeat(400)}));
    let dir = aws.dir(&Api::start(|_| status(500).body("x".repeat(300))), "");
    let result = dir
        .run("work --until-empty --max-attempts 3 -o -", 1)
        .lines()
        .remove(0);
    assert_eq!(result["tries"].as_array().unwrap().len(), 2);
    assert_fields(
        &dir.run("dlq list --json", 0).lines()[0],
        json!({"status": 500, "attempts": 3, "tries": []}),
    );
}

#[test]
fn results_tells_a_job_that_has_not_ended_from_one_that_is_unknown() {
    let api = Api::start(|hit| status(200).after(if hit.target == "/j1" { 60_000 } else { 0 }));
    let dir = Dir::of(&api, &jobs(2));
    let run = dir.start("run jobs --grace 0s");
    eventually("a result", || run.out().contains('\n'));
    run.stop(3);
    let asked = dir.run("results --state jobs.drainer --id j0 --id j1 --id j9", 0);
    assert_eq!(asked.lines().len(), 1);
    assert_has(&asked.err(), "`j1`: it has not ended");
    assert_has(&asked.err(), "`j9`: no job");
}

#[test]
fn drop_prints_what_it_deletes_and_needs_a_filter_or_all() {
    let aws = Aws::start();
    let api = Api::start(|hit| status(hit.target[1..].parse().unwrap()));
    for body in ["/404", "/404", "/400", r#"{"id": "bad", "link": "/a"}"#] {
        aws.send(body);
    }
    let dir = aws.dir(&api, "").with("DRAINER_BATCH", "stray");
    assert_eq!(
        dir.run("work --until-empty -o -", 1).result("bad")["outcome"],
        "dead"
    );
    dir.refuses("dlq drop", "--all");
    dir.refuses("dlq drop --reason ''", "--all");
    dir.run_unread("dlq drop --all", 3);
    assert_eq!(aws.counts("dead"), [4, 0, 0]);
    assert_eq!(dir.run("dlq drop --reason 404", 0).lines().len(), 2);
    assert_eq!(dir.run("dlq drop --id bad", 0).lines().len(), 1);
    assert_eq!(dir.run("dlq drop --all", 0).lines()[0]["message"], "/400");
    assert_eq!(aws.counts("dead"), [0, 0, 0]);
}

#[test]
fn an_urgent_job_is_redriven_to_the_urgent_queue() {
    let aws = Aws::start();
    aws.sqs("CreateQueue", json!({"QueueName": "first"}));
    aws.tag(json!({"drainer:urgent": "first"}));
    let dir = aws.dir(&Api::start(|_| status(404)), &jobs(1));
    dir.run("enqueue jobs --urgent", 0);
    aws.send("/usual");
    dir.run("work --until-empty", 1);
    dir.run("dlq redrive", 0);
    assert_eq!([aws.counts("first"), aws.counts("jobs")], [[1, 0, 0]; 2]);
}

#[test]
fn wait_says_how_it_ended_and_counts_from_the_batchs_start() {
    let aws = Aws::start();
    aws.tag(
        json!({"drainer:table": "limits", "drainer:results": format!("s3://{}/r", aws.bucket)}),
    );
    let api = Api::start(|hit| match hit.target.as_str() {
        "/j0" => status(404),
        "/slow" => status(200).after(300_000),
        _ => status(200),
    });
    let dir = aws.dir(&api, &jobs(3));
    dir.run("enqueue jobs --batch lost", 0);
    aws.on("jobs", "PurgeQueue", json!({}));
    let ended = |flags: &str, code| {
        dir.run(&format!("wait --json {flags}"), code).lines()[0]["ended"].clone()
    };
    assert_eq!(ended("--batch lost --settle 0s", 3), "lost");

    dir.run("enqueue jobs --batch night", 0);
    assert_eq!(ended("--batch night --timeout 0s", 3), "timeout");
    // A worker that cannot write its counts leaves them short, as a kill does.
    let deaf = aws.behind(|hit| hit.body.contains("batch#").then(|| status(500)));
    let worker = aws
        .dir(&api, "")
        .with("AWS_ENDPOINT_URL_DYNAMODB", &deaf.url)
        .start("work");
    eventually("every result", || dir.run("results", 0).lines().len() == 3);
    drop(worker);
    aws.send("/slow");
    assert_eq!(ended("--batch night", 1), "finished");

    dir.write("jobs", "/a\n/b\n/slow\n");
    dir.run("enqueue jobs --batch day", 0);
    let _worker = dir.start("work");
    eventually("two of three", || {
        dir.run("wait --batch day --timeout 0s", 3)
            .err()
            .contains("2/3")
    });
}

#[test]
fn metrics_count_replies_by_class_and_seconds_by_bottleneck_and_the_log_is_all_json() {
    let aws = Aws::start();
    aws.tag(json!({"drainer:table": "limits"}));
    let api = Api::start(|hit| status([401, 404, 500].get(hit.index).copied().unwrap_or(200)));
    let dir = aws.dir(&api, &jobs(16)).with("DRAINER_RATE", "4/s");
    dir.run("enqueue jobs", 0);
    let worker = dir.start("work --metrics emf");
    api.wait_for(18);
    dir.run("pause", 0);
    worker.says("pause");
    pause(2500);
    let worker = worker.stop(0);
    let sum = |name: &str| {
        worker
            .lines()
            .iter()
            .filter_map(|line| line[name].as_u64())
            .sum::<u64>()
    };
    assert_eq!(
        [
            "Replies2xx",
            "Replies3xx",
            "Replies4xx",
            "Replies5xx",
            "CredentialsRefused"
        ]
        .map(sum),
        [15, 0, 2, 1, 1]
    );
    assert!(
        sum("SecondsRate") > 0 && sum("SecondsPaused") > 0,
        "{}",
        worker.out()
    );
    assert!(!json_lines(&worker.err()).is_empty());
}

#[test]
fn the_rate_that_plan_advises_is_one_that_it_takes() {
    let plan = |rate: &str| {
        Dir::new()
            .run(
                &format!("plan --jobs 10000 --duration 2s --deadline 6h --rate {rate}"),
                0,
            )
            .out()
    };
    let advice = plan("1/m");
    let rate = advice
        .split("needs a limit of ")
        .nth(1)
        .unwrap()
        .lines()
        .next()
        .unwrap();
    assert!(!plan(rate).contains("impossible"));
}
