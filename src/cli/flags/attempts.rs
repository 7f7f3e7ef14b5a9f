//! How many jobs run at once, and what happens when one fails.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::value_parser;

use super::{A_YEAR, defaults, duration};
use crate::engine::worker;
use crate::model::time::{ms, secs};
use crate::policy::failures::backoff::Backoff;

/// For the queue, the table, the disk and idle connections.
const SPARE_FILES: u64 = 128;
/// Asked for too, but needed only while SQS is slow and thousands of leases are renewed.
const RENEWAL_FILES: u64 = 512;

#[derive(clap::Args)]
#[command(next_help_heading = "Attempts")]
pub struct AttemptFlags {
    #[arg(long, help = format!("Jobs running at once in this process [default: {}; with --exec, the number of CPUs]", defaults::CONCURRENCY), value_name = "N", value_parser = value_parser!(u32).range(1..=100_000))]
    concurrency: Option<u32>,
    /// How long one attempt may take
    #[arg(long, value_name = "TIME", default_value = "15m", value_parser = duration(ms(1), secs(11 * 3600)))]
    timeout: Duration,
    /// A job is dead after this many failures of its own
    #[arg(long, value_name = "N", default_value = "5", value_parser = value_parser!(u32).range(1..=1000))]
    max_attempts: u32,
    /// The wait after a first failure; it doubles with each, up to 5 minutes
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = duration(ms(1), Backoff::LONGEST_FOR_JOBS))]
    backoff: Duration,
    /// After this long with no success, an outage's failures spend attempts; a batch that is throttled for so long exits 3
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = duration(ms(0), A_YEAR))]
    max_outage: Duration,
    /// How long running jobs may go on after SIGTERM or Ctrl-C
    #[arg(long, value_name = "TIME", default_value = defaults::GRACE, value_parser = duration(ms(0), secs(11 * 3600)))]
    grace: Duration,
}

impl AttemptFlags {
    /// Also raises the limit on open files to fit. `cap` is the most requests that may be open.
    pub fn settings(&self, runs_commands: bool, cap: Option<usize>) -> Result<worker::Settings> {
        let usual = if runs_commands {
            std::thread::available_parallelism().map_or(1, usize::from)
        } else {
            defaults::CONCURRENCY as usize
        };
        let concurrency = self
            .concurrency
            .map_or(usual, |slots| slots as usize)
            .min(cap.unwrap_or(usize::MAX));
        let needed = concurrency as u64 * if runs_commands { 4 } else { 1 } + SPARE_FILES;
        let allowed = rlimit::increase_nofile_limit(needed * 2 + RENEWAL_FILES)?;
        ensure!(
            allowed >= needed,
            "--concurrency {concurrency} needs {needed} open files, and the system allows {allowed}\n\
             hint: raise the hard limit (`ulimit -Hn`, or `nofile` in the task's ulimits), or lower --concurrency"
        );
        Ok(worker::Settings {
            concurrency,
            bulk: 1,
            timeout: self.timeout,
            max_attempts: self.max_attempts,
            backoff: Backoff {
                first: self.backoff,
                longest: Backoff::LONGEST_FOR_JOBS,
            },
            max_outage: self.max_outage,
            grace: self.grace,
            order: Default::default(),
            until_empty: false,
            expects_costs: false,
            expects_tenants: false,
        })
    }
}
