use crate::support::*;

fn token_server(life: u64) -> Api {
    Api::start(move |hit| {
        status(200)
            .body(json!({"access_token": format!("t0ken-{}", hit.index), "expires_in": life}))
    })
}

fn with_client(dir: Dir, tokens: &Api) -> Dir {
    dir.with("DRAINER_OAUTH_TOKEN_URL", &tokens.url)
        .with("DRAINER_OAUTH_CLIENT_ID", "me")
        .with("DRAINER_OAUTH_CLIENT_SECRET", "s3cret/+")
}

#[test]
fn wrong_credentials_stop_the_run_and_kill_no_job() {
    let api = Api::start(|hit| {
        status(if hit.header("authorization") == "Bearer right" {
            200
        } else {
            401
        })
    });
    let dir = Dir::of(&api, &jobs(40))
        .with("DRAINER_MAX_ATTEMPTS", 1)
        .with("DRAINER_CONCURRENCY", 1);
    assert_has(
        &dir.run("run jobs --header 'Authorization: Bearer wrong'", 3)
            .err(),
        "credentials (HTTP 401 Unauthorized)",
    );
    assert_eq!(
        dir.run("run jobs --header 'Authorization: Bearer right'", 0)
            .lines()
            .len(),
        40
    );
}

#[test]
fn a_token_is_renewed_before_it_expires() {
    let tokens = token_server(4);
    let api = Api::ok();
    let flags = format!(
        "--oauth-token-url {} --oauth-client-id 'a b' --oauth-client-secret 's:1' --oauth-scope 'read write'",
        tokens.url
    );
    Dir::of(&api, &jobs(25)).run(&format!("run jobs --rate 5/s {flags}"), 0);
    let asked = &tokens.hits()[0];
    // `a+b:s%3A1`: form-encoded first, as RFC 6749 asks.
    assert_eq!(
        [asked.header("authorization"), &asked.body],
        [
            "Basic YStiOnMlM0Ex",
            "grant_type=client_credentials&scope=read+write"
        ]
    );
    let used: Vec<_> = api
        .hits()
        .iter()
        .map(|hit| hit.header("authorization").to_owned())
        .collect();
    assert_eq!((used.len(), &*used[0]), (25, "Bearer t0ken-0"));
    assert_ne!(used[24], used[0]);
}

#[test]
fn a_401_renews_the_token_once_for_everyone() {
    let tokens = token_server(3600);
    let api = Api::start(|hit| {
        status(if hit.header("authorization") == "Bearer t0ken-0" {
            401
        } else {
            200
        })
    });
    let run = with_client(Dir::of(&api, &jobs(20)), &tokens)
        .run("run jobs --max-attempts 1 --oauth-auth body", 0);
    assert_eq!((run.lines().len(), tokens.count()), (20, 2));
    assert_has(
        &tokens.hits()[0].body,
        "client_id=me&client_secret=s3cret%2F%2B",
    );
}

#[test]
fn a_refused_client_starts_nothing() {
    let tokens = Api::start(|_| status(401).body(json!({"error": "invalid_client"})));
    let api = Api::ok();
    with_client(Dir::of(&api, &jobs(1)), &tokens).refuses("run jobs", "invalid_client");
    assert_eq!(api.count(), 0);
}

#[test]
fn a_private_authority_is_trusted_only_when_named_and_http2_is_spoken() {
    let (api, authority) = Api::private(|_| status(200));
    let dir = Dir::of(&api, &jobs(1));
    assert_has(&dir.run("run jobs", 3).err(), "as --ca-cert");
    dir.write("ca.pem", authority);
    dir.run("run jobs --fresh --ca-cert ca.pem", 0);
    assert_eq!(
        api.hits().iter().map(|hit| hit.version).collect::<Vec<_>>(),
        [http::Version::HTTP_2]
    );
    dir.refuses("run jobs --ca-cert jobs", "holds no certificate");
}

