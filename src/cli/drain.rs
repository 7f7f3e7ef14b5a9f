//! What `run`, `work` and `demo` share: signals, and how a drain is summed up.

use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::signal::unix::{SignalKind, signal};

use super::Unfinished;
use crate::engine::meter::{Figures, Meter};
use crate::engine::worker::{Controls, Stop};
use crate::model::tally::Tally;
use crate::model::text::{count, flow, plural, printable, span};
use crate::policy::failures::halt::Halt;

const FOR_ANY_FAILURE: &str = "mend the cause and run it again, with --dry-run to see what is sent; if \
    such replies are expected, give --dead-on with their status, or have your \
    command exit 65";

/// From now on, a first SIGTERM or Ctrl-C stops in order, and a second at once. SIGHUP stops in order.
pub fn catch_signals() -> Result<Controls> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let controls = Controls::default();
    let tokens = [controls.stop.clone(), controls.abort.clone()];
    tokio::spawn(async move {
        for token in tokens {
            tokio::select! {
                _ = terminate.recv() => token.cancel(),
                _ = interrupt.recv() => token.cancel(),
            }
        }
    });
    // A closing terminal sends it twice, so it never counts as a second signal.
    if !is_hangup_ignored() {
        let mut hangup = signal(SignalKind::hangup())?;
        let stop = controls.stop.clone();
        tokio::spawn(async move {
            hangup.recv().await;
            stop.cancel();
        });
    }
    Ok(controls)
}

/// As under `nohup`, whose user wants the batch to outlive the terminal.
fn is_hangup_ignored() -> bool {
    // SAFETY: zeroes are a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// The error that `stop` is, if it is one.
pub fn fault(stop: Stop) -> Result<()> {
    let error = match stop {
        Stop::Drained | Stop::Signalled => return Ok(()),
        Stop::Broken(error) => error,
        Stop::Halted(Halt::Credentials(cause)) => anyhow!(
            "the API refuses the credentials ({cause})\n\
             hint: mend the credentials and run it again; if such replies are expected, give --dead-on with their status"
        ),
        Stop::Halted(Halt::Throttled(cause)) => anyhow!(
            "every request was throttled for --max-outage ({cause})\n\
             hint: run it again when the API has room; if such replies are expected, give --dead-on with their status"
        ),
        Stop::Halted(Halt::Tenants(denied)) => {
            let named = denied
                .iter()
                .take(20)
                .map(|(tenant, cause)| format!("\n  {tenant}: {}", printable(&cause.text)));
            anyhow!(
                "all else is finished, but the API keeps refusing {}:{}\n\
             hint: mend the cause and run it again; if such replies are expected, give --dead-on with their status",
                plural(denied.len() as u64, "tenant"),
                named.collect::<String>()
            )
        }
        Stop::Halted(Halt::Failing(cause)) => anyhow!(
            "every job is failing ({cause})\nhint: {}",
            cause.remedy().unwrap_or(FOR_ANY_FAILURE)
        ),
        Stop::Halted(Halt::Down(cause)) => anyhow!(
            "every job has failed for --max-outage ({cause})\n\
             hint: run it again when the API is back, or with a longer --max-outage"
        ),
    };
    Err(error.context(Unfinished))
}

/// `1,000 requests in 34s (29.4/s), 12 retries, 0 throttles`.
pub fn effort(meter: &Meter, took: Duration) -> String {
    let figures = meter.figures();
    let requests = plural(figures.requests, "request");
    let per_second = figures.requests as f64 / took.as_secs_f64();
    let retries = retries(figures.retries);
    format!(
        "{requests} in {} ({}), {retries}, {}",
        span(took),
        flow(per_second),
        plural(figures.throttles, "throttle")
    )
}

fn retries(number: u64) -> String {
    format!(
        "{} {}",
        count(number),
        if number == 1 { "retry" } else { "retries" }
    )
}

/// `, 12 retries, 3 throttles`, of which each is left out if there is none.
pub fn setbacks(figures: &Figures) -> String {
    let parts = [
        (figures.retries, retries(figures.retries)),
        (figures.throttles, plural(figures.throttles, "throttle")),
    ];
    parts
        .iter()
        .filter(|(number, _)| *number > 0)
        .flat_map(|(_, part)| [", ", part])
        .collect()
}

/// `990 done, 10 dead`, and the pages if there are any.
pub fn ended(Tally { done, dead, pages }: Tally) -> String {
    let pages = (pages > 0).then(|| format!(", {}", plural(pages, "page")));
    format!(
        "{} done, {} dead{}",
        count(done),
        count(dead),
        pages.unwrap_or_default()
    )
}
