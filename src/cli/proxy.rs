//! `drainer proxy`: the limit for an app's own calls, with no queue.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::flags::{CredentialFlags, LimitFlags, ReplyFlags, defaults, duration, idle, name};
use super::{Exit, drain, flags, work};
use crate::aws;
use crate::engine::assembly::{FAREWELL, Sharing};
use crate::engine::clock::Clock;
use crate::engine::fleet::metrics::Metrics;
use crate::engine::fleet::report::Reporter;
use crate::engine::gate::Gate;
use crate::engine::meter::{Blocker, Gauges, Meter};
use crate::engine::retry::patiently;
use crate::engine::store::{Names, keys};
use crate::http::proxy::{self, Proxy};
use crate::model::allow::Doubt;
use crate::model::message::nonce;
use crate::model::time::{Time, ms, secs};
use crate::policy::failures::scopes;
use crate::policy::failures::ticket::Role;
use crate::policy::limits::demand::Slots;

#[derive(clap::Args)]
pub struct Args {
    /// The API; no call goes anywhere else [required]
    #[arg(long, value_name = "URL")]
    base_url: Option<String>,
    /// The loopback address that callers use as their base URL
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8787", value_parser = loopback)]
    listen: SocketAddr,
    /// Serve only under this first segment of the path; best given as DRAINER_TOKEN [default: a random one, if calls get credentials]
    #[arg(long, value_name = "SECRET")]
    token: Option<String>,
    /// A call that has waited this long to be sent gets a 429
    #[arg(long, default_value = defaults::PROXY_WAIT, value_name = "TIME", value_parser = duration(ms(100), secs(3600)))]
    proxy_wait: Duration,
    /// How long open calls may go on after SIGTERM or Ctrl-C
    #[arg(long, value_name = "TIME", default_value = defaults::GRACE, value_parser = duration(ms(0), secs(11 * 3600)))]
    grace: Duration,
    /// The DynamoDB table of the fleet whose limit it shares
    #[arg(long, value_name = "NAME")]
    table: Option<String>,
    /// With --table, the fleet's budget, which is its queue's name unless it has another
    #[arg(long, value_name = "NAME", value_parser = name)]
    budget: Option<String>,
    /// Without a table: take 1/N of each limit
    #[arg(long, value_name = "N", conflicts_with = "table", value_parser = clap::value_parser!(u32).range(1..))]
    share: Option<u32>,
    /// `emf` writes CloudWatch embedded metrics to standard output
    #[arg(long, value_name = "KIND", default_value = "off", ignore_case = true)]
    metrics: work::Metrics,
    #[command(flatten)]
    credentials: CredentialFlags,
    #[command(flatten)]
    allow: flags::AllowFlag,
    #[command(flatten)]
    replies: ReplyFlags,
    #[command(flatten)]
    limits: LimitFlags,
}

fn loopback(text: &str) -> Result<SocketAddr, &'static str> {
    let address = text
        .replace("localhost:", "127.0.0.1:")
        .parse::<SocketAddr>()
        .ok();
    let address = address.filter(|address| address.ip().is_loopback());
    address.ok_or(
        "the proxy lends your credentials, so it listens only on loopback, as in 127.0.0.1:8787",
    )
}

