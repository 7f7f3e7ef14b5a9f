//! The proxy with no socket, for the simulation. Each job makes one call, for the path that is its message.

use std::sync::{Arc, OnceLock};

use async_trait::async_trait;

use super::call::Gateway;
use super::{Proxied, Proxy, Settings};
use crate::engine::clock::Clock;
use crate::engine::connection::{Body, Connection, Pool};
use crate::engine::gate::Gate;
use crate::engine::handler::{Attempt, Handler, Reply, Verdict};
use crate::http::hosts::Hosts;
use crate::model::fault::Fault;
use crate::policy::failures::ticket::Role;

pub struct InProcess {
    proxied: Proxied,
    caller: Arc<Caller>,
}

struct Caller {
    gateway: OnceLock<Gateway>,
    started: Box<Started>,
}

/// Is told the message of each job that starts.
type Started = dyn Fn(&str) + Send + Sync;

impl InProcess {
    pub fn new(
        pool: Arc<Pool>,
        settings: Settings,
        clock: Clock,
        started: Box<Started>,
    ) -> InProcess {
        let caller = Arc::new(Caller {
            gateway: OnceLock::new(),
            started,
        });
        InProcess {
            proxied: Proxied::by(
                caller.clone(),
                Proxy::through(Hosts::One(pool), settings, clock).unwrap(),
            ),
            caller,
        }
    }
}

#[async_trait]
impl Handler for InProcess {
    fn role(&self) -> Role {
        Role::Job
    }

    async fn serve(&self, gate: Arc<Gate>) {
        _ = self.caller.gateway.set(Gateway {
            proxy: self.proxied.proxy.clone(),
            gate,
        });
    }

    async fn attempt(&self, attempt: &Attempt, connection: Connection) -> Reply {
        self.proxied.attempt(attempt, connection).await
    }
}

#[async_trait]
impl Handler for Caller {
    async fn attempt(&self, attempt: &Attempt, _: Connection) -> Reply {
        (self.started)(&attempt.job().message.body);
        let token = attempt
            .proxy
            .as_ref()
            .unwrap()
            .url
            .rsplit('/')
            .next()
            .unwrap();
        let request = http::Request::get(format!("/{token}{}", attempt.job().message.body))
            .header("host", "localhost");
        let answer = self
            .gateway
            .get()
            .unwrap()
            .answer(request.body(Body::default()).unwrap())
            .await;
        match answer
            .unwrap_or_else(|refusal| refusal.response())
            .status()
            .as_u16()
        {
            200 => Verdict::Done.into(),
            status => Verdict::failed(Fault::Retry, format!("it got {status}")).into(),
        }
    }
}
