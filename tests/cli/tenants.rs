use std::sync::Arc;

use parking_lot::Mutex;

use crate::support::*;

fn of(tenant: &str, count: usize) -> String {
    let job = |n| json!({"id": format!("{tenant}{n}"), "url": format!("/{tenant}/{n}"), "tenant": tenant});
    (0..count).map(|n| format!("{}\n", job(n))).collect()
}

fn tenant(hit: &Hit) -> &str {
    hit.target.split('/').nth(1).unwrap()
}

fn hits_of(api: &Api, name: &str) -> Vec<Hit> {
    api.hits()
        .into_iter()
        .filter(|hit| tenant(hit) == name)
        .collect()
}

fn seconds(hits: &[Hit]) -> f64 {
    hits[hits.len() - 1].seconds_since(&hits[0])
}

#[test]
fn each_tenant_keeps_to_its_own_rate_and_takes_its_turn() {
    let api = Api::ok();
    let dir = Dir::of(&api, &(of("big", 13) + &of("small", 3)));
    let limits = "--tenant-rate 1/s --tenant-rate big=6/s,typo=1/s";
    assert_has(
        &dir.run(&format!("run jobs {limits} --dry-run"), 0).out(),
        "at least 2s",
    );

    let run = dir.run(&format!("run jobs {limits} --concurrency 1"), 0);
    assert!(seconds(&hits_of(&api, "big")) >= 1.5 && seconds(&hits_of(&api, "small")) >= 1.5);
    assert!(hits_of(&api, "small")[0].index <= 1);
    assert_eq!(run.result("small2")["tenant"], "small");
    assert_has(&run.err(), "--tenant-rate names `typo`");
    assert_eq!(
        dir.run("results --state jobs.drainer --tenant small", 0)
            .lines()
            .len(),
        3
    );
}

#[test]
fn a_fleet_shares_each_tenants_cap_and_share_divides_it() {
    let aws = Aws::start();
    let api = Api::start(|_| status(200).after(150));
    let dir = aws.dir(&api, &of("acme", 16));
    dir.run("enqueue jobs", 0);
    let workers =
        [(); 2].map(|()| dir.start("work --table limits --tenant-max-in-flight 2 --until-empty"));
    drop(workers.map(|worker| worker.exits(0)));
    assert_eq!((api.count(), api.most_open()), (16, 2));
    dir.refuses(
        "work --share 3 --tenant-max-in-flight 2",
        "--tenant-max-in-flight leaves each",
    );
    dir.refuses(
        "work --share 3 --tenant-rate 2/s",
        "--tenant-rate 2/s leaves each",
    );
}

#[test]
fn enqueue_interleaves_tenants_and_names_them_to_sqs() {
    let aws = Aws::start();
    let link = aws.behind(|_| None);
    let dir = aws
        .dir(&Api::ok(), "shop,n\na,1\na,2\nb,3\n")
        .with("AWS_ENDPOINT_URL", &link.url);
    dir.run("enqueue jobs --opaque --tenant-column shop", 0);
    let sent = link
        .hits()
        .into_iter()
        .find(|hit| hit.action() == "SendMessageBatch")
        .unwrap()
        .json();
    let groups = [0, 1, 2].map(|n| sent["Entries"][n]["MessageGroupId"].as_str().unwrap());
    assert_eq!(groups, ["a", "b", "a"]);

    let named = |name: &str| json!({"drainer.tenant": {"DataType": "String", "StringValue": name}});
    for name in ["c", "../d"] {
        aws.on(
            "jobs",
            "SendMessage",
            json!({"MessageBody": "x", "MessageAttributes": named(name)}),
        );
    }
    let results = dir
        .run(
            "work --exec 'printenv DRAINER_JOB_TENANT' --until-empty --out -",
            1,
        )
        .lines();
    let mut said: Vec<_> = results
        .iter()
        .filter_map(|result| result["body"].as_str())
        .collect();
    said.sort();
    assert_eq!(said, ["a", "a", "b", "c"]);
    assert_has(
        &dir.run("dlq list", 0).out(),
        "`../d` is not a tenant's name",
    );
}

