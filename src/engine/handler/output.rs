//! What came back from an attempt, as its result will show it.

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use tokio::sync::OwnedSemaphorePermit;

use crate::model::record::Saved;
use crate::model::secrets::Secrets;
use crate::model::time::Time;
use crate::model::tries::Try;

/// From `--max-body`.
#[derive(Clone, Copy, Debug)]
pub struct MaxBody {
    pub bytes: usize,
    /// Whether a longer body is cut and done, which only a user who gave the size can have meant.
    pub may_cut: bool,
}

impl Default for MaxBody {
    fn default() -> MaxBody {
        MaxBody {
            bytes: 8 << 20,
            may_cut: false,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Output {
    pub status: Option<u16>,
    pub took: Duration,
    pub body: Option<String>,
    /// Whether `body` is the Base64 of bytes that are not text.
    pub is_base64: bool,
    /// Set if it came through a redirect.
    pub final_url: Option<String>,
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

    /// The same for bytes that may not be text.
    pub fn of_bytes(status: Option<u16>, bytes: &[u8], most: usize, secrets: &Secrets) -> Output {
        // An unfinished last character may be only where the reading stopped.
        let is_text = str::from_utf8(bytes).map_or_else(
            |error| error.error_len().is_none() && bytes.len() > most,
            |_| true,
        );
        if is_text {
            return Output::new(status, &String::from_utf8_lossy(bytes), most, secrets);
        }
        let mut hidden = Vec::with_capacity(bytes.len());
        for chunk in bytes.utf8_chunks() {
            hidden.extend(secrets.scrub(chunk.valid().into()).as_bytes());
            hidden.extend(chunk.invalid());
        }
        let truncated = bytes.len() > most;
        let redacted = hidden != bytes;
        // The reading may have stopped inside a secret.
        if truncated {
            hidden.truncate(most.min(hidden.len().saturating_sub(secrets.overlap() - 1)));
        }
        Output {
            status,
            truncated,
            redacted,
            is_base64: true,
            body: Some(BASE64_STANDARD.encode(hidden)),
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

    pub fn has_2xx(&self) -> bool {
        self.status
            .is_some_and(|status| (200..300).contains(&status))
    }

    pub fn size(&self) -> usize {
        self.body.as_ref().map_or(0, String::len)
    }

    pub fn hide(&mut self, secrets: &Secrets) {
        if let Some(body) = &mut self.body {
            let hidden = secrets.scrub(body.clone());
            self.redacted |= hidden != *body;
            *body = hidden;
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
