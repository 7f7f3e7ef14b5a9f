use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::support::*;

fn parameter(hit: &Hit, name: &str) -> Option<String> {
    let query = hit.target.split_once('?')?.1;
    url::form_urlencoded::parse(query.as_bytes())
        .find(|(other, _)| other == name)
        .map(|(_, value)| value.into())
}

fn page_of(hit: &Hit) -> u64 {
    parameter(hit, "page").map_or(1, |page| page.parse().unwrap())
}

/// Pages of two items each, joined by links.
fn linked(hit: &Hit, pages: u64) -> Reply {
    let page = page_of(hit);
    let reply = status(200).body(json!({"data": [{"n": 2 * page - 1}, {"n": 2 * page}]}));
    if page < pages {
        reply.header("link", format!("<?page={}>; rel=\"next\"", page + 1))
    } else {
        reply
    }
}

fn pages(results: &[Value]) -> Vec<u64> {
    results
        .iter()
        .filter_map(|result| result["page"].as_u64())
        .collect()
}

#[test]
fn each_page_is_a_result_and_the_job_counts_once() {
    let api = Api::start(|hit| {
        if (page_of(hit), hit.earlier) == (2, 0) {
            status(500)
        } else {
            linked(hit, 3)
        }
    });
    let dir = Dir::of(&api, &jobs(1));
    let plain = dir.run("run jobs", 0);
    assert_has(&plain.err(), "give --next-page link");
    dir.refuses("run jobs --next-page link", "--redo all");

    let run = dir.run("run jobs --next-page link --fresh --rate 5/s", 0);
    let shape: Vec<_> = run
        .lines()
        .iter()
        .map(|it| json!([it["id"], it["page"], it["last"], it["attempts"]]))
        .collect();
    assert_eq!(
        shape,
        [
            json!(["j0", 1, null, 1]),
            json!(["j0", 2, null, 2]),
            json!(["j0", 3, true, 1])
        ]
    );
    assert!(api.seconds(1, 4) >= 0.5);
    assert_has(&run.err(), "1 done, 0 dead, 3 pages");
    assert_fields(
        &dir.run("status --state jobs.drainer --json", 0).lines()[0],
        json!({"done": 1, "pages": 3}),
    );
    assert_eq!(
        pages(&dir.run("run jobs --next-page link", 0).lines()),
        [1, 2, 3]
    );
}

