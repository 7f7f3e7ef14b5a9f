//! `--save`: a reply's body as a file, which appears whole or not at all, and never in place of another.

mod bucket;
mod disk;
mod hosts;
mod name;

use std::path::Path;

use anyhow::{Result, anyhow};
use async_trait::async_trait;
use sha2::{Digest, Sha256};
use tokio::io::{AsyncRead, AsyncReadExt};

use self::bucket::Bucket;
use self::disk::Disk;
pub use self::hosts::{Downloader, Host};
use self::name::hex;
pub use self::name::{Kind, Template, Values};
use crate::engine::handler::Verdict;
use crate::model::fault::Fault;
use crate::model::location::Location;
use crate::model::record::Saved;
use crate::model::text::printable;

const CHUNK: usize = 64 << 10;

/// Where files go.
#[async_trait]
trait Shelf: Send + Sync {
    /// Finds what it can of trouble, before any job is taken.
    async fn prepare(&self) -> Result<()>;

    async fn begin(&self, name: &str, content_type: Option<&str>) -> Result<Box<dyn Draft>>;
}

/// A file that nobody can see yet. Dropping it leaves nothing behind.
#[async_trait]
trait Draft: Send {
    async fn write(&mut self, bytes: &[u8]) -> Result<()>;

    /// Whether writing has been slower than the download.
    fn has_held_up(&self) -> bool {
        false
    }

    /// `spare` is a name that no file has.
    async fn finish(self: Box<Self>, spare: &str) -> Result<Landed>;

    /// As dropping it does, but waits until all is cleared away.
    async fn discard(self: Box<Self>) {}
}

enum Landed {
    UnderItsName,
    UnderTheSpare,
    /// Its name is taken, and it cannot be given another.
    Nowhere,
}

#[derive(Clone)]
pub struct Settings {
    pub template: Template,
    pub hosts: Vec<Host>,
}

pub struct Saver {
    pub template: Template,
    shelf: Box<dyn Shelf>,
}

impl Saver {
    pub fn new(template: Template) -> Result<Saver> {
        let folder = template.folder.as_str();
        let shelf: Box<dyn Shelf> =
            match folder.parse().map_err(|cause| anyhow!("--save: {cause}"))? {
                Location::S3(location) => Box::new(Bucket::new(location)),
                _ => Box::new(Disk(Path::new(".").join(folder))),
            };
        Ok(Saver { template, shelf })
    }

    pub async fn warm_up(&self) -> Result<()> {
        self.shelf.prepare().await
    }

    /// `None` if its name is taken and it must be fetched again, with `is_name_taken`.
    pub async fn save(
        &self,
        values: Values<'_>,
        is_name_taken: bool,
        content_type: Option<&str>,
        mut body: impl AsyncRead + Unpin,
    ) -> Result<Option<Saved>, Verdict> {
        let name = self
            .template
            .name(values)
            .map_err(|cause| Verdict::failed(Fault::Hopeless, cause))?;
        let spare = name::spare(&name, fastrand::u64(..));
        let name = if is_name_taken { spare.clone() } else { name };
        let file = format!("{}{name}", self.template.folder);
        let ours = |error: anyhow::Error| {
            Verdict::Broken(format!("cannot save `{}`: {error:#}", printable(&file)))
        };

        let mut draft = self.shelf.begin(&name, content_type).await.map_err(ours)?;
        let mut hash = Sha256::new();
        let mut bytes = 0;
        let mut chunk = vec![0; CHUNK];
        let trouble = loop {
            let chunk = match body.read(&mut chunk).await {
                Ok(0) => {
                    let (file, is_renamed) = match draft.finish(&spare).await.map_err(ours)? {
                        Landed::UnderItsName => (file, is_name_taken),
                        Landed::UnderTheSpare => (format!("{}{spare}", self.template.folder), true),
                        Landed::Nowhere => return Ok(None),
                    };
                    return Ok(Some(Saved {
                        file,
                        is_renamed,
                        bytes,
                        sha256: hex(&hash.finalize()),
                    }));
                }
                Ok(count) => &chunk[..count],
                Err(error) if draft.has_held_up() => {
                    break Verdict::failed(
                        Fault::Retry,
                        format!(
                            "the download broke off while it waited for a slow upload to S3: {error}"
                        ),
                    );
                }
                Err(error) => {
                    break Verdict::failed(
                        Fault::Error,
                        format!("the download broke off: {error}"),
                    );
                }
            };
            hash.update(chunk);
            bytes += chunk.len() as u64;
            if let Err(error) = draft.write(chunk).await {
                break ours(error);
            }
        };
        draft.discard().await;
        Err(trouble)
    }
}