#[test]
fn no_secret_reaches_a_log_a_result_the_state_or_a_dead_letter() {
    let aws = Aws::start();
    let tokens = token_server(3600);
    let echo = Api::start(|hit| {
        status(if hit.target == "/j0" { 200 } else { 400 }).body(format!("{:?}", hit.headers))
    });
    let dir = with_client(aws.dir(&echo, &jobs(2)), &tokens)
        .with("CRM", "from-the-environment")
        .with("DRAINER_LOG", "debug");
    let dir = dir.with("DRAINER_HEADER", "X-Api-Key: written-out\nX-Tenant: ${CRM}");
    assert_has(&dir.run("run jobs", 1).out(), "[hidden]");
    assert_has(
        &dir.run("run jobs --dry-run --fresh", 0).out(),
        "x-tenant: [hidden]",
    );
    dir.run("enqueue jobs", 0);
    dir.run("work --until-empty --out results", 1);
    for bad in [
        "--header 'X-Api-Key written-out'",
        "--header 'X-Api-Key: written-out\r\nX: y'",
        "--base-url http://me:written-out@h",
    ] {
        dir.run(&format!("run jobs {bad}"), 2);
    }
    assert_eq!(echo.hits()[0].header("x-tenant"), "from-the-environment");
    let everything = dir.everything() + &Value::from(aws.receive_all("dead")).to_string();
    for secret in ["written-out", "from-the-environment", "t0ken-", "s3cret"] {
        assert!(!everything.contains(secret), "{secret}");
    }
}

#[test]
fn a_result_says_when_something_was_hidden_and_what_is_no_secret_stays() {
    let api = Api::start(|_| status(200).body("region-7 shelf-12"));
    let dir = Dir::of(&api, &jobs(1)).with(
        "DRAINER_HEADER",
        "X-Partition-Key: region-7\nX-Shelf-Key: shelf-12",
    );
    assert_fields(
        &dir.run("run jobs", 0).result("j0"),
        json!({"body": "region-7 [hidden]", "redacted": true}),
    );
    assert_fields(
        &dir.run("run jobs --fresh --not-secret x-shelf-key", 0)
            .result("j0"),
        json!({"body": "region-7 shelf-12", "redacted": null}),
    );
}

#[test]
fn each_secret_is_asked_of_its_own_region() {
    let secrets = Api::start(|hit| {
        let region = hit.header("authorization").split('/').nth(2).unwrap();
        status(200).body(json!({"SecretString": format!("key-of-{region}")}))
    });
    let api = Api::ok();
    let header = |name, region| {
        format!(
            "--header '{name}: ${{aws:arn:aws:secretsmanager:{region}:111122223333:secret:k-AbCdEf}}'"
        )
    };
    let line = format!(
        "run jobs {} {}",
        header("A", "eu-west-1"),
        header("B", "ap-south-1")
    );
    Dir::of(&api, "/a")
        .with("AWS_ENDPOINT_URL", &secrets.url)
        .run(&line, 0);
    let hit = &api.hits()[0];
    assert_eq!(
        [hit.header("a"), hit.header("b")],
        ["key-of-eu-west-1", "key-of-ap-south-1"]
    );
}

#[test]
fn a_secret_is_hidden_whoever_gave_it_and_however_it_is_echoed() {
    let echo = r#"["own-k3y", "tok3n\u003d", "tok3n=and-more", "PROJ-123"]"#;
    let api = Api::start(move |_| status(400).body(echo));
    let run = Dir::of(&api, "/a?api_key=own%2Dk3y&key=PROJ-123").run(
        "run jobs -H 'X-Token: tok3n=' -H 'X-Secret: tok3n=and-more'",
        1,
    );
    assert_eq!(
        run.lines()[0]["body"],
        json!(["[hidden]", "[hidden]", "[hidden]", "PROJ-123"])
    );
    assert!(!run.err().contains("k3y"));
}
