use crate::support::*;

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let api = Api::ok();
    let dir = Dir::new();
    dir.write("jobs", "/a");
    dir.write(
        "d.toml",
        format!(
            "\u{feff}base_url = '{}'\r\nRate = '9/s'\r\nheader = ['X-From: file', 'X-Also: a, b']\r\nfresh = true\r\nqueue = 'for-work'",
            api.url
        ),
    );
    dir.run("run jobs --config d.toml", 0);
    let dir = dir
        .with("DRAINER_CONFIG", "d.toml")
        .with("DRAINER_HEADER", "X-From: variable")
        .with("DRAINER_RATE", "");
    dir.run("run jobs", 0);
    dir.run("run jobs --header 'X-From: flag'", 0);
    let hits = api.hits();
    assert_eq!(
        hits.iter()
            .map(|hit| [hit.header("x-from"), hit.header("x-also")])
            .collect::<Vec<_>>(),
        [["file", "a, b"], ["variable", "a, b"], ["flag", "a, b"]]
    );
    assert_has(
        &dir.with("DRAINER_HEADER", "")
            .with("DRAINER_BASE_URL", &api.url)
            .run("run jobs --exec cat --config /dev/null --rate 9/s", 0)
            .out(),
        r#""body":"/a""#,
    );
}

#[test]
fn a_bad_setting_is_named_with_where_it_came_from() {
    let dir = Dir::of(&Api::ok(), "/a");
    for (toml, said) in [
        ("timeout = 30", "`timeout` in d.toml: invalid value '30'"),
        ("timout = '30s'", "`timout` in d.toml is not a setting"),
        ("\nheader = X-Key: hush", "d.toml:2: not valid TOML"),
        ("batch = ['a', 'b']", "one value, not a list"),
    ] {
        dir.write("d.toml", toml);
        dir.refuses("run jobs --config d.toml", said);
    }
    std::fs::remove_file(dir.path("d.toml")).unwrap();
    assert!(!dir.everything().contains("hush"));
    let dir = dir.with("DRAINER_RAET", "1/s");
    dir.refuses("run jobs", "DRAINER_RAET is not a setting");
    let dir = dir.with("DRAINER_RAET", "");
    assert!(
        !dir.run("run jobs --log error", 0)
            .err()
            .contains("DRAINER_RAET")
    );
    dir.with("DRAINER_RATE", "50").refuses(
        "run jobs",
        "DRAINER_RATE: invalid value '50' for '--rate <RATE>': it has no unit",
    );
}

#[test]
fn an_option_that_cannot_work_is_refused_by_name() {
    let dir = Dir::of(&Api::ok(), "/a").with("DRAINER_QUEUE", "jobs");
    for (line, said) in [
        ("run jobs --table t", "takes no --table"),
        ("run jobs --burst 5", "--burst does nothing"),
        ("run jobs --method PUT", "--method does nothing"),
        (
            "run jobs --exec cat --poll-deadline 1h",
            "--poll-deadline does nothing",
        ),
        ("run jobs --oauth-scope a", "--oauth-scope does nothing"),
        (
            "run jobs --exec cat --header 'A: b'",
            "--header does nothing",
        ),
        (
            "run jobs --exec cat --url-template /a",
            "--url-template makes requests",
        ),
        ("run jobs --exec no-such-program", "is not a program"),
        ("run jobs --header 'A: ${UNSET}'", "${UNSET} is not set"),
        ("run jobs --quota 1/d,2/24h", "cover the same period"),
        ("run jobs --metrics emf", "--metrics"),
        (
            "work --rate 9/s --share 2 --quota 9/d",
            "--share cannot remember --quota",
        ),
        (
            "work --rate 1/s --share 2",
            "--rate 1/s leaves each of --share 2 under one",
        ),
        ("work --rate 9/s --share 4 --burst 2", "--burst leaves each"),
        ("work --min-tasks 1", "--min-tasks does nothing"),
        ("work --service a/b", "--service does nothing"),
        ("work --min-tasks 3 --max-tasks 2", "more than --max-tasks"),
        ("work --visibility-timeout 2500ms", "whole seconds"),
        ("work --timeout 11h --visibility-timeout 1h", "12 hours"),
        ("enqueue jobs --timeout 1h", "--timeout does nothing"),
        ("status --state s --table t", "--table does nothing"),
    ] {
        dir.refuses(line, said);
    }
    Dir::new().refuses("run jobs --exec cat", "--rate is required");
}

#[test]
fn completions_know_the_commands() {
    assert_has(&Dir::new().run("completions bash", 0).out(), "set-rate");
}

#[test]
fn short_help_fits_a_screen_and_lists_the_flags_of_its_examples() {
    let dir = Dir::new();
    for command in [
        "run",
        "work",
        "enqueue",
        "proxy",
        "wait",
        "status",
        "dlq redrive",
    ] {
        let short = dir.run(&format!("{command} -h"), 0).out();
        let (examples, list) = short.split_once("Usage:").unwrap();
        assert!(
            examples.starts_with("Example") && short.lines().count() <= 40,
            "{short}"
        );
        examples
            .split_whitespace()
            .filter(|word| word.starts_with('-'))
            .for_each(|flag| assert_has(list, flag));
    }
}

#[test]
fn help_has_one_line_for_each_flag_and_names_every_command() {
    let dir = Dir::new();
    for command in ["run", "work", "enqueue", "proxy"] {
        let help = dir.run(&format!("{command} --help"), 0).out();
        let (_, list) = help.split_once("Usage:").unwrap();
        let wrapped: Vec<_> = list
            .lines()
            .filter(|line| line.starts_with("        "))
            .collect();
        assert_eq!(wrapped, [""; 0]);
    }
    assert_has(&dir.run("help run", 0).out(), "repeatable");

    let overview = dir.run("--help", 0).out();
    let completions = dir.run("completions fish", 0).out();
    let commands = completions
        .split("needs_command\" -f -a \"")
        .skip(1)
        .filter_map(|rest| rest.split('"').next());
    let unlisted: Vec<_> = commands
        .filter(|name| !overview.contains(&format!("\n  {name} ")))
        .collect();
    assert_eq!(unlisted, ["demo-api", "help"]);
}

#[test]
fn a_header_and_the_output_have_short_flags() {
    let api = Api::ok();
    let dir = Dir::of(&api, "/a");
    dir.run("run jobs -H 'X-A: b' -o out", 0);
    assert_eq!(api.hits()[0].header("x-a"), "b");
    assert_has(&dir.read("out"), "done");
}

#[test]
fn run_takes_its_format_from_the_file() {
    let api = Api::ok();
    let dir = Dir::of(&api, &jobs(1));
    dir.write("shared.toml", "format = 'csv'");
    let out = dir.run("run jobs --config shared.toml", 0).out();
    assert_has(out.lines().next().unwrap(), "id,");
}
