//! Files in S3. Each part waits in a temporary file, so memory does not grow with the number of downloads.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use tokio::fs::File;
use tokio::io::AsyncWriteExt;
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use super::{Draft, Landed, Shelf};
use crate::aws;
use crate::aws::s3::{Folder, Object, Part};
use crate::engine::retry::patiently;
use crate::model::location::InBucket;

const PART: u64 = 64 << 20;
/// While a part is on its way, the next may grow to this. Only then is the download left unread.
const LARGEST_PART: u64 = 2 * PART;
/// Bytes a second that are read past [`PART`]. A server closes a connection that takes much less.
const TRICKLE: f64 = (1 << 20) as f64;
/// The object whose upload is begun and abandoned, to try the bucket.
const PROBE: &str = ".drainer";
const MOST_PARTS: usize = 10_000;
const CALLS_AT_ONCE: usize = 8;
const SCRATCH: &str = "cannot keep a part in the temporary folder (TMPDIR)";

pub struct Bucket {
    location: InBucket,
    calls: Arc<Semaphore>,
}

impl Bucket {
    pub fn new(location: InBucket) -> Bucket {
        Bucket {
            location,
            calls: Arc::new(Semaphore::new(CALLS_AT_ONCE)),
        }
    }
}

struct BucketDraft {
    folder: Arc<dyn Folder>,
    object: Object,
    calls: Arc<Semaphore>,
    part: File,
    part_bytes: u64,
    /// Begun only for a file of more than one part.
    upload: Option<String>,
    parts: Vec<Part>,
    /// The part that is on its way.
    sending: Option<AbortOnDropHandle<Result<Part>>>,
    has_held_up: bool,
}

#[async_trait]
impl Shelf for Bucket {
    async fn prepare(&self) -> Result<()> {
        tempfile::tempfile().context(SCRATCH)?;
        let folder = aws::folder(&self.location, None).await?;
        // It needs the same permission as a file does, and leaves no object.
        let object = Object {
            name: PROBE.into(),
            content_type: None,
        };
        let upload = patiently(|| folder.begin_upload(&object))
            .await
            .context("--save")?;
        abort(folder, object, upload).await;
        Ok(())
    }

    async fn begin(&self, name: &str, content_type: Option<&str>) -> Result<Box<dyn Draft>> {
        Ok(Box::new(BucketDraft {
            folder: aws::folder(&self.location, None).await?,
            object: Object {
                name: name.into(),
                content_type: content_type.map(String::from),
            },
            calls: self.calls.clone(),
            part: tempfile::tempfile().context(SCRATCH)?.into(),
            part_bytes: 0,
            upload: None,
            parts: Vec::new(),
            sending: None,
            has_held_up: false,
        }))
    }
}

impl BucketDraft {
    /// Waits for the part that is on its way. Dropping the future loses nothing.
    async fn sent(&mut self) -> Result<()> {
        if let Some(sending) = &mut self.sending {
            let part = sending.await;
            self.sending = None;
            self.parts.push(part??);
        }
        Ok(())
    }

    /// Starts the upload of what has been written, and goes on without waiting for it.
    async fn send_part(&mut self) -> Result<()> {
        self.sent().await?;
        ensure!(self.parts.len() < MOST_PARTS, "it is over 640 GiB");
        self.part.flush().await.context(SCRATCH)?;
        let upload = match &self.upload {
            Some(upload) => upload.clone(),
            None => self
                .upload
                .insert(patiently(|| self.folder.begin_upload(&self.object)).await?)
                .clone(),
        };
        let part = std::mem::replace(
            &mut self.part,
            tempfile::tempfile().context(SCRATCH)?.into(),
        );
        self.part_bytes = 0;
        let number = self.parts.len() + 1;
        let (folder, object, calls) =
            (self.folder.clone(), self.object.clone(), self.calls.clone());
        self.sending = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            let _call = calls.acquire().await?;
            patiently(|| folder.put_part(&object, &upload, number, &part)).await
        })));
        Ok(())
    }
}

#[async_trait]
impl Draft for BucketDraft {
    async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        if self.part_bytes >= PART {
            let patience = Duration::from_secs_f64(bytes.len() as f64 / TRICKLE);
            let is_free = match self.part_bytes {
                ..LARGEST_PART => tokio::time::timeout(patience, self.sent())
                    .await
                    .ok()
                    .transpose()?
                    .is_some(),
                _ => true,
            };
            self.has_held_up |= !is_free;
            if is_free {
                self.send_part().await?;
            }
        }
        self.part_bytes += bytes.len() as u64;
        self.part.write_all(bytes).await.context(SCRATCH)
    }

    fn has_held_up(&self) -> bool {
        self.has_held_up
    }

    async fn finish(mut self: Box<Self>, spare: &str) -> Result<Landed> {
        let Some(upload) = self.upload.clone() else {
            self.part.flush().await.context(SCRATCH)?;
            let _call = self.calls.acquire().await?;
            if patiently(|| self.folder.put_file(&self.object, &self.part)).await? {
                return Ok(Landed::UnderItsName);
            }
            // If this name is taken too, that was our own call, whose reply was lost.
            self.object.name = spare.into();
            patiently(|| self.folder.put_file(&self.object, &self.part)).await?;
            return Ok(Landed::UnderTheSpare);
        };
        self.send_part().await?;
        self.sent().await?;
        if !patiently(|| {
            self.folder
                .complete_upload(&self.object, &upload, &self.parts)
        })
        .await?
        {
            return Ok(Landed::Nowhere);
        }
        self.upload = None;
        Ok(Landed::UnderItsName)
    }

    async fn discard(mut self: Box<Self>) {
        self.sending = None;
        if let Some(upload) = self.upload.take() {
            abort(self.folder.clone(), self.object.clone(), upload).await;
        }
    }
}

/// For an attempt that was cut off, or that failed as it finished.
impl Drop for BucketDraft {
    fn drop(&mut self) {
        if let Some(upload) = self.upload.take() {
            tokio::spawn(abort(self.folder.clone(), self.object.clone(), upload));
        }
    }
}

async fn abort(folder: Arc<dyn Folder>, object: Object, upload: String) {
    if let Err(error) = folder.abort_upload(&object, &upload).await {
        tracing::warn!("an unfinished upload is left for the bucket's lifecycle rule: {error:#}");
    }
}
