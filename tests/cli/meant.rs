//! With no option given, what is sent is what the user meant.

use rust_xlsxwriter::{Format, Workbook, Worksheet};

use crate::support::*;

const DELETE: &str = "--url-template '/{id}' --method DELETE";
const CREATE: &str = "--url-template /new --row-as-body";

fn book(api: &Api, rows: &[&[&str]], change: impl Fn(&mut Worksheet)) -> Dir {
    let dir = Dir::of(api, "");
    let mut book = Workbook::new();
    let sheet = book.add_worksheet();
    sheet
        .write_row_matrix(0, 0, rows.iter().map(|row| row.iter().copied()))
        .unwrap();
    change(sheet);
    book.save(dir.path("jobs")).unwrap();
    dir
}

fn bodies(api: &Api) -> Vec<Value> {
    let mut bodies: Vec<_> = api.hits().iter().map(Hit::json).collect();
    bodies.sort_by_key(Value::to_string);
    bodies
}

#[test]
fn hidden_rows_and_columns_need_the_users_word() {
    let api = Api::ok();
    let dir = book(
        &api,
        &[&["id", "salary"], &["a", "1"], &["b", "2"]],
        |sheet| {
            sheet
                .set_row_hidden(2)
                .unwrap()
                .set_column_hidden(1)
                .unwrap();
        },
    );
    dir.refuses(&format!("run jobs {DELETE}"), "]:3: the row is hidden");
    dir.run(&format!("run jobs {DELETE} --hidden-rows skip"), 0);
    assert_eq!(api.targets(), ["/a"]);
    let create = format!("run jobs {CREATE} --hidden-rows send");
    dir.refuses(&create, "`salary` is hidden");
    dir.run(&format!("{create} --allow cells"), 0);
    assert_eq!(api.count(), 3);
}

