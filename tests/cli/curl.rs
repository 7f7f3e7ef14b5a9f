//! A vendor's curl example works with its own flags.

use crate::support::*;

fn sent(rows: &str, flags: &str) -> (Hit, Dir) {
    let api = Api::ok();
    let dir = Dir::new().with("API_KEY", "sesame");
    dir.write("in.csv", rows);
    dir.run(
        &format!(
            "run in.csv --url-template '{}/v1/{{id}}' --rate 9/s {flags}",
            api.url
        ),
        0,
    );
    (api.hits().remove(0), dir)
}

#[test]
fn curls_flags_and_a_whole_url_work_and_a_csv_is_a_sheet() {
    let (hit, dir) = sent(
        "id,name\n1,Ada\n",
        r#"-X PUT -u 'me:${API_KEY}' -d '{"name": "{name}"}' -o done.csv"#,
    );
    assert_eq!(
        (&*hit.target, hit.header("authorization")),
        ("/v1/1", "Basic bWU6c2VzYW1l")
    );
    assert_eq!(hit.json(), json!({"name": "Ada"}));
    assert_has(&dir.read("done.csv"), "1,Ada,done");
    dir.refuses(
        "run in.csv --url-template 'https://{name}/v1' --rate 9/s",
        "--base-url",
    );
}

#[test]
fn a_cell_stays_text_in_a_form_and_in_xml() {
    let rows = "id,name\n1,Parks & <Rec>=\n";
    for (flags, kind, body) in [
        (
            "-d 'name={name}' -d plan=pro",
            "application/x-www-form-urlencoded",
            "name=Parks+%26+%3CRec%3E%3D&plan=pro",
        ),
        (
            "-d '<a>{name}</a>' -H 'Content-Type: text/xml'",
            "text/xml",
            "<a>Parks &amp; &lt;Rec&gt;=</a>",
        ),
    ] {
        let (hit, _) = sent(rows, flags);
        assert_eq!((hit.header("content-type"), &*hit.body), (kind, body));
    }
}

#[test]
fn curls_long_flags_work_and_its_others_name_ours() {
    let (hit, dir) = sent("id\n1\n", "--request PATCH --data 'n={id}'");
    assert_eq!((&*hit.method, &*hit.body), ("PATCH", "n=1"));
    for (flag, ours) in [
        ("-L", "redirects are followed"),
        ("--json {}", "give -d"),
        ("-k", "--ca-cert"),
    ] {
        dir.refuses(&format!("run in.csv {flag}"), ours);
    }
}

#[test]
fn the_fixed_text_of_an_encoded_field_stays_text() {
    let (hit, dir) = sent(
        "id,name\n1,A&B\n",
        "--data-raw plan=pro --data-urlencode 'From=+1 555' --data-urlencode 'Body=5% {{off}} & more, {name}'",
    );
    assert_eq!(
        (&*hit.method, &*hit.body),
        (
            "POST",
            "plan=pro&From=%2B1+555&Body=5%25+%7Boff%7D+%26+more%2C+A%26B"
        )
    );
    dir.refuses(
        "run in.csv --url https://api.example.com/{id} --rate 9/s --data-urlencode text@in.csv",
        "write 'name={column}'",
    );
}

#[test]
fn a_forms_fields_go_in_the_order_typed() {
    let flags = "--data-urlencode 'a[]=1' --data-raw 'a[]=2' -d 'a[]={id}' --data-raw 'a[]=4'";
    let (hit, _) = sent("id\n3\n", flags);
    assert_eq!(hit.body, "a[]=1&a[]=2&a[]=3&a[]=4");
}

#[test]
fn raw_data_names_no_file() {
    let (hit, _) = sent("id\n1\n", "--data-raw '@in.csv={id}'");
    assert_eq!(hit.body, "@in.csv=1");
}

#[test]
fn binary_data_is_posted_as_it_stands_to_the_url_as_it_stands() {
    let api = Api::ok();
    let dir = Dir::new();
    dir.write("in.csv", "path\na.txt\n");
    dir.write("a.txt", "{path}\r\n&\n");
    let run = format!("run in.csv --url {}/files/ --rate 9/s --fresh", api.url);
    dir.run(&format!("{run} --data-binary '@{{path}}'"), 0);
    dir.run(&format!("{run} --data-binary 'name={{path}}'"), 0);
    let hits = api.hits();
    let sent = hits
        .iter()
        .map(|hit| (&*hit.method, &*hit.target, &*hit.body));
    assert_eq!(
        Vec::from_iter(sent),
        [
            ("POST", "/files/", "{path}\r\n&\n"),
            ("POST", "/files/", "name=a.txt")
        ]
    );
}

#[test]
fn silent_shows_no_progress() {
    let api = Api::start(|_| status(200).after(60_000));
    let dir = Dir::of(&api, &jobs(1));
    let _running = dir.start("run jobs --rate 9/s");
    api.wait_for(1);
    let shows_progress = |flag: &str| {
        let waited = dir.run(&format!("wait --state jobs.drainer --timeout 1s {flag}"), 3);
        waited.err().contains("0/1")
    };
    assert_eq!(
        ["", "-s", "--silent"].map(shows_progress),
        [true, false, false]
    );
}