#[test]
fn a_bad_or_missing_tenant_is_never_sent() {
    let api = Api::ok();
    let dir = Dir::of(&api, &of("../other", 1));
    dir.refuses("run jobs", "jobs:1: `../other` is not a tenant's name");
    dir.write("jobs", "/a");
    dir.refuses(
        "run jobs --header 'K: ${file:{tenant}}'",
        "needs fixed text",
    );
    dir.refuses(
        "run jobs --header 'K: ${file:none.key}'",
        "cannot read the secret in `none.key`",
    );
    let run = dir.run("run jobs --query 'shop={tenant}'", 1);
    assert_has(&run.out(), "it has no tenant");

    assert_eq!(api.count(), 0);
}

#[test]
fn each_tenant_sends_its_own_key_and_a_bad_one_stops_no_other() {
    let api = Api::start(
        |hit| match hit.header("x-key") == format!("secret-of-{}", tenant(hit)) {
            true => status(if hit.target == "/b/1" { 404 } else { 200 }).body(hit.header("x-key")),
            false => status(401),
        },
    );
    let dir = Dir::of(
        &api,
        &[of("revoked", 2), of("keyless", 15), of("a", 2), of("b", 2)].concat(),
    );
    std::fs::create_dir(dir.path("keys")).unwrap();
    for (name, key) in [("a", "a"), ("b", "b"), ("revoked", "old")] {
        dir.write(&format!("keys/{name}"), format!("secret-of-{key}\r\n"));
    }
    let line = "run jobs --header 'X-Key: ${file:keys/{tenant}}'";
    let run = dir.run(line, 3);
    assert_eq!((run.lines().len(), hits_of(&api, "keyless").len()), (4, 0));
    assert_has(
        &run.err(),
        "keyless: cannot read the secret in `keys/keyless`",
    );
    assert_has(&run.err(), "revoked: HTTP 401");
    assert!(!dir.everything().contains("secret-of"));
    let dead = |name: &str| {
        dir.run(
            &format!("dlq list --state jobs.drainer --json --tenant {name}"),
            0,
        )
        .lines()
        .len()
    };
    assert_eq!([dead("a"), dead("b")], [0, 1]);

    for name in ["revoked", "keyless"] {
        dir.write(&format!("keys/{name}"), format!("secret-of-{name}"));
    }
    assert_eq!(dir.run(line, 1).lines().len(), 21);
}

