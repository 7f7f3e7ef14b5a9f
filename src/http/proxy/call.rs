//! One call: it waits for its permit, gets the credentials, and is sent again after a throttle.

use std::sync::Arc;
use std::time::Duration;

use http::header::{CONTENT_TYPE, EXPECT, HOST};
use http::request::Parts;
use http::{Request, Response, StatusCode};
use hyper::body::Body as _;
use tokio::sync::SemaphorePermit;
use tokio::time::timeout;

use super::body::Peeked;
use super::door::Sent;
use super::headers::{Rewriter, remove_hop_by_hop};
use super::jobs::Calls;
use super::refusal::Refusal;
use super::{Proxy, Session, guard};
use crate::engine::connection::{Body, Connection, Lost, whole_body};
use crate::engine::event::{About, Event};
use crate::engine::handler::{Hop, Readiness, Verdict};
use crate::engine::limiter::{Clearance, Limiter, Permit, Signal, Wish};
use crate::engine::meter::Meter;
use crate::http::base::Base;
use crate::http::credentials::Keys;
use crate::http::wire::{Exchange, Purpose, after_loss, ask_only_for_gzip, check_coding};
use crate::model::fault::{Failure, Fault};
use crate::model::history::History;
use crate::model::tenant::Tenant;
use crate::model::time::{Time, ms, secs};

use crate::policy::failures::scopes::Throttle;
use crate::policy::limits::tenant::Holdup;
use crate::policy::replies::meaning::Meaning;
use crate::policy::tokens;

/// A larger body streams through, and so cannot be sent again.
const LARGEST_KEPT: usize = 4 << 20;
/// A body of unknown length that pauses for this long is taken for a stream.
const STREAMS_AFTER: Duration = ms(50);
const SLOWEST_BODY: Duration = secs(30);
const LONGEST_WAIT_FOR_REPLY: Duration = secs(900);
/// How much of a throttle's body is read, for its advice and its words.
const THROTTLE_BYTES: usize = 16 << 10;

/// A proxy that is serving.
pub struct Gateway {
    pub proxy: Arc<Proxy>,
    pub limiter: Arc<dyn Limiter>,
    pub meter: Meter,
}

pub struct Call {
    pub head: Parts,
    /// What follows the base URL.
    pub target: String,
    /// The base URL that the caller uses.
    pub own_base: String,
    pub tenant: Option<Tenant>,
    pub session: Option<Arc<Session>>,
}

/// How far a call that takes several requests has come.
#[derive(Default)]
struct Progress {
    hop: Hop,
    history: History,
    throttle: Option<Throttle>,
    /// Whether its body is in hand, so that it can be sent again.
    is_kept: bool,
    cost: u64,
}

enum Outcome {
    Answered(Response<Body>),
    Again,
}

