//! One HTTP exchange and its meaning, for the API and for the user's app alike.

use std::io;
use std::sync::Arc;

use async_compression::tokio::bufread::GzipDecoder;
use encoding_rs::{Encoding, UTF_8};
use http::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_TYPE, RANGE, USER_AGENT};
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Body as _;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt};
use tokio::time::Instant;
use tokio_util::io::StreamReader;
use url::Url;

use super::AGENT;
use super::credentials::{self, Credentials, Keys, Lack};
use super::hosts::Hosts;
use super::room::{Read, Room};
use super::tls::Tls;
use crate::engine::clock::Clock;
use crate::engine::connection::{Body, Connection, Lost, Pool, whole_body};
use crate::engine::handler::{Attempt, Hop, Output, Readiness, Reply, SMALL, Verdict};
use crate::model::cause::{Cause, Kind, Misconfiguration};
use crate::model::fault::{Failure, Fault};
use crate::model::pointer::Pointer;
use crate::model::secrets::Secrets;
use crate::model::tenant::{Owner, Tenant};
use crate::model::text::{excerpt, with_reply};
use crate::policy::replies::advice::Advice;
use crate::policy::replies::meaning::{Meaning, classify};
use crate::policy::replies::rules::{Action, Rules};
use crate::policy::tokens;

/// This much of any body is read, however small `--max-body` is.
const ALWAYS_READ: usize = 64 << 10;
/// This much is read where the body decides what the reply means.
const READ_TO_DECIDE: usize = 8 << 20;
const UNDECIDED: &str =
    "the reply was too long to read to its end, so a rule about its body may have missed";
/// Where well-known APIs and gateways name a request, the API's own name first.
const REQUEST_IDS: [&str; 9] = [
    "x-request-id",
    "request-id",
    "x-github-request-id",
    "x-hubspot-correlation-id",
    "x-slack-req-id",
    "x-ms-request-id",
    "x-amzn-requestid",
    "x-amz-request-id",
    "x-correlation-id",
];
/// nginx finishes the handshake with a client whose certificate it refuses, and answers with one of these pages.
const NO_CERTIFICATE: [&str; 2] = [
    "<title>400 No required SSL certificate was sent</title>",
    "<title>400 The SSL certificate error</title>",
];
/// How often in a row a request may be turned away before it counts as a failure.
const MOST_UNSENT: u32 = 10;

#[derive(Clone, Default)]
pub struct Settings {
    pub credentials: credentials::Settings,
    pub tls: Tls,
    pub rules: Rules,
    pub max_body: usize,
    /// The most requests open at once.
    pub slots: usize,
    /// Whether a good reply's body is left to be streamed, and not kept for its result.
    pub streams: bool,
    /// From `--cost tokens`.
    pub counts_tokens: bool,
}

pub struct Wire {
    pub hosts: Hosts,
    pub settings: Settings,
    pub credentials: Credentials,
    pub clock: Clock,
    room: Room,
}

pub struct Request {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Option<String>,
    pub purpose: Purpose,
}

/// What the reply's body is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Result,
    /// The caller looks into it too.
    Inspection,
    /// A file that is named as zipped. Servers label a stored one as if they had zipped it for the way.
    Archive,
}

/// A reply, read.
pub struct Exchange<'a> {
    pub status: u16,
    pub headers: HeaderMap,
    pub advice: Advice,
    pub meaning: Meaning,
    /// Often more than the output holds, and with its secrets.
    pub text: String,
    pub is_whole: bool,
    /// The start of a throttle's body, fit to show.
    refusal: String,
    /// What `--require` asks for and it does not have.
    lacking: Option<&'a Pointer>,
    pub output: Output,
    /// With `streams`, the whole of a 2xx body.
    pub stream: Option<Stream>,
    _room: Read<'a>,
}

type Reader = Box<dyn AsyncRead + Send + Sync + Unpin>;

pub struct Stream {
    pub body: Reader,
    /// To be finished once the body has been read.
    pub connection: Connection,
}

impl Wire {
    pub fn new(hosts: Hosts, settings: Settings, clock: Clock) -> anyhow::Result<Wire> {
        let credentials = Credentials::new(settings.credentials.clone(), clock.clone())?;
        Ok(Wire {
            hosts,
            settings,
            credentials,
            clock,
            room: Room::new(),
        })
    }

