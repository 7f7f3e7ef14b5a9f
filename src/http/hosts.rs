//! A pool of connections for each host that has work now.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::time::Instant;
use url::{Origin, Url};

use super::dial::{HttpDialer, Route};
use super::target::Target;
use super::tls::Tls;
use super::versions::Buffers;
use crate::engine::connection::{Pool, Starts};
use crate::model::time::secs;

/// A tenant queue with jobs asks for its host twice a second.
const FORGOTTEN_AFTER: Duration = secs(2);

pub enum Hosts {
    One(Arc<Pool>),
    Varying(Box<Pools>),
}

impl Hosts {
    pub fn of(target: &Target, tls: &Tls, slots: usize) -> Result<Hosts> {
        if let Target::Fixed(base, _) = target {
            return Hosts::one(base.url(), Route::to(base.url()), tls, slots);
        }
        let is_per_tenant = target.names_tenant();
        Ok(Hosts::Varying(Box::new(Pools {
            tls: tls.clone(),
            buffers: if is_per_tenant {
                Buffers::for_many_hosts(slots)
            } else {
                Buffers::new(slots)
            },
            is_per_tenant,
            by_origin: Mutex::default(),
            swept_at: Mutex::new(Instant::now()),
        })))
    }

    pub fn one(url: &Url, route: Route, tls: &Tls, slots: usize) -> Result<Hosts> {
        let dialer = HttpDialer::new(url, route, tls, Buffers::new(slots))?;
        Ok(Hosts::One(Pool::new(dialer)))
    }

    pub fn are_per_tenant(&self) -> bool {
        matches!(self, Hosts::Varying(pools) if pools.is_per_tenant)
    }
}

pub struct Pools {
    tls: Tls,
    buffers: Buffers,
    is_per_tenant: bool,
    by_origin: Mutex<HashMap<Origin, Host>>,
    swept_at: Mutex<Instant>,
}

struct Host {
    pool: Arc<Pool>,
    asked_at: Instant,
}

impl Pools {
    pub fn get(&self, url: &Url) -> Option<Arc<Pool>> {
        let mut by_origin = self.by_origin.lock();
        let pool = match by_origin.get(&url.origin()) {
            Some(host) => host.pool.clone(),
            None => Pool::new(
                HttpDialer::new(url, Route::to(url), &self.tls, self.buffers.clone()).ok()?,
            ),
        };
        by_origin.insert(
            url.origin(),
            Host {
                pool: pool.clone(),
                asked_at: Instant::now(),
            },
        );
        Some(pool)
    }

    /// Closes what is idle. Call it at least once a second.
    pub fn sweep(&self) {
        let mut swept_at = self.swept_at.lock();
        if swept_at.elapsed() < FORGOTTEN_AFTER / 4 {
            return;
        }
        *swept_at = Instant::now();
        self.by_origin.lock().retain(|_, Host { pool, asked_at }| {
            let has_jobs = asked_at.elapsed() < FORGOTTEN_AFTER;
            // The worker speaks for a host that all its jobs share.
            if self.is_per_tenant {
                // This keeps a link that is ready. One more is dialed only when a request could use it.
                let jobs = usize::from(has_jobs && pool.is_ready());
                pool.expect(Starts {
                    jobs,
                    per_second: 0.0,
                });
            }
            has_jobs || Arc::strong_count(pool) > 1
        });
    }
}
