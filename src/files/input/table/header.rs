//! Finds a table's header. It is the first row with content, unless that is plainly a title.

use std::collections::HashSet;

use super::records::{MOST_COLUMNS, NO_SEPARATOR, Record, Records};
use crate::files::input::columns::folded;
use crate::files::input::lines::after_lines;
use crate::files::input::problem::Problem;

const SEPARATORS: [u8; 4] = *b",\t;|";
/// The header may follow a title and notes, within this many rows.
pub const ROWS: usize = 20;

/// What the user has said of a table.
#[derive(Clone, Copy, Debug, Default)]
pub struct Layout {
    pub header_line: Option<u64>,
    pub separator: Option<u8>,
}

/// The start of the file as one separator splits it, from a row that may be the header.
#[derive(Clone)]
pub struct Reading {
    pub separator: u8,
    pub header: Record,
    below: Vec<Record>,
}

impl Reading {
    fn at(head: &[u8], line: u64, separator: u8) -> Option<Reading> {
        let records = Records::new(after_lines(head, line - 1), separator, line);
        let mut records = records
            .map_while(Result::ok)
            .filter(|record| record.filled() > 0);
        let header = records.next().filter(|header| header.line == line)?;
        Some(Reading {
            separator,
            header,
            below: records.take(ROWS).collect(),
        })
    }

    fn width(&self) -> usize {
        self.header.cells.len()
    }

    fn names(&self, wanted: &[&str]) -> usize {
        let names: HashSet<_> = self
            .header
            .cells
            .iter()
            .map(|cell| folded(cell.trim()))
            .collect();
        wanted
            .iter()
            .filter(|name| names.contains(&folded(name)))
            .count()
    }

    /// Whether most rows below are as wide as it is.
    fn heads_a_table(&self) -> bool {
        let alike = self
            .below
            .iter()
            .filter(|row| row.cells.len() == self.width())
            .count();
        2 * alike > self.below.len()
    }

    fn is_set_apart(&self) -> bool {
        self.below
            .first()
            .is_some_and(|next| next.line > self.header.last_line + 1)
    }
}

/// One row, under each separator that splits it. If none does, it is one cell.
struct Row(Vec<Reading>);

impl Row {
    fn at(head: &[u8], line: u64, separator: Option<u8>, wanted: &[&str]) -> Option<Row> {
        if let Some(separator) = separator {
            return Reading::at(head, line, separator).map(|reading| Row(vec![reading]));
        }
        let mut readings: Vec<_> = SEPARATORS
            .into_iter()
            .filter_map(|it| Reading::at(head, line, it))
            .collect();
        let is_blank = readings.len() < SEPARATORS.len()
            && readings
                .iter()
                .all(|it| it.width() == 1 && is_only_separators(&it.header.cells[0]));
        readings.retain(|reading| reading.width() > 1);
        let whole = Reading::at(head, line, NO_SEPARATOR).filter(|_| !is_blank);
        readings.extend(whole.filter(|whole| readings.is_empty() || whole.names(wanted) > 0));
        let most = readings.iter().map(|reading| reading.names(wanted)).max()?;
        readings.retain(|reading| reading.names(wanted) == most);
        if readings.iter().any(Reading::heads_a_table) {
            readings.retain(Reading::heads_a_table);
        }
        readings.sort_by_key(|reading| std::cmp::Reverse(reading.width()));
        Some(Row(readings))
    }

    fn widest(&self) -> &Reading {
        &self.0[0]
    }

    fn line(&self) -> u64 {
        self.widest().header.line
    }

    /// Whether only its first cell is filled, as a title's is.
    fn is_lone(&self) -> bool {
        let header = &self.widest().header;
        header.filled() == 1 && !header.cells[0].trim().is_empty()
    }

    fn into_header(mut self) -> Result<Reading, Problem> {
        let [one, other, ..] = &self.0[..] else {
            return Ok(self.0.remove(0));
        };
        let [one, other] = [one, other].map(|reading| separator_name(reading.separator));
        Err(Problem {
            line: self.line(),
            cause: format!(
                "the header can be split at {one} or at {other}; say which with --separator"
            ),
        })
    }
}

fn is_only_separators(text: &str) -> bool {
    text.bytes()
        .all(|byte| SEPARATORS.contains(&byte) || matches!(byte, b' ' | b'"'))
}

pub fn separator_name(separator: u8) -> String {
    match separator {
        b'\t' => "tabs".into(),
        other => format!("`{}`", char::from(other)),
    }
}

