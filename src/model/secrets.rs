//! Keeps credentials out of results, logs and dead letters, even when an API echoes them.

use std::borrow::Cow;
use std::ops::Range;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::HeaderMap;
use percent_encoding::percent_decode_str;
use serde_json::value::RawValue;
use url::Url;

use super::job::MOST_HEADERS;
use super::json;
use crate::model::envelope::Envelope;
use crate::model::spelling;

pub const HIDDEN: &str = "[hidden]";
/// Anything shorter would match ordinary text, and is no secret worth the name.
const SHORTEST: usize = 5;
/// A value from the environment this long is taken for a secret, whatever it is called.
const LONG_ENOUGH: usize = 16;
const TELLING_WORDS: [&str; 9] = [
    "auth",
    "token",
    "secret",
    "key",
    "password",
    "passwd",
    "cookie",
    "credential",
    "signature",
];

/// These hold a telling word, and name no secret.
const HARMLESS_WORDS: [&str; 14] = [
    "author",
    "keyword",
    "idempotencykey",
    "partitionkey",
    "routingkey",
    "rowkey",
    "sortkey",
    "shardkey",
    "orderingkey",
    "cachekey",
    "objectkey",
    "projectkey",
    "pagetoken",
    "maxtokens",
];

/// A name that ends in one of these can mean nothing but a secret.
const SURE_ENDINGS: [&str; 19] = [
    "auth",
    "authorization",
    "cookie",
    "password",
    "passwd",
    "secret",
    "apikey",
    "accesskey",
    "authkey",
    "secretkey",
    "privatekey",
    "subscriptionkey",
    "accesstoken",
    "apitoken",
    "authtoken",
    "privatetoken",
    "refreshtoken",
    "securitytoken",
    "sessiontoken",
];

#[derive(Clone, Debug, Default)]
pub struct Secrets {
    values: Vec<String>,
    /// From `--not-secret`, in lower case.
    exempt: Vec<String>,
}

impl Secrets {
    /// `names` are headers, parameters and variables that hold no secret, whatever they look like.
    pub fn except(names: &[String]) -> Secrets {
        Secrets {
            values: Vec::new(),
            exempt: names
                .iter()
                .map(|name| name.trim().to_ascii_lowercase())
                .collect(),
        }
    }

    /// Whether a header, parameter or variable of this name holds a secret.
    pub fn is_named(&self, name: &str) -> bool {
        let letters = name
            .to_ascii_lowercase()
            .replace(['-', '_'], "")
            .replace("authoriz", "auth");
        let rest = HARMLESS_WORDS
            .iter()
            .fold(letters, |rest, word| rest.replace(word, " "));
        TELLING_WORDS.iter().any(|word| rest.contains(word)) && !self.is_exempt(name)
    }

    fn is_exempt(&self, name: &str) -> bool {
        self.exempt
            .iter()
            .any(|exempt| exempt.eq_ignore_ascii_case(name))
    }

    /// `url` without the values of parameters that are named like secrets.
    pub fn hidden_in_query(&self, url: &str) -> String {
        let Some((path, query)) = url.split_once('?') else {
            return url.into();
        };
        let hide = |pair: &str| match pair.split_once('=') {
            Some((name, _)) if self.is_named(name) => format!("{name}={HIDDEN}"),
            _ => pair.into(),
        };
        format!(
            "{path}?{}",
            query.split('&').map(hide).collect::<Vec<_>>().join("&")
        )
    }

    pub fn add(&mut self, secret: &str) {
        let secret = secret.trim();
        if secret.len() >= SHORTEST && !self.values.iter().any(|known| known == secret) {
            self.values.push(secret.into());
        }
    }

    pub fn add_all(&mut self, other: &Secrets) {
        other.values.iter().for_each(|secret| self.add(secret));
    }

