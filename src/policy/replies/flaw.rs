//! Why a 2xx reply is no success, though no rule says so.

use std::fmt;

use mime::Mime;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use crate::model::cause::Kind;
use crate::model::fault::Fault;
use crate::model::json;
use crate::model::pointer::Pointer;
use crate::model::text::starts_in_any_case;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Flaw {
    /// The field at the top of its body that says so.
    SaysFailed(String),
    MultiStatus,
    WebPage,
    BrokenJson,
    Coding(String),
    TooLong,
    /// From `--require`.
    Lacks(Pointer),
}

/// A 2xx reply, as far as it has been read.
pub struct Success<'a> {
    pub status: u16,
    pub label: Option<&'a Mime>,
    pub text: &'a str,
    pub is_whole: bool,
    pub accepts_html: bool,
}

impl Success<'_> {
    pub fn flaw(&self) -> Option<Flaw> {
        if !self.accepts_html && is_web_page(self.label, self.text) {
            return Some(Flaw::WebPage);
        }
        let members = json::members(self.text);
        // A range of a JSON text is not meant to be whole.
        let must_be_json = self.is_whole && self.status != 206 && self.label.is_some_and(is_json);
        if members.is_err() && must_be_json && !is_whole_json(self.text) {
            return Some(Flaw::BrokenJson);
        }
        let said = members.ok().and_then(|members| first(members, says_failed));
        said.or((self.status == 207).then_some(Flaw::MultiStatus))
    }
}

/// For one job's answer in the reply to a bulk request.
pub fn of_answer(answer: &str) -> Option<Flaw> {
    let is_failure = |name: &str, value: &RawValue| {
        let is_bad_status = name == "status" && value.get().parse().is_ok_and(|it: u16| it >= 400);
        is_bad_status || says_failed(name, value)
    };
    first(json::members(answer).ok()?, is_failure)
}

fn first(members: json::Members, is_failure: impl Fn(&str, &RawValue) -> bool) -> Option<Flaw> {
    let found = members
        .into_iter()
        .find(|(name, value)| is_failure(name, value));
    found.map(|(name, _)| Flaw::SaysFailed(name))
}

fn says_failed(name: &str, value: &RawValue) -> bool {
    match name {
        "error" | "errors" => json::holds_something(value),
        "ok" | "success" => value.get() == "false",
        _ => false,
    }
}

/// None or several whole values pass too, since JSON Lines are often labelled as JSON.
fn is_whole_json(text: &str) -> bool {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    values.all(|value| value.is_ok())
}

pub fn is_json(label: &Mime) -> bool {
    label.subtype() == mime::JSON || label.suffix() == Some(mime::JSON)
}

/// Such as a sign-in or maintenance page. Some servers label everything so, so the text counts too.
pub fn is_web_page(label: Option<&Mime>, text: &str) -> bool {
    let text = text.trim_start();
    let starts = |start: &str| starts_in_any_case(text, start);
    let is_labelled = label.is_some_and(|label| label.subtype() == mime::HTML);
    starts("<!doctype html") || starts("<html") || (is_labelled && starts("<") && !starts("<?xml"))
}

impl Flaw {
    /// An unreadable reply may be readable the next time.
    pub fn fault(&self) -> Fault {
        match self {
            Flaw::SaysFailed(_) | Flaw::MultiStatus | Flaw::TooLong => Fault::Rejected,
            Flaw::WebPage | Flaw::BrokenJson | Flaw::Coding(_) | Flaw::Lacks(_) => Fault::Retry,
        }
    }

    pub fn kind(&self) -> Option<Kind> {
        matches!(self, Flaw::Lacks(_)).then_some(Kind::MissingField)
    }
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Flaw::SaysFailed(field) => write!(f, "whose `{field}` says that it failed"),
            Flaw::MultiStatus => write!(
                f,
                "which may hold failures; to take it as done, give --done-on 207"
            ),
            Flaw::WebPage => write!(
                f,
                "with a web page, perhaps to sign in at; to keep such pages, give -H 'Accept: text/html'"
            ),
            Flaw::BrokenJson => write!(f, "labelled as JSON, and not whole JSON"),
            Flaw::Coding(coding) => write!(
                f,
                "unreadable, since it is in `{coding}`, which was not asked for"
            ),
            Flaw::TooLong => write!(f, "longer than --max-body; give a larger one, or --save"),
            Flaw::Lacks(field) => write!(f, "with nothing at --require {field}"),
        }
    }
}