impl Gateway {
    pub async fn pass_on(&self, mut call: Call, body: Body) -> Result<Response<Body>, Refusal> {
        let headers = &mut call.head.headers;
        remove_hop_by_hop(headers);
        for name in [HOST.as_str(), EXPECT.as_str(), guard::TENANT] {
            headers.remove(name);
        }
        if self.proxy.wire.settings.rules.read_any_body() {
            ask_only_for_gzip(headers);
        }
        let (mut body, _room) = self.keep(body).await?;
        let arrived_at = self.meter.clock.now();
        let mut progress = Progress {
            is_kept: body.rest.is_none(),
            cost: self.cost(&body),
            ..Progress::default()
        };
        if let Some(cause) = self.limiter.settings().refusal(progress.cost) {
            return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, cause));
        }
        if call
            .session
            .as_ref()
            .is_some_and(|session| session.was_singled_out)
        {
            progress.history.begin(Fault::Throttled, Time(0));
        }
        loop {
            let clearance = self.wait_to_send(&call, &progress, arrived_at).await?;
            let sent = self
                .proxy
                .door
                .sent(&call.tenant, &progress.history, &self.meter);
            let granted = match clearance {
                Clearance::Granted(permit, connection) => (permit, connection),
                Clearance::Barred(failure) => return Err(call.failed(failure, sent)),
            };
            let body = Peeked {
                start: body.start.clone(),
                rest: body.rest.take(),
            };
            if let Outcome::Answered(response) =
                self.send(&call, body, granted, sent, &mut progress).await?
            {
                return Ok(response);
            }
        }
    }

    /// What streams through unread is counted by its length, if it has one.
    fn cost(&self, body: &Peeked) -> u64 {
        if !self.proxy.wire.settings.counts_tokens {
            return 0;
        }
        let unread = body
            .rest
            .as_ref()
            .map_or(0, |rest| rest.size_hint().lower());
        tokens::cost(&String::from_utf8_lossy(&body.start)).saturating_add(unread / 4)
    }

    async fn keep(&self, body: Body) -> Result<(Peeked, SemaphorePermit<'_>), Refusal> {
        let (most, patience) = match body.size_hint().exact() {
            Some(length) if length <= LARGEST_KEPT as u64 => (length as usize, SLOWEST_BODY),
            Some(_) => (0, Duration::ZERO),
            None => (LARGEST_KEPT / 4, STREAMS_AFTER),
        };
        let full = |_| {
            Refusal::later(
                StatusCode::SERVICE_UNAVAILABLE,
                "too many bytes of calls are waiting",
                secs(1),
            )
        };
        let mut room = self
            .proxy
            .kept
            .try_acquire_many(most as u32)
            .map_err(full)?;
        let body = Peeked::read(body, most, patience).await;
        let body = body.map_err(|error| {
            Refusal::new(
                StatusCode::BAD_REQUEST,
                format!("its body broke off: {error}"),
            )
        })?;
        drop(room.split(most.saturating_sub(body.start.len())));
        Ok((body, room))
    }

    /// A job's call waits from when the job last had one sent, so that a job with many calls can end.
    async fn wait_to_send(
        &self,
        call: &Call,
        progress: &Progress,
        arrived_at: Time,
    ) -> Result<Clearance, Refusal> {
        let Proxy {
            door, wire, wait, ..
        } = &*self.proxy;
        let tenant = call.tenant.as_ref();
        let place = door.enter(&call.tenant, progress.throttle);
        let place = place.ok_or_else(|| self.turned_away(call, "too many calls are waiting"))?;
        let clear = || async {
            if wire
                .credentials
                .readiness(tenant)
                .is_ok_and(|it| it != Readiness::Ready)
            {
                wire.credentials.fetch(tenant, &Keys::default()).await;
            }
            if let Err(failure) = wire.credentials.readiness(tenant) {
                return Ok(Clearance::Barred(failure));
            }
            let pool = wire.pool(tenant);
            let wish = Wish {
                cost: progress.cost,
                tenant: tenant.cloned(),
                pool: pool.as_ref(),
                connects_first: wire.hosts.are_per_tenant(),
                new_since: progress.hop.stale_at,
                can_ask_again: progress.is_kept && progress.hop.can_ask_again(),
            };
            self.limiter.clone().acquire(wish).await
        };
        let clock = &self.meter.clock;
        let deadline = || {
            call.session
                .iter()
                .map(|session| session.calls.lock().advanced_at)
                .fold(arrived_at, Time::max)
                + *wait
        };
        let too_long = async {
            while clock.now() < deadline() {
                clock.sleep_until(deadline()).await;
            }
        };
        tokio::select! {
            biased;
            cleared = place.when_open(clear) => cleared.map_err(|error| Refusal::later(StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}"), secs(5))),
            () = too_long => Err(self.turned_away(call, "no permit came within --proxy-wait")),
        }
    }

    /// Tells the caller when a permit is next likely.
    fn turned_away(&self, call: &Call, cause: &str) -> Refusal {
        let now = self.meter.clock.now();
        let mut until = self.limiter.control().throttle.until;
        if let Some(tenant) = &call.tenant
            && let Some(Holdup::Throttled { until: own, .. }) =
                self.limiter.tenants().holdup(tenant, now)
        {
            until = until.max(own);
        }
        until = until.max(self.proxy.door.next_send(&call.tenant));
        call.tell_job(|calls| calls.throttled = self.proxy.door.throttle(&call.tenant));
        Refusal::later(StatusCode::TOO_MANY_REQUESTS, cause, until - now)
    }

    async fn send(
        &self,
        call: &Call,
        body: Peeked,
        (permit, connection): (Permit, Connection),
        sent: Sent<'_>,
        progress: &mut Progress,
    ) -> Result<Outcome, Refusal> {
        let hop = &progress.hop.clone();
        let open = self.proxy.open.clone();
        let wire = &self.proxy.wire;
        let tenant = call.tenant.as_ref();
        let is_kept = body.rest.is_none();
        let (keys, mut connection) = match wire.keys(tenant, hop, connection).await {
            Ok(found) => found,
            Err(verdict) => return call.unanswered(verdict, is_kept, sent, progress),
        };
        let url = url_under(keys.base(), &call.target)?;
        if let Some(session) = &call.session {
            session.access.secrets.lock().add_all(&keys.secrets);
        }

        self.meter.emit(Event::Sent);
        let sent_at = self.meter.clock.now();
        call.tell_job(|calls| {
            calls.last_sent_at = Some(sent_at);
            if progress.history.throttled_at.is_none() {
                calls.advanced_at = sent_at;
            }
        });
        let response = timeout(
            LONGEST_WAIT_FOR_REPLY,
            connection.send(call.request(&url, body, &keys)?),
        )
        .await;
        let response = response.unwrap_or_else(|_| Err(Lost::Closed("timed out".into())));
        if !matches!(response, Err(Lost::Unsent(_))) {
            self.meter.emit(Event::Answered {
                status: response
                    .as_ref()
                    .ok()
                    .map(|response| response.status().as_u16()),
            });
        }
        let (mut head, body) = match response {
            Ok(response) => response.into_parts(),
            Err(lost) => {
                return call.unanswered(
                    after_loss(call.unless_unsafe(lost), hop, &keys.secrets),
                    is_kept,
                    sent,
                    progress,
                );
            }
        };
        if call.session.is_none() {
            self.meter.emit(Event::Replied {
                took: self.meter.clock.now() - sent_at,
            });
        }
        let body = match Peeked::read(body, self.worth_reading(&head), SLOWEST_BODY).await {
            Ok(body) => body,
            Err(error) => {
                return call.unanswered(
                    Verdict::failed(Fault::Error, format!("the reply broke off: {error}")),
                    false,
                    sent,
                    progress,
                );
            }
        };
        let is_ruled_by_body =
            wire.settings.rules.read_body(head.status.as_u16()) && !body.start.is_empty();
        if is_ruled_by_body && let Err(unreadable) = check_coding(&head.headers, &keys.secrets) {
            return call.unanswered(unreadable, false, sent, progress);
        }
        let (verdict, meaning, rest) = {
            let exchange = self.judge(&head, &body, &keys).await;
            (exchange.verdict(), exchange.meaning, exchange.advice.reset)
        };
        if !matches!(verdict, Verdict::Throttled { .. }) {
            permit.answered(Signal::Admitted { rest });
        }
        let goes_again = match (
            wire.after_denial(meaning, tenant, &keys, hop).await,
            verdict,
        ) {
            (Some(Verdict::Again(hop)), _) => {
                progress.hop = hop;
                true
            }
            (_, Verdict::Throttled { advice, cause }) => {
                let throttle = sent.throttled(&mut progress.history, advice, &cause);
                progress.throttle = Some(throttle);
                let is_own = throttle == Throttle::Own;
                if is_own {
                    call.note(Some(Failure::of_own_throttle(&cause)));
                } else {
                    permit.answered(Signal::Throttled {
                        advice,
                        cause: &cause,
                        job: call.about(),
                    });
                }
                !is_own
            }
            (_, Verdict::Failed(failure)) if meaning != Meaning::Redirect => {
                call.failed(failure, sent);
                false
            }
            _ => {
                call.note(None);
                sent.passed(&progress.history);
                false
            }
        };
        if goes_again && is_kept {
            if body.rest.is_none() {
                connection.finish().await;
            }
            return Ok(Outcome::Again);
        }
        call.tell_job(|calls| calls.was_turned_away |= goes_again);

        remove_hop_by_hop(&mut head.headers);
        Rewriter {
            base: keys.base(),
            from: &url,
            own_base: &call.own_base,
            query: &keys.query,
        }
        .rewrite(&mut head.headers);
        head.version = call.head.version;
        // The request is open until its reply has ended.
        let body = body.into_body(move |is_whole| {
            drop((permit, open));
            if is_whole {
                tokio::spawn(connection.finish());
            }
        });
        Ok(Outcome::Answered(Response::from_parts(head, body)))
    }

    /// How much of a reply must be read before it is passed on. An event stream never waits.
    fn worth_reading(&self, head: &http::response::Parts) -> usize {
        let settings = &self.proxy.wire.settings;
        let kind = head
            .headers
            .get(CONTENT_TYPE)
            .and_then(|kind| kind.to_str().ok()?.parse::<mime::Mime>().ok());
        let is_json = || {
            kind.is_some_and(|kind| {
                kind.subtype() == mime::JSON || kind.suffix() == Some(mime::JSON)
            })
        };
        match head.status {
            status if settings.rules.read_body(status.as_u16()) && is_json() => settings.max_body,
            StatusCode::TOO_MANY_REQUESTS => THROTTLE_BYTES,
            _ => 0,
        }
    }

    /// By the same rules as a job's reply. A start that does not unzip is left out.
    async fn judge(
        &self,
        head: &http::response::Parts,
        body: &Peeked,
        keys: &Keys,
    ) -> Exchange<'_> {
        let read = |start| {
            let mut response = Response::new(whole_body(start));
            *response.status_mut() = head.status;
            response.headers_mut().clone_from(&head.headers);
            self.proxy.wire.read(
                response,
                Connection::default(),
                &None,
                Purpose::Result,
                &keys.secrets,
            )
        };
        match read(body.start.clone()).await {
            Ok(exchange) => exchange,
            Err(_) => read(Default::default())
                .await
                .expect("an empty body can be read"),
        }
    }
}

