//! What happened, said once. Logs, metrics and progress all derive from these.

use std::time::Duration;

use tracing::{info, warn};

use crate::model::cause::Cause;
use crate::model::record::Ending;
use crate::model::tenant::Tenant;
use crate::model::text::{excerpt, flow, printable, rate_near, span};

/// The target of the lines that a terminal shows once for each `kind`.
pub const RECURRING: &str = "recurring";

/// Whom a log line is about. A call through the proxy has only a tenant.
#[derive(Clone, Copy, Debug, Default)]
pub struct About<'a> {
    pub id: Option<&'a str>,
    pub batch: Option<&'a str>,
    pub tenant: Option<&'a Tenant>,
}

/// Logs a line with the fields of an [`About`].
macro_rules! of_job {
    ($level:ident $(as $target:path)?, $job:expr, $($rest:tt)+) => {{
        let job = $job;
        let tenant = job.tenant.map(|tenant| tenant.as_str());
        tracing::$level!($(target: $target,)? id = job.id, batch = job.batch, tenant, $($rest)+)
    }};
}
pub(crate) use of_job;

#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    Sent,
    /// A request was written so long after its permit that the headroom does not cover it.
    SentLate,
    Replied {
        took: Duration,
    },
    /// What came back from the API, or that nothing did.
    Answered {
        status: Option<u16>,
    },
    /// The key that all jobs share was refused.
    CredentialsRefused,
    Retrying {
        job: About<'a>,
        /// Which try failed, from 1.
        attempt: u32,
        cause: &'a Cause,
        after: Duration,
    },
    /// `pause` is set for the throttle that began it.
    Throttled {
        job: About<'a>,
        cause: &'a Cause,
        pause: Option<Duration>,
    },
    /// The API keeps refusing the configured rate.
    RateLowered {
        per_second: f64,
    },
    Ended {
        job: About<'a>,
        error: Option<&'a str>,
    },
    Paged {
        batch: Option<&'a str>,
    },
    /// The job's result is durable and the queue has let it go.
    Acknowledged {
        ending: Ending,
        batch: Option<&'a str>,
    },
    OutageBegan {
        tenant: Option<&'a Tenant>,
        cause: &'a Cause,
    },

    OutageEnded {
        tenant: Option<&'a Tenant>,
    },
    /// Jobs keep failing, and nothing shows that it is their own fault.
    Undecided {
        cause: &'a Cause,
        max_outage: Duration,
    },
}

impl Event<'_> {
    pub fn log(self) {
        match self {
            Event::Sent
            | Event::SentLate
            | Event::Answered { .. }
            | Event::CredentialsRefused
            | Event::Replied { .. }
            | Event::Paged { .. }
            | Event::Acknowledged { .. } => {}
            Event::Retrying {
                job,
                attempt,
                cause,
                after,
            } => {
                of_job!(
                    info as RECURRING,
                    job,
                    attempt,
                    hint = cause.remedy(),
                    kind = kind_of(cause),
                    "retrying in {}: {}",
                    span(after),
                    printable(&cause.text)
                );
            }
            Event::Throttled {
                job,
                cause,
                pause: None,
            } => of_job!(
                info as RECURRING,
                job,
                kind = kind_of(cause),
                "throttled ({})",
                printable(&cause.text)
            ),
            Event::Throttled {
                job,
                cause,
                pause: Some(pause),
            } => {
                of_job!(
                    warn as RECURRING,
                    job,
                    kind = kind_of(cause),
                    "throttled ({}): pausing for {}",
                    printable(&cause.text),
                    span(pause)
                );
            }
            Event::RateLowered { per_second } => {
                warn!(
                    "the API accepts only about {}: staying just under that; lower --rate to {}",
                    flow(per_second),
                    rate_near(per_second, f64::floor)
                );
            }
            Event::Ended { job, error: None } => of_job!(debug, job, "job done"),
            Event::Ended {
                job,
                error: Some(error),
            } => of_job!(warn, job, "job dead: {}", printable(error)),

            Event::OutageBegan { tenant, cause } => {
                warn!(
                    tenant = tenant.map(Tenant::as_str),
                    "ten jobs or more in a row failed, and five others drawn at random ({}): \
                     sending only probes until one passes",
                    printable(&cause.text)
                );
            }
            Event::Undecided { cause, max_outage } => warn!(
                "jobs keep failing ({}), and the API may be at fault, so they spend no attempt for {}; \
     if the jobs are bad, --dead-on or a shorter --max-outage ends them sooner",
                printable(&cause.text),
                span(max_outage)
            ),
            Event::OutageEnded { tenant } => {
                info!(tenant = tenant.map(Tenant::as_str), "sending again")
            }
        }
    }
}

/// A cause without the API's own words, which differ from job to job.
fn kind_of(cause: &Cause) -> String {
    excerpt(cause.text.split(':').next().unwrap_or_default(), 60)
}
