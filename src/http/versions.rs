//! HTTP/1 and HTTP/2 on an open socket.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::FutureExt;
use http::header::{HOST, PROXY_AUTHORIZATION};
use http::{HeaderValue, Request, Response, Uri};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1, http2};
use hyper::rt::{Read, Write};
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::engine::connection::{Body, Dialed, Link, Lost, Notice};
use crate::http::socket::Outbox;
use crate::model::cause::Cause;
use crate::model::error::root_cause;
use crate::model::time::{ms, secs};

/// Each HTTP/1 connection's buffer, and so the most that a reply's headers may be.
const BUFFER: usize = 64 << 10;
/// Servers commonly allow this many requests on an HTTP/2 connection. More would wait with their
/// permits in hand, and then leave in bunches.
const STREAMS: usize = 100;
/// What HTTP/2 servers may send us ahead of our reading, shared among the slots.
const UNREAD_BYTES: usize = 64 << 20;
/// One link has the largest window, for fewer streams. It fills first, so a light load is as fast as the way allows.
const WIDE_STREAMS: usize = 32;
const WIDEST: usize = 2 << 20;
/// A server that goes away sooner is more likely restarting than counting.
const FEWEST_REQUESTS: usize = 100;
/// A server that has answered may still be taking the request's body.
const RECOVERS_WITHIN: Duration = ms(100);

struct Http1 {
    sender: Mutex<http1::SendRequest<Body>>,
    proxy: Option<Intercept>,
    outbox: Outbox,
}

pub async fn http1(
    socket: impl Read + Write + Unpin + Send + 'static,
    proxy: Option<Intercept>,
) -> Result<Dialed, Cause> {
    let outbox = Outbox::default();
    let (sender, connection) = http1::Builder::new()
        .max_buf_size(BUFFER)
        .handshake(outbox.watching(socket))
        .await
        .map_err(|error| outbox.explain(&error))?;
    Ok(Dialed {
        link: Arc::new(Http1 {
            sender: Mutex::new(sender),
            proxy,
            outbox: outbox.clone(),
        }),
        is_multiplexed: false,
        driver: connection
            .map(move |ended| why_closed(ended, &outbox))
            .boxed(),
    })
}

#[async_trait]
impl Link for Http1 {
    fn capacity(&self) -> usize {
        usize::from(!self.sender.lock().is_closed())
    }

    async fn send(
        &self,
        mut request: Request<Body>,
        written: Notice,
    ) -> Result<Response<Body>, Lost> {
        self.outbox.follow(&mut request, written);
        let (mut head, body) = request.into_parts();
        let host = head
            .uri
            .authority()
            .map_or("", |authority| authority.as_str());
        head.headers.insert(
            HOST,
            HeaderValue::from_str(host).expect("an authority is plain text"),
        );
        match &self.proxy {
            Some(proxy) => head.headers.extend(
                proxy
                    .basic_auth()
                    .map(|it| (PROXY_AUTHORIZATION, it.clone())),
            ),
            None => {
                head.uri = head
                    .uri
                    .path_and_query()
                    .cloned()
                    .map(Uri::from)
                    .unwrap_or_default()
            }
        }
        let reply = self
            .sender
            .lock()
            .try_send_request(Request::from_parts(head, body));
        reply
            .await
            .map(with_own_body)
            .map_err(|error| loss(error, &self.outbox))
    }

    async fn recover(&self) -> bool {
        let ready = std::future::poll_fn(|context| self.sender.lock().poll_ready(context));
        matches!(
            tokio::time::timeout(RECOVERS_WITHIN, ready).await,
            Ok(Ok(()))
        )
    }
}

/// Divides memory among a process's HTTP/2 links.
#[derive(Clone)]
pub struct Buffers {
    usual: usize,
    wide: Arc<Semaphore>,
    /// For the headers that a server has sent before. Unset, it is the protocol's default.
    header_table: Option<u32>,
}

impl Buffers {
    /// `slots` is the most requests open at once.
    pub fn new(slots: usize) -> Buffers {
        let usual = (UNREAD_BYTES / slots.max(1)).clamp(64 << 10, WIDEST);
        Buffers {
            usual,
            wide: Arc::new(Semaphore::new(usize::from(usual < WIDEST))),
            header_table: None,
        }
    }

    /// A table on each of a thousand links takes far more memory than it saves traffic.
    pub fn for_many_hosts(slots: usize) -> Buffers {
        Buffers {
            header_table: Some(0),
            ..Buffers::new(slots)
        }
    }
}

/// What one server's HTTP/2 links have shown of it.
#[derive(Default)]
pub struct Lessons {
    needs_http1: AtomicBool,
    /// How many requests it takes on a link, if not zero. Those that cross its `GOAWAY` would waste their permits.
    requests_per_link: AtomicUsize,
}

impl Lessons {
    /// Those to offer in a handshake.
    pub fn protocols(&self) -> Vec<Vec<u8>> {
        let offered = ["h2", "http/1.1"].into_iter();
        offered
            .skip(self.needs_http1.load(Ordering::Relaxed).into())
            .map(Vec::from)
            .collect()
    }

    fn allow_more_than(&self, sent: usize) -> bool {
        let most = self.requests_per_link.load(Ordering::Relaxed);
        // One or two more may hold room on the link already.
        !self.needs_http1.load(Ordering::Relaxed) && (most == 0 || sent + 3 < most)
    }