#[test]
fn a_cursor_is_escaped_in_a_url_and_keeps_its_type_in_a_body() {
    let api = Api::start(|hit| match (&*hit.method, hit.index % 2) {
        ("GET", 0) => status(200).body(json!({"next": "a+b &c=#"})),
        ("POST", 0) => status(200).body(r#"{"end": [12345678901234567890, "x"], "more": true}"#),
        _ => status(200).body(json!({"next": "", "end": "ignored", "more": false})),
    });
    Dir::of(&api, "/a?after=0&q=%7E").run("run jobs --next-page after=/next", 0);
    assert_eq!(api.targets()[1], "/a?q=%7E&after=a%2Bb+%26c%3D%23");

    let query = json!({"url": "/graphql", "body": {"query": "{}", "variables": {"n": 1}}});
    Dir::of(&api, &query.to_string()).run(
        "run jobs --next-page /variables/after=/end --more-if /more",
        0,
    );
    let hits = api.hits();
    assert_eq!(
        hits[3].body,
        r#"{"query":"{}","variables":{"n":1,"after":[12345678901234567890, "x"]}}"#
    );
    assert_ne!(
        hits[2].header("idempotency-key"),
        hits[3].header("idempotency-key")
    );
    assert_eq!(hits.len(), 4);
}

#[test]
fn pages_and_offsets_are_counted_to_an_empty_page() {
    let api = Api::start(|hit| status(200).body(["[1, 2, 3]", "[4, 5, 6]", "[]"][hit.index % 3]));
    Dir::of(&api, "/a?p=0").run("run jobs --next-page p=+1 --items /", 0);
    Dir::of(&api, "/b").run("run jobs --next-page skip=+items --items /", 0);
    assert_eq!(
        api.targets(),
        ["/a?p=0", "/a?p=1", "/a?p=2", "/b", "/b?skip=3", "/b?skip=6"]
    );

    let dir = Dir::of(&api, "/c");
    dir.refuses("run jobs --next-page p=+1", "give --items");
    assert_has(
        &dir.run("run jobs --next-page p=+1 --items /", 1).out(),
        "give the job its first value",
    );
    assert_eq!(api.count(), 6);
}

#[test]
fn no_dead_end_looks_like_the_last_page() {
    let api = Api::start(|hit| {
        let next = |url: &str| status(200).body(json!({"next": url}));
        match &*hit.target {
            "/circle" => next("/circle?2"),
            "/circle?2" => next("/circle"),
            "/away" => next("http://127.0.0.1:1/"),
            "/html" => status(200).body("<p>Log in</p>"),
            "/long" => status(200).body(json!({"pad": "x".repeat(9 << 20), "next": "/more"})),
            "/error" => status(200).body(json!({"errors": [{"message": "Internal error"}]})),
            "/promise" => status(200).body(json!({"more": true})),
            _ => next(&format!("/endless?{}", hit.index)),
        }
    });
    for (url, good_pages, reason) in [
        ("/circle", 2, "one that it has had already"),
        ("/away", 1, "outside --base-url"),
        ("/html", 0, "not JSON"),
        ("/long", 0, "longer than --max-body"),
        ("/error", 0, "`errors` says that it failed"),
        ("/promise", 0, "says that a page follows"),
        ("/endless", 3, "more pages than --max-pages 3"),
    ] {
        let results = Dir::of(&api, url)
            .run(
                "run jobs --next-page /next --more-if /more --max-pages 3 --max-attempts 1",
                1,
            )
            .lines();
        assert_eq!(pages(&results), Vec::from_iter(1..=good_pages), "{url}");
        assert_has(results.last().unwrap()["error"].as_str().unwrap(), reason);
        assert!(results.iter().all(|result| result["last"].is_null()));
    }
    assert_has(
        &Dir::of(&api, "/circle")
            .run("run jobs --next-page /typo", 0)
            .err(),
        "each job had one page",
    );
}

#[test]
fn a_run_goes_on_from_its_last_page_after_a_kill_and_after_a_redrive() {
    let api = Api::start(|hit| match (page_of(hit), hit.earlier) {
        (3, 0) => status(200).after(60_000),
        (5, 0) => status(404),
        _ => linked(hit, 6),
    });
    let dir = Dir::of(&api, &jobs(1));
    let line = "run jobs --next-page link";
    let run = dir.start(line);
    api.wait_for(3);
    eventually("two stored pages", || {
        dir.run("results --state jobs.drainer", 0).lines().len() == 2
    });
    drop(run);

    dir.run(line, 1);
    dir.run("dlq redrive --state jobs.drainer", 0);
    assert_eq!(pages(&dir.run(line, 0).lines()), [1, 2, 3, 4, 5, 6]);
    assert_eq!(
        api.hits().iter().map(page_of).collect::<Vec<_>>(),
        [1, 2, 3, 3, 4, 5, 5, 6]
    );
}

#[test]
fn a_worker_stores_a_stuck_jobs_position_and_results_gives_each_page_once() {
    let aws = Aws::start();
    let is_stuck = Arc::new(AtomicBool::new(true));
    let stuck = is_stuck.clone();
    let api = Api::start(move |hit| {
        if page_of(hit) == 3 && stuck.load(Ordering::Relaxed) {
            status(503)
        } else {
            linked(hit, 4)
        }
    });
    let link = aws.behind(|_| None);
    let dir = aws
        .dir(&api, "")
        .with("AWS_ENDPOINT_URL", &link.url)
        .with("DRAINER_OUT", "out.jsonl");
    aws.send("/j");
    let worker = dir.start("work --next-page link --visibility-timeout 2s");
    eventually("its copy", || {
        link.hits()
            .iter()
            .any(|hit| hit.action() == "DeleteMessageBatch")
    });
    drop(worker);

    is_stuck.store(false, Ordering::Relaxed);
    dir.run("work --next-page link --until-empty", 0);
    assert_eq!(api.hits_for("/j").len(), 1);
    let lines = dir.read("out.jsonl");
    let backwards: String = lines
        .lines()
        .rev()
        .map(|line| format!("{line}\n"))
        .collect();
    dir.write("out.jsonl", backwards + &lines);
    assert_eq!(pages(&dir.run("results", 0).lines()), [1, 2, 3, 4]);
}

#[test]
fn a_sheet_has_a_row_for_each_item() {
    let api = Api::start(|hit| {
        if hit.target == "/none" {
            status(200).body(r#"{"data": []}"#)
        } else {
            linked(hit, 2)
        }
    });
    let dir = Dir::of(&api, "org\nacme\nnone\n");
    let shown = "--items /data --select n=/n";
    let run = dir.run(
        &format!("run jobs --url-template '/{{org}}' --next-page link --format sheet {shown}"),
        0,
    );
    let rows = "acme,done,200,,1\r\nacme,done,200,,2\r\nacme,done,200,,3\r\nacme,done,200,,4\r\nnone,done,200,,\r\n";
    assert_eq!(
        run.out(),
        format!("\u{feff}org,outcome,status,error,n\r\n{rows}")
    );
    let results = dir
        .run(&format!("results --state jobs.drainer {shown}"), 0)
        .lines();
    assert_eq!(results[1]["body"], json!([{"n": 3}, {"n": 4}]));
}

#[test]
fn a_page_is_kept_whole_or_its_job_is_dead() {
    let api = Api::start(|_| status(200).body(json!({"data": ["x".repeat(1_200_000), "end"]})));
    let dir = Dir::of(&api, "/a");
    assert_eq!(
        dir.run("run jobs --next-page link", 0).lines()[0]["body"]["data"][1],
        "end"
    );
    assert_has(
        &dir.run("run jobs --next-page link --fresh --max-body 1MiB", 1)
            .out(),
        "too long to keep whole",
    );
}

#[test]
fn a_mistyped_items_pointer_is_no_empty_export() {
    let api = Api::start(|hit| match &*hit.target {
        "/linked" => status(200).body("{}").header("link", "</2>; rel=next"),
        "/one" => status(200).body(json!({"result": {"data": [1]}})),
        _ => status(200).body(json!({"warnings": [], "kind": "list"})),
    });
    let line = "run jobs --next-page link --items /date";
    for url in ["/linked", "/one"] {
        assert_has(
            &Dir::of(&api, url).run(line, 1).out(),
            "--items /date is not in the first page",
        );
    }
    Dir::of(&api, "/empty").run(line, 0);
}

#[test]
fn each_way_to_end_gives_every_page_once() {
    for (flags, code, requests) in [
        ("after=header:X-Next", 0, 3),
        ("after=/page --more-if /has_more", 0, 3),
        ("after=/page --last-if /end", 0, 3),
        ("after=/scroll --items /fresh", 0, 4),
        ("after=+1 --items /repeated", 1, 4),
    ] {
        let api = Api::start(|hit| {
            let page = hit.index + 1;
            let fresh = Vec::from_iter((page <= 3).then_some(page));
            let body = json!({"page": page, "has_more": u8::from(page < 3), "end": page == 3, "scroll": "same", "fresh": fresh, "repeated": [page.min(3)]});
            status(200).body(body).header(
                "x-next",
                if page < 3 {
                    page.to_string()
                } else {
                    "null".into()
                },
            )
        });
        let results = Dir::of(&api, "/a?after=0")
            .run(&format!("run jobs --next-page {flags}"), code)
            .lines();
        assert_eq!(
            (&pages(&results)[..3], api.count()),
            (&[1, 2, 3][..], requests),
            "{flags}"
        );
        assert_eq!(results[requests - 1]["last"] == true, code == 0, "{flags}");
        assert_ne!(api.targets()[1], api.targets()[0]);
    }
}

#[test]
fn a_maintenance_page_is_asked_again() {
    for how in ["link", "link --items /data"] {
        let api = Api::start(|hit| {
            if (page_of(hit), hit.earlier) == (2, 0) {
                status(200).body("<html>Back soon</html>")
            } else {
                linked(hit, 3)
            }
        });
        assert_eq!(
            pages(
                &Dir::of(&api, "/a")
                    .run(&format!("run jobs --next-page {how}"), 0)
                    .lines()
            ),
            [1, 2, 3]
        );
    }
    let all_html = Api::start(|hit| linked(hit, 2).body("<html>A list</html>"));
    assert_eq!(
        pages(
            &Dir::of(&all_html, "/a")
                .run("run jobs --next-page link -H Accept:text/html", 0)
                .lines()
        ),
        [1, 2]
    );
}

#[test]
fn a_count_starts_from_the_query_flag() {
    let api = Api::start(|hit| status(200).body(["[1, 2]", "[3, 4]", "[]"][hit.index]));
    Dir::of(&api, "/a").run(
        "run jobs --next-page offset=+items --items / --query offset=6",
        0,
    );
    assert_eq!(
        api.targets(),
        ["/a?offset=6", "/a?offset=8", "/a?offset=10"]
    );
}

#[test]
fn a_plain_link_to_an_https_api_is_followed_over_tls() {
    let (api, authority) = Api::private(|hit| match hit.index {
        0 => status(200).body(json!({"next": format!("http://{}/2", hit.header("x-own-host"))})),
        _ => status(200).body("{}"),
    });
    let dir = Dir::of(&api, "/1");
    dir.write("ca.pem", authority);
    let host = api.url.trim_start_matches("https://");
    dir.run(
        &format!("run jobs --next-page /next --ca-cert ca.pem -H 'X-Own-Host: {host}'"),
        0,
    );
    assert_eq!(api.targets(), ["/1", "/2"]);
}

#[test]
fn our_token_in_a_next_link_is_not_stored() {
    let api = Api::start(|hit| match hit.index {
        0 => status(200)
            .body(json!({"next": "/2?access_token=s3cr3t%3D1&account=an-account-id-123"})),
        _ => status(404),
    });
    let dir = Dir::of(&api, "/1")
        .with("ACCOUNT", "an-account-id-123")
        .with("TOKEN", "s3cr3t=1");
    dir.run(
        "run jobs --next-page /next -H 'Authorization: Bearer ${TOKEN}' -H 'X-Account: ${ACCOUNT}'",
        1,
    );
    assert_eq!(api.targets()[1], "/2?account=an-account-id-123");
    assert!(!dir.everything().contains("s3cr3t"));
}
