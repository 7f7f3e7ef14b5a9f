//! The file itself: on disk, in S3 or on standard input, and perhaps zipped or in another encoding.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use crate::aws;
use crate::engine::retry::patiently;
use crate::model::job::fingerprint;
use crate::model::location::{InBucket, Location};
use crate::model::text::shown;

/// A small zipped file can hold any number of them.
const MOST_LINES: u64 = 50_000_000;

pub struct Source {
    file: File,
    is_zipped: bool,
}

impl Source {
    /// `-` is standard input.
    pub async fn open(path: &Path) -> Result<Source> {
        let hint = "hint: give a file of jobs, s3://BUCKET/KEY, or - for standard input";
        let location =
            Location::of(path).map_err(|_| anyhow!("cannot read `{}`\n{hint}", shown(path)))?;
        let file = match location {
            Location::S3(object) => download(&object).await?,
            Location::Standard => io::stdin().as_fd().try_clone_to_owned()?.into(),
            Location::File(_) | Location::Nowhere => File::open(path)
                .map_err(|error| anyhow!("cannot read `{}`: {error}\n{hint}", shown(path)))?,
        };
        Ok(Source {
            file,
            is_zipped: has_extension(path, "gz"),
        })
    }

    /// How much has been read, from 0 to 1. A pipe cannot say.
    pub fn share_read(&self) -> Option<f64> {
        let length = self
            .file
            .metadata()
            .ok()
            .filter(|file| file.is_file())?
            .len();
        Some((&self.file).stream_position().ok()? as f64 / length.max(1) as f64)
    }

    /// As UTF-8, which it is taken to be already unless `encoding` says otherwise.
    pub fn text(&self, encoding: Option<&'static Encoding>) -> impl Read {
        let mut reader: Box<dyn Read> = Box::new(&self.file);
        if self.is_zipped {
            reader = Box::new(Counted {
                reader: MultiGzDecoder::new(reader),
                lines: 0,
            });
        }
        if encoding.is_some() {
            reader = Box::new(
                DecodeReaderBytesBuilder::new()
                    .encoding(encoding)
                    .bom_override(true)
                    .build(reader),
            );
        }
        reader
    }
}

struct Counted<R> {
    reader: R,
    lines: u64,
}

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self
            .reader
            .read(buffer)
            .map_err(|error| io::Error::other(format!("it does not unzip: {error}")))?;
        self.lines += super::lines::line_ends(&buffer[..count]);
        if self.lines > MOST_LINES {
            return Err(io::Error::other(
                "it unzips to more than 50 million lines; split it",
            ));
        }
        Ok(count)
    }
}

async fn download(object: &InBucket) -> Result<File> {
    ensure!(
        !object.key.is_empty(),
        "`{object}` names no object\nhint: write s3://BUCKET/KEY"
    );
    let folder = aws::folder(object, None).await?;
    patiently(|| async {
        let mut file = tempfile::tempfile()
            .context("cannot keep the file in the temporary folder (TMPDIR)")?;
        folder.copy_to(&object.key, &mut file).await?;
        file.rewind()?;
        Ok(file)
    })
    .await
}

/// Looks past a final `.gz`.
pub fn has_extension(path: &Path, wanted: &str) -> bool {
    let is = |path: &Path, wanted: &str| {
        path.extension()
            .is_some_and(|it| it.eq_ignore_ascii_case(wanted))
    };
    is(path, wanted) || (is(path, "gz") && is(&path.with_extension(""), wanted))
}

/// What the files that belong to this input are named after.
pub fn stem(path: &Path) -> PathBuf {
    if let (Ok(Location::S3(_)), Some(url)) = (Location::of(path), path.to_str()) {
        // Each night's folder may hold a file of the same name.
        let name = url.rsplit('/').next().unwrap_or_default();
        return format!("{name}-{}", &fingerprint(&[url])[..8]).into();
    }
    let is_device = path.starts_with("/dev") && !path.starts_with("/dev/shm");
    if path.is_file() && !is_device {
        path.into()
    } else {
        "stdin".into()
    }
}
