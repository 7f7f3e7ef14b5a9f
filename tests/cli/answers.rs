use crate::support::*;

const ASK: &str = r#"--url-template /chat --body-template '{"system": "{file:prompt.txt}", "user": "{text}", "max_tokens": 100}'"#;

#[test]
fn a_prompt_is_sent_as_it_is_in_its_file_and_a_change_sends_the_rows_again() {
    let api = Api::ok();
    let dir = Dir::of(&api, "text,file\nhello,a.pdf\nbye,b.pdf\n");
    dir.refuses(&format!("run jobs {ASK}"), "cannot read `prompt.txt`");
    let prompt = format!(
        "Answer as {{\"label\": \"x\"}}.\n{}The end.\n",
        "Be brief. ".repeat(50)
    );
    dir.write("prompt.txt", &prompt);
    assert_eq!(
        dir.run(&format!("run jobs {ASK} --dry-run"), 0)
            .out()
            .matches("The end.")
            .count(),
        1
    );
    dir.run(&format!("run jobs {ASK}"), 0);
    assert_eq!(api.hits()[0].json()["system"], prompt);
    dir.write("prompt.txt", "Label it.");
    dir.run(&format!("run jobs {ASK} --idempotent"), 0);
    assert_eq!(api.count(), 4);

    let body = |template: &str| {
        format!("run jobs --url-template /a --dry-run --fresh --body-template '{template}'")
    };
    assert_has(
        &dir.run(&body(r#"["{file:text}"]"#), 0).out(),
        r#"["a.pdf"]"#,
    );
    dir.refuses(
        &body(r#"["Answer as {\"label\": 1}"]"#),
        "{file:prompt.txt}",
    );
    dir.refuses(&body(r#"["${file:prompt.txt}"]"#), "no column");
}

#[test]
fn an_answer_without_the_required_field_is_asked_again_and_then_dead() {
    let api = Api::start(|hit| {
        let content = match (hit.target.as_str(), hit.earlier) {
            ("/j0", _) => "I cannot help.",
            ("/j1", 0) => r#"{"label": "bug", "confid"#,
            ("/j2", 0) => r#"{"label": null}"#,
            _ => "```json\n{\"label\": \"bug\"}\n```",
        };
        status(200).body(json!({"content": content}))
    });
    let dir = Dir::of(&api, &jobs(12));
    let run = dir.run("run jobs --require /content/label --max-attempts 2", 1);
    assert_fields(
        &run.result("j0"),
        json!({"outcome": "dead", "body": {"content": "I cannot help."}}),
    );
    assert_has(
        run.result("j0")["error"].as_str().unwrap(),
        "--require /content/label",
    );
    assert_eq!(
        ["/j1", "/j2", "/j3"].map(|target| api.hits_for(target).len()),
        [2, 2, 1]
    );
    assert_has(
        &run.err(),
        "wrote the results of 12 jobs to standard output",
    );
    let selected = dir.run(
        "results --state jobs.drainer --select label=/content/label",
        0,
    );
    assert_eq!(selected.result("j1")["body"], json!({"label": "bug"}));
}

#[test]
fn unusable_answers_at_the_end_are_dead_and_may_be_asked_again() {
    let api = Api::start(|hit| {
        status(200).body(json!({"label": (hit.target.len() == 3).then_some("bug")}))
    });
    let dir = Dir::of(&api, &jobs(26));
    for redo in ["", "--redo dead"] {
        let run = dir.run(
            &format!("run jobs --require /label --max-attempts 2 --concurrency 1 {redo}"),
            1,
        );
        assert_has(&run.err(), "10 done, 16 dead");
    }
    assert_has(
        &Dir::of(&api, &jobs(40))
            .run("run jobs --require /lable --concurrency 1", 3)
            .err(),
        "check the pointer",
    );
}

#[test]
fn an_operation_needs_the_required_field_only_at_its_end() {
    let api = Api::start(|hit| match hit.method.as_str() {
        "POST" => status(202)
            .header("location", "/operation")
            .header("retry-after", 0),
        _ => status(200).body(r#"{"label": "bug"}"#),
    });
    Dir::of(&api, r#"{"url": "/start", "body": {}}"#)
        .run("run jobs --poll-202 --require /label", 0);
    assert_eq!(api.targets(), ["/start", "/operation"]);
}

#[test]
fn tokens_are_counted_against_the_cost_quota() {
    let api = Api::ok();
    let dir = Dir::of(&api, &format!("text\na\nb\nc\n{}\n", "long ".repeat(200)));
    dir.write("prompt.txt", "Label it.");
    dir.refuses(
        &format!("run jobs {ASK} --cost tokens"),
        "without --cost-quota",
    );
    let line = format!("run jobs {ASK} --cost tokens --cost-quota 250/2s");
    assert_has(
        &dir.run(&format!("{line} --dry-run"), 0).out(),
        "line 5: its cost of 363",
    );
    let run = dir.run(&line, 1);
    assert_eq!(api.count(), 3);
    assert!(api.seconds(0, 2) > 1.5);
    assert!(!run.err().contains("no job has a cost"));
}

#[test]
fn the_proxy_counts_each_calls_tokens() {
    let api = Api::ok();
    let dir = Dir::of(&api, "");
    let (_proxy, address) = dir.proxy("--cost tokens --cost-quota 250/2s");
    let job = |tokens: u32| {
        format!(
            "{}\n",
            json!({"url": "/chat", "body": {"max_tokens": tokens}})
        )
    };
    dir.write("jobs", [100, 101, 102, 300].map(job).concat());
    assert_has(
        &dir.run(&format!("run jobs --base-url http://{address}"), 1)
            .out(),
        "more than the whole --cost-quota",
    );
    assert_eq!(api.count(), 3);
    assert!(api.seconds(0, 2) > 1.5);
}

#[test]
fn only_a_throttle_for_tokens_brings_the_advice_to_count_them() {
    let throttle = || status(429).header("retry-after-ms", 50);
    let counted = |requests: u32| {
        throttle()
            .header("anthropic-ratelimit-input-tokens-remaining", 200)
            .header("anthropic-ratelimit-requests-remaining", requests)
    };
    for (reply, is_advised) in [
        (throttle().body(json!({"error": {"type": "tokens"}})), true),
        (counted(49), true),
        (counted(0), false),
        (throttle().body("Too many calls to /v1/tokens"), false),
    ] {
        let api = Api::start(move |hit| match hit.index {
            0 => reply.clone(),
            _ => status(200),
        });
        let said = Dir::of(&api, &jobs(3)).run("run jobs", 0).err();
        assert_eq!(said.contains("--cost tokens"), is_advised, "{said}");
    }
}
