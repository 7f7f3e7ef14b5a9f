//! Reads a file of jobs in any of its formats, and checks all of it before anything starts.

mod array;
mod choice;
mod columns;
mod lines;
mod problem;
mod shape;
pub mod source;
mod staged;
mod table;
mod template;
mod warnings;
mod workbook;

use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::Encoding;
use serde_json::{Map, Value};

pub use self::choice::Condition;
use self::lines::{LONGEST, Lines};
pub use self::problem::{MOST_PROBLEMS, Problem, refusal};
pub use self::shape::{Body, Recipe, Shape};
use self::source::has_extension;
pub use self::staged::{Row, Staged};
pub use self::table::{Layout, NO_SEPARATOR};
use self::table::{Table, Use};
pub use self::template::{BodyTemplate, HeaderTemplate, UrlTemplate, unfilled};
use self::warnings::Warnings;
use self::workbook::Workbook;
use crate::model::envelope::Envelope;
use crate::model::job::Job;
use crate::model::message::Message;
use crate::model::tenant;
use crate::model::text::{excerpt, shown};
use crate::model::write::Order;

const SCRATCH: &str = "cannot keep the jobs in the temporary folder (TMPDIR)";
const WHICH_ORDER: &str = "hint: give --order strict if they write to one record, or --order any if the API takes every record there";
const DONE_BEFORE: &str = "its outcome is `done` already; to leave such rows out, give --where outcome=dead, or for a next step --where outcome=done";
const NOT_A_TABLE: &str =
    "--header-line and --separator are for CSV and TSV, and this is JSON; leave them out";

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub shape: Shape,
    pub envelope: Option<Envelope>,
    pub layout: Layout,
    pub sheet: Option<String>,
    pub conditions: Vec<Condition>,
    pub order: Option<Order>,
    /// What the text was decoded from, if the user named it.
    pub encoding: Option<&'static Encoding>,
}

/// Tells `progress` how many jobs have been read.
pub fn read(
    mut reader: impl Read,
    path: &Path,
    settings: &Settings,
    progress: &mut dyn FnMut(u64),
) -> Result<Staged> {
    // The format and the header are told from the start.
    let mut head = Vec::new();
    let started = reader.by_ref().take(LONGEST as u64).read_to_end(&mut head);
    started.with_context(|| format!("cannot read `{}`", shown(path)))?;
    let head = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&head);

    let mut reading = Reading {
        settings,
        progress,
        staged: Staged::new(settings.order).context(SCRATCH)?,
        stored: Ok(()),
        problems: Vec::new(),
        non_jobs: 0,
        warnings: Warnings::default(),
    };
    let mut name = path.as_os_str().to_owned();
    let last = if workbook::starts_a_workbook(head) {
        let (sheet, last) = reading
            .workbook(head.chain(reader))
            .with_context(|| format!("cannot read the workbook `{}`", shown(path)))?;
        if let Some(sheet) = sheet {
            name.push(format!("[{sheet}]"));
        }
        last
    } else {
        ensure!(
            settings.sheet.is_none(),
            "--sheet is for a workbook, and `{}` is text\nhint: leave it out",
            shown(path)
        );
        reading.split(head, reader, path)
    };
    let path = Path::new(&name);
    let Reading {
        mut staged,
        stored,
        mut problems,
        non_jobs,
        warnings,
        ..
    } = reading;
    problems.extend(last.err());
    problems.extend(stored.and_then(|()| staged.finish()).context(SCRATCH)?);
    staged.warnings = warnings.sentences(&shown(path));
    staged.layout = staged
        .layout
        .map(|layout| format!("{}: {layout}", shown(path)));
    let is_ambiguous = matches!(settings.shape, Shape::Job)
        && settings.order.is_none()
        && staged.writes_to_one_url();
    ensure!(
        !is_ambiguous || !problems.is_empty(),
        "every PUT, PATCH and DELETE in `{}` has the same URL\n{WHICH_ORDER}",
        shown(path)
    );
    if problems.is_empty() {
        Ok(staged)
    } else {
        let seems_a_table = non_jobs == problems.len();
        Err(refusal(path, problems, seems_a_table))
    }
}