    /// These, and any that a job carries in its own headers and URL. A row's `issueKey` is data, which a reply must keep.
    pub fn with_job(&self, job: &str) -> Cow<'_, Secrets> {
        let mut secrets = Cow::Borrowed(self);
        for (_, secret) in self
            .in_job(job)
            .iter()
            .filter(|(name, _)| can_only_be_secret(name))
        {
            secrets.to_mut().add(secret);
        }
        secrets
    }

    /// A stored job, fit to show, even if it is inside an envelope.
    pub fn hidden_in_job(job: &str) -> String {
        let opened = [Envelope::Sns, Envelope::Eventbridge].map(|envelope| {
            envelope
                .open(job)
                .map(|contents| contents.body)
                .unwrap_or_default()
        });
        let mut secrets = Secrets::default();
        for job in opened.iter().map(String::as_str).chain([job]) {
            for (_, secret) in secrets.in_job(job) {
                secrets.add(&secret);
            }
        }
        secrets.scrub(job.into())
    }

    /// Each secret in a job's headers and URL, with its name.
    fn in_job(&self, job: &str) -> Vec<(String, String)> {
        let Ok(members) = json::members(job) else {
            return self.in_url(job);
        };
        let mut found = Vec::new();
        for (member, value) in members {
            let named = || {
                let pairs = json::members(value.get()).unwrap_or_default().into_iter();
                pairs
                    .filter(|(name, _)| self.is_named(name))
                    .map(|(name, value)| (name, json::plain_text(value)))
            };
            match member.as_str() {
                "url" => found.extend(self.in_url(&json::plain_text(value))),
                "query" => found.extend(named()),
                "headers" => {
                    for (name, value) in named().take(MOST_HEADERS) {
                        found
                            .extend(credentials(&name, &value).map(|it| (name.clone(), it.into())));
                    }
                }
                _ => {}
            }
        }
        found
    }

    fn in_url(&self, url: &str) -> Vec<(String, String)> {
        let query = url.split_once('?').map_or("", |(_, query)| query);
        let pairs = query
            .split('&')
            .filter_map(|pair| pair.split_once('='))
            .filter(|(name, _)| self.is_named(name));
        pairs
            .map(|(name, value)| {
                (
                    name.into(),
                    percent_decode_str(value).decode_utf8_lossy().into(),
                )
            })
            .collect()
    }

    pub fn add_named(&mut self, name: &str, value: &str) {
        if self.is_named(name) {
            self.add(value);
        }
    }

    /// Whether a variable that is read into a request holds a secret.
    pub fn is_variable(&self, name: &str, value: &str) -> bool {
        self.is_named(name) || (value.len() >= LONG_ENOUGH && !self.is_exempt(name))
    }

    pub fn add_variable(&mut self, name: &str, value: &str) {
        if self.is_variable(name, value) {
            self.add(value);
        }
    }

    pub fn add_headers(&mut self, headers: &HeaderMap) {
        for (name, value) in headers {
            if self.is_named(name.as_str()) {
                let value = String::from_utf8_lossy(value.as_bytes());
                credentials(name.as_str(), &value).for_each(|secret| self.add(secret));
                self.add_decoded(&value);
            }
        }
    }

    /// An API may echo what it has decoded of `Basic`. Many take a key as the name, with no real password.
    fn add_decoded(&mut self, header: &str) {
        let encoded = header
            .split_once(' ')
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"));
        let Some(Ok(pair)) = encoded.map(|(_, encoded)| BASE64_STANDARD.decode(encoded.trim()))
        else {
            return;
        };
        let pair = String::from_utf8_lossy(&pair);
        let (name, password) = pair.split_once(':').unwrap_or((&pair, ""));
        self.add(password);
        if password.len() < SHORTEST || (name.len() >= LONG_ENOUGH && !name.contains('@')) {
            self.add(name);
        }
    }

    /// Those of `read` that are in `url`, but for its host: hiding that would spoil every link in a reply.
    pub fn add_in_url(&mut self, read: &Secrets, url: &Url) {
        let host = url.host_str().unwrap_or_default();
        for secret in &read.values {
            let lowered = secret.to_lowercase();
            if lowered.contains(host) {
                let segments = url.path_segments().into_iter().flatten();
                segments
                    .filter(|it| it.len() >= LONG_ENOUGH && secret.contains(it))
                    .for_each(|it| self.add(it));
            } else if !host.contains(&lowered) {
                self.add(secret);
            }
        }
    }

    /// A job's `meta` is its row, which may hold the key that one of its headers was made of.
    pub fn hidden_in_meta(&self, job: &str, meta: Box<RawValue>) -> Box<RawValue> {
        let own = Secrets {
            values: Vec::new(),
            exempt: self.exempt.clone(),
        };
        let own = own.with_job(job);
        if own.are_in(meta.get()) {
            json::raw_or_string(&own.scrub(meta.get().into()))
        } else {
            meta
        }
    }

    /// Those of this process's environment, which a command inherits and may print.
    pub fn add_environment(&mut self) {
        for (name, value) in std::env::vars_os() {
            let value = value.to_string_lossy();
            // A path, as in SSH_AUTH_SOCK, only says where a secret is.
            if self.is_named(&name.to_string_lossy()) && value.len() >= 8 && !value.starts_with('/')
            {
                self.add(&value);
            }
        }
    }

    pub fn scrub(&self, text: String) -> String {
        let places = self.places(&text);
        if places.is_empty() {
            return text;
        }
        let mut scrubbed = String::with_capacity(text.len());
        let mut shown_from = 0;
        for place in places {
            scrubbed.extend([&text[shown_from..place.start], HIDDEN]);
            shown_from = place.end;
        }
        scrubbed + &text[shown_from..]
    }

    pub fn are_in(&self, text: &str) -> bool {
        !self.places(text).is_empty()
    }

    /// In order. Secrets that overlap make one place, so that no part of either is left.
    fn places(&self, text: &str) -> Vec<Range<usize>> {
        let mut places: Vec<_> = self
            .values
            .iter()
            .flat_map(|secret| spelling::places(text, secret))
            .collect();
        places.sort_by_key(|place| place.start);
        places.dedup_by(|next, last| {
            let overlaps = next.start < last.end;
            if overlaps {
                last.end = last.end.max(next.end);
            }
            overlaps
        });
        places
    }

    /// How many bytes past a limit to read, to tell that there is more and to catch a secret on the edge.
    pub fn overlap(&self) -> usize {
        self.values.iter().map(String::len).max().unwrap_or(0) * spelling::WIDEST + 1
    }

    /// Where to cut `text` so that at most `most` bytes are left, and no secret is cut in two.
    pub fn safe_cut(&self, text: &str, most: usize) -> usize {
        let most = text.floor_char_boundary(most);
        if most == text.len() {
            return most;
        }
        let near = &text[..text.floor_char_boundary(most + self.overlap())];
        let straddling = self
            .places(near)
            .into_iter()
            .find(|place| place.contains(&most));
        straddling.map_or(most, |place| place.start)
    }
}