    /// `None` while the tenant's host is unknown.
    pub fn pool(&self, tenant: Option<&Tenant>) -> Option<Arc<Pool>> {
        let pools = match &self.hosts {
            Hosts::One(pool) => return Some(pool.clone()),
            Hosts::Varying(pools) => pools,
        };
        pools.sweep();
        let is_known = tenant.is_some() || !self.hosts.are_per_tenant();
        pools.get(is_known.then(|| self.credentials.base(tenant))??.url())
    }

    /// A tenant's own host is dialed before its turn, so that no other tenant waits for that.
    pub fn readiness(&self, tenant: Option<&Tenant>) -> Result<Readiness, Failure> {
        let of_keys = self.credentials.readiness(tenant)?;
        let lacks_a_link = self.own_pool(tenant).is_some_and(|pool| !pool.is_ready());
        Ok(if lacks_a_link {
            Readiness::Missing
        } else {
            of_keys
        })
    }

    pub async fn prepare(&self, tenant: Option<&Tenant>) {
        self.credentials.fetch(tenant, &Keys::default()).await;
        if let Some(pool) = self.own_pool(tenant) {
            pool.prepare().await;
        }
    }

    fn own_pool(&self, tenant: Option<&Tenant>) -> Option<Arc<Pool>> {
        self.hosts.are_per_tenant().then(|| self.pool(tenant))?
    }

    pub async fn keys(
        &self,
        tenant: Option<&Tenant>,
        hop: &Hop,
        connection: Connection,
    ) -> Result<(Arc<Keys>, Connection), Verdict> {
        match self.credentials.keys(tenant) {
            // The permit would be stale by the time they came, so the request takes another.
            Err(Lack::Unfetched) if !hop.has_new_keys => {
                drop(connection);
                self.credentials.fetch(tenant, &Keys::default()).await;
                Err(Verdict::Again(Hop {
                    has_new_keys: true,
                    ..hop.clone()
                }))
            }
            Err(lack) => Err(lack.into_refusal().into()),
            // Its host has changed since the connection was taken, and the old one must not see these keys.
            Ok(_)
                if !self
                    .pool(tenant)
                    .is_some_and(|pool| connection.is_from(&pool)) =>
            {
                Err(after_loss(
                    Lost::Unsent("its host changed".into()),
                    hop,
                    &Secrets::default(),
                ))
            }
            Ok(keys) => Ok((keys, connection)),
        }
    }

    /// After a 401, fetches the keys again. Has a verdict if they have changed, or are gone.
    pub async fn after_denial(
        &self,
        meaning: Meaning,
        tenant: Option<&Tenant>,
        used: &Keys,
        hop: &Hop,
    ) -> Option<Verdict> {
        if meaning != Meaning::Failed(Fault::Unauthorized) || hop.has_new_keys {
            return None;
        }
        self.credentials.fetch(tenant, used).await;
        match self.credentials.keys(tenant) {
            Ok(keys) => keys.differ_from(used).then(|| {
                Verdict::Again(Hop {
                    has_new_keys: true,
                    ..hop.clone()
                })
            }),
            Err(lack) => Some(lack.into_refusal().into()),
        }
    }

