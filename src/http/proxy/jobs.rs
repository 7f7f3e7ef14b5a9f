//! `--proxy-to`: each attempt gets a URL of its own, and answers for how its calls went.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{Proxy, Settings};
use crate::engine::clock::Clock;
use crate::engine::connection::{Connection, Pool};
use crate::engine::gate::Gate;
use crate::engine::handler::{Attempt, Handler, ProxyAccess, Readiness, Reply, Summary, Verdict};
use crate::http::credentials::Keys;
use crate::model::fault::{Failure, Fault};
use crate::model::message::{Message, nonce};
use crate::model::tenant::Tenant;
use crate::model::time::Time;
use crate::policy::failures::ticket::Role;

/// By the token in their URL.
pub type Sessions = Mutex<HashMap<String, Arc<Session>>>;

/// One attempt's use of the proxy.
#[derive(Debug)]
pub struct Session {
    pub access: Arc<ProxyAccess>,
    pub id: String,
    pub batch: Option<String>,
    pub tenant: Option<Tenant>,
    pub ended: CancellationToken,
    pub calls: Mutex<Calls>,
    /// Whether an earlier attempt was throttled while other jobs passed.
    pub was_singled_out: bool,
}

/// How an attempt's calls have gone.
#[derive(Debug, Default)]
pub struct Calls {
    /// When one was last sent for the first time.
    pub advanced_at: Time,
    pub last_sent_at: Option<Time>,
    pub was_turned_away: bool,
    /// How the last one failed, unless that was plainly the call's own fault.
    pub last_failure: Option<Failure>,
}

impl Calls {
    /// A call that is throttled again and again counts from its first request, as a job's own request does.
    fn last_call_at(&self) -> Option<Time> {
        match &self.last_failure {
            Some(failure) if failure.fault == Fault::Throttled => Some(self.advanced_at),
            _ => self.last_sent_at,
        }
    }

    /// A job fails in its own words when a call does. The judge is told the call's.
    fn explain(self, verdict: Verdict) -> Verdict {
        match (verdict, self.last_failure) {
            // Many scripts exit 0 whatever their calls got.
            (Verdict::Done, Some(call)) if call.fault == Fault::Unauthorized => {
                Verdict::Failed(Failure {
                    cause: call.cause.reworded(|last| format!("its last call: {last}")),
                    ..call
                })
            }
            (Verdict::Done, _) => Verdict::Done,
            (Verdict::Failed(Failure { fault, cause, .. }), Some(call))
                if fault != Fault::Hopeless || self.was_turned_away =>
            {
                Verdict::Failed(Failure {
                    cause: call
                        .cause
                        .reworded(|last| format!("{cause}; its last call: {last}")),
                    ..call
                })
            }
            _ if self.was_turned_away => Verdict::Postponed,
            (verdict, _) => verdict,
        }
    }
}

/// Ends the session, however its attempt ends.
struct Open<'a> {
    sessions: &'a Sessions,
    token: String,
}

impl Drop for Open<'_> {
    fn drop(&mut self) {
        if let Some(session) = self.sessions.lock().remove(&self.token) {
            session.ended.cancel();
        }
    }
}

pub struct Proxied {
    inner: Arc<dyn Handler>,
    pub(super) proxy: Arc<Proxy>,
}

impl Proxied {
    pub fn new(inner: Arc<dyn Handler>, settings: Settings, clock: Clock) -> Result<Proxied> {
        let proxy = Proxy::new((Ipv4Addr::LOCALHOST, 0).into(), settings, clock)?;
        Ok(Proxied::by(inner, proxy))
    }

    pub(super) fn by(inner: Arc<dyn Handler>, proxy: Proxy) -> Proxied {
        Proxied {
            inner,
            proxy: Arc::new(Proxy {
                sessions: Some(Sessions::default()),
                ..proxy
            }),
        }
    }
}

