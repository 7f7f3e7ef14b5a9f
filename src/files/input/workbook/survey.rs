//! What a person sees of a sheet that its cells do not say: hidden rows and columns, merged cells, and formulas with no value.
//!
//! The library that reads the cells gives none of the hidden parts, so this looks at the workbook's XML.

use std::collections::{HashMap, HashSet};
use std::io::{BufReader, Read};
use std::ops::RangeInclusive;

use anyhow::Result;
use quick_xml::events::{BytesStart, Event};
use quick_xml::{Reader, XmlVersion};

/// A row and a column, from 0.
pub type Place = (u32, u32);

#[derive(Default)]
pub struct Survey {
    /// In order.
    hidden_rows: Vec<RangeInclusive<u32>>,
    pub hidden_columns: Vec<RangeInclusive<usize>>,
    /// The first cell of each merged block, and its last row.
    pub merged: HashMap<Place, u32>,
    /// Libraries write formulas with no value, or with a 0, and leave the sums to a spreadsheet.
    pub empty_formulas: HashSet<Place>,
    pub zero_formulas: HashSet<Place>,
}

impl Survey {
    pub fn hides(&self, row: u32) -> bool {
        let next = self.hidden_rows.partition_point(|rows| *rows.end() < row);
        self.hidden_rows
            .get(next)
            .is_some_and(|rows| rows.contains(&row))
    }
}

/// Gathers a survey of each sheet from a workbook's parts, in any order.
#[derive(Default)]
pub struct Surveys {
    /// By a part's file name, or in `.ods` by the sheet's name.
    surveys: HashMap<String, Survey>,
    /// A sheet's name leads to an id, and that to its part.
    ids: HashMap<String, String>,
    parts: HashMap<String, String>,
    /// The workbook asks to be calculated when it is opened.
    is_uncalculated: bool,
}

impl Surveys {
    pub fn read(&mut self, path: &str, part: impl Read) -> Result<()> {
        let name = file_name(path).to_lowercase();
        match &*name {
            "workbook.xml" | "workbook.xml.rels" => {
                walk(part, |event| self.look_at_workbook(event))
            }
            "content.xml" if path == name => self.read_ods(part),
            _ if path.to_lowercase().contains("worksheets/") && name.ends_with(".xml") => {
                self.surveys.insert(name, of_xlsx_sheet(part)?);
                Ok(())
            }
            _ => Ok(()),
        }
    }

    pub fn take(&mut self, sheet: &str) -> Survey {
        let part = self.ids.get(sheet).and_then(|id| self.parts.get(id));
        let mut survey = self
            .surveys
            .remove(part.map_or(sheet, String::as_str))
            .unwrap_or_default();
        if !self.is_uncalculated {
            survey.zero_formulas.clear();
        }
        survey
    }

    fn look_at_workbook(&mut self, event: &Event) {
        let Event::Start(tag) = event else { return };
        let pair = |one: &str, other: &str| attribute(tag, one).zip(attribute(tag, other));
        match tag.local_name().as_ref() {
            "sheet" => self.ids.extend(pair("name", "id")),
            "Relationship" => self.parts.extend(
                pair("Id", "Target").map(|(id, path)| (id, file_name(&path).to_lowercase())),
            ),
            "calcPr" => self.is_uncalculated = is_set(tag, "fullCalcOnLoad"),
            _ => {}
        }
    }

    fn read_ods(&mut self, part: impl Read) -> Result<()> {
        let mut sheet = String::new();
        // Where the next row, cell and column definition are.
        let (mut row, mut cell, mut column) = (0..0, 0_u32, 0_usize);
        walk(part, |event| {
            let Event::Start(tag) = event else { return };
            let count = |name: &str| number(tag, name).unwrap_or(1).max(1);
            let is_hidden = || attribute(tag, "visibility").is_some_and(|it| it != "visible");
            let survey = self.surveys.entry(sheet.clone()).or_default();
            match tag.local_name().as_ref() {
                "table" => {
                    sheet = attribute(tag, "name").unwrap_or_default();
                    (row, column) = (0..0, 0);
                }
                "table-column" => {
                    let next = column.saturating_add(count("number-columns-repeated") as usize);
                    survey
                        .hidden_columns
                        .extend(is_hidden().then(|| column..=next - 1));
                    column = next;
                }
                "table-row" => {
                    (row, cell) = (
                        row.end..count("number-rows-repeated").saturating_add(row.end),
                        0,
                    );
                    survey
                        .hidden_rows
                        .extend(is_hidden().then(|| row.start..=row.end - 1));
                }
                "table-cell" | "covered-table-cell" => {
                    let below = count("number-rows-spanned") - 1;
                    survey.merged.extend(
                        (below > 0).then(|| ((row.start, cell), row.start.saturating_add(below))),
                    );
                    cell = cell.saturating_add(count("number-columns-repeated"));
                }
                _ => {}
            }
        })
    }
}