/// At the API, without our `--query`.
pub fn url_under(base: &Base, target: &str) -> Result<String, Refusal> {
    base.append(target)
        .ok_or_else(|| Refusal::new(StatusCode::BAD_REQUEST, "its path leaves the base URL"))
}

impl Call {
    /// Our headers replace the caller's, which may hold an SDK's dummy key.
    fn request(&self, url: &str, body: Peeked, keys: &Keys) -> Result<Request<Body>, Refusal> {
        let mut request = Request::new(body.into_body(drop));
        let uri = keys.query.laid_over(url.into()).try_into();
        *request.uri_mut() =
            uri.map_err(|_| Refusal::new(StatusCode::URI_TOO_LONG, "its URL is too long"))?;
        request.method_mut().clone_from(&self.head.method);
        request.headers_mut().clone_from(&self.head.headers);
        request.headers_mut().extend(keys.headers.clone());
        Ok(request)
    }

    fn about(&self) -> About<'_> {
        let session = self.session.as_deref();
        About {
            id: session.map(|it| it.id.as_str()),
            batch: session.and_then(|it| it.batch.as_deref()),
            tenant: self.tenant.as_ref(),
        }
    }

    /// A write that may have arrived is not repeated, unless it has a key that makes that safe.
    fn unless_unsafe(&self, lost: Lost) -> Lost {
        let is_safe =
            self.head.method.is_idempotent() || self.head.headers.contains_key("idempotency-key");
        match lost {
            Lost::Stale(cause) if !is_safe => Lost::Closed(cause),
            other => other,
        }
    }

    fn unanswered(
        &self,
        verdict: Verdict,
        is_kept: bool,
        sent: Sent,
        progress: &mut Progress,
    ) -> Result<Outcome, Refusal> {
        match verdict {
            Verdict::Again(hop) if is_kept => {
                progress.hop = hop;
                Ok(Outcome::Again)
            }
            Verdict::Failed(failure) => Err(self.failed(failure, sent)),
            _ => Err(Refusal::later(
                StatusCode::SERVICE_UNAVAILABLE,
                "it must be sent again, and is too large to keep",
                secs(1),
            )),
        }
    }

    /// A job answers for its own calls to the worker's judge, so they count in no second breaker.
    fn failed(&self, failure: Failure, sent: Sent) -> Refusal {
        let hint = failure
            .cause
            .remedy()
            .map(|remedy| format!("; {remedy}"))
            .unwrap_or_default();
        let refusal = Refusal::new(StatusCode::BAD_GATEWAY, format!("{}{hint}", failure.cause));
        match &self.session {
            Some(_) => self.note(Some(failure).filter(|it| it.fault.may_be_an_outage())),
            None => sent.failed(&failure),
        }
        refusal
    }

    fn note(&self, failure: Option<Failure>) {
        self.tell_job(|calls| calls.last_failure = failure);
    }

    fn tell_job(&self, tell: impl FnOnce(&mut Calls)) {
        if let Some(session) = &self.session {
            tell(&mut session.calls.lock());
        }
    }
}
