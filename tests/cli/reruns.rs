//! A file that is run again, after edits, other flags and kills.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::support::*;

const PUT: &str = "run jobs --url-template '/{sku}' --method PUT --row-as-body";

fn prices(api: &Api) -> Vec<Value> {
    api.hits()
        .iter()
        .map(|hit| hit.json()["price"].clone())
        .collect()
}

fn posts(count: usize) -> String {
    (0..count)
        .map(|n| format!("{}\n", json!({"id": n, "url": format!("/{n}"), "body": {}})))
        .collect()
}

#[test]
fn a_row_that_is_edited_back_is_sent_again() {
    for ids in ["--id-column sku", ""] {
        let api = Api::ok();
        let dir = Dir::of(&api, "");
        for price in [10, 99, 10, 10] {
            dir.write("jobs", format!("sku,price\nA,{price}\n"));
            dir.run(&format!("{PUT} {ids}"), 0);
        }
        assert_eq!(prices(&api), ["10", "99", "10"], "{ids}");
    }
}

#[test]
fn an_edit_that_was_never_sent_and_a_row_that_was_left_out_repeat_nothing() {
    let api = Api::ok();
    let dir = Dir::of(&api, "sku,price\nA,1\nA,2\nA,3\n");
    for flags in [
        "--where price=1",
        "--where price=2",
        "--first 1",
        "",
        "--first 1",
        "",
    ] {
        dir.run(&format!("{PUT} {flags}"), 0);
    }
    dir.write("jobs", "sku,price\nA,1\nA,2\nA,4\n");
    dir.run(&format!("{PUT} --first 1"), 0);
    dir.write("jobs", "sku,price\nA,1\nA,2\nA,3\n");
    dir.run(PUT, 0);
    assert_eq!(prices(&api), ["1", "2", "3"]);
}

#[test]
fn a_trial_with_another_query_does_not_count_until_the_user_says_so() {
    let api = Api::ok();
    let dir = Dir::of(&api, &posts(3));
    dir.run("run jobs --first 2 --query dry_run=true", 0);
    for line in ["run jobs", "run jobs --dry-run"] {
        dir.refuses(
            line,
            "sent 2 jobs with a --query\nhint: give the same, or --redo all",
        );
    }
    assert_has(
        &dir.run("run jobs --redo all --dry-run", 0).out(),
        "3 jobs would take",
    );
    dir.run("run jobs --redo all --where id=0", 0);
    assert_eq!(api.targets()[2], "/0");
    assert_ne!(
        api.hits()[2].header("idempotency-key"),
        api.hits_for("/0?dry_run=true")[0].header("idempotency-key")
    );
    dir.refuses("run jobs", "sent 1 job with a --query");
    dir.run("run jobs --redo none", 0);
    dir.run("run jobs", 0);
    assert_eq!(api.targets()[3..], ["/2"]);
}

#[test]
fn a_setting_is_refused_or_harmless() {
    let api = Api::start(|_| status(200).body("{}"));
    let dir = Dir::of(&api, &posts(1))
        .with("MODE", "test")
        .with("KEY", "first-key");
    let line = "run jobs --query 'key=${KEY}' --query 'mode=${MODE}'";
    dir.run(line, 0);

    assert!(
        !dir.run(&format!("{line} --concurrency 3 --max-body 1KiB"), 0)
            .err()
            .contains("earlier run")
    );
    dir.refuses(
        &format!("{line} -H 'X-Test: 1'"),
        "sent 1 job with no --header",
    );
    for flag in [
        "--form",
        "--poll-202",
        "--next-page link",
        "--save '{id}.json'",
    ] {
        dir.refuses(
            &format!("{line} {flag}"),
            &format!("with no {}", flag.split(' ').next().unwrap()),
        );
    }
    assert!(!dir.everything().contains("first-key"));
    dir.with("MODE", "live")
        .refuses(line, "with another --query");
    assert_eq!(api.count(), 1);
}

#[test]
fn redo_sends_the_dead_and_a_redrive_of_a_done_job_is_an_error() {
    let api = Api::start(|hit| {
        status(if (&*hit.target, hit.earlier) == ("/1", 0) {
            404
        } else {
            200
        })
    });
    let dir = Dir::of(&api, &posts(2));
    dir.run("run jobs", 1);
    dir.refuses(
        "dlq redrive --state jobs.drainer --id 0",
        "no dead job matches --id 0",
    );
    dir.run("run jobs --redo dead", 0);
    let tries = api.hits_for("/1");
    assert_eq!(
        (api.count(), tries[0].header("idempotency-key")),
        (3, tries[1].header("idempotency-key"))
    );
}

