//! What a reply in a result means under other rules than it was judged by.

use super::flaw::{self, Success};
use super::rules::{Action, Rules};

/// A result keeps its cause only as text. These are in each cause that a rule gave.
const BY_A_RULE: [&str; 2] = [", matching --", " at --require "];

pub struct Stored<'a> {
    pub status: u16,
    pub text: &'a str,
    pub is_whole: bool,
    /// It is one job's answer in the reply to a bulk request.
    pub is_answer: bool,
    pub error: Option<&'a str>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Finding {
    Stands,
    Done,
    Dead(String),
    /// The rules read more of it than was kept.
    Unknown,
}

impl Stored<'_> {
    pub fn judge(&self, rules: &Rules) -> Finding {
        let Stored {
            status,
            text,
            is_whole,
            ..
        } = *self;
        if !is_whole && (rules.read_body(status) || rules.requires(status)) {
            return if self.error.is_some() {
                Finding::Stands
            } else {
                Finding::Unknown
            };
        }
        let action = rules.decide(status, text, is_whole);
        let objection = match action {
            Some(Action::Done) => None,
            Some(Action::Dead) => Some(", matching --dead-on".into()),
            Some(Action::Retry) => Some(", matching --retry-on".into()),
            Some(Action::Throttle) => Some(", matching --throttle-on".into()),
            Some(Action::Unauthorized) => Some(", matching --unauthorized-on".into()),
            None if (200..300).contains(&status) => {
                self.flaw(rules).map(|flaw| format!(", {flaw}"))
            }
            None => Some(String::new()),
        };
        let was_ruled = |error: &str| BY_A_RULE.iter().any(|mark| error.contains(mark));
        match (self.error, objection) {
            (None, Some(why)) => Finding::Dead(format!("HTTP {status}{why}")),
            (Some(error), None) if action.is_some() || was_ruled(error) => Finding::Done,
            _ => Finding::Stands,
        }
    }

    fn flaw(&self, rules: &Rules) -> Option<flaw::Flaw> {
        let Stored {
            status,
            text,
            is_whole,
            ..
        } = *self;
        // Its request may have asked for a web page, but one that is dead gets no such benefit of the doubt.
        let reply = Success {
            status,
            label: None,
            text,
            is_whole,
            accepts_html: self.error.is_none(),
        };
        let flaw = if self.is_answer {
            flaw::of_answer(text)
        } else {
            reply.flaw()
        };
        flaw.or_else(|| rules.lacking(status, text, is_whole))
    }
}
