//! The API's limits.

use anyhow::{Context, Result, bail, ensure};
use clap::value_parser;

use super::{defaults, idle};
use crate::engine::limiter::Settings;
use crate::policy::limits::quota::{Quota, Unit};
use crate::policy::limits::rate::{Headroom, Limit, Rate};
use crate::policy::limits::tenant::{TenantLimits, TenantRate};

const MOST_QUOTAS: usize = 8;

#[derive(clap::Args)]
#[command(next_help_heading = "Limits")]
pub struct LimitFlags {
    /// The API's limit, such as 10/s, 600/m or 100/10s, or `unlimited`; requests are evenly spaced [required, unless there is a --quota]
    #[arg(long, value_name = "RATE")]
    rate: Option<Limit>,
    /// The share of each limit left unused, for timer and network jitter
    #[arg(long, value_name = "PERCENT", default_value = defaults::HEADROOM)]
    headroom: Headroom,
    /// For an API that is a token bucket: this many at once after idling
    #[arg(long, value_name = "N", default_value = "1", value_parser = value_parser!(u32).range(1..=1_000_000))]
    burst: u32,
    /// A rolling allowance of requests, such as 5000/d; it is usable at the full --rate; repeatable
    #[arg(long, value_name = "RATE", value_delimiter = ',')]
    quota: Vec<Rate>,
    /// The same for the sum of jobs' `cost`, such as tokens; repeatable
    #[arg(long, value_name = "RATE", value_delimiter = ',')]
    cost_quota: Vec<Rate>,
    /// What a request with no `cost` costs; `tokens` is a quarter of its body's characters, plus its max_tokens
    #[arg(long, value_name = "KIND", ignore_case = true)]
    cost: Option<Cost>,
    /// A cap on open requests, across the fleet
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100_000))]
    max_in_flight: Option<u32>,
    /// Each tenant's own limit, as in 5/s, or one tenant's, as in acme=20/s; repeatable
    #[arg(long, value_name = "[NAME=]RATE", value_delimiter = ',')]
    tenant_rate: Vec<TenantRate>,
    /// A cap on each tenant's open requests, across the fleet
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100_000))]
    tenant_max_in_flight: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Cost {
    Tokens,
}

impl LimitFlags {
    pub fn settings(&self) -> Result<Settings> {
        let limit = self
            .rate
            .or((!self.quota.is_empty()).then_some(Limit(None)))
            .context(
                "--rate is required\n\
            hint: give the API's limit, such as --rate 10/s, or --rate unlimited",
            )?;
        ensure!(
            self.burst == 1 || limit.0.is_some(),
            idle("--burst", "a --rate other than unlimited")
        );
        let mut quotas = Vec::new();
        for (flag, unit, rates) in [
            ("--quota", Unit::Requests, &self.quota),
            ("--cost-quota", Unit::Cost, &self.cost_quota),
        ] {
            for (index, rate) in rates.iter().enumerate() {
                if let Some(twin) = rates[..index]
                    .iter()
                    .find(|other| other.period == rate.period)
                {
                    bail!(
                        "{flag} {twin} and {rate} cover the same period\nhint: give only the lower"
                    );
                }
                quotas.push(Quota { unit, rate: *rate });
            }
        }
        ensure!(
            quotas.len() <= MOST_QUOTAS,
            "there are more than {MOST_QUOTAS} quotas\nhint: give only those that bind"
        );
        let max_in_flight = self.max_in_flight.map(|cap| cap as usize);
        Ok(Settings {
            limit,
            headroom: self.headroom,
            burst: self.burst,
            quotas,
            max_in_flight,
            tenants: self.tenants()?,
            counts_tokens: self.cost == Some(Cost::Tokens),
        })
    }

    fn tenants(&self) -> Result<TenantLimits> {
        let mut limits = TenantLimits {
            max_in_flight: self.tenant_max_in_flight.map(|cap| cap as usize),
            ..TenantLimits::default()
        };
        for TenantRate { tenant, limit } in &self.tenant_rate {
            if let Some(twin) = limits.rates.insert(tenant.clone(), *limit) {
                bail!(
                    "--tenant-rate {twin} and {limit} are for the same tenants\nhint: give only one"
                );
            }
        }
        Ok(limits)
    }
}
