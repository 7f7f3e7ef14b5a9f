//! `--where`: the rows that a run is about.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::str::FromStr;

use super::columns::{Cells, folded};
use crate::model::text::excerpt;

const MOST_SPELLINGS: usize = 1000;

#[derive(Clone, Debug)]
pub struct Condition {
    pub column: String,
    value: String,
    is_negated: bool,
}

impl FromStr for Condition {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Condition, &'static str> {
        let parts = text
            .split_once('=')
            .filter(|(column, _)| !matches!(column.trim(), "" | "!"));
        let (column, value) =
            parts.ok_or("write a column and a value, as in outcome=done or 'email!='")?;
        Ok(Condition {
            column: column.strip_suffix('!').unwrap_or(column).trim().into(),
            value: value.trim().into(),
            is_negated: column.ends_with('!'),
        })
    }
}

/// The conditions on one column, and what the rows have had in it.
#[derive(Default)]
struct Column {
    name: String,
    wanted: HashSet<String>,
    unwanted: HashSet<String>,
    is_seen: bool,
    /// For each value of a condition, in small letters: how the rows have written it.
    spellings: HashMap<String, HashSet<String>>,
}

/// Chooses rows, and notices a condition that was mistyped.
pub struct Choice {
    columns: BTreeMap<String, Column>,
    has_rows: bool,
}

impl Choice {
    pub fn of(conditions: &[Condition]) -> Choice {
        let mut columns = BTreeMap::<_, Column>::new();
        for Condition {
            column: name,
            value,
            is_negated,
        } in conditions
        {
            let column = columns.entry(folded(name)).or_default();
            column.name.clone_from(name);
            column.spellings.entry(folded(value)).or_default();
            let values = if *is_negated {
                &mut column.unwanted
            } else {
                &mut column.wanted
            };
            values.insert(value.clone());
        }
        Choice {
            columns,
            has_rows: false,
        }
    }

    /// Whether `row` has one of the wanted values in each column, and none of the unwanted ones.
    pub fn admits(&mut self, row: &str) -> Result<bool, String> {
        if self.columns.is_empty() {
            return Ok(true);
        }
        let cells =
            Cells::of(row).map_err(|_| "--where needs columns, and this is not a JSON object")?;
        self.has_rows = true;
        let mut holds = true;
        for column in self.columns.values_mut() {
            let has_column = cells.has(&column.name);
            column.is_seen |= has_column;
            let cell = if has_column {
                cells.text(&column.name)?
            } else {
                String::new()
            };
            let cell = cell.trim();
            if let Some(spellings) = column.spellings.get_mut(&folded(cell))
                && spellings.len() < MOST_SPELLINGS
            {
                spellings.insert(cell.into());
            }
            holds &= !column.unwanted.contains(cell)
                && (column.wanted.is_empty() || column.wanted.contains(cell));
        }
        Ok(holds)
    }

    /// For when every row has been read.
    pub fn check(&self) -> Result<(), String> {
        for column in self.columns.values().filter(|_| self.has_rows) {
            let name = excerpt(&column.name, 80);
            if !column.is_seen {
                return Err(format!(
                    "--where names the column `{name}`, and no row has it\nhint: check its spelling"
                ));
            }
            for value in column.wanted.iter().chain(&column.unwanted) {
                let spellings = &column.spellings[&folded(value)];
                if let Some(other) = spellings
                    .iter()
                    .min()
                    .filter(|_| !spellings.contains(value))
                {
                    let (value, other) = (excerpt(value, 80), excerpt(other, 80));
                    return Err(format!(
                        "--where has `{value}`, and the column `{name}` has only `{other}`\n\
                         hint: write it in the same letter case"
                    ));
                }
            }
        }
        Ok(())
    }
}
