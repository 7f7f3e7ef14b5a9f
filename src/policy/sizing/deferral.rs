//! How many of a tenant's jobs stay in hand, and for how long the rest go back to the queue.

use std::time::Duration;

use crate::model::time::{Time, secs};
use crate::policy::failures::draw::WINDOW;

/// No more are received while this many jobs are ready.
pub const MOST_READY: usize = 5000;
/// A wait this short is spent in hand, where it costs no call to the queue.
pub const SHORT_WAIT: Duration = secs(20);
/// A tenant keeps this much of its own work in hand.
const KEPT_FOR: Duration = secs(5);
pub const MOST_KEPT: usize = WINDOW;
/// A job comes back this long before its place, since the queue takes time to deliver it.
const LEAD: Duration = secs(2);

#[derive(Clone, Copy)]
pub struct Cadence {
    /// Until its next start, and between those after it.
    pub wait: Duration,
    pub gap: Duration,
    /// The starts that it is allowed within about a second.
    pub soon: usize,
    /// Whether controls or probes may be drawn from its jobs.
    pub is_drawn_from: bool,
}

/// `hand` is how many jobs of all tenants are ready.
pub fn room(
    Cadence {
        wait,
        gap,
        soon,
        is_drawn_from,
    }: Cadence,
    held: usize,
) -> usize {
    let most = if held > MOST_READY / 2 { 2 } else { MOST_KEPT };
    match () {
        () if wait > SHORT_WAIT => 0,
        () if is_drawn_from => most,
        () => (KEPT_FOR.div_duration_f64(gap) as usize)
            .saturating_add(1)
            .min(most)
            .max(soon),
    }
}

/// How often in a row a job has been sent back, and when it is to return.
pub struct Return {
    pub times: u32,
    pub due: Time,
}

/// For a job whose tenant will go on at an unknown time. Each wait is three times the last, so a long one costs few calls.
pub fn backed_off(times: u32, longest: Duration, jitter: f64, now: Time) -> Return {
    let wait = secs(3_u64.pow(times.min(7)))
        .min(longest)
        .mul_f64(0.2 + 0.8 * jitter);
    // At the longest wait jitter would only add calls.
    let wait = if times > 7 { longest } else { wait };
    Return {
        times: times.saturating_add(1),
        due: now + wait,
    }
}

/// For a job that has a place in its tenant's line. If its places keep proving too early, it backs off too.
pub fn placed(times: u32, place: Time, longest: Duration, jitter: f64, now: Time) -> Return {
    let due = place - LEAD;
    if times == 0 || due - now > secs(800) {
        return Return { times: 1, due };
    }
    Return {
        times: times.saturating_add(1),
        due: due.max(backed_off(times - 1, longest, jitter, now).due),
    }
}
