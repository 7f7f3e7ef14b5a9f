//! What a page's body says.

use std::collections::BTreeSet;

use serde_json::value::RawValue;

use crate::engine::handler::Verdict;
use crate::http::exchange::Exchange;
use crate::model::fault::Fault;
use crate::model::json;
use crate::model::pointer::{Found, Pointer};

pub const TOO_LONG: &str =
    "the page is too long to keep whole; ask for smaller pages, or raise --max-body";
const UNREADABLE: &str = "the reply is not JSON, so the next page cannot be found";
const FIELD_BYTES: usize = 1 << 10;
const NOTHING: [&str; 5] = ["null", "false", "\"\"", "[]", "{}"];

/// A value that is missing must not be taken for the end, unless the whole reply was read.
pub fn find<'a>(place: &Pointer, exchange: &'a Exchange) -> Result<Option<Found<'a>>, Verdict> {
    let mut found = None;
    let is_json = place.each(&exchange.text, |value| _ = found.get_or_insert(value));
    match &found {
        // A cut may have fallen inside a number.
        Some(value) if is_json || !exchange.text.ends_with(value.get()) => Ok(found),
        None if is_json && exchange.is_whole => Ok(None),
        _ if exchange.is_whole => Err(Verdict::failed(Fault::Retry, UNREADABLE)),
        _ => Err(Verdict::failed(Fault::Rejected, TOO_LONG)),
    }
}

/// The field at `place` as a yes or a no, which may be written as a number or in quotes.
pub fn flag(place: Option<&Pointer>, exchange: &Exchange) -> Result<Option<bool>, Verdict> {
    let value = place
        .map(|place| find(place, exchange))
        .transpose()?
        .flatten();
    let text = value
        .as_deref()
        .and_then(json::scalar)
        .unwrap_or_default()
        .to_ascii_lowercase();
    Ok(text
        .parse()
        .ok()
        .or_else(|| text.parse().ok().map(|number: u64| number > 0)))
}

pub fn is_nothing(value: &RawValue) -> bool {
    NOTHING.contains(&value.get())
}

/// The names at the top of a page, with those of the `earlier` pages. `None` if they would not fit in a stamp.
pub fn fields(json: &str, earlier: &BTreeSet<String>) -> Option<BTreeSet<String>> {
    let names = json::members(json)
        .unwrap_or_default()
        .into_iter()
        .map(|(name, _)| name);
    let all: BTreeSet<_> = names.chain(earlier.iter().cloned()).collect();
    (all.iter().map(|name| name.len() + 3).sum::<usize>() <= FIELD_BYTES).then_some(all)
}

/// Whether there is an array, even an empty one, within `depth` objects.
pub fn holds_a_list(json: &str, depth: usize) -> bool {
    let members = json::members(json).unwrap_or_default();
    json.trim_start().starts_with('[')
        || (depth > 0
            && members
                .iter()
                .any(|(_, value)| holds_a_list(value.get(), depth - 1)))
}

/// Whether there is an array with something in it, within `depth` objects.
pub fn holds_items(json: &str, depth: usize) -> bool {
    match json::members(json) {
        Ok(members) => {
            depth > 0
                && members
                    .iter()
                    .any(|(_, value)| holds_items(value.get(), depth - 1))
        }
        Err(_) => json::elements(json).is_ok_and(|elements| !elements.is_empty()),
    }
}
