//! A loopback server that holds the limit for code that makes its own calls.
//!
//! A call passes the [`guard`], has its [`body`] kept if that is small, and is sent by [`call`] as a job's request is.

mod body;
mod call;
mod guard;
mod headers;
#[cfg(test)]
pub mod in_process;
mod jobs;
mod refusal;
mod server;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

pub use self::jobs::Proxied;
use self::jobs::{Session, Sessions};
use super::wire::{self, Wire};
use crate::engine::clock::Clock;
use crate::http::hosts::Hosts;
use crate::http::target::Target;

/// Past this many open connections from callers, the next gets a 503.
const MOST_CONNECTIONS: usize = 2000;
/// The bodies that are kept so that their calls can be sent again. Past it, the next call gets a 503.
const KEPT_BYTES: usize = 64 << 20;
/// A file for each caller and each connection to the API, and some for the rest.
const OPEN_FILES: u64 = 2 * MOST_CONNECTIONS as u64 + 200;

pub struct Settings {
    pub target: Target,
    pub wire: wire::Settings,
    /// How long a call may wait for its permit.
    pub wait: Duration,
}

pub struct Proxy {
    pub address: SocketAddr,
    listener: Mutex<Option<std::net::TcpListener>>,
    wire: Wire,
    wait: Duration,
    /// Set if every call must belong to a running job.
    sessions: Option<Sessions>,
    /// Set if every path must start with it.
    token: Option<String>,
    /// Each open call holds a clone.
    open: Arc<()>,
    kept: Semaphore,
}

impl Proxy {
    /// For any local caller.
    pub fn new(address: SocketAddr, settings: Settings, clock: Clock) -> Result<Proxy> {
        let listener = std::net::TcpListener::bind(address)
            .with_context(|| format!("cannot listen on {address}"))?;
        listener.set_nonblocking(true)?;
        let hosts = Hosts::of(&settings.target, &settings.wire.tls, settings.wire.slots)?;
        rlimit::increase_nofile_limit(OPEN_FILES)?;
        Ok(Proxy {
            address: listener.local_addr()?,
            listener: Mutex::new(Some(listener)),
            ..Proxy::through(hosts, settings, clock)?
        })
    }

    /// For the callers that know `token`, if there is one.
    pub fn under(self, token: Option<String>) -> Proxy {
        Proxy { token, ..self }
    }

    /// It does not listen.
    fn through(hosts: Hosts, mut settings: Settings, clock: Clock) -> Result<Proxy> {
        settings.wire.credentials.target = Some(settings.target);
        Ok(Proxy {
            address: (Ipv4Addr::LOCALHOST, 0).into(),
            listener: Mutex::new(None),
            wire: Wire::new(hosts, settings.wire, clock)?,
            sessions: None,
            token: None,
            open: Arc::new(()),
            kept: Semaphore::new(KEPT_BYTES),
            wait: settings.wait,
        })
    }

    pub async fn warm_up(&self) -> Result<()> {
        self.wire.credentials.warm_up().await
    }

    /// How many calls have been sent, and not yet answered in full.
    pub fn open_calls(&self) -> usize {
        Arc::strong_count(&self.open) - 1
    }
}