    /// A request failed with `error`, after `earlier` others on its link.
    fn learn(&self, error: &h2::Error, earlier: usize) {
        if error.reason() == Some(h2::Reason::HTTP_1_1_REQUIRED) {
            self.needs_http1.store(true, Ordering::Relaxed);
        } else if error.is_go_away() && is_turned_away(error) && earlier >= FEWEST_REQUESTS {
            let fewer = |most: usize| (most == 0 || earlier < most).then_some(earlier);
            _ = self
                .requests_per_link
                .fetch_update(Ordering::Relaxed, Ordering::Relaxed, fewer);
        }
    }
}

struct Http2 {
    lessons: Arc<Lessons>,
    sent: AtomicUsize,
    sender: Mutex<http2::SendRequest<Body>>,
    /// Only ever falls: to what the server allows, and to none when it says to go away.
    capacity: Arc<AtomicUsize>,
    outbox: Outbox,
}

pub async fn http2(
    socket: impl Read + Write + Unpin + Send + 'static,
    buffers: &Buffers,
    lessons: Arc<Lessons>,
) -> Result<Dialed, Cause> {
    let outbox = Outbox::default();
    let wide = buffers.wide.clone().try_acquire_owned().ok();
    let (window, streams) = if wide.is_some() {
        (WIDEST, WIDE_STREAMS)
    } else {
        (buffers.usual, STREAMS)
    };
    let (sender, mut connection) = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(secs(60))
        .initial_max_send_streams(0)
        .max_header_list_size(BUFFER as u32)
        .header_table_size(buffers.header_table)
        .initial_stream_window_size(window as u32)
        // Room for every stream, so that replies which wait for memory cannot block the one being read.
        .initial_connection_window_size((window * streams) as u32)
        .handshake(outbox.watching(socket))
        .await
        .map_err(|error| outbox.explain(&error))?;
    // The server's settings say how many streams it allows. Hyper has no way to wait for them.
    while connection.current_max_send_streams() == 0 {
        if let Ok(ended) = tokio::time::timeout(ms(1), &mut connection).await {
            return Err(why_closed(ended, &outbox));
        }
    }
    let capacity = Arc::new(AtomicUsize::new(
        streams.min(connection.current_max_send_streams()),
    ));
    let link = Arc::new(Http2 {
        sender: Mutex::new(sender),
        capacity: capacity.clone(),
        lessons,
        sent: AtomicUsize::new(0),
        outbox: outbox.clone(),
    });
    let driver = std::future::poll_fn(move |context| {
        let _held = &wide;
        capacity.fetch_min(connection.current_max_send_streams(), Ordering::Relaxed);
        connection
            .poll_unpin(context)
            .map(|ended| why_closed(ended, &outbox))
    });
    Ok(Dialed {
        link,
        is_multiplexed: true,
        driver: driver.boxed(),
    })
}

#[async_trait]
impl Link for Http2 {
    fn capacity(&self) -> usize {
        let is_spent = !self
            .lessons
            .allow_more_than(self.sent.load(Ordering::Relaxed));
        if is_spent || self.sender.lock().is_closed() {
            0
        } else {
            self.capacity.load(Ordering::Relaxed)
        }
    }

    async fn send(
        &self,
        mut request: Request<Body>,
        written: Notice,
    ) -> Result<Response<Body>, Lost> {
        self.outbox.follow(&mut request, written);
        let earlier = self.sent.fetch_add(1, Ordering::Relaxed);
        let reply = self.sender.lock().try_send_request(request);
        reply.await.map(with_own_body).map_err(|error| {
            let cause =
                http2_error(error.error()).inspect(|cause| self.lessons.learn(cause, earlier));
            if !cause.is_some_and(h2::Error::is_reset) {
                self.capacity.store(0, Ordering::Relaxed);
            }
            loss(error, &self.outbox)
        })
    }

    async fn recover(&self) -> bool {
        true
    }
}

fn with_own_body(response: Response<Incoming>) -> Response<Body> {
    response.map(|body| {
        body.map_err(|error| io::Error::other(root_cause(&error)))
            .boxed()
    })
}

fn why_closed(ended: hyper::Result<()>, outbox: &Outbox) -> Cause {
    ended.map_or_else(
        |error| outbox.explain(&error),
        |()| "the server closed the connection".into(),
    )
}

fn http2_error(error: &hyper::Error) -> Option<&h2::Error> {
    error.source()?.downcast_ref()
}

/// Whether the server says that it has done nothing with the request.
fn is_turned_away(error: &h2::Error) -> bool {
    match error.reason() {
        Some(h2::Reason::NO_ERROR) => error.is_remote() && error.is_go_away(),
        Some(h2::Reason::REFUSED_STREAM | h2::Reason::HTTP_1_1_REQUIRED) => error.is_remote(),
        _ => false,
    }
}

fn loss(failure: TrySendError<Request<Body>>, outbox: &Outbox) -> Lost {
    let error = failure.error();
    let cause = outbox.explain(error);

    if failure.message().is_some() || http2_error(error).is_some_and(is_turned_away) {
        Lost::Unsent(cause)
    } else if error.is_parse() || http2_error(error).is_some_and(h2::Error::is_library) {
        Lost::Garbled(cause)
    } else {
        Lost::Closed(cause)
    }
}