    pub async fn exchange(
        &self,
        request: Request,
        mut connection: Connection,
        attempt: &Attempt,
        secrets: &Secrets,
    ) -> Result<Exchange<'_>, Verdict> {
        let purpose = request.purpose;
        let sent = connection.send(outgoing(request)?).await;
        let response = sent.map_err(|lost| after_loss(lost, &attempt.hop, secrets))?;
        self.read(
            response,
            connection,
            &attempt.job().tenant,
            purpose,
            secrets,
        )
        .await
    }

    /// Reads as much of a reply as its meaning and its result need.
    pub async fn read(
        &self,
        response: Response<Body>,
        connection: Connection,
        owner: &Owner,
        purpose: Purpose,
        secrets: &Secrets,
    ) -> Result<Exchange<'_>, Verdict> {
        let (head, body) = response.into_parts();
        let status = head.status.as_u16();
        let Settings {
            rules,
            max_body,
            streams,
            ..
        } = &self.settings;
        let streams = *streams && head.status.is_success();
        let is_ruled_by_body = rules.read_body(status);
        let must_be_read =
            purpose == Purpose::Inspection || is_ruled_by_body || rules.requires(status);
        if must_be_read && body.size_hint().exact() != Some(0) {
            check_coding(&head.headers, secrets)?;
        }
        let most = match (must_be_read, streams) {
            (true, _) => READ_TO_DECIDE.max(*max_body) + secrets.overlap(),
            (false, false) => ALWAYS_READ.max(*max_body) + secrets.overlap(),
            (false, true) => SMALL,
        };
        let broke = |error: io::Error| {
            failed(
                Fault::Error,
                "the reply broke off",
                &error.to_string().into(),
                secrets,
            )
        };
        let (mut body, length) =
            unzipped(&head.headers, body, streams && purpose == Purpose::Archive)
                .await
                .map_err(broke)?;
        let mut read = self
            .room
            .read(owner.clone(), &mut body, length, most)
            .await
            .map_err(broke)?;
        let is_whole = read.is_whole;
        let bytes = std::mem::take(&mut read.bytes);
        let mut stream = None;
        if streams {
            stream = Some(Stream {
                body: Box::new(AsyncReadExt::chain(io::Cursor::new(bytes.clone()), body)),
                connection,
            });
        } else if is_whole {
            connection.finish().await;
        } else {
            drop((body, connection));
        }
        // A byte-order mark overrides the label.
        let (text, _, had_errors) = encoding(&head.headers).decode(&bytes);
        let text = text.into_owned();
        drop(bytes);
        let advice = Advice::read(&head.headers, self.clock.now()).or_in_body(status, &text);
        let action = rules.decide(status, &text, is_whole);
        let meaning = classify(status, advice, action);
        let lacking = rules
            .lacking(status, &text, is_whole)
            .filter(|_| action.is_none());
        let kept = if streams {
            SMALL.min(*max_body)
        } else {
            *max_body
        };
        let mut output = Output::new(Some(status), &text, kept, secrets);
        output.truncated |= !is_whole;
        output.warning = (is_ruled_by_body && !is_whole && !rules.matches_body(status, &text))
            .then_some(UNDECIDED);
        output.check_decoding(had_errors);
        if meaning != Meaning::Done || lacking.is_some() {
            let id = REQUEST_IDS
                .iter()
                .find_map(|name| head.headers.get(*name)?.to_str().ok());
            output.request_id = id.map(|id| secrets.scrub(id.into()));
        }
        output.room = self
            .room
            .keep(output.body.as_ref().map_or(0, String::len))
            .await;
        let refusal = match meaning {
            Meaning::Throttled(_) => secrets.scrub(text[..secrets.safe_cut(&text, 1000)].into()),
            _ => String::new(),
        };
        Ok(Exchange {
            status,
            headers: head.headers,
            advice,
            meaning,
            text,
            is_whole,
            refusal,
            lacking,
            output,
            stream,
            _room: read,
        })
    }

    /// Adds the keys to `request`, and makes no more of the reply than its status and the rules say.
    pub async fn plain_exchange(
        &self,
        mut request: Request,
        connection: Connection,
        attempt: &Attempt,
    ) -> Result<Reply, Verdict> {
        let tenant = &attempt.job().tenant;
        let hop = &attempt.hop;
        let (keys, connection) = self.keys(tenant.as_ref(), hop, connection).await?;
        request.headers.extend(keys.headers.clone());
        let exchange = self
            .exchange(request, connection, attempt, &keys.secrets)
            .await?;
        let verdict = self
            .after_denial(exchange.meaning, tenant.as_ref(), &keys, hop)
            .await;
        let verdict = verdict.unwrap_or_else(|| exchange.verdict());
        Ok(exchange.reply(verdict))
    }
}

