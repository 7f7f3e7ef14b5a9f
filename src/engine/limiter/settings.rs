//! An API's limits, and what follows from them alone.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::model::tenant::Tenant;
use crate::model::time::from_seconds;
use crate::policy::bulk::Capacity;
use crate::policy::limits::quota::{Amount, Quota, Unit};
use crate::policy::limits::rate::{Headroom, Limit, Rate, Spacing};
use crate::policy::limits::tenant::TenantLimits;

pub const COSTLESS: &str = "so --cost-quota counts 1 for a job; give jobs a `cost`, name its column \
    with --cost-column, or give --cost tokens";

pub const TENANTLESS: &str = "so only --rate limits such a job; give jobs a `tenant`, or name its \
    column with --tenant-column";

#[derive(Clone, Debug)]
pub struct Settings {
    pub limit: Limit,
    pub headroom: Headroom,
    pub burst: u32,
    pub quotas: Vec<Quota>,
    /// Across the fleet. One process enforces its own with its slots.
    pub max_in_flight: Option<usize>,
    pub tenants: TenantLimits,
    /// From `--cost tokens`. A job's own calls then have costs too.
    pub counts_tokens: bool,
}

impl Settings {
    pub fn is_limiting(&self) -> bool {
        self.limit.0.is_some()
            || !self.quotas.is_empty()
            || self.max_in_flight.is_some()
            || self.tenants.is_limiting()
    }

    /// How long a request may take from its permit to its write, and stay within the headroom. `None` with no limit.
    pub fn patience(&self) -> Option<Duration> {
        let limits = self
            .tenants
            .rates
            .values()
            .chain([&self.limit])
            .filter_map(|limit| limit.0);
        let rates = limits.chain(self.quotas.iter().map(|quota| quota.rate));
        rates.map(|rate| self.headroom.patience(rate.period)).min()
    }

    pub fn counts_costs(&self) -> bool {
        self.quotas.iter().any(|quota| quota.unit == Unit::Cost)
    }

    /// Of a request with up to `jobs`, which the quotas must be able to pay for.
    pub fn capacity(&self, jobs: usize) -> Capacity {
        let quotas = self.quotas.iter().filter(|quota| quota.unit == Unit::Cost);
        let cost = quotas
            .map(|quota| quota.rate.count)
            .min()
            .unwrap_or(u64::MAX);
        Capacity { jobs, cost }
    }

    /// Why a job of this cost could never be sent.
    pub fn refusal(&self, cost: u64) -> Option<String> {
        let quota = self
            .quotas
            .iter()
            .find(|quota| quota.unit == Unit::Cost && cost > quota.rate.count)?;
        Some(format!(
            "its cost of {cost} is more than the whole --cost-quota of {}",
            quota.rate
        ))
    }

    /// One task's part of each limit under `--share`, rounded down.
    pub fn divided(&self, tasks: u32) -> Result<Settings> {
        if tasks == 1 {
            return Ok(self.clone());
        }
        if let Some(quota) = self.quotas.first() {
            let flag = if quota.unit == Unit::Cost {
                "--cost-quota"
            } else {
                "--quota"
            };
            anyhow::bail!(
                "--share cannot remember {flag} when a task is replaced\nhint: give --table instead"
            );
        }
        ensure!(
            self.is_limiting(),
            "--share has no limit to divide\nhint: give a --rate, or leave --share out"
        );
        let part = |flag: &str, whole: u64, hint: &str| {
            ensure!(
                whole >= tasks.into(),
                "{flag} leaves each of --share {tasks} under one\nhint: {hint}give --table instead"
            );
            Ok(whole / u64::from(tasks))
        };
        let longer = "write the rate over a longer period, if the API counts it so, or ";
        let rate = |flag: &str, limit: Limit| {
            let divided = |rate: Rate| {
                part(&format!("{flag} {rate}"), rate.count, longer)
                    .map(|count| Rate { count, ..rate })
            };
            limit.0.map(divided).transpose().map(Limit)
        };
        let cap = |flag: &str, cap: Option<usize>| {
            cap.map(|cap| part(flag, cap as u64, "").map(|cap| cap as usize))
                .transpose()
        };
        let mut tenants = self.tenants.clone();
        for limit in tenants.rates.values_mut() {
            *limit = rate("--tenant-rate", *limit)?;
        }
        tenants.max_in_flight = cap("--tenant-max-in-flight", tenants.max_in_flight)?;
        let burst = if self.burst == 1 {
            1
        } else {
            part("--burst", self.burst.into(), "")? as u32
        };
        Ok(Settings {
            limit: rate("--rate", self.limit)?,
            burst,
            max_in_flight: cap("--max-in-flight", self.max_in_flight)?,
            tenants,
            ..self.clone()
        })
    }

    /// The tenant whose own limit makes its jobs take longest, and how long that is.
    pub fn slowest_tenant(&self, jobs: &BTreeMap<Tenant, u64>) -> Option<(Tenant, Duration)> {
        let takes = |(tenant, jobs): (&Tenant, &u64)| {
            let gap = self.tenants.terms(tenant, self.headroom).gap;
            Some((
                tenant.clone(),
                from_seconds(gap.as_secs_f64() * jobs.saturating_sub(1) as f64)?,
            ))
        };
        jobs.iter()
            .filter_map(takes)
            .filter(|(_, time)| !time.is_zero())
            .max_by_key(|(_, time)| *time)
    }

    /// How long it takes to send this much, starting with every allowance unspent. `None` if nothing limits it.
    pub fn least_time(&self, total: Amount) -> Option<Duration> {
        let gap = Spacing::new(self.limit, self.headroom, self.burst)
            .gap
            .as_secs_f64();
        let by_rate = self
            .limit
            .0
            .map(|_| total.requests.saturating_sub(self.burst.into()) as f64 * gap);
        let by_quotas = self.quotas.iter().map(|Quota { unit, rate }| {
            let amount = if *unit == Unit::Cost {
                total.cost
            } else {
                total.requests
            };
            (amount.saturating_sub(1) / rate.count) as f64
                * self.headroom.stretch(rate.period).as_secs_f64()
        });
        from_seconds(
            by_rate
                .into_iter()
                .chain(by_quotas.filter(|seconds| *seconds > 0.0))
                .reduce(f64::max)?,
        )
    }
}
