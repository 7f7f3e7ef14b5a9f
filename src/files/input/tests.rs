//! Whole files, read as users write them.

use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::model::job::Job;

fn staged(text: &[u8], recipe: Option<Recipe>, layout: Layout) -> Result<Staged, String> {
    let shape = recipe
        .map(|recipe| Shape::Row(recipe.into()))
        .unwrap_or_default();
    let settings = Settings {
        shape,
        layout,
        ..Settings::default()
    };
    read(text, Path::new("f"), &settings, &mut drop).map_err(|error| error.to_string())
}

fn recipe(url: &str) -> Recipe {
    Recipe {
        url: Some(url.parse().unwrap()),
        ..Recipe::default()
    }
}

fn rows(text: &[u8], template: Option<&str>) -> Result<Vec<Row>, String> {
    Ok(staged(text, template.map(recipe), Layout::default())?
        .rows()
        .map(Result::unwrap)
        .collect())
}

/// What `--url-template /new --row-as-body` sends.
fn sent(text: &str, layout: Layout) -> Result<Value, String> {
    let staged = staged(
        text.as_bytes(),
        Some(Recipe {
            body: Body::WholeRow,
            ..recipe("/new")
        }),
        layout,
    )?;
    let body = |row: Result<Row>| {
        serde_json::from_str::<Value>(&row.unwrap().body).unwrap()["body"].take()
    };
    Ok(staged.rows().map(body).collect())
}

#[test]
fn the_first_row_with_content_is_the_header_unless_it_is_plainly_a_title() {
    let pair = json!([{"a": "1", "b": "2"}, {"a": "3", "b": "4"}]);
    for (text, bodies) in [
        (
            ",e,n\n0,a,Al\n1,b,Bo\n",
            json!([{"column 1": "0", "e": "a", "n": "Al"}, {"column 1": "1", "e": "b", "n": "Bo"}]),
        ),
        (
            ",e\n0,a\n1,b\n",
            json!([{"column 1": "0", "e": "a"}, {"column 1": "1", "e": "b"}]),
        ),
        (
            "e,n,\na,Al,vip\nb,Bo,\n",
            json!([{"e": "a", "n": "Al", "column 3": "vip"}, {"e": "b", "n": "Bo"}]),
        ),
        (
            "e,\"Full\nname\"\na,Al\nb,Bo\n",
            json!([{"e": "a", "Full\nname": "Al"}, {"e": "b", "Full\nname": "Bo"}]),
        ),
        (
            "p\nplain one\nCompare A; be brief\n",
            json!([{"p": "plain one"}, {"p": "Compare A; be brief"}]),
        ),
        (
            "p\n\"Hi\" she said\n\"a, b\"\n",
            json!([{"p": "\"Hi\" she said"}, {"p": "a, b"}]),
        ),
        (
            "id,note\r\n1,\"a\r\nb\"\r\n",
            json!([{"id": "1", "note": "a\r\nb"}]),
        ),
        ("a;b, c\n1;2\n", json!([{"a": "1", "b, c": "2"}])),
        ("\n,\na,b\n\n1,2\n3,4", pair.clone()),
        ("Customers\n\na;b\n1;2\n3;4", pair.clone()),
        ("Customers,,\na,b,\n1,2,\n3,4,", pair.clone()),
        ("sep=|\na|b\n1|2\n3|4", pair),
    ] {
        assert_eq!(sent(text, Layout::default()), Ok(bodies), "{text}");
    }
}

#[test]
fn a_table_that_can_be_read_two_ways_is_refused_until_a_flag_settles_it() {
    let line = |line| Layout {
        header_line: Some(line),
        separator: None,
    };
    let split = |at| Layout {
        header_line: None,
        separator: Some(at),
    };
    for (text, flag, layout, first) in [
        (
            "p\nHi, you\nBye, you",
            "--header-line 1",
            line(1),
            json!({"p": "Hi, you"}),
        ),
        (
            "Users\na,b\n1,2",
            "--header-line 2",
            line(2),
            json!({"a": "1", "b": "2"}),
        ),
        (
            "Users\n\ne\nx\ny",
            "--header-line 3",
            line(3),
            json!({"e": "x"}),
        ),
        (
            "Q3, final\na,b,c\n1,2,3",
            "--header-line",
            line(2),
            json!({"a": "1", "b": "2", "c": "3"}),
        ),
        (
            "a;b,c\n1;2,5",
            "--separator",
            split(b';'),
            json!({"a": "1", "b,c": "2,5"}),
        ),
    ] {
        assert!(
            sent(text, Layout::default()).unwrap_err().contains(flag),
            "{text}"
        );
        assert_eq!(sent(text, layout).unwrap()[0], first, "{text}");
    }
}

