//! A server that answers as a test tells it to, and keeps what it was asked.

use std::convert::Infallible;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{HeaderMap, Request, Response, Version};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use parking_lot::Mutex;
use tokio_rustls::TlsAcceptor;

use super::front::Tls;
use super::stalls::STALLS;
use super::{RUNTIME, Value, eventually};

#[derive(Clone, Debug)]
pub struct Hit {
    pub at: Instant,
    pub method: String,
    /// The path and the query.
    pub target: String,
    pub headers: HeaderMap,
    pub body: String,
    pub version: Version,
    /// How many requests came before it: in all, and for this target.
    pub index: usize,
    pub earlier: usize,
}

impl Hit {
    pub fn header(&self, name: &str) -> &str {
        self.headers
            .get(name)
            .map_or("", |value| str::from_utf8(value.as_bytes()).unwrap())
    }

    /// The most seconds that can have passed between the sending of `earlier` and of this one.
    pub fn seconds_since(&self, earlier: &Hit) -> f64 {
        (self.at - STALLS.sent_after(earlier.at)).as_secs_f64()
    }

    /// The name of an AWS call.
    pub fn action(&self) -> &str {
        self.header("x-amz-target").rsplit('.').next().unwrap()
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_default()
    }
}

#[derive(Clone, Default)]
pub struct Reply {
    status: u16,
    headers: Vec<(String, String)>,
    body: Vec<u8>,
    delay: Duration,
    upstream: Option<String>,
}

pub fn status(status: u16) -> Reply {
    Reply {
        status,
        ..Reply::default()
    }
}

impl Reply {
    /// Whatever the server at `url` says to the same request.
    pub fn from(url: &str) -> Reply {
        Reply {
            upstream: Some(url.into()),
            ..Reply::default()
        }
    }

    pub fn header(mut self, name: &str, value: impl ToString) -> Reply {
        self.headers.push((name.into(), value.to_string()));
        self
    }

    pub fn body(self, body: impl ToString) -> Reply {
        self.bytes(body.to_string().into())
    }

    pub fn bytes(self, body: Vec<u8>) -> Reply {
        Reply { body, ..self }
    }

    pub fn after(self, millis: u64) -> Reply {
        Reply {
            delay: Duration::from_millis(millis),
            ..self
        }
    }

    async fn make(self, hit: Hit) -> Response<Full<Bytes>> {
        tokio::time::sleep(self.delay).await;
        let Some(upstream) = self.upstream else {
            let response = self
                .headers
                .iter()
                .fold(Response::builder(), |response, (name, value)| {
                    response.header(name, value)
                });
            return response.status(self.status).body(self.body.into()).unwrap();
        };
        let request =
            super::aws::CLIENT.request(hit.method.parse().unwrap(), upstream + &hit.target);
        let Ok(reply) = request.headers(hit.headers).body(hit.body).send().await else {
            return Response::builder()
                .status(502)
                .body(Full::default())
                .unwrap();
        };
        let mut response = Response::builder().status(reply.status());
        response.headers_mut().unwrap().clone_from(reply.headers());
        response
            .body(reply.bytes().await.unwrap_or_default().into())
            .unwrap()
    }
}

#[derive(Default)]
struct Books {
    hits: Vec<Hit>,
    open: usize,
    most_open: usize,
}

#[derive(Clone)]
pub struct Api {
    pub url: String,
    books: Arc<Mutex<Books>>,
}

impl Api {
    pub fn start(answer: impl Fn(&Hit) -> Reply + Send + Sync + 'static) -> Api {
        Api::listen("127.0.0.1:0", None, answer)
    }

    pub fn ok() -> Api {
        Api::start(|_| status(200).body("{}"))
    }

    /// Answers the requests with these indexes with `refusal`, and the rest with 200.
    pub fn with_spell(indexes: std::ops::Range<usize>, refusal: u16) -> Api {
        Api::start(move |hit| {
            status(if indexes.contains(&hit.index) {
                refusal
            } else {
                200
            })
        })
    }

    /// Speaks HTTP/2 over TLS. Also returns the PEM of the authority that signed its certificate.
    pub fn private(answer: impl Fn(&Hit) -> Reply + Send + Sync + 'static) -> (Api, String) {
        let Tls {
            acceptor,
            authority,
        } = Tls::speaking("h2");
        (
            Api::listen("127.0.0.1:0", Some(acceptor), answer),
            authority,
        )
    }

    pub fn listen(
        address: &str,
        tls: Option<TlsAcceptor>,
        answer: impl Fn(&Hit) -> Reply + Send + Sync + 'static,
    ) -> Api {
        LazyLock::force(&STALLS);
        let listener = RUNTIME
            .block_on(tokio::net::TcpListener::bind(address))
            .unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let api = Api {
            url: format!("{scheme}://{}", listener.local_addr().unwrap()),
            books: Arc::default(),
        };
        let books = api.books.clone();
        let answer = Arc::new(answer);
        let service = hyper::service::service_fn(move |request: Request<hyper::body::Incoming>| {
            let books = books.clone();
            let answer = answer.clone();
            async move {
                let at = Instant::now();
                let (head, body) = request.into_parts();
                let body =
                    String::from_utf8_lossy(&body.collect().await.unwrap_or_default().to_bytes())
                        .into();
                let method = head.method.to_string();
                let target = head.uri.path_and_query().unwrap().to_string();
                let hit = {
                    let mut books = books.lock();
                    let index = books.hits.len();
                    let earlier = books.hits.iter().filter(|hit| hit.target == target).count();
                    books.hits.push(Hit {
                        at,
                        method,
                        target,
                        headers: head.headers,
                        body,
                        version: head.version,
                        index,
                        earlier,
                    });
                    books.open += 1;
                    books.most_open = books.most_open.max(books.open);
                    books.hits[index].clone()
                };
                let response = answer(&hit).make(hit).await;
                books.lock().open -= 1;
                Ok::<_, Infallible>(response)
            }
        });
        RUNTIME.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let tls = tls.clone();
                let service = service.clone();
                let server = Builder::new(TokioExecutor::new());
                tokio::spawn(async move {
                    match tls {
                        Some(tls) => {
                            server
                                .serve_connection(TokioIo::new(tls.accept(stream).await?), service)
                                .await
                        }
                        None => server.serve_connection(TokioIo::new(stream), service).await,
                    }
                });
            }
        });
        api
    }

    pub fn hits(&self) -> Vec<Hit> {
        self.books.lock().hits.clone()
    }

    pub fn count(&self) -> usize {
        self.books.lock().hits.len()
    }

    pub fn hits_for(&self, target: &str) -> Vec<Hit> {
        self.hits()
            .into_iter()
            .filter(|hit| hit.target == target)
            .collect()
    }

    pub fn targets(&self) -> Vec<String> {
        self.hits().into_iter().map(|hit| hit.target).collect()
    }

    pub fn most_open(&self) -> usize {
        self.books.lock().most_open
    }

    #[track_caller]
    pub fn wait_for(&self, count: usize) {
        eventually(&format!("request {count}"), || self.count() >= count);
    }

    /// The most requests that were surely sent within one second.
    pub fn busiest_second(&self) -> usize {
        let hits = self.hits();
        let from = |first: &Hit| {
            hits[first.index..]
                .iter()
                .filter(|hit| hit.seconds_since(first) < 1.0)
                .count()
        };
        hits.iter().map(from).max().unwrap_or(0)
    }

    /// Seconds from one request to another. Tests put only lower bounds on it.
    pub fn seconds(&self, from: usize, to: usize) -> f64 {
        let hits = self.hits();
        hits[to].seconds_since(&hits[from])
    }
}
