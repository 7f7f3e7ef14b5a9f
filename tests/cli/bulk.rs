use std::collections::BTreeSet;

use crate::support::*;

const BULK: &str = r#"--bulk 10 --bulk-body '{"records": "{jobs}"}' --bulk-reply /results"#;

fn records(count: u64) -> String {
    (0..count)
        .map(|n| {
            format!(
                "{}\n",
                json!({"id": format!("r{n}"), "url": "/bulk", "body": {"n": n}})
            )
        })
        .collect()
}

fn numbers(hit: &Hit) -> Vec<u64> {
    hit.json()["records"]
        .as_array()
        .unwrap()
        .iter()
        .map(|record| record["n"].as_u64().unwrap())
        .collect()
}

fn answering(answers: impl IntoIterator<Item = Value>) -> Reply {
    let answers = Vec::from_iter(answers);
    status(200)
        .body(json!({"ok": answers.iter().all(|answer| answer["ok"] != false), "results": answers}))
}

fn echo(hit: &Hit) -> Reply {
    answering(numbers(hit).into_iter().map(|n| json!({"n": n})))
}

#[test]
fn each_row_has_its_own_answer_and_only_those_that_failed_go_again() {
    let seen = std::sync::Mutex::new(BTreeSet::new());
    let api = Api::start(move |hit| {
        let word = |n| match (n, seen.lock().unwrap().insert(n)) {
            (3, _) => json!(false),
            (4 | 14, true) => json!("later"),
            (5, true) => json!("slow"),
            _ => json!(true),
        };
        answering(
            numbers(hit)
                .into_iter()
                .map(|n| json!({"n": n, "ok": word(n), "id": (n != 6).then_some(n)})),
        )
        .header("retry-after", 0)
    });
    let rules = "--dead-on /ok=false --retry-on /ok=later --throttle-on /ok=slow --require /id --idempotent --max-attempts 2";
    let run = Dir::of(&api, &records(20)).run(&format!("run jobs {BULK} {rules}"), 1);
    for n in 0..20 {
        let result = run.result(&format!("r{n}"));
        let attempts = if [4, 6, 14].contains(&n) { 2 } else { 1 };
        assert_fields(
            &result,
            json!({"outcome": if n == 3 || n == 6 { "dead" } else { "done" }, "attempts": attempts}),
        );
        assert_eq!(result["body"]["n"], n);
    }
    assert_has(
        run.result("r4")["tries"][0]["reply"].as_str().unwrap(),
        r#""n":4"#,
    );
    let mut sent: Vec<_> = api.hits().iter().flat_map(numbers).collect();
    sent.sort();
    let again: Vec<_> = sent
        .windows(2)
        .filter(|pair| pair[0] == pair[1])
        .map(|pair| pair[0])
        .collect();
    assert_eq!(again, [4, 5, 6, 14]);
}

#[test]
fn a_row_that_spoils_its_request_is_found_by_halves_and_a_throttled_request_keeps_its_key() {
    let api = Api::start(|hit| match () {
        () if hit.index == 0 => status(429).header("retry-after", 0),
        () if numbers(hit).contains(&7) => status(422).body("bad row"),
        () => echo(hit),
    });
    let run = Dir::of(&api, &records(10)).run(&format!("run jobs {BULK} --concurrency 1"), 1);
    assert_fields(
        &run.result("r7"),
        json!({"outcome": "dead", "status": 422, "body": "bad row"}),
    );
    assert_eq!(
        run.lines()
            .iter()
            .filter(|result| result["outcome"] == "done" && result["attempts"] == 1)
            .count(),
        9
    );
    assert_eq!(run.result("r0")["tries"][0]["status"], 429);
    let keys = Vec::from_iter(
        api.hits()
            .iter()
            .map(|hit| hit.header("idempotency-key").to_owned()),
    );
    assert_eq!(keys[0], keys[1]);
    assert_eq!(BTreeSet::from_iter(&keys).len(), keys.len() - 1);
    assert!(api.count() <= 12);
}

