//! What is wrong with a file, and where.

use std::path::Path;

use anyhow::anyhow;

use crate::model::text::shown;

pub const MOST_PROBLEMS: usize = 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub line: u64,
    pub cause: String,
}

/// The error for a file with `problems`, which lists the first of them.
pub fn refusal(path: &Path, mut problems: Vec<Problem>, seems_a_table: bool) -> anyhow::Error {
    problems.sort_by_key(|problem| problem.line);
    let name = shown(path);
    let listed = problems
        .iter()
        .take(MOST_PROBLEMS)
        .map(|Problem { line, cause }| format!("\n  {name}:{line}: {cause}"));
    let which = if problems.len() >= MOST_PROBLEMS {
        format!("; the first {MOST_PROBLEMS}")
    } else {
        String::new()
    };
    let hint = if seems_a_table {
        "; for CSV, TSV or a list of ids under a header, give --url-template"
    } else {
        ", or leave their rows out with --where"
    };
    anyhow!(
        "`{name}` has problems, so nothing was started{which}:{}\nhint: mend these lines{hint}",
        listed.collect::<String>()
    )
}
