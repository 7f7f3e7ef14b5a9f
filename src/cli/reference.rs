//! Keeps docs/settings.md, the examples in `--help` and the docs, and the tests in step with the flags.

use proc_macro2::{TokenStream, TokenTree};
use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs;
use std::path::Path;

use clap::{Arg, Command, CommandFactory};

use super::{Cli, layers};

const MARK: &str =
    "<!-- The rest is written from --help: UPDATE_DOCS=1 cargo test --lib reference -->\n";

/// Each command that can be run, with its full name.
fn commands() -> Vec<(String, Command)> {
    let named = |command: &Command| match command.has_subcommands() {
        true => command
            .get_subcommands()
            .map(|inner| {
                (
                    format!("{} {}", command.get_name(), inner.get_name()),
                    inner.clone(),
                )
            })
            .collect(),
        false => vec![(command.get_name().to_owned(), command.clone())],
    };
    Cli::command()
        .get_subcommands()
        .filter(|command| !command.is_hide_set())
        .flat_map(named)
        .collect()
}

fn row(command: &Command, arg: &Arg) -> String {
    let choices: Vec<_> = arg
        .get_possible_values()
        .iter()
        .map(|value| value.get_name().to_owned())
        .collect();
    let value = match arg.get_value_names() {
        _ if !arg.get_action().takes_values() => String::new(),
        _ if !choices.is_empty() => choices.join("\\|"),
        names => names.map(|names| names[0].to_string()).unwrap_or_default(),
    };
    let short = arg
        .get_short()
        .map(|short| format!("-{short}, "))
        .unwrap_or_default();
    let name = arg
        .get_long()
        .map(|long| format!("{short}--{long} "))
        .unwrap_or_default()
        + &value;
    let help = arg.get_help().map(ToString::to_string).unwrap_or_default();
    let (help, described) = help
        .split_once(" [default: ")
        .map_or((&*help, ""), |(help, default)| {
            (help, default.trim_end_matches(']'))
        });
    let default = arg
        .get_default_values()
        .first()
        .map_or(described.into(), |value| format!("`{}`", value.display()));
    let flag_only = if arg.get_long().is_some() && layers::setting_of(command, arg).is_none() {
        " (a flag only)"
    } else {
        ""
    };
    format!(
        "| `{}` | {default} | {}{flag_only} |\n",
        name.trim(),
        help.replace('$', "\\$")
    )
}

#[test]
fn the_settings_page_is_what_help_says() {
    let mut tables = String::new();
    let mut shared = Vec::new();
    let mut given = BTreeSet::new();
    let general = [(
        "General".to_owned(),
        Cli::command().about("For every command"),
    )];
    for (name, command) in general.into_iter().chain(commands()) {
        writeln!(tables, "\n## {name}\n\n{}.\n", command.get_about().unwrap()).unwrap();
        let args = command.get_arguments().filter(|arg| !arg.is_hide_set());
        let is_shared = |arg: &&Arg| {
            matches!(
                arg.get_help_heading(),
                Some(
                    "Input"
                        | "Rows"
                        | "Requests"
                        | "Credentials"
                        | "Replies"
                        | "Exports"
                        | "Bulk"
                        | "Limits"
                        | "Attempts"
                )
            )
        };
        let (common, own): (Vec<_>, Vec<_>) = args.partition(is_shared);
        let mut headings: Vec<_> = common
            .iter()
            .map(|arg| arg.get_help_heading().unwrap())
            .collect();
        let mut seen = BTreeSet::new();
        headings.retain(|heading| seen.insert(*heading));
        if !headings.is_empty() {
            let links: Vec<_> = headings
                .iter()
                .map(|heading| format!("[{heading}](#{})", heading.to_lowercase()))
                .collect();
            writeln!(tables, "Also takes: {}.\n", links.join(", ")).unwrap();
        }
        shared.extend(
            common
                .into_iter()
                .map(|arg| {
                    (
                        arg.get_help_heading().unwrap().to_owned(),
                        row(&command, arg),
                    )
                })
                .filter(|_| name == "run"),
        );
        let (new, known): (Vec<_>, Vec<_>) = own
            .into_iter()
            .partition(|arg| given.insert(row(&command, arg)));
        let known: Vec<_> = known
            .iter()
            .filter_map(|arg| Some(format!("`--{}`", arg.get_long()?)))
            .collect();
        if !known.is_empty() {
            writeln!(tables, "As above: {}.\n", known.join(", ")).unwrap();
        }
        if !new.is_empty() {
            tables += "| Flag | Default | Meaning |\n|---|---|---|\n";
            tables.extend(new.into_iter().map(|arg| row(&command, arg)));
        }
    }
    let headings: Vec<_> = shared.iter().map(|(heading, _)| heading.clone()).collect();
    shared.sort_by_key(|(heading, _)| headings.iter().position(|it| it == heading));
    for rows in shared.chunk_by(|one, other| one.0 == other.0) {
        writeln!(
            tables,
            "\n## {}\n\n| Flag | Default | Meaning |\n|---|---|---|",
            rows[0].0
        )
        .unwrap();
        tables.extend(rows.iter().map(|(_, row)| row.as_str()));
    }

    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/settings.md");
    let page = fs::read_to_string(&path).unwrap();
    let expected = format!("{}{MARK}{tables}", page.split(MARK).next().unwrap());
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return fs::write(path, expected).unwrap();
    }
    assert!(page == expected, "docs/settings.md is out of date: {MARK}");
}

