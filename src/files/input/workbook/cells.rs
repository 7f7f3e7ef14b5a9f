//! A sheet's cells as text, a row at a time.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;

use calamine::{Data, DataRef, ExcelDateTime, Reader, Sheets, Style};

use super::survey::{Place, Survey};
use crate::files::input::lines::{LONGEST, TOO_LONG};
use crate::files::input::problem::Problem;
use crate::files::input::table::{MOST_COLUMNS, Record, Stream};
use crate::model::cell::{self, DIGITS, Kind};
use crate::model::text::excerpt;

const UNCALCULATED: &str =
    "is a formula with no stored value; open the workbook in a spreadsheet, and save it";

const DIGIT: char = '\0';
/// The day after 31 December 9999.
const END_OF_DATES: f64 = 2_958_466.0;

#[derive(Clone)]
struct Cell {
    place: Place,
    text: String,
    kind: Result<Kind, String>,
}

type Cells<'a> = Box<dyn Iterator<Item = Result<Cell, Problem>> + 'a>;

fn damaged(error: impl Display) -> Problem {
    let cause = format!(
        "the sheet is damaged ({}); open it in a spreadsheet, and save it again",
        excerpt(&error.to_string(), 100)
    );
    Problem { line: 1, cause }
}

/// The rows that have content.
pub fn records<'a>(
    book: &'a mut Sheets<&File>,
    sheet: &str,
    survey: Survey,
) -> Result<Stream<'a>, Problem> {
    let is_blank = |cell: &Cell| cell.text.is_empty() && cell.kind.is_ok();
    let Survey {
        empty_formulas,
        zero_formulas,
        ..
    } = &survey;
    let uncalculated = empty_formulas | zero_formulas;
    let marked = move |mut cell: Cell| {
        if uncalculated.contains(&cell.place) {
            cell.kind = Err(UNCALCULATED.into());
        }
        cell
    };
    let cells = cells(book, sheet)?.map(move |cell| cell.map(&marked));
    let mut cells = cells
        .filter(move |cell| !cell.as_ref().is_ok_and(is_blank))
        .peekable();
    // By column, the merged cell that reaches down from above, and its last row.
    let mut spanning: BTreeMap<u32, (Cell, u32)> = BTreeMap::new();
    let rows = std::iter::from_fn(move || {
        let row = cells.peek()?.as_ref().map_or(0, |cell| cell.place.0);
        let is_in_row =
            |cell: &Result<Cell, Problem>| cell.as_ref().map_or(true, |cell| cell.place.0 == row);
        let own: Result<Vec<_>, _> = std::iter::from_fn(|| cells.next_if(is_in_row))
            .take(MOST_COLUMNS + 1)
            .collect();
        Some(own.and_then(|mut cells| {
            spanning.retain(|_, (_, last)| *last >= row);
            let merged = cells.iter().filter_map(|cell| {
                survey
                    .merged
                    .get(&cell.place)
                    .map(|last| (cell.place.1, (cell.clone(), *last)))
            });
            let merged: Vec<_> = merged.collect();
            if !spanning.is_empty() {
                cells.retain(|cell| !spanning.contains_key(&cell.place.1));
                cells.extend(spanning.values().map(|(cell, _)| cell.clone()));
                cells.sort_by_key(|cell| cell.place.1);
            }
            spanning.extend(merged);
            record(u64::from(row) + 1, cells, survey.hides(row))
        }))
    });
    Ok(Box::new(rows.filter(|record| {
        !record.as_ref().is_ok_and(|record| record.filled() == 0)
    })))
}

fn record(line: u64, cells: Vec<Cell>, is_hidden: bool) -> Result<Record, Problem> {
    let mut record = Record {
        line,
        last_line: line,
        is_hidden,
        cells: Vec::new(),
        kinds: Vec::new(),
    };
    let mut bytes = 0;
    for Cell { place, text, kind } in cells {
        let column = place.1 as usize;
        if !(record.cells.len()..MOST_COLUMNS).contains(&column) {
            return Err(Problem {
                line,
                ..damaged("a cell is out of place")
            });
        }
        bytes += text.len();
        if bytes > LONGEST {
            return Err(Problem {
                line,
                cause: TOO_LONG.into(),
            });
        }
        record.cells.resize(column, String::new());
        record.cells.push(text);
        record.kinds.resize(column, Ok(Kind::Text));
        record.kinds.push(kind);
    }
    Ok(record)
}

/// Only `.xlsx` is read as a stream. The library holds a sheet of any other kind in memory.
fn cells<'a>(book: &'a mut Sheets<&File>, sheet: &str) -> Result<Cells<'a>, Problem> {
    let Sheets::Xlsx(book) = book else {
        let range = book.worksheet_range(sheet).map_err(damaged)?;
        let (top, left) = range.start().unwrap_or_default();
        let row = move |(values, row): (Vec<Data>, u32)| {
            values
                .into_iter()
                .zip(left..)
                .map(move |(value, column)| Ok(Cell::new((row, column), value, "")))
        };
        return Ok(Box::new(range.into_rows().zip(top..).flat_map(row)));
    };
    let mut reader = book.worksheet_cells_reader(sheet).map_err(damaged)?;
    let masks: Vec<_> = reader
        .styles()
        .iter()
        .map(|style| mask(style).unwrap_or_default())
        .collect();
    let next = move || {
        reader
            .next_cell_with_style_id()
            .map_err(damaged)
            .transpose()
    };
    let cell = move |(cell, style): (calamine::Cell<DataRef>, usize)| {
        Cell::new(
            cell.get_position(),
            cell.get_value().clone().into(),
            masks.get(style).map_or("", String::as_str),
        )
    };
    Ok(Box::new(
        std::iter::from_fn(next).map(move |found| found.map(&cell)),
    ))
}

