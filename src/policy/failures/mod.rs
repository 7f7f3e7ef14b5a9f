//! Whose failure it is, and when to try again.
//!
//! The [`judge`] rules on each failure by what the [`scopes`] have seen. A scope is the whole API or one
//! tenant, and has a [`breaker`] and its [`health`]. The rule is in docs/replies.md.

pub mod backoff;
pub mod breaker;
pub mod draw;
pub mod halt;
mod health;
pub mod judge;

pub mod scopes;
pub mod throttles;
pub mod ticket;
