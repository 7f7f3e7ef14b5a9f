//! The csv crate's records, each with its line, of a bounded size, and with its quotes checked.

use std::io::{self, Read};

use csv::{ByteRecord, ReaderBuilder};

use crate::files::input::lines::{LONGEST, TOO_LONG, line_ends, text_of};
use crate::files::input::problem::Problem;
use crate::model::cell::Kind;

/// No text holds it, so each line is one cell.
pub const NO_SEPARATOR: u8 = 0;
const BUFFER: usize = 8 << 10;
pub const MOST_COLUMNS: usize = 16_384;
const OPEN_QUOTE: &str =
    "a quote opens here and does not close where its cell ends; write a quote inside a cell as two";

#[derive(Clone, Debug)]
pub struct Record {
    pub line: u64,
    pub last_line: u64,
    pub cells: Vec<String>,
    pub is_hidden: bool,
    /// For a workbook, one for each cell: what it held, or why it must not be sent.
    pub kinds: Vec<Result<Kind, String>>,
}

impl Record {
    pub fn filled(&self) -> usize {
        self.cells
            .iter()
            .filter(|cell| !cell.trim().is_empty())
            .count()
    }
}

/// Keeps what has been read and is not yet part of a record.
struct Tape<R> {
    reader: R,
    unparsed: Vec<u8>,
}

impl<R: Read> Read for Tape<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unparsed.len() > LONGEST {
            return Err(io::Error::other(format!(
                "a quote is left open, or {TOO_LONG}"
            )));
        }
        let count = self.reader.read(buffer)?;
        self.unparsed.extend(&buffer[..count]);
        Ok(count)
    }
}

/// Empty lines give no record.
pub struct Records<R> {
    reader: csv::Reader<Tape<R>>,
    record: ByteRecord,
    separator: char,
    /// The line that the next byte is on, and whether the last was a carriage return.
    line: u64,
    after_return: bool,
}

impl<R: Read> Records<R> {
    /// `reader` starts at `line`.
    pub fn new(reader: R, separator: u8, line: u64) -> Records<R> {
        let mut builder = ReaderBuilder::new();
        builder
            .delimiter(separator)
            .has_headers(false)
            .flexible(true)
            .buffer_capacity(BUFFER);
        Records {
            reader: builder.from_reader(Tape {
                reader,
                unparsed: Vec::new(),
            }),
            record: ByteRecord::new(),
            separator: separator.into(),
            line,
            after_return: false,
        }
    }

    fn read(&mut self) -> Result<Option<Record>, Problem> {
        let start = self.reader.position().byte();
        let has_record = self.reader.read_byte_record(&mut self.record);
        let length = (self.reader.position().byte() - start) as usize;
        let raw: Vec<u8> = self.reader.get_mut().unparsed.drain(..length).collect();
        let raw = raw
            .strip_prefix(b"\n")
            .filter(|_| self.after_return)
            .unwrap_or(&raw);
        let lead = raw
            .iter()
            .take_while(|byte| matches!(byte, b'\r' | b'\n'))
            .count();
        let line = self.line + line_ends(&raw[..lead]);
        self.line += line_ends(raw);
        self.after_return = raw.ends_with(b"\r");
        let problem = |cause: String| Problem { line, cause };
        if !has_record.map_err(|error| problem(error.to_string()))? {
            return Ok(None);
        }
        if self.record.len() > MOST_COLUMNS {
            return Err(problem(format!("it has more than {MOST_COLUMNS} cells")));
        }
        let typed = text_of(&raw[lead..])
            .map_err(problem)?
            .trim_end_matches(['\r', '\n']);
        let cells = self.cells(typed).map_err(problem)?;
        Ok(Some(Record {
            line,
            last_line: line + line_ends(typed.as_bytes()),
            cells,
            is_hidden: false,
            kinds: Vec::new(),
        }))
    }

    /// The crate forgives any quoting, and can so drop quotes or join rows. So each cell is checked
    /// against what was `typed`.
    fn cells(&self, mut typed: &str) -> Result<Vec<String>, String> {
        let mut cells = Vec::with_capacity(self.record.len());
        for cell in &self.record {
            let mut cell = text_of(cell)?;
            let length = if !typed.starts_with('"') {
                cell.len()
            } else if let Some(length) = quoted_length(typed, cell) {
                length
            } else {
                // As in `"Hello" she said`, where the quotes are part of the text.
                let bare = typed
                    .split([self.separator, '\r', '\n'])
                    .next()
                    .unwrap_or_default();
                let is_all_there =
                    bare.matches('"').count() > 1 && bare.replace('"', "") == cell.replace('"', "");
                cell = is_all_there.then_some(bare).ok_or(OPEN_QUOTE)?;
                bare.len()
            };
            cells.push(cell.into());
            typed = typed.get(length + 1..).unwrap_or_default();
        }
        Ok(cells)
    }
}

/// How much of `typed` is `cell` in proper quotes, if it starts so.
fn quoted_length(typed: &str, cell: &str) -> Option<usize> {
    let quoted = format!("\"{}\"", cell.replace('"', "\"\""));
    typed.starts_with(&quoted).then_some(quoted.len())
}

impl<R: Read> Iterator for Records<R> {
    type Item = Result<Record, Problem>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}
