//! Every decision, as pure functions and state machines. No I/O and no clock: time is an argument.

pub mod advice;
pub mod allotment;
pub mod backoff;
pub mod booking;
pub mod breaker;
pub mod control;
pub mod demand;
pub mod flow;
pub mod judge;
pub mod ledger;
pub mod opening;
pub mod pacer;
pub mod plan;
pub mod rate;
pub mod reply;
pub mod rules;
pub mod scaling;
pub mod settling;

/// How property tests run: the same cases every time, and quickly.
#[cfg(test)]
pub fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