#[async_trait]
impl Handler for Proxied {
    fn inspect(&self, message: &Message) -> Summary {
        let summary = self.inner.inspect(message);
        let refusal =
            summary
                .refusal
                .or(self.proxy.wire.credentials.refusal(summary.tenant.as_ref()));
        Summary { refusal, ..summary }
    }

    fn describe(&self, messages: &[Message]) -> String {
        self.inner.describe(messages)
    }

    async fn warm_up(&self) -> Result<()> {
        self.proxy.warm_up().await?;
        self.inner.warm_up().await
    }

    fn readiness(&self, tenant: Option<&Tenant>) -> Result<Readiness, Failure> {
        self.proxy.wire.credentials.readiness(tenant)
    }

    async fn prepare(&self, tenant: Option<&Tenant>) {
        self.proxy
            .wire
            .credentials
            .fetch(tenant, &Keys::default())
            .await;
    }

    fn role(&self) -> Role {
        Role::Job
    }

    async fn serve(&self, gate: Arc<Gate>) {
        self.proxy
            .clone()
            .serve(gate, &CancellationToken::new())
            .await;
    }

    fn pool(&self, tenant: Option<&Tenant>) -> Option<Arc<Pool>> {
        self.inner.pool(tenant)
    }

    async fn attempt(&self, attempt: &Attempt, connection: Connection) -> Reply {
        let token = nonce();
        let session = Arc::new(Session {
            access: Arc::new(ProxyAccess {
                url: format!("http://{}/{token}", self.proxy.address),
                secrets: Mutex::default(),
            }),
            id: attempt.job().id.clone(),
            batch: attempt.job().stamp.batch.clone(),
            tenant: attempt.job().tenant.clone(),
            ended: CancellationToken::new(),
            calls: Mutex::default(),
            was_singled_out: attempt.job().stamp.history.fault == Some(Fault::Throttled),
        });
        let sessions = self.proxy.sessions.as_ref().expect("it was made for jobs");
        sessions.lock().insert(token.clone(), session.clone());
        let _open = Open { sessions, token };

        let attempt = Attempt {
            proxy: Some(session.access.clone()),
            ..attempt.clone()
        };
        let mut reply = self.inner.attempt(&attempt, connection).await;
        let secrets = session.access.secrets.lock();
        reply.output.hide(&secrets);
        if let Verdict::Failed(Failure { cause, .. }) | Verdict::Throttled { cause, .. } =
            &mut reply.verdict
        {
            *cause = cause.reworded(|text| secrets.scrub(text.into()));
        }
        let calls = std::mem::take(&mut *session.calls.lock());
        reply.last_call_at = calls.last_call_at();
        reply.verdict = calls.explain(reply.verdict);
        reply
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::engine::handler::embed::{self, Job, Outcome, factory};

    struct Echo;

    impl embed::Handler for Echo {
        async fn handle(&self, job: Job<'_>) -> Outcome {
            Outcome::Done(format!("{:?} {:?}", job.tenant(), job.proxy_url()))
        }
    }

    #[tokio::test]
    async fn a_job_knows_its_tenant_and_each_attempts_proxy_url() {
        let attempt = Attempt::at(Message {
            tenant: Some("acme".parse().unwrap()),
            ..Message::default()
        });
        let said = async |handler: &dyn Handler| {
            let reply = handler.attempt(&attempt, Connection::default()).await;
            reply.output.body.unwrap()
        };
        let plain = factory(Echo)(Default::default());
        assert_eq!(said(&*plain).await, r#"Some("acme") None"#);

        let settings = Settings {
            target: "http://127.0.0.1:1".parse().unwrap(),
            wire: Default::default(),
            wait: Duration::from_secs(1),
        };
        let proxied = Proxied::new(plain, settings, Clock::system()).unwrap();
        let first = said(&proxied).await;
        assert!(first.starts_with(r#"Some("acme") Some("http://127.0.0.1:"#));
        assert_ne!(first, said(&proxied).await);
    }
}
