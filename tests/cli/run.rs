use std::collections::BTreeSet;
use std::fs::File;
use std::process::Stdio;

use rustix::process::Signal;

use crate::support::*;

fn distinct_ids(results: &[Value]) -> usize {
    results
        .iter()
        .map(|result| result["id"].to_string())
        .collect::<BTreeSet<_>>()
        .len()
}

#[test]
fn a_job_becomes_a_request_and_a_result() {
    let api = Api::start(|hit| {
        status(201).body(if hit.method == "GET" {
            "plain"
        } else {
            r#"{"n": 1.10}"#
        })
    });
    let post = r#"{"id":"p","url":"/users","query":{"q":"a b&c"},"headers":{"X-T":"a"},"body":{"n":"愛"},"meta":[7]}"#;
    let dir = Dir::of(
        &api,
        &format!(
            "{post}\n{}",
            json!({"id": "g", "url": format!("{}/v1/g", api.url)})
        ),
    );
    let run = dir.run(
        &format!(
            "run jobs --base-url {}/v1 --header 'X-All: yes' --batch nightly",
            api.url
        ),
        0,
    );

    let hit = &api.hits_for("/v1/users?q=a+b%26c")[0];
    assert_eq!(
        [
            &*hit.method,
            &hit.body,
            hit.header("x-t"),
            hit.header("x-all"),
            hit.header("content-type")
        ],
        ["POST", r#"{"n":"愛"}"#, "a", "yes", "application/json"]
    );
    let key = hit.header("idempotency-key");
    assert_fields(
        &run.result("p"),
        json!({"outcome": "done", "status": 201, "attempts": 1, "error": null, "meta": [7], "batch": "nightly", "key": key}),
    );
    assert_has(&run.out(), r#""body":{"n": 1.10}"#);
    assert_eq!(
        (
            &run.result("g")["body"],
            api.hits_for("/v1/g")[0].header("idempotency-key")
        ),
        (&json!("plain"), "")
    );
    assert_has(&run.err(), "2 done, 0 dead");
}

#[test]
fn after_ctrl_c_and_a_kill_it_goes_on_and_its_output_is_whole() {
    let api = Api::start(|_| status(200).after(100));
    let dir = Dir::of(&api, &jobs(60)).with("DRAINER_CONCURRENCY", 2);
    let first = dir.start("run jobs --out results");
    api.wait_for(10);
    first.signal(Signal::INT);
    assert_has(&first.exits(3).err(), "the same command goes on");
    assert_eq!(json_lines(&dir.read("results")).len(), api.count());

    let second = dir.start("run jobs --out results");
    api.wait_for(35);
    dir.refuses("run jobs", "another drainer is using");
    drop(second);
    dir.run("run jobs --out results", 0);
    let results = json_lines(&dir.read("results"));
    assert_eq!((results.len(), distinct_ids(&results)), (60, 60));
    assert_eq!(api.hits_for("/j0").len(), 1);
}

#[test]
fn an_edited_file_repeats_only_what_changed_and_fresh_repeats_all() {
    let api = Api::ok();
    let job = |id: &str, url: &str, meta: u8| {
        format!(
            "{}\n",
            json!({"id": id, "url": url, "body": {}, "meta": meta})
        )
    };
    let dir = Dir::of(
        &api,
        &[job("a", "/a", 1), job("b", "/b", 1), job("c", "/c", 1)].concat(),
    );
    dir.run("run jobs --state kept", 0);
    dir.write(
        "jobs",
        [
            job("new", "/new", 1),
            job("a", "/a", 2),
            job("b", "/changed", 1),
        ]
        .concat(),
    );
    dir.refuses("run jobs --state kept", "1 done write would be sent again");
    let run = dir.run("run jobs --state kept --redo changed", 0);
    assert_eq!(
        BTreeSet::from_iter(api.targets().split_off(3)),
        ["/changed".into(), "/new".into()].into()
    );
    assert_eq!(
        (run.lines().len(), &run.result("a")["meta"]),
        (3, &json!(2))
    );

    dir.run("run jobs --state kept --fresh", 0);
    let [first, again] = &api.hits_for("/a")[..] else {
        panic!("{:?}", api.targets())
    };
    assert_ne!(
        first.header("idempotency-key"),
        again.header("idempotency-key")
    );
    let elsewhere = Api::ok();
    dir.run(
        &format!("run jobs --state kept --base-url {}", elsewhere.url),
        0,
    );
    assert_eq!(elsewhere.count(), 3);
}

#[test]
fn standard_input_drains_too() {
    let api = Api::ok();
    let dir = Dir::of(&api, "/a\n/a\n");
    let run = dir
        .spawn(
            dir.drainer("run - --identical each")
                .stdin(File::open(dir.path("jobs")).unwrap()),
        )
        .exits(0);
    assert_eq!((distinct_ids(&run.lines()), api.count()), (2, 2));
    assert!(dir.path("stdin.drainer").exists());
}

#[test]
fn a_full_disk_or_a_closed_pipe_stops_it_with_its_jobs_kept() {
    let api = Api::start(|_| status(200).after(50));
    let dir = Dir::of(&api, &jobs(80)).with("DRAINER_CONCURRENCY", 2);
    assert_has(
        &dir.run("run jobs --out /dev/full", 3).err(),
        "No space left",
    );
    let mut child = dir
        .drainer("run jobs")
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    drop(child.stdout.take());
    assert_eq!(child.wait().unwrap().code(), Some(3));
    assert!(api.count() < 80);
    assert_eq!(
        (dir.run("run jobs", 0).lines().len(), api.count()),
        (80, 80)
    );
}

#[test]
fn it_never_writes_over_its_input_or_another_file() {
    let dir = Dir::of(&Api::ok(), &jobs(1));
    dir.refuses("run jobs --out ./jobs", "would overwrite");
    dir.write(
        "notes",
        "not a database, and long enough to be looked at as one",
    );
    dir.refuses("run jobs --state notes", "not one of drainer's");
    assert_eq!((dir.read("jobs"), dir.read("notes").len()), (jobs(1), 54));
}

#[test]
fn the_grace_or_a_second_signal_cuts_jobs_off_without_spending_an_attempt() {
    let api = Api::start(|hit| status(200).after(if hit.earlier < 2 { 600_000 } else { 0 }));
    let dir = Dir::of(&api, &jobs(1));
    let first = dir.start("run jobs --grace 200ms");
    api.wait_for(1);
    assert_has(&first.stop(3).err(), "cutting off 1 job");
    let second = dir.start("run jobs");
    api.wait_for(2);
    second.signal(Signal::INT).says("waiting up to 1m 50s");
    second.stop(3);
    assert_eq!(dir.run("run jobs", 0).result("j0")["attempts"], 1);
}

#[test]
fn it_raises_the_limit_on_open_files_or_says_what_to_set() {
    let api = Api::start(|_| status(200).after(1500));
    let dir = Dir::of(&api, &jobs(150));
    let limited = |limit: &str| {
        let line = format!(
            "-c 'ulimit {limit} 64; exec {} run jobs --concurrency 150'",
            env!("CARGO_BIN_EXE_drainer")
        );
        dir.spawn(&mut dir.command("sh", &line))
    };
    assert_has(&limited("-n").exits(2).err(), "needs 278 open files");
    assert_has(&limited("-Sn").exits(0).err(), " 0 retries");
}

#[test]
fn the_demo_ends_with_what_its_api_counted() {
    let said = Dir::new().run("demo --jobs 160", 0).out();
    // A busy machine can stall the API into one refusal. Sending too fast earns one for each second.
    let counted = |refused| {
        said.contains(&format!(
            "160 served, 2 failed on purpose, {refused} refused"
        ))
    };
    assert!(counted(0) || counted(1), "{said}");
}