/// A format such as `00000\-0000` is how a postcode that was typed as a number keeps its zeros.
/// In its mask a NUL stands for each digit.
fn mask(style: &Style) -> Option<String> {
    let mut code = style.number_format.as_ref()?.format_code.chars();
    let mut mask = String::new();
    while let Some(next) = code.next() {
        match next {
            '0' => mask.push(DIGIT),
            '\\' => mask.push(code.next()?),
            '"' => mask.extend(code.by_ref().take_while(|c| *c != '"')),
            '-' | ' ' | '(' | ')' | '+' | '/' => mask.push(next),
            _ => return None,
        }
    }
    (2..=DIGITS)
        .contains(&mask.matches(DIGIT).count())
        .then_some(mask)
}

/// Digits that are too many for the mask go in its first place, as in a spreadsheet.
fn masked(digits: &str, mask: &str) -> String {
    let width = mask.matches(DIGIT).count();
    let digits = format!("{digits:0>width$}");
    let (first, rest) = digits.split_at(digits.len() + 1 - width);
    let places = [first].into_iter().chain(rest.split_inclusive(|_| true));
    mask.split(DIGIT)
        .zip(places.chain([""]))
        .flat_map(|(text, digit)| [text, digit])
        .collect()
}

impl Cell {
    fn new(place: Place, value: Data, mask: &str) -> Cell {
        let (text, kind) = match value {
            Data::Empty => (String::new(), Ok(Kind::Text)),
            Data::String(text) => (text, Ok(Kind::Text)),
            Data::DurationIso(text) => {
                time_of_day(&text).map_or((text, Ok(Kind::Text)), |time| (time, Ok(Kind::Date)))
            }
            Data::Int(number) => number_cell(number as f64, mask),
            Data::Float(number) => number_cell(number, mask),
            Data::Bool(truth) => (truth.to_string().to_uppercase(), Ok(Kind::Bool)),
            Data::DateTime(time) if time.is_duration() => {
                (duration_text(time.as_f64()), Ok(Kind::Text))
            }
            Data::DateTime(time) if time.as_f64() < 0.0 => (
                cell::number_text(time.as_f64()),
                Err("is a date before the workbook's first; write it as text".into()),
            ),
            Data::DateTime(time) if time.as_f64() >= END_OF_DATES => (
                cell::number_text(time.as_f64()),
                Err("is a number in a date's format, and no date; give it another format".into()),
            ),
            Data::DateTime(time) => (date_text(time), Ok(Kind::Date)),
            Data::DateTimeIso(text) => (text.trim_end_matches("T00:00:00").into(), Ok(Kind::Date)),
            Data::Error(error) => (
                error.to_string(),
                Err(format!(
                    "has the error {}; mend its formula",
                    excerpt(&error.to_string(), 20)
                )),
            ),
        };
        Cell { place, text, kind }
    }
}

fn number_cell(number: f64, mask: &str) -> (String, Result<Kind, String>) {
    let text = cell::number_text(number);
    if cell::is_too_long(number) {
        return (
            text,
            Err(format!(
                "is a number of over {DIGITS} digits, whose last ones a workbook loses; enter it again as text"
            )),
        );
    }
    if !mask.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit()) {
        let shown = masked(&text, mask);
        if shown != text {
            return (shown, Ok(Kind::Text));
        }
    }
    (text, Ok(Kind::Number))
}

fn date_text(time: ExcelDateTime) -> String {
    let (year, month, day, hour, minute, second, milli) = time.to_ymd_hms_milli();
    let date = format!("{year:04}-{month:02}-{day:02}");
    let fraction = if milli == 0 {
        String::new()
    } else {
        format!(".{milli:03}")
    };
    let clock = format!("{hour:02}:{minute:02}:{second:02}{fraction}");
    match clock.as_str() {
        _ if time.as_f64() < 1.0 => clock,
        "00:00:00" => date,
        _ => format!("{date}T{clock}"),
    }
}

/// `.ods` keeps 15:30 as `PT15H30M00S`.
fn time_of_day(duration: &str) -> Option<String> {
    let parts: Vec<_> = duration
        .strip_prefix("PT")?
        .split_terminator(['H', 'M', 'S'])
        .collect();
    let [hours, minutes, seconds] = parts[..] else {
        return None;
    };
    (hours.parse::<u8>().ok()? < 24).then(|| format!("{hours:0>2}:{minutes:0>2}:{seconds:0>2}"))
}

fn duration_text(days: f64) -> String {
    let seconds = (days.abs() * 86_400.0).round() as u64;
    let sign = if days < 0.0 { "-" } else { "" };
    format!(
        "{sign}PT{}H{}M{}S",
        seconds / 3600,
        seconds / 60 % 60,
        seconds % 60
    )
}
