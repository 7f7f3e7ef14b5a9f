//! S3.

use std::io::{Read, Seek, Write};

use anyhow::{Context, Result};
use async_trait::async_trait;
use aws_config::SdkConfig;
use aws_sdk_s3::Client;
use aws_sdk_s3::config::{Builder, RequestChecksumCalculation};
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_s3::primitives::ByteStream;
use aws_sdk_s3::types::{CompletedMultipartUpload, CompletedPart};
use aws_smithy_types::base64;
use md5::{Digest, Md5};
use tokio::fs::File;
use tokio::io::AsyncSeekExt;

use super::{failure, timeouts};
use crate::aws::s3::{Folder, Listing, Object, Part};
use crate::model::error::{Transient, root_cause};
use crate::model::location::InBucket;
use crate::model::text::printable;
use crate::model::time::secs;

const PUT: &str = "s3:PutObject";

pub fn client(config: &SdkConfig) -> Client {
    Client::from_conf(
        Builder::from(config)
            .timeout_config(timeouts(secs(15)))
            .build(),
    )
}

/// Files take longer. Their checksum would be sent as a trailer, which many stores that speak S3 do not take.
fn for_files() -> Builder {
    Builder::new()
        .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
        .timeout_config(timeouts(secs(300)))
}

pub struct SdkFolder {
    pub client: Client,
    pub location: InBucket,
}

impl SdkFolder {
    /// For the reply to a write that must not replace an object.
    fn is_new<T, E>(&self, reply: Result<T, SdkError<E>>) -> Result<bool>
    where
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        match reply {
            Ok(_) => Ok(true),
            // The second means that another write to the name came at the same time.
            Err(error)
                if matches!(
                    error.code(),
                    Some("PreconditionFailed" | "ConditionalRequestConflict")
                ) =>
            {
                Ok(false)
            }
            Err(error) => Err(failure(PUT, &self.label(), &error)),
        }
    }

    fn label(&self) -> String {
        format!("the bucket `{}`", printable(&self.location.bucket))
    }
}

#[async_trait]
impl Folder for SdkFolder {
    fn key(&self, name: &str) -> String {
        self.location.key_of(name)
    }

    async fn put(&self, name: &str, lines: Vec<u8>) -> Result<()> {
        let ask = self
            .client
            .put_object()
            .bucket(&self.location.bucket)
            .key(self.key(name));
        let reply = ask
            .content_type("application/jsonl")
            .body(lines.into())
            .send()
            .await;
        reply
            .map(drop)
            .map_err(|error| failure("s3:PutObject", &self.label(), &error))
    }

    async fn list(&self, after: Option<&str>, page: Option<String>) -> Result<Listing> {
        let ask = self
            .client
            .list_objects_v2()
            .bucket(&self.location.bucket)
            .prefix(self.key(""));
        let reply = ask
            .set_start_after(after.map(|name| self.key(name)))
            .set_continuation_token(page)
            .send()
            .await;
        let reply = reply.map_err(|error| failure("s3:ListBucket", &self.label(), &error))?;
        let keys = reply
            .contents
            .unwrap_or_default()
            .into_iter()
            .filter_map(|object| object.key);
        Ok(Listing {
            keys: keys.collect(),
            next: reply.next_continuation_token,
        })
    }

    async fn copy_to(&self, key: &str, out: &mut (dyn Write + Send)) -> Result<()> {
        let reply = self
            .client
            .get_object()
            .bucket(&self.location.bucket)
            .key(key)
            .send()
            .await;
        let label = format!("`{}` in {}", printable(key), self.label());
        let mut body = reply
            .map_err(|error| failure("s3:GetObject", &label, &error))?
            .body;
        let cause = loop {
            // The SDK's timeouts end when the headers arrive.
            match tokio::time::timeout(secs(60), body.try_next()).await {
                Ok(Ok(Some(bytes))) => out.write_all(&bytes)?,
                Ok(Ok(None)) => return Ok(()),
                Ok(Err(error)) => break root_cause(&error),
                Err(elapsed) => break elapsed.to_string(),
            }
        };
        Err(Transient(format!("cannot read {label}: {cause}")).into())
    }

    async fn put_file(&self, object: &Object, file: &File) -> Result<bool> {
        let ask = self
            .client
            .put_object()
            .bucket(&self.location.bucket)
            .key(self.key(&object.name));
        let ask = ask
            .set_content_type(object.content_type.clone())
            .content_md5(md5(file).await?)
            .body(body(file).await?);
        let ask = ask.if_none_match("*").customize();
        self.is_new(ask.config_override(for_files()).send().await)
    }

    async fn begin_upload(&self, object: &Object) -> Result<String> {
        let ask = self
            .client
            .create_multipart_upload()
            .bucket(&self.location.bucket)
            .key(self.key(&object.name));
        let reply = ask
            .set_content_type(object.content_type.clone())
            .send()
            .await;
        let reply = reply.map_err(|error| failure(PUT, &self.label(), &error))?;
        reply.upload_id.context("S3 gave the upload no id")
    }

    async fn put_part(
        &self,
        object: &Object,
        upload: &str,
        number: usize,
        file: &File,
    ) -> Result<Part> {
        let ask = self
            .client
            .upload_part()
            .bucket(&self.location.bucket)
            .key(self.key(&object.name));
        let ask = ask
            .upload_id(upload)
            .part_number(number as i32)
            .content_md5(md5(file).await?)
            .body(body(file).await?);
        let reply = ask.customize().config_override(for_files()).send().await;
        let reply = reply.map_err(|error| failure(PUT, &self.label(), &error))?;
        Ok(Part {
            number,
            tag: reply.e_tag,
        })
    }

    async fn complete_upload(&self, object: &Object, upload: &str, parts: &[Part]) -> Result<bool> {
        let completed = |part: &Part| {
            CompletedPart::builder()
                .part_number(part.number as i32)
                .set_e_tag(part.tag.clone())
                .build()
        };
        let parts = CompletedMultipartUpload::builder()
            .set_parts(Some(parts.iter().map(completed).collect()));
        let ask = self
            .client
            .complete_multipart_upload()
            .bucket(&self.location.bucket)
            .key(self.key(&object.name));
        let ask = ask.upload_id(upload).multipart_upload(parts.build());
        let ask = ask.if_none_match("*").customize();
        self.is_new(ask.config_override(for_files()).send().await)
    }

    async fn abort_upload(&self, object: &Object, upload: &str) -> Result<()> {
        let ask = self
            .client
            .abort_multipart_upload()
            .bucket(&self.location.bucket)
            .key(self.key(&object.name));
        let reply = ask.upload_id(upload).send().await;
        reply
            .map(drop)
            .map_err(|error| failure("s3:AbortMultipartUpload", &self.label(), &error))
    }
}

/// A bucket with Object Lock takes nothing without a checksum, and this one goes in a header.
async fn md5(file: &File) -> Result<String> {
    let mut file = file.try_clone().await?.into_std().await;
    let digest = move || {
        file.rewind()?;
        let mut hash = Md5::new();
        let mut chunk = vec![0; 128 << 10];
        while let count @ 1.. = file.read(&mut chunk)? {
            hash.update(&chunk[..count]);
        }
        Ok(base64::encode(hash.finalize()))
    };
    tokio::task::spawn_blocking(digest).await?
}

async fn body(file: &File) -> Result<ByteStream> {
    let mut file = file.try_clone().await?;
    file.rewind().await?;
    Ok(ByteStream::read_from()
        .file(file)
        .buffer_size(128 << 10)
        .build()
        .await?)
}
