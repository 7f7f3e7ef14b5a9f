//! What came back from an attempt, as its result will show it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;

use crate::model::record::Saved;
use crate::model::secrets::Secrets;
use crate::model::time::Time;
use crate::model::tries::Try;

const MANGLED: &str =
    "the reply is not text, so its bytes were changed; to keep it as a file, give --save";

#[derive(Clone, Debug, Default)]
pub struct Output {
    pub status: Option<u16>,
    pub took: Duration,
    pub body: Option<String>,
    /// What the API calls a request that did not pass.
    pub request_id: Option<String>,
    pub truncated: bool,
    /// Whether a secret was hidden in `body`.
    pub redacted: bool,
    pub warning: Option<&'static str>,
    /// Which page this is, if it is a good one.
    pub page: Option<u32>,
    pub saved: Option<Box<Saved>>,
    /// The memory that `body` is counted against.
    pub room: Option<Arc<OwnedSemaphorePermit>>,
}

impl Output {
    /// `text` without its secrets, cut at `most` bytes.
    pub fn new(status: Option<u16>, text: &str, most: usize, secrets: &Secrets) -> Output {
        let kept = &text[..secrets.safe_cut(text, most)];
        let body = secrets.scrub(kept.into());
        Output {
            status,
            truncated: text.len() > most,
            redacted: body != kept,

            body: Some(body).filter(|body| !body.is_empty()),
            ..Output::default()
        }
    }

    /// This is what came back from a try that did not end its job.
    pub fn as_try(&self, error: &str, at: Time) -> Try {
        Try::new(
            at,
            self.status,
            error,
            self.body.as_deref(),
            self.request_id.as_deref(),
        )
    }

    pub fn hide(&mut self, secrets: &Secrets) {
        if let Some(body) = &mut self.body {
            let hidden = secrets.scrub(body.clone());
            self.redacted |= hidden != *body;
            *body = hidden;
        }
    }

    /// Says so if the text came from bytes that were not all text.
    pub fn check_decoding(&mut self, had_errors: bool) {
        if had_errors && self.body.as_deref().is_some_and(is_mangled) {
            self.warning = Some(MANGLED);
        }
    }

    /// Keeps only the start, for a failure that may wait long for its ruling.
    pub fn shrink(&mut self) {
        if let Some(body) = self.body.as_mut().filter(|body| body.len() > SMALL) {
            *body = body[..body.floor_char_boundary(SMALL)].into();
            self.truncated = true;
        }
        self.room = None;
    }
}

/// Decoding marks what it could not read. A mark at the very end may be only a character that was cut.
fn is_mangled(text: &str) -> bool {
    text.trim_end_matches(char::REPLACEMENT_CHARACTER)
        .contains(char::REPLACEMENT_CHARACTER)
}

/// A reply this small never waits, and needs no counting.
pub const SMALL: usize = 16 << 10;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_part_of_a_secret_survives_an_echo_or_a_cut() {
        let mut secrets = Secrets::default();
        secrets.add("s3c/ret");
        assert_eq!(
            secrets.scrub(r"s3c/ret s3c\/ret".into()),
            "[hidden] [hidden]"
        );
        let cut = |most| {
            Output::new(None, "a s3c/ret b", most, &secrets)
                .body
                .unwrap()
        };
        assert_eq!(
            [2, 8, 9, 11].map(cut),
            ["a ", "a ", "a [hidden]", "a [hidden] b"]
        );
    }
}