#[test]
fn a_cell_is_sent_as_a_person_reads_it() {
    let api = Api::ok();
    let dir = book(&api, &[&["team", "zip"]], |sheet| {
        sheet
            .merge_range(1, 0, 2, 0, "North", &Format::new())
            .unwrap();
        for (row, code) in [(1, r"00000\-0000"), (2, r#""No. "000"#)] {
            sheet
                .write_with_format(row, 1, 21340001, &Format::new().set_num_format(code))
                .unwrap();
        }
    });
    dir.run(&format!("run jobs {CREATE}"), 0);
    assert_eq!(
        bodies(&api),
        ["02134-0001", "No. 21340001"].map(|zip| json!({"team": "North", "zip": zip}))
    );

    let api = Api::ok();
    let dir = Dir::of(&api, "id;price\n1;1.200,5\n2;0,125\n");
    let line = r#"run jobs --url-template /new --body-template '["{price:number}"]'"#;
    dir.run(line, 0);
    assert_eq!(bodies(&api), [json!([0.125]), json!([1200.5])]);
    dir.write("jobs", "id;price\n1;1,200\n");
    dir.refuses(line, "has `1,200`");
}

#[test]
fn a_workbooks_cell_with_no_true_value_is_refused() {
    let rows: &[&[&str]] = &[&["id", "value"], &["a"]];
    let dir = book(&Api::ok(), rows, |sheet| {
        _ = sheet.write_formula(1, 1, "=1+1").unwrap()
    });
    dir.refuses(
        &format!("run jobs {CREATE}"),
        "formula with no stored value",
    );
    let dir = book(&Api::ok(), rows, |sheet| {
        sheet
            .write_with_format(
                1,
                1,
                4155550123_u64,
                &Format::new().set_num_format("yyyy-mm-dd"),
            )
            .unwrap();
    });
    dir.refuses(&format!("run jobs {CREATE}"), "and no date");
    let dir = book(
        &Api::ok(),
        &[&["id", "unit"], &["a", "kg"], &["Source: our own figures"]],
        |_| {},
    );
    dir.refuses(&format!("run jobs {CREATE}"), "looks like a note");
}

#[test]
fn each_doubt_names_its_place_and_its_kind_and_can_be_allowed() {
    let prompt = r#"--url-template '/{id}' --body-template '["{file:prompt}"]'"#;
    for (text, flags, said, kind) in [
        (
            "id,sum\na,1\nb,2\nTotal,3\n",
            DELETE,
            "jobs:4: it looks like a total",
            "totals",
        ),
        (
            "id,sum\na,1\nTotal,1\n\nAll in euros,\n",
            DELETE,
            "jobs:3: it looks like a total",
            "totals",
        ),
        (
            "id,sum\na,1\n\nSource: us\n",
            CREATE,
            "jobs:4: it ends before",
            "totals",
        ),
        (
            "id,code\n1,#N/A\n",
            CREATE,
            "jobs:2: the column `code` has the error",
            "cells",
        ),
        ("id,code\n1,4.00638E+12\n", CREATE, "has shortened", "cells"),
        ("id,code\n1,'=A1\n", CREATE, "apostrophe", "cells"),
        (
            "id,email\n1,\n",
            "--url-template '/?email={email}'",
            "{email?}",
            "cells",
        ),
        ("/tags/C#\n", "", "jobs:1: all after `#`", "placeholders"),
        ("/users/{id}\n", "", "--url-template", "placeholders"),
        (
            r#"{"url": "/", "body": "${USER}"}"#,
            "",
            "`${USER}`",
            "placeholders",
        ),
        (
            "id,text\n1,a\n",
            prompt,
            "`{text}` in `prompt`",
            "placeholders",
        ),
        (
            "/a\n",
            "-H 'X-Account: {account}'",
            "--header-template",
            "placeholders",
        ),
        (
            "id\n1\n2\n",
            "--url-template /users/:id --id-column id",
            "nothing from the rows",
            "same-request",
        ),
    ] {
        let dir = Dir::of(&Api::ok(), text);
        dir.write("prompt", "Label {text}, and answer as {label}");
        let refusal = dir.run(&format!("run jobs {flags}"), 2).err();
        assert_has(&refusal, said);
        assert_has(&refusal, &format!("--allow {kind}"));
        dir.run(&format!("run jobs {flags} --allow {kind}"), 0);
    }
}

#[test]
fn ordinary_rows_need_no_flag() {
    let api = Api::ok();
    let text = "id,note,2024\nC#,,1\nTotal,use {id} here,2\nx,1.5e-7,7\n'=a,=b,3\nlast,,\n";
    Dir::of(&api, text).run(&format!("run jobs {CREATE}"), 0);
    let dir = Dir::of(&api, "id,email,code\n1,,#N/A\n\nSource: us\n");
    dir.run(
        "run jobs --url-template '/{id}?email={email?}&all=1' --where id=1",
        0,
    );
    assert_eq!(api.targets()[5..], ["/1?all=1"]);
    Dir::of(&api, "id\n").run(&format!("run jobs {DELETE}"), 0);
}

#[test]
fn a_file_that_lacks_its_header_or_its_bytes_is_refused() {
    let dir = Dir::of(&Api::ok(), "Al,al@example.com\nBo,bo@example.com\n");
    dir.refuses(&format!("run jobs {CREATE}"), "--header-line 1");
    dir.write("jobs", "");
    dir.refuses("run jobs", "has no bytes");
    dir.write(
        "jobs",
        Vec::from_iter((0..17_000).map(|n| format!("c{n}"))).join(","),
    );
    dir.refuses("run jobs --url-template '/{c0}'", "more than 16384 cells");
    let dir = Dir::new().with("DRAINER_RATE", "9/s");
    dir.write("in.csv", "id\n1\n");
    dir.refuses("run in.csv --exec cat", "--id-column");
    dir.refuses(
        "run in.csv --exec 'echo {id}' --id-column id",
        "`{id}` in --exec",
    );
    dir.run("run in.csv --exec \"awk '{print}'\" --id-column id", 0);
}

#[test]
fn a_name_that_matches_nothing_is_an_error() {
    let api = Api::ok();
    let dir = || {
        Dir::of(
            &api,
            "{\"id\": 1, \"plan\": \"Free\"}\n{\"id\": 2, \"plan\": \"Paid\"}\n",
        )
    };
    let line = format!("run jobs {DELETE}");
    dir().refuses(&format!("{line} --where 'paln!=Paid'"), "`paln`");
    dir().refuses(&format!("{line} --where 'plan!=paid'"), "only `Paid`");
    dir().refuses(&format!("{line} --tenant-rate 2/s"), "no job has a tenant");
    dir()
        .with("DRAINER_DRYRUN", "true")
        .refuses(&line, "DRAINER_DRY_RUN");
    dir()
        .with("DRAINER_FIRST", 1)
        .refuses(&line, "give --first");
    dir().with("ACCOUNT", "").refuses(
        &format!("{line} --base-url '{}/accounts/${{ACCOUNT}}'", api.url),
        "empty",
    );
    assert_eq!(api.count(), 0);
    dir()
        .with("DRAINER_SERVICE_HOST", "10.0.0.1")
        .with("DRAINER_PORT", "tcp://x")
        .run(&line, 0);

    let aws = Aws::start();
    let dir = aws.dir(&api, "").with("DRAINER_TABLE", "limits");
    dir.refuses("cancel --batch nighty", "--allow unknown-batch");
    dir.run("cancel --batch nighty --allow unknown-batch", 0);
}

#[test]
fn a_header_replaces_only_the_files_header_of_its_name() {
    let api = Api::ok();
    let dir = Dir::of(&api, "/a\n");
    dir.write("c.toml", r#"header = ["X-Account: sandbox", "X-Trace: 0"]"#);
    dir.run("run jobs --config c.toml -H 'x-trace: 1'", 0);
    assert_eq!(
        ["x-account", "x-trace"].map(|name| api.hits()[0].header(name).to_owned()),
        ["sandbox", "1"]
    );
}

#[test]
fn two_rows_that_make_one_request_are_each_sent() {
    let api = Api::ok();
    let dir = Dir::of(&api, "name,region,plan\nAnn,east,pro\nBob,west,pro\n");
    for (region, sent) in [("west", 1), ("east", 2), ("west", 2)] {
        dir.run(&format!(r#"run jobs --url-template /new --body-template '["{{plan}}"]' --where region={region}"#), 0);
        assert_eq!(api.count(), sent);
    }
}

#[test]
fn each_of_s3s_records_is_a_row_and_no_envelope_is_sent_unasked() {
    let record = |key| json!({"eventSource": "aws:s3", "s3": {"object": {"key": key}}});
    let event = json!({"Records": [record("day%3D1/red+shoe.jpg"), record("two.jpg")]});
    let rows = r#"--url-template /scan --body-template '["{/s3/object/key}"]'"#;
    let aws = Aws::start();
    aws.send(json!({"Event": "s3:TestEvent"}));
    aws.send(&event);
    aws.send(json!({"TopicArn": "a", "Message": event.to_string()}));
    for command in ["run jobs", "work --until-empty --messages rows"] {
        let api = Api::ok();
        aws.dir(&api, &event.to_string())
            .run(&format!("{command} {rows} --envelope s3"), 0);
        assert_eq!(
            bodies(&api),
            [json!(["day=1/red shoe.jpg"]), json!(["two.jpg"])]
        );
    }

    let api = Api::ok();
    let dir = aws.dir(&api, "");
    aws.send(json!({"TopicArn": "a", "Message": "{}"}));
    let work = format!("work --until-empty --messages rows {CREATE}");
    assert_has(&dir.run(&work, 1).err(), "--envelope sns");
    dir.run("dlq redrive", 0);
    dir.run(&format!("{work} --envelope none"), 0);
    assert_eq!(api.count(), 1);
}
