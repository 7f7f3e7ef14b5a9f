//! With no option given, done means done, and the whole answer is kept.

use std::io::Write;

use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};

use crate::support::*;

const SIGN_IN: &str = "<!doctype html><title>Sign in</title>";

fn json_reply(body: impl ToString) -> Reply {
    status(200)
        .header("content-type", "application/json")
        .body(body)
}

/// Job `n` gets reply `n`.
fn answering(replies: Vec<Reply>) -> Api {
    Api::start(move |hit| replies[hit.target[2..].parse::<usize>().unwrap()].clone())
}

fn outcomes(run: &Drainer, count: usize) -> Vec<Value> {
    (0..count)
        .map(|n| run.result(&format!("j{n}"))["outcome"].take())
        .collect()
}

#[test]
fn a_2xx_that_says_it_failed_is_dead_and_its_write_is_not_repeated() {
    let failed = vec![
        json_reply(json!({"ok": false})),
        json_reply(json!({"success": false})),
        json_reply(json!({"error": "no"})),
        json_reply(json!({"data": null, "errors": [{"message": "denied"}]})),
        status(207).body("[]"),
        status(200).body(SIGN_IN),
        json_reply(r#"{"rows": [1, "#),
        json_reply("{}").header("content-encoding", "br"),
    ];
    let api = answering(failed);
    let dir = Dir::of(&api, &posts(8));
    let run = dir.run("run jobs", 1);
    assert_eq!(
        (outcomes(&run, 8), api.count()),
        (vec![json!("dead"); 8], 8)
    );
    assert_eq!(run.result("j3")["body"]["errors"][0]["message"], "denied");
    dir.run("run jobs --fresh --done-on 2xx", 0);
}

#[test]
fn an_ordinary_2xx_needs_no_flag() {
    let api = answering(vec![
        json_reply(json!({"error": null, "errors": [], "ok": true})),
        json_reply(json!({"error": 0, "errors": {}, "success": "false"})),
        json_reply(json!({"error": false, "errors": "", "data": {"error": "x"}})),
        json_reply("{\"a\": 1}\n{\"a\": 2}\n"),
        json_reply(""),
        status(202).body("{}"),
        status(200).header("content-type", "text/html").body("OK"),
        status(200).body("{half of some text"),
    ]);
    Dir::of(&api, &posts(8)).run("run jobs", 0);
}

#[test]
fn an_unusable_answer_is_asked_again_only_where_that_does_no_harm() {
    let own_key = r#"{"url": "/a", "body": {}, "headers": {"Idempotency-Key": "k"}}"#;
    let post = r#"{"url": "/a", "body": {}}"#;
    for (job, flag, requests) in [
        (post, "", 1),
        (post, "--idempotent", 2),
        (own_key, "", 2),
        ("/a", "", 2),
    ] {
        let api = Api::ok();
        Dir::of(&api, job).run(
            &format!("run jobs --require /id --max-attempts 2 {flag}"),
            1,
        );
        assert_eq!(api.count(), requests, "{job} {flag}");
    }
}

#[test]
fn a_redirect_to_a_sign_in_page_is_not_done_and_any_redirect_shows() {
    let api = Api::start(|hit| match hit.target.as_str() {
        "/j0" => status(302).header("location", "/login"),
        _ => status(200).body(SIGN_IN),
    });
    let dir = Dir::of(&api, &jobs(1));
    let login = json!({"final_url": format!("{}/login", api.url)});
    assert_fields(
        &dir.run("run jobs --max-attempts 1", 1).result("j0"),
        login.clone(),
    );
    assert_fields(
        &dir.run("run jobs --fresh -H 'Accept: text/html'", 0)
            .result("j0"),
        login,
    );
}

#[test]
fn a_coding_is_undone_or_the_reply_is_not_done() {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
    let mut deflate = ZlibEncoder::new(Vec::new(), Compression::fast());
    gzip.write_all(b"[1]")
        .and(deflate.write_all(b"[1]"))
        .unwrap();
    let coded =
        |name: &str, bytes: Vec<u8>| status(200).header("content-encoding", name).bytes(bytes);
    let api = answering(vec![
        coded("x-gzip", gzip.finish().unwrap()),
        coded("deflate", deflate.finish().unwrap()),
    ]);
    let run = Dir::of(&api, &jobs(2)).run("run jobs --max-attempts 1", 1);
    assert_fields(&run.result("j0"), json!({"outcome": "done", "body": [1]}));
    assert_has(run.result("j1")["error"].as_str().unwrap(), "deflate");
}

#[test]
fn an_error_is_not_saved_as_a_file() {
    let api = answering(vec![
        json_reply(json!({"error": "gone"})),
        json_reply(json!({"message": "gone"})),
    ]);
    let dir = Dir::of(&api, &jobs(2));
    dir.run("run jobs --save {id}.pdf --max-attempts 1", 1);
    assert!(!dir.path("j0.pdf").exists() && !dir.path("j1.pdf").exists());
}

#[test]
fn an_operation_is_followed_to_its_end() {
    let api = Api::start(|hit| match hit.target.as_str() {
        "/j0" => status(202).header("operation-location", "/tasks/bad%201"),
        "/j1" => status(202).body(json!({"task": "bad 1"})),
        "/j2" => status(202).body(json!({"task": 2})),
        "/tasks/2" => json_reply(json!({"status": "SUCCEEDED"})),
        "/tasks/bad%201" => json_reply(json!({"status": "Failed"})),
        _ => status(404),
    });
    let dir = Dir::of(&api, &posts(3));
    assert_eq!(
        outcomes(&dir.run("run jobs", 1), 3),
        ["dead", "done", "done"]
    );
    let named = dir.run("run jobs --fresh --poll-202", 1);
    assert_has(
        named.result("j2")["error"].as_str().unwrap(),
        "names no operation",
    );
    let made = dir.run("run jobs --fresh --poll-202=/tasks/{/task}", 1);
    assert_eq!(outcomes(&made, 3), ["dead", "dead", "done"]);
    assert_has(
        made.result("j1")["error"].as_str().unwrap(),
        "ended as failed",
    );
}

#[test]
fn a_rule_can_say_that_a_reply_has_problems_or_is_refused() {
    let api = answering(vec![
        json_reply(json!({"problems": ["x"], "status": 404})),
        json_reply(json!({"problems": null, "status": 200})),
        json_reply(json!({})),
    ]);
    let dir = Dir::of(&api, &jobs(3));
    for rule in [
        "/problems",
        "/problems!=null",
        "/status=4xx",
        "200:/status!=2xx",
    ] {
        let run = dir.run(&format!("run jobs --fresh --dead-on {rule}"), 1);
        assert_eq!(outcomes(&run, 3), ["dead", "done", "done"], "{rule}");
    }
    for rule in ["/problems=*", "/status>=400", "/status>399", "/status==404"] {
        dir.refuses(&format!("run jobs --dead-on '{rule}'"), "never match");
    }
}

#[test]
fn a_models_draft_is_not_its_answer() {
    let answers = [
        "<think>Perhaps:\n```json\n{\"label\": \"billing\"}\n```\nNo.</think>\n{\"label\": \"bug\"}",
        "<think>\n\n</think>\n\nHere it is: {\"label\": \"bug\"}",
        "<think>Perhaps:\n```json\n{\"label\": \"billing\"}\n```",
    ];
    let api = answering(
        answers
            .map(|text| json_reply(json!({"content": text})))
            .into(),
    );
    let run = Dir::of(&api, &jobs(3)).run("run jobs --select label=/content/label", 0);
    let labels = ["j0", "j1", "j2"].map(|id| run.result(id)["body"]["label"].take());
    assert_eq!(labels, [json!("bug"), json!("bug"), Value::Null]);
}

#[test]
fn a_script_that_ignores_a_401_is_not_done() {
    let api = Api::start(|_| status(401));
    let dir = Dir::new();
    dir.write("jobs", "a\n");
    let script = r#"--exec "sh -c 'curl -s $DRAINER_PROXY_URL/a'""#;
    let run = dir.run(
        &format!(
            "run jobs --rate unlimited --backoff 20ms --proxy-to {} {script}",
            api.url
        ),
        3,
    );
    assert_has(&run.err(), "refuses the credentials");
}

#[test]
fn a_long_reply_is_kept_whole_or_is_not_done() {
    let item = |n: usize| json!({"n": n, "text": "x".repeat(400)});
    let list = json!({"data": Value::from_iter((0..5000).map(item))});
    let api = answering(vec![
        json_reply(list),
        status(200).body("x".repeat(9 << 20)),
    ]);
    let dir = Dir::of(&api, &jobs(2));
    let sheet = "--items /data --select n=/n --format sheet";
    let whole = dir.run(&format!("run jobs {sheet}"), 1).out();
    assert_eq!(whole.lines().count(), 1 + 5000 + 1);
    assert_has(whole.lines().last().unwrap(), "--max-body");
    let cut = dir
        .run(&format!("run jobs {sheet} --fresh --max-body 1MiB"), 0)
        .out();
    assert_eq!(
        cut.lines().count(),
        1 + 2,
        "nothing is selected from cut JSON"
    );
}

#[test]
fn what_is_not_text_keeps_its_bytes_and_no_secret() {
    let api = answering(vec![
        status(200).bytes(b"%PDF\xff\x00".into()),
        status(200).bytes(b"\xffhunter22\xff".into()),
    ]);
    let dir = Dir::of(&api, &jobs(2));
    let run = dir.run("run jobs -H 'X-Api-Key: hunter22'", 0);
    assert_fields(
        &run.result("j0"),
        json!({"encoding": "base64", "body": "JVBERv8A"}),
    );
    assert_fields(
        &run.result("j1"),
        json!({"redacted": true, "body": "/1toaWRkZW5d/w=="}),
    );

    let dir = Dir::new();
    dir.write("jobs", jobs(1));
    let run = dir.run(r#"run jobs --rate unlimited --exec "printf '\\377\\n'""#, 0);
    assert_fields(
        &run.result("j0"),
        json!({"encoding": "base64", "body": "/wo="}),
    );
    dir.run(
        "run jobs --rate unlimited --fresh --exec 'head -c 9000000 /dev/zero'",
        1,
    );
}

#[test]
fn a_rows_value_is_data_unless_its_name_can_mean_only_a_secret() {
    let api = Api::start(|_| json_reply(json!(["PROJ-12", "hunter22"])));
    let run = Dir::of(&api, "/issues?issueKey=PROJ-1&api_key=hunter22").run("run jobs", 0);
    assert_eq!(run.lines()[0]["body"], json!(["PROJ-12", "[hidden]"]));
}

#[test]
fn work_needs_a_place_for_results() {
    let aws = Aws::start();
    let api = Api::ok();
    aws.send("/a");
    aws.on(
        "jobs",
        "UntagQueue",
        json!({"TagKeys": ["drainer:results"]}),
    );
    let dir = aws.dir(&api, "");
    dir.refuses("work --until-empty", "--out none");
    assert_eq!(api.count(), 0);
    dir.run("work --until-empty --out none", 0);
    assert!(api.count() == 1 && !dir.path("none").exists());
}

#[test]
fn a_malformed_job_keeps_its_meta() {
    let aws = Aws::start();
    aws.send(json!({"id": "a", "ulr": "/a", "meta": {"order": 7}}));
    aws.send(json!({"id": "b", "order": 8, "headers": {"Authorization": "Bearer hunter22"}}));
    let run = aws.dir(&Api::ok(), "").run("work --until-empty -o -", 1);
    assert_eq!(run.result("a")["meta"]["order"], 7);
    assert_eq!(run.result("b")["meta"]["order"], 8);
    assert!(!run.out().contains("hunter22"));
}

#[test]
fn the_results_of_an_unfinished_batch_are_no_success() {
    let aws = Aws::start();
    aws.tag(json!({"drainer:table": "limits"}));
    let dir = aws
        .dir(&Api::ok(), &jobs(3))
        .with("DRAINER_OUT", "out.jsonl");
    dir.run("enqueue jobs --batch b", 0);
    dir.run("work --until-empty", 0);
    dir.run("results --batch b", 0);
    dir.write("more", "/more");
    dir.run("enqueue more --batch b", 0);
    assert_eq!(dir.run("results --batch b", 3).lines().len(), 3);
}

/// Returns how many items the export has.
fn export(pages: impl Fn(&Hit) -> Reply + Send + Sync + 'static, code: i32) -> usize {
    let api = Api::start(pages);
    let line = "run jobs --next-page cursor=/next --items /data --max-attempts 2";
    let results = Dir::of(&api, "/a").run(line, code).lines();
    results
        .iter()
        .filter_map(|page| page["body"]["data"].as_array())
        .map(Vec::len)
        .sum()
}

#[test]
fn an_export_does_not_end_at_an_empty_page_or_a_complaint() {
    let pages =
        |pages: Vec<Value>| move |hit: &Hit| json_reply(&pages[hit.index.min(pages.len() - 1)]);
    let first = || json!({"kind": "list", "data": [1], "next": 2});
    assert_eq!(
        export(
            pages(vec![
                first(),
                json!({"data": [], "next": 3}),
                json!({"data": [2]})
            ]),
            0
        ),
        2
    );
    assert_eq!(
        export(
            pages(vec![first(), json!({"status": "OVER_QUERY_LIMIT"})]),
            1
        ),
        1
    );
    assert_eq!(export(pages(vec![first(), json!({"kind": "list"})]), 0), 1);
    assert_eq!(
        export(pages(vec![first(), json!({"data": [], "next": 2})]), 0),
        1
    );
    assert_eq!(
        export(
            |hit| json_reply(json!({"data": [], "next": hit.index + 1})),
            1
        ),
        0
    );
}

#[test]
fn a_lost_reply_under_a_constant_cursor_is_dead_and_a_redo_starts_over() {
    for lost in [1, 2] {
        let api = Api::start(move |hit| match hit.index {
            index if index == lost => status(504),
            0..4 => json_reply(json!({"data": [hit.index], "next": "scroll"})),
            _ => json_reply(json!({"data": [], "next": "scroll"})),
        });
        let dir = Dir::of(&api, "/a");
        let line = "run jobs --next-page cursor=/next --items /data";
        assert_has(&dir.run(line, 1).out(), "a page may be missing");
        let sent = api.count();
        dir.run(&format!("{line} --redo dead"), 0);
        assert_eq!(api.targets()[sent], "/a");
    }
}

#[test]
fn a_saved_file_is_never_replaced() {
    let aws = Aws::start();
    for place in ["files".into(), format!("s3://{}/files", aws.bucket)] {
        let api = Api::start(|hit| status(200).body(hit.index));
        let dir = aws.dir(&api, &jobs(1));
        let save = || {
            dir.run(&format!("run jobs --fresh --save {place}/{{id}}.txt"), 0)
                .result("j0")["file"]
                .take()
        };
        let files = [save(), save()].map(|file| file.as_str().unwrap().to_owned());
        assert_eq!(files[0], format!("{place}/j0.txt"));
        assert!(files[1].starts_with(&format!("{place}/j0~")) && files[1].ends_with(".txt"));
        if place == "files" {
            assert_eq!(files.map(|file| dir.read(&file)), ["0", "1"]);
        }
    }
}
