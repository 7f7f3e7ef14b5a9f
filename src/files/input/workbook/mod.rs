//! A workbook as a source of rows: opening it within limits, and choosing its sheet.

mod cells;
mod survey;

use std::fs::File;
use std::io::{self, Read, Seek};

use anyhow::{Context, Result, anyhow, bail, ensure};
use calamine::{
    Ods, OdsError, Reader, SheetType, SheetVisible, Sheets, Xls, XlsError, Xlsx, XlsxError,
};
use zip::ZipArchive;

use self::survey::Surveys;
use super::columns::find_column;
use super::problem::Problem;
use super::table::{Layout, Table, Use};
use crate::model::text::{excerpt, printable};

const ZIP: &[u8] = b"PK\x03\x04";
/// The container of `.xls`, and of any workbook with a password.
const COMPOUND: &[u8] = b"\xd0\xcf\x11\xe0";
/// Of the file, and of its parts when unzipped.
const LARGEST: u64 = 1 << 30;
const TOO_LARGE: &str = "it is over 1 GiB when unzipped\nhint: split it, or save the sheet as CSV";
const MEND: &str = "hint: open it in a spreadsheet, and save it again as .xlsx";

pub fn starts_a_workbook(head: &[u8]) -> bool {
    head.starts_with(ZIP) || head.starts_with(COMPOUND)
}

/// A copy that can be read in any order, whether it came from a file, a pipe or S3.
pub fn copy(reader: impl Read) -> Result<File> {
    let mut file = tempfile::tempfile().context(super::SCRATCH)?;
    let size = io::copy(&mut reader.take(LARGEST + 1), &mut file)?;
    ensure!(size <= LARGEST, TOO_LARGE);
    Ok(file)
}

pub struct Workbook<'f> {
    sheets: Sheets<&'f File>,
    surveys: Surveys,
}

impl<'f> Workbook<'f> {
    pub fn open(mut file: &'f File) -> Result<Workbook<'f>> {
        let surveys = ZipArchive::new(file)
            .ok()
            .map(read_parts)
            .transpose()?
            .unwrap_or_default();
        file.rewind()?;
        match calamine::open_workbook_auto_from_rs(file) {
            Ok(sheets) => Ok(Workbook { sheets, surveys }),
            Err(_) if has_password(file) => {
                bail!("it has a password\nhint: save a copy without one")
            }
            Err(_) => bail!("it is damaged, or is some other kind of file than a workbook\n{MEND}"),
        }
    }

    /// The sheet that is `named`, or else the only one with the columns.
    pub fn choose(
        &mut self,
        named: Option<&str>,
        layout: Layout,
        columns: &Use,
    ) -> Result<Option<String>> {
        let all = self.sheets.sheet_names();
        let listed = |names: &[String]| excerpt(&names.join(", "), 200);
        if let Some(name) = named {
            let missing = |_| {
                anyhow!(
                    "it has no sheet `{}`\nhint: give --sheet one of {}",
                    printable(name),
                    listed(&all)
                )
            };
            let index = find_column(all.iter().map(String::as_str), name).map_err(missing)?;
            return Ok(Some(all[index].clone()));
        }
        let mut filled = Vec::new();
        let mut fitting = Vec::new();
        for sheet in self.sheets.sheets_metadata().to_vec() {
            if sheet.typ != SheetType::WorkSheet || sheet.visible != SheetVisible::Visible {
                continue;
            }
            let records = cells::records(&mut self.sheets, &sheet.name, Default::default());
            match records.and_then(|records| Table::of_sheet(records, layout, columns)) {
                Ok(None) => continue,
                Ok(Some(_)) => fitting.push(sheet.name.clone()),
                Err(_) => {}
            }
            filled.push(sheet.name);
        }
        match (&fitting[..], &filled[..]) {
            ([], []) => Ok(None),
            ([only], _) | ([], [only]) => Ok(Some(only.clone())),
            ([], _) => bail!(
                "no sheet has the columns {}\nhint: check their names, or give --sheet one of {}",
                excerpt(&columns.named.join(", "), 200),
                listed(&filled)
            ),
            _ => bail!(
                "more than one sheet has the columns\nhint: give --sheet one of {}",
                listed(&fitting)
            ),
        }
    }

    /// `None` if the sheet is blank.
    pub fn table(
        &mut self,
        sheet: &str,
        layout: Layout,
        columns: &Use,
    ) -> Result<Option<Table<'_>>, Problem> {
        let mut survey = self.surveys.take(sheet);
        if let Sheets::Xls(book) = &self.sheets {
            let merged = book.merge_cells_by_sheet_name(sheet).unwrap_or_default();
            survey
                .merged
                .extend(merged.iter().map(|block| (block.start, block.end.0)));
        }
        let hidden_columns = std::mem::take(&mut survey.hidden_columns);
        let mut table = Table::of_sheet(
            cells::records(&mut self.sheets, sheet, survey)?,
            layout,
            columns,
        )?;
        if let Some(table) = &mut table {
            table.hidden_columns = hidden_columns;
        }
        Ok(table)
    }
}

/// Unzips every part, because a stated size can be false and only a part's end has its checksum.
fn read_parts(mut archive: ZipArchive<&File>) -> Result<Surveys> {
    let stated = (0..archive.len())
        .filter_map(|index| Some(u128::from(archive.by_index_raw(index).ok()?.size())));
    ensure!(stated.sum::<u128>() <= LARGEST.into(), TOO_LARGE);
    let mut room = LARGEST;
    let mut surveys = Surveys::default();
    for index in 0..archive.len() {
        let mut read = || {
            let part = archive.by_index(index)?;
            let path = String::from_utf8_lossy(part.name_raw()).into_owned();
            let mut part = part.take(room + 1);
            let surveyed = surveys.read(&path, &mut part);
            io::copy(&mut part, &mut io::sink())?;
            surveyed.map(|()| part.limit())
        };
        let left = read().map_err(|error| {
            anyhow!(
                "it is damaged: {}\n{MEND}",
                excerpt(&error.to_string(), 200)
            )
        })?;
        room = left.checked_sub(1).context(TOO_LARGE)?;
    }
    Ok(surveys)
}

fn has_password(file: &File) -> bool {
    matches!(Xlsx::new(file), Err(XlsxError::Password))
        || matches!(Xls::new(file), Err(XlsError::Password))
        || matches!(Ods::new(file), Err(OdsError::Password))
}
