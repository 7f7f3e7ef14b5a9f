//! Text that a spreadsheet has left in place of a value, and values in place of a header.

use super::records::Record;
use crate::model::text::excerpt;

const ERRORS: [&str; 9] = [
    "#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!",
];
/// A spreadsheet shows a number with this many digits after its first as `4.00638E+12`.
const SHORTENED_FROM: u32 = 11;

/// Why `cell` must not be sent.
pub fn flaw(cell: &str) -> Option<String> {
    let cell = cell.trim();
    if ERRORS.contains(&cell) {
        return Some(format!("has the error {cell}; mend its formula"));
    }
    let (digits, power) = cell.split_once("E+")?;
    let is_short =
        digits.len() < power.parse().ok()? && digits.replace(',', ".").parse::<f64>().is_ok();
    (is_short && power.parse::<u32>().ok()? >= SHORTENED_FROM).then(|| {
        format!(
            "has `{}`, a long number that a spreadsheet has shortened; export that \
            column again as text",
            excerpt(cell, 40)
        )
    })
}

#[derive(PartialEq)]
enum Look {
    Number,
    Address,
    Url,
}

fn look(cell: &str) -> Option<Look> {
    let cell = cell.trim();
    let is_year = cell
        .parse()
        .is_ok_and(|year: u16| (1900..=2100).contains(&year));
    match cell.split_once('@') {
        _ if cell.starts_with("http://") || cell.starts_with("https://") => Some(Look::Url),
        Some((name, host)) => (!name.is_empty() && host.contains('.')).then_some(Look::Address),
        None => (!is_year
            && cell.starts_with(|c: char| c.is_ascii_digit())
            && cell.parse::<f64>().is_ok())
        .then_some(Look::Number),
    }
}

/// A name in `header` that is plainly a value, if the header has the look of the row below it in every column.
pub fn value_in<'a>(header: &'a [String], below: &Record) -> Option<&'a str> {
    let is_alike =
        |(name, cell): (&String, &String)| cell.trim().is_empty() || look(name) == look(cell);
    let value = header.iter().find(|name| look(name).is_some())?;
    header
        .iter()
        .zip(&below.cells)
        .all(is_alike)
        .then_some(value)
}
