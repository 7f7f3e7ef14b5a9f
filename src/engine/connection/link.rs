//! What the pool needs of one open socket. The simulation fakes it.

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Request, Response};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};

use super::Notice;
use crate::model::cause::Cause;

pub type Body = BoxBody<Bytes, io::Error>;

/// Why a request got no reply.
#[derive(Clone, Debug)]
pub enum Lost {
    /// It provably never reached the API.
    Unsent(Cause),
    /// The link closed after it had been kept alive, perhaps just as the request arrived.
    Stale(Cause),
    Closed(Cause),
    /// Something came back that is not a reply we can read.
    Garbled(Cause),
}

#[async_trait]
pub trait Link: Send + Sync {
    /// How many requests it carries at once: one for HTTP/1, and none once it is closing.
    fn capacity(&self) -> usize;

    /// `request` has an absolute URL. `written` is given as soon as its start has gone to the socket.
    async fn send(&self, request: Request<Body>, written: Notice) -> Result<Response<Body>, Lost>;

    /// Once a reply has been read to its end, waits to learn whether another request can follow.
    async fn recover(&self) -> bool;
}

pub struct Dialed {
    pub link: Arc<dyn Link>,
    pub is_multiplexed: bool,
    /// Must run for the link to work. It ends, saying why, when the link closes or is dropped.
    pub driver: BoxFuture<'static, Cause>,
}

#[async_trait]
pub trait Dialer: Send + Sync {
    async fn dial(&self) -> Result<Dialed, Cause>;
}

pub fn whole_body(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into())
        .map_err(|never| match never {})
        .boxed()
}
