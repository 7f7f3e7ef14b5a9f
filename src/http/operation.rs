//! Slow operations: a 202 with a status URL, which is polled until it ends.

use std::sync::LazyLock;
use std::time::Duration;

use url::Url;

use super::base::Base;
use super::exchange::Exchange;
use crate::engine::handler::Verdict;
use crate::model::fault::Fault;
use crate::model::json;
use crate::model::message::Step;
use crate::model::pointer::Pointer;
use crate::model::text::{excerpt, span};
use crate::model::time::{Time, secs};

/// In order of preference, with whether that URL reports progress in its body.
const STATUS_HEADERS: [(&str, bool); 3] = [
    ("azure-asyncoperation", true),
    ("operation-location", true),
    ("location", false),
];
static STATUS: LazyLock<Pointer> = LazyLock::new(|| "/status".parse().expect("it is a pointer"));
/// The longest that SQS delays a message.
const LONGEST_WAIT: Duration = secs(900);

/// What a successful reply to the job's own request means.
pub fn after_submit(exchange: &Exchange, from: &Url, base: &Base, now: Time) -> Verdict {
    let found = STATUS_HEADERS
        .into_iter()
        .find_map(|(name, by_body)| Some((exchange.header(name)?, by_body)));
    // The `Location` of a 201 is the finished thing itself.
    let Some((location, by_body)) =
        found.filter(|(_, by_body)| exchange.status == 202 || (exchange.status == 201 && *by_body))
    else {
        return Verdict::Done;
    };
    let Some(url) = base.follow(from, location) else {
        return Verdict::failed(
            Fault::Hopeless,
            "accepted, but its status URL is not under --base-url",
        );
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
    let status = poll
        .by_body
        .then(|| STATUS.first(&exchange.text))
        .flatten()
        .map(|status| json::plain_text(&status));
    if poll.by_body && status.is_none() && !exchange.is_whole {
        return Verdict::failed(
            Fault::Hopeless,
            "the operation's reply is too long to find its `status` in",
        );
    }
    let age = now - poll.since;
    match status.map(|status| status.to_ascii_lowercase()).as_deref() {
        Some("succeeded") => return Verdict::Done,
        Some(end @ ("failed" | "canceled" | "cancelled")) => {
            return Verdict::failed(
                Fault::Hopeless,
                format!("the operation ended as {}", excerpt(end, 20)),
            );
        }
        None if !poll.by_body && exchange.status != 202 => return Verdict::Done,
        _ => {}
    }
    if age >= deadline {
        return Verdict::failed(
            Fault::Hopeless,
            format!("still running after --poll-deadline {}", span(deadline)),
        );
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
