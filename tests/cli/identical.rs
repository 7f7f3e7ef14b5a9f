//! Jobs that make the same request share one call, and a limit needs no more words than its vendor's.

use crate::support::*;

#[test]
fn each_key_is_looked_up_once_and_each_row_has_its_answer() {
    let api = Api::start(|hit| {
        status(if hit.target == "/k3" { 404 } else { 200 }).body(json!({"key": hit.target[1..]}))
    });
    let rows = String::from_iter((0..40).map(|n| format!("{n},k{},t{}\n", n % 5, n / 20)));
    let dir = Dir::of(&api, &format!("n,key,tenant\n{rows}"));
    let line = "run jobs --url-template '/{key}' --tenant-column tenant";
    assert_has(
        &dir.run(&format!("{line} --dry-run"), 0).out(),
        "30 more are identical",
    );
    let run = dir.run(line, 1);
    assert_has(&run.err(), "which saves 30");
    assert_eq!((api.count(), run.lines().len()), (10, 40));
    for result in run.lines() {
        assert_eq!(result["body"]["key"], result["meta"]["key"]);
        assert_eq!(result["outcome"] == "dead", result["meta"]["key"] == "k3");
    }
    dir.run(&format!("{line} --fresh --identical each --dead-on 404"), 1);
    assert_eq!(api.count(), 50);
}

#[test]
fn posts_share_a_call_only_when_asked() {
    let api = Api::start(|hit| status(200).body(hit.json()));
    let dir = Dir::of(
        &api,
        &"{\"url\": \"/\", \"body\": {\"text\": \"a\"}}\n".repeat(2),
    );
    dir.run("run jobs", 0);
    assert_eq!(api.count(), 2);
    let run = dir.run(
        "run jobs --fresh --identical once --bulk 5 --bulk-reply /",
        0,
    );
    assert_eq!(api.hits()[2].json(), json!([{"text": "a"}]));
    assert_eq!(run.lines()[1]["body"]["text"], "a");
    dir.refuses(
        "run jobs --identical once --next-page link",
        "leave out --identical",
    );
}

#[test]
fn a_quota_needs_no_rate_and_a_worker_must_say_who_shares_its_limit() {
    let api = Api::ok();
    let aws = Aws::start();
    let dir = aws.dir(&api, &jobs(5)).with("DRAINER_RATE", "");
    dir.run("run jobs --quota 60/h", 0);
    dir.refuses("work --until-empty --quota 60/h", "--share N");
    dir.run("work --until-empty --quota 60/h --share 1", 0);
}
