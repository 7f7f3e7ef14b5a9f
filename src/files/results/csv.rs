//! Results as CSV that is safe to open in a spreadsheet.

use std::io::Write;

use anyhow::Result;

use super::sheet::{Cell, Rows};
use crate::model::record::{Encoding, Record};
use crate::model::text::printable;
use crate::model::{formula, json};

pub const COLUMNS: [&str; 17] = [
    "id",
    "outcome",
    "status",
    "attempts",
    "duration_ms",
    "error",
    "batch",
    "finished_at",
    "meta",
    "body",
    "truncated",
    "file",
    "page",
    "tenant",
    "warning",
    "encoding",
    "final_url",
];

pub struct Table<W> {
    out: W,
    escapes_controls: bool,
}

impl<W: Write> Table<W> {
    pub fn start(mut out: W, escapes_controls: bool) -> Result<Table<W>> {
        // The mark tells Excel that this is UTF-8.
        write!(out, "\u{feff}")?;
        Ok(Table {
            out,
            escapes_controls,
        })
    }

    pub fn write(&mut self, cells: &[impl AsRef<str>]) -> Result<()> {
        let escape = |cell: &str| {
            cell.split('\n')
                .map(|line| printable(line.trim_end_matches('\r')))
                .collect::<Vec<_>>()
                .join("\n")
        };
        let safe = |cell: &str| {
            formula::guarded(if self.escapes_controls {
                escape(cell)
            } else {
                cell.into()
            })
        };
        // A row at a time, so that a closed pipe is seen as one and not as an error of the csv crate's.
        let mut row = csv::WriterBuilder::new()
            .terminator(csv::Terminator::CRLF)
            .buffer_capacity(256)
            .from_writer(Vec::new());
        row.write_record(cells.iter().map(|cell| safe(cell.as_ref())))?;
        Ok(self.out.write_all(&row.into_inner()?)?)
    }
}

impl<W: Write> Rows for Table<W> {
    fn header(&mut self, names: Vec<String>) -> Result<()> {
        self.write(&names)
    }

    fn row(&mut self, cells: &[Cell], _is_dead: bool) -> Result<()> {
        self.write(&Vec::from_iter(cells.iter().map(|Cell(text, _)| text)))
    }
}

pub fn cells(record: Record) -> [String; COLUMNS.len()] {
    let cells = [
        Some(record.id),
        Some(record.outcome.name().into()),
        record.status.map(|status| status.to_string()),
        Some(record.attempts.to_string()),
        Some(record.duration_ms.to_string()),
        record.error,
        record.batch,
        Some(record.finished_at),
        record.meta.as_deref().map(json::plain_text),
        record.body.as_deref().map(json::plain_text),
        record.truncated.then(|| "true".into()),
        record.file,
        record.page.map(|page| page.to_string()),
        record.tenant.map(|tenant| tenant.to_string()),
        record.warning,
        record.encoding.map(|Encoding::Base64| "base64".into()),
        record.final_url,
    ];
    cells.map(Option::unwrap_or_default)
}