impl Args {
    pub async fn run(self) -> Result<Exit> {
        let meter = Meter::new(Clock::system());
        let controls = drain::catch_signals()?;
        let limits = self.limits.settings()?;
        let limits = self
            .share
            .map_or(Ok(limits.clone()), |processes| limits.divided(processes))?;
        if limits.counts_costs() && !limits.counts_tokens {
            warn!(
                "a call has no cost, so the proxy spends none of --cost-quota; for a language model, give --cost tokens"
            );
        }

        self.credentials.check_placeholders(&self.allow.allowed())?;
        let base = self
            .base_url
            .as_deref()
            .context("--base-url is required\nhint: give the API's URL")?;
        let mut settings = proxy::Settings {
            target: flags::target("--base-url", base)?,
            wire: flags::wire(
                &self.credentials,
                &self.replies,
                defaults::CONCURRENCY as usize,
                &self.allow.allowed(),
            )
            .await?,
            wait: self.proxy_wait,
        };
        settings.wire.counts_tokens = limits.counts_tokens;
        let token = self
            .token(settings.wire.credentials.has_secrets() || self.credentials.has_certificate())?;
        // One that the user chose is theirs to keep, and stays out of the log.
        let path = token
            .as_ref()
            .map(|token| format!("/{}", if self.token.is_some() { "TOKEN" } else { token }))
            .unwrap_or_default();
        let proxy = Arc::new(Proxy::new(self.listen, settings, meter.clock.clone())?.under(token));
        let ready = async {
            let sharing = self.sharing(&meter.clock).await?;
            if let Sharing::Fleet { table, .. } = &sharing {
                self.credentials.turns.keep_in(table.clone());
            }
            proxy.warm_up().await.map(|()| sharing)
        };
        let Some(sharing) = controls.stop.run_until_cancelled(ready).await.transpose()? else {
            return Ok(Exit::Done);
        };

        let closing = CancellationToken::new();
        let mut background = Vec::new();
        let reporter = match &sharing {
            Sharing::Fleet { table, names } => Some(Reporter::of_proxy(
                table.clone(),
                &names.queue,
                meter.clone(),
            )),
            _ => None,
        };
        let limiter = sharing.limiter(limits, &meter, &closing, &mut background);
        // A call has no attempts to spend, so an outage is never given up on.
        let patience = scopes::Settings {
            max_outage: Duration::MAX,
            is_awaited: false,
        };
        let gate = Gate::new(limiter, patience, Role::Request, meter.clone());
        let metrics = Metrics {
            queue: None,
            store: None,
            names: self.names(),
            meter: meter.clone(),
        };
        let mut background: Vec<_> = background
            .into_iter()
            .map(|task| task.boxed_local())
            .collect();
        background.extend(reporter.map(|reporter| reporter.keep(&closing).boxed_local()));
        background.extend(
            (self.metrics == work::Metrics::Emf).then(|| metrics.keep(&closing).boxed_local()),
        );

        info!("listening on http://{}{path}", proxy.address);
        let began = meter.clock.now();
        let serve = async {
            let grace = async {
                controls.stop.cancelled().await;
                controls
                    .abort
                    .run_until_cancelled(tokio::time::sleep(self.grace))
                    .await
            };
            tokio::select! {
                () = proxy.clone().serve(gate.clone(), &controls.stop) => {}
                () = publish(&proxy, &gate) => {}
                _ = grace => warn!("cutting off the calls that are open"),
            }
            closing.cancel();
            tokio::time::sleep(FAREWELL).await;
        };
        tokio::select! {
            () = serve => {}
            _ = join_all(background) => {}
        }
        info!("{}", drain::effort(&meter, meter.clock.now() - began));
        Ok(Exit::Done)
    }

    fn token(&self, lends_credentials: bool) -> Result<Option<String>> {
        let is_fit = |token: &String| {
            token.len() >= 16
                && token
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        };
        ensure!(
            self.token.as_ref().is_none_or(is_fit),
            "--token must be 16 or more letters, digits, `-`, `_` or `.`\nhint: leave it out for a random one"
        );
        let needs_one = lends_credentials && !self.allow.allowed().0.contains(&Doubt::AnyCaller);
        Ok(self.token.clone().or_else(|| needs_one.then(nonce)))
    }

    fn names(&self) -> Names {
        let budget = self.budget.clone().unwrap_or_default();
        Names {
            queue: keys::proxies(&budget),
            budget,
        }
    }

    async fn sharing(&self, clock: &Clock) -> Result<Sharing> {
        let Some(table) = &self.table else {
            ensure!(self.budget.is_none(), idle("--budget", "--table"));
            // The process that this one replaces may have sent a moment ago.
            return Ok(Sharing::Alone {
                last_send: if self.share.is_some() {
                    clock.now()
                } else {
                    Time(0)
                },
            });
        };
        if self.budget.is_none() {
            bail!(
                "--table needs the budget to share\n\
                 hint: give --budget, which is the fleet's queue's name unless it has \
                 another"
            );
        }
        aws::require("--table")?;
        let table = aws::clients(None).await?.table(table, Some(clock.clone()));
        let names = self.names();
        let pace = [keys::pace(&names.budget)];
        patiently(|| table.read(&pace)).await?;
        Ok(Sharing::Fleet { table, names })
    }
}

/// Never ends.
async fn publish(proxy: &Proxy, gate: &Gate) {
    let Gate { limiter, meter, .. } = gate;
    loop {
        let at = meter.clock.now();
        let outlook = limiter.outlook(at);
        let waiting = gate.waiting_calls();
        let open = proxy.open_calls();
        let trouble = gate.scopes().api().trouble();
        meter.set(Gauges {
            at,
            slots: Slots {
                total: open,
                busy: open,
                mean_duration: None,
            },
            ready: waiting,
            held: waiting + open,
            blocker: outlook.blocker.max(trouble.map(Blocker::from)),
            limit_per_second: outlook.limit.per_second(),
            ceiling: outlook.ceiling,
            ..Gauges::default()
        });
        tokio::time::sleep(ms(250)).await;
    }
}
