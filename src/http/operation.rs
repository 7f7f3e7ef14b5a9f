//! Slow operations: a 202 with a status URL, which is polled until it ends.

use std::str::FromStr;
use std::sync::LazyLock;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use url::Url;

use super::base::Base;
use super::exchange::Exchange;
use crate::engine::handler::Verdict;
use crate::model::fault::{Fault, Reach};
use crate::model::json;
use crate::model::message::Step;
use crate::model::pointer::Pointer;
use crate::model::text::{span, with_reply};
use crate::model::time::{Time, secs};
use crate::policy::replies::flaw::Flaw;

/// In order of preference, with whether that URL reports progress in its body.
const STATUS_HEADERS: [(&str, bool); 3] = [
    ("azure-asyncoperation", true),
    ("operation-location", true),
    ("location", false),
];
static STATUS: LazyLock<Pointer> = LazyLock::new(|| "/status".parse().expect("it is a pointer"));
static ERROR: LazyLock<Pointer> =
    LazyLock::new(|| "/error/message".parse().expect("it is a pointer"));
/// The longest that SQS delays a message.
const LONGEST_WAIT: Duration = secs(900);

const IN_A_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

#[derive(Clone)]
pub struct Polling {
    pub naming: Naming,
    /// How long an operation may take.
    pub deadline: Duration,
}

/// `--poll-202`: how a 202 names its operation.
#[derive(Clone, Debug, Default)]
pub enum Naming {
    /// In its headers, or not at all.
    #[default]
    Optional,
    InHeaders,
    /// The status URL's start, and each field of the reply with the text that follows it.
    InBody(String, Vec<(Pointer, String)>),
}

impl FromStr for Naming {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Naming, &'static str> {
        const FORM: &str =
            "write the operation's URL with a field of the reply, as in '/tasks/{/taskUid}'";
        let field = |piece: &str| {
            let (pointer, after) = piece.split_once('}').filter(|_| piece.starts_with('/'))?;
            Some((pointer.parse().ok()?, after.into()))
        };
        match (
            text.trim().to_ascii_lowercase().as_str(),
            text.trim().split_once('{'),
        ) {
            ("true" | "1" | "yes" | "on", _) => Ok(Naming::InHeaders),
            ("false" | "0" | "no" | "off", _) => Ok(Naming::Optional),
            (_, None) => Err(FORM),
            (_, Some((start, rest))) => {
                let fields = rest.split('{').map(field).collect::<Option<_>>();
                Ok(Naming::InBody(start.into(), fields.ok_or(FORM)?))
            }
        }
    }
}

impl Naming {
    /// The status URL if it is under `base`, and whether that reports progress in its body.
    fn find(&self, exchange: &Exchange, from: &Url, base: &Base) -> Option<(Option<Url>, bool)> {
        let Naming::InBody(start, fields) = self else {
            let (location, by_body) = STATUS_HEADERS
                .into_iter()
                .find_map(|(name, by_body)| Some((exchange.header(name)?, by_body)))?;
            // The `Location` of a 201 is the finished thing itself.
            let is_running = exchange.status == 202 || (exchange.status == 201 && by_body);
            return is_running.then(|| (base.follow(from, location), by_body));
        };
        let mut url = start.clone();
        for (field, after) in fields {
            let value = json::scalar(
                &field
                    .first(&exchange.text)
                    .filter(|_| exchange.status == 202)?,
            )?;
            // A field at the very start is a URL itself.
            if url.is_empty() {
                url = base.follow(from, &value).map_or(value, String::from);
            } else {
                url.extend(utf8_percent_encode(&value, IN_A_SEGMENT));
            }
            url += after;
        }
        Some((base.resolve(&url).ok(), true))
    }
}

/// The API has taken the job, so it is not submitted again.
fn ended_badly(cause: impl Into<String>) -> Verdict {
    Verdict::failed(Fault::Rejected, cause.into()).reaching(Reach::Taken)
}

/// What a successful reply to the job's own request means.
pub fn after_submit(
    exchange: &Exchange,
    naming: &Naming,
    from: &Url,
    base: &Base,
    now: Time,
) -> Verdict {
    let (url, by_body) = match naming.find(exchange, from, base) {
        Some((Some(url), by_body)) => (url, by_body),
        Some((None, _)) => {
            return ended_badly("accepted, but its status URL is not under --base-url");
        }
        None if exchange.status != 202 || matches!(naming, Naming::Optional) => {
            return Verdict::Done;
        }
        None => {
            return ended_badly(
                "accepted, but the 202 names no operation; for an id in its body, write it as in --poll-202='/tasks/{/id}'",
            );
        }
    };
    let after = exchange
        .advice
        .retry_after
        .unwrap_or_default()
        .min(LONGEST_WAIT);
    Verdict::Next {
        step: Step {
            by_body,
            ..Step::to(url, now)
        },
        after,
    }
}

/// What a successful reply to a poll means.
pub fn after_poll(exchange: &Exchange, poll: &Step, deadline: Duration, now: Time) -> Verdict {
    let status = status(exchange, poll);
    if poll.by_body && status.is_none() && !exchange.is_whole {
        return ended_badly("the operation's reply is too long to find its `status` in");
    }
    let age = now - poll.since;
    match status.as_deref() {
        Some("succeeded") => return Verdict::Done,
        Some("failed") if poll.seat.is_some_and(|seat| seat.of > 1) => return Verdict::Split,
        Some(end @ ("failed" | "canceled" | "cancelled")) => {
            // The output has no secrets.
            let body = exchange.output.body.as_deref().unwrap_or_default();
            let error = ERROR
                .first(body)
                .map(|error| json::plain_text(&error))
                .unwrap_or_default();
            return ended_badly(with_reply(&format!("the operation ended as {end}"), &error));
        }
        None if exchange
            .flaw
            .as_ref()
            .is_some_and(|it| !matches!(it, Flaw::Lacks(_))) =>
        {
            return exchange.verdict();
        }
        None if !poll.by_body && exchange.status != 202 => return Verdict::Done,
        _ => {}
    }
    if age >= deadline {
        return ended_badly(format!(
            "still running after --poll-deadline {}",
            span(deadline)
        ));
    }
    let after = exchange
        .advice
        .retry_after
        .unwrap_or((age / 4).min(secs(60)))
        .clamp(secs(1), LONGEST_WAIT);
    Verdict::Next {
        step: poll.clone(),
        after: after.min(deadline - age),
    }
}

fn status(exchange: &Exchange, poll: &Step) -> Option<String> {
    let status = poll.by_body.then(|| STATUS.first(&exchange.text))??;
    Some(json::plain_text(&status).to_ascii_lowercase())
}
