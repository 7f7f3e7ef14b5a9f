//! What a request that is no read does to the API's data.

use std::collections::BTreeSet;
use std::time::Duration;

use http::Method;
use serde::{Deserialize, Serialize};
use url::form_urlencoded;

use super::job::{Job, fingerprint};
use super::json;
use super::tenant::Tenant;
use super::time::{Time, secs};

/// Two like messages that were sent further apart than this are two jobs.
const RETRIES_WITHIN: Duration = secs(3600);

#[derive(Clone, Debug)]
pub struct Write {
    /// It must not go again once the API may have had it.
    pub is_final: bool,
    pub change: Option<Change>,
}

/// A PUT, PATCH or DELETE.
#[derive(Clone, Debug)]
pub struct Change {
    /// A hash of its URL and query.
    resource: String,
    pub extent: Extent,
}

/// How much of its record a write sets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Extent {
    Whole,
    /// A hash of the name of each field at the top of a PATCH's body.
    Fields(BTreeSet<String>),
    /// A PATCH whose body is no JSON object.
    Unknown,
}

impl Change {
    pub fn of(job: &Job) -> Option<Change> {
        let extent = match job.method().ok()? {
            Method::PUT | Method::DELETE => Extent::Whole,
            Method::PATCH => Extent::of_patch(job),
            _ => return None,
        };
        // A query is the same in the URL or beside it, and in any order.
        let (path, query) = job.url.split_once('?').unwrap_or((&job.url, ""));
        let mut pairs: Vec<_> = form_urlencoded::parse(query.as_bytes())
            .into_owned()
            .collect();
        pairs.extend(
            job.query()
                .ok()?
                .into_iter()
                .map(|(name, value)| (name.into(), value)),
        );
        pairs.sort();
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(pairs)
            .finish();
        Some(Change {
            resource: fingerprint(&[path, &query]),
            extent,
        })
    }

    /// The name of the record that it writes to.
    pub fn record(&self, tenant: Option<&Tenant>) -> String {
        fingerprint(&[&self.resource, tenant.map_or("", Tenant::as_str)])
    }
}

impl Extent {
    fn of_patch(job: &Job) -> Extent {
        let Some(Ok(members)) = job.body.as_ref().map(|body| json::members(body.get())) else {
            return Extent::Unknown;
        };
        Extent::Fields(
            members
                .iter()
                .map(|(name, _)| fingerprint(&[name]))
                .collect(),
        )
    }
}

/// Where a write stands among others: when it was first sent to SQS, and then its row in its file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Place(pub Time, pub u64);

/// Whether one of two like messages, sent at these times, is a producer's retry of the other.
pub fn is_retry(one: Time, other: Time) -> bool {
    (one - other).max(other - one) <= RETRIES_WITHIN
}