#[test]
fn two_columns_of_one_name_are_refused_only_if_one_is_sent() {
    let text = "id,n,n\n1,a,b";
    assert!(
        sent(text, Layout::default())
            .unwrap_err()
            .contains("named `n`")
    );
    assert!(
        rows(text.as_bytes(), Some("/{n}"))
            .unwrap_err()
            .contains("named `n`")
    );
    assert!(rows(text.as_bytes(), Some("/{id}")).is_ok());
}

#[test]
fn the_line_ends_in_a_cell_change_no_id_or_request() {
    let [unix, windows] = ["id,n\n1,\"a\nb\"", "id,n\r\n1,\"a\r\nb\""]
        .map(|text| rows(text.as_bytes(), Some("/{n}")).unwrap().remove(0));
    assert_eq!((unix.id, unix.request), (windows.id, windows.request));
    assert_ne!(unix.body, windows.body);
}

#[test]
fn what_is_under_a_table_is_refused_and_a_repeated_header_is_skipped() {
    let read = |text: &str| staged(text.as_bytes(), Some(recipe("/{n}")), Layout::default());
    for (text, said) in [
        ("id,n\na,1\nTotal:,1", "f:3: it looks like a total"),
        ("id,n\na,1.5\nb,2\n,3.5", "f:4: it looks like a total"),
    ] {
        assert!(read(text).err().unwrap().contains(said), "{text}");
    }
    assert!(
        read("id,n\na,1\nid,n")
            .unwrap()
            .warning
            .unwrap()
            .starts_with("f:3: skipping 1 row")
    );
    assert_eq!(read("id,n\n1,#{x}\n2,2\n3,2").unwrap().count, 3);
}

#[test]
fn a_table_from_a_csv_writer_is_sent_cell_for_cell_or_refused() {
    use csv::{QuoteStyle, Terminator};
    let mut random = fastrand::Rng::with_seed(1);
    let mut refused = 0;
    for _ in 0..1500 {
        let text = |random: &mut fastrand::Rng, parts: &[&str], most| -> String {
            (0..random.usize(..=most))
                .map(|_| random.choice(parts).copied().unwrap())
                .collect()
        };
        let width = random.usize(1..5);
        let names: Vec<_> = (0..width)
            .map(|column| format!("h{}{column}", text(&mut random, &["é", " ", "\n", "\""], 2)))
            .collect();
        let parts = [
            "a", "7", " ", ",", ";", "\t", "|", "\"", "\n", "\r\n", "\r", "愛", "\\",
        ];
        let mut table: Vec<Vec<String>> = (0..random.usize(1..6))
            .map(|_| (0..width).map(|_| text(&mut random, &parts, 4)).collect())
            .collect();
        let mut writer = csv::WriterBuilder::new()
            .delimiter(random.choice(*b",;\t|").unwrap())
            .quote_style(
                random
                    .choice([
                        QuoteStyle::Always,
                        QuoteStyle::Necessary,
                        QuoteStyle::NonNumeric,
                    ])
                    .unwrap(),
            )
            .terminator(
                random
                    .choice([
                        Terminator::CRLF,
                        Terminator::Any(b'\n'),
                        Terminator::Any(b'\r'),
                    ])
                    .unwrap(),
            )
            .from_writer(Vec::new());
        [&names]
            .into_iter()
            .chain(&table)
            .for_each(|row| writer.write_record(row).unwrap());
        let file = String::from_utf8(writer.into_inner().unwrap()).unwrap();

        table.retain(|row| !row.concat().trim().is_empty());
        let object = |row: &Vec<String>| names.iter().cloned().zip(row.clone()).collect::<Value>();
        match sent(&file, Layout::default()) {
            Ok(bodies) => assert_eq!(
                bodies,
                table.iter().map(object).collect::<Value>(),
                "{file:?}"
            ),
            Err(_) => refused += 1,
        }
    }
    assert!(refused < 75, "{refused} were refused");
}

fn bodies(text: &str, template: Option<&str>) -> Vec<String> {
    rows(text.as_bytes(), template)
        .unwrap()
        .into_iter()
        .map(|row| row.body)
        .collect()
}

