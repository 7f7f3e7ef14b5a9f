//! Objects under one prefix of one bucket.

use std::io::Write;

use anyhow::Result;
use async_trait::async_trait;
use tokio::fs::File;

/// Some keys, in order.
pub struct Listing {
    pub keys: Vec<String>,
    /// The token that asks for the keys after these.
    pub next: Option<String>,
}

/// An object that is written from files, whole or in parts.
#[derive(Clone)]
pub struct Object {
    pub name: String,
    pub content_type: Option<String>,
}

/// The receipt for one part of an upload.
pub struct Part {
    pub number: usize,
    pub tag: Option<String>,
}

#[async_trait]
pub trait Folder: Send + Sync {
    /// The whole key of the object called `name`.
    fn key(&self, name: &str) -> String;

    async fn put(&self, name: &str, lines: Vec<u8>) -> Result<()>;

    /// Starts after the object named `after`, if there is one.
    async fn list(&self, after: Option<&str>, page: Option<String>) -> Result<Listing>;

    async fn copy_to(&self, key: &str, out: &mut (dyn Write + Send)) -> Result<()>;

    async fn get(&self, key: &str) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.copy_to(key, &mut bytes).await.map(|()| bytes)
    }

    /// Returns false, and writes nothing, if there is an object of that name.
    async fn put_file(&self, object: &Object, file: &File) -> Result<bool>;

    /// Returns the upload's id.
    async fn begin_upload(&self, object: &Object) -> Result<String>;

    async fn put_part(
        &self,
        object: &Object,
        upload: &str,
        number: usize,
        file: &File,
    ) -> Result<Part>;

    /// As `put_file`.
    async fn complete_upload(&self, object: &Object, upload: &str, parts: &[Part]) -> Result<bool>;

    async fn abort_upload(&self, object: &Object, upload: &str) -> Result<()>;
}
