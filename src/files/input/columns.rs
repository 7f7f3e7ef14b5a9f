//! A row's cells, and finding one by its column's name.

use std::collections::HashMap;

use crate::model::job::describe;
use crate::model::json::{self, Members};
use crate::model::pointer::{Found, Pointer};
use crate::model::text::excerpt;

/// A row with more cells than this gets an index.
const FEW: usize = 16;

/// A row, which is a JSON object whatever file it came from.
pub struct Cells<'a> {
    row: &'a str,
    members: Members<'a>,
    /// Where the columns of each name are, whatever their letter case.
    index: HashMap<String, Vec<usize>>,
    pub has_decimal_commas: bool,
}

impl<'a> Cells<'a> {
    pub fn of(row: &'a str) -> Result<Cells<'a>, String> {
        let members = json::members(row).map_err(|error| describe(&error))?;
        let mut index: HashMap<_, Vec<_>> = HashMap::new();
        for (place, (name, _)) in members.iter().enumerate().filter(|_| members.len() > FEW) {
            index.entry(folded(name)).or_default().push(place);
        }
        Ok(Cells {
            row,
            members,
            index,
            has_decimal_commas: false,
        })
    }

    pub fn has(&self, column: &str) -> bool {
        self.names(column) || self.pointed_at(column).is_some()
    }

    fn names(&self, column: &str) -> bool {
        !self.places(column).is_empty()
    }

    fn places(&self, column: &str) -> Vec<usize> {
        if self.members.len() > FEW {
            return self.index.get(&folded(column)).cloned().unwrap_or_default();
        }
        (0..self.members.len())
            .filter(|place| same_name(&self.members[*place].0, column))
            .collect()
    }

    /// A name that starts with a slash is a pointer into the row.
    fn pointed_at(&self, column: &str) -> Option<Found<'a>> {
        column
            .starts_with('/')
            .then(|| column.parse::<Pointer>().ok()?.first(self.row))?
    }

    pub fn get(&self, column: &str) -> Result<Found<'a>, String> {
        if column.starts_with('/') && !self.names(column) {
            return self
                .pointed_at(column)
                .ok_or_else(|| format!("there is no field `{}`", excerpt(column, 80)));
        }
        let places = self.places(column);
        let index = find_column(
            places.iter().map(|place| self.members[*place].0.as_str()),
            column,
        )?;
        Ok(Found::Borrowed(self.members[places[index]].1))
    }

    /// A null is empty.
    pub fn text(&self, column: &str) -> Result<String, String> {
        let value = self.get(column)?;
        let text = json::scalar(&value).or_else(|| (value.get() == "null").then(String::new));
        text.ok_or_else(|| format!("`{}` must be text or a number", excerpt(column, 80)))
    }
}

/// The same for names that differ only in letter case.
pub fn folded(name: &str) -> String {
    name.chars().flat_map(char::to_lowercase).collect()
}

pub fn same_name(one: &str, other: &str) -> bool {
    one.chars()
        .flat_map(char::to_lowercase)
        .eq(other.chars().flat_map(char::to_lowercase))
}

/// The index of `wanted` among `names`, in any letter case if none is in the same.
pub fn find_column<'a>(
    names: impl Iterator<Item = &'a str>,
    wanted: &str,
) -> Result<usize, String> {
    let mut found: Vec<_> = names
        .enumerate()
        .filter(|(_, name)| same_name(name, wanted))
        .collect();
    if found.iter().any(|(_, name)| *name == wanted) {
        found.retain(|(_, name)| *name == wanted);
    }
    match found[..] {
        [(index, _)] => Ok(index),
        [] => Err(format!("there is no column `{}`", excerpt(wanted, 80))),
        _ => Err(named_twice(wanted)),
    }
}

pub fn named_twice(name: &str) -> String {
    format!(
        "more than one column is named `{}`; rename one",
        excerpt(name, 80)
    )
}