#[test]
fn every_format_of_jobs_reads_alike() {
    for text in [
        "{\"url\": \"/a\"}\n{\"url\":\"/b\"}\n",
        "\u{feff}\r\n /a\r\n\r\n/b",
        "[\n  {\n    \"url\": \"/a\"\n  },\n  \"/b\"\n]\n",
    ] {
        assert_eq!(
            bodies(text, None),
            [r#"{"url":"/a"}"#, r#"{"url":"/b"}"#],
            "{text}"
        );
    }
}

#[test]
fn reformatting_a_file_changes_no_id_or_request() {
    let names = |text: &str| {
        rows(text.as_bytes(), None)
            .unwrap()
            .pop()
            .map(|row| (row.id, row.request))
    };
    assert_eq!(
        names(r#"{"url":"/a","body":{"n":1}}"#),
        names("[{\"body\": {\n  \"n\": 1\n}, \"url\": \"/a\"}]")
    );
}

#[test]
fn every_way_of_saving_a_table_reads_alike() {
    let clean = bodies("id,name\n007,\"a,b\"\n8,愛\n", Some("/u/{ID}"));
    assert_eq!(
        clean[0],
        r#"{"url":"/u/007","meta":{"id":"007","name":"a,b"}}"#
    );
    for text in [
        "\u{feff}id;name\r\n007;a,b\r\n;\r\n\r\n8;愛",
        "id\tname\r007\ta,b\r8\t愛\r",
        "[Users], \"exported\n\nid|name|\n007|a,b|\n8|愛|\n",
        "sep=;\nid; name\n007; a,b\nid; name\n8; 愛\n",
        "{\"id\":\"007\",\"name\":\"a,b\"}\n{\"id\":\"8\",\"name\":\"愛\"}",
    ] {
        assert_eq!(bodies(text, Some("/u/{ID}")), clean, "{text}");
    }
}

#[test]
fn identical_lines_are_numbered_and_keep_their_ids_when_others_move() {
    let ids = |text: &str| {
        rows(text.as_bytes(), None)
            .unwrap()
            .into_iter()
            .map(|row| row.id)
            .collect::<Vec<_>>()
    };
    let before = ids("/a\n/a\n/a");
    let after = ids("/b\n/a\n/a\n/a");
    assert_eq!(
        before[1..],
        [format!("{}-2", before[0]), format!("{}-3", before[0])]
    );
    assert_eq!(before, after[1..]);
}

#[test]
fn each_problem_has_its_line_and_cause() {
    let csv = Some("/{id}");
    let endless = format!("[\"/a\",\n\"{}", "x".repeat(2 << 20));
    for (text, template, said) in [
        (&b"/a\n\n{\"url\": 1}"[..], None, "f:3: invalid type"),
        (
            b"{\"id\":1,\"url\":\"/\"}\n{\"id\":\"1\",\"url\":\"/b\"}",
            None,
            "f:2: line 1 has the id `1` too",
        ),
        (b"/a\n/caf\xe9", None, "f:2: the text is not UTF-8"),
        (b"\xff\xfe/\0a\0", None, "f:1: the text is not UTF-8"),
        (b"[\"/caf\xe9\"]", None, "f:1: the text is not UTF-8"),
        (
            b"[\n\"/a\",\n{\n\"uri\": 1\n}]",
            None,
            "f:3: unknown field `uri`",
        ),
        (b"[\"/a\"", None, "no closing `]`"),
        (endless.as_bytes(), None, "f:2: it is longer than 1 MiB"),
        (b"id,name\n1,a", None, "give --url-template"),
        (
            b"Users\nkey,name\n1,a",
            csv,
            "f:2: there is no column `id`; the header has key, name",
        ),
        (
            b"id,name\r\n1,\"a\r\nb\"\r\n2,b,c",
            csv,
            "f:4: it has 3 fields and the header 2",
        ),
        (b"id,name\n1,\"a\n2,b\n", csv, "f:2: a quote opens here"),
        (
            b"id,name\n1,a\nTotal: 1",
            csv,
            "f:3: it ends before the column `name`",
        ),
        (b"id,name\n1,\"a\n2,\"b\"\n", csv, "f:2: a quote opens here"),
        (b"id,name\r\r1,a\r2,\xe9", csv, "f:4: the text is not UTF-8"),
        (b"\xff\xfei\0d\0", csv, "--encoding"),
        (b"id,name\n,a", csv, "f:2: `id` is empty"),
        (b"id,id\n1,2", csv, "f:1: more than one column"),
    ] {
        let error = rows(text, template).unwrap_err();
        assert!(error.contains(said), "{said}: {error}");
    }
    assert_eq!(
        rows("x\n".repeat(99).as_bytes(), None)
            .unwrap_err()
            .matches("not a job")
            .count(),
        MOST_PROBLEMS
    );
}

proptest! {
    #![proptest_config(crate::model::seeded())]

    #[test]
    fn any_file_gives_jobs_or_a_printable_refusal(text in "(id[,;]n\n)?[\\[\\]{}\",;/a\r\n\u{1b}é ]{0,24}", csv: bool) {
        match rows(text.as_bytes(), csv.then_some("/{id}")) {
            Ok(rows) => prop_assert!(rows.iter().all(|row| Job::parse(&row.body).is_ok())),
            Err(error) => prop_assert!((error.contains("f:") || text.is_empty()) && !error.contains(['\r', '\x1b'])),
        }
    }
}
