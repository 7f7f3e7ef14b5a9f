//! The AWS services, each behind the few calls that we make. Only `sdk` needs the cargo feature `aws`.

pub mod agent;
pub mod clock_watch;
pub mod cloud;
pub mod dead_letters;
pub mod ecs;
pub mod protection;
pub mod queue;
pub mod results_bucket;
pub mod results_queue;
pub mod s3;
pub mod scaler;
#[cfg(feature = "aws")]
pub mod sdk;
pub mod sqs;
pub mod table;
pub mod task;

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;

use anyhow::{Result, ensure};
use async_trait::async_trait;

use self::ecs::{Origin, Service, ServiceName};
use self::s3::Folder;
use self::sqs::Sqs;
use self::table::Dynamo;
use crate::engine::clock::Clock;
use crate::model::location::InBucket;

/// The services of one Region.
#[async_trait]
pub trait Clients: Send + Sync {
    /// Finds a queue by its name, URL or ARN.
    async fn queue(&self, queue: &str) -> Result<Sqs>;

    async fn tags(&self, queue: &Sqs) -> Result<HashMap<String, String>>;

    /// With a `clock`, reads fail while that is far from the table's.
    fn table(&self, name: &str, clock: Option<Clock>) -> Arc<dyn Dynamo>;

    fn service(&self, name: ServiceName) -> Arc<dyn Service>;

    /// `None` while ECS, whose reads lag, does not list the task yet.
    async fn origin(&self, cluster: &str, task: &str) -> Result<Option<Origin>>;

    fn folder(&self, location: InBucket) -> Arc<dyn Folder>;

    /// That version of it, or the current one.
    async fn secret(&self, name: &str, version: Option<&str>) -> Result<Secret>;

    /// A version that exists already must have the same text, and then nothing changes.
    async fn put_secret(&self, name: &str, secret: &Secret) -> Result<()>;
}

pub struct Secret {
    pub text: String,
    pub version: String,
}

/// Refuses `what` in a build without AWS.
pub fn require(what: impl Display) -> Result<()> {
    ensure!(
        cfg!(feature = "aws"),
        "{what} needs AWS, which this build leaves out\n\
         hint: build with the cargo feature `aws`, as plain `cargo build` and \
         `cargo install` do"
    );
    Ok(())
}

/// Loads a Region's settings and credentials on first use. `None` is the environment's Region.
#[cfg(feature = "aws")]
pub async fn clients(region: Option<String>) -> Result<Arc<dyn Clients>> {
    sdk::clients(region).await
}

#[cfg(not(feature = "aws"))]
pub async fn clients(_region: Option<String>) -> Result<Arc<dyn Clients>> {
    Err(require("this").expect_err("the build has no AWS"))
}

/// The folder at `location`, through `near` or else the environment's Region.
pub async fn folder(location: &InBucket, near: Option<&dyn Clients>) -> Result<Arc<dyn Folder>> {
    require(format_args!("`{location}`"))?;
    Ok(match near {
        Some(clients) => clients.folder(location.clone()),
        None => clients(None).await?.folder(location.clone()),
    })
}

/// The region in `arn:aws:service:REGION:…`.
pub fn region_of_arn(arn: &str) -> Option<String> {
    arn.strip_prefix("arn:")?
        .split(':')
        .nth(2)
        .filter(|region| !region.is_empty())
        .map(String::from)
}