fn can_only_be_secret(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    // An `X-` header is never a row's data, if it is named as a token.
    let is_token_header = name.starts_with("x-") && name.ends_with("token");
    let letters = name.replace(['-', '_'], "");
    is_token_header || SURE_ENDINGS.iter().any(|ending| letters.ends_with(ending))
}

/// Each cookie without its name, or a credential without its scheme, as in `Bearer TOKEN`.
fn credentials<'a>(header: &str, value: &'a str) -> impl Iterator<Item = &'a str> + use<'a> {
    let lead = if header.eq_ignore_ascii_case("cookie") {
        '='
    } else {
        ' '
    };
    value.trim().split("; ").map(move |part| {
        part.split_once(lead)
            .map_or(part, |(_, credential)| credential)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_are_known_by_their_names() {
        let headers = [
            ("cookie", "a=first1; b=second"),
            ("x-api-key", "third3"),
            ("x-author", "Aiko Sato"),
        ];
        let mut secrets = Secrets::default();
        secrets.add_headers(
            &headers
                .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
                .into_iter()
                .collect(),
        );
        assert_eq!(
            secrets.scrub("first1 second third3 Aiko Sato".into()),
            "[hidden] [hidden] [hidden] Aiko Sato"
        );
    }

    #[test]
    fn secrets_that_overlap_leave_no_part() {
        let mut secrets = Secrets::default();
        ["abcde", "abcde-fgh", "fgh-ijk"]
            .iter()
            .for_each(|secret| secrets.add(secret));
        assert_eq!(
            secrets.scrub("<abcde-fgh-ijk> abcde".into()),
            "<[hidden]> [hidden]"
        );
        assert_eq!(secrets.safe_cut(r"<\u0061bcde>", 9), 1);
    }
}
