//! Whose failure it is, and when to try again.
//!
//! The [`judge`] rules on each failure by what the [`scopes`] have seen. A scope is the whole API or one
//! tenant, and has a [`breaker`] and its [`health`]. A failure that is the job's own is charged.
//!
//! 1. Ten different jobs that fail in a row are a streak. Where rejections are common, it takes more of those.
//! 2. Five other jobs are then drawn out of turn. If they fail too, that is an outage, and only probes are sent.
//! 3. One success ends either. Its jobs go again, and have spent nothing.
//! 4. Outside a streak, a rejection or a 500 is charged. Any other failure is only if it recurs while others pass.
//!
//! A streak protects the jobs that are not yet tried. If none is left, its rejections are charged.

pub mod backoff;
pub mod breaker;
pub mod draw;
pub mod halt;
mod health;
pub mod judge;
pub mod scopes;
pub mod throttles;
pub mod ticket;
