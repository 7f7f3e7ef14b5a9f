//! Where a user says that something is read or written: a standard stream, a file, or S3.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use super::text::printable;

#[derive(Clone, Debug, PartialEq)]
pub enum Location {
    /// Standard input or output, written `-`.
    Standard,
    /// For results that are not wanted, written `none`.
    Nowhere,
    File(PathBuf),
    S3(InBucket),
}

/// An object or a folder in S3.
#[derive(Clone, Debug)]
pub struct InBucket {
    pub bucket: String,
    /// As it was written, and perhaps empty.
    pub key: String,
}

const S3_FORM: &str = "write s3://BUCKET/PREFIX";

impl FromStr for Location {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Location, &'static str> {
        match text {
            "-" => Ok(Location::Standard),
            "none" => Ok(Location::Nowhere),
            _ if text.starts_with("arn:") => {
                Err("write a bucket as s3://BUCKET/PREFIX; for a queue, give --results-queue")
            }
            _ if text.contains("://") => text.parse().map(Location::S3),
            _ => Ok(Location::File(text.into())),
        }
    }
}

impl Location {
    /// A name that is not UTF-8 can only be a file's.
    pub fn of(path: &Path) -> Result<Location, &'static str> {
        path.to_str()
            .map_or(Ok(Location::File(path.into())), str::parse)
    }

    pub fn looks_like_a_sheet(&self) -> bool {
        self.has_extension(&["csv", "tsv", "xlsx"])
    }

    pub fn is_workbook(&self) -> bool {
        self.has_extension(&["xlsx"])
    }

    pub fn has_extension(&self, kinds: &[&str]) -> bool {
        let Location::File(path) = self else {
            return false;
        };
        path.extension()
            .is_some_and(|it| kinds.iter().any(|kind| it.eq_ignore_ascii_case(kind)))
    }
}

impl FromStr for InBucket {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<InBucket, &'static str> {
        let path = text.strip_prefix("s3://").ok_or(S3_FORM)?;
        let (bucket, key) = path.split_once('/').unwrap_or((path, ""));
        if bucket.is_empty() {
            return Err(S3_FORM);
        }
        Ok(InBucket {
            bucket: bucket.into(),
            key: key.into(),
        })
    }
}

impl InBucket {
    /// The key of the object called `name` in this folder.
    pub fn key_of(&self, name: &str) -> String {
        match self.key.trim_end_matches('/') {
            "" => name.into(),
            folder => format!("{folder}/{name}"),
        }
    }
}

/// A folder is the same with or without its last slash.
impl PartialEq for InBucket {
    fn eq(&self, other: &InBucket) -> bool {
        self.bucket == other.bucket && self.key_of("") == other.key_of("")
    }
}

impl fmt::Display for InBucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&format!("s3://{}/{}", self.bucket, self.key)))
    }
}
