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
    let api = Api::start(|hit| {
        let word = |n| match n {
            3 => json!(false),
            4 | 14 if numbers(hit).len() == 10 => json!("later"),
            5 if hit.index < 2 => json!("slow"),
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
    let mut again: Vec<_> = api.hits()[2..].iter().flat_map(numbers).collect();
    again.sort();
    assert_eq!((again, api.count()), (vec![4, 5, 6, 14], 5));
}

#[test]
fn a_row_that_spoils_its_request_is_found_by_halves_and_a_failed_request_keeps_its_key() {
    let api = Api::start(|hit| match () {
        () if hit.index == 0 => status(503),
        () if numbers(hit).contains(&7) => status(422).body("bad row"),
        () => echo(hit),
    });
    let run = Dir::of(&api, &records(10)).run(&format!("run jobs {BULK}"), 1);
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
    assert_eq!(run.result("r9")["tries"][0]["status"], 503);
    let keys = Vec::from_iter(
        api.hits()
            .iter()
            .map(|hit| hit.header("idempotency-key").to_owned()),
    );
    assert_eq!(keys[0], keys[1]);
    assert_eq!(BTreeSet::from_iter(&keys).len(), keys.len() - 1);
    assert!(api.count() <= 10);
}

#[test]
fn an_answer_is_never_guessed() {
    let api = Api::start(|_| answering([2, 0, 1, 1].map(|n| json!({"n": n.to_string()}))));
    let dir = Dir::of(&api, &records(5));
    let errors = |flags: &str| {
        let run = dir.run(&format!("run jobs --fresh {flags}"), 1);
        [0, 1, 2, 3].map(|n| {
            let result = run.result(&format!("r{n}"));
            result["error"]
                .as_str()
                .map_or(result["body"].to_string(), String::from)
        })
    };
    errors(BULK)
        .iter()
        .for_each(|error| assert_has(error, "4 answers for 5 jobs"));

    let [zero, one, two, three] = errors(&format!("{BULK} --bulk-key /n"));
    assert_eq!([zero, two], [r#"{"n":"0"}"#, r#"{"n":"2"}"#]);
    assert_has(&one, "1 job and 2 answers");
    assert_has(&three, "1 job and 0 answers");
    errors(&format!("{BULK} --bulk-key /n --dead-on '/results/*/n=2'"))
        .iter()
        .for_each(|error| assert_has(error, "matches the whole reply"));
    assert_eq!(api.count(), 3);

    let api = Api::start(|_| answering([1, 0].map(|index| json!({"index": index}))));
    let run = Dir::of(&api, &records(2)).run(&format!("run jobs {BULK}"), 1);
    assert_has(run.result("r0")["error"].as_str().unwrap(), "out of order");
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
    assert_eq!((dead.len(), api.count()), (10, 3));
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
    let trial = dir.run("run jobs --bulk 10 --dry-run", 0).out();
    assert_has(&trial, "[1,1,1,1,1,1,1,1,1,1]");
    assert_has(&trial, "40 jobs in 4 requests");
    assert_fields(
        &dir.run("run jobs --bulk 10", 0).result("7"),
        json!({"status": 200, "body": null}),
    );
    let bodies = BTreeSet::from_iter(api.hits().iter().map(|hit| hit.body.clone()));
    assert_eq!(
        bodies,
        (0..4).map(|n| json!(vec![n; 10]).to_string()).collect()
    );

    let sizes = |jobs: String, flags: &str| {
        let api = Api::ok();
        let dir = Dir::of(&api, &jobs);
        let line = format!("run jobs --bulk 10 {flags}");
        assert_has(
            &dir.run(&format!("{line} --dry-run"), 0).out(),
            "in 2 requests",
        );
        dir.run(&line, 0);
        Vec::from_iter(
            api.hits()
                .iter()
                .map(|hit| hit.json().as_array().unwrap().len()),
        )
    };
    let six = |job: Value| format!("{job}\n").repeat(6);
    assert_eq!(
        sizes(six(json!({"url": "/", "body": "x".repeat(1_000_000)})), ""),
        [4, 2]
    );
    assert_eq!(
        sizes(
            six(json!({"url": "/", "body": 1, "cost": 20})),
            "--cost-quota 100/s"
        ),
        [5, 1]
    );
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
        status["running"] == 20
            && status["bulk"] == 10
            && status["open_requests"].as_u64() < Some(10)
    });
    let worker = worker.exits(0);
    (0..20).for_each(|n| assert_eq!(worker.result(&n.to_string())["body"]["n"], n));
}

#[test]
fn what_needs_a_reply_for_each_job_is_refused_and_plan_counts_requests() {
    let dir = Dir::of(&Api::ok(), "/no-body\n");
    for other in ["--next-page link", "--save 'f/{id}'", "--poll-202"] {
        dir.refuses(
            &format!("run jobs --bulk 5 {other}"),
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
    assert_has(&dir.run("run jobs --bulk 5", 1).out(), "it has no body");
    assert_has(
        &dir.run("plan --jobs 10000 --rate 10/s --duration 1s --bulk 100", 0)
            .out(),
        "ends in 11s",
    );
}