impl Settings {
    /// All that the flags do with a table's columns.
    fn columns<'a>(&'a self, recipe: &'a Recipe) -> Use<'a> {
        let mut columns = recipe.columns();
        columns.named.extend(
            self.conditions
                .iter()
                .map(|condition| condition.column.as_str()),
        );
        columns
    }
}

struct Reading<'a> {
    settings: &'a Settings,
    progress: &'a mut dyn FnMut(u64),
    staged: Staged,
    stored: Result<()>,
    problems: Vec<Problem>,
    /// How many of those are lines that were to be jobs, and look like none.
    non_jobs: usize,
    warnings: Warnings,
}

impl Reading<'_> {
    /// The file is `head` and then `rest`.
    fn split(&mut self, head: &[u8], rest: impl Read, path: &Path) -> Result<(), Problem> {
        let mut start = head.iter().filter(|byte| !byte.is_ascii_whitespace());
        // A message may itself be an array, and a title may start with a bracket.
        let is_array = match (start.next(), start.next(), &self.settings.shape) {
            (Some(b'['), _, Shape::Job) | (Some(b'['), Some(b'{' | b']'), Shape::Row(_)) => true,
            (Some(b'['), _, Shape::Opaque) => has_extension(path, "json"),
            (Some(first), _, Shape::Row(recipe)) if *first != b'{' => {
                let table = Table::open(
                    head,
                    rest,
                    self.settings.layout,
                    &self.settings.columns(recipe),
                )?;
                return self.table(table, recipe);
            }
            _ => false,
        };
        let Layout {
            header_line,
            separator,
        } = self.settings.layout;
        if !head.is_empty() && (header_line.is_some() || separator.is_some()) {
            return Err(Problem {
                line: 1,
                cause: NOT_A_TABLE.into(),
            });
        }
        let reader = BufReader::new(head.chain(rest));
        if is_array {
            return array::read(reader, |line, element| self.take_text(line, element));
        }
        for line in Lines::new(reader) {
            let (line, text) = line?;
            if !text.trim().is_empty() && !self.take_text(line, &text) {
                break;
            }
        }
        Ok(())
    }

    /// Returns the sheet's name, and any problem that ended the reading.
    fn workbook(&mut self, reader: impl Read) -> Result<(Option<String>, Result<(), Problem>)> {
        let Settings {
            shape,
            layout,
            sheet,
            encoding,
            ..
        } = self.settings;
        let Shape::Row(recipe) = shape else {
            bail!(
                "nothing says what to do with its rows\nhint: give --url-template, or for your own code --id-column"
            );
        };
        ensure!(
            layout.separator.is_none() && encoding.is_none(),
            "--separator and --encoding are for text\nhint: leave them out"
        );
        let file = workbook::copy(reader)?;
        let mut workbook = Workbook::open(&file)?;
        let columns = self.settings.columns(recipe);
        let Some(sheet) = workbook.choose(sheet.as_deref(), *layout, &columns)? else {
            return Ok((None, Ok(())));
        };
        let last = workbook
            .table(&sheet, *layout, &columns)
            .and_then(|table| self.table(table, recipe));
        Ok((Some(sheet), last))
    }

    fn table(&mut self, table: Option<Table>, recipe: &Recipe) -> Result<(), Problem> {
        let Some(mut table) = table else {
            return Ok(());
        };
        self.staged.layout = Some(table.description());
        self.staged.headings = table.headings();
        let sent = recipe.columns();
        while let Some(table::Row {
            line,
            cells,
            kinds,
            flaws,
        }) = table.next_row(&mut self.warnings)?
        {
            let row = cells.and_then(|cells| self.row_of_cells(line, cells));
            let is_chosen = row.as_ref().map_or(true, |row| row.is_chosen);
            let row = match flaws
                .iter()
                .find(|(column, _)| is_chosen && sent.has(column))
            {
                Some((column, flaw)) => Err(format!("the column `{}` {flaw}", excerpt(column, 80))),
                None => row.map(|row| Row { kinds, ..row }),
            };
            if !self.take(line, row.map_err(|cause| table.locate(cause, line))) {
                break;
            }
        }
        Ok(())
    }

    fn row_of_cells(&mut self, line: u64, cells: Map<String, Value>) -> Result<Row, String> {
        let text = serde_json::to_string(&cells).expect("cells are JSON");
        let row = self.row(line, &text)?;
        if row.is_chosen && row.is_final && self.is_done_before(&cells) {
            return Err(DONE_BEFORE.into());
        }
        if !text.contains("\\r") {
            return Ok(row);
        }
        // Saving a file elsewhere changes the line ends in its cells, and must not make new jobs of them.
        let plain = |(name, cell): (&String, &Value)| {
            let cell = cell.as_str().unwrap_or_default();
            (name.clone(), cell.replace("\r\n", "\n").replace('\r', "\n"))
        };
        let plain = cells.iter().map(plain).collect::<Value>().to_string();
        let known_as = self
            .settings
            .shape
            .row(line, &plain, &mut Warnings::default());
        Ok(known_as.map_or(row.clone(), |known_as| Row {
            body: row.body,
            is_chosen: row.is_chosen,
            ..known_as
        }))
    }

    /// Whether it is a done row of one of our own sheets, and the user has not said what to do with those.
    fn is_done_before(&self, cells: &Map<String, Value>) -> bool {
        let is_outcome =
            |condition: &Condition| condition.column.to_lowercase().starts_with("outcome");
        cells
            .get("outcome")
            .is_some_and(|outcome| outcome == "done")
            && ["status", "error"]
                .into_iter()
                .all(|name| cells.contains_key(name))
            && !self.settings.conditions.iter().any(is_outcome)
    }

    fn row(&mut self, line: u64, text: &str) -> Result<Row, String> {
        let Settings {
            shape,
            envelope,
            encoding,
            ..
        } = self.settings;
        if let Some(encoding) = encoding.filter(|_| text.contains(char::REPLACEMENT_CHARACTER)) {
            return Err(format!(
                "it is not valid {}; give the file's real --encoding",
                encoding.name()
            ));
        }
        let open = |envelope: Envelope| {
            envelope.taken_off(&Message::new(String::new(), text.into(), None))
        };
        let opened = envelope.map(open).transpose()?;
        let text = opened.as_ref().map_or(text, |message| &message.body);
        if choice::admits(&self.settings.conditions, text)? {
            let mut row = shape.row(line, text, &mut self.warnings)?;
            row.tenant = tenant::agreed(row.tenant, opened.and_then(|message| message.tenant))?;
            return Ok(row);
        }
        // It is not checked, but it keeps its place, and any result that it has.
        let row = shape.row(line, text, &mut Warnings::default());
        Ok(Row {
            is_chosen: false,
            ..row.unwrap_or_else(|_| shape::message_row(line, text))
        })
    }

    fn take_text(&mut self, line: u64, text: &str) -> bool {
        let row = self.row(line, text);
        let wants_job = matches!(self.settings.shape, Shape::Job);
        self.non_jobs += usize::from(row.is_err() && wants_job && !Job::is_one(text));
        self.take(line, row)
    }

    /// Returns whether to read on.
    fn take(&mut self, line: u64, row: Result<Row, String>) -> bool {
        match row {
            Ok(row) => self.stored = self.staged.push(&row),
            Err(cause) => self.problems.push(Problem { line, cause }),
        }
        (self.progress)(self.staged.count);
        self.stored.is_ok() && self.problems.len() < MOST_PROBLEMS
    }
}

#[cfg(test)]
mod tests;