/// Takes any coding that we cannot undo out of what a request asks for.
pub fn ask_only_for_gzip(headers: &mut HeaderMap) {
    let names_gzip = |value: &HeaderValue| {
        value.to_str().is_ok_and(|list| {
            list.split(',')
                .any(|coding| coding.trim().eq_ignore_ascii_case("gzip"))
        })
    };
    if headers.contains_key(ACCEPT_ENCODING) {
        let coding = if headers.get_all(ACCEPT_ENCODING).iter().any(names_gzip) {
            "gzip"
        } else {
            "identity"
        };
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static(coding));
    }
}

/// Some servers put a character set in that header, so only real codings count.
pub fn check_coding(headers: &HeaderMap, secrets: &Secrets) -> Result<(), Verdict> {
    let lines = headers
        .get_all(CONTENT_ENCODING)
        .iter()
        .filter_map(|line| line.to_str().ok());
    let is_foreign = |coding: &&str| {
        ["br", "deflate", "zstd", "compress"]
            .iter()
            .any(|it| coding.eq_ignore_ascii_case(it))
    };
    match lines
        .flat_map(|line| line.split(','))
        .map(str::trim)
        .find(is_foreign)
    {
        Some(coding) => Err(failed(
            Fault::Error,
            "the reply is unreadable",
            &format!("it is in `{coding}`, which was not asked for").into(),
            secrets,
        )),
        None => Ok(()),
    }
}

/// The body, and its length if that is known.
async fn unzipped(
    headers: &HeaderMap,
    body: Body,
    stays_zipped: bool,
) -> io::Result<(Reader, Option<usize>)> {
    let length = body.size_hint().exact().map(|length| length as usize);
    let mut body = StreamReader::new(body.into_data_stream());
    let is_zipped = headers
        .get(CONTENT_ENCODING)
        .is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"gzip"));
    // The reply to a HEAD has the header and no body.
    if !is_zipped || stays_zipped || body.fill_buf().await?.is_empty() {
        return Ok((Box::new(body), length));
    }
    let mut unzipped = GzipDecoder::new(body);
    unzipped.multiple_members(true);
    Ok((Box::new(unzipped), None))
}

fn outgoing(
    Request {
        method,
        url,
        mut headers,
        body,
        purpose,
    }: Request,
) -> Result<http::Request<Body>, Verdict> {
    headers
        .entry(USER_AGENT)
        .or_insert(HeaderValue::from_static(AGENT));
    headers
        .entry(ACCEPT)
        .or_insert(HeaderValue::from_static("*/*"));
    ask_only_for_gzip(&mut headers);
    // A range of a zipped body could not be unzipped, and an archive must not be zipped twice.
    if !headers.contains_key(RANGE) && purpose != Purpose::Archive {
        headers
            .entry(ACCEPT_ENCODING)
            .or_insert(HeaderValue::from_static("gzip"));
    }
    let mut request = http::Request::new(whole_body(body.unwrap_or_default()));
    *request.method_mut() = method;
    *request.headers_mut() = headers;
    let unfit =
        |error| Verdict::failed(Fault::Hopeless, format!("cannot make the request: {error}"));
    *request.uri_mut() = String::from(url).try_into().map_err(unfit)?;
    Ok(request)
}

fn encoding(headers: &HeaderMap) -> &'static Encoding {
    let labelled = || {
        let kind: mime::Mime = headers.get(CONTENT_TYPE)?.to_str().ok()?.parse().ok()?;
        Encoding::for_label(kind.get_param(mime::CHARSET)?.as_str().as_bytes())
    };
    labelled().unwrap_or(UTF_8)
}

pub fn after_loss(lost: Lost, hop: &Hop, secrets: &Secrets) -> Verdict {
    match lost {
        Lost::Unsent(_) if hop.unsent < MOST_UNSENT => Verdict::Again(Hop {
            unsent: hop.unsent + 1,
            ..hop.clone()
        }),
        Lost::Stale(_) if hop.stale_at.is_none() && !hop.was_lost_twice => Verdict::Again(Hop {
            stale_at: Some(Instant::now()),
            ..hop.clone()
        }),

        Lost::Garbled(why) => failed(Fault::Error, "the reply is unreadable", &why, secrets),
        Lost::Unsent(why) | Lost::Stale(why) | Lost::Closed(why) => {
            failed(Fault::Unavailable, "no reply", &why, secrets)
        }
    }
}