#[test]
fn an_answer_is_never_guessed() {
    let api = Api::start(|_| answering([1, 1, 5].map(|n| json!({"n": n.to_string()}))));
    let dir = Dir::of(&api, &records(2));
    for (flags, errors) in [
        ("", ["3 answers for 2 jobs"; 2]),
        (
            "--bulk-key /n",
            ["1 job and 0 answers", "1 job and 2 answers"],
        ),
        (
            "--bulk-key /n --dead-on '/results/*/n=5'",
            ["matches the whole reply"; 2],
        ),
    ] {
        let run = dir.run(&format!("run jobs --fresh {BULK} {flags}"), 1);
        for (id, error) in ["r0", "r1"].into_iter().zip(errors) {
            assert_has(run.result(id)["error"].as_str().unwrap(), error);
        }
    }
    assert_eq!(api.count(), 3);
}

#[test]
fn a_wrong_pointer_stops_the_run_unless_it_has_been_right_before() {
    let api = Api::start(echo);
    let dir = Dir::of(&api, &records(30));
    let mistyped = BULK.replace("/results", "/reslts");
    let run = dir.run(&format!("run jobs {mistyped} --rate 1/s"), 3);
    assert_has(&run.err(), "no array at --bulk-reply /reslts");
    assert_has(&run.err(), "hint: point --bulk-reply");
    assert_eq!(api.count(), 1);
    dir.write(
        "jobs",
        records(30).replace(r#""url""#, r#""tenant": "acme", "url""#),
    );
    dir.run(&format!("run jobs {mistyped} --rate 1/s --fresh"), 3);
    assert_eq!(api.count(), 2);

    let api = Api::start(|hit| match hit.index {
        1 => status(200).body("{}"),
        _ => echo(hit),
    });
    let run = Dir::of(&api, &records(30)).run(&format!("run jobs {BULK} --concurrency 1"), 1);
    let dead = Vec::from_iter(
        run.lines()
            .into_iter()
            .filter(|result| result["outcome"] == "dead"),
    );
    assert_eq!(dead.len(), numbers(&api.hits()[1]).len());
    assert_has(
        dead[0]["error"].as_str().unwrap(),
        "no array at --bulk-reply /results",
    );
}

#[test]
fn jobs_with_one_key_go_in_two_requests() {
    let api = Api::start(echo);
    let dir = Dir::of(
        &api,
        &"{\"url\": \"/bulk\", \"body\": {\"n\": 1}}\n".repeat(2),
    );
    let line = format!("run jobs {BULK} --bulk-key /n");
    assert_has(
        &dir.run(&format!("{line} --dry-run"), 0).out(),
        "2 jobs in 2 requests",
    );
    dir.run(&line, 0);
    assert_eq!(api.count(), 2);
}

#[test]
fn only_jobs_with_one_route_and_tenant_share_a_request_and_within_its_size_and_cost() {
    let api = Api::ok();
    let job = |n: usize| {
        json!({"url": format!("/{}", n % 2), "tenant": format!("t{}", n / 2 % 2), "body": n % 4, "id": n}).to_string() + "\n"
    };
    let dir = Dir::of(&api, &String::from_iter((0..40).map(job)));
    let trial = dir
        .run("run jobs --bulk 10 --bulk-reply none --dry-run", 0)
        .out();
    assert_has(&trial, "[1,1,1,1,1,1,1,1,1,1]");
    assert_has(&trial, "40 jobs in 4 requests");
    assert_fields(
        &dir.run("run jobs --bulk 10 --bulk-reply none", 0)
            .result("7"),
        json!({"status": 200}),
    );
    for hit in api.hits() {
        assert_eq!(
            BTreeSet::from_iter(hit.json().as_array().unwrap().iter().map(Value::as_u64)).len(),
            1
        );
    }

    let sizes = |jobs: String, flags: &str| {
        let api = Api::ok();
        let dir = Dir::of(&api, &jobs);
        let line = format!("run jobs --bulk 10 --bulk-reply none --concurrency 1 {flags}");
        dir.run(&line, 0);
        Vec::from_iter(
            api.hits()
                .iter()
                .map(|hit| hit.json().as_array().unwrap().len()),
        )
    };
    let many = |job: Value| format!("{job}\n").repeat(16);
    let large = many(json!({"url": "/", "body": "x".repeat(1_000_000)}));
    assert_eq!(sizes(large, "").iter().max(), Some(&4));
    let costly = many(json!({"url": "/", "body": 1, "cost": 20}));
    assert_eq!(sizes(costly, "--cost-quota 100/s").iter().max(), Some(&5));
}

#[test]
fn a_worker_makes_bulk_requests_of_events() {
    let aws = Aws::start();
    aws.tag(json!({"drainer:table": "limits"}));
    let api = Api::start(|hit| echo(hit).after(6000));
    (0..20).for_each(|n| aws.send(json!({"key": n})));
    let dir = aws.dir(&api, "");
    let rows = r#"--messages rows --url-template /bulk --body-template '{"n": "{key:number}"}' --id-column key"#;
    let worker = dir.start(&format!("work {BULK} {rows} --until-empty -o -"));
    eventually("jobs and requests told apart", || {
        let status = dir.run("status --json", 0).lines().remove(0);
        status["running"].as_u64() > status["open_requests"].as_u64()
            && status["bulk"] == 10
            && status["open_requests"].as_u64() <= Some(10)
    });
    let worker = worker.exits(0);
    (0..20).for_each(|n| assert_eq!(worker.result(&n.to_string())["body"]["n"], n));
}

#[test]
fn what_needs_a_reply_for_each_job_is_refused_and_plan_counts_requests() {
    let dir = Dir::of(&Api::ok(), "/no-body\n");
    for other in ["--next-page link", "--save 'f/{id}'"] {
        dir.refuses(
            &format!("run jobs --bulk 5 --bulk-reply none {other}"),
            "needs a reply for each job",
        );
    }
    dir.refuses(
        "run jobs --bulk 5 --exec cat",
        "--bulk does nothing without --base-url",
    );
    dir.refuses(
        r#"run jobs --bulk 5 --bulk-body '{"a": "x{jobs}"}'"#,
        "once, as a value",
    );
    assert_has(
        &dir.run("run jobs --bulk 5 --bulk-reply none", 1).out(),
        "it has no body",
    );
    assert_has(
        &dir.run("plan --jobs 10000 --rate 10/s --duration 1s --bulk 100", 0)
            .out(),
        "ends in 11s",
    );
}

/// Answers a request as `refusal` says, or else with each row.
fn store(refusal: impl Fn(&[u64]) -> Option<u16> + Send + Sync + 'static) -> Api {
    Api::start(move |hit| refusal(&numbers(hit)).map_or_else(|| echo(hit), status))
}

fn dead(run: &Drainer) -> BTreeSet<String> {
    let dead = run
        .lines()
        .into_iter()
        .filter(|result| result["outcome"] == "dead");
    dead.map(|result| result["id"].as_str().unwrap().into())
        .collect()
}

#[test]
fn one_rows_failure_kills_no_other_whatever_its_status() {
    for (refusal, flags, code) in [
        (409, "", 1),
        (500, "", 1),
        (403, "", 1),
        (404, "--dead-on 404", 1),
        (409, "--done-on 409", 0),
    ] {
        let api = store(move |rows| rows.contains(&57).then_some(refusal));
        let run = Dir::of(&api, &records(100))
            .run(&format!("run jobs {BULK} --max-attempts 2 {flags}"), code);
        assert_eq!(
            Vec::from_iter(dead(&run)),
            vec!["r57"; code as usize],
            "{refusal}"
        );
        assert_eq!(run.result("r56")["body"]["n"], 56, "{refusal}");
    }
}

#[test]
fn the_size_is_learned_and_told() {
    let api = store(|rows| (rows.len() > 10).then_some(413));
    let run =
        Dir::of(&api, &records(2000)).run(&format!("run jobs {}", BULK.replace("10", "200")), 0);
    assert!(api.count() < 450, "{}", api.count());
    assert_has(&run.err(), "of --bulk 200");

    let api = store(|rows| rows.iter().any(|n| n % 3 == 0).then_some(400));
    let run = Dir::of(&api, &records(600)).run(&format!("run jobs {BULK}"), 1);
    assert!(api.count() < 720, "{}", api.count());
    assert_eq!(dead(&run).len(), 200);
}

#[test]
fn a_mistake_in_the_flags_costs_a_few_rows() {
    for mistake in ["--require /idd", "--bulk-key /n"] {
        let api = Api::start(|hit| answering(numbers(hit).iter().map(|_| json!({"id": "new"}))));
        Dir::of(&api, &records(3000)).run(&format!("run jobs {BULK} {mistake}"), 3);
        let sent: Vec<_> = api.hits().iter().flat_map(numbers).collect();
        assert!(sent.len() < 150, "{mistake}: {}", sent.len());
        assert_eq!(BTreeSet::from_iter(&sent).len(), sent.len());
    }
}

#[test]
fn the_reply_must_be_named_and_is_kept() {
    let dir = Dir::of(
        &Api::start(|_| status(200).body(r#"{"stored": 2}"#)),
        &records(2),
    );
    dir.refuses("run jobs --bulk 5", "--bulk-reply none");
    dir.refuses(
        "run jobs --bulk 5 --bulk-reply none --form",
        "a form holds one job",
    );
    assert_eq!(
        dir.run("run jobs --bulk 5 --bulk-reply none", 0)
            .result("r1")["body"]["stored"],
        2
    );
}

#[test]
fn answers_in_another_order_go_by_their_index_or_to_nobody() {
    let api = Api::start(|_| answering([1, 0].map(|index| json!({"index": index}))));
    let run = Dir::of(&api, &records(2)).run(&format!("run jobs {BULK}"), 0);
    assert_eq!(run.result("r0")["body"]["index"], 0);

    let api = Api::start(|_| answering([1, 0].map(|n| json!({"n": n}))));
    let run = Dir::of(&api, &records(2)).run(&format!("run jobs {BULK}"), 1);
    assert_has(run.result("r0")["error"].as_str().unwrap(), "--bulk-key /n");
}

#[test]
fn a_row_that_is_left_out_keeps_the_apis_reason() {
    let errors = json!([{"ids": ["1"], "message": "no such contact"}, {"ids": ["9"], "message": "another's"}]);
    let api =
        Api::start(move |_| status(207).body(json!({"results": [{"n": 0}], "errors": errors})));
    let run = Dir::of(&api, &records(2)).run(&format!("run jobs {BULK} --bulk-key /n"), 1);
    let error = run.result("r1")["error"].to_string();
    assert!(
        error.contains("no such contact") && !error.contains("another's"),
        "{error}"
    );
}

#[test]
fn an_answer_can_refuse_the_key_and_name_its_own_wait() {
    let api = Api::start(|hit| {
        let answer = |n| match hit.header("authorization") {
            "old-key-0123456" => json!({"code": "expired"}),
            _ if n == 1 && hit.index == 1 => {
                json!({"code": "slow", "headers": {"Retry-After": "3"}})
            }
            _ => json!({"code": "fine"}),
        };
        answering(numbers(hit).into_iter().map(answer)).after(300)
    });
    let dir = Dir::of(&api, &records(2));
    dir.write("key", "old-key-0123456");
    let rules = "--unauthorized-on /code=expired --throttle-on /code=slow --max-attempts 1";
    let run = dir.start(&format!(
        "run jobs {BULK} {rules} -H 'Authorization: ${{file:key}}'"
    ));
    api.wait_for(1);
    dir.write("key", "new-key-0123456");
    run.exits(0);
    assert!(api.seconds(1, 2) > 3.0);
}

#[test]
fn the_frame_is_filled_and_counted() {
    let api = Api::ok();
    let dir = Dir::of(&api, r#"{"url": "/", "tenant": "acme", "body": 1}"#);
    dir.write("prompt", "Say \"hi\". ".repeat(40));
    let line = r#"run jobs --bulk 5 --bulk-reply none --bulk-body '{"for": "{tenant}", "ask": "{file:prompt}", "rows": "{jobs}"}'"#;
    dir.refuses(
        &line.replace("{tenant}", "{name}"),
        "nothing fills `{name}`",
    );
    assert_has(
        &dir.run(&format!("{line} --cost tokens --cost-quota 100/m"), 1)
            .out(),
        "more than the whole --cost-quota",
    );
    dir.run(&format!("{line} --fresh"), 0);
    assert_eq!(
        api.hits()[0].json(),
        json!({"for": "acme", "ask": dir.read("prompt"), "rows": [1]})
    );
}

#[test]
fn lines_gives_a_line_for_each_element() {
    let api = Api::ok();
    let jobs = "{\"url\": \"/\", \"body\": [{\"index\": {}}, {\"n\": 0}]}\n{\"url\": \"/\", \"body\": {\"n\": 1}}";
    Dir::of(&api, jobs).run("run jobs --bulk 5 --bulk-body lines --bulk-reply none", 0);
    let hit = &api.hits()[0];
    assert_eq!(
        (&*hit.body, hit.header("content-type")),
        (
            "{\"index\":{}}\n{\"n\":0}\n{\"n\":1}\n",
            "application/x-ndjson"
        )
    );
}

#[test]
fn a_failed_operation_is_halved_in_a_file_and_in_a_fleet() {
    let api = Api::start(|hit| {
        match hit.target.strip_prefix("/tasks/") {
        None => status(202).body(json!({"task": Vec::from_iter(numbers(hit).iter().map(u64::to_string)).join("-")})),
        Some(rows) if rows.split('-').any(|n| n == "7") => status(200).body(json!({"status": "failed", "error": "bad row"})),
        Some(rows) => status(200).body(json!({"status": "succeeded", "results": Vec::from_iter(rows.split('-').map(|n| json!({"row": n})))})),
    }
    });
    let aws = Aws::start();
    aws.tag(json!({"drainer:table": "limits"}));
    let dir = aws.dir(&api, &records(20));
    dir.run("enqueue jobs", 0);
    for command in ["run jobs", "work --until-empty -o -"] {
        let run = dir.run(
            &format!("{command} {BULK} --poll-202='/tasks/{{/task}}'"),
            1,
        );
        assert_eq!(Vec::from_iter(dead(&run)), ["r7"]);
        assert_eq!(run.result("r7")["body"]["error"], "bad row");
        (8..20)
            .for_each(|n| assert_eq!(run.result(&format!("r{n}"))["body"]["row"], n.to_string()));
    }
}

#[test]
fn rows_in_pairs_with_one_key_still_fill_their_requests() {
    let api = Api::start(echo);
    let job = |n: usize| {
        format!(
            "{}\n",
            json!({"id": n, "url": "/bulk", "body": {"n": n / 2}})
        )
    };
    Dir::of(&api, &String::from_iter((0..400).map(job)))
        .run(&format!("run jobs {BULK} --bulk-key /n"), 0);
    assert!(api.count() < 60, "{}", api.count());
}

#[test]
fn the_halves_of_a_request_with_a_throttle_of_its_own_pause_nobody() {
    let api = Api::start(|hit| match numbers(hit).contains(&57) {
        true => status(429).header("retry-after", 1),
        false => echo(hit),
    });
    let run = Dir::of(&api, &records(400)).run(&format!("run jobs {BULK} --max-attempts 2"), 1);
    assert_eq!(Vec::from_iter(dead(&run)), ["r57"]);
    let stderr = run.err();
    assert!(stderr.matches("pausing for").count() <= 3, "{stderr}");
}
