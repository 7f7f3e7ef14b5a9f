//! Notices what stands under a table and is no row of it: a total, and notes.

use super::records::Record;

const WORDS: [&str; 10] = [
    "total", "totals", "subtotal", "sum", "summe", "gesamt", "totaal", "totale", "合計", "合计",
];
/// More rows of one cell than this are rows.
pub const MOST_NOTES: usize = 20;

#[derive(Default)]
pub struct Totals {
    /// Of each column, above the last row that has more than one cell.
    sums: Vec<f64>,
    rows: u64,
    last: Option<Record>,
    /// The most words that a first cell has had.
    most_words: usize,
    /// The rows of one cell that follow the last, and whether one has come before it.
    lone: Vec<Record>,
    has_lone_rows: bool,
}

impl Totals {
    pub fn add(&mut self, record: &Record) {
        let is_wide = self.last.as_ref().is_some_and(|last| last.filled() > 1);
        if is_wide
            && record.filled() == 1
            && self.lone.len() < MOST_NOTES
            && label(record).is_some_and(|it| number(&it).is_none())
        {
            return self.lone.push(record.clone());
        }
        self.has_lone_rows |= !std::mem::take(&mut self.lone).is_empty();
        self.most_words = self.most_words.max(words(record));
        let Some(above) = self.last.replace(record.clone()) else {
            return;
        };
        self.rows += 1;
        self.sums
            .resize(self.sums.len().max(above.cells.len()), 0.0);
        for (sum, cell) in self.sums.iter_mut().zip(&above.cells) {
            *sum += number(cell).unwrap_or(0.0);
        }
    }

    /// The last full row's line, if it is labelled as a total, or has a sum and no label.
    pub fn total(&self) -> Option<u64> {
        let last = self.last.as_ref().filter(|_| self.rows > 0)?;
        let is_sum = |(sum, cell): (&f64, &String)| {
            number(cell).is_some_and(|total| total != 0.0 && (total / sum - 1.0).abs() < 1e-9)
        };
        let is_bare_sum = self.rows > 1
            && last.cells[0].trim().is_empty()
            && self.sums.iter().zip(&last.cells).any(is_sum);
        (is_labelled_total(last) || is_bare_sum).then_some(last.line)
    }

    /// The lines from the first lone cell that is set apart from the table, or reads as none of its own does.
    pub fn notes(&self) -> impl Iterator<Item = u64> {
        let mut above = self.last.as_ref().map_or(0, |last| last.last_line);
        let is_row = move |record: &&Record| {
            let is_set_apart = record.line > std::mem::replace(&mut above, record.last_line) + 1;
            let is_prose = words(record) > self.most_words + 1 && words(record) > 2;
            !(is_prose || is_labelled_total(record) || (is_set_apart && !self.has_lone_rows))
        };
        self.lone
            .iter()
            .skip_while(is_row)
            .map(|record| record.line)
    }
}

fn label(record: &Record) -> Option<String> {
    Some(
        record
            .cells
            .iter()
            .map(|cell| cell.trim())
            .find(|cell| !cell.is_empty())?
            .to_lowercase(),
    )
}

fn words(record: &Record) -> usize {
    label(record).map_or(0, |label| label.split_whitespace().count())
}

fn is_labelled_total(record: &Record) -> bool {
    let label = label(record).unwrap_or_default();
    let word = label.trim_start_matches("grand ").split([':', '(']).next();
    word.is_some_and(|word| WORDS.contains(&word.trim()))
}

fn number(cell: &str) -> Option<f64> {
    cell.trim().parse().ok()
}