#[test]
fn where_checks_sends_and_counts_only_its_rows_and_a_sheet_keeps_the_rest() {
    let api = Api::start(|hit| status(if hit.target == "/a" { 404 } else { 200 }));
    let dir = Dir::of(
        &api,
        "id,kind,land\na,x,fr\nb,y,fr\n,z,fr\nc,z,de\nd,y,de\n",
    );
    let line = "run jobs --url-template '/{id}' --id-column id --format sheet";
    dir.refuses(line, "--where");
    dir.run(&format!("{line} --where id=a"), 1);
    let sheet = dir
        .run(
            &format!("{line} --where kind=y --where KIND=z --where land=fr --where 'id!='"),
            0,
        )
        .out();
    let outcomes: Vec<_> = sheet
        .lines()
        .map(|row| row.split(',').nth(3).unwrap())
        .collect();
    assert_eq!(
        outcomes,
        ["outcome", "dead", "done", "skipped", "skipped", "skipped"]
    );
    assert_eq!(
        dir.run("results --state jobs.drainer --format sheet", 0)
            .out(),
        sheet
    );
    assert_has(
        &dir.run(&format!("{line} --where kind=nothing"), 0).err(),
        "no row of `jobs` matches",
    );
    dir.refuses(&format!("{line} --where sort=y"), "no column `sort`");
    assert_has(
        &dir.run(
            "enqueue jobs --url-template '/{id}' --where land=de --dry-run",
            0,
        )
        .out(),
        "2 jobs would be sent",
    );
    assert_eq!(api.targets(), ["/a", "/b"]);
}

#[test]
fn missing_files_are_pointed_out() {
    let dir = Dir::of(&Api::ok(), "id,sku\n1,A\n2,B\n");
    let line = "run jobs --url-template '/{sku}' --save 'out/{id}'";
    assert_has(
        &dir.run(&format!("{line} --dry-run"), 0).err(),
        "named by a hash",
    );
    let line = &format!("{line} --id-column id");
    dir.run(line, 0);
    std::fs::remove_file(dir.path("out/1")).unwrap();
    assert_has(&dir.run(line, 0).err(), "1 saved file that cannot be found");
}

#[test]
fn writes_that_were_cut_off_are_marked_and_the_earlier_sheet_stays() {
    for is_killed in [true, false] {
        let api = Api::start(|hit| {
            status(200).after(if hit.target != "/0" && hit.earlier == 0 {
                60_000
            } else {
                0
            })
        });
        let dir = Dir::of(&api, &(posts(2) + "/read\n"));
        let line = "run jobs --format csv --out out.csv --grace 0s --idempotent";
        dir.run(&format!("{line} --first 1"), 0);
        let earlier = dir.read("out.csv");
        let run = dir.start(line);
        api.wait_for(3);
        if is_killed {
            drop(run)
        } else {
            drop(run.stop(3))
        }
        assert_eq!(dir.read("out.csv"), earlier);
        let again = dir.run("run jobs --idempotent", 0);
        assert_has(&again.err(), "1 write may have reached the API");
        let marked = again
            .lines()
            .into_iter()
            .filter(|result| result["warning"].is_string());
        assert_eq!(
            marked
                .map(|result| result["id"].clone())
                .collect::<Vec<_>>(),
            ["1"]
        );
    }
}

#[test]
fn a_reader_that_does_not_read_costs_no_repeat() {
    let api = Api::start(|_| status(200).body("x".repeat(10_000)));
    let dir = Dir::of(&api, &posts(100));
    let (_reader, pipe) = std::io::pipe().unwrap();
    let run = dir.spawn_into(&mut dir.drainer("run jobs"), Some(pipe));
    api.wait_for(100);
    assert_has(&run.stop(3).err(), "not every result was read");
    assert_eq!(
        (dir.run("run jobs", 0).lines().len(), api.count()),
        (100, 100)
    );
}

#[test]
fn whenever_a_run_succeeds_the_api_holds_what_the_file_says() {
    let mut checks = 0;
    for seed in 0..6 {
        let mut random = fastrand::Rng::with_seed(seed);
        let api = Api::start(|hit| status(if hit.index % 11 == 5 { 404 } else { 200 }).after(20));
        let dir = Dir::of(&api, "");
        let line = format!("{PUT} {}", ["--id-column sku", ""][seed as usize % 2]);
        let mut file = BTreeMap::from([('A', 0), ('B', 0), ('C', 0)]);
        let mut history = Vec::new();
        for _ in 0..30 {
            let sku = random.char('A'..='C');
            if random.u8(..6) == 0 {
                file.remove(&sku);
            } else {
                file.insert(sku, random.u8(..2));
            }
            dir.write(
                "jobs",
                file.iter()
                    .fold("sku,price\n".to_owned(), |text, (sku, price)| {
                        text + &format!("{sku},{price}\n")
                    }),
            );
            let part = [
                "",
                "",
                "",
                "--first 1",
                "--where sku=B",
                "--query dry_run=true",
            ][random.usize(..6)];
            let redo = ["", "", "--redo all"][random.usize(..3)];
            history.push(format!("{file:?} {part} {redo}"));
            let before = api.count();
            let mut run = dir.start(&format!("{line} {part} {redo}"));
            let is_killed = random.u8(..4) == 0;
            while run.is_running() && !(is_killed && api.count() > before) {
                std::thread::sleep(Duration::from_millis(2));
            }
            if !run.has_succeeded() || !part.is_empty() {
                continue;
            }
            for (sku, price) in &file {
                let last = api
                    .hits_for(&format!("/{sku}"))
                    .pop()
                    .map(|hit| hit.json()["price"].clone());
                assert_eq!(
                    last,
                    Some(json!(price.to_string())),
                    "seed {seed}, {sku}: {history:#?}"
                );
                checks += 1;
            }
        }
    }
    assert!(checks > 30, "{checks}");
}
