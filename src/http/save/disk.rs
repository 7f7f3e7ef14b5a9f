//! Files in a folder. Each is written under a hidden name, and renamed once it is whole.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use async_trait::async_trait;
use tempfile::TempPath;
use tokio::io::AsyncWriteExt;
use tokio::task::spawn_blocking;

use super::{Draft, Landed, Shelf};
use crate::model::text::shown;

const DRAFT: &str = ".drainer-part-";

pub struct Disk(pub PathBuf);

struct DiskDraft {
    file: tokio::fs::File,
    /// Removes the file when dropped.
    hidden: TempPath,
    folder: PathBuf,
    name: String,
}

/// The lock tells a draft from what a killed process left.
fn begin(folder: &Path) -> io::Result<(File, TempPath)> {
    fs::create_dir_all(folder)?;
    let draft = tempfile::Builder::new()
        .prefix(DRAFT)
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder)?;
    draft.as_file().lock()?;
    Ok(draft.into_parts())
}

fn remove_abandoned(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let is_draft = entry
            .file_name()
            .as_encoded_bytes()
            .starts_with(DRAFT.as_bytes());
        if is_draft && File::open(entry.path()).is_ok_and(|file| file.try_lock().is_ok()) {
            _ = fs::remove_file(entry.path());
        }
    }
    Ok(())
}

fn are_same(one: &Path, other: &Path) -> io::Result<bool> {
    let mut one = BufReader::new(File::open(one)?);
    let mut other = BufReader::new(File::open(other)?);
    loop {
        let [ours, theirs] = [one.fill_buf()?, other.fill_buf()?];
        let length = ours.len().min(theirs.len());
        if length == 0 || ours[..length] != theirs[..length] {
            return Ok(ours == theirs);
        }
        one.consume(length);
        other.consume(length);
    }
}

#[async_trait]
impl Shelf for Disk {
    async fn prepare(&self) -> Result<()> {
        let prepared = begin(&self.0).and_then(|_| remove_abandoned(&self.0));
        prepared.with_context(|| format!("--save: cannot write in `{}`", shown(&self.0)))
    }

    async fn begin(&self, name: &str, _: Option<&str>) -> Result<Box<dyn Draft>> {
        let folder = self.0.clone();
        let (file, hidden) = spawn_blocking(move || begin(&folder)).await??;
        Ok(Box::new(DiskDraft {
            file: file.into(),
            hidden,
            folder: self.0.clone(),
            name: name.into(),
        }))
    }
}

#[async_trait]
impl Draft for DiskDraft {
    async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.file.write_all(bytes).await?)
    }

    async fn finish(mut self: Box<Self>, spare: &str) -> Result<Landed> {
        self.file.flush().await?;
        self.file.sync_data().await?;
        let DiskDraft {
            file: _locked,
            hidden,
            folder,
            name,
        } = *self;
        let [path, spare] = [&name, spare].map(|name| folder.join(name));
        let publish = move || {
            let folder = path.parent().unwrap_or(Path::new("."));
            fs::create_dir_all(folder)?;
            let landed = match hidden.persist_noclobber(&path) {
                Ok(()) => Landed::UnderItsName,
                Err(refused) if refused.error.kind() != io::ErrorKind::AlreadyExists => {
                    return Err(refused.error);
                }
                Err(refused) if are_same(&refused.path, &path)? => Landed::UnderItsName,
                Err(refused) => refused
                    .path
                    .persist_noclobber(spare)
                    .map(|()| Landed::UnderTheSpare)?,
            };
            // The new name must outlast a power cut too.
            File::open(folder)?.sync_all().map(|()| landed)
        };
        Ok(spawn_blocking(publish).await??)
    }
}