fn of_xlsx_sheet(part: impl Read) -> Result<Survey> {
    let mut survey = Survey::default();
    // From 1. A row or a cell with no `r` follows the last.
    let (mut row, mut column) = (0_u32, 0_u32);
    let (mut has_formula, mut is_text, mut is_in_value, mut value) =
        (false, false, false, String::new());
    walk(part, |event| match event {
        Event::Start(tag) => match tag.local_name().as_ref() {
            "col" if is_set(tag, "hidden") => {
                let place = |name: &str| Some(number(tag, name)?.checked_sub(1)? as usize);
                survey
                    .hidden_columns
                    .extend(place("min").zip(place("max")).map(|(min, max)| min..=max));
            }
            "row" => {
                (row, column) = (number(tag, "r").unwrap_or(row.saturating_add(1)).max(1), 0);
                survey
                    .hidden_rows
                    .extend(is_set(tag, "hidden").then(|| row - 1..=row - 1));
            }
            "c" => {
                column = attribute(tag, "r")
                    .and_then(|name| place(&name))
                    .map_or(column, |place| place.1)
                    .saturating_add(1);
                is_text =
                    attribute(tag, "t").is_some_and(|kind| kind == "str" || kind == "inlineStr");
                has_formula = false;
                value.clear();
            }
            "f" => has_formula = true,
            "v" => is_in_value = true,
            "mergeCell" => {
                let corners = |block: String| {
                    let (first, last) = block.split_once(':')?;
                    Some((place(first)?, place(last)?.0))
                };
                survey
                    .merged
                    .extend(attribute(tag, "ref").and_then(corners));
            }
            _ => {}
        },
        Event::Text(text) if has_formula && is_in_value => value += &text.xml10_content(),
        Event::End(tag) => match (tag.local_name().as_ref(), value.trim()) {
            ("v", _) => is_in_value = false,
            ("c", "") if has_formula && !is_text => {
                _ = survey
                    .empty_formulas
                    .insert((row.saturating_sub(1), column - 1))
            }
            ("c", "0") => {
                _ = survey
                    .zero_formulas
                    .insert((row.saturating_sub(1), column - 1))
            }
            _ => {}
        },
        _ => {}
    })?;
    Ok(survey)
}

fn walk(part: impl Read, mut each: impl FnMut(&Event)) -> Result<()> {
    let mut reader = Reader::from_reader(BufReader::new(part));
    reader.config_mut().expand_empty_elements = true;
    let mut buffer = Vec::new();
    loop {
        match reader.read_event_into(&mut buffer)? {
            Event::Eof => return Ok(()),
            event => each(&event),
        }
        buffer.clear();
    }
}

fn attribute(tag: &BytesStart, name: &str) -> Option<String> {
    let found = tag
        .attributes()
        .with_checks(false)
        .flatten()
        .find(|it| it.key.local_name().as_ref() == name)?;
    Some(found.normalized_value(XmlVersion::default()).ok()?.into())
}

fn number(tag: &BytesStart, name: &str) -> Option<u32> {
    attribute(tag, name)?.parse().ok()
}

fn is_set(tag: &BytesStart, name: &str) -> bool {
    matches!(attribute(tag, name).as_deref(), Some("1" | "true"))
}

fn file_name(path: &str) -> &str {
    path.rsplit(['/', '\\']).next().unwrap_or(path)
}

/// Of a cell's name, such as `B12`.
fn place(name: &str) -> Option<Place> {
    let (letters, row) = name.split_at(name.find(|c: char| c.is_ascii_digit())?);
    let column = letters.chars().try_fold(0_u32, |column, letter| {
        column
            .checked_mul(26)?
            .checked_add(letter.to_digit(36)?.checked_sub(9)?)
    })?;
    Some((
        row.parse::<u32>().ok()?.checked_sub(1)?,
        column.checked_sub(1)?,
    ))
}