#[test]
fn a_rotated_secret_is_read_once_more_and_no_job_pays() {
    let aws = Aws::start();
    aws.secrets(
        "CreateSecret",
        json!({"Name": "crm", "SecretString": r#"{"token": "first"}"#}),
    );
    let link = aws.behind(|_| None);
    let current = Arc::new(Mutex::new("first"));
    let wanted = current.clone();
    let api = Api::start(move |hit| {
        status(if hit.header("x-key") == *wanted.lock() {
            200
        } else {
            401
        })
        .after(50)
    });
    let dir = aws
        .dir(&api, &jobs(150))
        .with("AWS_ENDPOINT_URL", &link.url);
    let run = dir.start("run jobs --rate 50/s --max-attempts 1 --header 'X-Key: ${aws:crm#token}'");
    api.wait_for(1);
    aws.secrets(
        "PutSecretValue",
        json!({"SecretId": "crm", "SecretString": r#"{"token": "second"}"#}),
    );
    *current.lock() = "second";
    assert!(
        run.exits(0)
            .lines()
            .iter()
            .all(|result| result["attempts"] == 1)
    );
    assert_eq!(link.count(), 2);
}

#[test]
fn each_tenant_has_its_own_oauth_token_and_a_replaced_refresh_token_is_used() {
    let tokens = Api::start(|hit| {
        let given = hit
            .body
            .split('&')
            .find_map(|pair| pair.strip_prefix("refresh_token="))
            .unwrap();
        status(200).body(json!({"access_token": format!("for-{given}"), "refresh_token": format!("{given}-next")}))
    });
    let api = Api::start(|hit| {
        status(if hit.header("authorization") == "Bearer for-grant-b" {
            401
        } else {
            200
        })
    });
    let dir = Dir::of(&api, &(of("a", 1) + &of("b", 1)))
        .with("R_a", "grant-a")
        .with("R_b", "grant-b");
    let grant = "--oauth-client-id app --oauth-refresh-token '${R_{tenant}}' --allow fixed-token";
    let run = dir.run(
        &format!("run jobs --oauth-token-url {} {grant}", tokens.url),
        0,
    );

    assert_eq!(
        hits_of(&api, "a")[0].header("authorization"),
        "Bearer for-grant-a"
    );
    assert_eq!(
        hits_of(&api, "b")[1].header("authorization"),
        "Bearer for-grant-b-next"
    );
    assert_has(&tokens.hits()[0].body, "grant_type=refresh_token");
    assert_eq!(run.err().matches("replaced the refresh token").count(), 1);
    assert!(!dir.everything().contains("grant-"));
}

#[test]
fn a_token_server_for_each_tenant_is_one_that_no_name_can_move() {
    let tokens = Api::start(|hit| status(200).body(json!({"access_token": hit.target})));
    let api = Api::ok();
    let line = |url: &str| {
        format!(
            "run jobs --oauth-token-url {url} --oauth-client-id app --oauth-client-secret sesame"
        )
    };
    let dir = Dir::of(&api, &(of("a", 2) + &of("b", 1)));
    dir.run(&line(&format!("{}/{{tenant}}/token", tokens.url)), 0);
    assert_eq!(tokens.count(), 2);
    for name in ["a", "b"] {
        assert_eq!(
            hits_of(&api, name)[0].header("authorization"),
            format!("Bearer /{name}/token")
        );
    }

    let dir = Dir::of(&api, &of("a.b", 1));
    assert_has(
        &dir.run(&line("https://{tenant}/token"), 2).err(),
        "a fixed domain must follow",
    );
    assert_has(
        &dir.run(&line("http://{tenant}.localhost:1/token"), 1).out(),
        "cannot be part of a host's name",
    );
}

#[test]
fn one_tenant_is_paused_throttled_listed_and_resumed() {
    let aws = Aws::start();
    let api = Api::start(|hit| match (&*hit.target, hit.earlier) {
        ("/slow/0", 0) => status(429).header("retry-after", 15).body("easy now"),
        _ => status(200),
    });
    let dir = aws
        .dir(
            &api,
            &[of("held", 2), of("slow", 1), of("free", 2)].concat(),
        )
        .with("DRAINER_TABLE", "limits");
    dir.run("pause --tenant held", 0);
    dir.run("enqueue jobs", 0);
    let worker = dir.start("work --until-empty");
    api.wait_for(3);
    eventually("the throttle in status", || {
        dir.run("status", 0).out().contains("easy now")
    });
    let shown = &dir.run("status --json", 0).lines()[0];
    assert_fields(
        &shown["held_up"][0],
        json!({"tenant": "held", "why": "paused"}),
    );
    assert_fields(
        &shown["held_up"][1],
        json!({"tenant": "slow", "why": "throttled"}),
    );
    assert_eq!(
        (hits_of(&api, "held").len(), hits_of(&api, "free").len()),
        (0, 2)
    );

    dir.run("resume --tenant held", 0);
    dir.run("resume --tenant slow", 0);
    worker.exits(0);
    assert_eq!(api.count(), 6);
}

#[test]
fn tenants_with_no_key_spend_none_of_the_quota() {
    let api = Api::ok();
    let keyless: String = (0..20).map(|n| of(&format!("none{n}"), 5)).collect();
    let dir = Dir::of(&api, &(keyless + &of("good", 30)));
    dir.write("good.key", "key-of-good");
    let run = dir.run(
        "run jobs --quota 30/d --header 'X-Key: ${file:{tenant}.key}'",
        3,
    );
    assert_eq!((run.lines().len(), api.count()), (30, 30));
}

#[test]
fn hung_token_requests_shut_no_tenant_out() {
    let tokens = Api::start(|hit| {
        status(200)
            .body(json!({"access_token": "token"}))
            .after(if hit.body.contains("=good") {
                0
            } else {
                60_000
            })
    });
    let api = Api::ok();
    let hung: String = (0..64).map(|n| of(&format!("a{n}"), 1)).collect();
    let grant = "--oauth-client-id app --oauth-refresh-token '{tenant}' --allow fixed-token";
    let run = Dir::of(&api, &(hung + &of("good", 1))).start(&format!(
        "run jobs --oauth-token-url {} {grant}",
        tokens.url
    ));
    api.wait_for(1);
    assert!(
        !run.err().contains("cannot get an OAuth token"),
        "it waited for the others to time out"
    );
}