fn failed(fault: Fault, what: &str, cause: &Cause, secrets: &Secrets) -> Verdict {
    let shown = |why: &str| excerpt(&secrets.scrub(format!("{what}: {why}")), 200);
    Verdict::failed(fault, cause.reworded(shown))
}

impl Exchange<'_> {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// Such as a sign-in or maintenance page. Some servers label everything so, so the text counts too.
    pub fn is_web_page(&self) -> bool {
        let start = self.text.trim_start();
        let start = start[..start.floor_char_boundary(14)].to_ascii_lowercase();
        let is_labelled = self
            .header("content-type")
            .is_some_and(|kind| kind.to_ascii_lowercase().starts_with("text/html"));
        start == "<!doctype html"
            || start.starts_with("<html")
            || (is_labelled && start.starts_with('<') && !start.starts_with("<?xml"))
    }

    /// What the reply means where nothing more is made of it.
    pub fn verdict(&self) -> Verdict {
        self.verdict_of(self.meaning, self.lacking, &self.refusal)
    }

    /// What one job's `part` of a reply that passed means, by the same rules. `shown` has no secrets.
    pub fn verdict_on_part(&self, part: &str, rules: &Rules, shown: Option<&str>) -> Verdict {
        let action = rules.decide(self.status, part, true);
        let lacking = rules
            .lacking(self.status, part, true)
            .filter(|_| action.is_none());
        let meaning = classify(self.status, self.advice, action.or(Some(Action::Done)));
        self.verdict_of(meaning, lacking, shown.unwrap_or_default())
    }

    fn verdict_of(&self, meaning: Meaning, lacking: Option<&Pointer>, refusal: &str) -> Verdict {
        match meaning {
            // The API has answered, so no run of these is an outage.
            Meaning::Done => lacking.map_or(Verdict::Done, |field| {
                let text = format!("{}, with nothing at --require {field}", self.status_line());
                Verdict::failed(Fault::Retry, Cause::new(Kind::MissingField, text))
            }),
            Meaning::Throttled(advice) => Verdict::Throttled {
                advice,
                cause: Cause {
                    kind: tokens::are_spent(&self.headers, &self.text).then_some(Kind::OutOfTokens),
                    text: with_reply(&self.status_line(), refusal),
                },
            },
            Meaning::Redirect => Verdict::failed(
                Fault::Rejected,
                self.status_line() + ", which is not followed",
            ),
            Meaning::Retry => {
                Verdict::failed(Fault::Error, self.status_line() + ", matching --retry-on")
            }
            Meaning::Failed(Fault::Hopeless) => {
                Verdict::failed(Fault::Hopeless, self.status_line() + ", matching --dead-on")
            }
            Meaning::Failed(Fault::Unauthorized) if self.status != 401 => Verdict::failed(
                Fault::Unauthorized,
                self.status_line() + ", matching --unauthorized-on",
            ),
            Meaning::Failed(fault) => Verdict::failed(
                fault,
                Cause {
                    kind: self.misconfiguration().map(Kind::Connection),
                    text: self.status_line(),
                },
            ),
        }
    }

    /// These come from a proxy or a gateway, in place of the API's reply.
    fn misconfiguration(&self) -> Option<Misconfiguration> {
        let is_titled = |title: &&str| self.is_web_page() && self.text.contains(title);
        match self.status {
            407 => Some(Misconfiguration::ProxyLogin),
            400 if NO_CERTIFICATE.iter().any(is_titled) => {
                Some(Misconfiguration::ClientCertificate)
            }
            _ => None,
        }
    }

    /// For a reply that would end its job, or its page.
    pub fn as_answer(&self) -> Verdict {
        self.verdict_of(Meaning::Done, self.lacking, "")
    }

    fn status_line(&self) -> String {
        let status = StatusCode::from_u16(self.status).ok();
        match status.and_then(|status| status.canonical_reason()) {
            Some(reason) => format!("HTTP {} {reason}", self.status),
            None => format!("HTTP {}", self.status),
        }
    }

    pub fn reply(self, verdict: Verdict) -> Reply {
        Reply {
            output: self.output,
            rest: self.advice.reset,
            ..verdict.into()
        }
    }
}