/// `head` is the start of the file, and `wanted` the columns that the flags name. `None` if it is blank.
pub fn find(head: &[u8], layout: Layout, wanted: &[&str]) -> Result<Option<Reading>, Problem> {
    // Excel's own way to name the separator.
    let (declared, start) = match head {
        [
            b's' | b'S',
            b'e' | b'E',
            b'p' | b'P',
            b'=',
            separator,
            b'\r' | b'\n',
            ..,
        ] => (Some(*separator), 2),
        _ => (None, 1),
    };
    let first = after_lines(head, layout.header_line.unwrap_or(start) - 1)
        .split(|byte| matches!(byte, b'\r' | b'\n'))
        .next()
        .unwrap_or_default();
    if SEPARATORS
        .iter()
        .any(|separator| first.split(|byte| byte == separator).count() > MOST_COLUMNS)
        && layout.separator != Some(NO_SEPARATOR)
    {
        return Err(Problem {
            line: layout.header_line.unwrap_or(start),
            cause: format!(
                "it has more than {MOST_COLUMNS} cells; leave out the columns that are not sent"
            ),
        });
    }
    let row_at = |line: u64| Row::at(head, line, layout.separator.or(declared), wanted);
    if let Some(line) = layout.header_line {
        return row_at(line).ok_or(no_row(line))?.into_header().map(Some);
    }
    let mut rows = Vec::new();
    let mut line = start;
    while rows.len() < ROWS && !after_lines(head, line - 1).is_empty() && line < 1000 {
        let row = row_at(line);
        let text = after_lines(head, line - 1)
            .split(|byte| matches!(byte, b'\r' | b'\n'))
            .next()
            .unwrap_or_default();
        if row.is_none()
            && rows.is_empty()
            && wanted.is_empty()
            && !is_only_separators(&String::from_utf8_lossy(text))
        {
            return Err(unreadable(head, line));
        }
        line = row
            .as_ref()
            .map_or(line, |row| row.widest().header.last_line)
            + 1;
        rows.extend(row);
    }
    if rows.is_empty() {
        return if is_only_separators(&String::from_utf8_lossy(head).replace(['\r', '\n'], "")) {
            Ok(None)
        } else {
            Err(unreadable(head, start))
        };
    }
    choose(rows, wanted).map(Some)
}

/// The same, among the first rows of a workbook's sheet that have content.
pub fn among(
    mut records: Vec<Record>,
    layout: Layout,
    wanted: &[&str],
) -> Result<Option<Record>, Problem> {
    if let Some(line) = layout.header_line {
        return records
            .into_iter()
            .find(|record| record.line == line)
            .ok_or(no_row(line))
            .map(Some);
    }
    // As they would be if they were saved as CSV.
    let width = records.iter().map(|record| record.cells.len()).max();
    let Some(width) = width else { return Ok(None) };
    for record in &mut records {
        record.cells.resize(width, String::new());
    }
    let row = |index: usize| {
        Row(vec![Reading {
            separator: NO_SEPARATOR,
            header: records[index].clone(),
            below: records[index + 1..].iter().take(ROWS).cloned().collect(),
        }])
    };
    let rows = (0..records.len().min(ROWS)).map(row).collect();
    choose(rows, wanted).map(|reading| Some(reading.header))
}

fn no_row(line: u64) -> Problem {
    Problem {
        line,
        cause: "--header-line names a line that has no row".into(),
    }
}

fn choose(mut rows: Vec<Row>, wanted: &[&str]) -> Result<Reading, Problem> {
    let index = if wanted.is_empty() {
        by_shape(&rows)?
    } else {
        by_names(&rows, wanted)
    };
    rows.swap_remove(index).into_header()
}

/// Why no separator makes a row of this line.
fn unreadable(head: &[u8], line: u64) -> Problem {
    let problem = Records::new(after_lines(head, line - 1), b',', line).find_map(Result::err);
    problem.unwrap_or(Problem {
        line,
        cause: "no header follows; name its line with --header-line".into(),
    })
}

/// A row that lacks the columns which the flags name is plainly not the header. Nor is a lone cell,
/// above a row that has them too.
fn by_names(rows: &[Row], wanted: &[&str]) -> usize {
    let rank = |index: &usize| {
        (
            wanted.len() - rows[*index].widest().names(wanted),
            rows[*index].is_lone(),
        )
    };
    (0..rows.len()).min_by_key(rank).unwrap_or(0)
}

/// With no names to go by, a title is a lone cell above a wider table, either set apart from it by an
/// empty row or padded to its width.
fn by_shape(rows: &[Row]) -> Result<usize, Problem> {
    let first = &rows[0];
    if !first.is_lone() {
        // As a header, it would be too narrow for the rows below.
        let outgrows = |next: &Row| {
            next.widest().heads_a_table() && next.widest().header.filled() > first.widest().width()
        };
        return Ok(usize::from(
            first.widest().is_set_apart() && rows.get(1).is_some_and(outgrows),
        ));
    }
    let is_table = |row: &Row| !row.is_lone() && row.widest().heads_a_table();
    // Lone cells that outnumber the table's rows are a list, in which a few happen to hold a separator.
    let table = rows
        .iter()
        .position(is_table)
        .filter(|index| *index <= rows[*index].widest().below.len() + 2);
    let other = match table {
        Some(index) => {
            let table = rows[index].widest();
            let is_titled = rows[..index].iter().any(|row| row.widest().is_set_apart())
                || first.widest().width() > 2;
            let is_full = table.header.filled() + 1 >= table.width() && table.header.filled() > 1;
            let is_brief =
                index <= (table.below.len() + 1).min(3) && rows[..index].iter().all(Row::is_lone);
            if is_titled && is_full && is_brief {
                return Ok(index);
            }
            table.header.line
        }
        None if first.widest().is_set_apart() && rows.len() > 2 => rows[1].line(),
        None => return Ok(0),
    };
    let line = first.line();
    Err(Problem {
        line,
        cause: format!(
            "this may be a title or the header; give --header-line {line} or --header-line {other}"
        ),
    })
}
