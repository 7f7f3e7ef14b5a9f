//! A state file that was cut short or overwritten in part.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::{error, fmt};

use rusqlite::{Connection, OpenFlags};

use crate::files::beside;

const SQLITE: &[u8] = b"SQLite format 3\0";
/// Where SQLite's header keeps the application's id.
const ID_AT: usize = 68;
const PAGE: u64 = 4096;

#[derive(Debug)]
pub struct Damaged;

impl fmt::Display for Damaged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            "it is damaged or cut short\n\
            hint: restore it from a copy, or give `run` --fresh, which sets it aside \
            and sends every job again",
        )
    }
}

impl error::Error for Damaged {}

/// What a file's first bytes and its length say, before SQLite is asked.
#[derive(PartialEq, Eq)]
pub enum Look {
    /// Or not there, or empty.
    Foreign,
    Ours,
    /// SQLite would read the missing end of its last page as zeroes.
    OursCutShort,
}

pub fn look_at(path: &Path, application_id: i32) -> Look {
    let id = application_id.to_be_bytes();
    let mut head = Vec::new();
    let Ok(length) = File::open(path).and_then(|file| {
        (&file)
            .take((ID_AT + id.len()) as u64)
            .read_to_end(&mut head)?;
        Ok(file.metadata()?.len())
    }) else {
        return Look::Foreign;
    };
    let agrees = |at: usize, wanted: &[u8]| {
        head.iter()
            .skip(at)
            .zip(wanted)
            .all(|(one, other)| one == other)
    };
    match length {
        0 => Look::Foreign,
        _ if !agrees(0, SQLITE) || !agrees(ID_AT, &id) => Look::Foreign,
        _ if length % PAGE == 0 => Look::Ours,
        _ => Look::OursCutShort,
    }
}

/// A checkpoint that a full disk cut short leaves half a page, and the whole one in SQLite's log.
pub fn is_whole_with_its_log(path: &Path) -> bool {
    let has_log = beside(path, "-wal")
        .metadata()
        .is_ok_and(|log| log.len() > 0);
    let check = || {
        let db = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        db.query_row("PRAGMA integrity_check(1)", [], |row| {
            row.get::<_, String>(0)
        })
    };
    has_log && check().is_ok_and(|finding| finding == "ok")
}

/// Renames the file and SQLite's log of it, so that what they hold can still be salvaged.
pub fn set_aside(path: &Path) -> io::Result<PathBuf> {
    let aside = beside(path, "-damaged");
    for suffix in ["-wal", "-shm", ""] {
        if beside(path, suffix).exists() {
            fs::rename(beside(path, suffix), beside(&aside, suffix))?;
        }
    }
    Ok(aside)
}

pub fn is_damage(error: &rusqlite::Error) -> bool {
    error.sqlite_error_code() == Some(rusqlite::ErrorCode::DatabaseCorrupt)
}
