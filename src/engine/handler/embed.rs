//! The public interface for jobs that are your own Rust code.

use std::time::Duration;

use async_trait::async_trait;

use super::{Attempt, MaxBody, Output, Reply, Verdict};
use crate::engine::connection::Connection;
use crate::engine::handler;
use crate::model::fault::Fault;
use crate::model::message::Attribute;
use crate::model::secrets::Secrets;
use crate::model::tenant::Tenant;
use crate::model::text::excerpt;
use crate::policy::replies::advice::LONGEST_WAIT;

/// Does one job. Pass it to [`main_with`](crate::main_with).
///
/// Each call is one permit of `--rate`, so it should make one request to the limited API, or make its
/// requests through [`Job::proxy_url`].
///
/// Calls run concurrently on the worker's one thread: move blocking work to `tokio::task::spawn_blocking`.
/// The future is dropped at `--timeout`, and at the end of `--grace`. A panic spends an attempt.
pub trait Handler: Send + Sync + 'static {
    /// Makes one attempt at `job`.
    fn handle(&self, job: Job<'_>) -> impl Future<Output = Outcome> + Send;
}

/// A line of the file, or a message of the queue.
#[derive(Clone, Copy, Debug)]
pub struct Job<'a>(&'a Attempt);

impl<'a> Job<'a> {
    /// The message, as it was sent.
    pub fn body(&self) -> &'a str {
        &self.0.job().message.body
    }

    /// The id that its result will have.
    pub fn id(&self) -> &'a str {
        &self.0.job().id
    }

    /// The same through every attempt at this job, and different for every other job.
    pub fn idempotency_key(&self) -> &'a str {
        self.0.job().stamp.idempotency_key()
    }

    /// The batch that it came in, from `--batch` or the attribute `drainer.batch`.
    pub fn batch(&self) -> Option<&'a str> {
        self.0.job().stamp.batch.as_deref()
    }

    /// The text of one of the message's own attributes, or of its SNS envelope's. It is empty for a binary one.
    pub fn attribute(&self, name: &str) -> Option<&'a str> {
        let attributes = &self.0.job().message.attributes;
        attributes
            .iter()
            .find(|attribute| attribute.name == name)
            .map(Attribute::text)
    }

    /// The account that it is for, from `--tenant-column`, the attribute `drainer.tenant` or its field `tenant`.
    pub fn tenant(&self) -> Option<&'a str> {
        self.0.job().tenant.as_ref().map(Tenant::as_str)
    }

    /// With `--proxy-to`, the base URL for this attempt's calls to the API.
    pub fn proxy_url(&self) -> Option<&'a str> {
        self.0.proxy.as_ref().map(|access| access.url.as_str())
    }

    /// Which attempt this is, from 1.
    pub fn attempt(&self) -> u32 {
        self.0.job().stamp.history.attempts + 1
    }
}

/// How an attempt ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// Finished, with the result's body: JSON, or any other text.
    Done(String),
    /// Failed for this reason. It spends an attempt, and goes again after a backoff.
    Retry(String),
    /// The API cannot be reached, for this reason. During an outage it spends no attempt.
    Unavailable(String),
    /// The API says to slow down. Everyone pauses, for this long if given, and no attempt is spent.
    Throttled(Option<Duration>),
    /// It can never succeed, for this reason.
    Dead(String),
}

/// Makes a user's handler, given `--max-body`.
pub(crate) type Factory = Box<dyn FnOnce(MaxBody) -> std::sync::Arc<dyn handler::Handler>>;

pub(crate) fn factory(handler: impl Handler) -> Factory {
    Box::new(|max_body| std::sync::Arc::new(Embedded { handler, max_body }))
}

struct Embedded<H> {
    handler: H,
    max_body: MaxBody,
}

#[async_trait]
impl<H: Handler> handler::Handler for Embedded<H> {
    async fn attempt(&self, attempt: &Attempt, _: Connection) -> Reply {
        let failed =
            |fault: Fault, cause: String| Verdict::failed(fault, excerpt(&cause, 500)).into();
        match self.handler.handle(Job(attempt)).await {
            Outcome::Done(body) => {
                let output = Output::new(None, &body, self.max_body.bytes, &Secrets::default());
                let verdict = Verdict::of_output(&output, self.max_body);
                Reply {
                    output,
                    ..verdict.into()
                }
            }
            Outcome::Retry(cause) => failed(Fault::Retry, cause),
            Outcome::Unavailable(cause) => failed(Fault::Unavailable, cause),
            Outcome::Dead(cause) => failed(Fault::Hopeless, cause),
            Outcome::Throttled(advice) => {
                let advice = advice.map(|wait| wait.min(LONGEST_WAIT));
                Verdict::Throttled {
                    advice,
                    cause: "says the handler".into(),
                }
                .into()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::message::Message;

    #[test]
    fn a_job_shows_its_batch_and_its_attributes() {
        let attributes = [("drainer.batch", "night"), ("source", "crm")]
            .map(|(name, text)| Attribute::of_text(name, text.into()));
        let message =
            Message::new("m".into(), "{}".into(), None).with_attributes(attributes.into());
        let attempt = Attempt::at(message);
        let job = Job(&attempt);
        assert_eq!(
            [job.batch(), job.attribute("source"), job.attribute("other")],
            [Some("night"), Some("crm"), None]
        );
    }
}