#[test]
fn every_command_has_examples_that_parse() {
    for (name, command) in commands() {
        let help = command
            .get_after_help()
            .unwrap_or_else(|| panic!("{name} has no example"))
            .to_string();
        for line in help.lines().skip(1) {
            let words = shlex::split(line.split(" > ").next().unwrap()).unwrap();
            Cli::command()
                .try_get_matches_from(words)
                .unwrap_or_else(|error| panic!("{line}: {error}"));
        }
    }
}

#[test]
fn every_command_in_the_docs_parses() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let pages = ["docs", "docs/guides"]
        .into_iter()
        .flat_map(|folder| fs::read_dir(root.join(folder)).unwrap())
        .map(|page| page.unwrap().path())
        .filter(|page| page.is_file())
        .chain([root.join("README.md")]);
    let text: String = pages
        .map(|page| fs::read_to_string(page).unwrap().replace("\\\n", " "))
        .collect();
    let blocks = text
        .split("```sh\n")
        .skip(1)
        .filter_map(|rest| rest.split("```").next());
    let mut lines: Vec<String> = Vec::new();
    for line in blocks.flat_map(str::lines) {
        match lines.last_mut() {
            // A quote is still open.
            Some(last) if shlex::split(last).is_none() => *last += line,
            _ if line.starts_with("drainer ") => lines.push(line.into()),
            _ => {}
        }
    }
    assert!(lines.len() > 20);
    for line in lines {
        let words = shlex::split(line.split(" > ").next().unwrap()).unwrap();
        Cli::command()
            .try_get_matches_from(words)
            .unwrap_or_else(|error| panic!("{line}: {error}"));
    }
}

#[test]
fn every_flag_is_used_by_a_test() {
    let files = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli")).unwrap();
    let tests: String = files
        .filter_map(|file| fs::read_to_string(file.unwrap().path()).ok())
        .collect();
    let words = words_in_strings(tests.parse().unwrap());
    let flags = commands().into_iter().flat_map(|(_, command)| {
        Vec::from_iter(
            command
                .get_arguments()
                .filter_map(|arg| Some(format!("--{}", arg.get_long()?))),
        )
    });
    assert_eq!(
        flags
            .filter(|flag| !words.contains(flag))
            .collect::<Vec<_>>(),
        [""; 0]
    );
}

/// Comments are no tokens, and a doc comment is an attribute, which is left out.
fn words_in_strings(code: TokenStream) -> Vec<String> {
    let mut words = Vec::new();
    let mut tokens = code.into_iter();
    while let Some(token) = tokens.next() {
        match token {
            TokenTree::Punct(mark) if mark.as_char() == '#' => {
                tokens.find(|token| matches!(token, TokenTree::Group(_)));
            }
            TokenTree::Group(group) => words.extend(words_in_strings(group.stream())),
            TokenTree::Literal(literal) => {
                let text = literal.to_string();
                let in_text = text.split(|c: char| !c.is_alphanumeric() && c != '-');
                words.extend(in_text.map(String::from));
            }
            _ => {}
        }
    }
    words
}

#[test]
fn a_comment_uses_no_flag() {
    let code = "//! --one\n/// --two\nfn test() { /* --three */ run(\"--four\"); } // --five";
    let mut words = words_in_strings(code.parse().unwrap());
    words.retain(|word| !word.is_empty());
    assert_eq!(words, ["--four"]);
}
